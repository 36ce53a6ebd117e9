//! The program to optimize.

use crate::error::{Error, ErrorKind, Result};
use crate::tensor::{Tensor, TensorSpec};
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use superopt_graph::Precision;
use superopt_graph::array::Array;

/// A valid graph of tensor operators. Load it from a file, or `parse` it from text in the graph format.
#[derive(Clone, Debug)]
pub struct Graph {
    pub(crate) inner: Arc<superopt_graph::Graph>,
}

impl Graph {
    /// Reads a graph file.
    pub fn load(path: impl AsRef<Path>) -> Result<Graph> {
        let path = path.as_ref();
        superopt_graph::load(path).map(Graph::new).map_err(|error| Error::from_graph(error).in_file(path))
    }

    pub(crate) fn new(graph: superopt_graph::Graph) -> Graph {
        Graph { inner: Arc::new(graph) }
    }

    /// Its name, which the generated C functions take theirs from.
    pub fn name(&self) -> &str {
        &self.inner.name
    }

    /// Its inputs, in the order in which every call takes them.
    pub fn inputs(&self) -> Vec<TensorSpec> {
        self.inner.input_values().map(TensorSpec::of).collect()
    }

    /// Its outputs, in the order in which every call gives them.
    pub fn outputs(&self) -> Vec<TensorSpec> {
        self.inner.output_values().map(TensorSpec::of).collect()
    }

    /// The text of a graph file that holds it.
    pub fn to_json(&self) -> String {
        self.inner.to_json()
    }

    /// Random inputs, drawn as the graph's `sample` entries say.
    pub fn sample(&self, seed: u64) -> Result<Vec<Tensor>> {
        superopt_graph::sample(&self.inner, seed).map(tensors).map_err(Error::from_graph)
    }

    /// Evaluates the graph as written on the CPU, rounding each node's result to its type.
    pub fn evaluate(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let outputs = superopt_graph::interpret(&self.inner, &self.arrays(inputs)?, Precision::OpByOp);
        outputs.map(tensors).map_err(Error::from_graph)
    }

    /// The tensors' contents, if they are this graph's inputs.
    pub(crate) fn arrays(&self, inputs: &[Tensor]) -> Result<Vec<Array>> {
        let invalid = |message| Err(Error::new(ErrorKind::Invalid, message));
        if inputs.len() != self.inner.inputs().len() {
            return invalid(format!("expected {} inputs, and got {}", self.inner.inputs().len(), inputs.len()));
        }
        for (Tensor(got), wanted) in inputs.iter().zip(self.inner.input_values()) {
            if (got.dtype, &got.shape) != (wanted.dtype, &wanted.shape) {
                let (name, got) = (&wanted.name, format!("{}{:?}", got.dtype, got.shape));
                return invalid(format!("input {name:?} must be {}{:?}, and is {got}", wanted.dtype, wanted.shape));
            }
        }
        Ok(inputs.iter().map(|tensor| tensor.0.clone()).collect())
    }
}

impl FromStr for Graph {
    type Err = Error;

    fn from_str(text: &str) -> Result<Graph> {
        superopt_graph::parse(text.as_bytes(), "graph").map(Graph::new).map_err(Error::from_graph)
    }
}

pub(crate) fn tensors(arrays: Vec<Array>) -> Vec<Tensor> {
    arrays.into_iter().map(Tensor).collect()
}
