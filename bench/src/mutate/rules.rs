//! Faults in rewrite rules.

use superopt_ir::rule::{Condition, Pattern, Rule};
use superopt_ir::scalar::{Func, Monoid, Scalar};

/// Every rule that differs from this one by one fault of the kind.
pub type Change = fn(&Rule) -> Vec<Rule>;

pub const KINDS: [(&str, Change); 3] = [
    ("dropped side condition", drop_condition),
    ("wrong operator in a rule", |rule| change_result(rule, wrong_operator)),
    ("wrong operand in a rule", |rule| change_result(rule, wrong_operand)),
];

/// `fits` and `no_peak` guard accuracy, so a rule stays true without them.
fn drop_condition(rule: &Rule) -> Vec<Rule> {
    let about_truth = rule.conditions.iter().filter(|own| !matches!(own, Condition::Fits(..) | Condition::NoPeak(_)));
    let without = |dropped| rule.conditions.iter().filter(|own| *own != dropped).cloned().collect();
    about_truth.map(|dropped| Rule { conditions: without(dropped), ..rule.clone() }).collect()
}

fn wrong_operator(_: &Rule, pattern: &Pattern) -> Option<Pattern> {
    match pattern {
        Pattern::Map(Func::Add, operands) => Some(Pattern::Map(Func::Sub, operands.clone())),
        Pattern::Map(Func::Mul, operands) => Some(Pattern::Map(Func::Add, operands.clone())),
        Pattern::Reduce(monoid, axis, body) => {
            Some(Pattern::Reduce(if *monoid == Monoid::Max { Monoid::Min } else { Monoid::Max }, *axis, body.clone()))
        }
        _ => None,
    }
}

fn wrong_operand(rule: &Rule, pattern: &Pattern) -> Option<Pattern> {
    match pattern {
        Pattern::Value(value) if rule.values.len() > 1 => Some(Pattern::Value((value + 1) % rule.values.len())),
        Pattern::Const(value) => Some(Pattern::Const(Scalar::real(value.to_f64() + 1.0))),
        _ => None,
    }
}

fn change_result(rule: &Rule, change: fn(&Rule, &Pattern) -> Option<Pattern>) -> Vec<Rule> {
    changed(&rule.to, &|pattern| change(rule, pattern)).into_iter().map(|to| Rule { to, ..rule.clone() }).collect()
}

/// The pattern with one part changed, for each part that can be.
fn changed(pattern: &Pattern, change: &dyn Fn(&Pattern) -> Option<Pattern>) -> Vec<Pattern> {
    let mut all = Vec::from_iter(change(pattern));
    for (at, operand) in pattern.operands().iter().enumerate() {
        all.extend(changed(operand, change).into_iter().map(|new| {
            let mut whole = pattern.clone();
            match &mut whole {
                Pattern::Map(_, operands) => operands[at] = new,
                Pattern::Fit(_, operand) | Pattern::Reduce(_, _, operand) => **operand = new,
                Pattern::Value(_) | Pattern::Const(_) => {}
            }
            whole
        }));
    }
    all
}
