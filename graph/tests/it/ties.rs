use crate::graph;
use superopt_graph::compare::{allowed_errors, excess};
use superopt_graph::{Graph, Precision, interpret, sample};
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::scalar::Scalar;

/// The last output where the keys `k` are these rows, with `None` for what is marked.
fn marked(choice: &str, rows: &[[f64; 4]]) -> Vec<Option<f64>> {
    let input = format!("{{name: 'x', shape: [{}, 4], dtype: 'bf16'}}", rows.len());
    let graph = graph(&input, &format!("{{name: 'k', op: 'mul', inputs: ['x', 2]}}, {choice}"));
    let x = Array::from_values(vec![rows.len() as u64, 4], DType::Bf16, rows.concat().into_iter().map(Scalar::real));
    let y = interpret(&graph.marking_ties().unwrap(), &[x], Precision::Exact).unwrap().remove(0);
    y.values().map(|value| Some(value.to_f64()).filter(|value| *value > i64::MIN as f64)).collect()
}

#[test]
fn positions_are_marked_where_their_keys_nearly_tie() {
    let inf = f64::INFINITY;
    let rows = [[1.0, 4.0, 2.0, 3.0], [4.0, 1.0, 3.0, 3.015625], [3.984375, 4.0, 1.0, 1.0], [-inf, 1.0, -inf, 2.0]];
    let top = marked("{name: 'y', op: 'argtopk', inputs: ['k'], k: 2}", &rows);
    assert_eq!(top, [Some(1.0), Some(3.0), Some(0.0), None, None, None, Some(3.0), Some(1.0)]);
    let least = marked("{name: 'y', op: 'argmin', inputs: ['k'], axis: 1}", &rows);
    assert_eq!(least, [Some(0.0), Some(1.0), None, Some(0.0)]);
}

#[test]
fn an_output_that_would_be_left_out_whole_is_judged_whole() {
    assert_eq!(marked("{name: 'y', op: 'argmax', inputs: ['k'], axis: 1}", &[[1.0, 4.0, 4.0, 3.0]]), [Some(1.0)]);
}

#[test]
fn keys_that_were_never_rounded_have_no_near_ties() {
    for (dtype, keys) in [("bf16", "op: 'transpose', perm: [1, 0]"), ("f32", "op: 'exp'")] {
        let nodes = format!("{{name: 'k', inputs: ['x'], {keys}}}, {{name: 'y', op: 'argsort', inputs: ['k']}}");
        assert!(graph(&format!("{{name: 'x', shape: [3, 4], dtype: '{dtype}'}}"), &nodes).marking_ties().is_none());
    }
}

fn mixture_of_experts() -> Graph {
    graph(
        "{name: 'x', shape: [1000, 32], dtype: 'bf16'}, {name: 'experts', shape: [64, 32], dtype: 'bf16'},
         {name: 'router', shape: [64, 32], dtype: 'bf16', sample: {std: 0.2}}",
        "{name: 'n', op: 'rms_norm', inputs: ['x']}, {name: 's', op: 'linear', inputs: ['n', 'router']},
         {name: 'top', op: 'topk', inputs: ['s'], k: 4}, {name: 'chosen', op: 'argtopk', inputs: ['s'], k: 4},
         {name: 'share', op: 'softmax', inputs: ['top']}, {name: 'rows', op: 'gather', inputs: ['experts', 'chosen']},
         {name: 'y', op: 'einsum', equation: 'tk,tkd->td', inputs: ['share', 'rows']}",
    )
}

#[test]
fn a_router_in_16_bits_is_accurate_in_the_rows_that_remain() {
    let graph = mixture_of_experts();
    let inputs = sample(&graph, 0).unwrap();
    let run = |graph: &Graph, precision| interpret(graph, &inputs, precision).unwrap().remove(0);
    let (exact, rounded) = (run(&graph, Precision::Exact), run(&graph, Precision::OpByOp));
    assert!(excess(&rounded, &exact, allowed_errors(&rounded, &exact)).is_some());

    let marked = run(&graph.marking_ties().unwrap(), Precision::Exact);
    let remaining = |array: &Array| {
        let kept = array.values().zip(marked.values()).filter(|(_, mark)| !mark.to_f64().is_nan());
        let kept = Vec::from_iter(kept.map(|(value, _)| value));
        Array::from_values(vec![kept.len() as u64 / 32, 32], array.dtype, kept)
    };
    assert_eq!(remaining(&marked), remaining(&exact));
    let (exact, rounded) = (remaining(&exact), remaining(&rounded));
    assert!(exact.shape[0] > 700, "{:?}", exact.shape);
    let allowed = allowed_errors(&rounded, &exact);
    assert!(excess(&rounded, &exact, allowed).is_none() && allowed.worst_row < 0.05, "{allowed:?}");
}
