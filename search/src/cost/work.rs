//! Which operations a stage runs inside which loops. It follows the lowering's rule: each term is evaluated once, in
//! the outermost loop that it can be in.

use super::rates::Rates;
use crate::floor::PIECE_PRODUCTS;
use rustc_hash::FxHashSet;
use superopt_graph::dtype::Kind;
use superopt_graph::family::{Dot, Engine, Schedule};
use superopt_graph::fusion::{Access, Fusion, Piece, Store};
use superopt_graph::index::{Atom, Axis, Index};
use superopt_graph::masks;
use superopt_graph::passes::{Reduction, reductions};
use superopt_graph::scalar::{Func, Monoid};
use superopt_graph::term::{Term, TermId};

/// Axes are positions among the schedule's tilings.
pub struct Work {
    pub operations: Vec<Operation>,
    /// The first is the stage itself.
    pub nests: Vec<Nest>,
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
    pub action: Action,
}

pub enum Action {
    Arithmetic(Effort),
    /// Combines a total across the threads that share this axis.
    Merge(usize),
    Dot {
        rows: usize,
        columns: usize,
        contracted: usize,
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
    pub contiguous: Option<usize>,
    /// An axis that the offset has only as a quotient, and the divisor.
    pub divided: Option<(usize, u64)>,
    pub is_aligned: bool,
    /// Tensor cores read it, and no thread does.
    pub is_bypassed: bool,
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

impl Effort {
    pub fn of(fusion: &Fusion, term: TermId, approximate: bool) -> Effort {
        let wide = if fusion.terms.kind(term) == Kind::Int { 2.0 } else { 1.0 };
        match &fusion.terms[term] {
            Term::Const(_) | Term::Map(Func::Fit(_) | Func::Neg | Func::Abs, _) => Effort::Plain(0.0),
            Term::Map(Func::Mul, _) => Effort::Multiply(wide),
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
            Term::Map(Func::Tanh | Func::Erf | Func::Log | Func::Log1p, _) => Effort::Series(1.0),
            Term::Map(Func::Sin | Func::Cos | Func::Pow | Func::FloorDiv | Func::Mod, _) => Effort::Series(2.0),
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

/// Terms, each in a view.
type Known = FxHashSet<(TermId, Option<Axis>)>;

struct Walk<'a> {
    fusion: &'a Fusion,
    piece: &'a Piece,
    schedule: &'a Schedule<u64>,
    looped: &'a [Axis],
    accesses: Vec<Access>,
    reductions: Vec<Reduction>,
    approximate: bool,
    read: FxHashSet<TermId>,
    /// The open nests, and what each has evaluated.
    open: Vec<(usize, Known)>,
    work: Work,
}

impl Work {
    /// `stores` are those of the main stage, and `looped` the axes that take more than one step.
    pub fn new(fusion: &Fusion, piece: &Piece, stores: &[Store], schedule: &Schedule<u64>, looped: &[Axis]) -> Work {
        let mut walk = Walk {
            fusion,
            piece,
            schedule,
            looped,
            accesses: fusion.accesses(stores),
            reductions: reductions(fusion, stores, |_, axis| looped.contains(&axis)),
            approximate: superopt_codegen::lower::tolerates_approximation(fusion),
            read: FxHashSet::default(),
            open: vec![(0, FxHashSet::default())],
            work: Work { operations: Vec::new(), nests: vec![Nest { loops: Vec::new(), share: 1.0, narrowed: None }] },
        };
        let written: Vec<Access> = walk.accesses.iter().filter(|access| access.read.is_none()).cloned().collect();
        for (store, access) in stores.iter().zip(&written) {
            let loops: Vec<usize> = walk.positions(&walk.looped_among(&access.axes));
            if walk.work.nests[walk.open[walk.open.len() - 1].0].loops != loops {
                walk.open.truncate(1);
                walk.looped_among(&access.axes).into_iter().for_each(|axis| walk.enter(axis, 1.0));
            }
            walk.evaluate(store.value, None);
            if let Some(position) = piece.stores.iter().position(|own| own == store) {
                let is_staged = schedule.staged_stores.contains(&position);
                let action = walk.movement(access, if is_staged { Place::StagedOutput } else { Place::Output });
                walk.push(&access.axes, None, action);
            }
        }
        walk.work
    }
}

impl Walk<'_> {
    fn position(&self, axis: Axis) -> usize {
        self.schedule.tilings.iter().position(|tiling| tiling.axis == axis).expect("every axis has a tiling")
    }

    fn positions(&self, axes: &[Axis]) -> Vec<usize> {
        axes.iter().map(|&axis| self.position(axis)).collect()
    }

    fn looped_among(&self, axes: &[Axis]) -> Vec<Axis> {
        axes.iter().copied().filter(|axis| self.looped.contains(axis)).collect()
    }

    fn enter(&mut self, axis: Axis, share: f64) {
        let mut nest = self.work.nests[self.open[self.open.len() - 1].0].clone();
        nest.loops.push(self.position(axis));
        nest.share *= share;
        nest.narrowed = nest.narrowed.or((share < 1.0).then(|| self.position(axis)));
        self.open.push((self.work.nests.len(), FxHashSet::default()));
        self.work.nests.push(nest);
    }

    fn push(&mut self, axes: &[Axis], view: Option<Axis>, action: Action) {
        let (nest, view) = (self.open[self.open.len() - 1].0, view.map(|axis| self.position(axis)));
        self.work.operations.push(Operation { nest, axes: self.positions(axes), view, action });
    }

    /// Marks a term as evaluated in the innermost nest, and tells if that is new.
    fn learn(&mut self, term: TermId, view: Option<Axis>) -> bool {
        self.open.last_mut().is_some_and(|(_, known)| known.insert((term, view)))
    }

    fn evaluate(&mut self, term: TermId, view: Option<Axis>) {
        let fusion = self.fusion;
        let free = fusion.terms.free(term);
        let view = view.filter(|axis| free.contains(axis));
        let own = self.positions(free);
        let binds = |(nest, _): &(usize, _)| self.work.nests[*nest].loops.last().is_some_and(|at| own.contains(at));
        let inner = self.open.split_off(self.open.iter().rposition(binds).unwrap_or(0) + 1);
        if self.learn(term, view) {
            if let Term::Reduce(..) = fusion.terms[term] {
                self.pass(term, view);
            } else {
                fusion.terms[term].operands().into_iter().for_each(|operand| self.evaluate(operand, view));
                let action = match self.accesses.iter().find(|access| access.read == Some(term)).cloned() {
                    Some(access) => self.movement(&access, self.source(&access, term)),
                    None => Action::Arithmetic(Effort::of(fusion, term, self.approximate)),
                };
                self.push(free, view, action);
            }
        }
        self.open.extend(inner);
    }

    fn pass(&mut self, term: TermId, view: Option<Axis>) {
        let terms = &self.fusion.terms;
        let Some(own) = self.reductions.iter().find(|r| r.term == term).copied() else { return };
        let joins = |other: &&Reduction| {
            (other.axis, other.depth) == (own.axis, own.depth)
                && self.looped_among(terms.free(other.term)) == self.looped_among(terms.free(term))
        };
        let mut members: Vec<Reduction> = self.reductions.iter().filter(joins).copied().collect();
        members.retain(|member| member.term == term || self.learn(member.term, view));
        let is_looped = self.looped.contains(&own.axis);
        if is_looped {
            self.enter(own.axis, crate::floor::unmasked_share(&masks::required(terms, &members)));
        }
        for member in &members {
            match self.schedule.dots.iter().find(|dot| dot.term == member.term) {
                Some(dot) => self.dot(dot),
                None => {
                    self.evaluate(member.body, view);
                    let is_fused = matches!(terms[member.term], Term::Reduce(Monoid::Sum, ..))
                        && is_product(self.fusion, member.body);
                    let effort = if is_fused { Effort::Fused } else { Effort::Plain(1.0) };
                    self.push(&[terms.free(member.term), &[own.axis]].concat(), view, Action::Arithmetic(effort));
                }
            }
            if member.stream.is_some() {
                self.push(terms.free(member.term), view, Action::Arithmetic(Effort::Plain(1.0)));
            }
        }
        self.open.truncate(self.open.len() - usize::from(is_looped));
        for member in members.iter().filter(|member| self.schedule.dots.iter().all(|dot| dot.term != member.term)) {
            self.push(terms.free(member.term), view, Action::Merge(self.position(own.axis)));
        }
    }

    fn dot(&mut self, dot: &Dot) {
        let terms = &self.fusion.terms;
        for (operand, view) in [(dot.left, None), (dot.right, Some(dot.columns))] {
            self.evaluate(operand, view);
            if !dot.dtype.is_half() {
                self.push(terms.free(operand), view, Action::Arithmetic(Effort::Plain(7.5)));
            } else if !matches!(terms[operand], Term::Read(..)) {
                self.push(terms.free(operand), view, Action::Arithmetic(Effort::Plain(0.5)));
            }
        }
        let [rows, columns, contracted] = [dot.rows, dot.columns, dot.contracted].map(|axis| self.position(axis));
        let left_is_shared = self.schedule.rings.iter().any(|ring| ring.reads.contains(&dot.left));
        for _ in 0..if dot.dtype.is_half() { 1 } else { PIECE_PRODUCTS as usize } {
            self.push(&[], None, Action::Dot { rows, columns, contracted, left_is_shared });
        }
    }

    fn source(&self, access: &Access, read: TermId) -> Place {
        match self.schedule.rings.iter().position(|ring| ring.reads.contains(&read)) {
            Some(ring) => Place::Ring(ring),
            None if self.piece.prologue.iter().any(|store| store.tensor == access.tensor) => Place::Shared,
            None => Place::Global,
        }
    }

    fn movement(&mut self, access: &Access, place: Place) -> Action {
        let element_bytes = self.fusion.tensor(access.tensor).dtype.bytes();
        // An offset that is not affine in an axis often still runs along it.
        let runs_along = |&axis: &Axis| {
            let at = |step: i64| {
                let offset = access.offset.with(axis, &step.into());
                offset.evaluate(&mut |_| 0)
            };
            access.offset.stride(axis).is_none() && at(1) - at(0) == 1
        };
        let contiguous = access.contiguous().or_else(|| access.axes.iter().copied().find(runs_along));
        let is_aligned = contiguous.is_some_and(|axis| {
            let is_shifted = self.schedule.align.is_some_and(|(shifted, _)| shifted == axis);
            is_shifted || access.offset.with(axis, &0.into()).is_multiple_of(16 / element_bytes as i64)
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
        let dots = &self.schedule.dots;
        let is_operand = |read| dots.iter().any(|dot| dot.left == read || dot.right == read);
        Action::Move(Move {
            is_repeat: access.read.is_some_and(|read| !self.read.insert(read)),
            is_constant: self.fusion.tensor(access.tensor).constant,
            place,
            element_bytes,
            bytes: self.fusion.bytes(access),
            contiguous: contiguous.map(|axis| self.position(axis)),
            divided,
            is_aligned,
            is_bypassed: self.schedule.engine == Engine::Wgmma
                && matches!(place, Place::Ring(_))
                && access.read.is_some_and(is_operand),
        })
    }
}
