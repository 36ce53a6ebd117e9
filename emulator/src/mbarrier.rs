//! Barriers in shared memory, with phases and byte counts.
//!
//! A phase here completes as early as it can. On a GPU it may complete later, so a thread must have the end of
//! one phase in its past before it takes part in the next.

use super::clock::{Agent, Events, Past};
use super::fault::{FaultKind, Step, clash, trap};
use super::machine::{Block, Machine, Progress};
use super::memory::{Access, Effect};
use super::resolve::Slot;
use super::warp::{Queue, Warp, each_lane};

pub(super) struct Mbarrier {
    agent: Agent,
    initialisation: Access,
    arrivals: u32,
    completed: u32,
    missing_arrivals: u32,
    /// Bytes expected in this phase, less those copied.
    missing_bytes: i64,
    gathered: Past,
    /// What a thread learns by waiting for the last completed phase.
    released: Past,
}

impl Mbarrier {
    /// The end of the current phase.
    pub fn phase_end(&self) -> Events {
        Events::whole(self.agent, self.completed + 1)
    }

    /// Counts arrivals, and bytes expected (positive) or copied (negative), towards the current phase.
    pub fn count(&mut self, warp: &Warp, lanes: u32, arrivals: u32, bytes: i64) -> Step {
        if !warp.pasts.follow(lanes, self.agent, self.completed) {
            let cause = format!(
                "this counts towards the mbarrier's phase {}, but nothing orders it after the end of the phase before: \
                 a wait is missing, or that phase expected too few arrivals or bytes",
                self.completed
            );
            return trap(FaultKind::Protocol, lanes, cause);
        }
        let Some(missing_arrivals) = self.missing_arrivals.checked_sub(arrivals) else {
            return trap(FaultKind::Protocol, lanes, format!("the mbarrier gets more than {} arrivals", self.arrivals));
        };
        (self.missing_arrivals, self.missing_bytes) = (missing_arrivals, self.missing_bytes + bytes);
        if self.missing_arrivals > 0 || self.missing_bytes > 0 {
            return Ok(());
        }
        if self.missing_bytes < 0 {
            let cause = format!("the mbarrier's phase gets {} more bytes than it expects", -self.missing_bytes);
            return trap(FaultKind::Protocol, lanes, cause);
        }
        self.released.join(&self.gathered);
        self.released.seen.add(self.phase_end());
        (self.completed, self.missing_arrivals) = (self.completed + 1, self.arrivals);
        Ok(())
    }
}

impl Machine<'_, '_, '_> {
    pub fn mbarrier_init(&mut self, warp: &Warp, barrier: Slot, arrivals: u32) -> Step {
        let block = &mut self.blocks[warp.rank];
        for lane in each_lane(warp.active) {
            let (offset, who) = (warp.integer(barrier, lane)?, warp.accessor(1 << lane));
            block.shared.write(offset, &[0; 8], Effect::Barrier, &who)?;
            let Some(next_agent) = self.next_agent.checked_add(1) else {
                return trap(FaultKind::Invalid, who.lanes, "the cluster has too many mbarriers to emulate");
            };
            let barrier = Mbarrier {
                agent: std::mem::replace(&mut self.next_agent, next_agent),
                initialisation: who.access(Effect::Barrier),
                arrivals,
                completed: 0,
                missing_arrivals: arrivals,
                missing_bytes: 0,
                gathered: Past::default(),
                released: Past::default(),
            };
            block.mbarriers.insert(offset, barrier);
        }
        Ok(())
    }
}

impl Block {
    /// The barrier at `offset`, if these lanes come after its initialisation.
    pub fn mbarrier(&mut self, warp: &Warp, lanes: u32, offset: i64) -> Step<&mut Mbarrier> {
        let Some(barrier) = self.mbarriers.get_mut(&offset) else {
            return trap(FaultKind::Protocol, lanes, format!("no mbarrier has been initialised at {offset}"));
        };
        if !warp.accessor(lanes).follows(&barrier.initialisation) {
            return clash(FaultKind::Race, lanes, "the mbarrier is used in a race with", barrier.initialisation);
        }
        Ok(barrier)
    }

    pub fn mbarrier_arrive(&mut self, warp: &mut Warp, barrier: Slot, expect_bytes: u32) -> Step {
        for (lanes, offset) in warp.by_value(barrier, warp.active)? {
            let barrier = self.mbarrier(warp, lanes, offset)?;
            warp.release(lanes, &mut barrier.gathered);
            barrier.count(warp, lanes, lanes.count_ones(), i64::from(expect_bytes * lanes.count_ones()))?;
        }
        Ok(())
    }

    /// This arrival stands for the lanes' copies, and does not release their own loads and stores.
    pub fn copy_async_arrive(&mut self, warp: &Warp, barrier: Slot) -> Step {
        for (lanes, offset) in warp.by_value(barrier, warp.active)? {
            let barrier = self.mbarrier(warp, lanes, offset)?;
            warp.pasts.of(lanes).for_each(|past| barrier.gathered.join(past));
            barrier.gathered.seen.add(Events {
                agent: warp.agent(Queue::CopiesAsync),
                time: warp.copies_issued,
                lanes,
            });
            barrier.count(warp, lanes, lanes.count_ones(), 0)?;
        }
        Ok(())
    }

    /// The operands are the barrier and the parity. Lanes that wait for different things go on together.
    pub fn mbarrier_wait(&mut self, warp: &mut Warp, operands: &[Slot]) -> Step<Progress> {
        let waits = warp.by_value(operands[0], warp.active)?;
        for &(lanes, offset) in &waits {
            let completed = self.mbarrier(warp, lanes, offset)?.completed;
            for (lanes, parity) in warp.by_value(operands[1], lanes)? {
                if !matches!(parity, 0 | 1) {
                    return trap(FaultKind::Protocol, lanes, format!("a parity is 0 or 1, not {parity}"));
                }
                if parity == i64::from(completed % 2) {
                    return Ok(Progress::Waiting);
                }
            }
        }
        for (lanes, offset) in waits {
            let Mbarrier { agent, completed, released, .. } = &self.mbarriers[&offset];
            if !warp.pasts.follow(lanes, *agent, completed.saturating_sub(1)) {
                let cause = format!(
                    "this wait passes after {completed} phases of the mbarrier, but could also pass two phases earlier"
                );
                return trap(FaultKind::Protocol, lanes, cause);
            }
            warp.pasts.update(lanes, |_, past| past.join(released));
        }
        Ok(Progress::Done)
    }

    /// What the barrier that a warp waits for still lacks.
    pub fn mbarrier_state(&self, warp: &Warp, barrier: Slot) -> Option<String> {
        let offset = warp.integer(barrier, warp.active.trailing_zeros() as usize).ok()?;
        let Mbarrier { completed, missing_arrivals, missing_bytes, .. } = self.mbarriers.get(&offset)?;
        Some(format!(
            "; phase {completed} of the mbarrier at {offset} lacks {missing_arrivals} arrivals and {missing_bytes} bytes"
        ))
    }
}
