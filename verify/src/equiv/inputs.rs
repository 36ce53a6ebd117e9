//! Whether two graphs can be compared at all.

use superopt_graph::Graph;
use superopt_graph::graph::{Operand, Value};
use superopt_ir::dtype::Kind;
use superopt_ir::{Error, ErrorKind};

/// A graph with nothing but the inputs of both.
pub fn matched(a: &Graph, b: &Graph) -> Result<Graph, Error> {
    let typed = |value: &Value| format!("{}{:?}", value.dtype, value.shape);
    if a.outputs().len() != b.outputs().len() {
        let cause =
            format!("the first graph has {} output(s), and the second {}", a.outputs().len(), b.outputs().len());
        return Err(Error::new(ErrorKind::Shape, cause));
    }
    for (number, (x, y)) in (1..).zip(a.output_values().zip(b.output_values())) {
        if x.shape != y.shape || (x.dtype.kind() == Kind::Real) != (y.dtype.kind() == Kind::Real) {
            let cause = format!("output {number} is {} in the first graph, and {} in the second", typed(x), typed(y));
            return Err(Error::new(ErrorKind::Shape, cause));
        }
    }
    let mut both = Graph::new("inputs");
    for (graph, other, which) in [(a, b, "first"), (b, a, "second")] {
        for (input, value) in graph.inputs().iter().zip(graph.input_values()) {
            let name = &value.name;
            let is_used = || {
                graph.outputs().contains(&input.value)
                    || graph.nodes().iter().any(|node| node.operands.contains(&Operand::Value(input.value)))
            };
            // Handles are in the order in which tensors were added.
            let namesake = other.find(name).filter(|id| other.inputs().binary_search_by_key(id, |i| i.value).is_ok());
            match namesake.map(|id| other.value(id)) {
                Some(namesake) if namesake != value => {
                    let (x, y) = (typed(value), typed(namesake));
                    let cause = format!("input {name:?} is {x} in the first graph, and {y} in the second");
                    return Err(Error::new(ErrorKind::Shape, cause));
                }
                None if is_used() => {
                    let cause = format!("only the {which} graph has an input called {name:?}; inputs match by name");
                    return Err(Error::new(ErrorKind::Name, cause));
                }
                _ if both.find(name).is_some() => {}
                _ => _ = both.add_input(value.clone(), false, Some(input.sample))?,
            }
        }
    }
    Ok(both)
}
