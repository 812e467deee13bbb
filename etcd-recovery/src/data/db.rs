//! Reads etcd's database, which holds the keys as they were after one entry of the WAL.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use common::disk::bolt::{self, Item};
use common::disk::durable;
use prost::Message;
use proto::etcd::KeyValue;

#[derive(Clone, Debug, Default)]
pub struct Database {
    pub damage: Option<String>,
    /// The last entry that is applied to it. It is 0 for one that is missing or empty, which etcd makes anew.
    pub index: u64,
    pub members: usize,
    /// The checksum of each value that has a run of zeros, by its revision. A large value covers pages that have
    /// no header, so this is the only sign if one of those is lost. It is no proof, as an object may hold zeros.
    pub with_zeros: BTreeMap<i64, u32>,
    /// The revision up to which its history is dropped.
    pub compacted_revision: i64,
}

impl Database {
    /// Nothing may write to the file meanwhile.
    pub fn read(path: &Path) -> io::Result<Self> {
        Self::read_marking(path, |_, value| has_zeros(value))
    }

    /// The checksums of the values with these revisions, as far as the database at `path` has them.
    pub fn checksums(
        path: &Path,
        revisions: &BTreeMap<i64, u32>,
    ) -> io::Result<BTreeMap<i64, u32>> {
        Ok(Self::read_marking(path, |revision, _| revisions.contains_key(&revision))?.with_zeros)
    }

    fn read_marking(path: &Path, is_marked: impl Fn(i64, &[u8]) -> bool) -> io::Result<Self> {
        let Some(file) = durable::missing_is_fine(fs_err::File::open(path))? else {
            return Ok(Self::default());
        };
        let mut this = Self::default();
        if file.metadata()?.len() == 0 {
            return Ok(this);
        }
        let mut has_invalid_value = false;
        let damage = bolt::find_damage(file.file(), |Item { path, name, value }| {
            let ([bucket], Some(value)) = (path, value) else { return };
            match (bucket.as_str(), name) {
                ("key", _) => match KeyValue::decode(value) {
                    Ok(it) if is_marked(it.mod_revision, value) => {
                        this.with_zeros.insert(it.mod_revision, crc32c::crc32c(value));
                    }
                    result => has_invalid_value |= result.is_err(),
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
        let damage =
            damage.or_else(|| has_invalid_value.then(|| "it holds an invalid value".into()));
        this.damage = damage.map(|damage| format!("the database is damaged: {damage}"));
        Ok(this)
    }
}

/// Whether a page of zeros could lie within `value`, or over its end.
fn has_zeros(value: &[u8]) -> bool {
    value.ends_with(&[0; 3]) || value.as_chunks().0.contains(&[0; 2048])
}
