//! Lines that are too long to rank whole, and indices too long to look through, give what the interpreter does.

use crate::algebra::graph;
use crate::bounded::{case, proved_outcome, settings};
use serde_json::{Value, json};
use superopt_codegen::naive::naive;
use superopt_graph::{Precision, evaluate, interpret, lower};
use superopt_ir::target::Arch;
use superopt_ir::{Numerics, normalise};
use superopt_rewrite::Work;

/// Few values, so that ties decide most of an order.
fn with_range(mut file: Value, input: usize, low: i64, high: i64) -> Value {
    file["inputs"][input]["sample"] = json!({"low": low, "high": high});
    file
}

fn lowers_rightly(file: Value) {
    let case = case(file);
    let program = normalise(&lower(&case.graph, Numerics::Stable));
    case.check(&evaluate(&program, &case.inputs, Precision::OpByOp)).unwrap();
}

#[test]
fn orders_of_any_length_keep_ties_in_place() {
    for (length, count) in [(513, 513), (700, 3), (1025, 1000), (9001, 40), (9001, 1), (2048, 200)] {
        for (dtype, largest) in [("i8", true), ("bf16", true), ("f32", false)] {
            let line = format!("y argtopk x {{'k': {count}, 'axis': 0, 'largest': {largest}}}");
            let file = graph(&[("x", &[length, 2], dtype)], &line);
            lowers_rightly(if dtype == "i8" { with_range(file, 0, -5, 5) } else { file });
        }
    }
}

#[test]
fn the_ends_of_a_type_and_nan_have_their_places() {
    for line in ["y argsort k", "y argsort k {'descending': true}", "y argtopk k {'k': 9, 'largest': false}"] {
        let reals = "table literal {'value': ['nan', 'inf', '-inf', 0.0, -0.0, 1e-40], 'dtype': 'f32'}";
        let integers = format!("table literal {{'value': [{}, {}, 0], 'dtype': 'i64'}}", i64::MAX, i64::MIN);
        for (table, size) in [(reals, 6), (&integers, 3)] {
            let file = graph(&[("x", &[2, 777], "i32")], &format!("{table}\n k gather table x\n {line}"));
            lowers_rightly(with_range(file, 0, 0, size));
        }
    }
}

fn scatter(op: &str, [targets, count, width]: [u64; 3], used: i64) -> Value {
    let inputs: [(_, &[u64], _); 3] =
        [("x", &[targets, width], "f32"), ("to", &[count], "i64"), ("rows", &[count, width], "f32")];
    with_range(graph(&inputs, &format!("y {op} x to rows")), 1, -2, used)
}

#[test]
fn long_scatters_are_right_with_huge_groups_and_empty_ones() {
    for (op, used) in [("scatter_add", 3), ("scatter_add", 20_100), ("scatter_max", 70), ("scatter", 9000)] {
        lowers_rightly(scatter(op, [20_000, 3500, 1], used));
    }
}

#[test]
fn keys_of_every_width_are_ranked_merged_and_narrowed() {
    for (dtype, shape) in [("i64", [3, 1100]), ("i32", [3, 1100]), ("i64", [700, 170])] {
        for line in ["y argsort x", "y argtopk x {'k': 3}", "order argsort x {'descending': true}\n y argsort order"] {
            if shape[0] == 3 || line.contains("topk") {
                lowers_rightly(with_range(graph(&[("x", &shape, dtype)], line), 0, -9, 9));
            }
        }
    }
}

#[test]
fn an_order_is_inverted_with_no_second_sort() {
    let work = |lines| {
        let file = graph(&[("x", &[5000], "f32")], lines);
        Work::of(&normalise(&lower(&case(file).graph, Numerics::Stable))).pointwise
    };
    assert!(work("order argsort x\n y argsort order") < 1.2 * work("y argsort x"));
}

#[test]
fn wide_rows_are_summed_from_an_index_in_any_order() {
    for (order, used) in [("sorted", 3), ("random", 99)] {
        let mut file = scatter("scatter_add", [64, 4100, 256], used);
        file["inputs"][1]["sample"]["order"] = json!(order);
        proved_outcome(&case(file), &settings());
    }
}

#[test]
fn a_scatter_takes_far_less_than_quadratic_work() {
    let program = normalise(&lower(&case(scatter("scatter_add", [50_000, 50_000, 1], 9)).graph, Numerics::Stable));
    assert!(Work::of(&program).pointwise < 50_000.0 * 50_000.0 / 10.0);
}

#[test]
fn their_kernels_are_right_and_proved() {
    let top = graph(&[("x", &[2, 3000], "bf16")], "scaled mul x 0.7\n y topk scaled {'k': 5}");
    let router = graph(&[("x", &[5, 32], "f32"), ("w", &[24, 32], "f32")], "s linear x w\n y argtopk s {'k': 4}");
    for file in [top, router, graph(&[("x", &[600], "f16")], "y argsort x")] {
        proved_outcome(&case(file), &settings());
    }
}

#[test]
fn the_plain_kernels_mark_near_ties_as_the_interpreter_does() {
    let lines = "s mul x 3\n top topk s {'k': 3}\n at argtopk s {'k': 3}\n rows gather w at
        y einsum top rows {'equation': 'tk,tkd->td'}";
    let mut file = graph(&[("x", &[40, 64], "bf16"), ("w", &[64, 8], "bf16")], lines);
    file["outputs"] = json!(["at", "y"]);
    let case = case(file);
    let marked = case.graph.marking_ties().unwrap();
    let plan = naive(&lower(&marked, Numerics::Strict), Arch::Sm80, true);
    let got = superopt_emulator::run(&plan, &case.inputs).unwrap();
    let wanted = interpret(&marked, &case.inputs, Precision::Exact).unwrap();
    assert_eq!(got[0], wanted[0]);
    let [got, wanted] = [&got[1], &wanted[1]].map(|y| Vec::from_iter(y.values().map(|value| value.to_f64().is_nan())));
    assert!(got == wanted && got.contains(&true) && got.contains(&false));
}
