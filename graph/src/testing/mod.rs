//! Support for the tests of every crate: case files and random graphs.

use crate::array::Array;
use crate::graph::Graph;

/// A graph with inputs, and a way to judge outputs.
pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Array>,
}

impl Case {
    /// Every case of `tests/cases`, sorted by name.
    pub fn all() -> Vec<Case> {
        todo!()
    }

    /// A graph with sampled inputs.
    pub fn sampled(_graph: Graph, _seed: u64) -> Case {
        todo!()
    }

    /// A random graph with sampled inputs.
    pub fn random(_seed: u64) -> Case {
        todo!()
    }

    /// Says what is wrong with `outputs`, if anything.
    pub fn check(&self, _outputs: &[Array]) -> Result<(), String> {
        todo!()
    }
}
