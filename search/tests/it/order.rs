//! A plan follows from the graph, and not from the order or the names of its nodes.

use crate::bounded::{case, input, proved_outcome, settings};
use fastrand::Rng;
use rayon::prelude::*;
use serde_json::{Value, json};
use std::collections::HashMap;
use superopt_graph::graph::{Graph, Node, Operand};
use superopt_graph::testing::Case;
use superopt_search::{Outcome, Search};

/// The same graph with other names for its nodes, in a random valid order.
fn shuffled(original: &Graph, seed: u64) -> Graph {
    let (mut graph, mut rng, mut handles) = (Graph::new("shuffled"), Rng::with_seed(seed), HashMap::new());
    for (input, value) in original.inputs().iter().zip(original.input_values()) {
        handles.insert(input.value, graph.add_input(value.clone(), input.constant, Some(input.sample)).unwrap());
    }
    let mut waiting = original.nodes().to_vec();
    while !waiting.is_empty() {
        let moved =
            |own: &Operand| own.value().map_or(Some(*own), |value| handles.get(&value).map(|&new| Operand::Value(new)));
        let operands = |node: &Node| node.operands.iter().map(moved).collect::<Option<Vec<_>>>();
        rng.shuffle(&mut waiting);
        let node = waiting.swap_remove(waiting.iter().position(|own| operands(own).is_some()).unwrap());
        let added = graph.add_node(format!("node{}", rng.u64(..)), node.op.clone(), &operands(&node).unwrap());
        handles.insert(node.value, added.unwrap());
    }
    original.outputs().iter().for_each(|output| graph.add_output(handles[output]).unwrap());
    graph
}

/// All that was decided, but for the names and numbers of tensors.
fn decisions(graph: &Graph) -> Value {
    let Outcome { recipe, predicted_us, search, plan, .. } = Search::new(graph, &settings(), true).finish(None);
    assert_eq!(search.faults, [""; 0]);
    let cuts = recipe.cuts.iter().flatten().map(|cut| json!([cut.definitions, cut.recomputed, cut.instance]));
    let instances = recipe.instances.iter().map(|own| json!([own.fusion.terms, own.fusion.pieces, own.mapping]));
    let buffers = plan.launches.iter().map(|launch| json!(launch.buffers));
    json!([predicted_us, Value::from_iter(cuts), Value::from_iter(instances), Value::from_iter(buffers)])
}

#[test]
fn shuffling_and_renaming_change_nothing() {
    let count = std::env::var("SUPEROPT_TEST_GRAPHS").map_or(30, |count| count.parse().unwrap());
    let differs = |&seed: &u64| {
        let graph = Case::random(seed).graph;
        decisions(&graph) != decisions(&shuffled(&graph, seed))
    };
    assert_eq!((0..count).into_par_iter().filter(differs).collect::<Vec<u64>>(), [0; 0]);
}

/// Each layer has three products of its input. Two lead on. The third is an output, and the file has it last.
fn layers(count: usize) -> Case {
    let (mut inputs, mut nodes) = (vec![input("x0", &[1, 32], "bf16")], Vec::new());
    for layer in 0..count {
        let [x, gate, up, side] = ["x", "gate", "up", "side"].map(|name| format!("{name}{layer}"));
        for name in [&gate, &up, &side] {
            inputs.push(input(&format!("w_{name}"), &[32, 32], "bf16"));
            nodes.push(json!({"name": name, "op": "linear", "inputs": [x, format!("w_{name}")]}));
        }
        nodes.push(json!({"name": format!("x{}", layer + 1), "op": "mul", "inputs": [gate, up]}));
    }
    nodes.sort_by_key(|node| node["name"].as_str().unwrap().starts_with("side"));
    let outputs = [format!("x{count}")].into_iter().chain((0..count).map(|layer| format!("side{layer}")));
    case(json!({"inputs": inputs, "nodes": nodes, "outputs": Value::from_iter(outputs)}))
}

#[test]
fn the_products_of_each_layer_are_together() {
    let case = layers(2);
    assert_eq!(decisions(&case.graph), decisions(&shuffled(&case.graph, 1)));
    let program = proved_outcome(&case, &settings()).recipe.program;
    let names = Vec::from_iter(program.definitions.iter().map(|own| program.tensor(own.tensor).name.as_str()));
    assert_eq!(names.join(" "), "gate0 up0 x1 side0 gate1 up1 x2 side1");
}
