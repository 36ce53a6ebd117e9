//! `superopt rules`, `equiv` and `check`, as a user meets them.

use crate::command::Home;
use serde_json::{Value, json};
use std::fs;
use superopt_verify::{Answer, Obligation};

#[test]
fn rules_lists_every_rule_and_lemma_as_proved() {
    let listing = Home::new().succeeds("rules");
    for rule in superopt_rewrite::builtin_rules() {
        assert!(listing.contains(&format!("proved     {rule}\n")), "{listing}");
    }
    assert!(listing.contains("proved     lemma streaming: "), "{listing}");
}

#[test]
fn only_proved_rules_are_used() {
    let home = Home::new();
    fs::write(home.path("true.txt"), "stable negate-later: sum(i, -a) => -sum(i, a)").unwrap();
    fs::write(home.path("false.txt"), "stable sign: max(i, a * c) => max(i, a) * c if free(c, i)").unwrap();
    fs::write(home.path("hard.txt"), "stable double: sin(a + a) => 2 * sin(a) * cos(a)").unwrap();
    fs::write(home.path("wrong.txt"), "# mine\nstable typo: sum(i, a) => summ(i, a)").unwrap();
    assert!(home.succeeds("rules --rules true.txt").contains("proved     stable negate-later"));
    home.succeeds("g.json -o with --rules true.txt");

    let listed = home.run("rules --rules false.txt");
    assert!(listed.status == 1 && listed.out.contains("counterexample: with a[i] = ["), "{listed:?}");
    assert_eq!(home.run("rules --rules hard.txt").status, 3);
    home.fails("g.json -o out --rules false.txt", 1, "rule \"sign\" is false; counterexample: with a[i] = [");
    home.fails("g.json -o out --rules hard.txt", 3, "neither proved nor refuted");
    home.fails("g.json -o out --rules wrong.txt", 2, "wrong.txt: line 2: rule \"typo\": unknown function");
    home.fails("rules --rules absent.txt", 2, "cannot read absent.txt");
    assert!(!home.path("out").exists());
}

#[test]
fn equiv_answers_with_its_status_and_saves_inputs_that_show_the_difference() {
    let home = Home::new();
    let write = |file: &str, shape: &str, nodes: &str| {
        let input = format!(r#"{{"name": "x", "shape": {shape}, "dtype": "bf16"}}"#);
        fs::write(home.path(file), format!(r#"{{"inputs": [{input}], "nodes": [{nodes}], "outputs": ["y"]}}"#)).unwrap();
    };
    write("default.json", "[4, 64]", r#"{"name": "y", "op": "rms_norm", "inputs": ["x"]}"#);
    write("same.json", "[4, 64]", r#"{"name": "y", "op": "rms_norm", "inputs": ["x"], "eps": 1e-6}"#);
    write("other.json", "[4, 64]", r#"{"name": "y", "op": "rms_norm", "inputs": ["x"], "eps": 1e-5}"#);
    write("wider.json", "[4, 65]", r#"{"name": "y", "op": "rms_norm", "inputs": ["x"]}"#);
    write("once.json", "[4]", r#"{"name": "y", "op": "floor", "inputs": ["x"]}"#);
    write("twice.json", "[4]", r#"{"name": "f", "op": "floor", "inputs": ["x"]}, {"name": "y", "op": "round", "inputs": ["f"]}"#);
    assert!(home.succeeds("equiv default.json same.json").starts_with("proved"));
    let undecided = home.run("equiv once.json twice.json");
    assert!(undecided.status == 3 && undecided.out.starts_with("undecided"), "{undecided:?}");
    home.fails("equiv default.json wider.json", 2, "output 1 is bf16[4, 64] in the first graph, and bf16[4, 65]");

    for file in ["counterexample.safetensors", "counterexample-2.safetensors"] {
        let refuted = home.run("equiv default.json other.json");
        assert!(refuted.status == 1 && refuted.out.contains(&format!("wrote the inputs to {file}")), "{refuted:?}");
    }
    let [a, b] = ["default", "other"].map(|name| {
        home.succeeds(&format!("run {name}.json --inputs counterexample.safetensors --outputs y --on reference"));
        let graph = superopt_graph::load(&home.path("default.json")).unwrap();
        superopt_graph::tensor_file::read(&home.path("y"), graph.output_values()).unwrap().remove(0)
    });
    assert!(superopt_graph::compare::errors(&a, &b).whole > 0.05);
}
