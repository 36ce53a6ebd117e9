//! Finds the definitions whose plain spelling wastes most of their work, and the laws that save it.
//!
//! A definition takes in those that it reads, one at a time, and each result is searched for its cheapest form. The
//! definitions go from first to last, so that none takes the credit for what an earlier one saves by itself.

mod directed;
mod moves;
mod order;
mod signature;

pub use directed::directed;

use crate::build::can_cut;
use crate::digits::Dependence;
use crate::work::Price;
use moves::{Form, Mover};
use rustc_hash::{FxHashMap, FxHashSet};
use signature::Signature;
use superopt_ir::derivation::{Context, Reason, Step};
use superopt_ir::dtype::Kind;
use superopt_ir::law::{Law, is_link};
use superopt_ir::program::Definition;
use superopt_ir::rule::Rule;
use superopt_ir::scalar::Func;
use superopt_ir::term::{TensorId, Term, TermId, Terms};

const MOST_INLINED: usize = 8;
/// The arithmetic must shrink at least so many times. Smaller gains are left to the rules.
const WORTHWHILE: f64 = 2.0;

/// For each definition that is worth restructuring, the steps and their result.
pub type Restructured = FxHashMap<TensorId, (Vec<Step>, TermId)>;

struct Restructurer<'a, 'p> {
    mover: Mover<'a, 'p>,
    readers: &'a [u32],
    /// Each definition's own price, less what restructuring it saves there and before it.
    prices: FxHashMap<TensorId, Price>,
    /// The price of the cheapest form of each term so far, by whether it shares a value. A model's layers repeat them.
    cheapest: FxHashMap<(Signature, bool), Price>,
}

/// Nothing if `must_stop` says so first. `readers` counts the definitions that read each tensor.
pub fn restructure(
    context: &mut Context,
    rules: &[Rule],
    readers: &[u32],
    must_stop: &dyn Fn() -> bool,
) -> Option<Restructured> {
    let program = context.program;
    let mover = Mover { context, rules, dependence: Dependence::default(), shares: false };
    let (mut restructurer, mut all) = (
        Restructurer { mover, readers, prices: FxHashMap::default(), cheapest: FxHashMap::default() },
        Restructured::default(),
    );
    for definition in &program.definitions {
        if must_stop() {
            return None;
        }
        let mut price = Price::of_definition(program, &mut restructurer.mover.dependence, definition);
        if let Some((form, saved)) = restructurer.best(definition) {
            all.insert(definition.tensor, (form.steps, form.term));
            price = price.plus(saved, -1.0);
        }
        restructurer.prices.insert(definition.tensor, price);
    }
    Some(all)
}

/// Whether a law could see through a term: to its factors, or to the parts of a mask, of an exponent or of a sum.
fn is_open(terms: &Terms, term: TermId) -> bool {
    use Func::*;
    is_link(terms, term)
        || matches!(terms[term], Term::Map(func, _) if terms.kind(term) != Kind::Real || matches!(func, Add | Sub | Neg | Exp | Pow))
}

impl Restructurer<'_, '_> {
    /// The form that saves most, and what it saves.
    fn best(&mut self, definition: &Definition) -> Option<(Form, Price)> {
        let (program, mut best, mut seen) = (self.mover.context.program, None, FxHashSet::default());
        // Large values are where the savings are, but a long line of them would hide a small operand's structure.
        for largest_first in [true, false] {
            let (mut form, mut inlined) = (Form { term: definition.body, steps: Vec::new() }, FxHashSet::default());
            let (mut before, mut largest) = (self.mover.price(form.term), 0);
            for _ in 0..=MOST_INLINED {
                if seen.insert(form.term) {
                    self.mover.shares = inlined.iter().any(|own: &TensorId| self.readers[own.0 as usize] > 1);
                    let least = best.as_ref().map_or(0.0, |(_, saved): &(Form, Price)| saved.total());
                    best = self.saving(definition, &form, (before, least), largest).or(best);
                }
                let mut next = self.worth_inlining(form.term);
                next.sort_by_key(|&tensor| (program.tensor(tensor).elements(), tensor));
                let Some(&tensor) = (if largest_first { next.last() } else { next.first() }) else { break };
                let Some(larger) = self.mover.step(&form, &[], Reason::Law(Law::Inline(tensor))) else { break };
                let terms = &self.mover.context.terms;
                if terms.is_bulky(&terms.reachable([larger.term])) {
                    break;
                }
                // A value that others read too is saved only if they all do without it.
                if inlined.insert(tensor) {
                    before = before.plus(self.prices[&tensor], 1.0 / f64::from(self.readers[tensor.0 as usize]));
                }
                (form, largest) = (larger, largest.max(program.tensor(tensor).elements()));
            }
        }
        best
    }

    /// The cheapest form of a term whose price was `before`, if it is worthwhile and saves more than `least`.
    fn saving(
        &mut self,
        definition: &Definition,
        form: &Form,
        (before, least): (Price, f64),
        largest: u64,
    ) -> Option<(Form, Price)> {
        let (program, terms) = (self.mover.context.program, &self.mover.context.terms);
        let is_sum = |part: TermId| matches!(terms[part], Term::Reduce(..));
        if before.total() <= least || !terms.reachable([form.term]).into_iter().any(is_sum) {
            return None;
        }
        let read = crate::tensors_read(terms, form.term).into_iter().map(|tensor| program.tensor(tensor).elements());
        let largest = read.fold(largest, u64::max);
        let saving = |after: Price| {
            let saved = before.plus(after, -1.0);
            (after.arithmetic * WORTHWHILE <= before.arithmetic && saved.total() > least).then_some(saved)
        };
        let key = (Signature::of(self.mover.context, form.term), self.mover.shares);
        if let Some(&known) = self.cheapest.get(&key) {
            saving(known)?;
        }
        let best = self.mover.best(form.clone());
        let after = self.mover.price(best.term);
        self.cheapest.insert(key, after);
        let saved = saving(after)?;
        can_cut(self.mover.context, definition, (&best.steps, best.term), largest).then_some((best, saved))
    }

    /// The tensors that a law could see into, and those of which the term needs only a part.
    fn worth_inlining(&mut self, term: TermId) -> Vec<TensorId> {
        let Mover { context, dependence, .. } = &mut self.mover;
        let (program, terms) = (context.program, &context.terms);
        let (mut exposed, mut tensors) = (FxHashSet::from_iter([term]), Vec::new());
        for part in terms.reachable([term]).into_iter().rev() {
            if exposed.contains(&part) && is_open(terms, part) {
                exposed.extend(terms[part].arguments());
            }
            let Term::Read(tensor, ..) = terms[part] else { continue };
            let Some(Definition { body, .. }) = context.definition(tensor) else { continue };
            let is_partial =
                dependence.of(terms, part).volume() * WORTHWHILE <= program.tensor(tensor).elements() as f64;
            if (is_partial || (exposed.contains(&part) && is_open(terms, *body)))
                && terms.as_scan(*body).is_none()
                && !program.outputs.contains(&tensor)
            {
                tensors.push(tensor);
            }
        }
        tensors
    }
}
