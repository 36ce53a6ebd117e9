//! Random inputs.

use crate::array::Array;
use crate::error::Result;
use crate::graph::Graph;

/// The graph's inputs, drawn as each one's `sample` says. Fails if they do not fit in memory.
pub fn sample(_graph: &Graph, _seed: u64) -> Result<Vec<Array>> {
    todo!()
}
