//! A thread walks one line of a scan.

use super::{Builder, Scope, apply, constant, register, repeat};
use superopt_ir::index::Index;
use superopt_ir::program::Definition;
use superopt_ir::scalar::Func;
use superopt_ir::scan::Scan;
use superopt_ir::thread::{Expr, Stmt, Ty, VarId};

fn values(state: &[VarId]) -> Vec<Expr> {
    state.iter().copied().map(Expr::Var).collect()
}

impl Builder<'_> {
    /// A line of n values is taken in runs of about √n, as a reduction is. Without rounding the runs have another length.
    pub(super) fn scan_line(&mut self, scope: &Scope, definition: &Definition, scan: &Scan) -> Vec<Stmt> {
        let (result, kind, extent) =
            (self.tensor(definition.tensor), self.terms.kind(definition.body), scan.binder.extent);
        let run = extent.isqrt().clamp(4, 1 << 20) + u64::from(self.widens());
        let identity = scan.combine.identity(kind);
        let [start, step] = ["start", "step"].map(|name| self.var(name, Ty::I64, None));
        let [total, partial] = ["total", "partial"]
            .map(|name| Vec::from_iter(identity.iter().map(|_| self.var(name, register(kind), None))));
        let empty = |state: &[VarId]| {
            Vec::from_iter(state.iter().zip(&identity).map(|(&var, &own)| Stmt::Let(var, constant(own))))
        };
        let combined = |state: &[VarId], later: &[Expr]| {
            scan.combine.apply(&values(state), later, |func, args| Expr::Apply(func, args.to_vec()))
        };
        let merge = |state: &[VarId], later: &[Expr]| {
            Vec::from_iter(state.iter().zip(combined(state, later)).rev().map(|(&var, value)| Stmt::Assign(var, value)))
        };

        let mut inner = Scope { axes: scope.axes.clone(), ..Scope::default() };
        inner.axes.insert(scan.binder, Expr::Var(step));
        let position = inner.index(&scan.position(scan.binder));
        inner
            .axes
            .extend([Some(scan.binder), scan.at.as_axis()].into_iter().flatten().map(|axis| (axis, position.clone())));
        let elements = Vec::from_iter(scan.elements.iter().map(|&element| self.evaluate(&mut inner, element)));
        let offset = Index::flatten(&Vec::from_iter(definition.axes.iter().map(|&axis| axis.into())), &result.shape);
        let value = combined(&total, &values(&partial)).swap_remove(identity.len() - 1);
        let mut steps = [merge(&partial, &elements), self.store(result.dtype, inner.index(&offset), value)];
        steps.rotate_left(usize::from(scan.exclusive));
        inner.body.extend(steps.concat());

        let to = apply(Func::Min, apply(Func::Add, Expr::Var(start), Expr::I64(run as i64)), Expr::I64(extent as i64));
        let one_run = [
            empty(&partial),
            vec![repeat(step, Expr::Var(start), to, 1, inner.body)],
            merge(&total, &values(&partial)),
        ];
        [empty(&total), vec![repeat(start, Expr::I64(0), Expr::I64(extent as i64), run, one_run.concat())]].concat()
    }
}
