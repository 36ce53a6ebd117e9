//! The tests of the proofs.

mod feasible;
mod lemmas;
mod rules;
