//! Barriers of warps, blocks and clusters, fences, and `setmaxnreg`.

use super::clock::{CLUSTER_BARRIER, Events, PREVIOUS_KERNEL, Past};
use super::fault::{FaultKind, Step, trap};
use super::machine::{Block, Machine, Progress};
use super::warp::{ALL, LANES, Warp};
use std::cell::OnceCell;
use std::rc::Rc;

/// The registers of one of a multiprocessor's four partitions, for each lane.
const PARTITION_REGISTERS: u32 = 512;

/// Held by a warp that has arrived at a barrier, and filled once all have.
pub(super) type Ticket = Rc<OnceCell<Past>>;

/// One phase of a barrier.
#[derive(Default)]
struct Meeting {
    gathered: Past,
    ticket: Ticket,
}

impl Meeting {
    fn finish(&mut self) {
        let Meeting { gathered, ticket } = std::mem::take(self);
        ticket.get_or_init(|| gathered);
    }
}

pub(super) struct NamedBarrier {
    threads: u32,
    arrived: u32,
    meeting: Meeting,
}

impl Block {
    pub fn barrier(&mut self, warp: &mut Warp, id: u32, threads: u32) -> Step<Progress> {
        if warp.barrier.is_none() {
            let new = || NamedBarrier { threads, arrived: 0, meeting: Meeting::default() };
            let barrier = self.barriers.entry(id).or_insert_with(new);
            if barrier.threads != threads {
                let cause = format!("other warps wait at barrier {id} for {} threads", barrier.threads);
                return trap(FaultKind::Protocol, ALL, cause);
            }
            warp.sync();
            warp.release(ALL, &mut barrier.meeting.gathered);
            warp.barrier = Some(barrier.meeting.ticket.clone());
            barrier.arrived += LANES as u32;
            if barrier.arrived == threads {
                barrier.meeting.finish();
                self.barriers.remove(&id);
            }
        }
        let Some(past) = warp.barrier.as_ref().and_then(|ticket| ticket.get()) else { return Ok(Progress::Waiting) };
        warp.pasts.unite().join(past);
        warp.barrier = None;
        Ok(Progress::Done)
    }
}

pub(super) struct ClusterBarrier {
    running_warps: usize,
    missing_warps: usize,
    phase: u32,
    meeting: Meeting,
}

impl ClusterBarrier {
    pub fn new(warps: usize) -> Self {
        ClusterBarrier { running_warps: warps, missing_warps: warps, phase: 0, meeting: Meeting::default() }
    }

    pub fn arrive(&mut self, warp: &mut Warp, release: bool) -> Step {
        if warp.cluster_barrier.is_some() {
            return trap(FaultKind::Protocol, ALL, "the warp arrives at the cluster's barrier twice without waiting");
        }
        if release {
            warp.release(ALL, &mut self.meeting.gathered);
        }
        warp.cluster_barrier = Some(self.meeting.ticket.clone());
        warp.cluster_arrivals += 1;
        self.count_arrival();
        Ok(())
    }

    /// A warp that exits counts as arrived from then on, but releases nothing.
    pub fn leave(&mut self, warp: &Warp) {
        self.running_warps -= 1;
        if warp.cluster_barrier.as_ref().is_none_or(|ticket| ticket.get().is_some()) {
            self.count_arrival();
        }
    }

    fn count_arrival(&mut self) {
        self.missing_warps -= 1;
        if self.missing_warps == 0 {
            self.phase += 1;
            self.meeting.gathered.seen.add(Events::whole(CLUSTER_BARRIER, self.phase));
            self.meeting.finish();
            self.missing_warps = self.running_warps;
        }
    }
}

impl Warp<'_> {
    pub fn sync(&mut self) {
        let events = self.publish(ALL);
        self.pasts.unite().seen.add(events);
    }

    pub fn cluster_wait(&mut self) -> Step<Progress> {
        let Some(ticket) = &self.cluster_barrier else {
            return trap(FaultKind::Protocol, ALL, "the warp waits at the cluster's barrier without arriving");
        };
        let Some(past) = ticket.get() else { return Ok(Progress::Waiting) };
        self.pasts.update(ALL, |_, own| own.join(past));
        self.cluster_barrier = None;
        Ok(Progress::Done)
    }

    /// The fence covers the lanes' own writes, and those of others that they have synchronised with.
    pub fn async_fence(&mut self) {
        let events = self.publish(self.active);
        self.pasts.update(self.active, |lanes, past| {
            past.fenced.join(&past.seen);
            past.fenced.add(Events { lanes, ..events });
        });
    }

    pub fn wait_for_previous(&mut self) {
        self.pasts.update(self.active, |_, past| past.seen.add(Events::whole(PREVIOUS_KERNEL, 1)));
    }
}

impl Machine<'_, '_, '_> {
    /// Warps start with all the registers that the launch bounds allow, and can only gain what others give up.
    pub fn set_registers(&mut self, warp: &mut Warp, count: u32, increase: bool) -> Step<Progress> {
        let resident_warps = self.kernel.threads / LANES as u32 * self.kernel.resident_blocks.max(1);
        let held = warp.register_limit.unwrap_or((PARTITION_REGISTERS / resident_warps.div_ceil(4)).min(256) / 8 * 8);
        if count != held && increase != (count > held) {
            return trap(FaultKind::Protocol, ALL, format!("the threads already have {held} registers each"));
        }
        let block = &mut self.blocks[warp.rank];
        let Some(spare) = (block.spare_registers + held).checked_sub(count) else { return Ok(Progress::Waiting) };
        (block.spare_registers, warp.register_limit) = (spare, Some(count));
        Ok(Progress::Done)
    }
}
