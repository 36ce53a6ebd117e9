//! Internal to superopt: proofs and refutations.

mod arithmetic;
mod deadline;
mod equiv;
mod error;
mod feasible;
mod flow;
mod lemmas;
mod obligation;
mod opinion;
mod proof;
mod recipe;
mod replay;
mod rules;
mod script;
mod solver;
mod stack;
mod wrap;

pub use deadline::Deadline;
pub use equiv::{Counterexample, Equivalence, Prover, alike_outputs, equivalence, proves_equal};
pub use error::{Error, Layer};
pub use feasible::{Feasibility, feasible, feasible_within};
pub use flow::{Claim, Finding, Verdict, data_flow};
pub use lemmas::Lemma;
pub use obligation::{Answer, Obligation};
pub use opinion::second_opinion;
pub use proof::{Kernels, Proof, Subject};
pub use replay::replay;
pub use rules::{is_vacuous, prove_rule, rule_obligations};
pub use solver::{OldZ3, z3_version};
pub use stack::on_deep_stack;
pub use wrap::Served;
