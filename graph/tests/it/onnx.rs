//! ONNX models, right and wrong. `bench/onnx_nodes.py` holds each operator against ONNX's own tests.

use crate::lowering::assert_well_formed;
use std::fs;
use std::path::Path;
use superopt_graph::onnx::{Model, Sizes, load, operators};
use superopt_graph::testing::onnx::{FLOAT, INT64, Message, floats, graph, input, longs, model, node, tensor};
use superopt_graph::{Precision, interpret, lower, parse};
use superopt_ir::array::Array;
use superopt_ir::scalar::Scalar;
use superopt_ir::{Error, Numerics, normalise};

fn import_in(folder: &Path, model: impl AsRef<[u8]>, sizes: &[(&str, u64)]) -> Result<Model, Error> {
    // Some file systems flush a file that is overwritten.
    fs::remove_file(folder.join("m.onnx")).ok();
    fs::write(folder.join("m.onnx"), model).unwrap();
    let named = sizes.iter().map(|&(name, size)| (name.into(), size)).collect();
    load(&folder.join("m.onnx"), &Sizes { named, ..Sizes::default() })
}

fn import(model: impl AsRef<[u8]>, sizes: &[(&str, u64)]) -> Result<Model, Error> {
    import_in(tempfile::tempdir().unwrap().path(), model, sizes)
}

#[track_caller]
fn assert_refused(imported: Result<Model, Error>, cause: &str) {
    let message = imported.err().expect("the model is accepted").to_string();
    assert!(message.contains(cause), "{message}");
}

/// The first output, when the one input that is not a weight counts up from 0.
fn answer(Model { graph, weights }: &Model) -> Vec<f64> {
    let counting = |shape: &[u64], dtype| {
        Array::from_values(shape.to_vec(), dtype, (0..shape.iter().product::<u64>() as i64).map(Scalar::Int))
    };
    let inputs =
        graph.input_values().map(|v| weights.get(&v.name).cloned().unwrap_or_else(|| counting(&v.shape, v.dtype)));
    let outputs = interpret(graph, &inputs.collect::<Vec<_>>(), Precision::OpByOp).unwrap();
    outputs[0].values().map(Scalar::to_f64).collect()
}

fn on_x(opset: i64, shape: &str, initializers: &[Message], nodes: &[&str]) -> Message {
    model(opset, graph(&[input("x", FLOAT, shape)], initializers, nodes))
}

fn flatten_and_project() -> Message {
    let constants = [longs("first", &[0]), longs("rest", &[-1]), floats("w", &[4, 1], &[1.0, 10.0, 100.0, 1000.0])];
    let nodes = [
        "shape = Shape x",
        "batch = Gather shape first",
        "target = Concat batch rest axis=0",
        "flat = Reshape x target",
        "product = MatMul flat w",
        "y = Identity product",
    ];
    on_x(11, "batch 2 ?", &constants, &nodes)
}

#[test]
fn shape_arithmetic_leaves_no_trace_and_weights_become_constant_inputs() {
    let model = import(flatten_and_project(), &[("batch", 2), ("x.2", 2)]).unwrap();
    assert_eq!(answer(&model), [3210.0, 7654.0]);
    let graph = &model.graph;
    let inputs: Vec<_> =
        graph.inputs().iter().map(|input| (&graph.value(input.value).name[..], input.constant)).collect();
    assert_eq!(inputs, [("x", false), ("w", true)]);
    assert_eq!(graph.nodes().iter().map(|node| node.op.name()).collect::<Vec<_>>(), ["reshape", "matmul", "reshape"]);
    assert_eq!(graph.output_values().next().unwrap().name, "y");
    assert_eq!(parse(graph.to_json().as_bytes(), "").unwrap().to_json(), graph.to_json());
}

#[test]
fn open_sizes_are_named_together() {
    assert_refused(import(flatten_and_project(), &[]), "give them with --dim batch=N --dim x.2=N");
    assert_refused(import(flatten_and_project(), &[("bach", 1)]), "the nearest valid name is \"batch\"");
    assert_refused(
        import(flatten_and_project(), &[("batch", 1), ("x.2", 3)]),
        "MatMul node \"product\": cannot multiply",
    );
}

#[test]
fn softmax_follows_its_opset() {
    let total =
        |opset| answer(&import(on_x(opset, "1 2 3", &[], &["y = Softmax x axis=1"]), &[]).unwrap()).iter().sum::<f64>();
    assert!((total(11) - 1.0).abs() < 1e-6 && (total(13) - 3.0).abs() < 1e-6);
}

#[test]
fn integers_stay_exact_and_keep_their_type() {
    let constants = [longs("a", &[(1 << 24) + 1]), longs("b", &[1]), longs("one", &[1, 1])];
    let matrices = ["r = Reshape a one", "l = Cast r to=6", "s = Reshape b one", "m = Cast s to=6"];
    let gemm = [&matrices[..], &["y = Gemm l m m alpha=3.0 beta=2.0"]].concat();
    assert_eq!(answer(&import(on_x(18, "1", &constants, &gemm), &[]).unwrap()), [50_331_653.0]);
    assert_eq!(answer(&import(on_x(13, "1", &constants, &["y = Erf b"]), &[]).unwrap()), [0.0]);
}

#[test]
fn integers_divide_towards_zero() {
    let constants = [longs("a", &[-7, 7, -7, 7, i64::MIN, 5]), longs("b", &[2, -2, -2, 2, 2, i64::MIN])];
    let result = |node| answer(&import(on_x(13, "", &constants, &[node]), &[]).unwrap());
    assert_eq!(result("y = Div a b"), [-3.0, -3.0, 3.0, 3.0, (i64::MIN / 2) as f64, 0.0]);
    assert_eq!(result("y = Mod a b fmod=1"), [-1.0, 1.0, -1.0, 1.0, 0.0, 5.0]);
}

fn function(name: &str, nodes: &[&str]) -> Message {
    let header = Message::default().bytes(1, name).bytes(10, "local").bytes(4, "a").bytes(5, "b");
    header.each(7, nodes.iter().map(|text| node(text)))
}

#[test]
fn functions_and_known_branches_are_inlined() {
    let main = on_x(18, "3", &[], &["h = local.Leak x slope=0.5", "y = local.Leak h slope=0.25"]);
    let leak = function("Leak", &["y = Neg a", "h = LeakyRelu y alpha=@slope", "b = Neg h"]);
    assert_eq!(answer(&import(main.clone().bytes(25, leak), &[]).unwrap()), [0.0, 0.125, 0.25]);
    assert_refused(import(main.bytes(25, function("Leak", &["b = local.Leak a"])), &[]), "at most 32 deep");

    let branch = |name, text| Message::default().bytes(1, name).int(20, 5).bytes(6, graph(&[], &[], &[text]));
    let choice =
        node("y = If few").bytes(5, branch("then_branch", "y = Neg x")).bytes(5, branch("else_branch", "y = Abs x"));
    let main = graph(&[input("x", FLOAT, "n")], &[longs("three", &[3])], &["n = Size x", "few = Less n three"]);
    let last = |size| answer(&import(model(16, main.clone().bytes(1, &choice)), &[("n", size)]).unwrap()).pop();
    assert_eq!((last(2), last(3)), (Some(-1.0), Some(2.0)));
}

#[test]
fn a_wrong_model_gets_the_cause() {
    let missing = ["a = LSTM x", "b = com.microsoft.Gelu a", "c = Unique b", "y = Unique c"];
    for (model, cause) in [
        (on_x(13, "2", &[], &missing), "LSTM (1), Unique (2), com.microsoft.Gelu (1)"),
        (on_x(9, "2", &[], &["y = Relu x"]), "of opset 9"),
        (on_x(13, "2", &[], &["y = Relu x slope=2"]), "Relu node \"y\": its attribute \"slope\" is not supported"),
        (on_x(13, "2", &[], &["y = Relu x x"]), "its input number 2 is not supported"),
        (on_x(13, "2", &[], &["y = Relu z"]), "no input, initializer or earlier node gives \"z\""),
        (on_x(13, "2", &[], &["y = Relu x", "y = Abs x"]), "two tensors are called \"y\""),
        (on_x(13, "2", &[], &["y = Cast x to=11"]), "the type double is not supported"),
        (on_x(13, "2", &[], &["s = Cast x to=7", "y = Reshape x s"]), "the value of \"s\" is needed at import"),
        (on_x(13, "2", &[floats("w", &[2], &[1.0])], &["y = Add x w"]), "takes 8 bytes, and the model has 4"),
        (on_x(13, "2", &[tensor("w", FLOAT, &[1 << 40, 1 << 40])], &["y = Add x w"]), "too large"),
        (Message(b"version https://git-lfs.github.com/spec/v1".to_vec()), "Git LFS pointer"),
    ] {
        assert_refused(import(model, &[]), cause);
    }
    let whole = flatten_and_project().0;
    for length in 0..whole.len() {
        assert_refused(import(&whole[..length], &[("batch", 2), ("x.2", 2)]), "model");
    }
}

#[test]
fn external_data_stays_inside_the_models_folder() {
    let home = tempfile::tempdir().unwrap();
    let (folder, outside) = (home.path().join("model"), home.path().join("outside"));
    fs::create_dir_all(folder.join("data")).unwrap();
    let bytes: Vec<u8> = [9f32, 10.0, 20.0].iter().flat_map(|value| value.to_le_bytes()).collect();
    [&folder.join("data/w"), &outside].iter().for_each(|path| fs::write(path, &bytes).unwrap());
    std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
    let import = |location: &str, offset: &str| {
        let entry = |key, value| Message::default().bytes(1, key).bytes(2, value);
        let weight =
            tensor("w", FLOAT, &[2]).int(14, 1).each(13, [entry("location", location), entry("offset", offset)]);
        import_in(&folder, on_x(13, "2", &[weight], &["y = Add x w"]), &[])
    };
    assert_eq!(answer(&import("./data/w", "4").unwrap()), [10.0, 21.0]);
    for location in ["../outside", outside.to_str().unwrap(), "link", "data", ""] {
        assert_refused(import(location, "4"), "must be a file in the model's folder");
    }
    assert_refused(import("data/w", "8"), "ends at byte 16 of \"data/w\", which has only 12");
    assert_refused(import("data/w", "-4"), "not a count");
    assert_refused(import("gone", "0"), "initializer \"w\": cannot read its data from \"gone\"");
}

#[test]
fn weights_that_the_host_cannot_hold_together_are_refused_before_any_is_read() {
    let weights = Vec::from_iter((0..1 << 14).map(|at| tensor(&format!("w{at}"), FLOAT, &[1 << 28]).int(14, 1)));
    let refused = import(on_x(13, "1", &weights, &["y = Add x w0"]), &[]);
    assert_refused(refused, "a model with 16777216 MiB of weights: it needs 33554432 MiB of the host's memory");
}

#[test]
fn the_manual_lists_the_operators() {
    let table =
        include_str!("../../../docs/onnx.md").split("## Operators").nth(1).unwrap().split("\n\n").next().unwrap();
    let mut listed: Vec<&str> = table.split('`').skip(1).step_by(2).flat_map(str::split_whitespace).collect();
    let mut supported: Vec<&str> = operators().collect();
    listed.sort_unstable();
    supported.sort_unstable();
    assert_eq!(listed, supported);
}

#[test]
fn a_random_node_is_refused_or_lowers() {
    const NUMBERS: [i64; 12] = [0, 0, 1, 1, 1, 2, 2, 3, -1, -2, i64::MAX, i64::MIN];
    let attributes = |op: &str| match op {
        "Conv" => "kernel_shape, pads, strides, dilations, group",
        "MaxPool" | "AveragePool" => "kernel_shape, kernel_shape, pads, strides, ceil_mode",
        "Attention" => "q_num_heads kv_num_heads is_causal left_window_size qk_matmul_output_mode",
        "RotaryEmbedding" => "num_heads interleaved rotary_embedding_dim",
        "DepthToSpace" | "SpaceToDepth" => "blocksize",
        "GroupNormalization" => "num_groups",
        "GatherND" => "batch_dims",
        "QuantizeLinear" | "DequantizeLinear" => "axis block_size",
        _ => "axis",
    };
    let (folder, operators) = (tempfile::tempdir().unwrap(), operators().collect::<Vec<_>>());
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(3), 0);
    for _ in 0..8000 {
        let numbers =
            |rng: &mut fastrand::Rng| (0..rng.usize(..5)).map(|_| rng.choice(NUMBERS).unwrap()).collect::<Vec<_>>();
        let (op, rank) = (rng.choice(&operators).unwrap(), rng.usize(..5));
        let (mut text, mut inputs, mut constants) =
            (format!("{} = {op}", ["y", "y", "y", "a b c y"][rng.usize(..4)]), vec![], vec![]);
        for name in ["p", "q", "r", "s", "t"].into_iter().take([1, 1, 2, 2, 3, 3, 4, 5][rng.usize(..8)]) {
            text += &format!(" {name}");
            if name != "p" && rng.bool() {
                constants.push(longs(name, &numbers(&mut rng)));
            } else {
                let rank = if rng.bool() { rank } else { rng.usize(..5) };
                let shape: String =
                    (0..rank).map(|_| rng.choice(["0 ", "1 ", "2 ", "2 ", "2 ", "2 "]).unwrap()).collect();
                inputs.push(input(name, if rng.u8(..4) == 0 { INT64 } else { FLOAT }, &shape));
            }
        }
        for name in attributes(op).split(' ') {
            let value = match name.ends_with(',') {
                true => numbers(&mut rng).iter().map(|number| format!("{number},")).collect(),
                false => rng.choice(NUMBERS).unwrap().to_string(),
            };
            if rng.bool() {
                text += &format!(" {}={value}", name.trim_end_matches(','));
            }
        }
        let model = model(rng.i64(11..25), graph(&inputs, &constants, &[&text]));
        let outcome = std::panic::catch_unwind(|| match import_in(folder.path(), &model, &[]) {
            Ok(Model { graph, .. }) => {
                assert_well_formed(&normalise(&lower(&graph, Numerics::Stable)));
                1
            }
            Err(_) => 0,
        });
        accepted += outcome.unwrap_or_else(|_| panic!("on {text}"));
    }
    assert!(accepted > 400, "only {accepted} nodes were valid");
}
