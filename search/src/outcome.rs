//! What a search gives back.

use crate::Enumeration;
use crate::floor::Floor;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use superopt_ir::launch::{Buffer, Launch, Plan};
use superopt_ir::recipe::Recipe;
use superopt_ir::target::Target;
use superopt_verify::Proof;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub plan: Plan,
    /// What the plan is generated from.
    pub recipe: Recipe,
    /// The recipe's derivation, for people: each rewritten definition's steps, as a reason and a formula.
    pub algebra: Vec<Vec<[String; 2]>>,
    /// One for each launch.
    pub kernels: Vec<KernelSummary>,
    pub time_us: Option<f64>,
    pub predicted_us: f64,
    /// What moving the inputs and outputs once, or doing the products, takes at the card's rates.
    pub floor_us: f64,
    pub search: Statistics,
    pub proof: Proof,
}

impl Outcome {
    /// Whether it has f32 products on tensor cores, whose accuracy only a check on the GPU shows.
    pub fn needs_check(&self) -> bool {
        let schedules = self.recipe.instances.iter().flat_map(|instance| instance.mapping.schedules.iter().flatten());
        schedules.flat_map(|schedule| &schedule.dots).any(|dot| !dot.dtype.is_half())
    }

    /// For each launch, its position in the recipe's instances. A merge and a plain kernel have none.
    fn instances(&self) -> impl Iterator<Item = Option<usize>> {
        let mut cuts = self.recipe.cuts.iter().flatten().map(|cut| cut.instance).peekable();
        let is_of = |launch: &Launch, at: usize| self.recipe.instances[at].description == launch.kernel.description;
        self.plan.launches.iter().map(move |launch| cuts.next_if(|&at| is_of(launch, at)))
    }

    /// For each launch. That of a merge is part of the one before.
    pub fn predictions(&self) -> Vec<Option<f64>> {
        self.instances().map(|at| self.search.instance_us.get(at?).copied()).collect()
    }

    /// For each launch, the bytes that it must move and its floor.
    pub fn floors(&self, target: &Target) -> Vec<(u64, f64)> {
        let floors = Vec::from_iter(self.recipe.instances.iter().map(|own| Floor::of_fusion(&own.fusion)));
        let bytes = |buffer: &Buffer| match *buffer {
            Buffer::Input(at) => self.plan.inputs[at as usize].bytes() as f64,
            Buffer::Output(at) => self.plan.outputs[at as usize].bytes() as f64,
            Buffer::Workspace { bytes, .. } | Buffer::Prepared { bytes, .. } => bytes as f64,
        };
        let own = |(launch, instance): (&Launch, Option<usize>)| {
            let of_buffers = || Floor { bytes: launch.buffers.iter().map(bytes).sum(), ..Floor::default() };
            let floor = instance.map_or_else(of_buffers, |at| floors[at]);
            (floor.bytes as u64, floor.products_us(target).max(target.launch_us + floor.memory_us(target)))
        };
        self.plan.launches.iter().zip(self.instances()).map(own).collect()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KernelSummary {
    /// The names of the tensors that it computes.
    pub fuses: Vec<String>,
    /// Its family in words.
    pub family: String,
    pub sizes: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopReason {
    /// No candidate that was left promised to be faster.
    #[default]
    Converged,
    /// Nothing was timed, and the cost model chose.
    Untimed,
    Budget,
    Interrupted,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Statistics {
    pub seconds: f64,
    pub stop_reason: StopReason,
    pub variants: usize,
    /// Distinct fusions that were expanded into families.
    pub fusions: usize,
    /// Ways to cut a variant into kernels that were kept for timing.
    pub plans: usize,
    pub families: usize,
    /// The combinations of sizes that the families have, whether they fit or not, and how many were gone through in turn.
    pub combinations: f64,
    pub enumerated: usize,
    /// Instances that got a prediction.
    pub costed: usize,
    /// By pruner, each in its own unit.
    pub removed: BTreeMap<String, usize>,
    /// Discarded families, by reason.
    pub pruned: BTreeMap<String, usize>,
    /// What the sound pruners removed before any timing, by the name of its `Ground`.
    #[serde(default)]
    pub refuted: BTreeMap<String, usize>,
    pub timed: usize,
    /// The winner's distinct kernels that passed a check of their own results, which only deep plans get.
    #[serde(default)]
    pub checked_singly: usize,
    /// Candidates that gave wrong results or failed, which are bugs of the generator.
    pub faults: Vec<String>,
    /// In the order of timing.
    pub attempts: Vec<Attempt>,
    pub enumeration: Option<Enumeration>,
    /// Of the winner: the predicted time of each of its recipe's instances, and the measured time of each launch.
    #[serde(default)]
    pub instance_us: Vec<f64>,
    #[serde(default)]
    pub kernel_us: Vec<f64>,
}

/// A candidate that was timed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub candidate: String,
    pub predicted_us: f64,
    pub us: f64,
}
