//! Changes to the disk that survive a power cut. Each function syncs before it returns.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use fs_err::os::unix::fs::OpenOptionsExt;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

/// Replaces `path` with a file of mode 0600. A crash leaves either the old content or the new.
///
/// The temporary file has a fixed name, so that crashes cannot leave many behind. Two callers must
/// therefore not write the same path at once.
pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(".new");
    let temporary = path.with_file_name(name);

    missing_is_fine(fs_err::remove_file(&temporary))?;
    let mut file =
        fs_err::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&temporary)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs_err::rename(&temporary, path)?;
    sync(parent(path))
}

/// Makes the folder `path` with `mode`, and any missing parents with the usual 0755.
pub fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    if parent(path) != path {
        create_folder(parent(path), 0o755)?;
    }
    match std::fs::DirBuilder::new().mode(mode).create(path) {
        Err(error) if !path.is_dir() => Err(describe(error, format!("create {}", path.display()))),
        _ => sync(parent(path)),
    }
}

/// Moves `from` to `to`, and fails rather than replace anything.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    renameat2(AT_FDCWD, from, AT_FDCWD, to, RenameFlags::RENAME_NOREPLACE).map_err(|errno| {
        describe(errno.into(), format!("move {} to {}", from.display(), to.display()))
    })?;
    sync(parent(to))?;
    sync(parent(from))
}

/// Swaps two files or folders, in one step.
pub fn exchange(one: &Path, other: &Path) -> io::Result<()> {
    renameat2(AT_FDCWD, one, AT_FDCWD, other, RenameFlags::RENAME_EXCHANGE).map_err(|errno| {
        describe(errno.into(), format!("exchange {} with {}", one.display(), other.display()))
    })?;
    sync(parent(one))?;
    sync(parent(other))
}

/// Flushes a file, or a folder's list of names.
pub fn sync(path: &Path) -> io::Result<()> {
    fs_err::File::open(path)?.sync_all()
}

/// Flushes the whole filesystem of `folder`. For many files, that costs far less than a call for each.
pub fn sync_filesystem(folder: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(fs_err::File::open(folder)?.file())?)
}

/// Turns "not found", and no other error, into `None`.
pub fn missing_is_fine<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// The folder that holds `path`, also for a bare file name.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn describe(error: io::Error, action: String) -> io::Error {
    io::Error::new(error.kind(), format!("failed to {action}: {error}"))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    #[test]
    fn a_write_replaces_the_file_privately_and_leaves_no_temporary_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state");
        fs::write(&path, "old").unwrap();
        write(&path, b"new").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn a_link_in_the_temporary_files_place_is_not_written_through() {
        let folder = tempfile::tempdir().unwrap();
        let victim = folder.path().join("victim");
        fs::write(&victim, "precious").unwrap();
        symlink(&victim, folder.path().join(".state.new")).unwrap();
        write(&folder.path().join("state"), b"new").unwrap();
        assert_eq!(fs::read(victim).unwrap(), b"precious");
    }

    #[test]
    fn a_rename_replaces_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let [from, to] = ["from", "to"].map(|name| folder.path().join(name));
        fs::write(&from, "a").unwrap();
        fs::write(&to, "b").unwrap();
        assert_eq!(rename(&from, &to).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
        assert_eq!(fs::read(to).unwrap(), b"b");
    }

    #[test]
    fn a_folder_is_made_with_its_parents_and_a_file_in_the_way_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a/b");
        create_folder(&path, 0o700).unwrap();
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o700);
        fs::write(path.join("file"), "").unwrap();
        let error = create_folder(&path.join("file/c"), 0o700).unwrap_err();
        assert!(error.to_string().contains("a/b/file"), "{error}");
    }
}
