mod lowering;
mod onnx;
mod operators;
mod parsing;
mod tensors;
mod ties;

use superopt_graph::{Graph, parse};

/// A file with these inputs on line 1, these nodes from line 2, and the output `y`.
fn file(inputs: &str, nodes: &str) -> String {
    format!("{{inputs: [{inputs}],\nnodes: [{nodes}],\noutputs: ['y']}}")
}

fn graph(inputs: &str, nodes: &str) -> Graph {
    parse(file(inputs, nodes).as_bytes(), "test").unwrap()
}
