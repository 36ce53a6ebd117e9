//! A warp: its registers, its active lanes and its place in the order of events.

use super::clock::{Agent, Events, FIRST_FREE_AGENT, LanePasts, Past};
use super::fault::{FaultKind, Step, trap};
use super::matrix::WgmmaProgress;
use super::memory::{AS_ONE, Accessor, Origin};
use super::resolve::{BLOCK, CONSTANT, Code, Compute, Op, Slot, THREAD, WARP};
use super::sync::Ticket;

pub(super) const LANES: usize = 32;
/// The mask of all lanes.
pub(super) const ALL: u32 = u32::MAX;

pub(super) type Lanes = [u64; LANES];

/// The lanes of a mask, lowest first.
pub(super) fn each_lane(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[derive(Clone)]
pub(super) struct Register {
    pub lanes: Lanes,
    pub written: u32,
    /// All lanes are known to be equal.
    pub uniform: bool,
    /// The last `wgmma` group to use it.
    pub group: u32,
    /// How many `wgmma` fences the warp had run when another instruction last wrote it.
    pub fences: u32,
}

impl Register {
    pub fn constant(value: u64) -> Self {
        Register { lanes: [value; LANES], written: ALL, uniform: true, group: 0, fences: 0 }
    }
}

/// What a warp does, in an order of its own.
#[derive(Clone, Copy)]
pub(super) enum Queue {
    Statements,
    CopiesAsync,
    TmaStores,
    /// That of a warpgroup's first warp stands for all four.
    Wgmma,
}

const QUEUES: usize = 4;

/// The agent of a queue of the cluster's warp of this number.
pub(super) fn agent(warp: usize, queue: Queue) -> Agent {
    FIRST_FREE_AGENT + (warp * QUEUES + queue as usize) as Agent
}

pub(super) struct Warp<'c> {
    code: &'c Code<'c>,
    pub cluster: u32,
    /// Its block's rank, its number in the block, and its number in the cluster.
    pub rank: usize,
    pub index: usize,
    pub id: usize,
    /// The next operation.
    pub at: usize,
    pub active: u32,
    saved: Vec<u32>,
    pub registers: Vec<Register>,
    pub pasts: LanePasts,
    /// The number of its current event, which ends whenever others may learn of it.
    time: u32,
    pub wgmma: WgmmaProgress,
    pub copies_issued: u32,
    /// The lane of each TMA store so far.
    pub tma_stores: Vec<usize>,
    pub barrier: Option<Ticket>,
    pub cluster_barrier: Option<Ticket>,
    pub cluster_arrivals: u32,
    /// Registers for each thread, once `setmaxnreg` has changed that.
    pub register_limit: Option<u32>,
}

impl<'c> Warp<'c> {
    /// `registers` are those of a finished warp of the same kernel, or none.
    pub fn new(code: &'c Code<'c>, cluster: u32, id: usize, mut registers: Vec<Register>) -> Self {
        let per_block = code.kernel.threads as usize / LANES;
        let (rank, index) = (id / per_block, id % per_block);
        registers.iter_mut().for_each(|register| (register.group, register.fences) = (0, 0));
        registers.resize(code.registers, Register::constant(0));
        registers[THREAD].lanes = std::array::from_fn(|lane| (index * LANES + lane) as u64);
        registers[THREAD].uniform = false;
        registers[BLOCK] = Register::constant(u64::from(cluster * code.kernel.cluster) + rank as u64);
        registers[WARP] = Register::constant(index as u64);
        Warp {
            code,
            cluster,
            rank,
            index,
            id,
            at: 0,
            active: ALL,
            saved: Vec::new(),
            registers,
            pasts: LanePasts::new(),
            time: 1,
            wgmma: WgmmaProgress::default(),
            copies_issued: 0,
            tma_stores: Vec::new(),
            barrier: None,
            cluster_barrier: None,
            cluster_arrivals: 0,
            register_limit: None,
        }
    }

    /// Runs up to the next operation that is not arithmetic or control flow, which it gives.
    pub fn advance(&mut self) -> Step<Option<&'c Op<'c>>> {
        while let Some(op) = self.code.ops.get(self.at) {
            match op {
                Op::Compute(compute) => self.compute(compute)?,
                Op::Forget(slots) => self.registers[slots.clone()].iter_mut().for_each(|register| register.written = 0),
                Op::Save => self.saved.push(self.active),
                Op::Narrow(condition, _) => self.active = self.holding(*condition)?,
                Op::Else(_) => self.active ^= self.saved[self.saved.len() - 1],
                Op::Restore => self.active = self.saved.pop().expect("saves and restores nest"),
                Op::Jump(_) => {}
                Op::OutOfRange(cause) => return trap(FaultKind::OutOfBounds, self.active, cause),
                Op::Run(..) => return Ok(Some(op)),
            }
            self.at = match op {
                Op::Narrow(_, target) | Op::Else(target) if self.active == 0 => *target,
                Op::Jump(target) => *target,
                _ => self.at + 1,
            };
        }
        Ok(None)
    }

    #[inline(always)]
    pub fn read(&self, slot: Slot) -> Step<&Register> {
        if slot & CONSTANT != 0 {
            return Ok(&self.code.constants[slot ^ CONSTANT]);
        }
        let register = &self.registers[slot];
        if self.active & !register.written != 0 || register.group > self.wgmma.finished {
            return self.unusable(register);
        }
        Ok(register)
    }

    #[cold]
    pub fn unusable<T>(&self, register: &Register) -> Step<T> {
        if register.group > self.wgmma.finished {
            return trap(FaultKind::Race, self.active, "a register is used while a wgmma that uses it may be running");
        }
        trap(FaultKind::Unwritten, self.active & !register.written, "a register is read before anything wrote it")
    }

    /// A register whose active lanes the caller is about to set.
    #[inline(always)]
    pub fn write(&mut self, slot: Slot) -> Step<&mut Register> {
        if self.registers[slot].group > self.wgmma.finished {
            return self.unusable(&self.registers[slot]);
        }
        let register = &mut self.registers[slot];
        register.written |= self.active;
        (register.uniform, register.fences) = (false, self.wgmma.fences);
        Ok(register)
    }

    /// An integer in one active lane.
    pub fn integer(&self, slot: Slot, lane: usize) -> Step<i64> {
        Ok(self.read(slot)?.lanes[lane] as i64)
    }

    /// The active lanes in which a condition holds.
    pub fn holding(&self, condition: Slot) -> Step<u32> {
        let register = self.read(condition)?;
        if register.uniform {
            return Ok(if register.lanes[0] != 0 { self.active } else { 0 });
        }
        Ok(self.active & register.lanes.iter().rev().fold(0, |mask, value| mask << 1 | *value as u32 & 1))
    }

    /// Splits `lanes` by the value of an integer.
    pub fn by_value(&self, slot: Slot, mut lanes: u32) -> Step<Vec<(u32, i64)>> {
        let register = self.read(slot)?;
        let mut groups = Vec::new();
        while lanes != 0 {
            let value = register.lanes[lanes.trailing_zeros() as usize];
            let equal = || each_lane(lanes).filter(|lane| register.lanes[*lane] == value).map(|lane| 1 << lane).sum();
            let group = if register.uniform { lanes } else { equal() };
            groups.push((group, value as i64));
            lanes ^= group;
        }
        Ok(groups)
    }

    #[inline(always)]
    fn compute(&mut self, compute: &Compute) -> Step {
        let Compute { operation, guard, operands, into, merges } = *compute;
        let (a, b, active) = (self.read(operands[0])?, self.read(operands[1])?, self.active);
        let (uniform, first) = (a.uniform && b.uniform, active.trailing_zeros() as usize);
        let check = |lane: usize, result: u64| match guard.holds(a.lanes[lane], b.lanes[lane], result) {
            true => Ok(()),
            false => trap(FaultKind::Arithmetic, 1 << lane, guard.complaint(a.lanes[lane], b.lanes[lane], result)),
        };
        let whole = active == ALL || !merges;
        if uniform || active.is_power_of_two() {
            let result = operation.on_one(a.lanes[first], b.lanes[first]);
            check(first, result)?;
            let register = self.write(into)?;
            if whole {
                (register.lanes, register.uniform) = ([result; LANES], true);
            } else {
                each_lane(active).for_each(|lane| register.lanes[lane] = result);
            }
            return Ok(());
        }
        let mut result = [0; LANES];
        operation.on_all(&a.lanes, &b.lanes, &mut result);
        if !guard.holds_everywhere(&a.lanes, &b.lanes, &result) {
            each_lane(active).try_for_each(|lane| check(lane, result[lane]))?;
        }
        let register = self.write(into)?;
        if whole {
            register.lanes = result;
        } else {
            each_lane(active).for_each(|lane| register.lanes[lane] = result[lane]);
        }
        Ok(())
    }

    pub fn agent(&self, queue: Queue) -> Agent {
        agent(self.id, queue)
    }

    /// The statements that these lanes have run so far.
    pub fn events(&self, lanes: u32) -> Events {
        Events { agent: self.agent(Queue::Statements), time: self.time, lanes }
    }

    /// Likewise, for others to learn of. Later statements are not among them.
    pub fn publish(&mut self, lanes: u32) -> Events {
        self.time += 1;
        Events { time: self.time - 1, ..self.events(lanes) }
    }

    /// Puts what these lanes have done and seen in the past of whoever joins `into`.
    pub fn release(&mut self, lanes: u32, into: &mut Past) {
        self.pasts.of(lanes).for_each(|past| into.join(past));
        into.seen.add(self.publish(lanes));
    }

    /// Some lanes, each accessing memory for itself.
    #[inline(always)]
    pub fn accessor(&self, lanes: u32) -> Accessor<'_> {
        let thread = (self.id * LANES) as u32 + lanes.trailing_zeros();
        let (origin, events) = (Origin { cluster: self.cluster, thread, op: self.at as u32 }, self.events(lanes));
        Accessor { origin, agent: events.agent, lanes, pasts: &self.pasts, events, is_async: false }
    }

    /// The warp, accessing memory as one.
    pub fn collective(&self) -> Accessor<'_> {
        self.accessor(ALL).until(self.events(AS_ONE))
    }
}
