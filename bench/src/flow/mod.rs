//! The proof of whole graphs' kernels, timed.

#[cfg(test)]
mod tests;

use crate::Outcome;
use crate::instances::{ARCHES, describe, instances, prove_kernels};
use std::path::PathBuf;
use std::time::Instant;
use superopt_codegen::generate::generate;
use superopt_ir::target::Target;
use superopt_search::Settings;
use superopt_verify::Proof;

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
                let proof = prove_kernels(Proof::default(), recipe, &settings.target, &plan);
                let gap =
                    proof.map_or_else(|fault| Some(format!("refuted: {fault}")), |own| own.not_proved.first().cloned());
                let verdict = gap.as_deref().unwrap_or("proved");
                println!("| {} | {arch} | {role} | {:.2} | {verdict} |", graph.name, start.elapsed().as_secs_f64());
                if gap.is_some() {
                    eprintln!("{}", describe(recipe).join("\n"));
                    all_proved = false;
                }
            }
        }
    }
    Ok(all_proved)
}
