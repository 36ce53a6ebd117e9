//! A tile program's statements as a flat list of operations, each with the loops around it.

use super::rates::Rates;
use crate::family::{halos, runs_in_parts, short_run};
use crate::floor::{LIMB_PRODUCTS, unmasked_share};
use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::family::{Dot, Engine, Schedule};
use superopt_ir::fusion::{Access, Fusion};
use superopt_ir::halo::Halo;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::instruction::Matrix;
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::scan::Combine;
use superopt_ir::term::{Term, TermId};
use superopt_ir::tile::{Pass, Phase, Program, Role, Sink, Source, Statement, Tile, View};

/// The instructions that round one element into a fragment, and that cut one of f32 into three limbs.
const ROUNDING: f64 = 0.5;
const CUTTING: f64 = 7.5;
/// Of a thread's loads and stores.
const WIDEST_BYTES: u64 = 16;
/// A look-up in so many bytes stays in a few lines of L1, and costs what one in shared memory does.
const LARGEST_TABLE: u64 = 512;
/// A guess at a count that data decides, and the most that it is taken to be of its ceiling.
const USUAL_LIMIT: f64 = 8.0;
const USUAL_SHARE: f64 = 0.25;

/// Axes are positions among the schedule's tilings.
#[derive(Default)]
pub struct Work {
    pub operations: Vec<Operation>,
    /// The first is the main phase itself.
    pub nests: Vec<Nest>,
    /// How many stores that has, and the totals among them that are partial.
    pub stores: usize,
    pub partials: Vec<TermId>,
    /// The terms of the phases that the fixed rule spreads.
    pub prologue: Vec<TermId>,
    pub epilogue: Vec<TermId>,
}

/// The body of a loop.
#[derive(Clone)]
pub struct Nest {
    pub loops: Vec<usize>,
    /// The share of its steps that masks leave, and the axis that they narrow.
    pub share: f64,
    pub narrowed: Option<usize>,
}

pub struct Operation {
    pub nest: usize,
    pub axes: Vec<usize>,
    /// The axis that a right operand holds across groups of lanes.
    pub view: Option<usize>,
    pub halos: Vec<Halo>,
    pub action: Action,
}

pub enum Action {
    Arithmetic(Effort),
    /// Combines a total across the threads that share this axis.
    Merge(usize),
    Dot {
        instruction: &'static Matrix,
        /// Its rows and contracted axis.
        axes: [usize; 2],
        columns: Option<usize>,
        left_is_shared: bool,
    },
    Move(Move),
}

pub struct Move {
    /// An earlier pass has made the same read.
    pub is_repeat: bool,
    pub is_constant: bool,
    pub place: Place,
    pub element_bytes: u64,
    /// The most bytes that it reaches in all blocks together.
    pub bytes: u64,
    /// The axis along which elements lie close together, and how many apart they are.
    pub contiguous: Option<usize>,
    pub step: u64,
    /// The axis that continues it, if it is short.
    pub continued: Option<usize>,
    /// If its runs end before it does: their length, and any axis that continues them.
    pub wraps: Option<(u64, Option<usize>)>,
    /// An axis that the offset has only as a quotient, and the divisor.
    pub divided: Option<(usize, u64)>,
    /// The widest access that every run's start allows.
    pub aligned_bytes: u64,
    pub window: Option<Window>,
    /// Tensor cores read it, and no thread does.
    pub is_bypassed: bool,
    /// Its words are used as they are: as fields, or as bytes for tensor cores.
    pub stays_packed: bool,
}

/// Of fragments that threads load straight from overlapping windows.
pub struct Window {
    /// The contracted axis.
    pub taps: usize,
    pub halos: Vec<Halo>,
    /// From one group of lanes to the next.
    pub pitch_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Global,
    Ring(usize),
    Shared,
    Output,
    StagedOutput,
}

/// What one element takes: a number of instructions, or of calls to a function, of one kind.
#[derive(Clone, Copy)]
pub enum Effort {
    Plain(f64),
    Multiply(f64),
    /// An addition that joins a multiplication.
    Fused,
    Approximate,
    Exact,
    Series(f64),
}

fn is_product(fusion: &Fusion, term: TermId) -> bool {
    matches!(fusion.terms[term], Term::Map(Func::Mul, _))
}

/// Whether a term is some bits of a read, perhaps converted or less a constant.
fn is_field(fusion: &Fusion, term: TermId) -> bool {
    let terms = &fusion.terms;
    let is_constant = |at: TermId| terms.as_constant(at).is_some();
    match &terms[term] {
        Term::Map(Func::Shr | Func::And, args) if terms.kind(term) == Kind::Int && is_constant(args[1]) => {
            matches!(terms[args[0]], Term::Read(..)) || is_field(fusion, args[0])
        }
        Term::Map(Func::Cast(_) | Func::Sub, args) => {
            is_field(fusion, args[0]) && args[1..].iter().all(|&own| is_constant(own))
        }
        _ => false,
    }
}

/// Whether a term is a field with perhaps a scale and an offset, which 16-bit instructions make two at a time.
fn is_paired(fusion: &Fusion, term: TermId) -> bool {
    let operands = |term: TermId, func: Func| match &fusion.terms[term] {
        Term::Map(own, args) if *own == func => args.to_vec(),
        _ => vec![term],
    };
    operands(term, Func::Add).into_iter().flat_map(|own| operands(own, Func::Mul)).any(|own| is_field(fusion, own))
}

impl Effort {
    pub fn of(fusion: &Fusion, term: TermId, approximate: bool) -> Effort {
        let wide = if fusion.terms.kind(term) == Kind::Int { 2.0 } else { 1.0 };
        match &fusion.terms[term] {
            Term::Const(_) | Term::Map(Func::Fit(_) | Func::Neg | Func::Abs, _) => Effort::Plain(0.0),
            // A field is cut out and converted by one instruction for each, or for each pair.
            Term::Map(func, _) if is_field(fusion, term) => Effort::Plain(if *func == Func::Shr { 0.25 } else { 0.5 }),
            Term::Map(Func::Mul, _) => Effort::Multiply(wide),
            Term::Map(Func::Log1p, _) if approximate => Effort::Series(0.5),
            Term::Scan(scan) if scan.combine == Combine::LogSumExp && approximate => Effort::Series(1.0),
            Term::Map(Func::Add | Func::Sub, operands)
                if operands
                    .iter()
                    .any(|&own| is_product(fusion, own) && fusion.terms.free(own) == fusion.terms.free(term)) =>
            {
                Effort::Fused
            }
            Term::Map(Func::Exp | Func::Recip | Func::Rsqrt, _) if approximate => Effort::Approximate,
            Term::Map(Func::Exp | Func::Recip | Func::Rsqrt | Func::Sqrt | Func::Div, _) => Effort::Exact,
            Term::Map(Func::Tanh, _) if approximate => Effort::Series(0.5),
            Term::Map(Func::Erf, _) if approximate => Effort::Series(0.7),
            Term::Map(Func::Tanh | Func::Erf | Func::Log | Func::Log1p, _) => Effort::Series(1.0),
            Term::Map(Func::Sin | Func::Cos | Func::Pow | Func::FloorDiv | Func::Mod, _) => Effort::Series(2.0),
            Term::Scan(scan) if scan.combine == Combine::LogSumExp => Effort::Series(2.0),
            Term::Scan(scan) => Effort::Plain(2.0 * wide * scan.combine.width() as f64),
            _ => Effort::Plain(wide),
        }
    }

    /// Whether it also takes a turn of the unit for special functions.
    pub fn is_special(self) -> bool {
        matches!(self, Effort::Approximate | Effort::Exact | Effort::Series(_))
    }

    pub fn slots(self, rates: &Rates) -> f64 {
        match self {
            Effort::Plain(count) => count,
            Effort::Multiply(count) => count * rates.mul_slots,
            Effort::Fused => rates.fused_slots,
            Effort::Approximate => rates.approximate_slots,
            Effort::Exact => rates.approximate_slots + rates.exact_slots,
            Effort::Series(count) => count * rates.series_slots,
        }
    }
}

struct Listing<'a> {
    fusion: &'a Fusion,
    schedule: &'a Schedule<u64>,
    phase: &'a Phase,
    halos: FxHashMap<TermId, Vec<Halo>>,
    /// The reads so far, and in which nests they were made.
    read: FxHashSet<TermId>,
    moved: FxHashSet<(usize, Tile)>,
    work: Work,
}

impl Work {
    pub fn new(fusion: &Fusion, program: &Program<u64>) -> Work {
        let terms_of = |role| {
            let Some(phase) = program.phase(role) else { return Vec::new() };
            let made = phase.tiles().filter(|(_, own)| !matches!(own, Statement::Load { from: Source::Partials, .. }));
            made.map(|(tile, _)| tile).chain(phase.totals(&fusion.terms)).map(|tile| tile.term).collect()
        };
        let (phase, whole) = (program.main(), Nest { loops: Vec::new(), share: 1.0, narrowed: None });
        let (prologue, epilogue) = (terms_of(Role::Prologue), terms_of(Role::Epilogue));
        let work = Work { nests: vec![whole], stores: phase.stores.len(), prologue, epilogue, ..Work::default() };
        let (schedule, read, moved) = (&program.schedule, FxHashSet::default(), FxHashSet::default());
        let mut listing = Listing { fusion, schedule, phase, halos: halos(fusion, program), read, moved, work };
        let approximate = superopt_codegen::emit::tolerates_approximation(fusion);
        phase.body.iter().for_each(|statement| listing.add(statement, 0, approximate));
        listing.work
    }
}

impl Listing<'_> {
    fn position(&self, axis: Axis) -> usize {
        self.schedule.tilings.iter().position(|tiling| tiling.axis == axis).expect("every axis has a tiling")
    }

    /// The share of its axis that a pass visits. Where that only counts look-ups up to a limit, its extent is a ceiling.
    fn share(&self, pass: &Pass) -> f64 {
        let terms = &self.fusion.terms;
        let is_walked = |term: TermId| {
            matches!(terms[term], Term::Read(..))
                && terms[term].operands().is_empty()
                && terms.free(term).contains(&pass.axis)
        };
        let steepest = pass.limits.iter().map(|limit| limit.index.slope(pass.axis).abs()).max();
        match steepest {
            Some(slope @ 1..)
                if !terms.reachable(pass.totals.iter().map(|own| own.reduction.body)).into_iter().any(is_walked) =>
            {
                (USUAL_LIMIT / slope as f64 / pass.axis.extent as f64).min(USUAL_SHARE)
            }
            _ => unmasked_share(&pass.masks),
        }
    }

    fn push(&mut self, nest: usize, axes: &[Axis], view: View, action: Action) {
        let (axes, view) = (axes.iter().map(|&axis| self.position(axis)).collect(), view.map(|own| self.position(own)));
        self.work.operations.push(Operation { nest, axes, view, halos: Vec::new(), action });
    }

    fn push_tile(&mut self, nest: usize, axes: &[Axis], tile: Tile, action: Action) {
        self.push(nest, axes, tile.view, action);
        let (own, halos) = (self.work.operations.last_mut(), self.halos.get(&tile.term));
        own.into_iter().zip(halos).for_each(|(own, halos)| own.halos = halos.clone());
    }

    fn add(&mut self, statement: &Statement, nest: usize, approximate: bool) {
        let (fusion, terms, phase) = (self.fusion, &self.fusion.terms, self.phase);
        let plain = |count| Action::Arithmetic(Effort::Plain(count));
        match *statement {
            Statement::Load { tile, from: Source::Ring(ring) } | Statement::Take { tile, ring } => {
                self.load(nest, tile, Place::Ring(ring))
            }
            Statement::Load { tile, from: Source::Global } => self.load(nest, tile, Place::Global),
            Statement::Load { tile, from: Source::Shared | Source::Partials } => self.load(nest, tile, Place::Shared),
            Statement::Compute { tile, .. } => {
                let effort = match Effort::of(fusion, tile.term, approximate) {
                    Effort::Multiply(_) if self.schedule.engine != Engine::Fma && is_paired(fusion, tile.term) => {
                        Effort::Plain(0.5)
                    }
                    effort => effort,
                };
                self.push_tile(nest, terms.free(tile.term), tile, Action::Arithmetic(effort));
            }
            Statement::Loop { axis, pass, ref body } => {
                let (mut inner, number) = (self.work.nests[nest].clone(), self.work.nests.len());
                let share = pass.map_or(1.0, |pass| self.share(&phase.passes[pass]));
                inner.loops.push(self.position(axis));
                inner.share *= share;
                inner.narrowed = inner.narrowed.or((share < 1.0).then(|| self.position(axis)));
                self.work.nests.push(inner);
                body.iter().for_each(|statement| self.add(statement, number, approximate));
                for pass in pass.map(|pass| &phase.passes[pass]).iter() {
                    let rescaled = pass.totals.iter().filter(|total| total.reduction.stream.is_some());
                    rescaled.for_each(|sum| self.push(number, terms.free(sum.reduction.term), pass.view, plain(1.0)));
                }
            }
            Statement::Fold { pass, total } => {
                let (own, view) = (phase.passes[pass].totals[total].reduction, phase.passes[pass].view);
                let is_fused = own.monoid == Monoid::Sum && is_product(fusion, own.body);
                let action = if is_fused { Action::Arithmetic(Effort::Fused) } else { plain(1.0) };
                self.push(nest, &[terms.free(own.term), &[own.axis]].concat(), view, action);
            }
            Statement::Pack { pass, total, side } => {
                let dot = phase.dot(pass, total);
                let Tile { term, view } = dot.operand(terms, side);
                let is_packed = matches!(terms[term], Term::Read(..)) || phase.loads(term) || is_paired(fusion, term);
                if dot.dtype == DType::F32 || !is_packed {
                    self.push(
                        nest,
                        terms.free(term),
                        view,
                        plain(if dot.dtype == DType::F32 { CUTTING } else { ROUNDING }),
                    );
                }
            }
            Statement::Multiply { pass, ref totals } => {
                for dot in totals.iter().map(|&total| phase.dot(pass, total)) {
                    let Some(instruction) = self.schedule.engine.instruction(dot.dtype) else { continue };
                    let axes = [dot.rows, dot.contracted].map(|axis| self.position(axis));
                    let columns = dot.column_axis().map(|axis| self.position(axis));
                    if dot.dtype.is_f8() && phase.looped.contains(&dot.contracted) {
                        self.push(nest, terms.free(dot.term), None, plain(1.0));
                    }
                    for _ in 0..if dot.dtype == DType::F32 { LIMB_PRODUCTS as usize } else { 1 } {
                        self.push(
                            nest,
                            &[],
                            None,
                            Action::Dot { instruction, axes, columns, left_is_shared: phase.takes(dot.left) },
                        );
                    }
                }
            }
            Statement::Finish { pass } => {
                let pass = &phase.passes[pass];
                for total in pass.totals.iter().filter(|total| total.dot.is_none()) {
                    self.push(
                        nest,
                        terms.free(total.reduction.term),
                        pass.view,
                        Action::Merge(self.position(pass.axis)),
                    );
                }
            }
            Statement::Store { store, to: Sink::Partials } => self.work.partials.push(phase.stores[store].value),
            Statement::Store { store, to } => {
                let access = fusion.access(phase.stores[store].tensor, &phase.stores[store].offset, None);
                let action =
                    self.movement(&access, if to == Sink::Staged { Place::StagedOutput } else { Place::Output });
                self.push(nest, &access.axes, None, action);
            }
            Statement::Scan { tile } => {
                let (axes, axis) = (terms.free(tile.term), terms[tile.term].binder());
                self.push(nest, axes, None, Action::Arithmetic(Effort::of(fusion, tile.term, approximate)));
                // Once for each vector: its total joins the state, and those of the other lanes.
                self.push(nest, axes, axis, plain(2.0));
                axis.into_iter().for_each(|own| self.push(nest, axes, axis, Action::Merge(self.position(own))));
            }
            Statement::StartScan { .. }
            | Statement::Start { .. }
            | Statement::Rescale { .. }
            | Statement::Barrier
            | Statement::Release => {}
        }
    }

    /// A tile that is both taken and loaded comes through its ring once.
    fn load(&mut self, nest: usize, tile: Tile, place: Place) {
        if let Some(access) = self.fusion.loaded(tile.term)
            && self.moved.insert((nest, tile))
        {
            let action = self.movement(&access, place);
            self.push_tile(nest, &access.axes, tile, action);
        }
    }

    fn window(&self, access: &Access) -> Option<Window> {
        let has_taps = |dot: &&Dot| access.offset.stride(dot.contracted).is_none();
        let dot = self.schedule.dots.iter().find(has_taps)?;
        let across = if access.axes.contains(&dot.rows) { dot.rows } else { dot.columns };
        let pitch_bytes = access.offset.slope(across).unsigned_abs() * self.fusion.tensor(access.tensor).dtype.bytes();
        let halos = Halo::all_in(&access.offset);
        (!halos.is_empty()).then(|| Window { taps: self.position(dot.contracted), halos, pitch_bytes })
    }

    /// Whether it counts the cells of a window, of which no vector loads several.
    fn is_tap(&self, access: &Access, axis: Axis) -> bool {
        let mut wraps = false;
        access.offset.walk(&mut |atom| wraps |= matches!(atom, Atom::Mod(inner, _) if inner.as_axis() == Some(axis)));
        wraps && self.schedule.dots.is_empty() && !runs_in_parts(access, axis)
    }

    fn wraps(&self, access: &Access, axis: Axis) -> Option<(u64, Option<usize>)> {
        let run = access.wraps_after(axis).filter(|_| self.schedule.dots.is_empty())?;
        let next = access.axes.iter().find(|&&own| access.offset.stride(own) == Some(run));
        Some((run as u64, next.map(|&own| self.position(own))))
    }

    fn movement(&mut self, access: &Access, place: Place) -> Action {
        let element_bytes = self.fusion.tensor(access.tensor).dtype.bytes();
        // An offset that is not affine in an axis often still runs along it.
        let step = |axis: &Axis| access.offset.slope(*axis).unsigned_abs();
        let is_close = |axis: &Axis| (1..=WIDEST_BYTES / element_bytes).contains(&step(axis));
        let rank = |axis: &Axis| (self.is_tap(access, *axis), step(axis));
        let contiguous = access.contiguous().or_else(|| access.axes.iter().copied().filter(is_close).min_by_key(rank));
        let aligned_bytes = contiguous.filter(|&axis| access.offset.slope(axis) == 1).and_then(|axis| {
            let is_shifted = self.schedule.align.is_some_and(|(shifted, _)| shifted == axis);
            let start = access.offset.with(axis, &0.into());
            let mut widths = std::iter::successors(Some(WIDEST_BYTES), |&own| (own > element_bytes).then_some(own / 2));
            widths.find(|own| is_shifted || start.is_multiple_of((own / element_bytes) as i64))
        });
        let divided = access.offset.parts().iter().find_map(|(atom, _)| {
            let Atom::Div(inner, by) = atom else { return None };
            let is_only = |&axis: &Axis| {
                access
                    .offset
                    .parts()
                    .iter()
                    .all(|(other, _)| other == atom || !Index::from(other.clone()).mentions(axis))
            };
            inner.as_axis().filter(is_only).map(|axis| (self.position(axis), *by as u64))
        });
        let is_gather = access.read.is_some_and(|read| !self.fusion.terms[read].operands().is_empty());
        let is_table = is_gather && self.fusion.tensor(access.tensor).bytes() <= LARGEST_TABLE;
        // The later steps of a search stay in L1 too, since neighbours mostly agree.
        let terms = &self.fusion.terms;
        let is_same = |&own: &TermId| matches!(terms[own], Term::Read(tensor, ..) if tensor == access.tensor);
        let is_search = is_gather && terms.reachable(access.read).into_iter().filter(is_same).nth(1).is_some();
        let place = if (is_table || is_search) && place == Place::Global { Place::Shared } else { place };
        Action::Move(Move {
            window: self.window(access).filter(|_| place == Place::Global),
            is_repeat: access.read.is_some_and(|read| !self.read.insert(read)),
            is_constant: self.fusion.tensor(access.tensor).constant && !self.schedule.picks_rows(),
            place,
            element_bytes,
            bytes: self.fusion.bytes(access),
            contiguous: contiguous.map(|axis| self.position(axis)),
            continued: short_run(access).map(|[_, next]| self.position(next)),
            wraps: contiguous.and_then(|axis| self.wraps(access, axis)).filter(|_| !matches!(place, Place::Ring(_))),
            divided,
            step: contiguous.as_ref().map_or(1, step),
            aligned_bytes: aligned_bytes.unwrap_or(element_bytes),
            stays_packed: access.read.is_some_and(|read| {
                let is_cut = |(tile, _): (Tile, _)| {
                    is_field(self.fusion, tile.term) && self.fusion.terms[tile.term].arguments()[0] == read
                };
                let takes_bytes = |dot: &Dot| dot.dtype.bytes() == 1 && [dot.left, dot.right].contains(&read);
                self.phase.tiles().any(is_cut) || self.schedule.dots.iter().any(takes_bytes)
            }),
            is_bypassed: access.read.is_some_and(|read| self.phase.takes(read)),
        })
    }
}
