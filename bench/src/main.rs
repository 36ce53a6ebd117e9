//! Commands that test superopt itself. `data-flow.md`, `finding-bugs.md` and `cost-model.md` in `docs` describe them.

mod equiv;
mod fit;
mod flow;
mod fuzz;
mod instances;
mod mutate;
mod shrink;

use clap::Parser;
use std::process::ExitCode;

#[derive(Parser)]
enum Command {
    /// Prove the data flow and the arithmetic of each graph's kernels, and time that
    Flow(flow::Options),
    /// Plant faults in rules, families and thread programs, and print which layers catch them
    Mutate(mutate::Options),
    /// Run instances of random graphs against the f64 interpreter, and shrink what fails
    Fuzz(fuzz::Options),
    /// Hold the prover of `superopt equiv` to the f64 interpreter, on random pairs of graphs
    FuzzEquiv(equiv::Options),
    /// Fit the cost model's constants to recordings, and print its errors and regrets
    Fit(fit::Options),
}

/// Whether all went well, or why the command could not run.
type Outcome = Result<bool, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Flow(options) => flow::run(&options),
        Command::Mutate(options) => mutate::run(&options),
        Command::Fuzz(options) => fuzz::run(&options),
        Command::FuzzEquiv(options) => equiv::run(&options),
        Command::Fit(options) => fit::run(&options),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::from(2)
        },
        |is_well| ExitCode::from(u8::from(!is_well)),
    )
}
