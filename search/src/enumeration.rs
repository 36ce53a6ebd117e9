//! The hook by which the enumerate strategy, which `lab` provides, replaces the variants, and what it reports.

use crate::Settings;
use serde::{Deserialize, Serialize};
use superopt_ir::program::Program;
use superopt_rewrite::Variant;

/// From the input and the variants that rewriting derives, the variants to plan.
pub type Enumerate = fn(&Program, &[Variant], &Settings) -> (Vec<Variant>, Enumeration);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Enumeration {
    /// The input's operators, and up to how many every program was gone through.
    pub operators: usize,
    pub completed: usize,
    /// Why it ended before the input's size, if it did.
    pub cut_short: Option<String>,
    pub prefixes: usize,
    pub pruned: usize,
    /// Programs that took the finite-field test.
    pub tested: usize,
    /// Those that passed and are not the input.
    pub discoveries: Vec<Discovery>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Discovery {
    pub program: String,
    pub operators: usize,
    /// Missing if the rules derive the program, which proves it. Otherwise it is only tested.
    pub candidate_rule: Option<String>,
}
