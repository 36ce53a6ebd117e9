//! Ends of loops that data decides. Every thread works them out alike, before producers and consumers part.

use super::builder::{Role, apply, int};
use super::phase::{LaidOut, Layout, Partial};
use super::scope::{Context, Emitter};
use super::value::Value;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::rc::Rc;
use superopt_ir::dtype::Kind;
use superopt_ir::family::Tiling;
use superopt_ir::index::{Axis, Index};
use superopt_ir::masks::Limit;
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::Term;
use superopt_ir::thread::{Expr, Stmt, Ty};

/// The most values of a limit's data that a thread looks at.
const MOST_VALUES: u64 = 128;

#[derive(Default)]
pub struct Limits {
    /// What computes them.
    pub body: Vec<Stmt>,
    margins: FxHashMap<Limit, Option<Index>>,
    ends: FxHashMap<(Index, u64), Axis>,
}

fn clamped(value: Expr, [low, high]: [Expr; 2]) -> Expr {
    apply(Func::Min, [apply(Func::Max, [value, low]), high])
}

impl Emitter<'_, '_> {
    /// What to add to the limit's index, so that the sum is at least 0 wherever the limit holds in the block's tile.
    pub fn margin(&mut self, limit: &Limit) -> Option<Index> {
        if !self.shared.limits.margins.contains_key(limit) {
            let margin = self.load_margin(limit);
            self.shared.limits.margins.insert(limit.clone(), margin);
        }
        self.shared.limits.margins[limit].clone()
    }

    /// Whether an axis has one value for all of a cluster and all its tiles, from the start of the kernel.
    pub fn is_settled(&self, axis: Axis) -> bool {
        let shared = &self.shared;
        let is_margin = shared.limits.margins.values().flatten().any(|margin| margin.mentions(axis));
        let is_rank = shared.is_clustered && axis == shared.block.part;
        is_margin || (shared.coordinates.contains(&axis) && !shared.persistent && !is_rank)
    }

    /// A variable that holds `step`, clamped to `0..=steps`. It may mention only settled axes.
    pub fn loop_end(&mut self, step: &Index, steps: u64) -> Index {
        let key = (step.clone(), steps);
        if !self.shared.limits.ends.contains_key(&key) {
            let (unclamped, end) =
                (self.builder.var("step", Ty::I32, Some(1)), self.builder.axis("end", steps + 1, Role::Uniform));
            let value = clamped(Expr::Element(unclamped, int(0).into()), [int(0), int(steps)]);
            // Through a register, so that the data-flow proof has only the clamped values to try.
            self.shared.limits.body.extend([
                Stmt::Declare(unclamped, Some(self.builder.narrow(step))),
                Stmt::Let(self.builder.var_of(end), value),
            ]);
            self.shared.limits.ends.insert(key.clone(), end);
        }
        self.shared.limits.ends[&key].into()
    }

    fn load_margin(&mut self, &Limit { ref index, sign, data }: &Limit) -> Option<Index> {
        let (fusion, shared) = (self.fusion(), &*self.shared);
        let is_narrow = self.narrow_extent(data).is_some();
        let whole = |axis: Axis| {
            let tile = shared.block.tiles.get(&axis).filter(|_| !shared.persistent);
            let (origin, span) = tile.cloned().unwrap_or((0.into(), axis.extent));
            let span = span.min(axis.extent);
            let vector = if is_narrow && span.is_multiple_of(2) { 2 } else { 1 };
            let tiling = Tiling { vector, repeats: span / vector, ..Tiling::single(axis) };
            (axis, Layout { tiling, origin, span, part: None, shift: None })
        };
        let layouts: BTreeMap<Axis, Layout> = self.free(data).iter().copied().map(whole).collect();
        let values = layouts.values().fold(1u64, |values, layout| values.saturating_mul(layout.span));
        let is_on_chip = |term| matches!(fusion.terms[term], Term::Read(own, ..) if shared.homes.contains_key(&own));
        // Outside these, the limit holds nowhere or everywhere.
        let (least, most) = (-index.range().1 - 1, -index.range().0);
        if values > MOST_VALUES
            || most.max(-least) >= 1 << 28
            || fusion.terms.reachable([data]).into_iter().any(is_on_chip)
        {
            return None;
        }

        let phase = Rc::new(crate::tile::of_values(fusion, &[data]));
        let laid_out = LaidOut { phase: phase.clone(), layouts, fixed: Vec::new(), partial: Partial::default() };
        let mut context = Context::new(self.builder, self.shared, laid_out);
        let mut this = Emitter { builder: self.builder, shared: self.shared, context: &mut context };
        let ends = [(sign * least).min(sign * most), (sign * least).max(sign * most)];
        let inside = this.inside(this.free(data), None);
        this.run(&phase.body);
        let each = this.value(data, None).masked(&inside, Scalar::Int(sign * least));
        let (each, widen) = (each.expr(this.builder), if sign > 0 { Func::Max } else { Func::Min });
        let registers = this.register_axes(this.free(data), None);
        let value = if is_narrow {
            let widest = this.declare("limit", Ty::I32, &[], Some(Expr::I32((sign * least) as i32)));
            this.emit_unrolled(
                &registers,
                vec![widest.update(this.builder, widen, Expr::Resize(Ty::I32, each.into()))],
            );
            clamped(Value::Array(widest).expr(this.builder), ends.map(|end| Expr::I32(end as i32)))
        } else {
            let widest = this.keep("limit", Kind::Int, &Value::Const(Scalar::Int(sign * least)));
            this.emit_unrolled(&registers, vec![widest.update(this.builder, widen, each)]);
            Expr::Resize(Ty::I32, clamped(Value::Array(widest).expr(this.builder), ends.map(Expr::I64)).into())
        };
        let value = if sign > 0 { value } else { apply(Func::Neg, [value]) };
        let margin = this.builder.axis("margin", (most - least + 1) as u64, Role::Uniform);
        this.emit([Stmt::Let(this.builder.var_of(margin), apply(Func::Sub, [value, Expr::I32(least as i32)]))]);
        self.shared.limits.body.append(&mut context.scopes[0].body);
        Some(Index::from(margin) + least)
    }
}
