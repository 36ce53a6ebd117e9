//! Faults in instances of families: each kind changes a fusion or its mapping, as a bug of the search might.

use fastrand::Rng;
use superopt_ir::family::{Digit, Engine, Merge, Schedule};
use superopt_ir::index::Index;
use superopt_ir::recipe::Instance;
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{Term, TermId, Terms};

/// Changes the instance, or gives `None` if the kind does not apply to it.
pub type Change = fn(&mut Instance, &mut Rng) -> Option<()>;

pub const KINDS: [(&str, Change); 9] = [
    ("wrong monoid", |instance, rng| change_term(instance, rng, wrong_monoid)),
    ("wrong operator", |instance, rng| change_term(instance, rng, wrong_operator)),
    ("shifted read or mask", |instance, rng| change_term(instance, rng, shifted)),
    ("dropped store", drop_store),
    ("overlapping thread digits", overlap_digits),
    ("too few threads", halve_threads),
    ("swapped operands of a product", swap_operands),
    ("too few stages", single_stage),
    ("split of the wrong axis", split_other_axis),
];

fn wrong_monoid(term: &Term) -> Option<Term> {
    let Term::Reduce(monoid, axis, body) = *term else { return None };
    Some(Term::Reduce(if monoid == Monoid::Max { Monoid::Min } else { Monoid::Max }, axis, body))
}

fn wrong_operator(term: &Term) -> Option<Term> {
    match term {
        Term::Map(Func::Add, args) => Some(Term::Map(Func::Sub, args.clone())),
        Term::Map(Func::Sub | Func::Mul, args) => Some(Term::Map(Func::Add, args.clone())),
        _ => None,
    }
}

fn shifted(term: &Term) -> Option<Term> {
    match term {
        Term::Test(index) => Some(Term::Test(index.clone() + 1)),
        Term::Read(tensor, offset, kind) => Some(Term::Read(*tensor, vec![offset[0].clone() + Index::from(16)], *kind)),
        _ => None,
    }
}

/// Changes one term in place, so that the mapping still names the same ones.
fn change_term(instance: &mut Instance, rng: &mut Rng, change: fn(&Term) -> Option<Term>) -> Option<()> {
    let fusion = &mut instance.fusion;
    let stores = fusion.pieces.iter().flat_map(|piece| piece.prologue.iter().chain(&piece.stores));
    let needed = fusion.terms.reachable(stores.map(|store| store.value));
    let changes: Vec<(TermId, Term)> =
        needed.into_iter().filter_map(|id| Some((id, change(&fusion.terms[id])?))).collect();
    let (id, term) = rng.choice(changes)?;
    let mut terms: Vec<Term> = fusion.terms.clone().into();
    terms[id.0 as usize] = term;
    fusion.terms = Terms::try_from(terms).ok()?;
    Some(())
}

fn schedule(instance: &mut Instance) -> Option<&mut Schedule<u64>> {
    instance.mapping.schedules.iter_mut().flatten().next()
}

fn drop_store(instance: &mut Instance, _: &mut Rng) -> Option<()> {
    let piece = instance.fusion.pieces.iter_mut().find(|piece| piece.stores.len() > 1 || !piece.prologue.is_empty())?;
    piece.prologue.pop().or_else(|| piece.stores.pop()).map(drop)
}

fn overlap_digits(instance: &mut Instance, rng: &mut Rng) -> Option<()> {
    let digits = schedule(instance)?.tilings.iter_mut().flat_map(|tiling| [&mut tiling.lanes, &mut tiling.warps]);
    let digits: Vec<&mut Digit<u64>> = digits.filter(|digit| digit.stride > 1 && digit.size > 1).collect();
    rng.choice(digits).map(|digit| digit.stride /= 2)
}

fn halve_threads(instance: &mut Instance, _: &mut Rng) -> Option<()> {
    schedule(instance)?;
    instance.mapping.threads.is_multiple_of(64).then(|| instance.mapping.threads /= 2)
}

fn swap_operands(instance: &mut Instance, rng: &mut Rng) -> Option<()> {
    rng.choice(&mut schedule(instance)?.dots).map(|dot| std::mem::swap(&mut dot.left, &mut dot.right))
}

/// Only asynchronous products hold a stage while they wait for the next.
fn single_stage(instance: &mut Instance, rng: &mut Rng) -> Option<()> {
    let schedule = schedule(instance).filter(|schedule| schedule.engine == Engine::Wgmma)?;
    rng.choice(&mut schedule.rings).filter(|ring| ring.stages > 1).map(|ring| ring.stages = 1)
}

fn split_other_axis(instance: &mut Instance, rng: &mut Rng) -> Option<()> {
    let Schedule { split, tilings, .. } = schedule(instance)?;
    let split = split.as_mut().filter(|split| split.parts > 1 && split.merge != Merge::Everywhere)?;
    let others: Vec<_> = tilings.iter().map(|tiling| tiling.axis).filter(|&axis| axis != split.axis).collect();
    rng.choice(others).map(|axis| split.axis = axis)
}
