//! The program to optimize.

use crate::error::{Error, ErrorKind, Result};
use crate::tensor::{Tensor, TensorSpec};
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use superopt_graph::graph::Value;
use superopt_graph::onnx::{self, Sizes};
use superopt_graph::{Precision, tensor_file};
use superopt_ir::array::Array;

/// A valid graph of tensor operators. Load it from a file, or `parse` it from text in the graph format.
#[derive(Clone)]
pub struct Graph {
    pub(crate) inner: Arc<superopt_graph::Graph>,
    weights: Arc<BTreeMap<String, Tensor>>,
}

/// A size that is given at each call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dim {
    /// Its name in the graph.
    pub name: String,
    /// Its least value.
    pub min: u64,
    /// Its greatest value.
    pub max: u64,
}

impl Graph {
    /// Reads a graph file or an ONNX model.
    pub fn load(path: impl AsRef<Path>) -> Result<Graph> {
        Graph::load_with_dims(path, &[])
    }

    /// As [`load`](Self::load), with numbers for all the sizes that a model leaves open or a graph calls `dims`.
    pub fn load_with_dims(path: impl AsRef<Path>, dims: &[(&str, u64)]) -> Result<Graph> {
        let named = dims.iter().map(|&(name, size)| (name.into(), size)).collect();
        Graph::read(path.as_ref(), &Sizes { named, ..Sizes::default() })
    }

    pub(crate) fn read(path: &Path, sizes: &Sizes) -> Result<Graph> {
        let fixed = |graph: superopt_graph::Graph| match sizes.named.is_empty() {
            true => Ok(graph),
            false => graph.at(&graph.settle(&sizes.named, &sizes.shapes)?),
        };
        let graph = match onnx::is_model(path) {
            true => onnx::load(path, sizes).map(|model| Graph::new(model.graph).with_weights(model.weights)),
            false => superopt_graph::load(path).and_then(fixed).map(Graph::new),
        };
        graph.map_err(|error| Error::from_graph(error).in_file(path))
    }

    /// The sizes that each call gives, in order. Its inputs, outputs and samples are those of the largest.
    pub fn dims(&self) -> Vec<Dim> {
        self.inner.dims().iter().map(|dim| Dim { name: dim.name.clone(), min: dim.min, max: dim.max }).collect()
    }

    /// The graph with a number for each of its [`dims`](Self::dims).
    pub fn at(&self, dims: &[u64]) -> Result<Graph> {
        if dims.is_empty() && self.inner.dims().is_empty() {
            return Ok(self.clone());
        }
        Ok(Graph { inner: Arc::new(self.inner.at(dims).map_err(Error::from_graph)?), ..self.clone() })
    }

    /// The values of its [`dims`](Self::dims) that the inputs' shapes imply.
    pub fn dims_for<'a>(&self, shapes: impl IntoIterator<Item = &'a [u64]>) -> Result<Vec<u64>> {
        let shapes = self.inner.input_values().zip(shapes).map(|(value, shape)| (value.name.clone(), shape.to_vec()));
        self.inner.settle(&BTreeMap::new(), &shapes.collect()).map_err(Error::from_graph)
    }

    pub(crate) fn new(graph: superopt_graph::Graph) -> Graph {
        Graph { inner: Arc::new(graph), weights: Arc::default() }
    }

    fn with_weights(self, weights: impl IntoIterator<Item = (String, Array)>) -> Graph {
        Graph {
            weights: Arc::new(weights.into_iter().map(|(name, array)| (name, Tensor::new(array))).collect()),
            ..self
        }
    }

    /// The value of a constant input, if the graph came with it, as one from an ONNX model does.
    pub fn weight(&self, input: &str) -> Option<&Tensor> {
        self.weights.get(input)
    }

    /// The graph with every `constant` input `frozen`, such as a model's weights. Work on them is then
    /// [done once](crate::Executable::prepare).
    pub fn freeze(&self) -> Graph {
        let mut inner = superopt_graph::Graph::clone(&self.inner);
        self.inner.inputs().iter().for_each(|input| inner.freeze(input.value, true));
        Graph { inner: Arc::new(inner), ..self.clone() }
    }

    /// The weights as a safetensors file, if there are any.
    pub(crate) fn weights_file(&self) -> Result<Option<Vec<u8>>> {
        let weights = self.inner.input_values().filter_map(|value| Some((value, self.weight(&value.name)?.array())));
        let (values, arrays): (Vec<_>, Vec<_>) = weights.unzip();
        (!values.is_empty()).then(|| tensor_file::encode(values, arrays).map_err(Error::from_graph)).transpose()
    }

    /// The graph with the values of all its constant inputs, from a safetensors file.
    pub(crate) fn with_weights_from(self, path: &Path) -> Result<Graph> {
        let constants = self.inner.inputs().iter().filter(|input| input.constant);
        let values: Vec<Value> = constants.map(|input| self.inner.value(input.value).clone()).collect();
        let arrays = tensor_file::read(path, &values).map_err(Error::from_graph)?;
        Ok(self.with_weights(values.into_iter().map(|value| value.name).zip(arrays)))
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
        let graph = self.at(&self.dims_for(inputs.iter().map(Tensor::shape))?)?;
        let outputs = superopt_graph::interpret(&graph.inner, &graph.arrays(inputs)?, Precision::OpByOp);
        outputs.map(tensors).map_err(Error::from_graph)
    }

    /// The tensors' contents, if they are this graph's inputs.
    pub(crate) fn arrays(&self, inputs: &[Tensor]) -> Result<Vec<Array>> {
        let invalid = |message| Err(Error::new(ErrorKind::Invalid, message));
        if inputs.len() != self.inner.inputs().len() {
            return invalid(format!("expected {} inputs, and got {}", self.inner.inputs().len(), inputs.len()));
        }
        for (got, wanted) in inputs.iter().map(Tensor::array).zip(self.inner.input_values()) {
            if (got.dtype, &got.shape) != (wanted.dtype, &wanted.shape) {
                let (name, got) = (&wanted.name, format!("{}{:?}", got.dtype, got.shape));
                return invalid(format!("input {name:?} must be {}{:?}, and is {got}", wanted.dtype, wanted.shape));
            }
        }
        Ok(inputs.iter().map(|tensor| tensor.array().clone()).collect())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Graph").field("name", &self.name()).finish_non_exhaustive()
    }
}

impl FromStr for Graph {
    type Err = Error;

    fn from_str(text: &str) -> Result<Graph> {
        superopt_graph::parse(text.as_bytes(), "graph").map(Graph::new).map_err(Error::from_graph)
    }
}

pub(crate) fn tensors(arrays: Vec<Array>) -> Vec<Tensor> {
    arrays.into_iter().map(Tensor::new).collect()
}
