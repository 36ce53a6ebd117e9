//! Finds the index masks outside which a pass over an axis has nothing to add.

use crate::index::Index;
use crate::passes::Reduction;
use crate::scalar::{Func, Scalar};
use crate::term::{Term, TermId, Terms};
use rustc_hash::FxHashMap;

/// Indices, each at least 0 wherever a body of these reductions, which share a pass, is not its identity.
pub fn required(terms: &Terms, pass: &[Reduction]) -> Vec<Index> {
    let below = terms.reachable(pass.iter().map(|r| r.body));
    let mut masks = Vec::new();
    for &test in &below {
        let Term::Test(index) = &terms[test] else { continue };
        if !index.is_affine() || !index.mentions(pass[0].axis) {
            continue;
        }
        for (value, elsewhere) in [(false, index.clone()), (true, -index.clone() - 1)] {
            let mut known = FxHashMap::from_iter([(test, Scalar::Bool(value))]);
            for &term in &below {
                if let Some(value) = forced(terms, term, &known, pass) {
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
fn forced(terms: &Terms, term: TermId, known: &FxHashMap<TermId, Scalar>, pass: &[Reduction]) -> Option<Scalar> {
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
        // A streamed max is never -inf while the pass runs.
        Func::Sub if pass.iter().any(|r| r.term == args[1]) => masked[0].filter(|&value| value == never),
        _ => None,
    }
}
