//! The record that one search of a study leaves.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use superopt_search::{Measured, Statistics, StopReason};

/// The cost model is judged by the fastest among this many of its favourites.
pub const TOPS: [usize; 3] = [1, 10, 30];

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub run: String,
    pub graph: String,
    pub strategy: String,
    pub pruners: String,
    pub cost_model: String,
    pub seed: u64,
    /// Where the times came from.
    pub timer: String,
    pub cpu_seconds: f64,
    pub search: Statistics,
    pub predicted_us: f64,
    pub time_us: Option<f64>,
    pub floor_us: f64,
    /// Seconds, and the best time until then. A replay adds what timing each candidate took when it was recorded.
    pub progress: Vec<[f64; 2]>,
    pub audit: Option<Audit>,
    pub trace: Vec<Value>,
}

/// A search held against its recording. A regret is the share by which a time exceeds the best recorded one.
#[derive(Serialize, Deserialize)]
pub struct Audit {
    /// The predicted and the measured time of each candidate.
    pub candidates: Vec<[f64; 2]>,
    pub stale: usize,
    pub best_us: f64,
    /// Candidates that ran faster than their family's lower bound, which a sound bound has none of.
    pub below_bound: usize,
    /// Of the best candidate that no pruner removed.
    pub kept_regret: Option<f64>,
    pub top_regrets: [f64; TOPS.len()],
    /// For each pruner, how many candidates it removed, and the regret of the best that it left.
    pub removed: BTreeMap<String, (usize, Option<f64>)>,
}

impl Audit {
    pub(super) fn new(mut all: Vec<Measured>, stale: usize) -> Option<Audit> {
        fn fastest<'a>(some: impl Iterator<Item = &'a Measured>) -> Option<f64> {
            some.map(|own| own.us).reduce(f64::min)
        }
        all.sort_by(|a, b| a.predicted_us.total_cmp(&b.predicted_us));
        let best_us = fastest(all.iter())?;
        let regret = |us: f64| us / best_us - 1.0;
        let removed = |name: &String| {
            let left = all.iter().filter(|own| !own.removed_by.contains(name));
            (name.clone(), (all.len() - left.clone().count(), fastest(left).map(regret)))
        };
        let names: std::collections::BTreeSet<&String> = all.iter().flat_map(|own| &own.removed_by).collect();
        Some(Audit {
            candidates: all.iter().map(|own| [own.predicted_us, own.us]).collect(),
            stale,
            best_us,
            below_bound: all.iter().filter(|own| own.us < own.bound_us).count(),
            kept_regret: fastest(all.iter().filter(|own| own.removed_by.is_empty())).map(regret),
            top_regrets: TOPS.map(|top| fastest(all.iter().take(top)).map_or(0.0, regret)),
            removed: names.into_iter().map(removed).collect(),
        })
    }
}

impl Record {
    pub fn regret(&self) -> Option<f64> {
        Some(self.time_us? / self.audit.as_ref()?.best_us - 1.0)
    }

    /// A search whose enumeration hit one of its own limits has not converged, whatever its tuning did.
    pub fn ending(&self) -> Value {
        let search = &self.search;
        let is_capped = search.enumeration.as_ref().is_some_and(|own| own.cut_short.is_some());
        match search.stop_reason {
            StopReason::Converged | StopReason::Untimed if is_capped => json!("capped"),
            reason => json!(reason),
        }
    }

    pub fn label(&self) -> String {
        format!("{}, {}, seed {}", self.strategy, self.pruners, self.seed)
    }
}
