//! From a graph to index algebra.
//!
//! Each operator becomes a few definitions. Planning relies on their form:
//! - A body is pointwise, or one `Reduce` or `Scan` over pointwise terms. A definition's axes are named by
//!   their positions, and its binder by its rank.
//! - Composite operators are written with the same steps as the primitives, so they leave no trace.
//! - A float product is `Sum(Fit(a) * Fit(b))`.
//! - Every read is in range for all values of its axes, and none is of an empty tensor.
//! - An integer tensor's values fit its type. A float tensor is rounded only where a `Cast` says so.

mod builder;
mod layout;
mod outputs;
mod pointwise;
mod product;
mod reduce;
mod released;
mod rounding;
mod scan;
mod scatter;
mod sort;
mod transposed;
mod window;

pub(crate) use rounding::unrounded;

use crate::graph::{Graph, Node, Operand};
use crate::op::Op;
use crate::promotion::common_type;
use crate::window::Windowed;
use builder::Builder;
use rounding::Demand;
use scatter::Scatter;
use superopt_ir::Numerics;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::program::{Program, Tensor};
use superopt_ir::term::{TensorId, TermId};

/// The graph as a program, not yet normalised. Inputs and outputs keep the graph's order.
pub fn lower(graph: &Graph, numerics: Numerics) -> Program {
    lower_by(Lowering::Current, graph, numerics)
}

/// Both give the graph's values, by other terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lowering {
    Current,
    Released,
}

pub fn lower_by(lowering: Lowering, graph: &Graph, numerics: Numerics) -> Program {
    let demands = rounding::demands(graph, numerics);
    let mut builder = Builder::default();
    let mut tensors = vec![TensorId(0); graph.values().len()];
    for (input, value) in graph.inputs().iter().zip(graph.input_values()) {
        let plain = Tensor::new(value.name.clone(), value.shape.clone(), value.dtype);
        let tensor = builder.declare(Tensor { constant: input.constant, frozen: input.frozen, ..plain });
        builder.program.inputs.push(tensor);
        tensors[input.value.0 as usize] = tensor;
    }
    let mut uses = vec![0; tensors.len()];
    let read = graph.nodes().iter().flat_map(|node| &node.operands).filter_map(|operand| operand.value());
    read.chain(graph.outputs().iter().copied()).for_each(|value| uses[value.0 as usize] += 1);
    for node in graph.nodes() {
        let (value, demand) = (graph.value(node.value), demands[node.value.0 as usize]);
        builder.begin(&value.name, demand == Demand::Rounded);
        let operand = |operand: &Operand| match *operand {
            Operand::Value(value) => tensors[value.0 as usize],
            Operand::Number(number) => builder.number(number),
        };
        let operands: Vec<TensorId> = node.operands.iter().map(operand).collect();
        // What is pooled can be stored in its own type, where a product before it would be stored wide.
        if let (Lowering::Current, Op::Windowed(Windowed::Pool { .. })) = (lowering, &node.op)
            && builder.is_computed(operands[0])
        {
            builder.offer_cut(operands[0], builder.dtype(operands[0]));
        }
        let result = match node.op {
            Op::Cast(_) | Op::Narrow(_)
                if demand == Demand::Factor && builder.is_real(operands[0]) && rounding::is_real(value) =>
            {
                // What nothing else reads is rounded in any case, so a plan may store it so.
                let is_sole = node.operands[0].value().is_some_and(|own| uses[own.0 as usize] == 1);
                if lowering == Lowering::Current && is_sole && builder.is_computed(operands[0]) && value.dtype.is_half()
                {
                    builder.program.tensors[operands[0].0 as usize].dtype = value.dtype;
                }
                operands[0]
            }
            _ if lowering == Lowering::Released
                && let Some(result) = builder.as_released(&node.op, &operands, &value.shape) =>
            {
                result
            }
            _ => builder.node(graph, node, &operands),
        };
        tensors[node.value.0 as usize] = builder.finish(result, value.dtype, rounding::needs_cast(graph, node, demand));
    }
    let mut taken = vec![false; tensors.len()];
    graph.inputs().iter().for_each(|input| taken[input.value.0 as usize] = true);
    for (output, value) in graph.outputs().iter().zip(graph.output_values()) {
        let mut tensor = tensors[output.0 as usize];
        if std::mem::replace(&mut taken[output.0 as usize], true) {
            builder.begin(&value.name, false);
            tensor = builder.finish(tensor, value.dtype, false);
        }
        builder.program.outputs.push(tensor);
    }
    let program = builder.program.without_unused();
    if lowering == Lowering::Current { outputs::read_where_returned(program) } else { program }
}

impl Builder {
    fn node(&mut self, graph: &Graph, node: &Node, operands: &[TensorId]) -> TensorId {
        let value = graph.value(node.value);
        let (shape, dtype) = (&value.shape[..], value.dtype);
        let x = operands.first().copied().unwrap_or(TensorId(0));
        let promoted = |builder: &mut Self, from: usize, dtype: DType| -> Vec<TensorId> {
            let pairs = node.operands.iter().zip(operands).skip(from);
            pairs.map(|(operand, &tensor)| builder.promote(tensor, dtype, operand.value().is_none())).collect()
        };
        match &node.op {
            Op::Unary(unary) => {
                let x = promoted(self, 0, dtype)[0];
                self.unary(*unary, x)
            }
            Op::Cast(dtype) => self.cast(x, *dtype),
            Op::Narrow(_) => x,
            Op::Bitcast(dtype) => self.bitcast(x, *dtype, shape),
            Op::Binary(binary) => {
                let common = graph.operand_type(*binary, &node.operands).unwrap_or(dtype);
                let pair = match binary.is_comparison() {
                    true => operands.iter().map(|&tensor| self.cast(tensor, common)).collect(),
                    // Where a result jumps, it matters that a number is an f32.
                    false if common.kind() == Kind::Real && rounding::is_stepwise(&node.op) => {
                        promoted(self, 0, common).into_iter().map(|x| self.constant_as_f32(x)).collect()
                    }
                    false => promoted(self, 0, common),
                };
                self.binary(*binary, pair[0], pair[1])
            }
            Op::Where => {
                let (condition, branches) = (self.cast(x, DType::Bool), promoted(self, 1, dtype));
                self.select(condition, branches[0], branches[1])
            }
            Op::Reduce { axes, .. } if axes.is_empty() => x,
            Op::Reduce { reduction, axes, keepdims } => self.reduction(*reduction, x, axes, *keepdims),
            &Op::Scan { running, axis, reverse } => self.running(running, operands, (shape, axis), reverse),
            Op::Matmul | Op::WideMatmul => self.matmul(x, operands[1], shape),
            Op::Linear => self.linear(operands, shape),
            Op::Einsum(equation) => self.einsum(equation, operands),
            Op::Reshape(_) => self.reshape(x, shape),
            Op::Broadcast(_) => self.view(x, shape, <[_]>::to_vec),
            Op::Transpose(perm) => self.transpose(x, perm, shape),
            &Op::Slice { axis, start, step, .. } => self.slice(x, axis, start, step, shape),
            Op::Concat { axis } => {
                let segments = promoted(self, 0, dtype);
                self.concat(&segments, *axis, shape)
            }
            Op::Pad { pads, value } => self.pad(x, pads, value.cast(dtype)),
            Op::Iota { .. } => self.iota(shape, dtype),
            Op::Literal(array) => self.literal(array),
            Op::Gather { axis } if let Some(view) = self.gather_by_formula(x, operands[1], *axis, shape) => view,
            Op::Gather { axis } => self.gather(x, operands[1], *axis, shape),
            Op::TakeAlong { axis } => self.take_along(x, operands[1], *axis),
            &Op::Scatter { axis } => self.scatter(&Scatter::of(operands, axis)),
            &Op::Accumulate { axis, monoid } => self.accumulate(&Scatter::of(operands, axis), monoid),
            Op::Bincount { size } => self.bincount(operands, *size),
            &Op::Sort { axis, descending, gives_positions, .. } => {
                let order = self.argsort(x, axis, descending, shape.get(axis).copied().unwrap_or(1));
                if gives_positions { order } else { self.arranged(x, order, axis) }
            }
            Op::SearchSorted { right } => {
                let common = common_type(graph, &node.operands).unwrap_or(DType::F32);
                let [sorted, values] = [x, operands[1]].map(|operand| self.cast(operand, common));
                self.search_sorted(sorted, values, *right)
            }
            Op::Softmax { axis } => self.softmax(x, *axis),
            Op::LogSoftmax { axis } => self.log_softmax(x, *axis),
            Op::RmsNorm { eps } => self.rms_norm(x, &operands[1..], *eps),
            Op::LayerNorm { eps } => self.layer_norm(x, &operands[1..], *eps),
            Op::Attention { scale, causal } => self.attention(operands, *scale, *causal, shape),
            Op::Extend { pads, border } => self.extend(x, pads, *border, shape),
            Op::Windowed(op) => self.windowed(op, operands, shape),
            Op::GroupNorm { groups, eps } => self.group_norm(x, &operands[1..], *groups, *eps),
            Op::BatchNorm { eps } => self.batch_norm(x, &operands[1..], *eps),
        }
    }

    /// Makes `result` the node's own tensor, with its name and type.
    fn finish(&mut self, mut result: TensorId, dtype: DType, cast: bool) -> TensorId {
        let is_pointwise = |body: TermId| self.program.terms[body].binder().is_none();
        if !self.just_defined(result).is_some_and(|body| !cast || is_pointwise(body)) {
            let shape = self.shape(result);
            result = self.view(result, &shape, <[_]>::to_vec);
        }
        self.conclude(result, dtype, cast);
        result
    }
}
