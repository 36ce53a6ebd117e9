//! What each warp of a cluster does to shared memory and barriers. None of it depends on data.

use super::footprint::{Effect, FootprintId, Footprints, Request, Shape};
use super::lanes::{ALL, LANES, Lanes};
use super::slice::{Node, control_operands, depending_on_block, slice};
use super::verdict::{Checked, refuted, unknown};
use super::walk::{Counter, Walker};
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;
use superopt_graph::thread::{Expr, Kernel, Space, Stmt, WgmmaLeft};

const MOST_BLOCKS: u32 = 1 << 24;

pub(super) struct Event<'k> {
    pub stmt: &'k Stmt,
    pub lanes: u32,
    pub is_noted: bool,
    pub footprints: [Option<FootprintId>; 2],
    /// The mbarrier's address, and the parity waited for.
    pub barrier: i32,
    pub parity: i32,
    pub counters: Rc<[Counter]>,
}

/// The operands of a statement that touches shared memory or orders accesses to it. An mbarrier comes last.
fn operands(stmt: &Stmt) -> Option<Vec<&Expr>> {
    use Stmt::*;
    Some(match stmt {
        Load { from: address, .. } | Store { to: address, .. } => match &address.space {
            Space::Global(_) => return None,
            Space::Shared => vec![&address.offset],
            Space::Peer(rank) => vec![&address.offset, rank],
        },
        LoadMatrix { row: at, .. }
        | StoreMatrix { row: at, .. }
        | CopyAsync { to: at, .. }
        | TmaStore { from: at, .. } => vec![at],
        Wgmma { left: WgmmaLeft::Shared(left), right, .. } => vec![&right.address, &left.address],
        Wgmma { right, .. } => vec![&right.address],
        TmaLoad { to, barrier, .. } => vec![to, barrier],
        MbarrierInit { barrier, .. } | MbarrierArrive { barrier, .. } | CopyAsyncArrive { barrier } => vec![barrier],
        MbarrierWait { barrier, parity } => vec![parity, barrier],
        WgmmaCommit | WgmmaWait(_) | TmaStoreWait(_) | AsyncFence => Vec::new(),
        SyncWarp | Barrier { .. } | ClusterArrive { .. } | ClusterWait => Vec::new(),
        _ => return None,
    })
}

pub(super) struct Tracer<'k> {
    kernel: &'k Kernel,
    nodes: Vec<Node<'k>>,
    walker: Walker<'k>,
    pub footprints: Footprints<'k>,
}

impl<'k> Tracer<'k> {
    pub fn new(kernel: &'k Kernel) -> Checked<'k, Self> {
        Ok(Tracer {
            kernel,
            nodes: slice(kernel, &operands)?,
            walker: Walker::new(kernel),
            footprints: Footprints::default(),
        })
    }

    /// The clusters, in classes that have the same traces.
    ///
    /// Two clusters have the same traces if they agree on every operand that is computed from the block's number. Only
    /// differences between the values of a striding counter matter, since nothing but their equality is used.
    pub fn classes(&mut self) -> Checked<'k, Vec<Vec<u32>>> {
        let kernel = self.kernel;
        if kernel.blocks > MOST_BLOCKS {
            return unknown(None, format!("the grid has more than {MOST_BLOCKS} blocks"));
        }
        let varying: FxHashSet<*const Stmt> =
            depending_on_block(kernel, &self.nodes).into_iter().map(std::ptr::from_ref).collect();
        if varying.is_empty() {
            return Ok(vec![(0..kernel.blocks / kernel.cluster).collect()]);
        }
        let wanted = |stmt: &'k Stmt| {
            operands(stmt).or_else(|| control_operands(stmt)).filter(|_| varying.contains(&std::ptr::from_ref(stmt)))
        };
        let nodes = slice(kernel, &wanted)?;
        let mut classes: FxHashMap<Vec<i64>, Vec<u32>> = FxHashMap::default();
        for cluster in 0..kernel.blocks / kernel.cluster {
            let mut signature: Vec<i64> = Vec::new();
            for block in cluster * kernel.cluster..(cluster + 1) * kernel.cluster {
                let mut origins = FxHashMap::default();
                self.walker.run(&nodes, block, &mut |walker, node, values| {
                    match (node.stmt, values) {
                        (Stmt::If { .. }, _) => {
                            signature.push((values[0].lanes_where(|v| v != 0) & walker.active).into())
                        }
                        (
                            Stmt::For { var, step: step @ 2.., unroll: false, .. },
                            [Lanes::Same(from), Lanes::Same(to)],
                        ) => {
                            let turns = (to.saturating_sub(*from).max(0) as u64).div_ceil((*step).into());
                            signature.extend([0, turns as i64, from - *origins.entry(*var).or_insert(*from)]);
                        }
                        _ => values.iter().for_each(|value| match value {
                            Lanes::Same(value) => signature.extend([1, *value]),
                            Lanes::Each(values) => signature.extend([2].iter().chain(values.iter())),
                        }),
                    }
                    Ok(())
                })?;
            }
            classes.entry(signature).or_default().push(cluster);
        }
        let mut classes: Vec<Vec<u32>> = classes.into_values().collect();
        classes.sort_unstable();
        Ok(classes)
    }

    /// The events of each warp of each of the cluster's blocks.
    pub fn trace(&mut self, cluster: u32) -> Checked<'k, Vec<Vec<Event<'k>>>> {
        let Tracer { kernel, nodes, walker, footprints } = self;
        let warps = kernel.threads / LANES as u32;
        let mut traces: Vec<Vec<Event>> = (0..kernel.cluster * warps).map(|_| Vec::new()).collect();
        let mut counters: Rc<[Counter]> = Rc::new([]);
        for rank in 0..kernel.cluster {
            walker.run(nodes, cluster * kernel.cluster + rank, &mut |walker, node, values| {
                if *counters != *walker.counters {
                    counters = walker.counters.as_slice().into();
                }
                let event = event(kernel, footprints, walker, node, values, counters.clone())?;
                traces[(rank * warps + walker.warp) as usize].push(event);
                Ok(())
            })?;
        }
        Ok(traces)
    }
}

fn event<'k>(
    kernel: &Kernel,
    footprints: &mut Footprints<'k>,
    walker: &Walker,
    node: &Node<'k>,
    values: &[Lanes],
    counters: Rc<[Counter]>,
) -> Checked<'k, Event<'k>> {
    use Stmt::*;
    let (stmt, lanes) = (node.stmt, walker.active);
    let by_warp = matches!(stmt, LoadMatrix { .. } | StoreMatrix { .. } | Wgmma { .. } | WgmmaCommit | WgmmaWait(_))
        || matches!(stmt, SyncWarp | Barrier { .. } | ClusterArrive { .. } | ClusterWait);
    if by_warp && lanes != ALL {
        let place = walker.place(lanes.trailing_ones() as usize);
        return refuted(stmt, format!("the whole warp must run this, but it is skipped in {place}"));
    }
    if matches!(stmt, TmaLoad { .. } | TmaStore { .. }) && !lanes.is_power_of_two() {
        return unknown(stmt, "several lanes of a warp start a TMA copy");
    }
    let uniform = |at: usize| match values[at].uniform(lanes) {
        Some(value) => Ok(value as i32),
        None => unknown(stmt, "the lanes of a warp name different barriers, parities or descriptors"),
    };
    let mut find = |operand, shape, effect, at: usize| {
        let peer = values.get(1).filter(|_| matches!(stmt, Load { .. } | Store { .. }));
        footprints.find(kernel, walker, Request { stmt, operand, shape, effect, address: &values[at], peer }).map(Some)
    };
    let mut event =
        Event { stmt, lanes, is_noted: node.note.is_some(), footprints: [None; 2], barrier: 0, parity: 0, counters };
    event.footprints[0] = match stmt {
        Load { bytes, .. } => find(0, Shape::PerLane { bytes: *bytes }, Effect::Read, 0)?,
        Store { bytes, .. } => find(0, Shape::PerLane { bytes: *bytes }, Effect::Write, 0)?,
        CopyAsync { .. } => find(0, Shape::PerLane { bytes: 16 }, Effect::Write, 0)?,
        MbarrierInit { .. } => find(0, Shape::PerLane { bytes: 8 }, Effect::Barrier, 0)?,
        LoadMatrix { count, .. } => find(0, Shape::Rows(8 * count), Effect::Read, 0)?,
        StoreMatrix { count, .. } => find(0, Shape::Rows(8 * count), Effect::Write, 0)?,
        TmaLoad { map, .. } => find(0, Shape::Box { map: *map }, Effect::Write, 0)?,
        TmaStore { map, .. } => find(0, Shape::Box { map: *map }, Effect::Read, 0)?,
        Wgmma { left: WgmmaLeft::Shared(matrix), .. } => {
            uniform(1)?;
            find(0, Shape::Operand { matrix, first: walker.warp % 4 * 16, count: 16 }, Effect::Read, 1)?
        }
        _ => None,
    };
    match stmt {
        Wgmma { right, n, .. } => {
            uniform(0)?;
            event.footprints[1] = find(1, Shape::Operand { matrix: right, first: 0, count: *n }, Effect::Read, 0)?;
        }
        MbarrierWait { .. } => (event.parity, event.barrier) = (uniform(0)?, uniform(1)?),
        TmaLoad { .. } | MbarrierInit { .. } | MbarrierArrive { .. } | CopyAsyncArrive { .. } => {
            event.barrier = uniform(values.len() - 1)?;
        }
        _ => {}
    }
    Ok(event)
}
