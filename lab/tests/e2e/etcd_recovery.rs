//! etcd-recovery, with a real etcd and kubeadm alone. `machine.rs` has it beside a kubelet.

use anyhow::{Context, Result, ensure};
use relight_lab::damage::EtcdDamage;
use relight_lab::lone::Process;
use relight_lab::lone_etcd::{Etcd, with_etcd};
use relight_lab::wait;

crate::runner::tests! {
    Beside: each_kind_of_damage_is_repaired_with_the_least_loss,
        after_seeded_damage_etcd_takes_writes_and_has_all_that_a_whole_wal_has,
        damage_within_a_large_value_is_found_whether_it_is_older_than_the_snapshot_or_not,
        a_database_with_a_valid_page_that_lacks_a_write_is_repaired,
        a_database_with_a_broken_object_or_key_does_not_stand_in_for_a_lost_wal,
        what_etcd_mends_by_itself_is_left_alone,
        an_old_clusters_snapshots_keep_up_with_its_wal,
        a_wal_is_never_replayed_across_a_restore,
        any_tool_in_the_image_that_can_restore_is_used_and_a_lack_is_reported,
        a_wal_that_has_lost_its_end_never_passes_for_whole,
        data_that_a_person_has_put_back_is_kept_and_protected,
        a_snapshot_that_a_person_has_decided_against_never_comes_back_by_itself,
        an_etcd_that_has_started_with_damage_or_without_its_disk_is_reported,
        a_stop_in_the_middle_of_a_restore_does_not_forbid_it,
        a_member_that_is_left_alone_is_repaired,
        other_members_other_nodes_and_a_reset_forbid_a_repair,
        a_crash_loop_is_ended_and_a_killed_repair_or_snapshot_leaves_nothing_half_made,
        torn_files_are_put_back_and_no_others,
        the_api_servers_manifest_and_the_files_that_it_names_are_put_back,
        expired_certificates_are_renewed,
        a_certificate_goes_back_only_over_one_that_the_daemon_has_renewed;
}

const ONCE: &str = "etcd-recovery run --once";
const SAVE: &str = "rm -rf saved; mkdir saved; cp -a var/lib/etcd relight saved/";
const LOAD: &str = "rm -r var/lib/etcd relight; cp -a saved/etcd var/lib/; cp -a saved/relight .";
const DATA: &str = "find var/lib/etcd -type f -printf '%i %s %T@ %p\\n' | sort";
const BOTH: &str = "garble $db; garble $(wal)";
const LOSSLESS: &str = "nothing is lost";

/// Starts the service, and waits for a snapshot of what etcd has now.
fn serve(it: &Etcd, flags: &str) -> Result<Process> {
    let service = it.spawn(&format!("etcd-recovery run {flags}"), "service.log")?;
    wait::until("it follows etcd", || it.sh("grep 'isCurrent.*true' relight/*/cluster.json"))?;
    await_snapshot(it).map(|()| service)
}

fn await_snapshot(it: &Etcd) -> Result<()> {
    wait::until("there is a snapshot", || it.sh(r#"etcd-recovery list | grep " $(revision) ""#))
        .map(drop)
}

/// Makes `damage` in the saved data, has it repaired, and starts etcd.
fn repair(it: &mut Etcd, damage: &str, words: &str) -> Result<()> {
    it.kill();
    it.sh(&format!("{LOAD}; {damage}"))?;
    let data = it.sh(DATA)?;
    it.try_sh("etcd-recovery status")?.expect(3, "EtcdDamaged")?;
    it.try_sh(&format!("{ONCE} --dry-run"))?.expect(3, "dry run")?;
    it.prints(DATA, &data)?;
    it.try_sh(ONCE)?.expect(0, words)?;
    let kept = it.sh(DATA)?.replace("relight-set-aside/1/", "");
    ensure!(
        data.lines().all(|file| kept.contains(file)),
        "the old data is not kept:\n{data}\n\n{kept}"
    );
    it.start()
}

fn each_kind_of_damage_is_repaired_with_the_least_loss() -> Result<()> {
    with_etcd(|it| {
        it.sh("write early 8")?;
        // It is killed, as in a cut.
        drop(serve(it, "")?);
        it.sh("write late 8; ctl del /registry/secrets/early/1; ctl defrag")?;
        let (keys, revision) = (it.sh("keys")?, it.sh("revision")?);
        it.kill();
        it.sh(SAVE)?;
        for (damage, words) in [
            ("zero $db 2 9", "snapshot 1 and the WAL"),
            ("garble $db; rm $member/snap/*.snap", LOSSLESS),
            (": >$db", LOSSLESS),
            // etcd 3.7 does not start with this.
            ("rm $db $member/snap/*.snap", LOSSLESS),
            ("rm $db; truncate -s -9 relight/*/snapshots/1/db", "made again from the WAL"),
        ] {
            repair(it, damage, words).and_then(|()| it.prints("keys", &keys)).context(damage)?;
        }
        for (damage, words, count) in [
            // etcd would take this for the end of the WAL, and then ignore writes.
            ("zero $(wal) 3", "restored from its own database", "15"),
            ("rm -r $member/wal", "restored from its own database", "15"),
            ("garble $(wal); garble $db", "restored from snapshot 1. The changes from 20", "8"),
        ] {
            repair(it, damage, words).context(damage)?;
            it.prints("ctl get --prefix --keys-only /registry/secrets | grep -c .", count)?;
            it.sh(&format!("test $(revision) -gt $((1000 * {revision}))"))?;
            it.try_sh(&format!("ctl get --rev {revision} none"))?.expect(1, "compacted")?;
        }
        it.try_sh("etcd-recovery status")?.expect(0, "EtcdDataSetAside").map(drop)
    })
}

/// docs/benchmarks.md raises these with `ROUNDS`.
fn rounds(default: u64) -> Result<u64> {
    Ok(std::env::var("ROUNDS").map_or(Ok(default), |it| it.parse())?)
}

fn after_seeded_damage_etcd_takes_writes_and_has_all_that_a_whole_wal_has() -> Result<()> {
    with_etcd(|it| {
        it.sh("write early 12")?;
        drop(serve(it, "")?);
        let keys = it.sh("write late 12; keys")?;
        it.kill();
        it.sh(SAVE)?;
        for seed in 0..rounds(4)? {
            let EtcdDamage { script, name, harms_wal } = EtcdDamage::seeded(seed, true);
            let said = it.try_sh(&format!("{LOAD}; {script}; {ONCE}"))?.stderr;
            let has_kept_its_word = it.start().and_then(|()| {
                if !harms_wal || said.contains(LOSSLESS) {
                    it.prints("keys", &keys)
                } else {
                    it.sh("ctl get /registry/secrets/early/12 | grep -q xxx").map(drop)
                }
            });
            has_kept_its_word.with_context(|| format!("seed {seed}: {name}\n{said}"))?;
            it.kill();
        }
        Ok(())
    })
}

/// A disk that loses a write leaves an earlier form of that page, which can be a valid one.
fn a_database_with_a_valid_page_that_lacks_a_write_is_repaired() -> Result<()> {
    // A page starts with its number, its kind (2 is a leaf) and its count of keys.
    let drop_last_key_beside = |key: &str| {
        format!(
            r#"python3 -c 'import struct, sys; file = open(sys.argv[1], "r+b"); data = file.read()
for start in range(data.index(b"{key}") // 4096 * 4096, 0, -4096):
    number, kind, count = struct.unpack_from("<QHH", data, start)
    if (number, kind) == (start // 4096, 2): file.seek(start + 10); file.write(struct.pack("<H", count - 1)); break' $db"#
        )
    };
    with_etcd(|it| {
        it.sh("for name in first $(seq 20) last; do printf %0500d 0 | ctl put /registry/small/$name; done; ctl defrag")?;
        drop(serve(it, "")?);
        let keys = it.sh("keys")?;
        it.kill();
        it.sh(SAVE)?;
        for key in ["/small/first", "/small/last"] {
            repair(it, &drop_last_key_beside(key), LOSSLESS)?;
            it.prints("keys", &keys)?;
        }
        // It must not stand in for a lost WAL.
        repair(it, &format!("{}; rm $(wal)", drop_last_key_beside("/small/first")), "snapshot")?;
        it.prints("ctl get --prefix --keys-only /registry/small | grep -c .", "22")?;

        // Below a compaction, a gap proves nothing.
        it.sh(
            "ctl put /registry/namespaces/kube-system x; ctl put /registry/leases/kube-system/a x
               ctl compact --physical $(revision); ctl defrag; etcd-recovery snapshot",
        )?;
        let keys = it.sh("keys")?;
        it.kill();
        it.sh(&format!("rm -r var/lib/etcd/relight-set-aside; {SAVE}"))?;
        repair(it, "sed -i s,namespaces/kube-system,namespaces/other-space, $db", LOSSLESS)?;
        it.prints("keys", &keys)
    })
}

fn damage_within_a_large_value_is_found_whether_it_is_older_than_the_snapshot_or_not() -> Result<()>
{
    // It changes one byte in each copy of the value that is made of this letter.
    let change = |letter: char| {
        format!(
            r#"python3 -c 'import sys; file = open(sys.argv[1], "r+b"); old = b"{letter}" * 8000
data = file.read().replace(old + b"!", old + b"?"); file.seek(0); file.write(data)' $db"#
        )
    };
    with_etcd(|it| {
        it.sh(&format!(
            r#"large() {{ printf '%08000d!' 0 | tr 0 $1; }}
               large y | ctl put /registry/early; {ONCE}; head -c 20000 /dev/zero | ctl put /registry/zeros
               printf 'mod("/registry/late") = "0"\n\nput /registry/late %s\n\n\n' $(large z) | ctl txn | grep SUCCESS
               write more 6; ctl defrag"#
        ))?;
        let keys = it.sh("keys")?;
        it.kill();
        let data = it.sh(&format!("{SAVE}; {DATA}"))?;
        it.try_sh(ONCE)?.expect(3, "EtcdUnreachable")?;
        // A list of values that is itself damaged proves nothing.
        it.try_sh(&format!("garble relight/*/snapshots/1/values; {ONCE}"))?
            .expect(3, "EtcdUnreachable")?;
        it.prints(DATA, &data)?;
        for letter in ['y', 'z'] {
            repair(it, &change(letter), LOSSLESS).and_then(|()| it.prints("keys", &keys))?;
        }
        // No later write is given up for one value.
        it.kill();
        let no_replay = "mv $(wal) $member/wal/0000000000000001-0000000000000003.wal; rm relight/*/snapshots/1/*.snap $(ls $member/snap/*.snap | head -n 1)";
        let data = it.sh(&format!("{LOAD}; {}; {no_replay}; {DATA}", change('z')))?;
        it.try_sh(ONCE)?.expect(3, "would lose more than that value")?;
        it.prints(DATA, &data)
    })
}

fn a_database_with_a_broken_object_or_key_does_not_stand_in_for_a_lost_wal() -> Result<()> {
    // An object with one field of 9,000 bytes, in Kubernetes' envelope.
    const PUT: &str = r#"python3 -c 'import sys; sys.stdout.buffer.write(b"k8s\0\x12\xab\x46\x12\xa8\x46" + b"y" * 9000 + b"\x1a\x03end")' | ctl put /registry/late"#;
    const BREAK: &str = r#"python3 -c 'import sys; file = open(sys.argv[1], "r+b")
data = file.read().replace(b"y\x1a\x03end", bytes(6)); file.seek(0); file.write(data)' $db"#;
    const FOREIGN_KEY: &str = r#"python3 -c 'import re, sys; file = open(sys.argv[1], "r+b")
data = re.sub(rb"_(\0{8}\n./registry/late)", rb"?\1", file.read(), flags=re.S); file.seek(0); file.write(data)' $db"#;
    const TOOL_PANICS: &str = r#"printf '#!/bin/sh\ncase "$*" in *snap/db*) echo panic: runtime error >&2; exit 2; esac
        exec %s "$@"' $(command -v etcdutl) >tool; install tool relight/etcd-recovery/tools/etcdutl"#;
    with_etcd(|it| {
        drop(serve(it, "")?);
        it.sh(&format!("{PUT}; ctl defrag"))?;
        it.kill();
        it.sh(SAVE)?;
        repair(it, "rm -r $member/wal", "restored from its own database")?;
        [BREAK, FOREIGN_KEY, TOOL_PANICS].into_iter().try_for_each(|damage| {
            repair(it, &format!("rm -r $member/wal; {damage}"), "restored from snapshot 1")
                .context(damage)
        })
    })
}

fn what_etcd_mends_by_itself_is_left_alone() -> Result<()> {
    // The first two pages each hold the number of a transaction, at byte 64.
    const NEWER_META_PAGE: &str =
        "zero $db $(($(od -An -tu8 -j 64 -N 8 $db) < $(od -An -tu8 -j 4160 -N 8 $db)))";
    const TORN_RECORD: &str = r#"python3 -c 'import sys
file = open(sys.argv[1], "r+b"); end = (len(file.read(1 << 25).rstrip(b"\0")) + 7) // 8 * 8
file.seek(end); file.write((2000).to_bytes(8, "little") + b"\x08\x02\x10")' $(wal)"#;
    with_etcd(|it| {
        it.sh(&format!("write first 12; {ONCE}"))?;
        for mended in [NEWER_META_PAGE, TORN_RECORD, "garble $(ls $member/snap/*.snap | tail -n 1)"]
        {
            // Each commit of the database makes the older meta page as good as the newer.
            let keys = it.sh("ctl snapshot save unused.db >/dev/null 2>&1; write more 1; ctl snapshot save unused.db >/dev/null 2>&1; keys")?;
            it.kill();
            let data = it.sh(&format!("{mended}; {DATA}"))?;
            it.try_sh(ONCE)?.expect(3, "EtcdUnreachable")?;
            it.prints(DATA, &data).and_then(|()| it.start()).context(mended)?;
            it.prints("keys", &keys)?;
        }
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..rounds(3)? {
            let _load = it.run_beside("exec >/dev/null 2>&1; while :; do write a 9 & write b 9 & write c 9; ctl compact $(revision); done")?;
            // The moment of the kill is the test's input.
            std::thread::sleep(std::time::Duration::from_millis(random.u64(100..600)));
            it.kill();
            let data = it.sh(DATA)?;
            it.try_sh(ONCE)?.expect(3, "EtcdUnreachable")?;
            it.prints(DATA, &data).and_then(|()| it.start())?;
        }
        Ok(())
    })
}

fn an_old_clusters_snapshots_keep_up_with_its_wal() -> Result<()> {
    // A write with a lease that does not exist fails, after it has gone into the WAL.
    const FILL_WAL: &str = "head -c 1400000 /dev/zero | tr '\\0' x >big
        until [ $(ls $member/wal/*.wal | wc -l) = 3 ]; do ! ctl put --lease 1 big <big 2>/dev/null; done";
    with_etcd(|it| {
        let service = serve(it, "--snapshot-delay 1h")?;
        it.sh(FILL_WAL)?;
        it.sh("write a 7")?;
        wait::until("there is a second snapshot", || it.sh("test -e relight/*/snapshots/2"))?;
        drop(service);
        let keys = it.sh("write b 12; keys")?;
        it.kill();
        // etcd removes its oldest file like this.
        it.sh(&format!("rm $(wal 3); {SAVE}"))?;
        for (damage, words) in [
            ("garble $db", "snapshot 2 and the WAL"),
            ("truncate -s 9 $member/snap/*.snap", "its own database and the WAL"),
        ] {
            repair(it, damage, words).and_then(|()| it.prints("keys", &keys)).context(damage)?;
        }

        // This repair keeps only the last file of the WAL, which snapshot 1 does not reach.
        repair(it, "rm -r relight/*/snapshots/2; garble $(wal 2)", "its own database and the WAL")?;
        it.try_sh(ONCE)?.expect(0, "Took snapshot 2").map(drop)
    })
}

fn a_wal_is_never_replayed_across_a_restore() -> Result<()> {
    with_etcd(|it| {
        it.sh("write kept 3; etcd-recovery snapshot; write undone 3; etcd-recovery snapshot")?;
        it.try_sh("etcd-recovery restore 1")?.expect(1, "add --yes")?;
        it.sh("etcd-recovery restore 1 --yes")?;
        it.start()?;
        it.prints("ctl get --prefix --keys-only /registry/secrets | grep -c .", "3")?;
        // The new WAL gets entries of the same indexes as both snapshots have.
        let first_revision = it.sh("write new 10; revision")?;
        it.kill();
        it.try_sh(&format!(": >$db; rm $member/snap/*.snap; {ONCE}"))?
            .expect(3, "a restore loses changes")?;

        it.sh("etcd-recovery restore 1 --yes")?;
        it.start()?;
        it.sh(&format!("test $(revision) -gt {first_revision}")).map(drop)
    })
}

fn any_tool_in_the_image_that_can_restore_is_used_and_a_lack_is_reported() -> Result<()> {
    // The etcdctl of 3.6 prints its general help for a verb that it lacks.
    const IMAGE: &str = r#"mkdir image; cp bin/etcd image/; ln -sf $PWD/image/etcd bin/
        printf '#!/bin/sh\necho save\n' >image/etcdctl; chmod +x image/etcdctl"#;
    let new_image = |change: &str| {
        format!(
            "{change}; cd etc/kubernetes/manifests; sed -i 's/image: .*/&1/' etcd.yaml; touch -d '1 hour ago' etcd.yaml; {ONCE}"
        )
    };
    with_etcd(|it| {
        it.kill();
        it.sh(IMAGE)?;
        it.start()?;
        it.try_sh(&format!("{ONCE}; etcd-recovery status"))?.expect(0, "EtcdCannotBeRestored")?;
        let keys = it.sh("write a 7; keys")?;
        it.kill();
        it.try_sh(&format!("garble $db; {ONCE}"))?.expect(0, LOSSLESS)?;
        it.start().and_then(|()| it.prints("keys", &keys))?;
        it.try_sh("etcd-recovery restore 1 --yes")?.expect(1, "no tool that can restore")?;
        it.prints("keys", &keys)?;

        // The second image has no such tool either, so that of the first is kept.
        for change in ["cp bin/etcdctl image/etcdctl-3.5.30", "rm image/etcdctl-3.5.30"] {
            it.sh(&new_image(change))?;
            it.sh("! etcd-recovery status | grep EtcdCannotBeRestored")?;
            it.sh("etcd-recovery restore 1 --yes").and_then(|_| it.start()).context(change)?;
        }
        Ok(())
    })
}

fn a_wal_that_has_lost_its_end_never_passes_for_whole() -> Result<()> {
    with_etcd(|it| {
        // A `.snap` file would show how far the WAL went.
        it.kill();
        it.sh("echo 10000 >snapshot-count")?;
        it.start()?;
        it.sh("write early 8")?;
        drop(serve(it, "")?);
        it.sh("write late 12")?;
        it.kill();
        it.sh(SAVE)?;
        for damage in [": >$db; zero $(wal) 1", "garble $db; zero $(wal) 4 9"] {
            repair(it, damage, "It was restored").context(damage)?;
            it.sh("ctl get /registry/secrets/early/8 | grep -q xxx; test $(revision) -gt 1000000")?;
        }
        Ok(())
    })
}

fn data_that_a_person_has_put_back_is_kept_and_protected() -> Result<()> {
    const OWN_RESTORE: &str = "etcdutl snapshot restore mine.db --data-dir mine --name node1 \
            --initial-cluster node1=https://192.0.2.10:2380 --initial-advertise-peer-urls https://192.0.2.10:2380
        rm -r $member/snap $member/wal; ! etcd-recovery run --once; mv mine/member/* $member/";
    with_etcd(|it| {
        it.sh(&format!("write early 3; ctl snapshot save mine.db; {ONCE}"))?;
        it.kill();
        it.sh("cp -a var/lib/etcd copy; etcd-recovery restore 1 --yes")?;
        for put_back in [OWN_RESTORE, "rm -r var/lib/etcd; cp -a copy var/lib/etcd"] {
            it.start()?;
            it.sh("write unwanted 9; etcd-recovery snapshot")?;
            it.kill();
            let data = it.sh(&format!("{put_back}; {DATA}"))?;
            it.try_sh(ONCE)?.expect(3, "EtcdUnreachable")?;
            it.prints(DATA, &data)?;

            it.start()?;
            it.sh("write wanted 2")?;
            drop(serve(it, "")?);
            let keys = it.sh("write later 2; keys")?;
            it.kill();
            it.try_sh(&format!("garble $db; {ONCE}"))?.expect(3, LOSSLESS)?;
            it.start().and_then(|()| it.prints("keys", &keys)).context(put_back)?;
            it.kill();
            // The next round begins from a copy that has the present identity.
            it.sh("rm -r copy; cp -a var/lib/etcd copy")?;
        }
        it.try_sh("etcd-recovery status")?.expect(3, "EtcdDataReplaced").map(drop)
    })
}

fn a_snapshot_that_a_person_has_decided_against_never_comes_back_by_itself() -> Result<()> {
    with_etcd(|it| {
        it.sh("write kept 3; etcd-recovery snapshot; write unwanted 3; etcd-recovery snapshot")?;
        it.sh("etcd-recovery restore 1 --yes")?;
        // The second time, the choice has had to last through the daemon's own restore.
        for _ in 0..2 {
            it.start()?;
            drop(serve(it, "")?);
            it.kill();
            it.try_sh(&format!(
                "rm -r var/lib/etcd/relight-set-aside relight/*/snapshots/3; {BOTH}; {ONCE}"
            ))?
            .expect(0, "restored from snapshot 1.")?;
        }
        it.start()?;
        it.sh("rm -r relight/*/snapshots; etcd-recovery snapshot; etcd-recovery snapshot")?;
        it.kill();
        it.try_sh(&format!("{BOTH}; {ONCE}"))?.expect(0, "restored from snapshot 2.").map(drop)
    })
}

fn an_etcd_that_has_started_with_damage_or_without_its_disk_is_reported() -> Result<()> {
    with_etcd(|it| {
        it.kill();
        it.sh("echo 10000 >snapshot-count")?;
        it.start()?;
        it.sh("ctl put /registry/minions/node2 node; write early 2; etcd-recovery snapshot; write late 20")?;
        it.kill();
        it.sh("mkdir -m 700 other")?;
        for (code, words) in
            [(3, "continue snapshot 1"), (0, ""), (3, "continue snapshot 3"), (0, "")]
        {
            it.sh("mv var/lib/etcd left; mv other var/lib/etcd; mv left other")?;
            it.start()?;
            it.try_sh(ONCE)?.expect(code, words)?;
            it.kill();
        }

        it.start()?;
        it.sh(&format!("write later 20; rm -r relight/*/snapshots/[13]; {ONCE}"))?;
        it.kill();
        it.sh("rm -f $db $member/snap/*.snap; zero $(wal) 8")?;
        let _service = it.spawn("etcd-recovery run", "service.log")?;
        wait::until("the repair is refused", || it.sh("grep 'Nothing was changed' service.log"))?;
        it.start()?;
        wait::until("it is reported", || it.sh("grep 'does not continue snapshot 5' service.log"))
            .map(drop)
    })
}

fn a_stop_in_the_middle_of_a_restore_does_not_forbid_it() -> Result<()> {
    with_etcd(|it| {
        drop(serve(it, "")?);
        it.kill();
        it.sh(&format!(
            "{BOTH}; etcd-recovery run 2>service.log & until [ -e var/lib/etcd/relight-restore ]; do :; done; kill $!; wait"
        ))?;
        it.try_sh(ONCE)?.expect(0, "restored from snapshot 1").map(drop)
    })
}

fn a_member_that_is_left_alone_is_repaired() -> Result<()> {
    with_etcd(|it| {
        it.sh("sed -i 's,--initial-cluster=,&gone=https://192.0.2.11:2380\\,,' etc/kubernetes/manifests/etcd.yaml")?;
        it.sh(&format!("write a 3; {ONCE}"))?;
        it.kill();
        it.try_sh(&format!("garble $db; {ONCE}"))?.expect(0, LOSSLESS)?;
        it.try_sh(&format!("garble $db; rm relight/*/cluster.json; {ONCE}"))?
            .expect(3, "etcd has other members")
            .map(drop)
    })
}

fn other_members_other_nodes_and_a_reset_forbid_a_repair() -> Result<()> {
    fn refuses(it: &mut Etcd, damage: &str, words: &str) -> Result<()> {
        it.kill();
        let data = it.sh(&format!("{SAVE}; {damage}; {DATA}"))?;
        it.try_sh(ONCE)?.expect(3, words)?;
        it.prints(DATA, &data)?;
        it.sh(LOAD).and_then(|_| it.start())
    }
    with_etcd(|it| {
        let service = serve(it, "")?;
        it.sh(&format!("kill {}", service.id()))?;
        wait::until("it has stopped", || it.sh("grep 'isCurrent.*false' relight/*/cluster.json"))?;
        refuses(it, BOTH, "nothing proves that etcd has only this member")?;

        drop(serve(it, "")?);
        it.sh("ctl put /registry/minions/node2 node; ctl defrag")?;
        refuses(it, "garble $(wal)", "another Node, node2")?;
        it.sh(ONCE)?;
        refuses(it, BOTH, "another Node, node2")?;
        it.kill();
        it.try_sh(&format!("garble $db; {ONCE}"))?.expect(0, LOSSLESS)?;
        it.start()?;

        // Only the WAL and the database know of this member.
        it.sh("ctl member add node2 --learner --peer-urls https://192.0.2.10:2390; ctl defrag")?;
        refuses(it, "garble $db", "etcd has other members")?;
        refuses(it, "garble $(wal)", "etcd has other members")?;
        it.try_sh("etcd-recovery restore 1 --yes")?.expect(1, "other members")?;

        // This is what `kubeadm reset` and `kubeadm init` do.
        it.kill();
        it.sh(&format!("rm -r var/lib/etcd/* etc/kubernetes/*; {ONCE}; test ! -e $member"))?;
        it.sh("setup 'certs all' 'kubeconfig all' 'etcd local'; mv $pki/ca.crt .; : >$pki/ca.crt")?;
        it.sh(&format!("! {ONCE}; ! {ONCE}; test ! -s $pki/ca.crt; mv ca.crt $pki/"))?;
        it.start()?;
        it.try_sh("etcd-recovery restore 1 --yes")?.expect(1, "earlier cluster")?;
        refuses(it, BOTH, "EtcdDamaged")?;

        it.kill();
        it.try_sh("ip address del 192.0.2.10 dev lo; etcd-recovery status")?
            .expect(3, "AddressChanged")
            .map(drop)
    })
}

fn a_crash_loop_is_ended_and_a_killed_repair_or_snapshot_leaves_nothing_half_made() -> Result<()> {
    let kill_at = |command: &str, moment: &str| {
        format!(
            "setsid {command} 2>>killed.log & until [ -e {moment} ] || ! kill -0 $! 2>/dev/null; do :; done; kill -KILL -$! || true; wait"
        )
    };
    with_etcd(|it| {
        it.sh(ONCE)?;
        let service = serve(it, "--snapshot-delay 0s")?;
        it.sh("ctl put /registry/leases/a b; ctl put /registry/events/a b; ctl put /registry/minions/node1 again")?;
        it.sh("write a 1")?;
        await_snapshot(it)?;
        it.prints("ls relight/*/snapshots", "1\n2")?;
        let keys = it.sh("write b 8; ctl defrag >/dev/null; keys")?;
        it.kill();
        it.sh("zero $db 2 9")?;
        // The service may be quicker than this start.
        if it.start().is_err() {
            wait::until("it is repaired", || it.sh("grep 'nothing is lost' service.log"))?;
            it.start()?;
        }
        it.prints("keys", &keys)?;
        drop(service);

        for moment in [
            "snapshots/.relight-unfinished",
            "snapshots/.relight-unfinished/db",
            "snapshots/.relight-unfinished/snapshot.json",
        ] {
            it.sh(&kill_at("etcd-recovery snapshot", &format!("relight/etcd-recovery/{moment}")))?;
        }
        it.sh("for file in relight/*/snapshots/*/db; do etcdutl snapshot restore $file --data-dir restored 2>/dev/null; rm -r restored; done")?;
        it.kill();
        it.sh(&format!("rm -r var/lib/etcd/relight-set-aside; garble $db; {SAVE}"))?;
        for moment in [
            "relight-replay",
            "relight-replay/member/snap/db",
            "relight-replay/member/wal/0.tmp",
            "relight-replay/repair.txt",
            "relight-set-aside/1",
        ] {
            it.sh(&format!(
                "{LOAD}; {}; {ONCE} || true",
                kill_at(ONCE, &format!("var/lib/etcd/{moment}"))
            ))?;
            it.start().and_then(|()| it.prints("keys", &keys)).context(moment)?;
            it.kill();
        }

        // An etcd that starts during a repair has the old database open. It must not go on with that.
        it.sh(&format!("{LOAD}; {ONCE}; rm -r var/lib/etcd/relight-set-aside $member/wal"))?;
        let repair = it.spawn(ONCE, "once.log")?;
        it.sh(&format!(
            "until [ -e var/lib/etcd/relight-restore ]; do :; done; kill -STOP {}",
            repair.id()
        ))?;
        let mut early = it.launch()?;
        wait::until("etcd has opened it", || {
            it.sh(&format!("ls -l /proc/{}/fd | grep snap/db", early.id()))
        })?;
        it.sh(&format!("kill -CONT {}", repair.id()))?;
        wait::until("it is ended", || early.has_ended()?.then_some(()).context("it runs")).map(drop)
    })
}

const FILES: &str = "cd etc/kubernetes; find . -type f -printf '%i %m ' -exec sha256sum {} \\;";

fn torn_files_are_put_back_and_no_others() -> Result<()> {
    with_etcd(|it| {
        it.sh("echo 'kind: KubeletConfiguration' >var/lib/kubelet/config.yaml; echo 'kind: Pod' >etc/kubernetes/manifests/mine.yaml")?;
        let files = it.sh(&format!("{ONCE}; {FILES}"))?;
        // A cut in a renewal leaves a new key beside an empty certificate.
        it.sh("cp $pki/ca.key $pki/apiserver.key; : >$pki/apiserver.crt; : >etc/kubernetes/manifests/etcd.yaml
               truncate -s -300 etc/kubernetes/admin.conf; zero var/lib/kubelet/config.yaml 0")?;
        it.try_sh("etcd-recovery status")?.expect(3, "TornControlPlaneFile")?;
        let _service = serve(it, "")?;
        wait::until("they are put back", || it.prints(FILES, &files))?;
        it.prints("cat var/lib/kubelet/config.yaml", "kind: KubeletConfiguration")?;
        it.sh("cmp $pki/ca.key relight/*/set-aside/apiserver.key.*")?;

        it.sh("cd etc/kubernetes; echo 'kind: Changed' >manifests/mine.yaml; rm super-admin.conf")?;
        wait::until("the copies follow", || {
            it.sh("grep -q Changed relight/*/files.json; ! grep -q super-admin.conf relight/*/files.json")
        })?;
        let files = it.sh(FILES)?;
        // Somebody may be writing it, so the service only reports it.
        it.sh(": >etc/kubernetes/manifests/mine.yaml")?;
        wait::until("it is reported", || it.sh("grep 'changed while the node ran' service.log"))?;
        it.sh(ONCE)?;
        it.prints(FILES, &files)?;

        let mistake =
            "cp etc/kubernetes/scheduler.conf .; echo 'users: [' >etc/kubernetes/scheduler.conf";
        it.try_sh(&format!("{mistake}; {ONCE}"))?.expect(3, "no longer parses")?;
        it.sh("grep 'users: .$' etc/kubernetes/scheduler.conf; cat scheduler.conf >etc/kubernetes/scheduler.conf")?;

        let short = "printf '%-4096s' 'kind: Cha' >etc/kubernetes/manifests/mine.yaml";
        it.try_sh(&format!("{short}; {ONCE}"))?.expect(3, "seems to be cut short")?;
        it.sh(&format!(": >etc/kubernetes/manifests/mine.yaml; {ONCE}"))?;
        it.prints(FILES, &files)?;
        it.try_sh(&format!(": >etc/kubernetes/super-admin.conf; {ONCE}"))?
            .expect(3, "there is no copy")
            .map(drop)
    })
}

fn the_api_servers_manifest_and_the_files_that_it_names_are_put_back() -> Result<()> {
    const SETUP: &str = r#"mkdir keys; echo 'kind: EncryptionConfiguration' >keys/now.yaml; cat >>kubeadm.yaml <<END
apiServer:
  extraArgs: [{name: encryption-provider-config, value: /keys/now.yaml}]
  extraVolumes: [{name: keys, hostPath: $PWD/keys, mountPath: /keys}]
END
        setup 'control-plane apiserver'; cd etc/kubernetes/manifests
        { printf '#%0*d\n' $((4200 - $(wc -c <kube-apiserver.yaml))) 0; cat kube-apiserver.yaml; } >../../../whole.yaml
        cd ../../..; cp whole.yaml etc/kubernetes/manifests/kube-apiserver.yaml"#;
    const MANIFEST: &str = "etc/kubernetes/manifests/kube-apiserver.yaml";
    with_etcd(|it| {
        it.sh(&format!("{SETUP}; {ONCE}; : >keys/now.yaml; truncate -s 4096 {MANIFEST}; {ONCE}"))?;
        it.sh(&format!("cmp whole.yaml {MANIFEST}; grep Encryption keys/now.yaml"))?;
        // A disk that lies tears both an edited file and the copies, which were written just after it.
        it.sh(&format!("echo 'more: keys' >>keys/now.yaml; {ONCE}"))?;
        it.sh(&format!(
            "truncate -s 0 keys/now.yaml relight/*/files.json; {ONCE}; grep Encryption keys/now.yaml"
        ))?;
        it.sh(&format!(
            "mount -t tmpfs none keys; echo 'key: hidden' >keys/now.yaml; {ONCE}; test -z \"$(grep -r hidden relight/*/files.json)\""
        ))?;
        it.try_sh(&format!("rm {MANIFEST}; {ONCE}; touch {MANIFEST}; {ONCE}"))?
            .expect(3, "there is no copy")
            .map(drop)
    })
}

fn expired_certificates_are_renewed() -> Result<()> {
    const EXPIRE: &str = r#"
        echo 'certificateValidityPeriod: 1s' >>kubeadm.yaml; rm $pki/apiserver.* etc/kubernetes/scheduler.conf etc/kubernetes/kubelet.conf
        setup 'certs apiserver' 'kubeconfig scheduler' 'kubeconfig kubelet'
        awk '/client-.*-data/ { print $2 | "base64 -d"; close("base64 -d") }' etc/kubernetes/kubelet.conf >var/lib/kubelet/pki/kubelet-client-current.pem"#;
    const NAMES: &str = "openssl x509 -noout -subject -ext subjectAltName -in $pki/apiserver.crt
        openssl x509 -noout -subject -in var/lib/kubelet/pki/kubelet-client-current.pem";
    with_etcd(|it| {
        let names = it.sh(&format!("{EXPIRE}; {NAMES}"))?;
        wait::until("they have expired", || {
            it.prints("etcd-recovery status | grep -c CertificateExpired", "3")
        })?;
        it.try_sh(&format!("mv $pki/ca.key .; {ONCE}"))?
            .expect(3, "the CA's key is not on this node")?;
        // Every cluster's CA has the same name.
        it.try_sh(&format!("mv $pki/ca.crt .; setup 'certs ca'; {ONCE}"))?
            .expect(3, "another CA has signed it")?;
        it.sh(&format!("mv ca.crt ca.key $pki/; {ONCE}; etcd-recovery status"))?;
        it.prints(NAMES, &names)?;
        it.sh("openssl verify -CAfile $pki/ca.crt $pki/apiserver.crt var/lib/kubelet/pki/kubelet-client-current.pem")?;
        it.prints("python3 -c 'import json, sys; print(len(json.load(sys.stdin)[\"beforeRenewal\"]))' <relight/etcd-recovery/files.json", "3")
    })
}

fn a_certificate_goes_back_only_over_one_that_the_daemon_has_renewed() -> Result<()> {
    // No test may change this host's clock. So the API server's certificate is one that has expired, a
    // stand-in for kubeadm renews it for next year, and the daemon's copy of the old one is made valid.
    const SETUP: &str = r#"
        cat >sign <<END
#!/bin/sh -e
cd $PWD; rm -f index; touch index; echo 10 >serial
printf '[ca]\ndefault_ca=d\n[d]\ndatabase=index\nserial=serial\nnew_certs_dir=.\ndefault_md=sha256\npolicy=p\nx509_extensions=e\n[e]\nbasicConstraints=CA:false\n[p]\ncommonName=supplied\n' >ca.cnf
openssl req -new -key $pki/apiserver.key -subj /CN=\$1 -out request
openssl ca -batch -notext -config ca.cnf -cert $pki/ca.crt -keyfile $pki/ca.key -in request -out \$4 \
  -startdate \$(date -ud "\$2" +%Y%m%d%H%M%SZ) -enddate \$(date -ud "\$3" +%Y%m%d%H%M%SZ)
END
        rm bin/kubeadm; printf '#!/bin/sh\n%s renewed "1 year" "2 years" $2/etc/kubernetes/pki/apiserver.crt\n' $PWD/sign >bin/kubeadm
        chmod +x sign bin/kubeadm; cp $pki/apiserver.crt valid.crt
        ./sign expired '2 days ago' '1 day ago' $pki/apiserver.crt"#;
    const MAKE_VALID: &str = r#"python3 -c 'import json
path = "relight/etcd-recovery/files.json"; store = json.load(open(path)); old = store["beforeRenewal"][0]
old[min(old)] = open("valid.crt").read(); json.dump(store, open(path, "w"))'"#;
    const SUBJECT: &str =
        "openssl x509 -noout -subject -in $pki/apiserver.crt | grep -o '[a-z-]*$'";
    with_etcd(|it| {
        // Neither the old nor the new one is valid now, so it is renewed again.
        it.try_sh(&format!("{SETUP}; {ONCE} 2>/dev/null; {ONCE}"))?
            .expect(0, "is not valid before")?;
        it.sh(&format!("{MAKE_VALID}; cp $pki/apiserver.crt renewed.crt"))?;
        it.try_sh(&format!("./sign mine '1 year' '2 years' $pki/apiserver.crt; {ONCE}"))?
            .expect(3, "the clock may be behind")?;
        it.prints(SUBJECT, "mine")?;
        it.sh(&format!(
            "cp renewed.crt $pki/apiserver.crt; {ONCE}; cmp valid.crt $pki/apiserver.crt"
        ))?;

        // A new certificate also stays when only its key is torn.
        it.sh(&format!(
            "./sign mine '1 day ago' '1 year' $pki/apiserver.crt; : >$pki/apiserver.key; {ONCE}"
        ))?;
        it.prints(&format!("test -s $pki/apiserver.key; {SUBJECT}"), "mine")
    })
}
