//! The type in which values of several types meet, by PyTorch's rules.

use crate::graph::{Graph, Operand};
use crate::op::Binary;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{Result, fail};

pub(crate) fn promote(a: DType, b: DType) -> Result<DType> {
    Ok(match a.kind().cmp(&b.kind()) {
        std::cmp::Ordering::Less => b,
        std::cmp::Ordering::Greater => a,
        _ if a == b => a,
        _ if a.bytes() != b.bytes() => std::cmp::max_by_key(a, b, |dtype| dtype.bytes()),
        _ if a.kind() == Kind::Real => DType::F32,
        _ => fail!(Type, "{a} and {b} promote to i16, which is not supported; cast one of them to i32"),
    })
}

/// `torch.result_type`: tensors of rank 0, and after them numbers, count only if they are of a higher kind.
pub(crate) fn common_type(graph: &Graph, operands: &[Operand]) -> Result<DType> {
    let mut by_priority = [DType::Bool; 3];
    for &operand in operands {
        let priority = usize::from(graph.shape(operand).is_empty()) + usize::from(operand.value().is_none());
        by_priority[priority] = promote(by_priority[priority], graph.dtype(operand))?;
    }
    Ok(by_priority.into_iter().fold(DType::Bool, |best, next| if next.kind() > best.kind() { next } else { best }))
}

pub(crate) fn floating(dtype: DType) -> DType {
    if dtype.kind() == Kind::Real { dtype } else { DType::F32 }
}

/// The type of a sum or product of many values.
pub(crate) fn accumulated(dtype: DType) -> DType {
    if dtype.kind() == Kind::Real { dtype } else { DType::I64 }
}

impl Graph {
    /// The type that the operands of a binary operator are converted to.
    pub(crate) fn operand_type(&self, binary: Binary, operands: &[Operand]) -> Result<DType> {
        common_type(self, operands).map(|dtype| if binary == Binary::Div { floating(dtype) } else { dtype })
    }
}
