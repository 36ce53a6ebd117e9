//! Optimizes a graph, runs it on the GPU or else in the emulator, and compares with the graph as written.
//!
//!     cargo run --example optimize

use superopt::{ErrorKind, Graph, Options};

const GRAPH: &str = r#"{
  "name": "norm_then_project",
  "inputs": [
    {"name": "x", "shape": [4, 128], "dtype": "bf16"},
    {"name": "w", "shape": [64, 128], "dtype": "bf16", "constant": true, "sample": {"std": 0.1}}
  ],
  "nodes": [
    {"name": "normed", "op": "rms_norm", "inputs": ["x"]},
    {"name": "y", "op": "linear", "inputs": ["normed", "w"]}
  ],
  "outputs": ["y"]
}"#;

fn main() -> superopt::Result<()> {
    let graph: Graph = GRAPH.parse()?;
    let optimized = superopt::optimize(&graph, &Options::new())?;
    println!("{optimized}");

    let inputs = graph.sample(0)?;
    let outputs = match optimized.load(0) {
        Err(error) if error.kind() == ErrorKind::Unavailable => optimized.emulate(&inputs)?,
        executable => executable?.run(&inputs)?,
    };
    let pairs = outputs[0].values().into_iter().zip(graph.evaluate(&inputs)?[0].values());
    println!("largest difference: {:.4}", pairs.map(|(got, wanted)| (got - wanted).abs()).fold(0.0, f64::max));
    Ok(())
}
