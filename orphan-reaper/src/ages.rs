//! Measures how long each path has been a leftover without a break, on the monotonic clock.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::disk::FileStamp;

#[derive(Debug, Default)]
pub struct Ages {
    /// The paths that the last complete pass saw, and this one has not seen yet.
    earlier: HashMap<PathBuf, (Option<FileStamp>, Instant)>,
    current: HashMap<PathBuf, (Option<FileStamp>, Instant)>,
    /// Whether new paths are ignored.
    closed: bool,
}

impl Ages {
    /// Records that `path` is a leftover in this pass, and returns its age. A new `stamp` resets that.
    ///
    /// It returns `None` for a path that is first seen after [`Self::close`].
    pub fn see(&mut self, path: &Path, stamp: Option<FileStamp>, now: Instant) -> Option<Duration> {
        let known = self.earlier.remove(path).or_else(|| self.current.remove(path));
        let since = match known {
            Some((known, since)) if known == stamp => since,
            _ if self.closed => return None,
            _ => now,
        };
        self.current.insert(path.into(), (stamp, since));
        Some(now.saturating_duration_since(since))
    }

    /// Forgets what this pass did not see, so that its age starts again from zero.
    pub fn end_pass(&mut self) {
        self.earlier = std::mem::take(&mut self.current);
    }

    /// Ignores new paths from now on, so that `run --once` ends on a busy node too.
    pub fn close(&mut self) {
        self.closed = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_needs_every_pass_and_a_closed_list_ignores_new_paths() {
        let (mut ages, start) = (Ages::default(), Instant::now());
        let pass = |ages: &mut Ages, seconds, names: &[&str]| {
            let now = start + Duration::from_secs(seconds);
            let see = |name: &&str| ages.see(Path::new(name), None, now).map(|age| age.as_secs());
            let seen: Vec<_> = names.iter().map(see).collect();
            ages.end_pass();
            seen
        };
        assert_eq!(pass(&mut ages, 0, &["a", "b"]), [Some(0), Some(0)]);
        assert_eq!(pass(&mut ages, 5, &["a"]), [Some(5)]);
        assert_eq!(pass(&mut ages, 9, &["a", "b"]), [Some(9), Some(0)]);
        ages.close();
        assert_eq!(pass(&mut ages, 10, &["b", "c"]), [Some(1), None]);
    }
}
