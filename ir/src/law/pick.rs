//! `sum(j: where(j == f, a[j], 0))` is `a[f]`, or 0 if `f` is no value of `j`.

use super::contraction::{Contraction, conjuncts, masked};
use crate::derivation::Context;
use crate::index::{Atom, Axis, Index};
use crate::scalar::{Func, Monoid, Scalar};
use crate::term::{Term, TermId, Terms};
use rustc_hash::FxHashMap;

pub fn pick(context: &mut Context, term: TermId) -> Option<TermId> {
    let Term::Reduce(Monoid::Sum, axis @ Axis { extent: 1.., .. }, body) = context.terms[term] else { return None };
    let masks = Contraction::named(context, body, super::Names::above(&context.terms, term)).masks;
    let terms = &mut context.terms;
    let bound = Vec::from_iter(terms.reachable([body]).into_iter().filter_map(|part| terms[part].binder()));
    // Such a test has one meaning wherever the body has it.
    let is_outer = |own: &Axis| (*own == axis || terms.free(term).contains(own)) && !bound.contains(own);
    let mut tests = Vec::from_iter(masks.iter().flat_map(|mask| conjuncts(terms, mask.test)));
    tests.retain(|&test| terms.free(test).iter().all(is_outer));
    let (test, (is_inside, position)) = tests.into_iter().find_map(|test| Some((test, solve(terms, test, axis)?)))?;
    let holds = FxHashMap::from_iter([(test, terms.constant(Scalar::Bool(true)))]);
    let body = terms.replace(body, &holds);
    let picked = terms.substitute(body, &[(axis, position)]);
    Some(masked(terms, is_inside, picked))
}

/// Whether any value of `axis` meets an equation, and an index in its range that is then the only one.
fn solve(terms: &mut Terms, test: TermId, axis: Axis) -> Option<(TermId, Index)> {
    let Term::Map(Func::Eq, sides) = terms[test].clone() else { return None };
    let index = |side: TermId| match &terms[side] {
        Term::Index(index) if terms[side].operands().is_empty() => Some(index.clone()),
        Term::Const(Scalar::Int(value)) => i32::try_from(*value).ok().map(|value| Index::from(i64::from(value))),
        _ => None,
    };
    let last = axis.extent as i64 - 1;
    if let (Some(left), Some(right)) = (index(sides[0]), index(sides[1])) {
        let gap = left - right;
        let sign = gap.stride(axis).filter(|stride| stride.abs() == 1)?;
        let position = Index::from(axis) - gap * sign;
        let within =
            [position.clone(), Index::from(last) - position.clone()].map(|margin| terms.add(Term::Test(margin)));
        return Some((terms.map(Func::And, &within), position.modulo(last + 1)));
    }
    let own = sides.iter().position(|&side| index(side).and_then(|index| index.as_axis()) == Some(axis))?;
    let data = Some(sides[1 - own]).filter(|&data| !terms.free(data).contains(&axis))?;
    let ends = [0, last].map(|end| terms.int(end));
    let raised = terms.map(Func::Max, &[data, ends[0]]);
    let clamped = terms.map(Func::Min, &[raised, ends[1]]);
    Some((terms.map(Func::Eq, &[clamped, data]), Atom::Data(clamped, axis.extent).into()))
}
