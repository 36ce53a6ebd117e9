//! Decides which results are rounded to their declared types.

use crate::graph::{Graph, Node, Value, ValueId};
use crate::op::{Binary, Op, Reduction, Running, Unary};
use superopt_ir::Numerics;
use superopt_ir::dtype::{DType, Kind};

/// What the readers of a value need of it, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Demand {
    /// Only products of its type read it, and they round it as they see fit.
    Factor,
    /// It may be wider than declared.
    Wide,
    /// It must be what op-by-op evaluation gives: a last bit decides a comparison or an integer.
    Rounded,
}

pub(super) fn is_real(value: &Value) -> bool {
    value.dtype.kind() == Kind::Real
}

/// The demand on each value of the graph.
pub(super) fn demands(graph: &Graph, numerics: Numerics) -> Vec<Demand> {
    let least = if numerics == Numerics::Strict { Demand::Rounded } else { Demand::Factor };
    let mut demands = vec![least; graph.values().len()];
    for output in graph.outputs() {
        demands[output.0 as usize] = least.max(Demand::Wide);
    }
    for (demand, _) in demands.iter_mut().zip(graph.values()).filter(|(_, value)| value.dtype.is_f8()) {
        *demand = Demand::Rounded;
    }
    for node in graph.nodes().iter().rev() {
        let (result, own) = (graph.value(node.value), demands[node.value.0 as usize]);
        for (position, operand) in node.operands.iter().enumerate() {
            let Some(operand) = operand.value() else { continue };
            let demand = match &node.op {
                _ if !is_real(result) || is_stepwise(&node.op) => Demand::Rounded,
                Op::Matmul | Op::WideMatmul | Op::Linear if position < 2 => Demand::Factor,
                Op::Windowed(op) if op.is_product() && position < 2 => Demand::Factor,
                Op::Attention { .. } if position < 3 => Demand::Factor,
                Op::Einsum(_) if node.operands.len() > 1 => Demand::Factor,
                op if op.is_layout() && graph.value(operand).dtype == result.dtype => own,
                Op::Unary(_) | Op::Narrow(_) | Op::Binary(_) | Op::Where => own.max(Demand::Wide),
                op if keeps_values(op) => own.max(Demand::Wide),
                _ => Demand::Wide,
            };
            demands[operand.0 as usize] = demands[operand.0 as usize].max(demand);
        }
    }
    demands
}

pub(super) fn is_stepwise(op: &Op) -> bool {
    matches!(op, Op::Unary(Unary::Floor | Unary::Round) | Op::Binary(Binary::FloorDiv | Binary::Mod) | Op::Bitcast(_))
}

/// Whether the result is of the node's type if the operands are of theirs.
fn keeps_values(op: &Op) -> bool {
    match op {
        Op::Unary(unary) => matches!(unary, Unary::Relu | Unary::Floor | Unary::Round),
        Op::Reduce { reduction, axes, .. } => matches!(reduction, Reduction::Max | Reduction::Min) || axes.is_empty(),
        Op::Scan { running, .. } => matches!(running, Running::Max | Running::Min),
        Op::Gather { .. } | Op::TakeAlong { .. } | Op::Scatter { .. } | Op::Sort { .. } => true,
        Op::Windowed(op) => op.selects(),
        Op::Cast(_) | Op::Bitcast(_) | Op::Iota { .. } | Op::Literal(_) => true,
        _ => op.is_layout(),
    }
}

/// Whether the node's result must be wrapped in a cast to its type.
pub(super) fn needs_cast(graph: &Graph, node: &Node, demand: Demand) -> bool {
    use Binary::*;
    match (graph.value(node.value).dtype, &node.op) {
        (DType::Bool, op) => matches!(op, Op::Reduce { .. } | Op::Scan { .. } | Op::Accumulate { .. }),
        (DType::I64, _) => false,
        (_, op) if keeps_values(op) => false,
        (dtype, _) if dtype.kind() == Kind::Real => demand == Demand::Rounded,
        (_, op) => !matches!(op, Op::Where | Op::Binary(Mod | Maximum | Minimum | And | Or | Shr)),
    }
}

/// The 16-bit results that op-by-op evaluation rounds, and the lowered program leaves to its plan.
pub(crate) fn unrounded(graph: &Graph, numerics: Numerics) -> Vec<ValueId> {
    let demands = demands(graph, numerics);
    let is_unrounded = |node: &&Node| {
        let (dtype, demand) = (graph.value(node.value).dtype, demands[node.value.0 as usize]);
        let operand = || graph.dtype(node.operands[0]);
        dtype.is_half()
            && match node.op {
                Op::Cast(_) => demand == Demand::Factor && operand().kind() == Kind::Real && operand() != dtype,
                _ => !keeps_values(&node.op) && !needs_cast(graph, node, demand),
            }
    };
    graph.nodes().iter().filter(is_unrounded).map(|node| node.value).collect()
}
