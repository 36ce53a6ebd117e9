//! The pipeline: a producer warp copies tiles into a ring of stages, and the consumers read them from there.
//!
//! Step n uses slot n % stages. The consumers wait on that slot's `full` barrier, and the producer on its `empty` one.

use super::builder::{Builder, Role, apply, int, only_if};
use super::memory::{Panels, Place};
use super::scope::Emitter;
use super::steps::Range;
use superopt_ir::family::{Digit, PICKING_WARPS, Ring, Schedule};
use superopt_ir::fusion::Fusion;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::target::Arch;
use superopt_ir::term::TermId;
use superopt_ir::thread::{Expr, Stmt, TensorMap, Ty, VarId};
use superopt_ir::tile::{self, RingSource, StridedView, View};

/// A box of a view of a tensor, as it lies in shared memory.
#[derive(Clone, Debug)]
pub struct Window {
    pub source: RingSource,
    /// The contiguous axis, then those of the rows from the fastest, then those of which the tile has one element.
    pub axes: Vec<Axis>,
    /// The tile along each axis of the rows.
    row_tiles: Vec<u64>,
    pub panels: Panels,
}

pub struct RingState {
    /// Each read's window, and where it lies in a stage.
    pub tiles: Vec<(TermId, Window, u64)>,
    pub stages: u64,
    pub stage_bytes: u64,
    pub base: u64,
    /// The `full` barriers, then the `empty` ones.
    pub barriers: u64,
    pub constant: bool,
    pub is_picked: bool,
    /// Each thread counts its own way round the ring.
    pub slot: Axis,
    parity: VarId,
}

/// What a producer does, in the order in which the consumers need it.
#[derive(Clone, Debug)]
pub enum Feed {
    /// Fills the next stage of a ring, with each tile starting at these coordinates.
    Fill(usize, Vec<Vec<Index>>),
    Loop(Range, Vec<Feed>),
}

impl Window {
    /// Rows run along the axes of `lanes` first.
    pub fn new(
        fusion: &Fusion,
        source: RingSource,
        tile: impl Fn(Axis) -> u64,
        lanes: impl Fn(Axis) -> bool,
    ) -> Window {
        let (run, _) = source.run().expect("a window has a contiguous axis");
        let mut axes = fusion.terms.free_in(std::slice::from_ref(&source.offset));
        axes.sort_by_key(|&axis| {
            (axis != run, tile(axis) == 1, tile(axis) > 1 && !lanes(axis), source.offset.stride(axis))
        });
        let row_tiles = Vec::from_iter(axes[1..].iter().map(|&axis| tile(axis)).take_while(|&tile| tile > 1));
        let panels = Panels::new(row_tiles.iter().product(), tile(run) * source.element_bytes, source.element_bytes);
        Window { source, axes, row_tiles, panels }
    }

    /// Panics if data picks its rows.
    pub fn view(&self) -> StridedView {
        self.source.view(&self.axes[1..=self.row_tiles.len()]).expect("a window's tiles are boxes")
    }

    /// Each axis of the rows, and how many rows lie between its elements.
    pub fn rows(&self) -> impl Iterator<Item = (Axis, i64)> {
        (0..self.row_tiles.len()).map(|at| (self.axes[1 + at], self.row_tiles[..at].iter().product::<u64>() as i64))
    }

    /// The position along each axis of an element of the tile that starts at `corner`.
    pub fn position(&self, corner: &[Index], row: &Index, column: Index) -> Vec<Index> {
        let within = row.unflatten(&Vec::from_iter(self.row_tiles.iter().rev().copied())).into_iter().rev();
        let steps = [column].into_iter().chain(within).chain(std::iter::repeat(0.into()));
        corner.iter().zip(steps).map(|(at, step)| at.clone() + step).collect()
    }

    /// The view's coordinates at a position.
    pub fn coordinates(&self, position: &[Index]) -> Vec<Index> {
        let at =
            &mut |atom: &Atom| Some(position[self.axes.iter().position(|&axis| *atom == Atom::Axis(axis))?].clone());
        self.view().dimensions.iter().map(|dimension| dimension.coordinate.substitute(at)).collect()
    }

    pub fn panel_columns(&self) -> u64 {
        self.panels.width / self.source.element_bytes
    }

    /// The tensor map whose box is one panel.
    pub fn map(&self, builder: &mut Builder, written: bool) -> u32 {
        let (StridedView { start, dimensions }, element_bytes) = (self.view(), self.source.element_bytes);
        let tiles =
            [self.panel_columns()].into_iter().chain(self.row_tiles.iter().copied()).chain(std::iter::repeat(1));
        let buffer = builder.buffer(self.source.tensor, written);
        builder.map(TensorMap {
            buffer,
            offset_bytes: start * element_bytes,
            element_bytes: element_bytes as u32,
            extents: dimensions.iter().map(|own| own.extent).collect(),
            stride_bytes: dimensions.iter().map(|own| own.stride * element_bytes).collect(),
            box_extents: tiles.take(dimensions.len()).map(|tile| tile as u32).collect(),
            swizzle_bytes: if self.panels.swizzled { self.panels.width as u32 } else { 0 },
            shortenings: Vec::new(),
        })
    }
}

impl RingState {
    /// Allocates the stages. `barriers` is set afterwards, so that all rings' stages lie together.
    pub fn new(builder: &mut Builder, fusion: &Fusion, schedule: &Schedule<u64>, ring: &Ring<u64>) -> RingState {
        let mut tiles = Vec::new();
        let mut stage_bytes = 0;
        for &read in &ring.reads {
            let source = RingSource::of(fusion, read).expect("rings hold reads that producers can fetch");
            let has_lanes = |axis| schedule.tiling(axis).lanes.size > 1;
            let window = Window::new(fusion, source, |axis| schedule.tiling(axis).tile(), has_lanes);
            let bytes = window.panels.bytes().next_multiple_of(1024);
            tiles.push((read, window, stage_bytes));
            stage_bytes += bytes;
        }
        let name = &fusion.tensor(tiles[0].1.source.tensor).name;
        RingState {
            constant: tiles.iter().all(|(_, window, _)| fusion.tensor(window.source.tensor).constant),
            is_picked: ring.is_picked,
            tiles,
            stages: ring.stages,
            stage_bytes,
            base: builder.allocate_shared(&format!("{name}_ring"), stage_bytes * ring.stages, 1024),
            barriers: 0,
            slot: builder.axis(&format!("{name}_slot"), ring.stages, Role::Uniform),
            parity: builder.var(&format!("{name}_parity"), Ty::I32, None),
        }
    }

    pub fn uses_tma(&self, arch: Arch) -> bool {
        arch.abilities().tma && !self.is_picked
    }

    /// The start of a tile in the current stage, or in that of the `previous` step.
    pub fn tile_base(&self, within_stage: u64, previous: bool) -> Index {
        let slot = (Index::from(self.slot) - i64::from(previous)).modulo(self.stages as i64);
        slot * self.stage_bytes as i64 + (self.base + within_stage) as i64
    }

    pub fn full(&self, builder: &Builder) -> Expr {
        builder.narrow(&(Index::from(self.slot) * 8 + self.barriers as i64))
    }

    fn empty(&self, builder: &Builder, slot: Index) -> Expr {
        builder.narrow(&(slot * 8 + (self.barriers + 8 * self.stages) as i64))
    }

    /// Run by one thread.
    pub fn initialise(&self, builder: &mut Builder, arch: Arch, consumer_warps: u64) -> Vec<Stmt> {
        let slot = builder.axis("slot", self.stages, Role::Register);
        let full = builder.narrow(&(Index::from(slot) * 8 + self.barriers as i64));
        let warps = if self.is_picked { PICKING_WARPS as u32 } else { 1 };
        let producers = if self.uses_tma(arch) { 1 } else { 32 * warps };
        let body = vec![
            Stmt::MbarrierInit { barrier: full, arrivals: producers },
            Stmt::MbarrierInit { barrier: self.empty(builder, slot.into()), arrivals: consumer_warps as u32 },
        ];
        builder.unrolled(&[slot], body)
    }

    pub fn start_counting(&self, builder: &Builder) -> [Stmt; 2] {
        [Stmt::Let(builder.var_of(self.slot), int(0)), Stmt::Let(self.parity, int(0))]
    }

    pub fn wait_until_empty(&self, builder: &Builder) -> Stmt {
        let parity = Expr::Xor(Expr::Var(self.parity).into(), int(1).into());
        Stmt::MbarrierWait { barrier: self.empty(builder, self.slot.into()), parity }
    }

    pub fn advance(&self, builder: &Builder) -> Vec<Stmt> {
        let slot = builder.var_of(self.slot);
        let flip = Stmt::Assign(self.parity, Expr::Xor(Expr::Var(self.parity).into(), int(1).into()));
        let mut body = vec![Stmt::Assign(slot, apply(Func::Add, [Expr::Var(slot), int(1)]))];
        body.extend(only_if(
            apply(Func::Eq, [Expr::Var(slot), int(self.stages)]),
            vec![Stmt::Assign(slot, int(0)), flip],
        ));
        body
    }
}

impl Emitter<'_, '_> {
    /// The ring that holds a read, its window, and where that lies in a stage.
    fn tile_of(&self, read: TermId) -> Option<(usize, Window, u64)> {
        let mut rings = self.shared.rings.iter().enumerate().filter(|_| self.context.phase.role == tile::Role::Main);
        rings.find_map(|(number, ring)| {
            ring.tiles.iter().find(|tile| tile.0 == read).map(|(_, window, start)| (number, window.clone(), *start))
        })
    }

    pub fn ring_of(&self, read: TermId) -> Option<usize> {
        self.tile_of(read).map(|(number, ..)| number)
    }

    /// A read's window and base in the current stage of its ring, or in that of the `previous` step.
    pub fn in_ring(&self, read: TermId, previous: bool) -> Option<(Window, Index)> {
        let (number, window, start) = self.tile_of(read)?;
        Some((window, self.shared.rings[number].tile_base(start, previous)))
    }

    /// Waits for the stage that holds a read, unless the innermost scope has done so or the read is in no ring.
    pub fn acquire(&mut self, read: TermId) {
        let Some(number) = self.ring_of(read).filter(|number| !self.acquired().contains(number)) else { return };
        let ring = &self.shared.rings[number];
        let corner = |window: &Window| window.axes.iter().map(|&axis| self.tile_start(axis)).collect();
        let corners = ring.tiles.iter().map(|(_, window, _)| corner(window)).collect();
        let wait = Stmt::MbarrierWait { barrier: ring.full(self.builder), parity: Expr::Var(ring.parity) };
        // The matrix instruction does not see what `cp.async` wrote without a fence.
        let fence = (ring.is_picked && self.shared.engine.is_asynchronous()).then_some(Stmt::AsyncFence);
        self.scope().feeds.push(Feed::Fill(number, corners));
        self.emit([wait].into_iter().chain(fence));
    }

    /// The place of the thread's elements of a read that comes through a ring.
    pub fn staged(&mut self, read: TermId, view: View) -> Option<Place> {
        let (window, base) = self.in_ring(read, false)?;
        let row = window.rows().fold(Index::from(0), |row, (axis, rows)| row + self.within_tile(axis, view) * rows);
        Some(Place::Tile { base, panels: window.panels, row, column: self.within_tile(window.axes[0], view) })
    }

    /// The rings of which the innermost scope holds a stage.
    pub fn acquired(&self) -> Vec<usize> {
        let ring = |feed: &Feed| if let Feed::Fill(ring, _) = feed { Some(*ring) } else { None };
        self.context.scopes.last().iter().flat_map(|scope| &scope.feeds).filter_map(ring).collect()
    }

    /// Hands the current stages back to the producers, or those of the `previous` step.
    pub fn release(&mut self, rings: &[usize], previous: bool) -> Vec<Stmt> {
        if rings.is_empty() {
            return Vec::new();
        }
        let lane = self.builder.digit(Digit { stride: 1, size: 32 });
        let arrive = |&number: &usize| {
            let ring = &self.shared.rings[number];
            let slot = (Index::from(ring.slot) - i64::from(previous)).modulo(ring.stages as i64);
            Stmt::MbarrierArrive { barrier: ring.empty(self.builder, slot), expect_bytes: 0 }
        };
        let arrivals = only_if(self.builder.all_hold(&[-Index::from(lane)]), rings.iter().map(arrive).collect());
        // An arrival does not keep TMA from overwriting a stage that loads are still reading.
        let by_tma = rings.iter().map(|&ring| &self.shared.rings[ring]).filter(|ring| ring.uses_tma(self.shared.arch));
        let fence = by_tma
            .flat_map(|ring| &ring.tiles)
            .any(|tile| self.context.phase.loads(tile.0))
            .then_some(Stmt::AsyncFence);
        [Vec::from_iter(fence), vec![Stmt::SyncWarp], arrivals].concat()
    }

    pub fn advance(&mut self, rings: &[usize]) {
        for &number in rings {
            self.emit(self.shared.rings[number].advance(self.builder));
        }
    }

    /// Ends the innermost scope's use of its stages.
    pub fn release_stages(&mut self) {
        let rings = self.acquired();
        let release = self.release(&rings, false);
        self.emit(release);
        self.advance(&rings);
    }
}
