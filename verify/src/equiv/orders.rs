//! Takes strictly monotone functions off the keys of sorts, top-k and `argmax`, since they change no order.

use superopt_graph::Graph;
use superopt_graph::graph::{Node, Operand, ValueId};
use superopt_graph::op::{Binary, Op, Reduction, Unary};
use superopt_ir::Error;
use superopt_ir::dtype::{DType, Kind};

/// The operand that a node is a strictly monotone function of along an axis, and whether it falls.
fn monotone(graph: &Graph, node: &Node, axis: usize) -> Option<(ValueId, bool)> {
    use {Binary::*, Operand::*, Unary::*};
    let (operand, falls) = match (&node.op, &node.operands[..]) {
        (Op::Unary(Exp | Expm1 | Log | Log1p | Sqrt | Sigmoid | Tanh | Erf), &[Value(x)]) => (x, false),
        (Op::Unary(Neg | Rsqrt), &[Value(x)]) => (x, true),
        (Op::Cast(_) | Op::Narrow(_), &[Value(x)]) => (x, false),
        (Op::Softmax { axis: own } | Op::LogSoftmax { axis: own }, &[Value(x)]) if *own == axis => (x, false),
        (Op::Binary(binary), &[Value(x), Number(by)] | &[Number(by), Value(x)]) if (by.to_f64() as f32).is_normal() => {
            let (by, is_first) = (by.to_f64(), node.operands[0] == Value(x));
            match binary {
                Add | Sub => (x, *binary == Sub && !is_first),
                Mul | Div if is_first || *binary == Mul => (x, by < 0.0),
                _ => return None,
            }
        }
        _ => return None,
    };
    let is_plain = |dtype: DType| dtype.kind() == Kind::Real && !dtype.is_f8();
    (is_plain(graph.value(operand).dtype) && is_plain(graph.value(node.value).dtype)).then_some((operand, falls))
}

/// What the keys are a monotone function of, and whether that falls.
fn bare(graph: &Graph, keys: ValueId, axis: usize) -> (ValueId, bool) {
    let earlier = graph.nodes().iter().rev();
    earlier.fold((keys, false), |(keys, falls), node| {
        let inner = monotone(graph, node, axis).filter(|_| node.value == keys);
        inner.map_or((keys, falls), |(operand, own)| (operand, falls != own))
    })
}

pub fn with_bare_keys(graph: &Graph) -> Result<Graph, Error> {
    let (mut new, mut handles) = (Graph::new(&graph.name), vec![ValueId(0); graph.values().len()]);
    for (input, value) in graph.inputs().iter().zip(graph.input_values()) {
        handles[input.value.0 as usize] = new.add_input(value.clone(), false, Some(input.sample))?;
    }
    for node in graph.nodes() {
        let (name, handle) = (&graph.value(node.value).name, |old: ValueId| Operand::from(handles[old.0 as usize]));
        let operands = Vec::from_iter(node.operands.iter().map(|own| own.value().map_or(*own, handle)));
        handles[node.value.0 as usize] = match (node.op.clone(), &node.operands[..]) {
            (Op::Sort { axis, descending, count, gives_positions }, &[Operand::Value(keys)])
                if axis < graph.value(keys).shape.len() =>
            {
                let (bare, falls) = bare(graph, keys, axis);
                let order = Op::Sort { axis, descending: descending != falls, count, gives_positions: true };
                let positions = new.add_node(format!("{name}#order"), order, &[handle(bare)])?;
                match gives_positions {
                    true => positions,
                    false => new.add_node(name, Op::TakeAlong { axis }, &[operands[0], positions.into()])?,
                }
            }
            (Op::Reduce { reduction, axes, keepdims }, &[Operand::Value(keys)]) if reduction.is_arg() => {
                let (bare, falls) = axes.first().map_or((keys, false), |&axis| bare(graph, keys, axis));
                let is_max = (reduction == Reduction::ArgMax) != falls;
                let reduction = if is_max { Reduction::ArgMax } else { Reduction::ArgMin };
                new.add_node(name, Op::Reduce { reduction, axes, keepdims }, &[handle(bare)])?
            }
            (op, _) => new.add_node(name, op, &operands)?,
        };
    }
    graph.outputs().iter().try_for_each(|output| new.add_output(handles[output.0 as usize]))?;
    Ok(new)
}
