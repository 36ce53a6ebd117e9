//! The kernels that a user gets, with no GPU: right in the emulator, and accepted by NVRTC and nvcc.

use crate::command::Home;
use std::path::Path;
use std::process::Command;
use superopt::{Graph, Optimized, Options, Target, Tensor};
use superopt_codegen::cuda;
use superopt_graph::testing::Case;
use superopt_ir::array::Array;
use superopt_ir::target::{self, Arch};
use superopt_runtime::Compiler;
use superopt_search::Settings;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn emulate(optimized: &Optimized, case: &Case) -> superopt::Result<Vec<Array>> {
    let inputs = optimized.graph().inputs().into_iter().zip(&case.inputs);
    let inputs = inputs.map(|(spec, array)| Tensor::from_bytes(&spec.shape, spec.dtype, array.bytes.clone()));
    let outputs = optimized.emulate(&inputs.collect::<Result<Vec<_>, _>>()?)?;
    let outputs = outputs.iter().zip(case.graph.output_values());
    Ok(outputs
        .map(|(got, value)| Array { shape: got.shape().into(), dtype: value.dtype, bytes: got.bytes().into() })
        .collect())
}

fn check_cases(target: Target) {
    let check = |case: &Case| {
        let graph: Graph = case.graph.to_json().parse().unwrap();
        let optimized = superopt::optimize(&graph, &Options::new().target(target).tune(false).cache(false));
        let outputs = optimized.and_then(|optimized| emulate(&optimized, case));
        outputs.map_err(|error| format!("{}: {error}", graph.name())).and_then(|outputs| case.check(&outputs)).err()
    };
    assert_eq!(Case::all().iter().filter_map(check).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_cases_pass_in_the_emulator_for_sm_80() {
    check_cases(Target::Sm80);
}

#[test]
fn the_cases_pass_in_the_emulator_for_sm_90a() {
    check_cases(Target::Sm90a);
}

fn compile_workloads(arch: Arch) {
    let entries = |folder: &Path| folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths: Vec<_> = entries(&Path::new(ROOT).join("bench/workloads")).flat_map(|group| entries(&group)).collect();
    assert!(paths.len() >= 22);
    let (compiler, settings) = (Compiler::new(arch.name()).unwrap(), Settings::new(target::Target::typical(arch)));
    for path in paths {
        let plan = superopt_search::optimize(&superopt_graph::load(&path).unwrap(), &settings, None).unwrap().plan;
        assert!(!plan.launches.is_empty());
        compiler
            .compile(&plan)
            .unwrap_or_else(|error| panic!("{}: {error}\n{}", path.display(), cuda::source(&plan, "")));
    }
}

#[test]
fn nvrtc_compiles_every_workload_for_sm_80() {
    compile_workloads(Arch::Sm80);
}

#[test]
fn nvrtc_compiles_every_workload_for_sm_90a() {
    compile_workloads(Arch::Sm90a);
}

#[test]
fn helper_processes_compile_as_one_thread_does() {
    let graph =
        superopt_graph::parse(include_bytes!("../../bench/workloads/decode/decoder_layer.json"), "test").unwrap();
    let plan = superopt_runtime::Reference::of(&graph, &superopt_ir::target::Target::typical(Arch::Sm80)).op_by_op;
    let [alone, helped] = [1, 16].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let compiler = Compiler::new("sm_80").unwrap();
        (format!("{:?}", pool.install(|| compiler.compile(&plan)).unwrap()), compiler.helpers())
    });
    assert!(alone.0 == helped.0 && alone.1 == 0 && helped.1 > 0, "{} and {} helpers", alone.1, helped.1);
}

#[test]
fn nvcc_builds_the_folder_of_the_demo() {
    let (home, toolkit) = (Home::new(), crate::toolkit());
    std::fs::copy(Path::new(ROOT).join("examples/rmsnorm_linear.json"), home.path("g.json")).unwrap();
    home.succeeds("g.json -o out");
    let mut nvcc = Command::new(toolkit.join("bin/nvcc"));
    nvcc.args("-O3 -shared -Xcompiler -fPIC -gencode=arch=compute_90a,code=sm_90a kernel.cu".split(' '));
    // The wheels keep their libraries in `lib`, where nvcc does not look.
    let output = nvcc.current_dir(home.path("out")).env("LIBRARY_PATH", toolkit.join("lib")).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    let library = std::fs::read(home.path("out/a.out")).unwrap();
    assert!(library.windows(21).any(|name| name == b"rmsnorm_linear_launch"));
}
