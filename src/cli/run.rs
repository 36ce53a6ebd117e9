//! `superopt run`: a graph on tensors from a file.

use super::dims::DimArguments;
use super::search::SearchArguments;
use super::{DONE, note, say};
use crate::{Error, Graph, Optimized, Result, Tensor};
use std::path::PathBuf;
use superopt_graph::tensor_file::{self, TensorFile};
use superopt_runtime::{Device, Nvrtc};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The graph file or ONNX model to run
    graph: PathBuf,
    /// A safetensors file with the inputs, keyed by name
    #[arg(long, value_name = "FILE")]
    inputs: PathBuf,
    /// The safetensors file to write
    #[arg(long, value_name = "FILE")]
    outputs: PathBuf,
    /// What computes the outputs
    #[arg(long, default_value = "gpu")]
    on: Engine,
    #[command(flatten)]
    dims: DimArguments,
    #[command(flatten)]
    search: SearchArguments,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Engine {
    /// The optimized kernels, on the GPU
    Gpu,
    /// The optimized kernels, on the CPU
    Emulator,
    /// The graph as written, on the CPU
    Reference,
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    let file = TensorFile::open(&arguments.inputs).map_err(Error::from_graph)?;
    let (graph, dims) = arguments.dims.load_for(&arguments.graph, &file)?;
    let sized = graph.at(&dims)?;
    let inputs = inputs(&sized, &file)?;
    let optimize = || -> Result<Optimized> {
        let optimized = arguments.search.optimize(&graph)?;
        note(&optimized);
        if arguments.search.json {
            say(optimized.report_json().trim_end())?;
        }
        Ok(optimized)
    };
    let outputs = match arguments.on {
        Engine::Reference => sized.evaluate(&inputs)?,
        Engine::Emulator => optimize()?.emulate_at(&dims, &inputs)?,
        Engine::Gpu => {
            let missing =
                |cause| Error::new(crate::ErrorKind::Unavailable, format!("{cause}; `--on emulator` needs none"));
            Device::open(0).and_then(|_| Nvrtc::get()).map_err(missing)?;
            optimize()?.load(0)?.run_at(&dims, &inputs)?
        }
    };
    let arrays = outputs.iter().map(Tensor::array);
    tensor_file::write(&arguments.outputs, graph.inner.output_values(), arrays).map_err(Error::from_graph)?;
    Ok(DONE)
}

/// The graph's weights, and its other inputs from the file.
fn inputs(graph: &Graph, file: &TensorFile) -> Result<Vec<Tensor>> {
    let wanted = graph.inner.input_values().filter(|value| graph.weight(&value.name).is_none());
    let mut given = file.arrays(wanted).map_err(Error::from_graph)?.into_iter().map(Tensor::new);
    Ok(graph
        .inner
        .input_values()
        .filter_map(|value| graph.weight(&value.name).cloned().or_else(|| given.next()))
        .collect())
}
