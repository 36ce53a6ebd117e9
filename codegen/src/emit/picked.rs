//! The producers of a piece in which data picks the rows of a ring. All their warps copy those rows by `cp.async`, and
//! each other ring is left to one of them.

use super::builder::{Builder, apply, int, only_if};
use super::memory::Panels;
use super::phase::{LaidOut, Layout, Partial};
use super::producer::Producer;
use super::ring::{Feed, Window};
use super::scope::{Context, Emitter, Shared};
use super::value::Value;
use std::rc::Rc;
use superopt_ir::dtype::Kind;
use superopt_ir::family::{Digit, PICKING_WARPS, Tiling};
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::TermId;
use superopt_ir::thread::{Expr, Stmt};

const THREADS: u64 = 32 * PICKING_WARPS;

pub struct Pickers<'a, 'f> {
    pub builder: &'a mut Builder,
    pub shared: &'a mut Shared<'f>,
}

/// What finds out which rows a tile has. It runs in the outermost loop that it can.
struct Lookup {
    /// Where the tile starts along the axes that the rows depend on.
    corner: Vec<Index>,
    body: Vec<Stmt>,
}

impl Pickers<'_, '_> {
    /// Everything that the warps do. `per_tile` wraps what they do for one tile of the grid.
    pub fn run(&mut self, feeds: &[Feed], per_tile: &dyn Fn(&Builder, Vec<Stmt>) -> Vec<Stmt>) -> Vec<Stmt> {
        let mut body = Vec::from_iter(self.shared.rings.iter().flat_map(|ring| ring.start_counting(self.builder)));
        body.extend(self.shared.arch.abilities().dependent_launch.then_some(Stmt::WaitForPrevious));
        let mut lookups = Vec::new();
        let fills = self.follow(feeds, &mut lookups);
        body.extend(per_tile(self.builder, lookups.into_iter().flat_map(|own| own.body).chain(fills).collect()));
        for number in 0..self.shared.rings.len() {
            let drain = self.producer(number).drain();
            body.extend(self.in_its_warps(number, drain));
        }
        body
    }

    fn producer(&mut self, number: usize) -> Producer<'_> {
        let Shared { arch, rings, coordinates, .. } = &*self.shared;
        Producer { builder: self.builder, arch: *arch, ring: &rings[number], number, coordinates }
    }

    fn in_its_warps(&self, number: usize, body: Vec<Stmt>) -> Vec<Stmt> {
        if self.shared.rings[number].is_picked || body.is_empty() {
            return body;
        }
        let warp = int(self.shared.threads / 32 + number as u64);
        only_if(apply(Func::Eq, [Expr::Warp, warp]), body)
    }

    /// Adds to `lookups` those that none of the feeds' own loops need.
    fn follow(&mut self, feeds: &[Feed], lookups: &mut Vec<Lookup>) -> Vec<Stmt> {
        let mut body = Vec::new();
        for feed in feeds {
            match feed {
                Feed::Fill(number, corners) => {
                    let fill = self.fill(*number, corners, lookups);
                    body.extend(self.in_its_warps(*number, fill));
                    body.extend(self.shared.rings[*number].advance(self.builder));
                }
                Feed::Loop(range, inner) => {
                    let mut found = Vec::new();
                    let fills = self.follow(inner, &mut found);
                    let moves = |own: &Lookup| own.corner.iter().any(|at| at.mentions(range.step));
                    let (inside, outside): (Vec<_>, Vec<_>) = found.into_iter().partition(moves);
                    lookups.extend(outside);
                    let step = Vec::from_iter(inside.into_iter().flat_map(|own| own.body).chain(fills));
                    body.extend((!step.is_empty()).then(|| range.around(self.builder, step)));
                }
            }
        }
        body
    }

    fn fill(&mut self, number: usize, corners: &[Vec<Index>], lookups: &mut Vec<Lookup>) -> Vec<Stmt> {
        let ring = &self.shared.rings[number];
        if !ring.is_picked {
            return self.producer(number).fill_in_its_lanes(corners);
        }
        let (mut body, barrier) = (vec![ring.wait_until_empty(self.builder)], ring.full(self.builder));
        let tiles =
            Vec::from_iter(ring.tiles.iter().map(|(_, own, start)| (own.clone(), ring.tile_base(*start, false))));
        for ((window, base), corner) in tiles.iter().zip(corners) {
            let mut context = self.context(window, corner);
            let mut emitter = Emitter { builder: self.builder, shared: self.shared, context: &mut context };
            let is_there = emitter.look_up(window);
            lookups.push(Lookup { corner: corner[1..].to_vec(), body: std::mem::take(&mut emitter.scope().body) });
            body.extend(emitter.copy_rows(window, base, &is_there));
        }
        body.push(Stmt::CopyAsyncArrive { barrier });
        body
    }

    /// The threads lie along a panel's row, a chunk each, and then down its rows.
    fn context(&mut self, window: &Window, corner: &[Index]) -> Context {
        let Panels { rows, width, count, .. } = window.panels;
        let across = Digit { stride: 1, size: width / 16 };
        let down = Digit { stride: across.size, size: (THREADS / across.size).min(1 << rows.trailing_zeros()) };
        let layout = |(at, (&axis, origin)): (usize, (&Axis, &Index))| {
            let single = Tiling::single(axis);
            let tiling = match at {
                0 => Tiling { vector: 16 / window.source.element_bytes, lanes: across, repeats: count, ..single },
                1 => Tiling { lanes: down, repeats: rows / down.size, ..single },
                _ => single,
            };
            (axis, Layout { tiling, origin: origin.clone(), span: tiling.tile(), part: None, shift: None })
        };
        let layouts = window.axes.iter().zip(corner).enumerate().map(layout).collect();
        let needed = Vec::from_iter(window.source.data().into_iter().chain(window.source.conditions.iter().copied()));
        let phase = Rc::new(crate::tile::of_values(self.shared.fusion, &needed));
        Context::new(
            self.builder,
            self.shared,
            LaidOut { phase, layouts, fixed: Vec::new(), partial: Partial::default() },
        )
    }
}

impl Emitter<'_, '_> {
    /// Leaves the places of the thread's rows in registers, and gives whether each is more than zeros.
    fn look_up(&mut self, window: &Window) -> Value {
        self.run(&self.context.phase.clone().body);
        let both = |all, &condition: &TermId| Value::apply(Func::And, vec![all, self.value(condition, None)]);
        let is_there = window.source.conditions.iter().fold(Value::Const(Scalar::Bool(true)), both);
        let is_there = self.keep("is_there", Kind::Bool, &is_there);
        for term in window.source.data() {
            let row = self.keep("row", Kind::Int, &self.value(term, None));
            self.define(term, None, Value::Array(row));
        }
        Value::Array(is_there)
    }

    fn copy_rows(&mut self, window: &Window, base: &Index, is_there: &Value) -> Vec<Stmt> {
        let (source, [run, rows]) = (&window.source, [window.axes[0], window.axes[1]]);
        let ([panel, place], [turn, _]) = (self.registers_of(run), self.registers_of(rows));
        let first = |index: &Index| index.with(place, &0.into());
        let (from, data) = self.locate(source.tensor, &source.offset, None, false);
        let positions = Vec::from_iter(window.axes.iter().map(|&axis| (axis, self.place(&axis.into(), None))));
        let meaning = self.meaning((&source.offset, None), &from, &[turn, panel], place);
        let meaning = positions.into_iter().fold(meaning, |meaning, (axis, at)| meaning.also_at(axis, at));
        let inside = Value::Test(self.inside(&window.axes, None).iter().map(first).collect());
        let column = first(&self.within_tile(run, None)) * source.element_bytes as i64;
        let row = self.within_tile(rows, None);
        let used = [run, rows].map(|axis| self.lanes(axis, None).size).iter().product();
        let spare = Index::from(self.builder.digit(Digit { stride: used, size: THREADS / used }));

        let builder = &*self.builder;
        let copy = Stmt::CopyAsync {
            to: window.panels.address(builder, base, &row, &column),
            from: from.with(place, &0.into()).address(builder, source.element_bytes),
            valid: Value::Apply(Func::And, vec![inside, is_there.clone()]).expr(builder),
        };
        let note = meaning.with(place, &0.into()).note(builder, source.element_bytes);
        let body = [self.bind(&data), builder.unrolled(&[panel], vec![note, copy])].concat();
        only_if(builder.all_hold(&[-spare]), builder.unrolled(&[turn], body))
    }
}
