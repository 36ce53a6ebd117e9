//! Pruners and cost models from outside, studies, and recordings.

use crate::command::Home;
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use superopt::{Candidate, CostModel, Graph, Options, Pruner, Study, optimize};

fn norm_then_product(dtype: &str) -> String {
    format!(
        r#"{{"name": "late", "inputs": [
            {{"name": "x", "shape": [8, 64], "dtype": "{dtype}"}}, {{"name": "gain", "shape": [64], "dtype": "{dtype}"}},
            {{"name": "w", "shape": [64, 64], "dtype": "{dtype}"}}],
        "nodes": [{{"name": "n", "op": "rms_norm", "inputs": ["x", "gain"]}}, {{"name": "y", "op": "matmul", "inputs": ["n", "w"]}}],
        "outputs": ["y"]}}"#
    )
}

fn home_with(dtype: &str) -> Home {
    let home = Home::new();
    fs::write(home.path("late.json"), norm_then_product(dtype)).unwrap();
    home
}

struct Row(BTreeMap<String, String>);

impl Row {
    fn number(&self, column: &str) -> f64 {
        self.0[column].parse().unwrap_or_else(|_| panic!("{column} of {:?}", self.0))
    }
}

/// No text in these tests has a comma.
fn results(home: &Home, folder: &str) -> Vec<Row> {
    let text = fs::read_to_string(home.path(folder).join("results.csv")).unwrap();
    let cells = |line: &str| Vec::from_iter(line.split(',').map(|cell| cell.trim_matches('"').to_owned()));
    let head = cells(text.lines().next().unwrap());
    text.lines().skip(1).map(|line| Row(head.iter().cloned().zip(cells(line)).collect())).collect()
}

struct Without(&'static str);

impl Pruner for Without {
    fn name(&self) -> &str {
        "mine"
    }

    fn discards(&self, candidate: &Candidate) -> bool {
        candidate.family().contains(self.0)
    }
}

struct Prefers(&'static str);

impl CostModel for Prefers {
    fn name(&self) -> &str {
        "biased"
    }

    fn predict_us(&self, candidate: &Candidate) -> f64 {
        if candidate.family().starts_with(self.0) { f64::NAN } else { candidate.predicted_us() + 100.0 }
    }
}

#[test]
fn parts_from_outside_decide_the_winner_which_stays_right() {
    let graph: Graph = norm_then_product("bf16").parse().unwrap();
    let inputs = graph.sample(0).unwrap();
    let wanted = graph.evaluate(&inputs).unwrap()[0].values();
    let search = |options: Options| {
        let optimized = optimize(&graph, &options.tune(false).cache(false)).unwrap();
        let got = optimized.emulate(&inputs).unwrap()[0].values();
        assert!(got.iter().zip(&wanted).all(|(got, wanted)| (got - wanted).abs() < 0.3), "{optimized}");
        let report: Value = serde_json::from_str(&optimized.report_json()).unwrap();
        (optimized.kernels().pop().unwrap().family, report["search"]["removed"]["mine"].as_u64())
    };
    for engine in ["fma", "mma"] {
        assert!(search(Options::new().cost_model(Prefers(engine))).0.starts_with(engine));
        let (family, removed) = search(Options::new().pruner(Without(engine)));
        assert!(!family.contains(engine) && removed > Some(0), "{family}");
    }
    assert_eq!(search(Options::new().pruner(Without(""))).0, "plain");
}

#[test]
fn each_pruner_removes_nothing_once_it_is_off() {
    let home = Home::new();
    let graph = concat!(env!("CARGO_MANIFEST_DIR"), "/bench/workloads/paper/gqa.json");
    fs::copy(graph, home.path("g.json")).unwrap();
    home.succeeds("study g.json --no-tune -o s --pruners all,without:infeasible,without:floor,without:slow-families,without:slow-plans");
    let rows = results(&home, "s");
    for row in &rows[1..] {
        assert!(row.0["pruners"] == "without:infeasible" || row.number("costed") > rows[0].number("costed"));
        let column = row.0["pruners"].replace("without", "removed");
        assert!(row.number(&column) == 0.0 && rows[0].number(&column) > 0.0, "{column}");
    }
    let refusal = home.run("g.json --without-pruner flor");
    assert!(refusal.status == 2 && refusal.err.contains("floor"), "{refusal:?}");
}

#[test]
fn a_study_resumes_and_its_trace_does_not_depend_on_threads() {
    let home = home_with("bf16");
    home.succeeds("record late.json -o r.json --draws 2 --rounds 2 --dry-run");
    let trace = |folder: &str, timing: &str, threads: &str| {
        let mut command =
            home.command(&format!("study late.json --strategies symbolic,enumerate --seeds 0,7 {timing} -o {folder}"));
        let ended = command.env("RAYON_NUM_THREADS", threads).output().unwrap();
        assert!(ended.status.success(), "{ended:?}");
        let reused = String::from_utf8(ended.stderr).unwrap().matches("done before").count();
        (fs::read_to_string(home.path(folder).join("trace.jsonl")).unwrap(), reused)
    };
    for (timing, decision) in [("--no-tune", "families"), ("--replay r.json", "trial")] {
        let (alone, _) = trace(&format!("{decision}1"), timing, "1");
        assert!(alone == trace(&format!("{decision}5"), timing, "5").0);
        assert!(alone.lines().any(|line| serde_json::from_str::<Value>(line).unwrap()["decision"] == decision));
    }
    let whole = trace("trial1", "--replay r.json", "2");
    let runs: Vec<_> = home.path("trial1/runs").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    fs::remove_file(&runs[0]).unwrap();
    fs::write(&runs[1], "{\"version\": 1, \"ru").unwrap();
    assert!(whole.1 == 4 && trace("trial1", "--replay r.json", "2") == (whole.0, 2));
}

#[test]
fn enumeration_rediscovers_the_late_division() {
    let is_late = |found: &&Value| {
        let program = found["program"].as_str().unwrap();
        program.lines().any(|line| line.starts_with("y[") && line.contains("rsqrt") && !line.contains("w["))
    };
    let late = |dtype: &str| {
        let home = home_with(dtype);
        home.succeeds("study late.json --strategies enumerate --no-tune -o s");
        let run = home.path("s/runs").read_dir().unwrap().next().unwrap().unwrap().path();
        let run: Value = serde_json::from_slice(&fs::read(run).unwrap()).unwrap();
        let report = &run["search"]["enumeration"];
        let found = report["discoveries"].as_array().unwrap();
        Vec::from_iter(found.iter().filter(is_late).map(|found| found["candidate_rule"].as_str().map(String::from)))
    };
    assert!(late("bf16").contains(&None));

    // The rules do not form x * gain in f16, where it could overflow. So it is only tested, though it is true.
    let rules: Vec<String> = late("f16").into_iter().collect::<Option<_>>().unwrap();
    let home = Home::new();
    fs::write(home.path("found.txt"), format!("stable found: {}", rules.iter().min_by_key(|rule| rule.len()).unwrap()))
        .unwrap();
    assert!(home.succeeds("rules --rules found.txt").contains("found"));
}

#[test]
fn pruning_prefixes_saves_work_and_loses_no_program() {
    let home = Home::new();
    let graph = r#"{"inputs": [
        {"name": "a", "shape": [4, 8], "dtype": "f32"}, {"name": "b", "shape": [8, 16], "dtype": "f32"},
        {"name": "c", "shape": [8, 16], "dtype": "f32"}], "outputs": ["y"], "nodes": [
        {"name": "p", "op": "matmul", "inputs": ["a", "b"]}, {"name": "q", "op": "matmul", "inputs": ["a", "c"]},
        {"name": "y", "op": "add", "inputs": ["p", "q"]}]}"#;
    fs::write(home.path("g.json"), graph).unwrap();
    home.succeeds("study g.json --strategies enumerate --pruners all,without:subterm --no-tune -o s");
    let [pruned, whole] = &results(&home, "s")[..] else { panic!("there are two runs") };
    // Only a(b + c) is new, so the finite-field test refused all the rest.
    assert_eq!([pruned.number("discoveries"), whole.number("discoveries")], [1.0, 1.0]);
    assert_eq!([pruned.number("operators_completed"), whole.number("operators_completed")], [3.0, 3.0]);
    assert!(whole.number("prefixes") > 5.0 * pruned.number("prefixes"));
}

#[test]
fn an_enumeration_that_hit_its_limits_has_not_converged() {
    let home = Home::new();
    let graph = r#"{"inputs": [{"name": "x", "shape": [8], "dtype": "f32"}], "outputs": ["a", "b"], "nodes": [
        {"name": "a", "op": "exp", "inputs": ["x"]}, {"name": "b", "op": "tanh", "inputs": ["x"]}]}"#;
    fs::write(home.path("g.json"), graph).unwrap();
    home.succeeds("record g.json -o r.json --draws 1 --rounds 0 --dry-run");
    home.succeeds("study g.json --strategies symbolic,enumerate --replay r.json -o s");
    let endings = Vec::from_iter(results(&home, "s").iter().map(|row| row.0["stop_reason"].clone()));
    assert_eq!(endings, ["converged", "capped"]);
}

#[test]
fn a_replay_gives_the_regrets_of_made_up_times() {
    let home = home_with("f16");
    home.succeeds("record late.json -o r.json --draws 2 --rounds 0 --dry-run");
    let mut recording: Value = serde_json::from_slice(&fs::read(home.path("r.json")).unwrap()).unwrap();
    // Every candidate takes 30 us, but for one of two kernels. One family is no longer generated.
    let sweep = &mut recording["sweeps"][0];
    let plans = sweep["plans"].as_array_mut().unwrap();
    plans.iter_mut().flat_map(|plan| plan["times"].as_array_mut().unwrap()).for_each(|time| time[1] = 30.0.into());
    plans[1]["times"][0][1] = 20.0.into();
    let count: usize = plans.iter().map(|plan| plan["times"].as_array().unwrap().len()).sum();
    sweep["kernels"][0]["families"][0][0] = "abacus".into();
    fs::write(home.path("r.json"), recording.to_string()).unwrap();

    let graph: Graph = norm_then_product("f16").parse().unwrap();
    let study = Study::new(&[graph], &Options::new().pruner(Without(""))).replay(home.path("r.json")).unwrap();
    let study = study.strategies(&["symbolic", "concrete"]).unwrap().pruners(&["sound", "only:mine"]).unwrap();
    study.run(home.path("s")).unwrap();
    for pair in results(&home, "s").chunks(2) {
        let [sound, mine] = pair else { panic!("the runs come in pairs") };
        assert_eq!([sound.number("stale"), sound.number("recorded")], [2.0, count as f64 - 2.0]);
        assert_eq!([sound.number("recorded_best_us"), sound.number("kept_regret")], [20.0, 0.0]);
        assert_eq!(sound.number("top1_regret"), 0.5);
        assert_eq!(sound.number("regret"), sound.number("time_us") / 20.0 - 1.0);
        assert_eq!([mine.number("recorded_removed:mine"), mine.number("timed")], [mine.number("recorded"), 0.0]);
    }
}

#[test]
fn mistakes_are_named_and_nothing_is_lost() {
    let home = home_with("f16");
    home.succeeds("record g.json -o r.json --draws 1 --rounds 0 --dry-run");
    fs::create_dir(home.path("mine")).unwrap();
    fs::write(home.path("mine/results.csv"), "mine").unwrap();
    fs::write(home.path("future.json"), r#"{"version": 2}"#).unwrap();
    for (words, status, complaint) in [
        ("study g.json -o mine", 2, "results.csv is not a study's"),
        ("study g.json --strategies magic", 2, "symbolic, concrete or enumerate"),
        ("study g.json --pruners only:flor", 2, "no pruner called \"flor\""),
        ("study g.json --pruners some", 2, "without:NAME"),
        ("study g.json --only nothing", 2, "no run called"),
        ("study g.json --replay late.json", 2, "not a recording"),
        ("study g.json --replay future.json", 2, "version 2"),
        ("study g.json --replay r.json --target sm_80", 2, "another target"),
        ("study late.json --replay r.json", 2, "no graph that equals \"late\""),
        ("record g.json -o late.json --dry-run", 2, "it exists"),
        ("record g.json -o new.json", 1, "no usable GPU"),
    ] {
        let ended = home.run(words);
        assert!(ended.status == status && ended.err.contains(complaint), "{words}: {ended:?}");
    }
    assert_eq!(fs::read_to_string(home.path("mine/results.csv")).unwrap(), "mine");
}

#[test]
fn names_stay_text() {
    let home = Home::new();
    let name = "=1+1</title></pre><script>alert(1)</script>";
    let graph =
        norm_then_product("bf16").replace("\"late\"", &format!("{name:?}")).replace("\"n\"", &format!("{name:?}"));
    fs::write(home.path("g.json"), graph).unwrap();
    home.succeeds("g.json -o o");
    home.succeeds("study g.json -o s");
    assert_eq!(results(&home, "s")[0].0["graph"], format!("'{name}"));
    for page in ["o/report.html", "s/study.html"] {
        let page = fs::read_to_string(home.path(page)).unwrap();
        assert!(page.contains("&#60;script&#62;alert(1)") && !page.contains("<script"));
    }
}

#[test]
fn a_known_best_time_spares_work_and_costs_no_speed() {
    let (home, bench) = (Home::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/bench"));
    let graph = Graph::load(format!("{bench}/workloads/rows/layernorm_modulate.json")).unwrap();
    let study = Study::new(&[graph], &Options::new()).pruners(&["none", "sound"]).unwrap();
    study.best_from(format!("{bench}/recordings/tuning/suite-h200.json")).unwrap().run(home.path("s")).unwrap();
    let [none, sound] = &results(&home, "s")[..] else { panic!("there are two runs") };
    assert!(2.0 * sound.number("costed") < none.number("costed") && sound.number("refuted:plan") > 0.0);
    assert!(sound.number("predicted_us") < 1.01 * none.number("predicted_us"));
}

#[test]
fn sound_pruners_lose_nothing_of_the_shipped_recording() {
    let home = Home::new();
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/bench/workloads/paper");
    let graphs = Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| Graph::load(entry.unwrap().path()).unwrap()));
    let study = Study::new(&graphs, &Options::new())
        .pruners(&["sound"])
        .unwrap()
        .replay(concat!(env!("CARGO_MANIFEST_DIR"), "/bench/recordings/paper-h200.json"))
        .unwrap();
    study.run(home.path("s")).unwrap();
    let rows = results(&home, "s");
    assert!(rows.iter().map(|row| row.number("recorded")).sum::<f64>() > 1000.0, "the recording is out of date");
    assert!(rows.iter().all(|row| row.number("kept_regret") == 0.0 && row.number("below_bound") == 0.0));
}
