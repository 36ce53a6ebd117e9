//! Decides whether two graphs are equal over the reals, wherever both are defined.
//!
//! A proof brings both to one normal form: polynomials with exact coefficients over inputs, reductions and functions.
//! A refutation is inputs on which the interpreter gives different outputs. One is looked for after a proof too.

mod forms;
mod functions;
mod inputs;
mod integers;
mod orders;
mod products;
mod reductions;
mod refute;
mod residue;
mod same;
mod substitute;
mod translate;

pub use refute::Counterexample;

use crate::stack::on_deep_stack;
use forms::{Effort, Forms};
use refute::{Difference, Trial};
use std::collections::{BTreeMap, BTreeSet};
use superopt_graph::{Graph, lower};
use superopt_ir::program::Program;
use superopt_ir::{Error, Numerics, normalise};

/// The terms and powers that one effort may make.
const LEAST_WORK: usize = 2_000_000;
const WORK_PER_DEFINITION: usize = 1000;

/// Tried in turn: expanding more proves more, but deep graphs only fit if little is expanded.
const EFFORTS: [Effort; 4] = [
    LEAST_EFFORT,
    Effort { joined_sums: 5, ..LEAST_EFFORT },
    Effort { expanded_terms: 4, joined_sums: 5, ..LEAST_EFFORT },
    Effort { expanded_terms: usize::MAX, joined_sums: 6, ..LEAST_EFFORT },
];
const LEAST_EFFORT: Effort = Effort { expanded_terms: 1, joined_sums: 1, unrolled_extent: 0, asks_z3: true };
/// This takes longer than most refutations, so it comes after them.
const LAST_EFFORT: Effort = Effort { unrolled_extent: 1 << 14, ..EFFORTS[3] };

#[derive(Clone, Debug)]
pub enum Equivalence {
    Proved,
    Refuted(Counterexample),
    /// With what was tried.
    Undecided(String),
}

/// How much of the prover runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prover {
    NormalForm,
    WithZ3,
}

/// Inputs match by name and outputs by position. Fails if they do not.
pub fn equivalence(a: &Graph, b: &Graph, seed: u64) -> Result<Equivalence, Error> {
    let inputs = inputs::matched(a, b)?;
    let bare = bare(a, b);
    let (programs, mut open) = (programs(&bare), same::unlike_outputs(&bare));
    let trial = Trial { graphs: [a, b], programs: &programs, inputs: &inputs, seed };
    let name = |output: usize| &a.value(a.outputs()[output]).name;
    if prove_with_any(&programs, EFFORTS, &mut open) {
        // With their functions on, keys may saturate in f64.
        return Ok(match (Trial { graphs: bare.each_ref(), ..trial }).challenge() {
            None => Equivalence::Proved,
            Some(Difference { found, is_steady: true, .. }) => Equivalence::Refuted(found),
            Some(Difference { found: Counterexample { output, element, values: [x, y], .. }, .. }) => {
                Equivalence::Undecided(format!(
                    "a proof was found, but on one input element {element:?} of output {:?} is {x} in the first graph \
                     and {y} in the second; rounding may explain that",
                    name(output)
                ))
            }
        });
    }
    Ok(match trial.search() {
        Ok(counterexample) => Equivalence::Refuted(counterexample),
        Err(_) if prove_with_any(&programs, [LAST_EFFORT], &mut open) => Equivalence::Proved,
        Err(tried) => Equivalence::Undecided(format!("no proof was found for output {:?}, and {tried}", name(open[0]))),
    })
}

/// Whether the prover alone finds the graphs equal. Unlike [`equivalence`], this evaluates nothing.
pub fn proves_equal(a: &Graph, b: &Graph, prover: Prover) -> Result<bool, Error> {
    inputs::matched(a, b)?;
    let efforts = EFFORTS.into_iter().chain([LAST_EFFORT]);
    let efforts = efforts.map(|effort| Effort { asks_z3: prover == Prover::WithZ3, ..effort });
    Ok(prove_with_any(&programs(&bare(a, b)), efforts, &mut (0..a.outputs().len()).collect()))
}

/// Pairs of a graph's outputs, all of one shape, that have one normal form. A fuzzer tries all pairs at once this way.
pub fn alike_outputs(graph: &Graph) -> BTreeSet<[usize; 2]> {
    let (program, positions) = (normalise(&lower(graph, Numerics::Stable)), Vec::from_iter(0..graph.outputs().len()));
    let mut pairs = BTreeSet::new();
    for effort in [EFFORTS[0], LAST_EFFORT] {
        let mut firsts = BTreeMap::new();
        let outputs = on_deep_stack(|| {
            let mut forms = Forms::new(effort, LEAST_WORK);
            Some(forms.outputs(&program, &positions)).filter(|_| !forms.is_exhausted())
        });
        for (position, form) in outputs.into_iter().flatten().enumerate() {
            pairs.insert([*firsts.entry(form).or_insert(position), position]);
        }
    }
    pairs.retain(|[first, other]| first != other);
    pairs
}

fn bare(a: &Graph, b: &Graph) -> [Graph; 2] {
    [a, b].map(|graph| orders::with_bare_keys(graph).unwrap_or_else(|_| graph.clone()))
}

fn programs(graphs: &[Graph; 2]) -> [Program; 2] {
    graphs.each_ref().map(|graph| normalise(&lower(graph, Numerics::Stable)))
}

/// Whether no output stays open.
fn prove_with_any(programs: &[Program; 2], efforts: impl IntoIterator<Item = Effort>, open: &mut Vec<usize>) -> bool {
    efforts.into_iter().any(|effort| {
        on_deep_stack(|| prove(programs, effort, open));
        open.is_empty()
    })
}

/// Removes the outputs that it proves equal from `open`.
fn prove(programs: &[Program; 2], effort: Effort, open: &mut Vec<usize>) {
    let mut forms = Forms::new(effort, LEAST_WORK + WORK_PER_DEFINITION * programs[0].definitions.len());
    let [a, b] = programs.each_ref().map(|program| forms.outputs(program, open));
    let mut pairs = a.into_iter().zip(b);
    open.retain(|_| {
        let difference = pairs.next().map(|(a, b)| forms.subtract(a, b));
        !difference.is_some_and(|difference| forms.vanishes(difference)) || forms.is_exhausted()
    });
}
