//! `lower` and `normalise` against the interpreter, and the form of what they give.

use crate::graph;
use std::collections::BTreeSet;
use std::time::Instant;
use superopt_graph::testing::Case;
use superopt_graph::{Graph, Precision, evaluate, interpret, lower};
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::program::Program;
use superopt_ir::scalar::Scalar;
use superopt_ir::term::Term;
use superopt_ir::{Numerics, normalise};

const RANDOM_GRAPHS: u64 = 300;

pub fn assert_well_formed(program: &Program) {
    program.validate().unwrap_or_else(|fault| panic!("{fault}\n{program}"));
    for definition in &program.definitions {
        let parts = program.terms.reachable([definition.body]);
        let is_nested = |part| part != definition.body && matches!(program.terms[part], Term::Reduce(..));
        assert!(!parts.into_iter().any(is_nested), "a reduction is not at the root:\n{program}");
    }
}

pub fn check_lowering(case: &Case) -> Result<(), String> {
    for numerics in [Numerics::Stable, Numerics::Strict] {
        let lowered = lower(&case.graph, numerics);
        for program in [&lowered, &normalise(&lowered)] {
            assert_well_formed(program);
            let verdict = case.check(&evaluate(program, &case.inputs, Precision::OpByOp));
            verdict.map_err(|fault| format!("{fault}, lowered as {numerics:?} to\n{program}"))?;
        }
    }
    Ok(())
}

fn assert_lowers_rightly(case: &Case) {
    check_lowering(case).unwrap_or_else(|fault| panic!("{fault}{}", case.graph.to_json()));
}

#[test]
fn the_cases_hold_for_the_interpreter_and_the_lowering() {
    for case in Case::all() {
        case.check(&interpret(&case.graph, &case.inputs, Precision::OpByOp).unwrap()).unwrap();
        assert_lowers_rightly(&case);
    }
}

#[test]
fn random_graphs_of_every_operator_lower_rightly() {
    const OPERATORS: usize = 92;
    let mut operators = BTreeSet::new();
    // A rare operator may need some more graphs.
    for seed in 0..4 * RANDOM_GRAPHS {
        if seed >= RANDOM_GRAPHS && operators.len() >= OPERATORS {
            break;
        }
        let case = Case::random(seed);
        let kind =
            |name: &'static str| ["1d", "2d", "3d"].iter().find_map(|rank| name.strip_suffix(rank)).unwrap_or(name);
        operators.extend(case.graph.nodes().iter().map(|node| kind(node.op.name())));
        assert_lowers_rightly(&case);
    }
    assert_eq!(operators.len(), OPERATORS, "{operators:?}");
}

fn normalised(graph: &Graph) -> Program {
    normalise(&lower(graph, Numerics::Stable))
}

/// The bodies of the definitions, with tensors told apart by position alone.
fn algebra(inputs: &str, nodes: &str) -> Vec<String> {
    let mut program = normalised(&graph(inputs, nodes));
    (0..).zip(&mut program.tensors).for_each(|(position, tensor)| tensor.name = format!("t{position}"));
    program.definitions.iter().map(|definition| program.show(definition.body)).collect()
}

#[test]
fn softmax_in_primitives_lowers_like_softmax() {
    let spelled = "{name: 'm', op: 'max', inputs: ['x'], axes: [-1], keepdims: true},
        {name: 'd', op: 'sub', inputs: ['x', 'm']}, {name: 'e', op: 'exp', inputs: ['d']},
        {name: 's', op: 'sum', inputs: ['e'], axes: [-1], keepdims: true}, {name: 'y', op: 'div', inputs: ['e', 's']}";
    let x = "{name: 'x', shape: [3, 40], dtype: 'f16'}";
    assert_eq!(algebra(x, spelled), algebra(x, "{name: 'y', op: 'softmax', inputs: ['x']}"));
}

#[test]
fn a_product_marks_its_operands_and_a_shared_divisor_is_inverted() {
    let inputs = "{name: 'x', shape: [3, 40], dtype: 'bf16'}, {name: 'w', shape: [5, 40], dtype: 'bf16'},
        {name: 's', shape: [3, 1], dtype: 'bf16'}";
    let nodes = "{name: 'p', op: 'linear', inputs: ['x', 'w']}, {name: 'y', op: 'div', inputs: ['p', 's']}";
    let product = "sum(i2 < 40: fit_bf16(t0[i0, i2]) * fit_bf16(t1[i1, i2]))";
    assert_eq!(algebra(inputs, nodes), [product, "t3[i0, i1] * recip(t2[i0, 0])"]);
}

#[test]
fn a_number_in_a_remainder_is_an_f32() {
    let graph = graph("{name: 'x', shape: [1], dtype: 'f32'}", "{name: 'y', op: 'mod', inputs: ['x', 0.1]}");
    let x = Array::from_values(vec![1], DType::F32, [Scalar::real(-60.0)]);
    let y = evaluate(&normalised(&graph), &[x], Precision::OpByOp);
    assert_eq!(y[0].get(0).to_f64() as f32, 8.940697e-7);
}

#[test]
fn wrong_outputs_fail_the_check() {
    for case in (0..20).map(Case::random) {
        let mut outputs = interpret(&case.graph, &case.inputs, Precision::OpByOp).unwrap();
        let off = outputs[0].values().map(|value| Scalar::real(value.to_f64() * 1.05 + 1.0));
        outputs[0] = Array::from_values(outputs[0].shape.clone(), outputs[0].dtype, off);
        assert!(case.check(&outputs).is_err(), "{}", case.graph.name);
    }
}

/// Each kind of link has its own way to make inlining or index arithmetic blow up.
#[test]
fn long_chains_take_time_in_proportion() {
    let links: [&[&str]; 5] = [
        &["op: 'mul', inputs: ['@', '@']"],
        &["op: 'transpose', inputs: ['@']", "op: 'reshape', inputs: ['@'], shape: [6, 35]"],
        &["op: 'rms_norm', inputs: ['@']", "op: 'matmul', inputs: ['@', 'w']", "op: 'add', inputs: ['@', 'x']"],
        &["op: 'concat', inputs: ['@', '@'], axis: 1", "op: 'slice', inputs: ['@'], axis: 1, start: 3, stop: 38"],
        &["op: 'gather', inputs: ['@', 'rows']", "op: 'tanh', inputs: ['@']"],
    ];
    let inputs = "{name: 'x', shape: [6, 35], dtype: 'f32'}, {name: 'w', shape: [35, 35], dtype: 'f32'},
        {name: 'rows', shape: [6], dtype: 'i32'}";
    for links in links {
        let seconds = |length: usize| {
            let name = |n: usize| {
                if n == 0 {
                    "x".into()
                } else if n == length {
                    "y".into()
                } else {
                    format!("n{n}")
                }
            };
            let node =
                |n: usize| format!("{{name: '{}', {}}},", name(n + 1), links[n % links.len()].replace('@', &name(n)));
            let (nodes, start) = ((0..length).rev().map(node).collect::<String>(), Instant::now());
            assert_well_formed(&normalised(&graph(inputs, &nodes)));
            start.elapsed().as_secs_f64()
        };
        // Quadratic work would take 100 times as long. A busy machine gets more tries.
        assert!((0..4).any(|_| seconds(5000) < 30.0 * seconds(500)), "{links:?}");
    }
}
