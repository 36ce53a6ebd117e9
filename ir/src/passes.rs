//! Which reductions can share a pass over their axis, and which can be left as partial results.
//!
//! This is where the separability lemma is applied: a sum whose body depends on d = max s only through
//! factors exp(s - d) runs in the same pass as d, and is rescaled whenever d grows.

use crate::dtype::Kind;
use crate::fusion::{Fusion, Store};
use crate::index::Axis;
use crate::scalar::{Func, Monoid, Scalar};
use crate::term::{Term, TermId, Terms};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    pub term: TermId,
    pub monoid: Monoid,
    pub axis: Axis,
    pub body: TermId,
    /// Reductions of one axis and one depth do not wait for each other.
    pub depth: u32,
    pub stream: Option<Stream>,
}

/// When `max` grows from d to d′, the sum so far is multiplied by exp(power · (d - d′)).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    pub max: TermId,
    pub power: u32,
}

/// The reductions that the stores need, inner ones first. A sum is streamed if it can be and `wanted` says so.
pub fn reductions(fusion: &Fusion, stores: &[Store], wanted: impl Fn(TermId, Axis) -> bool) -> Vec<Reduction> {
    let terms = &fusion.terms;
    let inner = fusion.axes(stores).inner;
    let mut found: Vec<Reduction> = Vec::new();
    for term in fusion.needed(stores) {
        let Term::Reduce(monoid, axis, body) = terms[term] else { continue };
        let below = terms.reachable([body]);
        let nested: Vec<&Reduction> = found.iter().filter(|r| below.binary_search(&r.term).is_ok()).collect();
        let deepest = nested.iter().map(|r| r.depth).max().unwrap_or(0);
        let stream = match nested.iter().filter(|r| r.depth == deepest).collect::<Vec<_>>()[..] {
            [max] if (monoid, max.monoid, max.axis) == (Monoid::Sum, Monoid::Max, axis) && wanted(term, axis) => {
                // A further loop around the sum would have to repeat the max.
                let same_loops =
                    terms.free(term).iter().all(|a| terms.free(max.term).contains(a) || !inner.contains(a));
                let power = shifts(terms, body, max).filter(|_| same_loops && terms.free(max.body).contains(&axis));
                power.map(|power| Stream { max: max.term, power })
            }
            _ => None,
        };
        found.push(Reduction { term, monoid, axis, body, depth: deepest + u32::from(stream.is_none()), stream });
    }
    found
}

/// How many factors exp(s - max s) make up all of `term`'s dependence on that max.
fn shifts(terms: &Terms, term: TermId, max: &Reduction) -> Option<u32> {
    if !terms.contains(term, max.term) {
        return Some(0);
    }
    let Term::Map(func, args) = &terms[term] else { return None };
    let is_zero = |term| terms.as_constant(term) == Some(Scalar::real(0.0));
    match (func, args.as_slice()) {
        _ if terms.kind(term) != Kind::Real => None,
        (Func::Exp, &[shifted]) => (terms[shifted] == Term::Map(Func::Sub, vec![max.body, max.term])).then_some(1),
        (Func::Fit(_) | Func::Neg, &[operand]) => shifts(terms, operand, max),
        (Func::Mul, &[a, b]) => Some(shifts(terms, a, max)? + shifts(terms, b, max)?).filter(|&power| power <= 4),
        (Func::Select, &[condition, a, b]) if !terms.contains(condition, max.term) && (is_zero(a) || is_zero(b)) => {
            shifts(terms, if is_zero(a) { b } else { a }, max)
        }
        _ => None,
    }
}

/// The last reductions over `axis`, with the maxima that they stream with, if nothing needs their
/// results before they end. Parts of the axis can then be reduced apart and merged afterwards.
/// Stores along the axis need no merge, and must need no reduction over it.
pub fn deferrable(fusion: &Fusion, stores: &[Store], axis: Axis) -> Option<Vec<Reduction>> {
    let terms = &fusion.terms;
    let all = reductions(fusion, stores, |_, over| over == axis);
    let waits = |store: &Store| all.iter().any(|r| r.axis == axis && terms.contains(store.value, r.term));
    if stores.iter().any(|store| store.offset.mentions(axis) && waits(store)) {
        return None;
    }
    let mut last = Vec::new();
    let mut stack: Vec<TermId> = stores.iter().map(|store| store.value).collect();
    let mut seen = rustc_hash::FxHashSet::default();
    while let Some(term) = stack.pop() {
        match all.iter().find(|r| r.term == term && r.axis == axis) {
            Some(reduction) => last.extend([term].into_iter().chain(reduction.stream.map(|stream| stream.max))),
            None => stack.extend(terms[term].operands().into_iter().filter(|&operand| seen.insert(operand))),
        }
    }
    let last: Vec<Reduction> = all.into_iter().filter(|r| last.contains(&r.term)).collect();
    let waits_for = |a: &Reduction, b: &Reduction| {
        terms.contains(a.body, b.term) && a.stream.is_none_or(|stream| stream.max != b.term)
    };
    let independent = last.iter().all(|a| last.iter().all(|b| !waits_for(a, b)));
    (independent && !last.is_empty()).then_some(last)
}
