//! Random pairs of formulas that are equal, or nearly so.

use super::formula::Formula;
use super::operators::{OPERATORS, Operator};
use fastrand::Rng;
use std::collections::BTreeMap;

/// Laws, and what is a law only for some signs, finite values or small integers.
/// `A` to `C` are real, `P` and `Q` truth values, and `I` and `J` integers.
const LAWS: &[[&str; 2]] = &[
    ["(maximum A B)", "(add B (relu (sub A B)))"],
    ["(maximum A B)", "(where (lt A B) B A)"],
    ["(minimum A B)", "(sub (add A B) (maximum A B))"],
    ["(minimum A B)", "(neg (maximum (neg A) (neg B)))"],
    ["(maximum (mask P A) B)", "(where P (maximum A B) B)"],
    ["(maximum (mask P A) B)", "(mask P (maximum A B))"],
    ["(relu (mul A B))", "(mul (relu A) B)"],
    ["(relu A)", "A"],
    ["(abs A)", "A"],
    ["(abs A)", "(maximum A (neg A))"],
    ["(sqrt (square A))", "A"],
    ["(square (sqrt A))", "(abs A)"],
    ["(sqrt (mul A B))", "(mul (sqrt A) (sqrt B))"],
    ["(where (positive A) (sqrt A) A)", "(abs (where (positive A) (sqrt A) A))"],
    ["(exp (add A B))", "(mul (exp A) (exp B))"],
    ["(exp (mul A (add B C)))", "(mul (exp (mul A B)) (exp (mul A C)))"],
    ["(exp (mask P A))", "(keep P (exp A))"],
    ["(exp A)", "(keep P (exp A))"],
    ["(exp A)", "0"],
    ["(exp (log A))", "A"],
    ["(log (exp A))", "A"],
    ["(log (mul A B))", "(add (log A) (log B))"],
    ["(softplus A)", "(log (add 1 (exp A)))"],
    ["(sigmoid A)", "(sub 1 (sigmoid (neg A)))"],
    ["(mul A (add B C))", "(add (mul A B) (mul A C))"],
    ["(sub (add A B) B)", "A"],
    ["(div (mul A B) B)", "A"],
    ["(add (div A B) C)", "(div (add A (mul B C)) B)"],
    ["(where P (div A A) 1)", "(add 1 B)"],
    ["(where P A B)", "(where (not P) B A)"],
    ["(where P A B)", "(add (keep P A) (keep (not P) B))"],
    ["(keep P A)", "(mul (indicator P) A)"],
    ["(where P A nan)", "A"],
    ["(mask P (mask Q A))", "(mask (and P Q) A)"],
    ["(mask P A)", "(add A (mask P 0))"],
    ["(indicator (lt A B))", "(indicator (positive (sub B A)))"],
    ["(indicator (le A B))", "(indicator (lt A B))"],
    ["(indicator (lt A (add A 1)))", "1"],
    ["(indicator (positive (exp A)))", "1"],
    ["(indicator (eq A inf))", "0"],
    ["(max (add A row))", "(add (max A) row)"],
    ["(max (mul A B))", "(mul (max A) B)"],
    ["(max (exp A))", "(exp (max A))"],
    ["(max (roll A))", "(max A)"],
    ["(min A)", "(neg (max (neg A)))"],
    ["(sum (add A B))", "(add (sum A) (sum B))"],
    ["(sum (mul A B))", "(mul (sum A) B)"],
    ["(prod (exp A))", "(exp (sum A))"],
    ["(softmax A)", "(div (exp A) (sum (exp A)))"],
    ["(softmax (add A B))", "(softmax A)"],
    ["(logsumexp A)", "(log (sum (exp A)))"],
    ["(matmul (matmul A B) C)", "(matmul A (matmul B C))"],
    ["(take (exp A) I)", "(exp (take A I))"],
    ["(real (times I J))", "(mul (real I) (real J))"],
    ["(real (quotient (times I J) J))", "(real I)"],
    ["(real (times I (plus I J)))", "(real (plus (times I I) (times I J)))"],
    ["(real (narrow I))", "(real I)"],
    ["(real (truncate A))", "(floor A)"],
    ["(real (count P))", "(sum (indicator P))"],
];

/// The two sides of a law in one random context, or a formula twice; and then, most often, one of them mutated.
pub fn random(rng: &mut Rng) -> [Formula; 2] {
    let law = if rng.usize(..4) == 0 { ["A", "A"] } else { LAWS[rng.usize(..LAWS.len())] };
    let (mut values, depth) = (BTreeMap::new(), if law[0] == "A" { 4 } else { rng.usize(1..=3) });
    let mut pair = law.map(|side| {
        Formula::parse(side).filled(&mut |name| {
            let kind = [("ABC", b'R'), ("PQ", b'B'), ("IJ", b'I')].iter().find(|(names, _)| names.contains(name))?.1;
            Some(values.entry(name).or_insert_with(|| formula(kind, depth, rng)).clone())
        })
    });
    for _ in 0..rng.usize(..3) {
        let context = around(b'R', rng);
        pair = pair.map(|side| context.filled(&mut |name| (name == HOLE).then(|| side.clone())));
    }
    if pair[0] == pair[1] || rng.usize(..3) == 0 {
        mutate(&mut pair[rng.usize(..2)], rng);
    }
    pair
}

const HOLE: &str = "_";

fn operator(rng: &mut Rng, wanted: impl Fn(&[u8]) -> bool) -> &'static Operator {
    let fitting = OPERATORS.iter().filter(|operator| wanted(operator.kinds.as_bytes()));
    let urn: Vec<_> = fitting.flat_map(|operator| std::iter::repeat_n(operator, operator.weight)).collect();
    urn[rng.usize(..urn.len())]
}

fn call(operator: &Operator, depth: usize, rng: &mut Rng) -> Formula {
    let operands = operator.kinds.bytes().skip(1).map(|kind| formula(kind, depth, rng)).collect();
    Formula { head: operator.name, operands }
}

fn formula(kind: u8, depth: usize, rng: &mut Rng) -> Formula {
    let is_leaf = depth == 0 || rng.usize(..if kind == b'R' { 4 } else { 2 }) == 0;
    call(operator(rng, |kinds| kinds[0] == kind && (kinds.len() == 1) == is_leaf), depth.saturating_sub(1), rng)
}

/// A call with a hole for an operand of its own kind.
fn around(kind: u8, rng: &mut Rng) -> Formula {
    let outer = operator(rng, |kinds| kinds[0] == kind && kinds[1..].contains(&kind));
    let places: Vec<usize> = (1..outer.kinds.len()).filter(|&at| outer.kinds.as_bytes()[at] == kind).collect();
    let mut context = call(outer, 1, rng);
    context.operands[places[rng.usize(..places.len())] - 1] = Formula::parse(HOLE);
    context
}

fn mutate(whole: &mut Formula, rng: &mut Rng) {
    let kinds_of = |part: &Formula| Operator::named(part.head).kinds.as_bytes();
    let position = rng.usize(..whole.size());
    let part = whole.part_mut(position);
    let kinds = kinds_of(part);
    let alike: Vec<&Formula> = part.operands.iter().filter(|operand| kinds_of(operand)[0] == kinds[0]).collect();
    *part = match rng.usize(..4) {
        0 if !alike.is_empty() => alike[rng.usize(..alike.len())].clone(),
        1 => Formula { head: operator(rng, |other| other == kinds).name, operands: part.operands.clone() },
        2 => around(kinds[0], rng).filled(&mut |name| (name == HOLE).then(|| part.clone())),
        _ => formula(kinds[0], 0, rng),
    };
}
