//! When work must be given up. A proof that is cut off is unknown.

use std::time::Instant;
use z3::{Params, Solver};

/// The cause that a proof gives for what it did not get to.
pub(crate) const OUT_OF_TIME: &str = "the budget ran out";

#[derive(Clone, Copy, Debug)]
pub struct Deadline(pub Option<Instant>);

impl Deadline {
    pub const NEVER: Deadline = Deadline(None);

    pub fn has_passed(self) -> bool {
        self.0.is_some_and(|end| Instant::now() >= end)
    }

    /// [`has_passed`](Self::has_passed) for a tight loop, which reads the clock at few of its steps.
    pub(crate) fn has_passed_at(self, step: u64) -> bool {
        step.is_multiple_of(1 << 12) && self.has_passed()
    }

    /// Makes the solver give up at the deadline, or after so many milliseconds.
    pub(crate) fn bound(self, solver: &Solver, most_milliseconds: u32) {
        let left = self.0.map_or(u128::MAX, |end| end.saturating_duration_since(Instant::now()).as_millis() + 1);
        let mut params = Params::new();
        params.set_u32("timeout", left.min(most_milliseconds.into()) as u32);
        solver.set_params(&params);
    }
}
