//! Conversions and elementwise operators.

use super::builder::Builder;
use crate::op::{Binary, Unary};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::{TensorId, TermId};

/// The weight of the cubic term in GELU's tanh approximation.
const GELU_CUBIC: f64 = 0.044715;

impl Builder {
    /// `x` as values of `dtype`. Widening within a kind changes nothing.
    pub fn cast(&mut self, x: TensorId, dtype: DType) -> TensorId {
        let may_be_wide = self.is_real(x) && self.uniform(x).is_some() && self.exact;
        if self.kind(x) == dtype.kind() && dtype.holds(self.dtype(x)) && !may_be_wide {
            return x;
        }
        self.zip("cast", dtype.kind(), [x], |b, [x]| b.map(Func::Cast(dtype), &[x]))
    }

    /// `x` as an operand of arithmetic in `dtype`. As in PyTorch, a number is not rounded to a 16-bit type.
    pub fn promote(&mut self, x: TensorId, dtype: DType, is_number: bool) -> TensorId {
        match self.uniform(x) {
            _ if dtype.kind() != Kind::Real => self.cast(x, dtype),
            Some(value) if is_number => self.number(Scalar::real(value.to_f64())),
            _ if self.exact || dtype.holds(self.dtype(x)) => self.cast(x, dtype),
            _ => self.cast(x, DType::F32),
        }
    }

    /// `x`, rounded if it is a constant.
    pub fn constant_as_f32(&mut self, x: TensorId) -> TensorId {
        let Some(value) = self.uniform(x) else { return x };
        self.zip("number", Kind::Real, [x], |b, _| b.constant(value.cast(DType::F32)))
    }

    /// `x`, with truth values as integers.
    pub fn arithmetic(&mut self, x: TensorId) -> TensorId {
        if self.kind(x) == Kind::Bool { self.cast(x, DType::I32) } else { x }
    }

    pub fn select(&mut self, condition: TensorId, then: TensorId, otherwise: TensorId) -> TensorId {
        self.zip("where", self.kind(then), [condition, then, otherwise], |b, [c, x, y]| b.choose(c, x, y))
    }

    pub fn unary(&mut self, unary: Unary, x: TensorId) -> TensorId {
        let kind = self.kind(x);
        self.zip(unary.name(), kind, [x], |b, [x]| {
            let func = match unary {
                Unary::Floor | Unary::Round if kind == Kind::Int => return x,
                Unary::Neg => Func::Neg,
                Unary::Abs => Func::Abs,
                Unary::Exp => Func::Exp,
                Unary::Log => Func::Log,
                Unary::Log1p => Func::Log1p,
                Unary::Sqrt => Func::Sqrt,
                Unary::Rsqrt => Func::Rsqrt,
                Unary::Tanh => Func::Tanh,
                Unary::Erf => Func::Erf,
                Unary::Sin => Func::Sin,
                Unary::Cos => Func::Cos,
                Unary::Floor => Func::Floor,
                Unary::Round => Func::Rint,
                Unary::Not => Func::Not,
                Unary::Expm1 => return b.expm1(x),
                Unary::Relu => return b.relu(x, kind),
                Unary::Sigmoid => return b.sigmoid(x),
                Unary::Silu => return b.silu(x),
                Unary::Softplus => return b.softplus(x),
                Unary::Gelu | Unary::GeluTanh => return b.gelu(x, unary == Unary::GeluTanh),
            };
            b.map(func, &[x])
        })
    }

    /// The operands have one kind.
    pub fn binary(&mut self, binary: Binary, mut x: TensorId, mut y: TensorId) -> TensorId {
        if binary.is_comparison() {
            (x, y) = (self.arithmetic(x), self.arithmetic(y));
        }
        let kind = self.kind(x);
        let result = if binary.is_comparison() { Kind::Bool } else { kind };
        self.zip(binary.name(), result, [x, y], |b, [first, second]| {
            let func = match binary {
                Binary::Add | Binary::Maximum if kind == Kind::Bool => Func::Or,
                Binary::Mul | Binary::Minimum if kind == Kind::Bool => Func::And,
                Binary::Add => Func::Add,
                Binary::Sub => Func::Sub,
                Binary::Mul => return b.times(first, second),
                Binary::Div if b.needs_true_division(x, y) => Func::Div,
                Binary::Div => {
                    let inverse = b.map(Func::Recip, &[second]);
                    return b.times(first, inverse);
                }
                Binary::Pow => return b.power(first, second),
                Binary::FloorDiv => Func::FloorDiv,
                Binary::Mod => Func::Mod,
                Binary::Maximum => Func::Max,
                Binary::Minimum => Func::Min,
                Binary::Eq => Func::Eq,
                Binary::Ne => {
                    let equal = b.map(Func::Eq, &[first, second]);
                    return b.map(Func::Not, &[equal]);
                }
                Binary::Lt => Func::Lt,
                Binary::Le => Func::Le,
                Binary::Gt => return b.map(Func::Lt, &[second, first]),
                Binary::Ge => return b.map(Func::Le, &[second, first]),
                Binary::And => Func::And,
                Binary::Or => Func::Or,
                Binary::Shl => Func::Shl,
                Binary::Shr => Func::Shr,
            };
            b.map(func, &[first, second])
        })
    }

    /// `binary` of a real tensor and a number.
    pub fn with_number(&mut self, binary: Binary, x: TensorId, number: f64) -> TensorId {
        let number = self.number(Scalar::real(number));
        self.binary(binary, x, number)
    }

    /// A reciprocal pays where it is shared or the dividend is, and it must not change a last bit that matters.
    fn needs_true_division(&self, x: TensorId, y: TensorId) -> bool {
        let elements = |tensor| self.program.tensor(tensor).elements();
        let inverse_fits = |divisor: f64| divisor == 0.0 || ((1.0 / divisor) as f32).is_normal();
        self.exact
            || match self.uniform(y) {
                Some(divisor) => !inverse_fits(divisor.to_f64()),
                None => {
                    let (a, b) = (self.shape(x), self.shape(y));
                    self.uniform(x).is_none() && elements(x) == elements(y) && (a.ends_with(&b) || b.ends_with(&a))
                }
            }
    }

    /// Applies `funcs` from first to last.
    fn chain(&mut self, x: TermId, funcs: &[Func]) -> TermId {
        funcs.iter().fold(x, |x, &func| self.map(func, &[x]))
    }

    fn times(&mut self, x: TermId, y: TermId) -> TermId {
        let is_one = |term| self.program.terms.as_constant(term).is_some_and(|value| value.to_f64() == 1.0);
        match (is_one(x), is_one(y)) {
            (true, _) => y,
            (_, true) => x,
            _ => self.map(Func::Mul, &[x, y]),
        }
    }

    fn with_real(&mut self, func: Func, x: TermId, number: f64) -> TermId {
        let number = self.constant(Scalar::real(number));
        self.map(func, &[x, number])
    }

    fn power(&mut self, x: TermId, exponent: TermId) -> TermId {
        let is_real = self.program.terms.kind(x) == Kind::Real;
        match self.program.terms.as_constant(exponent).map(Scalar::to_f64) {
            Some(1.0) => x,
            Some(2.0) => self.times(x, x),
            Some(3.0) => {
                let square = self.times(x, x);
                self.times(square, x)
            }
            Some(0.5) => self.map(Func::Sqrt, &[x]),
            Some(-0.5) => self.map(Func::Rsqrt, &[x]),
            Some(-1.0) if is_real => self.map(Func::Recip, &[x]),
            _ => self.map(Func::Pow, &[x, exponent]),
        }
    }

    fn relu(&mut self, x: TermId, kind: Kind) -> TermId {
        let zero = self.zero(kind);
        self.map(Func::Max, &[x, zero])
    }

    /// As `tanh(x / 2) * (exp(x) + 1)`, in which nothing cancels.
    fn expm1(&mut self, x: TermId) -> TermId {
        let (half, growth) = (self.with_real(Func::Mul, x, 0.5), self.map(Func::Exp, &[x]));
        let (ratio, sum) = (self.map(Func::Tanh, &[half]), self.with_real(Func::Add, growth, 1.0));
        self.times(ratio, sum)
    }

    fn sigmoid(&mut self, x: TermId) -> TermId {
        let (one, decay) = (self.constant(Scalar::real(1.0)), self.chain(x, &[Func::Neg, Func::Exp]));
        let sum = self.map(Func::Add, &[one, decay]);
        self.map(Func::Recip, &[sum])
    }

    fn silu(&mut self, x: TermId) -> TermId {
        let gate = self.sigmoid(x);
        self.times(x, gate)
    }

    fn softplus(&mut self, x: TermId) -> TermId {
        let ramp = self.relu(x, Kind::Real);
        let bend = self.chain(x, &[Func::Abs, Func::Neg, Func::Exp, Func::Log1p]);
        self.map(Func::Add, &[ramp, bend])
    }

    fn gelu(&mut self, x: TermId, by_tanh: bool) -> TermId {
        let curve = if by_tanh {
            let three = self.constant(Scalar::real(3.0));
            let cube = self.power(x, three);
            let cubic = self.with_real(Func::Mul, cube, GELU_CUBIC);
            let sum = self.map(Func::Add, &[x, cubic]);
            let scaled = self.with_real(Func::Mul, sum, FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            self.map(Func::Tanh, &[scaled])
        } else {
            let scaled = self.with_real(Func::Mul, x, FRAC_1_SQRT_2);
            self.map(Func::Erf, &[scaled])
        };
        let (half, gate) = (self.with_real(Func::Mul, x, 0.5), self.with_real(Func::Add, curve, 1.0));
        self.times(half, gate)
    }
}
