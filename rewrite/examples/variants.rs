//! Prints the variants of graph files: `cargo run -p superopt-rewrite --example variants -- GRAPH...`

use std::path::Path;
use superopt_graph::{load, lower};
use superopt_ir::{Numerics, normalise};
use superopt_rewrite::{builtin_rules, variants};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rules = builtin_rules();
    for path in std::env::args_os().skip(1) {
        let graph = load(Path::new(&path))?;
        let program = normalise(&lower(&graph, Numerics::Stable));
        for variant in variants(&program, &rules, Numerics::Stable) {
            superopt_verify::replay(&program, &variant.program, &variant.derivation, &rules)?;
            println!("# {}, {}\n{}", graph.name, variant.label, variant.program);
        }
    }
    Ok(())
}
