//! A term seen as one sum, over any number of axes, of a masked product of any number of factors.

use super::Names;
use crate::derivation::Context;
use crate::dtype::{DType, Kind};
use crate::index::{Axis, Index};
use crate::scalar::{Func, Monoid, Scalar};
use crate::term::{Term, TermId, Terms};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// No more terms are taken apart, since a shared one is taken apart once for each use.
const MOST_LINKS: usize = 64;

pub struct Contraction {
    /// Distinct from each other, and from the term's free axes.
    pub binders: Vec<Axis>,
    pub factors: Vec<TermId>,
    pub masks: Vec<Mask>,
    /// The type of its products: f32 if they differ.
    pub dtype: Option<DType>,
    pub(super) names: Names,
    links: usize,
}

/// The summand is 0 where `test` fails.
#[derive(Clone)]
pub struct Mask {
    pub test: TermId,
    /// The factors that it was written around, which may be anything where it fails.
    pub guards: Range<usize>,
}

/// One multiplication. The factors are numbered first, then the masks, then the results of joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Join {
    /// Only the second may be a mask.
    pub operands: [usize; 2],
    /// Whether the operands are marked as those of a matrix product.
    pub is_product: bool,
}

/// A term that a contraction reaches through.
enum Link {
    Sum(Axis, TermId),
    Product([TermId; 2]),
    Operand(DType, TermId),
    Widened(TermId),
    /// A test, whether it must hold or fail, and the value then.
    Masked(TermId, bool, TermId),
    /// The same for the exponential of a value that is otherwise -inf.
    MaskedPower(TermId, bool, TermId),
    /// A truth value as 1 or 0.
    Indicator(TermId),
}

impl Link {
    fn of(terms: &Terms, term: TermId) -> Option<Link> {
        let masked = |term: TermId, otherwise: f64| match &terms[term] {
            Term::Map(Func::Select, args) => {
                let is_other = |at: usize| terms.as_constant(args[at]).is_some_and(|own| own.to_f64() == otherwise);
                [2, 1].into_iter().find(|&at| is_other(at)).map(|at| (args[0], at == 2, args[3 - at]))
            }
            _ => None,
        };
        match &terms[term] {
            _ if terms.kind(term) != Kind::Real => None,
            Term::Reduce(Monoid::Sum, axis, body) => Some(Link::Sum(*axis, *body)),
            Term::Map(Func::Mul, args) => Some(Link::Product([args[0], args[1]])),
            Term::Map(Func::Fit(dtype), args) => Some(Link::Operand(*dtype, args[0])),
            Term::Map(Func::Cast(DType::F32), args) if terms.kind(args[0]) == Kind::Real => {
                Some(Link::Widened(args[0]))
            }
            Term::Map(Func::Cast(_), args) => truth(terms, args[0]).map(Link::Indicator),
            Term::Map(Func::Exp, args) => {
                masked(args[0], f64::NEG_INFINITY).map(|(test, holds, value)| Link::MaskedPower(test, holds, value))
            }
            _ => masked(term, 0.0).map(|(test, holds, value)| Link::Masked(test, holds, value)),
        }
    }
}

/// The truth value that a term is a cast of, or is.
fn truth(terms: &Terms, term: TermId) -> Option<TermId> {
    match &terms[term] {
        _ if terms.kind(term) == Kind::Bool => Some(term),
        Term::Map(Func::Cast(_), args) => truth(terms, args[0]),
        _ => None,
    }
}

/// A truth value that follows from one comparison of indices alone, such as `tril(ones) == 0`, as that or its opposite.
fn plain_test(terms: &mut Terms, test: TermId) -> TermId {
    let mut comparisons = terms.reachable([test]).into_iter().filter(|&part| matches!(terms[part], Term::Test(_)));
    let (Some(only), None) = (comparisons.next(), comparisons.next()) else { return test };
    let [if_true, if_false] = [true, false].map(|holds| {
        let known = FxHashMap::from_iter([(only, terms.constant(Scalar::Bool(holds)))]);
        let folded = terms.replace(test, &known);
        terms.as_constant(folded)
    });
    match (if_true, if_false) {
        (Some(Scalar::Bool(true)), Some(Scalar::Bool(false))) => only,
        (Some(Scalar::Bool(false)), Some(Scalar::Bool(true))) => terms.map(Func::Not, &[only]),
        _ => test,
    }
}

pub fn is_link(terms: &Terms, term: TermId) -> bool {
    Link::of(terms, term).is_some()
}

/// The tests that must all hold for `test` to.
pub fn conjuncts(terms: &Terms, test: TermId) -> Vec<TermId> {
    let (mut open, mut found) = (vec![test], Vec::new());
    while let Some(test) = open.pop() {
        match &terms[test] {
            Term::Map(Func::And, args) if open.len() + found.len() < MOST_LINKS => open.extend(args),
            _ => found.push(test),
        }
    }
    found
}

pub(super) fn masked(terms: &mut Terms, test: TermId, value: TermId) -> TermId {
    let zero = terms.real(0.0);
    terms.map(Func::Select, &[test, value, zero])
}

pub(super) fn times(terms: &mut Terms, factors: [TermId; 2]) -> TermId {
    let one = factors.iter().position(|&factor| terms.as_constant(factor) == Some(Scalar::real(1.0)));
    one.map_or_else(|| terms.map(Func::Mul, &factors), |at| factors[1 - at])
}

/// A factor or a mask, or what joins have made of some.
struct Partial {
    term: TermId,
    leaves: Vec<usize>,
}

impl Contraction {
    pub fn of(context: &mut Context, term: TermId) -> Contraction {
        Contraction::named(context, term, Names::above(&context.terms, term))
    }

    pub(super) fn named(context: &mut Context, term: TermId, names: Names) -> Contraction {
        let (binders, factors, masks) = Default::default();
        let mut contraction = Contraction { binders, factors, masks, dtype: None, names, links: 0 };
        contraction.take(context, term);
        contraction
    }

    /// The factors, and then the masks' tests.
    pub fn leaves(&self) -> Vec<TermId> {
        self.factors.iter().copied().chain(self.masks.iter().map(|mask| mask.test)).collect()
    }

    fn take(&mut self, context: &mut Context, term: TermId) {
        self.links += 1;
        let terms = &mut context.terms;
        let is_fit = |factor: TermId| matches!(terms[factor], Term::Map(Func::Fit(_), _));
        let (test, holds, value) = match Link::of(terms, term).filter(|_| self.links <= MOST_LINKS) {
            None => return self.factors.push(term),
            // A scale that is made from a maximum keeps its value from overflowing, and stays with it.
            Some(Link::Product([first, _])) if !is_fit(first) && context.analysis.facts(terms, term).from_peak => {
                return self.factors.push(term);
            }
            Some(Link::Product(factors)) => return factors.into_iter().for_each(|factor| self.take(context, factor)),
            Some(Link::Sum(axis, body)) => {
                let binder = self.names.axis(axis.extent);
                self.binders.push(binder);
                let body = terms.substitute(body, &[(axis, binder.into())]);
                return self.take(context, body);
            }
            Some(Link::Operand(dtype, value)) => {
                self.dtype = Some(if self.dtype.is_none_or(|own| own == dtype) { dtype } else { DType::F32 });
                return self.take(context, value);
            }
            Some(Link::Widened(value)) => return self.take(context, value),
            Some(Link::Masked(test, holds, value)) => (test, holds, value),
            Some(Link::MaskedPower(test, holds, value)) => (test, holds, terms.map(Func::Exp, &[value])),
            Some(Link::Indicator(test)) => (test, true, terms.real(1.0)),
        };
        let test = plain_test(terms, test);
        let (test, first) = (if holds { test } else { terms.map(Func::Not, &[test]) }, self.factors.len());
        self.take(context, value);
        self.masks.push(Mask { test, guards: first..self.factors.len() });
    }

    /// Nothing unless the joins use everything once, and put each mask around all that it guards.
    pub(super) fn ordered(mut self, context: &mut Context, joins: &[Join]) -> Option<TermId> {
        let leaves = self.leaves();
        let users =
            |axis: &Axis| Vec::from_iter((0..leaves.len()).filter(|&at| context.terms.free(leaves[at]).contains(axis)));
        let mut open = Vec::from_iter(self.binders.iter().map(|axis| (*axis, users(axis))));
        let mut complete = |within: &[usize]| -> Vec<Axis> {
            let is_complete = |users: &[usize]| users.iter().all(|user| within.contains(user));
            open.extract_if(.., |(_, users)| is_complete(users)).map(|(axis, _)| axis).collect()
        };
        let unused = complete(&[]);
        let mut partials = Vec::new();
        for (at, &leaf) in leaves.iter().enumerate() {
            let summed = if at < self.factors.len() { complete(&[at]) } else { Vec::new() };
            partials.push(Some(Partial { term: self.sum(&mut context.terms, &summed, leaf)?, leaves: vec![at] }));
        }
        for join in joins {
            let [first, second] = join.operands.map(|at| partials.get_mut(at)?.take());
            let (first, second) = (first?, second?);
            let within = [first.leaves.as_slice(), &second.leaves].concat();
            let summed = complete(&within);
            let mask = |side: usize| self.masks.get(join.operands[side].checked_sub(self.factors.len())?);
            let summand = match (mask(0), mask(1)) {
                (None, Some(mask)) if mask.guards.clone().all(|guarded| first.leaves.contains(&guarded)) => {
                    masked(&mut context.terms, mask.test, first.term)
                }
                (None, None) if join.is_product => self.product(context, [first.term, second.term]),
                (None, None) => times(&mut context.terms, [first.term, second.term]),
                _ => return None,
            };
            partials.push(Some(Partial { term: self.sum(&mut context.terms, &summed, summand)?, leaves: within }));
        }
        let whole = partials.pop()?.filter(|whole| whole.leaves.len() == leaves.len())?;
        self.sum(&mut context.terms, &unused, whole.term)
    }

    /// An operand that might overflow in f16 makes the product one of f32.
    fn product(&self, context: &mut Context, operands: [TermId; 2]) -> TermId {
        let stored = operands.map(|operand| match context.terms[operand] {
            Term::Read(tensor, ..) => context.program.tensor(tensor).dtype,
            _ => DType::F32,
        });
        let dtype =
            self.dtype.unwrap_or(if stored[0] == stored[1] && stored[0].is_half() { stored[0] } else { DType::F32 });
        let fits =
            dtype != DType::F16 || operands.iter().all(|&own| context.analysis.facts(&context.terms, own).fits_f16);
        let marked = operands.map(|own| context.terms.map(Func::Fit(if fits { dtype } else { DType::F32 }), &[own]));
        context.terms.map(Func::Mul, &marked)
    }

    /// One sum whose axis has `binders` as its digits.
    fn sum(&mut self, terms: &mut Terms, binders: &[Axis], body: TermId) -> Option<TermId> {
        let shape = Vec::from_iter(binders.iter().map(|axis| axis.extent));
        let extent = shape.iter().try_fold(1, |all: u64, &own| all.checked_mul(own)).filter(|&all| all < 1 << 40)?;
        let joint = self.names.axis(extent);
        let digits = Vec::from_iter(binders.iter().copied().zip(Index::from(joint).unflatten(&shape)));
        let body = terms.substitute(body, &digits);
        Some(terms.reduce(Monoid::Sum, joint, body))
    }
}
