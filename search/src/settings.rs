//! What a search is given: its settings, and a way to time plans.

use serde::Serialize;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use superopt_codegen::probe::Probe;
use superopt_ir::Numerics;
use superopt_ir::launch::Plan;
use superopt_ir::rule::Rule;
use superopt_ir::target::Target;
use superopt_runtime::{Rig, Trial};
use superopt_verify::Deadline;

use crate::{Method, StopReason};

/// How long work that a result needs may go on past the deadline: this long, or this part of the budget if that is more.
const GRACE: (Duration, u32) = (Duration::from_secs(5), 4);
const LEAST_RESTRUCTURING: Duration = Duration::from_secs(2);
const LEAST_COMPARING: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct Settings {
    pub target: Target,
    pub numerics: Numerics,
    pub seed: u64,
    /// The built-in rules and the user's, which the caller has proved.
    pub rules: Vec<Rule>,
    /// Pairs of an input and an output. The input may only be read by a later kernel than the one that writes the output.
    pub waits: Vec<(usize, usize)>,
    /// No plan may need more bytes of workspace.
    pub max_workspace: Option<u64>,
    pub method: Arc<Method>,
    /// The search ends with the best plan so far at the deadline, or once `interrupted` is set.
    pub deadline: Option<Instant>,
    pub interrupted: Arc<AtomicBool>,
    pub observer: Arc<dyn Fn(&Event) + Send + Sync>,
}

/// Checks and times whole plans, giving a trial for each.
pub trait Timer {
    /// Quickly, to rank many.
    fn screen(&mut self, plans: &[Plan]) -> Vec<Trial>;
    /// Carefully, to choose among a few and report the time.
    fn race(&mut self, plans: &[Plan]) -> Vec<Trial>;
    /// Each launch's part of the time that a plan was screened at, if the timer can tell.
    fn profile(&mut self, _plan: &Plan, _us: f64) -> Option<Vec<f64>> {
        None
    }
    /// Judges each probe, if the timer can.
    fn probe(&mut self, _probes: &[Probe]) -> Vec<Trial> {
        Vec::new()
    }
    /// Whether a clock of its own leaves time for screening, though the search's deadline has passed.
    fn has_time(&self) -> bool {
        false
    }
}

impl Timer for Rig {
    fn has_time(&self) -> bool {
        self.has_time_to_screen()
    }

    fn screen(&mut self, plans: &[Plan]) -> Vec<Trial> {
        Rig::screen(self, plans)
    }

    fn race(&mut self, plans: &[Plan]) -> Vec<Trial> {
        Rig::race(self, plans)
    }

    fn profile(&mut self, plan: &Plan, us: f64) -> Option<Vec<f64>> {
        self.kernel_us(plan, us).ok()
    }

    fn probe(&mut self, probes: &[Probe]) -> Vec<Trial> {
        Rig::probe(self, probes)
    }
}

/// Something that the search did.
#[derive(Clone, Debug, Serialize)]
pub enum Event {
    /// What it turns to, in a few words.
    Activity(String),
    Tried {
        candidate: String,
        predicted_us: f64,
        trial: Trial,
    },
    /// The fastest time so far.
    Best {
        us: f64,
    },
    /// Only sent if the method asks for a trace.
    Decided(serde_json::Value),
}

impl Settings {
    pub fn new(target: Target) -> Self {
        Settings {
            target,
            numerics: Numerics::Stable,
            seed: 0,
            rules: superopt_rewrite::builtin_rules(),
            waits: Vec::new(),
            max_workspace: None,
            method: Arc::default(),
            deadline: None,
            interrupted: Arc::default(),
            observer: Arc::new(|_| {}),
        }
    }

    /// Why the search must end now, if it must.
    pub fn must_stop(&self) -> Option<StopReason> {
        if self.interrupted.load(Ordering::Relaxed) {
            return Some(StopReason::Interrupted);
        }
        self.deadline.filter(|&deadline| Instant::now() >= deadline).map(|_| StopReason::Budget)
    }

    /// When to give up on the laws of index algebra. With no time to plan, a model gets a kernel for each definition.
    pub(crate) fn restructuring(&self) -> Deadline {
        self.share_of_rest(4, LEAST_RESTRUCTURING)
    }

    /// When to stop looking for further plans, so that most of what is left of the budget goes to timing them.
    pub(crate) fn exploring(&self) -> Deadline {
        self.share_of_rest(4, Duration::ZERO)
    }

    /// When to stop planning further variants once one has a plan. A model's would leave no time for tuning.
    pub(crate) fn comparing(&self) -> Deadline {
        self.share_of_rest(3, LEAST_COMPARING)
    }

    /// The end of one of so many equal parts of what is left of the budget, or of `least` if that is longer.
    fn share_of_rest(&self, parts: u32, least: Duration) -> Deadline {
        let now = Instant::now();
        Deadline(self.deadline.map(|end| now + (end.saturating_duration_since(now) / parts).max(least)))
    }

    /// When to give up on needed work that begins now, in a search that began at `start`.
    pub(crate) fn grace(&self, start: Instant) -> Deadline {
        let grace = |end: Instant| GRACE.0.max(end.saturating_duration_since(start) / GRACE.1);
        Deadline(self.deadline.and_then(|end| end.max(Instant::now()).checked_add(grace(end))))
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Activity(activity) => f.write_str(activity),
            Self::Tried { candidate, predicted_us, trial } => match trial {
                Trial::Timed { us } => write!(f, "{us:.2} us ({predicted_us:.2} predicted) {candidate}"),
                Trial::Wrong(cause) => write!(f, "wrong ({cause}) {candidate}"),
                Trial::Failed(cause) => write!(f, "failed ({cause}) {candidate}"),
            },
            Self::Best { us } => write!(f, "best so far: {us:.2} us"),
            Self::Decided(decision) => decision.fmt(f),
        }
    }
}
