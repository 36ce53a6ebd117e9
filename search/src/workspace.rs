//! Keeps plans within `Settings::max_workspace`.
//!
//! The planner counts the bytes that are live together. The allocator may leave gaps between them, so whole plans are
//! checked again.

use crate::fuse::Liveness;
use crate::{Settings, Timer, Trial};
use std::ops::Range;
use superopt_codegen::probe::Probe;
use superopt_ir::Error;
use superopt_ir::error::ErrorKind;
use superopt_ir::launch::Plan;

/// The allocator's.
pub const ALIGNMENT: u64 = 256;
/// The eighths of the limit that the planner may count on, in turn. With none, it looks for the plan that needs least.
const EIGHTHS: [u64; 4] = [8, 7, 5, 0];
/// What a candidate fails with that is no fault of the generator.
pub const OVER_THE_LIMIT: &str = "it needs more workspace than the limit";

impl Settings {
    pub(crate) fn admits(&self, workspace_bytes: u64) -> bool {
        self.max_workspace.is_none_or(|limit| workspace_bytes <= limit)
    }

    /// Fails if the plan that needs least workspace needs too much.
    pub fn require_workspace(&self, least_bytes: u64) -> Result<(), Error> {
        let Some(limit) = self.max_workspace.filter(|_| !self.admits(least_bytes)) else { return Ok(()) };
        let when = if self.must_stop().is_some() { " before the search had to end" } else { "" };
        let cause = format!(
            "no plan fits the workspace limit of {limit} bytes: the least that was found{when} needs {least_bytes} bytes"
        );
        Err(Error::new(ErrorKind::Limit, cause))
    }

    /// What the planner may count on, in each attempt.
    pub(crate) fn allowances(&self) -> Vec<Option<u64>> {
        let Some(limit) = self.max_workspace else { return vec![None] };
        let mut allowances = EIGHTHS.map(|eighths| Some(limit.min(limit.div_ceil(8).saturating_mul(eighths)))).to_vec();
        allowances.dedup();
        allowances
    }
}

/// The workspace that a program's kernels need for its tensors, wherever it is cut.
pub struct Demand {
    /// Of each definition, if it is stored.
    own: Vec<u64>,
    /// Of the tensors that are live just before each definition.
    before: Vec<u64>,
}

impl Demand {
    pub fn new(liveness: &Liveness) -> Demand {
        let (program, count) = (liveness.program, liveness.program.definitions.len());
        let (mut demand, mut released) = (Demand { own: Vec::new(), before: Vec::new() }, vec![0; count]);
        let mut live = 0u128;
        for (position, definition) in program.definitions.iter().enumerate() {
            let last = liveness.last_read(definition.tensor).filter(|&last| last > position);
            let bytes = last.map_or(0, |_| program.tensor(definition.tensor).bytes().next_multiple_of(ALIGNMENT));
            released[last.unwrap_or(position)] += u128::from(bytes);
            demand.own.push(bytes);
            demand.before.push(live.try_into().unwrap_or(u64::MAX));
            live = live + u128::from(bytes) - released[position];
        }
        demand
    }

    /// While the run's kernel is running, partial results aside.
    pub fn of_run(&self, liveness: &Liveness, run: &Range<usize>) -> u64 {
        liveness.stored(run).fold(self.before[run.start], |bytes, position| bytes.saturating_add(self.own[position]))
    }
}

/// Times only the plans that are within the limit.
pub struct Limited<'a> {
    pub timer: &'a mut dyn Timer,
    pub settings: &'a Settings,
}

impl Limited<'_> {
    fn trials(&mut self, plans: &[Plan], run: impl FnOnce(&mut dyn Timer, &[Plan]) -> Vec<Trial>) -> Vec<Trial> {
        let fits = |plan: &Plan| self.settings.admits(plan.workspace_bytes);
        if plans.iter().all(fits) {
            return run(self.timer, plans);
        }
        let fitting = Vec::from_iter(plans.iter().filter(|plan| fits(plan)).cloned());
        let mut trials = if fitting.is_empty() { Vec::new() } else { run(self.timer, &fitting) }.into_iter();
        let trial = |plan| if fits(plan) { trials.next() } else { Some(Trial::Failed(OVER_THE_LIMIT.into())) };
        plans.iter().map_while(trial).collect()
    }
}

impl Timer for Limited<'_> {
    fn screen(&mut self, plans: &[Plan]) -> Vec<Trial> {
        self.trials(plans, |timer, plans| timer.screen(plans))
    }

    fn race(&mut self, plans: &[Plan]) -> Vec<Trial> {
        self.trials(plans, |timer, plans| timer.race(plans))
    }

    fn profile(&mut self, plan: &Plan, us: f64) -> Option<Vec<f64>> {
        self.timer.profile(plan, us)
    }

    fn probe(&mut self, probes: &[Probe]) -> Vec<Trial> {
        self.timer.probe(probes)
    }

    fn has_time(&self) -> bool {
        self.timer.has_time()
    }
}
