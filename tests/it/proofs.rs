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
        fs::write(home.path(file), format!(r#"{{"inputs": [{input}], "nodes": [{nodes}], "outputs": ["y"]}}"#))
            .unwrap();
    };
    write("default.json", "[4, 64]", r#"{"name": "y", "op": "rms_norm", "inputs": ["x"]}"#);
    write("same.json", "[4, 64]", r#"{"name": "y", "op": "rms_norm", "inputs": ["x"], "eps": 1e-6}"#);
    write("other.json", "[4, 64]", r#"{"name": "y", "op": "rms_norm", "inputs": ["x"], "eps": 1e-5}"#);
    write("wider.json", "[4, 65]", r#"{"name": "y", "op": "rms_norm", "inputs": ["x"]}"#);
    write("once.json", "[4]", r#"{"name": "y", "op": "floor", "inputs": ["x"]}"#);
    write(
        "twice.json",
        "[4]",
        r#"{"name": "f", "op": "floor", "inputs": ["x"]}, {"name": "y", "op": "round", "inputs": ["f"]}"#,
    );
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

#[test]
fn equiv_proves_run_time_sizes_only_if_it_can_try_them_all() {
    let home = Home::new();
    let write = |file: &str, most: u64, node: &str| {
        let head = format!(
            r#""dims": [{{"name": "n", "min": 1, "max": {most}}}], "inputs": [{{"name": "x", "shape": ["n"], "dtype": "f32"}}]"#
        );
        let nodes = format!(r#"[{{"name": "s", "op": "sum", "inputs": ["x"]}}, {{"name": "y", {node}}}]"#);
        fs::write(home.path(file), format!(r#"{{{head}, "nodes": {nodes}, "outputs": ["y"]}}"#)).unwrap();
    };
    write("mean.json", 8, r#""op": "mean", "inputs": ["x"]"#);
    write("eighth.json", 8, r#""op": "div", "inputs": ["s", 8]"#);
    write("long.json", 5000, r#""op": "mean", "inputs": ["x"]"#);
    home.succeeds("equiv mean.json mean.json");
    home.succeeds("equiv mean.json eighth.json --dim n=8");
    let refuted = home.run("equiv mean.json eighth.json");
    assert!(refuted.status == 1 && refuted.out.contains("n=1"), "{refuted:?}");
    assert_eq!(home.run("equiv long.json long.json").status, 3);
    home.fails("equiv mean.json long.json", 2, "different run-time sizes");
}

const NORM_PRODUCT: &str = r#"{
    "inputs": [{"name": "x", "shape": [8, 256], "dtype": "bf16"}, {"name": "g", "shape": [256], "dtype": "bf16"},
               {"name": "w", "shape": [512, 256], "dtype": "bf16"}],
    "nodes": [{"name": "n", "op": "rms_norm", "inputs": ["x", "g"], "eps": 1e-6}, {"name": "y", "op": "linear", "inputs": ["n", "w"]}],
    "outputs": ["y"]
}"#;

#[test]
fn a_folder_is_proved_afresh_and_its_obligations_are_written() {
    let home = Home::new();
    fs::write(home.path("n.json"), NORM_PRODUCT).unwrap();
    let report: Value = serde_json::from_str(&home.succeeds("n.json -o out --json")).unwrap();
    assert_eq!(report["proof"]["status"], "proved", "{report}");
    assert_eq!((&report["roundings"][0]["tensor"], &report["roundings"][0]["dtype"]), (&"n".into(), &"bf16".into()));
    let checked = home.succeeds("check out --smtlib smt");
    assert!(
        ["derivation", "cuts", "schedule", "data flow", "arithmetic"].iter().all(|layer| checked.contains(layer)),
        "{checked}"
    );

    let files: Vec<_> = home.path("smt").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(files.len() > 10 && checked.contains(&format!("wrote {} obligations", files.len())));
    for file in files {
        let script = fs::read_to_string(&file).unwrap().replace("(check-sat)", "");
        assert_eq!(Obligation { name: String::new(), script }.prove(), Answer::Proved, "{file:?}");
    }
}

#[test]
fn check_names_what_was_changed() {
    let home = Home::new();
    fs::write(home.path("n.json"), NORM_PRODUCT.replace("512", "4096").replace("256", "4096")).unwrap();
    home.succeeds("n.json -o out");
    let with_text = |file: &str, change: &dyn Fn(String) -> String, status, cause: &str| {
        let path = home.path(&format!("out/{file}"));
        let old = fs::read_to_string(&path).unwrap();
        fs::write(&path, change(old.clone())).unwrap();
        home.fails("check out", status, cause);
        fs::write(&path, old).unwrap();
    };
    let with_value = |pointer: &str, value: Value, cause: &str| {
        let change = |text: String| {
            let mut certificate: Value = serde_json::from_str(&text).unwrap();
            *certificate.pointer_mut(pointer).unwrap() = value.clone();
            certificate.to_string()
        };
        with_text("certificate.json", &change, 1, cause);
    };
    let (step, mapping) = ("/recipes/0/derivation/chains/0/steps/0", "/recipes/0/instances/0/mapping");
    with_value(&format!("{step}/path"), json!([0, 1, 1, 1]), "derivation: step 1");
    with_value(&format!("{step}/by"), json!({"rule": "made-up"}), "derivation: step 1 (made-up)");
    with_value("/recipes/0/derivation/chains", json!([]), "derivation: the steps for");
    with_text("certificate.json", &|text| text.replace("free(c, i), ", ""), 1, "is false: with");
    with_value("/numerics", json!("strict"), "rules: ");
    with_value("/graph/nodes/0/eps", json!(1e-5), "derivation: the steps for");
    with_value("/graph/inputs/0/shape/0", json!(9), "derivation: the variant has other inputs");
    with_value("/recipes/0/cuts", json!([]), "cuts: ");
    with_value(&format!("{mapping}/threads"), json!(48), "schedule: instance 0: 48 threads");
    with_value("/programs/0", json!([[5]]), "programs: ");
    let more_blocks = |text: String| text.replacen("\"resident_blocks\":", "\"resident_blocks\":1", 1);
    with_text("certificate.json", &more_blocks, 1, "kernel.cu is not what the certificate generates");
    with_value("/kernel_sha256", json!("00"), "kernel.cu does not have the certificate's hash");
    with_text(
        "kernel.cu",
        &|text| text.replacen(" + ", " - ", 1),
        1,
        "kernel.cu is not what the certificate generates",
    );
    with_text("kernel.h", &|text| text + " ", 1, "kernel.h is not what");
    with_text("input.graph.json", &|text| text.replace("1e-6", "1e-5"), 1, "input.graph.json is not");
    with_text("certificate.json", &|text| text[..text.len() / 2].into(), 2, "not a certificate");
    with_text("certificate.json", &|text| text.replacen("\"version\": 2", "\"version\": 3", 1), 2, "of version 3");
    home.fails("check nowhere", 2, "cannot read nowhere/certificate.json");
    home.succeeds("check out");
}

/// The other build's code has a function wrong, or only a bound that this build would not choose.
#[test]
fn the_programs_of_another_build_are_proved_as_they_stand() {
    let home = Home::new();
    fs::write(home.path("n.json"), NORM_PRODUCT).unwrap();
    home.succeeds("n.json -o out");
    fs::remove_file(home.path("out/report.json")).unwrap();
    fs::remove_file(home.path("out/plan.bin")).unwrap();
    let text = fs::read_to_string(home.path("out/certificate.json")).unwrap();
    let checked = |text: String| {
        let mut certificate: Value = serde_json::from_str(&text).unwrap();
        certificate["generator"] = json!("another build");
        certificate["recipes"][0]["instances"][0]["mapping"]["resident"] = json!(31);
        fs::write(home.path("out/certificate.json"), certificate.to_string()).unwrap();
        home.run("check out")
    };
    assert_eq!(checked(text.clone()).status, 0);
    let (recipes, programs) = text.split_at(text.find("\"programs\"").unwrap());
    let wrong = checked(recipes.to_owned() + &programs.replace("[\"Rsqrt\",", "[\"Recip\","));
    assert!(wrong.status == 3 && wrong.out.contains("not proved  arithmetic: "), "{wrong:?}");
}

#[test]
fn strict_numerics_keep_the_roundings_that_the_report_lists() {
    let home = Home::new();
    let text = r#"{
        "inputs": [{"name": "x", "shape": [3, 70], "dtype": "bf16"}],
        "nodes": [{"name": "up", "op": "add", "inputs": ["x", 64]}, {"name": "y", "op": "sub", "inputs": ["up", 64]}],
        "outputs": ["y"]
    }"#;
    fs::write(home.path("r.json"), text).unwrap();
    let graph: superopt::Graph = text.parse().unwrap();
    let inputs = graph.sample(0).unwrap();
    let removed = json!([{"tensor": "up", "dtype": "bf16", "change": "removed"}]);
    for (numerics, roundings) in [("stable", removed), ("strict", json!([]))] {
        let report: Value =
            serde_json::from_str(&home.succeeds(&format!("r.json -o out --json --numerics {numerics}"))).unwrap();
        assert_eq!(report["roundings"], roundings);
        home.succeeds("check out");
        let outputs = superopt::Optimized::read(home.path("out")).unwrap().emulate(&inputs).unwrap();
        assert_eq!(outputs == graph.evaluate(&inputs).unwrap(), numerics == "strict");
    }
}

#[test]
fn a_users_rule_is_used_and_travels_with_the_certificate() {
    let home = Home::new();
    let text = r#"{
        "inputs": [{"name": "x", "shape": [64, 4096], "dtype": "f32"}],
        "nodes": [{"name": "e", "op": "exp", "inputs": ["x"]}, {"name": "y", "op": "log", "inputs": ["e"]}],
        "outputs": ["y"]
    }"#;
    fs::write(home.path("l.json"), text).unwrap();
    fs::write(home.path("mine.txt"), "stable undo: log(exp(a)) => a").unwrap();
    home.succeeds("l.json -o out --rules mine.txt");
    fs::remove_file(home.path("mine.txt")).unwrap();
    let checked = home.succeeds("check out");
    assert!(checked.contains("rules: undo"), "{checked}");
}
