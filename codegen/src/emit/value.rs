//! A tile of values as one thread sees it: an expression in the variables of unrolled loops.

use super::builder::{Builder, apply};
use super::note::Use;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::thread::{Approx, Expr, Field, Ty, VarId};

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Const(Scalar),
    Index(Index),
    /// Whether all of these are at least 0.
    Test(Vec<Index>),
    Scalar(VarId),
    Array(Array),
    /// Element `slot` of an array of words that each hold `per_word` elements, as `ty`.
    Packed {
        array: Array,
        dtype: DType,
        per_word: i64,
        ty: Ty,
    },
    /// A field of byte `slot` of an array of words that each hold `per_word` bytes, as a real.
    Field {
        array: Array,
        per_word: i64,
        field: Field,
    },
    Apply(Func, Vec<Value>),
    Approx(Approx, Box<Value>),
    /// An index or a test, with the coordinates at which it is taken.
    Noted(Box<Value>, Box<Use>),
}

/// One register of an array for each value of some register axes.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub var: VarId,
    pub slot: Index,
    /// For a halo, which element the slot is meant to hold.
    pub uses: Option<Box<Use>>,
}

pub fn register_type(kind: Kind) -> Ty {
    match kind {
        Kind::Bool => Ty::Bool,
        Kind::Int => Ty::I64,
        Kind::Real => Ty::F32,
    }
}

/// The type of the registers that move elements of `dtype` to and from memory.
pub fn transfer_type(dtype: DType) -> Ty {
    match dtype {
        DType::F32 => Ty::F32,
        DType::I64 => Ty::I64,
        _ => Ty::Word,
    }
}

impl From<&Array> for Value {
    fn from(array: &Array) -> Self {
        Self::Array(array.clone())
    }
}

impl Value {
    pub fn real(value: f64) -> Self {
        Self::Const(Scalar::real(value))
    }

    /// `func` of `args`, in the cheapest form that gives the same result.
    pub fn apply(func: Func, mut args: Vec<Value>) -> Self {
        match (func, args.as_slice()) {
            (Func::Fit(_), _) => args.remove(0),
            (Func::Select, [Self::Const(holds), ..]) => args.remove(if holds.to_i64() == 1 { 1 } else { 2 }),
            (Func::Not, [Self::Const(Scalar::Bool(holds))]) => Self::Const(Scalar::Bool(!holds)),
            (Func::And | Func::Or, [Self::Const(Scalar::Bool(holds)), _]) => {
                args.remove(usize::from(*holds == (func == Func::And)))
            }
            (Func::And | Func::Or, [_, Self::Const(Scalar::Bool(holds))]) => {
                args.remove(usize::from(*holds != (func == Func::And)))
            }
            (Func::Cast(to), [Self::Packed { array, dtype: dtype @ (DType::I8 | DType::U8), per_word, .. }])
                if to.kind() == Kind::Real && to.holds(*dtype) =>
            {
                Self::Packed { array: array.clone(), dtype: *dtype, per_word: *per_word, ty: Ty::F32 }
            }
            (Func::Sub, [field, zero]) if let Some(less) = field.less(zero) => less,
            (Func::Cast(to), [Self::Field { .. }]) if to.is_half() => args.remove(0),
            // Widening a NaN may change its payload.
            (Func::Bits(of), [Self::Packed { array, dtype, per_word, .. }]) if of == *dtype => {
                let size = of.bytes() as i64;
                let byte = |number: i64| {
                    let array = array.at(array.slot.clone() * size + number);
                    Self::Packed { array, dtype: DType::U8, per_word: per_word * size, ty: Ty::I64 }
                };
                let high = || Self::Apply(Func::Mul, vec![byte(1), Self::Const(Scalar::Int(256))]);
                if size == 1 { byte(0) } else { Self::Apply(Func::Or, vec![byte(0), high()]) }
            }
            _ => Self::Apply(func, args),
        }
    }

    /// The value where all `conditions` hold, else `otherwise`.
    pub fn masked(self, conditions: &[Index], otherwise: Scalar) -> Self {
        if conditions.is_empty() {
            return self;
        }
        Self::Apply(Func::Select, vec![Self::Test(conditions.to_vec()), self, Self::Const(otherwise)])
    }

    pub fn indices(&self) -> Vec<&Index> {
        match self {
            Self::Const(_) | Self::Scalar(_) => Vec::new(),
            Self::Index(index) => vec![index],
            Self::Test(indices) => indices.iter().collect(),
            Self::Array(array) | Self::Packed { array, .. } | Self::Field { array, .. } => vec![&array.slot],
            Self::Apply(_, args) => args.iter().flat_map(Value::indices).collect(),
            Self::Approx(_, arg) | Self::Noted(arg, _) => arg.indices(),
        }
    }

    /// The value with a register axis replaced.
    pub fn with(&self, axis: Axis, index: &Index) -> Value {
        let array = |array: &Array| Array {
            var: array.var,
            slot: array.slot.with(axis, index),
            uses: array.uses.as_ref().map(|own| own.with(axis, index).into()),
        };
        match self {
            Self::Const(_) | Self::Scalar(_) => self.clone(),
            Self::Index(own) => Self::Index(own.with(axis, index)),
            Self::Test(indices) => Self::Test(indices.iter().map(|own| own.with(axis, index)).collect()),
            Self::Array(own) => Self::Array(array(own)),
            Self::Packed { array: own, dtype, per_word, ty } => {
                Self::Packed { array: array(own), dtype: *dtype, per_word: *per_word, ty: *ty }
            }
            Self::Field { array: own, per_word, field } => {
                Self::Field { array: array(own), per_word: *per_word, field: *field }
            }
            Self::Apply(func, args) => Self::Apply(*func, args.iter().map(|arg| arg.with(axis, index)).collect()),
            Self::Approx(approx, arg) => Self::Approx(*approx, arg.with(axis, index).into()),
            Self::Noted(value, own) => Self::Noted(value.with(axis, index).into(), own.with(axis, index).into()),
        }
    }

    /// An expression that holds these values, with their notes if they have any.
    fn noted(values: &[Value], expr: Expr, builder: &Builder) -> Expr {
        let note = |value: &Value| match value {
            Self::Array(array) | Self::Packed { array, .. } | Self::Field { array, .. } => {
                array.uses.as_ref().map(|own| own.note(builder))
            }
            Self::Noted(_, own) => Some(own.note(builder)),
            _ => None,
        };
        match values.iter().map(note).collect() {
            Some(notes) => Expr::Noted(expr.into(), notes),
            None => expr,
        }
    }

    pub fn expr(&self, builder: &Builder) -> Expr {
        let expr = match self {
            Self::Const(Scalar::Bool(value)) => Expr::Bool(*value),
            Self::Const(Scalar::Int(value)) => Expr::I64(*value),
            Self::Const(real) => Expr::float(real.to_f64() as f32),
            Self::Index(index) => builder.typed(index, Ty::I64),
            Self::Test(conditions) => builder.all_hold(conditions),
            Self::Scalar(var) => Expr::Var(*var),
            Self::Array(array) => Expr::Element(array.var, builder.narrow(&array.slot).into()),
            Self::Packed { array, dtype, per_word, ty } => {
                let [word, part] = array.word_and_part(builder, *per_word);
                Expr::Unpack { dtype: *dtype, ty: *ty, word, part }
            }
            Self::Field { array, per_word, field } => {
                let [word, part] = array.word_and_part(builder, *per_word);
                Expr::Field { field: *field, word, part }
            }
            Self::Apply(func, args) => Expr::Apply(*func, args.iter().map(|arg| arg.expr(builder)).collect()),
            Self::Approx(approx, arg) => Expr::Approx(*approx, arg.expr(builder).into()),
            Self::Noted(value, _) => value.expr(builder),
        };
        Self::noted(std::slice::from_ref(self), expr, builder)
    }

    /// One transfer register holding `count` elements: those from `first` on along a register axis.
    pub fn pack(&self, builder: &Builder, dtype: DType, axis: Axis, first: &Index, count: i64) -> Expr {
        let parts: Vec<Value> = (0..count).map(|part| self.with(axis, &(first.clone() + part))).collect();
        match &parts[0] {
            _ if transfer_type(dtype) != Ty::Word => parts[0].expr(builder),
            Self::Packed { array, dtype: own, per_word, .. }
                if (*own, *per_word) == (dtype, count)
                    && array.slot.is_multiple_of(count)
                    && *parts[parts.len() - 1].indices()[0] == array.slot.clone() + (count - 1) =>
            {
                let word = Expr::Element(array.var, builder.narrow(&array.slot.floor_div(count)).into());
                Self::noted(&parts, word, builder)
            }
            _ if dtype.is_half()
                && count == 2
                && let Some(operands) = self.unrounded(dtype).as_fused(dtype) =>
            {
                let word = |operand: &Value| match operand {
                    Self::Const(number) => Expr::Word(number.to_bits(dtype) as u32 * 0x1_0001),
                    _ => operand.pack(builder, dtype, axis, first, count),
                };
                Expr::FusedPairs(dtype, operands.iter().map(word).collect())
            }
            _ => Expr::Pack(dtype, parts.iter().map(|part| part.unrounded(dtype).expr(builder)).collect()),
        }
    }

    /// The value without a last rounding to `dtype`, which packing would repeat.
    fn unrounded(&self, dtype: DType) -> &Value {
        match self {
            Self::Apply(Func::Cast(to), args) if *to == dtype && dtype.kind() == Kind::Real && args[0].is_real() => {
                &args[0]
            }
            _ => self,
        }
    }

    /// Whether the value is plainly a real; a bare array may be of any kind.
    fn is_real(&self) -> bool {
        match self {
            Self::Const(value) => value.kind() == Kind::Real,
            Self::Packed { ty, .. } => *ty == Ty::F32,
            Self::Apply(Func::Add | Func::Sub | Func::Mul, args) => args.iter().any(Value::is_real),
            Self::Approx(..) | Self::Field { .. } => true,
            _ => false,
        }
    }
}

impl Array {
    pub fn new(var: VarId, slot: Index) -> Array {
        Array { var, slot, uses: None }
    }

    /// The same elements, numbered otherwise.
    pub fn at(&self, slot: Index) -> Array {
        Array { slot, ..self.clone() }
    }

    fn word_and_part(&self, builder: &Builder, per_word: i64) -> [Box<Expr>; 2] {
        let word = Expr::Element(self.var, builder.narrow(&self.slot.floor_div(per_word)).into());
        [word.into(), builder.narrow(&self.slot.modulo(per_word)).into()]
    }

    /// `array[slot] = func(array[slot], operand)`
    pub fn update(&self, builder: &Builder, func: Func, operand: Expr) -> superopt_ir::thread::Stmt {
        let updated = apply(func, [Value::from(self).expr(builder), operand]);
        superopt_ir::thread::Stmt::Set(builder.registers(self.var, &self.slot), updated)
    }
}
