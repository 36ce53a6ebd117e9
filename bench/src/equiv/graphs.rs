//! A formula as a graph: as it stands for the prover, and guarded for the interpreter.

use super::formula::Formula;
use super::operators::{Hazard, Operator, SIDE};
use serde_json::{Value, json};
use std::collections::HashMap;
use superopt_graph::Graph;

/// What rounding may have made of 0, and what is so large that it absorbs other terms.
const IS_EXTREME: &str = "(or (and (ne $0 0) (lt (abs $0) 1e-7)) (and (gt (abs $0) 1e7) (lt (abs $0) inf)))";
const IS_IN_DOUBT: &str = "(not (or (eq $0 $1) (gt (abs (sub $0 $1)) 1e-7)))";

struct Writer {
    /// That of every value.
    shape: Vec<u64>,
    is_guarded: bool,
    nodes: Vec<Value>,
    written: HashMap<Formula, Value>,
    doubts: Vec<Value>,
}

/// With an output for each formula.
pub fn plain(formulas: &[Formula]) -> Graph {
    graph(formulas, vec![SIDE, SIDE], false)
}

/// The same for many draws at once.
pub fn batched(formulas: &[Formula], draws: u64) -> Graph {
    graph(formulas, vec![draws, SIDE, SIDE], false)
}

/// Evaluates many draws at once. The first output is NaN wherever the formula is undefined or f64 cannot follow it.
/// Any further one is true where that happened to a truth value or an integer, which spoils its draw.
pub fn guarded(formula: &Formula, draws: u64) -> Graph {
    graph(std::slice::from_ref(formula), vec![draws, SIDE, SIDE], true)
}

fn graph(formulas: &[Formula], shape: Vec<u64>, is_guarded: bool) -> Graph {
    let column = [&shape[..shape.len() - 1], &[1]].concat();
    let inputs = [("x", "f32"), ("y", "f32"), ("g", "f32"), ("m", "bool"), ("n", "bool"), ("k", "i32")].map(
        |(name, dtype)| json!({"name": name, "dtype": dtype, "shape": if name == "g" { &column } else { &shape }}),
    );
    let mut writer = Writer { shape, is_guarded, nodes: Vec::new(), written: HashMap::new(), doubts: Vec::new() };
    let results = formulas.iter().map(|formula| writer.formula(formula)).collect();
    let file = json!({"inputs": inputs, "nodes": writer.nodes, "outputs": ([results, writer.doubts].concat())});
    superopt_graph::parse(file.to_string().as_bytes(), "fuzzed").expect("the operators' definitions are valid")
}

fn word(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

impl Writer {
    /// The name of the formula's value.
    fn formula(&mut self, formula: &Formula) -> Value {
        if let Some(known) = self.written.get(formula) {
            return known.clone();
        }
        let operator = Operator::named(formula.head);
        let operands: Vec<Value> = formula.operands.iter().map(|operand| self.formula(operand)).collect();
        let mut result = match operator.definition {
            "" if operands.is_empty() => operator.name.into(),
            "" => self.node(operator.name, operands.clone()),
            definition => self.template(definition, &operands),
        };
        if self.is_guarded && !operands.is_empty() {
            result = self.guard(operator, &operands, result);
        }
        self.written.insert(formula.clone(), result.clone());
        result
    }

    fn guard(&mut self, operator: &Operator, operands: &[Value], mut result: Value) -> Value {
        let mut spoilers = Vec::new();
        match operator.hazard {
            Hazard::None => {}
            Hazard::Where(condition) => spoilers.push(self.template(condition, operands)),
            Hazard::Jump(a, b) => {
                let sides = [a, b].map(|side| self.template(side, operands));
                let doubt = self.template(IS_IN_DOUBT, &sides);
                self.doubts.push(doubt);
            }
        }
        if operator.kinds.starts_with('R') {
            spoilers.push(self.template(IS_EXTREME, std::slice::from_ref(&result)));
        }
        for spoiler in spoilers {
            result = self.node("where", vec![spoiler, "nan".into(), result]);
        }
        result
    }

    fn template(&mut self, text: &'static str, operands: &[Value]) -> Value {
        self.expand(&Formula::parse(text), operands)
    }

    fn expand(&mut self, template: &Formula, operands: &[Value]) -> Value {
        if let Some(position) = template.head.strip_prefix('$') {
            return operands[position.parse::<usize>().expect("an operand's position")].clone();
        }
        if template.operands.is_empty() && !template.head.contains(':') {
            return word(template.head);
        }
        let inputs = template.operands.iter().map(|part| self.expand(part, operands)).collect();
        self.node(template.head, inputs)
    }

    fn node(&mut self, head: &str, inputs: Vec<Value>) -> Value {
        let (name, op) = (format!("t{}", self.nodes.len()), head.split(':').next());
        let mut node = json!({"name": name, "op": op, "inputs": inputs});
        head.split(':').filter_map(|part| part.split_once('=')).for_each(|(key, text)| node[key] = word(text));
        if head == "full" {
            (node["op"], node["shape"]) = (json!("broadcast"), json!(self.shape));
        }
        self.nodes.push(node);
        name.into()
    }
}
