//! The reference interpreter.

use crate::array::Array;
use crate::error::Result;
use crate::graph::Graph;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Every real is an `f64` and casts to float types do not round. Float outputs come as f32.
    Exact,
    /// Each result is rounded to its declared type, which the outputs have.
    OpByOp,
}

/// The graph's outputs. Fails if the inputs do not fit the graph, or a tensor does not fit in memory.
pub fn interpret(_graph: &Graph, _inputs: &[Array], _precision: Precision) -> Result<Vec<Array>> {
    todo!()
}
