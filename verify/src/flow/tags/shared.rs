//! Tags on their way through shared memory.

use super::Follower;
use crate::flow::footprint::{Footprint, Shape, Site};
use crate::flow::moves::{Action, Cell, Move, counter_axis};
use crate::flow::sources::{Origin, Sighting, Turn};
use crate::flow::tag::{Pin, Tag, Tags};
use crate::flow::verdict::Failure;
use superopt_ir::thread::Stmt;

impl<'a, 'k> Follower<'a, 'k> {
    /// The tag of each grain that a read sees, or `None` if all are free. A peer's are functions of its own number.
    fn arriving(&mut self, sighting: &Sighting, origins: &[Option<Origin>], from_peers: bool) -> Option<Vec<Tag>> {
        let (paths, grain) = (self.paths, self.grain());
        let reader = &paths.flows.footprints[sighting.read as usize];
        let mut tags = None;
        for (number, (write, counters)) in sighting.writes.iter().enumerate() {
            let write = &paths.flows.footprints[*write as usize];
            let Some(step) = paths.by_site.get(&write.site).filter(|_| from_peers || write.rank == reader.rank) else {
                continue;
            };
            let cells: &[Cell] = match &step.action {
                Action::Transfer(cells) => cells,
                Action::Copy(_) => &[],
                _ => continue,
            };
            let (columns, claim) = (self.read_all(cells), self.claim(step));
            if claim.is_none() && columns.iter().all(Option::is_none) {
                continue;
            }
            let mut pin = Pin::new([counters, &sighting.counters]);
            for (tag, origin) in tags.get_or_insert_with(|| vec![Tag::Free; origins.len()]).iter_mut().zip(origins) {
                let Some(Origin { run, byte, .. }) = origin.filter(|origin| usize::from(origin.write) == number) else {
                    continue;
                };
                let (thread, byte) = position(write, run.into(), byte.into(), false);
                let held = || columns[byte / grain].as_ref().map_or(Tag::Free, |column| column[thread]);
                let written = claim.as_ref().map_or_else(held, |claim| claim.at(thread, byte));
                *tag = pin.apply(self.tags, written);
                if *tag == Tag::Free && written != Tag::Free {
                    let cause = "an element was written in an iteration that is not known";
                    self.fail(|_| Failure { is_refuted: false, cause: cause.into(), stmt: Some(reader.stmt) });
                }
            }
        }
        tags
    }

    /// Holds a noted read of shared memory to what it sees. If that has coordinates, its registers get the note's.
    pub(super) fn confirm(&mut self, step: &'a Move<'k>, cells: &[Cell]) {
        let Some(claim) = self.claim(step) else { return };
        let (paths, grain) = (self.paths, self.grain());
        let (mut clash, mut is_tagged) = (None, true);
        for (sighting, origins) in &paths.origins[&step.site] {
            let read = &paths.flows.footprints[sighting.read as usize];
            let Some(tags) = self.arriving(sighting, origins, true) else {
                is_tagged = false;
                continue;
            };
            let (mut pin, turns) = (Pin::new([&sighting.counters, &[]]), &paths.flows.seen[*sighting]);
            for (at, tag, origin) in tags.into_iter().enumerate().filter_map(|(at, tag)| Some((at, tag, origins[at]?)))
            {
                let (thread, byte) =
                    position(read, at * grain / read.run_bytes as usize, at * grain % read.run_bytes as usize, false);
                let meant = pin.apply(self.tags, claim.at(thread, byte));
                is_tagged &= tag != Tag::Free;
                let ranks =
                    [paths.flows.footprints[sighting.writes[usize::from(origin.write)].0 as usize].rank, read.rank];
                match (tag, meant) {
                    (Tag::At(_, offset), Tag::At(..)) if clash.is_none() && (tag != meant || ranks[0] != ranks[1]) => {
                        let pair = [tag, meant].map(|tag| tag.plus(-offset));
                        let new = Vec::from_iter(turns.iter().filter(|&&turn| self.agreed.insert((turn, ranks, pair))));
                        clash = new
                            .into_iter()
                            .find_map(|&turn| self.differ_in(turn, ranks, [tag, meant], step.stmt, thread));
                    }
                    (Tag::Clash(_), _) => clash = Some(tag),
                    _ => {}
                }
            }
        }
        clash.into_iter().for_each(|clash| self.forbid_clash(clash, step.stmt));
        for (at, &cell) in
            cells.iter().enumerate().filter(|(at, cell)| is_tagged && (*at == 0 || cells[at - 1] != **cell))
        {
            self.write(step, cell, (0..self.threads()).map(|thread| claim.at(thread, at * grain)).collect());
        }
    }

    /// A clash, if the tags of the blocks of these ranks differ in one cluster of a class. An address that depends on the
    /// block's or the tile's number leads to a sighting that is only true of some.
    fn differ_in(
        &mut self,
        (class, tile): Turn,
        ranks: [u32; 2],
        tags: [Tag; 2],
        stmt: &'k Stmt,
        thread: usize,
    ) -> Option<Tag> {
        self.paths.flows.classes[class as usize].iter().find_map(|cluster| {
            let first = cluster * self.paths.moves.kernel.cluster;
            let [a, b] = [0, 1].map(|at| {
                let tag = self.tags.in_block(tags[at], first + ranks[at]);
                tile.map_or(tag, |tile| self.tags.with(tag, counter_axis(0), &(i64::from(first) + tile).into()))
            });
            (self.tags.common(b, a) != Some(b)).then(|| self.tags.clash([a, b], stmt, thread))
        })
    }

    /// Visits each grain that a read without a note sees, as the footprint, a run, a byte of that, and the tag.
    pub(super) fn each_arriving(
        &mut self,
        site: Site,
        mut visit: impl FnMut(&mut Tags<'k>, &Footprint, (usize, usize), Tag),
    ) {
        let (paths, grain) = (self.paths, self.grain());
        for (sighting, origins) in &paths.origins[&site] {
            let read = &paths.flows.footprints[sighting.read as usize];
            let (tags, grains) = (self.arriving(sighting, origins, false), read.run_bytes as usize / grain);
            for run in (0..read.runs.len()).filter(|&run| read.runs[run].is_some()) {
                for at in 0..grains {
                    visit(
                        self.tags,
                        read,
                        (run, at * grain),
                        tags.as_ref().map_or(Tag::Free, |tags| tags[run * grains + at]),
                    );
                }
            }
        }
    }

    pub(super) fn receive(&mut self, step: &'a Move<'k>, cells: &[Cell]) {
        let (grain, transposed) = (self.grain(), matches!(step.stmt, Stmt::LoadMatrix { transposed: true, .. }));
        let mut seen = vec![vec![None; self.threads()]; cells.len()];
        self.each_arriving(step.site, |tags, read, (run, byte), tag| {
            let (thread, byte) = position(read, run, byte, transposed);
            agree(tags, &mut seen[byte / grain][thread], tag, step.stmt, thread);
        });
        let unseen = if matches!(step.stmt, Stmt::LoadMatrix { .. }) { Tag::Padding } else { Tag::Free };
        for (&cell, seen) in cells.iter().zip(seen) {
            if seen.iter().any(|tag| tag.unwrap_or(unseen) != Tag::Free) {
                self.write(step, cell, seen.into_iter().map(|tag| tag.unwrap_or(unseen)).collect());
            }
        }
    }
}

/// Merges what a read sees on different occasions. It is free if it is so on any.
pub(super) fn agree<'k>(tags: &mut Tags<'k>, seen: &mut Option<Tag>, tag: Tag, stmt: &'k Stmt, thread: usize) {
    *seen = Some(match *seen {
        None => tag,
        Some(earlier) if earlier == Tag::Free || tag == Tag::Free => Tag::Free,
        Some(earlier) => tags.join(earlier, tag, stmt, thread),
    });
}

/// The thread that a byte of a run belongs to, and which byte of that thread's registers or box it is.
fn position(footprint: &Footprint, run: usize, byte: usize, transposed: bool) -> (usize, usize) {
    match footprint.shape {
        Shape::Rows(_) => {
            let (row, column) = if transposed { (byte / 2, run % 8) } else { (run % 8, byte / 2) };
            (footprint.thread(4 * row + column / 2), run / 8 * 4 + column % 2 * 2 + byte % 2)
        }
        Shape::PerLane { .. } => (footprint.thread(run), byte),
        _ => (footprint.thread(run), run * footprint.run_bytes as usize + byte),
    }
}
