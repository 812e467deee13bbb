//! `record.json`: where an item came from, when and why.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use common::stored::Format;
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format { version: 1, size_limit: 1 << 20 };

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    origin: String,
    /// The exact path, if it is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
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
