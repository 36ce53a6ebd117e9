//! Adds a pruner from outside, and measures what it saves and loses against timings recorded on an H200.
//!
//!     cargo run --example pruner

use superopt::{Candidate, Graph, Options, Pruner, Study};

/// A hunch: a ring of two stages cannot hide the latency of memory.
struct ShallowRings;

impl Pruner for ShallowRings {
    fn name(&self) -> &str {
        "shallow-rings"
    }

    fn discards(&self, candidate: &Candidate) -> bool {
        candidate.sizes().any(|(name, value)| name == "stages" && value <= 2)
    }
}

fn main() -> superopt::Result<()> {
    let graphs = [Graph::load("bench/workloads/paper/swiglu.json")?];
    let study = Study::new(&graphs, &Options::new().pruner(ShallowRings))
        .pruners(&["none", "only:shallow-rings", "all"])?
        .replay("bench/recordings/paper-h200.json")?;
    println!("{}", study.run("out/shallow-rings")?);
    Ok(())
}
