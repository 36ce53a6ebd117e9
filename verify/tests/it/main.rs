//! The tests of the proofs.

mod equiv;
mod feasible;
mod graphs;
mod lemmas;
mod rules;
