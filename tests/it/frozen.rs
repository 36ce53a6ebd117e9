//! Work on frozen inputs is done once, and the results stay right.

use crate::command::Home;
use crate::dims::check_at;
use serde_json::Value;
use std::process::Command;
use superopt::{Graph, Optimized, Options};

/// The operand of the second product costs far more to make than to read.
const FACTORS: &str = r#"{
    "name": "g",
    "inputs": [
        {"name": "x", "shape": [4, 32], "dtype": "f32"},
        {"name": "a", "shape": [32, 512], "dtype": "f32", "frozen": true},
        {"name": "b", "shape": [512, 32], "dtype": "f32", "frozen": true, "sample": {"std": 0.05}}
    ],
    "nodes": [
        {"name": "p", "op": "matmul", "inputs": ["a", "b"]},
        {"name": "w", "op": "softmax", "inputs": ["p"]},
        {"name": "y", "op": "matmul", "inputs": ["x", "w"]}
    ],
    "outputs": ["y"]
}"#;

fn optimized(graph: &Graph) -> Optimized {
    superopt::optimize(graph, &Options::new().tune(false).cache(false)).unwrap()
}

fn report(optimized: &Optimized) -> Value {
    serde_json::from_str(&optimized.report_json()).unwrap()
}

/// The tensors that each call computes.
fn called(report: &Value) -> Vec<&str> {
    let kernels = report["kernels"].as_array().unwrap().iter().filter(|own| own["figures"]["prepares"] == false);
    kernels.flat_map(|own| own["fuses"].as_array().unwrap()).map(|name| name.as_str().unwrap()).collect()
}

#[test]
fn only_what_depends_on_other_inputs_is_left_in_a_call() {
    let optimized = optimized(&FACTORS.parse().unwrap());
    let report = report(&optimized);
    assert!(called(&report).contains(&"y") && !called(&report).contains(&"p"), "{optimized}");
    assert_eq!(report["proof"]["status"], "proved");
    check_at(FACTORS, &[], |inputs| optimized.emulate(inputs));
}

#[test]
fn a_value_that_is_returned_transposed_is_still_prepared() {
    let transpose = r#"{"name": "t", "op": "transpose", "inputs": ["p"], "perm": [1, 0]}, {"name": "y""#;
    let text =
        FACTORS.replace(r#"{"name": "y""#, transpose).replace(r#"["y"]"#, r#"["y", "t"]"#).replace("512", "8192");
    let report = report(&optimized(&text.parse().unwrap()));
    assert!(report["prepared_bytes"].as_u64() > Some(0) && !called(&report).contains(&"p"), "{report}");
}

#[test]
fn constants_are_prepared_only_once_they_are_frozen() {
    let graph: Graph = FACTORS.replace("frozen", "constant").parse().unwrap();
    let plain = optimized(&graph);
    assert!(report(&plain)["prepared_bytes"].is_null() && !plain.cuda_source().contains("g_prepare"));
    assert_eq!(graph.freeze().to_json(), FACTORS.parse::<Graph>().unwrap().to_json());
}

#[test]
fn nothing_is_prepared_of_an_output_or_of_an_input_that_changes() {
    let is_output = FACTORS.replace(r#"["y"]"#, r#"["y", "p"]"#);
    for text in [is_output, FACTORS.replacen(r#", "frozen": true"#, "", 1)] {
        let optimized = optimized(&text.parse().unwrap());
        assert_eq!(report(&optimized)["prepared_bytes"], 0);
        check_at(&text, &[], |inputs| optimized.emulate(inputs));
    }
}

#[test]
fn one_preparation_serves_all_sizes() {
    let dims = r#""dims": [{"name": "n", "min": 1, "max": 9, "tune": [4]}], "inputs""#;
    let text = FACTORS.replacen(r#""inputs""#, dims, 1).replace("[4, 32]", r#"["n", 32]"#);
    let ranged = optimized(&text.parse().unwrap());
    assert!(!called(&report(&ranged)).contains(&"p"), "{ranged}");
    [1, 4, 9].into_iter().for_each(|n| check_at(&text, &[n], |inputs| ranged.emulate(inputs)));

    // A frozen input whose shape varies has other values in each call.
    let text = FACTORS.replacen(r#""inputs""#, dims, 1).replace("512", r#""n""#);
    let ranged = optimized(&text.parse().unwrap());
    [1, 4, 9].into_iter().for_each(|n| check_at(&text, &[n], |inputs| ranged.emulate(inputs)));
    assert!(called(&report(&ranged)).contains(&"p"), "{ranged}");
}

#[test]
fn the_command_freezes_and_its_folder_is_called_from_c() {
    const CALLER: &str = r#"#include "kernel.h"
_Alignas(256) char memory[256];
int main(void) {
  const void *all[] = {memory, memory, memory, memory}, *frozen[] = {0, memory, memory, 0}, *unprepared[] = {memory, memory, memory, 0};
  void* outputs[] = {memory};
  const int refused = cudaErrorInvalidValue;
  return !(g_prepared_bytes(0) >= 4096 && g_prepare(frozen, memory, 0, 0) != refused && g_prepare(frozen, 0, 0, 0) == refused
           && g_launch(all, outputs, 0, memory, 0) != refused && g_launch(unprepared, outputs, 0, memory, 0) == refused);
}
"#;
    let home = Home::new();
    std::fs::write(home.path("f.json"), FACTORS.replace("frozen", "constant")).unwrap();
    assert!(home.succeeds("f.json --freeze -o o").contains("done once"));
    home.succeeds("check o");
    std::fs::write(home.path("o/caller.c"), CALLER).unwrap();
    let toolkit = crate::toolkit();
    let mut nvcc = Command::new(toolkit.join("bin/nvcc"));
    nvcc.args(["-gencode=arch=compute_90a,code=sm_90a", "kernel.cu", "caller.c", "-o", "caller"]);
    assert!(nvcc.current_dir(home.path("o")).env("LIBRARY_PATH", toolkit.join("lib")).status().unwrap().success());
    // With no device in sight, a call that passes the checks fails with another error.
    assert!(Command::new(home.path("o/caller")).env("CUDA_VISIBLE_DEVICES", "").status().unwrap().success());
}
