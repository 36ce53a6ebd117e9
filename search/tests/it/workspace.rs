//! No plan needs more workspace than the limit: neither the winner nor one that is timed.

use crate::bounded::{case, chain, input, proved_outcome, settings};
use serde_json::json;
use superopt_graph::testing::Case;
use superopt_ir::launch::Plan;
use superopt_search::{Settings, Timer, Trial, optimize};

fn limited(bytes: u64) -> Settings {
    Settings { max_workspace: Some(bytes), ..settings() }
}

fn workspace(case: &Case, settings: &Settings) -> u64 {
    let outcome = optimize(&case.graph, settings, None).unwrap();
    assert_eq!((outcome.search.faults, outcome.proof.not_proved), (vec![], vec![]));
    outcome.plan.workspace_bytes
}

/// Few long sums, which are fastest with partial results.
fn long_sums() -> Case {
    let nodes = json!([{"name": "y", "op": "sum", "inputs": ["x"], "axes": [1]}]);
    case(json!({"inputs": [input("x", &[2, 1 << 21], "f16")], "nodes": nodes, "outputs": ["y"]}))
}

#[test]
fn partial_results_count() {
    let case = long_sums();
    let free = workspace(&case, &settings());
    assert!(free > 0);
    assert_eq!(workspace(&case, &limited(free)), free);
    assert!(workspace(&case, &limited(free - 1)) < free);
    assert_eq!(workspace(&case, &limited(0)), 0);
}

#[test]
fn a_value_is_recomputed_if_it_may_not_be_stored() {
    let nodes = json!([
        {"name": "mean", "op": "mean", "inputs": ["x"]}, {"name": "y", "op": "mul", "inputs": ["mean", "w"]},
    ]);
    let inputs = [input("x", &[1 << 18], "f32"), input("w", &[1 << 22], "f32")];
    let case = case(json!({"inputs": inputs, "nodes": nodes, "outputs": ["y"]}));
    assert!(workspace(&case, &settings()) > 0);
    assert_eq!(workspace(&case, &limited(0)), 0);
}

#[test]
fn the_error_names_a_limit_that_can_be_met() {
    let nodes = json!([
        {"name": "_rows", "op": "cumsum", "inputs": ["x"]}, {"name": "y", "op": "cumsum", "inputs": ["_rows"], "axis": 0},
    ]);
    let case = chain(json!([input("x0", &[4, 8], "f32")]), 1, nodes);
    let error = optimize(&case.graph, &limited(255), None).unwrap_err().to_string();
    assert_eq!(error, "no plan fits the workspace limit of 255 bytes: the least that was found needs 256 bytes");
    assert_eq!(proved_outcome(&case, &limited(256)).plan.workspace_bytes, 256);
}

/// Finds a plan the faster the more workspace it has, and keeps the most that it saw.
struct Greedy(u64);

impl Timer for Greedy {
    fn screen(&mut self, plans: &[Plan]) -> Vec<Trial> {
        self.0 = plans.iter().map(|plan| plan.workspace_bytes).fold(self.0, u64::max);
        plans.iter().map(|plan| Trial::Timed { us: 10.0 + 1e4 / (256 + plan.workspace_bytes) as f64 }).collect()
    }

    fn race(&mut self, plans: &[Plan]) -> Vec<Trial> {
        self.screen(plans)
    }
}

#[test]
fn tuning_uses_the_limit_and_no_more() {
    let mut timer = Greedy(0);
    let outcome = optimize(&long_sums().graph, &limited(512), Some(&mut timer)).unwrap();
    assert_eq!((timer.0, outcome.plan.workspace_bytes, outcome.search.faults), (512, 512, vec![]));
}

/// Scores that both gradients of a product read.
fn two_products(rows: u64, classes: u64, width: u64) -> superopt_graph::testing::Case {
    let nodes = serde_json::json!([
        {"name": "s", "op": "linear", "inputs": ["x", "w"]},
        {"name": "p", "op": "tanh", "inputs": ["s"]},
        {"name": "dx", "op": "matmul", "inputs": ["p", "w"]},
        {"name": "dw", "op": "einsum", "inputs": ["p", "x"], "equation": "rc,rh->ch"},
    ]);
    let inputs = [("x", rows), ("w", classes)].map(|(name, rows)| crate::bounded::input(name, &[rows, width], "bf16"));
    crate::bounded::case(serde_json::json!({"inputs": inputs, "nodes": nodes, "outputs": ["dx", "dw"]}))
}

#[test]
fn a_value_beyond_the_limit_is_stored_a_range_at_a_time() {
    let is_ranged = |recipe: &superopt_ir::recipe::Recipe| {
        recipe.derivation.laws().any(|law| matches!(law, superopt_ir::law::Law::Ranges(..)))
    };
    let limited = |limit, settings| Settings { max_workspace: Some(limit), ..settings };
    let settings = limited(200 << 20, crate::bounded::settings());
    let outcome = superopt_search::optimize(&two_products(8192, 13001, 1024).graph, &settings, None).unwrap();
    assert!(is_ranged(&outcome.recipe) && outcome.proof.not_proved.is_empty());
    assert!(outcome.predicted_us < 1.6 * outcome.floor_us, "{} us", outcome.predicted_us);
    let settings = limited(200_000, crate::bounded::with_slow_plans());
    crate::bounded::check_samples(&two_products(200, 601, 16), &settings, 3, is_ranged);
}
