//! Growing pauses between retries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

const FIRST_PAUSE: Duration = Duration::from_millis(250);

/// Pauses that double up to a ceiling. They vary at random, because a whole site powers up at once.
#[derive(Debug)]
pub struct Backoff {
    pauses: ExponentialBackoff,
    first: Duration,
    ceiling: Duration,
}

impl Backoff {
    pub fn up_to(ceiling: Duration) -> Self {
        Self::between(FIRST_PAUSE, ceiling)
    }

    pub fn between(first: Duration, ceiling: Duration) -> Self {
        // The limits are halved because jitter can double a pause.
        let pauses = ExponentialBuilder::new()
            .with_min_delay(first / 2)
            .with_max_delay(ceiling / 2)
            .with_jitter()
            .without_max_times();
        Self { pauses: pauses.build(), first, ceiling }
    }

    pub fn pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or(self.ceiling)
    }

    pub fn reset(&mut self) {
        *self = Self::between(self.first, self.ceiling);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_the_ceiling_differ_and_start_over() {
        let ceiling = Duration::from_secs(8);
        let mut backoff = Backoff::up_to(ceiling);
        let pauses: Vec<_> = (0..100).map(|_| backoff.pause()).collect();
        assert!(pauses[0] <= FIRST_PAUSE);
        assert!(pauses[5..].iter().all(|pause| (ceiling / 2..=ceiling).contains(pause)));
        assert!(pauses[5..].iter().any(|pause| *pause != pauses[5]));
        backoff.reset();
        assert!(backoff.pause() <= FIRST_PAUSE);
    }
}
