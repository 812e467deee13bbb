//! A stored file that outlasts a disk that lies, as some SD cards do.
//!
//! Such a disk can tear a file that was synced in the last seconds before a cut. So the file's previous
//! content stays beside it, in `NAME.previous`, until the new content has been there for a minute.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::durable::missing_is_fine;
use super::stored::Format;

const SETTLING_TIME: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct WithPrevious {
    pub format: Format,
    pub path: PathBuf,
}

impl WithPrevious {
    /// Gives the previous content if the file is torn or cannot be read, and `None` if it is missing.
    pub fn read<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        match missing_is_fine(self.format.read(&self.path)) {
            Err(error)
                if error.kind() != io::ErrorKind::InvalidData
                    || self.format.is_torn(&self.path) =>
            {
                self.format.read(&self.previous()).or(Err(error))
            }
            result => result,
        }
    }

    /// Makes the file's folder for root alone, if that is missing.
    pub fn save(&self, content: &impl Serialize) -> io::Result<()> {
        self.drop_previous_if_settled()?;
        // This fails at the first save, and while an earlier content is still kept. Neither matters.
        let _ = fs_err::hard_link(&self.path, self.previous());
        self.format.save(&self.path, 0o700, content)
    }

    /// Call this regularly if the file holds secrets, so that a removed one does not stay behind.
    pub fn drop_previous_if_settled(&self) -> io::Result<()> {
        if !self.previous().try_exists()? || self.format.is_torn(&self.path) {
            return Ok(());
        }
        let written = missing_is_fine(fs_err::metadata(&self.path).and_then(|it| it.modified()))?;
        if written.and_then(|it| it.elapsed().ok()).is_none_or(|age| age >= SETTLING_TIME) {
            missing_is_fine(fs_err::remove_file(self.previous()))?;
        }
        Ok(())
    }

    fn previous(&self) -> PathBuf {
        self.path.with_extension("previous")
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::SystemTime;

    use serde_json::{Value, json};

    use super::*;

    fn file_in(folder: &tempfile::TempDir) -> WithPrevious {
        let format = Format { version: 1, size_limit: 1 << 10 };
        WithPrevious { format, path: folder.path().join("file.json") }
    }

    fn settle(file: &WithPrevious) {
        let earlier = SystemTime::now() - SETTLING_TIME;
        fs::File::open(&file.path).unwrap().set_modified(earlier).unwrap();
    }

    fn number_after_a_cut(file: &WithPrevious) -> Value {
        fs::write(&file.path, [0; 40]).unwrap();
        file.read::<Value>().unwrap().unwrap()["number"].take()
    }

    #[test]
    fn a_torn_file_gives_the_last_content_that_had_settled() {
        let folder = tempfile::tempdir().unwrap();
        let file = file_in(&folder);
        for number in [1, 2] {
            file.save(&json!({"number": number})).unwrap();
            settle(&file);
        }
        for number in [3, 4] {
            file.save(&json!({"number": number})).unwrap();
        }
        assert_eq!(number_after_a_cut(&file), 2);

        settle(&file);
        file.save(&json!({"number": 5})).unwrap();
        assert_eq!(number_after_a_cut(&file), 2, "a torn file must not become the previous one");
    }

    #[test]
    fn a_newer_format_is_an_error_and_nothing_stays_behind_once_the_file_has_settled() {
        let folder = tempfile::tempdir().unwrap();
        let file = file_in(&folder);
        file.save(&json!({"secret": 1})).unwrap();
        file.save(&json!({})).unwrap();
        fs::write(&file.path, r#"{"format": 2}"#).unwrap();
        assert!(file.read::<Value>().unwrap_err().to_string().contains("upgrade the package"));

        settle(&file);
        file.drop_previous_if_settled().unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
