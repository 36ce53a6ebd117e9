//! Operators that take or give positions.

use super::{Call, Inferred, check_shape, check_steps, with_extent};
use crate::promotion::accumulated;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{Result, fail};

impl Call<'_> {
    fn integer(&self, operand: usize) -> Result<()> {
        if self.dtypes[operand].kind() != Kind::Int {
            fail!(Type, "the index of {} must have an integer type, and has {}", self.name, self.dtypes[operand]);
        }
        Ok(())
    }

    /// Checks that the second operand can index `axis` of the first.
    pub fn indexed(&self, axis: usize) -> Result<u64> {
        self.integer(1).and_then(|()| self.extent(axis))
    }

    pub fn take_along(&self, axis: usize) -> Inferred {
        self.indexed(axis)?;
        let (x, index) = (self.shapes[0], self.shapes[1]);
        if x.len() != index.len() || (0..x.len()).any(|other| other != axis && index[other] > x[other]) {
            fail!(Shape, "the index {index:?} must have the rank of {x:?}, and be no larger except on axis {axis}");
        }
        Ok((index.to_vec(), self.dtypes[0]))
    }

    pub fn scatter(&self, axis: usize) -> Inferred {
        self.indexed(axis)?;
        let (x, index, rows) = (self.shapes[0], self.shapes[1], self.shapes[2]);
        if index.len() > 1 && (index.len() != x.len() || with_extent(x, axis, index[axis]) != index) {
            fail!(
                Shape,
                "the index of {} must have one axis, or the shape of {x:?} but for axis {axis}, and has {index:?}",
                self.name
            );
        }
        let wanted = if index.len() > 1 { index.to_vec() } else { with_extent(x, axis, index.iter().product()) };
        if rows != wanted {
            fail!(Shape, "for {x:?} and an index of {index:?} the rows must have shape {wanted:?}, and have {rows:?}");
        }
        if self.dtypes[0] != self.dtypes[2] {
            fail!(Type, "cannot write rows of {} into a tensor of {}; cast them", self.dtypes[2], self.dtypes[0]);
        }
        check_steps(x, &rows[axis..=axis])?;
        Ok((x.to_vec(), self.dtypes[0]))
    }

    pub fn bincount(&self, size: u64) -> Inferred {
        self.integer(0)?;
        if self.shapes.iter().any(|shape| shape.len() != 1 || *shape != self.shapes[0]) {
            fail!(Shape, "bincount needs an index of one axis, and weights of its shape, and has {:?}", self.shapes);
        }
        check_shape(&[size])?;
        check_steps(&[size], self.shapes[0])?;
        Ok((vec![size], self.dtypes.get(1).map_or(DType::I64, |&dtype| accumulated(dtype))))
    }

    pub fn sorted(&self, axis: usize, count: Option<u64>) -> Result<Vec<u64>> {
        let (x, length) = (self.shapes[0], self.line(axis)?);
        match count {
            Some(count) if count > length || (x.is_empty() && count == 0) => {
                fail!(Shape, "cannot take {count} element(s) along axis {axis} of {x:?}")
            }
            Some(count) if !x.is_empty() => Ok(with_extent(x, axis, count)),
            _ => Ok(x.to_vec()),
        }
    }

    pub fn search_sorted(&self) -> Inferred {
        let (sorted, values) = (self.shapes[0], self.shapes[1]);
        let front = |shape: &[u64]| shape.split_last().map(|(_, front)| front.to_vec());
        if sorted.is_empty() || (sorted.len() > 1 && front(sorted) != front(values)) {
            fail!(Shape, "the sorted {sorted:?} must have one axis, or the shape of {values:?} but for the last");
        }
        Ok((values.to_vec(), DType::I64))
    }
}
