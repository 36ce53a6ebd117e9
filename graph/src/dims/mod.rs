//! Run-time sizes. A graph that has them is the static graph of its largest sizes, and a formula for every extent.
//!
//! Kernels are only ever made for static graphs: [`pad`] gives one that serves a whole box of sizes.

pub(crate) mod infer;
pub mod pad;

use crate::graph::{Graph, Node, Operand, Value, ValueId};
use crate::limits;
use crate::op::Op;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use superopt_ir::error::{Result, fail, nearest, quoted};
use superopt_ir::size::{Dim, Size, check, shape_at};

/// All empty if the graph has no dims.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Symbolic {
    pub dims: Vec<Dim>,
    /// By value.
    pub shapes: Vec<Vec<Size>>,
    /// The start and the stop of each slice that a dim affects.
    pub slices: FxHashMap<ValueId, [Size; 2]>,
}

impl Symbolic {
    pub fn bounds(&self) -> Vec<(u64, u64)> {
        self.dims.iter().map(|dim| (dim.min, dim.max)).collect()
    }

    pub fn largest(&self) -> Vec<u64> {
        self.dims.iter().map(|dim| dim.max).collect()
    }

    pub fn show(&self, size: &Size) -> String {
        size.show(|dim| self.dims[dim].name.clone())
    }
}

/// The operator, for a result of this shape. `ends` are those of a slice.
pub(crate) fn resized(op: &Op, shape: &[u64], ends: Option<[u64; 2]>) -> Op {
    match (op, ends) {
        (Op::Reshape(_), _) => Op::Reshape(shape.to_vec()),
        (Op::Broadcast(_), _) => Op::Broadcast(shape.to_vec()),
        (&Op::Iota { dtype, .. }, _) => Op::Iota { size: shape[0], dtype },
        (&Op::Slice { axis, step, .. }, Some([start, stop])) => Op::Slice { axis, start, stop, step },
        _ => op.clone(),
    }
}

impl Graph {
    pub fn dims(&self) -> &[Dim] {
        &self.symbolic.dims
    }

    /// An operand's shape in terms of the dims.
    pub fn sizes(&self, operand: impl Into<Operand>) -> Vec<Size> {
        let operand = operand.into();
        match operand.value().and_then(|value| self.symbolic.shapes.get(value.0 as usize)) {
            Some(sizes) => sizes.clone(),
            None => self.shape(operand).iter().map(|&extent| extent.into()).collect(),
        }
    }

    /// The static graph for one value of each dim.
    pub fn at(&self, dims: &[u64]) -> Result<Graph> {
        check(self.dims(), dims)?;
        let mut graph = Graph::new(&self.name);
        graph.description.clone_from(&self.description);
        let (mut inputs, mut nodes) = (self.inputs().iter().peekable(), self.nodes().iter().peekable());
        for (handle, value) in (0..).map(ValueId).zip(self.values()) {
            let shape = shape_at(&self.sizes(handle), dims);
            if let Some(input) = inputs.next_if(|input| input.value == handle) {
                graph.add_input_like(Value { shape, ..value.clone() }, input)?;
            } else if let Some(Node { op, operands, .. }) = nodes.next() {
                let ends = self.symbolic.slices.get(&handle).map(|ends| ends.each_ref().map(|end| end.at(dims) as u64));
                graph.add_node(&value.name, resized(op, &shape, ends), operands)?;
            }
        }
        self.outputs().iter().try_for_each(|&output| graph.add_output(output))?;
        self.in_place().iter().try_for_each(|&pair| graph.add_in_place(pair))?;
        Ok(graph)
    }

    /// A value for each dim: the one that is `named`, or else the one that gives an input its shape in `shapes`.
    pub fn settle(&self, named: &BTreeMap<String, u64>, shapes: &BTreeMap<String, Vec<u64>>) -> Result<Vec<u64>> {
        let names = || self.dims().iter().map(|dim| dim.name.as_str());
        if let Some(unknown) = named.keys().find(|name| names().all(|known| known != *name)) {
            fail!(Name, "the graph has no size called {}{}", quoted(unknown), nearest(unknown, names()));
        }
        let only = |dim: &Dim| (dim.min == dim.max).then_some(dim.min);
        let mut known: Vec<Option<u64>> = self.dims().iter().map(|d| named.get(&d.name).copied().or(only(d))).collect();
        for _ in self.dims() {
            for (input, value) in self.inputs().iter().zip(self.input_values()) {
                for (size, &extent) in self.sizes(input.value).iter().zip(shapes.get(&value.name).into_iter().flatten())
                {
                    let size = size.substitute(|dim| known[dim].map_or(Size::dim(dim), Size::from));
                    let terms: Vec<_> = (&size - &extent.into()).terms().collect();
                    if let [(slope, factors), rest @ ..] = &terms[..]
                        && let ([dim], true) = (&factors[..], rest.iter().all(|(_, factors)| factors.is_empty()))
                    {
                        let offset = rest.first().map_or(0, |(offset, _)| *offset);
                        known[*dim] = u64::try_from(offset.saturating_neg() / slope).ok();
                    }
                }
            }
        }
        let value = |(name, value): (&str, Option<u64>)| match value {
            Some(value) => Ok(value),
            None => {
                fail!(Shape, "the size {name} does not follow from the inputs' shapes, so it must be given")
            }
        };
        let values = names().zip(known).map(value).collect::<Result<Vec<_>>>()?;
        check(self.dims(), &values).map(|()| values)
    }

    /// The boxes of sizes that get kernels of their own: first the tuned sizes, then what lies up to each of them.
    /// Together they hold every size, and a call takes the first that holds its own.
    pub fn boxes(&self) -> Result<Vec<Vec<(u64, u64)>>> {
        let tuned = |dim: &Dim| dim.tune.iter().map(|&size| (size, size)).collect::<Vec<_>>();
        let between = |dim: &Dim| {
            let ends = dim.tune.iter().copied().filter(|&size| size < dim.max).chain([dim.max]);
            ends.scan(dim.min, |next, end| Some((std::mem::replace(next, end + 1), end))).collect::<Vec<_>>()
        };
        let count = self.dims().iter().fold(1usize, |count, dim| count.saturating_mul(between(dim).len()));
        if count > limits::TUNED_SIZES {
            fail!(
                Limit,
                "\"tune\" and \"max\" give {count} combinations of sizes; the limit is {}",
                limits::TUNED_SIZES
            );
        }
        let combinations = |choices: &dyn Fn(&Dim) -> Vec<(u64, u64)>| {
            self.dims().iter().map(choices).fold(vec![Vec::new()], |boxes: Vec<Vec<_>>, choices| {
                boxes.iter().flat_map(|start| choices.iter().map(|choice| [&start[..], &[*choice]].concat())).collect()
            })
        };
        let (points, mut rest) = (combinations(&tuned), combinations(&between));
        rest.retain(|bounds| !points.contains(bounds));
        Ok([points, rest].concat())
    }
}
