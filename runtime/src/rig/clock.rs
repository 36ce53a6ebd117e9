//! How a search's time is shared between screening and the finalists.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The finalists get one part in this many of a budget, within the bounds that follow.
const FINAL_PART: u32 = 5;
const SHORTEST_FINAL: Duration = Duration::from_millis(250);
const LONGEST_FINAL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Clock {
    /// When screening ends, and when the finalists' time does.
    ends: Option<[Instant; 2]>,
    /// For how long it has stood still.
    behind: Duration,
    interrupted: Arc<AtomicBool>,
}

impl Clock {
    pub fn new(deadline: Option<Instant>, interrupted: Arc<AtomicBool>) -> Clock {
        let ends = deadline.map(|deadline| {
            let left = deadline.saturating_duration_since(Instant::now());
            [deadline - (left / FINAL_PART).min(LONGEST_FINAL), deadline]
        });
        Clock { ends, behind: Duration::ZERO, interrupted }
    }

    pub(super) fn postpone(&mut self, by: Duration) {
        self.behind += by;
    }

    pub(super) fn now(&self) -> Instant {
        Instant::now() - self.behind
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }

    pub(super) fn has_ended_screening(&self) -> bool {
        self.is_interrupted() || self.ends.is_some_and(|[end, _]| self.now() >= end)
    }

    /// Whether screening has an end, and has not reached it.
    pub(super) fn is_running(&self) -> bool {
        self.ends.is_some() && !self.has_ended_screening()
    }

    /// How long a race that starts now may take.
    pub(super) fn for_finalists(&self) -> Duration {
        let left = self.ends.map_or(Duration::MAX, |[_, end]| end.saturating_duration_since(self.now()));
        if self.is_interrupted() { SHORTEST_FINAL } else { left.clamp(SHORTEST_FINAL, LONGEST_FINAL) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn screening_and_the_race_end_with_the_budget() {
        let clock = |seconds| Clock::new(Some(Instant::now() + Duration::from_secs(seconds)), Arc::default());
        let state = |clock: &Clock| (clock.has_ended_screening(), clock.for_finalists());
        assert_eq!(state(&Clock::default()), (false, LONGEST_FINAL));
        assert_eq!(state(&clock(0)), (true, SHORTEST_FINAL));
        assert_eq!(state(&Clock::new(None, Arc::new(true.into()))), (true, SHORTEST_FINAL));

        let [screening, all] = clock(600).ends.unwrap();
        assert_eq!(all - screening, LONGEST_FINAL);
        let mut late = clock(0);
        late.postpone(LONGEST_FINAL * 2);
        assert_eq!(state(&late), (false, LONGEST_FINAL));
    }
}
