//! The types of expressions.

use super::{Checked, Checker, Role, require};
use crate::dtype::{DType, Kind};
use crate::scalar::Func;
use crate::thread::{Element, Expr, Kernel, Ty, Var, VarId};

impl Ty {
    /// The register type that values of a kind are computed in.
    pub fn of(kind: Kind) -> Self {
        match kind {
            Kind::Bool => Self::Bool,
            Kind::Int => Self::I64,
            Kind::Real => Self::F32,
        }
    }

    /// That of the registers in which tensor cores add up products of this type.
    pub fn of_sums(dtype: DType) -> Self {
        if dtype.kind() == Kind::Int { Self::I32 } else { Self::F32 }
    }
}

impl Expr {
    /// The direct subexpressions.
    pub fn operands(&self) -> impl Iterator<Item = &Expr> {
        let (list, last): (&[Expr], Option<&Expr>) = match self {
            Self::Apply(_, operands) | Self::Pack(_, operands) | Self::FusedPairs(_, operands) => (operands, None),
            Self::Xor(a, b) | Self::Unpack { word: a, part: b, .. } | Self::Field { word: a, part: b, .. } => {
                (std::slice::from_ref(a), Some(b))
            }
            Self::Element(_, a) | Self::Approx(_, a) | Self::Resize(_, a) => (&[], Some(a)),
            Self::Quotient(a, _) | Self::Remainder(a, _) | Self::Noted(a, _) => (&[], Some(a)),
            _ => (&[], None),
        };
        list.iter().chain(last)
    }
}

impl Kernel {
    /// The type of a well-formed expression.
    pub fn type_of(&self, expr: &Expr) -> Ty {
        type_of(&self.vars, expr)
    }
}

/// `Kernel::type_of`, for a kernel that is still being built.
pub fn type_of(vars: &[Var], expr: &Expr) -> Ty {
    match expr {
        Expr::Bool(_) | Expr::Apply(Func::Eq | Func::Lt | Func::Le, _) => Ty::Bool,
        Expr::I32(_) | Expr::Thread | Expr::Block | Expr::Warp => Ty::I32,
        Expr::I64(_) | Expr::Dim(_) => Ty::I64,
        Expr::F32(_) | Expr::Approx(..) | Expr::Field { .. } => Ty::F32,
        Expr::Word(_) | Expr::Pack(..) | Expr::FusedPairs(..) => Ty::Word,
        Expr::Var(var) | Expr::Element(var, _) => vars[var.0 as usize].ty,
        Expr::Apply(Func::Cast(dtype), _) => Ty::of(dtype.kind()),
        Expr::Apply(Func::Bits(_), _) => Ty::I64,
        Expr::Apply(Func::FromBits(_), _) => Ty::F32,
        Expr::Apply(_, operands) => type_of(vars, &operands[operands.len() - 1]),
        Expr::Quotient(value, _) | Expr::Remainder(value, _) | Expr::Xor(_, value) => type_of(vars, value),
        Expr::Noted(value, _) => type_of(vars, value),
        Expr::Resize(ty, _) | Expr::Unpack { ty, .. } => *ty,
    }
}

fn is_defined_on(func: Func, ty: Ty) -> bool {
    use Func::*;
    match func {
        Select | Eq => true,
        Cast(_) | Lt | Le | Add | Sub | Mul | Max | Min => ty != Ty::Word,
        Not | And | Or => ty != Ty::F32,
        Neg | Abs | Pow | FloorDiv | Mod => matches!(ty, Ty::I32 | Ty::I64 | Ty::F32),
        Bits(dtype) => dtype.kind() == Kind::Real && ty == Ty::F32,
        FromBits(dtype) => dtype.kind() == Kind::Real && ty == Ty::I64,
        Shl | Shr => matches!(ty, Ty::I32 | Ty::I64),
        Recip | Exp | Log | Log1p | Sqrt | Rsqrt | Tanh | Erf | Sin | Cos | Floor | Rint | Fit(_) | Div => {
            ty == Ty::F32
        }
    }
}

fn packs(dtype: DType) -> Checked {
    require(!matches!(dtype, DType::F32 | DType::I64), || format!("{dtype} is not packed in words"))
}

impl Checker<'_> {
    pub(super) fn expect(&self, expr: &Expr, allowed: &[Ty]) -> Checked {
        let ty = self.expr(expr)?;
        require(allowed.contains(&ty), || format!("expected one of {allowed:?}, but {expr:?} is {ty:?}"))
    }

    /// Whether a checked expression is known once loops are unrolled.
    pub(super) fn is_constant(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Thread | Expr::Block | Expr::Warp | Expr::Dim(_) | Expr::Element(..) => false,
            Expr::Var(var) => self.role(*var) == Some(Role::Constant),
            _ => expr.operands().all(|operand| self.is_constant(operand)),
        }
    }

    /// The type of an array's registers.
    pub(super) fn element(&self, array: VarId, index: &Expr) -> Checked<Ty> {
        let var = self.in_scope(array, true)?;
        self.expect(index, &[Ty::I32])?;
        require(self.is_constant(index), || {
            format!("the index of `{}` is not constant once loops are unrolled, so it would live in memory", var.name)
        })?;
        Ok(var.ty)
    }

    pub(super) fn note(&self, element: &Element) -> Checked {
        require(matches!(element.bytes, 1 | 2 | 4 | 8), || format!("no element has {} bytes", element.bytes))?;
        require(element.serves.iter().all(|(_, count, _)| *count > 0), || "an element serves no coordinate".into())?;
        let mut indices = element.at.iter().map(|(_, at)| at).chain([&element.rest]);
        indices.try_for_each(|index| self.expect(index, &[Ty::I32, Ty::I64]))
    }

    fn expr(&self, expr: &Expr) -> Checked<Ty> {
        const INTEGERS: &[Ty] = &[Ty::I32, Ty::I64];
        match expr {
            Expr::Var(var) => _ = self.in_scope(*var, false)?,
            Expr::Element(array, index) => _ = self.element(*array, index)?,
            Expr::Apply(func, operands) => self.apply(*func, operands)?,
            Expr::Approx(_, operand) => self.expect(operand, &[Ty::F32])?,
            Expr::Quotient(value, divisor) | Expr::Remainder(value, divisor) => {
                self.expect(value, INTEGERS)?;
                let fits = self.kernel.type_of(value) == Ty::I64 || i32::try_from(*divisor).is_ok();
                require(*divisor > 0 && fits, || format!("the divisor {divisor} is out of range"))?;
            }
            Expr::Xor(a, b) => {
                self.expect(a, &[Ty::Bool, Ty::I32, Ty::I64, Ty::Word])?;
                self.expect(b, &[self.kernel.type_of(a)])?;
            }
            Expr::Resize(ty, value) => {
                require(INTEGERS.contains(ty), || format!("cannot resize to {ty:?}"))?;
                self.expect(value, INTEGERS)?;
            }
            Expr::Unpack { dtype, ty, word, part } => {
                packs(*dtype)?;
                let converts = *ty == Ty::F32 && matches!(dtype, DType::I8 | DType::U8);
                require(converts || *ty == Ty::of(dtype.kind()), || format!("{dtype} does not unpack to {ty:?}"))?;
                self.expect(word, &[Ty::Word])?;
                self.expect(part, &[Ty::I32])?;
            }
            Expr::Field { field, word, part } => {
                require(field.is_proper(), || format!("a byte has no {field:?}"))?;
                self.expect(word, &[Ty::Word]).and(self.expect(part, &[Ty::I32]))?;
            }
            Expr::FusedPairs(dtype, words) => {
                require(dtype.is_half() && words.len() == 3, || {
                    "pairs are fused from three words of 16-bit floats".into()
                })?;
                words.iter().try_for_each(|word| self.expect(word, &[Ty::Word]))?;
            }
            Expr::Noted(value, notes) => {
                self.expr(value)?;
                notes.iter().try_for_each(|own| self.expect(&own.offset, INTEGERS).and(self.note(&own.element)))?;
            }
            Expr::Pack(dtype, values) => {
                packs(*dtype)?;
                let count = values.len() as u64;
                require((1..=4).contains(&(count * dtype.bytes())), || {
                    format!("a word cannot hold {count} of {dtype}")
                })?;
                values.iter().try_for_each(|value| self.expect(value, &[Ty::of(dtype.kind())]))?;
            }
            _ => {}
        }
        Ok(self.kernel.type_of(expr))
    }

    fn apply(&self, func: Func, operands: &[Expr]) -> Checked {
        require(operands.len() == func.arity(), || format!("{func} takes {} operands", func.arity()))?;
        let values = if func == Func::Select {
            self.expect(&operands[0], &[Ty::Bool])?;
            &operands[1..]
        } else {
            operands
        };
        let ty = self.expr(&values[0])?;
        require(is_defined_on(func, ty), || format!("{func} is not defined on {ty:?}"))?;
        values[1..].iter().try_for_each(|value| self.expect(value, &[ty]))
    }
}
