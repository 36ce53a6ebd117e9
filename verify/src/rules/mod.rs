//! Proves rewrite rules, or finds values for which they fail.
//!
//! A rule claims that wherever its conditions hold and its left side is defined, its right side is defined and equal.

mod counterexample;
mod induction;

pub use induction::rule_obligations;

use crate::obligation::Answer;
use induction::{Claim, obligations};
use superopt_ir::rule::{Pattern, Rule};
use superopt_ir::scalar::Func;

/// A rule must hold with its numbers as they are written, and as the search matches and builds them, in `f64`.
pub fn prove_rule(rule: &Rule) -> Answer {
    let Some(written) = rule.as_written() else { return Answer::Unknown };
    if written == *rule {
        return prove_as_applied(rule);
    }
    match by_z3(&written) {
        Answer::Proved if prove_as_applied(rule) != Answer::Proved => Answer::Unknown,
        answer => answer,
    }
}

/// With each number as the shortest decimal of its `f64`. A derivation rests on this reading alone.
pub(crate) fn prove_as_applied(rule: &Rule) -> Answer {
    counterexample::find(rule).map_or_else(|| by_z3(rule), Answer::Refuted)
}

/// A step of an induction can fail for a true rule, and so can the laws of a function. Neither refutes it.
fn by_z3(rule: &Rule) -> Answer {
    match answer(rule, Claim::Holds) {
        Answer::Refuted(model) if is_rational(rule) => Answer::Refuted(described(rule, &model)),
        Answer::Proved => Answer::Proved,
        _ => Answer::Unknown,
    }
}

/// Whether the rule's left side is proved to be undefined wherever its conditions hold.
pub fn is_vacuous(rule: &Rule) -> bool {
    let applies_nowhere = |written: Rule| answer(&written, Claim::IsVacuous) == Answer::Proved;
    rule.from.parts().into_iter().any(Pattern::is_partial) && rule.as_written().is_some_and(applies_nowhere)
}

/// That of the first obligation that is not proved.
fn answer(rule: &Rule, claim: Claim) -> Answer {
    let mut answers = obligations(rule, claim).into_iter().map(|obligation| obligation.prove());
    answers.find(|answer| *answer != Answer::Proved).unwrap_or(Answer::Proved)
}

/// Whether Z3 is told all there is to know of both sides, so that its model is a counterexample.
fn is_rational(rule: &Rule) -> bool {
    use Func::*;
    [&rule.from, &rule.to].into_iter().flat_map(Pattern::parts).all(|part| match part {
        Pattern::Map(func, _) => matches!(func, Neg | Abs | Recip | Add | Sub | Mul | Div | Max | Min),
        other => !matches!(other, Pattern::Reduce(..)),
    })
}

/// The rule's own values in a model, which names each as `NAME.NUMBER`.
fn described(rule: &Rule, model: &str) -> String {
    let own = model.split(", ").filter_map(|entry| {
        let (name, value) = entry.split_once(" = ")?;
        let name = name.split('.').next().filter(|name| rule.values.iter().any(|known| known == name))?;
        Some(format!("{name} = {value}, "))
    });
    let given: String = own.collect();
    format!("{}{given}the sides differ in exact arithmetic", if given.is_empty() { "" } else { "with " })
}

/// The axes that a pattern variable may mention.
fn axes_of(rule: &Rule, value: usize) -> impl Iterator<Item = usize> {
    use superopt_ir::rule::Condition::Free;
    (0..rule.axes.len()).filter(move |&axis| !rule.conditions.contains(&Free { value, axis }))
}
