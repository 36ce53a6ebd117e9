//! The tests of the proofs.

mod feasible;
mod lemmas;
mod rules;
mod equiv;
mod graphs;
