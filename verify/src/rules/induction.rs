//! A rule's obligations: an induction over the extents of all its axes at once.
//!
//! Each axis has one element, or n + 1. The rule is then assumed wherever some of the latter have n instead.
//! A reduction over n + 1 elements is one over n, of which nothing else is known, combined with the last element.

use super::axes_of;
use crate::obligation::Obligation;
use crate::script::{Script, all, decimal};
use superopt_ir::rule::{Condition, Pattern, Rule};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Extent {
    One,
    N,
    NPlusOne,
}

/// The value of an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    /// Whatever it is in the term around the rule.
    Outside,
    Last,
}

/// A value, and where it is defined.
type Partial = (String, String);

#[derive(Clone, Copy)]
pub(super) enum Claim {
    Holds,
    /// The left side is defined nowhere.
    IsVacuous,
}

/// For the rule as the search applies it, with each number as the shortest decimal of its `f64`.
pub fn rule_obligations(rule: &Rule) -> Vec<Obligation> {
    obligations(rule, Claim::Holds)
}

pub(super) fn obligations(rule: &Rule, claim: Claim) -> Vec<Obligation> {
    (0..1 << rule.axes.len()).map(|growing| obligation(rule, claim, growing)).collect()
}

/// `growing` has a bit for each axis with n + 1 elements.
fn obligation(rule: &Rule, claim: Claim, growing: usize) -> Obligation {
    let extents = |shorter: usize| -> Vec<Extent> {
        let extent = |axis: usize| match (growing >> axis & 1, shorter >> axis & 1) {
            (0, _) => Extent::One,
            (_, 0) => Extent::NPlusOne,
            _ => Extent::N,
        };
        (0..rule.axes.len()).map(extent).collect()
    };
    let mut script = Script::default();
    for shorter in (1..=growing).filter(|shorter| shorter & !growing == 0) {
        let hypothesis = Encoder { rule, extents: extents(shorter), script: &mut script }.claim(claim);
        script.assume(hypothesis);
    }
    let goal = Encoder { rule, extents: extents(0), script: &mut script }.claim(claim);
    let case = |(axis, name)| format!(", {} on {name}", if growing >> axis & 1 == 1 { "step" } else { "base" });
    script.claim(format!("rule {}{}", rule.name, rule.axes.iter().enumerate().map(case).collect::<String>()), &goal)
}

struct Encoder<'a> {
    rule: &'a Rule,
    extents: Vec<Extent>,
    script: &'a mut Script,
}

impl Encoder<'_> {
    fn claim(&mut self, claim: Claim) -> String {
        let outside = vec![Place::Outside; self.extents.len()];
        let (left, has_left) = self.encode(&self.rule.from, &outside);
        if let Claim::IsVacuous = claim {
            return format!("(not {has_left})");
        }
        let (right, has_right) = self.encode(&self.rule.to, &outside);
        let back = if self.rule.is_reversible() { format!("(=> {has_right} {has_left})") } else { "true".into() };
        all([format!("(=> {has_left} {})", all([has_right, format!("(= {left} {right})")])), back])
    }

    fn encode(&mut self, pattern: &Pattern, places: &[Place]) -> Partial {
        match pattern {
            Pattern::Const(value) => (decimal(value.to_f64()), "true".into()),
            Pattern::Fit(_, operand) => self.encode(operand, places),
            Pattern::Value(value) if let Some(number) = self.rule.number(*value) => (number.into(), "true".into()),
            Pattern::Value(value) => {
                let key = self.key(pattern, places);
                let (name, is_new) = self.script.unknown(&self.rule.values[*value], "Real", key);
                for (condition, sign) in [(Condition::Positive(*value), ">"), (Condition::NonNegative(*value), ">=")] {
                    if is_new && self.rule.conditions.contains(&condition) {
                        self.script.assume(format!("({sign} {name} 0.0)"));
                    }
                }
                (name, "true".into())
            }
            Pattern::Map(func, operands) => {
                let (args, domains): (Vec<_>, Vec<_>) = operands.iter().map(|part| self.encode(part, places)).unzip();
                let own = self.script.domain(*func, &args);
                (self.script.apply(*func, &args), all(domains.into_iter().chain([own])))
            }
            Pattern::Reduce(monoid, axis, body) => {
                let mut inside = places.to_vec();
                inside[*axis] = Place::Last;
                match self.extents[*axis] {
                    Extent::One => self.encode(body, &inside),
                    Extent::N => self.over_n(pattern, places),
                    Extent::NPlusOne => {
                        let (most, last) = (self.over_n(pattern, places), self.encode(body, &inside));
                        (self.script.apply(monoid.func(), &[most.0, last.0]), all([most.1, last.1]))
                    }
                }
            }
        }
    }

    /// A reduction over the first n elements of its axis.
    fn over_n(&mut self, reduction: &Pattern, places: &[Place]) -> Partial {
        let extent =
            |part: &Pattern| if let Pattern::Reduce(_, axis, _) = part { Some(self.extents[*axis]) } else { None };
        let nested: Vec<Extent> = reduction.parts().into_iter().skip(1).filter_map(extent).collect();
        let key = format!("{} {nested:?}", self.key(reduction, places));
        let domain = match reduction.parts().into_iter().any(Pattern::is_partial) {
            true => self.script.unknown("is_defined", "Bool", format!("domain {key}")).0,
            false => "true".into(),
        };
        (self.script.unknown("so_far", "Real", key).0, domain)
    }

    /// A pattern with the places of the axes that it may depend on.
    fn key(&self, pattern: &Pattern, places: &[Place]) -> String {
        let matters = |axis: &usize| self.mentions(pattern, *axis);
        format!("{pattern:?} {:?}", (0..places.len()).filter(matters).map(|axis| places[axis]).collect::<Vec<_>>())
    }

    fn mentions(&self, pattern: &Pattern, axis: usize) -> bool {
        match pattern {
            Pattern::Value(value) => axes_of(self.rule, *value).any(|own| own == axis),
            Pattern::Reduce(_, bound, _) if *bound == axis => false,
            _ => pattern.operands().iter().any(|operand| self.mentions(operand, axis)),
        }
    }
}
