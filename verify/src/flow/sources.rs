//! Which writes each read of shared memory sees, in the few distinct ways in which that happens.

use super::footprint::{Effect, Footprint, FootprintId, Site, within_block};
use super::trace::Event;
use super::verdict::{Checked, refuted};
use super::walk::Counter;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// A read, and the writes that it may see, oldest first.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Sighting {
    pub read: FootprintId,
    /// Counters of the reader that have these values. The others may have any.
    pub counters: Vec<Counter>,
    /// Each with its counters, apart from those that the reader has at the same value.
    pub writes: Vec<(FootprintId, Vec<Counter>)>,
}

#[derive(Default)]
pub(super) struct Sources {
    /// For each write that has not been overwritten whole, when it was made and with which counters.
    live: Vec<Option<(u64, Rc<[Counter]>)>>,
    writes: u64,
    classes: Vec<Vec<u32>>,
    /// Each with the classes in which it occurs.
    seen: FxHashMap<Sighting, Vec<u32>>,
    by_site: FxHashMap<Site, Vec<Sighting>>,
}

pub(super) struct Flows<'k> {
    pub footprints: Vec<Footprint<'k>>,
    pub by_site: FxHashMap<Site, Vec<Sighting>>,
    /// The clusters of each class, and the classes in which each sighting occurs.
    pub classes: Vec<Vec<u32>>,
    pub seen: FxHashMap<Sighting, Vec<u32>>,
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
    pub fn start(&mut self, class: Vec<u32>, footprints: usize) {
        self.classes.push(class);
        self.live = vec![None; footprints];
    }

    pub fn record(&mut self, footprints: &[Footprint], id: FootprintId, event: &Event) {
        let footprint = &footprints[id as usize];
        if footprint.effect != Effect::Read {
            footprint.covers.iter().for_each(|&covered| self.live[covered as usize] = None);
            self.writes += 1;
            self.live[id as usize] = Some((self.writes, event.counters.clone()));
            return;
        }
        let live = |&write: &FootprintId| Some((write, self.live[write as usize].as_ref()?));
        let mut writes: Vec<_> = footprint.conflicts.iter().filter_map(live).collect();
        writes.sort_unstable_by_key(|(_, (when, _))| *when);
        let is_among = |counter: &Counter, others: &[Counter]| counter.value.is_some() && others.contains(counter);
        let own =
            |counters: &[Counter]| counters.iter().filter(|c| !is_among(c, &event.counters)).map(general).collect();
        let is_pinned = |c: &&Counter| event.is_noted && !writes.iter().all(|(_, (_, counters))| is_among(c, counters));
        let sighting = Sighting {
            read: footprint.twin,
            counters: event.counters.iter().filter(is_pinned).map(general).filter(|c| c.value.is_some()).collect(),
            writes: writes.iter().map(|(write, (_, counters))| (*write, own(counters))).collect(),
        };
        let classes = self.seen.entry(sighting).or_insert_with_key(|sighting| {
            self.by_site.entry(footprint.site).or_default().push(sighting.clone());
            Vec::new()
        });
        let class = self.classes.len() as u32 - 1;
        classes.extend((classes.last() != Some(&class)).then_some(class));
    }

    pub fn into_flows(self, footprints: Vec<Footprint>) -> Flows {
        Flows { footprints, by_site: self.by_site, classes: self.classes, seen: self.seen }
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
