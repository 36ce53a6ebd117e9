//! Evaluates a program in `f64`.

use crate::array::Array;
use crate::interpret::Precision;
use crate::program::Program;

/// The program's outputs. `OpByOp` rounds at each `Cast` and `Fit` and stores each tensor in its type.
pub fn evaluate(_program: &Program, _inputs: &[Array], _precision: Precision) -> Vec<Array> {
    todo!()
}
