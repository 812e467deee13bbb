//! An item's `record.json`, which says where the item came from, when and why.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use common::disk::stored::Format;
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format { version: 1, size_limit: 1 << 20 };

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    origin: String,
    /// The exact path, if it is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    origin_bytes: Option<Vec<u8>>,
    /// RFC 3339, in UTC.
    pub time: String,
    pub reason: String,
}

impl Record {
    pub fn new(origin: &Path, reason: &str) -> Self {
        let now = SystemTime::now().max(SystemTime::UNIX_EPOCH);
        Self {
            origin: origin.to_string_lossy().into(),
            origin_bytes: origin.to_str().is_none().then(|| origin.as_os_str().as_bytes().into()),
            time: humantime::format_rfc3339_seconds(now).to_string(),
            reason: reason.into(),
        }
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        FORMAT.read(path).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => {
                io::Error::other(format!("{} is unusable: {error}", path.display()))
            }
            _ => error,
        })
    }

    pub fn write(&self, path: &Path) -> io::Result<()> {
        FORMAT.write(path, self)
    }

    pub fn origin(&self) -> PathBuf {
        let exact = self.origin_bytes.clone().map(OsString::from_vec);
        exact.map_or_else(|| self.origin.clone().into(), PathBuf::from)
    }

    /// How an item's ID begins: `YYYYMMDD-HHMMSS`. Six random hexadecimal digits follow.
    pub fn stem(&self) -> String {
        self.time.replace(['-', ':', 'Z'], "").replace('T', "-")
    }

    pub fn is_id(name: &str) -> bool {
        name.split('-').map(str::len).eq([8, 6, 6])
            && name.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
    }
}

#[cfg(test)]
mod tests {
    use common::testing::{check_size_limit, damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const WHOLE: &[u8] =
        br#"{"format":1,"origin":"/a","originBytes":[47,255],"time":"t","reason":"r"}"#;

    #[test]
    fn any_origin_reads_back() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let few = ProptestConfig { cases: 32, ..seeded() };
        proptest!(few, |(origin in damaged(b"/pods/a/volumes/b"))| {
            let origin = PathBuf::from(OsString::from_vec(origin));
            Record::new(&origin, "why").write(file.path()).unwrap();
            let read = Record::read(file.path()).unwrap().origin();
            prop_assert_eq!(read.as_os_str(), origin.as_os_str());
        });
    }

    #[test]
    fn a_record_that_cannot_be_used_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        proptest!(seeded(), |(content in damaged(WHOLE))| {
            std::fs::write(&file, &content).unwrap();
            match Record::read(file.path()) {
                Ok(_) => prop_assert_eq!(content.trim_ascii_end().last(), WHOLE.last()),
                Err(error) => prop_assert!(error.to_string().contains(file.path().to_str().unwrap())),
            }
        });
    }

    #[test]
    fn a_record_may_have_1_mib() {
        let file = tempfile::NamedTempFile::new().unwrap();
        check_size_limit(file.path(), WHOLE, 1 << 20, || Record::read(file.path())).unwrap();
    }
}
