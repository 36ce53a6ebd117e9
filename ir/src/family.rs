//! Families: ways to run a fusion on a GPU, with the structure fixed and the sizes left open.
//!
//! Every type here that takes a parameter `S` holds `Formula`s in a family and numbers in an instance.

use crate::dtype::DType;
use crate::formula::{Constraint, Formula, Symbol};
use crate::fusion::Fusion;
use crate::index::Axis;
use crate::term::TermId;
use serde::{Deserialize, Serialize};
use std::ops::Mul;
use std::sync::Arc;

/// The two values of a switch. It is a symbol like the sizes, and those are positive.
pub const OFF: u64 = 1;
pub const ON: u64 = 2;

/// The producer warps of a piece in which data picks the rows of a ring.
pub const PICKING_WARPS: u64 = 4;

/// The values of a switch that may or may not be turned on.
pub fn switch(may_be_on: bool) -> &'static [u64] {
    if may_be_on { &[OFF, ON] } else { &[OFF] }
}

/// A digit of the thread's number: `thread / stride % size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digit<S> {
    pub stride: S,
    pub size: S,
}

/// An axis as mixed-radix digits, fastest first. What lies beyond one tile goes to the grid if the
/// axis is outer, and otherwise to the parts of a `Split` and then to a loop.
///
/// This fixes where every value lives: in the registers and threads that its free axes select.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tiling<S> {
    pub axis: Axis,
    /// Consecutive elements in one thread's registers.
    pub vector: S,
    /// A power of two. It may reach beyond a warp.
    pub lanes: Digit<S>,
    /// Vectors in one thread's registers.
    pub repeats: S,
    pub warps: Digit<S>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Engine {
    Fma,
    Mma,
    Wgmma,
}

/// A sum of products that runs on tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dot {
    pub term: TermId,
    /// With f32, each operand is cut into three of bf16.
    pub dtype: DType,
    /// Depends on `rows` and not on `columns`; `right` is the other way round.
    pub left: TermId,
    pub right: TermId,
    pub rows: Axis,
    pub columns: Axis,
    pub contracted: Axis,
}

impl Dot {
    /// The `columns` of a product with a vector. All the instruction's columns get that vector, and the same result.
    pub const NO_COLUMNS: Axis = Axis { name: u32::MAX, extent: 1 };

    pub fn column_axis(&self) -> Option<Axis> {
        (self.columns != Dot::NO_COLUMNS).then_some(self.columns)
    }
}

/// How the blocks that share an inner axis combine their results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Merge {
    /// They form a cluster, and each gets every result at once and carries on.
    Everywhere,
    /// They form a cluster, and each finishes a slice of the tile from all the partial results.
    Slices,
    /// They leave partial results in global memory for a second kernel.
    NextKernel,
}

/// An inner axis that is shared out.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Split<S> {
    pub axis: Axis,
    /// Blocks.
    pub parts: S,
    pub merge: Merge,
    /// Warps leave partial results in shared memory, to be finished once instead of in every warp.
    pub defer_warps: bool,
}

/// Reads whose tiles a producer warp copies into a ring of stages in shared memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ring<S> {
    pub reads: Vec<TermId>,
    pub stages: S,
    /// Data picks their rows.
    #[serde(default)]
    pub is_picked: bool,
}

/// How one piece is spread over blocks and threads.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Schedule<S> {
    pub engine: Engine,
    pub dots: Vec<Dot>,
    pub tilings: Vec<Tiling<S>>,
    pub split: Option<Split<S>>,
    pub rings: Vec<Ring<S>>,
    /// This inner axis starts early in each row, so that the vectors of this read are aligned.
    pub align: Option<(Axis, TermId)>,
    /// Stores that leave through shared memory and TMA, by position.
    pub staged_stores: Vec<usize>,
}

/// How one kernel runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mapping<S> {
    /// Not counting producer warps.
    pub threads: S,
    /// Blocks that fit on a multiprocessor at once.
    pub resident: S,
    /// A switch: request data before the previous kernel has ended, and load it before it is needed.
    pub early: S,
    /// A switch: where one dot feeds another, the second runs a step late, beside the next step's pointwise work.
    pub overlap: S,
    /// A switch: a fixed number of blocks loop over the tiles.
    pub persistent: S,
    /// At most this many tiles along the rows of the dots are visited before the other axes advance.
    pub band: S,
    /// One for each piece. A minor piece has none, and is spread over the threads by a fixed rule.
    pub schedules: Vec<Option<Schedule<S>>>,
}

#[derive(Clone, Debug)]
pub struct Family {
    /// The structure in words.
    pub label: String,
    pub fusion: Arc<Fusion>,
    pub symbols: Vec<Symbol>,
    pub constraints: Vec<Constraint>,
    /// No instance takes fewer nanoseconds.
    pub bound_ns: Formula,
    pub mapping: Mapping<Formula>,
}

impl<S: Clone + Mul<Output = S>> Tiling<S> {
    /// Elements in one thread.
    pub fn registers(&self) -> S {
        self.vector.clone() * self.repeats.clone()
    }

    /// Elements in one block at one time.
    pub fn tile(&self) -> S {
        self.registers() * self.lanes.size.clone() * self.warps.size.clone()
    }
}

impl Tiling<u64> {
    /// The steps in which each of `parts` blocks covers its share of `span`. An aligned axis starts early.
    pub fn steps(&self, span: u64, parts: u64, is_aligned: bool) -> u64 {
        (span + if is_aligned { self.vector - 1 } else { 0 }).div_ceil(self.tile() * parts)
    }
}

impl<S: From<u64>> Digit<S> {
    pub fn new(stride: impl Into<S>, size: impl Into<S>) -> Self {
        Digit { stride: stride.into(), size: size.into() }
    }

    pub fn none() -> Self {
        Digit { stride: 1.into(), size: 1.into() }
    }
}

impl<S: From<u64>> Tiling<S> {
    /// A tile of one element.
    pub fn single(axis: Axis) -> Self {
        Tiling { axis, vector: 1.into(), lanes: Digit::none(), repeats: 1.into(), warps: Digit::none() }
    }
}

impl<S: Clone + Mul<Output = S> + From<u64> + PartialEq> Tiling<S> {
    /// Elements that lie side by side in one thread.
    pub fn run(&self) -> S {
        if self.lanes.size == 1.into() { self.registers() } else { self.vector.clone() }
    }
}

impl<S> Mapping<S> {
    pub fn is_asynchronous(&self) -> bool {
        self.schedules.iter().flatten().any(|schedule| schedule.engine.is_asynchronous())
    }
}

impl<S> Schedule<S> {
    /// With nothing but plain arithmetic and the threads' own loads and stores.
    pub fn scalar(tilings: Vec<Tiling<S>>) -> Self {
        let (dots, rings, staged_stores) = Default::default();
        Schedule { engine: Engine::Fma, dots, tilings, split: None, rings, align: None, staged_stores }
    }

    /// Panics unless the axis belongs to the piece.
    pub fn tiling(&self, axis: Axis) -> &Tiling<S> {
        self.tilings.iter().find(|tiling| tiling.axis == axis).expect("every axis has a tiling")
    }

    pub fn producer_warps(&self) -> u64 {
        match () {
            _ if self.picks_rows() => PICKING_WARPS,
            _ if self.engine.is_asynchronous() => 4,
            _ => self.rings.len() as u64,
        }
    }

    pub fn picks_rows(&self) -> bool {
        self.rings.iter().any(|ring| ring.is_picked)
    }
}

impl<S: Clone + From<u64>> Schedule<S> {
    /// How many blocks share `axis`.
    pub fn parts(&self, axis: Axis) -> S {
        self.split.as_ref().filter(|split| split.axis == axis).map_or(1.into(), |split| split.parts.clone())
    }

    pub fn cluster(&self) -> S {
        self.split.as_ref().filter(|s| s.merge != Merge::NextKernel).map_or(1.into(), |split| split.parts.clone())
    }
}

impl Family {
    pub fn admits(&self, values: &[u64]) -> bool {
        self.constraints.iter().all(|constraint| constraint.holds(values))
    }

    /// The instance with these values of the symbols.
    pub fn instance(&self, values: &[u64]) -> Mapping<u64> {
        let size = |formula: &Formula| formula.evaluate(values);
        let digit = |digit: &Digit<Formula>| Digit { stride: size(&digit.stride), size: size(&digit.size) };
        let tiling = |tiling: &Tiling<Formula>| Tiling {
            axis: tiling.axis,
            vector: size(&tiling.vector),
            lanes: digit(&tiling.lanes),
            repeats: size(&tiling.repeats),
            warps: digit(&tiling.warps),
        };
        let schedule = |schedule: &Schedule<Formula>| Schedule {
            engine: schedule.engine,
            dots: schedule.dots.clone(),
            tilings: schedule.tilings.iter().map(tiling).collect(),
            split: schedule.split.as_ref().map(|split| Split {
                axis: split.axis,
                parts: size(&split.parts),
                merge: split.merge,
                defer_warps: split.defer_warps,
            }),
            rings: schedule
                .rings
                .iter()
                .map(|r| Ring { reads: r.reads.clone(), stages: size(&r.stages), is_picked: r.is_picked })
                .collect(),
            align: schedule.align,
            staged_stores: schedule.staged_stores.clone(),
        };
        let mapping = &self.mapping;
        Mapping {
            threads: size(&mapping.threads),
            resident: size(&mapping.resident),
            early: size(&mapping.early),
            overlap: size(&mapping.overlap),
            persistent: size(&mapping.persistent),
            band: size(&mapping.band),
            schedules: mapping.schedules.iter().map(|s| s.as_ref().map(schedule)).collect(),
        }
    }
}
