//! What each warp of a cluster does to shared memory and barriers. Data enters only through given variables.

use super::batch::{BatchId, Batches};
use super::footprint::{Effect, FootprintId, Footprints, Request, Shape};
use super::given::{Given, given};
use super::lanes::{ALL, LANES, Lanes};
use super::slice::{Node, block_digits, control_operands, depending_on_block, fold_loops, reads, slice};
use super::verdict::{Checked, refuted, unknown};
use super::walk::{Counter, Unrolling, Walker};
use crate::deadline::Deadline;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::rc::Rc;
use superopt_ir::thread::{Expr, Kernel, Space, Stmt, WgmmaLeft};
use superopt_ir::thread_walk::statements;

const MOST_BLOCKS: u32 = 1 << 24;
const MOST_CASES: u64 = 1 << 12;

pub(super) struct Event<'k> {
    pub stmt: &'k Stmt,
    pub lanes: u32,
    pub batch: Option<BatchId>,
    /// The mbarrier's address, and the parity waited for.
    pub barrier: i32,
    pub parity: i32,
    pub counters: Rc<[Counter]>,
    /// For a `wgmma`, the walker's `finished` for the innermost open loop, and for a loop that would lie inside that.
    pub previous: [Option<i64>; 2],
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
    given: Vec<Given>,
    walker: Walker<'k>,
    pub accesses: Accesses<'k>,
}

/// A node, its copy, and the rank, the warp and the lanes that run it.
type Occasion = (*const (), Option<Unrolling>, [u32; 3]);

#[derive(Default)]
pub(super) struct Accesses<'k> {
    pub footprints: Footprints<'k>,
    pub batches: Batches,
    /// By the values of the node's operands.
    known: FxHashMap<Occasion, FxHashMap<Vec<Lanes>, Option<BatchId>>>,
}

impl<'k> Tracer<'k> {
    pub fn new(kernel: &'k Kernel, deadline: Deadline) -> Checked<'k, Self> {
        let mut given = given(kernel);
        let mut nodes = slice(kernel, &operands, &given)?;
        given.retain(|(var, _)| reads(&nodes, *var));
        fold_loops(&mut nodes, |stmt| {
            matches!(stmt, Stmt::Load { .. } | Stmt::LoadMatrix { .. } | Stmt::CopyAsync { .. } | Stmt::Wgmma { .. })
        });
        Ok(Tracer { kernel, nodes, given, walker: Walker::new(kernel, deadline), accesses: Accesses::default() })
    }

    /// How many combinations of values the given variables have.
    pub fn cases(&self) -> Checked<'k, u64> {
        match self.given.iter().fold(1u64, |cases, (_, values)| cases.saturating_mul(values.clone().count() as u64)) {
            cases @ ..=MOST_CASES => Ok(cases),
            _ => unknown(None, format!("data decides among more than {MOST_CASES} lengths of loops")),
        }
    }

    pub fn assume(&mut self, mut case: u64) {
        for (var, values) in &self.given {
            let count = values.clone().count() as u64;
            self.walker.set(*var, values.start() + (case % count) as i64);
            case /= count;
        }
    }

    /// The clusters, in classes that have the same traces.
    ///
    /// Two clusters have the same traces if they agree on every operand that is computed from the block's number. A
    /// striding counter need only lie equally far from that number.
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
        let nodes = slice(kernel, &wanted, &self.given)?;
        let strides = |stmt: &Stmt| {
            matches!(stmt, Stmt::For { step: 2.., unroll: false, .. }) && varying.contains(&std::ptr::from_ref(stmt))
        };
        let digits = block_digits(kernel, &nodes).filter(|_| !statements(&kernel.body).any(strides));
        // Clusters with the same digits need not be run apart.
        let mut alike: BTreeMap<Vec<i64>, Vec<u32>> = BTreeMap::new();
        for cluster in 0..kernel.blocks / kernel.cluster {
            let blocks = cluster * kernel.cluster..(cluster + 1) * kernel.cluster;
            let key = digits.as_ref().map_or(vec![cluster.into()], |digits| {
                blocks.flat_map(|block| digits.iter().map(move |own| own.evaluate(&mut |_| block.into()))).collect()
            });
            alike.entry(key).or_default().push(cluster);
        }
        let mut classes: FxHashMap<Vec<i64>, Vec<u32>> = FxHashMap::default();
        for clusters in alike.into_values() {
            classes.entry(self.signature(&nodes, clusters[0])?).or_default().extend(clusters);
        }
        let mut classes: Vec<Vec<u32>> = classes.into_values().collect();
        classes.iter_mut().for_each(|class| class.sort_unstable());
        classes.sort_unstable();
        Ok(classes)
    }

    fn signature(&mut self, nodes: &[Node<'k>], cluster: u32) -> Checked<'k, Vec<i64>> {
        let mut signature: Vec<i64> = Vec::new();
        for block in cluster * self.kernel.cluster..(cluster + 1) * self.kernel.cluster {
            self.walker.run(nodes, block, &mut |walker, node, values| {
                match (node.stmt, values) {
                    (Stmt::If { .. }, _) => signature.push((values[0].lanes_where(|v| v != 0) & walker.active).into()),
                    (Stmt::For { step: step @ 2.., unroll: false, .. }, [Lanes::Same(from), Lanes::Same(to)]) => {
                        let turns = (to.saturating_sub(*from).max(0) as u64).div_ceil((*step).into());
                        signature.extend([0, turns as i64, from - i64::from(block)]);
                    }
                    _ => values.iter().for_each(|value| match value {
                        Lanes::Same(value) => signature.extend([1, *value]),
                        Lanes::Each(values) => signature.extend([2].iter().chain(values.iter())),
                    }),
                }
                Ok(())
            })?;
        }
        Ok(signature)
    }

    /// The events of each warp of each of the cluster's blocks.
    pub fn trace(&mut self, cluster: u32) -> Checked<'k, Vec<Vec<Event<'k>>>> {
        let Tracer { kernel, nodes, walker, accesses, .. } = self;
        let warps = kernel.threads / LANES as u32;
        let mut traces: Vec<Vec<Event>> = (0..kernel.cluster * warps).map(|_| Vec::new()).collect();
        let mut counters: Rc<[Counter]> = Rc::new([]);
        for rank in 0..kernel.cluster {
            walker.run(nodes, cluster * kernel.cluster + rank, &mut |walker, node, values| {
                if *counters != *walker.counters {
                    counters = walker.counters.as_slice().into();
                }
                let mut event = event(walker, node.stmt, values, counters.clone())?;
                if shapes(node.stmt, 0).next().is_some() {
                    event.batch = accesses.find(kernel, walker, node, values)?;
                }
                traces[(rank * warps + walker.warp) as usize].push(event);
                Ok(())
            })?;
        }
        Ok(traces)
    }
}

/// For each operand of a statement in shared memory, its number, its shape, and where `operands` has its address.
fn shapes(stmt: &Stmt, warp: u32) -> impl Iterator<Item = (u8, Shape<'_>, Effect, usize)> {
    use Stmt::*;
    let only = |shape, effect| [Some((0, shape, effect, 0)), None];
    let shapes = match stmt {
        Load { bytes, .. } => only(Shape::PerLane { bytes: *bytes }, Effect::Read),
        Store { bytes, .. } => only(Shape::PerLane { bytes: *bytes }, Effect::Write),
        CopyAsync { .. } => only(Shape::PerLane { bytes: 16 }, Effect::Write),
        MbarrierInit { .. } => only(Shape::PerLane { bytes: 8 }, Effect::Barrier),
        LoadMatrix { count, .. } => only(Shape::Rows(8 * count), Effect::Read),
        StoreMatrix { count, .. } => only(Shape::Rows(8 * count), Effect::Write),
        TmaLoad { map, .. } => only(Shape::Box { map: *map }, Effect::Write),
        TmaStore { map, .. } => only(Shape::Box { map: *map }, Effect::Read),
        Wgmma { left, right, n, .. } => {
            let left = match left {
                WgmmaLeft::Shared(matrix) => {
                    Some((0, Shape::Operand { matrix, first: warp % 4 * 16, count: 16 }, Effect::Read, 1))
                }
                WgmmaLeft::Registers(_) => None,
            };
            [left, Some((1, Shape::Operand { matrix: right, first: 0, count: *n }, Effect::Read, 0))]
        }
        _ => [None; 2],
    };
    shapes.into_iter().flatten()
}

impl<'k> Accesses<'k> {
    fn find(
        &mut self,
        kernel: &Kernel,
        walker: &Walker<'k>,
        node: &Node<'k>,
        values: &[Lanes],
    ) -> Checked<'k, Option<BatchId>> {
        let occasion =
            (std::ptr::from_ref(node).cast(), walker.copy, [walker.block % kernel.cluster, walker.warp, walker.active]);
        let known = self.known.entry(occasion).or_default();
        if let Some(&batch) = known.get(values) {
            return Ok(batch);
        }
        let mut members: Vec<FootprintId> = Vec::new();
        let mut add = |walker: &Walker<'k>, node: &Node<'k>, values: &[Lanes]| {
            // A label says nothing of what is read.
            let (stmt, is_noted) = (node.stmt, node.note.is_some() && !matches!(node.stmt, Stmt::Wgmma { .. }));
            require_lanes(walker, stmt)?;
            for (operand, shape, effect, at) in shapes(stmt, walker.warp) {
                if let Shape::Operand { .. } = shape {
                    uniform(walker, stmt, &values[at])?;
                }
                let peer = values.get(1).filter(|_| matches!(stmt, Stmt::Load { .. } | Stmt::Store { .. }));
                let request = Request { stmt, is_noted, operand, shape, effect, address: &values[at], peer };
                let id = self.footprints.find(kernel, walker, request)?;
                if self.footprints.all[id as usize].conflicts.iter().any(|other| members.contains(other)) {
                    return refuted(stmt, format!("two copies in flight write the same bytes, in {}", walker.place(0)));
                }
                members.push(id);
            }
            Ok(())
        };
        match &node.folded {
            Some(inner) => walker.clone().body(std::slice::from_ref(inner), &mut add)?,
            None => add(walker, node, values)?,
        }
        let batch = self.batches.find(members, &self.footprints.all);
        known.insert(values.to_vec(), batch);
        Ok(batch)
    }
}

fn uniform<'k>(walker: &Walker, stmt: &'k Stmt, values: &Lanes) -> Checked<'k, i32> {
    match values.uniform(walker.active) {
        Some(value) => Ok(value as i32),
        None => unknown(stmt, "the lanes of a warp name different barriers, parities or descriptors"),
    }
}

fn require_lanes<'k>(walker: &Walker, stmt: &'k Stmt) -> Checked<'k> {
    use Stmt::*;
    let by_warp = matches!(stmt, LoadMatrix { .. } | StoreMatrix { .. } | Wgmma { .. } | WgmmaCommit | WgmmaWait(_))
        || matches!(stmt, SyncWarp | Barrier { .. } | ClusterArrive { .. } | ClusterWait);
    if by_warp && walker.active != ALL {
        let place = walker.place(walker.active.trailing_ones() as usize);
        return refuted(stmt, format!("the whole warp must run this, but it is skipped in {place}"));
    }
    if matches!(stmt, TmaLoad { .. } | TmaStore { .. }) && !walker.active.is_power_of_two() {
        return unknown(stmt, "several lanes of a warp start a TMA copy");
    }
    Ok(())
}

/// The event, as yet without its accesses.
fn event<'k>(walker: &Walker, stmt: &'k Stmt, values: &[Lanes], counters: Rc<[Counter]>) -> Checked<'k, Event<'k>> {
    use Stmt::*;
    require_lanes(walker, stmt)?;
    let (parity, barrier) = match (stmt, values) {
        (MbarrierWait { .. }, [parity, barrier]) => (uniform(walker, stmt, parity)?, uniform(walker, stmt, barrier)?),
        (TmaLoad { .. } | MbarrierInit { .. } | MbarrierArrive { .. } | CopyAsyncArrive { .. }, [.., barrier]) => {
            (0, uniform(walker, stmt, barrier)?)
        }
        _ => (0, 0),
    };
    let finished = |depth: usize| *walker.finished.get(depth).filter(|_| matches!(stmt, Wgmma { .. }))?;
    let previous = [counters.len().checked_sub(1).and_then(finished), finished(counters.len())];
    Ok(Event { stmt, lanes: walker.active, batch: None, barrier, parity, counters, previous })
}
