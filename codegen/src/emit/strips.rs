//! What follows the last product runs a strip of columns at a time, if its values would not fit beside the sums.

use super::builder::Role;
use super::fragments::BOX_COLUMNS;
use super::phase::Layout;
use super::scope::{Emitter, Scope};
use super::value::Value;
use rustc_hash::FxHashMap;
use std::ops::Range;
use superopt_ir::index::{Axis, Index};
use superopt_ir::tile::{Sink, Source, Statement, Tile};

/// A thread has two columns of every eight.
const STRIP_REPEATS: u64 = BOX_COLUMNS / 8;

#[derive(Clone, Copy)]
pub struct Strip {
    pub number: u64,
    pub count: u64,
}

impl Emitter<'_, '_> {
    pub fn run_with_strips(&mut self, body: &[Statement]) {
        let Some((columns, tail)) = self.crowded_tail(body) else { return self.run(body) };
        self.run(&body[..tail.start]);
        self.in_strips(columns, &body[tail.clone()]);
        self.run(&body[tail.end..]);
    }

    /// The columns, and the last pointwise statements, if those have several tiles to hold, or to move both ways.
    fn crowded_tail(&self, body: &[Statement]) -> Option<(Axis, Range<usize>)> {
        let dot = self.context.dots.iter().find(|dot| self.shared.block.tiles.contains_key(&dot.columns))?;
        let is_pointwise = |statement: &Statement| match *statement {
            Statement::Store { store, to: Sink::Global | Sink::Staged } => {
                self.context.phase.stores[store].offset.mentions(dot.columns)
            }
            _ => matches!(statement, Statement::Load { from: Source::Global, .. } | Statement::Compute { .. }),
        };
        let end = body.iter().rposition(is_pointwise)? + 1;
        let start = body[..end].iter().rposition(|statement| !is_pointwise(statement))? + 1;
        let holds_tile = |statement: &&Statement| match **statement {
            Statement::Load { tile, .. } | Statement::Compute { tile, is_kept: true } => {
                [dot.rows, dot.columns].iter().all(|axis| self.free(tile.term).contains(axis))
            }
            _ => false,
        };
        let (held, stores) = (body[start..end].iter().filter(holds_tile), self.context.phase.stores.len());
        let loads = held.clone().any(|statement| matches!(statement, Statement::Load { .. }));
        let repeats = self.layout(dot.columns).tiling.repeats;
        let applies = self.shared.engine.is_asynchronous()
            && repeats > STRIP_REPEATS
            && repeats.is_multiple_of(STRIP_REPEATS)
            && body[end..].iter().all(|statement| matches!(statement, Statement::Release))
            && (held.count() > 1 || (loads && stores > 1));
        applies.then_some((dot.columns, start..end))
    }

    /// Each strip's loads are on their way while the strip before is computed.
    fn in_strips(&mut self, columns: Axis, tail: &[Statement]) {
        let (whole, [repeat, place]) = (self.layout(columns).clone(), self.registers_of(columns));
        let within = self.builder.axis(&format!("{}r", self.context.axis_name(columns)), STRIP_REPEATS, Role::Register);
        self.context.registers.insert(columns, [within, place]);
        let is_load =
            |own: &Statement| matches!(own, Statement::Load { tile, .. } if self.term(tile.term).operands().is_empty());
        let (loads, rest): (Vec<Statement>, Vec<Statement>) = tail.iter().cloned().partition(is_load);
        let count = repeat.extent / STRIP_REPEATS;
        let mut known = Vec::from_iter((0..count).map(|number| {
            let own = Index::from(within) + (number * STRIP_REPEATS) as i64;
            FxHashMap::from_iter(self.scope().known.iter().map(|(&tile, value)| (tile, value.with(repeat, &own))))
        }));
        let mut run = |number: u64, statements: &[Statement]| {
            let mut layout = Layout { span: BOX_COLUMNS, ..whole.clone() };
            layout.origin = layout.origin + (number * BOX_COLUMNS) as i64;
            layout.tiling.repeats = STRIP_REPEATS;
            self.context.layouts.insert(columns, layout);
            self.run_strip(Strip { number, count }, &mut known[number as usize], statements);
        };
        run(0, &loads);
        for number in 0..count {
            if number + 1 < count {
                run(number + 1, &loads);
            }
            run(number, &rest);
        }
    }

    fn run_strip(&mut self, strip: Strip, known: &mut FxHashMap<Tile, Value>, statements: &[Statement]) {
        self.context.scopes.push(Scope { known: std::mem::take(known), strip: Some(strip), ..Scope::default() });
        self.run(statements);
        let scope = self.context.scopes.pop().expect("pushed above");
        *known = scope.known;
        self.emit(scope.body);
    }
}
