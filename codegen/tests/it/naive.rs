//! The plain lowering, in the emulator.

use superopt_codegen::naive::naive;
use superopt_graph::testing::Case;
use superopt_ir::Numerics;
use superopt_ir::target::Arch;

fn check(case: &Case) {
    let program = superopt_graph::lower(&case.graph, Numerics::Strict);
    let outputs = superopt_emulator::run(&naive(&program, Arch::Sm80, false), &case.inputs);
    let verdict = outputs.map_err(|fault| fault.to_string()).and_then(|outputs| case.check(&outputs));
    verdict.unwrap_or_else(|problem| panic!("{}: {problem}", case.graph.name));
}

#[test]
fn the_cases_pass() {
    Case::all().iter().for_each(check);
}

#[test]
fn random_graphs_match_the_interpreter() {
    (0..150).for_each(|seed| check(&Case::random(seed)));
}
