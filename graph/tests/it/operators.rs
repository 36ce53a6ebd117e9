//! Each operator against PyTorch's answers, which `bench/torch_answers.py` recorded.

use crate::lowering::check_lowering;
use superopt_graph::testing::Case;
use superopt_graph::{Precision, interpret, parse};

fn check(line: &str) -> Result<(), String> {
    let answer: serde_json::Value = serde_json::from_str(line).unwrap();
    let case = Case::parse(answer["case"].to_string().as_bytes(), "case").map_err(|error| error.to_string())?;
    let y = case.graph.output_values().next().unwrap();
    if answer["shape"] != serde_json::json!(y.shape) || answer["dtype"] != y.dtype.name() {
        return Err(format!("inferred {}{:?}", y.dtype, y.shape));
    }
    let got = interpret(&case.graph, &case.inputs, Precision::OpByOp).unwrap();
    case.check(&got).map_err(|fault| {
        format!("interpreted {:?}: {fault}", got[0].values().map(|v| v.to_f64()).collect::<Vec<_>>())
    })?;
    if parse(case.graph.to_json().as_bytes(), "case").unwrap().to_json() != case.graph.to_json() {
        return Err("it changes when written and read again".into());
    }
    check_lowering(&case)
}

#[test]
fn every_operator_gives_pytorchs_shape_type_and_values() {
    let answers = include_str!("../../../tests/torch_answers.jsonl");
    let faults: Vec<String> =
        answers.lines().filter_map(|line| check(line).err().map(|fault| format!("{fault}\n  in {line}"))).collect();
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
}
