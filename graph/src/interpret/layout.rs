//! Operators that move elements.

use super::Call;
use super::tensor::{Tensor, copied};
use crate::graph::Value;
use rustc_hash::FxHashMap;
use superopt_ir::array::Array;
use superopt_ir::dtype::Kind;
use superopt_ir::error::Result;
use superopt_ir::scalar::{Func, Monoid, Scalar};

/// The position that a gather's index stands for, if any.
fn looked_up(index: Scalar, extent: u64) -> Option<u64> {
    let index = index.to_i64();
    u64::try_from(if index < 0 { index + extent as i64 } else { index }).ok().filter(|&index| index < extent)
}

impl Call<'_> {
    pub fn concat(&self, axis: usize) -> Result<Tensor> {
        let lengths = self.operands.iter().map(|piece| piece.shape[axis]);
        let starts: Vec<u64> = lengths.scan(0, |next, length| Some(std::mem::replace(next, *next + length))).collect();
        self.each(|at| {
            let piece = starts.partition_point(|&start| start <= at[axis]) - 1;
            self.operands[piece].along(at, axis, at[axis] - starts[piece])
        })
    }

    pub fn pad(&self, pads: &[[i64; 2]], value: Scalar) -> Result<Tensor> {
        let x = &self.operands[0];
        self.each(|at| {
            let source = &mut copied(at)[..at.len()];
            source.iter_mut().zip(pads).for_each(|(index, [before, _])| *index = index.wrapping_sub(*before as u64));
            if source.iter().zip(&x.shape).all(|(index, extent)| index < extent) { x.at(source) } else { value }
        })
    }

    pub fn gather(&self, axis: usize) -> Result<Tensor> {
        let (x, index) = (&self.operands[0], &self.operands[1]);
        let after = axis + index.shape.len();
        self.each(|at| {
            let Some(row) = looked_up(index.at(&at[..after]), x.shape[axis]) else { return Scalar::Int(0) };
            let source = &mut copied(&at[..axis])[..x.shape.len()];
            source[axis] = row;
            source[axis + 1..].copy_from_slice(&at[after..]);
            x.at(source)
        })
    }

    pub fn take_along(&self, axis: usize) -> Result<Tensor> {
        let (x, index) = (&self.operands[0], &self.operands[1]);
        self.each(|at| looked_up(index.at(at), x.shape[axis]).map_or(Scalar::Int(0), |row| x.along(at, axis, row)))
    }

    pub fn scatter(&self, axis: usize, monoid: Option<Monoid>) -> Result<Tensor> {
        let [x, index, rows] = [0, 1, 2].map(|operand| &self.operands[operand]);
        // An index of several axes has a line of its own for each of the result's.
        let (is_by_element, stride) = (index.shape.len() > 1, index.shape.iter().skip(axis + 1).product::<u64>());
        let count = rows.shape[axis];
        let mut sources: FxHashMap<(u64, i64), Vec<u64>> = FxHashMap::default();
        for (offset, to) in (0..).zip(index.values()) {
            let (row, outer) = (offset / stride % count, offset / stride / count);
            sources.entry((outer * stride + offset % stride, to.to_i64())).or_default().push(row);
        }
        let number = |own: Scalar| if own.kind() == Kind::Bool { Scalar::Int(own.to_i64()) } else { own };
        self.each(|at| {
            let others = at.iter().zip(&x.shape).enumerate().filter(|&(own, _)| is_by_element && own != axis);
            let line = others.fold(0, |line, (_, (at, extent))| line * extent + at);
            let new = sources.get(&(line, at[axis] as i64)).into_iter().flatten().map(|&row| rows.along(at, axis, row));
            new.fold(x.at(at), |old, new| monoid.map_or(new, |own| own.func().apply(&[number(old), number(new)])))
        })
    }

    pub fn bincount(&self) -> Result<Tensor> {
        let zero = Scalar::Int(0).cast(self.result.dtype);
        let mut totals: FxHashMap<i64, Scalar> = FxHashMap::default();
        for (position, bin) in (0..).zip(self.operands[0].values()) {
            let weight = self.operands.get(1).map_or(Scalar::Int(1), |weights| weights.get(position));
            let total = totals.entry(bin.to_i64()).or_insert(zero);
            *total = Func::Add.apply(&[*total, self.store(weight)]);
        }
        self.each(|at| totals.get(&(at[0] as i64)).copied().unwrap_or(zero))
    }

    pub fn bitcast(&self) -> Result<Tensor> {
        let (x, Value { shape, dtype, .. }) = (&self.operands[0], self.result);
        let Array { bytes, .. } = Array::from_values(Vec::new(), self.graph.dtype(self.node.operands[0]), x.values());
        Tensor::from_array(&Array { shape: shape.clone(), dtype: *dtype, bytes })
    }
}
