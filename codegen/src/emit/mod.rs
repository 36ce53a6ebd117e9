//! Emission: from an instance of a family, by way of its tile programs, to thread programs.
//!
//! A tiling writes each axis as digits of the block's, the thread's and a register's number. That fixes where every
//! value lives, so nothing is ever converted between layouts.

mod approximate;
mod bound;
mod builder;
mod dot;
mod evaluate;
mod fields;
mod fragments;
mod grid;
mod limits;
mod memory;
mod merge;
mod note;
mod overlap;
mod phase;
mod picked;
mod piece;
mod producer;
mod reduce;
mod ring;
mod scan;
mod scope;
mod spread;
mod statement;
mod steps;
mod strips;
mod transfer;
mod value;

pub use fragments::staging_bytes;
pub use grid::Grid;
pub use memory::Panels;

use builder::{Builder, apply, int};
use piece::{Settings, emit_piece};
use std::cmp::Reverse;
use std::sync::Arc;
use superopt_ir::dtype::Kind;
use superopt_ir::family::{Mapping, OFF, ON, Schedule};
use superopt_ir::fusion::{Fusion, Piece, Store};
use superopt_ir::index::Axis;
use superopt_ir::program::Tensor;
use superopt_ir::recipe::{Instance, Witness};
use superopt_ir::scalar::Func;
use superopt_ir::target::Target;
use superopt_ir::term::{TensorId, Term, TermId, Terms};
use superopt_ir::thread::{Expr, Kernel, Parameter, Stmt};
use superopt_ir::tile::Program;

/// Threads in a block of a kernel that only merges partial results.
const MERGE_THREADS: u64 = 128;

/// The kernels of an instance, in order: one, or two if it leaves partial results.
pub struct Emitted {
    /// The instance's, with the tensors and terms of partial results added.
    pub fusion: Fusion,
    /// For each kernel, the tile program of each piece.
    pub tiles: Vec<Vec<Program<u64>>>,
    /// Each with the tensor behind each of its buffers.
    pub kernels: Vec<(Arc<Kernel>, Vec<TensorId>)>,
    /// The target's, for a plan that starts with these kernels.
    pub wait_first: bool,
}

/// An instance that needs more than the GPU has.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the kernel needs {need} {resource}, and the limit is {limit}")]
pub struct TooLarge {
    pub resource: &'static str,
    pub need: u64,
    pub limit: u64,
}

pub fn emit(instance: &Instance, target: &Target) -> Result<Emitted, TooLarge> {
    let (mut fusion, mapping) = (instance.fusion.clone(), &instance.mapping);
    let approximate = tolerates_approximation(&fusion);
    let mut tiles = Vec::new();
    let (first, merges) = emit_kernel(&mut fusion, mapping, target, approximate, &mut tiles)?;
    let mut kernels = vec![first];
    if !merges.is_empty() {
        let schedules = vec![None; merges.len()];
        let mapping = Mapping {
            threads: MERGE_THREADS,
            resident: 1,
            early: ON,
            overlap: OFF,
            persistent: OFF,
            band: 1,
            schedules,
        };
        fusion.pieces = merges;
        kernels.push(emit_kernel(&mut fusion, &mapping, target, approximate, &mut tiles)?.0);
    }
    let descriptions = [instance.description.as_str(), "Merges the partial results of the kernel before."];
    let describe = |((kernel, tensors), description): (Launchable, &str)| {
        (Arc::new(Kernel { description: description.to_owned(), ..kernel }), tensors)
    };
    let kernels = kernels.into_iter().zip(descriptions).map(describe).collect();
    Ok(Emitted { fusion, tiles, kernels, wait_first: target.wait_first })
}

impl Emitted {
    pub fn witness(&self) -> Witness {
        let phases = self.tiles.iter().flatten().flat_map(|program| &program.phases);
        let pieces = phases.map(|phase| Piece { prologue: Vec::new(), stores: phase.stores.clone() }).collect();
        let kernels = self.kernels.iter().map(|(_, tensors)| tensors.clone()).collect();
        Witness { fusion: Fusion { pieces, ..self.fusion.clone() }, kernels }
    }

    /// The tile programs of one kernel, for people.
    pub fn show_tiles(&self, kernel: usize) -> String {
        let Kernel { blocks, threads, .. } = *self.kernels[kernel].0;
        let pieces = self.tiles[kernel].iter().map(|program| program.lines(&self.fusion).join("\n") + "\n");
        format!("{blocks} blocks of {threads} threads\n{}", pieces.collect::<Vec<_>>().join("beside it:\n"))
    }
}

/// The schedule of a minor piece.
pub fn default_schedule(fusion: &Fusion, piece: &Piece, threads: u64) -> Schedule<u64> {
    Schedule::scalar(spread::spread(fusion, &piece.stores, threads, &|axis| axis.extent, true))
}

/// Whether each result is a 16-bit float or is as accurate either way, and no step function can turn an error of a few
/// ulps into a large one.
pub fn tolerates_approximation(fusion: &Fusion) -> bool {
    let stores = || fusion.pieces.iter().flat_map(|piece| piece.prologue.iter().chain(&piece.stores));
    let terms = &fusion.terms;
    let results = fusion.pieces.iter().flat_map(|piece| &piece.stores);
    let mut wide = results.filter(|own| !fusion.tensor(own.tensor).dtype.is_half());
    let has_prologue = fusion.pieces.iter().any(|piece| !piece.prologue.is_empty());
    let is_spared = |store: &Store| !has_prologue && !approximate::would_show(terms, store.value);
    wide.all(is_spared)
        && !terms.reachable(stores().map(|store| store.value)).into_iter().any(|term| is_step(terms, term))
}

/// Whether it rounds a float to far fewer values, so that a small error can move it by a whole step.
pub(crate) fn is_step(terms: &Terms, term: TermId) -> bool {
    match &terms[term] {
        Term::Map(Func::Floor | Func::Rint | Func::FloorDiv | Func::Mod, _) => terms.kind(term) == Kind::Real,
        Term::Map(Func::Cast(to), args) => (to.kind() == Kind::Int || to.is_f8()) && terms.kind(args[0]) == Kind::Real,
        Term::Map(Func::Bits(_), _) => true,
        _ => false,
    }
}

type Launchable = (Kernel, Vec<TensorId>);

/// Pieces that use clusters come first, so that their blocks start on a cluster's boundary. Then come those with the
/// longest loops, whose blocks would otherwise run on alone at the end.
fn in_starting_order(fusion: &Fusion, mapping: &Mapping<u64>) -> Vec<(Piece, Schedule<u64>)> {
    let scheduled = |(piece, schedule): (&Piece, &Option<Schedule<u64>>)| {
        (piece.clone(), schedule.clone().unwrap_or_else(|| default_schedule(fusion, piece, mapping.threads)))
    };
    let mut pieces = Vec::from_iter(fusion.pieces.iter().zip(&mapping.schedules).map(scheduled));
    pieces.sort_by_cached_key(|(piece, schedule)| {
        let steps = |axis: Axis| schedule.tiling(axis).steps(axis.extent, schedule.parts(axis), false);
        (schedule.cluster() == 1, Reverse(fusion.axes(&piece.stores).inner.into_iter().map(steps).max()))
    });
    pieces
}

/// The kernel, and the pieces that it leaves to a second one. Its tile programs are added to `tiles`.
fn emit_kernel(
    fusion: &mut Fusion,
    mapping: &Mapping<u64>,
    target: &Target,
    approximate: bool,
    tiles: &mut Vec<Vec<Program<u64>>>,
) -> Result<(Launchable, Vec<Piece>), TooLarge> {
    let scheduled = || mapping.schedules.iter().flatten();
    let cluster = scheduled().map(Schedule::cluster).max().unwrap_or(1);
    let threads = mapping.threads + 32 * scheduled().map(Schedule::producer_warps).max().unwrap_or(0);
    let settings = Settings { arch: target.arch, mapping, threads, cluster, approximate };
    let dependent = target.arch.abilities().dependent_launch;
    let persistent = (mapping.persistent == ON).then_some(target.multiprocessors * mapping.resident);

    let mut builder = Builder::default();
    let (mut blocks, mut shared_bytes) = (0, 0);
    let (mut branches, mut merges, mut programs) = (Vec::new(), Vec::new(), Vec::new());
    for (piece, schedule) in in_starting_order(fusion, mapping) {
        let grid = Grid::new(&mut builder, (fusion, &piece), (mapping, &schedule), blocks, persistent);
        let (body, phases, stores) = emit_piece(&mut builder, fusion, (&piece, &schedule, &grid), &settings);
        programs.push(Program { grid: fusion.axes(&piece.stores).outer, schedule, phases });
        blocks += grid.blocks;
        shared_bytes = shared_bytes.max(std::mem::take(&mut builder.shared_top));
        branches.push((blocks, body));
        merges.extend((!stores.is_empty()).then(|| Piece { prologue: Vec::new(), stores }));
    }
    tiles.push(programs);
    for (resource, need, limit) in
        [("bytes of shared memory", shared_bytes, target.shared_bytes), ("blocks", blocks, i32::MAX as u64 - cluster)]
    {
        if need > limit {
            return Err(TooLarge { resource, need, limit });
        }
    }
    if !blocks.is_multiple_of(cluster) {
        branches.push((blocks.next_multiple_of(cluster), vec![Stmt::WaitForPrevious]));
    }
    let (blocks, last) = branches.pop().expect("a fusion has a piece");
    let dispatch = branches.into_iter().rev().fold(last, |otherwise, (end, then)| {
        vec![Stmt::If { condition: apply(Func::Lt, [Expr::Block, int(end)]), then, otherwise }]
    });
    let parameter = |&(tensor, written): &(TensorId, bool)| {
        let Tensor { name, constant, .. } = fusion.tensor(tensor);
        Parameter { name: name.clone(), written, constant: *constant }
    };
    let kernel = Kernel {
        description: String::new(),
        buffers: builder.buffers.iter().map(parameter).collect(),
        maps: builder.maps,
        blocks: blocks as u32,
        threads: threads as u32,
        cluster: cluster as u32,
        shared_bytes: shared_bytes as u32,
        resident_blocks: mapping.resident as u32,
        dependent,
        vars: builder.vars,
        body: [Vec::from_iter(dependent.then_some(Stmt::LaunchDependents)), builder.preamble, dispatch].concat(),
    };
    Ok(((kernel, builder.buffers.into_iter().map(|(tensor, _)| tensor).collect()), merges))
}
