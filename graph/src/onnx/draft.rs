//! The graph under construction, with the value of every small tensor that does not depend on an input.

use super::Model;
use crate::graph::{Graph, Operand, Sample, Value, ValueId};
use crate::interpret::{Precision, interpret};
use crate::limits;
use crate::op::Op;
use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::array::Array;
use superopt_ir::dtype::Kind;
use superopt_ir::error::{Error, Result};

/// Names are numbers here. A model's own need not be unique once its functions are inlined.
#[derive(Default)]
pub(super) struct Draft {
    pub graph: Graph,
    /// The name that each value would like to have.
    names: Vec<String>,
    known: FxHashMap<ValueId, Array>,
    folded_elements: u64,
}

fn anonymous(error: Error) -> Error {
    Error { subject: None, ..error }
}

impl Draft {
    pub fn input(&mut self, value: Value, constant: bool) -> Result<ValueId> {
        let numbered = Value { name: self.names.len().to_string(), ..value };
        let added = self.graph.add_input(numbered, constant, None).map_err(anonymous)?;
        self.names.push(value.name);
        Ok(added)
    }

    pub fn constant(&mut self, name: &str, array: Array) -> Result<ValueId> {
        let value = self.input(Value::new(name, &array.shape, array.dtype), true)?;
        self.known.insert(value, array);
        Ok(value)
    }

    pub fn node(&mut self, name: String, op: Op, operands: &[Operand]) -> Result<ValueId> {
        let value = self.graph.add_node(self.names.len().to_string(), op.clone(), operands).map_err(anonymous)?;
        self.names.push(name);
        let tensors = || operands.iter().filter_map(|operand| operand.value());
        let elements = tensors().chain([value]).map(|tensor| self.graph.value(tensor).elements()).sum::<u64>();
        let may_be_slow = matches!(op, Op::Attention { .. } | Op::Windowed(_));
        if !may_be_slow
            && tensors().all(|tensor| self.known.contains_key(&tensor))
            && elements <= limits::FOLDED_ELEMENTS.min(limits::FOLDED_IN_ALL - self.folded_elements)
        {
            self.folded_elements += elements;
            self.known.insert(value, self.evaluate(op, operands).map_err(anonymous)?);
        }
        Ok(value)
    }

    fn evaluate(&self, op: Op, operands: &[Operand]) -> Result<Array> {
        let (mut graph, mut inputs, mut operands) = (Graph::default(), Vec::new(), operands.to_vec());
        for operand in &mut operands {
            let Some(array) = operand.value().map(|value| &self.known[&value]) else { continue };
            *operand =
                graph.add_input(Value::new(inputs.len().to_string(), &array.shape, array.dtype), true, None)?.into();
            inputs.push(array.clone());
        }
        let result = graph.add_node("result", op, &operands)?;
        graph.add_output(result)?;
        Ok(interpret(&graph, &inputs, Precision::OpByOp)?.remove(0))
    }

    pub fn known(&self, value: ValueId) -> Option<&Array> {
        self.known.get(&value)
    }

    pub fn rename(&mut self, value: ValueId, name: &str) {
        self.names[value.0 as usize] = name.into();
    }

    /// The value of a tensor of one element, which becomes a literal.
    fn single(&self, value: ValueId) -> Option<&Array> {
        self.known(value).filter(|array| array.len() == 1)
    }

    /// The model's inputs, then the weights and nodes that the outputs need.
    pub fn finish(mut self, name: &str, outputs: &[(&str, ValueId)]) -> Result<Model> {
        let mut live: FxHashSet<ValueId> = outputs.iter().map(|&(_, value)| value).collect();
        for node in self.graph.nodes().iter().rev() {
            if live.contains(&node.value) && self.single(node.value).is_none() {
                live.extend(node.operands.iter().filter_map(|operand| operand.value()));
            }
        }
        let names = self.unique_names(outputs);
        let mut model = Model { graph: Graph::new(name), weights: Default::default() };
        let mut handles = FxHashMap::default();
        for input in self.graph.inputs().iter().filter(|input| !input.constant || live.contains(&input.value)) {
            let name = &names[input.value.0 as usize];
            let handle = match self.known.remove(&input.value) {
                Some(array) if array.len() == 1 => model.graph.add_node(name, Op::Literal(array), &[])?,
                weight => {
                    let value = Value { name: name.clone(), ..self.graph.value(input.value).clone() };
                    let sample = weight.as_ref().and_then(sample_like);
                    model.weights.extend(weight.map(|array| (name.clone(), array)));
                    model.graph.add_input(value, input.constant, sample)?
                }
            };
            handles.insert(input.value, handle);
        }
        for node in self.graph.nodes().iter().filter(|node| live.contains(&node.value)) {
            let (op, operands) = match self.single(node.value) {
                Some(array) => (Op::Literal(array.clone()), &[][..]),
                None => (node.op.clone(), &node.operands[..]),
            };
            let operands: Vec<Operand> =
                operands.iter().map(|o| o.value().map_or(*o, |v| handles[&v].into())).collect();
            handles.insert(node.value, model.graph.add_node(&names[node.value.0 as usize], op, &operands)?);
        }
        for &(name, value) in outputs {
            let copy = Op::Reshape(self.graph.value(value).shape.clone());
            let found = model.graph.find(name);
            let output = found.map_or_else(|| model.graph.add_node(name, copy, &[handles[&value].into()]), Ok)?;
            model.graph.add_output(output)?;
        }
        Ok(model)
    }

    /// Inputs and outputs keep their names, and the others give way.
    fn unique_names(&self, outputs: &[(&str, ValueId)]) -> Vec<String> {
        let inputs = self.graph.inputs().iter().filter(|input| !input.constant);
        let inputs = inputs.map(|input| (self.names[input.value.0 as usize].as_str(), input.value));
        let owners: FxHashMap<&str, ValueId> = outputs.iter().copied().chain(inputs).collect();
        let mut taken: FxHashSet<String> = owners.keys().map(|&name| name.into()).collect();
        let mut repeats: FxHashMap<&str, usize> = FxHashMap::default();
        let unique = (0..).zip(&self.names).map(|(number, wanted)| {
            let mut name = wanted.clone();
            while owners.get(name.as_str()) != Some(&ValueId(number)) && !taken.insert(name.clone()) {
                name = format!("{wanted}#{}", repeats.entry(wanted).and_modify(|count| *count += 1).or_insert(2));
            }
            name
        });
        unique.collect()
    }
}

/// Test data of a weight's size. A positive one, such as a variance, stays positive.
fn sample_like(array: &Array) -> Option<Sample> {
    const LOOKED_AT: usize = 4099;
    if array.dtype.kind() != Kind::Real {
        let values = || array.values().map(|value| value.to_i64());
        return Some(Sample::integers(values().min()?, values().max()?.checked_add(1)?));
    }
    let some = (0..array.len()).step_by(array.len().div_ceil(LOOKED_AT) | 1).map(|at| array.get(at).to_f64());
    let values: Vec<f64> = some.filter(|value| value.is_finite()).collect();
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    let std = (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64).sqrt();
    let std = if values.iter().all(|&value| value > 0.0) { std.min(mean / 8.0) } else { std };
    let short = |value: f64| format!("{value:.1e}").parse().ok().filter(|value: &f64| value.is_finite());
    Some(Sample::Normal { mean: short(mean)?, std: short(std)? })
}
