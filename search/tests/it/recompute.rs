//! A value that costs more to store than to compute is computed by each kernel that reads it.

use crate::bounded::{case, input, proved_outcome, settings};
use fastrand::Rng;
use rayon::prelude::*;
use serde_json::json;
use superopt_codegen::generate::{generate, witnesses};
use superopt_graph::lower;
use superopt_graph::testing::Case;
use superopt_ir::normalise;
use superopt_ir::recipe::Recipe;
use superopt_search::{Builtin, Method, Search, Settings, optimize};
use superopt_verify::{Error, Kernels, Layer, Proof, Subject};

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

fn prove(case: &Case, recipe: &Recipe) -> Result<Proof, Error> {
    let Settings { numerics, rules, target, .. } = &settings();
    let input = &normalise(&lower(&case.graph, *numerics));
    Proof::of_recipe(Subject { input, numerics: *numerics, rules, recipe, target })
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
    for wrong in [vec![], vec![1], vec![0, 1], vec![0, 0], vec![0, 2], vec![usize::MAX]] {
        let mut recipe = recipe.clone();
        recipe.cuts.as_mut().unwrap()[1].recomputed = wrong;
        assert_eq!(prove(&case, &recipe).unwrap_err().layer, Layer::Cuts);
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

/// A random graph that computes its last node twice, so that two outputs need all that comes before.
fn forked(seed: u64) -> Option<Case> {
    let Case { mut graph, inputs, .. } = Case::random(seed);
    let last = graph.nodes().last()?.clone();
    let again = graph.add_node("again", last.op, &last.operands).unwrap();
    graph.add_output(again).unwrap();
    Some(Case::new(graph, inputs))
}

/// With no workspace, whatever can be recomputed is. Small graphs are fastest in one kernel, so other plans are drawn.
#[test]
fn random_graphs_are_right_with_no_workspace() {
    let count = std::env::var("SUPEROPT_TEST_GRAPHS").map_or(8, |count| count.parse().unwrap());
    let method = Method { disabled: vec![Builtin::FLOOR, Builtin::SLOW_PLANS], ..Method::default() }.into();
    let settings = Settings { max_workspace: Some(0), method, ..settings() };
    let checked = |seed: u64| {
        let case = forked(seed)?;
        let (search, mut rng) = (Search::new(&case.graph, &settings, false), Rng::with_seed(seed));
        let recipe = (0..8).map(|_| search.sample(&mut rng)).find(|recipe| !recomputed(recipe).is_empty())?;
        let plan = generate(&recipe, &settings.target).ok()?;
        let kernels = Kernels { plan: &plan, witnesses: &witnesses(&recipe, &settings.target).unwrap() };
        assert_eq!(
            prove(&case, &recipe).unwrap().with_kernels(&recipe, kernels).unwrap().not_proved,
            [""; 0],
            "seed {seed}"
        );
        case.check(&superopt_emulator::run(&plan, &case.inputs).unwrap()).unwrap();
        Some(seed)
    };
    assert!((0..count).into_par_iter().filter_map(checked).count() as u64 > count / 3);
}
