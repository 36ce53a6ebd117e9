//! The parts of the search that can be swapped: its strategy, its pruners and its cost model.

use crate::Enumerate;
use crate::family::Expanded;
use crate::replay::Replay;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, Default)]
pub enum Strategy {
    /// Variants come from rewriting, and a family is proved once for all its sizes.
    #[default]
    Symbolic,
    /// Every combination of sizes is enumerated, and each instance is verified on its own.
    Concrete,
    /// Variants are built operator by operator, and tested.
    Enumerate(Enumerate),
}

/// A pruner that comes with superopt. A sound one never removes the fastest program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Builtin {
    pub name: &'static str,
    pub is_sound: bool,
    /// What its removals are counted in.
    pub unit: &'static str,
    pub removes: &'static str,
}

/// An instance, as a pruner or a cost model from outside sees it.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(crate) expanded: &'a Expanded,
    pub(crate) values: &'a [u64],
    /// By the built-in model.
    pub predicted_us: f64,
}

/// A pruner or a cost model from outside.
#[derive(Clone)]
pub struct Custom<T> {
    pub name: String,
    pub judge: Arc<dyn Fn(View) -> T + Send + Sync>,
}

#[derive(Clone, Default)]
pub struct Method {
    pub strategy: Strategy,
    pub disabled: Vec<Builtin>,
    /// Each tells whether to discard an instance.
    pub pruners: Vec<Custom<bool>>,
    pub cost_model: Option<Custom<f64>>,
    /// Holds the search to recorded candidates, and gives their times.
    pub replay: Option<Arc<Replay>>,
    /// A time that some plan of the graph is known to reach.
    pub best_known_us: Option<f64>,
    /// Whether the observer is told of every decision.
    pub traces: bool,
}

impl Strategy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Symbolic => "symbolic",
            Self::Concrete => "concrete",
            Self::Enumerate(_) => "enumerate",
        }
    }
}

impl PartialEq for Strategy {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Builtin {
    pub const INFEASIBLE: Builtin =
        Builtin::sound("infeasible", "families", "whose constraints the solver proves that no sizes meet");
    pub const DOMINATED: Builtin =
        Builtin::sound("dominated", "families", "whose lower bound on time is above the best time known");
    pub const FLOOR: Builtin =
        Builtin::heuristic("floor", "fusions", "whose floor puts them in no plan that is predicted to be fast");
    pub const SLOW_PLANS: Builtin =
        Builtin::heuristic("slow-plans", "families", "of fusions that are in none of the best predicted plans");
    pub const SLOW_FAMILIES: Builtin =
        Builtin::heuristic("slow-families", "families", "whose first samples are too slow to be worth a descent");
    pub const SLOW_INSTANCES: Builtin =
        Builtin::heuristic("slow-instances", "instances", "that are predicted too slow to be worth timing");
    pub const SUBTERM: Builtin =
        Builtin::heuristic("subterm", "prefixes", "whose abstract expression is no subterm of the target's");
    pub const ALL: [Builtin; 7] = [
        Self::INFEASIBLE,
        Self::DOMINATED,
        Self::FLOOR,
        Self::SLOW_PLANS,
        Self::SLOW_FAMILIES,
        Self::SLOW_INSTANCES,
        Self::SUBTERM,
    ];

    const fn sound(name: &'static str, unit: &'static str, removes: &'static str) -> Builtin {
        Builtin { name, is_sound: true, unit, removes }
    }

    const fn heuristic(name: &'static str, unit: &'static str, removes: &'static str) -> Builtin {
        Builtin { name, is_sound: false, unit, removes }
    }
}

impl<'a> View<'a> {
    pub fn family(self) -> &'a str {
        &self.expanded.family.label
    }

    pub fn sizes(self) -> impl Iterator<Item = (&'a str, u64)> {
        self.expanded.family.symbols.iter().map(|symbol| symbol.name.as_str()).zip(self.values.iter().copied())
    }

    pub fn threads(self) -> u64 {
        self.expanded.needs.threads.evaluate(self.values)
    }

    pub fn registers(self) -> u64 {
        self.expanded.needs.registers.evaluate(self.values)
    }

    pub fn shared_bytes(self) -> u64 {
        self.expanded.needs.shared_bytes.evaluate(self.values)
    }

    pub fn bound_us(self) -> f64 {
        self.expanded.family.bound_ns.evaluate(self.values) as f64 / 1000.0
    }
}

impl Method {
    pub fn uses(&self, pruner: Builtin) -> bool {
        !self.disabled.contains(&pruner)
    }

    /// A pruner's threshold, which nothing reaches if it is switched off.
    pub fn threshold(&self, pruner: Builtin, value: f64) -> f64 {
        if self.uses(pruner) { value } else { f64::INFINITY }
    }

    pub fn is_default(&self) -> bool {
        let is_swapped = !self.pruners.is_empty()
            || self.cost_model.is_some()
            || self.replay.is_some()
            || self.best_known_us.is_some();
        self.strategy == Strategy::Symbolic && self.disabled.is_empty() && !is_swapped
    }

    /// An answer that is no time is replaced by the built-in model's.
    pub(crate) fn predict(&self, view: View) -> f64 {
        let answer = self.cost_model.as_ref().map(|model| (model.judge)(view));
        answer.filter(|us| us.is_normal() && *us > 0.0).unwrap_or(view.predicted_us)
    }

    /// The position of the first pruner from outside that discards the instance.
    pub(crate) fn discarder(&self, view: View) -> Option<usize> {
        self.pruners.iter().position(|pruner| (pruner.judge)(view))
    }
}
