//! The fuzzer of `equiv`: what its prover calls equal must be equal in the f64 interpreter.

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
use superopt_graph::array::Array;
use superopt_graph::dtype::Kind;
use superopt_graph::graph::Value;
use superopt_graph::scalar::Scalar;
use superopt_graph::{Graph, Precision, interpret};
use superopt_verify::{Prover, proves_equal};

const DRAWS: u64 = 16;
/// Far above what rounding does to the guarded graphs.
const TOLERANCE: f64 = 1e-4;

#[derive(clap::Args)]
pub struct Options {
    /// How many random pairs of graphs
    #[arg(long, default_value_t = 10_000)]
    pairs: u64,
    /// The seed of the first pair; each further one takes the next
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Z3 takes most of the time, so it is asked only for every Nth seed
    #[arg(long, value_name = "N", default_value_t = 32)]
    z3_every: u64,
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
        let (pair, prover) = (pairs::random(seed), prover(seed, options.z3_every));
        let verdict = judge(&pair, seed, |a, b| proves_equal(a, b, prover).expect("the graphs are comparable"));
        if let Verdict::Problem(problem) = &verdict {
            println!("seed {seed}: {problem}\n  {}\n  {}", pair[0], pair[1]);
            for (side, formula) in ["a", "b"].into_iter().zip(&pair) {
                let (path, text) =
                    (options.out.join(format!("seed_{seed}_{side}.json")), graphs::plain(formula).to_json());
                let written = std::fs::create_dir_all(&options.out).and_then(|()| std::fs::write(&path, text));
                written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
            }
        }
        Ok::<Verdict, String>(verdict)
    };
    let verdicts = (0..options.pairs).into_par_iter().map(try_number).collect::<Result<Vec<_>, _>>()?;
    let [open, confirmed, undefined] = [Verdict::NotProved, Verdict::Confirmed, Verdict::Undefined]
        .map(|wanted| verdicts.iter().filter(|verdict| **verdict == wanted).count());
    let problems = verdicts.len() - open - confirmed - undefined;
    println!(
        "{} pairs: {problems} problems; {confirmed} proofs confirmed; {undefined} more were never defined; {open} not proved",
        verdicts.len()
    );
    Ok(problems == 0)
}

fn prover(seed: u64, z3_every: u64) -> Prover {
    if seed.is_multiple_of(z3_every) { Prover::WithZ3 } else { Prover::NormalForm }
}

fn judge(pair: &[Formula; 2], seed: u64, proves: impl Fn(&Graph, &Graph) -> bool) -> Verdict {
    let verdict = || match proves(&graphs::plain(&pair[0]), &graphs::plain(&pair[1])) {
        true => compare(pair, seed),
        false => Verdict::NotProved,
    };
    survive(verdict).unwrap_or_else(|panic| Verdict::Problem(format!("panic: {panic}")))
}

fn compare(pair: &[Formula; 2], seed: u64) -> Verdict {
    let (graphs, rng) = (pair.each_ref().map(|formula| graphs::guarded(formula, DRAWS)), &mut Rng::with_seed(seed));
    let inputs: Vec<Array> = graphs[0].input_values().map(|input| drawn(input, rng)).collect();
    let [a, b] = graphs.map(|graph| interpret(&graph, &inputs, Precision::Exact).expect("the inputs fit"));
    let mut verdict = Verdict::Undefined;
    for draw in Vec::from_iter(0..a[0].len()).chunks((SIDE * SIDE) as usize) {
        if a[1..].iter().chain(&b[1..]).any(|doubt| draw.iter().any(|&at| doubt.get(at) == Scalar::Bool(true))) {
            continue;
        }
        for [x, y] in draw.iter().map(|&at| [&a, &b].map(|outputs| outputs[0].get(at).to_f64())) {
            if x == y || (x - y).abs() < TOLERANCE * (1.0 + x.abs().min(y.abs())) {
                verdict = Verdict::Confirmed;
            } else if !x.is_nan() && !y.is_nan() {
                return Verdict::Problem(format!("proved equal, but an element is {x} in one and {y} in the other"));
            }
        }
    }
    verdict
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
        for seed in 0..600 {
            let pair = pairs::random(seed);
            let verdict = judge(&pair, seed, |a, b| proves_equal(a, b, prover(seed, 50)).unwrap());
            assert!(!matches!(verdict, Verdict::Problem(_)), "seed {seed}: {verdict:?}\n{}\n{}", pair[0], pair[1]);
            confirmed += usize::from(verdict == Verdict::Confirmed);
        }
        assert!(confirmed > 120, "{confirmed}");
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
