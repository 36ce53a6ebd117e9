//! Loops along an axis. Masks narrow the loop, and the steps that no mask cuts run a copy of the body without them.

use super::bound::Bound;
use super::builder::{Builder, Role, apply, int};
use super::ring::Feed;
use super::scope::{Emitter, Scope};
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::masks::Limit;
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Expr, Stmt};
use superopt_ir::tile::Pass;

/// The steps from the greatest of `lower` up to, but excluding, the least of `upper`.
#[derive(Clone, Debug, Default, PartialEq)]
struct Steps {
    lower: Vec<Index>,
    upper: Vec<Index>,
}

/// A loop's step and bounds.
#[derive(Clone, Debug)]
pub struct Range {
    pub step: Axis,
    pub from: Expr,
    pub to: Expr,
    /// If data decides the bounds: those of the steps that are worth requesting before it is known.
    pub foreseen: Option<[Expr; 2]>,
}

impl Range {
    pub fn around(&self, builder: &Builder, body: Vec<Stmt>) -> Stmt {
        let (from, to) = (self.from.clone(), self.to.clone());
        Stmt::For { var: builder.var_of(self.step), from, to, step: 1, unroll: false, body }
    }
}

impl Steps {
    /// Keeps the steps at which `condition` holds in every thread and register (`everywhere`), or in some.
    /// Returns whether the condition has a form for which that can be told.
    fn restrict(&mut self, builder: &Builder, step: Axis, condition: &Index, everywhere: bool) -> bool {
        self.restrict_by(&|axis| builder.role(axis) == Role::Uniform, step, condition, everywhere)
    }

    /// The bounds mention only axes that are `known`.
    fn restrict_by(&mut self, known: &dyn Fn(Axis) -> bool, step: Axis, condition: &Index, everywhere: bool) -> bool {
        let Some(slope) = condition.stride(step).filter(|&slope| slope != 0) else { return false };
        let mut uniform = Index::from(condition.constant());
        for (atom, coefficient) in condition.parts().iter().filter(|(atom, _)| *atom != Atom::Axis(step)) {
            let part = Index::from(atom.clone()) * *coefficient;
            let mut varies = false;
            part.walk(&mut |atom| varies |= matches!(atom, Atom::Axis(axis) if !known(*axis)));
            let (low, high) = part.range();
            uniform = uniform + if varies { Index::from(if everywhere { low } else { high }) } else { part };
        }
        let bound = if slope > 0 { -uniform.floor_div(slope) } else { uniform.floor_div(-slope) + 1 };
        let (low, high) = bound.range();
        if low <= i32::MIN.into() || high >= i32::MAX.into() {
            return false;
        }
        if slope > 0 && high > 0 {
            self.lower.push(bound);
        } else if slope < 0 && low < step.extent as i64 {
            self.upper.push(bound);
        }
        true
    }
}

impl Emitter<'_, '_> {
    /// A mask as an index over emission's own axes, unless it needs a loop that is not open.
    fn place_mask(&mut self, axis: Axis, mask: &Index) -> Option<Index> {
        let axes = self.fusion().terms.free_in(std::slice::from_ref(mask));
        let is_open = |a: &Axis| self.context.scopes.iter().any(|s| s.along.is_some_and(|(along, _)| along == *a));
        // Outside a view, a dot's columns and its contracted axis share their lanes, which would cancel.
        let dot = self.context.dots.iter().find(|dot| dot.contracted == axis && mask.mentions(dot.columns));
        let view = dot.map(|dot| dot.columns);
        axes.iter().filter(|&&axis| self.is_looped(axis)).all(is_open).then(|| self.place(mask, view))
    }

    /// The steps that data leaves to the pass whose loop is the innermost.
    fn limited(&mut self, (axis, step): (Axis, Axis), limits: &[Limit]) -> Steps {
        let mut steps = Steps::default();
        for limit in limits {
            if let Some(index) = self.place_mask(axis, &limit.index)
                && let Some(margin) = self.margin(limit)
            {
                let mut condition = index + margin;
                if !limit.index.mentions(axis) {
                    condition = (condition + 1) * step.extent as i64 - step - 1;
                }
                steps.restrict_by(&|axis| self.is_settled(axis), step, &condition, false);
            }
        }
        for end in steps.lower.iter_mut().chain(&mut steps.upper) {
            *end = self.loop_end(end, step.extent);
        }
        steps
    }

    /// Runs `body` for each tile along `axis` that can add to `pass`, or for all if there is none, and gives the
    /// loop's range. With `peel`, ragged and masked tiles get loops of their own.
    pub fn each_step(
        &mut self,
        axis: Axis,
        pass: Option<&Pass>,
        peel: bool,
        body: &mut dyn FnMut(&mut Self, &Range),
    ) -> Range {
        let name = format!("{}_step", self.context.axis_name(axis));
        let step = self.builder.axis(&name, self.layout(axis).steps(), Role::Uniform);
        self.context.scopes.push(Scope { along: Some((axis, step)), ..Scope::default() });
        let mut conditions = self.inside(&[axis], None);
        for mask in pass.iter().flat_map(|pass| &pass.masks) {
            conditions.extend(self.place_mask(axis, mask));
        }
        let limited = self.limited((axis, step), pass.map_or(&[], |pass| &pass.limits));
        self.context.scopes.pop();

        let (mut visited, mut interior) = (Steps::default(), Steps::default());
        // An edge that falls between tiles cuts none of those that are visited.
        let is_clean = |condition: &Index| {
            let [mut some, mut all] = [Steps::default(), Steps::default()];
            some.restrict(self.builder, step, condition, false)
                && all.restrict(self.builder, step, condition, true)
                && some == all
        };
        let clean: Vec<Index> = conditions.iter().filter(|condition| is_clean(condition)).cloned().collect();
        conditions.retain(|condition| {
            visited.restrict(self.builder, step, condition, false)
                && peel
                && step.extent > 2
                && !clean.contains(condition)
                && interior.restrict(self.builder, step, condition, true)
        });
        let (from, to) = (Bound::step(0).above(&visited.lower), Bound::step(step.extent).below(&visited.upper));
        let foreseen = (limited != Steps::default()).then(|| {
            let next = apply(Func::Add, [from.expr(self.builder), int(limited.lower.is_empty().into())]);
            [from.expr(self.builder), apply(Func::Min, [next, to.expr(self.builder)])]
        });
        let (from, to) = (from.above(&limited.lower), to.below(&limited.upper));
        let range = Range { step, from: from.expr(self.builder), to: to.expr(self.builder), foreseen };

        let mut copies = Vec::new();
        let mut start = from;
        if !interior.lower.is_empty() {
            let end = start.clone().above(&interior.lower).min(to.clone());
            copies.push((std::mem::replace(&mut start, end.clone()), end, Vec::new()));
        }
        if interior.upper.is_empty() {
            copies.push((start, to, conditions));
        } else {
            let end = to.clone().below(&interior.upper).max(start.clone());
            copies.extend([(start, end.clone(), conditions), (end, to, Vec::new())]);
        }
        let mut feeds = Vec::new();
        for (from, to, assumed) in copies {
            let assumed = [assumed, clean.clone()].concat();
            self.context.scopes.push(Scope { along: Some((axis, step)), assumed, ..Scope::default() });
            body(self, &range);
            let scope = self.context.scopes.pop().expect("pushed above");
            feeds = scope.feeds;
            let [from, to] = [from, to].map(|bound| bound.expr(self.builder));
            self.emit([Range { step, from, to, foreseen: None }.around(self.builder, scope.body)]);
        }
        self.scope().feeds.push(Feed::Loop(range.clone(), feeds));
        range
    }
}
