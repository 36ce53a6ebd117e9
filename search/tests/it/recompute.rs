//! A value that costs more to store than to compute is computed by each kernel that reads it.

use crate::bounded::{case, input, proved_outcome, settings};
use serde_json::json;
use superopt_graph::recipe::Recipe;
use superopt_graph::testing::Case;
use superopt_graph::{lower, normalise};
use superopt_search::{Settings, optimize};
use superopt_verify::{Layer, Proof, Subject};

/// A product that is reduced along its rows, and then along its columns.
fn rows_then_columns(size: u64) -> Case {
    let nodes = json!([
        {"name": "s", "op": "linear", "inputs": ["a", "b"]},
        {"name": "m", "op": "max", "inputs": ["s"], "axes": [1], "keepdims": true},
        {"name": "d", "op": "sub", "inputs": ["s", "m"]},
        {"name": "y", "op": "sum", "inputs": ["d"], "axes": [0]},
    ]);
    case(
        json!({"inputs": [input("a", &[size, 16], "f16"), input("b", &[size, 16], "f16")], "nodes": nodes, "outputs": ["y"]}),
    )
}

fn recomputed(recipe: &Recipe) -> Vec<&str> {
    let positions = recipe.cuts.iter().flatten().flat_map(|cut| &cut.recomputed);
    positions.map(|&at| recipe.program.tensor(recipe.program.definitions[at].tensor).name.as_str()).collect()
}

#[test]
fn a_huge_value_is_not_stored() {
    let outcome = optimize(&rows_then_columns(8192).graph, &settings(), None).unwrap();
    assert_eq!((&outcome.search.faults, &outcome.proof.not_proved), (&vec![], &vec![]));
    assert_eq!(recomputed(&outcome.recipe), ["s", "s"]);
    assert!(outcome.plan.workspace_bytes < 8192 * 8192 / 16);
    // The floor counts the product once.
    assert_eq!(outcome.floor_us, 2.0 * 8192.0 * 8192.0 * 16.0 / settings().target.matrix_flops_per_us);
}

#[test]
fn a_recomputed_value_is_right_and_its_proof_needs_it() {
    let (case, settings) = (rows_then_columns(700), Settings { max_workspace: Some(100_000), ..settings() });
    let recipe = proved_outcome(&case, &settings).recipe;
    assert_eq!(recomputed(&recipe), ["s", "s"]);
    let (Settings { numerics, rules, target, .. }, input) =
        (&settings, &normalise(&lower(&case.graph, settings.numerics)));
    for wrong in [vec![], vec![1], vec![0, 1], vec![0, 0], vec![0, 2], vec![usize::MAX]] {
        let mut recipe = recipe.clone();
        recipe.cuts.as_mut().unwrap()[1].recomputed = wrong;
        let error =
            Proof::of_recipe(Subject { input, numerics: *numerics, rules, recipe: &recipe, target }).unwrap_err();
        assert_eq!(error.layer, Layer::Cuts);
    }
}

/// Its second reader waits for a reduction of all of it, so they cannot share a kernel.
#[test]
fn a_cheap_value_is_not_stored() {
    let nodes = json!([
        {"name": "e", "op": "exp", "inputs": ["x"]},
        {"name": "total", "op": "sum", "inputs": ["e"]},
        {"name": "y", "op": "div", "inputs": ["e", "total"]},
    ]);
    let case = case(json!({"inputs": [input("x", &[1 << 23], "f32")], "nodes": nodes, "outputs": ["y"]}));
    let outcome = optimize(&case.graph, &settings(), None).unwrap();
    assert_eq!((recomputed(&outcome.recipe), &outcome.proof.not_proved), (vec!["e", "e"], &vec![]));
}
