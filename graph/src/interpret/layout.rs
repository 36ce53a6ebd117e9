//! Operators that move elements.

use super::Call;
use super::tensor::{Tensor, copied};
use rustc_hash::FxHashMap;
use superopt_ir::dtype::Kind;
use superopt_ir::error::Result;
use superopt_ir::scalar::{Func, Scalar};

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

    pub fn scatter(&self, axis: usize, adds: bool) -> Result<Tensor> {
        let (x, rows) = (&self.operands[0], &self.operands[2]);
        let mut sources: FxHashMap<i64, Vec<u64>> = FxHashMap::default();
        (0..).zip(self.operands[1].values()).for_each(|(row, to)| sources.entry(to.to_i64()).or_default().push(row));
        let add = if x.kind == Kind::Bool { Func::Or } else { Func::Add };
        self.each(|at| {
            let new = sources.get(&(at[axis] as i64)).into_iter().flatten().map(|&row| rows.along(at, axis, row));
            new.fold(x.at(at), |old, new| if adds { add.apply(&[old, new]) } else { new })
        })
    }
}
