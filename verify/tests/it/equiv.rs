//! Equal graphs are proved, unequal ones refuted, and nothing unequal is ever proved.

use crate::graphs::{graph, workloads};
use superopt_graph::compare::errors;
use superopt_graph::graph::Operand;
use superopt_graph::testing::Case;
use superopt_graph::{Graph, Precision, interpret};
use superopt_verify::{Equivalence, Prover, equivalence, proves_equal};

const MATRICES: &str = "x:16,16 a:16,16 b:16,16 c:16,16 g:16,1";
const LARGE: &str = "x:16,4096:bf16 g:4096:bf16 w:4096,4096:bf16 u:4096,1024:bf16";
const HEADS: &str = "q:8,40,32 k:2,40,32 v:2,40,32 w:256,24";
const MASK: &str = "i = iota size=16; j = reshape i shape=[16,1]; m = le i j";

fn answer(inputs: &str, a: &str, b: &str) -> Equivalence {
    let [a, b] = [a, b].map(|nodes| graph(inputs, &nodes.replace("MASK", MASK)));
    equivalence(&a, &b, 0).unwrap()
}

fn has_proof(inputs: &str, a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|nodes| graph(inputs, &nodes.replace("MASK", MASK)));
    proves_equal(&a, &b, Prover::WithZ3).unwrap()
}

fn assert_proved(cases: &[(&str, &str, &str)]) {
    // Evaluating the large graphs would take most of the tests' time.
    let open = cases.iter().filter(|(inputs, a, b)| match *inputs {
        LARGE => !has_proof(inputs, a, b),
        _ => !matches!(answer(inputs, a, b), Equivalence::Proved),
    });
    assert_eq!(open.collect::<Vec<_>>(), Vec::<&(&str, &str, &str)>::new());
}

#[test]
fn rearranged_products_are_proved() {
    assert_proved(&[
        (MATRICES, "s = mul x g; y = matmul s a", "p = matmul x a; y = mul g p"),
        (
            LARGE,
            "n = rms_norm x g; y = matmul n w",
            "s = pow x 2; m = mean s axes=[1] keepdims=true; e = add m 1e-6; r = sqrt e; t = mul g x; p = matmul t w; y = div p r",
        ),
        (LARGE, "p = matmul x w; y = matmul p u", "p = matmul w u; y = matmul x p"),
        (MATRICES, "p = matmul x a; q = matmul p b; y = matmul q c", "p = matmul b c; q = matmul a p; y = matmul x q"),
        (MATRICES, "p = matmul a b; y = transpose p", "s = transpose a; t = transpose b; y = matmul t s"),
        (MATRICES, "p = matmul x a; q = matmul x b; y = add p q", "s = add b a; y = einsum s x equation=kn,mk->mn"),
        (MATRICES, "p = matmul x a; y = sum p axes=[1]", "s = sum a axes=[1]; y = matmul x s"),
        (
            MATRICES,
            "p = matmul x a; r = matmul p b; q = matmul x c; y = add q r",
            "p = matmul a b; s = add c p; y = matmul x s",
        ),
    ]);
}

#[test]
fn concatenated_and_split_products_are_proved() {
    assert_proved(&[
        (LARGE, "p = matmul x w; q = matmul x u; y = concat p q axis=1", "c = concat w u axis=1; y = matmul x c"),
        (
            MATRICES,
            "p = matmul x a; q = matmul x b; s = silu p; y = mul s q",
            "w = concat a b axis=1; r = matmul x w; p = slice r axis=1 stop=16; q = slice r axis=1 start=16; s = silu p; y = mul q s",
        ),
        (
            MATRICES,
            "p = matmul x a; q = matmul b c; y = add p q",
            "l = concat x b axis=1; r = concat a c axis=0; y = matmul l r",
        ),
        (MATRICES, "s = gelu a; t = gelu b; y = concat s t axis=0", "s = concat a b axis=0; y = gelu s"),
        (
            LARGE,
            "y = matmul x u",
            "s = reshape x shape=[16,8,512]; t = reshape u shape=[8,512,1024]; p = einsum s t equation=mpk,pkn->pmn; y = sum p axes=[0]",
        ),
        (
            "x:2,1500 u:1500,3",
            "y = matmul x u",
            "s = slice x axis=1 stop=1000; t = slice u axis=0 stop=1000; p = matmul s t; \
             l = slice x axis=1 start=1000; r = slice u axis=0 start=1000; q = matmul l r; y = add p q",
        ),
    ]);
}

#[test]
fn softmax_and_norms_in_other_words_are_proved() {
    assert_proved(&[
        (
            MATRICES,
            "p = softmax x; y = matmul p a",
            "m = max x axes=[1] keepdims=true; d = sub x m; e = exp d; s = sum e axes=[1] keepdims=true; p = matmul e a; y = div p s",
        ),
        (MATRICES, "y = softmax x", "e = exp x; s = sum e axes=[1] keepdims=true; y = div e s"),
        (MATRICES, "y = softmax x", "s = add x g; y = softmax s"),
        (MATRICES, "y = log_softmax x", "p = softmax x; y = log p"),
        (MATRICES, "y = log_softmax x", "l = logsumexp x axes=[1] keepdims=true; y = sub x l"),
        (
            MATRICES,
            "y = layer_norm x",
            "m = mean x axes=[1] keepdims=true; s = mul x x; t = mean s axes=[1] keepdims=true; u = mul m m; \
             v = sub t u; e = add v 1e-5; r = rsqrt e; d = sub x m; y = mul d r",
        ),
        (
            "q:1,16,8 k:1,16,8 v:1,16,8",
            "y = attention q k v causal=true scale=0.3",
            "MASK; bias = where m 0.0 -inf; t = mul q 0.3; s = einsum t k equation=hsd,htd->hst; z = add s bias; p = softmax z; y = matmul p v",
        ),
        (
            HEADS,
            "o = attention q k v; t = transpose o perm=[1,0,2]; r = reshape t shape=[40,256]; y = matmul r w",
            "r = reshape q shape=[2,4,40,32]; s = einsum r k equation=ghsd,gtd->ghst; z = div s 5.656854249492381; p = softmax z; \
             o = einsum p v equation=ghst,gtd->ghsd; u = reshape w shape=[2,4,32,24]; y = einsum o u equation=ghsd,ghde->se",
        ),
    ]);
}

#[test]
fn pointwise_laws_and_maxima_are_proved() {
    assert_proved(&[
        (
            MATRICES,
            "e = exp g; s = mul x e; y = max s axes=[1] keepdims=true",
            "e = exp g; m = max x axes=[1] keepdims=true; y = mul m e",
        ),
        (
            MATRICES,
            "e = abs g; s = mul x e; y = min s axes=[1] keepdims=true",
            "e = abs g; m = min x axes=[1] keepdims=true; y = mul m e",
        ),
        (MATRICES, "r = relu x; y = max r axes=[1]", "m = max x axes=[1]; y = relu m"),
        (MATRICES, "r = exp x; y = max r axes=[1]", "m = max x axes=[1]; y = exp m"),
        (MATRICES, "m = gt x 0; r = where m x 0.0; y = matmul r a", "r = relu x; y = matmul r a"),
        (MATRICES, "m = le x b; r = where m x b; y = matmul r a", "r = minimum b x; y = matmul r a"),
        (
            MATRICES,
            "r = sigmoid x; y = matmul r a",
            "h = mul x 0.5; t = tanh h; s = add t 1; r = div s 2; y = matmul r a",
        ),
        (MATRICES, "y = softplus x", "e = exp x; d = add e 1; y = log d"),
        (MATRICES, "y = max x", "m = max x axes=[0]; y = max m"),
        (MATRICES, "s = mul x 3; y = relu s", "s = relu x; y = mul s 3"),
        (MATRICES, "y = relu x", "m = gt x 0; y = where m x 0.0"),
        (MATRICES, "s = maximum x a; y = maximum s b", "s = maximum b a; y = maximum x s"),
        (MATRICES, "y = sigmoid x", "h = mul x 0.5; t = tanh h; s = add t 1; y = div s 2"),
        (MATRICES, "s = sigmoid x; y = sub 1 s", "n = neg x; y = sigmoid n"),
        (
            MATRICES,
            "s = div x a; t = div b c; y = add s t",
            "s = mul x c; t = mul b a; n = add s t; d = mul a c; y = div n d",
        ),
        (MATRICES, "s = div x 3; y = mul s 3", "h = cast x dtype=f16; y = cast h dtype=f32"),
        (
            "x:9,4 n:5:i64",
            "e = exp x; y = gather e n",
            "e = exp x; t = transpose e; r = gather t n axis=1; y = transpose r",
        ),
    ]);
}

#[test]
fn integers_picks_and_places_of_maxima_are_proved() {
    const INTEGERS: &str = "n:8:i64 m:8:i64 a:8:i32 b:8:i32 t:5000000,4 x:4,50000";
    const ONE_HOT: &str =
        "i = iota size=5000000; c = reshape k shape=[8,1]; h = eq c i; f = cast h dtype=f32; y = matmul f t";
    let picked = |index: &str| [format!("{index}; y = gather t k"), format!("{index}; {ONE_HOT}")];
    let [clamped, wrapped, any] = ["k = maximum n 0", "k = mod n 5000000", "k = add n 0"].map(picked);
    for (a, b, is_equal) in [
        ("y = shl n 3", "y = mul n 8", true),
        ("y = shr n 3", "y = floor_div n 8", true),
        ("y = and n 7", "y = mod n 8", true),
        ("y = and n 6", "y = mod n 7", false),
        ("q = floor_div a 7; s = mul q 7; r = mod a 7; y = add s r", "y = add a 0", true),
        ("y = not n", "g = neg n; y = sub g 1", true),
        ("p = and n m; q = or n m; y = add p q", "p = maximum n m; q = minimum n m; y = add p q", true),
        ("s = add a b; y = mul s 2", "p = shl a 1; q = mul b 2; y = add p q", true),
        ("s = mul n 2; y = shr s 1", "y = add n 0", false),
        ("s = add a b; y = cast s dtype=i64", "p = cast a dtype=i64; y = add p b", false),
        (&clamped[0], &clamped[1], true),
        (&wrapped[0], &wrapped[1], true),
        (&any[0], &any[1], false),
        ("p = softmax x; y = argmax p", "y = argmax x", true),
        ("p = log_softmax x; y = argmax p", "p = mul x 0.7; y = argmax p", true),
        ("p = neg x; y = argmax p", "y = argmin x", true),
        ("p = neg x; y = argmax p", "y = argmax x", false),
        ("p = relu x; y = argmax p", "y = argmax x", false),
        ("p = sigmoid x; q = sub 1.0 p; y = argmax q", "y = argmin x", true),
        ("p = softmax x; y = argtopk p k=2", "p = div x 0.7; y = argtopk p k=2", true),
        ("p = softmax x axis=0; y = argtopk p k=2", "y = argtopk x k=2", false),
    ] {
        assert_eq!(has_proof(INTEGERS, a, b), is_equal, "{a}");
    }
}

#[test]
fn monotone_functions_keep_an_order() {
    assert_proved(&[
        ("x:2,5000", "p = mul -2.0 x; q = exp p; y = argsort q", "y = argsort x descending=true"),
        (MATRICES, "p = tanh x; y = topk p k=2", "t = topk x k=2; y = tanh t"),
    ]);
    for (a, b) in [
        ("p = div 2.0 x; y = argsort p", "y = argsort x descending=true"),
        ("p = tanh x; y = topk p k=2", "y = topk x k=2"),
        ("y = argsort x", "y = argsort a"),
    ] {
        assert!(matches!(answer(MATRICES, a, b), Equivalence::Refuted(_)), "{a}");
    }
}

#[test]
fn scans_and_convolutions_in_other_words_are_proved() {
    const IMAGES: &str = "x:1,4,9,9 w:3,4,3,3 u:3,4,3,3";
    assert_proved(&[
        (MATRICES, "y = logcumsumexp x axis=1", "e = exp x; s = cumsum e axis=1; y = log s"),
        (IMAGES, "a = conv2d x w; b = conv2d x u; y = add a b", "v = add w u; y = conv2d x v"),
    ]);
}

#[test]
fn mistakes_are_refuted_by_inputs_that_show_them() {
    for (inputs, a, b) in [
        (MATRICES, "y = softmax x axis=0", "y = softmax x axis=1"),
        (MATRICES, "y = matmul x a", "y = linear x a"),
        (MATRICES, "p = matmul x a; y = matmul p b", "p = matmul x b; y = matmul p a"),
        (MATRICES, "y = rms_norm x eps=1e-6", "y = rms_norm x eps=1e-5"),
        (MATRICES, "y = layer_norm x eps=1e-12", "y = layer_norm x eps=1e-11"),
        (MATRICES, "s = mul x g; y = max s axes=[1] keepdims=true", "m = max x axes=[1] keepdims=true; y = mul m g"),
        (MATRICES, "s = mul x g; y = relu s", "s = relu x; y = mul s g"),
        (MATRICES, "s = mul x x; y = sqrt s", "y = mul x 1"),
        (MATRICES, "y = gelu x", "y = gelu x approximate=tanh"),
        (MATRICES, "y = maximum x a", "m = gt x a; y = where m a x"),
        (MATRICES, "m = ge x 0; y = where m a b", "m = gt x 0; y = where m a b"),
        (MATRICES, "y = minimum x 500", "y = mul x 1"),
        (MATRICES, "y = log x", "s = add x 1; y = log s"),
        (MATRICES, "MASK; y = where m x -inf", "MASK; y = where m x 0.0"),
        (MATRICES, "MASK; s = where m x -inf; y = softmax s", "MASK; n = lt i j; s = where n x -inf; y = softmax s"),
        (MATRICES, "m = gt x 0; d = where m a 0.0; r = div 1 d; y = where m r 0.0", "y = div 1 a"),
        ("n:64:i8", "s = mul n 64; y = floor_div s 64", "y = mul n 1"),
        ("n:64:i32", "s = mul n n; y = cast s dtype=f32", "s = cast n dtype=f32; y = mul s s"),
    ] {
        let Equivalence::Refuted(found) = answer(inputs, a, b) else { panic!("{a} and {b} were not refuted") };
        let run =
            |nodes: &str| interpret(&graph(inputs, &nodes.replace("MASK", MASK)), &found.arrays, Precision::Exact);
        assert_ne!(run(a), run(b));
    }
}

#[test]
fn the_prover_alone_is_not_misled_by_infinities_or_by_what_a_mask_hides() {
    const SMALL: &str = "x:2,3 a:2,3 m:2,3:bool";
    for (a, b) in [
        ("t = maximum x -inf; y = exp t", "y = mul x 0"),
        ("t = minimum x inf; n = neg t; y = exp n", "y = mul x 0"),
        ("t = where m x -inf; r = relu t; y = exp r", "r = relu x; e = exp r; y = where m e 0.0"),
        ("t = where m inf 0.0; e = exp t; r = div 1 e; l = log1p r; y = exp l", "y = where m 0.0 2.0"),
        (
            "f = cast m dtype=f32; s = sub f 0.5; t = mul s inf; p = max t axes=[1]; y = exp p",
            "s = sum x axes=[1]; y = mul s 0",
        ),
        ("r = sqrt x; y = where m r x", "r = sqrt x; t = where m r x; y = relu t"),
        (
            "s = abs x; p = add s x; q = div p p; y = where m q 1.0",
            "s = abs x; d = sub s x; e = add d 1; y = where m 1.0 e",
        ),
    ] {
        assert!(!has_proof(SMALL, a, b) && !has_proof(SMALL, b, a), "{a} and {b}");
        assert!(matches!(answer(SMALL, a, b), Equivalence::Refuted(_)), "{a} and {b}");
    }
    assert_proved(&[
        (SMALL, "t = maximum x -inf; y = exp t", "y = exp x"),
        (SMALL, "t = minimum inf x; y = exp t", "y = exp x"),
        (SMALL, "t = where m x -inf; r = relu t; y = exp r", "r = relu x; e = exp r; y = where m e 1.0"),
        (SMALL, "s = where m x -inf; t = where m a -inf; y = maximum s t", "t = maximum a x; y = where m t -inf"),
    ]);
}

#[test]
fn a_proof_that_evaluation_contradicts_is_not_reported() {
    // Over the reals they differ only where they are undefined.
    let [a, b] = [0, 5].map(|fill| format!("l = log x; n = ne l l; y = where n {fill}.0 l"));
    assert!(has_proof(MATRICES, &a, &b));
    assert!(matches!(answer(MATRICES, &a, &b), Equivalence::Refuted(_)));

    let (a, b) = ("s = mul x 0.1; t = mul s 10; y = eq t x", "y = eq x x");
    assert!(has_proof(MATRICES, a, b));
    assert!(matches!(answer(MATRICES, a, b), Equivalence::Undecided(cause) if cause.contains("rounding")));
}

#[test]
fn a_cast_to_8_bits_is_no_identity() {
    assert!(!has_proof(MATRICES, "n = cast x dtype=f8e4m3; y = cast n dtype=f32", "y = mul x 1"));
}

#[test]
fn rounding_refutes_nothing() {
    let sine = "s = add x a; t = sin s";
    let expanded = "sx = sin x; cx = cos x; sa = sin a; ca = cos a; p = mul sx ca; q = mul cx sa; u = add p q";
    let found = answer(MATRICES, &format!("{sine}; {expanded}; y = sub t u"), "y = mul x 0");
    assert!(matches!(found, Equivalence::Undecided(_)), "{found:?}");
}

#[test]
fn graphs_that_cannot_be_compared_are_an_error() {
    let error = |inputs, nodes| equivalence(&graph("x:4", "y = exp x"), &graph(inputs, nodes), 0).unwrap_err().cause;
    assert!(error("z:4", "y = exp z").contains("only the first graph has an input called \"x\""));
    assert!(error("x:4:f16", "y = exp x").contains("input \"x\" is f32[4] in the first graph, and f16[4]"));
    assert!(error("x:4", "y = sum x").contains("output 1 is f32[4] in the first graph, and f32[]"));
}

#[test]
fn every_workload_and_a_deep_network_equal_themselves() {
    let layer = |n: usize| {
        let m = n + 1;
        format!(
            "n{n} = rms_norm x{n}; p{n} = matmul n{n} a; s{n} = softmax p{n}; q{n} = matmul s{n} n{n}; x{m} = add x{n} q{n}"
        )
    };
    let deep = graph("x0:16,16 a:16,16", &(0..300).map(layer).collect::<Vec<_>>().join("; "));
    for graph in workloads().iter().chain([&deep]) {
        assert_eq!(proves_equal(graph, graph, Prover::WithZ3), Ok(true), "{}", graph.name);
    }
}

/// The graph with one operand replaced by another, if that leaves it valid.
fn mutated(original: &Graph, rng: &mut fastrand::Rng) -> Option<Graph> {
    let mut graph = Graph::new("mutated");
    for value in original.values() {
        let Some(node) = original.nodes().iter().find(|node| original.value(node.value) == value) else {
            graph.add_input(value.clone(), false, None).ok()?;
            continue;
        };
        let mut operands = node.operands.clone();
        if !operands.is_empty() && rng.usize(..original.nodes().len()) < 2 {
            let (at, other) = (rng.usize(..operands.len()), graph.find(&rng.choice(graph.values())?.name)?);
            if rng.bool() { operands.reverse() } else { operands[at] = Operand::Value(other) }
        }
        graph.add_node(&value.name, node.op.clone(), &operands).ok()?;
    }
    original.outputs().iter().try_for_each(|&output| graph.add_output(output)).ok()?;
    (graph.nodes() != original.nodes()).then_some(graph)
}

#[test]
fn what_is_proved_of_random_graphs_is_true() {
    let (mut rng, mut proved, mut refuted) = (fastrand::Rng::with_seed(1), 0, 0);
    for case in (0..200).map(Case::random) {
        assert!(matches!(equivalence(&case.graph, &case.graph, 0), Ok(Equivalence::Proved)), "{}", case.graph.name);
        let Some(other) = (0..10).find_map(|_| mutated(&case.graph, &mut rng)) else { continue };
        match equivalence(&case.graph, &other, 0) {
            Ok(Equivalence::Proved) => {
                let [a, b] =
                    [&case.graph, &other].map(|graph| interpret(graph, &case.inputs, Precision::Exact).unwrap());
                let is_defined = b.iter().all(|array| array.values().all(|value| !value.to_f64().is_nan()));
                assert!(!is_defined || a.iter().zip(&b).all(|(a, b)| errors(a, b).whole < 1e-5), "{}", other.to_json());
                proved += 1;
            }
            Ok(Equivalence::Refuted(_)) => refuted += 1,
            _ => {}
        }
    }
    assert!(proved > 20 && refuted > 40, "{proved} proved, {refuted} refuted");
}
