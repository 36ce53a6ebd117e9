//! What is decided for a GPU, and said about it, before one is needed.

use crate::command::Home;
use crate::dims::{GRAPHS, check_at};
use serde_json::Value;
use std::sync::{Arc, Mutex};
use superopt::{Optimized, Options};
use superopt_codegen::wrap::Parts;
use superopt_ir::launch::Plan;
use superopt_ir::target::{Arch, Target};
use superopt_ir::thread::Stmt;
use superopt_search::Settings;

/// Two launches, each of which reads a constant.
pub const LAYERS: &str = r#"{
    "inputs": [
        {"name": "x", "shape": [1, 2048], "dtype": "f16"},
        {"name": "a", "shape": [4096, 2048], "dtype": "f16", "constant": true},
        {"name": "b", "shape": [2048, 4096], "dtype": "f16", "constant": true}
    ],
    "nodes": [
        {"name": "h", "op": "linear", "inputs": ["x", "a"]},
        {"name": "r", "op": "relu", "inputs": ["h"]},
        {"name": "y", "op": "linear", "inputs": ["r", "b"]}
    ],
    "outputs": ["y"]
}"#;

fn optimized(text: &str, options: Options) -> Optimized {
    superopt::optimize(&text.parse().unwrap(), &options.target(superopt::Target::Sm90a).tune(false).cache(false))
        .unwrap()
}

pub fn plan(text: &str, target: Target) -> Plan {
    let graph = superopt_graph::parse(text.as_bytes(), "test").unwrap();
    let parts = Parts::of(&graph).unwrap();
    let plans = Vec::from_iter(parts.opened.iter().map(|part| {
        let settings = Settings { waits: part.waits(), ..Settings::new(target.clone()) };
        let outcome = superopt_search::optimize(&part.graph, &settings, None).unwrap();
        assert_eq!((outcome.search.faults, outcome.proof.not_proved), (vec![], vec![]));
        outcome.plan
    }));
    parts.join(&graph, &Vec::from_iter(&plans)).unwrap()
}

fn waiting(wait_first: bool) -> Target {
    Target { wait_first, ..Target::typical(Arch::Sm90a) }
}

#[test]
fn only_the_first_kernel_gives_up_its_early_loads() {
    let [early, waiting] = [false, true].map(|wait_first| plan(LAYERS, waiting(wait_first)));
    let is_early = |plan: &Plan, at: usize| {
        let kernel = &plan.launches[at].kernel;
        kernel.body[0] == Stmt::LaunchDependents && kernel.buffers.iter().any(|buffer| buffer.constant)
    };
    assert!(is_early(&early, 0) && !is_early(&waiting, 0) && is_early(&waiting, 1));
    assert_eq!(early.launches[1..], waiting.launches[1..]);
}

#[test]
fn every_call_waits_before_it_loads_or_lets_the_next_kernel_start() {
    let mut first_kernels = Vec::new();
    for text in [LAYERS, GRAPHS[0].0, GRAPHS[2].0, GRAPHS[3].0] {
        let plan = plan(text, waiting(true));
        for start in plan.calling.boxes.iter().map(|served| served.launches.start).chain([0]) {
            let kernel = &plan.launches[start].kernel;
            assert_eq!(kernel.body[..2], [Stmt::WaitForPrevious, Stmt::LaunchDependents], "{}", kernel.description);
            assert!(kernel.buffers.iter().all(|buffer| !buffer.constant));
            first_kernels.push(kernel.description.clone());
        }
    }
    assert!(first_kernels.iter().any(|description| description.starts_with("Pads inputs")), "{first_kernels:?}");
}

#[test]
fn kernels_that_wait_first_are_right_and_are_generated_again_from_their_certificate() {
    let (home, options) = (Home::new(), Options::new().wait_first(true));
    let (text, _) = GRAPHS[2];
    let updating = optimized(text, options.clone());
    check_at(text, &[], |inputs| updating.emulate(inputs));

    let layers = optimized(LAYERS, options);
    assert_ne!(layers.cuda_source(), optimized(LAYERS, Options::new()).cuda_source());
    layers.write(home.path("out")).unwrap();
    home.succeeds("check out");
}

#[test]
fn a_plan_that_loses_tenfold_is_not_proved_and_another_is_as_without_a_rival() {
    let alone = optimized(LAYERS, Options::new());
    let against = |share: f64| {
        let (events, rival_us) = (Arc::new(Mutex::new(String::new())), share * alone.predicted_us());
        let log = events.clone();
        let options = Options::new().on_event(move |event| *log.lock().unwrap() += &event.to_string());
        let optimized = optimized(LAYERS, options.rival_us(rival_us));
        (optimized, events.lock().unwrap().contains("proving"))
    };
    let (lost, was_proved) = against(0.09);
    assert!(!was_proved && lost.untimed().unwrap().contains("more than 10 times"), "{lost}");
    assert!(lost.to_string().contains("not proved: anything"), "{lost}");
    let (kept, was_proved) = against(0.11);
    assert!(was_proved && kept.cuda_source() == alone.cuda_source());
}

#[test]
fn each_kernel_has_its_figures() {
    let optimized = optimized(LAYERS, Options::new());
    let report: Value = serde_json::from_str(&optimized.report_json()).unwrap();
    let kernels = report["kernels"].as_array().unwrap();
    let sum = |name: &str| kernels.iter().filter_map(|kernel| kernel["figures"][name].as_f64()).sum::<f64>();
    assert_eq!(kernels[0]["figures"]["bytes"], 2 * (2048 + 4096 * 2048 + 4096));
    assert!((sum("predicted_us") / optimized.predicted_us() - 1.0).abs() < 1e-9);
    assert!((0.3..1.3).contains(&kernels[0]["figures"]["share_of_floor"].as_f64().unwrap()), "{kernels:?}");
    assert!(kernels.iter().all(|kernel| kernel["figures"]["time_us"].is_null()));

    let lines = optimized.kernel_lines();
    assert!(lines.len() == kernels.len() && lines[0].contains("us predicted, ") && lines[0].contains("16.0 MiB moved"));
    assert!(optimized.to_string().contains("memory: 8.0 KiB of workspace"), "{optimized}");
}

#[test]
fn the_update_of_a_counter_is_not_warned_of() {
    let warnings = |shape: &str| {
        let text = r#"{"version": 1, "inputs": [{"name": "steps", "shape": SHAPE, "dtype": "f32"}],
            "nodes": [{"name": "next", "op": "add", "inputs": ["steps", "steps"]}],
            "outputs": ["next"], "in_place": {"next": "steps"}}"#;
        optimized(&text.replace("SHAPE", shape), Options::new()).warnings().len()
    };
    assert_eq!((warnings("[1]"), warnings("[2]")), (0, 1));
}

#[test]
fn an_update_that_copies_its_whole_buffer_is_warned_of() {
    let (text, _) = GRAPHS[2];
    let warnings = |text: &str| optimized(text, Options::new()).warnings().join("\n");
    assert_eq!(warnings(text), "");
    let added = text.replace(r#""scatter", "inputs": ["cache", "at", "row"]"#, r#""add", "inputs": ["cache", "row"]"#);
    assert_eq!(
        warnings(&added),
        "the update of \"cache\" in place copies the whole buffer (3.0 KiB), because the new value is not one `scatter` \
         into the old"
    );
    let both = text.replace(r#"["x", "updated"]}"#, r#"["cache", "updated"]}"#);
    assert!(warnings(&both).ends_with("its old value is read after the update"));
    let optimized = optimized(&added, Options::new());
    assert!(
        optimized.to_string().contains("\nwarning: the update") && optimized.report_json().contains("whole buffer")
    );
}
