//! Internal to superopt: proofs and refutations.

mod feasible;
mod solver;

pub use feasible::{Feasibility, feasible};
pub use solver::{OldZ3, z3_version};
