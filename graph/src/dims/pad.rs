//! One static graph for a whole box of sizes.
//!
//! Each tensor gets its capacity: the largest extents that it has in the box. The invariant is that it holds the true
//! tensor at the low end of every axis, and anything at all in the rest. An operator that mixes elements along an
//! axis therefore masks the rest first, and one that moves them computes where to. The true sizes are extra inputs.

use super::resized;
use crate::build::{Build, highest, lowest};
use crate::graph::{Graph, Node, Operand, Sample, Value, ValueId};
use crate::op::{Op, Reduction, Running, Unary};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use superopt_ir::dtype::DType;
use superopt_ir::error::Result;
use superopt_ir::scalar::Scalar;
use superopt_ir::size::{Bounds, Size};

pub struct Padded {
    /// Its first inputs are the original's, with zeros in their padding.
    pub graph: Graph,
    /// The values of the inputs that follow, each an i64.
    pub sizes: Vec<Size>,
}

/// Numbers that take the type of whatever tensor they meet.
const ZERO: Scalar = Scalar::Bool(false);
const ONE: Scalar = Scalar::Bool(true);

impl Graph {
    pub fn padded(&self, bounds: &Bounds) -> Result<Padded> {
        let mut graph = Graph::new(&self.name);
        graph.description.clone_from(&self.description);
        let mut padder = Padder {
            original: self,
            bounds,
            padded: RefCell::new(Padded { graph, sizes: Vec::new() }),
            handles: FxHashMap::default(),
            zero_padded: FxHashSet::default(),
            name: "",
        };
        for (input, value) in self.inputs().iter().zip(self.input_values()) {
            let value = Value { shape: padder.capacities(&padder.sizes(input.value.into())), ..value.clone() };
            let constant = input.constant && !padder.sizes(input.value.into()).iter().any(Size::varies);
            let handle = padder.padded.get_mut().graph.add_input(value, constant, Some(input.sample))?;
            padder.padded.get_mut().graph.freeze(handle, input.frozen);
            padder.handles.insert(input.value, handle);
            padder.zero_padded.insert(input.value);
        }
        for node in self.nodes() {
            padder.convert(node)?;
        }
        let mut padded = padder.padded.into_inner();
        self.outputs().iter().try_for_each(|output| padded.graph.add_output(padder.handles[output]))?;
        self.in_place().iter().try_for_each(|&pair| padded.graph.add_in_place(pair))?;
        Ok(padded)
    }
}

/// An `Operand` here is one of the original graph, and a `ValueId` that a method returns is of the padded one.
struct Padder<'a> {
    original: &'a Graph,
    bounds: &'a Bounds,
    padded: RefCell<Padded>,
    handles: FxHashMap<ValueId, ValueId>,
    zero_padded: FxHashSet<ValueId>,
    /// Of the node in hand.
    name: &'a str,
}

impl Build for Padder<'_> {
    fn emit(&self, op: Op, operands: &[Operand]) -> Result<ValueId> {
        let name = self.unused_name(&format!("{}.{}", self.name, op.name()));
        self.padded.borrow_mut().graph.add_node(name, op, operands)
    }

    fn describe(&self, value: ValueId) -> Value {
        self.padded.borrow().graph.value(value).clone()
    }
}

impl Padder<'_> {
    fn unused_name(&self, wanted: &str) -> String {
        let graph = &self.padded.borrow().graph;
        let mut name = wanted.to_owned();
        while graph.find(&name).or(self.original.find(&name)).is_some() {
            name += &format!("#{}", graph.values().len());
        }
        name
    }

    fn sizes(&self, operand: Operand) -> Vec<Size> {
        self.original.sizes(operand).iter().map(|size| size.within(self.bounds)).collect()
    }

    fn capacity(&self, size: &Size) -> u64 {
        size.range(self.bounds).1.max(0) as u64
    }

    fn capacities(&self, sizes: &[Size]) -> Vec<u64> {
        sizes.iter().map(|size| self.capacity(size)).collect()
    }

    fn operand(&self, operand: Operand) -> Operand {
        operand.value().map_or(operand, |value| self.handles[&value].into())
    }

    fn tensor(&self, operand: Operand) -> Result<ValueId> {
        match operand {
            Operand::Value(value) => Ok(self.handles[&value]),
            Operand::Number(number) => self.filled(&[], self.original.dtype(operand), number),
        }
    }

    /// A size's true value. Tuning sees the one at the top of the box.
    fn value(&self, size: &Size) -> Result<Operand> {
        if let Some(number) = size.as_constant() {
            return Ok(number.into());
        }
        let name = self.unused_name(&self.original.symbolic.show(size));
        let Padded { graph, sizes } = &mut *self.padded.borrow_mut();
        if let Some(known) = sizes.iter().position(|known| known == size) {
            return Ok(graph.inputs()[self.original.inputs().len() + known].value.into());
        }
        let top = size.at(&self.bounds.iter().map(|&(_, high)| high).collect::<Vec<_>>());
        sizes.push(size.clone());
        let sample = Sample::integers(top, top + 1);
        graph.add_input(Value::new(name, &[], DType::I64), false, Some(sample)).map(Operand::from)
    }

    /// `x`, whose true shape is `sizes`, with `fill` in its padding along `axes`.
    fn mask(&self, mut x: ValueId, sizes: &[Size], axes: &[usize], fill: Scalar) -> Result<ValueId> {
        for (axis, size) in sizes.iter().enumerate().filter(|(axis, size)| axes.contains(axis) && size.varies()) {
            x = self.select(self.less(self.positions(&self.shape(x), axis)?, self.value(size)?)?, x, fill)?;
        }
        Ok(x)
    }

    fn masked(&self, operand: Operand, axes: &[usize], fill: Scalar) -> Result<Operand> {
        match operand.value() {
            Some(x) if fill != ZERO || !self.zero_padded.contains(&x) => {
                self.mask(self.handles[&x], &self.sizes(operand), axes, fill).map(Operand::from)
            }
            _ => Ok(self.operand(operand)),
        }
    }

    fn convert(&mut self, node: &Node) -> Result<()> {
        self.name = &self.original.value(node.value).name;
        let first_new = self.padded.borrow().graph.values().len();
        let mut result = self.node(node).map_err(|error| error.about("node", self.name))?;
        if (result.0 as usize) < first_new {
            result = self.apply(Op::Reshape(self.shape(result)), &[result])?;
        }
        self.padded.get_mut().graph.rename(result, self.name);
        self.handles.insert(node.value, result);
        let is_zero_padded = |x: &Operand| x.value().is_some_and(|x| self.zero_padded.contains(&x));
        if matches!(node.op, Op::Transpose(_) | Op::Cast(_) | Op::Narrow(_)) && node.operands.iter().all(is_zero_padded)
        {
            self.zero_padded.insert(node.value);
        }
        Ok(())
    }

    fn node(&self, node: &Node) -> Result<ValueId> {
        let (given, result) = (&node.operands[..], self.sizes(node.value.into()));
        let shapes: Vec<Vec<Size>> = given.iter().map(|&operand| self.sizes(operand)).collect();
        let varies = |axis: usize| shapes[0].get(axis).is_some_and(Size::varies);
        let from_end = |operand: usize, back: usize| shapes[operand].len().saturating_sub(back);
        let dtype = self.original.value(node.value).dtype;
        let mut operands: Vec<Operand> = given.iter().map(|&operand| self.operand(operand)).collect();
        let hidden = Scalar::real(f64::NEG_INFINITY);
        match &node.op {
            Op::Reduce { reduction: Reduction::Mean, axes, keepdims } if axes.iter().any(|&axis| varies(axis)) => {
                return self.cast(self.mean(self.tensor(given[0])?, &shapes[0], axes, *keepdims)?, dtype);
            }
            Op::Reduce { reduction, axes, .. } => {
                let fill = match reduction {
                    Reduction::Sum | Reduction::Mean => ZERO,
                    Reduction::Prod => ONE,
                    Reduction::Max | Reduction::ArgMax => lowest(self.original.dtype(given[0])),
                    Reduction::Min | Reduction::ArgMin => highest(self.original.dtype(given[0])),
                    Reduction::LogSumExp => hidden,
                };
                operands[0] = self.masked(given[0], axes, fill)?;
            }
            &Op::Scan { running, axis, reverse: true } if result.get(axis).is_some_and(Size::varies) => {
                let fill = match running {
                    Running::Sum | Running::Recurrence => ZERO,
                    Running::Prod => ONE,
                    Running::Max | Running::LogSumExp => lowest(dtype),
                    Running::Min => highest(dtype),
                };
                for (position, &operand) in given.iter().enumerate() {
                    let x = self.apply(Op::Broadcast(self.capacities(&result)), &[self.tensor(operand)?])?;
                    // The last true factor of a recurrence is not used either.
                    let mut sizes = result.clone();
                    sizes[axis] = &sizes[axis] - &Size::from((given.len() - 1 - position) as u64);
                    operands[position] = self.mask(x, &sizes, &[axis], fill)?.into();
                }
            }
            Op::Softmax { axis } | Op::LogSoftmax { axis } => operands[0] = self.masked(given[0], &[*axis], hidden)?,
            Op::RmsNorm { eps } | Op::LayerNorm { eps } if varies(from_end(0, 1)) => {
                return self.cast(self.norm(node, &shapes[0], *eps)?, dtype);
            }
            Op::Matmul | Op::WideMatmul | Op::Linear => {
                operands[0] = self.masked(given[0], &[from_end(0, 1)], ZERO)?;
                operands[1] = self.masked(given[1], &[from_end(1, if node.op == Op::Linear { 1 } else { 2 })], ZERO)?;
            }
            Op::Einsum(equation) => {
                for (position, letters) in equation.operands.iter().enumerate() {
                    let summed = (0..letters.len()).filter(|&axis| !equation.result.contains(&letters[axis]));
                    operands[position] = self.masked(given[position], &summed.collect::<Vec<_>>(), ZERO)?;
                }
            }
            &Op::Attention { scale, causal }
                if shapes[1][from_end(1, 2)].varies() || causal && varies(from_end(0, 2)) =>
            {
                return self.attention(given, &shapes, scale, causal);
            }
            Op::Gather { axis } | Op::TakeAlong { axis } if varies(*axis) => {
                let (size, outside) = (self.value(&shapes[0][*axis])?, self.capacity(&shapes[0][*axis]) as i64);
                let index = self.counted_from_end(self.tensor(given[1])?, size)?;
                let inside = self.and(self.at_most(0, index)?, self.less(index, size)?)?;
                operands[1] = self.select(inside, index, outside)?.into();
            }
            &Op::Scatter { axis } | &Op::Accumulate { axis, .. } if shapes[1].iter().any(Size::varies) => {
                let index = self.cast(self.tensor(given[1])?, DType::I64)?;
                operands[1] = self.mask(index, &shapes[1], &[axis.min(from_end(1, 1))], Scalar::Int(-1))?.into();
            }
            Op::Bincount { .. } => {
                let index = self.cast(self.tensor(given[0])?, DType::I64)?;
                operands[0] = self.mask(index, &shapes[0], &[0], Scalar::Int(-1))?.into();
            }
            Op::Pad { pads, value } => {
                let extended: Vec<usize> = (0..pads.len()).filter(|&axis| pads[axis][1] > 0).collect();
                operands[0] = self.masked(given[0], &extended, value.cast(dtype))?;
            }
            &Op::Concat { axis } if shapes[..shapes.len() - 1].iter().any(|shape| shape[axis].varies()) => {
                return self.concat(given, axis, &self.capacities(&result), dtype);
            }
            &Op::Slice { axis, step, .. } if let Some([start, _]) = self.original.symbolic.slices.get(&node.value) => {
                let (x, start, count) =
                    (self.tensor(given[0])?, start.within(self.bounds), self.capacity(&result[axis]));
                let span = (count * step).saturating_sub(step - 1);
                return match start.as_constant().map(|start| start as u64) {
                    Some(start) if start + span <= self.shape(x)[axis] => {
                        self.slice(x, axis, start..start + span, step)
                    }
                    _ => {
                        self.gather(x, axis, self.add(self.mul(self.iota(count)?, step as i64)?, self.value(&start)?)?)
                    }
                };
            }
            Op::Reshape(_) if shapes[0].iter().chain(&result).any(Size::varies) => {
                return self.regroup(self.tensor(given[0])?, &shapes[0], &result);
            }
            _ => {}
        }
        self.emit(resized(&node.op, &self.capacities(&result), None), &operands)
    }

    /// In f32.
    fn mean(&self, x: ValueId, sizes: &[Size], axes: &[usize], keepdims: bool) -> Result<ValueId> {
        let terms = self.mask(self.cast(x, DType::F32)?, sizes, axes, ZERO)?;
        let count = self.value(&Size::product(axes.iter().map(|&axis| &sizes[axis])))?;
        self.div(self.reduce(Reduction::Sum, terms, axes, keepdims)?, count)
    }

    fn norm(&self, node: &Node, sizes: &[Size], eps: f64) -> Result<ValueId> {
        let mean = |x| self.mean(x, sizes, &[sizes.len() - 1], true);
        let mut x = self.cast(self.tensor(node.operands[0])?, DType::F32)?;
        if matches!(node.op, Op::LayerNorm { .. }) {
            x = self.sub(x, mean(x)?)?;
        }
        x = self.mul(x, self.unary(Unary::Rsqrt, self.add(mean(self.mul(x, x)?)?, eps)?)?)?;
        x = node.operands.get(1).map_or(Ok(x), |&gain| self.mul(x, self.operand(gain)))?;
        node.operands.get(2).map_or(Ok(x), |&bias| self.add(x, self.operand(bias)))
    }

    fn attention(&self, given: &[Operand], shapes: &[Vec<Size>], scale: f64, causal: bool) -> Result<ValueId> {
        let [q, k, v] = [0, 1, 2].map(|operand| shapes[operand].len() - 2);
        let (rows, keys) = (&shapes[0][q], &shapes[1][k]);
        let key = self.iota(self.capacity(keys))?;
        let visible = if causal {
            let row = self.along(self.iota(self.capacity(rows))?, 0, 2)?;
            self.at_most(self.sub(key, row)?, self.value(&(keys - rows))?)?
        } else {
            self.less(key, self.value(keys)?)?
        };
        let (mask, key) = match given.get(3) {
            None => (visible, self.operand(given[1])),
            Some(&mask) if self.original.dtype(mask) == DType::Bool => {
                (self.and(visible, self.operand(mask))?, self.operand(given[1]))
            }
            // A bias of -inf would not hide a NaN.
            Some(&bias) => {
                (self.select(visible, self.operand(bias), f64::NEG_INFINITY)?, self.masked(given[1], &[k], ZERO)?)
            }
        };
        let operands = [self.operand(given[0]), key, self.masked(given[2], &[v], ZERO)?, mask.into()];
        let y = self.emit(Op::Attention { scale, causal: false }, &operands)?;
        if keys.range(self.bounds).0 > 0 { Ok(y) } else { self.select(self.less(0, self.value(keys)?)?, y, ZERO) }
    }

    fn concat(&self, segments: &[Operand], axis: usize, shape: &[u64], dtype: DType) -> Result<ValueId> {
        let (positions, length) = (self.iota(shape[axis])?, shape[axis] as i64);
        let (mut joined, mut start) = (self.filled(shape, dtype, ZERO)?, Size::default());
        for &segment in segments {
            let x = self.cast(self.tensor(segment)?, dtype)?;
            let placed = match start.as_constant() {
                Some(start) => self.pad_axis(x, axis, [start, length - start - self.shape(x)[axis] as i64], ZERO)?,
                None => self.gather(x, axis, self.sub(positions, self.value(&start)?)?)?,
            };
            let is_earlier = self.along(self.less(positions, self.value(&start)?)?, axis, shape.len())?;
            joined = self.select(is_earlier, joined, placed)?;
            start = &start + &self.sizes(segment)[axis];
        }
        Ok(joined)
    }

    /// A reshape, as groups of axes that keep their elements. Padding at the end of a group can stay where it is.
    fn regroup(&self, x: ValueId, from: &[Size], to: &[Size]) -> Result<ValueId> {
        let result = self.capacities(to);
        if result.contains(&0) {
            return self.filled(&result, self.dtype(x), ZERO);
        }
        let [from, to] =
            [from, to].map(|sizes| Vec::from_iter(sizes.iter().filter(|&size| *size != 1.into()).cloned()));
        let (mut groups, mut done) = (Vec::new(), (0, 0));
        for cut in (1..=from.len()).flat_map(|i| (1..=to.len()).map(move |j| (i, j))) {
            if cut.0 > done.0 && cut.1 > done.1 && Size::product(&from[..cut.0]) == Size::product(&to[..cut.1]) {
                groups.push((&from[done.0..cut.0], &to[done.1..cut.1]));
                done = cut;
            }
        }
        let room = |sizes: &[Size]| self.capacities(sizes).iter().product::<u64>();
        let stays = |(from, to): &(&[Size], &[Size])| {
            room(from) == room(to) && (from == to || !from[1..].iter().chain(&to[1..]).any(Size::varies))
        };
        if groups.iter().all(stays) {
            return self.reshape(x, &result);
        }
        let mut x = self.reshape(x, &groups.iter().map(|(from, _)| room(from)).collect::<Vec<_>>())?;
        for (axis, &(from, to)) in groups.iter().enumerate().filter(|(_, group)| !stays(group)) {
            let mut offset = self.iota(self.capacity(&to[0]))?;
            for size in &to[1..] {
                let rows = self.mul(self.along(offset, 0, 2)?, self.value(size)?)?;
                offset = self.along(self.add(rows, self.iota(self.capacity(size))?)?, 0, 1)?;
            }
            let mut source = self.floor_div(offset, self.value(&Size::product(&from[1..]))?)?;
            for (inner, size) in from.iter().enumerate().skip(1) {
                let above = self.floor_div(offset, self.value(&Size::product(&from[inner + 1..]))?)?;
                let digit = self.modulo(above, self.value(size)?)?;
                source = self.add(self.mul(source, self.capacity(size) as i64)?, digit)?;
            }
            x = self.gather(x, axis, source)?;
        }
        self.reshape(x, &result)
    }
}
