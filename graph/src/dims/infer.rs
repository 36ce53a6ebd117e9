//! Shapes in terms of the dims. A node is accepted only if it is valid for every size in their ranges.

use super::Symbolic;
use crate::graph::{Graph, Node, Operand, Value};
use crate::infer::infer;
use crate::limits;
use crate::op::{Op, Reduction};
use superopt_ir::error::{Error, ErrorKind, Result, fail};
use superopt_ir::size::{Size, show_shape};

impl Symbolic {
    /// Whether `a >= b` for all sizes, as far as ranges can tell.
    pub fn never_less(&self, a: &Size, b: &Size) -> bool {
        (a - b).range(&self.bounds()).0 >= 0
    }

    /// The lesser and the greater, if they are the same two for all sizes.
    pub fn ordered(&self, a: Size, b: Size) -> Option<[Size; 2]> {
        if self.never_less(&b, &a) { Some([a, b]) } else { self.never_less(&a, &b).then_some([b, a]) }
    }

    /// Checks that arithmetic on the product of these sizes cannot overflow.
    pub fn check_magnitude(&self, sizes: &[Size]) -> Result<()> {
        let magnitudes = sizes.iter().map(|size| size.magnitude(&self.bounds()).max(1));
        if sizes.len() > limits::RANK || magnitudes.fold(1, u64::saturating_mul) > limits::ELEMENTS {
            fail!(Limit, "the limits are {} axes and 2^{} elements", limits::RANK, limits::ELEMENTS.ilog2());
        }
        Ok(())
    }

    pub fn check_shape(&self, shape: &[Size]) -> Result<()> {
        self.check_magnitude(shape)?;
        match shape.iter().find(|size| !self.never_less(size, &0.into())) {
            Some(size) => fail!(Shape, "the size {} may be negative", self.show(size)),
            None => Ok(()),
        }
    }
}

/// The shape of a node whose attributes name no dim, and which is valid at the largest sizes.
pub(crate) fn result(graph: &Graph, node: &Node) -> Result<Vec<Size>> {
    let (symbolic, shapes): (_, Vec<_>) = (&graph.symbolic, node.operands.iter().map(|&x| graph.sizes(x)).collect());
    let mut result = graph.sizes(node.value);
    if !shapes.iter().flatten().any(Size::varies) {
        return Ok(result);
    }
    let misfit = || {
        let shapes: Vec<String> = shapes.iter().map(|shape| show_shape(shape, &symbolic.dims)).collect();
        Error::new(ErrorKind::Shape, format!("the shapes {} do not fit for every size", shapes.join(", ")))
    };
    let require = |holds: bool| if holds { Ok(()) } else { Err(misfit()) };
    let x = &shapes[0];
    let along_fixed = |axis: usize, result: &mut Vec<Size>| {
        if x[axis].varies() {
            fail!(Unsupported, "{} cannot work along an axis that has a run-time size", node.op.name());
        }
        (0..x.len()).filter(|&other| other != axis).for_each(|other| result[other] = x[other].clone());
        Ok(())
    };
    match &node.op {
        &Op::Concat { axis } => {
            require(shapes.iter().all(|shape| (0..x.len()).all(|other| other == axis || shape[other] == x[other])))?;
            result.clone_from(x);
            result[axis] = shapes.iter().fold(0.into(), |sum, shape| &sum + &shape[axis]);
        }
        Op::Pad { pads, .. } => {
            for ((size, extent), [before, after]) in result.iter_mut().zip(x).zip(pads) {
                require(symbolic.never_less(extent, &(-before.min(&0) - after.min(&0)).into()))?;
                *size = extent + &(before + after).into();
            }
        }
        Op::Extend { pads, .. } => {
            for ((size, extent), pad) in result.iter_mut().zip(x).zip(pads).filter(|((_, extent), _)| extent.varies()) {
                if *pad != [0, 0] {
                    fail!(Unsupported, "a run-time size can only be padded with a constant");
                }
                size.clone_from(extent);
            }
        }
        &Op::Sort { axis, .. } => along_fixed(axis, &mut result)?,
        &Op::Bitcast(dtype) if dtype.bytes() != graph.dtype(node.operands[0]).bytes() => {
            along_fixed(x.len() - 1, &mut result)?
        }
        Op::SearchSorted { .. } if x[x.len() - 1].varies() => along_fixed(x.len() - 1, &mut result)?,
        Op::Bincount { .. } => require(shapes.iter().all(|shape| shape == x))?,
        Op::BatchNorm { .. } if shapes.len() < 5 => {
            fail!(Unsupported, "batch_norm needs a given mean and variance if it has run-time sizes")
        }
        op @ (Op::Windowed(_) | Op::GroupNorm { .. } | Op::BatchNorm { .. }) => {
            let channels = if let Op::Windowed(op) = op { x.len() - op.rank() - 1 } else { 1 };
            if x[channels..].iter().chain(shapes[1..].iter().flatten()).any(Size::varies) {
                fail!(Unsupported, "in {}, only the batch may have a run-time size", node.op.name());
            }
            result[0] = x[0].clone();
        }
        op => {
            match op {
                Op::Attention { .. }
                    if shapes[..3].iter().any(|s| s[s.len() - 3].varies()) || x[x.len() - 1].varies() =>
                {
                    fail!(Unsupported, "the number of heads and their depth cannot be run-time sizes")
                }
                Op::Reduce { reduction, axes, .. }
                    if matches!(reduction, Reduction::Max | Reduction::Min) || reduction.is_arg() =>
                {
                    if let Some(&axis) = axes.iter().find(|&&axis| !symbolic.never_less(&x[axis], &1.into())) {
                        fail!(Shape, "{} is not defined where {} is 0", op.name(), symbolic.show(&x[axis]));
                    }
                }
                Op::TakeAlong { axis } => {
                    let fits = |(a, b): (&Size, &Size)| a == b || !a.varies() && !b.varies();
                    require(x.iter().zip(&shapes[1]).enumerate().all(|(other, pair)| other == *axis || fits(pair)))?;
                }
                _ => {}
            }
            result = by_stand_ins(graph, node, &shapes).map_err(|_| misfit())?;
        }
    }
    Ok(result)
}

/// An operator that only compares and copies extents treats a size as it does a number that equals no other extent.
fn by_stand_ins(graph: &Graph, node: &Node, shapes: &[Vec<Size>]) -> Result<Vec<Size>> {
    let all = || shapes.iter().flatten();
    let mut unused = (2u64..).filter(|&number| all().all(|size| *size != number.into()));
    let mut stand_ins: Vec<(&Size, u64)> = Vec::new();
    for size in all() {
        if stand_ins.iter().all(|(known, _)| *known != size) {
            stand_ins
                .extend(size.as_constant().map(|extent| extent as u64).or_else(|| unused.next()).map(|n| (size, n)));
        }
    }
    let (mut scratch, mut operands) = (Graph::default(), node.operands.clone());
    for (position, (operand, shape)) in operands.iter_mut().zip(shapes).enumerate() {
        let extents =
            shape.iter().flat_map(|size| stand_ins.iter().find(|(known, _)| *known == size)).map(|pair| pair.1);
        if let Operand::Value(value) = operand {
            let stand_in = Value::new(position.to_string(), &extents.collect::<Vec<_>>(), graph.value(*value).dtype);
            *value = scratch.add_input(stand_in, false, None)?;
        }
    }
    let size =
        |extent: u64| stand_ins.iter().find(|pair| pair.1 == extent).map_or(extent.into(), |pair| pair.0.clone());
    Ok(infer(&scratch, &node.op, &operands)?.0.into_iter().map(size).collect())
}
