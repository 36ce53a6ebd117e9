//! Goes through a model's nodes in order, inlining its functions and the branches that it is known to take.

use super::call::Call;
use super::draft::Draft;
use super::proto::{self, Attribute, AttributeKind};
use super::{data, ops};
use crate::graph::{Value, ValueId};
use crate::limits;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;
use superopt_ir::error::{Result, fail, nearest, quoted};

const OPSETS: RangeInclusive<i64> = 11..=29;

pub(super) struct Walk<'a> {
    pub draft: Draft,
    path: &'a Path,
    /// By domain, name and overload.
    functions: FxHashMap<[&'a str; 3], &'a proto::Function>,
    opset: i64,
    nodes_seen: usize,
}

#[derive(Clone, Copy)]
enum Binding<'a> {
    Value(ValueId),
    /// Read when a node first needs it.
    Initializer(&'a proto::Tensor),
    /// An optional input that a function's caller left out.
    Absent,
}

/// What the nodes of a graph or a function can name.
#[derive(Default)]
struct Scope<'a> {
    tensors: FxHashMap<&'a str, Binding<'a>>,
    attributes: FxHashMap<&'a str, &'a Attribute>,
    opset: i64,
    depth: usize,
}

fn is_standard(domain: &str) -> bool {
    domain.is_empty() || domain == "ai.onnx"
}

fn opset(imports: &[proto::Opset]) -> Result<Option<i64>> {
    match imports.iter().find(|import| is_standard(&import.domain)).map(|import| import.version) {
        Some(version) if !OPSETS.contains(&version) => fail!(
            Unsupported,
            "the model is of opset {version}, and this superopt reads {} to {}; onnx.version_converter can convert it",
            OPSETS.start(),
            OPSETS.end()
        ),
        version => Ok(version),
    }
}

impl<'a> Walk<'a> {
    /// Fails, naming them all, if the model needs operators that are not supported.
    pub fn new(model: &'a proto::Model, graph: &'a proto::Graph, path: &'a Path) -> Result<Self> {
        let functions = model.functions.iter().map(|f| ([&f.domain[..], &f.name, &f.overload], f)).collect();
        let mut walk = Walk { draft: Draft::default(), path, functions, opset: 0, nodes_seen: 0 };
        let (mut pending, mut entered) = (vec![&graph.nodes], FxHashSet::default());
        let mut missing: BTreeMap<String, usize> = BTreeMap::new();
        while let Some(nodes) = pending.pop() {
            for node in nodes {
                pending.extend(node.attributes.iter().filter_map(|attribute| Some(&attribute.graph.as_ref()?.nodes)));
                match walk.function(node) {
                    Some(function) if entered.insert(std::ptr::from_ref(function)) => pending.push(&function.nodes),
                    Some(_) => {}
                    None if !is_standard(&node.domain) => {
                        *missing.entry(format!("{}.{}", node.domain, node.op)).or_default() += 1;
                    }
                    None if ops::operators().any(|name| name == node.op) => {}
                    None => *missing.entry(node.op.clone()).or_default() += 1,
                }
            }
        }
        let version = opset(&model.opsets)?;
        if !missing.is_empty() {
            let counted = |(name, count): (&String, &usize)| format!("{} ({count})", quoted(name).replace('"', ""));
            let list = missing.iter().map(counted).collect::<Vec<_>>().join(", ");
            fail!(Unsupported, "these operators are not supported (with the number of nodes): {list}");
        }
        let Some(version) = version.or(Some(*OPSETS.end()).filter(|_| !model.opsets.is_empty())) else {
            fail!(Syntax, "the model does not name its opset; the file may be cut short")
        };
        walk.opset = version;
        Ok(walk)
    }

    fn function(&self, node: &'a proto::Node) -> Option<&'a proto::Function> {
        self.functions.get(&[&node.domain[..], &node.op, &node.overload]).copied()
    }

    pub fn main(&mut self, graph: &'a proto::Graph, inputs: Vec<Value>) -> Result<Vec<ValueId>> {
        let mut scope = Scope { opset: self.opset, ..Scope::default() };
        let mut inputs = inputs.into_iter().peekable();
        for name in graph.inputs.iter().map(|declared| declared.name.as_str()) {
            let Some(value) = inputs.next_if(|value| value.name == name) else { continue };
            let bound = self.draft.input(value, false).and_then(|value| scope.bind(name, Binding::Value(value)));
            bound.map_err(|error| error.about("input", name))?;
        }
        self.graph(graph, &mut scope)
    }

    fn graph(&mut self, graph: &'a proto::Graph, scope: &mut Scope<'a>) -> Result<Vec<ValueId>> {
        if !graph.sparse_initializers.is_empty() {
            fail!(Unsupported, "sparse initializers are not supported");
        }
        for tensor in &graph.initializers {
            scope.bind(&tensor.name, Binding::Initializer(tensor))?;
        }
        let outputs = self.body(&graph.nodes, graph.outputs.iter().map(|output| &output.name), scope)?;
        let made = graph.nodes.iter().flat_map(|node| &node.outputs);
        for name in made.chain(graph.initializers.iter().map(|tensor| &tensor.name)) {
            scope.tensors.remove(name.as_str());
        }
        Ok(outputs)
    }

    fn body(
        &mut self,
        nodes: &'a [proto::Node],
        outputs: impl Iterator<Item = &'a String>,
        scope: &mut Scope<'a>,
    ) -> Result<Vec<ValueId>> {
        self.nodes_seen += nodes.len();
        if self.nodes_seen > limits::TENSORS || scope.depth > limits::NESTING {
            let (nodes, depth) = (limits::TENSORS, limits::NESTING);
            fail!(Limit, "a model may have at most {nodes} nodes, in functions and branches at most {depth} deep");
        }
        for node in nodes {
            let name = [&node.name].into_iter().chain(&node.outputs).find(|name| !name.is_empty());
            let role = format!("{} node", quoted(&node.op).replace('"', ""));
            self.node(node, scope).map_err(|error| error.about(&role, name.map_or("", |name| name)))?;
        }
        let output = |name: &'a String| match self.tensor(name, scope) {
            Ok(Some(value)) => Ok(value),
            Ok(None) => fail!(Name, "the output {} has no value", quoted(name)),
            Err(error) => Err(error.about("output", name)),
        };
        outputs.map(output).collect()
    }

    fn tensor(&mut self, name: &'a str, scope: &mut Scope<'a>) -> Result<Option<ValueId>> {
        match scope.tensors.get(name) {
            _ if name.is_empty() => Ok(None),
            Some(Binding::Absent) => Ok(None),
            Some(&Binding::Value(value)) => Ok(Some(value)),
            Some(Binding::Initializer(tensor)) => {
                let read = data::array(tensor, self.path).and_then(|array| self.draft.constant(name, array));
                let value = read.map_err(|error| error.about("initializer", name))?;
                scope.tensors.insert(name, Binding::Value(value));
                Ok(Some(value))
            }
            None => {
                let hint = nearest(name, scope.tensors.keys().copied());
                fail!(Name, "no input, initializer or earlier node gives {}{hint}", quoted(name))
            }
        }
    }

    fn node(&mut self, node: &'a proto::Node, scope: &mut Scope<'a>) -> Result<()> {
        let inputs = node.inputs.iter().map(|name| self.tensor(name, scope)).collect::<Result<Vec<_>>>()?;
        let attributes = node.attributes.iter().filter_map(|attribute| match attribute.reference.as_str() {
            "" => Some((attribute.name.as_str(), attribute)),
            reference => Some((attribute.name.as_str(), *scope.attributes.get(reference)?)),
        });
        let attributes: Vec<(&str, &Attribute)> = attributes.collect();
        let first_new = self.draft.graph.values().len() as u32;
        let outputs = if let Some(function) = self.function(node) {
            let mut inner = Scope { depth: scope.depth + 1, ..Scope::default() };
            inner.opset = opset(&function.opsets)?.unwrap_or(scope.opset);
            inner.attributes = function.defaults.iter().map(|a| (a.name.as_str(), a)).chain(attributes).collect();
            for (position, name) in function.inputs.iter().enumerate() {
                inner.bind(name, inputs.get(position).copied().flatten().map_or(Binding::Absent, Binding::Value))?;
            }
            self.body(&function.nodes, function.outputs.iter(), &mut inner)?
        } else {
            let call = Call::new(&mut self.draft, (node, scope.opset, self.path), inputs, attributes);
            if node.op == "If" {
                let taken = if call.number(0)?.to_i64() != 0 { "then_branch" } else { "else_branch" };
                let branch = call.attribute(taken, AttributeKind::Graph)?.and_then(|found| found.graph.as_ref());
                let Some(branch) = branch else { fail!(Syntax, "it has no {taken}") };
                scope.depth += 1;
                let outputs = self.graph(branch, scope)?;
                scope.depth -= 1;
                outputs
            } else {
                let outputs = ops::translate(&call)?;
                call.check_all_read()?;
                outputs
            }
        };
        for (position, name) in node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let Some(&value) = outputs.get(position) else {
                fail!(Unsupported, "its output number {} is not supported", position + 1)
            };
            scope.bind(name, Binding::Value(value))?;
            if value.0 >= first_new {
                self.draft.rename(value, name);
            }
        }
        Ok(())
    }
}

impl<'a> Scope<'a> {
    fn bind(&mut self, name: &'a str, binding: Binding<'a>) -> Result<()> {
        if self.tensors.insert(name, binding).is_some() {
            fail!(Name, "two tensors are called {}", quoted(name));
        }
        Ok(())
    }
}
