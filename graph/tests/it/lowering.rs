//! `lower` and `normalise` against the interpreter, and the form of what they give.

use std::collections::BTreeSet;
use superopt_graph::program::Program;
use superopt_graph::term::Term;
use superopt_graph::testing::Case;
use superopt_graph::{Numerics, Precision, evaluate, interpret, lower, normalise};

const RANDOM_GRAPHS: u64 = 300;

fn assert_well_formed(program: &Program) {
    program.validate().unwrap_or_else(|fault| panic!("{fault}\n{program}"));
    for definition in &program.definitions {
        let parts = program.terms.reachable([definition.body]);
        let is_nested = |part| part != definition.body && matches!(program.terms[part], Term::Reduce(..));
        assert!(!parts.into_iter().any(is_nested), "a reduction is not at the root:\n{program}");
    }
}

pub fn assert_lowers_rightly(case: &Case) {
    for numerics in [Numerics::Stable, Numerics::Strict] {
        let lowered = lower(&case.graph, numerics);
        for program in [&lowered, &normalise(&lowered)] {
            assert_well_formed(program);
            let verdict = case.check(&evaluate(program, &case.inputs, Precision::OpByOp));
            verdict.unwrap_or_else(|fault| panic!("{fault}, {numerics:?}\n{}{program}", case.graph.to_json()));
        }
    }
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
    let mut operators = BTreeSet::new();
    for case in (0..RANDOM_GRAPHS).map(Case::random) {
        operators.extend(case.graph.nodes().iter().map(|node| node.op.name()));
        assert_lowers_rightly(&case);
    }
    assert_eq!(operators.len(), 71, "{operators:?}");
}
