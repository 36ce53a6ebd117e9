//! Faults in what a thread program computes. Each leaves its data flow, and its notes, as they are.

use super::threads::{Change, first_changed, plus, removed};
use superopt_ir::dtype::DType;
use superopt_ir::scalar::Func::{self, *};
use superopt_ir::thread::{Address, Approx, Expr, Field, Kernel, Space, Stmt, Ty};

pub const KINDS: [(&str, Change); 17] = [
    ("wrong operator", |kernel, stmt| {
        of_data(kernel, stmt, |func, args| Some(Expr::Apply(other_operator(func)?, args.to_vec())))
    }),
    ("wrong function", wrong_function),
    ("dropped function", |kernel, stmt| of_data(kernel, stmt, drop_function)),
    ("wrong comparison", wrong_comparison),
    ("swapped operands", |kernel, stmt| of_data(kernel, stmt, swap_operands)),
    ("wrong real constant", wrong_real),
    ("wrong integer constant", wrong_integer),
    ("dropped mask", |kernel, stmt| of_data(kernel, stmt, |func, args| (func == Select).then(|| args[1].clone()))),
    ("dropped operand", |kernel, stmt| {
        of_data(kernel, stmt, |func, args| other_operator(func).map(|_| args[1].clone()))
    }),
    ("repeated operand", |kernel, stmt| of_data(kernel, stmt, repeat_operand)),
    ("dropped update", |_, stmt| removed(matches!(stmt, Stmt::Set(..) | Stmt::Mma { .. } | Stmt::Wgmma { .. }))),
    ("wrong start of a product", wrong_start),
    ("wrong type", wrong_type),
    ("wrong field", wrong_field),
    ("wrong half of a word", wrong_half),
    ("wrong tensor", wrong_tensor),
    ("missing zeros", missing_zeros),
];

fn in_value(stmt: &Stmt, change: impl Fn(&Expr) -> Option<Expr>) -> Option<Stmt> {
    first_changed(matches!(stmt, Stmt::Set(..) | Stmt::Declare(..)).then_some(stmt)?, change)
}

/// Changes a call that is not on indices.
fn of_data(kernel: &Kernel, stmt: &Stmt, change: fn(Func, &[Expr]) -> Option<Expr>) -> Option<Stmt> {
    in_value(stmt, |expr| match expr {
        Expr::Apply(func, args) if matches!(kernel.type_of(expr), Ty::F32 | Ty::I64) => change(*func, args),
        _ => None,
    })
}

fn swapped<T: Copy + PartialEq>(own: T, pairs: &[[T; 2]]) -> Option<T> {
    pairs.iter().find_map(|&[a, b]| if own == a { Some(b) } else { (own == b).then_some(a) })
}

fn other_operator(func: Func) -> Option<Func> {
    swapped(func, &[[Add, Sub], [Mul, Add], [Max, Min], [And, Or], [Shl, Shr], [Div, Mul]])
}

fn wrong_function(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let functions = [[Exp, Tanh], [Sqrt, Rsqrt], [Recip, Rsqrt], [Log, Log1p], [Sin, Cos], [Erf, Tanh], [Floor, Rint]];
    let units = [[Approx::Recip, Approx::Rsqrt], [Approx::Exp2, Approx::Log2]];
    in_value(stmt, |expr| match expr {
        Expr::Apply(func, args) => Some(Expr::Apply(swapped(*func, &functions)?, args.clone())),
        Expr::Approx(unit, operand) => Some(Expr::Approx(swapped(*unit, &units)?, operand.clone())),
        _ => None,
    })
}

fn drop_function(func: Func, args: &[Expr]) -> Option<Expr> {
    (func.arity() == 1 && !matches!(func, Cast(_) | Bits(_) | FromBits(_))).then(|| args[0].clone())
}

fn wrong_comparison(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    in_value(stmt, |expr| match expr {
        Expr::Apply(func, args) => Some(Expr::Apply(swapped(*func, &[[Le, Lt], [Eq, Le]])?, args.clone())),
        _ => None,
    })
}

fn swap_operands(func: Func, args: &[Expr]) -> Option<Expr> {
    let mut args = matches!(func, Sub | Div | Pow | Shl | Shr | Select).then(|| args.to_vec())?;
    args[func.arity() - 2..].reverse();
    Some(Expr::Apply(func, args))
}

fn repeat_operand(func: Func, args: &[Expr]) -> Option<Expr> {
    matches!(func, Add | Mul).then(|| Expr::Apply(func, vec![Expr::Apply(func, args.to_vec()), args[1].clone()]))
}

/// By too little for a test of 16-bit results to see.
fn wrong_real(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    in_value(stmt, |expr| match *expr {
        Expr::F32(bits) if f32::from_bits(bits).is_normal() => Some(Expr::float(f32::from_bits(bits) * 1.001)),
        _ => None,
    })
}

fn wrong_integer(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    in_value(stmt, |expr| if let Expr::I64(value) = expr { Some(Expr::I64(value.wrapping_add(1))) } else { None })
}

/// It overwrites sums that it should add to, or adds to what was never set.
fn wrong_start(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let mut stmt = matches!(stmt, Stmt::Wgmma { .. }).then(|| stmt.clone())?;
    let adds = stmt.operands_mut().pop()?;
    *adds = Expr::Bool(*adds != Expr::Bool(true));
    Some(stmt)
}

fn wrong_type(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let other =
        |own| swapped(own, &[[DType::F16, DType::Bf16], [DType::I8, DType::U8], [DType::F8e4m3, DType::F8e5m2]]);
    if let Stmt::Mma { .. } | Stmt::Wgmma { .. } = stmt {
        let mut stmt = stmt.clone();
        let (Stmt::Mma { dtype, .. } | Stmt::Wgmma { dtype, .. }) = &mut stmt else { return None };
        *dtype = other(*dtype)?;
        return Some(stmt);
    }
    in_value(stmt, |expr| {
        let mut expr =
            matches!(expr, Expr::Pack(..) | Expr::FusedPairs(..) | Expr::Unpack { .. }).then(|| expr.clone())?;
        let (Expr::Pack(dtype, _) | Expr::FusedPairs(dtype, _) | Expr::Unpack { dtype, .. }) = &mut expr else {
            return None;
        };
        *dtype = other(*dtype)?;
        Some(expr)
    })
}

fn wrong_field(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    in_value(stmt, |expr| {
        let Expr::Field { field, word, part } = expr.clone() else { return None };
        let field = if field.shift > 0 {
            Field { shift: field.shift - 1, ..field }
        } else {
            Field { zero: field.zero ^ 1, ..field }
        };
        Some(Expr::Field { field, word, part })
    })
}

fn wrong_half(kernel: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    in_value(stmt, |expr| {
        let Expr::Unpack { dtype, ty, word, part } = expr.clone() else { return None };
        let part = Expr::Remainder(plus(kernel, &part, 1).into(), 2).into();
        (dtype.bytes() <= 2).then_some(Expr::Unpack { dtype, ty, word, part })
    })
}

fn wrong_tensor(kernel: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let mut stmt = matches!(stmt, Stmt::Load { .. } | Stmt::CopyAsync { .. }).then(|| stmt.clone())?;
    let (Stmt::Load { from, .. } | Stmt::CopyAsync { from, .. }) = &mut stmt else { return None };
    let Address { space: Space::Global(buffer), .. } = from else { return None };
    let count = kernel.buffers.len() as u32;
    *buffer = (1..count).map(|step| (*buffer + step) % count).find(|&other| !kernel.buffers[other as usize].written)?;
    Some(stmt)
}

/// What a load leaves beyond an edge is not 0.
fn missing_zeros(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let Stmt::Declare(array, Some(Expr::Word(0))) = stmt else { return None };
    Some(Stmt::Declare(*array, Some(Expr::Word(0x3c00_3c00))))
}
