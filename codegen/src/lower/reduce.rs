//! Passes: the reductions over one axis that run together, with sums streamed beside their maxima.

use super::builder::{apply, only_if, volume};
use super::scope::{Lowering, View};
use super::value::{Array, Value, register_type};
use superopt_graph::dtype::Kind;
use superopt_graph::family::{Dot, Engine};
use superopt_graph::passes::Reduction;
use superopt_graph::scalar::{Func, Monoid, Scalar};
use superopt_graph::term::TermId;
use superopt_graph::thread::{Note, Stmt};

/// A reduction and the registers in which a thread accumulates it.
#[derive(Clone)]
pub struct Running {
    pub reduction: Reduction,
    pub dot: Option<Dot>,
    pub total: Array,
    /// The lanes that share the axis already agree.
    pub lanes_merged: bool,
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

impl Lowering<'_, '_> {
    /// Runs the pass that `term` belongs to, and records all its results.
    pub fn reduce(&mut self, term: TermId, view: View) -> Value {
        let members = self.companions(term, view);
        let axis = members[0].axis;
        let is_looped = self.layout(axis).steps() > 1;
        let mut pass: Vec<Running> = members.iter().map(|&reduction| self.start(reduction, view, is_looped)).collect();
        for at in 0..pass.len() {
            // Tensor cores add across lanes, so all of them must use one shift.
            pass[at].lanes_merged =
                pass[at].dot.is_some() || streams_with(&pass, &pass[at]).any(|sum| sum.dot.is_some());
        }
        if is_looped {
            self.loop_over(&pass, view);
        } else {
            self.accumulate(&pass, view);
            if !self.start_delayed(&pass) {
                self.await_dots(&pass, 0);
            }
        }
        let results = self.finish(&pass, view);
        for (member, result) in members.iter().zip(&results) {
            self.scope().known.insert((member.term, view), result.into());
        }
        self.scope().known[&(term, view)].clone()
    }

    /// The reductions that share `term`'s pass, each max before its sums.
    fn companions(&self, term: TermId, view: View) -> Vec<Reduction> {
        let all = &self.context.reductions;
        let own = all.iter().find(|r| r.term == term).expect("the stage lists all its reductions");
        let leader = |r: &Reduction| r.stream.map_or(r.term, |stream| stream.max);
        let known = &self.context.scopes[self.context.scopes.len() - 1].known;
        let joins = |other: &&Reduction| {
            leader(other) == leader(own)
                || (view.is_none()
                    && self.context.unviewed.contains(&leader(other))
                    && !known.contains_key(&(leader(other), view))
                    && (other.axis, other.depth) == (own.axis, own.depth)
                    && self.looped(self.free(other.term)) == self.looped(self.free(term)))
        };
        all.iter().filter(joins).copied().collect()
    }

    fn start(&mut self, reduction: Reduction, view: View, is_looped: bool) -> Running {
        let kind = self.fusion().terms.kind(reduction.term);
        let dot = self.context.stage.dots.iter().find(|dot| dot.term == reduction.term).copied();
        let identity = Value::Const(reduction.monoid.identity(kind)).expr(self.builder);
        let total = match &dot {
            Some(dot) => self.declare_accumulator(dot, is_looped),
            None => {
                let axes = self.register_axes(self.free(reduction.term), view);
                self.declare(&self.hint(reduction.term), register_type(kind), &axes, Some(identity))
            }
        };
        self.emit([Stmt::Note(Note::Total(total.var, reduction.axis))]);
        Running { reduction, dot, total, lanes_merged: false }
    }

    fn loop_over(&mut self, pass: &[Running], view: View) {
        let members: Vec<Reduction> = pass.iter().map(|running| running.reduction).collect();
        let masked = if view.is_none() { &members[..] } else { &[] };
        if self.can_overlap(pass) {
            return self.loop_overlapped(pass, masked);
        }
        // Reads are 0 beyond an edge, so dots of nothing but reads need no masks.
        let needs_no_mask = |dot: Dot| [dot.left, dot.right].iter().all(|&operand| self.is_staged(operand));
        let peel = !pass.iter().all(|running| running.dot.is_some_and(needs_no_mask));
        // Products straight from shared memory run on while the next step starts, so its stages are released a step late.
        let lags = pass.iter().all(|running| running.dot.is_some_and(|dot| self.runs_from_shared(&dot)));
        let mut rings = Vec::new();
        let range = self.sweep(members[0].axis, masked, peel, &mut |this, range| {
            this.accumulate(pass, view);
            this.await_dots(pass, u32::from(lags));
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
            self.await_dots(pass, 0);
            let release = self.release(&rings, true);
            self.emit(only_if(apply(Func::Lt, [range.from, range.to]), release));
        }
    }

    /// Adds one tile to every total.
    fn accumulate(&mut self, pass: &[Running], view: View) {
        let rescales = self.accumulate_scalars(pass, view);
        self.emit(rescales);
        let dots: Vec<(Dot, Array)> = pass.iter().filter_map(|r| Some((r.dot?, r.total.clone()))).collect();
        match self.shared.engine {
            _ if dots.is_empty() => {}
            Engine::Wgmma => self.wgmma(&dots, self.layout(pass[0].reduction.axis).steps() > 1),
            _ => self.mma(&dots),
        }
    }

    /// Adds one tile to the totals that are no dots, and gives the statements that rescale those that are.
    pub fn accumulate_scalars(&mut self, pass: &[Running], view: View) -> Vec<Stmt> {
        let is_looped = self.layout(pass[0].reduction.axis).steps() > 1;
        let mut rescales = Vec::new();
        for running in pass.iter().filter(|running| running.dot.is_none()) {
            if streams_with(pass, running).next().is_none() {
                self.fold(running, view, is_looped);
                continue;
            }
            let previous = is_looped.then(|| self.keep("previous_max", Kind::Real, &(&running.total).into()));
            self.fold(running, view, is_looped);
            if running.lanes_merged {
                self.merge_lanes(running, view);
            }
            let shift = self.keep("shift", Kind::Real, &finite_or_zero((&running.total).into()));
            if let Some(previous) = previous {
                rescales.extend(self.rescale(pass, running, &previous, (&shift).into()));
            }
            self.scope().known.insert((running.reduction.term, view), (&shift).into());
        }
        rescales
    }

    /// Combines the thread's own elements of the tile.
    fn fold(&mut self, running: &Running, view: View, is_looped: bool) {
        let Reduction { term, monoid, axis, body, .. } = running.reduction;
        let kind = self.fusion().terms.kind(term);
        let inside = self.inside(&[axis], view);
        let body = self.evaluate(body, view).masked(&inside, monoid.identity(kind));
        let (along, kept) = (self.register_axes(&[axis], view), self.register_axes(self.free(term), view));
        let is_blocked = is_looped && (monoid, kind) == (Monoid::Sum, Kind::Real) && volume(&kept) <= BLOCKED_REGISTERS;
        let tile_sum = (is_blocked && !along.is_empty() && self.shared.engine == Engine::Fma).then(|| {
            let zero = Value::Const(Scalar::real(0.0)).expr(self.builder);
            self.declare("tile_sum", register_type(kind), &kept, Some(zero))
        });
        let update =
            tile_sum.as_ref().unwrap_or(&running.total).update(self.builder, monoid.func(), body.expr(self.builder));
        self.emit_unrolled(&[along, kept.clone()].concat(), vec![update]);
        if let Some(tile_sum) = tile_sum {
            let update = running.total.update(self.builder, Func::Add, Value::Array(tile_sum).expr(self.builder));
            self.emit_unrolled(&kept, vec![update]);
        }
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

    /// Merges the threads' totals, as far as the stage does not leave that to a later one.
    fn finish(&mut self, pass: &[Running], view: View) -> Vec<Array> {
        let maxima: Vec<&Running> = pass.iter().filter(|max| streams_with(pass, max).next().is_some()).collect();
        let own: Vec<Array> = maxima.iter().map(|max| self.keep("own_max", Kind::Real, &(&max.total).into())).collect();
        let (sums, others): (Vec<&Running>, Vec<&Running>) = pass.iter().partition(|r| r.reduction.stream.is_some());
        self.merge(&others, view);
        for (max, own) in maxima.into_iter().zip(&own) {
            // A finished row of nothing but -inf turns NaN here, as it does op by op.
            let is_partial = self.context.stage.partial.terms.contains(&max.reduction.term);
            let merged = Value::from(&max.total);
            let of_dots = self.rescale(pass, max, own, if is_partial { finite_or_zero(merged) } else { merged });
            self.emit(of_dots);
        }
        self.merge(&sums, view);
        pass.iter().map(|running| running.total.clone()).collect()
    }

    /// Waits until at most `running` groups of the pass's asynchronous products are unfinished.
    fn await_dots(&mut self, pass: &[Running], running: u32) {
        let totals: Vec<Stmt> = pass.iter().filter(|r| r.dot.is_some()).map(|r| Stmt::Pin(r.total.var)).collect();
        if self.shared.engine == Engine::Wgmma && !totals.is_empty() {
            self.emit([Stmt::WgmmaWait(running)]);
            self.emit(totals.into_iter().filter(|_| running == 0));
        }
    }
}
