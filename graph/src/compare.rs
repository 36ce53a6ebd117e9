//! How far a result is from the exact one, and how far it may be.

use serde::{Deserialize, Serialize};
use superopt_ir::array::Array;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::scalar::Scalar;

/// Relative L2 errors; for integers, the share of elements that differ.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Errors {
    pub whole: f64,
    pub worst_row: f64,
}

impl Errors {
    pub fn both(error: f64) -> Self {
        Errors { whole: error, worst_row: error }
    }

    /// What is allowed where op-by-op evaluation has these errors.
    pub fn allowance(self, dtype: DType) -> Errors {
        let allow = |baseline: f64| slack(dtype) + if baseline < HOPELESS { 2.0 * baseline } else { 0.0 };
        Errors { whole: allow(self.whole), worst_row: allow(self.worst_row) }
    }

    /// A description of the first error that is more than allowed.
    pub fn beyond(self, allowed: Errors) -> Option<String> {
        [("error", self.whole, allowed.whole), ("worst-row error", self.worst_row, allowed.worst_row)]
            .into_iter()
            .find(|(_, error, limit)| error > limit || error.is_nan())
            .map(|(kind, error, limit)| format!("{kind} {error:.2e}, allowed {limit:.2e}"))
    }
}

/// Op-by-op evaluation that is this far off earns no allowance.
pub const HOPELESS: f64 = 0.1;

/// Infinite when the shapes differ, or NaN and infinities are not where they belong.
pub fn errors(got: &Array, exact: &Array) -> Errors {
    if got.shape != exact.shape {
        return Errors::both(f64::INFINITY);
    }
    if got.is_empty() {
        return Errors::both(0.0);
    }
    if exact.dtype.kind() != Kind::Real {
        let different = got.values().zip(exact.values()).filter(|(a, b)| a.to_i64() != b.to_i64()).count();
        return Errors::both(different as f64 / got.len() as f64);
    }
    let width = got.shape.last().map_or(1, |&extent| extent as usize);
    // The squared length of each exact row, and of its error.
    let mut rows = vec![(0.0, 0.0); got.len() / width];
    for (offset, (value, wanted)) in got.values().zip(exact.values()).enumerate() {
        let rounded = wanted.cast(got.dtype);
        let is_finite = |scalar: Scalar| scalar.to_f64().is_finite();
        if is_finite(value) && is_finite(rounded) {
            let (size, miss) = &mut rows[offset / width];
            *size += wanted.to_f64().powi(2);
            *miss += (value.to_f64() - wanted.to_f64()).powi(2);
        } else if value != rounded {
            return Errors::both(f64::INFINITY);
        }
    }
    let mean = |part: fn(&(f64, f64)) -> f64| rows.iter().map(part).sum::<f64>() / rows.len() as f64;
    let typical = mean(|row| row.0).max(1e-60);
    let worst = rows.iter().map(|(size, miss)| miss / size.max(typical)).fold(0.0, f64::max);
    Errors { whole: (mean(|row| row.1) / typical).sqrt(), worst_row: worst.sqrt() }
}

/// The relative error of a few roundings to `dtype`.
pub fn slack(dtype: DType) -> f64 {
    match dtype {
        DType::F32 => 1e-5,
        DType::F16 => 5e-4,
        DType::Bf16 => 4e-3,
        DType::F8e4m3 => 6.25e-2,
        DType::F8e5m2 => 0.125,
        _ => 0.0,
    }
}

/// Twice the errors of op-by-op evaluation, plus a few roundings of the output.
pub fn allowed_errors(op_by_op: &Array, exact: &Array) -> Errors {
    errors(op_by_op, exact).allowance(op_by_op.dtype)
}

/// A description of the error, if it is more than allowed.
pub fn excess(got: &Array, exact: &Array, allowed: Errors) -> Option<String> {
    errors(got, exact).beyond(allowed)
}
