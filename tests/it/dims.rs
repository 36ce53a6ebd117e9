//! Run-time sizes and `in_place` through the whole search.

use crate::command::Home;
use superopt::{DType, Graph, Optimized, Options, Target, Tensor};
use superopt_graph::testing::Case;
use superopt_graph::{parse, tensor_file};
use superopt_ir::array::Array;
use superopt_ir::scalar::Scalar;

const CACHED_ATTENTION: &str = include_str!("../../examples/cached_attention.json");

/// A growing length that a softmax runs over, between two products.
const GROWING: &str = r#"{
    "dims": [{"name": "n", "min": 1, "max": 96, "tune": [32]}],
    "inputs": [
        {"name": "q", "shape": [4, 1, 64], "dtype": "f16"},
        {"name": "k", "shape": [1, "n", 64], "dtype": "f16"},
        {"name": "v", "shape": [1, "n", 64], "dtype": "f16"}
    ],
    "nodes": [{"name": "y", "op": "attention", "inputs": ["q", "k", "v"]}],
    "outputs": ["y"]
}"#;

/// The rows are computed from the same input as what reads the cache, so one kernel would do but for the update.
const PROJECTED: &str = r#"{
    "inputs": [
        {"name": "x", "shape": [1, 32], "dtype": "f32"},
        {"name": "w", "shape": [32, 32], "dtype": "f32", "constant": true},
        {"name": "at", "shape": [1], "dtype": "i32", "sample": {"low": 3, "high": 9}},
        {"name": "cache", "shape": [24, 32], "dtype": "f32"}
    ],
    "nodes": [
        {"name": "row", "op": "linear", "inputs": ["x", "w"]},
        {"name": "updated", "op": "scatter", "inputs": ["cache", "at", "row"]},
        {"name": "y", "op": "linear", "inputs": ["x", "updated"]}
    ],
    "outputs": ["y", "updated"],
    "in_place": {"updated": "cache"}
}"#;

/// Two sizes vary, and the products are large enough for TMA. The rows of `bias` end anywhere, so it must be copied.
const BATCHED: &str = r#"{
    "dims": [{"name": "b", "max": 3}, {"name": "n", "min": 120, "max": 384}],
    "inputs": [
        {"name": "q", "shape": ["b", 1, "n", 64], "dtype": "bf16"},
        {"name": "k", "shape": ["b", 1, "n", 64], "dtype": "bf16"},
        {"name": "bias", "shape": ["b", 1, 1, "n"], "dtype": "bf16"}
    ],
    "nodes": [{"name": "y", "op": "attention", "inputs": ["q", "k", "k", "bias"]}],
    "outputs": ["y"]
}"#;

/// Holds `run` against the interpreter at these sizes.
pub fn check_at(text: &str, dims: &[u64], run: impl Fn(&[Tensor]) -> superopt::Result<Vec<Tensor>>) {
    let case = Case::sampled(parse(text.as_bytes(), "").unwrap().at(dims).unwrap(), 0);
    let outputs = run(&text.parse::<Graph>().unwrap().at(dims).unwrap().sample(0).unwrap()).unwrap();
    let array = |(tensor, value): (&Tensor, &superopt_graph::graph::Value)| Array {
        shape: tensor.shape().to_vec(),
        dtype: value.dtype,
        bytes: tensor.bytes().to_vec(),
    };
    case.check(&outputs.iter().zip(case.graph.output_values()).map(array).collect::<Vec<_>>()).unwrap();
}

/// Each graph, with sizes to try it at.
pub const GRAPHS: [(&str, &[&[u64]]); 4] = [
    (CACHED_ATTENTION, &[&[1], &[2], &[11], &[16]]),
    (GROWING, &[&[1], &[31], &[32], &[33], &[96]]),
    (PROJECTED, &[&[]]),
    (BATCHED, &[&[1, 121], &[2, 257]]),
];

fn optimized(text: &str, target: Target) -> Optimized {
    superopt::optimize(&text.parse().unwrap(), &Options::new().tune(false).cache(false).target(target)).unwrap()
}

#[test]
fn searched_kernels_are_right_at_and_between_the_tuned_sizes() {
    for (text, sizes) in GRAPHS {
        for optimized in [Target::Sm80, Target::Sm90a].map(|target| optimized(text, target)) {
            sizes.iter().for_each(|dims| check_at(text, dims, |inputs| optimized.emulate(inputs)));
        }
    }
}

#[test]
fn kernels_use_the_dense_tensors_between_the_tuned_sizes() {
    let copied = |text| {
        let kernels = optimized(text, Target::Sm90a).kernels().into_iter();
        kernels.filter(|kernel| kernel.family.contains("pad")).flat_map(|kernel| kernel.fuses).collect::<Vec<_>>()
    };
    assert_eq!(copied(GROWING), [""; 0]);
    assert!(copied(BATCHED).iter().all(|name| name == "bias"), "{:?}", copied(BATCHED));
    assert!(optimized(BATCHED, Target::Sm90a).cuda_source().contains("*cuuint64_t(dims[1])"));
}

#[test]
fn an_update_goes_between_its_rows_and_its_readers() {
    let fused = |text: &str| Vec::from_iter(optimized(text, Target::Sm90a).kernels().iter().map(|k| k.fuses.join(" ")));
    assert_eq!(fused(PROJECTED), ["row", "y"]);
    assert_eq!(fused(&PROJECTED.replace("[1", "[2")), ["row", "updated", "y"]);
}

#[test]
fn the_command_takes_sizes_from_the_inputs_or_from_dim() {
    let home = Home::new();
    let text = r#"{
        "dims": [{"name": "n", "min": 0, "max": 8}, {"name": "kept", "max": 2}],
        "inputs": [{"name": "x", "shape": ["n+2"], "dtype": "i32"}],
        "nodes": [{"name": "y", "op": "slice", "inputs": ["x"], "axis": 0, "start": "-kept"}],
        "outputs": ["y"]
    }"#;
    std::fs::write(home.path("d.json"), text).unwrap();
    let report: serde_json::Value = serde_json::from_str(&home.succeeds("d.json -o o --json")).unwrap();
    assert_eq!((&report["inputs"][0]["shape"][0], &report["dims"][1]["max"]), (&"n+2".into(), &2.into()));
    assert_eq!(report["proof"]["status"], "proved");

    let x = Tensor::from_values(&[3], DType::I32, &[5.0, 6.0, 7.0]).unwrap();
    assert_eq!(Optimized::read(home.path("o")).unwrap().emulate_at(&[1, 2], &[x]).unwrap()[0].values(), [6.0, 7.0]);

    let graph = parse(text.as_bytes(), "").unwrap().at(&[3, 1]).unwrap();
    let x = Array::from_values(vec![5], graph.values()[0].dtype, (1..=5).map(Scalar::Int));
    tensor_file::write(&home.path("in"), graph.input_values(), &[x]).unwrap();
    let run = "run d.json --inputs in --outputs out --on emulator";
    home.fails(run, 2, "the size kept does not follow from the inputs' shapes");
    home.fails(&format!("{run} --dim kept=3"), 2, "kept must be from 1 to 2, and is 3");
    home.succeeds(&format!("{run} --dim kept=1"));
    assert_eq!(tensor_file::read(&home.path("out"), graph.output_values()).unwrap()[0].get(0), Scalar::Int(5));
}

#[test]
fn a_study_takes_a_graph_once_its_sizes_are_fixed() {
    let home = Home::new();
    std::fs::write(home.path("growing.json"), GROWING).unwrap();
    home.fails("study growing.json", 2, "has dims");
    assert!(home.succeeds("study growing.json --dim n=8 --budget 0").contains("growing  symbolic"));
}
