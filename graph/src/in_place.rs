//! Outputs that live in an input's buffer.
//!
//! The search never sees them. It gets a graph that is opened at each scatter into such a buffer: the scatter's index
//! and rows are outputs, and its result is an input. `superopt_codegen::wrap` closes the gaps in the plan.

use crate::graph::{Graph, Operand, ValueId};
use crate::op::{Binary, Op};
use rustc_hash::FxHashMap;
use superopt_ir::error::{Result, fail, quoted};
use superopt_ir::launch::InPlace;
use superopt_ir::scalar::Scalar;

/// A position among the opened graph's inputs or outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Input(usize),
    Output(usize),
}

/// A scatter into an input's buffer, which it may see in another shape.
#[derive(Clone, Debug)]
pub struct Update {
    pub pair: InPlace,
    /// The opened graph's input that stands for its result.
    pub result: usize,
    pub axis: usize,
    pub index: Port,
    pub rows: Port,
}

pub struct Opened {
    /// Its inputs are the original's, and then the result of each update.
    pub graph: Graph,
    /// In an order in which they can be made.
    pub updates: Vec<Update>,
    /// Which of the original's outputs each of its first outputs is. Those that follow serve updates.
    pub outputs: Vec<usize>,
}

impl Opened {
    /// Pairs of an input and an output, such that no kernel can read the first until an earlier one has written the
    /// second. The nodes are in an order that allows this.
    pub fn waits(&self) -> Vec<(usize, usize)> {
        let first = self.graph.inputs().len() - self.updates.len();
        let mut waits: Vec<(usize, usize)> = Vec::new();
        for (input, update) in (first..).zip(&self.updates) {
            for port in [update.index, update.rows] {
                match port {
                    Port::Output(output) => waits.push((input, output)),
                    Port::Input(earlier) => {
                        waits.extend(waits.clone().iter().filter(|wait| wait.0 == earlier).map(|wait| (input, wait.1)));
                    }
                }
            }
        }
        waits
    }
}

impl Graph {
    pub(crate) fn check_in_place(&self, pair: InPlace) -> Result<()> {
        let (Some(&output), Some(input)) = (self.outputs().get(pair.output), self.inputs().get(pair.input)) else {
            fail!(Name, "the graph has no output {} or no input {}", pair.output, pair.input)
        };
        let (new, old) = (self.value(output), self.value(input.value));
        let (new_name, old_name) = (quoted(&new.name), quoted(&old.name));
        if input.constant {
            fail!(Type, "{new_name} cannot live in {old_name}, which is constant");
        }
        if (new.dtype, self.sizes(output)) != (old.dtype, self.sizes(input.value)) {
            fail!(Shape, "{new_name} cannot live in {old_name}, which has another shape or type");
        }
        if self.in_place().iter().any(|other| other.output == pair.output || other.input == pair.input) {
            fail!(Name, "{new_name} or {old_name} is listed twice in \"in_place\"");
        }
        Ok(())
    }

    fn before_reshapes(&self, value: ValueId) -> ValueId {
        let source = |&value: &ValueId| {
            let node = &self.nodes()[self.nodes().binary_search_by_key(&value.0, |node| node.value.0).ok()?];
            matches!(node.op, Op::Reshape(_)).then(|| node.operands[0].value())?
        };
        std::iter::successors(Some(value), source).last().unwrap_or(value)
    }

    /// The earliest value with the same elements in the same order. An index that is an input is known from the start.
    fn same_elements(&self, value: ValueId) -> ValueId {
        let node_of = |value| self.nodes().iter().rfind(|node| node.value == value);
        let is_zero = |operand: Operand| match operand {
            Operand::Number(number) => number == Scalar::Int(0),
            Operand::Value(value) => node_of(value).is_some_and(|node| matches!(node.op, Op::Iota { size: 1, .. })),
        };
        let source = |&value: &ValueId| {
            let node = node_of(value)?;
            let source = match (&node.op, &node.operands[..]) {
                (Op::Reshape(_), &[source]) => source,
                (Op::Binary(Binary::Add), &[zero, source] | &[source, zero]) if is_zero(zero) => source,
                _ => return None,
            };
            source.value().filter(|&source| self.value(source).dtype == self.value(value).dtype)
        };
        std::iter::successors(Some(value), source).last().unwrap_or(value)
    }

    /// The graph must have no dims.
    pub fn opened(&self) -> Result<Opened> {
        if self.in_place().is_empty() {
            return Ok(Opened {
                graph: self.clone(),
                updates: Vec::new(),
                outputs: (0..self.outputs().len()).collect(),
            });
        }
        let mut graph = Graph::new(&self.name);
        let mut handles: FxHashMap<ValueId, ValueId> = FxHashMap::default();
        for (input, value) in self.inputs().iter().zip(self.input_values()) {
            handles.insert(input.value, graph.add_input_like(value.clone(), input)?);
        }
        let mut scatters = Vec::new();
        for node in self.nodes() {
            let operands: Vec<Operand> =
                node.operands.iter().map(|o| o.value().map_or(*o, |v| handles[&v].into())).collect();
            let is_updated = |pair: &&InPlace| {
                self.before_reshapes(self.outputs()[pair.output]) == node.value
                    && node.operands[0].value().map(|old| self.before_reshapes(old))
                        == Some(self.inputs()[pair.input].value)
            };
            let value = self.value(node.value);
            let handle = match (&node.op, &operands[..]) {
                (&Op::Scatter { axis }, &[_, Operand::Value(index), Operand::Value(rows)])
                    if let Some(&pair) = self.in_place().iter().find(is_updated)
                        && graph.shape(index.into()).len() <= 1 =>
                {
                    scatters.push((pair, graph.inputs().len(), axis, graph.same_elements(index), rows));
                    graph.add_input(value.clone(), false, Some(self.inputs()[pair.input].sample))?
                }
                _ => graph.add_node(&value.name, node.op.clone(), &operands)?,
            };
            handles.insert(node.value, handle);
        }
        let is_computed = |output: &usize| scatters.iter().all(|(pair, ..)| pair.output != *output);
        let outputs: Vec<usize> = (0..self.outputs().len()).filter(is_computed).collect();
        outputs.iter().try_for_each(|&output| graph.add_output(handles[&self.outputs()[output]]))?;
        let mut port = |value: ValueId| {
            if let Some(input) = graph.inputs().iter().position(|input| input.value == value) {
                return Ok(Port::Input(input));
            }
            match graph.outputs().iter().position(|&output| output == value) {
                Some(output) => Ok(Port::Output(output)),
                None => graph.add_output(value).map(|()| Port::Output(graph.outputs().len() - 1)),
            }
        };
        let update = |(pair, result, axis, index, rows)| {
            Ok(Update { pair, result, axis, index: port(index)?, rows: port(rows)? })
        };
        let updates = scatters.into_iter().map(update).collect::<Result<_>>()?;
        Ok(Opened { graph, updates, outputs })
    }
}
