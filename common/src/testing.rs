//! What the tests of every parser need. The daemons are built without it.

use std::fmt::Debug;
use std::io;
use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

/// The same cases in every run, and no files left in the tree.
pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Every way that a write of `whole` can stop short: cut off, or filled up with zeros.
pub fn tears(whole: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..whole.trim_ascii_end().len()).flat_map(move |end| {
        let start: Vec<_> = whole.iter().copied().take(end).collect();
        let filled = [start.clone(), vec![0; whole.len() - end]].concat();
        [start, filled]
    })
}

/// Arbitrary bytes, a tear of `whole`, or `whole` with a few slips. It may still be valid.
pub fn damaged(whole: &[u8]) -> impl Strategy<Value = Vec<u8>> + use<> {
    let syntax = select(b"\0\t\n\r \"#'*,-.0123456789:=[\\]e{}".as_slice());
    let slip = (any::<Index>(), 0..3_usize, vec(prop_oneof![syntax, any::<u8>()], 0..3));
    let (torn, whole) = (tears(whole).collect::<Vec<_>>(), whole.to_vec());
    let slipped = vec(slip, 1..3).prop_map(move |slips| {
        let mut content = whole.clone();
        for (place, lost, gained) in slips {
            let start = place.index(content.len() + 1);
            content.splice(start..content.len().min(start + lost), gained);
        }
        content
    });
    prop_oneof![1 => vec(any::<u8>(), 0..200), 1 => select(torn), 6 => slipped]
}

/// Checks that `read` takes `valid` at `path` when blank lines fill it up to `limit`, that it refuses
/// one byte more, and that it refuses a vast file without reading on.
pub fn check_size_limit<T, E: Debug>(
    path: &Path,
    valid: &[u8],
    limit: usize,
    read: impl Fn() -> Result<T, E>,
) -> io::Result<()> {
    let mut content = valid.to_vec();
    content.resize(limit, b'\n');
    fs_err::write(path, &content)?;
    assert_eq!(read().err().map(|error| format!("{error:?}")), None, "at the limit");
    content.push(b'\n');
    fs_err::write(path, &content)?;
    assert!(read().is_err(), "one byte past the limit is taken");

    fs_err::OpenOptions::new().write(true).open(path)?.set_len(1 << 30)?;
    let before = bytes_read()?;
    assert!(read().is_err(), "a vast file is taken");
    assert!(bytes_read()? - before < limit + 4096, "it read on past the limit");
    Ok(())
}

fn bytes_read() -> io::Result<usize> {
    let counters = fs_err::read_to_string("/proc/thread-self/io")?;
    let count = counters.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok());
    count.ok_or_else(|| io::ErrorKind::InvalidData.into())
}
