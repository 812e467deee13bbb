//! Limits how often a daemon goes through all of its objects, when there may be many.

use std::time::Duration;

use tokio::time::Instant;

const PAUSE_PER_OBJECT: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Spaces out passes in proportion to the number of objects.
///
/// With a full pass for each change, a burst of n new objects would cost n² steps. The first change
/// after a quiet time never waits.
#[derive(Debug)]
pub struct Pace {
    pause_per_object: Duration,
    next: Instant,
}

impl Default for Pace {
    fn default() -> Self {
        Self { pause_per_object: PAUSE_PER_OBJECT, next: Instant::now() }
    }
}

impl Pace {
    /// For a pass whose result nobody waits for.
    pub fn slow() -> Self {
        Self { pause_per_object: 10 * PAUSE_PER_OBJECT, ..Self::default() }
    }

    pub fn pass_covered(&mut self, objects: usize) {
        let pause = self.pause_per_object.saturating_mul(objects.try_into().unwrap_or(u32::MAX));
        self.next = Instant::now() + pause.min(LONGEST_PAUSE);
    }

    /// When the next pass may start.
    pub fn next(&self) -> Instant {
        self.next
    }

    pub fn is_due(&self) -> bool {
        self.next <= Instant::now()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many objects are looked at while `count` arrive, one each 10 ms.
    async fn cost_of_burst(count: usize) -> usize {
        let (mut pace, mut cost) = (Pace::default(), 0);
        for objects in 1..=count {
            if pace.is_due() {
                cost += objects;
                pace.pass_covered(objects);
            }
            tokio::time::advance(Duration::from_millis(10)).await;
        }
        cost
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_costs_in_proportion_to_its_size_and_no_pause_is_long() {
        for count in [250, 2500] {
            assert!((5 * count..=11 * count).contains(&cost_of_burst(count).await), "{count}");
        }
        let mut pace = Pace::default();
        assert!(pace.is_due());
        pace.pass_covered(usize::MAX);
        assert_eq!(pace.next(), Instant::now() + LONGEST_PAUSE);
    }
}
