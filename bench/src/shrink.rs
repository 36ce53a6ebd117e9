//! Makes a graph smaller for as long as it keeps a problem.

use std::collections::BTreeSet;
use superopt_graph::Graph;
use superopt_graph::graph::{Operand, Value, ValueId};

/// The most graphs that are tried.
const MOST_TRIES: usize = 80;

#[derive(Clone, Copy)]
enum Change {
    /// This is the only output.
    EndAt(ValueId),
    /// This node's result is an input.
    StartAt(ValueId),
    /// Every extent of an input that has the first size gets the second.
    Resize(u64, u64),
}

/// The last of a chain of ever smaller graphs that have a problem, unless the chain is empty.
pub fn shrink<P>(graph: &Graph, mut problem: impl FnMut(&Graph) -> Option<P>) -> Option<(Graph, P)> {
    let (mut best, mut tries) = (None::<(Graph, P)>, 0..MOST_TRIES);
    loop {
        let current = best.as_ref().map_or(graph, |(graph, _)| graph);
        let smaller = changes(current).into_iter().filter_map(|change| apply(current, change));
        let mut candidates = smaller.filter(|other| size(other) < size(current)).zip(&mut tries);
        match candidates.find_map(|(graph, _)| problem(&graph).map(|found| (graph, found))) {
            Some(found) => best = Some(found),
            None => return best,
        }
    }
}

fn size(graph: &Graph) -> (usize, usize, u64) {
    (graph.nodes().len(), graph.outputs().len(), graph.input_values().map(Value::elements).sum())
}

/// Those that gain most come first.
fn changes(graph: &Graph) -> Vec<Change> {
    let nodes = || graph.nodes().iter().map(|node| node.value);
    let extents: BTreeSet<u64> = graph.input_values().flat_map(|value| value.shape.clone()).collect();
    let resized = extents.into_iter().rev().flat_map(|from| [1, from / 2].map(|to| Change::Resize(from, to.max(1))));
    nodes().map(Change::EndAt).chain(nodes().rev().map(Change::StartAt)).chain(resized).collect()
}

/// The changed graph without what its outputs do not need, if it is valid.
fn apply(graph: &Graph, change: Change) -> Option<Graph> {
    let outputs = if let Change::EndAt(value) = change { vec![value] } else { graph.outputs().to_vec() };
    let is_cut = |value| matches!(change, Change::StartAt(start) if start == value);
    let mut needed: BTreeSet<ValueId> = outputs.iter().copied().collect();
    for node in graph.nodes().iter().rev().filter(|node| !is_cut(node.value)) {
        if needed.contains(&node.value) {
            needed.extend(node.operands.iter().filter_map(|operand| operand.value()));
        }
    }
    let mut changed = Graph::new(graph.name.clone());
    for &id in &needed {
        let mut value = graph.value(id).clone();
        if let Some(node) = graph.nodes().iter().find(|node| node.value == id && !is_cut(id)) {
            let moved = |operand: &Operand| match operand.value() {
                Some(old) => changed.find(&graph.value(old).name).map(Operand::Value),
                None => Some(*operand),
            };
            let operands = node.operands.iter().map(moved).collect::<Option<Vec<_>>>()?;
            changed.add_node(value.name, node.op.clone(), &operands).ok()?;
            continue;
        }
        if let Change::Resize(from, to) = change {
            value.shape.iter_mut().filter(|extent| **extent == from).for_each(|extent| *extent = to);
        }
        let input = graph.inputs().iter().find(|input| input.value == id);
        changed.add_input(value, input.is_some_and(|input| input.constant), input.map(|input| input.sample)).ok()?;
    }
    for output in outputs {
        changed.add_output(changed.find(&graph.value(output).name)?).ok()?;
    }
    Some(changed)
}
