//! What training brings: several results of one product, saved values, and gradients of weights.

use crate::algebra::graph;
use crate::bounded::{case, check_samples, settings, with_slow_plans};
use serde_json::{Value, json};
use superopt_codegen::emit::{emit, tolerates_approximation};
use superopt_graph::testing::Case;
use superopt_ir::family::Engine;
use superopt_ir::recipe::{Instance, Recipe};
use superopt_ir::tile::RingSource;
use superopt_search::{Outcome, optimize};

fn with_outputs(mut file: Value, outputs: &[&str]) -> Case {
    file["outputs"] = json!(outputs);
    case(file)
}

fn best(case: &Case) -> Outcome {
    let outcome = optimize(&case.graph, &settings(), None).unwrap();
    assert_eq!((&outcome.search.faults, &outcome.proof.not_proved), (&vec![], &vec![]));
    outcome
}

#[test]
fn a_crowded_epilogue_runs_in_strips() {
    let (rows, columns) = (70, 328);
    let tile: &[u64] = &[rows, columns];
    let inputs =
        [("x", &[rows, 128][..], "bf16"), ("w", &[columns, 128], "bf16"), ("a", tile, "bf16"), ("b", tile, "bf16")];
    let lines = "p linear x w\n s sigmoid a\n t mul p s\n y mul t b\n z add t a";
    let case = with_outputs(graph(&inputs, lines), &["y", "z"]);
    for (is_staged, repeats) in [(true, 24), (true, 32), (false, 16)] {
        let has_strips = |recipe: &Recipe| match &recipe.instances[..] {
            [Instance { mapping, .. }] if let [Some(own)] = &mapping.schedules[..] => {
                (own.engine, own.staged_stores.is_empty(), &own.split) == (Engine::Wgmma, !is_staged, &None)
                    && own.tiling(own.dots[0].columns).repeats == repeats
            }
            _ => false,
        };
        check_samples(&case, &settings(), 1, has_strips);
    }
}

#[test]
fn a_value_that_is_returned_transposed_is_stored_once() {
    let lines = "p linear x w\n t transpose p {'perm': [1, 0]}\n y linear p v";
    let file = |size: u64| {
        let square: &[u64] = &[size, size];
        let inputs = [("x", &[size + 8, size][..], "bf16"), ("w", square, "bf16"), ("v", square, "bf16")];
        with_outputs(graph(&inputs, lines), &["t", "y"])
    };
    assert_eq!(best(&file(1024)).plan.workspace_bytes, 0);
    check_samples(&file(24), &settings(), 2, |_| true);
}

/// The images are the channels of this convolution, and the gradient of its results is the filter.
fn filter_gradient(images: u64, side: u64) -> Case {
    let shape: &[u64] = &[images, side, side, 64];
    let lines =
        "a transpose x {'perm': [3, 0, 1, 2]}\n b transpose g {'perm': [3, 0, 1, 2]}\n y conv2d a b {'padding': 1}";
    case(graph(&[("x", shape, "bf16"), ("g", shape, "bf16")], lines))
}

#[test]
fn the_gradient_of_a_filter_reads_its_operands_where_they_lie() {
    let rows_jump = |own: &Instance| {
        let reads = own.mapping.schedules.iter().flatten().flat_map(|own| &own.rings).flat_map(|ring| &ring.reads);
        reads.filter_map(|&read| RingSource::of(&own.fusion, read)).any(|source| {
            let (axes, run) = (own.fusion.axes(&own.fusion.pieces[0].stores).inner, source.run().unwrap().0);
            source.jumps(&axes).iter().any(|&(axis, _)| axis != run)
        })
    };
    assert!(matches!(&best(&filter_gradient(64, 28)).recipe.instances[..], [only] if rows_jump(only)));
    check_samples(&filter_gradient(16, 3), &with_slow_plans(), 3, |recipe| recipe.instances.iter().any(rows_jump));
}

#[test]
fn rows_of_several_axes_join_a_sum_of_columns() {
    let lines = "m mean x {'axes': [2], 'keepdims': true}\n c sub x m\n s sum x {'axes': [0, 1]}";
    let outcome = best(&with_outputs(graph(&[("x", &[8, 1024, 2048], "bf16")], lines), &["c", "s"]));
    assert!(matches!(&outcome.recipe.instances[..], [only] if only.fusion.pieces.len() == 1), "{:?}", outcome.kernels);
}

#[test]
fn only_a_log_sum_exp_in_f32_leaves_approximations_on() {
    let tolerates = |wide: &str| {
        let lines = format!("f cast x {{'dtype': 'f32'}}\n y softmax x\n z {wide}");
        let outcome = best(&with_outputs(graph(&[("x", &[64, 512], "bf16")], &lines), &["y", "z"]));
        outcome.recipe.instances.iter().all(|own| tolerates_approximation(&own.fusion))
    };
    assert!(tolerates("logsumexp f {'axes': [1]}"));
    assert!(!tolerates("softmax f") && !tolerates("exp f") && !tolerates("logcumsumexp f {'axis': 1}"));
}

#[test]
fn the_piece_with_the_longest_loop_starts_first() {
    let inputs = [("x", &[512, 512][..], "bf16"), ("v", &[2, 8192], "bf16")];
    let outcome = best(&with_outputs(graph(&inputs, "y relu x\n s sum v {'axes': [1]}"), &["y", "s"]));
    let emitted = emit(&outcome.recipe.instances[0], &settings().target).unwrap();
    assert_eq!(Vec::from_iter(emitted.tiles[0].iter().map(|piece| piece.main().passes.len())), [1, 0]);
}
