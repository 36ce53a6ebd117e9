//! Follows coordinates from global memory through shared memory and registers to matrix instructions and stores.
//!
//! One axis is followed at a time, to a fixed point. A global load gives its registers the coordinates of its note,
//! which `bounds` has held to its address. Everything else is derived from the instructions' layouts.

use super::footprint::{Footprint, Shape, Site};
use super::lanes::LANES;
use super::moves::{Action, Cell, Meant, Move, Moves, PADDING, counter_axis, moves, previous_axis};
use super::sources::{Chunks, Flows, Origin, Sighting};
use super::tag::{Column, Tag, Tags};
use super::verdict::{Checked, Failure};
use super::walk::Counter;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use superopt_graph::index::Axis;
use superopt_graph::thread::{Address, Kernel, Space, Stmt};

/// The length of a matrix instruction's contraction.
const DEPTH: usize = 16;

/// The rows of a left operand or the columns of a right one.
type Lines = Vec<[Tag; DEPTH]>;

/// What all axes share.
struct Paths<'a, 'k> {
    moves: &'a Moves<'k>,
    flows: &'a Flows<'k>,
    by_site: FxHashMap<Site, &'a Move<'k>>,
    origins: FxHashMap<Site, Vec<(&'a Sighting, Vec<Option<Origin>>)>>,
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
    agreed: FxHashSet<(u32, [u32; 2], [Tag; 2])>,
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

pub(super) fn check<'k>(kernel: &'k Kernel, flows: &Flows<'k>) -> Checked<'k> {
    let moves = moves(kernel)?;
    let transfers =
        moves.moves.iter().filter(|step| !matches!(step.action, Action::Compute { .. } | Action::Carry { .. }));
    let (mut origins, mut chunks) = (FxHashMap::default(), Chunks::default());
    let mut axes: BTreeSet<Axis> = moves.cells.iter().filter_map(|cell| cell.total).collect();
    for step in transfers.clone() {
        axes.extend(step.meant.iter().flat_map(|meant| &meant.at).map(|(axis, _)| *axis));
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
    let mut outcome = transfers.clone().find(is_unexplained).map(|step| Failure {
        is_refuted: false,
        cause: "no note says which axis the product contracts".into(),
        stmt: Some(step.stmt),
    });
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
    outcome.map_or(Ok(()), |failure| Err(failure.into()))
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
            return;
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
        let Meant { note, at } = step.meant.as_ref()?;
        let position = at.iter().position(|(axis, _)| *axis == self.axis)?;
        let (period, extent) = match step.stmt {
            Stmt::TmaLoad { map, .. } | Stmt::TmaStore { map, .. } => {
                let extents = &self.paths.moves.kernel.maps[*map as usize].box_extents;
                (note.bytes * extents.get(..position)?.iter().product::<u32>(), *extents.get(position)?)
            }
            _ => (note.bytes, if note.along == Some(self.axis) { u32::MAX } else { 1 }),
        };
        let coordinate = at[position].1.as_ref()?;
        let (period, extent) = (period as usize, extent as usize);
        Some(Claim { column: self.tags.column(coordinate), constant: coordinate.constant(), period, extent })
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
            (Action::Product { sum, left, right }, _) => self.multiply(step, sum, [left, right]),
            (Action::Transfer(cells), Stmt::Load { from: Address { space: Space::Global(_), .. }, .. }) => {
                let Some(claim) = self.claim(step) else { return };
                for (at, &cell) in cells.iter().enumerate().filter(|(at, cell)| *at == 0 || cells[at - 1] != **cell) {
                    self.write(step, cell, (0..threads).map(|thread| claim.at(thread, at * grain)).collect());
                }
            }
            (Action::Transfer(cells), Stmt::Store { .. }) => {
                let Some(claim) = self.claim(step) else { return };
                for (at, column) in
                    self.read_all(cells).into_iter().enumerate().filter_map(|(at, column)| Some((at, column?)))
                {
                    for thread in (0..threads).filter(|&thread| step.context.threads[thread]) {
                        let tag = self.tags.join(column[thread], claim.at(thread, at * grain), step.stmt, thread);
                        self.forbid_clash(tag, step.stmt);
                    }
                }
            }
            (Action::Transfer(cells), Stmt::Load { .. } | Stmt::TmaStore { .. }) if step.meant.is_some() => {
                self.confirm(step, cells)
            }
            (Action::Transfer(cells), Stmt::Load { .. } | Stmt::LoadMatrix { .. }) => self.receive(step, cells),
            _ => {}
        }
    }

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
            let Action::Transfer(cells) = &step.action else { continue };
            let (columns, claim) = (self.read_all(cells), if cells.is_empty() { self.claim(step) } else { None });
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
                *tag = pin.apply(self.tags, claim.as_ref().map_or_else(held, |claim| claim.at(thread, byte)));
            }
        }
        tags
    }

    /// Holds a noted read of shared memory to what it sees. If that has coordinates, its registers get the note's.
    fn confirm(&mut self, step: &'a Move<'k>, cells: &[Cell]) {
        let Some(claim) = self.claim(step) else { return };
        let (paths, grain) = (self.paths, self.grain());
        let (mut clash, mut is_tagged) = (None, true);
        for (sighting, origins) in &paths.origins[&step.site] {
            let read = &paths.flows.footprints[sighting.read as usize];
            let Some(tags) = self.arriving(sighting, origins, true) else {
                is_tagged = false;
                continue;
            };
            let (mut pin, classes) = (Pin::new([&sighting.counters, &[]]), &paths.flows.seen[*sighting]);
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
                        let new = classes.iter().filter(|&&class| self.agreed.insert((class, ranks, pair)));
                        let clusters: Vec<u32> =
                            new.flat_map(|&class| &paths.flows.classes[class as usize]).copied().collect();
                        clash = self.differ_in(&clusters, ranks, [tag, meant], step.stmt, thread);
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

    /// A clash, if the tags of the blocks of these ranks differ in one of the clusters. An address that depends on the
    /// block's number leads to a sighting that is only true of some blocks.
    fn differ_in(
        &mut self,
        clusters: &[u32],
        ranks: [u32; 2],
        tags: [Tag; 2],
        stmt: &'k Stmt,
        thread: usize,
    ) -> Option<Tag> {
        clusters.iter().find_map(|cluster| {
            let [a, b] =
                [0, 1].map(|at| self.tags.in_block(tags[at], cluster * self.paths.moves.kernel.cluster + ranks[at]));
            (a != b).then(|| self.tags.clash([a, b], stmt, thread))
        })
    }

    /// Visits each grain that a read without a note sees, as the footprint, a run, a byte of that, and the tag.
    fn each_arriving(&mut self, site: Site, mut visit: impl FnMut(&mut Tags<'k>, &Footprint, (usize, usize), Tag)) {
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

    fn receive(&mut self, step: &'a Move<'k>, cells: &[Cell]) {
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

    /// For each warp, or for each warpgroup if it is the right one, a `wgmma` operand in shared memory.
    fn shared_operand(&mut self, step: &Move<'k>, operand: u8, lines: usize) -> Vec<Lines> {
        let warps = if operand == 1 { 4 } else { 1 };
        let mut seen = vec![vec![[None; DEPTH]; lines]; self.threads().div_ceil(LANES * warps)];
        self.each_arriving((step.site.0, step.site.1, operand), |tags, read, (run, byte), tag| {
            let transposed = matches!(read.shape, Shape::Operand { matrix, .. } if matrix.transposed);
            let (line, k) = if transposed { (byte / 2, run % 8) } else { (run % 8, byte / 2) };
            let element = &mut seen[read.warp as usize / warps][run / 16 * 8 + line][run / 8 % 2 * 8 + k];
            agree(tags, element, tag, step.stmt, read.thread(run));
        });
        let finish = |lines: Vec<[Option<Tag>; DEPTH]>| {
            lines.into_iter().map(|line| line.map(|tag| tag.unwrap_or(Tag::Padding))).collect()
        };
        seen.into_iter().map(finish).collect()
    }

    /// A warp's operand in registers. Lane 4i + j holds positions 2j and 2j + 1 of line i of each 8×8 matrix.
    fn fragments(&mut self, stmt: &'k Stmt, columns: &[Option<Column>], warp: usize) -> Lines {
        let grain = self.grain();
        let groups = columns.len() * grain / 8;
        let mut lines = vec![[Tag::Free; DEPTH]; 8 * groups];
        for (at, column) in columns.iter().enumerate().filter_map(|(at, column)| Some((at * grain, column.as_ref()?))) {
            let (word, half) = (at / 4, at % 4 / 2);
            for (lane, thread) in (warp * LANES..).take(LANES).enumerate() {
                let element = &mut lines[word % groups * 8 + lane / 4][word / groups * 8 + lane % 4 * 2 + half];
                *element = self.tags.join(*element, column[thread], stmt, thread);
            }
        }
        lines
    }

    fn multiply(&mut self, step: &'a Move<'k>, sum: &[Cell], operands: [&[Cell]; 2]) {
        let (stmt, threads) = (step.stmt, self.threads());
        let is_contracted = self.paths.moves.cells[sum[0]].total == Some(self.axis);
        let columns = operands.map(|cells| self.read_all(cells));
        let shared = [(0, 16), (1, 2 * sum.len())]
            .map(|(at, lines)| operands[at].is_empty().then(|| self.shared_operand(step, at as u8, lines)));
        let mut results = vec![vec![Tag::Free; threads]; sum.len()];
        for warp in (0..threads / LANES).filter(|warp| step.context.threads[warp * LANES]) {
            let first = warp * LANES;
            let [left, right] = [(0, warp), (1, warp / 4)].map(|(at, holder): (usize, usize)| match &shared[at] {
                Some(operand) => operand[holder].clone(),
                None => self.fragments(stmt, &columns[at], warp),
            });
            if is_contracted {
                self.contract(stmt, first, [&left, &right]);
                continue;
            }
            let [rows, columns] = [left, right].map(|lines| {
                let whole = |(line, tags): (usize, &[Tag; DEPTH])| {
                    let tag =
                        tags.iter().fold(Tag::Free, |all, &tag| self.tags.join(all, tag, stmt, first + line % 8 * 4));
                    self.forbid_clash(tag, stmt);
                    if tag == Tag::Padding { Tag::Free } else { tag }
                };
                lines.iter().enumerate().map(whole).collect::<Vec<Tag>>()
            });
            for (register, result) in results.iter_mut().enumerate() {
                for lane in 0..LANES {
                    let (row, column) =
                        (register / 2 % 2 * 8 + lane / 4, register / 4 * 8 + lane % 4 * 2 + register % 2);
                    result[first + lane] = self.tags.join(rows[row], columns[column], stmt, first + lane);
                }
            }
        }
        for (&cell, result) in sum.iter().zip(results).filter(|(_, result)| result.iter().any(|tag| *tag != Tag::Free))
        {
            self.write(step, cell, result.into());
        }
    }

    /// All elements at one position of the contraction have one coordinate, in both operands.
    fn contract(&mut self, stmt: &'k Stmt, first_thread: usize, operands: [&Lines; 2]) {
        for k in 0..DEPTH {
            let [left, right] = operands.map(|lines| lines.iter().map(move |line| line[k]));
            if left.clone().all(|tag| tag == Tag::Padding) || right.clone().all(|tag| tag == Tag::Padding) {
                continue;
            }
            let mut all = Tag::Padding;
            for (line, tag) in left.enumerate().chain(right.enumerate()) {
                let (thread, axis) = (first_thread + line % 8 * 4 + k % 8 / 2, self.axis);
                all = self.tags.join(all, tag, stmt, thread);
                if tag == Tag::Free {
                    let cause =
                        || format!("an operand of thread {thread} has no coordinate along the contracted axis {axis}");
                    self.fail(|_| Failure { is_refuted: false, cause: cause(), stmt: Some(stmt) });
                }
            }
            self.forbid_clash(all, stmt);
        }
    }
}

/// Merges what a read sees on different occasions. It is free if it is so on any.
fn agree<'k>(tags: &mut Tags<'k>, seen: &mut Option<Tag>, tag: Tag, stmt: &'k Stmt, thread: usize) {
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

/// Gives counters their values in many tags, which mostly share a base.
struct Pin {
    counters: Vec<Counter>,
    last: Option<(u32, Tag)>,
}

impl Pin {
    fn new(counters: [&[Counter]; 2]) -> Self {
        Pin { counters: counters.concat(), last: None }
    }

    #[inline]
    fn apply(&mut self, tags: &mut Tags, tag: Tag) -> Tag {
        let Tag::At(base, offset) = tag else { return tag };
        let known = self.last.filter(|(last, _)| *last == base);
        self.last.insert(known.unwrap_or_else(|| (base, tags.pinned(Tag::At(base, 0), &self.counters)))).1.plus(offset)
    }
}
