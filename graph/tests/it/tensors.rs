//! Sampled inputs, their comparison, and safetensors files.

use crate::graph;
use superopt_graph::compare::{Errors, errors};
use superopt_graph::graph::Value;
use superopt_graph::{Precision, interpret, sample, tensor_file};
use superopt_ir::ErrorKind;
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::scalar::Scalar;

const INPUTS: &str = "{name: 'y', shape: [200, 300], dtype: 'bf16', sample: {mean: 3, std: 0.5}},
    {name: 'codes', shape: [500], dtype: 'i8', sample: {low: -2, high: 3}},
    {name: 'flag', shape: [], dtype: 'bool'}, {name: 'none', shape: [0, 3], dtype: 'f32'}";

#[test]
fn samples_follow_their_description_and_their_seed() {
    let graph = graph(INPUTS, "");
    let inputs = sample(&graph, 7).unwrap();
    let moment = |power| inputs[0].values().map(|y| (y.to_f64() - 3.0).powi(power)).sum::<f64>() / 60_000.0;
    assert!(moment(1).abs() < 0.01 && (moment(2) - 0.25).abs() < 0.01);
    assert_eq!((inputs[1].values().min(), inputs[1].values().max()), (Some(Scalar::Int(-2)), Some(Scalar::Int(2))));
    assert_eq!(inputs, sample(&graph, 7).unwrap());
    assert_ne!(inputs, sample(&graph, 8).unwrap());
}

#[test]
fn integers_may_be_sorted_or_a_permutation() {
    let graph = graph(
        "{name: 'rows', shape: [2, 20000], dtype: 'i32', sample: {low: -3, high: 4, order: 'sorted'}},
        {name: 'table', shape: [150, 120], dtype: 'i64', sample: {low: 5, high: 18005, order: ' Permutation'}},
        {name: 'y', shape: [9], dtype: 'i64', sample: {low: -9e18, high: 9e18, order: 'sorted'}}",
        "",
    );
    assert!(graph.to_json().contains(r#""order": "permutation""#));
    let drawn = sample(&graph, 3).unwrap();
    let [rows, mut table, wide] = [0, 1, 2].map(|at| Vec::from_iter(drawn[at].values().map(Scalar::to_i64)));
    assert!(rows.chunks(20_000).all(|row| row.is_sorted() && (row[0], row[19_999]) == (-3, 3)));
    assert!(wide.is_sorted() && wide[0] < 0 && wide[8] > 0 && !table.is_sorted());
    table.sort_unstable();
    assert_eq!(table, Vec::from_iter(5..18_005));
}

#[test]
fn a_tensor_too_large_for_the_host_is_an_error() {
    let graph = graph("", "{name: 'y', op: 'iota', size: 1e12}");
    assert_eq!(interpret(&graph, &[], Precision::Exact).unwrap_err().kind, ErrorKind::Limit);
}

#[test]
fn errors_are_relative_to_the_typical_row_and_infinite_for_a_stray_nan() {
    let array = |values: [f64; 4]| Array::from_values(vec![2, 2], DType::F32, values.map(Scalar::real));
    let exact = array([3.0, 4.0, 0.0, 5.0]);
    let found = errors(&array([3.0, 4.0, 1.0, 5.0]), &exact);
    assert!((found.whole - 0.02f64.sqrt()).abs() < 1e-12 && (found.worst_row - 0.2).abs() < 1e-12);
    let holed = array([3.0, f64::NAN, 0.0, 5.0]);
    assert_eq!([errors(&holed, &exact), errors(&exact, &holed)], [Errors::both(f64::INFINITY); 2]);
    assert_eq!(errors(&holed, &holed), Errors::both(0.0));
}

#[test]
fn a_tensor_file_reads_back_and_says_what_it_lacks() {
    let (graph, folder) = (graph(INPUTS, ""), tempfile::tempdir().unwrap());
    let (inputs, path) = (sample(&graph, 0).unwrap(), folder.path().join("in.safetensors"));
    tensor_file::write(&path, graph.input_values(), &inputs).unwrap();
    assert_eq!(tensor_file::read(&path, graph.input_values()).unwrap(), inputs);
    let message = |value: Value| tensor_file::read(&path, [&value]).unwrap_err().to_string();
    assert!(message(Value::new("code", &[500], DType::I8)).ends_with("the nearest valid name is \"codes\""));
    assert!(message(Value::new("codes", &[5], DType::U8)).ends_with("needs u8[5], and was given i8[500]"));
    assert_eq!(tensor_file::write(&path.join("below"), [], &[]).unwrap_err().kind, ErrorKind::Io);
    std::fs::write(&path, "text").unwrap();
    assert!(message(Value::new("y", &[], DType::F32)).contains("is not a safetensors file"));
}
