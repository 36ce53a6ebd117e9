//! Runs the warps of a cluster in turn.

use super::buffers::Bound;
use super::clock::{Agent, CLUSTER_BARRIER, PREVIOUS_KERNEL, Past};
use super::fault::{Fault, FaultKind, Step, clash, trap};
use super::matrix::Warpgroup;
use super::mbarrier::Mbarrier;
use super::memory::{Access, Memory};
use super::report::Reporter;
use super::resolve::{Code, Op, Slot};
use super::sync::{ClusterBarrier, NamedBarrier};
use super::warp::{ALL, LANES, Queue, Warp, agent};
use rustc_hash::FxHashMap;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Kernel, Stmt};

pub(super) struct Block {
    pub shared: Memory<'static>,
    pub barriers: FxHashMap<u32, NamedBarrier>,
    pub mbarriers: FxHashMap<i64, Mbarrier>,
    pub warpgroups: Vec<Warpgroup>,
    /// Registers that warps have given up with `setmaxnreg`.
    pub spare_registers: u32,
    pub running_warps: usize,
    /// The latest asynchronous operation of each agent and set of lanes.
    in_flight: FxHashMap<(Agent, u32), Access>,
    /// The phase of the cluster's barrier that follows every access by a peer, and the last such access.
    pub visited_until: Option<(u32, Access)>,
    /// The past of the warps that have exited.
    exited: Past,
}

impl Block {
    fn new(kernel: &Kernel) -> Self {
        let warps = kernel.threads as usize / LANES;
        Block {
            shared: Memory::shared(kernel.shared_bytes),
            barriers: FxHashMap::default(),
            mbarriers: FxHashMap::default(),
            warpgroups: vec![Warpgroup::default(); warps / 4],
            spare_registers: 0,
            running_warps: warps,
            in_flight: FxHashMap::default(),
            visited_until: None,
            exited: Past::default(),
        }
    }

    /// Some thread must wait for this operation before the block ends.
    pub fn start(&mut self, operation: Access) {
        self.in_flight.insert((operation.events.agent, operation.events.lanes), operation);
    }
}

/// What the warps of a cluster share.
pub(super) struct Machine<'m, 'b, 'a> {
    pub kernel: &'m Kernel,
    pub global: &'m mut Bound<'b, 'a>,
    pub blocks: Vec<Block>,
    pub cluster_barrier: ClusterBarrier,
    pub next_agent: Agent,
}

/// Whether a statement is done, or must be tried again.
#[derive(PartialEq)]
pub(super) enum Progress {
    Done,
    Waiting,
}

fn needs_whole_warp(stmt: &Stmt) -> bool {
    use Stmt::*;
    matches!(stmt, ShuffleXor { .. } | LoadMatrix { .. } | StoreMatrix { .. } | Mma { .. })
        || matches!(stmt, SyncWarp | Barrier { .. } | ClusterArrive { .. } | ClusterWait)
        || needs_warpgroup(stmt)
}

fn needs_warpgroup(stmt: &Stmt) -> bool {
    use Stmt::*;
    matches!(stmt, Wgmma { .. } | WgmmaFence | WgmmaCommit | WgmmaWait(_) | SetRegisters { .. })
}

pub(super) fn run_grid(code: &Code, arch: Arch, launch: usize, mut global: Bound) -> Result<(), Fault> {
    let kernel = code.kernel;
    let reporter = Reporter { code, arch, launch };
    let warp_count = (kernel.cluster * kernel.threads) as usize / LANES;
    let mut spare_registers = Vec::new();
    for cluster in 0..kernel.blocks / kernel.cluster {
        let mut machine = Machine {
            kernel,
            global: &mut global,
            blocks: (0..kernel.cluster).map(|_| Block::new(kernel)).collect(),
            cluster_barrier: ClusterBarrier::new(warp_count),
            next_agent: agent(warp_count, Queue::Statements),
        };
        let start = |id| Warp::new(code, cluster, id, spare_registers.pop().unwrap_or_default());
        let mut warps: Vec<Warp> = (0..warp_count).map(start).collect();
        while !warps.is_empty() {
            let mut moved = false;
            let mut index = 0;
            while let Some(warp) = warps.get_mut(index) {
                if machine.take_turn(warp, &mut moved).map_err(|trap| reporter.fault(warp, *trap))? == Progress::Done {
                    spare_registers.push(warps.remove(index).registers);
                } else {
                    index += 1;
                }
            }
            if !moved {
                return Err(reporter.deadlock(&machine, &warps));
            }
        }
    }
    Ok(())
}

impl Machine<'_, '_, '_> {
    /// Runs a warp until it waits or exits.
    fn take_turn(&mut self, warp: &mut Warp, moved: &mut bool) -> Step<Progress> {
        while let Some(Op::Run(stmt, operands)) = warp.advance()? {
            let had_arrived = warp.barrier.is_some();
            if self.run(warp, stmt, operands)? == Progress::Waiting {
                *moved |= had_arrived != warp.barrier.is_some();
                return Ok(Progress::Waiting);
            }
            warp.at += 1;
            *moved = true;
        }
        *moved = true;
        self.exit(warp).map(|()| Progress::Done)
    }

    fn run(&mut self, warp: &mut Warp, stmt: &Stmt, operands: &[Slot]) -> Step<Progress> {
        if warp.active != ALL && needs_whole_warp(stmt) {
            let cause = format!("the whole warp must run this, but only lanes {:#010x} do", warp.active);
            return trap(FaultKind::Divergence, warp.active, cause);
        }
        let block = &mut self.blocks[warp.rank];
        if needs_warpgroup(stmt) && warp.index / 4 >= block.warpgroups.len() {
            return trap(FaultKind::Divergence, ALL, "a warpgroup must run this, but the warp is in none");
        }
        match stmt {
            Stmt::Load { into, from, bytes } => self.load(warp, into.array, &from.space, *bytes, operands)?,
            Stmt::Store { to, from, bytes } => self.store(warp, from.array, &to.space, *bytes, operands)?,
            Stmt::ShuffleXor { mask, .. } => warp.shuffle(*mask, operands)?,
            Stmt::LoadMatrix { count, transposed, .. } => block.load_matrices(warp, *count, *transposed, operands)?,
            Stmt::StoreMatrix { count, .. } => block.store_matrices(warp, *count, operands)?,
            Stmt::Mma { dtype, .. } => warp.mma(*dtype, operands)?,
            Stmt::Wgmma { dtype, n, left, right, .. } => block.wgmma(warp, *dtype, *n, left, right, operands)?,
            Stmt::WgmmaFence => warp.wgmma.fences += 1,
            Stmt::WgmmaCommit => block.wgmma_commit(warp),
            Stmt::WgmmaWait(running) => return Ok(block.wgmma_wait(warp, *running)),
            Stmt::SetRegisters { count, increase } => return self.set_registers(warp, *count, *increase),
            Stmt::SyncWarp => warp.sync(),
            Stmt::Barrier { id, threads } => return block.barrier(warp, *id, *threads),
            Stmt::ClusterArrive { release } => self.cluster_barrier.arrive(warp, *release)?,
            Stmt::ClusterWait => return warp.cluster_wait(),
            Stmt::MbarrierInit { arrivals, .. } => self.mbarrier_init(warp, operands[0], *arrivals)?,
            Stmt::MbarrierArrive { expect_bytes, .. } => block.mbarrier_arrive(warp, operands[0], *expect_bytes)?,
            Stmt::MbarrierWait { .. } => return block.mbarrier_wait(warp, operands),
            Stmt::TmaLoad { map, .. } => self.tma_load(warp, *map, operands)?,
            Stmt::TmaPrefetch { map, .. } => self.tma_prefetch(warp, *map, operands)?,
            Stmt::TmaStore { map, .. } => self.tma_store(warp, *map, operands)?,
            Stmt::TmaStoreWait(reading) => warp.tma_store_wait(*reading),
            Stmt::AsyncFence => warp.async_fence(),
            Stmt::CopyAsync { from, .. } => self.copy_async(warp, &from.space, operands)?,
            Stmt::CopyAsyncArrive { .. } => block.copy_async_arrive(warp, operands[0])?,
            Stmt::WaitForPrevious => warp.wait_for_previous(),
            _ => {}
        }
        Ok(Progress::Done)
    }

    fn exit(&mut self, warp: &mut Warp) -> Step {
        self.cluster_barrier.leave(warp);
        let block = &mut self.blocks[warp.rank];
        block.exited.join(warp.pasts.unite());
        block.running_warps -= 1;
        if block.running_warps > 0 {
            return Ok(());
        }
        let seen = &block.exited.seen;
        let is_running = |access: &&Access| !access.is_within(seen.lanes(access.events.agent, access.events.time));
        if let Some(access) = block.in_flight.values().find(is_running) {
            return clash(FaultKind::InFlight, ALL, "the block ends, but no thread has waited for", *access);
        }
        if let Some((_, access)) = block.visited_until.filter(|(phase, _)| seen.time(CLUSTER_BARRIER) < *phase) {
            return clash(FaultKind::AbsentPeer, ALL, "the block ends with no cluster barrier after a peer's", access);
        }
        if self.kernel.dependent && seen.time(PREVIOUS_KERNEL) == 0 {
            return trap(FaultKind::DependentLaunch, ALL, "the block ends without waiting for the previous kernel");
        }
        if block.warpgroups.iter().any(Warpgroup::is_uneven) {
            return trap(FaultKind::Divergence, ALL, "the warps of a warpgroup ran different numbers of wgmma");
        }
        Ok(())
    }
}
