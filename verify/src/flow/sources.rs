//! Which writes each read of shared memory sees, in the few distinct ways in which that happens.

use super::batch::{Batch, BatchId};
use super::footprint::{Effect, Footprint, FootprintId, Site, within_block};
use super::trace::Event;
use super::verdict::{Checked, refuted};
use super::walk::Counter;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use superopt_ir::thread::Stmt;

/// A read, and the writes that it may see, oldest first: batches while clusters run, and footprints afterwards.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Sighting {
    pub read: FootprintId,
    /// Counters of the reader that have these values. The others may have any.
    pub counters: Vec<Counter>,
    /// Each with its counters, apart from those that the reader has at the same depth and value.
    pub writes: Vec<(FootprintId, Vec<Counter>)>,
}

/// A class, and for a noted read how far the counter of its loop over tiles lies from the cluster's first block.
pub(super) type Turn = (u32, Option<i64>);

#[derive(Clone)]
struct Write {
    number: u64,
    counters: Rc<[Counter]>,
    is_copy: bool,
}

impl Write {
    /// Whether it was made in the reader's own iteration at this depth. A producer's loops only mirror its consumers'.
    fn shares(&self, depth: usize, reader: &[Counter]) -> bool {
        self.counters.get(depth).zip(reader.get(depth)).is_some_and(|(own, other)| {
            own.value.is_some()
                && (own.value, own.strides) == (other.value, other.strides)
                && (self.is_copy || own.var == other.var)
        })
    }
}

#[derive(Default)]
pub(super) struct Sources {
    /// For each batch, its latest write unless that has been overwritten whole.
    live: Vec<Option<Write>>,
    writes: u64,
    classes: Vec<Vec<u32>>,
    /// The first block of the cluster that is running.
    block: u32,
    /// Each with its number and where it occurs.
    seen: FxHashMap<Sighting, (usize, Vec<Turn>)>,
}

pub(super) struct Flows<'k> {
    pub footprints: Vec<Footprint<'k>>,
    pub by_site: FxHashMap<Site, Vec<Sighting>>,
    /// The clusters of each class, and where each sighting occurs.
    pub classes: Vec<Vec<u32>>,
    pub seen: FxHashMap<Sighting, Vec<Turn>>,
}

/// Where some bytes come from: a position in `Sighting::writes`, one of that write's runs, and a byte of the run.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub write: u16,
    pub run: u16,
    pub byte: u8,
}

/// The value of a striding counter differs between the clusters that one run stands for.
fn general(counter: &Counter) -> Counter {
    Counter { value: counter.value.filter(|_| !counter.strides), ..*counter }
}

impl Sources {
    /// Begins the run that stands for these clusters, in which nothing is written yet.
    pub fn start(&mut self, class: Vec<u32>, block: u32, batches: usize) {
        self.block = block;
        self.classes.push(class);
        self.live = vec![None; batches];
    }

    pub fn record(&mut self, batch: &Batch, id: BatchId, Event { stmt, counters, previous, .. }: &Event) {
        if batch.effect != Effect::Read {
            batch.covers.iter().for_each(|&covered| self.live[covered as usize] = None);
            self.writes += 1;
            let is_copy = matches!(stmt, Stmt::TmaLoad { .. } | Stmt::CopyAsync { .. });
            self.live[id as usize] = Some(Write { number: self.writes, counters: counters.clone(), is_copy });
            return;
        }
        let live = |&write: &BatchId| Some((write, self.live[write as usize].as_ref()?));
        let mut writes: Vec<_> = batch.conflicts.iter().filter_map(live).collect();
        writes.sort_unstable_by_key(|(_, write)| write.number);
        let relative = |counter: &Counter| {
            let finished = (counter.depth + 1).checked_sub(counters.len()).and_then(|at| *previous.get(at)?);
            let is_previous = finished.is_some() && finished == counter.value && !counter.strides;
            if is_previous { Counter::previous(counter.depth) } else { general(counter) }
        };
        let own =
            |write: &Write| write.counters.iter().filter(|c| !write.shares(c.depth, counters)).map(relative).collect();
        let is_pinned =
            |c: &&Counter| batch.is_noted && !writes.iter().all(|(_, write)| write.shares(c.depth, counters));
        let sighting = Sighting {
            read: id,
            counters: counters.iter().filter(is_pinned).map(general).filter(|c| c.value.is_some()).collect(),
            writes: writes.iter().map(|(id, write)| (*id, own(write))).collect(),
        };
        let tile = counters.first().filter(|own| own.strides && batch.is_noted).and_then(|own| own.value);
        let (number, turn) =
            (self.seen.len(), (self.classes.len() as u32 - 1, tile.map(|own| own - i64::from(self.block))));
        let (_, turns) = self.seen.entry(sighting).or_insert((number, Vec::new()));
        turns.extend((turns.last() != Some(&turn)).then_some(turn));
    }

    pub fn into_flows<'k>(self, batches: &[Batch], footprints: Vec<Footprint<'k>>) -> Flows<'k> {
        let mut of_batches: Vec<_> = self.seen.into_iter().collect();
        of_batches.sort_unstable_by_key(|(_, (number, _))| *number);
        let (mut by_site, mut seen) = (FxHashMap::<_, Vec<_>>::default(), FxHashMap::<_, Vec<_>>::default());
        for (Sighting { read, counters, writes }, (_, turns)) in of_batches {
            for read in batches[read as usize].members.iter().map(|&member| &footprints[member as usize]) {
                let writes = writes.iter().flat_map(|(write, counters)| {
                    let is_member = |id: &&FootprintId| batches[*write as usize].members.binary_search(id).is_ok();
                    read.conflicts.iter().filter(is_member).map(|&id| (id, counters.clone()))
                });
                let counters = if read.is_noted { counters.clone() } else { Vec::new() };
                let own = seen.entry(Sighting { read: read.twin, counters, writes: writes.collect() });
                let own = own.or_insert_with_key(|sighting| {
                    by_site.entry(read.site).or_default().push(sighting.clone());
                    Vec::new()
                });
                own.extend(&turns);
                own.sort_unstable();
                own.dedup();
            }
        }
        Flows { footprints, by_site, classes: self.classes, seen }
    }
}

impl<'k> Flows<'k> {
    /// The origin of each `grain` bytes of each run of a read, or `None` where its lane is not active.
    pub fn origins(&self, sighting: &Sighting, grain: u32, chunks: &mut Chunks) -> Checked<'k, Vec<Option<Origin>>> {
        let read = &self.footprints[sighting.read as usize];
        for (write, _) in &sighting.writes {
            chunks.entry(*write).or_insert_with(|| {
                let runs = (0..).zip(&self.footprints[*write as usize].runs);
                runs.filter_map(|(run, start)| Some(((*start)?, run))).collect()
            });
        }
        let grains = (read.run_bytes / grain) as usize;
        let mut origins = vec![None; read.runs.len() * grains];
        for (run, (origins, start)) in origins.chunks_mut(grains).zip(&read.runs).enumerate() {
            let Some(start) = *start else { continue };
            for (write, (id, _)) in (0..).zip(&sighting.writes) {
                let length = self.footprints[*id as usize].run_bytes;
                for first in (start / length * length..start + read.run_bytes).step_by(length as usize) {
                    let Some(&run) = chunks[id].get(&first) else { continue };
                    for at in (first.max(start)..(first + length).min(start + read.run_bytes)).step_by(grain as usize) {
                        origins[((at - start) / grain) as usize] =
                            Some(Origin { write, run, byte: (at - first) as u8 });
                    }
                }
            }
            if let Some(gap) = origins.iter().position(Option::is_none) {
                let (byte, thread) = (within_block(start) + gap as u32 * grain, read.thread(run));
                return refuted(
                    read.stmt,
                    format!("thread {thread} reads byte {byte} of shared memory, which nothing has written"),
                );
            }
        }
        Ok(origins)
    }
}

/// For each write, its runs by their starts.
pub(super) type Chunks = FxHashMap<FootprintId, FxHashMap<u32, u16>>;
