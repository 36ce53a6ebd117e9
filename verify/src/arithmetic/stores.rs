//! Each store and copy moves what its tensor is defined as.

use super::pointwise::{Context, Ends};
use super::run::Write;
use super::value::{Id, Value};
use super::{Checked, Checker, require};
use crate::flow::{Condition, Place};
use superopt_ir::fusion::Store;
use superopt_ir::index::{Axis, Index};
use superopt_ir::law::conjuncts;
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::{TensorId, Term, TermId};
use superopt_ir::thread::{Expr, Stmt};

impl<'k> Checker<'k> {
    pub fn unlabelled(&self, value: Id) -> Checked<'k, (Id, usize)> {
        if let Value::Labelled(inner, label) = self.run.values[value] {
            Ok((inner, label))
        } else {
            Err("a value has no label".into())
        }
    }

    /// The writers proof has shown that such stores write each byte once.
    pub fn result(&mut self, tensor: TensorId, write: &Write<'k>) -> Checked<'k> {
        let store = *self.spec.stores.get(&tensor).ok_or("no tile program stores the tensor")?;
        let is_placed = write.note.is_some_and(|note| note.offset == store.offset && note.rest == Expr::I32(0));
        require(is_placed, "the store's place is not the tensor's")?;
        for &element in &write.elements {
            let (value, label) = self.unlabelled(element)?;
            let facts = self.facts_of(self.run.labels[label].path);
            for (axis, at) in self.run.labels[label].at.clone() {
                let inside = Condition::between(&at, 0, axis.extent as i64 - 1);
                require(self.implies(&facts, &inside), "a store may lie beyond an edge")?;
            }
            match (write.stmt, &self.run.values[value]) {
                (Stmt::TmaStore { .. }, &Value::Shared { place, .. }) => {
                    self.writers(place)?.iter().try_for_each(|own| self.stores(own, store))?
                }
                (Stmt::TmaStore { .. }, other) => {
                    require(facts.are_absurd() || *other == Value::Unreached, "a box is not known")?
                }
                _ => {}
            }
        }
        if matches!(write.stmt, Stmt::TmaStore { .. }) { Ok(()) } else { self.stores(write, store) }
    }

    /// What a read of shared memory sees. A note on the read must pass on all of its coordinates.
    fn writers(&self, place: Place) -> Checked<'k, Vec<Write<'k>>> {
        let one = |(write, _): &(Place, _)| {
            let write = self.run.writes.get(write).ok_or("a read sees a write that is not modelled")?;
            let at = &self.run.labels[self.unlabelled(write.elements[0])?.1].at;
            let is_named = |(axis, _): &(Axis, Index)| {
                self.run.noted_reads.get(&place).is_none_or(|note| note.at.iter().any(|(own, _)| own == axis))
            };
            require(at.iter().all(is_named), "the note on a read of shared memory lacks a coordinate")?;
            Ok(write.clone())
        };
        self.arrivals.writers(place).iter().map(one).collect()
    }

    fn stores(&mut self, write: &Write<'k>, store: &'k Store) -> Checked<'k> {
        require(write.dtype == self.witness.fusion.tensor(store.tensor).dtype, "a store's type is not the tensor's")?;
        for &element in &write.elements {
            if self.known.delivered.contains(&(element, store.value, Some(store.tensor))) {
                continue;
            }
            let (value, label) = self.unlabelled(element)?;
            let mut check = || {
                let ends = self.ends(label);
                let mut context = self.context(label, store.value, &ends)?;
                store.offset.parts().iter().try_for_each(|(atom, _)| context.placed(&atom.clone().into()).map(drop))?;
                match self.spec.partials.get(&store.tensor) {
                    _ if context.facts.are_absurd() => Ok(()),
                    Some(partial) => self.is_partial(value, (store.tensor, partial), &mut context),
                    None => self.is_rounded(value, store.value, write.dtype, &mut context),
                }?;
                self.note_part(store.tensor, &context)
            };
            check().map_err(|doubt| doubt.at(write.stmt))?;
            self.known.delivered.insert((element, store.value, Some(store.tensor)));
        }
        Ok(())
    }

    /// The guards of a store that keep it to the block's tile. Loads in the same phase have them too.
    fn ends(&self, label: usize) -> Ends {
        let (label, mut ends) = (&self.run.labels[label], Vec::new());
        for bound in self.run.paths[label.path].iter().flat_map(Condition::consequences) {
            for (axis, at) in label.at.iter().filter(|(_, at)| at.as_constant().is_none()) {
                let end = bound.clone() + at.clone();
                let is_origin = end.parts().iter().all(|part| at.parts().contains(part)) && !end.mentions(self.thread);
                ends.extend((is_origin && end.range().0 < axis.extent as i64 - 1).then_some((*axis, end)));
            }
        }
        ends
    }

    /// The read that a term is where some tests hold, and those tests, if it is 0 elsewhere.
    fn read_behind(&self, mut term: TermId) -> Option<(TermId, Vec<TermId>)> {
        let mut tests = Vec::new();
        while let Term::Map(Func::Select, args) = &self.terms[term]
            && self.terms.as_constant(args[2]).is_some_and(|own| own.to_f64() == 0.0)
        {
            tests.extend(conjuncts(self.terms, args[0]));
            term = args[1];
        }
        matches!(self.terms[term], Term::Read(..)).then_some((term, tests))
    }

    /// Whether a term is a read, or one that a ring holds with its zeros.
    pub fn may_arrive(&self, term: TermId) -> bool {
        matches!(self.terms[term], Term::Read(..)) || self.spec.in_rings.contains(&term)
    }

    /// All that a read of shared memory sees is the term.
    pub fn arrives(&mut self, place: Place, term: TermId) -> Checked<'k> {
        if self.known.arrived.contains(&(place, Ok(term))) {
            return Ok(());
        }
        for write in self.writers(place)? {
            match (write.stmt, &self.terms[term]) {
                (Stmt::TmaLoad { .. } | Stmt::CopyAsync { .. }, _) => {
                    if !self.known.delivered.contains(&(write.elements[0], term, None)) {
                        self.copies(write.elements[0], term).map_err(|doubt| doubt.at(write.stmt))?;
                        self.known.delivered.insert((write.elements[0], term, None));
                    }
                }
                (_, Term::Read(tensor, offset, _))
                    if let Some(store) = self.spec.stores.get(tensor).filter(|store| store.offset == offset[0]) =>
                {
                    let is_of_block = self.spec.partials.get(tensor).is_some_and(|own| own.outer.is_some());
                    require(!(is_of_block && self.arrivals.is_remote(place)), "a block merges another's warps")?;
                    self.stores(&write, store)?
                }
                _ => return Err("shared memory holds something else".into()),
            }
        }
        self.known.arrived.insert((place, Ok(term)));
        Ok(())
    }

    fn copies(&mut self, element: Id, term: TermId) -> Checked<'k> {
        let (value, label) = self.unlabelled(element)?;
        let context = &mut self.context(label, term, &Vec::new())?;
        let [valid, loaded, _] = self.run.values.call(value, Func::Select).ok_or("a copy is not modelled")?;
        let (read, mut tests) = self.read_behind(term).ok_or("a ring holds something else")?;
        if context.facts.are_absurd() {
            return Ok(());
        }
        let (mut guards, all_tests) = (Vec::new(), tests.clone());
        for condition in self.run.values.conjuncts(valid) {
            if let Some(guard) = self.run.values.as_guard(condition) {
                guards.push(guard.clone());
                continue;
            }
            let same = all_tests.iter().find(|&&test| self.is_term(condition, test, context).is_ok());
            let same = same.ok_or("a copy is masked otherwise than its term")?;
            tests.retain(|test| test != same);
        }
        let as_condition = |&test: &TermId| match &self.terms[test] {
            Term::Test(index) => context.placed(index).map(Condition::AtLeastZero),
            _ => Err("a copy lacks a mask of its term".into()),
        };
        let both = [guards, tests.iter().map(as_condition).collect::<Checked<_>>()?].map(Condition::All);
        let are_equivalent =
            [0, 1].into_iter().all(|at| self.implies(&context.facts.with(both[at].clone()), &both[1 - at]));
        require(are_equivalent, "a copy has zeros elsewhere than its term")?;
        self.is_term(loaded, read, context)
    }

    /// A read of shared memory sees zeros beyond the ends of an axis.
    pub fn arrives_as_zero(&mut self, place: Place, axis: Axis) -> Checked<'k> {
        if self.known.arrived.contains(&(place, Err(axis))) {
            return Ok(());
        }
        for write in self.writers(place)? {
            let is_copy = matches!(write.stmt, Stmt::TmaLoad { .. } | Stmt::CopyAsync { .. });
            require(is_copy, "what lies beyond an edge in shared memory is not known")?;
            if self.known.zeroed.contains(&(write.elements[0], axis)) {
                continue;
            }
            let (value, label) = self.unlabelled(write.elements[0])?;
            self.beyond(label, axis, &Vec::new(), &mut |this, context| {
                this.is_constant(value, Scalar::Int(0), axis, context)
            })
            .map_err(|doubt| doubt.at(write.stmt))?;
            self.known.zeroed.insert((write.elements[0], axis));
        }
        self.known.arrived.insert((place, Err(axis)));
        Ok(())
    }

    /// Runs a check wherever a label's coordinate along an axis, and no other, is out of range.
    pub fn beyond(
        &mut self,
        label: usize,
        axis: Axis,
        ends: &Ends,
        check: &mut dyn FnMut(&mut Self, &mut Context<'k>) -> Checked<'k>,
    ) -> Checked<'k> {
        let at = self.run.labels[label]
            .at
            .iter()
            .find(|(own, _)| *own == axis)
            .ok_or("a note lacks a coordinate")?
            .1
            .clone();
        for margin in [Index::from(axis.extent as i64 - 1) - at.clone(), at].into_iter().filter(|own| own.range().0 < 0)
        {
            let (inside, mut context) = (Condition::AtLeastZero(margin), self.context_of(label, ends, Some(axis)));
            self.given(inside.clone().not(), &mut context, |this, context| check(this, context))
                .or_else(|doubt| if self.implies(&context.facts, &inside) { Ok(()) } else { Err(doubt) })?;
        }
        Ok(())
    }
}
