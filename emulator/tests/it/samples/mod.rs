//! Kernels written by hand, which between them use every statement, and ways to break them.

pub mod build;
pub mod expressions;
mod products;

pub use products::{Left, Product, mma_product, wgmma_product};

use build::*;
use std::sync::Arc;
use superopt_ir::dtype::DType;
use superopt_ir::launch::Plan;
use superopt_ir::scalar::Func;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Address, Kernel, Space, Stmt, Ty};

/// The sums of f32 rows. Two blocks of two warps share each, in a dependent launch.
pub fn cluster_sums(rows: i32, columns: i32) -> Plan {
    let (x, y) = (tensor("x", &[rows, columns], DType::F32), tensor("y", &[rows], DType::F32));
    let mut b = Builder::new(vec![x], y, 2 * rows, 64, 16);
    (b.kernel.cluster, b.kernel.dependent) = (2, true);
    let (row, rank) = (BLOCK / 2, BLOCK % 2);
    b.push(Stmt::ClusterArrive { release: false });
    b.push(Stmt::LaunchDependents);
    b.push(Stmt::Prefetch(global(0, row * (4 * columns))));
    b.push(Stmt::WaitForPrevious);
    let sum = b.bind("sum", 0.0);
    b.repeat("column", rank * 64 + THREAD, columns, 128, |b, column| {
        let value = b.load(Ty::F32, global(0, (row * columns + column) * 4), 4);
        b.push(Stmt::Assign(sum, expr(value + E::from(sum))));
    });
    for mask in [16, 8, 4, 2, 1] {
        let other = b.var("other", Ty::F32, None);
        b.push(Stmt::ShuffleXor { into: other, value: expr(sum), mask });
        b.push(Stmt::Assign(sum, expr(apply(Func::Add, sum, other))));
    }
    b.push(Stmt::ClusterWait);
    let inbox = Address { space: Space::Peer(expr(0)), offset: expr(rank * 8 + WARP * 4) };
    b.when((THREAD % 32).is(0), |b| b.store(inbox, sum));
    b.push(Stmt::ClusterArrive { release: true });
    b.push(Stmt::ClusterWait);
    b.when(rank.is(0) & THREAD.is(0), |b| {
        let parts = [0, 4, 8, 12].map(|offset| b.load(Ty::F32, shared(offset), 4));
        b.store(global(1, row * 4), parts[0] + parts[1] + parts[2] + parts[3]);
    });
    b.finish(Arch::Sm90a)
}

/// Each block reverses 64 f32s through shared memory.
pub fn reversal(blocks: i32) -> Plan {
    let [x, y] = ["x", "y"].map(|name| tensor(name, &[blocks, 64], DType::F32));
    let mut b = Builder::new(vec![x], y, blocks, 64, 256);
    b.push(Stmt::Comment("Through shared memory.".into()));
    let value = b.load(Ty::F32, global(0, BLOCK * 256 + THREAD * 4), 4);
    b.store(shared(THREAD * 4), value);
    b.barrier();
    let value = b.load(Ty::F32, shared(THREAD * -4 + 252), 4);
    b.store(global(1, BLOCK * 256 + THREAD * 4), value);
    b.finish(Arch::Sm80)
}

pub fn with_kernel(mut plan: Plan, change: impl FnOnce(&mut Kernel)) -> Plan {
    change(Arc::make_mut(&mut plan.launches[0].kernel));
    plan
}

/// The plan with a change to statement number `nth` of those of this variant.
pub fn changed(plan: Plan, variant: &str, nth: usize, mut change: impl FnMut(&mut Stmt)) -> Plan {
    let mut seen = 0;
    let plan = with_kernel(plan, |kernel| {
        kernel.change_statements(|stmt| {
            if format!("{stmt:?}").split([' ', '(']).next() == Some(variant) {
                if seen == nth {
                    change(stmt);
                }
                seen += 1;
            }
        })
    });
    assert!(seen > nth, "there are only {seen} of {variant}");
    plan
}

pub fn without(plan: Plan, variant: &str, nth: usize) -> Plan {
    changed(plan, variant, nth, |stmt| *stmt = Stmt::Comment(String::new()))
}

/// The plan with a change to one of `Stmt::operands_mut`.
pub fn with_operand(plan: Plan, variant: &str, nth: usize, operand: usize, change: impl Fn(E) -> E) -> Plan {
    changed(plan, variant, nth, |stmt| {
        let operand = stmt.operands_mut().swap_remove(operand);
        *operand = expr(change(operand.clone().into()));
    })
}
