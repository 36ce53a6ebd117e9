//! Faults in thread programs: each kind changes one statement, as a bug of the emitter might.

use superopt_ir::scalar::Func;
use superopt_ir::thread::{Expr, Kernel, Stmt, Ty, WgmmaLeft};

/// What a statement becomes, if the kind applies to it.
pub type Change = fn(&Kernel, &Stmt) -> Option<Stmt>;

pub const KINDS: [(&str, Change); 24] = [
    ("off-by-one guard", loosen_guard),
    ("off-by-one loop bound", shorten_loop),
    ("late start of a loop", delay_loop),
    ("wrong tile", wrong_tile),
    ("dropped guard", drop_guard),
    ("shifted address", shift_address),
    ("wrong stride", double_stride),
    ("wrong thread digit", wrong_digit),
    ("wrong swizzle", drop_swizzle),
    ("wrong box", move_box),
    ("wrong fragment", wrong_fragment),
    ("missing barrier", |_, stmt| removed(matches!(stmt, Stmt::Barrier { .. } | Stmt::ClusterWait))),
    ("missing warp barrier", |_, stmt| removed(matches!(stmt, Stmt::SyncWarp))),
    ("missing wait for a stage", |_, stmt| removed(matches!(stmt, Stmt::MbarrierWait { .. }))),
    ("missing wait for a product or store", wait_less),
    ("wrong phase", wrong_phase),
    ("wrong count of arrivals or bytes", wrong_count),
    ("missing fence", |_, stmt| removed(matches!(stmt, Stmt::AsyncFence | Stmt::WgmmaFence))),
    ("missing wait for the previous kernel", |_, stmt| removed(matches!(stmt, Stmt::WaitForPrevious))),
    ("wrong identity", wrong_identity),
    ("missing rescale", drop_rescale),
    ("wrong shuffle", wrong_shuffle),
    ("wrong register", wrong_register),
    ("wrong tap", wrong_tap),
];

pub fn removed(applies: bool) -> Option<Stmt> {
    applies.then(|| Stmt::Comment(String::new()))
}

pub fn plus(kernel: &Kernel, expr: &Expr, amount: i32) -> Expr {
    let amount = if kernel.type_of(expr) == Ty::I64 { Expr::I64(amount.into()) } else { Expr::I32(amount) };
    Expr::Apply(Func::Add, vec![expr.clone(), amount])
}

/// The statement with the first subexpression that `change` has an answer for replaced.
pub fn first_changed(stmt: &Stmt, change: impl Fn(&Expr) -> Option<Expr>) -> Option<Stmt> {
    let (mut stmt, mut is_changed) = (stmt.clone(), false);
    for operand in stmt.operands_mut() {
        operand.change(&mut |expr| {
            if let Some(new) = change(expr).filter(|_| !is_changed) {
                (*expr, is_changed) = (new, true);
            }
        });
    }
    is_changed.then_some(stmt)
}

fn is_access(stmt: &Stmt) -> bool {
    use Stmt::*;
    matches!(
        stmt,
        Load { .. } | Store { .. } | LoadMatrix { .. } | StoreMatrix { .. } | CopyAsync { .. } | Wgmma { .. }
    )
}

fn loosen_guard(kernel: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    first_changed(stmt, |expr| match expr {
        Expr::Apply(Func::Le, sides) if kernel.type_of(&sides[1]) != Ty::F32 => {
            Some(Expr::Apply(Func::Le, vec![sides[0].clone(), plus(kernel, &sides[1], 1)]))
        }
        _ => None,
    })
}

fn shorten_loop(kernel: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let mut stmt = matches!(stmt, Stmt::For { .. }).then(|| stmt.clone())?;
    let end = stmt.operands_mut().pop()?;
    *end = plus(kernel, end, -1);
    Some(stmt)
}

fn delay_loop(kernel: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let mut stmt = matches!(stmt, Stmt::For { .. }).then(|| stmt.clone())?;
    let start = stmt.operands_mut().into_iter().next()?;
    *start = plus(kernel, start, 1);
    Some(stmt)
}

fn wrong_tile(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    first_changed(matches!(stmt, Stmt::Let(..)).then_some(stmt)?, |expr| {
        matches!(expr, Expr::Block).then(|| Expr::Quotient(expr.clone().into(), 2))
    })
}

fn drop_guard(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let Stmt::If { condition: Expr::Apply(Func::Le | Func::And, _), then, .. } = stmt else { return None };
    Some(Stmt::If { condition: Expr::Bool(true), then: then.clone(), otherwise: Vec::new() })
}

pub fn shift_address(kernel: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let bytes = if let Stmt::Load { bytes, .. } | Stmt::Store { bytes, .. } = stmt { *bytes } else { 16 };
    let mut stmt = is_access(stmt).then(|| stmt.clone())?;
    let address = stmt.operands_mut().into_iter().next()?;
    *address = plus(kernel, address, bytes as i32);
    Some(stmt)
}

fn double_stride(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    first_changed(is_access(stmt).then_some(stmt)?, |expr| match expr {
        Expr::Apply(Func::Mul, factors) => {
            let Expr::I32(stride) = factors[1] else { return None };
            Some(Expr::Apply(Func::Mul, vec![factors[0].clone(), Expr::I32(stride.checked_mul(2)?)]))
        }
        _ => None,
    })
}

/// The notes use the same variable, so they are wrong in the same way.
fn wrong_digit(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    first_changed(matches!(stmt, Stmt::Let(..)).then_some(stmt)?, |expr| {
        matches!(expr, Expr::Thread | Expr::Warp).then(|| Expr::Quotient(expr.clone().into(), 2))
    })
}

fn drop_swizzle(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    first_changed(is_access(stmt).then_some(stmt)?, |expr| match expr {
        Expr::Xor(chunk, key) => Some(Expr::Xor(chunk.clone(), Expr::Quotient(key.clone(), 2).into())),
        _ => None,
    })
}

fn move_box(kernel: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let mut stmt = matches!(stmt, Stmt::TmaLoad { .. } | Stmt::TmaStore { .. }).then(|| stmt.clone())?;
    let column = stmt.operands_mut().into_iter().next()?;
    *column = plus(kernel, column, 16);
    Some(stmt)
}

fn wrong_fragment(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let mut stmt = (is_access(stmt) || matches!(stmt, Stmt::Mma { .. })).then(|| stmt.clone())?;
    match &mut stmt {
        Stmt::Mma { right, .. } => right.swap(0, 1),
        Stmt::LoadMatrix { transposed, .. } => *transposed ^= true,
        Stmt::Wgmma { left: WgmmaLeft::Shared(matrix), .. } | Stmt::Wgmma { right: matrix, .. } => {
            matrix.transposed ^= true
        }
        _ => return None,
    }
    Some(stmt)
}

fn wait_less(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    match stmt {
        Stmt::WgmmaWait(running) => Some(Stmt::WgmmaWait(running + 1)),
        Stmt::TmaStoreWait(reading) => Some(Stmt::TmaStoreWait(reading + 1)),
        _ => None,
    }
}

fn wrong_phase(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    match stmt {
        Stmt::MbarrierWait { barrier, parity } => Some(Stmt::MbarrierWait {
            barrier: barrier.clone(),
            parity: Expr::Xor(parity.clone().into(), Expr::I32(1).into()),
        }),
        _ => removed(matches!(stmt, Stmt::Assign(_, Expr::Xor(..)))),
    }
}

fn wrong_count(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    match stmt {
        Stmt::MbarrierInit { barrier, arrivals: arrivals @ 2.. } => {
            Some(Stmt::MbarrierInit { barrier: barrier.clone(), arrivals: arrivals - 1 })
        }
        Stmt::MbarrierArrive { barrier, expect_bytes: bytes @ 2.. } => {
            Some(Stmt::MbarrierArrive { barrier: barrier.clone(), expect_bytes: bytes / 2 })
        }
        _ => None,
    }
}

/// A total starts from the wrong value, or a ragged edge is filled with it.
fn wrong_identity(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let other = |expr: &Expr| match *expr {
        Expr::F32(bits) if f32::from_bits(bits).is_infinite() => Some(Expr::float(0.0)),
        Expr::F32(0) => Some(Expr::float(1.0)),
        _ => None,
    };
    match stmt {
        Stmt::Declare(array, Some(value)) => Some(Stmt::Declare(*array, Some(other(value)?))),
        Stmt::Set(..) => first_changed(stmt, |expr| {
            let Expr::Apply(Func::Select, arms) = expr else { return None };
            Some(Expr::Apply(Func::Select, vec![arms[0].clone(), arms[1].clone(), other(&arms[2])?]))
        }),
        _ => None,
    }
}

fn drop_rescale(kernel: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let Stmt::Set(_, Expr::Apply(Func::Mul, factors)) = stmt else { return None };
    removed(matches!(&factors[1], Expr::Element(array, _) if kernel.var(*array).name == "correction"))
}

pub fn wrong_shuffle(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let Stmt::ShuffleXor { into, value, mask } = stmt else { return None };
    Some(Stmt::ShuffleXor { into: *into, value: value.clone(), mask: mask * 2 % 31 })
}

/// A value comes from the next register of its array.
fn wrong_register(kernel: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    first_changed(matches!(stmt, Stmt::Set(..)).then_some(stmt)?, |expr| {
        let Expr::Element(array, index) = expr else { return None };
        let len = kernel.var(*array).len.filter(|&len| len > 1)?;
        Some(Expr::Element(*array, Expr::Remainder(plus(kernel, index, 1).into(), len.into()).into()))
    })
}

/// A window takes the registers of its halo from the other end.
fn wrong_tap(kernel: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    first_changed(matches!(stmt, Stmt::Set(..)).then_some(stmt)?, |expr| {
        let mut noted = matches!(expr, Expr::Noted(..)).then(|| expr.clone())?;
        noted.change(&mut |part| {
            if let Expr::Element(array, index) = part {
                let last = kernel.var(*array).len.unwrap_or(1) as i32 - 1;
                **index = Expr::Apply(Func::Sub, vec![Expr::I32(last), (**index).clone()]);
            }
        });
        (noted != *expr).then_some(noted)
    })
}
