//! The integer operations of a thread program that index algebra can express exactly.

use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::thread::Expr;

/// Indices stay below this, far from where 64-bit arithmetic wraps.
pub(crate) const LARGEST: i64 = 1 << 60;

/// The axes that an index mentions, sorted.
pub(crate) fn axes(index: &Index) -> Vec<Axis> {
    let mut axes = Vec::new();
    index.walk(&mut |atom| axes.extend(if let Atom::Axis(axis) = atom { Some(*axis) } else { None }));
    axes.sort_unstable();
    axes.dedup();
    axes
}

fn magnitude(index: &Index) -> i64 {
    let (low, high) = index.range();
    let coefficients = index.parts().iter().map(|(_, coefficient)| *coefficient);
    coefficients.chain([low, high, index.constant()]).map(i64::saturating_abs).max().unwrap_or(0)
}

pub(super) fn scaled(index: &Index, factor: i64) -> Option<Index> {
    (magnitude(index).saturating_mul(factor.saturating_abs()) < LARGEST).then(|| index.clone() * factor)
}

/// The value of `expr`, given those of its operands. `bounds` proves that no `I32` overflows and no dividend is negative.
pub(crate) fn affine(expr: &Expr, operands: &[Index]) -> Option<Index> {
    let divisor = |by: &Index| by.as_constant().filter(|&by| by > 0);
    let result = match (expr, operands) {
        (Expr::I32(value), []) => i64::from(*value).into(),
        (Expr::I64(value), []) => (*value).into(),
        (Expr::Resize(..), [a]) => a.clone(),
        (Expr::Quotient(_, by), [a]) => a.floor_div(*by),
        (Expr::Remainder(_, by), [a]) => a.modulo(*by),
        (Expr::Apply(Func::Neg, _), [a]) => -a.clone(),
        (Expr::Apply(Func::Add, _), [a, b]) => a.clone() + b.clone(),
        (Expr::Apply(Func::Sub, _), [a, b]) => a.clone() - b.clone(),
        (Expr::Apply(Func::Mul, _), [a, b]) => match b.as_constant() {
            Some(factor) => scaled(a, factor)?,
            None => scaled(b, a.as_constant()?)?,
        },
        (Expr::Apply(Func::FloorDiv, _), [a, b]) => a.floor_div(divisor(b)?),
        (Expr::Apply(Func::Mod, _), [a, b]) => a.modulo(divisor(b)?),
        _ => return None,
    };
    (magnitude(&result) < LARGEST).then_some(result)
}

/// The same, with each operand's value from `index`.
pub(super) fn affine_by(expr: &Expr, index: impl FnMut(&Expr) -> Option<Index>) -> Option<Index> {
    affine(expr, &expr.operands().map(index).collect::<Option<Vec<_>>>()?)
}
