//! Benchmarks of etcd-recovery on the machine: seeded damage, plain cuts, cuts within its own work, and
//! its cost with a large database.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use relight_lab::damage::EtcdDamage;
use relight_lab::lone_etcd::with_etcd;
use relight_lab::{ETCD_RECOVERY, Lab, Namespace, etcd_load, spread, wait};

use crate::boots;
use crate::usage::Usage;

pub const SNAPSHOTS: &str = "/var/lib/relight-state/etcd-recovery/snapshots";
/// This is more than twice the time of a plain boot.
const TIME_TO_RECOVER: Duration = Duration::from_secs(100);

pub fn damage_with_relight(namespace: &Namespace<'_>) -> Result<()> {
    damage(namespace, &[])
}

pub fn damage_on_stock(namespace: &Namespace<'_>) -> Result<()> {
    damage(namespace, &Lab::relight_units())
}

/// Half of the trials start from the disk of a young cluster that was cut under load. The others start
/// from that of an old one, whose WAL no longer goes back to its first write. `AGE=young` or `AGE=old` runs one half.
fn damage(namespace: &Namespace<'_>, masked: &[&str]) -> Result<()> {
    let (lab, half) = (namespace.lab, crate::rounds(40)? as u64 / 2);
    let disk = Lab::stage()?.with_file_name("bench-disk.img");
    let (mut plain, mut restored, mut passed) = (Vec::new(), Vec::new(), 0);
    let mut halves = vec![("young", 0..half), ("old", half..2 * half)];
    halves.retain(|(age, _)| std::env::var("AGE").ok().is_none_or(|wanted| wanted == *age));
    let trials = halves.len() as u64 * half;
    for (age, seeds) in halves {
        if age == "old" {
            put(lab, 11_000, 36 << 10, Keep::OnlyInWal)?;
            wait::until("etcd has dropped its first WAL file", || {
                lab.sh("! ls /var/lib/etcd/member/wal/0000000000000000-*.wal")
            })?;
        }
        await_snapshot(lab)?;
        let written = etcd_load::during(namespace, || lab.cut())?;
        lab.save_disk(&disk)?;
        for seed in seeds {
            let damage = EtcdDamage::seeded(seed, age == "old");
            lab.on_disk(&damage.script)?;
            let trial = || -> Result<String> {
                let seconds = boot(lab, masked)?;
                let lost = written.take_lost(namespace)?;
                ensure!(lost == 0 || damage.harms_wal, "{lost} writes are lost");
                let repairs = lab.sh("etcd-recovery repairs -o json")?;
                let repair =
                    ["EtcdRestored", "EtcdDamaged"].into_iter().find(|it| repairs.contains(it));
                restored.extend(repair.map(|_| seconds));
                let (repair, count) = (repair.unwrap_or("no repair"), written.count());
                Ok(format!("{repair}; {seconds:.0} s; {lost} of {count} writes lost"))
            };
            passed += report(lab, &format!("{age} {seed} ({})", damage.name), trial)?;
            lab.cut()?;
            lab.restore_disk(&disk)?;
        }
        plain.push(boot(lab, masked)?);
        ensure!(written.take_lost(namespace)? == 0, "writes are lost with no damage");
    }
    println!("  the API is back, with all that a whole WAL has: {passed} of {trials}");
    println!("  from power-on to the API with a repair, s: {}", spread::of(restored));
    println!("    with no damage: {}", spread::of(plain));
    Ok(fs_err::remove_file(disk)?)
}

/// Cuts the power while etcd is under load, and makes no other damage.
pub fn cuts(namespace: &Namespace<'_>) -> Result<()> {
    let (lab, rounds) = (namespace.lab, crate::rounds(30)?);
    let (mut acknowledged, mut lost, mut boots) = (0, 0, Vec::new());
    await_snapshot(lab)?;
    for _ in 0..rounds {
        let written = etcd_load::during(namespace, || lab.cut())?;
        boots.push(boot(lab, &[])?);
        acknowledged += written.count();
        lost += written.take_lost(namespace)?;
    }
    println!("  writes lost in {rounds} cuts: {lost} of {acknowledged}");
    println!("  from power-on to the API, s: {}", spread::of(boots));
    println!("  {}", lab.sh("etcd-recovery repairs")?);
    Ok(())
}

/// Kills a snapshot, a replay and a restore as soon as each of their files appears, and cuts the power.
pub fn steps(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    // The database has all writes a moment after the last, so that even a restore from it loses none.
    const STOP_ETCD: &str =
        "systemctl stop kubelet; pkill -KILL kube-; sleep 1; pkill -KILL -x etcd
        rm -rf /var/lib/etcd/relight-set-aside";
    // The low priority of the work lets this see a file that lasts only for a moment.
    const STOP_AT: &str = r#"
import os, signal, subprocess, sys, time
work = subprocess.Popen(["chrt", "--idle", "0"] + sys.argv[2:], process_group=0, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
while not os.path.exists(sys.argv[1]):
    assert work.poll() is None, "it has ended before the file was seen"
    time.sleep(0.0005)
os.killpg(work.pid, signal.SIGKILL)"#;
    let (replay, restore) = ("truncate -s 8K snap/db", "rm -r wal");
    let mut passed = 0;
    let steps = [
        (None, ".relight-unfinished/db"),
        (None, ".relight-unfinished/snapshot.json"),
        (Some(replay), "relight-replay/member/snap/db"),
        (Some(replay), "relight-replay/member/wal/0.tmp"),
        (Some(replay), "relight-replay/repair.txt"),
        (Some(restore), "relight-restore/member/snap/db"),
        (Some(restore), "relight-restore/member/wal"),
        (Some(restore), "relight-restore/repair.txt"),
        (Some(restore), "relight-set-aside/1"),
    ];
    for (number, (damage, file)) in steps.into_iter().enumerate() {
        await_snapshot(lab)?;
        lab.kubectl(&format!("create configmap step{number}"))?;
        let (folder, verb) = match damage {
            None => (SNAPSHOTS, "snapshot"),
            Some(damage) => {
                lab.sh(&format!(
                    "systemctl kill -s STOP {ETCD_RECOVERY}; {STOP_ETCD}; cd /var/lib/etcd/member; {damage}; sync -f /"
                ))?;
                ("/var/lib/etcd", "run --once")
            }
        };
        lab.cut_after(&format!("cd {folder}; python3 -c '{STOP_AT}' {file} etcd-recovery {verb}"))?;
        passed += report(lab, file, || {
            let seconds = boot(lab, &[])?;
            lab.kubectl(&format!("get configmap step{number}"))?;
            wait::until("all is well", || lab.sh("etcd-recovery status"))?;
            lab.sh(&format!(
                "for file in {SNAPSHOTS}/*/db; do etcdutl snapshot status $file; done"
            ))?;
            Ok(format!("{seconds:.0} s"))
        })?;
    }
    println!("  survived: {passed} of {}", steps.len());
    Ok(())
}

/// The kubelet's start and the daemon's memory, with a database of 100 MiB.
pub fn large(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    let size =
        || anyhow::Ok(lab.sh("stat -c %s /var/lib/etcd/member/snap/db")?.parse::<u64>()? >> 20);
    lab.sh(&format!("systemctl stop {ETCD_RECOVERY}"))?;
    while size()? < 100 {
        put(lab, 500, 32 << 10, Keep::InDatabase)?;
    }
    lab.sh(&format!("rm -r {SNAPSHOTS}; systemctl start {ETCD_RECOVERY}"))?;
    await_snapshot(lab)?;
    let Usage { resident, peak, .. } = Usage::of(lab, ETCD_RECOVERY)?;
    println!("  memory with {} MiB: {resident:.2} MiB, and at most {peak:.2}", size()?);

    boots::kubelet_delay(lab, &[ETCD_RECOVERY])
}

/// The memory that a snapshot of 1 GiB takes. etcd runs alone on the host, because a process on the machine cannot map so much.
pub fn memory() -> Result<()> {
    for (kibibytes, in_one_write) in [(4, 128), (32, 32)] {
        with_etcd(|it| {
            it.kill();
            it.sh("echo 100 >snapshot-count")?;
            it.start()?;
            it.sh(&format!(
                r#"head -c {kibibytes}K /dev/zero | tr '\0' x >value
                   for n in $(seq 2048); do
                     [ $(ctl endpoint status -w fields | awk '/"DBSize"/ {{ print $3 }}') -lt $((1 << 30)) ] || break
                     awk -v n=$n 'BEGIN {{ print "" }} {{ for (i = 0; i < {in_one_write}; i++) print "put /" n "/" i, $0 }} END {{ print "\n" }}' value | ctl txn >/dev/null
                   done"#
            ))?;
            let (start, daemon) = (Instant::now(), it.spawn("etcd-recovery run", "service.log")?);
            let took =
                wait::until("there is a snapshot", || it.sh("grep -o 'Took.*' service.log"))?;
            let memory = it.sh(&format!(
                r#"awk '/VmHWM|VmRSS/ {{ printf "%s %.2f MiB ", $1, $2 / 1024 }}' /proc/{}/status"#,
                daemon.id()
            ))?;
            println!("  values of {kibibytes} KiB: {memory}, {:.0?}. {took}", start.elapsed());
            Ok(())
        })?;
    }
    Ok(())
}

/// Runs `trial` and prints its outcome. Returns 1 if it has passed.
fn report(lab: &Lab, name: &str, trial: impl FnOnce() -> Result<String>) -> Result<u32> {
    let outcome = trial();
    match &outcome {
        Ok(words) => println!("  {name}: {words}"),
        Err(error) => {
            println!("  {name}: FAILED, {error:#}; see {}", lab.save_evidence(name)?.display())
        }
    }
    Ok(outcome.is_ok().into())
}

/// Returns the seconds from power-on until the API server takes a write.
fn boot(lab: &Lab, masked: &[&str]) -> Result<f64> {
    let powered_on = Instant::now();
    lab.boot_without(masked)?;
    wait::within(TIME_TO_RECOVER, "the API takes a write", || {
        lab.kubectl("get --raw /readyz --request-timeout=5s")?;
        lab.kubectl(&format!("annotate --overwrite namespace default boot={}", fastrand::u64(..)))
    })?;
    Ok(powered_on.elapsed().as_secs_f64())
}

fn await_snapshot(lab: &Lab) -> Result<()> {
    wait::until("there is a snapshot", || lab.sh(&format!("ls {SNAPSHOTS}/*/db"))).map(drop)
}

enum Keep {
    InDatabase,
    /// A write with a lease that does not exist fails, after it has gone into the WAL.
    OnlyInWal,
}

/// Writes `count` values of `size` bytes straight to etcd, which is much quicker than through the API server.
fn put(lab: &Lab, count: u32, size: u32, keep: Keep) -> Result<()> {
    const PUT: &str = r#"
import concurrent.futures, grpc, os, sys
count, size, lease = map(int, sys.argv[1:])
files = (open("/etc/kubernetes/pki/etcd/" + name, "rb").read() for name in ("ca.crt", "healthcheck-client.key", "healthcheck-client.crt"))
call = grpc.secure_channel("127.0.0.1:2379", grpc.ssl_channel_credentials(*files)).unary_unary("/etcdserverpb.KV/Put")
length = bytes([size & 127 | 128, size >> 7 & 127 | 128, size >> 14])
def put(_):
    try:
        call(b"\x0a\x10" + os.urandom(8).hex().encode() + b"\x12" + length + b"x" * size + bytes([0x18, lease]))
    except grpc.RpcError as error:
        assert lease, error
list(concurrent.futures.ThreadPoolExecutor(16).map(put, range(count)))
"#;
    let lease = u8::from(matches!(keep, Keep::OnlyInWal));
    lab.sh_with(&format!("python3 - {count} {size} {lease}"), PUT).map(drop)
}
