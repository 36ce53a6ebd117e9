//! Graph files as people write them, right and wrong.

use crate::lowering::assert_well_formed;
use crate::{file, graph};
use superopt_graph::testing::Case;
use superopt_graph::{Precision, evaluate, interpret, load, lower, parse, sample};
use superopt_ir::{Numerics, normalise};

const X: &str = "{name: 'x', shape: [4, 6], dtype: 'f32'}";

fn message(text: &str) -> String {
    parse(text.as_bytes(), "test").expect_err(text).to_string()
}

#[test]
fn a_wrong_node_gets_its_line_its_name_and_the_cause() {
    for (node, cause) in [
        ("op: 'sofmax', inputs: ['x']", "unknown operator \"sofmax\"; the nearest valid name is \"softmax\""),
        ("op: 'softmax', inputs: ['x'], axes: 1", "unknown attribute \"axes\"; the nearest valid name is \"axis\""),
        ("op: 'softmax', inputs: ['x'], axis: 2", "shape [4, 6] has no axis 2"),
        ("op: 'exp', inputs: ['xx']", "no tensor is called \"xx\"; the nearest valid name is \"x\""),
        ("op: 'exp', inputs: ['y']", "it is part of a cycle: \"y\" reads \"y\""),
        ("op: 'exp', inputs: ['x', 'x']", "exp takes 1 input, and has 2"),
        ("op: 'matmul', inputs: ['x', 'x']", "the inner extents 6 and 4 differ"),
        ("op: 'and', inputs: ['x', 'x']", "and is not defined on f32"),
        ("op: 'reshape', inputs: ['x'], shape: [5, -1]", "cannot work out the -1"),
        ("op: 'cast', inputs: ['x'], dtype: 'i32', rounds: false", "only a cast from f32 to f16 or bf16"),
        ("op: 'cast', inputs: ['x'], dtype: 'f64'", "the type f64 is not supported"),
        ("op: 'slice', inputs: ['x']", "\"axis\" is missing"),
        ("op: 'broadcast', inputs: ['x'], shape: [1e18, 1e18, 4, 6]", "too large"),
        ("op: 'pad', inputs: ['x'], pads: [[0, 0], [9223372036854775807, 9223372036854775807]]", "too large"),
    ] {
        let message = message(&file(X, &format!("{{name: 'y', {node}}}")));
        assert!(message.starts_with("line 2: node \"y\": ") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_wrong_file_gets_the_cause() {
    for (text, cause) in [
        (String::new(), "the file is empty"),
        ("{\"inputs\": [\n{\"name\" \"x\"}]}".into(), "line 2: expected ':' after the key \"name\""),
        ("[".repeat(100_000), "nested at most 32 deep"),
        ("{version: 2}".into(), "the file is of version 2"),
        (file(X, "{name: 'x', op: 'exp', inputs: ['x']}"), "the input on line 1 has the same name"),
        (file(X, ""), "line 3: output \"y\": no tensor is called \"y\""),
        (file("{name: 'y', shape: [-1], dtype: 'f32'}", ""), "expected a size of 0 or more"),
        (file("{name: 'y', shape: [1.5], dtype: 'f32'}", ""), "expected a whole number"),
    ] {
        assert!(message(&text).contains(cause), "{}", message(&text));
    }
    assert!(load("no/such.json".as_ref()).unwrap_err().to_string().starts_with("cannot read no/such.json"));
}

#[test]
fn spelling_and_encoding_do_not_change_the_graph() {
    let plain = graph("{name: 'x', shape: [4096], dtype: 'f16'}", "{name: 'y', op: 'layer_norm', inputs: ['x']}");
    let input = "/* one row */ {\"name\": \"x\", \"shape\": [4096.0,], \"dtype\": \"Half\",},";
    let text = file(input, "{name: 'y', op: 'LayerNorm', inputs: 'x'}").replacen('{', "{name: ' ', ", 1);
    let text = format!("\u{feff}```json\n{text} // end\n```").replace('\n', "\r\n");
    let wide = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    for bytes in [text.as_bytes().to_vec(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
        assert_eq!(parse(&bytes, "test").unwrap(), plain);
    }
}

#[test]
fn a_written_graph_reads_back_the_same() {
    for Case { graph, .. } in (0..60).map(Case::random) {
        assert_eq!(parse(graph.to_json().as_bytes(), "").unwrap().to_json(), graph.to_json());
    }
}

/// Changes one number, one operator, or a few bytes.
fn mutate(text: &str, rng: &mut fastrand::Rng, operators: &[&str]) -> Vec<u8> {
    let numbers =
        ["0", "1", "-1", "2", "7", "-3", "1048576", "4294967296", "9223372036854775807", "-1e19", "[]", "null"];
    let (at, mut bytes) = (rng.usize(..text.len()), text.as_bytes().to_vec());
    let word =
        |start: usize| start..start + text[start..].find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(0);
    let (range, new): (_, &[u8]) = match rng.u8(..6) {
        0 => (at..(at + rng.usize(..4)).min(text.len()), &[rng.u8(..)]),
        1 if let Some(found) = text[at..].find("\"op\": \"") => {
            (word(at + found + 7), rng.choice(operators).unwrap().as_bytes())
        }
        _ if let Some(found) = text[at..].find(|c: char| c.is_ascii_digit()) => {
            (word(at + found), rng.choice(numbers).unwrap().as_bytes())
        }
        _ => (at..text.len(), b""),
    };
    bytes.splice(range, new.iter().copied());
    bytes
}

#[test]
fn a_mutated_file_is_refused_on_one_line_or_lowers() {
    let answers = include_str!("../../../tests/torch_answers.jsonl").lines();
    let single =
        answers.map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["case"]["graph"].to_string());
    let single = single.map(|text| parse(text.as_bytes(), "single").unwrap());
    let dynamic = parse(include_bytes!("../../../examples/cached_attention.json"), "").unwrap();
    let graphs: Vec<_> = single.chain((0..60).map(|seed| Case::random(seed).graph)).chain(vec![dynamic; 10]).collect();
    let operators: Vec<&str> = graphs.iter().map(|graph| graph.nodes()[0].op.name()).collect();
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..40_000 {
        let mut bytes = rng.choice(&graphs).unwrap().to_json().into_bytes();
        while !bytes.is_empty() && bytes.is_ascii() && rng.u8(..4) > 0 {
            bytes = mutate(str::from_utf8(&bytes).unwrap(), &mut rng, &operators);
        }
        let outcome = std::panic::catch_unwind(|| match parse(&bytes, "mutant") {
            Err(error) => {
                assert!(!error.to_string().contains('\n'));
                0
            }
            Ok(graph) => {
                for bounds in graph.boxes().unwrap() {
                    graph.padded(&bounds).unwrap().graph.opened().unwrap();
                }
                let program = normalise(&lower(&graph, Numerics::Stable));
                assert_well_formed(&program);
                let is_tiny = |shape: &[u64]| shape.iter().map(|&extent| extent.max(1)).product::<u64>() < 100;
                if program.tensors.iter().all(|tensor| is_tiny(&tensor.shape)) {
                    let inputs = sample(&graph, 0).unwrap();
                    let interpreted = interpret(&graph, &inputs, Precision::OpByOp).unwrap();
                    assert_eq!(interpreted[0].shape, evaluate(&program, &inputs, Precision::OpByOp)[0].shape);
                }
                1
            }
        });
        accepted += outcome.unwrap_or_else(|_| panic!("on {}", String::from_utf8_lossy(&bytes)));
    }
    assert!(accepted > 2000, "only {accepted} mutants were valid");
}
