//! How often to look at everything, when there may be a lot of it.

use std::time::Duration;

use tokio::time::Instant;

const REST_PER_THING: Duration = Duration::from_millis(1);
const LONGEST_REST: Duration = Duration::from_secs(5);

/// A look at all things for each change would make a burst cost the square of its size. So a look
/// is followed by a rest in proportion to it, and the first change after a quiet time never waits.
#[derive(Debug)]
pub struct Pace {
    rest_per_thing: Duration,
    next: Instant,
}

impl Default for Pace {
    fn default() -> Self {
        Self { rest_per_thing: REST_PER_THING, next: Instant::now() }
    }
}

impl Pace {
    /// For a look that nobody waits for.
    pub fn slow() -> Self {
        Self { rest_per_thing: 10 * REST_PER_THING, ..Self::default() }
    }

    pub fn looked_at(&mut self, things: usize) {
        let rest = self.rest_per_thing.saturating_mul(things.try_into().unwrap_or(u32::MAX));
        self.next = Instant::now() + rest.min(LONGEST_REST);
    }

    /// When the rest ends.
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

    /// How many things are looked at while `count` arrive, one each 10 ms.
    async fn cost_of_burst(count: usize) -> usize {
        let (mut pace, mut cost) = (Pace::default(), 0);
        for things in 1..=count {
            if pace.is_due() {
                cost += things;
                pace.looked_at(things);
            }
            tokio::time::advance(Duration::from_millis(10)).await;
        }
        cost
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_costs_in_proportion_to_its_size_and_no_rest_is_long() {
        for count in [250, 2500] {
            assert!((5 * count..=11 * count).contains(&cost_of_burst(count).await), "{count}");
        }
        let mut pace = Pace::default();
        assert!(pace.is_due());
        pace.looked_at(usize::MAX);
        assert_eq!(pace.next(), Instant::now() + LONGEST_REST);
    }
}
