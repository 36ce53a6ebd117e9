//! `sum(j <= i: a[i] * h(i, j) * b[j])` in time linear in the axis, where `h(i, m) * h(m, j) = h(i, j)` or `h` is absent.
//!
//! The state at a chunk's edge `m` is `sum(j < m: h(m, j) * b[j])`. Every `h` that a result depends on is taken at
//! positions that the mask admits, so nothing overflows that did not before.

use super::Names;
use super::contraction::{Contraction, Mask, conjuncts, masked, times};
use crate::derivation::Context;
use crate::dtype::{DType, Kind};
use crate::index::{Axis, Index};
use crate::scalar::{Func, Monoid};
use crate::scan::{Combine, Scan};
use crate::term::{Term, TermId, Terms};

/// Every integer up to this size is an f32 value.
const EXACT_IN_F32: u64 = 1 << 24;
const DEEPEST_EXPONENT: usize = 8;

/// A mask that admits the sources on one side of each target.
#[derive(Clone, Copy)]
struct Causal {
    target: Axis,
    source: Axis,
    /// The sources that it admits come after the target.
    reversed: bool,
}

/// The factors by what they depend on, each with its number.
#[derive(Default)]
struct Sides {
    carried: Vec<(usize, TermId)>,
    decays: Vec<(usize, TermId)>,
    outside: Vec<(usize, TermId)>,
}

pub fn chunk(context: &mut Context, term: TermId, length: u64) -> Option<TermId> {
    let Term::Reduce(Monoid::Sum, source, body) = context.terms[term] else { return None };
    if length >= source.extent || !source.extent.is_multiple_of(length) || source.extent == 0 {
        return None;
    }
    let mut flat = Contraction::named(context, body, Names::above(&context.terms, term));
    let terms = &mut context.terms;
    let parts =
        |mask: &Mask| Vec::from_iter(conjuncts(terms, mask.test).into_iter().map(|test| Mask { test, ..mask.clone() }));
    let mut masks = Vec::from_iter(flat.masks.iter().flat_map(parts));
    let causal = masks.iter().find_map(|mask| Causal::of(terms, mask.test, source, terms.free(term)))?;
    let Causal { target, reversed, .. } = causal;
    let is_causal = |own: Causal| (own.target, own.reversed) == (target, reversed);
    masks.retain(|mask| !Causal::of(terms, mask.test, source, &[target]).is_some_and(is_causal));
    let (inner_masks, outer_masks): (Vec<Mask>, Vec<Mask>) =
        masks.into_iter().partition(|mask| terms.free(mask.test).contains(&source));
    if inner_masks.iter().any(|mask| terms.free(mask.test).contains(&target)) {
        return None;
    }
    let Sides { carried, decays, outside } = causal.sides(terms, &flat.factors)?;

    let (count, step) = (source.extent / length, length as i64);
    let (chunk, within, near) = (flat.names.axis(count), flat.names.axis(length), flat.names.axis(length));
    let own_chunk = Index::from(target).floor_div(step);
    let entry = |chunk: Index| chunk * step + if reversed { step - 1 } else { 0 };
    // The last chunk's exit wraps around, and nothing reads the state there.
    let exit = entry((Index::from(chunk) + if reversed { -1 } else { 1 }).modulo(count as i64));
    let decays_at = |terms: &mut Terms, values: &[(Axis, Index)]| {
        Vec::from_iter(decays.iter().map(|&(number, decay)| (number, terms.substitute(decay, values))))
    };

    let outer_terms = outside.iter().chain(&decays).map(|own| own.1).chain(outer_masks.iter().map(|mask| mask.test));
    let outer_axes = Vec::from_iter(outer_terms.flat_map(|own| terms.free(own).to_vec()));
    let (shared, private): (Vec<Axis>, Vec<Axis>) = flat.binders.iter().partition(|axis| outer_axes.contains(axis));
    let factors = [carried, decays_at(terms, &[(target, exit.clone())])].concat();
    let gained = product(terms, factors, &inner_masks);
    let gained = terms.substitute(gained, &[(source, Index::from(chunk) * step + within)]);
    let mut elements = vec![sum(terms, &[&[within], &private[..]].concat(), gained, flat.dtype)];
    if !decays.is_empty() {
        let across = decays_at(terms, &[(target, exit), (source, entry(chunk.into()))]);
        elements.insert(0, product(terms, across, &[]));
    }
    let combine = if decays.is_empty() { Combine::Monoid(Monoid::Sum) } else { Combine::Linear };
    let state = terms.scan(Scan { combine, reversed, exclusive: true, binder: chunk, elements, at: own_chunk.clone() });

    let factors =
        [outside, decays_at(terms, &[(source, entry(own_chunk.clone()))]), vec![(usize::MAX, state)]].concat();
    let far = product(terms, factors, &outer_masks);
    let far = sum(terms, &shared, far, flat.dtype);
    let local = terms.substitute(body, &[(source, own_chunk * step + near)]);
    let local = terms.reduce(Monoid::Sum, near, local);
    Some(terms.map(Func::Add, &[local, far]))
}

/// Each mask goes around the factors that it guarded, or else is a factor itself.
fn product(terms: &mut Terms, mut factors: Vec<(usize, TermId)>, masks: &[Mask]) -> TermId {
    let one = terms.real(1.0);
    for Mask { test, guards } in masks {
        if !factors.iter().any(|(number, _)| guards.contains(number)) {
            factors.push((guards.start, one));
        }
        for (_, factor) in factors.iter_mut().filter(|(number, _)| guards.contains(number)) {
            *factor = masked(terms, *test, *factor);
        }
    }
    factors.into_iter().fold(one, |done, (_, factor)| times(terms, [done, factor]))
}

/// The mark keeps the products' type for the step that orders them.
fn sum(terms: &mut Terms, binders: &[Axis], body: TermId, dtype: Option<DType>) -> TermId {
    let marked = dtype.map_or(body, |dtype| terms.map(Func::Fit(dtype), &[body]));
    binders.iter().rev().fold(marked, |body, &binder| terms.reduce(Monoid::Sum, binder, body))
}

impl Causal {
    /// A test of the form `j <= i`, `j < i`, `j >= i` or `j > i`.
    fn of(terms: &Terms, test: TermId, source: Axis, targets: &[Axis]) -> Option<Causal> {
        let Term::Test(margin) = &terms[test] else { return None };
        let mut candidates = (targets.iter().filter(|target| target.extent == source.extent))
            .flat_map(|&target| [false, true].map(|reversed| Causal { target, source, reversed }));
        candidates.find(|own| {
            let distance = (Index::from(own.target) - source) * if own.reversed { -1 } else { 1 };
            matches!((distance - margin.clone()).as_constant(), Some(0 | 1))
        })
    }

    fn depends(self, terms: &Terms, term: TermId) -> [bool; 2] {
        [self.target, self.source].map(|axis| terms.free(term).contains(&axis))
    }

    /// Nothing if a factor depends on both axes and is no decay.
    fn sides(self, terms: &mut Terms, factors: &[TermId]) -> Option<Sides> {
        let mut sides = Sides::default();
        for (number, &factor) in factors.iter().enumerate() {
            let side = match self.depends(terms, factor) {
                [_, false] => &mut sides.outside,
                [false, true] => &mut sides.carried,
                [true, true] => self.is_decay(terms, factor).then_some(&mut sides.decays)?,
            };
            side.push((number, factor));
        }
        Some(sides)
    }

    /// Whether it is a power of something that depends on neither axis, to a difference.
    fn is_decay(self, terms: &mut Terms, factor: TermId) -> bool {
        let Term::Map(func @ (Func::Exp | Func::Pow), args) = terms[factor].clone() else { return false };
        (func == Func::Exp || self.depends(terms, args[0]) == [false; 2])
            && self.is_difference(terms, args[args.len() - 1], DEEPEST_EXPONENT)
    }

    /// Whether it has the form `u(i) - u(j)`.
    fn is_difference(self, terms: &mut Terms, term: TermId, depth: usize) -> bool {
        let (func, args) = match terms[term].clone() {
            Term::Map(func, args) if depth > 0 && terms.kind(term) == Kind::Real => (func, args),
            _ => return false,
        };
        let uses = Vec::from_iter(args.iter().map(|&arg| self.depends(terms, arg)));
        match (func, &uses[..]) {
            (Func::Sub, [[true, false], [false, true]] | [[false, true], [true, false]]) => {
                let at_source = [0, 1].map(|at| terms.substitute(args[at], &[(self.target, self.source.into())]));
                at_source[0] == at_source[1]
            }
            (Func::Mul, [[false, false], _]) => self.is_difference(terms, args[1], depth - 1),
            (Func::Mul | Func::Div, [_, [false, false]]) => self.is_difference(terms, args[0], depth - 1),
            (Func::Cast(DType::F32), _) if let Term::Index(index) = &terms[args[0]] => {
                let distance = Index::from(self.target) - self.source;
                self.source.extent <= EXACT_IN_F32 && [distance.clone(), -distance].contains(index)
            }
            (Func::Add | Func::Sub | Func::Neg | Func::Cast(DType::F32), _) => {
                args.iter().all(|&arg| self.is_difference(terms, arg, depth - 1))
            }
            _ => false,
        }
    }
}
