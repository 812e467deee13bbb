//! Socket preparation, against the real kernel.
#![cfg(test)]

use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Barrier;

use nix::sys::socket::{self as raw, AddressFamily, SockFlag, SockType, UnixAddr};
use relight_common::grpc::socket::{self, Error, State};
use tempfile::TempDir;

fn scratch() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.sock");
    (folder, path)
}

fn leave_dead(path: &Path) {
    drop(UnixListener::bind(path).unwrap());
}

#[test]
fn a_dead_socket_is_replaced_by_one_that_only_its_owner_may_use() {
    let (_folder, path) = scratch();
    leave_dead(&path);
    assert_eq!(socket::probe(&path).unwrap(), State::Dead);
    let _bound = socket::bind(&path).unwrap();
    UnixStream::connect(&path).unwrap();
    assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn a_live_socket_is_refused_and_its_owner_notices_nothing() {
    let (_folder, path) = scratch();
    let (owner, _file) = socket::bind(&path).unwrap();
    assert!(matches!(socket::bind(&path), Err(Error::Live(_))));
    assert_eq!(socket::remove_if_dead(&path).unwrap(), State::Live);
    assert_eq!(owner.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    UnixStream::connect(&path).unwrap();
}

#[test]
fn a_socket_that_is_bound_and_not_yet_listening_is_live() {
    let (_folder, path) = scratch();
    let fd = raw::socket(AddressFamily::Unix, SockType::Stream, SockFlag::empty(), None).unwrap();
    raw::bind(fd.as_raw_fd(), &UnixAddr::new(&path).unwrap()).unwrap();
    assert_eq!(socket::probe(&path).unwrap(), State::Live);
}

#[test]
fn nothing_but_a_socket_is_ever_removed() {
    let (folder, dead) = scratch();
    leave_dead(&dead);
    let [file, directory, link] =
        ["file", "directory", "link"].map(|name| folder.path().join(name));
    fs::write(&file, "precious").unwrap();
    fs::create_dir(&directory).unwrap();
    symlink(&dead, &link).unwrap();
    for path in [&file, &directory, &link] {
        assert!(matches!(socket::bind(path), Err(Error::NotASocket(_))), "{path:?}");
        assert_eq!(socket::remove_if_dead(path).unwrap(), State::NotASocket);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 4);
    assert_eq!(fs::read(file).unwrap(), b"precious");
}

#[test]
fn of_copies_that_start_at_once_exactly_one_wins() {
    for _ in 0..200 {
        let (_folder, path) = scratch();
        leave_dead(&path);
        let start = Barrier::new(4);
        let results = std::thread::scope(|scope| {
            let copy = || {
                start.wait();
                socket::bind(&path)
            };
            [(); 4].map(|()| scope.spawn(copy)).map(|thread| thread.join().unwrap())
        });
        let refused = results.iter().filter(|result| matches!(result, Err(Error::Live(_))));
        assert_eq!(refused.count(), 3, "{results:?}");
        let _client = UnixStream::connect(&path).unwrap();
        results.iter().flatten().next().unwrap().0.accept().unwrap();
    }
}

#[test]
fn the_longest_path_works_and_one_byte_more_is_explained() {
    let (folder, _) = scratch();
    let with_length =
        |bytes: usize| folder.path().join("x".repeat(bytes - folder.path().as_os_str().len() - 1));
    socket::bind(&with_length(107)).unwrap();
    let message = socket::bind(&with_length(108)).unwrap_err().to_string();
    assert!(message.contains("has 108 bytes, and the kernel allows 107"), "{message}");
}

#[test]
fn a_socket_behind_an_overlong_path_can_still_be_probed() {
    let (folder, path) = scratch();
    leave_dead(&path);
    let long = folder.path().join("x".repeat(200));
    fs::rename(path, &long).unwrap();
    assert_eq!(socket::remove_if_dead(&long).unwrap(), State::Dead);
    assert_eq!(socket::probe(&long).unwrap(), State::Absent);
}

#[test]
fn a_clean_stop_unlinks_its_own_socket_and_spares_a_successor() {
    let (_folder, path) = scratch();
    drop(socket::bind(&path).unwrap());
    assert!(!path.exists());

    let (listener, file) = socket::bind(&path).unwrap();
    drop(listener);
    let _successor = socket::bind(&path).unwrap();
    drop(file);
    assert_eq!(socket::probe(&path).unwrap(), State::Live);
}
