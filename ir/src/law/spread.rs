//! Takes a sum inside the affine steps that follow a matrix product, so that the product's operand can be summed first.

use crate::dtype::DType;
use crate::fusion::Product;
use crate::index::Axis;
use crate::scalar::{Func, Monoid};
use crate::term::{Term, TermId, Terms};

/// The most steps between the sum and the product.
const DEEPEST: u32 = 12;

pub(super) fn spread(terms: &mut Terms, term: TermId) -> Option<TermId> {
    let Term::Reduce(Monoid::Sum, axis, body) = terms[term] else { return None };
    (axis.extent > 0 && Product::of(terms, body).is_none()).then(|| inside(terms, axis, body, DEEPEST))?
}

/// The sum of `body` over `axis`, if it is an affine function of one product of 16 bits.
fn inside(terms: &mut Terms, axis: Axis, body: TermId, depth: u32) -> Option<TermId> {
    if let Some(Product { axis: contracted, dtype, operands }) = Product::of(terms, body) {
        // An offset may cancel most of the sum, so that must be far more exact than the type. For f32 nothing is.
        dtype.is_half().then_some(())?;
        let factors = operands.map(|operand| terms.map(Func::Fit(DType::F32), &[operand]));
        let summand = terms.map(Func::Mul, &factors);
        let product = terms.reduce(Monoid::Sum, contracted, summand);
        return Some(terms.reduce(Monoid::Sum, axis, product));
    }
    let Term::Map(func @ (Func::Add | Func::Sub | Func::Mul), args) = terms[body].clone() else { return None };
    let has_sum = |&own: &TermId| terms.reachable([own]).into_iter().any(|part| terms[part].binder().is_some());
    let side = args.iter().position(has_sum).filter(|&side| depth > 0 && !has_sum(&args[1 - side]))?;
    let other = args[1 - side];
    // An offset for each element may be what the product nearly equals, and the two sums would cancel whole.
    terms.free(args[side]).iter().any(|own| !terms.free(other).contains(own)).then_some(())?;
    let mut sums = [inside(terms, axis, args[side], depth - 1)?; 2];
    sums[1 - side] = match (func, terms.free(other).contains(&axis)) {
        (Func::Mul, true) => return None,
        (Func::Mul, false) => other,
        (_, true) => terms.reduce(Monoid::Sum, axis, other),
        (_, false) => {
            let count = terms.real(axis.extent as f64);
            terms.map(Func::Mul, &[other, count])
        }
    };
    Some(terms.map(func, &sums))
}
