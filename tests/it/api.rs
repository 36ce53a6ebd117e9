//! The public Rust API.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use superopt::{DType, ErrorKind, Graph, Numerics, Optimized, Options, Target, Tensor};

pub const ROW_SUMS: &str = r#"{
    "name": "row sums",
    "inputs": [{"name": "x", "shape": [2, 3], "dtype": "f32"}],
    "nodes": [{"name": "y", "op": "mul", "inputs": ["x", 2]}, {"name": "total", "op": "sum", "inputs": ["y"], "axes": [1]}],
    "outputs": ["total"]
}"#;

fn optimized(options: Options) -> Optimized {
    superopt::optimize(&ROW_SUMS.parse().unwrap(), &options.tune(false).cache(false)).unwrap()
}

fn sums(optimized: &Optimized) -> Vec<f64> {
    let x = Tensor::from_values(&[2, 3], DType::F32, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap();
    optimized.emulate(&[x]).unwrap()[0].values()
}

#[test]
fn errors_have_kinds() {
    assert_eq!("{".parse::<Graph>().unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(Graph::load("/no/such/file").unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(Tensor::from_bytes(&[u64::MAX, 2], DType::F32, vec![]).unwrap_err().kind(), ErrorKind::Invalid);
    let (optimized, x) = (optimized(Options::new()), Tensor::from_values(&[1], DType::I8, &[1.0]).unwrap());
    assert_eq!(optimized.emulate(&[]).unwrap_err().to_string(), "expected 1 inputs, and got 0");
    assert_eq!(optimized.emulate(&[x]).unwrap_err().to_string(), "input \"x\" must be f32[2, 3], and is i8[1]");
    assert_eq!(optimized.load(999).unwrap_err().kind(), ErrorKind::Unavailable);
}

#[test]
fn an_interrupted_search_still_gives_a_right_program() {
    assert_eq!(sums(&optimized(Options::new().interrupt_on(Arc::new(AtomicBool::new(true))))), [12.0, 30.0]);
}

#[test]
fn a_folder_reads_back_even_without_its_plan() {
    let (folder, written) =
        (tempfile::tempdir().unwrap(), optimized(Options::new().target(Target::Sm80).numerics(Numerics::Strict)));
    written.write(folder.path()).unwrap();
    assert_eq!(Optimized::read(folder.path()).unwrap().report_json(), written.report_json());

    std::fs::remove_file(folder.path().join("plan.bin")).unwrap();
    let read = Optimized::read(folder.path()).unwrap();
    assert_eq!((read.target(), sums(&read)), (Target::Sm80, vec![12.0, 30.0]));
    assert!(read.report_json().contains("\"numerics\": \"strict\""));
}
