//! Reads etcd's database, which holds the keys as they were after one entry of the WAL.

use std::io::{self, BufReader};
use std::path::Path;

use common::disk::bolt::{self, Item};
use common::disk::durable;
use prost::Message;
use proto::etcd::KeyValue;

use super::BUFFER_SIZE;

#[derive(Clone, Debug, Default)]
pub struct Database {
    pub damage: Option<String>,
    /// The last entry that is applied to it. It is 0 for one that is missing or empty, which etcd makes anew.
    pub index: u64,
    pub members: usize,
    /// The revision up to which its history is dropped.
    pub compacted_revision: i64,
    /// Of its last write.
    pub revision: i64,
    /// A revision since the compaction of which it has no trace. Each writes a key, and only a compaction removes one.
    pub missing_revision: Option<i64>,
}

impl Database {
    /// Whether it is there, and is neither empty nor damaged.
    pub fn is_usable(&self) -> bool {
        self.index > 0 && self.damage.is_none()
    }

    /// `visit` gets each value with its revision. Nothing may write to the file meanwhile.
    pub fn read(path: &Path, mut visit: impl FnMut(i64, &[u8])) -> io::Result<Self> {
        let Some(file) = durable::missing_is_fine(fs_err::File::open(path))? else {
            return Ok(Self::default());
        };
        let mut this = Self::default();
        if file.metadata()?.len() == 0 {
            return Ok(this);
        }
        // The walk jumps about, which is slow on an SD card unless the file is in the cache. etcd reads it all too.
        io::copy(&mut BufReader::with_capacity(BUFFER_SIZE, file.file()), &mut io::sink())?;
        let (mut has_invalid_value, mut has_foreign_key) = (false, false);
        // The first write has revision 2.
        let (mut last_revision, mut end_of_last_gap) = (1_i64, 0);
        let (mut has_system_lease, mut has_system_namespace) = (false, false);
        let damage = bolt::find_damage(file.file(), |Item { path, name, key, value }| {
            has_foreign_key |= !belongs(path, key, value);
            let ([bucket], Some(value)) = (path, value) else { return };
            if bucket == "key" {
                let revision = key.first_chunk().copied().map_or(0, i64::from_be_bytes);
                if revision > last_revision.saturating_add(1) {
                    end_of_last_gap = revision - 1;
                }
                last_revision = revision;
            }
            match (bucket.as_str(), name) {
                ("key", _) => match KeyValue::decode(value) {
                    // This is the mark of a deletion.
                    Ok(it) if it.value.is_empty() => {}
                    Ok(it) => {
                        has_system_lease |= it.key.starts_with(b"/registry/leases/kube-system/");
                        has_system_namespace |= *it.key == *b"/registry/namespaces/kube-system";
                        visit(it.mod_revision, &it.value);
                    }
                    Err(_) => has_invalid_value = true,
                },
                ("members", _) => this.members += 1,
                ("meta", "consistent_index") => {
                    this.index = value.try_into().map_or(0, u64::from_be_bytes)
                }
                ("meta", "scheduledCompactRev") => {
                    this.compacted_revision =
                        value.first_chunk().copied().map_or(0, i64::from_be_bytes)
                }
                _ => {}
            }
        })?;
        this.revision = last_revision.max(this.compacted_revision);
        // A disk that loses a write leaves an earlier page, which may be valid.
        this.missing_revision = Some(end_of_last_gap).filter(|it| *it > this.compacted_revision);
        // If that is the root, only the newest keys may be left. Those leases are always among the newest, and
        // their namespace, which cannot be deleted, among the oldest.
        let lacks_old_keys = has_system_lease && !has_system_namespace;
        let damage = damage
            .or_else(|| has_foreign_key.then(|| "it has a page of another bucket".into()))
            .or_else(|| has_invalid_value.then(|| "it holds an invalid value".into()))
            .or_else(|| lacks_old_keys.then(|| "it has lost its older keys".into()));
        this.damage = damage.map(|damage| format!("the database is damaged: {damage}"));
        Ok(this)
    }
}

/// Whether etcd could have put this key there. It nests no buckets, and it panics at a key of the wrong form.
fn belongs(path: &[String], key: &[u8], value: Option<&[u8]>) -> bool {
    match (path, value) {
        ([], None) => true,
        // This is a revision, `_`, the place in its transaction, and for a deletion `t`.
        ([bucket], Some(_)) if bucket == "key" => {
            matches!(key.len(), 17 | 18) && key.get(8) == Some(&b'_')
        }
        ([bucket], Some(_)) => bucket != "lease" || key.len() == 8,
        _ => false,
    }
}
