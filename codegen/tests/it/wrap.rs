//! `in_place` and run-time sizes around the plain lowering, in the emulator.

use superopt_codegen::naive::naive;
use superopt_codegen::wrap;
use superopt_graph::testing::Case;
use superopt_graph::{Graph, lower, parse};
use superopt_ir::launch::{Buffer, Launch, Plan};
use superopt_ir::program::Program;
use superopt_ir::target::Arch;
use superopt_ir::{Numerics, normalise};
use superopt_verify::{Proof, Served};

/// Inputs such as `x f32 n,4`, and nodes such as `y sum x; axes: 0`. Integers are drawn from -8 to 8.
fn file(header: &str, inputs: &[&str], nodes: &[&str], outputs: &str) -> String {
    let item = |word: &str| if word.parse::<i64>().is_ok() { format!("{word},") } else { format!("'{word}',") };
    let list = |words: &str| {
        format!("[{}]", words.split([' ', ',']).filter(|word| !word.is_empty()).map(item).collect::<String>())
    };
    let input = |text: &&str| {
        let [name, dtype, shape] = text.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{text}") };
        let sample = if dtype.starts_with('i') { "{low: -8, high: 9}" } else { "null" };
        format!("{{name: '{name}', dtype: '{dtype}', shape: {}, sample: {sample}}}", list(shape))
    };
    let node = |text: &&str| {
        let (call, attributes) = text.split_once(';').unwrap_or((text, ""));
        let mut words = call.splitn(3, ' ');
        let [name, op, operands] = [(); 3].map(|()| words.next().unwrap_or_default());
        format!("{{name: '{name}', op: '{op}', inputs: {}, {attributes}}}", list(operands))
    };
    let [inputs, nodes] = [inputs.iter().map(input).collect::<Vec<_>>(), nodes.iter().map(node).collect()];
    format!("{{{header} inputs: [{}], nodes: [{}], outputs: {}}}", inputs.join(","), nodes.join(","), list(outputs))
}

fn graph(text: &str) -> Graph {
    let graph = parse(text.as_bytes(), "test").unwrap_or_else(|error| panic!("{error} in {text}"));
    assert_eq!(parse(graph.to_json().as_bytes(), "").unwrap().to_json(), graph.to_json());
    graph
}

fn planned(graph: &Graph) -> Plan {
    planned_after(graph, normalise)
}

fn planned_after(graph: &Graph, pass: fn(&Program) -> Program) -> Plan {
    let parts = wrap::Parts::of(graph).unwrap();
    let programs = Vec::from_iter(parts.opened.iter().map(|opened| pass(&lower(&opened.graph, Numerics::Stable))));
    let plans = Vec::from_iter(programs.iter().map(|program| naive(program, Arch::Sm90a, false)));
    let plans = Vec::from_iter(&plans);
    let (closed, plan) = (parts.closed(&plans).unwrap(), parts.join(graph, &plans).unwrap());
    let boxes = parts.boxes.iter().zip(&closed).map(|(wrap::Served { bounds, padded, part }, closed)| Served {
        bounds,
        padded,
        opened: &parts.opened[*part],
        program: &programs[*part],
        inner: plans[*part],
        closed,
    });
    let mut proof = Proof::default();
    proof.add_wrapping(graph, &Vec::from_iter(boxes), &plan);
    // Whether padding is ignored is followed only through masks that are plain to see.
    assert!(
        proof.not_proved.iter().all(|gap| gap.contains("read back")),
        "{:?}: {}",
        proof.not_proved,
        graph.to_json()
    );
    plan
}

#[track_caller]
fn check(plan: &Plan, dims: &[u64], case: &Case) {
    let outputs = superopt_emulator::run_at(plan, dims, &case.inputs).map_err(|fault| fault.to_string());
    outputs
        .and_then(|outputs| case.check(&outputs))
        .unwrap_or_else(|problem| panic!("at {dims:?}: {problem}\n{}", case.graph.to_json()));
}

/// Checks the plan on several inputs, and gives the first word of each kernel's description.
fn in_place(pairs: &str, inputs: &[&str], nodes: &[&str], outputs: &str) -> String {
    let graph = graph(&file(&format!("in_place: {{{pairs}}},"), inputs, nodes, outputs));
    let plan = planned(&graph);
    (0..12).for_each(|seed| check(&plan, &[], &Case::sampled(graph.clone(), seed)));
    let words = plan.launches.iter().filter_map(|launch| launch.kernel.description.split(' ').next());
    words.collect::<Vec<_>>().join(" ")
}

#[test]
fn a_scatter_writes_only_its_rows() {
    for (dtype, width, count) in [("bf16", 8, 1), ("i8", 3, 5), ("f32", 300, 70), ("f16", 1, 0)] {
        let inputs =
            [format!("c {dtype} 2,6,{width}"), format!("i i32 {count}"), format!("r {dtype} 2,{count},{width}")];
        let kernels = in_place("y: 'c'", &inputs.each_ref().map(String::as_str), &["y scatter c i r; axis: 1"], "y");
        assert_eq!(kernels, if count > 0 { "Writes" } else { "" });
    }
    let huge = file("in_place: {y: 'c'},", &["c f32 1000000000,4", "i i64 1", "r f32 1,4"], &["y scatter c i r"], "y");
    let plan = planned(&graph(&huge));
    assert_eq!((plan.launches.len(), plan.launches[0].kernel.blocks, plan.workspace_bytes), (1, 1, 0));
    assert_eq!(plan.launches[0].buffers, [Buffer::Input(1), Buffer::Input(2), Buffer::Output(0)]);
}

#[test]
fn so_does_a_scatter_into_another_shape() {
    let view = ["flat reshape c; shape: [12, 3]", "new scatter flat i r", "y reshape new; shape: [2, 6, 3]", "s sum y"];
    assert_eq!(in_place("y: 'c'", &["c f16 2,6,3", "i i32 4", "r f16 4,3"], &view, "s y"), "Writes One");
    let computed = [&["r exp x"], &view[..]].concat();
    assert_eq!(in_place("y: 'c'", &["c f16 2,6,3", "i i32 1", "x f16 1,3"], &computed, "s y"), "One One");
}

#[test]
fn a_single_row_is_stored_in_place_by_the_kernel_that_computes_it() {
    let inputs = ["c f16 2,6,3", "i i32 1", "x f16 2,1,3"];
    let run = |nodes: &[&str], outputs| {
        in_place("y: 'c'", &inputs, &[nodes, &["r exp x", "y scatter c j r; axis: 1", "s sum y"]].concat(), outputs)
    };
    assert_eq!(run(&["j neg i"], "s y"), "One One One");
    assert_eq!(run(&["first iota; size: 1", "j add first i"], "s y"), "One One");
    assert_eq!(run(&["j neg i", "old sum c"], "old s y"), "One One One One");
    assert_eq!(run(&["j neg i"], "r s y"), "One One Writes One");
    let late_reader = ["r exp x", "y scatter c i r; axis: 1", "d sub y c"];
    assert_eq!(in_place("y: 'c'", &inputs, &late_reader, "d y"), "One Keeps Writes One");
}

#[test]
fn readers_see_the_old_or_the_new_value_as_the_graph_says() {
    let inputs = ["k f32 6,4", "v f32 6,4", "i i64 6", "r f32 6,4"];
    let run =
        |nodes: &[&str], outputs| in_place("k2: 'k', v2: 'v'", &inputs, &[nodes, &["s sum k2"]].concat(), outputs);
    let both = ["k2 scatter k i r", "v2 scatter v i r"];
    assert_eq!(run(&both, "s k2 v2"), "Writes One");
    assert_eq!(run(&[both[0], both[1], "old sum k"], "old s k2 v2"), "One Writes One");
    assert_eq!(run(&[both[0], both[1], "d sub k2 k"], "d k2 v2"), "Keeps Writes One");
    assert_eq!(run(&both, "k2 v2 k2 k"), "Keeps Writes One One");
    assert_eq!(run(&["e exp k", "k2 scatter k i e", "f exp k2", "v2 scatter v i f"], "v2 k2"), "One Writes One Writes");
    assert_eq!(run(&["k2 scatter k i v", "v2 scatter v i k"], "k2 v2"), "Keeps Writes");
    assert_eq!(run(&["k2 scatter k i k", "v2 scatter v i k2"], "k2 v2"), "Keeps Writes Writes");
    assert_eq!(run(&["k2 add k v", "v2 scatter k i r"], "k2 v2"), "One One One Copies");
    assert_eq!(run(&["k2 neg k", "v2 scatter v i k"], "k2 v2"), "One Writes Copies");
}

/// The file with a number for each `n` and `m`, so that nothing symbolic has a part in the expected result.
fn substituted(text: &str, n: i64, m: i64) -> String {
    let factor =
        |word: &str| [("n", n), ("m", m)].iter().find(|dim| dim.0 == word).map(|dim| dim.1).or(word.parse().ok());
    let term = |text: &str| {
        text.split('*')
            .map(|word| word.strip_prefix('-').map_or(factor(word), |word| Some(-factor(word)?)))
            .product::<Option<i64>>()
    };
    let value = |text: &str| text.replace('-', "+-").trim_start_matches('+').split('+').map(term).sum::<Option<i64>>();
    let pieces = text.split_inclusive(['"', '\'']).map(|piece| {
        let (inside, quote) = piece.split_at(piece.len() - 1);
        value(inside).map_or(piece.to_owned(), |value| format!("{value}{quote}"))
    });
    pieces.collect()
}

/// Checks every `n` from `least` to 7 with every `m` from 1 to 3.
#[track_caller]
fn at_every_size(least: i64, pairs: &str, inputs: &[&str], nodes: &[&str]) {
    let names: Vec<&str> = nodes.iter().filter_map(|node| node.split(' ').next()).collect();
    let text = file(&format!("in_place: {{{pairs}}},"), inputs, nodes, &names.join(" "));
    let dims = format!("{{dims: [{{name: 'n', min: {least}, max: 7, tune: [4]}}, {{name: 'm', max: 3}}],");
    let dynamic = graph(&text.replacen('{', &dims, 1));
    let plan = planned(&dynamic);
    for (n, m) in (least..=7).flat_map(|n| (1..=3).map(move |m| (n, m))) {
        let case = Case::sampled(graph(&substituted(&text, n, m)), (3 * n + m) as u64);
        assert!(dynamic.at(&[n as u64, m as u64]).unwrap().values() == case.graph.values());
        check(&plan, &[n as u64, m as u64], &case);
    }
}

#[test]
fn reductions_ignore_the_padding() {
    // The logarithm makes the padding infinite.
    let terms = ["p abs x", "l log p", "t add i 20"];
    let inputs = ["x f32 m,n,2", "i i32 n,m", "g f32 2", "h f32 n"];
    let any =
        ["a sum l", "b mean l; axes: [0, 1]", "c prod x; axes: 1", "d logsumexp x; axes: 1", "e cumsum l; axis: 1"];
    at_every_size(0, "", &inputs, &[&terms[..], &any, &["f softmax x; axis: 1", "j log_softmax x; axis: 0"]].concat());
    let extremes =
        ["a max l; axes: 1", "b min p", "c argmin t; axis: 0", "d argmax l; axis: 1", "u lt t 20", "e min u"];
    let norms = ["y transpose x", "f layer_norm y h h", "j rms_norm y", "k rms_norm x g"];
    at_every_size(1, "", &inputs, &[&terms[..], &extremes, &norms].concat());
}

#[test]
fn products_ignore_the_padding() {
    let inputs = ["x f32 m,n", "w f32 n,3", "image f32 n,1,3,3", "filter f32 2,1,2,2"];
    let products = ["e div 1 x", "y matmul e w", "z linear e e", "s einsum e w; equation: 'ab,bc->c'", "t matmul x w"];
    at_every_size(0, "", &inputs, &[&products[..], &["c conv2d image filter", "p max_pool2d c; kernel: 2"]].concat());
    let inputs = ["q f32 4,m,8", "k f32 2,n,8", "v f32 2,n,3", "long f32 2,n+m,8", "bias f32 m,n"];
    let attentions = [
        "r div 1 v",
        "a attention q k r",
        "b attention q long long; causal: true",
        "l div k k",
        "c attention q l r bias",
    ];
    at_every_size(0, "", &inputs, &attentions);
}

#[test]
fn layouts_find_their_elements() {
    let inputs = ["x f16 m,n,4", "y f16 m,2,4", "table i8 16", "z i8 n"];
    let reshapes = [
        "a reshape x; shape: ['m*n', 4]",
        "b reshape a; shape: ['n', 2, 'm', 1, 2]",
        "c reshape x; shape: ['m', -1]",
        "d reshape x; shape: ['m', 'n', 2, 2]",
        "e broadcast z; shape: ['m+1', -1]",
        "f iota; size: '2*n+m'",
    ];
    at_every_size(0, "", &inputs, &reshapes);
    let pieces = [
        "a concat x y x; axis: 1",
        "b concat y x; axis: 1",
        "c pad x; pads: [[1, 2], [-1, 1], [0, 1]], value: 7",
        "d slice table; axis: 0, start: 'n', stop: 'n+m'",
        "e slice table; axis: 0, start: 'n'",
        "f slice x; axis: 1, start: -1",
        "g slice table; axis: 0, stop: '2*n+1', step: 2",
        "h slice x; axis: 1, start: 1",
        "j concat e z e; axis: 0",
        "k slice table; axis: 0, start: '-n'",
    ];
    at_every_size(1, "", &inputs, &pieces);
}

#[test]
fn indices_count_in_true_sizes() {
    let inputs = ["x f32 n,2", "i i64 3*m", "rows f32 3*m,2", "j i8 m,2", "cache f32 8,2"];
    let nodes = ["e exp x", "a gather e i", "b take_along e j; axis: 0", "c scatter_add x i rows", "s sum c"];
    at_every_size(0, "", &inputs, &nodes);
    let nodes = ["y scatter x i rows", "z scatter cache i rows", "r neg rows", "d sub y x", "s sum z"];
    at_every_size(0, "y: 'x', z: 'cache', r: 'rows'", &inputs, &nodes);
}

#[test]
fn random_graphs_hold_when_an_extent_becomes_a_dim() {
    let mut accepted = 0;
    for case in (0..400).map(Case::random) {
        if let Some((dynamic, extent)) = case.with_dim(0) {
            check(&planned_after(&dynamic, Program::clone), &[extent], &case);
            // The normal form rounds less often, so luck relates its worst row to that of op-by-op evaluation.
            // Where the dim changes no bit, it has added no error.
            let run = |plan: &Plan, dims: &[u64]| superopt_emulator::run_at(plan, dims, &case.inputs).unwrap();
            let plan = planned(&dynamic);
            if run(&plan, &[extent]) != run(&planned(&case.graph), &[]) {
                check(&plan, &[extent], &case);
            }
            accepted += 1;
        }
    }
    assert!(accepted > 100, "only {accepted} graphs were valid");
}

pub fn small_dispatching_plan() -> Plan {
    let header = "dims: {name: 'n', min: 0, max: 9, tune: 4}, in_place: {y: 'c'},";
    planned(&graph(&file(header, &["c f32 8", "i i32 n", "r f32 n"], &["y scatter c i r", "e exp r"], "y e")))
}

#[test]
fn no_size_needs_a_copy_and_a_size_out_of_range_is_refused() {
    let plan = small_dispatching_plan();
    let is_copy =
        |launch: &Launch| launch.kernel.description.contains("adding") || launch.kernel.description.contains("Pads");
    assert!(!plan.launches.iter().any(is_copy));
    assert!(superopt_emulator::run_at(&plan, &[10], &[]).unwrap_err().to_string().contains("n must be from 0 to 9"));
}

#[test]
fn a_graph_that_is_wrong_for_some_size_is_refused() {
    for (header, node, cause) in [
        ("", "y add x fixed", "the shapes [n], [8] do not fit for every size"),
        ("", "y max x", "max is not defined where n is 0"),
        ("", "y reshape x; shape: [2, -1]", "cannot reshape [n] to [2, -1] for every size"),
        ("", "y broadcast x; shape: [8]", "cannot broadcast [n] to [8]"),
        ("", "y slice x; axis: 0, stop: 4", "\"stop\" lies outside the axis for some sizes and not for others"),
        ("", "y slice x; axis: 0, step: 2", "the step divides the length for some sizes"),
        ("", "y iota; size: 'n-1'", "the size n-1 may be negative"),
        ("", "y iota; size: 'nn'", "no size called \"nn\"; the nearest valid name is \"n\""),
        ("", "y iota; size: 'n/2'", "a short formula of sizes"),
        ("", "y iota; size: '(n+9999999)*(n+9999999)*(n+9999999)'", "the limits are"),
        ("in_place: {y: 'fixed'},", "y neg x", "\"y\" cannot live in \"fixed\", which has another shape"),
        ("in_place: {x: 'x'},", "y neg x", "no output is called \"x\""),
        ("in_place: {y: 'y'},", "y neg x", "no input is called \"y\""),
    ] {
        let header = format!("dims: {{name: 'n', min: 0, max: 8}}, {header}");
        let message =
            parse(file(&header, &["x f32 n", "fixed f32 8"], &[node], "y").as_bytes(), "").unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
