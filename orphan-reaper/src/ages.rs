//! For how long each thing has been a leftover without a break, on the monotonic clock.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::disk::Stamp;

#[derive(Debug, Default)]
pub struct Ages {
    /// What the last whole pass saw, and this one has not yet.
    earlier: HashMap<PathBuf, Sighting>,
    current: HashMap<PathBuf, Sighting>,
    /// Whether things that turn up from now on stay at age zero.
    closed: bool,
}

#[derive(Debug)]
struct Sighting {
    stamp: Option<Stamp>,
    since: Instant,
}

impl Ages {
    /// Notes that `path` is a leftover in this pass. A new `stamp` makes it a new one.
    ///
    /// `None` for a newcomer after [`Self::close`].
    pub fn see(&mut self, path: &Path, stamp: Option<Stamp>, now: Instant) -> Option<Duration> {
        let known = self.earlier.remove(path).or_else(|| self.current.remove(path));
        let since = match known.filter(|known| known.stamp == stamp) {
            Some(known) => known.since,
            None if self.closed => return None,
            None => now,
        };
        self.current.insert(path.into(), Sighting { stamp, since });
        Some(now.saturating_duration_since(since))
    }

    /// Forgets what this pass did not see, so that its time starts anew.
    pub fn end_pass(&mut self) {
        self.earlier = std::mem::take(&mut self.current);
    }

    /// Takes no more newcomers, so that one pass with its grace periods ends on a busy node too.
    pub fn close(&mut self) {
        self.closed = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_needs_every_pass_and_a_closed_list_takes_no_newcomer() {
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
