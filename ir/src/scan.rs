//! Scans: the running state of an associative operation along an axis.

use crate::dtype::Kind;
use crate::fusion::{Fusion, Store};
use crate::index::{Axis, Index};
use crate::scalar::{Func, Monoid, Scalar};
use crate::term::{Term, TermId, Terms};
use serde::{Deserialize, Serialize};
use std::fmt;

/// A kernel keeps the states of all values of its other inner axes in registers, so they may be only so many.
const MOST_HELD: u64 = 64;

/// An associative operation on tuples, with an identity. A component of its result depends on no later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Combine {
    Monoid(Monoid),
    /// log(exp(a) + exp(b)), with no overflow.
    LogSumExp,
    /// Composes the maps h -> a * h + b, each given as (a, b).
    Linear,
}

/// The last component of the combination of `elements`, for all values of `binder` from its first up to `at`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Scan {
    pub combine: Combine,
    /// It starts at the binder's last value instead, and goes down.
    pub reversed: bool,
    /// It stops before `at`.
    pub exclusive: bool,
    pub binder: Axis,
    pub elements: Vec<TermId>,
    /// In the binder's range. The binder is not bound here.
    pub at: Index,
}

/// How a kernel runs all the scans of some stores: in one direction along one axis, with no other loop inside it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Course {
    pub axis: Axis,
    pub reversed: bool,
    /// The other inner axes that the states depend on. One tile must cover each.
    pub held: Vec<Axis>,
}

impl Combine {
    pub fn width(self) -> usize {
        if self == Self::Linear { 2 } else { 1 }
    }

    pub fn identity(self, kind: Kind) -> Vec<Scalar> {
        match self {
            Self::Monoid(monoid) => vec![monoid.identity(kind)],
            Self::LogSumExp => vec![Monoid::Max.identity(kind)],
            Self::Linear => vec![Monoid::Prod.identity(kind), Monoid::Sum.identity(kind)],
        }
    }

    /// The operation on values of any sort, given how to apply a function to those.
    pub fn apply<T: Clone>(self, earlier: &[T], later: &[T], mut map: impl FnMut(Func, &[T]) -> T) -> Vec<T> {
        let firsts = [earlier[0].clone(), later[0].clone()];
        match self {
            Self::Monoid(monoid) => vec![map(monoid.func(), &firsts)],
            Self::LogSumExp => {
                let [low, high] = [Func::Min, Func::Max].map(|func| map(func, &firsts));
                let gap = map(Func::Sub, &[low, high.clone()]);
                // Equal infinities have no gap, and are the answer themselves.
                let has_gap = map(Func::Eq, &[gap.clone(), gap.clone()]);
                let rise = [Func::Exp, Func::Log1p].into_iter().fold(gap, |value, func| map(func, &[value]));
                let sum = map(Func::Add, &[high.clone(), rise]);
                vec![map(Func::Select, &[has_gap, sum, high])]
            }
            Self::Linear => {
                let kept = map(Func::Mul, &[earlier[1].clone(), later[0].clone()]);
                vec![map(Func::Mul, &firsts), map(Func::Add, &[kept, later[1].clone()])]
            }
        }
    }
}

impl Scan {
    /// The binder's value in its step of this number, and the reverse.
    pub fn position(&self, step: impl Into<Index>) -> Index {
        if self.reversed { Index::from(self.binder.extent as i64 - 1) - step } else { step.into() }
    }

    /// The same scan over the mirrored binder, if that is read along an axis where this one is read against it.
    pub(crate) fn mirrored(&self, terms: &mut Terms) -> Option<Scan> {
        let mirror = |index: Index| Index::from(self.binder.extent as i64 - 1) - index;
        let at = mirror(self.at.clone()).as_axis()?.into();
        let values = [(self.binder, mirror(self.binder.into()))];
        let elements = self.elements.iter().map(|&element| terms.substitute(element, &values)).collect();
        Some(Scan { reversed: !self.reversed, elements, at, ..*self })
    }

    /// The same scan with another binder, which is not free in it.
    pub fn rebound(&self, terms: &mut Terms, binder: Axis) -> Scan {
        let values = [(self.binder, binder.into())];
        let elements = self.elements.iter().map(|&element| terms.substitute(element, &values)).collect();
        Scan { binder, elements, at: self.at.clone(), ..*self }
    }

    /// The axis that it is read along, if it has one that its elements do not depend on.
    pub fn along(&self, terms: &Terms) -> Option<Axis> {
        let is_apart = |axis: &Axis| self.elements.iter().all(|&element| !terms.free(element).contains(axis));
        self.at.as_axis().filter(|axis| *axis == self.binder || (axis.extent == self.binder.extent && is_apart(axis)))
    }

    /// An equal term of masked reductions, which takes far more work.
    pub fn as_reductions(&self, terms: &mut Terms) -> TermId {
        let named = self.elements.iter().flat_map(|&element| terms.free(element).to_vec());
        let taken: Vec<Axis> = named.chain(terms.free_in(std::slice::from_ref(&self.at))).collect();
        let mut unused = (0..).filter(|&name| taken.iter().all(|axis| axis.name != name));
        let [source, between] = [(); 2].map(|()| Axis { name: unused.next().unwrap_or_default(), ..self.binder });
        let masked = |terms: &mut Terms, monoid: Monoid, axis: Axis, body: TermId, from: Index| {
            let until = self.position(self.at.clone()) - i64::from(self.exclusive);
            let identity = terms.constant(monoid.identity(terms.kind(body)));
            let body =
                [until - self.position(axis), self.position(axis) - from].into_iter().fold(body, |body, margin| {
                    let test = terms.add(Term::Test(margin));
                    terms.map(Func::Select, &[test, body, identity])
                });
            terms.reduce(monoid, axis, body)
        };
        let last = self.rebound(terms, source).elements[self.combine.width() - 1];
        match self.combine {
            Combine::Monoid(monoid) => masked(terms, monoid, source, last, 0.into()),
            Combine::LogSumExp => {
                let power = terms.map(Func::Exp, &[last]);
                let sum = masked(terms, Monoid::Sum, source, power, 0.into());
                terms.map(Func::Log, &[sum])
            }
            Combine::Linear => {
                let factor = self.rebound(terms, between).elements[0];
                let decay = masked(terms, Monoid::Prod, between, factor, self.position(source) + 1);
                let summand = terms.map(Func::Mul, &[decay, last]);
                masked(terms, Monoid::Sum, source, summand, 0.into())
            }
        }
    }
}

impl Terms {
    pub fn as_scan(&self, term: TermId) -> Option<&Scan> {
        if let Term::Scan(scan) = &self[term] { Some(scan) } else { None }
    }

    pub fn scan(&mut self, scan: Scan) -> TermId {
        self.add(Term::Scan(scan.into()))
    }
}

impl Course {
    /// Nothing if the stores have no scan, and the cause if no kernel can run theirs.
    pub fn of(fusion: &Fusion, stores: &[Store]) -> Result<Option<Course>, &'static str> {
        let terms = &fusion.terms;
        let scans = Vec::from_iter(fusion.needed(stores).into_iter().filter_map(|at| Some((at, terms.as_scan(at)?))));
        let Some(&(_, &Scan { binder: axis, reversed, .. })) = scans.first() else { return Ok(None) };
        if scans.iter().any(|(_, own)| (own.binder, own.at.as_axis(), own.reversed) != (axis, Some(axis), reversed)) {
            return Err("its scans are not all read along one axis, and run in one direction");
        }
        let mut held = fusion.axes(stores).inner;
        held.retain(|other| *other != axis && scans.iter().any(|&(term, _)| terms.free(term).contains(other)));
        if held.iter().fold(1, |count: u64, axis| count.saturating_mul(axis.extent)) > MOST_HELD {
            return Err("its scans have more states than a thread can hold");
        }
        Ok(Some(Course { axis, reversed, held }))
    }
}

impl Fusion {
    /// The course of stores that are known to have one, or no scan.
    pub fn course(&self, stores: &[Store]) -> Option<Course> {
        Course::of(self, stores).ok().flatten()
    }
}

impl fmt::Display for Combine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Monoid(monoid) => write!(f, "cum{monoid}"),
            Self::LogSumExp => f.write_str("logcumsumexp"),
            Self::Linear => f.write_str("recurrence"),
        }
    }
}
