//! An ONNX model on the command line and in the API.

use crate::command::Home;
use superopt::{DType, Optimized, Tensor};
use superopt_graph::graph::Value;
use superopt_graph::tensor_file;
use superopt_graph::testing::onnx::{FLOAT, floats, graph, input, model};
use superopt_ir::array::Array;
use superopt_ir::dtype::DType::F32;
use superopt_ir::scalar::Scalar;

#[test]
fn a_model_brings_its_weights() {
    let home = Home::new();
    let weights = [floats("w", &[2, 2], &[1.0, 2.0, 3.0, -4.0])];
    let layer = graph(&[input("x", FLOAT, "batch 2")], &weights, &["h = MatMul x w", "y = Relu h"]);
    std::fs::write(home.path("m.onnx"), model(17, layer)).unwrap();
    home.fails("m.onnx", 2, "m.onnx: the model leaves sizes open; give them with --dim batch=N");
    home.fails("m.onnx --dim batch", 2, "such as batch=8");
    home.fails("g.json --dim batch=1", 2, "no size called \"batch\"");

    home.succeeds("m.onnx --dim batch=1 -o o");
    let read = Optimized::read(home.path("o")).unwrap();
    let x = Tensor::from_values(&[1, 2], DType::F32, &[1.0, 1.0]).unwrap();
    assert_eq!(read.emulate(&[x, read.graph().weight("w").unwrap().clone()]).unwrap()[0].values(), [4.0, 0.0]);

    let array = |values: [i64; 6]| Array::from_values(vec![3, 2], F32, values.map(Scalar::Int));
    tensor_file::write(&home.path("in"), [&Value::new("x", &[3, 2], F32)], &[array([1, 0, 0, 1, 3, 1])]).unwrap();
    home.succeeds("run m.onnx --inputs in --outputs out --on emulator");
    let outputs = tensor_file::read(&home.path("out"), [&Value::new("y", &[3, 2], F32)]).unwrap();
    assert_eq!(outputs, [array([1, 2, 3, 0, 6, 2])]);
    home.fails("run m.onnx --dim batch=2 --inputs in --outputs out --on emulator", 2, "needs f32[2, 2]");
}
