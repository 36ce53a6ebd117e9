//! `--dim NAME=N`: the sizes that a file leaves open.

use crate::{Error, ErrorKind, Graph, Result};
use std::path::Path;
use superopt_graph::onnx::{self, Sizes};
use superopt_graph::tensor_file::TensorFile;

#[derive(clap::Args)]
pub(super) struct DimArguments {
    /// Gives a size that the model or the graph leaves open; give it once for each
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_size)]
    dims: Vec<(String, u64)>,
}

fn named_size(text: &str) -> std::result::Result<(String, u64), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, size)| Some((name.trim().into(), size.trim().parse().ok()?)));
    parsed.ok_or("expected a name, '=' and a whole number, such as batch=8")
}

impl DimArguments {
    fn sizes(&self) -> Result<Sizes> {
        let mut sizes = Sizes::default();
        for (name, size) in &self.dims {
            if let Some(other) = sizes.named.insert(name.clone(), *size).filter(|other| other != size) {
                return Err(Error::new(ErrorKind::Invalid, format!("--dim gives {name:?} as both {other} and {size}")));
            }
        }
        Ok(sizes)
    }

    pub fn load(&self, path: &Path) -> Result<Graph> {
        Graph::read(path, &self.sizes()?)
    }

    /// The graph, and its run-time sizes in one call. The shapes of `inputs` settle those that are not given.
    pub fn load_for(&self, path: &Path, inputs: &TensorFile) -> Result<(Graph, Vec<u64>)> {
        let sizes = Sizes { shapes: inputs.shapes().map_err(Error::from_graph)?, ..self.sizes()? };
        if onnx::is_model(path) {
            return Ok((Graph::read(path, &sizes)?, Vec::new()));
        }
        let graph = Graph::load(path)?;
        let dims = graph.inner.settle(&sizes.named, &sizes.shapes).map_err(Error::from_graph)?;
        Ok((graph, dims))
    }
}
