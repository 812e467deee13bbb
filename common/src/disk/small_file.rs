//! Reads a file that should be small, safely even if it is huge or is a pipe.

use std::io::{self, Read};
use std::path::Path;

use fs_err::os::unix::fs::OpenOptionsExt;
use nix::fcntl::OFlag;

/// The content of `path`. A file of more than `limit` bytes is refused, and a pipe does not block.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file =
        fs_err::OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    let mut content = Vec::new();
    file.take(limit + 1).read_to_end(&mut content)?;
    if content.len() as u64 > limit {
        let message =
            format!("{} is larger than the limit of {} KiB", path.display(), limit / 1024);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(content)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_without_end_is_refused() {
        let error = read(Path::new("/dev/zero"), 2048).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero is larger than the limit of 2 KiB");
    }

    #[test]
    fn a_pipe_without_a_writer_does_not_hang() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = folder.path().join("pipe");
        nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert_eq!(read(&pipe, 1024).unwrap(), b"");
    }
}
