//! `--dim NAME=N`: the sizes that a file leaves open.

use crate::{Error, ErrorKind, Graph, Result};
use std::path::Path;
use superopt_graph::onnx::Sizes;
use superopt_graph::tensor_file::TensorFile;

#[derive(clap::Args)]
pub(super) struct DimArguments {
    /// Fixes a named size of the model's inputs; give it once for each
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_size)]
    dims: Vec<(String, u64)>,
}

fn named_size(text: &str) -> std::result::Result<(String, u64), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, size)| Some((name.trim().into(), size.trim().parse().ok()?)));
    parsed.ok_or("expected a name, '=' and a whole number, such as batch=8")
}

impl DimArguments {
    /// The shapes of `inputs` settle the sizes that are not given.
    pub fn load(&self, path: &Path, inputs: Option<&TensorFile>) -> Result<Graph> {
        let shapes = inputs.map(TensorFile::shapes).transpose().map_err(Error::from_graph)?.unwrap_or_default();
        let mut sizes = Sizes { shapes, ..Sizes::default() };
        for (name, size) in &self.dims {
            if let Some(other) = sizes.named.insert(name.clone(), *size).filter(|other| other != size) {
                return Err(Error::new(ErrorKind::Invalid, format!("--dim gives {name:?} as both {other} and {size}")));
            }
        }
        Graph::read(path, &sizes)
    }
}
