//! Each state of a scan combines a run of consecutive elements in order, and each result has all before it.

use super::pointwise::{Context, Ends, are_same, placed};
use super::run::FIRST_SERVED;
use super::value::{Id, Value};
use super::{Checked, Checker, require};
use crate::flow::{Condition, axes};
use std::rc::Rc;
use superopt_ir::index::{Atom, Index};
use superopt_ir::scalar::Func;
use superopt_ir::scan::{Combine, Scan};
use superopt_ir::term::TermId;

/// So many elements from any of `starts` on. An element that is the same all along the axis has several.
#[derive(Clone, PartialEq)]
struct Run {
    /// Sorted. An empty run starts anywhere.
    starts: Rc<[i64]>,
    length: i64,
    /// It has all of earlier iterations before it, from this carried register.
    earlier: Option<usize>,
}

/// What a value is in each thread, if it is a run there. Places count in the scan's direction.
#[derive(Clone)]
pub(super) struct Runs {
    /// What the starts are counted from, and how early the axis starts.
    origin: Option<(Index, Index)>,
    threads: Rc<[Option<Run>]>,
}

/// Where a tile starts, and the origin of its `Runs`.
pub(super) type Start = (i64, (Index, Index));

/// One component of a scan's state.
#[derive(Clone, Copy)]
struct Component<'a> {
    term: TermId,
    scan: &'a Scan,
    number: usize,
    ends: &'a Ends,
}

impl Run {
    fn starts_at(&self, start: i64) -> bool {
        self.length == 0 || self.starts.binary_search(&start).is_ok()
    }

    fn then(&self, later: &Run) -> Option<Run> {
        let starts = match self.length {
            0 => later.starts.clone(),
            _ => self.starts.iter().copied().filter(|start| later.starts_at(start + self.length)).collect(),
        };
        let length = self.length + later.length;
        (later.earlier.is_none() && (length == 0 || !starts.is_empty())).then_some(Run {
            starts,
            length,
            earlier: self.earlier,
        })
    }

    /// The run that both are.
    fn and(&self, other: &Run) -> Option<Run> {
        let starts: Rc<[i64]> = self.starts.iter().copied().filter(|&start| other.starts_at(start)).collect();
        let is_same =
            (self.length, self.earlier) == (other.length, other.earlier) && (self.length == 0 || !starts.is_empty());
        is_same.then_some(Run { starts, ..*self })
    }
}

impl Runs {
    fn with<'k>(
        &self,
        other: &Runs,
        mut both: impl FnMut(usize, [Option<&Run>; 2]) -> Option<Run>,
    ) -> Checked<'k, Runs> {
        let origins = [&self.origin, &other.origin];
        require(origins[0] == origins[1] || origins.contains(&&None), "a scan combines elements of different steps")?;
        let pairs = self.threads.iter().zip(other.threads.iter()).enumerate();
        let threads = pairs.map(|(thread, (a, b))| both(thread, [a.as_ref(), b.as_ref()])).collect();
        Ok(Runs { origin: self.origin.clone().or(other.origin.clone()), threads })
    }
}

impl<'k> Checker<'k> {
    pub fn is_scan(&mut self, value: Id, (term, scan): (TermId, &Scan), context: &mut Context<'k>) -> Checked<'k> {
        let mut ends = context.ends_of(self.terms.free(term));
        ends.retain(|(axis, _)| *axis != scan.binder);
        let last = Component { term, scan, number: scan.combine.width() - 1, ends: &ends };
        let runs = self.runs(value, last)?;
        let carried = runs.threads.iter().flatten().find_map(|run| run.earlier);
        let (first, origin) = match carried {
            Some(carried) => self.carry(carried, last).map(|(first, origin)| (Some(first), origin))?,
            None => (None, runs.origin.clone().unwrap_or_default()),
        };
        require(runs.origin.as_ref().is_none_or(|own| *own == origin), "a scan goes on from another step")?;
        let place = scan.position(context.placed(&(scan.at.clone() + origin.1.clone()))?);
        let (base, own, offset) = self.threads.split(&(place + i64::from(!scan.exclusive)))?;
        let is_right = |(run, end): (&Option<Run>, i64)| {
            run.as_ref().is_some_and(|run| {
                let start = end + offset - run.length;
                let has_all =
                    first.map_or(base == 0.into() && is_before_start(scan, start, &origin.1), |first| first == start);
                run.earlier == carried && run.starts_at(start) && has_all
            })
        };
        let is_whole = base == origin.0 && runs.threads.iter().zip(self.threads.table(&own)).all(is_right);
        require(is_whole, "a scan's result does not combine just the elements before it")
    }

    /// Where the tile of an iteration starts, and from what origin, given that its carry has all that lies before.
    fn carry(&mut self, carried: usize, component: Component) -> Checked<'k, Start> {
        let key = (carried, component.term, component.ends.clone());
        if let Some(known) = self.known.carries.get(&key) {
            return Ok(known.clone());
        }
        let (chain, mut found) = (self.chain(carried)?, None);
        let initial = self.runs(self.run.carried[chain[0]].initial, component)?;
        let is_empty = |run: &Option<Run>| run.as_ref().is_some_and(|run| (run.length, run.earlier) == (0, None));
        require(initial.threads.iter().all(is_empty), "a scan does not start from its identity")?;
        for &own in &chain {
            let (next, by) =
                (self.runs(self.run.carried[own].next, component)?, &self.run.loops[self.run.carried[own].by]);
            let origin = next.origin.ok_or("a scan's state does not move on")?;
            let (base, stride) = self.without_counter(&origin.0, own)?;
            let first = next.threads[0].as_ref().and_then(|run| run.starts.first().copied()).unwrap_or_default();
            let is_tile = |run: &Option<Run>| {
                run.as_ref().is_some_and(|run| (run.length, run.earlier) == (stride, Some(own)) && run.starts_at(first))
            };
            let goes_on = match &found {
                Some((earlier, (_, early), step)) => (first, &origin.1, stride) == (*earlier, early, *step),
                None => by
                    .from
                    .as_constant()
                    .is_some_and(|from| is_before_start(component.scan, first + from * stride, &origin.1)),
            };
            let is_forward = (by.to.clone() - by.from.clone()).range().0 >= 0;
            require(
                base == 0.into() && goes_on && is_forward && next.threads.iter().all(is_tile),
                "a scan's state does not take in each tile",
            )?;
            found = Some((first, origin, stride));
        }
        let (first, origin, _) = found.ok_or("a scan has no loop")?;
        self.known.carries.insert(key, (first, origin.clone()));
        Ok((first, origin))
    }

    fn runs(&mut self, value: Id, component: Component) -> Checked<'k, Runs> {
        let key = (value, component.term, component.number, component.ends.clone());
        if let Some(known) = self.known.runs.get(&key) {
            return Ok(known.clone());
        }
        self.spend()?;
        let runs = self.new_runs(value, component).map_err(|doubt| doubt.about(value, component.term))?;
        self.known.runs.insert(key, runs.clone());
        Ok(runs)
    }

    fn new_runs(&mut self, value: Id, component: Component) -> Checked<'k, Runs> {
        let Component { term, scan, number, .. } = component;
        let (identity, count) = (scan.combine.identity(self.terms.kind(term))[number], self.thread.extent as usize);
        let empty = |earlier| Runs {
            origin: None,
            threads: vec![Some(Run { starts: [].into(), length: 0, earlier }); count].into(),
        };
        match self.run.values[value].clone() {
            Value::Const(own) if are_same(own, identity) => Ok(empty(None)),
            Value::Entry(carried) if number + 1 == scan.combine.width() => Ok(empty(Some(carried))),
            Value::Total(inner, axis, _) if axis == scan.binder => self.runs(inner, component),
            Value::Labelled(element, label) => {
                self.element(element, label, component).map_err(|doubt| doubt.at(self.run.labels[label].stmt))
            }
            Value::Shuffled(inner, mask) => {
                let runs = self.runs(inner, component)?;
                Ok(Runs {
                    threads: (0..count).map(|thread| runs.threads.get(thread ^ mask as usize)?.clone()).collect(),
                    ..runs
                })
            }
            _ if let Some((Condition::AtLeastZero(margin), arms)) = self.run.values.guarded(value) => {
                require(
                    axes(margin).iter().all(|&axis| axis == self.thread),
                    "a scan's lanes choose by something else",
                )?;
                let margins = self.threads.table(margin);
                let (then, otherwise) = (self.runs(arms[0], component)?, self.runs(arms[1], component)?);
                then.with(&otherwise, |thread, both| both[usize::from(margins[thread] < 0)].cloned())
            }
            _ => self.combined(value, component),
        }
    }

    fn combined(&mut self, value: Id, component: Component) -> Checked<'k, Runs> {
        let (values, combine, other) = (&self.run.values, component.scan.combine, "a scan applies another function");
        let ([a, b], factor) = match (combine, component.number) {
            (Combine::Monoid(monoid), _) => (values.call(value, monoid.func()).ok_or(other)?, None),
            (Combine::Linear, 0) => (values.call(value, Func::Mul).ok_or(other)?, None),
            (Combine::Linear, _) => {
                let [kept, later] = values.call(value, Func::Add).ok_or(other)?;
                let [earlier, factor] = values.call(kept, Func::Mul).ok_or(other)?;
                ([earlier, later], Some(factor))
            }
            (Combine::LogSumExp, _) => {
                let [a, b] = values
                    .call(value, Func::Select)
                    .and_then(|[_, _, high]| values.call(high, Func::Max))
                    .ok_or(other)?;
                require(combine.apply(&[a], &[b], |func, args| self.run.values.map(func, args)) == [value], other)?;
                ([a, b], None)
            }
        };
        let (earlier, mut later) = (self.runs(a, component)?, self.runs(b, component)?);
        if let Some(factor) = factor {
            later = later.with(&self.runs(factor, Component { number: 0, ..component })?, |_, [a, b]| a?.and(b?))?;
        }
        let commutes = factor.is_none();
        earlier.with(&later, |_, [a, b]| a?.then(b?).or_else(|| b?.then(a?).filter(|_| commutes)))
    }

    fn element(
        &mut self,
        value: Id,
        label: usize,
        Component { term, scan, number, ends }: Component,
    ) -> Checked<'k, Runs> {
        let (axis, identity) = (scan.binder, scan.combine.identity(self.terms.kind(term))[number]);
        let context = &mut self.context(label, scan.elements[number], ends)?;
        self.is_term(value, scan.elements[number], context)?;
        self.beyond(label, axis, ends, &mut |this, context| this.is_constant(value, identity, axis, context))?;

        let early = self.run.labels[label].note.offset.clone();
        require(!early.mentions(axis), "the start of a scanned axis depends on that axis")?;
        let (mut place, mut apart) = (scan.position(placed(&context.at, &(early.clone() + axis), |_| None)?), vec![0]);
        for (atom, stride) in place.clone().parts() {
            if let Atom::Axis(served) = *atom
                && served.name >= FIRST_SERVED
            {
                place = place - Index::from(served) * *stride;
                apart =
                    (0..served.extent as i64).flat_map(|at| apart.iter().map(move |own| own + at * stride)).collect();
            }
        }
        apart.sort_unstable();
        let (base, own, offset) = self.threads.split(&place)?;
        let run = |first: i64| {
            Some(Run { starts: apart.iter().map(|at| first + offset + at).collect(), length: 1, earlier: None })
        };
        Ok(Runs { origin: Some((base, early)), threads: self.threads.table(&own).into_iter().map(run).collect() })
    }
}

/// Whether no element in range comes before this place, however early the axis starts.
fn is_before_start(scan: &Scan, place: i64, early: &Index) -> bool {
    place + if scan.reversed { early.range().1 } else { -early.range().0 } <= 0
}
