//! Finds the masks outside which a pass over an axis has nothing to add.

use crate::dtype::Kind;
use crate::index::{Axis, Index};
use crate::passes::Reduction;
use crate::scalar::{Func, Monoid, Scalar};
use crate::term::{Term, TermId, Terms};
use rustc_hash::FxHashMap;

/// A mask that data decides, such as a length. It holds where `index + sign * data` is at least 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    pub index: Index,
    pub sign: i64,
    /// An integer that is the same all along the pass, and takes no reduction or look-up to compute.
    pub data: TermId,
}

/// Indices, each at least 0 wherever a body of these reductions, which share a pass, is not its identity.
pub fn required(terms: &Terms, pass: &[Reduction]) -> Vec<Index> {
    let index_of = |test| match &terms[test] {
        Term::Test(index) if is_along(index, pass[0].axis) => Some([index.clone(), -index.clone() - 1]),
        _ => None,
    };
    needed(terms, pass, index_of)
}

/// Limits, each of which holds wherever a body of these reductions is not its identity. One that is not along their axis
/// leaves all of the pass or nothing.
pub fn limits(terms: &Terms, pass: &[Reduction]) -> Vec<Limit> {
    let limit_of = |test| {
        let own = Limit::of(terms, test)?;
        let opposite = Limit { index: -own.index.clone() - 1, sign: -own.sign, data: own.data };
        (own.index.is_affine() && !terms.free(own.data).contains(&pass[0].axis)).then_some([own, opposite])
    };
    needed(terms, pass, limit_of)
}

/// The test and the place, if a term is the first or the last place along a short axis at which a test holds.
pub fn search(terms: &Terms, term: TermId) -> Option<[TermId; 2]> {
    let Term::Reduce(monoid @ (Monoid::Min | Monoid::Max), axis, body) = terms[term] else { return None };
    let Term::Map(Func::Select, args) = &terms[body] else { return None };
    (axis.extent < i32::MAX as u64
        && terms[args[1]] == Term::Index(axis.into())
        && terms[args[2]] == Term::Const(monoid.identity(Kind::Int)))
    .then(|| [args[0], args[1]])
}

impl Limit {
    /// The limit that is the same as `test`, if that compares an index with data.
    pub fn of(terms: &Terms, test: TermId) -> Option<Limit> {
        let Term::Map(func @ (Func::Le | Func::Lt), args) = &terms[test] else { return None };
        let gap = i64::from(*func == Func::Lt);
        let limit = match (&terms[args[0]], &terms[args[1]]) {
            (Term::Index(index), _) => Limit { index: -index.clone() - gap, sign: 1, data: args[1] },
            (_, Term::Index(index)) => Limit { index: index.clone() - gap, sign: -1, data: args[0] },
            _ => return None,
        };
        let is_plain = |term: TermId| {
            terms.kind(term) != Kind::Real
                && (matches!(terms[term], Term::Map(..)) || terms[term].operands().is_empty())
        };
        terms.reachable([limit.data]).into_iter().all(is_plain).then_some(limit)
    }
}

fn is_along(index: &Index, axis: Axis) -> bool {
    index.is_affine() && index.mentions(axis)
}

/// The masks that the pass needs, given for each test the one where it holds and the one where it fails.
fn needed<M>(terms: &Terms, pass: &[Reduction], masks_of: impl Fn(TermId) -> Option<[M; 2]>) -> Vec<M> {
    let below = terms.reachable(pass.iter().map(|r| r.body));
    let mut masks = Vec::new();
    for &test in &below {
        for (value, elsewhere) in [false, true].into_iter().zip(masks_of(test).into_iter().flatten()) {
            let mut known = FxHashMap::from_iter([(test, Scalar::Bool(value))]);
            for &term in &below {
                if let Some(value) = forced(terms, term, &known) {
                    known.insert(term, value);
                }
            }
            if pass.iter().all(|r| known.get(&r.body) == Some(&r.monoid.identity(terms.kind(r.body)))) {
                masks.push(elsewhere);
            }
        }
    }
    masks
}

/// The value that the mask forces on a term. What a mask removes is taken to be finite.
fn forced(terms: &Terms, term: TermId, known: &FxHashMap<TermId, Scalar>) -> Option<Scalar> {
    let Term::Map(func, args) = &terms[term] else { return None };
    let masked: Vec<Option<Scalar>> = args.iter().map(|arg| known.get(arg).copied()).collect();
    masked.iter().find_map(|value| *value)?;
    let value = |at: usize| masked[at].or(terms.as_constant(args[at]));
    if let Some(values) = (0..args.len()).map(value).collect::<Option<Vec<_>>>() {
        return Some(func.apply(&values));
    }
    let absorbs = |value: Scalar| masked.contains(&Some(value)).then_some(value);
    let never = Scalar::real(f64::NEG_INFINITY);
    match func {
        Func::Select => value(if masked[0]? == Scalar::Bool(true) { 1 } else { 2 }),
        Func::And => absorbs(Scalar::Bool(false)),
        Func::Or => absorbs(Scalar::Bool(true)),
        Func::Mul => absorbs(Scalar::real(0.0)),
        Func::Add => absorbs(never),
        Func::Sub => masked[0].filter(|&value| value == never),
        _ => None,
    }
}
