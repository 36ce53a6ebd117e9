//! Lowers one piece: sets up its shared memory, runs its stages in the consumer warps, and adds the producers.

use super::builder::{Builder, apply, int, only_if, volume};
use super::fragments::staging_bytes;
use super::grid::Grid;
use super::limits::Limits;
use super::memory::Home;
use super::producer::Producer;
use super::ring::{Feed, RingState};
use super::scope::{Context, Lowering, Shared, View};
use super::stage::{Stages, across_warps};
use rustc_hash::FxHashMap;
use superopt_graph::family::{Digit, Engine, Mapping, Merge, Schedule};
use superopt_graph::fusion::{Fusion, Piece, Store};
use superopt_graph::index::Axis;
use superopt_graph::scalar::Func;
use superopt_graph::target::Arch;
use superopt_graph::term::{TensorId, Term, TermId};
use superopt_graph::thread::{Expr, Stmt};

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

/// The statements of a piece, and the stores that it leaves to a second kernel.
pub fn lower_piece(
    builder: &mut Builder,
    fusion: &mut Fusion,
    (piece, schedule, grid): (&Piece, &Schedule<u64>, &Grid),
    settings: &Settings,
) -> (Vec<Stmt>, Vec<Store>) {
    let threads = settings.mapping.threads;
    let warps = schedule.split.as_ref().map_or(Digit::none(), |split| across_warps(schedule.tiling(split.axis)));
    let stages = grid.block.stages(fusion, piece, schedule, builder.digit(warps));
    let fusion = &*fusion;

    let mut rings: Vec<RingState> =
        schedule.rings.iter().map(|r| RingState::new(builder, fusion, schedule, r)).collect();
    let homes = allocate_homes(builder, fusion, piece, grid, &stages);
    let staging = (!schedule.staged_stores.is_empty()).then(|| builder.allocate_shared(staging_bytes(threads), 1024));
    for ring in &mut rings {
        ring.barriers = builder.allocate_shared(16 * ring.stages, 8);
    }
    let mut body = grid.locate(builder);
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
        block: &grid.block,
        is_clustered: settings.cluster > 1,
        limits: Limits::default(),
        coordinates: grid.coordinates.clone(),
        persistent: grid.is_persistent(),
        overlap: settings.mapping.overlap > 1 && schedule.engine == Engine::Wgmma,
        awaits_peers,
    };
    let early = settings.mapping.early > 1;
    let requests = early && !grid.is_persistent() && settings.arch == Arch::Sm90a;
    let mut consumer: Vec<Stmt> = shared.rings.iter().flat_map(|ring| ring.start_counting(builder)).collect();
    consumer.extend(awaits_peers.then_some(Stmt::ClusterArrive { release: false }));
    let mut contexts: Vec<Context> =
        stages.stages.into_iter().map(|stage| Context::new(builder, fusion, stage)).collect();
    if requests {
        consumer.extend(in_each(builder, &mut shared, &mut contexts, |this| this.request_early()));
    }
    consumer.extend((settings.arch == Arch::Sm90a).then_some(Stmt::WaitForPrevious));
    let mut work =
        if early { in_each(builder, &mut shared, &mut contexts, |this| this.load_early()) } else { Vec::new() };
    let mut is_first = true;
    work.extend(in_each(builder, &mut shared, &mut contexts, |this| {
        this.run_stage(std::mem::take(&mut is_first), staging)
    }));
    consumer.extend(grid.per_tile(builder, work));
    consumer.extend(staging.map(|_| Stmt::TmaStoreWait(0)));

    let feeds: Vec<Feed> =
        contexts.iter_mut().flat_map(|context| std::mem::take(&mut context.scopes[0].feeds)).collect();
    let (mut producers, limits) = (Vec::new(), shared.limits.body);
    for (number, ring) in shared.rings.iter().enumerate() {
        let mut producer = Producer { builder, arch: settings.arch, ring, number, coordinates: &grid.coordinates };
        let is_its_warp = apply(Func::Eq, [Expr::Warp, int(threads / 32 + number as u64)]);
        if requests && !limits.is_empty() {
            body.extend(only_if(is_its_warp.clone(), producer.request(&feeds)));
        }
        let feed = producer.run(&feeds, requests && limits.is_empty(), &|builder, body| grid.per_tile(builder, body));
        producers.extend(only_if(is_its_warp, feed));
    }
    body.extend((settings.arch == Arch::Sm90a && !limits.is_empty()).then_some(Stmt::WaitForPrevious));
    body.extend(limits);
    if schedule.engine == Engine::Wgmma && settings.mapping.resident == 1 && threads > 128 {
        let (consumers, spare) = if threads == 256 { (240, 24) } else { (160, 32) };
        consumer.insert(0, Stmt::SetRegisters { count: consumers, increase: true });
        producers.insert(0, Stmt::SetRegisters { count: spare, increase: false });
    }
    if settings.threads == threads {
        body.extend(consumer);
    } else {
        let condition = apply(Func::Lt, [Expr::Warp, int(threads / 32)]);
        body.push(Stmt::If { condition, then: consumer, otherwise: producers });
    }
    (body, stages.next_kernel)
}

/// Shared memory for what passes between stages. The warps' partial results take the place of the rings.
fn allocate_homes(
    builder: &mut Builder,
    fusion: &Fusion,
    piece: &Piece,
    grid: &Grid,
    stages: &Stages,
) -> FxHashMap<TensorId, Home> {
    let mut homes = FxHashMap::default();
    let mut allocate = |builder: &mut Builder, stores: &[Store], rank| {
        homes.extend(
            stores.iter().map(|store| (store.tensor, Home::allocate(builder, fusion, &grid.block, store, rank))),
        );
    };
    let rings_end = builder.shared_top;
    if reuses_rings(fusion, &stages.warp_partials, grid) {
        builder.shared_top = 0;
    }
    allocate(builder, &stages.warp_partials, None);
    builder.shared_top = builder.shared_top.max(rings_end);
    allocate(builder, &piece.prologue, None);
    if let Some((rank, partials)) = &stages.peer_partials {
        allocate(builder, partials, Some(*rank));
    }
    homes
}

/// Whether partial results are all complete before any is stored, which no loop along a further axis may prevent.
fn reuses_rings(fusion: &Fusion, partials: &[Store], grid: &Grid) -> bool {
    partials.iter().all(|store| fusion.terms.free(store.value).iter().all(|axis| grid.block.tiles.contains_key(axis)))
}

/// What `work` emits in each stage in turn.
fn in_each(
    builder: &mut Builder,
    shared: &mut Shared,
    contexts: &mut [Context],
    mut work: impl FnMut(&mut Lowering),
) -> Vec<Stmt> {
    let mut body = Vec::new();
    for context in contexts {
        work(&mut Lowering { builder, shared, context });
        body.append(&mut context.scopes[0].body);
    }
    body
}

impl Lowering<'_, '_> {
    /// The reads straight from global memory that no loop and no other value leads to, and whether each is constant.
    fn early_reads(&self) -> Vec<(TermId, View, bool)> {
        let (fusion, stage) = (self.fusion(), &self.context.stage);
        let mut reads = Vec::new();
        for term in fusion.needed(&stage.stores) {
            let Term::Read(tensor, ..) = self.term(term) else { continue };
            let is_direct = !self.is_staged(term) && !self.shared.homes.contains_key(tensor);
            if is_direct && self.term(term).operands().is_empty() && self.looped(self.free(term)).is_empty() {
                let dot = stage.dots.iter().find(|dot| fusion.terms.contains(dot.right, term));
                reads.push((term, dot.map(|dot| dot.columns), fusion.tensor(*tensor).constant));
            }
        }
        reads
    }

    /// What may happen while the previous kernel still runs: constants are loaded, and other data brought into L2.
    fn request_early(&mut self) {
        for (read, view, constant) in self.early_reads() {
            if constant { self.fetch(read, view) } else { self.prefetch(read, view) }
        }
    }

    fn load_early(&mut self) {
        for (read, view, _) in self.early_reads() {
            self.fetch(read, view);
        }
    }

    /// Loads a read, or only brings it into L2 if it would crowd the registers of a loop of products that does not need it.
    fn fetch(&mut self, read: TermId, view: View) {
        let (terms, dots) = (&self.fusion().terms, &self.context.stage.dots);
        let waits = dots.iter().any(|dot| self.layout(dot.contracted).steps() > 1)
            && dots.iter().all(|dot| !terms.contains(dot.term, read));
        if waits && volume(&self.register_axes(self.free(read), view)) > FEW_ELEMENTS {
            self.prefetch(read, view);
        } else {
            self.evaluate(read, view);
        }
    }

    fn run_stage(&mut self, is_first: bool, staging: Option<u64>) {
        let stage = self.context.stage.clone();
        self.emit((!stage.title.is_empty()).then(|| Stmt::Comment(stage.title.to_owned())));
        if stage.reads_peers {
            self.emit([Stmt::ClusterArrive { release: true }, Stmt::ClusterWait]);
        } else if !is_first || (self.shared.persistent && !stage.is_main) {
            self.emit([self.barrier()]);
        }
        let stores: Vec<(Store, Option<u64>)> = (stage.stores.iter().enumerate())
            .map(|(at, store)| (store.clone(), staging.filter(|_| stage.staged_stores.contains(&at))))
            .collect();
        let loops_of =
            |this: &Self, store: &Store| this.looped(&this.fusion().terms.free_in(std::slice::from_ref(&store.offset)));
        let overwrites_rings = stage.partial.across_warps && !self.shared.rings.is_empty();
        // The producers can start on the next tile while this one is stored.
        let releases_first = self.shared.persistent && stores.iter().all(|(store, _)| loops_of(self, store).is_empty());
        for (store, _) in stores.iter().filter(|_| overwrites_rings || releases_first) {
            if loops_of(self, store).is_empty() {
                self.evaluate(store.value, None);
            }
        }
        self.emit(overwrites_rings.then(|| self.barrier()));
        if releases_first {
            self.release_stages();
        }
        let mut nests: Vec<Vec<Axis>> = Vec::new();
        for (store, _) in &stores {
            let loops = loops_of(self, store);
            if !nests.contains(&loops) {
                let same: Vec<_> = stores.iter().filter(|(other, _)| loops_of(self, other) == loops).cloned().collect();
                self.store_all(&loops, &same);
                nests.push(loops);
            }
        }
        if !releases_first && (self.shared.persistent || self.shared.arch == Arch::Sm80) {
            self.release_stages();
        }
        if stage.reads_peers {
            // No block may exit while another still reads its shared memory.
            self.emit([Stmt::ClusterArrive { release: true }, Stmt::ClusterWait]);
        }
    }

    fn store_all(&mut self, loops: &[Axis], stores: &[(Store, Option<u64>)]) {
        if let [axis, inner @ ..] = loops {
            self.sweep(*axis, &[], inner.is_empty() && self.shared.engine == Engine::Fma, &mut |this, _| {
                this.store_all(inner, stores);
                this.release_stages();
            });
            return;
        }
        for (store, staging) in stores {
            match staging {
                Some(buffers) => self.store_staged(store, *buffers),
                None => self.store(store),
            }
        }
    }
}
