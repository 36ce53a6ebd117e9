//! Emits one piece: sets up its shared memory, runs its phases in the consumer warps, and adds the producers.

use super::builder::{Builder, apply, int, only_if, volume};
use super::fragments::staging_bytes;
use super::grid::Grid;
use super::limits::Limits;
use super::memory::Home;
use super::phase::{Phases, across_warps};
use super::picked::Pickers;
use super::producer::Producer;
use super::ring::{Feed, RingState};
use super::scope::{Context, Emitter, Shared};
use crate::tile::Setting;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use superopt_ir::family::{Digit, Mapping, Merge, ON, Schedule};
use superopt_ir::fusion::{Fusion, Piece, Store};
use superopt_ir::scalar::Func;
use superopt_ir::target::Arch;
use superopt_ir::term::{TensorId, Term};
use superopt_ir::thread::{Expr, Stmt};
use superopt_ir::tile::{Phase, Role, Source, Statement, Tile};

/// So many elements may wait in a thread's registers while a loop of products runs.
const FEW_ELEMENTS: u64 = 32;

/// What all pieces of a kernel share.
pub struct Settings<'a> {
    pub arch: Arch,
    pub mapping: &'a Mapping<u64>,
    /// With producers.
    pub threads: u64,
    pub cluster: u64,
    pub approximate: bool,
}

/// The statements of a piece, its phases, and the stores that it leaves to a second kernel.
pub fn emit_piece(
    builder: &mut Builder,
    fusion: &mut Fusion,
    (piece, schedule, grid): (&Piece, &Schedule<u64>, &Grid),
    settings: &Settings,
) -> (Vec<Stmt>, Vec<Phase>, Vec<Store>) {
    let (threads, can) = (settings.mapping.threads, settings.arch.abilities());
    let warps = schedule.split.as_ref().map_or(Digit::none(), |split| across_warps(schedule.tiling(split.axis)));
    let (is_persistent, is_drained) = (grid.is_persistent(), !can.tma || schedule.picks_rows());
    let common = Setting { is_persistent, is_drained, ..Setting::new(Role::Main) };
    let phases = grid.block.phases(fusion, piece, schedule, builder.digit(warps), &common);
    let fusion = &*fusion;

    let mut rings: Vec<RingState> =
        schedule.rings.iter().map(|r| RingState::new(builder, fusion, schedule, r)).collect();
    let homes = allocate_homes(builder, fusion, piece, grid, &phases);
    let staging = (!schedule.staged_stores.is_empty())
        .then(|| builder.allocate_shared("store_buffers", staging_bytes(threads), 1024));
    for ring in &mut rings {
        let name = &fusion.tensor(ring.tiles[0].1.source.tensor).name;
        ring.barriers = builder.allocate_shared(&format!("{name}_full"), 8 * ring.stages, 8);
        builder.allocate_shared(&format!("{name}_empty"), 8 * ring.stages, 8);
    }
    // The warps' partial results, allocated next after the rings, may take their place later.
    let over_rings = rings.len()..rings.len() + if rings.is_empty() { 0 } else { phases.warp_partials.len() };
    let late_views = builder.views.drain(over_rings).collect();
    let mut body = [std::mem::take(&mut builder.views), grid.locate(builder)].concat();
    if !rings.is_empty() {
        let barriers = rings.iter().flat_map(|ring| ring.initialise(builder, settings.arch, threads / 32)).collect();
        body.extend(only_if(apply(Func::Eq, [Expr::Thread, int(0)]), barriers));
        body.push(Stmt::Barrier { id: 0, threads: settings.threads as u32 });
    }

    let awaits_peers = schedule.split.as_ref().is_some_and(|split| split.parts > 1 && split.merge == Merge::Everywhere);
    let mut shared = Shared {
        fusion,
        arch: settings.arch,
        engine: schedule.engine,
        threads,
        approximate: settings.approximate,
        homes,
        rings,
        late_views,
        staging: staging.unwrap_or_default(),
        block: &grid.block,
        is_clustered: settings.cluster > 1,
        limits: Limits::default(),
        coordinates: grid.coordinates.clone(),
        persistent: grid.is_persistent(),
        overlap: settings.mapping.overlap == ON && schedule.engine.is_asynchronous(),
        awaits_peers,
    };
    let early = settings.mapping.early == ON;
    let requests = early && !grid.is_persistent() && can.dependent_launch;
    let mut consumer: Vec<Stmt> = shared.rings.iter().flat_map(|ring| ring.start_counting(builder)).collect();
    consumer.extend(awaits_peers.then_some(Stmt::ClusterArrive { release: false }));
    let mut contexts: Vec<Context> =
        phases.phases.into_iter().map(|phase| Context::new(builder, &shared, phase)).collect();
    if requests {
        consumer.extend(in_each(builder, &mut shared, &mut contexts, |this| this.request_early()));
    }
    consumer.extend((can.dependent_launch).then_some(Stmt::WaitForPrevious));
    let mut work =
        in_each(builder, &mut shared, &mut contexts, |this| if early { this.load_early() } else { this.announce() });
    let mut is_first = true;
    work.extend(in_each(builder, &mut shared, &mut contexts, |this| this.run_phase(std::mem::take(&mut is_first))));
    consumer.extend(grid.per_tile(builder, work));
    consumer.extend(staging.map(|_| Stmt::TmaStoreWait(0)));

    let feeds: Vec<Feed> =
        contexts.iter_mut().flat_map(|context| std::mem::take(&mut context.scopes[0].feeds)).collect();
    let (mut producers, limits) = (Vec::new(), std::mem::take(&mut shared.limits.body));
    if schedule.picks_rows() {
        producers = Pickers { builder, shared: &mut shared }.run(&feeds, &|builder, body| grid.per_tile(builder, body));
    } else {
        for (number, ring) in shared.rings.iter().enumerate() {
            let mut producer = Producer { builder, arch: settings.arch, ring, number, coordinates: &grid.coordinates };
            let is_its_warp = apply(Func::Eq, [Expr::Warp, int(threads / 32 + number as u64)]);
            if requests && !limits.is_empty() {
                body.extend(only_if(is_its_warp.clone(), producer.request(&feeds)));
            }
            let feed =
                producer.run(&feeds, requests && limits.is_empty(), &|builder, body| grid.per_tile(builder, body));
            producers.extend(only_if(is_its_warp, feed));
        }
    }
    body.extend((can.dependent_launch && !limits.is_empty()).then_some(Stmt::WaitForPrevious));
    body.extend(limits);
    if schedule.engine.is_asynchronous() && settings.mapping.resident == 1 && threads > 128 {
        let (consumers, spare) = match (threads, schedule.picks_rows()) {
            (256, false) => (240, 24),
            (256, true) => (224, 56),
            (_, false) => (160, 32),
            (_, true) => (152, 56),
        };
        consumer.insert(0, Stmt::SetRegisters { count: consumers, increase: true });
        producers.insert(0, Stmt::SetRegisters { count: spare, increase: false });
    }
    if settings.threads == threads {
        body.extend(consumer);
    } else {
        let condition = apply(Func::Lt, [Expr::Warp, int(threads / 32)]);
        body.push(Stmt::If { condition, then: consumer, otherwise: producers });
    }
    (body, contexts.into_iter().map(|context| Rc::unwrap_or_clone(context.phase)).collect(), phases.next_kernel)
}

/// Shared memory for what passes between phases. The warps' partial results take the place of the rings.
fn allocate_homes(
    builder: &mut Builder,
    fusion: &Fusion,
    piece: &Piece,
    grid: &Grid,
    phases: &Phases,
) -> FxHashMap<TensorId, Home> {
    let mut homes = FxHashMap::default();
    let mut allocate = |builder: &mut Builder, stores: &[Store], rank| {
        homes.extend(
            stores.iter().map(|store| (store.tensor, Home::allocate(builder, fusion, &grid.block, store, rank))),
        );
    };
    let rings_end = builder.shared_top;
    if reuses_rings(fusion, &phases.warp_partials, grid) {
        builder.shared_top = 0;
    }
    allocate(builder, &phases.warp_partials, None);
    builder.shared_top = builder.shared_top.max(rings_end);
    allocate(builder, &piece.prologue, None);
    if let Some((rank, partials)) = &phases.peer_partials {
        allocate(builder, partials, Some(*rank));
    }
    homes
}

/// Whether partial results are all complete before any is stored, which no loop along a further axis may prevent.
fn reuses_rings(fusion: &Fusion, partials: &[Store], grid: &Grid) -> bool {
    partials.iter().all(|store| fusion.terms.free(store.value).iter().all(|axis| grid.block.tiles.contains_key(axis)))
}

/// What `work` emits in each phase in turn.
fn in_each(
    builder: &mut Builder,
    shared: &mut Shared,
    contexts: &mut [Context],
    mut work: impl FnMut(&mut Emitter),
) -> Vec<Stmt> {
    let mut body = Vec::new();
    for context in contexts {
        work(&mut Emitter { builder, shared, context });
        body.append(&mut context.scopes[0].body);
    }
    body
}

impl Emitter<'_, '_> {
    /// The loads from global memory that no loop and no other value leads to.
    fn early_loads(&self) -> Vec<Tile> {
        let early = |statement: &Statement| match *statement {
            Statement::Load { tile, from: Source::Global } if self.term(tile.term).operands().is_empty() => Some(tile),
            _ => None,
        };
        let mut tiles: Vec<Tile> = self.context.phase.body.iter().filter_map(early).collect();
        tiles.sort_by_key(|tile| (tile.term, tile.view.is_none()));
        tiles.dedup_by_key(|tile| tile.term);
        tiles
    }

    /// What may happen while the previous kernel still runs: constants are loaded, and other data brought into L2.
    fn request_early(&mut self) {
        for tile in self.early_loads() {
            let is_constant =
                matches!(self.term(tile.term), Term::Read(tensor, ..) if self.fusion().tensor(*tensor).constant);
            if is_constant { self.fetch(tile) } else { self.prefetch(tile.term, tile.view) }
        }
    }

    fn load_early(&mut self) {
        self.early_loads().into_iter().for_each(|tile| self.fetch(tile));
    }

    /// Brings into L2 the matrices that are loaded after a loop of `wgmma`. Its blocks are too few to hide each other's waits.
    fn announce(&mut self) {
        let phase = self.context.phase.clone();
        let later = phase.body.iter().skip_while(|statement| !matches!(statement, Statement::Loop { .. }));
        let is_later = |tile| later.clone().any(|own| matches!(*own, Statement::Load { tile: own, .. } if own == tile));
        for tile in self.early_loads() {
            let is_matrix = self.free(tile.term).len() > 1;
            if self.shared.engine.is_asynchronous() && is_matrix && is_later(tile) && self.would_crowd(tile) {
                self.prefetch(tile.term, tile.view);
            }
        }
    }

    fn fetch(&mut self, tile: Tile) {
        if self.would_crowd(tile) { self.prefetch(tile.term, tile.view) } else { self.load_once(tile) }
    }

    /// Whether a read would take many registers from a loop of products that does not need it.
    fn would_crowd(&self, tile: Tile) -> bool {
        let (terms, dots) = (&self.fusion().terms, &self.context.dots);
        dots.iter().any(|dot| self.is_looped(dot.contracted))
            && dots.iter().all(|dot| !terms.contains(dot.term, tile.term))
            && volume(&self.register_axes(self.free(tile.term), tile.view)) > FEW_ELEMENTS
    }

    fn run_phase(&mut self, is_first: bool) {
        let phase = self.context.phase.clone();
        let (is_main, reads_peers) = (phase.role == Role::Main, phase.role == Role::MergeCluster);
        self.emit((!is_main).then(|| Stmt::Comment(phase.role.title().to_owned())));
        if reads_peers {
            self.emit([Stmt::ClusterArrive { release: true }, Stmt::ClusterWait]);
        } else if !is_first || (self.shared.persistent && !is_main) {
            self.emit([self.barrier()]);
        }
        self.run_with_strips(&phase.body);
        if reads_peers {
            // No block may exit while another still reads its shared memory.
            self.emit([Stmt::ClusterArrive { release: true }, Stmt::ClusterWait]);
        }
    }
}
