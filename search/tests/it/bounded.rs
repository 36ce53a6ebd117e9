//! No graph overflows a stack or takes exponential time, and every activity ends soon after the deadline.

use serde_json::{Value, json};
use std::sync::Arc;
use std::time::{Duration, Instant};
use superopt_codegen::generate::{generate, witnesses};
use superopt_graph::testing::Case;
use superopt_ir::recipe::Recipe;
use superopt_ir::target::{Arch, Target};
use superopt_search::{Builtin, Event, Method, Outcome, Search, Settings, StopReason, optimize};
use superopt_verify::{Deadline, Kernels, Proof, Subject};

/// `links` copies of `nodes`, which lead from "x" to "y". Other names that start with "_" are each copy's own.
pub fn chain(inputs: Value, links: usize, nodes: Value) -> Case {
    let link = |at: usize| {
        let text = nodes.to_string().replace("\"_", &format!("\"{at}_"));
        let text = text.replace("\"x\"", &format!("\"x{at}\"")).replace("\"y\"", &format!("\"x{}\"", at + 1));
        serde_json::from_str::<Vec<Value>>(&text).unwrap()
    };
    let nodes = Value::from_iter((0..links).flat_map(link));
    case(json!({"inputs": inputs, "nodes": nodes, "outputs": [format!("x{links}")]}))
}

pub fn case(graph: Value) -> Case {
    Case::sampled(superopt_graph::parse(graph.to_string().as_bytes(), "graph").unwrap(), 0)
}

pub fn input(name: &str, shape: &[u64], dtype: &str) -> Value {
    json!({"name": name, "shape": shape, "dtype": dtype})
}

pub fn settings() -> Settings {
    Settings::new(Target::typical(Arch::Sm90a))
}

/// Small graphs are fastest in other ways.
pub fn with_slow_plans() -> Settings {
    Settings { method: Method { disabled: vec![Builtin::SLOW_PLANS], ..Method::default() }.into(), ..settings() }
}

fn right_outcome(case: &Case, settings: &Settings) -> Outcome {
    // Threads of its own, or a grace would pass in the queue behind other tests.
    let pool = rayon::ThreadPoolBuilder::new().build().unwrap();
    let outcome = pool.install(|| optimize(&case.graph, settings, None)).unwrap();
    assert_eq!(outcome.search.faults, [""; 0]);
    case.check(&superopt_emulator::run(&outcome.plan, &case.inputs).unwrap()).unwrap();
    outcome
}

pub fn proved_outcome(case: &Case, settings: &Settings) -> Outcome {
    let outcome = right_outcome(case, settings);
    assert_eq!(outcome.proof.not_proved, [""; 0]);
    assert!(outcome.recipe.cuts.is_some());
    // As deep as a certificate holds it.
    serde_json::from_str::<[[Recipe; 1]; 1]>(&json!([[outcome.recipe]]).to_string()).unwrap();
    outcome
}

/// So many random recipes of a wanted kind are right and proved.
pub fn check_samples(case: &Case, settings: &Settings, count: usize, is_wanted: impl Fn(&Recipe) -> bool) {
    let (search, target) = (Search::new(&case.graph, settings, false), &settings.target);
    let input = superopt_ir::normalise(&superopt_graph::lower(&case.graph, settings.numerics));
    let recipes = (0..2000).map(|seed| search.sample(&mut fastrand::Rng::with_seed(seed))).filter(is_wanted);
    let planned = Vec::from_iter(recipes.filter_map(|own| Some((generate(&own, target).ok()?, own))).take(count));
    assert_eq!(planned.len(), count, "{}", case.graph.to_json());
    for (plan, recipe) in &planned {
        let kernels = Vec::from_iter(recipe.instances.iter().map(|instance| &instance.description));
        let outputs = superopt_emulator::run(plan, &case.inputs).unwrap_or_else(|fault| panic!("{kernels:?}: {fault}"));
        case.check(&outputs).unwrap_or_else(|fault| panic!("{kernels:?}: {fault}"));
        let subject = Subject { input: &input, numerics: settings.numerics, rules: &settings.rules, recipe, target };
        let witnesses = &witnesses(recipe, target).unwrap();
        let proof = Proof::before(Deadline::NEVER, subject, Kernels { plan, witnesses })
            .unwrap_or_else(|fault| panic!("{kernels:?}: {fault}"));
        assert_eq!(proof.not_proved, [""; 0], "{kernels:?}");
    }
}

fn pointwise(links: usize) -> Case {
    let nodes =
        json!([{"name": "_t", "op": "tanh", "inputs": ["x"]}, {"name": "y", "op": "add", "inputs": ["_t", "b"]}]);
    chain(json!([input("x0", &[4, 8], "f32"), input("b", &[8], "f32")]), links, nodes)
}

fn shuffle() -> [Value; 2] {
    [
        json!({"name": "_t", "op": "transpose", "inputs": ["x"]}),
        json!({"name": "y", "op": "reshape", "inputs": ["_t"], "shape": [6, 35]}),
    ]
}

#[test]
fn a_long_pointwise_chain() {
    proved_outcome(&pointwise(800), &settings());
}

#[test]
fn repeated_shuffles() {
    proved_outcome(&chain(json!([input("x0", &[6, 35], "f32")]), 22, json!(shuffle())), &settings());
}

/// The indices of one element stay small, so this fuses. The proof must not form those of all the others.
#[test]
fn one_element_of_repeated_shuffles() {
    let shuffles = chain(json!([input("x0", &[6, 35], "f32")]), 22, json!(shuffle()));
    let mut graph: Value = serde_json::from_str(&shuffles.graph.to_json()).unwrap();
    graph["nodes"].as_array_mut().unwrap().extend([
        json!({"name": "row", "op": "slice", "inputs": ["x22"], "axis": 0, "start": 2, "stop": 3}),
        json!({"name": "y", "op": "slice", "inputs": ["row"], "axis": 1, "start": 9, "stop": 10}),
    ]);
    graph["outputs"] = json!(["y"]);
    assert_eq!(proved_outcome(&case(graph), &settings()).kernels.len(), 1);
}

#[test]
fn nested_remainders() {
    let nodes = json!([
        {"name": "_p", "op": "pad", "inputs": ["x"], "pads": [[1, 0]]},
        {"name": "y", "op": "pad", "inputs": ["_p"], "pads": [[-1, 1]]},
    ]);
    proved_outcome(&chain(json!([input("x0", &[8], "f32")]), 30, nodes), &settings());
}

#[test]
fn diamonds_of_index_arithmetic() {
    let nodes = json!([
        {"name": "_low", "op": "mod", "inputs": ["x", 7]}, {"name": "_high", "op": "floor_div", "inputs": ["x", 7]},
        {"name": "_moved", "op": "mul", "inputs": ["_low", 13]}, {"name": "y", "op": "add", "inputs": ["_moved", "_high"]},
    ]);
    let diamonds = chain(json!([input("x0", &[91], "i64")]), 60, nodes);
    let mut graph: Value = serde_json::from_str(&diamonds.graph.to_json()).unwrap();
    graph["nodes"].as_array_mut().unwrap().push(json!({"name": "x0", "op": "iota", "size": 91, "dtype": "i64"}));
    graph["inputs"] = json!([]);
    proved_outcome(&case(graph), &settings());
}

#[test]
fn diamonds_of_conditions() {
    let nodes = json!([
        {"name": "_l", "op": "not", "inputs": ["x"]}, {"name": "_r", "op": "and", "inputs": ["x", "b"]},
        {"name": "y", "op": "or", "inputs": ["_l", "_r"]},
    ]);
    proved_outcome(&chain(json!([input("x0", &[16], "bool"), input("b", &[16], "bool")]), 45, nodes), &settings());
}

#[test]
fn more_operands_than_a_kernel_takes_arguments() {
    let names = Vec::from_iter((0..4200).map(|at| format!("x{at}")));
    let inputs = Value::from_iter(names.iter().map(|name| input(name, &[1], "f32")));
    let nodes = json!([{"name": "y", "op": "concat", "inputs": names, "axis": 0}]);
    let case = case(json!({"inputs": inputs, "nodes": nodes, "outputs": ["y"]}));
    let program = superopt_ir::normalise(&superopt_graph::lower(&case.graph, settings().numerics));
    let plan = superopt_codegen::naive::naive(&program, Arch::Sm90a, false);
    plan.launches.iter().for_each(|launch| launch.kernel.check(Arch::Sm90a).unwrap());
    case.check(&superopt_emulator::run(&plan, &case.inputs).unwrap()).unwrap();
}

/// With no budget at all, and an activity that outlasts its grace.
fn stalling_at(activity: &'static str) -> Settings {
    let observer = move |event: &Event| {
        if matches!(event, Event::Activity(own) if own == activity) {
            std::thread::sleep(Duration::from_millis(5100));
        }
    };
    Settings { deadline: Some(Instant::now()), observer: Arc::new(observer), ..settings() }
}

#[test]
fn a_spent_budget_still_gives_a_proved_plan() {
    let outcome = proved_outcome(&pointwise(2), &stalling_at("no activity"));
    assert_eq!(outcome.search.stop_reason, StopReason::Budget);
}

#[test]
fn planning_that_outlasts_its_grace_gives_the_plain_lowering() {
    let outcome = right_outcome(&pointwise(2), &stalling_at("planning"));
    assert_eq!((outcome.recipe.cuts.is_none(), outcome.search.fusions, outcome.proof.not_proved), (true, 0, vec![]));
}

#[test]
fn a_proof_that_outlasts_its_grace_claims_only_what_it_got_to() {
    let proof = right_outcome(&pointwise(2), &stalling_at("proving")).proof;
    let layers =
        |entries: &[String]| Vec::from_iter(entries.iter().map(|own| own.split(':').next().unwrap().to_owned()));
    assert_eq!(layers(&proof.proved), ["rules", "derivation"]);
    assert_eq!(layers(&proof.not_proved), ["cuts", "schedule", "second opinion", "data flow", "arithmetic"]);
    assert!(proof.passed.is_empty() && proof.not_proved.iter().all(|gap| gap.ends_with("the budget ran out")));
}

/// The second layer has other weights, and the third reads its input twice, so only the wiring tells them apart.
#[test]
fn layers_that_differ_only_in_their_wiring_keep_it() {
    let product = |name: &str, a: &str, b: &str| json!({"name": name, "op": "matmul", "inputs": [a, b]});
    let inputs = Value::from_iter(["x", "v", "w"].map(|name| input(name, &[8, 8], "f32")));
    let nodes = [product("a", "x", "v"), product("b", "a", "w"), product("c", "b", "b"), product("d", "w", "c")];
    let case = case(json!({"inputs": inputs, "nodes": nodes, "outputs": ["a", "b", "c", "d"]}));
    proved_outcome(&case, &stalling_at("no activity"));
}
