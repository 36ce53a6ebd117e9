//! The command that fits the cost model's constants, judges them, and writes them into the source.

use crate::Outcome;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use superopt_lab::fit::{Set, fit, load};
use superopt_search::Rates;

#[derive(clap::Args)]
pub struct Options {
    #[arg(required = true)]
    recordings: Vec<PathBuf>,
    /// With none, the present constants are only judged
    #[arg(long, default_value_t = 8)]
    rounds: usize,
    /// Put the constants into this file, which is search/src/cost/rates.rs
    #[arg(long)]
    write: Option<PathBuf>,
    /// Leave the graphs with these names out of the fit, and only judge them
    #[arg(long, value_delimiter = ',')]
    hold_out: Vec<String>,
    /// List every candidate in this file, with its measured and predicted time
    #[arg(long)]
    list: Option<PathBuf>,
}

/// The source with each `name = value` replaced, to three digits.
fn rewritten(source: &str, mut rates: Rates) -> Result<String, String> {
    let mut source = source.to_owned();
    for (name, value, _) in rates.each() {
        let head = format!("    {name} = ");
        let start = source.find(&head).ok_or(format!("it does not set {name}"))? + head.len();
        let length = source[start..].find([' ', ';']).unwrap_or_default();
        let rounded: f64 = format!("{value:.2e}").parse().expect("a number parses");
        source.replace_range(start..start + length, &format!("{rounded:?}"));
    }
    Ok(source)
}

fn report(sets: &[Set], rates: &Rates) {
    println!("{:44} candidates    error    top 1   top 10   top 30", "");
    let line = |name: &str, count: usize, shares: [f64; 4]| {
        println!("{name:44} {count:10}{}", shares.map(|share| format!("{:8.1}%", 100.0 * share)).concat());
    };
    for sets in sets.chunk_by(|a, b| a.recording == b.recording) {
        let mut means = [0.0; 4];
        for set in sets {
            let (predicted, judge) = (set.predict(rates), &set.judge);
            let errors = predicted.iter().zip(&judge.measured).map(|(own, measured)| (own - measured).abs());
            let regret = |count| judge.regret(&predicted, count);
            let shares = [errors.sum::<f64>() / predicted.len() as f64, regret(1), regret(10), regret(30)];
            means.iter_mut().zip(shares).for_each(|(mean, share)| *mean += share / sets.len() as f64);
            line(&format!("  {}", set.graph), predicted.len(), shares);
        }
        line(&format!("{}, mean", sets[0].recording), sets.iter().map(|set| set.samples.times.len()).sum(), means);
    }
}

pub fn run(options: &Options) -> Outcome {
    let within = |path: &Path, error: &dyn std::fmt::Display| format!("{}: {error}", path.display());
    let mut sets = Vec::new();
    for path in &options.recordings {
        sets.extend(load(path).map_err(|error| within(path, &error))?);
    }
    if let Some(name) = options.hold_out.iter().find(|&name| sets.iter().all(|set| set.graph != *name)) {
        return Err(format!("no recording has a graph called {name}").into());
    }
    let fitted = Vec::from_iter(sets.iter().filter(|set| !options.hold_out.contains(&set.graph)));
    if fitted.is_empty() {
        return Err("there is no candidate to fit to".into());
    }
    let rates = fit(&fitted, options.rounds);
    report(&sets, &rates);
    if let Some(path) = &options.list {
        let mut list = String::new();
        for Set { recording, graph, samples, .. } in &sets {
            for (at, (us, predicted)) in samples.times.iter().zip(samples.predict(&rates)).enumerate() {
                writeln!(list, "{recording}\t{graph}\t{us}\t{predicted:.3}\t{}", samples.describe(at))?;
            }
        }
        std::fs::write(path, list).map_err(|error| within(path, &error))?;
    }
    if let Some(path) = &options.write {
        let source = std::fs::read_to_string(path).map_err(|error| within(path, &error))?;
        let source = rewritten(&source, rates).map_err(|error| within(path, &error))?;
        std::fs::write(path, source).map_err(|error| within(path, &error))?;
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = include_str!("../../search/src/cost/rates.rs");

    #[test]
    fn only_the_numbers_of_the_source_are_rewritten() {
        assert_eq!(rewritten(SOURCE, Rates::FITTED).unwrap(), SOURCE);
        let changed = rewritten(SOURCE, Rates { hit_share: 0.123_456, ..Rates::FITTED }).unwrap();
        let lines = changed.lines().zip(SOURCE.lines()).filter(|(new, old)| new != old).map(|(new, _)| new);
        assert_eq!(Vec::from_iter(lines), ["    hit_share = 0.123 at most 1.0;"]);
        assert!(rewritten("fn main() {}", Rates::FITTED).is_err());
    }
}
