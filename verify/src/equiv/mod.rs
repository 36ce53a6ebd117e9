//! Decides whether two graphs are equal over the reals, wherever both are defined.
//!
//! A proof brings both to one normal form: polynomials with exact coefficients over inputs, reductions and functions.
//! A refutation is inputs on which the interpreter gives different outputs.

mod forms;
mod functions;
mod inputs;
mod products;
mod reductions;
mod refute;
mod residue;
mod substitute;
mod translate;

pub use refute::Counterexample;

use crate::stack::on_deep_stack;
use forms::{Effort, Forms};
use superopt_graph::program::Program;
use superopt_graph::{Error, Graph, Numerics, lower, normalise};

/// The terms and powers that one effort may make.
const LEAST_WORK: usize = 2_000_000;
const WORK_PER_DEFINITION: usize = 1000;

/// Tried in turn: expanding more proves more, but deep graphs only fit if little is expanded.
const EFFORTS: [Effort; 4] = [
    Effort { expanded_terms: 1, joined_sums: 1, unrolled_extent: 0 },
    Effort { expanded_terms: 1, joined_sums: 5, unrolled_extent: 0 },
    Effort { expanded_terms: 4, joined_sums: 5, unrolled_extent: 0 },
    Effort { expanded_terms: usize::MAX, joined_sums: 6, unrolled_extent: 0 },
];
/// This takes longer than most refutations, so it comes after them.
const LAST_EFFORT: Effort = Effort { unrolled_extent: 1 << 14, ..EFFORTS[3] };

#[derive(Clone, Debug)]
pub enum Equivalence {
    Proved,
    Refuted(Counterexample),
    /// With what was tried.
    Undecided(String),
}

/// Inputs match by name and outputs by position. Fails if they do not.
pub fn equivalence(a: &Graph, b: &Graph, seed: u64) -> Result<Equivalence, Error> {
    let inputs = inputs::matched(a, b)?;
    let programs = [a, b].map(|graph| normalise(&lower(graph, Numerics::Stable)));
    let mut open: Vec<usize> = (0..a.outputs().len()).collect();
    let mut proves = |effort| {
        on_deep_stack(|| prove(&programs, effort, &mut open));
        open.is_empty()
    };
    if EFFORTS.into_iter().any(&mut proves) {
        return Ok(Equivalence::Proved);
    }
    Ok(match refute::search([a, b], &programs, &inputs, seed) {
        Ok(counterexample) => Equivalence::Refuted(counterexample),
        Err(_) if proves(LAST_EFFORT) => Equivalence::Proved,
        Err(tried) => {
            let name = &a.value(a.outputs()[open[0]]).name;
            Equivalence::Undecided(format!("no proof was found for output {name:?}, and {tried}"))
        }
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
