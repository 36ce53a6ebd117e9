//! A second opinion that owes nothing to the rules, the replay or Z3: the input and the tiled recipe are run at reduced
//! sizes on a random point of a large finite field. `docs/verification.md` gives the chance that it misses a difference.

mod field;
mod machine;

use crate::deadline::{Deadline, OUT_OF_TIME};
use crate::stack::on_deep_stack;
use machine::{Machine, Scale};
use rustc_hash::FxHashSet;
use superopt_ir::dtype::Kind;
use superopt_ir::program::Program;
use superopt_ir::recipe::{Cut, Recipe};
use superopt_ir::rule::{Pattern, Rule};
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::{TensorId, TermId};

/// A program that does not fit the first is compared in parts, at the first that those fit.
/// Tiles have 2 or 4 elements, so the last of an axis is always ragged.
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
    // A true rule about roots, or a constant that was folded with a rounding, need not hold in the fields.
    // A law that moves a sum's axis does not hold for the sum's first few summands.
    let may_differ = || {
        !rules.iter().all(is_algebraic)
            || recipe.derivation.uses_laws()
            || !constants(&recipe.program).is_subset(&constants(input))
    };
    let whole = |program: &Program, name| {
        let parts = vec![Part { results: program.outputs.clone(), given: Vec::new() }];
        Comparison { program, name, recipe, is_tiled: true, parts }.at(SCALES[0], deadline)
    };
    let in_parts = || {
        let of_variant = Comparison::of_variant(input, recipe).at_some_scale(deadline);
        let of_kernels = recipe.cuts.as_ref().map(|cuts| Comparison::of_kernels(recipe, cuts).at_some_scale(deadline));
        match (of_variant, of_kernels.transpose()?) {
            (Ok(first), Some(second)) => Ok(format!("{first}; kernel by kernel, {second}")),
            (Err(_), Some(second)) if may_differ() => Ok(format!("kernel by kernel, {second}")),
            (first, _) => first,
        }
    };
    on_deep_stack(|| {
        let opinion = match whole(input, "the graph") {
            Some(Err(_)) if may_differ() => whole(&recipe.program, "the variant"),
            other => other,
        };
        opinion.unwrap_or_else(in_parts)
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

/// Tensors to compare, and those that both sides take to be random meanwhile.
struct Part {
    results: Vec<TensorId>,
    given: Vec<TensorId>,
}

/// A program against a recipe's fusions, or else against its variant.
struct Comparison<'a> {
    program: &'a Program,
    name: &'a str,
    recipe: &'a Recipe,
    is_tiled: bool,
    parts: Vec<Part>,
}

impl<'a> Comparison<'a> {
    /// One element of an order depends on all the keys, however short the sums are. So each tensor of integers is
    /// compared apart from those that it reads.
    fn of_variant(input: &'a Program, recipe: &'a Recipe) -> Self {
        let kept: FxHashSet<TensorId> = recipe.program.definitions.iter().map(|own| own.tensor).collect();
        let is_given = |&id: &TensorId| {
            let tensor = input.tensor(id);
            tensor.dtype.kind() == Kind::Int && kept.contains(&id) && tensor == recipe.program.tensor(id)
        };
        let given = Vec::from_iter(input.definitions.iter().map(|own| own.tensor).filter(is_given));
        let parts = vec![Part { results: [&input.outputs[..], &given].concat(), given }];
        Comparison { program: input, name: "the graph", recipe, is_tiled: false, parts }
    }

    /// What each kernel stores, from what it reads.
    fn of_kernels(recipe: &'a Recipe, cuts: &[Cut]) -> Self {
        let part = |cut: &Cut| {
            let own: FxHashSet<TensorId> = cut.computed().map(|at| recipe.program.definitions[at].tensor).collect();
            let (results, given) = cut.tensors.iter().partition(|&tensor| own.contains(tensor));
            Part { results, given }
        };
        let parts = cuts.iter().map(part).collect();
        Comparison { program: &recipe.program, name: "the variant", recipe, is_tiled: true, parts }
    }

    fn at_some_scale(&self, deadline: Deadline) -> Result<String, String> {
        let opinion = SCALES.into_iter().find_map(|scale| self.at(scale, deadline));
        let cause =
            if deadline.has_passed() { OUT_OF_TIME } else { "the program is too large to run, even at reduced sizes" };
        opinion.unwrap_or_else(|| Err(cause.into()))
    }

    /// Nothing if the scale's steps or the time do not suffice.
    fn at(&self, scale: Scale, deadline: Deadline) -> Option<Result<String, String>> {
        if deadline.has_passed() {
            return None;
        }
        let &Comparison { program, name, recipe, .. } = self;
        let mut plain = Machine::of_program(program, scale, deadline);
        let (mut other, subject) = match self.is_tiled {
            true => (Machine::of_recipe(recipe, scale, deadline), "the tiled program"),
            false => (Machine::of_program(&recipe.program, scale, deadline), "the variant"),
        };
        let (mut rng, mut count) = (fastrand::Rng::with_seed(0), 0);
        for Part { results, given } in &self.parts {
            let results = Vec::from_iter(results.iter().copied().filter(|&own| program.tensor(own).elements() > 0));
            [&mut plain, &mut other].into_iter().for_each(|machine| machine.give(given));
            let (steps, mut agreed) = (plain.steps_left.min(other.steps_left), FxHashSet::default());
            for round in 0..MOST_ROUNDS {
                for &result in &results {
                    // Near the origin, masks cut through the reduced axes.
                    let (tensor, reach) =
                        (program.tensor(result), if round % 2 == 0 { scale.extent } else { u64::MAX });
                    let at: Vec<u64> = tensor.shape.iter().map(|&extent| rng.u64(..extent.min(reach))).collect();
                    let offset =
                        at.iter().zip(&tensor.shape).fold(0, |offset, (at, extent)| offset * extent + at) as i64;
                    let (wanted, got) = (plain.element(result, offset), other.element(result, offset));
                    if plain.steps_left == 0 || other.steps_left == 0 {
                        return None;
                    }
                    if wanted.key() == got.key() {
                        agreed.insert((result, offset));
                    } else if !wanted.is(f64::NAN) {
                        return Some(Err(format!("{subject} differs from {name} in {:?} at {at:?}", tensor.name)));
                    }
                }
                let spent = steps - plain.steps_left.min(other.steps_left);
                if !agreed.is_empty() && spent > USUAL_STEPS / self.parts.len() as u64 {
                    break;
                }
            }
            if agreed.is_empty() && !results.is_empty() {
                return Some(Err(format!("{name} is undefined at every element that was tried")));
            }
            count += agreed.len();
        }
        let extent = scale.extent;
        Some(Ok(format!("{subject} agrees with {name} in a finite field, at {count} element(s) with sums of {extent}")))
    }
}
