//! runtime-recovery, with containerd 1 and 2 alone, and beside a kubelet.

use std::time::Duration;

use anyhow::{Result, ensure};
use relight_lab::manifests::{pod, with};
use relight_lab::{Namespace, damage, wait};
use serde_json::{Value, json};

use crate::lone_containerd::{Containerd, with_each};

crate::runner::tests! {
    Beside: sound_layers_are_left_alone_and_each_kind_of_damage_is_mended,
        after_a_reboot_only_layers_that_were_not_synced_are_checked,
        a_torn_record_trusts_no_new_layer,
        blobs_that_a_cut_has_kept_from_their_names_are_put_in_place,
        without_a_good_blob_nothing_changes_until_the_image_comes_again,
        a_pulled_images_lost_blobs_are_fetched_again_once_its_registry_answers,
        on_a_nearly_full_disk_only_evident_damage_gets_a_copy,
        a_killed_repair_is_finished_by_the_next_run,
        damaged_databases_are_set_aside_and_the_images_come_back,
        a_torn_list_of_images_does_not_stop_that_repair,
        an_image_without_blobs_comes_back_with_its_layers_though_the_restore_is_killed,
        an_image_that_cannot_come_back_is_named_and_its_remains_are_kept,
        a_layer_that_only_one_database_lists_is_damage,
        a_valid_database_that_has_lost_its_namespace_is_damage,
        images_that_were_all_removed_just_before_a_cut_are_no_damage,
        a_restore_trusts_no_layer_that_is_damaged_or_that_it_did_not_make,
        databases_that_are_in_use_or_shared_are_left_alone,
        another_snapshotter_or_another_tools_container_is_left_alone;
    OnNode: an_image_that_arrives_just_before_a_cut_is_whole_afterwards,
        a_failed_start_has_the_layer_mended_and_its_pods_restarted_in_place,
        a_layer_that_has_lost_its_folder_is_mended_though_no_container_is_made,
        dead_namesakes_that_stop_containerd_are_removed_and_the_pod_runs_on;
}

/// On a new containerd, this unpacks the image's layers into the folders 1, 2 and 3.
const IMPORT: &str = "ctr images import image.tar";
const ONCE: &str = "runtime-recovery run --once";
const ALL: &str = "runtime-recovery run --once --all";
/// What a power cut does to a layer that was not synced.
const EMPTY_ALL: &str = "find $layers/[123]/fs -type f -exec truncate -s 0 {} +";
/// The names, kinds, owners, modes, links and content of the image's files.
const FILES: &str =
    "for n in 1 2 3; do tar -C $layers/$n/fs --sort=name --mtime=@0 -c . | digest; done";
const INODES: &str = "find $layers/[123] -printf '%i %p\\n'";
const REBOOT: &str =
    r#"sed -i 's/"bootId": "[^"]*"/"bootId": "earlier"/' relight/runtime-recovery/layers.json"#;
const OPAQUE: &str = "\"$layers/2/fs/opaque\", \"trusted.overlay.opaque\"";

fn python(call: &str) -> String {
    format!("python3 -c \"import os; {}\"", call.replace('"', "'"))
}

fn sound_layers_are_left_alone_and_each_kind_of_damage_is_mended() -> Result<()> {
    with_each(|it| {
        it.sh(&format!("{IMPORT}; NS=moby {IMPORT}; : >$layers/4/fs/gone"))?;
        let (files, inodes) = (it.sh(FILES)?, it.sh(INODES)?);
        it.try_sh(ALL)?.expect(0, "3 layers, of which 0 mended")?;
        it.prints(INODES, &inodes)?;

        it.sh(EMPTY_ALL)?;
        it.try_sh(&format!("{ALL} --dry-run"))?.expect(3, "3 damaged")?;
        it.prints(INODES, &inodes)?;
        it.try_sh(ALL)?.expect(0, "3 mended")?;
        it.prints(FILES, &files)?;
        it.prints("stat -c %s $layers/3/damaged-1/app/code", "0")?;
        it.try_sh("runtime-recovery status")?.expect(0, "snapshots/3/damaged-1")?;

        let not_opaque = python(&format!("os.removexattr({OPAQUE})"));
        for damage in [
            "rm $layers/2/fs/gone; rm -r $layers/1 $layers/3",
            &format!(
                "{not_opaque}; printf x | dd of=$layers/1/fs/bin/program bs=1 seek=200000 conv=notrunc"
            ),
        ] {
            it.sh(&format!("{damage}; {ALL}"))?;
            it.prints(FILES, &files)?;
            it.prints(&python(&format!("print(os.getxattr({OPAQUE}))")), "b'y'")?;
        }

        it.try_sh(&format!("rm $layers/2/fs/second; {ALL}"))?.expect(3, "mended 3 times before")?;
        it.try_sh("runtime-recovery status")?.expect(3, "LayerDamaged")?;
        it.sh(&format!("rm -r $layers/2/damaged-*; {ONCE}"))?;
        it.prints(FILES, &files)?;
        // No scratch snapshot is left, nothing has escaped, and the other namespace's layer is as it was.
        it.prints("ls $layers | wc -l; ls outside; ctr leases ls -q", "6")?;
        it.prints("stat -c %s $layers/4/fs/gone", "0")
    })
}

fn after_a_reboot_only_layers_that_were_not_synced_are_checked() -> Result<()> {
    with_each(|it| {
        it.sh(&format!("{ONCE}; {IMPORT}"))?;
        let files = it.sh(FILES)?;
        it.try_sh(&format!("{EMPTY_ALL}; {REBOOT}; runtime-recovery status"))?
            .expect(0, "3 suspect")?;
        it.try_sh(ONCE)?.expect(0, "3 mended")?;
        it.prints(FILES, &files)?;

        // The service syncs layers as they come, also after containerd has restarted. These have the old names.
        let service = it.spawn("runtime-recovery run", "service.log")?;
        it.kill()?;
        it.start()?;
        it.sh(&format!("ctr images rm --sync $(ctr images ls -q); {IMPORT}"))?;
        // This is sooner than the next routine pass.
        wait::within(Duration::from_secs(55), "the new layers are synced", || {
            it.prints("grep -c synced relight/runtime-recovery/layers.json", "3")
        })?;
        drop(service);
        it.sh(&format!("{REBOOT}; {ONCE}"))?;
        it.prints("runtime-recovery status | grep -c ' synced '", "3")
    })
}

fn a_torn_record_trusts_no_new_layer() -> Result<()> {
    with_each(|it| {
        it.sh(&format!("{ONCE}; {REBOOT}; {IMPORT}; {ONCE}; {EMPTY_ALL}"))?;
        it.sh(": >relight/runtime-recovery/layers.json")?;
        it.try_sh(ONCE)?.expect(0, "3 mended").map(drop)
    })
}

fn blobs_that_a_cut_has_kept_from_their_names_are_put_in_place() -> Result<()> {
    with_each(|it| {
        it.sh(&format!("{ONCE}; {IMPORT}; {REBOOT}"))?;
        let files = it.sh(FILES)?;
        it.kill()?;
        it.sh(&format!(
            "ingest=${{blobs%/*/*}}/ingest; mkdir $ingest/partial $ingest/moby; head -c 99 1.blob >$ingest/partial/data
             cp 3.blob $ingest/moby/data; printf moby/1/layer >$ingest/moby/ref; mv $blobs/$(digest <3.blob) away
             for it in manifest 2.blob; do mkdir $ingest/$it; mv $blobs/$(digest <$it) $ingest/$it/data; done
             {EMPTY_ALL}"
        ))?;
        let waiting = "find ${blobs%/*/*}/ingest -name data | cut -d/ -f4 | sort | xargs";
        it.sh(&format!("{MEND} --dry-run; flock $meta {MEND}"))?;
        it.prints(waiting, "2.blob manifest moby partial")?;
        it.try_sh(MEND)?.expect(0, "into containerd's store")?;
        it.prints(waiting, "moby partial")?;
        it.sh("mv away $blobs/$(digest <3.blob)")?;
        it.start()?;
        it.try_sh(ONCE)?.expect(0, "3 mended")?;
        it.prints(FILES, &files)
    })
}

fn without_a_good_blob_nothing_changes_until_the_image_comes_again() -> Result<()> {
    with_each(|it| {
        it.sh(&format!("{ONCE}; {IMPORT}; ctr content rm sha256:$(digest <3.blob); {REBOOT}"))?;
        let (files, inodes) = (it.sh(FILES)?, it.sh(INODES)?);
        it.try_sh(ONCE)?.expect(0, "LayerNotChecked")?;

        // The first blob still unpacks, to other content.
        it.sh("printf x | dd of=$blobs/$(digest <1.blob) bs=1 seek=100000 conv=notrunc; : >$blobs/$(digest <2.blob)")?;
        it.try_sh(ALL)?.expect(0, "Its blob is damaged")?;
        it.prints(FILES, &files)?;
        it.try_sh(&format!("{EMPTY_ALL}; {ALL}"))?.expect(3, "3 damaged")?;
        it.try_sh("runtime-recovery status")?.expect(3, "content fetch example.test/app:1")?;
        it.prints(INODES, &inodes)?;

        let _service = it.spawn("runtime-recovery run", "service.log")?;
        it.sh(&format!(
            "for n in 1 2; do ctr content rm sha256:$(digest <$n.blob); done; {IMPORT}"
        ))?;
        wait::until("the layers are mended", || it.sh("runtime-recovery status"))?;
        it.prints(FILES, &files)
    })
}

fn a_pulled_images_lost_blobs_are_fetched_again_once_its_registry_answers() -> Result<()> {
    // The registry is a folder that Python serves.
    const REGISTRY: &str = r#"
        mkdir -p registry/v2/app/manifests registry/v2/app/blobs
        for blob in oci/blobs/sha256/*; do cp $blob registry/v2/app/blobs/sha256:${blob##*/}; done
        for name in 1 sha256:$(digest <manifest); do cp manifest registry/v2/app/manifests/$name; done
        cat >registry.py <<END
import http.server as web, os
class Handler(web.SimpleHTTPRequestHandler):
    def guess_type(self, path): return "application/vnd.oci.image.manifest.v1+json"
server = web.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
with open("port", "w") as file: print(server.server_port, file=file)
os.chdir("registry")
server.serve_forever()
END"#;
    const PULL: &str =
        "ctr images pull --plain-http 127.0.0.1:$(cat port)/app@sha256:$(digest <manifest)";
    const STORE: &str = "ctr images ls; ctr content ls -q; cat $blobs/* | digest";
    with_each(|it| {
        it.sh(REGISTRY)?;
        let _registry = it.spawn("python3 registry.py", "registry.txt")?;
        wait::until("the registry runs", || it.sh("test -s port"))?;
        it.sh(&format!(
            "{PULL}; NS=moby {PULL}; ctr images label $(ctr images ls -q) mine=kept; {ONCE}"
        ))?;
        let (files, sound) = (it.sh(FILES)?, it.sh(STORE)?);
        it.sh("for namespace in k8s.io moby; do NS=$namespace ctr content rm sha256:$(digest <3.blob); done")?;
        wait::until("the blob is collected", || it.sh("test ! -e $blobs/$(digest <3.blob)"))?;
        it.try_sh(ALL)?.expect(0, "its blobs were discarded")?;

        let damaged = it.sh(&format!("{EMPTY_ALL}; echo x >$blobs/$(digest <1.blob); {STORE}"))?;
        it.try_sh(&format!("{ALL} --dry-run"))?.expect(3, "3 damaged")?;
        it.try_sh(&format!("mv registry/v2/app/blobs away; {ALL}"))?
            .expect(3, "ImageNotFetched")?;
        it.prints(STORE, &damaged)?;

        it.sh("mv away registry/v2/app/blobs")?;
        let service = it.spawn("runtime-recovery run", "service.log")?;
        wait::until("the layers are mended", || it.sh("runtime-recovery status"))?;
        it.prints(FILES, &files)?;
        wait::until("the image is as it was", || it.prints(STORE, &sound))?;

        // Neither the other namespace's layers nor a half-made folder hide one that is missing.
        // Its blob has a record and no file.
        drop(service);
        it.sh(&format!(
            "rm -r $layers/2 $blobs/$(digest <2.blob); mkdir -p $layers/new-1/fs; {ONCE}"
        ))?;
        it.prints(FILES, &files)?;

        it.sh(": >$blobs/$(digest <manifest)")?;
        let suspect = "sed -i s/checked/suspect/ relight/runtime-recovery/layers.json";
        for script in [ALL, &format!("{suspect}; {ONCE}"), "runtime-recovery status"] {
            it.try_sh(script)?.expect(0, "manifest is missing or damaged")?;
        }
        Ok(())
    })
}

fn on_a_nearly_full_disk_only_evident_damage_gets_a_copy() -> Result<()> {
    with_each(|it| {
        it.sh(&format!("{IMPORT}; mount -o remount,size=100m .; fallocate -l 80m filler"))?;
        let files = it.sh(FILES)?;
        it.try_sh(ALL)?.expect(0, "too little room for a second copy")?;
        it.try_sh(&format!("{EMPTY_ALL}; {ALL}"))?.expect(0, "3 mended")?;
        it.prints(FILES, &files)
    })
}

fn a_killed_repair_is_finished_by_the_next_run() -> Result<()> {
    with_each(|it| {
        it.sh(&format!("{ONCE}; {IMPORT}"))?;
        let files = it.sh(FILES)?;
        it.sh(&format!("{EMPTY_ALL}; {REBOOT}"))?;
        // It dies when a scratch snapshot exists, and when a good copy is about to replace a layer.
        for moment in ["5", "1/damaged-1", "2/damaged-1"] {
            it.sh(&format!(
                "{ONCE} 2>>once.log & until [ -e $layers/{moment} ] || [ -e $layers/3/damaged-1 ] || ! kill -0 $!; do :; done
                 kill -KILL $! || true; wait"
            ))?;
        }
        it.try_sh(ONCE)?.expect(0, "0 damaged and 0 suspect")?;
        it.prints(FILES, &files)?;
        it.prints("ls $layers; ctr leases ls -q", "1\n2\n3")
    })
}

const MEND: &str = "runtime-recovery run --once --databases";
const DATA: &str = "find root -type f -printf '%i %s %p\\n' | sort";

/// Zeroes all but the first two pages of a database.
fn zero(database: &str) -> String {
    format!(
        "size=$(stat -c %s {database}); truncate -s $((2 * $(getconf PAGESIZE))) {database}; truncate -s $size {database}"
    )
}

fn damaged_databases_are_set_aside_and_the_images_come_back() -> Result<()> {
    // This leaves the command only the capabilities that the unit has.
    const AS_THE_UNIT: &str = r"setpriv --bounding-set -all,$(sed -n '/^CapabilityBoundingSet=/ { s/.*=//; s/CAP_/+/g; s/ /,/g; p }' \
        $RELIGHT_LAB_STAGE/usr/lib/systemd/system/runtime-recovery.service | tr A-Z a-z)";
    with_each(|it| {
        it.sh(&format!(
            "{IMPORT}; ctr images label example.test/app:1 io.cri-containerd.pinned=pinned; {ONCE}"
        ))?;
        let (files, images) = (it.sh(FILES)?, it.sh("ctr images ls")?);
        // In the second case, a power cut has interrupted an earlier repair.
        let interrupted =
            "aside=${blobs%/*/*}/relight-set-aside/2; mkdir $aside; mv ${blobs%/*} $aside";
        for damage in [zero("$meta"), format!("{}; {interrupted}", zero("$metadata"))] {
            it.kill()?;
            it.try_sh(&format!("{damage}; runtime-recovery status"))?
                .expect(3, "DatabaseDamaged")?;
            let data = it.sh(DATA)?;
            it.try_sh(&format!("{MEND} --dry-run"))?.expect(3, "dry run")?;
            it.prints(DATA, &data)?;
            it.sh(MEND)?;
            ensure!(it.sh(DATA)?.lines().count() == data.lines().count(), "a file is lost");
            it.start()?;
            it.try_sh(&format!("{REBOOT}; {AS_THE_UNIT} {ONCE}"))?.expect(0, "Restored 1 image")?;
            it.prints(&python(&format!("print(os.getxattr({OPAQUE}))")), "b'y'")?;
            it.prints("ctr images ls", &images)?;
            it.prints("runtime-recovery status | grep -c ' synced '", "3")?;
            it.prints(FILES, &files)?;
        }
        it.kill()?;
        it.try_sh(&format!(": >$meta; {MEND}"))?.expect(3, "3 times before")?;

        // A repair that has begun is finished even so.
        it.sh(&format!(
            "cd relight/runtime-recovery; cp images.json images-to-restore.json; cd -; {MEND}"
        ))?;
        it.start()?;
        it.try_sh(ONCE)?.expect(0, "Restored 1 image")?;
        it.kill()?;

        // An image that has lost a layer's folder can be unpacked from its blobs, one of which is still in `ingest`.
        it.sh(&format!(
            "rm -r root/*/relight-set-aside $layers/2; ingest=${{blobs%/*/*}}/ingest/1; mkdir $ingest
             mv $blobs/$(digest <2.blob) $ingest/data; : >$meta; {MEND}"
        ))?;
        it.start()?;
        it.try_sh(ONCE)?.expect(0, "Restored 1 image")?;
        it.sh("ctr snapshots unpack sha256:$(digest <manifest)")?;
        it.prints(ALL_FILES, &it.sh(&format!("echo '{files}' | sort"))?)?;
        it.try_sh("runtime-recovery status")?.expect(0, "rm -r ").map(drop)
    })
}

/// The files of the three layers, whatever the numbers of their folders.
const ALL_FILES: &str =
    "for layer in $layers/*/fs; do tar -C $layer --sort=name --mtime=@0 -c . | digest; done | sort";

fn a_torn_list_of_images_does_not_stop_that_repair() -> Result<()> {
    const LIST: &str = "relight/runtime-recovery/images.json";
    with_each(|it| {
        it.sh(&format!("{IMPORT}; {ONCE}; ctr images label example.test/app:1 new=label; {ONCE}"))?;
        it.kill()?;
        // A file that cannot be read counts as torn too.
        it.sh(&format!(": >$meta; rm {LIST}; mkdir {LIST}; {MEND}; rmdir {LIST}"))?;
        it.start()?;
        it.try_sh(ONCE)?.expect(0, "Restored 1 image").map(drop)
    })
}

fn an_image_without_blobs_comes_back_with_its_layers_though_the_restore_is_killed() -> Result<()> {
    with_each(|it| {
        it.sh(&format!(
            "{IMPORT}; for n in 1 2 3; do ctr content rm sha256:$(digest <$n.blob); done; {ONCE}"
        ))?;
        let files =
            it.sh(&format!("cp relight/runtime-recovery/images.json list.json; {ALL_FILES}"))?;
        it.kill()?;
        it.sh(&format!("{}; rm -f $blobs/$(digest <3.blob); {MEND}", zero("$metadata")))?;
        it.start()?;
        // It dies when a new folder exists, and when one has some of its links.
        for moment in ["-e $layers/1", "-e $layers/*/fs/first"] {
            it.sh(&format!(
                "{ONCE} 2>>once.log & until [ {moment} ] || ! kill -0 $!; do :; done
                 kill -KILL $! || true; wait"
            ))?;
        }
        wait::until("the image is back", || it.sh(&format!("{ONCE}; ctr images ls | grep app:1")))?;
        it.prints(ALL_FILES, &files)?;
        it.prints("ctr snapshots ls | grep -c Committed; ctr leases ls -q", "3")?;

        // A second damage comes before the list is saved again, and that list lacks the label that keeps the layers.
        it.kill()?;
        it.sh(&format!(
            "sed 's/gc.ref.snapshot/other/' list.json >relight/runtime-recovery/images.json; : >$meta; {MEND}"
        ))?;
        it.start()?;
        it.try_sh(ONCE)?.expect(0, "Restored 1 image")?;
        it.prints(ALL_FILES, &files)
    })
}

fn an_image_that_cannot_come_back_is_named_and_its_remains_are_kept() -> Result<()> {
    with_each(|it| {
        // The second name is newer than the daemon's list.
        it.sh(&format!("{IMPORT}; {ONCE}; ctr images tag example.test/app:1 example.test/new:1"))?;
        it.kill()?;
        it.sh(&format!("rm -r $layers/3; : >$blobs/$(digest <3.blob); : >$metadata; {MEND}"))?;
        it.start()?;
        let both = "example.test/app:1, example.test/new:1";
        it.try_sh(ONCE)?.expect(0, &format!("imported again: {both}"))?;
        it.prints("ctr images ls -q; ls ${layers%/*}/relight-set-aside/1/snapshots/1", "fs\nwork")?;
        let status = it.sh("runtime-recovery status")?;
        ensure!(status.contains(both) && !status.contains("rm -r"), "{status}");

        it.sh(&format!("{IMPORT}; ctr images tag example.test/app:1 example.test/new:1; {ONCE}"))?;
        it.try_sh("runtime-recovery status")?.expect(0, "rm -r ").map(drop)
    })
}

fn a_layer_that_only_one_database_lists_is_damage() -> Result<()> {
    with_each(|it| {
        it.sh(&format!("{IMPORT}; ctr images rm --sync $(ctr images ls -q); cp $metadata old.db"))?;
        let files = it.sh(&format!("{IMPORT} >/dev/null; {ONCE}; {ALL_FILES}"))?;
        it.kill()?;

        // If the repair is refused, containerd starts all the same, and the problem is still shown.
        let running = "mkdir -p state/io.containerd.runtime.v2.task/k8s.io/id/rootfs
            mount -t tmpfs none state/*.task/k8s.io/id/rootfs";
        it.try_sh(&format!("cp old.db $metadata; unshare --mount sh -ec '{running}; {MEND}'"))?
            .expect(3, "which meta.db lists")?;
        it.try_sh("cat status/runtime-recovery.refusal")?.expect(0, "has lost images")?;

        // A cut comes before the repair's last rename.
        it.sh(&format!(
            "mv status/runtime-recovery.refusal refusal; {MEND}
             mv ${{metadata%/*}}/relight-set-aside/1/metadata.db $metadata; {MEND}; test ! -e $metadata"
        ))?;
        it.start()?;
        it.try_sh(ONCE)?.expect(0, "Restored 1 image")?;
        it.prints(ALL_FILES, &files)?;
        it.try_sh("mv refusal status/runtime-recovery.refusal; runtime-recovery status")?
            .expect(3, "has lost images")?;
        it.try_sh(&format!("ctr images rm $(ctr images ls -q); {ONCE}"))?
            .expect(3, "has lost images")?;
        it.sh("grep example.test relight/*/images.json").map(drop)
    })
}

/// A disk that loses a write leaves an earlier page, which may have been any other bucket's.
fn a_valid_database_that_has_lost_its_namespace_is_damage() -> Result<()> {
    const LOSE_IT: &str = "sed -i 's/k8s[.]io/other0/g; s/images/imagez/g; s/content/contenu/g; s/snapshots/snapshotz/g' $meta";
    with_each(|it| {
        let files = it.sh(&format!("{IMPORT} >/dev/null; {ONCE}; {ALL_FILES}"))?;
        it.kill()?;
        it.try_sh(&format!("{LOSE_IT}; {MEND}"))?.expect(0, "lost all its images")?;
        // A cut comes after the repair's first rename.
        let put_back = r#"for item in $meta $metadata $layers; do
            mv ${item%/*}/relight-set-aside/1/${item##*/} $item; done"#;
        it.try_sh(&format!("{put_back}; {MEND}"))?.expect(0, "lost all its images")?;
        it.start()?;
        it.try_sh(ONCE)?.expect(0, "Restored 1 image")?;
        it.prints(ALL_FILES, &files)
    })
}

fn images_that_were_all_removed_just_before_a_cut_are_no_damage() -> Result<()> {
    with_each(|it| {
        // The container's snapshot keeps the layer.
        it.sh(&format!(
            "{IMPORT}; ctr containers create --label io.cri-containerd.kind=container example.test/app:1 app true
             {ONCE}; ctr images rm --sync $(ctr images ls -q)"
        ))?;
        it.kill()?;
        it.sh(&format!("{MEND}; test -e $meta")).map(drop)
    })
}

fn a_restore_trusts_no_layer_that_is_damaged_or_that_it_did_not_make() -> Result<()> {
    with_each(|it| {
        let files = it.sh(&format!("{IMPORT} >/dev/null; {ONCE}; {ALL_FILES}"))?;
        // The record knows of damage that the list of images does not.
        it.kill()?;
        it.sh(&format!(
            "{EMPTY_ALL}; sed -i s/synced/damaged/ relight/runtime-recovery/layers.json; : >$meta; {MEND}"
        ))?;
        it.start()?;
        it.sh(&format!("{ONCE}; ctr snapshots unpack sha256:$(digest <manifest); {ONCE}"))?;
        it.prints(ALL_FILES, &files)?;

        // The image arrives before the restore, and a cut empties it.
        it.kill()?;
        it.sh(&format!(": >$meta; {MEND}"))?;
        it.start()?;
        it.try_sh(&format!("{IMPORT}; {EMPTY_ALL}; {REBOOT}; {ONCE}"))?.expect(0, "3 mended")?;
        it.prints(ALL_FILES, &files)
    })
}

fn databases_that_are_in_use_or_shared_are_left_alone() -> Result<()> {
    fn changes_nothing(it: &Containerd, script: &str, code: i32, words: &str) -> Result<()> {
        let data = it.sh(DATA)?;
        it.try_sh(script)?.expect(code, words)?;
        it.prints(DATA, &data)
    }
    with_each(|it| {
        // The daemon has not seen the other namespace. Long labels make pages that overflow.
        it.sh(&format!("{IMPORT}; {ONCE}; NS=moby {IMPORT}"))?;
        it.sh("for n in $(seq 12); do ctr images label example.test/app:1 label$n=$(printf %03000d $n); done")?;
        it.kill()?;
        changes_nothing(it, MEND, 0, "")?;

        it.sh(&format!("cp $meta sound.db; {}", zero("$meta")))?;
        changes_nothing(it, &format!("flock $meta {MEND}"), 0, "")?;
        changes_nothing(it, MEND, 3, "other namespaces (moby)")?;

        it.sh("rm $metadata; mkdir -p state/io.containerd.runtime.v2.task/k8s.io/id/rootfs")?;
        let running = format!(
            "unshare --mount sh -ec 'mount -t tmpfs none state/*.task/k8s.io/id/rootfs; {MEND}'"
        );
        changes_nothing(it, &running, 3, "containers still run")
    })
}

fn another_snapshotter_or_another_tools_container_is_left_alone() -> Result<()> {
    with_each(|it| {
        let create =
            "ctr containers create --snapshotter native example.test/app:1 mine /bin/program";
        it.sh(&format!("{IMPORT}; {EMPTY_ALL}; {create}"))?;
        let inodes = it.sh(INODES)?;
        it.try_sh(ALL)?.expect(0, "UnsupportedRuntime")?;
        it.prints(INODES, &inodes)?;

        it.sh(&format!(
            "ctr containers rm mine; {}; {ONCE}",
            create.replace("native", "overlayfs")
        ))?;
        it.kill()?;
        it.try_sh(&format!("{}; {MEND}", zero("$meta")))?
            .expect(3, "belong to no pod (mine)")
            .map(drop)
    })
}

const SNAPSHOTS: &str = "var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots";

fn pod_of(name: &str, image: &str) -> Value {
    with(pod(name), "spec.containers.0.image", json!(format!("lab/{image}:1")))
}

fn an_image_that_arrives_just_before_a_cut_is_whole_afterwards(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    lab.put_image("early", "/root/early.tar")?;
    lab.put_image("late", "/root/late.tar")?;
    // The daemon syncs the first image. It is stopped before the second, as if the cut had come before its sync.
    // That one's blobs are synced first. So early a cut can take those too, and then nothing can be mended.
    let script = "record=/var/lib/relight-state/runtime-recovery/layers.json; known=$(grep -c created $record)
        ctr -n k8s.io images import /root/early.tar
        timeout 60 sh -c \"until [ \\$(grep -c created $record) -gt $known ]; do sleep 0.05; done\"
        systemctl stop runtime-recovery
        ctr -n k8s.io images import --no-unpack /root/late.tar; sync -f /
        ctr -n k8s.io images import /root/late.tar";
    lab.cut_after(script)?;
    lab.on_disk(&format!("grep -q 'early 100' {SNAPSHOTS}/*/fs/files/100; ! grep -q 'late 100' {SNAPSHOTS}/*/fs/files/100"))?;
    // With no kubelet, no failed container can set off the check.
    lab.boot_without(&["kubelet"])?;
    lab.await_log("runtime-recovery", "lab/late:1 was damaged")?;
    lab.unmask_and_start("kubelet")?;
    namespace.apply(&[pod_of("late", "late")])?;
    namespace.await_ready(1)?;
    namespace.exec("late", "test $(cat /files/* | grep -c ^late) = 100")?;
    let mended = lab.journal("runtime-recovery")?;
    ensure!(!mended.contains("lab/early"), "{mended}");
    lab.sh("rm /root/early.tar /root/late.tar").map(drop)
}

fn a_failed_start_has_the_layer_mended_and_its_pods_restarted_in_place(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    lab.import_image("emptied")?;
    lab.sh(&format!("truncate -s 0 $(dirname $(grep -l emptied /{SNAPSHOTS}/*/fs/files/100))/*"))?;
    namespace.apply(&[pod_of("reader", "emptied")])?;
    let uid = namespace.await_app("reader")?;
    namespace.exec("reader", "test ! -s /files/100")?;

    let failing =
        with(pod_of("failing", "emptied"), "spec.containers.0.command", json!(["/files/100"]));
    namespace.apply(&[failing])?;
    wait::until("the pod has the image's files", || {
        namespace.exec("reader", "grep emptied /files/100")
    })?;
    ensure!(namespace.await_app("reader")? == uid, "it is another pod");
    lab.await_log("runtime-recovery", &format!("Restarted the pod {}/reader", namespace.name))?;

    // The layer has been checked now, and this damage is not evident.
    lab.sh(&format!(
        "systemctl stop runtime-recovery; truncate -s 0 $(grep -l emptied /{SNAPSHOTS}/*/fs/files/100)
         systemctl start runtime-recovery"
    ))?;
    wait::until("it is mended again", || namespace.exec("reader", "grep emptied /files/100"))
        .map(drop)
}

fn a_layer_that_has_lost_its_folder_is_mended_though_no_container_is_made(
    namespace: &Namespace<'_>,
) -> Result<()> {
    namespace.lab.import_image("gone")?;
    namespace.lab.sh(&format!(
        "file=$(grep -l gone /{SNAPSHOTS}/*/fs/files/100); rm -r ${{file%/fs/files/100}}"
    ))?;
    namespace.apply(&[pod_of("gone", "gone")])?;
    namespace.lab.await_log("runtime-recovery", "lab/gone:1 was damaged")?;
    namespace.nudge("gone")?;
    namespace.await_ready(1)?;
    namespace.exec("gone", "grep gone /files/100").map(drop)
}

pub fn dead_namesakes_that_stop_containerd_are_removed_and_the_pod_runs_on(
    namespace: &Namespace<'_>,
) -> Result<()> {
    const CONTAINERS: &str = "ctr -n k8s.io containers list -q";
    let lab = namespace.lab;
    namespace.apply(&[pod("twin")])?;
    namespace.await_ready(1)?;
    namespace.exec("twin", "echo kept >/file")?;
    let namesakes = damage::duplicate_names(lab, "twin")?;
    ensure!(namesakes.lines().count() == 2, "{namesakes}");

    lab.sh("systemctl stop runtime-recovery; systemctl restart containerd || true")?;
    lab.await_log("containerd", "failed to reserve sandbox name")?;
    wait::until("the cause is named", || {
        lab.try_sh("runtime-recovery status")?.expect(3, "DuplicateName")?;
        lab.try_sh("runtime-recovery run --once --dry-run")?.expect(3, "this is a dry run")
    })?;
    lab.sh("systemctl start runtime-recovery")?;
    // The file is in the container's own snapshot, so this is the container that ran before.
    wait::until("the pod answers", || namespace.exec("twin", "grep kept /file"))?;
    let left = lab.sh(CONTAINERS)?;
    ensure!(namesakes.lines().all(|id| !left.contains(id)), "{left}");
    lab.try_sh("runtime-recovery repairs")?.expect(0, "DuplicateName").map(drop)
}
