//! `csi-contract` has the tests that need a disk of a known size.

use std::fs;
use std::process::Command;

use super::*;
use crate::backend::request::{SizeRange, VolumeRequest};
use crate::pool::tests::fixture;
use crate::pool::{BackendKind, PoolConfig, Pools, Record, Reserve};
use crate::volume::create::{self, NewVolume};

fn with_reserve(pool: &Pool, reserve: Reserve, dry_run: bool) -> Pool {
    let config = PoolConfig { reserve: Some(reserve), dry_run, ..pool.config.clone() };
    Pool::inspect(&config).unwrap().unwrap()
}

fn delete_plain(pool: &Pool) -> Option<Deleted> {
    let id = VolumeId::for_name("plain");
    delete::delete(pool, &id, "").unwrap();
    assert!(pool.find(&id).unwrap().is_none());
    pool.find_deleted(&id).unwrap()
}

fn pass_hours(pool: &Pool, hours: u32, with_pv: &[VolumeId]) {
    (0..hours).for_each(|_| count_an_hour(pool, &with_pv.iter().cloned().collect()).unwrap());
}

#[test]
fn a_deleted_volume_comes_back_whole() {
    let (_folder, pool) = fixture();
    let deleted = delete_plain(&pool).unwrap();
    undelete(&pool, &deleted).unwrap();
    let volume = pool.get(&deleted.id).unwrap();
    assert_eq!(fs::read(volume.folder.data().join("file")).unwrap(), b"kept\n");
    assert!(purge(&pool, &deleted, "").is_err() && volume.folder.data().exists());
}

#[test]
fn it_is_kept_for_three_days_whatever_the_date_and_longer_with_a_pv_a_damaged_note_or_a_dry_run() {
    let (_folder, pool) = fixture();
    let deleted = delete_plain(&pool).unwrap();
    let stays = |dry_run| {
        tidy(&with_reserve(&pool, Reserve::Bytes(0), dry_run)).unwrap();
        deleted.folder.data().exists()
    };
    let long_ago = r#"{"format": 1, "deletedAt": "2001-01-01T00:00:00Z", "heldBytes": 1}"#;
    for note in [long_ago, ""] {
        fs::write(deleted.folder.deletion_note(), note).unwrap();
        pass_hours(&pool, 72, &[]);
        assert!(stays(false));
    }
    pass_hours(&pool, 1, std::slice::from_ref(&deleted.id));
    assert!(stays(false));
    pass_hours(&pool, 1, &[]);
    assert!(stays(true) && !stays(false));
    assert_eq!(pool.ids(Stage::Deleting).unwrap(), []);
}

#[test]
fn it_goes_at_once_if_its_class_says_so_or_it_never_held_data() {
    for (skip_undelete, provisional) in [(true, false), (false, true)] {
        let (_folder, pool) = fixture();
        let Volume { folder, record, .. } = pool.get(&VolumeId::for_name("plain")).unwrap();
        folder.save(&Record { skip_undelete, provisional, ..record }).unwrap();
        assert!(delete_plain(&pool).is_none());
    }
}

#[test]
fn it_is_not_purged_for_a_volume_that_would_not_fit_even_then() {
    let (_folder, pool) = fixture();
    let deleted = delete_plain(&pool).unwrap();
    let full = with_reserve(&pool, Reserve::Share(100_000), false);
    assert!(!make_room(&full, 1 << 30).unwrap());
    assert!(deleted.folder.data().exists());
    tidy(&full).unwrap();
    assert!(!deleted.folder.path().exists());
}

#[test]
fn one_that_is_partly_purged_does_not_come_back() {
    let (_folder, pool) = fixture();
    let deleted = delete_plain(&pool).unwrap();
    deleted.folder.set_mode(0o1700).unwrap();
    assert!(undelete(&pool, &deleted).unwrap_err().to_string().contains("partly purged"));
    tidy(&with_reserve(&pool, Reserve::Bytes(0), false)).unwrap();
    assert!(!deleted.folder.path().exists());
}

#[test]
fn a_new_volume_with_its_id_neither_hides_it_nor_purges_it() {
    let (_folder, pool) = fixture();
    let id = delete_plain(&pool).unwrap().id;
    let request =
        VolumeRequest { backend: Some(BackendKind::Directory), ..VolumeRequest::default() };
    let new_volume = NewVolume { request, size: SizeRange::at_least(1), ..NewVolume::default() };
    create::create(&with_reserve(&pool, Reserve::Bytes(0), false), &id, &new_volume).unwrap();
    let [earlier] = pool.deleted().unwrap().try_into().unwrap();
    undelete(&pool, &earlier).unwrap();
    assert!(pool.get(&earlier.id).unwrap().folder.data().join("file").exists());
}

#[test]
fn an_incomplete_copy_in_a_new_pool_does_not_come_back() {
    let (folder, old) = fixture();
    let id = delete_plain(&old).unwrap().id;
    let config = PoolConfig { path: folder.path().join("new"), ..old.config.clone() };
    assert!(
        Command::new("cp").arg("-a").args([old.path(), &config.path]).status().unwrap().success()
    );
    fs::remove_file(config.path.join("deleted/plain/data/file")).unwrap();
    drop(old);
    let error = crate::undelete::bring_back(&Pools::default().reopen(&config), &id).unwrap_err();
    assert!(error.to_string().contains("incomplete copy"), "{error}");
}
