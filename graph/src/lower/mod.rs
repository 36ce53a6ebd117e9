//! From a graph to index algebra.

use crate::graph::{Graph, Numerics};
use crate::program::Program;

/// The graph as a program, not yet normalised. Inputs and outputs keep the graph's order.
pub fn lower(_graph: &Graph, _numerics: Numerics) -> Program {
    todo!()
}
