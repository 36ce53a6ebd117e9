//! Operators as the first release lowered them. Its certificates and recordings are about these terms.

use super::builder::{Builder, with_index};
use super::scatter::Scatter;
use crate::infer::with_extent;
use crate::op::{Binary, Op, Running};
use superopt_ir::scalar::Monoid;
use superopt_ir::term::TensorId;

/// A cumulative sum adds this many terms for each element at each level.
const SCAN_BLOCK: u64 = 64;

impl Builder {
    /// Nothing for an operator that is lowered as it was.
    pub fn as_released(&mut self, op: &Op, operands: &[TensorId], shape: &[u64]) -> Option<TensorId> {
        match *op {
            Op::Scan { running: Running::Sum, axis, reverse: false } => {
                let x = self.arithmetic(operands[0]);
                Some(self.cumsum(x, axis))
            }
            Op::Scatter { axis } => Some(self.scatter(&Scatter { may_sort: false, ..Scatter::of(operands, axis) })),
            Op::Accumulate { axis, monoid } => {
                Some(self.accumulate(&Scatter { may_sort: false, ..Scatter::of(operands, axis) }, monoid))
            }
            Op::Gather { axis } => Some(self.gather(operands[0], operands[1], axis, shape)),
            _ => None,
        }
    }

    /// Sums within blocks, plus the cumulative sum of the blocks before.
    fn cumsum(&mut self, x: TensorId, axis: usize) -> TensorId {
        let (shape, kind) = (self.shape(x), self.kind(x));
        let Some(&extent) = shape.get(axis) else { return x };
        let (sum, block) = ((Monoid::Sum, kind), SCAN_BLOCK as i64);
        let within = self.fold("within", &shape, sum, &[extent.min(SCAN_BLOCK)], |b, at, step| {
            let source = (at[axis].floor_div(block) * block + step[0].clone()).modulo(extent as i64);
            let reached = b.test(at[axis].modulo(block) - step[0].clone());
            let (value, zero) = (b.read(x, &with_index(at, axis, source)), b.zero(kind));
            b.choose(reached, value, zero)
        });
        if extent <= SCAN_BLOCK {
            return within;
        }
        let full_blocks = (extent - 1) / SCAN_BLOCK;
        let totals = self.fold("blocks", &with_extent(&shape, axis, full_blocks), sum, &[SCAN_BLOCK], |b, at, step| {
            b.read(x, &with_index(at, axis, at[axis].clone() * block + step[0].clone()))
        });
        let running = self.cumsum(totals, axis);
        let before = self.define("before", &shape, kind, |b, at| {
            let previous = (at[axis].floor_div(block) - 1).modulo(full_blocks as i64);
            let (exists, zero) = (b.test(at[axis].clone() - block), b.zero(kind));
            let value = b.read(running, &with_index(at, axis, previous));
            b.choose(exists, value, zero)
        });
        self.binary(Binary::Add, before, within)
    }
}
