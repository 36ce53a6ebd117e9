//! Proves rewrite rules, or finds values for which they fail.
//!
//! A rule claims that wherever its conditions hold and its left side is defined, its right side is defined and equal.

mod counterexample;
mod induction;

pub use induction::rule_obligations;

use crate::obligation::Answer;
use superopt_graph::rule::Rule;

pub fn prove_rule(rule: &Rule) -> Answer {
    // A step of an induction can fail for a true rule, so only evaluation refutes.
    if let Some(values) = counterexample::find(rule) {
        return Answer::Refuted(values);
    }
    let holds = rule_obligations(rule).iter().all(|obligation| obligation.prove() == Answer::Proved);
    if holds { Answer::Proved } else { Answer::Unknown }
}

/// The axes that a pattern variable may mention.
fn axes_of(rule: &Rule, value: usize) -> impl Iterator<Item = usize> {
    use superopt_graph::rule::Condition::Free;
    (0..rule.axes.len()).filter(move |&axis| !rule.conditions.contains(&Free { value, axis }))
}
