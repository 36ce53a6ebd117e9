//! Elementwise operators.

use super::{Call, Entry};
use crate::build::Build;
use crate::graph::ValueId;
use crate::onnx::data;
use crate::op::Binary::{self, *};
use crate::op::Op;
use crate::op::Unary::{self, *};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{Result, fail};
use superopt_ir::scalar::Scalar;

pub(super) const OPERATORS: &[Entry] = &[
    ("Abs", |c| unary(c, Abs)),
    ("BitwiseNot", |c| unary(c, Not)),
    ("Cos", |c| unary(c, Cos)),
    ("Erf", |c| c.cast(unary(c, Erf)?, c.dtype(c.input(0)?))),
    ("Exp", |c| unary(c, Exp)),
    ("Floor", |c| unary(c, Floor)),
    ("Log", |c| unary(c, Log)),
    ("Neg", |c| unary(c, Neg)),
    ("Not", |c| unary(c, Not)),
    ("Relu", |c| unary(c, Relu)),
    ("Round", |c| unary(c, Round)),
    ("Sigmoid", |c| unary(c, Sigmoid)),
    ("Sin", |c| unary(c, Sin)),
    ("Softplus", |c| unary(c, Softplus)),
    ("Sqrt", |c| unary(c, Sqrt)),
    ("Tanh", |c| unary(c, Tanh)),
    ("Identity", |c| c.input(0)),
    ("BitCast", |c| c.apply(Op::Bitcast(crate::onnx::data::dtype(c.required_int("to")?)?), &[c.input(0)?])),
    ("Cast", |c| cast(c, data::dtype(c.required_int("to")?)?)),
    ("CastLike", |c| cast(c, c.dtype(c.input(1)?))),
    ("Ceil", |c| c.unary(Neg, c.unary(Floor, unary(c, Neg)?)?)),
    ("Reciprocal", |c| c.div(1.0, c.input(0)?)),
    ("Tan", |c| c.div(unary(c, Sin)?, unary(c, Cos)?)),
    ("Sign", |c| sign(c, c.input(0)?)),
    ("IsNaN", |c| c.differs(c.input(0)?, c.input(0)?)),
    ("IsInf", is_infinite),
    ("Clip", clip),
    ("Gelu", gelu),
    ("GeGLU", |c| c.mul(gelu(c)?, c.input(1)?)),
    ("Swish", swish),
    ("SwiGLU", |c| c.mul(swish(c)?, c.input(1)?)),
    ("Mish", |c| c.mul(c.input(0)?, c.unary(Tanh, unary(c, Softplus)?)?)),
    ("Softsign", |c| c.div(c.input(0)?, c.add(unary(c, Abs)?, 1.0)?)),
    ("HardSigmoid", |c| hard_sigmoid(c, c.float("alpha", 0.2)?, c.float("beta", 0.5)?)),
    ("HardSwish", |c| c.mul(c.input(0)?, hard_sigmoid(c, 1.0 / 6.0, 0.5)?)),
    ("LeakyRelu", |c| below_zero(c, c.mul(c.input(0)?, c.float("alpha", 0.01)?)?)),
    ("PRelu", |c| below_zero(c, binary(c, Mul)?)),
    ("Elu", |c| elu(c, c.input(0)?, c.float("alpha", 1.0)?)),
    ("Celu", |c| c.float("alpha", 1.0).and_then(|alpha| elu(c, c.div(c.input(0)?, alpha)?, alpha))),
    ("Selu", |c| c.mul(elu(c, c.input(0)?, c.float("alpha", 1.67326319)?)?, c.float("gamma", 1.05070102)?)),
    ("ThresholdedRelu", |c| c.select(c.less(c.float("alpha", 1.0)?, c.input(0)?)?, c.input(0)?, 0)),
    ("Add", |c| binary(c, Add)),
    ("Sub", |c| binary(c, Sub)),
    ("Mul", |c| binary(c, Mul)),
    ("And", |c| binary(c, And)),
    ("Or", |c| binary(c, Or)),
    ("Xor", |c| binary(c, Ne)),
    ("BitwiseAnd", |c| binary(c, And)),
    ("BitwiseOr", |c| binary(c, Or)),
    ("BitwiseXor", |c| c.sub(binary(c, Or)?, binary(c, And)?)),
    ("BitShift", |c| binary(c, if c.choice("direction", &["LEFT", "RIGHT"])? == "LEFT" { Shl } else { Shr })),
    ("Equal", |c| binary(c, Eq)),
    ("Less", |c| binary(c, Lt)),
    ("LessOrEqual", |c| binary(c, Le)),
    ("Greater", |c| binary(c, Gt)),
    ("GreaterOrEqual", |c| binary(c, Ge)),
    ("Div", |c| divide(c, c.input(0)?, c.input(1)?)),
    ("Mod", |c| if c.flag("fmod", false)? { remainder(c, c.input(0)?, c.input(1)?) } else { binary(c, Mod) }),
    ("Pow", power),
    ("Max", |c| combine(c, Maximum)),
    ("Min", |c| combine(c, Minimum)),
    ("Sum", |c| combine(c, Add)),
    ("Mean", |c| c.div(combine(c, Add)?, c.inputs()?.len() as f64)),
    ("Where", |c| c.apply(Op::Where, &c.inputs()?)),
];

fn unary(c: &Call, unary: Unary) -> Result<ValueId> {
    c.unary(unary, c.input(0)?)
}

fn binary(c: &Call, binary: Binary) -> Result<ValueId> {
    c.binary(binary, c.input(0)?, c.input(1)?)
}

fn combine(c: &Call, binary: Binary) -> Result<ValueId> {
    c.inputs()?[1..].iter().try_fold(c.input(0)?, |total, &next| c.binary(binary, total, next))
}

fn cast(c: &Call, dtype: DType) -> Result<ValueId> {
    c.ignore(&["round_mode"]);
    super::quantize::convert(c, c.input(0)?, dtype)
}

fn sign(c: &Call, x: ValueId) -> Result<ValueId> {
    c.select(c.less(0, x)?, 1, c.select(c.less(x, 0)?, -1, x)?)
}

fn is_infinite(c: &Call) -> Result<ValueId> {
    let detected =
        |attribute, infinity: f64| c.equal(c.input(0)?, if c.flag(attribute, true)? { infinity } else { f64::NAN });
    c.or(detected("detect_positive", f64::INFINITY)?, detected("detect_negative", f64::NEG_INFINITY)?)
}

fn clip(c: &Call) -> Result<ValueId> {
    let raised = c.optional(1).map_or(c.input(0), |low| c.max(c.input(0)?, low))?;
    c.optional(2).map_or(Ok(raised), |high| c.min(raised, high))
}

fn gelu(c: &Call) -> Result<ValueId> {
    unary(c, if c.choice("approximate", &["none", "tanh"])? == "tanh" { GeluTanh } else { Gelu })
}

fn swish(c: &Call) -> Result<ValueId> {
    match c.float("alpha", 1.0)? {
        1.0 => unary(c, Silu),
        alpha => c.mul(c.input(0)?, c.unary(Sigmoid, c.mul(c.input(0)?, alpha)?)?),
    }
}

fn hard_sigmoid(c: &Call, alpha: f64, beta: f64) -> Result<ValueId> {
    c.max(c.min(c.add(c.mul(c.input(0)?, alpha)?, beta)?, 1.0)?, 0.0)
}

/// The input, with `value` where it is negative.
fn below_zero(c: &Call, value: ValueId) -> Result<ValueId> {
    c.select(c.less(c.input(0)?, 0)?, value, c.input(0)?)
}

fn elu(c: &Call, exponent: ValueId, alpha: f64) -> Result<ValueId> {
    let curve = c.unary(Expm1, c.cast(exponent, DType::F32)?)?;
    below_zero(c, c.cast(c.mul(curve, alpha)?, c.dtype(exponent))?)
}

/// The exponent may be of any type, and neither operand is narrowed to the other's.
fn power(c: &Call) -> Result<ValueId> {
    let (base, exponent) = (c.input(0)?, c.input(1)?);
    let computed_in = |dtype| c.binary(Pow, c.cast(base, dtype)?, c.cast(exponent, dtype)?);
    let result = match (c.dtype(base).kind(), c.dtype(exponent).kind()) {
        _ if c.dtype(base) == c.dtype(exponent) => binary(c, Pow)?,
        (Kind::Real, _) => computed_in(DType::F32)?,
        (_, Kind::Real) => {
            let inexact = c.cast(computed_in(DType::F32)?, DType::I64)?;
            let root = c.select(c.equal(exponent, 0.5)?, square_root(c, base)?, inexact)?;
            c.select(c.equal(c.unary(Floor, exponent)?, exponent)?, computed_in(DType::I64)?, root)?
        }
        _ => computed_in(DType::I64)?,
    };
    c.cast(result, c.dtype(base))
}

/// That of an integer is an i64, rounded down. A step of Newton's method mends what f32 loses.
pub(super) fn square_root(c: &Call, x: ValueId) -> Result<ValueId> {
    if c.dtype(x).kind() == Kind::Real {
        return c.unary(Sqrt, x);
    }
    let x = c.cast(x, DType::I64)?;
    let guess = c.cast(c.unary(Sqrt, x)?, DType::I64)?;
    let better = c.floor_div(c.add(guess, c.floor_div(x, guess)?)?, 2)?;
    c.select(c.less(c.floor_div(x, better)?, better)?, c.sub(better, 1)?, better)
}

/// Integers are rounded towards zero.
pub(super) fn divide(c: &Call, a: ValueId, b: ValueId) -> Result<ValueId> {
    if c.dtype(a).kind() == Kind::Real { c.div(a, b) } else { c.floor_div(c.sub(a, remainder(c, a, b)?)?, b) }
}

/// With the dividend's sign.
fn remainder(c: &Call, a: ValueId, b: ValueId) -> Result<ValueId> {
    let size = c.unary(Abs, b)?;
    let negated = c.unary(Neg, size)?;
    // The least integer is its own absolute value, so a dividend that is not negative stays as it is.
    let positive = c.select(c.less(size, 0)?, a, c.modulo(a, size)?)?;
    c.select(c.less(a, 0)?, c.modulo(a, negated)?, positive)
}

pub(super) fn dropout(c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["ratio", "seed"]);
    let has_ratio = c.optional(1).is_some();
    if c.optional(2).is_some() && c.number(2)?.to_i64() != 0 && !(has_ratio && c.number(1)?.to_f64() == 0.0) {
        fail!(Unsupported, "training mode is not supported");
    }
    Ok(vec![c.input(0)?, c.filled(&c.shape(c.input(0)?), DType::Bool, Scalar::Bool(true))?])
}
