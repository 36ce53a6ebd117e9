//! The state of a phase's emission: the open loops, and the position of each axis inside them.

use super::builder::{Builder, Role};
use super::dot::Operand;
use super::limits::Limits;
use super::memory::Home;
use super::overlap::Delayed;
use super::phase::{Block, LaidOut, Layout, Partial};
use super::reduce::Active;
use super::ring::{Feed, RingState};
use super::scan::Tuple;
use super::strips::Strip;
use super::value::Value;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::rc::Rc;
use superopt_ir::dtype::DType;
use superopt_ir::family::{Digit, Dot, Engine};
use superopt_ir::fusion::Fusion;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::target::Arch;
use superopt_ir::term::{TensorId, Term, TermId};
use superopt_ir::thread::Stmt;
use superopt_ir::tile::{Captions, Pass, Phase, Side, Tile, View};

/// What all phases of a piece share.
pub struct Shared<'a> {
    pub fusion: &'a Fusion,
    pub arch: Arch,
    pub engine: Engine,
    pub threads: u64,
    /// Approximate instructions are accurate enough.
    pub approximate: bool,
    pub homes: FxHashMap<TensorId, Home>,
    pub rings: Vec<RingState>,
    /// Where staged stores have their buffers.
    pub staging: u64,
    /// The names that hold once no thread reads the rings.
    pub late_views: Vec<Stmt>,
    pub block: &'a Block,
    pub is_clustered: bool,
    pub limits: Limits,
    /// The coordinates of the block.
    pub coordinates: Vec<Axis>,
    pub persistent: bool,
    pub overlap: bool,
    /// A cluster barrier, opened at the start, has yet to confirm that all peers are running.
    pub awaits_peers: bool,
}

/// The body of a loop, or of the phase.
#[derive(Default)]
pub struct Scope {
    /// The axis that the loop runs along, and its step.
    pub along: Option<(Axis, Axis)>,
    pub body: Vec<Stmt>,
    pub known: FxHashMap<Tile, Value>,
    /// The limbs of each operand, by its pass.
    pub packed: FxHashMap<(usize, Side, TermId, DType), Vec<Operand>>,
    /// The state of each scan that has started.
    pub carries: FxHashMap<TermId, Tuple>,
    /// Indices that are at least 0 in every thread.
    pub assumed: Vec<Index>,
    /// What the producers must do to match the body.
    pub feeds: Vec<Feed>,
    /// The rings whose stages were handed back before the end of the body.
    pub released: Vec<usize>,
    /// The strip of columns that the body is for.
    pub strip: Option<Strip>,
}

/// One phase's own state.
pub struct Context {
    pub phase: Rc<Phase>,
    pub captions: Captions,
    pub layouts: BTreeMap<Axis, Layout>,
    pub fixed: Vec<(Axis, Index)>,
    pub partial: Partial,
    pub dots: Vec<Dot>,
    pub scopes: Vec<Scope>,
    /// The passes that have started and not finished.
    pub active: FxHashMap<usize, Active>,
    pub delayed: Option<Delayed>,
    /// The two register axes of each axis: the repeat, and the place in the vector.
    pub registers: FxHashMap<Axis, [Axis; 2]>,
}

pub struct Emitter<'a, 'f> {
    pub builder: &'a mut Builder,
    pub shared: &'a mut Shared<'f>,
    pub context: &'a mut Context,
}

impl Context {
    pub fn new(builder: &mut Builder, shared: &Shared, LaidOut { phase, layouts, fixed, partial }: LaidOut) -> Self {
        let mut registers: FxHashMap<Axis, [Axis; 2]> = (layouts.iter().enumerate())
            .map(|(number, (&axis, Layout { tiling, .. }))| {
                let letter = axis_letter(number);
                let repeat = builder.axis(&format!("{letter}r"), tiling.repeats, Role::Register);
                (axis, [repeat, builder.axis(&format!("{letter}v"), tiling.vector, Role::Register)])
            })
            .collect();
        let (dots, scopes) = (Vec::from_iter(phase.passes.iter().flat_map(Pass::dots)), vec![Scope::default()]);
        if dots.iter().any(|dot| dot.column_axis().is_none()) {
            registers.insert(Dot::NO_COLUMNS, [1, 2].map(|extent| builder.axis("copy", extent, Role::Register)));
        }
        let captions = Captions::new(shared.fusion, &phase, shared.engine);
        Context {
            phase,
            captions,
            layouts,
            fixed,
            partial,
            dots,
            scopes,
            active: FxHashMap::default(),
            delayed: None,
            registers,
        }
    }

    pub fn axis_name(&self, axis: Axis) -> char {
        axis_letter(self.layouts.keys().position(|&other| other == axis).unwrap_or_default())
    }

    /// Whether this register axis runs over consecutive elements.
    pub fn is_vector(&self, register: Axis) -> bool {
        self.registers.values().any(|[_, vector]| *vector == register)
    }
}

fn axis_letter(number: usize) -> char {
    char::from(b"ijklmnpqstuw"[number % 12])
}

impl<'f> Emitter<'_, 'f> {
    pub fn fusion(&self) -> &'f Fusion {
        self.shared.fusion
    }

    pub fn free(&self, term: TermId) -> &'f [Axis] {
        self.fusion().terms.free(term)
    }

    pub fn term(&self, term: TermId) -> &'f Term {
        &self.fusion().terms[term]
    }

    pub fn layout(&self, axis: Axis) -> &Layout {
        &self.context.layouts[&axis]
    }

    pub fn scope(&mut self) -> &mut Scope {
        self.context.scopes.last_mut().expect("the phase's own scope stays open")
    }

    pub fn emit(&mut self, statements: impl IntoIterator<Item = Stmt>) {
        self.scope().body.extend(statements);
    }

    pub fn emit_unrolled(&mut self, axes: &[Axis], body: Vec<Stmt>) {
        self.emit(self.builder.unrolled(axes, body));
    }

    /// Waits for the block's other consumer threads.
    pub fn barrier(&self) -> Stmt {
        Stmt::Barrier { id: 1, threads: self.shared.threads as u32 }
    }

    pub fn is_looped(&self, axis: Axis) -> bool {
        self.context.phase.looped.contains(&axis)
    }

    /// What an earlier statement made of a term. The innermost wins: a streamed max has its running value in its loop.
    pub fn known(&self, term: TermId, view: View) -> Option<&Value> {
        let tile = Tile::new(&self.fusion().terms, term, view);
        self.context.scopes.iter().rev().find_map(|scope| scope.known.get(&tile))
    }

    pub fn value(&self, term: TermId, view: View) -> Value {
        self.known(term, view).expect("a valid tile program makes each tile before its use").clone()
    }

    pub fn define(&mut self, term: TermId, view: View, value: Value) {
        let tile = Tile::new(&self.fusion().terms, term, view);
        self.scope().known.insert(tile, value);
    }

    /// An axis's repeat and its place in the vector.
    pub fn registers_of(&self, axis: Axis) -> [Axis; 2] {
        self.context.registers[&axis]
    }

    /// The register axes over which a value with these free axes varies.
    pub fn register_axes(&self, axes: &[Axis], view: View) -> Vec<Axis> {
        let laid_out = axes.iter().filter(|axis| self.context.registers.contains_key(axis));
        let all =
            laid_out.flat_map(|&axis| self.registers_of(axis).into_iter().take(if view == Some(axis) { 1 } else { 2 }));
        all.filter(|register| register.extent > 1).collect()
    }

    pub fn lanes(&self, axis: Axis, view: View) -> Digit<u64> {
        if view == Some(axis) { Digit { stride: 4, size: 8 } } else { self.layout(axis).tiling.lanes }
    }

    /// The position of a thread's element within the tile.
    pub fn within_tile(&mut self, axis: Axis, view: View) -> Index {
        let tiling = self.layout(axis).tiling;
        let [repeat, place] = self.registers_of(axis);
        let lane = self.builder.value_of(self.lanes(axis, view));
        let lane = if view == Some(axis) { lane } else { lane * tiling.vector as i64 + place };
        self.warp_start(axis) + Index::from(repeat) * (tiling.vector * tiling.lanes.size) as i64 + lane
    }

    /// Where the warp's share of the tile starts.
    pub fn warp_start(&mut self, axis: Axis) -> Index {
        let tiling = self.layout(axis).tiling;
        self.builder.value_of(tiling.warps) * (tiling.registers() * tiling.lanes.size) as i64
    }

    /// Where the current tile starts, counted from the origin.
    fn progress(&self, axis: Axis) -> Index {
        let layout = self.layout(axis);
        let step = self.context.scopes.iter().rev().filter_map(|scope| scope.along).find(|(along, _)| *along == axis);
        let step = match step {
            Some((_, step)) if self.context.phase.backwards == Some(axis) => Index::from(step.extent as i64 - 1) - step,
            Some((_, step)) => step.into(),
            None => 0.into(),
        };
        (step * layout.parts() as i64 + layout.part.map_or(0.into(), Index::from)) * layout.tiling.tile() as i64
    }

    pub fn tile_start(&self, axis: Axis) -> Index {
        self.layout(axis).origin.clone() + self.progress(axis)
    }

    fn position(&mut self, axis: Axis, view: View) -> Index {
        if let Some((_, index)) = self.context.fixed.iter().find(|(fixed, _)| *fixed == axis) {
            return index.clone();
        }
        let shift = self.layout(axis).shift.clone().map_or(0.into(), |shift| self.place(&shift, view));
        self.tile_start(axis) + self.within_tile(axis, view) - shift
    }

    /// An index over the terms' axes as one over the block's, the thread's and the registers' own.
    pub fn place(&mut self, index: &Index, view: View) -> Index {
        index.substitute(&mut |atom| match atom {
            Atom::Axis(axis) => Some(self.position(*axis, view)),
            _ => None,
        })
    }

    pub fn holds(&self, condition: &Index) -> bool {
        condition.range().0 >= 0 || self.context.scopes.iter().any(|scope| scope.assumed.contains(condition))
    }

    /// Indices that are at least 0 where the thread's element lies inside all of `axes`.
    pub fn inside(&mut self, axes: &[Axis], view: View) -> Vec<Index> {
        let mut conditions = Vec::new();
        for &axis in axes {
            let Some(span) = self.context.layouts.get(&axis).map(|layout| layout.span) else { continue };
            let position = self.position(axis, view);
            conditions.extend([Index::from(axis.extent as i64 - 1) - position.clone(), position]);
            if span < axis.extent {
                conditions.push(Index::from(span as i64 - 1) - self.progress(axis) - self.within_tile(axis, view));
            }
        }
        conditions.retain(|condition| !self.holds(condition));
        conditions
    }
}
