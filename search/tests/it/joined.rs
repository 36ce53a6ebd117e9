//! Joined forms: stores along different axes that share one pass, and products that share one ring.

use crate::bounded::{case, check_samples, input, settings, with_slow_plans};
use serde_json::json;
use superopt_graph::testing::Case;
use superopt_ir::family::{Engine, Merge};
use superopt_ir::recipe::{Instance, Recipe};
use superopt_search::{Outcome, Settings, optimize};

fn joined(recipe: &Recipe) -> impl Iterator<Item = &Instance> {
    recipe.instances.iter().filter(|instance| instance.description.contains("joined"))
}

fn best(case: &Case) -> Outcome {
    let outcome = optimize(&case.graph, &settings(), None).unwrap();
    assert_eq!((&outcome.search.faults, &outcome.proof.not_proved), (&vec![], &vec![]));
    outcome
}

/// Rows less their means, and two sums of columns.
fn both_directions(rows: u64, columns: u64) -> Case {
    let nodes = json!([
        {"name": "p", "op": "mul", "inputs": ["x", "g"]},
        {"name": "mean", "op": "mean", "inputs": ["p"], "axes": [1], "keepdims": true},
        {"name": "centred", "op": "sub", "inputs": ["g", "mean"]},
        {"name": "of_p", "op": "sum", "inputs": ["p"], "axes": [0]},
        {"name": "of_g", "op": "max", "inputs": ["g"], "axes": [0]},
    ]);
    let inputs = ["x", "g"].map(|name| input(name, &[rows, columns], "bf16"));
    case(json!({"inputs": inputs, "nodes": nodes, "outputs": ["centred", "of_p", "of_g"]}))
}

#[test]
fn one_pass_reduces_rows_and_columns() {
    let outcome = best(&both_directions(4096, 2048));
    assert_eq!((outcome.recipe.instances.len(), joined(&outcome.recipe).count()), (1, 1));
    let loops_in_parts = |instance: &Instance| {
        instance.mapping.schedules.iter().flatten().any(|schedule| {
            schedule.split.as_ref().is_some_and(|split| {
                split.merge == Merge::NextKernel && schedule.tiling(split.axis).tile() * split.parts < split.axis.extent
            })
        })
    };
    check_samples(&both_directions(333, 40), &with_slow_plans(), 8, |recipe| joined(recipe).any(loops_in_parts));
}

/// The three gradients of causal attention, from the saved log-sum-exp.
fn gradients(heads: u64, length: u64, width: u64, is_causal: bool) -> Case {
    let nodes = json!([
        {"name": "s", "op": "einsum", "inputs": ["q", "k"], "equation": "hid,hjd->hij"},
        {"name": "j", "op": "iota", "inputs": [], "size": length, "dtype": "i32"},
        {"name": "i", "op": "reshape", "inputs": ["j"], "shape": [length, 1]},
        {"name": "sees", "op": "ge", "inputs": ["i", "j"]},
        {"name": "scaled", "op": "mul", "inputs": ["s", 0.05]},
        {"name": "masked", "op": "where", "inputs": ["sees", "scaled", "-inf"]},
        {"name": "shifted", "op": "sub", "inputs": [if is_causal { "masked" } else { "scaled" }, "log_sum"]},
        {"name": "p", "op": "exp", "inputs": ["shifted"]},
        {"name": "dp", "op": "einsum", "inputs": ["up", "v"], "equation": "hid,hjd->hij"},
        {"name": "centred", "op": "sub", "inputs": ["dp", "expected"]},
        {"name": "ds", "op": "mul", "inputs": ["p", "centred"]},
        {"name": "dq", "op": "einsum", "inputs": ["ds", "k"], "equation": "hij,hjd->hid"},
        {"name": "dk", "op": "einsum", "inputs": ["ds", "q"], "equation": "hij,hid->hjd"},
        {"name": "dv", "op": "einsum", "inputs": ["p", "up"], "equation": "hij,hid->hjd"},
    ]);
    let rows = ["q", "k", "v", "up"].map(|name| input(name, &[heads, length, width], "f16"));
    let totals = ["log_sum", "expected"].map(|name| input(name, &[heads, length, 1], "f16"));
    case(json!({"inputs": ([&rows[..], &totals].concat()), "nodes": nodes, "outputs": ["dq", "dk", "dv"]}))
}

#[test]
fn gradients_of_scores_take_no_workspace_and_skip_what_is_masked() {
    let (heads, length, width) = (4, 8192, 64);
    let outcome = best(&gradients(heads, length, width, true));
    assert!(outcome.plan.workspace_bytes < 1 << 20 && joined(&outcome.recipe).count() > 0);
    let unmasked_us = (5 * 2 * heads * length * length * width) as f64 / settings().target.matrix_flops_per_us;
    assert!(outcome.predicted_us < 1.5 * unmasked_us, "{}", outcome.predicted_us);
}

#[test]
fn scores_are_not_stored_for_a_small_gain() {
    assert!(best(&gradients(1, 32768, 128, false)).plan.workspace_bytes < 1 << 26);
}

#[test]
fn gradients_that_share_their_scores_are_right() {
    let settings = Settings { max_workspace: Some(0), ..with_slow_plans() };
    for engine in [Engine::Mma, Engine::Wgmma] {
        let shares = |instance: &Instance| {
            let mut schedules = instance.mapping.schedules.iter().flatten();
            schedules.any(|own| own.engine == engine && own.dots.len() == 4 && !own.rings.is_empty())
        };
        check_samples(&gradients(1, 200, 64, true), &settings, 4, |recipe| joined(recipe).any(shares));
    }
}

/// The scores contract the axis that the first gradient's columns run along, which the blocks share out.
#[test]
fn a_prologue_sums_all_of_an_axis_that_is_stored_too() {
    let nodes = json!([
        {"name": "s", "op": "linear", "inputs": ["x", "w"]},
        {"name": "p", "op": "tanh", "inputs": ["s"]},
        {"name": "dx", "op": "matmul", "inputs": ["p", "w"]},
        {"name": "dw", "op": "einsum", "inputs": ["p", "x"], "equation": "tv,th->vh"},
    ]);
    let inputs = [input("x", &[40, 64], "bf16"), input("w", &[96, 64], "bf16")];
    let case = case(json!({"inputs": inputs, "nodes": nodes, "outputs": ["dx", "dw"]}));
    let has_prologue = |instance: &Instance| instance.description.contains("operands first");
    check_samples(&case, &with_slow_plans(), 12, |recipe| recipe.instances.iter().any(has_prologue));
}
