//! Prints graph files in index algebra: `cargo run -p superopt-graph --example lower -- GRAPH...`

use std::path::Path;
use std::process::ExitCode;
use superopt_graph::{load, lower};
use superopt_ir::{Numerics, normalise};

fn main() -> ExitCode {
    for path in std::env::args_os().skip(1) {
        match load(Path::new(&path)) {
            Ok(graph) => println!("{}", normalise(&lower(&graph, Numerics::Stable))),
            Err(error) => {
                eprintln!("{error}");
                return ExitCode::from(2);
            }
        }
    }
    ExitCode::SUCCESS
}
