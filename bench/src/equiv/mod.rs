//! The fuzzer of `equiv`: what its prover calls equal must be equal in the f64 interpreter.

mod crowd;
mod formula;
mod graphs;
mod operators;
mod pairs;

use crate::Outcome;
use crate::instances::survive;
use fastrand::Rng;
use formula::Formula;
use operators::SIDE;
use rayon::prelude::*;
use std::path::PathBuf;
use superopt_graph::graph::Value;
use superopt_graph::{Graph, Precision, interpret};
use superopt_ir::array::Array;
use superopt_ir::dtype::Kind;
use superopt_ir::scalar::Scalar;
use superopt_verify::{Prover, proves_equal};

const MUTATED_PAIRS: usize = 40;
const DRAWS: u64 = 16;
/// Far above what rounding does to the guarded graphs.
const TOLERANCE: f64 = 1e-4;

#[derive(clap::Args)]
pub struct Options {
    /// How many rounds, each of 40 mutated pairs of graphs and one crowd
    #[arg(long, default_value_t = 100)]
    rounds: u64,
    /// The seed of the first round; each further one takes the next
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Where pairs with a problem are written
    #[arg(long, short, default_value = "out/fuzz-equiv")]
    out: PathBuf,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    NotProved,
    /// Proved, and equal in some elements at which both are defined.
    Confirmed,
    /// Proved, but no element was defined in both.
    Undefined,
    /// A false proof or a panic.
    Problem(String),
}

pub fn run(options: &Options) -> Outcome {
    let try_number = |number: u64| {
        let seed = options.seed.wrapping_add(number);
        let judged = round(seed);
        for (position, (pair, verdict)) in judged.iter().enumerate() {
            let Verdict::Problem(problem) = verdict else { continue };
            println!("seed {seed}, pair {position}: {problem}\n  {}\n  {}", pair[0], pair[1]);
            for (side, formula) in ["a", "b"].into_iter().zip(pair.chunks(1)) {
                let path = options.out.join(format!("seed_{seed}_{position}_{side}.json"));
                std::fs::create_dir_all(&options.out)
                    .and_then(|()| std::fs::write(&path, graphs::plain(formula).to_json()))
                    .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
            }
        }
        Ok::<Vec<Verdict>, String>(judged.into_iter().map(|(_, verdict)| verdict).collect())
    };
    let rounds = (0..options.rounds).into_par_iter().map(try_number).collect::<Result<Vec<_>, _>>()?;
    let verdicts: Vec<Verdict> = rounds.into_iter().flatten().collect();
    let [open, confirmed, undefined] = [Verdict::NotProved, Verdict::Confirmed, Verdict::Undefined]
        .map(|wanted| verdicts.iter().filter(|verdict| **verdict == wanted).count());
    let problems = verdicts.len() - open - confirmed - undefined;
    println!(
        "{} pairs: {problems} problems; {confirmed} proofs confirmed; {undefined} more were never defined; {open} not proved",
        verdicts.len()
    );
    Ok(problems == 0)
}

/// Z3 takes far longer than all else, so it is asked about the first pair only.
fn round(seed: u64) -> Vec<([Formula; 2], Verdict)> {
    let rng = &mut Rng::with_seed(seed);
    let pairs = (0..MUTATED_PAIRS).map(|_| pairs::random(rng)).chain(crowd::suspects(seed));
    let judged = pairs.enumerate().map(|(position, pair)| {
        let prover = if position == 0 { Prover::WithZ3 } else { Prover::NormalForm };
        let verdict = judge(&pair, seed, |a, b| proves_equal(a, b, prover).expect("the graphs are comparable"));
        (pair, verdict)
    });
    judged.collect()
}

fn judge(pair: &[Formula; 2], seed: u64, proves: impl Fn(&Graph, &Graph) -> bool) -> Verdict {
    let verdict = || match proves(&graphs::plain(&pair[..1]), &graphs::plain(&pair[1..])) {
        true => compare(pair, seed),
        false => Verdict::NotProved,
    };
    survive(verdict).unwrap_or_else(|panic| Verdict::Problem(format!("panic: {panic}")))
}

fn compare(pair: &[Formula; 2], seed: u64) -> Verdict {
    let [a, b] = pair.each_ref().map(|formula| evaluated(&graphs::guarded(formula, DRAWS), seed));
    let mut verdict = Verdict::Undefined;
    for draw in Vec::from_iter(0..a[0].len()).chunks((SIDE * SIDE) as usize) {
        if a[1..].iter().chain(&b[1..]).any(|doubt| draw.iter().any(|&at| doubt.get(at) == Scalar::Bool(true))) {
            continue;
        }
        for [x, y] in draw.iter().map(|&at| [&a, &b].map(|outputs| outputs[0].get(at).to_f64())) {
            match agree(x, y) {
                Some(true) => verdict = Verdict::Confirmed,
                Some(false) => return Verdict::Problem(format!("proved equal, but an element is {x} and {y}")),
                None => {}
            }
        }
    }
    verdict
}

/// Nothing if either is undefined.
fn agree(x: f64, y: f64) -> Option<bool> {
    (!x.is_nan() && !y.is_nan()).then(|| x == y || (x - y).abs() < TOLERANCE * (1.0 + x.abs().min(y.abs())))
}

/// All graphs have the same inputs, so a seed gives them the same values.
fn evaluated(graph: &Graph, seed: u64) -> Vec<Array> {
    let rng = &mut Rng::with_seed(seed);
    let inputs: Vec<Array> = graph.input_values().map(|input| drawn(input, rng)).collect();
    interpret(graph, &inputs, Precision::Exact).expect("the inputs fit")
}

/// Each draw has a style: mixed signs, zeros and ties, all positive or true, or all negative or false.
fn drawn(input: &Value, rng: &mut Rng) -> Array {
    let mut values = Vec::new();
    for _ in 0..DRAWS {
        let style = rng.usize(..6);
        values.extend((0..input.elements() / DRAWS).map(|_| match (input.dtype.kind(), style) {
            (Kind::Real, 0 | 1) => Scalar::Int(rng.i64(-2..=2)),
            (Kind::Real, 2 | 3) => Scalar::real(rng.f64() * 6.0 - 3.0),
            (Kind::Real, _) => Scalar::real(rng.f64() * if style == 4 { 3.0 } else { -3.0 }),
            (Kind::Bool, _) => Scalar::Bool(if style < 4 { rng.bool() } else { style == 4 }),
            (Kind::Int, _) => Scalar::Int(if style < 4 { rng.i64(-5..=5) } else { rng.i64(-70_000..70_000) }),
        }));
    }
    Array::from_values(input.shape.clone(), input.dtype, values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_prover_calls_equal_is_equal() {
        let mut confirmed = 0;
        for ([a, b], verdict) in (0..8).flat_map(round) {
            assert!(!matches!(verdict, Verdict::Problem(_)), "{verdict:?}\n{a}\n{b}");
            confirmed += usize::from(verdict == Verdict::Confirmed);
        }
        assert!(confirmed > 80, "{confirmed}");
    }

    #[test]
    fn a_false_proof_is_found_and_an_undefined_value_is_not_one() {
        let believed = |a, b| judge(&[a, b].map(Formula::parse), 0, |_, _| true);
        assert!(matches!(believed("(exp (maximum x -inf))", "0"), Verdict::Problem(_)));
        assert!(matches!(believed("(indicator (le x y))", "(indicator (lt x y))"), Verdict::Problem(_)));
        assert!(matches!(believed("(mask m x)", "x"), Verdict::Problem(_)));
        assert_eq!(believed("(indicator (positive (div x x)))", "1"), Verdict::Confirmed);
        assert_eq!(believed("(exp (neg (recip (sub x x))))", "1"), Verdict::Undefined);
    }
}
