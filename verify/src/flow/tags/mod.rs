//! Follows coordinates from global memory through shared memory and registers to matrix instructions and stores.
//!
//! One axis is followed at a time, to a fixed point. A global load gives its registers the coordinates of its note,
//! which `bounds` has held to its address. Everything else is derived from the instructions' layouts.

mod products;
mod shared;

use super::arrivals::{Arrivals, Traced};
use super::footprint::Site;
use super::halos;
use super::moves::{Action, Cell, Meant, Move, Moves, PADDING, counter_axis, moves, previous_axis};
use super::sources::{Chunks, Flows, Turn};
use super::tag::{Column, Pin, Tag, Tags};
use super::verdict::{Checked, Failure, unknown};
use super::walk::Counter;
use crate::deadline::{Deadline, OUT_OF_TIME};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use superopt_ir::index::Axis;
use superopt_ir::thread::{Address, Kernel, Space, Stmt};

/// What all axes share.
struct Paths<'a, 'k> {
    moves: &'a Moves<'k>,
    flows: &'a Flows<'k>,
    by_site: FxHashMap<Site, &'a Move<'k>>,
    origins: FxHashMap<Site, Vec<Traced<'a>>>,
}

struct Follower<'a, 'k> {
    paths: &'a Paths<'a, 'k>,
    tags: &'a mut Tags<'k>,
    axis: Axis,
    /// `None` where every thread's tag is free.
    cells: Vec<Option<Column>>,
    /// The cells that this round has read, and whether one of them has changed since.
    was_read: Vec<bool>,
    is_stale: bool,
    /// The number of the move that is being followed.
    position: usize,
    /// The pairs of tags, with their ranks, that this round has compared in every cluster of a class.
    agreed: FxHashSet<(Turn, [u32; 2], [Tag; 2])>,
    failure: Option<Failure<'k>>,
}

/// The tags that a note gives to the bytes of an access.
struct Claim {
    column: Column,
    constant: i64,
    /// The tag grows by 1 every `period` bytes, and starts again every `extent` times.
    period: usize,
    extent: usize,
}

impl Claim {
    fn at(&self, thread: usize, byte: usize) -> Tag {
        self.column[thread].plus(self.constant + (byte / self.period % self.extent) as i64)
    }
}

pub(super) fn check<'k>(kernel: &'k Kernel, flows: &Flows<'k>, deadline: Deadline) -> Checked<'k, Arrivals<'k>> {
    let moves = moves(kernel)?;
    let doubt = match halos::check(&moves) {
        Err(failure) if failure.is_refuted => return Err(failure),
        other => other.err().map(|failure| *failure),
    };
    let is_transfer =
        |step: &&Move| !matches!(step.action, Action::Compute { .. } | Action::Take { .. } | Action::Carry { .. });
    let transfers = moves.moves.iter().filter(is_transfer);
    let (mut origins, mut chunks) = (FxHashMap::default(), Chunks::default());
    let mut axes: BTreeSet<Axis> = moves.cells.iter().filter_map(|cell| cell.total).collect();
    axes.extend(moves.moves.iter().flat_map(|step| &step.meant).flat_map(|meant| &meant.at).map(|(axis, _)| *axis));
    for step in transfers.clone() {
        for site in [0, 1].map(|operand| (step.site.0, step.site.1, operand)) {
            let sightings = flows.by_site.get(&site).into_iter().flatten();
            let found = sightings.map(|sighting| Ok((sighting, flows.origins(sighting, moves.grain, &mut chunks)?)));
            origins.insert(site, found.collect::<Checked<Vec<_>>>()?);
        }
    }
    let paths =
        Paths { moves: &moves, flows, by_site: transfers.clone().map(|step| (step.site, step)).collect(), origins };
    let is_unexplained =
        |step: &&Move| matches!(&step.action, Action::Product { sum, .. } if moves.cells[sum[0]].total.is_none());
    let mut outcome = doubt.or(transfers.clone().find(is_unexplained).map(|step| Failure {
        is_refuted: false,
        cause: "no note says which axis the product contracts".into(),
        stmt: Some(step.stmt),
    }));
    let mut tags = Tags::new(kernel);
    for axis in axes.into_iter().filter(|axis| axis.extent > 1) {
        let (cells, was_read, agreed) = (vec![None; moves.cells.len()], Vec::new(), FxHashSet::default());
        let mut follower = Follower {
            paths: &paths,
            tags: &mut tags,
            axis,
            cells,
            was_read,
            is_stale: true,
            position: 0,
            agreed,
            failure: None,
        };
        follower.cells[PADDING] = Some(vec![Tag::Padding; kernel.threads as usize].into());
        while std::mem::take(&mut follower.is_stale) {
            if deadline.has_passed() {
                return unknown(None, OUT_OF_TIME);
            }
            (follower.was_read, follower.failure) = (vec![false; moves.cells.len()], None);
            follower.agreed.clear();
            for (position, step) in moves.moves.iter().enumerate() {
                follower.position = position;
                follower.follow(step);
            }
        }
        match follower.failure {
            Some(failure) if failure.is_refuted => return Err(failure.into()),
            other => outcome = outcome.or(other),
        }
    }
    outcome.map_or_else(|| Ok(Arrivals::new(kernel, flows, &paths.origins, moves.grain)), |failure| Err(failure.into()))
}

impl<'a, 'k> Follower<'a, 'k> {
    fn threads(&self) -> usize {
        self.paths.moves.kernel.threads as usize
    }

    fn grain(&self) -> usize {
        self.paths.moves.grain as usize
    }

    fn read(&mut self, cell: Cell) -> Option<Column> {
        self.was_read[cell] = true;
        if self.paths.moves.cells[cell].expires.is_some_and(|position| position <= self.position) {
            let stmt = Some(self.paths.moves.moves[self.position].stmt);
            self.fail(|_| Failure { is_refuted: false, cause: "an operand is kept across another loop".into(), stmt });
        }
        self.cells[cell].clone()
    }

    fn read_all(&mut self, cells: &[Cell]) -> Vec<Option<Column>> {
        cells.iter().map(|&cell| self.read(cell)).collect()
    }

    fn join(&mut self, a: &Column, b: &Column, stmt: &'k Stmt) -> Column {
        if a == b {
            a.clone()
        } else {
            (0..a.len()).map(|thread| self.tags.join(a[thread], b[thread], stmt, thread)).collect()
        }
    }

    fn write(&mut self, step: &Move<'k>, cell: Cell, mut new: Column) {
        let usage = self.paths.moves.cells[cell];
        if usage.total == Some(self.axis) {
            // A total takes summands of any coordinates, but each must have one.
            let running = new.iter().zip(&step.context.threads).filter(|(_, runs)| **runs);
            return running.for_each(|(&tag, _)| self.forbid_clash(tag, step.stmt));
        }
        // Only a carry may speak of an iteration that the cell outlives.
        let outlived = (usage.depth..step.context.depth).map(counter_axis);
        let is_carry = matches!(step.action, Action::Carry { .. });
        for counter in outlived.chain((usage.depth..=step.context.depth).map(previous_axis).filter(|_| !is_carry)) {
            if let Some(thread) = new.iter().position(|&tag| self.tags.mentions(tag, counter)) {
                new = vec![self.tags.clash([new[thread]; 2], step.stmt, thread); new.len()].into();
            }
        }
        let old = self.cells[cell].take();
        let new = old.as_ref().map_or(new.clone(), |old| self.join(old, &new, step.stmt));
        self.is_stale |= self.was_read[cell] && old.as_ref() != Some(&new);
        self.cells[cell] = Some(new);
    }

    /// Keeps the first refutation, or else the first doubt.
    fn fail(&mut self, failure: impl FnOnce(&Tags<'k>) -> Failure<'k>) {
        if self.failure.as_ref().is_none_or(|earlier| !earlier.is_refuted) {
            let failure = failure(self.tags);
            self.failure = if failure.is_refuted { Some(failure) } else { self.failure.take().or(Some(failure)) };
        }
    }

    fn forbid_clash(&mut self, tag: Tag, stmt: &'k Stmt) {
        if let (Tag::Clash(clash), axis) = (tag, self.axis) {
            self.fail(|tags| tags.explain(clash, axis, stmt));
        }
    }

    fn claim(&mut self, step: &Move) -> Option<Claim> {
        let Meant { note, at, .. } = step.meant.as_ref()?;
        let position = at.iter().position(|(axis, _)| *axis == self.axis)?;
        let (period, extent) = match step.stmt {
            Stmt::TmaLoad { map, .. } | Stmt::TmaStore { map, .. } => {
                let extents = &self.paths.moves.kernel.maps[*map as usize].box_extents;
                (
                    note.bytes * extents.iter().take(position).product::<u32>(),
                    extents.get(position).copied().unwrap_or(1),
                )
            }
            _ => (note.bytes, if note.along == Some(self.axis) { u32::MAX } else { 1 }),
        };
        let coordinate = &at[position].1;
        let (period, extent) = (period as usize, extent as usize);
        Some(Claim { column: self.tags.column(coordinate), constant: coordinate.constant(), period, extent })
    }

    /// The cells have the coordinates that the note gives to the access's bytes, `apart` bytes for each.
    fn hold_to_claim(&mut self, step: &'a Move<'k>, cells: &[Cell], apart: usize) {
        let Some(claim) = self.claim(step) else { return };
        for (at, column) in self.read_all(cells).into_iter().enumerate().filter_map(|(at, column)| Some((at, column?)))
        {
            for thread in (0..self.threads()).filter(|&thread| step.context.threads[thread]) {
                let tag = self.tags.join(column[thread], claim.at(thread, at * apart), step.stmt, thread);
                self.forbid_clash(tag, step.stmt);
            }
        }
    }

    fn follow(&mut self, step: &'a Move<'k>) {
        let (threads, grain) = (self.threads(), self.grain());
        match (&step.action, step.stmt) {
            (Action::Compute { into, from, mask }, _) => {
                let columns = self.read_all(from).into_iter().flatten();
                let Some(all) = columns.reduce(|a, b| self.join(&a, &b, step.stmt)) else { return };
                self.write(
                    step,
                    *into,
                    if *mask == 0 { all } else { (0..threads).map(|thread| all[thread ^ mask]).collect() },
                );
            }
            (Action::Take { into, .. }, _) => {
                let Some(claim) = self.claim(step) else { return };
                self.write(step, *into, claim.column.iter().map(|tag| tag.plus(claim.constant)).collect());
            }
            (Action::Carry { into, from }, _) => {
                let Some(column) = self.read(*from) else { return };
                let depth = step.context.depth;
                let stale = column.iter().position(|&tag| self.tags.mentions(tag, previous_axis(depth)));
                let mut pin = Pin::new([&[Counter::previous(depth)], &[]]);
                let aged = match stale {
                    Some(thread) => vec![self.tags.clash([column[thread]; 2], step.stmt, thread); threads].into(),
                    None => column.iter().map(|&tag| pin.apply(self.tags, tag)).collect(),
                };
                self.write(step, *into, aged);
            }
            (Action::Product { sum, left, right }, Stmt::Mma { dtype, .. } | Stmt::Wgmma { dtype, .. }) => {
                let multiply = if dtype.bytes() == 1 { Self::multiply::<32> } else { Self::multiply::<16> };
                multiply(self, step, sum, [left, right]);
            }
            (Action::Transfer(cells), Stmt::Load { from: Address { space: Space::Global(_), .. }, .. }) => {
                let Some(claim) = self.claim(step) else { return };
                for (at, &cell) in cells.iter().enumerate().filter(|(at, cell)| *at == 0 || cells[at - 1] != **cell) {
                    self.write(step, cell, (0..threads).map(|thread| claim.at(thread, at * grain)).collect());
                }
            }
            (Action::Transfer(cells), Stmt::Store { .. }) => self.hold_to_claim(step, cells, grain),
            (Action::Copy(cells), _) => self.hold_to_claim(step, cells, 0),
            (Action::Transfer(cells), Stmt::Load { .. } | Stmt::TmaStore { .. }) if step.meant.is_some() => {
                self.confirm(step, cells)
            }
            (Action::Transfer(cells), Stmt::Load { .. } | Stmt::LoadMatrix { .. }) => self.receive(step, cells),
            _ => {}
        }
    }
}
