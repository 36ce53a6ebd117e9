//! `superopt equiv`: whether two graphs are equal.

use super::dims::DimArguments;
use super::{DONE, FAILED, UNDECIDED, say};
use crate::{Error, ErrorKind, Graph, Result};
use std::path::PathBuf;
use superopt_graph::tensor_file;
use superopt_verify::{Counterexample, Equivalence, Prover, equivalence, proves_equal};

/// Run-time sizes are tried one by one, if they have at most this many values together.
const MOST_SIZES: usize = 256;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A graph file or ONNX model
    a: PathBuf,
    /// Another, with inputs of the same names and outputs in the same order
    b: PathBuf,
    /// The safetensors file for inputs on which they differ [default: a new counterexample.safetensors]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Seeds the inputs that are tried
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    dims: DimArguments,
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    crate::optimize::require_z3()?;
    let (a, b) = (arguments.dims.load(&arguments.a)?, arguments.dims.load(&arguments.b)?);
    check_comparable(&a, &b)?;
    let (all_sizes, is_every_size) = sizes(&a);
    let mut doubt =
        (!is_every_size).then(|| "only the least and greatest run-time sizes were proved; --dim gives one".into());
    for (position, sizes) in all_sizes.iter().enumerate() {
        let at: String = a.dims().iter().zip(sizes).map(|(dim, size)| format!("at {}={size}, ", dim.name)).collect();
        let (first, second) = (a.at(sizes)?, b.at(sizes)?);
        // Evaluating both graphs at every size would take far longer than the proofs.
        let is_between = position > 0 && position + 1 < all_sizes.len();
        if is_between && proves_equal(&first.inner, &second.inner, Prover::WithZ3).map_err(Error::from_graph)? {
            continue;
        }
        match equivalence(&first.inner, &second.inner, arguments.seed).map_err(Error::from_graph)? {
            Equivalence::Proved => {}
            Equivalence::Refuted(found) => return refuted(arguments, &a, &at, found),
            Equivalence::Undecided(tried) => {
                doubt = Some(at + &tried);
                break;
            }
        }
    }
    match doubt {
        None => say("proved: the graphs are equal over the reals, wherever both are defined").map(|()| DONE),
        Some(doubt) => say(format_args!("undecided: {doubt}")).map(|()| UNDECIDED),
    }
}

fn check_comparable(a: &Graph, b: &Graph) -> Result<()> {
    let differs = |name: &&String| a.weight(name).zip(b.weight(name)).is_some_and(|(x, y)| x != y);
    let cause = match a.inner.input_values().map(|value| &value.name).find(differs) {
        Some(name) => {
            format!("the models give the weight {name:?} different values, and weights are compared as inputs")
        }
        None if a.dims() != b.dims() => "the graphs have different run-time sizes; --dim gives each a value".into(),
        None => return Ok(()),
    };
    Err(Error::new(ErrorKind::Invalid, cause))
}

/// The values of the graph's dims to try, and whether those are all.
fn sizes(graph: &Graph) -> (Vec<Vec<u64>>, bool) {
    let dims = graph.dims();
    if dims.iter().fold(1u64, |count, dim| count.saturating_mul(dim.max - dim.min + 1)) > MOST_SIZES as u64 {
        return (vec![dims.iter().map(|dim| dim.min).collect(), dims.iter().map(|dim| dim.max).collect()], false);
    }
    let extended = |starts: Vec<Vec<u64>>, dim: &crate::Dim| {
        starts.iter().flat_map(|start| (dim.min..=dim.max).map(|size| [&start[..], &[size]].concat())).collect()
    };
    (dims.iter().fold(vec![Vec::new()], extended), true)
}

fn refuted(arguments: &Arguments, graph: &Graph, at: &str, found: Counterexample) -> Result<u8> {
    let Counterexample { inputs, arrays, output, element, values } = found;
    // With the digits of an f32, unless it is an integer that needs more.
    let [x, y] = values.map(|x| if f64::from(x as f32) == x { format!("{:?}", x as f32) } else { x.to_string() });
    let (name, first, second) = (&graph.outputs()[output].name, arguments.a.display(), arguments.b.display());
    say(format_args!("refuted: {at}element {element:?} of output {name:?} is {x} in {first} and {y} in {second}"))?;
    let path = arguments.output.clone().unwrap_or_else(unused_name);
    tensor_file::write(&path, &inputs, &arrays).map_err(Error::from_graph)?;
    say(format_args!("wrote the inputs to {}", path.display())).map(|()| FAILED)
}

fn unused_name() -> PathBuf {
    let numbers = std::iter::once(String::new()).chain((2u64..).map(|number| format!("-{number}")));
    let mut names = numbers.map(|number| PathBuf::from(format!("counterexample{number}.safetensors")));
    names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default()
}
