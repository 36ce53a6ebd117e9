//! A total has taken in each summand of its reduction once, and nothing else but identities.

use super::places::{Places, is_whole};
use super::pointwise::{Context, Ends, are_same, placed};
use super::value::{Id, Value};
use super::{Checked, Checker, require};
use crate::flow::{Place, Posted};
use superopt_ir::dtype::DType;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::masks;
use superopt_ir::passes::Reduction;
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::TermId;

/// What a sum has in the place of the max that it may be streamed with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Shift {
    /// It makes no difference.
    #[default]
    Any,
    Exact,
    /// A max of some of the scores, among them those of all the summands. The sum has 0 for it while it is -inf.
    Running(Id),
}

impl Shift {
    pub fn and<'k>(self, other: Shift) -> Checked<'k, Shift> {
        require(self == other || [self, other].contains(&Shift::Any), "a sum is not rescaled to its max")?;
        Ok(if self == Shift::Any { other } else { self })
    }
}

/// The reduction that a value should be a part of.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Goal {
    pub term: TermId,
    pub ends: Ends,
    /// In a search of places in 32 bits, what stands for none.
    nowhere: Option<i64>,
}

/// What a total has taken in.
#[derive(Clone, Default)]
pub(super) struct Cover {
    pub places: Option<Places>,
    pub shift: Shift,
    /// It includes a register as earlier iterations left it, which must have this shift.
    pub earlier: Option<(usize, Shift)>,
    /// With that, the products that the previous iteration left to this one.
    pub late: Option<Id>,
    /// The products of limbs, until all that belong together are there.
    pub limbs: Vec<([usize; 2], Places)>,
    /// One summand's.
    pub label: Option<usize>,
    /// No tags come from other blocks, so it must go to the register that it was sent from.
    pub sent_from: Option<usize>,
}

impl Cover {
    pub fn is_empty(&self) -> bool {
        self.places.is_none() && self.earlier.is_none() && self.limbs.is_empty()
    }

    fn has_shift<'k>(&mut self, shift: Shift) -> Checked<'k> {
        if let (Some((_, first)), Shift::Any) = (&mut self.earlier, self.shift) {
            *first = shift;
        }
        self.shift = self.shift.and(shift)?;
        Ok(())
    }

    /// The places of one that is not in the middle of anything.
    pub fn settled<'k>(&self) -> Checked<'k, &Places> {
        let is_settled = self.earlier.is_none() && self.limbs.is_empty() && self.sent_from.is_none();
        Ok(self.places.as_ref().filter(|_| is_settled).ok_or("a total is used before it is finished")?)
    }
}

pub(super) fn may_repeat(monoid: Monoid) -> bool {
    matches!(monoid, Monoid::Max | Monoid::Min)
}

impl<'k> Checker<'k> {
    pub fn goal(&mut self, term: TermId, ends: Ends) -> usize {
        self.known.goals.number(Goal { term, ends, nowhere: None })
    }

    pub fn reduction(&self, goal: usize) -> Reduction {
        self.spec.reductions[&self.known.goals[goal].term]
    }

    pub fn is_total(&mut self, value: Id, term: TermId, context: &mut Context<'k>) -> Checked<'k> {
        let goal = self.goal(term, context.ends_of(self.terms.free(term)));
        let shift = match self.unless_empty(value).filter(|_| context.max == Some(term)) {
            Some(max) => self.shift_of(max, goal)?,
            None => {
                let cover = self.cover(value, goal)?;
                require(self.is_complete(cover.settled()?, goal), "a total misses summands, or has some twice")?;
                cover.shift.and(Shift::Exact)?;
                if context.max == Some(term) { Shift::Exact } else { Shift::Any }
            }
        };
        context.shift = context.shift.and(shift)?;
        Ok(())
    }

    fn is_complete(&mut self, places: &Places, goal: usize) -> bool {
        let Reduction { axis, monoid, .. } = self.reduction(goal);
        if let Some(&known) = self.known.complete.get(&(places.clone(), goal)) {
            return known;
        }
        let (lists, _) = self.threads.spelled_out(places);
        let is_complete =
            places.base == 0.into() && lists.iter().all(|own| is_whole(own, places, axis, may_repeat(monoid)));
        self.known.complete.insert((places.clone(), goal), is_complete);
        is_complete
    }

    /// The max in a value that is that max, or 0 if it is -inf.
    fn unless_empty(&self, value: Id) -> Option<Id> {
        let values = &self.run.values;
        let [is_empty, zero, max] = values.call(value, Func::Select)?;
        let [own, never] = values.call(is_empty, Func::Eq)?;
        (own == max && values.is_real(never, f32::NEG_INFINITY) && values.is_real(zero, 0.0)).then_some(max)
    }

    /// That of the max that a sum may be streamed with.
    pub fn max_of(&mut self, sum: usize) -> Checked<'k, usize> {
        let max = self.reduction(sum).stream.ok_or("a sum that has no max is rescaled")?.max;
        let mut ends = self.known.goals[sum].ends.clone();
        ends.retain(|(axis, _)| self.terms.free(max).contains(axis));
        Ok(self.goal(max, ends))
    }

    pub fn shift_of(&mut self, max: Id, goal: usize) -> Checked<'k, Shift> {
        let cover = self.cover(max, goal)?;
        require(cover.sent_from.is_none(), "a max comes from another block")?;
        let is_complete = cover.settled().is_ok_and(|places| self.is_complete(places, goal));
        Ok(if is_complete { Shift::Exact } else { Shift::Running(max) })
    }

    pub fn cover(&mut self, value: Id, goal: usize) -> Checked<'k, Cover> {
        if let Some(known) = self.known.covers.get(&(value, goal)) {
            return known.clone();
        }
        self.spend()?;
        let cover = self.new_cover(value, goal).map_err(|doubt| doubt.about(value, self.known.goals[goal].term));
        self.known.covers.insert((value, goal), cover.clone());
        cover
    }

    fn new_cover(&mut self, value: Id, goal: usize) -> Checked<'k, Cover> {
        let Reduction { term, monoid, axis, .. } = self.reduction(goal);
        let identity = self.known.goals[goal].nowhere.map_or(monoid.identity(self.terms.kind(term)), Scalar::Int);
        match self.run.values[value].clone() {
            Value::Const(own) if are_same(own, identity) => Ok(Cover::default()),
            Value::Total(inner, along, cell) if along == axis => {
                let cover = self.cover(inner, goal)?;
                require(cover.sent_from.is_none_or(|own| own == cell), "a total is merged with another's part")?;
                Ok(Cover { sent_from: None, ..cover })
            }
            Value::Labelled(summand, label) => {
                self.summand(summand, label, goal).map_err(|doubt| doubt.at(self.run.labels[label].stmt))
            }
            Value::Map(func, args) if func == monoid.func() => {
                let (a, mut b) = (self.cover(args[0], goal)?, self.cover(args[1], goal)?);
                // After such steps a thread's max has the same earlier iterations as those that it is merged with.
                if may_repeat(monoid) && matches!(self.run.values[args[1]], Value::Shuffled(own, _) if own == args[0]) {
                    b.earlier = None;
                } else if matches!(self.run.values[args[1]], Value::Shuffled(..)) {
                    b.settled()?;
                }
                let [a, b] = [a, b].map(|own| self.with_whole_limbs(own));
                self.merged(a?, b?)
            }
            Value::Map(Func::Mul, _) if monoid == Monoid::Sum => self.rescaled(value, goal),
            Value::Map(Func::Select, _) if self.late_products(value).is_some() => self.with_late_products(value, goal),
            Value::Map(Func::Select, args) if let Some(nowhere) = self.nowhere(&args, goal) => {
                let search = self.known.goals.number(Goal { nowhere: Some(nowhere), ..self.known.goals[goal].clone() });
                let cover = self.cover(args[2], search)?;
                cover.settled()?;
                Ok(cover)
            }
            Value::Product { before, product, half } => {
                let (before, own) = (self.cover(before, goal)?, self.products(product, half, None, goal)?);
                self.merged(before, own)
            }
            Value::Shuffled(inner, mask) => {
                let (cover, route) = (self.cover(inner, goal)?, self.threads.flip(mask));
                // A mark that no loop accepts: only the merge above takes it off.
                let earlier = cover.earlier.map(|(_, shift)| (usize::MAX, shift));
                self.moved(Cover { earlier, ..cover }, route, goal)
            }
            Value::Shared { place, byte, .. } => self.posted(place, byte, goal),
            Value::Entry(carried) => Ok(Cover { earlier: Some((carried, Shift::Any)), ..Cover::default() }),
            Value::Exit(carried) => self.after_loops(carried, None, goal),
            _ => Err("a total takes in something that is no summand".into()),
        }
    }

    pub fn merged(&mut self, mut a: Cover, mut b: Cover) -> Checked<'k, Cover> {
        require(a.earlier.is_none() || b.earlier.is_none(), "a total is counted twice")?;
        require(a.sent_from.zip(b.sent_from).is_none_or(|(a, b)| a == b), "parts of two totals are merged")?;
        a.has_shift(b.shift)?;
        b.has_shift(a.shift)?;
        let places = match (a.places, b.places) {
            (Some(a), Some(b)) => Some(self.threads.union(a, &b)?),
            (a, b) => a.or(b),
        };
        Ok(Cover {
            places,
            shift: a.shift,
            earlier: a.earlier.or(b.earlier),
            late: a.late.or(b.late),
            limbs: [a.limbs, b.limbs].concat(),
            label: a.label.or(b.label),
            sent_from: a.sent_from.or(b.sent_from),
        })
    }

    /// What stands for no place, if this choice turns that into the identity of a search.
    fn nowhere(&self, choice: &[Id], goal: usize) -> Option<i64> {
        let (values, Reduction { term, monoid, .. }) = (&self.run.values, self.reduction(goal));
        let nowhere = if monoid == Monoid::Min { i32::MAX.into() } else { -1 };
        let [found, own] = values.call(choice[0], Func::Eq)?;
        let constants = [values.as_constant(own)?, values.as_constant(choice[1])?];
        let is_search = masks::search(self.terms, term).is_some() && self.known.goals[goal].nowhere.is_none();
        (is_search && found == choice[2] && constants == [Scalar::Int(nowhere), monoid.identity(self.terms.kind(term))])
            .then_some(nowhere)
    }

    fn summand(&mut self, value: Id, label: usize, goal: usize) -> Checked<'k, Cover> {
        let (Goal { term, ends, nowhere }, Reduction { monoid, axis, body, stream, .. }) =
            (self.known.goals[goal].clone(), self.reduction(goal));
        let mut context = self.context(label, body, &ends)?;
        context.max = stream.map(|stream| stream.max);
        let (masked, identity) = match nowhere.zip(masks::search(self.terms, term)) {
            None => {
                let outcome = self.is_term(value, body, &mut context);
                self.unless_impossible(outcome, &context)?;
                (value, monoid.identity(self.terms.kind(term)))
            }
            Some((nowhere, [holds, place])) => {
                let [always, none] =
                    [Scalar::Bool(true), Scalar::Int(nowhere)].map(|own| self.run.values.add(Value::Const(own)));
                let [test, own, otherwise] = self.run.values.call(value, Func::Select).unwrap_or([always, value, none]);
                require(otherwise == none, "a search has the wrong identity")?;
                self.is_term(test, holds, &mut context)?;
                // The places of a search fit.
                self.is_term(
                    self.run.values.call(own, Func::Cast(DType::I32)).map_or(own, |[own]| own),
                    place,
                    &mut context,
                )?;
                (test, Scalar::Bool(false))
            }
        };
        self.beyond(label, axis, &ends, &mut |this, context| this.is_constant(masked, identity, axis, context))?;
        self.at_label(label, context.shift, goal)
    }

    /// The cover of the one summand that has this label.
    pub fn at_label(&mut self, label: usize, shift: Shift, goal: usize) -> Checked<'k, Cover> {
        let (Reduction { term, axis, .. }, own) = (self.reduction(goal), &self.run.labels[label]);
        let early = &own.note.offset;
        let is_kept = self
            .terms
            .free_in(std::slice::from_ref(early))
            .iter()
            .all(|own| *own != axis && self.terms.free(term).contains(own));
        require(is_kept, "the start of a reduced axis depends on an axis that its total lacks")?;
        let places = self.threads.single(&placed(&own.at, &(early.clone() + axis), |_| None)?, early)?;
        if let Shift::Running(max) = shift {
            let of_max = self.max_of(goal)?;
            let scores = self.cover(max, of_max)?.places;
            require(
                scores.is_some_and(|scores| self.threads.has_all(&scores, &places)),
                "a max lacks a summand's score",
            )?;
        }
        Ok(Cover { places: Some(places), shift, label: Some(label), ..Cover::default() })
    }

    /// A sum times `exp(old max - new max)`, as often as its body has that factor.
    fn rescaled(&mut self, value: Id, goal: usize) -> Checked<'k, Cover> {
        let (of_max, Reduction { axis, stream, .. }) = (self.max_of(goal)?, self.reduction(goal));
        let (values, mut sum, mut factors) = (&self.run.values, value, Vec::new());
        for _ in 0..stream.map_or(0, |stream| stream.power) {
            let product = if let Value::Total(inner, along, _) = values[sum]
                && along == axis
            {
                inner
            } else {
                sum
            };
            let [before, factor] =
                values.call(product, Func::Mul).ok_or("a sum is not rescaled as often as it must be")?;
            sum = before;
            factors.push(factor);
        }
        factors.dedup();
        let gap = if let [factor] = factors[..] { values.call(factor, Func::Exp) } else { None };
        let [old, shift] =
            gap.and_then(|[gap]| values.call(gap, Func::Sub)).ok_or("a sum is rescaled by something else")?;
        let new = self.unless_empty(shift).unwrap_or(shift);
        let (mut cover, from, to) = (self.cover(sum, goal)?, self.shift_of(old, of_max)?, self.shift_of(new, of_max)?);
        if to != Shift::Exact {
            let (old, grown) = (self.cover(old, of_max)?, self.cover(new, of_max)?);
            let has_grown = old.earlier == grown.earlier
                && old.places.is_none_or(|old| grown.places.is_some_and(|grown| self.threads.has_all(&grown, &old)));
            require(has_grown && new != shift, "a sum is rescaled to a max that may be smaller, or -inf")?;
        }
        cover.has_shift(from)?;
        Ok(Cover { shift: to, ..cover })
    }

    /// The cover as other threads get it. They must have the same max.
    pub fn moved(&mut self, mut cover: Cover, route: usize, goal: usize) -> Checked<'k, Cover> {
        require(cover.limbs.is_empty() && cover.sent_from.is_none(), "a total is passed on before it is whole")?;
        if let Shift::Running(max) = cover.shift {
            let of_max = self.max_of(goal)?;
            let own = self.cover(max, of_max)?.places.ok_or("a max has no scores")?.lanes;
            let theirs = self.threads.moved(own, route, 0);
            let are_equal = self.threads.includes([own, theirs]) && self.threads.includes([theirs, own]);
            require(are_equal, "threads add up sums that have different maxima")?;
        }
        cover.places.iter_mut().for_each(|places| places.lanes = self.threads.moved(places.lanes, route, 0));
        Ok(cover)
    }

    /// A total that another warp or block has left in shared memory.
    fn posted(&mut self, place: Place, byte: u32, goal: usize) -> Checked<'k, Cover> {
        let Posted { writes, senders, rank } =
            self.arrivals.posted(place, byte).ok_or("a part of a total has no one sender")?;
        let mut sent = writes.iter().map(|(write, byte)| {
            let write = self.run.writes.get(write)?;
            (*byte == 0 && write.note.is_none()).then_some((write.elements[0], write.cell))
        });
        let first = sent.next().flatten();
        let (value, cell) =
            first.filter(|_| sent.all(|own| own == first)).ok_or("a part of a total has no one source")?;
        let (cover, route) = (self.cover(value, goal)?, self.threads.route(senders.clone()));
        cover.settled()?;
        let mut cover = self.moved(cover, route, goal)?;
        let Some(rank) = rank else { return Ok(cover) };

        let (cluster, blocks) = (i64::from(self.kernel.cluster), self.run.blocks.clone());
        let in_peer = |index: &Index| {
            let peer = |&(own, first): &(Axis, i64)| {
                (Index::from(own) + first).floor_div(cluster) * cluster + i64::from(*rank) - first
            };
            index.substitute(&mut |atom| blocks.iter().find(|(own, _)| *atom == Atom::Axis(*own)).map(peer))
        };
        let label = &self.run.labels[cover.label.ok_or("a total has no summand")?];
        let kept =
            self.terms.free(self.reduction(goal).term).iter().map(|&axis| placed(&label.at, &axis.into(), |_| None));
        let ends = self.known.goals[goal].ends.iter().map(|(_, end)| Ok(end.clone()));
        for coordinate in kept.chain(ends).collect::<Checked<Vec<_>>>()? {
            let (uniform, own, _) = self.threads.split(&coordinate)?;
            let table = self.threads.table(&own);
            let is_same = (0..)
                .zip(self.threads.senders(route))
                .all(|(at, sender)| sender.is_none_or(|own| table[own] == table[at]));
            let facts = self.facts_of(0);
            let is_same = is_same && self.are_equal(&facts, &in_peer(&uniform), &uniform);
            require(is_same, "blocks merge totals that have different coordinates")?;
        }
        cover.shift.and(Shift::Exact)?;
        for places in cover.places.iter_mut() {
            let (base, stay) = (in_peer(&places.base), self.threads.flip(0));
            places.lanes = self.threads.moved(places.lanes, stay, base.constant());
            places.base = base.clone() - base.constant();
        }
        Ok(Cover { sent_from: Some(cell), ..cover })
    }
}
