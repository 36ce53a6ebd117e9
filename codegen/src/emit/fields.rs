//! Turns fields of packed integers into reals with no shift or conversion of their own, two at a time where it can.
//! The values are those that the plain arithmetic gives.

use super::value::Value;
use superopt_ir::dtype::DType;
use superopt_ir::scalar::Func;
use superopt_ir::thread::Field;

fn whole(value: &Value) -> Option<i64> {
    match value {
        Value::Const(number) if number.to_f64().fract() == 0.0 => Some(number.to_i64()),
        _ => None,
    }
}

impl Value {
    /// An integer as a real, if it is some bits of one byte less a constant.
    pub fn as_field(&self) -> Option<Value> {
        let Self::Apply(func, args) = self else { return None };
        let (source, bits) = match (func, &args[..]) {
            (Func::Cast(DType::I8 | DType::I32 | DType::I64), [own]) => return own.as_field(),
            (Func::Sub, [own, zero]) => return own.as_field()?.less(zero),
            (Func::And, [own, mask] | [mask, own]) if let Some(mask @ 1..=127) = whole(mask) => {
                (own, ((mask + 1).count_ones() == 1).then(|| mask.count_ones())?)
            }
            (Func::Shr, [Self::Packed { dtype: DType::U8, .. }, by]) if let Some(by @ 1..8) = whole(by) => {
                (self, 8 - by as u32)
            }
            _ => return None,
        };
        let (packed, start) = match source {
            Self::Apply(Func::Shr, args) => (&args[0], u32::try_from(whole(&args[1])?).ok()?),
            _ => (source, 0),
        };
        let &Self::Packed { ref array, dtype: dtype @ (DType::U8 | DType::I8 | DType::I32), per_word, .. } = packed
        else {
            return None;
        };
        let (size, byte) = (dtype.bytes() as i64, i64::from(start / 8));
        let array = array.at(array.slot.clone() * size + byte);
        let field = Field { shift: start % 8, bits, zero: 0 };
        (byte < size && field.is_proper()).then_some(Self::Field { array, per_word: per_word * size, field })
    }

    /// A field less a constant, as a field.
    pub fn less(&self, zero: &Value) -> Option<Value> {
        let Self::Field { array, per_word, field } = self else { return None };
        let field = Field { zero: field.zero.checked_add(whole(zero)?.try_into().ok()?)?, ..*field };
        field.is_proper().then(|| Self::Field { array: array.clone(), per_word: *per_word, field })
    }

    /// `[a, b, c]` if the value is `a * b + c` of a field, and the 16-bit type holds all three exactly.
    pub fn as_fused(&self, dtype: DType) -> Option<[Value; 3]> {
        let Self::Apply(func, args) = self else { return None };
        let operands = match (func, &args[..]) {
            (Func::Mul, [a, b]) => [a.clone(), b.clone(), Self::real(-0.0)],
            (Func::Sub, [c, a]) => [a.clone(), Self::real(-1.0), c.clone()],
            (Func::Add, [Self::Apply(Func::Mul, both), c] | [c, Self::Apply(Func::Mul, both)]) => {
                [both[0].clone(), both[1].clone(), c.clone()]
            }
            _ => return None,
        };
        let is_held = |own: &Value| match own {
            Self::Const(number) => number.cast(dtype) == *number,
            Self::Packed { dtype: stored, .. } => *stored == dtype,
            _ => own.is_of_fields(),
        };
        (operands.iter().any(Value::is_of_fields) && operands.iter().all(is_held)).then_some(operands)
    }

    fn is_of_fields(&self) -> bool {
        match self {
            Self::Apply(Func::Sub, args) => args.iter().all(|own| matches!(own, Self::Field { .. })),
            _ => matches!(self, Self::Field { .. }),
        }
    }
}
