//! The parts of the search that can be replaced from outside.

use crate::error::{Error, ErrorKind, Result};
use std::fmt;
use std::sync::Arc;
use superopt_search::{Builtin, Custom, View};

/// One kernel with all its sizes chosen, which fits the GPU and has not been compiled yet.
///
/// The wording of families and the names of sizes are those of `report.json`, and may change between versions.
#[derive(Clone, Copy)]
pub struct Candidate<'a>(View<'a>);

/// Discards candidates before they are timed. The search counts it as a heuristic.
///
/// It is called from many threads, and must always give one candidate the same answer.
pub trait Pruner: Send + Sync {
    /// What reports and studies call it.
    fn name(&self) -> &str;
    /// Whether to discard the candidate.
    fn discards(&self, candidate: &Candidate) -> bool;
}

/// Predicts times, which rank the candidates and the ways to cut a graph into kernels.
///
/// It is called from many threads, and must always give one candidate the same answer.
pub trait CostModel: Send + Sync {
    /// What studies call it.
    fn name(&self) -> &str;
    /// The time with the launch, in microseconds. For anything but a positive number, the built-in model's is used.
    fn predict_us(&self, candidate: &Candidate) -> f64;
}

impl Candidate<'_> {
    /// Its structure in words, such as `mma, rows along i0, ring`.
    pub fn family(&self) -> &str {
        self.0.family()
    }

    /// The name and value of each of its family's sizes, such as `stages`.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.sizes()
    }

    /// The threads in a block.
    pub fn threads(&self) -> u64 {
        self.0.threads()
    }

    /// An estimate of the registers that a thread needs.
    pub fn registers(&self) -> u64 {
        self.0.registers()
    }

    /// An estimate of the shared memory that a block needs.
    pub fn shared_bytes(&self) -> u64 {
        self.0.shared_bytes()
    }

    /// A time that it cannot beat, in microseconds.
    pub fn bound_us(&self) -> f64 {
        self.0.bound_us()
    }

    /// The time that the built-in cost model predicts, in microseconds.
    pub fn predicted_us(&self) -> f64 {
        self.0.predicted_us
    }
}

impl fmt::Debug for Candidate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let sizes = Vec::from_iter(self.sizes());
        f.debug_struct("Candidate").field("family", &self.family()).field("sizes", &sizes).finish_non_exhaustive()
    }
}

pub(crate) fn pruner(pruner: impl Pruner + 'static) -> Custom<bool> {
    Custom { name: pruner.name().into(), judge: Arc::new(move |view| pruner.discards(&Candidate(view))) }
}

pub(crate) fn cost_model(model: impl CostModel + 'static) -> Custom<f64> {
    Custom { name: model.name().into(), judge: Arc::new(move |view| model.predict_us(&Candidate(view))) }
}

pub(crate) fn builtin(name: &str) -> Result<Builtin> {
    let found = Builtin::ALL.into_iter().find(|pruner| pruner.name.eq_ignore_ascii_case(name));
    found.ok_or_else(|| no_such_pruner(name, Builtin::ALL.map(|pruner| pruner.name)))
}

pub(crate) fn no_such_pruner<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    let known = Vec::from_iter(known).join(", ");
    Error::new(ErrorKind::Invalid, format!("there is no pruner called {name:?}; there are {known}"))
}
