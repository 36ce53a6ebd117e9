//! What a search gives back.

use crate::Enumeration;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use superopt_graph::launch::Plan;
use superopt_graph::recipe::Recipe;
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
    pub timed: usize,
    /// Candidates that gave wrong results or failed, which are bugs of the generator.
    pub faults: Vec<String>,
    /// In the order of timing.
    pub attempts: Vec<Attempt>,
    pub enumeration: Option<Enumeration>,
}

/// A candidate that was timed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub candidate: String,
    pub predicted_us: f64,
    pub us: f64,
}
