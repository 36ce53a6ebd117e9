//! Kernels that apply every function to every type that it takes.

use super::build::*;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::launch::Plan;
use superopt_ir::scalar::Func::*;
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::target::Arch;
use superopt_ir::thread::{Approx, Expr, Ty};

pub type Exact = Box<dyn Fn(Scalar, Scalar) -> Scalar>;

fn functions(ty: Ty) -> Vec<Func> {
    let own: &[Func] = match ty {
        Ty::F32 => &[Recip, Exp, Log, Log1p, Sqrt, Rsqrt, Tanh, Erf, Sin, Cos, Floor, Rint, Fit(DType::F16), Div],
        Ty::Bool => &[Not, And, Or],
        _ => &[Not, And, Or, Shl, Shr],
    };
    let numeric: &[Func] = if ty == Ty::Bool { &[] } else { &[Neg, Abs, Pow, FloorDiv, Mod] };
    [own, numeric, &[Eq, Lt, Le, Add, Sub, Mul, Max, Min], &DType::ALL.map(Cast)].concat()
}

/// Expressions of `a` and `b`, each with its meaning.
fn expressions(ty: Ty, a: &Expr, b: &Expr) -> Vec<(Expr, Exact)> {
    let mut all: Vec<(Expr, Exact)> = Vec::new();
    for func in functions(ty) {
        let operands = [a.clone(), b.clone()][..func.arity()].to_vec();
        all.push((Expr::Apply(func, operands), Box::new(move |a, b| func.apply(&[a, b][..func.arity()]))));
    }
    let select = Expr::Apply(Select, vec![Expr::Apply(Lt, vec![a.clone(), b.clone()]), a.clone(), b.clone()]);
    all.push((select, Box::new(|a, b| Select.apply(&[Lt.apply(&[a, b]), a, b]))));
    if ty == Ty::F32 {
        let exact = [f64::exp2, f64::recip, |a: f64| a.sqrt().recip()];
        for (approx, exact) in [Approx::Exp2, Approx::Recip, Approx::Rsqrt].into_iter().zip(exact) {
            all.push((Expr::Approx(approx, a.clone().into()), Box::new(move |a, _| Scalar::real(exact(a.to_f64())))));
        }
    } else {
        all.push((
            Expr::Xor(a.clone().into(), b.clone().into()),
            Box::new(|a, b| Scalar::Int(a.to_i64() ^ b.to_i64())),
        ));
    }
    for dtype in DType::ALL.into_iter().filter(|dtype| dtype.kind() == Kind::Real && ty == Ty::F32) {
        let back = Expr::Apply(FromBits(dtype), vec![Expr::Apply(Bits(dtype), vec![a.clone()])]);
        all.push((back, Box::new(move |a, _| a.cast(dtype))));
    }
    if matches!(ty, Ty::I32 | Ty::I64) {
        let positive = || Expr::Apply(Max, vec![a.clone(), Expr::Resize(ty, expr(0).into())]).into();
        for by in [3, 4] {
            all.push((Expr::Quotient(positive(), by), Box::new(move |a, _| Scalar::Int(a.to_i64().max(0) / by))));
            all.push((Expr::Remainder(positive(), by), Box::new(move |a, _| Scalar::Int(a.to_i64().max(0) % by))));
        }
    }
    for dtype in DType::ALL.into_iter().filter(|d| Ty::of(d.kind()) == ty && !matches!(d, DType::F32 | DType::I64)) {
        let parts = 4 / dtype.bytes() as usize;
        let word = Expr::Pack(dtype, [a, a, a, b][4 - parts..].iter().copied().cloned().collect());
        for ty in [ty].into_iter().chain(matches!(dtype, DType::I8 | DType::U8).then_some(Ty::F32)) {
            let last = Expr::Unpack { dtype, ty, word: word.clone().into(), part: expr(parts as i32 - 1).into() };
            all.push((last, Box::new(move |_, b| b.cast(dtype))));
        }
    }
    all
}

/// A thread for each pair of eight values. Row i of the output is expression i, an integer or an f32's bits.
pub fn table(ty: Ty) -> (Plan, Vec<(Expr, Exact)>) {
    let dtype = if ty == Ty::F32 { DType::F32 } else { DType::I64 };
    let rows = expressions(ty, &Expr::Thread, &Expr::Thread).len() as i32;
    let mut builder = Builder::new(vec![tensor("x", &[8], dtype)], tensor("y", &[rows, 64], DType::I64), 1, 64, 0);
    let [a, b] = [THREAD / 8, THREAD % 8].map(|index| {
        let bytes = dtype.bytes() as u32;
        let value = expr(builder.load(Ty::of(dtype.kind()), global(0, index * bytes as i32), bytes));
        match ty {
            Ty::Bool => Expr::Apply(Cast(DType::Bool), vec![value]),
            Ty::I32 => Expr::Resize(ty, value.into()),
            _ => value,
        }
    });
    let all = expressions(ty, &a, &b);
    for ((value, _), row) in all.iter().zip(0..) {
        let to = THREAD * 8 + row * 512;
        if builder.kernel.type_of(value) == Ty::F32 {
            builder.store(global(1, to), value.clone());
            builder.store(global(1, to + 4), Expr::Word(0));
        } else {
            builder.store(global(1, to), Expr::Apply(Cast(DType::I64), vec![value.clone()]));
        }
    }
    (builder.finish(Arch::Sm80), all)
}

pub const TYPES: [Ty; 4] = [Ty::Bool, Ty::I32, Ty::I64, Ty::F32];
