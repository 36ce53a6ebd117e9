//! Instances that the fuzzer found to be wrong, and approximations that could be.

use superopt_codegen::generate::generate;
use superopt_graph::testing::Case;
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::family::{Digit, Engine, Mapping, Ring, Schedule, Tiling};
use superopt_ir::launch::Plan;
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::target::{Arch, Target};
use superopt_search::{Search, Settings, Timer, Trial};

/// Eight groups of four lanes look like a tensor core's, but with vectors along the rows they hold other elements.
#[test]
fn vectors_of_rows_are_not_loaded_as_fragments() {
    let text = br#"{"version": 1, "outputs": ["y"], "nodes": [{"name": "y", "op": "linear", "inputs": ["x", "w"]}], "inputs": [
        {"name": "x", "shape": [37, 32], "dtype": "f16"}, {"name": "w", "shape": [70, 32], "dtype": "f16"}]}"#;
    let case = Case::sampled(superopt_graph::parse(text, "linear").unwrap(), 0);
    for arch in [Arch::Sm90a, Arch::Sm80] {
        let settings = Settings::new(Target::typical(arch));
        let mut recipe = Search::new(&case.graph, &settings, true).finish(None).recipe;
        let instance = &mut recipe.instances[0];
        let stores = &instance.fusion.pieces[0].stores;
        let axes = instance.fusion.axes(stores);
        let (columns, depth) = (axes.outer[1], axes.inner[0]);
        let tilings = vec![
            Tiling::single(axes.outer[0]),
            Tiling { vector: 4, lanes: Digit { stride: 4, size: 8 }, ..Tiling::single(columns) },
            Tiling { vector: 2, lanes: Digit { stride: 1, size: 4 }, ..Tiling::single(depth) },
        ];
        let accesses = instance.fusion.accesses(stores).into_iter().filter(|access| access.axes.contains(&columns));
        let rings =
            vec![Ring { reads: accesses.filter_map(|access| access.read).collect(), stages: 2, is_picked: false }];
        let (engine, dots, staged_stores) = (Engine::Fma, Vec::new(), Vec::new());
        let schedule = Schedule { engine, dots, tilings, split: None, rings, align: None, staged_stores };
        instance.mapping = Mapping { threads: 32, schedules: vec![Some(schedule)], ..instance.mapping.clone() };
        let plan = generate(&recipe, &settings.target).unwrap();
        case.check(&superopt_emulator::run(&plan, &case.inputs).unwrap()).unwrap();
    }
}

/// With such a remainder in plain sight, CUDA 13.0 compiled a window's addresses wrongly.
#[test]
fn odd_divisions_in_addresses_are_hidden_from_the_compiler() {
    let text = br#"{"outputs": ["y"], "inputs": [{"name": "x", "shape": [1, 1, 13, 256], "dtype": "f16"}], "nodes": [
        {"name": "y", "op": "max_pool2d", "inputs": ["x"], "kernel": [3, 3], "stride": [2, 1], "padding": [1, 0]}]}"#;
    let settings = Settings::new(Target::typical(Arch::Sm90a));
    let plan = Search::new(&superopt_graph::parse(text, "pool").unwrap(), &settings, true).finish(None).plan;
    let source = superopt_codegen::cuda::source(&plan, "pool");
    let addresses: Vec<&str> = source.lines().filter_map(|line| Some(line.split_once("x_ptr + ")?.1)).collect();
    assert!(addresses.iter().any(|address| address.contains("op::opaque_")), "{addresses:?}");
    assert!(!addresses.iter().any(|address| address.contains("op::div") || address.contains("op::rem")));
}

#[test]
fn the_approximate_tanh_and_erf_are_within_a_rounding_for_every_f16() {
    for (name, func) in [("tanh", Func::Tanh), ("erf", Func::Erf)] {
        let file = crate::algebra::graph(&[("x", &[65536], "f16")], &format!("y {name} x"));
        let plan = crate::windows::planned(&file).plan;
        assert!(!superopt_codegen::cuda::source(&plan, "curve").contains(&format!("{name}f(")));
        let bytes = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        let x = Array { shape: vec![65536], dtype: DType::F16, bytes };
        for (x, y) in x.values().zip(superopt_emulator::run(&plan, std::slice::from_ref(&x)).unwrap()[0].values()) {
            let (exact, got) = (func.apply(&[x]).to_f64(), y.to_f64());
            // A subnormal number is its own tanh, but its erf lies between two.
            let allowed = 5.3e-4 * exact.abs().max(if func == Func::Erf { 2f64.powi(-14) } else { 0.0 });
            assert!(exact.is_nan() && got.is_nan() || (got - exact).abs() <= allowed, "{got} for {name} {exact}");
        }
    }
}

#[test]
fn no_approximation_is_the_arm_of_a_branch() {
    let source = |lines: &str| {
        let file = crate::algebra::graph(&[("x", &[4096], "bf16")], lines).to_string();
        let graph = superopt_graph::parse(file.as_bytes(), "curve").unwrap();
        let outcome = superopt_search::optimize(&graph, &Settings::new(Target::typical(Arch::Sm90a)), None).unwrap();
        assert!(outcome.proof.not_proved.is_empty(), "{lines}");
        superopt_codegen::cuda::source(&outcome.plan, "curve")
    };
    let branches = |source: String| source.lines().any(|line| line.contains(" ? ") && line.contains("op::approx_"));
    for lines in ["y tanh x", "y log1p x", "e exp x\n less lt x e\n d tanh x\n y where less x d"] {
        assert!(!branches(source(lines)), "{lines}");
    }
    for lines in ["y gelu x", "t tanh x\n y add 1 t"] {
        let sum = source(lines);
        assert!(sum.contains("op::approx_exp2(") && !sum.contains("op::choose("), "{lines}");
    }
}

#[test]
fn a_position_from_data_may_lie_beyond_32_bits() {
    let text = br#"{"outputs": ["y"], "inputs": [{"name": "at", "shape": [2], "dtype": "i64"}], "nodes": [
        {"name": "all", "op": "iota", "inputs": [], "size": 8589934592, "dtype": "i64"},
        {"name": "y", "op": "gather", "inputs": ["all", "at"], "axis": 0}]}"#;
    let settings = Settings::new(Target::typical(Arch::Sm90a));
    let plan = Search::new(&superopt_graph::parse(text, "far").unwrap(), &settings, true).finish(None).plan;
    let positions = Array::from_values(vec![2], DType::I64, [3, (1 << 32) + 5].map(Scalar::Int));
    assert_eq!(superopt_emulator::run(&plan, std::slice::from_ref(&positions)).unwrap(), [positions]);
}

/// As an H200 times a wide softmax: clusters of 16 are good, and those of 8, with twice the threads, better.
struct WideRows;

impl Timer for WideRows {
    fn screen(&mut self, plans: &[Plan]) -> Vec<Trial> {
        let us = |plan: &Plan| match &plan.launches[0].kernel {
            own if (own.cluster, own.threads, own.resident_blocks) == (8, 128, 3) => 145.0,
            own if (own.cluster, own.threads, own.resident_blocks) == (16, 64, 6) => 161.0,
            _ => 200.0,
        };
        plans.iter().map(|plan| Trial::Timed { us: us(plan) }).collect()
    }

    fn race(&mut self, plans: &[Plan]) -> Vec<Trial> {
        self.screen(plans)
    }
}

#[test]
fn tuning_reaches_larger_blocks_of_which_fewer_are_resident() {
    let graph = superopt_graph::parse(include_bytes!("../../../bench/workloads/rows/softmax_wide.json"), "").unwrap();
    let h200 = Target { l2_bytes: 60 << 20, memory_bytes_per_us: 4525445.76, ..Target::typical(Arch::Sm90a) };
    let settings = Settings::new(h200);
    assert_eq!(Search::new(&graph, &settings, false).finish(Some(&mut WideRows)).time_us, Some(145.0));
}
