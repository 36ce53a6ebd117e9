//! `superopt equiv`: whether two graphs are equal.

use super::{DONE, FAILED, UNDECIDED, say};
use crate::{Error, Graph, Result};
use std::path::PathBuf;
use superopt_graph::tensor_file;
use superopt_verify::{Counterexample, Equivalence, equivalence};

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
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    crate::optimize::require_z3()?;
    let (a, b) = (Graph::load(&arguments.a)?, Graph::load(&arguments.b)?);
    match equivalence(&a.inner, &b.inner, arguments.seed).map_err(Error::from_graph)? {
        Equivalence::Proved => say("proved: the graphs are equal over the reals, wherever both are defined").map(|()| DONE),
        Equivalence::Undecided(tried) => say(format_args!("undecided: {tried}")).map(|()| UNDECIDED),
        Equivalence::Refuted(Counterexample { inputs, arrays, output, element, values: [x, y] }) => {
            let (name, first, second) = (&a.outputs()[output].name, arguments.a.display(), arguments.b.display());
            say(format_args!("refuted: output {name:?} at {element:?} is {} in {first} and {} in {second}", shown(x), shown(y)))?;
            let path = arguments.output.clone().unwrap_or_else(unused_name);
            tensor_file::write(&path, &inputs, &arrays).map_err(Error::from_graph)?;
            say(format_args!("wrote the inputs to {}", path.display())).map(|()| FAILED)
        }
    }
}

/// With the digits of an f32, unless it is an integer that needs more.
fn shown(value: f64) -> String {
    if f64::from(value as f32) == value { (value as f32).to_string() } else { value.to_string() }
}

fn unused_name() -> PathBuf {
    let numbers = std::iter::once(String::new()).chain((2u64..).map(|number| format!("-{number}")));
    let mut names = numbers.map(|number| PathBuf::from(format!("counterexample{number}.safetensors")));
    names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default()
}
