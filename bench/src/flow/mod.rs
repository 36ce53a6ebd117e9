//! The data-flow proof of whole graphs, timed.

#[cfg(test)]
mod tests;

use crate::Outcome;
use crate::instances::{ARCHES, describe, instances};
use std::path::PathBuf;
use std::time::Instant;
use superopt_codegen::generate::generate;
use superopt_ir::target::Target;
use superopt_search::Settings;
use superopt_verify::{Verdict, data_flow};

#[derive(clap::Args)]
pub struct Options {
    #[arg(required = true)]
    graphs: Vec<PathBuf>,
    /// Random instances to prove besides the cost model's winner
    #[arg(long, default_value_t = 0)]
    samples: usize,
}

pub fn run(options: &Options) -> Outcome {
    let mut all_proved = true;
    println!("| graph | target | instance | seconds | answer |\n|---|---|---|---|---|");
    for path in &options.graphs {
        let graph = superopt_graph::load(path)?;
        for arch in ARCHES {
            let settings = Settings::new(Target::typical(arch));
            let (winner, samples) = instances(&graph, &settings, options.samples, |_| true);
            for (role, recipe) in
                [("winner", &winner.recipe)].into_iter().chain(samples.iter().map(|own| ("sample", own)))
            {
                let Ok(plan) = generate(recipe, &settings.target) else { continue };
                let start = Instant::now();
                let verdict = data_flow(&plan);
                println!("| {} | {arch} | {role} | {:.2} | {verdict} |", graph.name, start.elapsed().as_secs_f64());
                if verdict != Verdict::Proved {
                    eprintln!("{}", describe(recipe).join("\n"));
                    all_proved = false;
                }
            }
        }
    }
    Ok(all_proved)
}
