//! Fits the cost model's constants to recordings.
//!
//! A round makes the logarithm of each prediction linear in the logarithms of the constants, and descends on that.

use rayon::prelude::*;
use std::path::Path;
use superopt_ir::target::Target;
use superopt_search::{Rates, Samples, Settings};

/// The share of the error that all of a graph's candidates have in common which is forgiven, as it changes no rank.
const FORGIVEN: f64 = 0.6;
/// Errors count by their square below this, and by their size above.
const SMALL_ERROR: f64 = 0.05;
/// The weight of the favourites' regret beside the mean error, and the share within which a candidate is a favourite.
const REGRET_WEIGHT: f64 = 0.5;
const FAVOURED: f64 = 0.04;
/// What moving a constant costs, by the square of the factor's logarithm. It holds those that the data says little of.
const INERTIA: f64 = 0.0004;

/// The candidates of one graph in one recording.
pub struct Set {
    pub recording: String,
    pub graph: String,
    pub samples: Samples,
    weight: f64,
    pub judge: Judge,
}

/// The logarithms of measured times, and weights that favour the fast ones.
pub struct Judge {
    pub measured: Vec<f64>,
    weights: Vec<f64>,
}

fn least(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::INFINITY, f64::min)
}

impl Judge {
    fn new(times: &[f64]) -> Judge {
        let total: f64 = times.iter().map(|us| us.recip()).sum();
        let weights = times.iter().map(|us| us.recip() / total).collect();
        Judge { measured: times.iter().map(|us| us.ln()).collect(), weights }
    }

    /// The mean error, and the expected regret of drawing a favourite.
    fn loss(&self, predicted: &[f64]) -> f64 {
        let all = || predicted.iter().zip(&self.measured).zip(&self.weights);
        let common = FORGIVEN * all().map(|((own, measured), weight)| weight * (own - measured)).sum::<f64>();
        let (lowest, best) = (least(predicted), least(&self.measured));
        let (mut error, mut regret, mut chances) = (0.0, 0.0, 0.0);
        for ((own, measured), weight) in all() {
            error += weight * ((own - measured - common).powi(2) + SMALL_ERROR.powi(2)).sqrt();
            let chance = ((lowest - own) / FAVOURED).exp();
            regret += chance * (measured - best);
            chances += chance;
        }
        error + REGRET_WEIGHT * regret / chances
    }

    /// That of the fastest among the `count` best predictions.
    pub fn regret(&self, predicted: &[f64], count: usize) -> f64 {
        let mut ranked = Vec::from_iter(predicted.iter().zip(&self.measured));
        ranked.sort_by(|a, b| a.0.total_cmp(b.0));
        let favourites = Vec::from_iter(ranked.into_iter().take(count).map(|(_, &measured)| measured));
        (least(&favourites) - least(&self.measured)).exp_m1()
    }
}

impl Set {
    pub fn predict(&self, rates: &Rates) -> Vec<f64> {
        self.samples.predict(rates).into_iter().map(f64::ln).collect()
    }
}

/// The present constants, each multiplied by the exponential of its move.
fn moved(moves: &[f64]) -> Rates {
    let mut rates = Rates::FITTED;
    rates.each().into_iter().zip(moves).for_each(|((_, value, _), by)| *value *= by.exp());
    rates
}

fn squares(moves: impl Iterator<Item = f64>) -> f64 {
    moves.map(|by| by * by).sum()
}

/// A change to one kernel of many shows little in their total, so graphs count by their kernels.
fn loss(sets: &[&Set], predicted: &[Vec<f64>], moves: &[f64]) -> f64 {
    let total: f64 = sets.iter().zip(predicted).map(|(set, own)| set.weight * set.judge.loss(own)).sum();
    total / sets.iter().map(|set| set.weight).sum::<f64>() + INERTIA * squares(moves.iter().copied())
}

pub fn fit(sets: &[&Set], rounds: usize) -> Rates {
    const NUDGE: f64 = 0.05;
    let predict = |moves: &[f64]| sets.par_iter().map(|set| set.predict(&moved(moves))).collect::<Vec<_>>();
    let limits = Vec::from_iter(moved(&[]).each().into_iter().map(|(_, value, most)| (most / *value).ln()));
    let with = |moves: &[f64], at: usize, by: f64| [&moves[..at], &[moves[at] + by], &moves[at + 1..]].concat();
    let (mut start, mut caution) = (vec![0.0; limits.len()], 0.004);
    for round in 1..=rounds {
        let base = predict(&start);
        let before = loss(sets, &base, &start);
        eprintln!("round {round}: the loss is {before:.4}");
        let nudged = Vec::from_iter((0..start.len()).map(|at| predict(&with(&start, at, -NUDGE))));
        let (mut moves, mut predicted, mut lowest) = (start.clone(), base.clone(), before);
        for step in [0.2, 0.1, 0.1, 0.05, 0.05, 0.05, 0.02, 0.02] {
            for (at, by) in (0..start.len()).flat_map(|at| [(at, step), (at, -step)]) {
                let (tried, mut guess) = (with(&moves, at, by), predicted.clone());
                for ((guess, base), nudged) in guess.iter_mut().zip(&base).zip(&nudged[at]) {
                    let slopes = base.iter().zip(nudged).map(|(base, nudged)| (base - nudged) / NUDGE);
                    guess.iter_mut().zip(slopes).for_each(|(own, slope)| *own += by * slope);
                }
                let own = loss(sets, &guess, &tried) + caution * squares(tried.iter().zip(&start).map(|(a, b)| a - b));
                if own < lowest && tried[at] <= limits[at] {
                    (moves, predicted, lowest) = (tried, guess, own);
                }
            }
        }
        if loss(sets, &predict(&moves), &moves) < before {
            (start, caution) = (moves, caution * 0.7);
        } else {
            caution *= 4.0;
        }
    }
    moved(&start)
}

pub fn load(path: &Path) -> Result<Vec<Set>, Box<dyn std::error::Error>> {
    let recording = crate::recording::parse(&std::fs::read(path)?)?;
    let target = Target { is_checked: true, ..recording.card.target().ok_or("it describes no possible GPU")? };
    let settings = Settings { numerics: recording.numerics, ..Settings::new(target) };
    let mut sets = Vec::new();
    for section in &recording.sections {
        let graph = superopt_graph::parse(section.graph.to_string().as_bytes(), "graph")?;
        let samples = Samples::new(&graph, section, &settings);
        let recording = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let graph = section.graph["name"].as_str().unwrap_or_default().to_owned();
        sets.push(Set { recording, graph, weight: samples.kernels_each(), judge: Judge::new(&samples.times), samples });
    }
    sets.retain(|set| !set.samples.times.is_empty());
    Ok(sets)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fit_moves_towards_the_constants_that_made_the_times() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../bench/recordings/tuning/mixed-h200.json");
        let mut set = load(Path::new(path)).unwrap().into_iter().find(|set| set.graph == "gqa").unwrap();
        let slow = Rates { ring_cycles: 8.0 * Rates::FITTED.ring_cycles, merge_kernel_us: 3.0, ..Rates::FITTED };
        set.judge = Judge::new(&set.samples.predict(&slow));
        let error = |rates: &Rates| squares(set.predict(rates).iter().zip(&set.judge.measured).map(|(a, b)| a - b));
        assert!(error(&fit(&[&set], 6)) < 0.05 * error(&Rates::FITTED));
    }
}
