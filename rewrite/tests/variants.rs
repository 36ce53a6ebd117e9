//! The rewritings that matter are found, and every variant replays and computes what its program does.

use superopt_graph::testing::Case;
use superopt_graph::{Precision, evaluate, lower};
use superopt_ir::derivation::Reason;
use superopt_ir::program::Program;
use superopt_ir::rule::{Rule, Tier};
use superopt_ir::{Numerics, normalise};
use superopt_rewrite::{Variant, builtin_rules, variants};
use superopt_verify::replay;

fn workload(name: &str) -> Program {
    let graph = superopt_graph::load(format!("../bench/workloads/{name}.json").as_ref()).unwrap();
    normalise(&lower(&graph, Numerics::Stable))
}

fn uses(variant: &Variant, rule: &str) -> bool {
    let mut steps = variant.derivation.chains.iter().flat_map(|chain| &chain.steps);
    steps.any(|step| matches!(&step.by, Reason::Rule(name) | Reason::Reversed(name) if name == rule))
}

#[test]
fn norms_and_softmax_are_delayed_and_low_rank_products_reordered() {
    let has =
        |name, numerics, rule| variants(&workload(name), &builtin_rules(), numerics).iter().any(|v| uses(v, rule));
    assert!(has("prefill/gemm_norm_gemm", Numerics::Stable, "delay-operand-factor"));
    assert!(has("prefill/causal_attention", Numerics::Stable, "delay-operand-factor"));
    assert!(!has("prefill/gemm_norm_gemm", Numerics::Strict, "delay-operand-factor"));
    // In f16, x * gain could overflow where the normalised value does not.
    assert!(!has("paper/rmsnorm_matmul_4k", Numerics::Stable, "delay-operand-factor"));

    let chain = r#"{
        "inputs": [{"name": "x", "shape": [4, 512], "dtype": "bf16"}, {"name": "a", "shape": [512, 8], "dtype": "bf16"},
                   {"name": "b", "shape": [8, 512], "dtype": "bf16"}],
        "nodes": [{"name": "w", "op": "matmul", "inputs": ["a", "b"]}, {"name": "y", "op": "matmul", "inputs": ["x", "w"]}],
        "outputs": ["y"]
    }"#;
    let program = normalise(&lower(&superopt_graph::parse(chain.as_bytes(), "chain").unwrap(), Numerics::Stable));
    let reordered = variants(&program, &builtin_rules(), Numerics::Stable).pop().unwrap().program;
    assert!(reordered.definitions.iter().all(|definition| reordered.tensor(definition.tensor).elements() <= 4 * 512));
}

/// How many rewritten variants there were.
fn check_random_graphs(rules: &[Rule], count: u64) -> usize {
    let rewritten = |case: Case| {
        let program = normalise(&lower(&case.graph, Numerics::Stable));
        let all = variants(&program, rules, Numerics::Stable);
        for Variant { program: variant, derivation, .. } in &all[1..] {
            replay(&program, variant, derivation, rules).unwrap_or_else(|error| panic!("{}: {error}", case.graph.name));
            case.check(&evaluate(variant, &case.inputs, Precision::Exact)).unwrap();
        }
        all.len() - 1
    };
    (0..count).map(Case::random).map(rewritten).sum()
}

#[test]
fn variants_of_random_graphs_replay_and_are_equal() {
    assert!(check_random_graphs(&builtin_rules(), 200) > 5);
}

/// A user may allow any true rule.
#[test]
fn so_they_are_with_every_rule_allowed() {
    let rules: Vec<Rule> = builtin_rules().into_iter().map(|rule| Rule { tier: Tier::Stable, ..rule }).collect();
    assert!(check_random_graphs(&rules, 100) > 10);
}
