//! Writes nodes as formulas, for code that translates into graphs.

use crate::graph::{Operand, Value, ValueId};
use crate::op::{Binary, Op, Reduction, Unary};
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::error::Result;
use superopt_ir::scalar::Scalar;

macro_rules! binary {
    ($($method:ident = $variant:ident),*) => {$(
        fn $method(&self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<ValueId> {
            self.binary(Binary::$variant, a, b)
        }
    )*};
}

/// Casts and layouts that would change nothing add no node.
pub(crate) trait Build {
    fn emit(&self, op: Op, operands: &[Operand]) -> Result<ValueId>;

    fn describe(&self, value: ValueId) -> Value;

    fn shape(&self, value: ValueId) -> Vec<u64> {
        self.describe(value).shape
    }

    fn dtype(&self, value: ValueId) -> DType {
        self.describe(value).dtype
    }

    fn apply(&self, op: Op, operands: &[ValueId]) -> Result<ValueId> {
        self.emit(op, &operands.iter().map(|&value| value.into()).collect::<Vec<_>>())
    }

    fn unary(&self, unary: Unary, x: ValueId) -> Result<ValueId> {
        self.apply(Op::Unary(unary), &[x])
    }

    fn binary(&self, binary: Binary, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<ValueId> {
        self.emit(Op::Binary(binary), &[a.into(), b.into()])
    }

    binary!(add = Add, sub = Sub, mul = Mul, div = Div, floor_div = FloorDiv, modulo = Mod);
    binary!(max = Maximum, min = Minimum, equal = Eq, differs = Ne, less = Lt, at_most = Le, and = And, or = Or);

    fn select(&self, condition: ValueId, then: impl Into<Operand>, otherwise: impl Into<Operand>) -> Result<ValueId> {
        self.emit(Op::Where, &[condition.into(), then.into(), otherwise.into()])
    }

    fn cast(&self, x: ValueId, dtype: DType) -> Result<ValueId> {
        if self.dtype(x) == dtype { Ok(x) } else { self.apply(Op::Cast(dtype), &[x]) }
    }

    fn reduce(&self, reduction: Reduction, x: ValueId, axes: &[usize], keepdims: bool) -> Result<ValueId> {
        self.apply(Op::Reduce { reduction, axes: axes.to_vec(), keepdims }, &[x])
    }

    fn reshape(&self, x: ValueId, shape: &[u64]) -> Result<ValueId> {
        if self.shape(x) == shape { Ok(x) } else { self.apply(Op::Reshape(shape.to_vec()), &[x]) }
    }

    fn broadcast(&self, x: ValueId, shape: &[u64]) -> Result<ValueId> {
        if self.shape(x) == shape { Ok(x) } else { self.apply(Op::Broadcast(shape.to_vec()), &[x]) }
    }

    fn transpose(&self, x: ValueId, perm: &[usize]) -> Result<ValueId> {
        self.apply(Op::Transpose(perm.to_vec()), &[x])
    }

    fn slice(&self, x: ValueId, axis: usize, range: std::ops::Range<u64>, step: u64) -> Result<ValueId> {
        let is_whole = (range.start, Some(&range.end), step) == (0, self.shape(x).get(axis), 1);
        if is_whole { Ok(x) } else { self.apply(Op::Slice { axis, start: range.start, stop: range.end, step }, &[x]) }
    }

    fn gather(&self, x: ValueId, axis: usize, index: ValueId) -> Result<ValueId> {
        self.apply(Op::Gather { axis }, &[x, index])
    }

    fn pad(&self, x: ValueId, pads: &[[i64; 2]], value: Scalar) -> Result<ValueId> {
        let changes_nothing = pads.iter().all(|pad| *pad == [0, 0]);
        if changes_nothing { Ok(x) } else { self.apply(Op::Pad { pads: pads.to_vec(), value }, &[x]) }
    }

    fn pad_axis(&self, x: ValueId, axis: usize, pad: [i64; 2], value: Scalar) -> Result<ValueId> {
        let pads = (0..self.shape(x).len()).map(|other| if other == axis { pad } else { [0, 0] });
        self.pad(x, &pads.collect::<Vec<_>>(), value)
    }

    fn filled(&self, shape: &[u64], dtype: DType, value: Scalar) -> Result<ValueId> {
        self.broadcast(self.emit(Op::Literal(Array::from_values(Vec::new(), dtype, [value])), &[])?, shape)
    }

    fn iota(&self, size: u64) -> Result<ValueId> {
        self.emit(Op::Iota { size, dtype: DType::I64 }, &[])
    }

    /// A vector, shaped to broadcast along `axis` of a tensor of this rank.
    fn along(&self, vector: ValueId, axis: usize, rank: usize) -> Result<ValueId> {
        self.reshape(vector, &[vec![self.describe(vector).elements()], vec![1; rank - axis - 1]].concat())
    }

    /// The positions along `axis` of `shape`, ready to broadcast.
    fn positions(&self, shape: &[u64], axis: usize) -> Result<ValueId> {
        self.along(self.iota(shape[axis])?, axis, shape.len())
    }

    /// An index as i64, with a negative one counting from the end.
    fn counted_from_end(&self, index: ValueId, extent: impl Into<Operand>) -> Result<ValueId> {
        let index = self.cast(index, DType::I64)?;
        self.select(self.less(index, 0)?, self.add(index, extent)?, index)
    }
}

/// The least value of a type, which no maximum notices.
pub(crate) fn lowest(dtype: DType) -> Scalar {
    match dtype.int_range() {
        Some((least, _)) => Scalar::Int(least),
        None if dtype == DType::Bool => Scalar::Bool(false),
        None => Scalar::real(f64::NEG_INFINITY),
    }
}

pub(crate) fn highest(dtype: DType) -> Scalar {
    dtype.int_range().map_or(Scalar::real(f64::INFINITY).cast(dtype), |(_, most)| Scalar::Int(most))
}
