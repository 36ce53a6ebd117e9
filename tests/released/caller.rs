//! A program written against the root crate: it names every public item with its exact type, and uses the main ones.

use std::ffi::{OsString, c_void};
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use superopt::{
    Candidate, CostModel, DType, Dim, Error, ErrorKind, Event, Executable, Graph, Kernel, Numerics, Optimized, Options,
    Pruner, Result, Study, Target, Tensor, TensorSpec, optimize,
};

struct Mine;

impl Pruner for Mine {
    fn name(&self) -> &str {
        "mine"
    }

    fn discards(&self, candidate: &Candidate) -> bool {
        let _: (&str, Vec<(&str, u64)>) = (candidate.family(), candidate.sizes().collect());
        let _: [u64; 2] = [candidate.registers(), candidate.shared_bytes()];
        candidate.threads() > 512u64
    }
}

impl CostModel for Mine {
    fn name(&self) -> &str {
        "mine"
    }

    fn predict_us(&self, candidate: &Candidate) -> f64 {
        f64::max(candidate.bound_us(), candidate.predicted_us())
    }
}

#[allow(clippy::type_complexity)]
fn signatures() {
    let _: fn(&Graph, &Options) -> std::result::Result<Optimized, Error> = optimize;
    let _: fn(&Error) -> ErrorKind = Error::kind;

    let _: (fn(&'static str) -> Result<Graph>, fn(PathBuf) -> Result<Graph>) = (Graph::load, Graph::load);
    let _: fn(&'static Path, &[(&str, u64)]) -> Result<Graph> = Graph::load_with_dims;
    let _: fn(&Graph) -> Vec<Dim> = Graph::dims;
    let _: fn(&Graph, &[u64]) -> Result<Graph> = Graph::at;
    let _: fn(&Graph, Vec<&'static [u64]>) -> Result<Vec<u64>> = Graph::dims_for;
    let _: for<'g> fn(&'g Graph, &str) -> Option<&'g Tensor> = Graph::weight;
    let _: fn(&Graph) -> &str = Graph::name;
    let _: [fn(&Graph) -> Vec<TensorSpec>; 2] = [Graph::inputs, Graph::outputs];
    let _: fn(&Graph) -> String = Graph::to_json;
    let _: fn(&Graph, u64) -> Result<Vec<Tensor>> = Graph::sample;
    let _: fn(&Graph, &[Tensor]) -> Result<Vec<Tensor>> = Graph::evaluate;

    let _: [fn() -> Options; 2] = [Options::new, Options::default];
    let _: fn(Options, Target) -> Options = Options::target;
    let _: fn(Options, u32) -> Options = Options::device;
    let _: fn(Options, Duration) -> Options = Options::budget;
    let _: [fn(Options, bool) -> Options; 3] = [Options::tune, Options::cache, Options::cache_any_samples];
    let _: fn(Options, u64) -> Options = Options::seed;
    let _: fn(Options, Numerics) -> Options = Options::numerics;
    let _: fn(Options, &'static Path) -> Result<Options> = Options::rules;
    let _: [fn(Options, Mine) -> Options; 2] = [Options::pruner, Options::cost_model];
    let _: fn(Options, &str) -> Result<Options> = Options::without_pruner;
    let _: fn(Options, Arc<AtomicBool>) -> Options = Options::interrupt_on;
    let _: fn(Options, fn(&Event)) -> Options = Options::on_event;

    let _: fn(&Optimized) -> &Graph = Optimized::graph;
    let _: fn(&Optimized) -> Target = Optimized::target;
    let _: fn(&Optimized) -> Vec<Kernel> = Optimized::kernels;
    let _: fn(&Optimized) -> Option<f64> = Optimized::time_us;
    let _: fn(&Optimized) -> Option<&str> = Optimized::untimed;
    let _: fn(&Optimized) -> f64 = Optimized::floor_us;
    let _: [fn(&Optimized) -> String; 2] = [Optimized::cuda_source, Optimized::report_json];
    let _: fn(&Optimized, &'static Path) -> Result<()> = Optimized::write;
    let _: fn(&'static Path) -> Result<Optimized> = Optimized::read;
    let _: fn(&Optimized, &[Tensor]) -> Result<Vec<Tensor>> = Optimized::emulate;
    let _: fn(&Optimized, &[u64], &[Tensor]) -> Result<Vec<Tensor>> = Optimized::emulate_at;
    let _: fn(&Optimized, u32) -> Result<Executable> = Optimized::load;

    let _: fn(&Executable, &[Tensor]) -> Result<Vec<Tensor>> = Executable::run;
    let _: fn(&Executable, &[u64], &[Tensor]) -> Result<Vec<Tensor>> = Executable::run_at;
    let _: fn(&Executable) -> u64 = Executable::workspace_bytes;
    let _: unsafe fn(&Executable, &[u64], &[u64], &[u64], u64, *mut c_void) -> Result<()> = Executable::launch;

    let _: fn(&[u64], DType, Vec<u8>) -> Result<Tensor> = Tensor::from_bytes;
    let _: fn(&[u64], DType, &[f64]) -> Result<Tensor> = Tensor::from_values;
    let _: fn(&Tensor) -> &[u64] = Tensor::shape;
    let _: fn(&Tensor) -> DType = Tensor::dtype;
    let _: fn(&Tensor) -> &[u8] = Tensor::bytes;
    let _: fn(&Tensor) -> Vec<f64> = Tensor::values;

    let _: fn(&[Graph], &Options) -> Study = Study::new;
    let _: [fn(Study, &[String]) -> Result<Study>; 2] = [Study::strategies, Study::pruners];
    let _: fn(Study, &[u64]) -> Study = Study::seeds;
    let _: fn(Study, &'static Path) -> Result<Study> = Study::replay;
    let _: fn(&Study, &'static Path) -> Result<String> = Study::run;

    let _: fn(Vec<OsString>) -> u8 = superopt::cli::main;
    let _: fn(Vec<OsString>) = superopt::cli::offer_command;
    let _: fn(PathBuf) = superopt::cli::offer_nvrtc_folder;

    let _: fn(Dim) -> (String, u64, u64) = |Dim { name, min, max, .. }| (name, min, max);
    let _: fn(Kernel) -> (Vec<String>, String) = |Kernel { fuses, family, .. }| (fuses, family);
    let _: fn(TensorSpec) -> (String, Vec<u64>, DType) = |TensorSpec { name, shape, dtype, .. }| (name, shape, dtype);
    let _: (&dyn Pruner, &dyn CostModel) = (&Mine, &Mine);
}

macro_rules! implement {
    ($($kind:ty),+ => $bounds:tt) => { $(implement!(@one $kind, $bounds);)+ };
    (@one $kind:ty, [$($bound:tt)+]) => {{
        fn holds<T: $($bound)+>() {}
        holds::<$kind>();
    }};
}

fn traits() {
    implement!(Graph, Optimized, Options, Study, Tensor, Error => [Clone + Debug + Send + Sync + 'static]);
    implement!(Graph, Tensor, Error => [UnwindSafe + RefUnwindSafe]);
    implement!(Dim, Kernel, Tensor, TensorSpec => [Clone + Debug + Eq + Send + Sync]);
    implement!(DType, ErrorKind, Numerics, Target => [Copy + Debug + Eq + Hash + Send + Sync]);
    implement!(Graph, Numerics, Target => [FromStr<Err = Error>]);
    implement!(DType, Event, Optimized, Target => [Debug + Display]);
    implement!(Executable => [Debug + Send + Sync + 'static]);
    implement!(Candidate => [Copy + Debug]);
    implement!(Error => [std::error::Error]);
}

fn variants() -> Result<()> {
    use ErrorKind::{Failed, Invalid, Io, OutOfMemory, Refuted, Unavailable, Undecided, Unsupported};
    let _ = [Invalid, Unsupported, Io, Unavailable, OutOfMemory, Failed, Refuted, Undecided];
    let types = [DType::F32, DType::F16, DType::Bf16, DType::I64, DType::I32, DType::I8, DType::U8, DType::Bool];
    assert_eq!(types.map(|dtype| dtype.to_string()).join(" "), "f32 f16 bf16 i64 i32 i8 u8 bool");
    assert_eq!([Target::Sm80, Target::Sm90a], ["sm_80".parse()?, "sm_90a".parse()?]);
    assert_eq!([Numerics::Stable, Numerics::Strict], [Numerics::default(), "strict".parse()?]);
    Ok(())
}

/// `released` is this folder, and `scratch` an empty one.
pub fn main(released: &Path, scratch: &Path) -> Result<()> {
    signatures();
    traits();
    variants()?;

    let heard = Arc::new(AtomicBool::new(false));
    let flag = heard.clone();
    let options = (Options::new().target(Target::Sm80).device(0).budget(Duration::from_secs(60)).tune(false))
        .seed(1)
        .numerics(Numerics::Strict)
        .rules(released.join("rules.txt"))?
        .pruner(Mine)
        .without_pruner("floor")?
        .cost_model(Mine)
        .cache(false)
        .interrupt_on(Arc::default())
        .on_event(move |event| flag.store(!event.to_string().is_empty(), Ordering::Relaxed));
    let graph = Graph::load(released.join("tally.json"))?;
    optimize(&graph, &options)?.write(scratch.join("tally"))?;
    assert!(heard.load(Ordering::Relaxed));

    let x = Tensor::from_values(&[3, 4], DType::F32, &Vec::from_iter((0..12).map(f64::from)))?;
    let inputs = [x, Tensor::from_bytes(&[4], DType::F32, 100f32.to_le_bytes().repeat(4))?];
    let wanted = graph.evaluate(&inputs)?;
    assert_eq!(wanted[1].values(), [112.0, 115.0, 118.0, 121.0]);
    for folder in [scratch.join("tally"), released.join("folders/tally")] {
        let optimized = Optimized::read(folder)?;
        assert_eq!((optimized.target(), optimized.time_us()), (Target::Sm80, None));
        assert_eq!([&optimized.emulate(&inputs)?, &optimized.emulate_at(&[3], &inputs)?], [&wanted; 2]);
        match optimized.load(0) {
            Ok(executable) => assert_eq!([&executable.run(&inputs)?, &executable.run_at(&[3], &inputs)?], [&wanted; 2]),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable),
        }
    }

    let layer = Graph::load_with_dims(released.join("layer.onnx"), &[("batch", 2)])?;
    assert_eq!(layer.weight("w").map(Tensor::values), Some(vec![1.0, 2.0, 3.0, -4.0]));
    let study = Study::new(&[layer], &Options::new().tune(false)).strategies(&["symbolic"])?.pruners(&["sound"])?;
    assert!(study.seeds(&[1]).run(scratch.join("study"))?.contains("layer"));
    Ok(())
}
