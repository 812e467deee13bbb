//! Reads and writes Relight's own JSON files. Each states the version of its format.

use std::io;
use std::path::Path;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::disk::{durable, small_file};
use crate::text;

#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub version: u32,
    pub size_limit: u64,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

#[derive(Serialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

impl Format {
    /// Invalid content gives an `InvalidData` error that does not name the file. The caller adds that.
    pub fn read<T: DeserializeOwned>(self, path: &Path) -> io::Result<T> {
        self.read_since(self.version, path)
    }

    /// [`Self::read`], for a `T` that also reads every version from `oldest` on.
    pub fn read_since<T: DeserializeOwned>(self, oldest: u32, path: &Path) -> io::Result<T> {
        let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
        let content = small_file::read(path, self.size_limit)?;
        // A person may have edited the file, in any editor.
        let (json, _, is_malformed) = encoding_rs::UTF_8.decode(&content);
        if is_malformed {
            return Err(invalid("it has bytes that are not text".into()));
        }
        // Check the version first, because another format may not parse as `T`.
        let Version { format } =
            serde_json::from_str(&json).map_err(|error| invalid(error.to_string()))?;
        if !(oldest..=self.version).contains(&format) {
            let ours = self.version;
            let why = format!("it has format {format}, and this release reads {ours}");
            return Err(invalid(why + "; upgrade the package"));
        }
        serde_json::from_str(&json).map_err(|error| invalid(error.to_string()))
    }

    /// Refuses content that is too large for [`Self::read`], and then leaves the old file as it is.
    pub fn write(self, path: &Path, content: &impl Serialize) -> io::Result<()> {
        let mut json = serde_json::to_vec_pretty(&Versioned { format: self.version, content })?;
        json.push(b'\n');
        if json.len() as u64 > self.size_limit {
            let (path, limit) = (path.display(), self.size_limit >> 10);
            let message = format!("{path} would be larger than the limit of {limit} KiB");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        durable::write(path, &json)
    }

    /// Like [`Self::write`], and first makes the file's folder with `mode` if that is missing.
    pub fn save(self, path: &Path, mode: u32, content: &impl Serialize) -> io::Result<()> {
        durable::create_folder(durable::parent(path), mode)?;
        self.write(path, content)
    }

    /// Whether the file is no JSON at all. JSON that we do not understand, such as a newer format, is not torn.
    pub fn is_torn(self, path: &Path) -> bool {
        let is_json = |text: &str| serde_json::from_str::<IgnoredAny>(text).is_ok();
        small_file::read(path, self.size_limit).is_ok_and(|it| !is_json(&text::decode(&it)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT: Format = Format { version: 1, size_limit: 64 << 10 };

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Note {
        text: String,
    }

    #[test]
    fn nothing_is_written_that_could_not_be_read() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let note = |length| Note { text: "a".repeat(length) };
        let frame = "{\n  \"format\": 1,\n  \"text\": \"\"\n}\n".len();
        FORMAT.write(file.path(), &note((64 << 10) - frame)).unwrap();
        assert!(FORMAT.write(file.path(), &note((64 << 10) - frame + 1)).is_err());
        assert!(FORMAT.read::<Note>(file.path()).unwrap() == note((64 << 10) - frame));
    }
}
