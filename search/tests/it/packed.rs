//! Weights that are packed into integers, or have 8 bits, are unpacked in registers on their way to the product.

use crate::algebra::graph;
use crate::bounded::{case, check_samples, settings};
use serde_json::{Value, json};
use std::sync::Arc;
use superopt_ir::dtype::DType;
use superopt_search::{Builtin, Outcome, Search};

/// Fields of so many bits along the contracted axis, with a zero point and a scale for each 64 of them.
fn packed(rows: u64, [width, depth]: [u64; 2], (word, word_bits): (&str, u64), bits: u64) -> Value {
    let fields = word_bits / bits;
    let lines = format!(
        "at iota {{'size': {fields}, 'dtype': '{word}'}}\n shifts mul at {bits}\n moved shr q shifts\n codes and moved {}
        groups reshape codes {{'shape': [{width}, -1, 64]}}\n levels cast groups {{'dtype': 'bf16'}}\n centred sub levels 2
        scaled mul centred s\n w reshape scaled {{'shape': [{width}, -1]}}\n y linear x w",
        (1 << bits) - 1
    );
    let inputs: [(_, &[u64], _); 3] = [
        ("q", &[width, depth / fields, 1], word),
        ("s", &[width, depth / 64, 1], "bf16"),
        ("x", &[rows, depth], "bf16"),
    ];
    let mut file = graph(&inputs, &lines);
    let low = if word == "u8" { 0 } else { -(1i64 << (word_bits - 1)) };
    file["inputs"][0]["sample"] = json!({"low": low, "high": low + (1 << word_bits)});
    file
}

fn planned(file: Value) -> Outcome {
    let graph = superopt_graph::parse(file.to_string().as_bytes(), "graph").unwrap();
    Search::new(&graph, &settings(), true).finish(None)
}

#[test]
fn each_field_has_a_product_of_its_own_that_is_right_and_proved() {
    let mut settings = settings();
    Arc::make_mut(&mut settings.method).disabled.push(Builtin::SLOW_PLANS);
    for (rows, word, bits) in [(1, ("u8", 8), 4), (9, ("u8", 8), 2), (16, ("i32", 32), 4), (3, ("i32", 32), 8)] {
        check_samples(&case(packed(rows, [24, 256], word, bits)), &settings, 3, |own| own.derivation.uses_laws());
    }
}

#[test]
fn large_weights_are_never_stored_unpacked() {
    for rows in [1, 16] {
        let outcome = planned(packed(rows, [8192, 4096], ("u8", 8), 4));
        assert!(outcome.plan.workspace_bytes < 8192 * 4096 / 8 && outcome.predicted_us < 3.0 * outcome.floor_us);
    }
}

#[test]
fn a_product_of_8_bit_floats_runs_on_tensor_cores_and_loses_nothing() {
    let file = graph(
        &[("a", &[40, 96], "f8e4m3"), ("b", &[96, 24], "f8e5m2")],
        "w cast b {'dtype': 'f32'}
        v cast a {'dtype': 'f32'}\n y matmul v w",
    );
    check_samples(&case(file), &settings(), 3, |recipe| {
        let schedules = recipe.instances.iter().flat_map(|own| own.mapping.schedules.iter().flatten());
        schedules.flat_map(|own| &own.dots).any(|dot| dot.dtype == DType::Bf16)
    });
}
