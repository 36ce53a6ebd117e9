//! Internal to superopt: proofs and refutations.

mod error;
mod feasible;
mod replay;
mod solver;

pub use error::{Error, Layer};
pub use feasible::{Feasibility, feasible};
pub use replay::replay;
pub use solver::{OldZ3, z3_version};
