use std::fs;
use std::process::Command;

use super::*;
use crate::pool::tests::scratch;

fn open(location: &Location) -> Pools {
    Pools::default().reopen(location)
}

fn beside(location: &Location, name: &str) -> Location {
    Location { path: location.path.with_file_name(name), ..location.clone() }
}

/// Starts the pool, and puts the folder of a volume `name` in it.
fn with_volume(location: &Location, name: &str) -> VolumeId {
    let id = VolumeId::for_name(name);
    fs::create_dir(open(location).main().unwrap().folder(Stage::Live, &id).path()).unwrap();
    id
}

fn copy(from: &Location, to: &Location) {
    assert!(Command::new("cp").arg("-r").args([&from.path, &to.path]).status().unwrap().success());
}

#[test]
fn an_earlier_pool_is_served_until_its_last_volume_goes() {
    let (_folder, old) = scratch();
    let (id, new) = (with_volume(&old, "a"), beside(&old, "new"));
    let other = with_volume(&new, "b");
    for pools in [Pools::inspect(&new), open(&new)] {
        assert_eq!(pools.holding(&id).unwrap().path(), old.path);
        assert_eq!(pools.holding(&VolumeId::for_name("c")).unwrap().path(), new.path);
        assert_eq!(pools.ids().unwrap(), [id.clone(), other.clone()]);
    }

    let old_id = Pool::inspect(&old).unwrap().unwrap().id.to_string();
    fs::remove_dir(old.path.join("live/a")).unwrap();
    assert_eq!(open(&new).available().count(), 1);
    fs::remove_dir_all(&old.path).unwrap();
    let pools = open(&new);
    assert!(pools.problems().is_empty());
    assert!(pools.main().unwrap().is_known(&old_id) && !pools.main().unwrap().is_known("other"));
}

#[test]
fn a_pool_that_is_unavailable_stops_no_other_and_is_not_forgotten() {
    let (_folder, old) = scratch();
    let (a, new) = (with_volume(&old, "a"), beside(&old, "new"));
    let (b, away) = (with_volume(&new, "b"), beside(&old, "away").path);
    for (gone, stays, id) in [(&old, &new, &b), (&new, &old, &a)] {
        fs::rename(&gone.path, &away).unwrap();
        let pools = open(&new);
        let pool = pools.holding(id).unwrap();
        assert_eq!(pool.path(), stays.path);
        assert!(pools.problems().concat().contains("mount its disk"));
        assert!(pool.check_others_are_available().is_err() && !gone.path.exists());
        assert!(matches!(pools.find(&VolumeId::for_name("c")), Err(Error::NoPool(_))));
        assert!(matches!(pool.get(&VolumeId::for_name("c")), Err(Error::NoPool(_))));
        fs::rename(&away, &gone.path).unwrap();
        assert_eq!(pools.reopen(&new).ids().unwrap().len(), 2);
    }
}

#[test]
fn either_file_is_rebuilt_from_the_other_with_the_earlier_pools() {
    let (_folder, old) = scratch();
    let (id, new) = (with_volume(&old, "a"), beside(&old, "new"));
    drop(open(&new));
    for file in [&new.known_pools, &new.path.join("pool.json"), &old.path.join("pool.json")] {
        let whole = fs::read(file).unwrap();
        for torn in [Some(&b""[..]), Some(b"\0\0\0\0"), Some(&whole[..30]), None] {
            torn.map_or_else(|| fs::remove_file(file), |torn| fs::write(file, torn)).unwrap();
            assert_eq!(Pools::inspect(&new).holding(&id).unwrap().path(), old.path);
            assert_eq!(open(&new).holding(&id).unwrap().path(), old.path);
            assert_eq!(fs::read(file).unwrap(), whole, "{file:?}");
        }
        assert_eq!(fs::read(file.with_extension("json.damaged")).unwrap(), whole[..30]);
    }
}

#[test]
fn volumes_outlast_both_files_but_a_torn_list_starts_no_pool() {
    let (_folder, location) = scratch();
    let id = with_volume(&location, "a");
    fs::write(&location.known_pools, "").unwrap();
    let unmounted = beside(&location, "unmounted");
    assert!(open(&unmounted).problems().concat().contains("mount the pool's disk"));
    assert!(!unmounted.path.exists());

    fs::write(location.path.join("pool.json"), "").unwrap();
    assert_eq!(open(&location).ids().unwrap(), [id]);
}

#[test]
fn a_pool_can_be_moved_linked_or_copied_and_its_old_copy_is_never_served_again() {
    let (_folder, first) = scratch();
    let id = with_volume(&first, "a");
    let [moved, linked, copied] = ["moved", "linked", "copied"].map(|name| beside(&first, name));
    let check = |location: &Location| {
        let pools = open(location);
        assert_eq!((pools.problems(), pools.available().count()), (vec![], 1));
        assert_eq!(pools.holding(&id).unwrap().path(), location.path);
    };
    fs::rename(&first.path, &moved.path).unwrap();
    check(&moved);
    std::os::unix::fs::symlink(&moved.path, &linked.path).unwrap();
    check(&linked);
    check(&moved);
    copy(&moved, &copied);
    check(&copied);

    let pools = open(&moved);
    assert_eq!(pools.holding(&id).unwrap().path(), copied.path);
    assert!(pools.problems().concat().contains("is an old copy"));
}

#[test]
fn what_a_copy_left_out_is_served_from_the_old_place() {
    let (_folder, old) = scratch();
    let (id, new) = (with_volume(&old, "a"), beside(&old, "new"));
    copy(&old, &new);
    fs::remove_dir(new.path.join("live/a")).unwrap();
    assert_eq!(open(&new).holding(&id).unwrap().path(), old.path);
}

#[test]
fn the_original_of_a_copy_does_not_stand_in_for_it() {
    let (_folder, old) = scratch();
    let (id, new) = (with_volume(&old, "a"), beside(&old, "new"));
    copy(&old, &new);
    with_volume(&old, "left-out");
    drop(open(&new));
    fs::rename(&new.path, beside(&old, "away").path).unwrap();
    for pools in [Pools::inspect(&new), open(&new)] {
        assert!(matches!(pools.holding(&id), Err(Error::NoPool(_))));
    }
}

#[test]
fn a_volume_in_two_pools_is_not_guessed_at() {
    let (_folder, old) = scratch();
    let (id, new) = (with_volume(&old, "a"), beside(&old, "new"));
    with_volume(&new, "a");
    assert!(matches!(open(&new).holding(&id), Err(Error::Blocked(_))));
}
