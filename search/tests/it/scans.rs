//! Scans are right and proved in every instance, take linear work, and fuse with their neighbours.

use crate::bounded::{case, input, proved_outcome, settings};
use fastrand::Rng;
use rayon::prelude::*;
use serde_json::{Value, json};
use superopt_codegen::generate::generate;
use superopt_codegen::naive::naive;
use superopt_graph::testing::Case;
use superopt_ir::{Numerics, normalise};
use superopt_search::Search;

fn scan(op: &str, shape: &[u64], axis: usize, reverse: bool) -> Case {
    let operands = match op {
        "recurrence" => json!(["near_one", "x"]),
        "cumprod" => json!(["near_one"]),
        _ => json!(["x"]),
    };
    let nodes = json!([
        {"name": "small", "op": "mul", "inputs": ["x", 0.03]},
        {"name": "near_one", "op": "cos", "inputs": ["small"]},
        {"name": "y", "op": op, "inputs": operands, "axis": axis, "reverse": reverse}]);
    case(json!({"name": op, "inputs": [input("x", shape, "f32")], "nodes": nodes, "outputs": ["y"]}))
}

#[test]
fn every_kind_is_right_along_any_axis_in_both_directions() {
    let lines: [(&[u64], usize); 4] = [(&[5, 333], 1), (&[3, 70, 12], 1), (&[9001], 0), (&[2, 3], 0)];
    let ops = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "recurrence"];
    let all =
        Vec::from_iter(ops.iter().enumerate().flat_map(|op| lines.iter().enumerate().map(move |line| (op, line))));
    all.into_par_iter().for_each(|((kind, op), (line, &(shape, axis)))| {
        let (case, settings) = (scan(op, shape, axis, (kind + line) % 2 == 1), settings());
        let search = Search::new(&case.graph, &settings, false);
        let sampled = |seed| generate(&search.sample(&mut Rng::with_seed(seed)), &settings.target).unwrap();
        let plain =
            naive(&normalise(&superopt_graph::lower(&case.graph, Numerics::Stable)), settings.target.arch, false);
        for plan in [proved_outcome(&case, &settings).plan, sampled(0), sampled(1), plain] {
            let outputs = superopt_emulator::run(&plan, &case.inputs).unwrap();
            case.check(&outputs).unwrap_or_else(|fault| panic!("{shape:?}: {fault}"));
        }
    });
}

fn launches(inputs: Value, nodes: Value) -> usize {
    proved_outcome(&case(json!({"inputs": inputs, "nodes": nodes, "outputs": ["y"]})), &settings()).plan.launches.len()
}

#[test]
fn a_scan_of_a_scan_is_one_kernel_with_the_work_around_it() {
    let nodes = json!([
        {"name": "rate", "op": "softplus", "inputs": ["x"]},
        {"name": "decay", "op": "cumsum", "inputs": ["rate"], "axis": 1},
        {"name": "raised", "op": "add", "inputs": ["x", "decay"]},
        {"name": "total", "op": "logcumsumexp", "inputs": ["raised"], "axis": 1},
        {"name": "y", "op": "sub", "inputs": ["total", "decay"]}]);
    assert_eq!(launches(json!([input("x", &[4, 40, 16], "f32")]), nodes), 1);
}

#[test]
fn the_predicted_time_is_near_that_of_a_copy() {
    for (shape, axis, passes) in [(&[2048, 32768][..], 1, 1.5), (&[64, 512, 1024], 1, 1.5), (&[1 << 26], 0, 3.0)] {
        let nodes = json!([{"name": "y", "op": "cumsum", "inputs": ["x"], "axis": axis}]);
        let file = json!({"inputs": [input("x", shape, "f32")], "nodes": nodes, "outputs": ["y"]});
        let graph = superopt_graph::parse(file.to_string().as_bytes(), "sums").unwrap();
        let outcome = Search::new(&graph, &settings(), true).finish(None);
        assert!(outcome.predicted_us < passes * outcome.floor_us, "{shape:?}: {}", outcome.predicted_us);
    }
}

#[test]
fn a_strict_scan_of_one_element_is_a_proved_copy() {
    let file = crate::algebra::graph(&[("x", &[300, 1], "f16")], "y cumsum x {'axis': 1}");
    let strict = superopt_search::Settings { numerics: Numerics::Strict, ..settings() };
    proved_outcome(&case(file), &strict);
}
