//! Totals across loops, by induction: each iteration adds its tile, and the steps that are skipped have only identities.

use super::facts::DataBound;
use super::places::Places;
use super::pointwise::placed;
use super::run::{Carried, FIRST_SERVED};
use super::totals::{Cover, Shift, may_repeat};
use super::value::{Byte, Id, Name, Value};
use super::{Checked, Checker, require};
use crate::flow::{Condition, LARGEST};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Axis, Index};
use superopt_ir::passes::Reduction;
use superopt_ir::scalar::Func;
use superopt_ir::term::{Term, TermId};

/// A symbol that no run has, between these bounds.
fn symbol(number: u32, low: i64, high: i64) -> Index {
    Index::from(Axis { name: FIRST_SERVED / 2 + number, extent: (high - low + 1) as u64 }) + low
}

/// Products that run only if some iteration has left them their left operands.
pub(super) struct Late {
    has_operands: Condition,
    before: Id,
    /// Each with the half of its rows.
    products: Vec<(usize, usize)>,
}

impl<'k> Checker<'k> {
    /// The loops that a register has gone through with nothing between them, each starting where the last ended.
    pub fn chain(&self, last: usize) -> Checked<'k, Vec<usize>> {
        let before = |&own: &usize| {
            if let Value::Exit(own) = self.run.values[self.run.carried[own].initial] { Some(own) } else { None }
        };
        let mut chain = Vec::from_iter(std::iter::successors(Some(last), before));
        chain.reverse();
        let loops = Vec::from_iter(chain.iter().map(|&own| &self.run.loops[self.run.carried[own].by]));
        let is_unbroken =
            loops.windows(2).all(|pair| (&pair[0].to, pair[0].outside) == (&pair[1].from, pair[1].outside));
        require(is_unbroken && loops.iter().all(|own| own.step == 1), "the loops of a pass leave out steps")?;
        Ok(chain)
    }

    /// An iteration's base without its loop's counter, and how far it moves with that.
    pub fn without_counter(&self, base: &Index, carried: usize) -> Checked<'k, (Index, i64)> {
        let counter = self.run.loops[self.run.carried[carried].by].counter;
        let stride = base.stride(counter).filter(|&stride| stride != 0).ok_or("a loop does not move along its axis")?;
        Ok((base.clone() - Index::from(counter) * stride, stride))
    }

    pub fn late_products(&self, value: Id) -> Option<Late> {
        let values = &self.run.values;
        let [condition, mut sum, before] = values.call(value, Func::Select)?;
        let mut products = matches!(values[before], Value::Entry(_) | Value::Exit(_)).then(Vec::new)?;
        while sum != before {
            let Value::Total(inner, ..) = values[sum] else { return None };
            let Value::Product { before, product, half } = values[inner] else { return None };
            products.push((product, half));
            sum = before;
        }
        let Value::Guard(condition) = &values[condition] else { return None };
        Some(Late { has_operands: condition.clone(), before, products })
    }

    pub fn with_late_products(&mut self, value: Id, goal: usize) -> Checked<'k, Cover> {
        match self.late_products(value).map(|late| (self.run.values[late.before].clone(), late)) {
            Some((Value::Entry(carried), _)) => {
                Ok(Cover { earlier: Some((carried, Shift::Any)), late: Some(value), ..Cover::default() })
            }
            Some((Value::Exit(carried), late)) => self.after_loops(carried, Some(late), goal),
            _ => Err("products are added only sometimes".into()),
        }
    }

    /// For each late product, the bytes of carried registers at which its left elements start.
    fn pending(&self, late: &Late) -> Checked<'k, Vec<Vec<Byte>>> {
        let start = |&element: &Id| {
            if let Value::Bytes(byte, _) = self.run.values[element] {
                Ok(byte)
            } else {
                Err("a late operand is not carried".into())
            }
        };
        late.products
            .iter()
            .map(|&(product, half)| self.run.products[product].left[half].iter().map(start).collect())
            .collect()
    }

    /// Checks the late products of one loop or of the end, given those before. Gives the operands that the loop leaves.
    fn handed_on(
        &mut self,
        late: &Late,
        (chain, at): (&[usize], usize),
        left: &[Vec<Byte>],
    ) -> Checked<'k, Vec<Vec<Byte>>> {
        let loops = Vec::from_iter(chain.iter().map(|&own| self.run.carried[own].by));
        let (mut taken, mut leaves) = (self.pending(late)?, self.pending(late)?);
        for (taken, leaves) in taken.iter_mut().flatten().zip(leaves.iter_mut().flatten()).filter(|_| at < chain.len())
        {
            let Value::Entry(own) = self.run.values[taken.of] else {
                return Err("a late operand is not carried".into());
            };
            require(self.run.carried[own].by == loops[at], "a late operand is carried by another loop")?;
            (taken.of, leaves.of) = (self.run.carried[own].initial, self.run.values.add(Value::Exit(own)));
        }
        require(at == 0 || taken == left, "a late product does not take what the step before left")?;

        if self.known.late.insert((loops.clone(), at, late.has_operands.clone())) {
            let all = Vec::from_iter(loops.iter().map(|&own| &self.run.loops[own]));
            let mut is_first = Vec::from_iter(all[..at].iter().map(|own| Condition::at_most(&own.to, &own.from)));
            is_first.extend(all.get(at).map(|own| Condition::at_most(&own.counter.into(), &own.from)));
            let path = all.get(at).map_or(all[0].outside, |own| own.inside);
            let (facts, is_first) = (self.facts_of(path), Condition::All(is_first));
            let wrong =
                [[is_first.clone(), late.has_operands.clone()], [is_first.not(), late.has_operands.clone().not()]];
            if !wrong.into_iter().all(|both| self.are_impossible(&facts.with(Condition::All(both.into())), &[])) {
                self.known.late.clear();
                return Err("late products do not run just when a step has left them operands".into());
            }
        }
        Ok(leaves)
    }

    /// The late products, with the operands that an iteration of their loop computes.
    fn when_left(&mut self, late: &Late, leaves: &[Vec<Byte>], goal: usize) -> Checked<'k, Cover> {
        let mut cover = Cover::default();
        for (&(product, half), bytes) in late.products.iter().zip(leaves) {
            let mut left = Vec::new();
            for byte in bytes {
                let Value::Exit(own) = self.run.values[byte.of] else {
                    return Err("a late operand is not carried".into());
                };
                left.push(self.run.values.element(
                    self.run.carried[own].next,
                    self.run.products[product].dtype,
                    byte.number,
                ));
            }
            let own = self.products(product, half, Some(&left), goal)?;
            cover = self.merged(cover, own)?;
        }
        Ok(cover)
    }

    pub fn after_loops(&mut self, last: usize, last_late: Option<Late>, goal: usize) -> Checked<'k, Cover> {
        let chain = self.chain(last)?;
        require(self.cover(self.run.carried[chain[0]].initial, goal)?.is_empty(), "a total does not start empty")?;
        let (mut whole, mut left) = (Cover::default(), Vec::new());
        for (at, &carried) in chain.iter().enumerate() {
            let Carried { by, next, .. } = self.run.carried[carried];
            let mut step = self.cover(next, goal)?;
            let late = step.late.take().and_then(|late| self.late_products(late));
            require(late.is_some() == last_late.is_some(), "some late products never run")?;
            if let Some(late) = late {
                left = self.handed_on(&late, (&chain, at), &left)?;
                let own = self.when_left(&late, &left, goal)?;
                step = self.merged(step, own)?;
            }
            let (_, first) = step.earlier.take().filter(|(own, _)| *own == carried).ok_or("a step loses the total")?;
            whole.shift = match (first, step.shift) {
                (Shift::Running(old), Shift::Running(new)) if let Value::Entry(max) = self.run.values[old] => {
                    let own = &self.run.carried[max];
                    let is_kept =
                        (own.by, own.next) == (by, new) && (at == 0 || whole.shift == Shift::Running(own.initial));
                    require(is_kept, "a sum does not follow its max from step to step")?;
                    Shift::Running(self.run.values.add(Value::Exit(max)))
                }
                _ => whole.shift.and(first)?.and(step.shift)?.and(Shift::Exact)?,
            };
            let places = step.settled()?;
            let (base, period) = self.without_counter(&places.base, carried)?;
            let all = Places { base, period, ..places.clone() };
            require(places.period == 0 && whole.places.as_ref().is_none_or(|own| *own == all), "the steps differ")?;
            (whole.places, whole.label) = (Some(all), step.label);
        }
        if let Some(late) = last_late {
            self.handed_on(&late, (&chain, chain.len()), &left)?;
            self.when_left(&late, &left, goal)?;
        }
        self.skips_nothing(&chain, whole.settled()?, goal)?;
        if let Shift::Running(max) = whole.shift {
            let of_max = self.max_of(goal)?;
            whole.shift = self.shift_of(max, of_max)?;
        }
        Ok(whole)
    }

    /// No step runs twice, and each summand of a step that does not run is out of range or masked.
    fn skips_nothing(&mut self, chain: &[usize], places: &Places, goal: usize) -> Checked<'k> {
        let label = self.run.carried[chain[0]].label.ok_or("a total has no label")?;
        let key = (Vec::from_iter(chain.iter().map(|&own| self.run.carried[own].by)), label, places.clone(), goal);
        if self.known.skips.contains(&key) {
            return Ok(());
        }
        let Reduction { term, monoid, axis, .. } = self.reduction(goal);
        let mut context = self.context_of(label, &self.known.goals[goal].ends.clone(), Some(axis));
        let (low, high) = self.threads.span(places).ok_or("a total has no summand")?;
        let within = places.base.clone() + symbol(0, low, high) - context.placed(&places.early)?;
        let reach = (within.range().0.abs().max(within.range().1.abs()).saturating_add(axis.extent as i64))
            / places.period.abs()
            + 1;
        require(reach.saturating_mul(places.period.abs()) < LARGEST, "a loop is too long")?;
        let step = symbol(1, -reach, reach);
        context.at.retain(|(own, _)| *own != axis);
        context.at.push((axis, within + step.clone() * places.period));

        let (masks, limits) = &self.spec.masks[&term];
        let mut counts = vec![Condition::between(context.coordinate(axis)?, 0, axis.extent as i64 - 1)];
        counts.extend(masks.iter().filter_map(|mask| context.placed(mask).ok()).map(Condition::AtLeastZero));
        let limits = limits
            .iter()
            .filter_map(|own| Some((context.placed(&own.index).ok()?, own.sign, self.at(own.data, &context.at)?)));
        let limits: Vec<DataBound> = limits.collect();
        let ends =
            Vec::from_iter(key.0.iter().map(|&own| [self.run.loops[own].from.clone(), self.run.loops[own].to.clone()]));
        for skipped in
            [Condition::at_most(&ends[0][0], &step).not(), Condition::at_most(&ends[ends.len() - 1][1], &step)]
        {
            let facts = context.facts.with(skipped).with(Condition::All(counts.clone()));
            require(self.are_impossible(&facts, &limits), "a loop may skip summands that count")?;
        }
        let runs = |[from, to]: &[Index; 2]| {
            Condition::All(vec![Condition::at_most(from, &step), Condition::at_most(to, &step).not()])
        };
        for (a, b) in (2..ends.len()).flat_map(|b| (0..b - 1).map(move |a| (a, b))).filter(|_| !may_repeat(monoid)) {
            let facts = context.facts.with(runs(&ends[a])).with(runs(&ends[b]));
            require(self.are_impossible(&facts, &[]), "a step may run twice")?;
        }
        self.known.skips.insert(key);
        Ok(())
    }

    /// A limit's data at some coordinates.
    fn at(&mut self, term: TermId, at: &[(Axis, Index)]) -> Option<Id> {
        let (terms, place) = (self.terms, |index| placed(at, index, |_| None).ok());
        let value = match &terms[term] {
            Term::Const(value) => Value::Const(*value),
            Term::Index(index) => return Some(self.run.values.index(place(index)?)),
            Term::Test(index) => Value::Guard(Condition::AtLeastZero(place(index)?)),
            Term::Read(tensor, offset, _) => {
                let (dtype, name) =
                    (self.witness.fusion.tensor(*tensor).dtype, Name { formula: offset[0].clone(), rest: 0.into() });
                Value::Read { tensor: *tensor, dtype, name, offset: Some(place(&offset[0])?) }
            }
            Term::Map(Func::Cast(DType::I64), args) if terms.kind(args[0]) == Kind::Int => return self.at(args[0], at),
            Term::Map(func, args) => {
                Value::Map(*func, args.iter().map(|&arg| self.at(arg, at)).collect::<Option<_>>()?)
            }
            Term::Reduce(..) | Term::Scan(_) => return None,
        };
        Some(self.run.values.add(value))
    }
}
