//! Batches: the footprints of one access, or of an unrolled loop of like accesses with no barrier among them.
//!
//! The order of accesses is checked between batches, which spares most of the work on an unrolled kernel.

use super::footprint::{Effect, Footprint, FootprintId};
use rustc_hash::FxHashMap;

/// A position in `Batches::all`.
pub(super) type BatchId = u32;

pub(super) struct Batch {
    /// Sorted, and never empty.
    pub members: Vec<FootprintId>,
    pub effect: Effect,
    pub is_async: bool,
    pub is_noted: bool,
    /// The batches with a member that conflicts with one of these, and those that these overwrite whole.
    pub conflicts: Vec<BatchId>,
    pub covers: Vec<BatchId>,
}

#[derive(Default)]
pub(super) struct Batches {
    pub all: Vec<Batch>,
    known: FxHashMap<Vec<FootprintId>, BatchId>,
    /// For each footprint, the batches that it is in.
    containing: Vec<Vec<BatchId>>,
}

impl Batch {
    /// The members of this batch and of the other that conflict.
    pub fn clashes<'a>(
        &'a self,
        other: &'a Batch,
        footprints: &'a [Footprint],
    ) -> impl Iterator<Item = [FootprintId; 2]> + 'a {
        self.members.iter().flat_map(move |&own| {
            let conflicts = footprints[own as usize].conflicts.iter();
            conflicts.filter(|id| other.members.binary_search(id).is_ok()).map(move |&id| [own, id])
        })
    }

    fn overwrites(&self, other: &Batch, footprints: &[Footprint]) -> bool {
        let is_covered = |id| self.members.iter().any(|&own| footprints[own as usize].covers.contains(id));
        self.effect != Effect::Read && other.members.iter().all(is_covered)
    }
}

impl Batches {
    /// The batch of these footprints, which are of one kind of statement.
    pub fn find(&mut self, mut members: Vec<FootprintId>, footprints: &[Footprint]) -> Option<BatchId> {
        members.sort_unstable();
        let first = &footprints[*members.first()? as usize];
        if let Some(&known) = self.known.get(&members) {
            return Some(known);
        }
        let id = self.all.len() as BatchId;
        self.known.insert(members.clone(), id);
        self.containing.resize(footprints.len(), Vec::new());
        members.iter().for_each(|&member| self.containing[member as usize].push(id));
        let own = || members.iter().map(|&member| &footprints[member as usize]);
        let overlapping = own().flat_map(|footprint| &footprint.conflicts);
        let mut conflicts: Vec<BatchId> =
            overlapping.flat_map(|&other| &self.containing[other as usize]).copied().collect();
        conflicts.sort_unstable();
        conflicts.dedup();
        let (effect, is_async, is_noted) = (first.effect, first.is_async(), own().any(|footprint| footprint.is_noted));
        let mut batch = Batch { members, effect, is_async, is_noted, conflicts, covers: Vec::new() };
        for other_id in batch.conflicts.clone().into_iter().filter(|&other| other != id) {
            let other = &mut self.all[other_id as usize];
            other.conflicts.push(id);
            other.covers.extend(other.overwrites(&batch, footprints).then_some(id));
            batch.covers.extend(batch.overwrites(other, footprints).then_some(other_id));
        }
        self.all.push(batch);
        Some(id)
    }
}
