//! Faults between a program and its fusions: in the steps to the variant, in the variant, and in its cuts.

use fastrand::Rng;
use superopt_ir::derivation::{Reason, Step};
use superopt_ir::recipe::Recipe;
use superopt_ir::scalar::Scalar;
use superopt_ir::term::{Term, Terms};

/// Changes the recipe, or gives `None` if the kind does not apply to it.
pub type Change = fn(&mut Recipe, &mut Rng) -> Option<()>;

pub const KINDS: [(&str, Change); 6] = [
    ("dropped step", drop_step),
    ("wrong rule in a step", wrong_rule),
    ("step at the wrong place", misplace_step),
    ("changed constant", change_constants),
    ("cuts out of order", swap_cuts),
    ("swapped tensors of a cut", swap_tensors),
];

fn steps<'r>(recipe: &'r mut Recipe, rng: &mut Rng) -> Option<&'r mut Vec<Step>> {
    rng.choice(&mut recipe.derivation.chains).map(|chain| &mut chain.steps)
}

fn drop_step(recipe: &mut Recipe, rng: &mut Rng) -> Option<()> {
    let steps = steps(recipe, rng)?;
    rng.choice(0..steps.len()).map(|at| _ = steps.remove(at))
}

fn wrong_rule(recipe: &mut Recipe, rng: &mut Rng) -> Option<()> {
    let steps = steps(recipe, rng)?;
    let (step, by) = (rng.choice(steps)?, Reason::Rule(rng.choice(superopt_rewrite::builtin_rules())?.name));
    (step.by != by).then(|| step.by = by)
}

fn misplace_step(recipe: &mut Recipe, rng: &mut Rng) -> Option<()> {
    let steps = steps(recipe, rng)?;
    let path = &mut rng.choice(steps)?.path;
    if path.pop().is_none() {
        path.push(0);
    }
    Some(())
}

/// By too little for any tolerance, in the variant and in its fusions alike, as a wrong rewriting would.
fn change_constants(recipe: &mut Recipe, _: &mut Rng) -> Option<()> {
    let is_plain = |term: &Term| matches!(term, Term::Const(value @ Scalar::Real(_)) if value.to_f64().is_normal());
    Vec::from(recipe.program.terms.clone()).iter().find(|term| is_plain(term))?;
    let fusions = recipe.instances.iter_mut().map(|instance| &mut instance.fusion.terms);
    for terms in fusions.chain([&mut recipe.program.terms]) {
        let changed = Vec::from(terms.clone()).into_iter().map(|term| match term {
            Term::Const(value) if is_plain(&term) => Term::Const(Scalar::real(value.to_f64() * 1.000001)),
            other => other,
        });
        *terms = Terms::try_from(changed.collect::<Vec<_>>()).ok()?;
    }
    Some(())
}

fn swap_cuts(recipe: &mut Recipe, rng: &mut Rng) -> Option<()> {
    let cuts = recipe.cuts.as_mut()?;
    rng.choice(1..cuts.len()).map(|at| cuts.swap(at - 1, at))
}

fn swap_tensors(recipe: &mut Recipe, rng: &mut Rng) -> Option<()> {
    let (program, tensors) = (&recipe.program, &mut rng.choice(recipe.cuts.as_mut()?)?.tensors);
    let pairs = (0..tensors.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
    let alike = pairs.filter(|&(a, b)| program.tensor(tensors[a]).bytes() == program.tensor(tensors[b]).bytes());
    rng.choice(alike.collect::<Vec<_>>()).map(|(a, b)| tensors.swap(a, b))
}
