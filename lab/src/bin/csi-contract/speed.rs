//! For `make bench`: compares each kind of volume with a plain folder on the pool's filesystem.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use relight_lab::spread;

use crate::client::{Kind, MIB, at_least};
use crate::rig::Rig;

const ROUNDS: usize = 7;

pub fn compare(rig: &mut Rig) -> Result<()> {
    let plain = rig.folder.join("disk/plain");
    for kind in Kind::ALL.into_iter().filter(|kind| rig.check_has(*kind).is_ok()) {
        let (mut request, target) = (kind.create_request("v"), rig.target("v"));
        request.capacity_range = at_least(400 * MIB);
        rig.csi.create(request)?;
        rig.csi.publish("v", &target, kind.shared(), false)?;
        // The two alternate, so that changes in the machine's load affect both alike.
        let ratios = |size, writes, sync_each| -> Result<String> {
            let ratio = |_| {
                Ok(seconds(&plain, size, writes, sync_each)?
                    / seconds(&kind.file(&target), size, writes, sync_each)?)
            };
            Ok(spread::of((0..ROUNDS).map(ratio).collect::<Result<Vec<_>>>()?))
        };
        println!(
            "{kind:?} / plain folder: fsync rate {}, throughput {}",
            ratios(4096, 300, true)?,
            ratios(1 << 20, 128, false)?
        );
        rig.csi.unpublish("v", &target)?;
        rig.csi.delete("v")?;
    }
    Ok(())
}

/// The time to write a file from nothing, and have it on the disk.
fn seconds(path: &Path, size: usize, writes: usize, sync_each: bool) -> Result<f64> {
    let mut file = fs_err::File::create(path)?;
    file.sync_all()?;
    let (block, started) = (vec![0x5a; size], Instant::now());
    for _ in 0..writes {
        file.write_all(&block)?;
        if sync_each {
            file.sync_all()?;
        }
    }
    file.sync_all()?;
    Ok(started.elapsed().as_secs_f64())
}
