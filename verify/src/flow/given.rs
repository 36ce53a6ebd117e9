//! Finds the variables that data decides, but that a whole cluster agrees on and that have few values.
//!
//! Whatever holds for each of their values holds for all data.

use super::affine::affine_by;
use std::ops::RangeInclusive;
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Expr, Kernel, Space, Stmt, Ty, VarId};
use superopt_ir::thread_walk::statements;

pub(super) type Given = (VarId, RangeInclusive<i64>);

struct Agreement<'k> {
    kernel: &'k Kernel,
    /// The cluster's number, and the block's within it.
    block: [Axis; 2],
    /// The value of a variable that follows from those two.
    exact: Vec<Option<Index>>,
    differs: Vec<bool>,
    is_assigned: Vec<bool>,
    /// How many loops and branches that threads disagree on lie around each variable's declaration.
    declared_in: Vec<usize>,
    clamped: Vec<Given>,
}

/// The variables that are set once, outside any loop, to a register clamped between two constants.
pub(super) fn given(kernel: &Kernel) -> Vec<Given> {
    let count = kernel.vars.len();
    let mut agreement = Agreement {
        kernel,
        block: [(0, kernel.blocks / kernel.cluster), (1, kernel.cluster)]
            .map(|(name, n)| Axis { name, extent: n.into() }),
        exact: vec![None; count],
        differs: vec![false; count],
        is_assigned: vec![false; count],
        declared_in: vec![0; count],
        clamped: Vec::new(),
    };
    let mut lets = vec![0; count];
    for stmt in statements(&kernel.body) {
        match stmt {
            Stmt::Assign(var, _) => agreement.is_assigned[var.0 as usize] = true,
            Stmt::Let(var, _) | Stmt::For { var, .. } => lets[var.0 as usize] += 1,
            _ => {}
        }
    }
    loop {
        let before = agreement.differs.clone();
        agreement.clamped.clear();
        agreement.body(&kernel.body, 0, false);
        if agreement.clamped.is_empty() || agreement.differs == before {
            let Agreement { mut clamped, differs, is_assigned, .. } = agreement;
            clamped
                .retain(|&(VarId(at), _)| lets[at as usize] == 1 && !differs[at as usize] && !is_assigned[at as usize]);
            return clamped;
        }
    }
}

fn clamp_of(value: &Expr) -> Option<RangeInclusive<i64>> {
    if let Expr::Apply(Func::Min, outer) = value
        && let [Expr::Apply(Func::Max, inner), Expr::I32(high)] = &outer[..]
        && let [Expr::Element(..), Expr::I32(low)] = &inner[..]
    {
        return Some(i64::from(*low.min(high))..=i64::from(*high));
    }
    None
}

impl Agreement<'_> {
    fn index(&self, expr: &Expr) -> Option<Index> {
        match expr {
            Expr::Block => Some(Index::from(self.block[0]) * self.kernel.cluster.into() + self.block[1]),
            Expr::Var(var) => self.exact[var.0 as usize].clone(),
            _ => affine_by(expr, |operand| self.index(operand)),
        }
    }

    fn varies(&self, expr: &Expr) -> bool {
        match expr {
            _ if let Some(index) = self.index(expr) => index.mentions(self.block[1]),
            _ if self.kernel.type_of(expr) == Ty::F32 => true,
            Expr::Thread | Expr::Warp | Expr::Block => true,
            Expr::Var(var) => self.differs[var.0 as usize],
            Expr::Element(array, at) => self.differs[array.0 as usize] || self.varies(at),
            _ => expr.operands().any(|operand| self.varies(operand)),
        }
    }

    /// `within` counts the loops and branches around the body that threads disagree on.
    fn body(&mut self, body: &[Stmt], within: usize, in_loop: bool) {
        for stmt in body {
            let (var, varies) = match stmt {
                Stmt::Let(var, value) => {
                    self.exact[var.0 as usize] = self.index(value).filter(|_| !self.is_assigned[var.0 as usize]);
                    self.clamped.extend(clamp_of(value).filter(|_| !in_loop).map(|range| (*var, range)));
                    self.declared_in[var.0 as usize] = within;
                    (var, self.varies(value))
                }
                Stmt::Declare(array, value) => {
                    self.declared_in[array.0 as usize] = within;
                    (array, value.as_ref().is_some_and(|value| self.varies(value)))
                }
                Stmt::Assign(var, value) => (var, self.varies(value)),
                Stmt::Set(into, value) => (&into.array, self.varies(&into.index) || self.varies(value)),
                Stmt::Load { into, from, .. } => {
                    let is_stable =
                        matches!(from.space, Space::Global(at) if !self.kernel.buffers[at as usize].written);
                    (&into.array, !is_stable || self.varies(&into.index) || self.varies(&from.offset))
                }
                Stmt::LoadMatrix { into, .. } => (&into.array, true),
                Stmt::ShuffleXor { into, .. } => (into, true),
                Stmt::For { var, from, to, body, .. } => {
                    let varies = self.varies(from) || self.varies(to);
                    self.exact[var.0 as usize] = None;
                    self.differs[var.0 as usize] |= varies;
                    self.body(body, within + usize::from(varies), true);
                    continue;
                }
                Stmt::If { condition, then, otherwise } => {
                    let within = within + usize::from(self.varies(condition));
                    [then, otherwise].into_iter().for_each(|body| self.body(body, within, in_loop));
                    continue;
                }
                _ => continue,
            };
            self.differs[var.0 as usize] |= varies || within > self.declared_in[var.0 as usize];
        }
    }
}
