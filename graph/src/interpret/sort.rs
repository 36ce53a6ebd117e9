//! Orders along an axis.

use super::Call;
use super::tensor::Tensor;
use crate::promotion::common_type;
use std::cmp::Ordering;
use superopt_ir::dtype::Kind;
use superopt_ir::error::Result;
use superopt_ir::scalar::Scalar;

/// NaN is greatest.
fn compare(a: Scalar, b: Scalar) -> Ordering {
    match a.kind() {
        Kind::Real => a.to_f64().partial_cmp(&b.to_f64()).unwrap_or(a.to_f64().is_nan().cmp(&b.to_f64().is_nan())),
        _ => a.to_i64().cmp(&b.to_i64()),
    }
}

impl Call<'_> {
    pub fn sort(&self, axis: usize, descending: bool, gives_positions: bool) -> Result<Tensor> {
        let x = &self.operands[0];
        let Some(&length) = x.shape.get(axis) else {
            return self.each(|at| if gives_positions { Scalar::Int(0) } else { x.at(at) });
        };
        let mut swap = Vec::from_iter(0..x.shape.len());
        swap.swap(axis, x.shape.len() - 1);
        let (lines, shape) = (x.permuted(&swap)?, Vec::from_iter(swap.iter().map(|&own| self.result.shape[own])));
        let sorted = Tensor::by_rows(&shape, self.result.dtype.kind(), |at| {
            let mut line = Vec::from_iter((0..length as i64).zip(lines.row(at).iter().map(|&word| lines.decode(word))));
            line.sort_by(|a, b| if descending { compare(b.1, a.1) } else { compare(a.1, b.1) });
            line.into_iter()
                .map(|(position, value)| if gives_positions { Scalar::Int(position) } else { value })
                .collect()
        });
        sorted?.permuted(&swap)
    }

    pub fn search_sorted(&self, right: bool) -> Result<Tensor> {
        let (sorted, values) = (&self.operands[0], &self.operands[1]);
        let dtype = common_type(self.graph, &self.node.operands)?;
        self.each(|at| {
            let value = self.precision.convert(values.at(at), dtype);
            let is_before = |&word: &u64| {
                let order = compare(self.precision.convert(sorted.decode(word), dtype), value);
                if right { order.is_le() } else { order.is_lt() }
            };
            Scalar::Int(sorted.row(&at[..sorted.shape.len() - 1]).partition_point(is_before) as i64)
        })
    }
}
