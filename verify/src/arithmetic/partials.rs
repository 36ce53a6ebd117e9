//! The partial results that warps and blocks store for a later merge have each summand once between them.

use super::places::{Places, is_whole};
use super::pointwise::Context;
use super::spec::Partial;
use super::totals::{Shift, may_repeat};
use super::value::Id;
use super::{Checked, Checker, require};
use superopt_ir::index::Index;
use superopt_ir::term::TensorId;

/// What the stores of a tensor of partial results have taken in, and which part each is stored as.
pub(super) type Share = (Places, Index);

const UNEVEN: &str = "the parts of a split reduction do not have each summand once";

impl<'k> Checker<'k> {
    pub fn is_partial(
        &mut self,
        value: Id,
        (tensor, partial): (TensorId, &Partial),
        context: &mut Context<'k>,
    ) -> Checked<'k> {
        let goal = self.goal(partial.term, context.ends_of(self.terms.free(partial.term)));
        let cover = self.cover(value, goal)?;
        let share = (cover.settled()?.clone(), context.coordinate(partial.part)?.clone());
        match (cover.shift, partial.max) {
            (Shift::Running(max), Some(_)) => {
                let of_max = self.max_of(goal)?;
                require(*self.cover(max, of_max)?.settled()? == share.0, "a partial sum has another part's max")?
            }
            (shift, max) => require(
                shift == Shift::Any || (shift, max) == (Shift::Exact, None),
                "a partial sum has the wrong shift",
            )?,
        }
        require(*self.known.shares.entry(tensor).or_insert(share.clone()) == share, UNEVEN)
    }

    /// Keeps which part a block stores its warps' merged results as.
    pub fn note_part(&mut self, tensor: TensorId, context: &Context<'k>) -> Checked<'k> {
        let Some((_, axis)) = self.spec.partials.values().find_map(|own| own.outer.filter(|(own, _)| *own == tensor))
        else {
            return Ok(());
        };
        let part = context.coordinate(axis)?;
        require(self.known.parts.entry(tensor).or_insert(part.clone()) == part, UNEVEN)
    }

    /// For when all of a kernel's stores have been seen.
    pub fn parts_are_whole(&self) -> Checked<'k> {
        for (tensor, share @ (places, part)) in &self.known.shares {
            let partial = self.spec.partials[tensor];
            require(
                partial.max.is_none_or(|max| self.known.shares.get(&max) == Some(share)),
                "a partial sum has another part's max",
            )?;
            let (lists, of_threads) = self.threads.spelled_out(places);
            let outer = partial.outer.map(|(tensor, axis)| Ok((self.known.parts.get(&tensor).ok_or(UNEVEN)?, axis)));
            let (warps, table, blocks) = match self.threads.split(part)? {
                (uniform, ..) if uniform == 0.into() => (
                    partial.part.extent,
                    self.threads.table(part),
                    outer.transpose().map_err(|cause: &'static str| cause)?,
                ),
                _ if outer.is_none() => (1, vec![0; of_threads.len()], Some((part, partial.part))),
                _ => return Err(UNEVEN.into()),
            };
            let mut numbers = Vec::new();
            for warp in 0..warps as i64 {
                let mut own =
                    of_threads.iter().zip(&table).filter(|(_, at)| **at == warp).filter_map(|(list, _)| *list);
                let first = own.next().filter(|&first| own.all(|other| other == first)).ok_or(UNEVEN)?;
                numbers.extend(&lists[first]);
            }
            let mut base = places.base.clone();
            if let Some((part, axis)) = blocks {
                let apart = base.parts().first().zip(part.parts().first()).map_or(0, |(own, unit)| own.1 / unit.1);
                require(!part.mentions(self.thread), UNEVEN)?;
                base = base - part.clone() * apart;
                numbers =
                    (0..axis.extent as i64).flat_map(|at| numbers.iter().map(move |own| own + at * apart)).collect();
            }
            let start = base.as_constant().ok_or(UNEVEN)?;
            numbers.iter_mut().for_each(|number| *number += start);
            numbers.sort_unstable();
            let reduction = self.spec.reductions[&partial.term];
            require(is_whole(&numbers, places, reduction.axis, may_repeat(reduction.monoid)), UNEVEN)?;
        }
        Ok(())
    }
}
