//! Finds the outputs that two graphs compute by the very same steps. A long sort is beyond any other proof.

use rustc_hash::FxHashMap;
use superopt_graph::Graph;
use superopt_graph::graph::Operand;
use superopt_graph::op::Op;
use superopt_ir::scalar::Scalar;

/// What a value is made from. Each operand is the number of a source, or a scalar.
#[derive(PartialEq, Eq, Hash)]
enum Source<'g> {
    Input(&'g str),
    /// With the operator's position among the distinct ones.
    Node(usize, Vec<Result<usize, Scalar>>),
}

/// The positions of the other outputs. Inputs of one name must have one shape and type.
pub fn unlike_outputs(graphs: &[Graph; 2]) -> Vec<usize> {
    let (mut sources, mut ops) = (FxHashMap::default(), Vec::<&Op>::new());
    let mut number = |source| {
        let next = sources.len();
        *sources.entry(source).or_insert(next)
    };
    let [a, b] = graphs.each_ref().map(|graph| {
        let mut numbers = vec![0; graph.values().len()];
        for input in graph.inputs() {
            numbers[input.value.0 as usize] = number(Source::Input(&graph.value(input.value).name));
        }
        for node in graph.nodes() {
            let op = ops.iter().position(|&own| *own == node.op).unwrap_or_else(|| {
                ops.push(&node.op);
                ops.len() - 1
            });
            let operands = node.operands.iter().map(|operand| match *operand {
                Operand::Value(value) => Ok(numbers[value.0 as usize]),
                Operand::Number(scalar) => Err(scalar),
            });
            numbers[node.value.0 as usize] = number(Source::Node(op, operands.collect()));
        }
        Vec::from_iter(graph.outputs().iter().map(|output| numbers[output.0 as usize]))
    });
    (0..a.len()).filter(|&output| a[output] != b[output]).collect()
}
