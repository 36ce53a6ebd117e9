//! The reference interpreter: the graph as written, operator by operator. It owes nothing to `lower`, which it checks.

mod layout;
mod pointwise;
mod product;
mod reduce;
mod scan;
mod sort;
mod tensor;
mod window;

use crate::graph::{Graph, Node, Operand, Value};
use crate::op::Op;
use superopt_ir::array::Array;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{Result, fail};
use superopt_ir::scalar::Scalar;
use tensor::Tensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Every real is an `f64` and casts to floats of 16 bits or more do not round. Float outputs come as f32.
    Exact,
    /// Each result is rounded to its declared type, which the outputs have.
    OpByOp,
}

impl Precision {
    pub(crate) fn convert(self, value: Scalar, dtype: DType) -> Scalar {
        let stays_wide = self == Self::Exact && dtype.kind() == Kind::Real && !dtype.is_f8();
        if stays_wide { Scalar::real(value.to_f64()) } else { value.cast(dtype) }
    }

    pub(crate) fn output_type(self, dtype: DType) -> DType {
        if self == Self::Exact && dtype.kind() == Kind::Real { DType::F32 } else { dtype }
    }
}

/// The graph's outputs. Fails if the inputs do not fit the graph, or a tensor does not fit in memory.
pub fn interpret(graph: &Graph, inputs: &[Array], precision: Precision) -> Result<Vec<Array>> {
    if inputs.len() != graph.inputs().len() {
        fail!(Shape, "the graph has {} input(s), and was given {}", graph.inputs().len(), inputs.len());
    }
    let mut given = vec![None; graph.values().len()];
    for (input, array) in graph.inputs().iter().zip(inputs) {
        graph.value(input.value).accepts(array)?;
        given[input.value.0 as usize] = Some(array);
    }
    // Only live values are held, and an input only while a node reads it: a model's weights are large as f64.
    let (mut readers, mut live) = (vec![0usize; given.len()], Vec::new());
    graph.outputs().iter().for_each(|output| readers[output.0 as usize] += 1);
    let read_by = |node: &Node| -> Vec<usize> {
        node.operands.iter().filter_map(|operand| Some(operand.value()?.0 as usize)).collect()
    };
    for node in graph.nodes().iter().rev() {
        if readers[node.value.0 as usize] > 0 {
            read_by(node).into_iter().for_each(|value| readers[value] += 1);
            live.push(node);
        }
    }
    let mut held: Vec<Option<Tensor>> = vec![None; given.len()];
    let fetch = |held: &[Option<Tensor>], value: usize| match given[value] {
        Some(array) => Tensor::from_array(array).map_err(|error| error.about("input", &graph.values()[value].name)),
        None => Ok(held[value].clone().expect("a value is held until its last reader")),
    };
    for node in live.into_iter().rev() {
        let operands = node.operands.iter().map(|operand| match *operand {
            Operand::Value(value) => fetch(&held, value.0 as usize),
            Operand::Number(number) => Ok(Tensor::scalar(number)),
        });
        let result = graph.value(node.value);
        let call = Call { graph, node, operands: operands.collect::<Result<_>>()?, result, precision };
        held[node.value.0 as usize] = Some(call.run().map_err(|error| error.about("node", &result.name))?);
        for value in read_by(node) {
            readers[value] -= 1;
            held[value].take_if(|_| readers[value] == 0);
        }
    }
    let arrays = graph.outputs().iter().zip(graph.output_values()).map(|(output, value)| {
        let tensor = fetch(&held, output.0 as usize)?;
        Ok(Array::from_values(value.shape.clone(), precision.output_type(value.dtype), tensor.values()))
    });
    arrays.collect()
}

/// One node with its operands.
struct Call<'a> {
    graph: &'a Graph,
    node: &'a Node,
    operands: Vec<Tensor>,
    result: &'a Value,
    precision: Precision,
}

impl Call<'_> {
    /// The result, from the value of each element before it is converted to the node's type.
    fn each(&self, element: impl Fn(&[u64]) -> Scalar + Sync) -> Result<Tensor> {
        Tensor::generate(&self.result.shape, self.result.dtype.kind(), |at| self.store(element(at)))
    }

    fn store(&self, value: Scalar) -> Scalar {
        self.precision.convert(value, self.result.dtype)
    }

    fn run(&self) -> Result<Tensor> {
        let x = || &self.operands[0];
        if self.result.elements() == 0 {
            return self.each(|_| Scalar::Int(0));
        }
        match &self.node.op {
            Op::Unary(unary) => self.unary(*unary),
            Op::Cast(_) | Op::Narrow(_) | Op::Broadcast(_) => self.each(|at| x().at(at)),
            Op::Bitcast(_) => self.bitcast(),
            Op::Binary(binary) => self.binary(*binary),
            Op::Where => self.each(|at| self.operands[if x().at(at).to_i64() != 0 { 1 } else { 2 }].at(at)),
            Op::Reduce { axes, .. } if axes.is_empty() => Ok(x().clone()),
            Op::Reduce { reduction, axes, .. } => self.reduce(*reduction, axes),
            &Op::Scan { running, axis, reverse } => self.scan(running, axis, reverse),
            Op::Matmul | Op::WideMatmul => self.matmul(),
            Op::Linear => self.linear(),
            Op::Einsum(equation) => self.einsum(equation),
            Op::Reshape(shape) => Ok(x().reshaped(shape)),
            Op::Transpose(perm) => x().permuted(perm),
            &Op::Slice { axis, start, step, .. } => self.each(|at| x().along(at, axis, start + at[axis] * step)),
            Op::Concat { axis } => self.concat(*axis),
            Op::Pad { pads, value } => self.pad(pads, *value),
            Op::Iota { .. } => self.each(|at| Scalar::Int(at[0] as i64)),
            Op::Literal(array) => Tensor::from_array(array),
            Op::Gather { axis } => self.gather(*axis),
            Op::TakeAlong { axis } => self.take_along(*axis),
            Op::Scatter { axis } => self.scatter(*axis, None),
            Op::Accumulate { axis, monoid } => self.scatter(*axis, Some(*monoid)),
            Op::Bincount { .. } => self.bincount(),
            &Op::Sort { axis, descending, gives_positions, .. } => self.sort(axis, descending, gives_positions),
            Op::SearchSorted { right } => self.search_sorted(*right),
            Op::Softmax { axis } => self.along_reals(*axis, reduce::softmax),
            Op::LogSoftmax { axis } => self.along_reals(*axis, reduce::log_softmax),
            Op::RmsNorm { eps } => self.norm(*eps, false),
            Op::LayerNorm { eps } => self.norm(*eps, true),
            Op::Attention { scale, causal } => self.attention(*scale, *causal),
            Op::Extend { pads, border } => self.extend(pads, *border),
            Op::Windowed(op) => self.windowed(op),
            Op::GroupNorm { groups, eps } => self.channel_norm(Some(*groups), *eps),
            Op::BatchNorm { eps } => self.channel_norm(None, *eps),
        }
    }
}
