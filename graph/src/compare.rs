//! How far a result is from the exact one, and how far it may be.

use crate::array::Array;

/// Relative L2 errors; for integers, the share of elements that differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Errors {
    pub whole: f64,
    pub worst_row: f64,
}

/// Infinite when the shapes differ, or NaN and infinities are not where they belong.
pub fn errors(_got: &Array, _exact: &Array) -> Errors {
    todo!()
}

/// Twice the errors of op-by-op evaluation, plus a few roundings of the output.
pub fn allowed_errors(_op_by_op: &Array, _exact: &Array) -> Errors {
    todo!()
}

/// A description of the error, if it is more than allowed.
pub fn excess(_got: &Array, _exact: &Array, _allowed: Errors) -> Option<String> {
    todo!()
}
