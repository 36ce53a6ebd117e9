//! Barriers order every two accesses to shared memory that conflict, so no stage is read early or overwritten in use.
//!
//! The warps of a cluster run their traces in turn. One schedule stands for all: each arrival must come after the end
//! of its barrier's previous phase, and each wait after the end of the phase before the one that it waits for, so every
//! schedule matches arrivals, phases and waits alike, and has the same happens-before order.

use super::batch::Batch;
use super::clock::{Clock, Epoch, Knowledge, Phases};
use super::footprint::{Effect, Footprint, FootprintId, Shape};
use super::lanes::{ALL, LANES};
use super::sources::{Flows, Sources};
use super::trace::{Accesses, Event, Tracer};
use super::verdict::{Checked, describe, refuted, unknown};
use super::walk::place;
use crate::deadline::{Deadline, OUT_OF_TIME};
use rustc_hash::FxHashMap;
use superopt_ir::thread::{Kernel, Stmt};

/// What a warp does, each in an order of its own.
#[derive(Clone, Copy)]
enum Queue {
    /// Its lanes' own loads and stores, numbered by the `SyncWarp` that follows them.
    Lanes,
    /// `ldmatrix` and `stmatrix`, which end for all lanes at once.
    Collective,
    Copies,
    TmaStores,
    /// Numbered by group.
    Wgmma,
}

const QUEUES: usize = 5;

struct Warp<'t, 'k> {
    /// Its number in the cluster.
    id: usize,
    events: &'t [Event<'k>],
    knowledge: Knowledge,
    /// The number of each queue's latest event.
    times: [u32; QUEUES],
    /// The lanes' own accesses up to this number have been followed by a proxy fence.
    fenced: u32,
    /// The lanes that have started copies, and TMA stores.
    copying: u32,
    storing: u32,
    /// The phases that it has arrived for and yet to see end.
    in_block: Option<u32>,
    in_cluster: Option<u32>,
}

struct Cluster<'a, 'k> {
    kernel: &'k Kernel,
    number: u32,
    footprints: &'a [Footprint<'k>],
    batches: &'a [Batch],
    /// For each batch, the end of its latest access; at time 0 if there has been none.
    last: Vec<Epoch>,
    sources: &'a mut Sources,
    /// By the block's rank and the address or the name.
    mbarriers: FxHashMap<(u32, i32), (Phases, Epoch)>,
    named: FxHashMap<(u32, u32), Phases>,
    cluster: Phases,
    agents: usize,
}

pub(super) fn check(kernel: &Kernel, deadline: Deadline) -> Checked<'_, Flows<'_>> {
    let (mut tracer, mut sources) = (Tracer::new(kernel, deadline)?, Sources::default());
    for case in 0..tracer.cases()? {
        tracer.assume(case);
        for class in tracer.classes()? {
            if deadline.has_passed() {
                return unknown(None, OUT_OF_TIME);
            }
            let (number, traces) = (class[0], tracer.trace(class[0])?);
            sources.start(class, number * kernel.cluster, tracer.accesses.batches.all.len());
            Cluster::new(kernel, number, &tracer.accesses, &mut sources, traces.len()).run(&traces)?;
        }
    }
    Ok(sources.into_flows(&tracer.accesses.batches.all, tracer.accesses.footprints.all))
}

impl Warp<'_, '_> {
    fn epoch(&self, queue: Queue, ahead: u32) -> Epoch {
        Epoch { agent: self.id * QUEUES + queue as usize, time: self.times[queue as usize] + ahead }
    }

    fn tick(&mut self, queue: Queue) -> Epoch {
        self.times[queue as usize] += 1;
        self.epoch(queue, 0)
    }

    fn sync(&mut self) -> &mut Clock {
        let own = self.tick(Queue::Lanes);
        let clock = self.knowledge.unite();
        clock.add(own, self.fenced);
        clock
    }

    /// Adds to `into` what an arrival by these lanes releases.
    fn release(&mut self, lanes: u32, into: &mut Clock) {
        into.join(self.knowledge.of(lanes));
        if lanes == ALL {
            into.add(self.tick(Queue::Lanes), self.fenced);
        }
    }

    /// Lets these lanes know that all but the latest `running` events of a queue have ended.
    fn finish(&mut self, lanes: u32, queue: Queue, running: u32) {
        let latest = self.epoch(queue, 0);
        self.knowledge
            .learn(lanes, |clock| clock.add(Epoch { time: latest.time.saturating_sub(running), ..latest }, 0));
    }
}

impl<'a, 'k> Cluster<'a, 'k> {
    fn new(
        kernel: &'k Kernel,
        number: u32,
        accesses: &'a Accesses<'k>,
        sources: &'a mut Sources,
        warps: usize,
    ) -> Self {
        let (footprints, batches) = (&accesses.footprints.all, &accesses.batches.all);
        let (last, cluster) = (vec![Epoch::default(); batches.len()], Phases::new(warps * QUEUES, warps as u32));
        let (mbarriers, named) = Default::default();
        Cluster {
            kernel,
            number,
            footprints,
            batches,
            last,
            sources,
            mbarriers,
            named,
            cluster,
            agents: warps * QUEUES + 1,
        }
    }

    fn run(&mut self, traces: &[Vec<Event<'k>>]) -> Checked<'k> {
        let mut warps: Vec<Warp> = (traces.iter().enumerate())
            .map(|(id, events)| Warp {
                id,
                events,
                knowledge: Knowledge::new(),
                times: [0; QUEUES],
                fenced: 0,
                copying: 0,
                storing: 0,
                in_block: None,
                in_cluster: None,
            })
            .collect();
        while !warps.is_empty() {
            let mut moved = false;
            for warp in &mut warps {
                let before = (warp.events.len(), warp.in_block);
                while let [event, rest @ ..] = warp.events
                    && self.step(warp, event)?
                {
                    warp.events = rest;
                }
                moved |= before != (warp.events.len(), warp.in_block) || warp.events.is_empty();
            }
            if !moved {
                return self.refute(&warps[0], &warps[0].events[0], "every warp that is left waits for ever");
            }
            for warp in warps.extract_if(.., |warp| warp.events.is_empty()) {
                // A warp that has exited counts as arrived at the cluster's barrier.
                self.cluster.arrivals -= 1;
                if warp.in_cluster.is_none_or(|phase| phase <= self.cluster.completed) {
                    self.cluster.count(1, 0).or_else(|cause| refuted(None, cause))?;
                }
            }
        }
        Ok(())
    }

    fn rank(&self, warp: &Warp) -> u32 {
        (warp.id * LANES) as u32 / self.kernel.threads
    }

    fn place(&self, warp: &Warp, event: &Event, thread: usize) -> String {
        place(self.kernel, self.number * self.kernel.cluster + self.rank(warp), thread, &event.counters)
    }

    fn refute<T>(&self, warp: &Warp, event: &Event<'k>, cause: &str) -> Checked<'k, T> {
        let thread = warp.id * LANES % self.kernel.threads as usize + event.lanes.trailing_zeros() as usize;
        refuted(event.stmt, format!("{cause}, in {}", self.place(warp, event, thread)))
    }

    /// Runs an event, unless it has to wait.
    fn step(&mut self, warp: &mut Warp, event: &Event<'k>) -> Checked<'k, bool> {
        let lanes = event.lanes;
        match event.stmt {
            Stmt::Load { .. } | Stmt::Store { .. } => self.access(warp, event, warp.epoch(Queue::Lanes, 1))?,
            Stmt::LoadMatrix { .. } | Stmt::StoreMatrix { .. } => {
                let end = warp.tick(Queue::Collective);
                self.access(warp, event, end)?;
                warp.finish(ALL, Queue::Collective, 0);
            }
            Stmt::CopyAsync { .. } => {
                warp.copying |= lanes;
                let end = warp.tick(Queue::Copies);
                self.access(warp, event, end)?;
            }
            Stmt::TmaStore { .. } if (warp.storing | lanes) != lanes => {
                return unknown(event.stmt, "different lanes of a warp start TMA stores");
            }
            Stmt::TmaStore { .. } => {
                warp.storing = lanes;
                let end = warp.tick(Queue::TmaStores);
                self.access(warp, event, end)?;
            }
            Stmt::TmaStoreWait(reading) if lanes & warp.storing != 0 => {
                warp.finish(warp.storing, Queue::TmaStores, *reading)
            }
            Stmt::Wgmma { .. } => self.access(warp, event, warp.epoch(Queue::Wgmma, 1))?,
            Stmt::WgmmaCommit => _ = warp.tick(Queue::Wgmma),
            Stmt::WgmmaWait(running) => warp.finish(ALL, Queue::Wgmma, *running),
            Stmt::AsyncFence => {
                warp.knowledge.learn(lanes, Clock::fence);
                warp.fenced = if lanes == ALL { warp.tick(Queue::Lanes).time } else { warp.fenced };
            }
            Stmt::SyncWarp => _ = warp.sync(),
            Stmt::MbarrierInit { arrivals, .. } => {
                let end = warp.epoch(Queue::Lanes, 1);
                self.access(warp, event, end)?;
                self.agents += 1;
                self.mbarriers.insert((self.rank(warp), event.barrier), (Phases::new(self.agents - 1, *arrivals), end));
            }
            Stmt::TmaStoreWait(_) => {}
            Stmt::CopyAsyncArrive { .. } if warp.copying & !lanes != 0 => {
                return unknown(event.stmt, "only some of the lanes that started copies arrive for them");
            }
            _ => {
                let mut copy_ends = None;
                let is_done =
                    self.meet(warp, event, &mut copy_ends).or_else(|cause| self.refute(warp, event, cause))?;
                copy_ends.map_or(Ok(()), |end| self.access(warp, event, end))?;
                return Ok(is_done);
            }
        }
        Ok(true)
    }

    /// Arrives at a barrier or waits for one. A TMA load ends with the phase that counts its bytes.
    fn meet(&mut self, warp: &mut Warp, event: &Event, copy_ends: &mut Option<Epoch>) -> Result<bool, &'static str> {
        const EARLY: &str = "nothing orders this after the end of the barrier's previous phase";
        let (rank, lanes) = (self.rank(warp), event.lanes);
        match event.stmt {
            Stmt::Barrier { id, threads } => {
                let barrier = self.named.entry((rank, *id)).or_insert_with(|| {
                    self.agents += 1;
                    Phases::new(self.agents - 1, *threads)
                });
                if warp.in_block.is_none() {
                    if barrier.missing == barrier.arrivals {
                        (barrier.missing, barrier.arrivals) = (*threads, *threads);
                    }
                    let past = warp.sync();
                    (barrier.arrivals == *threads).then_some(()).ok_or("the warps disagree on the barrier's size")?;
                    barrier.is_current(past).then_some(()).ok_or(EARLY)?;
                    barrier.gathered.join(past);
                    warp.in_block = Some(barrier.completed + 1);
                    barrier.count(LANES as u32, 0)?;
                }
                let is_over = warp.in_block.take_if(|phase| *phase <= barrier.completed).is_some();
                Ok(is_over.then(|| warp.knowledge.unite().join(&barrier.released)).is_some())
            }
            Stmt::ClusterArrive { release } => {
                let earlier = warp.in_cluster.replace(self.cluster.completed + 1);
                earlier.is_none().then_some(()).ok_or("the warp arrives at the cluster's barrier twice")?;
                if *release {
                    warp.release(ALL, &mut self.cluster.gathered);
                }
                self.cluster.count(1, 0).map(|()| true)
            }
            Stmt::ClusterWait => {
                warp.in_cluster.ok_or("the warp waits at the cluster's barrier without arriving")?;
                let is_over = warp.in_cluster.take_if(|phase| *phase <= self.cluster.completed).is_some();
                Ok(is_over.then(|| warp.knowledge.learn(ALL, |clock| clock.join(&self.cluster.released))).is_some())
            }
            stmt => {
                let past = warp.knowledge.of(lanes);
                let initialised =
                    self.mbarriers.get_mut(&(rank, event.barrier)).filter(|(_, start)| past.follows(*start));
                let (barrier, _) = initialised.ok_or("nothing orders this after the mbarrier's initialisation")?;
                if let Stmt::MbarrierWait { .. } = stmt {
                    matches!(event.parity, 0 | 1).then_some(()).ok_or("the parity is neither 0 nor 1")?;
                    if event.parity as u32 == barrier.completed % 2 {
                        return Ok(false);
                    }
                    let in_step = past.follows(barrier.end_of(barrier.completed.saturating_sub(1)));
                    in_step.then_some(()).ok_or("this wait could pass two phases early")?;
                    warp.knowledge.learn(lanes, |clock| clock.join(&barrier.released));
                    return Ok(true);
                }
                barrier.is_current(past).then_some(()).ok_or(EARLY)?;
                let (arrivals, bytes) = match stmt {
                    Stmt::MbarrierArrive { expect_bytes, .. } => {
                        warp.release(lanes, &mut barrier.gathered);
                        (lanes.count_ones(), i64::from(*expect_bytes) * i64::from(lanes.count_ones()))
                    }
                    Stmt::CopyAsyncArrive { .. } => {
                        barrier.gathered.join(past);
                        barrier.gathered.add(warp.epoch(Queue::Copies, 0), 0);
                        (lanes.count_ones(), 0)
                    }
                    _ => {
                        *copy_ends = Some(barrier.end_of(barrier.completed + 1));
                        let boxes = event.batch.iter().flat_map(|&batch| &self.batches[batch as usize].members);
                        let boxes = boxes.map(|&id| &self.footprints[id as usize]);
                        (0, -boxes.map(|own| own.runs.len() as i64 * i64::from(own.run_bytes)).sum::<i64>())
                    }
                };
                barrier.count(arrivals, bytes).map(|()| true)
            }
        }
    }

    /// Holds the event's accesses, which last until `end`, against the latest of each that they conflict with.
    fn access(&mut self, warp: &Warp, event: &Event<'k>, end: Epoch) -> Checked<'k> {
        let Some(id) = event.batch else { return Ok(()) };
        let (own, past) = (&self.batches[id as usize], warp.knowledge.of(event.lanes));
        for &other in &own.conflicts {
            let (other, earlier) = (&self.batches[other as usize], self.last[other as usize]);
            let is_unordered =
                |ids: &[FootprintId; 2]| !in_program_order(warp, ids.map(|id| &self.footprints[id as usize]), earlier);
            let needs_fence = own.is_async && other.effect != Effect::Barrier && !other.is_async;
            let mut clashes = own.clashes(other, self.footprints);
            let (found, complaint) = if earlier.time == 0 {
                continue;
            } else if other.effect == Effect::Barrier && own.effect != Effect::Barrier {
                (clashes.next(), "but holds the mbarrier of")
            } else if !past.follows(earlier) {
                (clashes.find(is_unordered), "with nothing to order that after")
            } else if needs_fence && !past.follows_fence_of(earlier) {
                (clashes.next(), "asynchronously, with no proxy fence after")
            } else {
                continue;
            };
            found.map_or(Ok(()), |ids| self.clash(warp, event, ids, complaint))?;
        }
        self.last[id as usize] = end;
        self.sources.record(own, id, event);
        Ok(())
    }

    fn clash(&self, warp: &Warp, event: &Event<'k>, ids: [FootprintId; 2], complaint: &str) -> Checked<'k> {
        let [own, other] = ids.map(|id| &self.footprints[id as usize]);
        let across_threads = own.overlaps(other).find(|&(a, b, _)| own.thread(a) != other.thread(b));
        let (run, other_run, byte) = across_threads.or_else(|| own.overlaps(other).next()).expect("conflicts overlap");
        let verb = if own.effect == Effect::Read { "read" } else { "written" };
        let (place, stmt) = (self.place(warp, event, own.thread(run)), describe(self.kernel, other.stmt));
        let other = format!("{stmt} by thread {} of the cluster's block {}", other.thread(other_run), other.rank);
        refuted(own.stmt, format!("byte {byte} of shared memory is {verb} in {place}, {complaint} {other}"))
    }
}

/// Whether each byte that the two footprints share belongs to one lane in both, which has finished with it.
fn in_program_order(warp: &Warp, [own, other]: [&Footprint; 2], earlier: Epoch) -> bool {
    earlier.agent == warp.epoch(Queue::Lanes, 0).agent
        && matches!(own.shape, Shape::PerLane { .. })
        && own.overlaps(other).all(|(lane, other_lane, _)| lane == other_lane)
}
