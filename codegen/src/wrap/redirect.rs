//! Spares an update its kernel: the kernel that computes a single new row stores it where its index says.

use super::kernels::{Builder, apply, int, is_inside, only_if};
use std::sync::Arc;
use superopt_ir::launch::{Buffer, Launch};
use superopt_ir::program::Tensor;
use superopt_ir::scalar::Func::{Add, Mul};
use superopt_ir::thread::{Address, Expr, Kernel, Parameter, Space, Stmt, Ty};
use superopt_ir::thread_walk::statements;

fn row_bytes(target: &Tensor, axis: usize) -> u64 {
    target.shape[axis + 1..].iter().product::<u64>() * target.dtype.bytes()
}

/// Whether the kernel writes this parameter only by stores that each lie within one row of `target`.
pub(super) fn can_redirect(kernel: &Kernel, parameter: usize, target: &Tensor, axis: usize) -> bool {
    let stays_in_a_row = |stmt: &Stmt| match stmt {
        Stmt::Store { to, bytes, .. } if to.space == Space::Global(parameter as u32) => {
            row_bytes(target, axis).is_multiple_of((*bytes).into())
        }
        _ => true,
    };
    target.elements() > 0
        && kernel.maps.iter().all(|map| map.buffer as usize != parameter)
        && statements(&kernel.body).all(stays_in_a_row)
}

/// Makes the stores to `parameter`, which is bound to all of `target`, go to the row that `index` holds.
pub(super) fn redirect(
    launch: &mut Launch,
    parameter: usize,
    (target, axis): (&Tensor, usize),
    index: (&Tensor, Buffer),
) {
    let old = launch.kernel.clone();
    let kernel = Arc::make_mut(&mut launch.kernel);
    if !launch.buffers.contains(&index.1) {
        launch.buffers.push(index.1);
        kernel.buffers.push(Parameter { name: "row".into(), written: false, constant: false });
    }
    let mut builder = Builder { buffers: launch.buffers.clone(), vars: kernel.vars.clone() };
    let mut fetch = Vec::new();
    let place = builder.integer(&mut fetch, (index.1, index.0.dtype), int(0));
    let (extent, row_bytes) = (target.shape[axis], row_bytes(target, axis));
    kernel.replace_statements(|stmt| match stmt {
        Stmt::WaitForPrevious => vec![stmt, fetch[1].clone()],
        Stmt::Store { to: Address { space, offset }, from, bytes } if space == Space::Global(parameter as u32) => {
            let offset = if old.type_of(&offset) == Ty::I64 { offset } else { Expr::Resize(Ty::I64, offset.into()) };
            let [before, within] =
                [Expr::Quotient, Expr::Remainder].map(|by| by(offset.clone().into(), row_bytes as i64));
            let row = apply(Add, apply(Mul, before, int(extent)), place.clone());
            let to = Address { space, offset: apply(Add, apply(Mul, row, int(row_bytes)), within) };
            vec![only_if(is_inside(&place, extent), vec![Stmt::Store { to, from, bytes }])]
        }
        _ => vec![stmt],
    });
    fetch.truncate(if kernel.dependent { 1 } else { 2 });
    kernel.body.splice(0..0, fetch);
    kernel.vars = builder.vars;
}
