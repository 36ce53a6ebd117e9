//! What only a GPU can show. Without one, each test says that it is skipped.

mod cards;
mod planned;

use crate::samples::build::{E, expr};
use crate::samples::{
    Left, Product, changed, cluster_sums, mma_product, reversal, wgmma_product, with_kernel, with_operand,
};
use std::io::Write;
use superopt::{Graph, Options};
use superopt_codegen::emit::emit;
use superopt_codegen::naive::naive;
use superopt_codegen::probe::{Probe, probe};
use superopt_graph::lower;
use superopt_graph::testing::Case;
use superopt_ir::array::Array;
use superopt_ir::launch::{Buffer, Plan};
use superopt_ir::scalar::Scalar;
use superopt_ir::target::{Arch, Target};
use superopt_ir::thread::Stmt;
use superopt_ir::{Numerics, normalise};
use superopt_runtime::{Clock, Compiler, Device, Error, Loaded, Reference, Rig, Trial};

fn gpu() -> Option<Device> {
    // The test harness would hide `eprintln!`.
    Device::open(0).inspect_err(|cause| drop(writeln!(std::io::stderr(), "SKIPPED: {cause}"))).ok()
}

fn run(device: &Device, plan: &Plan, inputs: &[Array]) -> Vec<Array> {
    let compiled = Compiler::new(&device.chip()).unwrap().compile(plan).unwrap();
    Loaded::new(compiled, 0).unwrap().run(inputs).unwrap()
}

fn rig(device: &Device, text: &str) -> Rig {
    let graph = superopt_graph::parse(text.as_bytes(), "test").unwrap();
    Rig::start(device, &graph, Reference::of(&graph, &device.target(Arch::Sm80).unwrap()), 0).unwrap()
}

#[test]
fn the_card_agrees_with_the_emulator() {
    let Some(device) = gpu() else { return };
    let mut plans = vec![reversal(2), with_kernel(reversal(2), |kernel| kernel.shared_bytes = 96 << 10)];
    for right_transposed in [false, true] {
        let product = Product { right_transposed, ..Product::RAGGED };
        plans.push(mma_product(product));
        plans.extend(
            [Left::Shared, Left::Transposed, Left::Registers].map(|left| wgmma_product(Product { left, ..product }, 4)),
        );
    }
    plans.push(cluster_sums(3, 300));
    plans.push(Plan { arch: Arch::Sm90a, ..with_kernel(reversal(32), |kernel| kernel.cluster = 16) });
    plans.retain(|plan| device.target(plan.arch).is_ok());
    let differs = |plan: &Plan| {
        // Small whole numbers, whose sums are exact in any order.
        let values = |count| (0..count).map(|position: u64| Scalar::Int((position * position % 97 % 7) as i64 - 3));
        let inputs = plan.inputs.iter().map(|x| Array::from_values(x.shape.clone(), x.dtype, values(x.elements())));
        let inputs: Vec<Array> = inputs.collect();
        let reals = |outputs: Vec<Array>| outputs[0].values().map(Scalar::to_f64).collect::<Vec<_>>();
        reals(run(&device, plan, &inputs)) != reals(superopt_emulator::run(plan, &inputs).unwrap())
    };
    assert_eq!((0..plans.len()).filter(|&number| differs(&plans[number])).collect::<Vec<_>>(), [0; 0]);
}

#[test]
fn the_card_sums_bytes_and_cuts_out_fields_as_the_emulator_does() {
    let Some(device) = gpu() else { return };
    let product = |byte: &str, wide: &str, result: &str| {
        format!(
            r#"{{"inputs": [{{"name": "a", "shape": [128, 1024], "dtype": "{byte}"}}, {{"name": "b", "shape": [256, 1024], "dtype": "{byte}"}}],
                "nodes": [{{"name": "v", "op": "cast", "inputs": ["a"], "dtype": "{wide}"}},
                          {{"name": "w", "op": "cast", "inputs": ["b"], "dtype": "{wide}"}},
                          {{"name": "p", "op": "linear", "inputs": ["v", "w"]}},
                          {{"name": "y", "op": "cast", "inputs": ["p"], "dtype": "{result}"}}], "outputs": ["y"]}}"#
        )
    };
    let fields = |result: &str| {
        format!(
            r#"{{"inputs": [{{"name": "q", "shape": [64, 1024], "dtype": "u8", "sample": {{"low": 0, "high": 256}}}},
                            {{"name": "s", "shape": [64, 1], "dtype": "{result}"}}],
                "nodes": [{{"name": "moved", "op": "shr", "inputs": ["q", 3]}}, {{"name": "code", "op": "and", "inputs": ["moved", 15]}},
                          {{"name": "level", "op": "cast", "inputs": ["code"], "dtype": "{result}"}},
                          {{"name": "centred", "op": "sub", "inputs": ["level", 7]}},
                          {{"name": "y", "op": "mul", "inputs": ["centred", "s"]}}], "outputs": ["y"]}}"#
        )
    };
    let texts = [product("f8e4m3", "f32", "f16"), product("f8e5m2", "f32", "f16"), product("i8", "i32", "i32")];
    for text in texts.into_iter().chain(["f16", "bf16", "f32"].map(fields)) {
        let case = Case::sampled(superopt_graph::parse(text.as_bytes(), "test").unwrap(), 0);
        for target in [Arch::Sm80, Arch::Sm90a].into_iter().filter_map(|arch| device.target(arch).ok()) {
            // With one multiprocessor, even these are worth tensor cores.
            let plan = planned::plan(&text, Target { multiprocessors: 1, ..target });
            let [on_card, emulated] =
                [run(&device, &plan, &case.inputs), superopt_emulator::run(&plan, &case.inputs).unwrap()];
            let differing = on_card[0].values().zip(emulated[0].values()).filter(|(a, b)| a != b).count();
            // Those that widen add in an order of their own.
            let is_widened = text.contains("f8") && plan.arch == Arch::Sm80;
            assert!(differing == 0 || is_widened, "{differing} values differ on {}: {text}", plan.arch);
        }
    }
}

#[test]
fn the_plain_kernels_that_tuning_trusts_pass_the_cases() {
    let Some(device) = gpu() else { return };
    let check = |case: &Case| {
        let plan = naive(&lower(&case.graph, Numerics::Strict), device.arch(), true);
        let plain = naive(&normalise(&lower(&case.graph, Numerics::Stable)), device.arch(), false);
        let widened = (case.graph.name != "cast_round_trip").then_some(plan);
        widened.into_iter().chain([plain]).try_for_each(|plan| case.check(&run(&device, &plan, &case.inputs))).err()
    };
    assert_eq!(Case::all().iter().filter_map(check).collect::<Vec<_>>(), [""; 0]);
}

const REVERSAL: &str = r#"{
    "inputs": [{"name": "x", "shape": [512, 64], "dtype": "f32"}],
    "nodes": [
        {"name": "i", "op": "iota", "size": 64},
        {"name": "back", "op": "sub", "inputs": [63, "i"]},
        {"name": "y", "op": "gather", "inputs": ["x", "back"], "axis": 1}
    ],
    "outputs": ["y"]
}"#;

fn kinds(trials: &[Trial]) -> String {
    let kind = |trial: &Trial| match trial {
        Trial::Timed { us } if (0.5..50.0).contains(us) => 't',
        Trial::Timed { .. } => '?',
        Trial::Wrong(_) => 'w',
        Trial::Failed(_) => 'f',
    };
    trials.iter().map(kind).collect()
}

#[test]
fn the_rig_outlives_wrong_faulting_and_hanging_candidates() {
    let Some(device) = gpu() else { return };
    let right = reversal(512);
    let incomplete = with_kernel(right.clone(), |kernel| kernel.blocks -= 1);
    let unlaunchable = with_kernel(right.clone(), |kernel| kernel.shared_bytes = 1 << 20);
    let faulting = with_operand(right.clone(), "Load", 0, 0, |offset: E| offset + 1);
    let hanging =
        changed(right.clone(), "Comment", 0, |stmt| *stmt = Stmt::MbarrierInit { barrier: expr(256), arrivals: 99 });
    let hanging =
        changed(hanging, "Barrier", 0, |stmt| *stmt = Stmt::MbarrierWait { barrier: expr(256), parity: expr(0) });
    let hanging = with_kernel(hanging, |kernel| kernel.shared_bytes += 8);

    let mut rig = rig(&device, REVERSAL);
    let trials =
        rig.screen(&[&right, &incomplete, &unlaunchable, &faulting, &right, &hanging, &right].map(Plan::clone));
    assert_eq!(kinds(&trials), "twfftft", "{trials:?}");
    let trials = rig.race(&[&right, &faulting, &incomplete, &right].map(Plan::clone));
    assert_eq!(kinds(&trials), "tfwt", "{trials:?}");
    rig.finish().unwrap();
}

#[test]
fn a_finalist_that_is_right_only_on_gentle_inputs_is_refused() {
    let Some(device) = gpu() else { return };
    let graph = |nodes| {
        format!(
            r#"{{"inputs": [{{"name": "x", "shape": [64, 256], "dtype": "f32"}}], "nodes": [{nodes}], "outputs": ["y"]}}"#
        )
    };
    let softmax = graph(r#"{"name": "y", "op": "softmax", "inputs": ["x"]}"#);
    let unshifted = graph(
        r#"{"name": "e", "op": "exp", "inputs": ["x"]},
           {"name": "s", "op": "sum", "inputs": ["e"], "axes": [1], "keepdims": true},
           {"name": "y", "op": "div", "inputs": ["e", "s"]}"#,
    );
    let plans = [&softmax, &unshifted].map(|text| {
        let graph = superopt_graph::parse(text.as_bytes(), "test").unwrap();
        naive(&normalise(&lower(&graph, Numerics::Stable)), device.arch(), false)
    });
    let mut rig = rig(&device, &softmax);
    assert_eq!(kinds(&rig.screen(&plans)), "tt");
    let trials = rig.race(&plans);
    assert!(kinds(&trials) == "tw" && format!("{trials:?}").contains("scaled up"), "{trials:?}");
    let accuracy = rig.accuracy(&plans[0]).unwrap();
    assert!(accuracy.len() == 5 && accuracy.iter().all(|one| one.error.whole < 1e-5), "{accuracy:?}");
    rig.finish().unwrap();
}

#[test]
fn a_kernel_whose_fault_the_outputs_hide_fails_its_own_check() {
    let Some(device) = gpu() else { return };
    let text = r#"{
        "inputs": [{"name": "a", "shape": [256, 256], "dtype": "bf16"}, {"name": "b", "shape": [256, 256], "dtype": "bf16"}],
        "nodes": [
            {"name": "p", "op": "matmul", "inputs": ["a", "b"]},
            {"name": "q", "op": "cumsum", "inputs": ["p"], "axis": 0},
            {"name": "r", "op": "cumsum", "inputs": ["q"], "axis": 1},
            {"name": "faint", "op": "mul", "inputs": ["r", 1e-7]},
            {"name": "y", "op": "add", "inputs": ["a", "faint"]}
        ],
        "outputs": ["y"]
    }"#;
    let (graph, target) = (superopt_graph::parse(text.as_bytes(), "test").unwrap(), device.target(Arch::Sm80).unwrap());
    let outcome = superopt_search::optimize(&graph, &superopt_search::Settings::new(target.clone()), None).unwrap();
    let emitted = Vec::from_iter(outcome.recipe.instances.iter().map(|own| emit(own, &target).unwrap()));
    let first = &outcome.recipe.cuts.unwrap()[..1];
    let right = probe(&outcome.recipe.program, first, &Vec::from_iter(&emitted), &target).unwrap();
    let squaring = |mut plan: Plan| {
        let operands = plan.launches[0].buffers.iter_mut();
        operands.filter(|own| **own == Buffer::Input(1)).for_each(|own| *own = Buffer::Input(0));
        plan
    };
    let wrong = Probe { plan: squaring(right.plan.clone()), judge: right.judge };
    let mut rig = rig(&device, text);
    let whole = rig.screen(&[squaring(outcome.plan)]);
    let singly = rig.probe(&[right, wrong]);
    assert!(matches!(whole[..], [Trial::Timed { .. }]), "{whole:?}");
    assert!(matches!(singly[..], [Trial::Timed { .. }, Trial::Wrong(_)]), "{singly:?}");
    rig.finish().unwrap();
}

#[test]
fn cancellation_fails_on_every_draw() {
    let Some(device) = gpu() else { return };
    let graph = |nodes| {
        format!(
            r#"{{"inputs": [{{"name": "x", "shape": [64, 256], "dtype": "f32"}}], "outputs": ["y"],
                "nodes": [{{"name": "m", "op": "mean", "inputs": ["x"], "axes": [1], "keepdims": true}}, {nodes},
                          {{"name": "y", "op": "mean", "inputs": ["s"], "axes": [1]}}]}}"#
        )
    };
    let centred =
        graph(r#"{"name": "d", "op": "sub", "inputs": ["x", "m"]}, {"name": "s", "op": "mul", "inputs": ["d", "d"]}"#);
    let of_squares = graph(
        r#"{"name": "a", "op": "mul", "inputs": ["x", "x"]}, {"name": "b", "op": "mul", "inputs": ["m", "m"]},
           {"name": "s", "op": "sub", "inputs": ["a", "b"]}"#,
    );
    let plans = [&of_squares, &centred, &of_squares].map(|text| {
        let graph = superopt_graph::parse(text.as_bytes(), "test").unwrap();
        naive(&normalise(&lower(&graph, Numerics::Stable)), device.arch(), false)
    });
    let trials = rig(&device, &centred).race(&plans);
    assert!(kinds(&trials) == "wtw" && format!("{trials:?}").contains("large mean"), "{trials:?}");
}

#[test]
fn too_little_memory_is_said_so() {
    let Some(device) = gpu() else { return };
    let rig = rig(&device, &REVERSAL.replace("512", "2000000000"));
    assert!(matches!(rig.finish(), Err(Error::OutOfMemory { .. })));
}

#[test]
fn optimized_kernels_run_from_several_threads() {
    let Some(_) = gpu() else { return };
    let graph: Graph = REVERSAL.parse().unwrap();
    let executable = superopt::optimize(&graph, &Options::new().cache(false)).unwrap().load(0).unwrap();
    std::thread::scope(|scope| {
        for inputs in (0..4).map(|seed| graph.sample(seed).unwrap()) {
            let (executable, graph) = (&executable, &graph);
            scope.spawn(move || assert!(executable.run(&inputs).unwrap() == graph.evaluate(&inputs).unwrap()));
        }
    });
}

#[test]
fn run_time_sizes_and_updates_in_place_run_on_the_card() {
    let Some(_) = gpu() else { return };
    for (text, sizes) in crate::dims::GRAPHS {
        let optimized = superopt::optimize(&text.parse().unwrap(), &Options::new().cache(false)).unwrap();
        let executable = optimized.load(0).unwrap();
        sizes.iter().for_each(|dims| crate::dims::check_at(text, dims, |inputs| executable.run(inputs)));
    }
}

#[test]
fn a_call_that_waits_first_sees_what_the_kernel_before_wrote_to_its_constant() {
    let Some(device) = gpu() else { return };
    let writer = r#"{"inputs": [{"name": "x", "shape": [64, 64, 8192], "dtype": "f32"}], "outputs": ["w"],
        "nodes": [{"name": "w", "op": "sum", "inputs": ["x"], "axes": [2]}]}"#;
    let reader = r#"{"inputs": [{"name": "w", "shape": [64, 64], "dtype": "f32", "constant": true}], "outputs": ["y"],
        "nodes": [{"name": "y", "op": "add", "inputs": ["w", 1]}]}"#;
    let stale_runs = |wait_first| {
        let target = device.target(device.arch()).unwrap();
        let (mut writer, mut both) =
            (planned::plan(writer, target.clone()), planned::plan(reader, Target { wait_first, ..target }));
        for buffer in writer.launches.iter_mut().flat_map(|launch| &mut launch.buffers) {
            *buffer = match *buffer {
                Buffer::Input(_) => Buffer::Input(1),
                Buffer::Output(_) => Buffer::Input(0),
                workspace => workspace,
            };
        }
        both.inputs.extend(writer.inputs);
        both.launches.splice(0..0, writer.launches);
        both.workspace_bytes = both.workspace_bytes.max(writer.workspace_bytes);
        let ones = |x: &superopt_ir::program::Tensor| Array {
            shape: x.shape.clone(),
            dtype: x.dtype,
            bytes: 1f32.to_le_bytes().repeat(x.elements() as usize),
        };
        let inputs = Vec::from_iter(both.inputs.iter().map(ones));
        let loaded = Loaded::new(Compiler::new(&device.chip()).unwrap().compile(&both).unwrap(), 0).unwrap();
        (0..5).filter(|_| loaded.run(&inputs).unwrap()[0].values().any(|y| y.to_f64() != 8193.0)).count()
    };
    assert_eq!(stale_runs(true), 0);
    // A race cannot be relied on to show.
    writeln!(std::io::stderr(), "without the wait, {} of 5 runs read the old constant", stale_runs(false)).unwrap();
}

#[test]
fn a_rig_that_is_out_of_time_stops_at_the_first_right_plan_and_checks_it() {
    let Some(device) = gpu() else { return };
    let graph = superopt_graph::parse(REVERSAL.as_bytes(), "test").unwrap();
    let reference = Reference::of(&graph, &device.target(Arch::Sm80).unwrap());
    let rig = Rig::start(&device, &graph, Reference { allowance: Default::default(), ..reference }, 0).unwrap();
    let mut rig = rig.timed_by(Clock::new(None, std::sync::Arc::new(true.into())));
    let right = reversal(512);
    let incomplete = with_kernel(right.clone(), |kernel| kernel.blocks -= 1);
    assert_eq!(kinds(&rig.screen(&[&incomplete, &right, &right].map(Plan::clone))), "wt");
    assert_eq!(kinds(&rig.race(&[&incomplete, &right].map(Plan::clone))), "wt");
    assert_eq!(rig.accuracy(&right).unwrap().len(), 1);
}

#[test]
fn a_tuned_plan_has_each_kernels_time_and_registers() {
    let Some(_) = gpu() else { return };
    let options = Options::new().cache(false).wait_first(true).budget(std::time::Duration::from_secs(3));
    let optimized = superopt::optimize(&planned::LAYERS.parse().unwrap(), &options).unwrap();
    let report: serde_json::Value = serde_json::from_str(&optimized.report_json()).unwrap();
    let each = |name: &str| {
        let kernels = report["kernels"].as_array().unwrap().iter();
        Vec::from_iter(kernels.map(|kernel| kernel["figures"][name].as_f64().unwrap_or(f64::NAN)))
    };
    let (times, total) = (each("time_us"), optimized.time_us().unwrap());
    writeln!(std::io::stderr(), "{optimized}").unwrap();
    assert!((times.iter().sum::<f64>() / total - 1.0).abs() < 1e-9 && (0.2..0.8).contains(&(times[0] / total)));
    assert!(each("registers").iter().all(|count| (8.0..256.0).contains(count)));
}

#[test]
fn a_whole_hopper_card_has_clusters_of_sixteen() {
    let Some(device) = gpu() else { return };
    let target = device.target(device.arch()).unwrap();
    if device.arch() == Arch::Sm90a && target.multiprocessors >= Target::typical(Arch::Sm90a).multiprocessors {
        assert_eq!(device.largest_cluster(), Ok(16));
    }
}

#[test]
fn a_graph_that_is_too_large_to_time_is_still_optimized() {
    let Some(_) = gpu() else { return };
    let graph = REVERSAL.replace("512", "2000000000").parse().unwrap();
    let optimized = superopt::optimize(&graph, &Options::new().cache(false)).unwrap();
    assert!(optimized.untimed().unwrap().contains("too little GPU memory") && optimized.faults() == 0, "{optimized}");
}
