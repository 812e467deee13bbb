//! Pauses between retries.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(250);

/// Doubles up to a ceiling, with jitter, since a whole site powers up at once.
#[derive(Clone, Debug)]
pub struct Backoff {
    next: Duration,
    ceiling: Duration,
}

impl Backoff {
    pub fn up_to(ceiling: Duration) -> Self {
        Self { next: FIRST.min(ceiling), ceiling }
    }

    pub fn pause(&mut self) -> Duration {
        let pause = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = self.next.saturating_mul(2).min(self.ceiling);
        pause
    }

    pub fn reset(&mut self) {
        *self = Self::up_to(self.ceiling);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_the_ceiling_differ_and_start_over() {
        fastrand::seed(1);
        let ceiling = Duration::from_secs(8);
        let mut backoff = Backoff::up_to(ceiling);
        let pauses: Vec<_> = (0..100).map(|_| backoff.pause()).collect();
        assert!(pauses[0] <= FIRST);
        assert!(pauses[5..].iter().all(|pause| (ceiling / 2..=ceiling).contains(pause)));
        assert_ne!(pauses[98], pauses[99]);
        backoff.reset();
        assert!(backoff.pause() <= FIRST);
    }
}
