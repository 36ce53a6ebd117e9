//! A second opinion that owes nothing to the rules, the replay or Z3: the input and the tiled recipe are run at reduced
//! sizes on a random point of a large finite field. `docs/verification.md` gives the chance that it misses a difference.

mod field;
mod machine;

use crate::deadline::{Deadline, OUT_OF_TIME};
use crate::stack::on_deep_stack;
use machine::{Machine, Scale};
use rustc_hash::FxHashSet;
use superopt_ir::program::Program;
use superopt_ir::recipe::Recipe;
use superopt_ir::rule::{Pattern, Rule};
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::TermId;

/// The first that a program fits is used. Tiles have 2 or 4 elements, so the last of an axis is always ragged.
const SCALES: [Scale; 3] = [
    Scale { extent: 19, steps: 1_000_000 },
    Scale { extent: 7, steps: 2_000_000 },
    Scale { extent: 3, steps: 8_000_000 },
];
/// No further round starts after this many steps.
const USUAL_STEPS: u64 = 300_000;
/// Elements compared of each output.
const MOST_ROUNDS: usize = 24;

/// What agreed, or else what did not or could not be compared. The recipe's cuts name what exists.
pub fn second_opinion(input: &Program, recipe: &Recipe, rules: &[Rule]) -> Result<String, String> {
    second_opinion_before(input, recipe, rules, Deadline::NEVER)
}

pub(crate) fn second_opinion_before(
    input: &Program,
    recipe: &Recipe,
    rules: &[Rule],
    deadline: Deadline,
) -> Result<String, String> {
    on_deep_stack(|| match compare(input, recipe, "the graph", deadline) {
        // A true rule about roots, or a constant that was folded with a rounding, need not hold in the fields.
        // A law that moves a sum's axis does not hold for the sum's first few summands.
        Err(_)
            if !rules.iter().all(is_algebraic)
                || recipe.derivation.uses_laws()
                || !constants(&recipe.program).is_subset(&constants(input)) =>
        {
            compare(&recipe.program, recipe, "the variant", deadline)
        }
        other => other,
    })
}

fn is_algebraic(rule: &Rule) -> bool {
    [&rule.from, &rule.to].into_iter().flat_map(Pattern::parts).all(|part| {
        matches!(
            part,
            Pattern::Value(_)
                | Pattern::Fit(..)
                | Pattern::Map(Func::Add | Func::Mul, _)
                | Pattern::Reduce(Monoid::Sum, ..)
        )
    })
}

fn constants(program: &Program) -> FxHashSet<Scalar> {
    (0..program.terms.len() as u32).filter_map(|term| program.terms.as_constant(TermId(term))).collect()
}

fn compare(program: &Program, recipe: &Recipe, name: &str, deadline: Deadline) -> Result<String, String> {
    let mut scales = SCALES.into_iter().take_while(|_| !deadline.has_passed());
    let opinion = scales.find_map(|scale| compare_at(scale, program, recipe, name, deadline));
    let cause =
        if deadline.has_passed() { OUT_OF_TIME } else { "the program is too large to run, even at reduced sizes" };
    opinion.unwrap_or_else(|| Err(cause.into()))
}

/// Nothing if the scale's steps or the time do not suffice.
fn compare_at(
    scale: Scale,
    program: &Program,
    recipe: &Recipe,
    name: &str,
    deadline: Deadline,
) -> Option<Result<String, String>> {
    let (mut plain, mut tiled) =
        (Machine::of_program(program, scale, deadline), Machine::of_recipe(recipe, scale, deadline));
    let outputs: Vec<_> =
        program.outputs.iter().copied().filter(|&output| program.tensor(output).elements() > 0).collect();
    let (mut rng, mut agreed) = (fastrand::Rng::with_seed(0), FxHashSet::default());
    for round in 0..MOST_ROUNDS {
        for &output in &outputs {
            // Near the origin, masks cut through the reduced axes.
            let (tensor, reach) = (program.tensor(output), if round % 2 == 0 { scale.extent } else { u64::MAX });
            let at: Vec<u64> = tensor.shape.iter().map(|&extent| rng.u64(..extent.min(reach))).collect();
            let offset = at.iter().zip(&tensor.shape).fold(0, |offset, (at, extent)| offset * extent + at) as i64;
            let (wanted, got) = (plain.element(output, offset), tiled.element(output, offset));
            if plain.steps_left == 0 || tiled.steps_left == 0 {
                return None;
            }
            if wanted.key() == got.key() {
                agreed.insert((output, offset));
            } else if !wanted.is(f64::NAN) {
                return Some(Err(format!("the tiled program differs from {name} in {:?} at {at:?}", tensor.name)));
            }
        }
        if !agreed.is_empty() && tiled.steps_left.min(plain.steps_left) < scale.steps - USUAL_STEPS {
            break;
        }
    }
    if agreed.is_empty() && !outputs.is_empty() {
        return Some(Err(format!("{name} is undefined at every element that was tried")));
    }
    let (count, extent) = (agreed.len(), scale.extent);
    Some(Ok(format!(
        "the tiled program agrees with {name} in a finite field, at {count} element(s) with sums of {extent}"
    )))
}
