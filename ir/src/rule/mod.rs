//! Rewrite rules: equations between patterns over the reals, with side conditions.
//!
//! A pattern variable stands for any real term, which may mention the rule's axes unless a condition says `free`.

mod facts;
mod numbers;
mod parse;

pub use facts::{Analysis, Facts};
pub use parse::{load_rules, parse_rules};

use crate::Numerics;
use crate::dtype::{DType, Kind};
use crate::index::Axis;
use crate::law::Law;
use crate::scalar::{Func, Monoid, Scalar};
use crate::term::{Term, TermId, Terms};
use std::fmt;

/// Where a rule may be used. Every rule is true over the reals; they differ in what they do to rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Strict,
    Stable,
    ProofOnly,
}

/// Values, types and axes are numbered separately, in the order of their first use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pattern {
    Value(usize),
    Const(Scalar),
    Map(Func, Vec<Pattern>),
    Fit(usize, Box<Pattern>),
    Reduce(Monoid, usize, Box<Pattern>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The value does not mention the axis.
    Free {
        value: usize,
        axis: usize,
    },
    Positive(usize),
    NonNegative(usize),
    /// Rounding to the type cannot overflow. It guards accuracy, not truth, as does `NoPeak`.
    Fits(usize, Pattern),
    /// The value is not made from a maximum or minimum, as a scale that prevents overflow is.
    NoPeak(usize),
}

/// A law that a rule names. The search fills in what the rule leaves open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Move {
    Law(Law),
    /// Puts in the largest definition that the term reads.
    Inline,
    /// Multiplies out in the cheapest order.
    Order,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub name: String,
    pub tier: Tier,
    pub from: Pattern,
    pub to: Pattern,
    pub conditions: Vec<Condition>,
    /// What is done to the right side next.
    pub moves: Vec<Move>,
    pub values: Vec<String>,
    pub types: Vec<String>,
    pub axes: Vec<String>,
    /// The rule as one line of a rule file.
    pub text: String,
}

/// What a rule's variables stand for.
#[derive(Clone, Debug, Default)]
pub struct Bindings {
    pub values: Vec<Option<TermId>>,
    pub types: Vec<Option<DType>>,
    pub axes: Vec<Option<Axis>>,
}

impl Tier {
    pub const ALL: [Tier; 3] = [Self::Strict, Self::Stable, Self::ProofOnly];

    pub fn name(self) -> &'static str {
        match self {
            Self::Strict => "strict",
            Self::Stable => "stable",
            Self::ProofOnly => "proof-only",
        }
    }

    pub fn is_allowed(self, numerics: Numerics) -> bool {
        self == Self::Strict || (self == Self::Stable && numerics != Numerics::Strict)
    }
}

impl Pattern {
    pub fn operands(&self) -> &[Pattern] {
        match self {
            Self::Value(_) | Self::Const(_) => &[],
            Self::Map(_, operands) => operands,
            Self::Fit(_, operand) | Self::Reduce(_, _, operand) => std::slice::from_ref(operand),
        }
    }

    /// This pattern and all below it.
    pub fn parts(&self) -> Vec<&Pattern> {
        [self].into_iter().chain(self.operands().iter().flat_map(Pattern::parts)).collect()
    }

    /// Whether the outermost function is undefined for some reals.
    pub fn is_partial(&self) -> bool {
        use Func::*;
        matches!(self, Self::Map(Recip | Div | Log | Log1p | Sqrt | Rsqrt | Pow, _))
    }

    /// Extends `bindings` so that the pattern is `term`, if it can.
    pub fn matches(&self, terms: &Terms, term: TermId, bindings: &mut Bindings) -> bool {
        fn bind<T: PartialEq + Copy>(slot: &mut Option<T>, value: T) -> bool {
            *slot.get_or_insert(value) == value
        }
        let same_head = match (self, &terms[term]) {
            (Self::Value(value), _) => bind(&mut bindings.values[*value], term),
            (Self::Const(a), Term::Const(b)) => a == b,
            (Self::Map(a, _), Term::Map(b, _)) => a == b,
            (Self::Fit(slot, _), Term::Map(Func::Fit(dtype), _)) => bind(&mut bindings.types[*slot], *dtype),
            (Self::Reduce(a, slot, _), Term::Reduce(b, axis, _)) => a == b && bind(&mut bindings.axes[*slot], *axis),
            _ => false,
        };
        let mut pairs = self.operands().iter().zip(terms[term].operands());
        same_head && pairs.all(|(pattern, operand)| pattern.matches(terms, operand, bindings))
    }

    /// The pattern with its variables replaced and nothing folded, if all are bound.
    pub fn instantiate(&self, terms: &mut Terms, bindings: &Bindings) -> Option<TermId> {
        let operands: Option<Vec<_>> = self.operands().iter().map(|part| part.instantiate(terms, bindings)).collect();
        let term = match self {
            Self::Value(value) => return bindings.values[*value],
            Self::Const(value) => Term::Const(*value),
            Self::Map(func, _) => Term::Map(*func, operands?),
            Self::Fit(dtype, _) => Term::Map(Func::Fit(bindings.types[*dtype]?), operands?),
            Self::Reduce(monoid, axis, _) => Term::Reduce(*monoid, bindings.axes[*axis]?, operands?[0]),
        };
        Some(terms.intern(term))
    }
}

impl Rule {
    pub fn unbound(&self) -> Bindings {
        Bindings {
            values: vec![None; self.values.len()],
            types: vec![None; self.types.len()],
            axes: vec![None; self.axes.len()],
        }
    }

    /// Whether the left side is defined wherever the right side is, so that the rule also holds from right to left.
    pub fn is_reversible(&self) -> bool {
        let kept = self.to.parts();
        let must_stay = |part: &&Pattern| part.is_partial() || matches!(part, Pattern::Value(_));
        self.from.parts().into_iter().filter(must_stay).all(|part| kept.contains(&part))
    }

    /// Whether complete bindings meet the side conditions, and what every rule assumes:
    /// real values, and axes that are distinct and not empty.
    pub fn admits(&self, terms: &mut Terms, analysis: &mut Analysis, bindings: &Bindings) -> bool {
        let Bindings { values, types, axes } = bindings;
        let values: Vec<TermId> = values.iter().flatten().copied().collect();
        let is_proper =
            |(at, axis): (usize, &Option<Axis>)| axis.is_some_and(|a| a.extent > 0) && !axes[..at].contains(axis);
        values.len() == self.values.len()
            && values.iter().all(|&value| terms.kind(value) == Kind::Real)
            && axes.iter().enumerate().all(is_proper)
            && self.conditions.iter().all(|condition| match condition {
                Condition::Free { value, axis } => {
                    axes[*axis].is_some_and(|a| !terms.free(values[*value]).contains(&a))
                }
                Condition::Positive(value) => analysis.facts(terms, values[*value]).positive,
                Condition::NonNegative(value) => analysis.facts(terms, values[*value]).non_negative,
                Condition::NoPeak(value) => !analysis.facts(terms, values[*value]).from_peak,
                Condition::Fits(dtype, pattern) => {
                    let term = pattern.instantiate(terms, bindings);
                    matches!(types[*dtype], Some(DType::F32 | DType::Bf16))
                        || term.is_some_and(|term| analysis.facts(terms, term).fits_f16)
                }
            })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}
