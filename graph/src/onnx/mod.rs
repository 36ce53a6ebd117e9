//! Imports ONNX models, as `docs/onnx.md` describes.

mod call;
mod data;
mod draft;
mod ops;
mod proto;
mod walk;

use crate::graph::{Graph, Value};
use crate::limits;
use prost::Message;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use superopt_ir::array::Array;
use superopt_ir::error::{Error, ErrorKind, Result, fail, nearest, quoted};

pub use ops::operators;

pub struct Model {
    pub graph: Graph,
    /// The values of the graph's `constant` inputs, by name.
    pub weights: BTreeMap<String, Array>,
}

/// Where the sizes that a model leaves open come from.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    pub named: BTreeMap<String, u64>,
    /// The shapes of inputs at hand, by name, which settle what `named` does not.
    pub shapes: BTreeMap<String, Vec<u64>>,
}

/// Whether a file is meant as a model: by its extension, or by a first byte that no text has.
pub fn is_model(path: &Path) -> bool {
    const FIRST_FIELD: u8 = 8;
    let first_byte = || {
        let mut byte = [0];
        std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut byte)).ok().map(|()| byte[0])
    };
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
        || path.is_file() && first_byte() == Some(FIRST_FIELD)
}

/// Reads a model. The graph is named after the file.
pub fn load(path: &Path, sizes: &Sizes) -> Result<Model> {
    let model = read(path)?;
    let Some(graph) = &model.graph else { fail!(Syntax, "the file is not an ONNX model: it holds no graph") };
    let mut walk = walk::Walk::new(&model, graph, path)?;
    let inputs = inputs(graph, sizes)?;
    data::check_room(&graph.initializers)?;
    let outputs = walk.main(graph, inputs)?;
    if outputs.is_empty() {
        fail!(Syntax, "the model has no output");
    }
    let outputs: Vec<_> = graph.outputs.iter().map(|output| output.name.as_str()).zip(outputs).collect();
    walk.draft.finish(&path.file_stem().unwrap_or_default().to_string_lossy(), &outputs)
}

fn read(path: &Path) -> Result<proto::Model> {
    let unreadable = |cause| Error::new(ErrorKind::Io, format!("cannot read {}: {cause}", path.display()));
    let (file, mut bytes) = (std::fs::File::open(path).map_err(unreadable)?, Vec::new());
    if file.metadata().map_err(unreadable)?.len() > limits::MODEL_BYTES {
        fail!(Limit, "an ONNX file may have at most {} GiB; save it with external data", limits::MODEL_BYTES >> 30);
    }
    file.take(limits::MODEL_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.starts_with(b"version https://git-lfs") {
        fail!(Syntax, "the file is a Git LFS pointer; fetch the model with `git lfs pull`");
    }
    proto::Model::decode(prost::bytes::Bytes::from(bytes)).or_else(|cause| {
        let cause = cause.to_string();
        let cause = cause.rsplit(": ").next().unwrap_or_default();
        fail!(Syntax, "the file is not an ONNX model, or is cut short or damaged ({cause})")
    })
}

/// The inputs that have no initializer, with every size settled.
fn inputs(graph: &proto::Graph, sizes: &Sizes) -> Result<Vec<Value>> {
    let weights: FxHashSet<&str> = graph.initializers.iter().map(|tensor| tensor.name.as_str()).collect();
    let (mut settled, mut open, mut values) = (sizes.named.clone(), BTreeMap::new(), Vec::new());
    for proto::Declaration { name, kind } in graph.inputs.iter().filter(|input| !weights.contains(input.name.as_str()))
    {
        let mut declared = || {
            let Some(tensor) = kind.as_ref().and_then(|kind| kind.tensor.as_ref()) else {
                fail!(Unsupported, "an input that is not a dense tensor is not supported")
            };
            let Some(shape) = &tensor.shape else { fail!(Shape, "the model does not say how many axes it has") };
            let extents = shape.extents.iter().enumerate().map(|(axis, extent)| {
                if let Some(value @ 0..) = extent.value {
                    return value as u64;
                }
                let is_unnamed = ["", "?", "None"].contains(&extent.name.as_str());
                let size = if is_unnamed { format!("{name}.{axis}") } else { extent.name.clone() };
                if let Some(&given) = sizes.shapes.get(name).and_then(|shape| shape.get(axis)) {
                    settled.entry(size.clone()).or_insert(given);
                }
                let value = settled.get(&size).copied();
                *open.entry(size).or_default() |= value.is_none();
                value.unwrap_or(0)
            });
            Ok(Value::new(name, &extents.collect::<Vec<_>>(), data::dtype(tensor.dtype.into())?))
        };
        values.push(declared().map_err(|error| error.about("input", name))?);
    }
    if let Some(unknown) = sizes.named.keys().find(|name| !open.contains_key(*name)) {
        let hint = nearest(unknown, open.keys().map(String::as_str));
        fail!(Name, "the model's inputs have no size called {}{hint}", quoted(unknown));
    }
    let missing = open.iter().filter(|(_, missing): &(_, &bool)| **missing);
    let options: Vec<String> = missing.map(|(name, _)| format!("--dim {}=N", shell_word(name))).collect();
    if !options.is_empty() {
        fail!(Shape, "the model leaves sizes open; give them with {}", options.join(" "));
    }
    Ok(values)
}

fn shell_word(name: &str) -> String {
    if name.chars().all(|c| c.is_alphanumeric() || "._".contains(c)) { name.into() } else { quoted(name) }
}
