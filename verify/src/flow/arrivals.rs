//! Which writes each read of shared memory sees, as the proof of the arithmetic needs it.

use super::footprint::{Shape, Site};
use super::sources::{Flows, Origin, Sighting};
use super::walk::Unrolling;
use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::thread::{Kernel, Stmt};

/// A sighting, with the origin of each grain that it reads.
pub(super) type Traced<'a> = (&'a Sighting, Vec<Option<Origin>>);

/// A `Site` that threads can share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place(usize, Unrolling, u8);

/// Where a load without a note always finds one of its bytes: written in the same iteration, by one sender.
pub(crate) struct Posted {
    /// Each with the byte of its registers.
    pub writes: FxHashSet<(Place, u32)>,
    /// For each thread that runs the load.
    pub senders: Vec<Option<usize>>,
    /// That of the sender's block, unless it is the reader's own.
    pub rank: Option<u32>,
}

pub(crate) struct Arrivals<'k> {
    pub kernel: &'k Kernel,
    writers: FxHashMap<Place, Vec<(Place, &'k Stmt)>>,
    remote: FxHashSet<Place>,
    posted: FxHashMap<(Place, u32), Posted>,
}

impl Place {
    pub fn of((stmt, copy, operand): Site) -> Place {
        Place(stmt.addr(), copy, operand)
    }
}

impl<'k> Arrivals<'k> {
    pub(super) fn new(
        kernel: &'k Kernel,
        flows: &Flows<'k>,
        origins: &FxHashMap<Site, Vec<Traced>>,
        grain: u32,
    ) -> Self {
        let (writers, remote, posted) = Default::default();
        let mut arrivals = Arrivals { kernel, writers, remote, posted };
        for (&site, all) in origins.iter().filter(|(_, all)| !all.is_empty()) {
            let (place, mut seen) = (Place::of(site), FxHashSet::default());
            for (sighting, origins) in all {
                let mut is_seen = vec![false; sighting.writes.len()];
                origins.iter().flatten().for_each(|origin| is_seen[usize::from(origin.write)] = true);
                for ((write, _), _) in sighting.writes.iter().zip(is_seen).filter(|(_, is_seen)| *is_seen) {
                    let write = &flows.footprints[*write as usize];
                    let new = seen.insert(write.site).then_some((Place::of(write.site), write.stmt));
                    arrivals.writers.entry(place).or_default().extend(new);
                    arrivals
                        .remote
                        .extend((write.rank != flows.footprints[sighting.read as usize].rank).then_some(place));
                }
            }
            let read = &flows.footprints[all[0].0.read as usize];
            if let (Shape::PerLane { bytes }, false) = (read.shape, read.is_noted) {
                let found = (0..bytes)
                    .step_by(4)
                    .filter_map(|byte| Some(((place, byte), posted_at(kernel, flows, all, (byte, grain))?)));
                arrivals.posted.extend(found);
            }
        }
        arrivals
    }

    /// None if the read never runs.
    pub fn writers(&self, read: Place) -> &[(Place, &'k Stmt)] {
        self.writers.get(&read).map_or(&[], Vec::as_slice)
    }

    /// Whether it sees what another block has written.
    pub fn is_remote(&self, read: Place) -> bool {
        self.remote.contains(&read)
    }

    pub fn posted(&self, read: Place, byte: u32) -> Option<&Posted> {
        self.posted.get(&(read, byte))
    }
}

fn posted_at(kernel: &Kernel, flows: &Flows, all: &[Traced], (byte, grain): (u32, u32)) -> Option<Posted> {
    let (mut writes, mut senders, mut ranks) =
        (FxHashSet::default(), vec![None; kernel.threads as usize], FxHashSet::default());
    for (sighting, origins) in all {
        let read = &flows.footprints[sighting.read as usize];
        for (run, own) in origins.chunks((read.run_bytes / grain) as usize).enumerate() {
            let Some(origin) = own[(byte / grain) as usize] else { continue };
            let (write, counters) = &sighting.writes[usize::from(origin.write)];
            let write = &flows.footprints[*write as usize];
            let sender = write.thread(origin.run.into());
            (counters.is_empty() && *senders[read.thread(run)].get_or_insert(sender) == sender).then_some(())?;
            writes.insert((Place::of(write.site), origin.byte.into()));
            ranks.insert([write.rank, read.rank]);
        }
    }
    let rank = ranks.iter().find(|[sender, reader]| sender != reader).map(|[sender, _]| *sender);
    rank.is_none_or(|rank| ranks.iter().all(|[sender, _]| *sender == rank)).then_some(Posted { writes, senders, rank })
}
