//! Pairs that the prover itself picks from a crowd of small formulas. No law need foresee what it makes of one.

use super::formula::Formula;
use super::operators::{OPERATORS, Operator};
use super::{DRAWS, agree, evaluated, graphs};
use fastrand::Rng;
use superopt_verify::alike_outputs;

const TRIES: usize = 400;
const LARGEST_FORMULA: usize = 10;
/// An operator is in a crowd's vocabulary with a chance of its weight in this many. With few, formulas meet often.
const RARITY: usize = 9;
const MOST_PAIRS: usize = 40;
/// These bring out what the prover believes of a formula: that it is -inf, or not negative.
const PROBES: [&str; 2] = ["exp", "relu"];

/// Pairs with one normal form that evaluate differently. Rounding or an undefined value may explain that.
pub fn suspects(seed: u64) -> Vec<[Formula; 2]> {
    let rng = &mut Rng::with_seed(seed);
    let crowd = crowd(rng);
    let outputs = evaluated(&graphs::batched(&crowd, DRAWS), seed);
    let differ = |&[a, b]: &[usize; 2]| {
        outputs[a].values().zip(outputs[b].values()).any(|(x, y)| agree(x.to_f64(), y.to_f64()) == Some(false))
    };
    let pairs = rng.choose_multiple(alike_outputs(&graphs::plain(&crowd)).into_iter().filter(differ), MOST_PAIRS);
    pairs.into_iter().map(|pair| pair.map(|position| crowd[position].clone())).collect()
}

fn crowd(rng: &mut Rng) -> Vec<Formula> {
    let is_basic = |operator: &Operator| ["x", "0", "1", "-inf", "m", "k"].contains(&operator.name);
    let chosen = OPERATORS.iter().filter(|operator| is_basic(operator) || rng.usize(..RARITY) < operator.weight);
    let (leaves, calls): (Vec<&Operator>, Vec<_>) = chosen.partition(|operator| operator.kinds.len() == 1);
    let mut crowd: Vec<(u8, Formula)> =
        leaves.iter().map(|leaf| (leaf.kinds.as_bytes()[0], Formula::parse(leaf.name))).collect();
    for _ in 0..TRIES {
        let Some(operator) = rng.choice(&calls) else { break };
        let operand = |kind: u8| {
            let fitting: Vec<&Formula> = crowd.iter().filter(|own| own.0 == kind).map(|own| &own.1).collect();
            // Early formulas are small, and so are preferred.
            fitting[(rng.f64().powi(3) * fitting.len() as f64) as usize].clone()
        };
        let formula = Formula { head: operator.name, operands: operator.kinds.bytes().skip(1).map(operand).collect() };
        if formula.size() <= LARGEST_FORMULA && crowd.iter().all(|own| own.1 != formula) {
            crowd.push((operator.kinds.as_bytes()[0], formula));
        }
    }
    let reals = crowd.into_iter().filter(|own| own.0 == b'R').map(|own| own.1);
    let probed = |formula: Formula| {
        PROBES.map(|head| Formula { head, operands: vec![formula.clone()] }).into_iter().chain([formula])
    };
    reals.flat_map(probed).collect()
}
