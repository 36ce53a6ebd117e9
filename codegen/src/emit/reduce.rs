//! Passes: the reductions over one axis that run together, with sums streamed beside their maxima.

use super::builder::{apply, only_if, volume};
use super::note::NO_VECTOR;
use super::scope::Emitter;
use super::value::{Array, Value, register_type};
use rustc_hash::FxHashMap;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::family::{Dot, Engine};
use superopt_ir::index::Axis;
use superopt_ir::masks;
use superopt_ir::passes::Reduction;
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::TermId;
use superopt_ir::thread::{Expr, Note, Stmt, Ty};
use superopt_ir::tile::{Statement, Total, View};

/// A reduction and the registers in which a thread accumulates it.
#[derive(Clone)]
pub struct Running {
    pub reduction: Reduction,
    pub dot: Option<Dot>,
    pub total: Array,
    /// The lanes that share the axis already agree.
    pub lanes_merged: bool,
}

/// A pass between its start and its finish.
#[derive(Default)]
pub struct Active {
    pub totals: Vec<Running>,
    /// Each streamed max as it was before this step.
    previous: FxHashMap<TermId, Array>,
    /// What moves this step's dots to their new maxima.
    pub rescales: Vec<Stmt>,
    /// If its dots run a step late: each left operand of this step, unrounded.
    pub next_lefts: Option<FxHashMap<TermId, Value>>,
}

/// Sums with at most this many registers add up each tile first, which keeps long sums accurate.
const BLOCKED_REGISTERS: u64 = 8;

/// A max as a shift: 0 while nothing but -inf has been seen, so that the sums stay 0 instead of NaN.
fn finite_or_zero(max: Value) -> Value {
    let empty = Value::Apply(Func::Eq, vec![max.clone(), Value::real(f64::NEG_INFINITY)]);
    Value::Apply(Func::Select, vec![empty, Value::real(0.0), max])
}

fn streams_with<'a>(pass: &'a [Running], max: &'a Running) -> impl Iterator<Item = &'a Running> {
    pass.iter().filter(|sum| sum.reduction.stream.is_some_and(|stream| stream.max == max.reduction.term))
}

impl Emitter<'_, '_> {
    pub fn active(&mut self, pass: usize) -> &mut Active {
        self.context.active.get_mut(&pass).expect("a valid tile program starts each pass first")
    }

    pub fn start(&mut self, pass: usize) {
        let phase = self.context.phase.clone();
        let own = &phase.passes[pass];
        let running = |total: &Total| {
            let (Total { reduction, dot }, kind) = (*total, self.fusion().terms.kind(total.reduction.term));
            let array = match &dot {
                Some(dot) => self.declare_accumulator(dot, self.is_looped(own.axis)),
                None => {
                    let identity = Value::Const(reduction.monoid.identity(kind)).expr(self.builder);
                    let axes = self.register_axes(self.free(reduction.term), own.view);
                    self.declare(&self.hint(reduction.term), register_type(kind), &axes, Some(identity))
                }
            };
            let label = self.label((self.free(reduction.term), own.view), &[], NO_VECTOR);
            self.emit([label.note(self.builder, 4), Stmt::Note(Note::Total(array.var, reduction.axis))]);
            // Tensor cores add across lanes, so all of them must use one shift.
            let lanes_merged = dot.is_some() || own.streams_with(total).any(|sum| sum.dot.is_some());
            Running { reduction, dot, total: array, lanes_merged }
        };
        let totals = own.totals.iter().map(running).collect();
        self.context.active.insert(pass, Active { totals, ..Active::default() });
    }

    pub fn loop_over(&mut self, pass: usize, body: &[Statement]) {
        let (phase, totals) = (self.context.phase.clone(), self.active(pass).totals.clone());
        if self.can_overlap(&totals) {
            return self.loop_overlapped(pass, body);
        }
        // Reads are 0 beyond an edge, so dots of nothing but reads need no masks.
        let needs_no_mask = |dot: Dot| [dot.left, dot.right].iter().all(|&operand| self.ring_of(operand).is_some());
        let peel = !totals.iter().all(|running| running.dot.is_some_and(needs_no_mask));
        // Products straight from shared memory run on while the next step starts, so its stages are released a step late.
        let lags = totals.iter().all(|running| running.dot.is_some_and(|dot| self.runs_from_shared(&dot)));
        let mut rings = Vec::new();
        let range = self.each_step(phase.passes[pass].axis, Some(&phase.passes[pass]), peel, &mut |this, range| {
            this.step(pass, body);
            this.await_dots(&totals, u32::from(lags));
            rings = this.acquired();
            if lags {
                let started = apply(Func::Lt, [range.from.clone(), this.builder.narrow(&range.step.into())]);
                let release = this.release(&rings, true);
                this.emit(only_if(started, release));
                this.advance(&rings);
            } else {
                this.release_stages();
            }
        });
        if lags {
            self.await_dots(&totals, 0);
            let release = self.release(&rings, true);
            self.emit(only_if(apply(Func::Lt, [range.from, range.to]), release));
        }
    }

    /// One step of a pass's loop.
    pub fn step(&mut self, pass: usize, body: &[Statement]) {
        let totals = self.active(pass).totals.clone();
        for max in totals.iter().filter(|max| streams_with(&totals, max).next().is_some()) {
            let previous = self.keep("previous_max", Kind::Real, &(&max.total).into());
            self.active(pass).previous.insert(max.reduction.term, previous);
        }
        self.run(body);
    }

    /// Adds one tile to a total that is no dot.
    pub fn accumulate(&mut self, pass: usize, total: usize) {
        let (view, totals) = (self.context.phase.passes[pass].view, self.active(pass).totals.clone());
        let running = &totals[total];
        self.fold(running, view, self.is_looped(running.reduction.axis));
        if streams_with(&totals, running).next().is_none() {
            return;
        }
        if running.lanes_merged {
            self.merge_lanes(running, view);
        }
        let shift = self.keep("shift", Kind::Real, &finite_or_zero((&running.total).into()));
        if let Some(previous) = self.active(pass).previous.remove(&running.reduction.term) {
            let of_dots = self.rescale(&totals, running, &previous, (&shift).into());
            self.active(pass).rescales.extend(of_dots);
        }
        self.define(running.reduction.term, view, (&shift).into());
    }

    /// Dots that run a step late are rescaled when they have ended.
    pub fn rescale_dots(&mut self, pass: usize) {
        if self.active(pass).next_lefts.is_none() {
            let rescales = std::mem::take(&mut self.active(pass).rescales);
            self.emit(rescales);
        }
    }

    /// Combines the thread's own elements of the tile.
    fn fold(&mut self, running: &Running, view: View, is_looped: bool) {
        let Reduction { term, monoid, axis, body, .. } = running.reduction;
        let kind = self.fusion().terms.kind(term);
        let inside = self.inside(&[axis], view);
        let (along, kept) = (self.register_axes(&[axis], view), self.register_axes(self.free(term), view));
        let all = [along.clone(), kept.clone()].concat();
        let label = self.summands((body, view), axis, &all, NO_VECTOR).note(self.builder, 4);
        if let Some([holds, place]) = masks::search(&self.fusion().terms, term) {
            let holds = self.value(holds, view).masked(&inside, Scalar::Bool(false));
            let place = self.value(place, view);
            return self.fold_places(running, label, [holds, place], [&all, &kept]);
        }
        let body = self.value(body, view).masked(&inside, monoid.identity(kind));
        let is_blocked = is_looped && (monoid, kind) == (Monoid::Sum, Kind::Real) && volume(&kept) <= BLOCKED_REGISTERS;
        let tile_sum = (is_blocked && !along.is_empty() && self.shared.engine == Engine::Fma).then(|| {
            let zero = Value::Const(Scalar::real(0.0)).expr(self.builder);
            let tile_sum = self.declare("tile_sum", register_type(kind), &kept, Some(zero));
            self.emit([Stmt::Note(Note::Total(tile_sum.var, axis))]);
            tile_sum
        });
        let update =
            tile_sum.as_ref().unwrap_or(&running.total).update(self.builder, monoid.func(), body.expr(self.builder));
        self.emit_unrolled(&all, vec![label, update]);
        if let Some(tile_sum) = tile_sum {
            let update = running.total.update(self.builder, Func::Add, Value::Array(tile_sum).expr(self.builder));
            self.emit_unrolled(&kept, vec![update]);
        }
    }

    /// Within a tile, places take only 32 bits, and a third of the instructions.
    fn fold_places(&mut self, running: &Running, label: Stmt, [holds, place]: [Value; 2], [all, kept]: [&[Axis]; 2]) {
        let monoid = running.reduction.monoid;
        let nowhere = Expr::I32(if monoid == Monoid::Min { i32::MAX } else { -1 });
        let in_tile = self.declare("tile_place", Ty::I32, kept, Some(nowhere.clone()));
        self.emit([Stmt::Note(Note::Total(in_tile.var, running.reduction.axis))]);
        let place = Expr::Resize(Ty::I32, place.expr(self.builder).into());
        let own = apply(Func::Select, [holds.expr(self.builder), place, nowhere.clone()]);
        self.emit_unrolled(all, vec![label, in_tile.update(self.builder, monoid.func(), own)]);
        let [found, identity] =
            [Value::Array(in_tile), Value::Const(monoid.identity(Kind::Int))].map(|own| own.expr(self.builder));
        let is_nowhere = apply(Func::Eq, [found.clone(), nowhere]);
        let found = apply(Func::Select, [is_nowhere, identity, Expr::Resize(Ty::I64, found.into())]);
        self.emit_unrolled(kept, vec![running.total.update(self.builder, monoid.func(), found)]);
    }

    /// Moves the sums that stream with `max` from one shift to another. For dots, it only gives the statements.
    fn rescale(&mut self, pass: &[Running], max: &Running, from: &Array, to: Value) -> Vec<Stmt> {
        let mut of_dots = Vec::new();
        let correction = self.apply(Func::Exp, vec![Value::Apply(Func::Sub, vec![from.into(), to])]);
        let correction = Value::Array(self.keep("correction", Kind::Real, &correction)).expr(self.builder);
        for sum in streams_with(pass, max) {
            let power = sum.reduction.stream.map_or(0, |stream| stream.power);
            let body = vec![sum.total.update(self.builder, Func::Mul, correction.clone()); power as usize];
            let body = self.builder.unrolled(&self.builder.register_axes([&sum.total.slot]), body);
            if sum.dot.is_some() { of_dots.extend(body) } else { self.emit(body) }
        }
        of_dots
    }

    /// Merges the threads' totals, as far as the phase does not leave that to a later one.
    pub fn finish(&mut self, pass: usize) {
        let (view, totals) = (self.context.phase.passes[pass].view, std::mem::take(&mut self.active(pass).totals));
        let pass = &totals[..];
        if !self.is_looped(pass[0].reduction.axis) && !self.start_delayed(pass) {
            self.await_dots(pass, 0);
        }
        let maxima: Vec<&Running> = pass.iter().filter(|max| streams_with(pass, max).next().is_some()).collect();
        let own: Vec<Array> = maxima.iter().map(|max| self.keep("own_max", Kind::Real, &(&max.total).into())).collect();
        let (sums, others): (Vec<&Running>, Vec<&Running>) = pass.iter().partition(|r| r.reduction.stream.is_some());
        self.merge(&others, view);
        for (max, own) in maxima.into_iter().zip(&own) {
            // A finished row of nothing but -inf turns NaN here, as it does op by op.
            let is_partial = self.context.partial.terms.contains(&max.reduction.term);
            let merged = Value::from(&max.total);
            let of_dots = self.rescale(pass, max, own, if is_partial { finite_or_zero(merged) } else { merged });
            self.emit(of_dots);
        }
        self.merge(&sums, view);
        for Running { reduction, dot, total, .. } in pass {
            let is_narrow = dot.is_some_and(|dot| dot.dtype.kind() == Kind::Int);
            let mut total = Value::from(total);
            if dot.is_some_and(|dot| dot.column_axis().is_none()) {
                total = total.with(self.registers_of(Dot::NO_COLUMNS)[1], &0.into());
            }
            let value = if is_narrow { Value::Apply(Func::Cast(DType::I64), vec![total]) } else { total };
            self.define(reduction.term, view, value);
        }
    }

    /// Waits until at most `running` groups of the pass's asynchronous products are unfinished.
    fn await_dots(&mut self, pass: &[Running], running: u32) {
        let totals: Vec<Stmt> = pass.iter().filter(|r| r.dot.is_some()).map(|r| Stmt::Pin(r.total.var)).collect();
        if self.shared.engine.is_asynchronous() && !totals.is_empty() {
            self.emit([Stmt::WgmmaWait(running)]);
            self.emit(totals.into_iter().filter(|_| running == 0));
        }
    }
}
