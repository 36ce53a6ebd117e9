//! Graphs for the tests, in a notation of one line.

use serde_json::{Value, json};
use superopt_graph::Graph;

/// `inputs` is as in `x:4,8 n:4:i32`. `nodes` is as in `s = sum x axes=[1]; y = mul s 2`; the last is the output.
pub fn graph(inputs: &str, nodes: &str) -> Graph {
    let word = |text: &str| serde_json::from_str(text).unwrap_or(json!(text));
    let input = |text: &str| {
        let parts: Vec<&str> = text.split(':').collect();
        json!({"name": parts[0], "shape": word(&format!("[{}]", parts[1])), "dtype": parts.get(2).unwrap_or(&"f32")})
    };
    let node = |text: &str| {
        let words: Vec<&str> = text.split_whitespace().collect();
        let operands = words[3..].iter().filter(|word| !word.contains('=')).map(|text| word(text));
        let mut node = json!({"name": words[0], "op": words[2], "inputs": Value::from_iter(operands)});
        words[3..].iter().filter_map(|word| word.split_once('=')).for_each(|(key, text)| node[key] = word(text));
        node
    };
    let nodes: Vec<Value> = nodes.split(';').map(node).collect();
    let inputs = Value::from_iter(inputs.split(' ').map(input));
    let file = json!({"inputs": inputs, "outputs": [nodes[nodes.len() - 1]["name"]], "nodes": nodes});
    superopt_graph::parse(file.to_string().as_bytes(), "test").unwrap_or_else(|error| panic!("{file}: {error}"))
}

pub fn workloads() -> Vec<Graph> {
    let entries = |folder: std::path::PathBuf| folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> =
        entries("../bench/workloads".into()).filter(|path| path.is_dir()).flat_map(entries).collect();
    paths.sort();
    paths.iter().map(|path| superopt_graph::load(path).unwrap()).collect()
}
