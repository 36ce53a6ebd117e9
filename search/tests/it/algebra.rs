//! Programs whose plain spelling wastes work get a variant that does not, and its kernels are right and proved.

use crate::bounded::{case, check_samples, input, settings};
use serde_json::{Value, json};
use std::sync::Arc;
use superopt_graph::{Precision, evaluate, lower, parse};
use superopt_ir::derivation::{Context, Reason, Step};
use superopt_ir::law::{Join, Law};
use superopt_ir::program::Program;
use superopt_ir::rule::parse_rules;
use superopt_ir::{Numerics, normalise};
use superopt_rewrite::{Variant, Work, builtin_rules, variants, variants_until};
use superopt_search::{Builtin, Search};

/// A graph from lines of `name op operand.. {attributes}`. The last is the output.
pub fn graph(inputs: &[(&str, &[u64], &str)], lines: &str) -> Value {
    let node = |line: &str| {
        let (words, attributes) = line.split_at(line.find('{').unwrap_or(line.len()));
        let (words, mut node) = (Vec::from_iter(words.split_whitespace()), json!({}));
        if !attributes.is_empty() {
            node = serde_json::from_str(&attributes.replace('\'', "\"")).unwrap();
        }
        let operand = |word: &&str| serde_json::from_str(word).unwrap_or_else(|_| json!(word));
        (node["name"], node["op"], node["inputs"]) =
            (json!(words[0]), json!(words[1]), words[2..].iter().map(operand).collect());
        node
    };
    let nodes = Vec::from_iter(lines.lines().map(str::trim).filter(|line| !line.is_empty()).map(node));
    let inputs = Value::from_iter(inputs.iter().map(|&(name, shape, dtype)| input(name, shape, dtype)));
    json!({"inputs": inputs, "outputs": [nodes[nodes.len() - 1]["name"]], "nodes": nodes})
}

fn program(file: &Value) -> Program {
    normalise(&lower(&parse(file.to_string().as_bytes(), "graph").unwrap(), Numerics::Stable))
}

fn restructured(program: &Program) -> Option<Variant> {
    variants(program, &builtin_rules(), Numerics::Stable).into_iter().find(|variant| variant.label == "restructured")
}

/// At the large size, the work shrinks `times` times and the planner takes that form. At the small one, it is right.
fn check(file: impl Fn(u64) -> Value, [small, large]: [u64; 2], times: f64) {
    let written = program(&file(large));
    let variant = restructured(&written).expect("a restructured variant");
    let [before, after] = [&written, &variant.program].map(Work::of).map(|work| work.products + work.pointwise);
    assert!(after * times <= before, "{before} to {after}:\n{}", variant.program);
    superopt_verify::replay(&written, &variant.program, &variant.derivation, &builtin_rules()).unwrap();

    let (case, written) = (case(file(small)), program(&file(small)));
    let variant = restructured(&written).expect("a restructured variant at the small size");
    case.check(&evaluate(&variant.program, &case.inputs, Precision::Exact)).unwrap();
    let mut settings = settings();
    let graph = parse(file(large).to_string().as_bytes(), "graph").unwrap();
    assert!(Search::new(&graph, &settings, true).finish(None).recipe.derivation.uses_laws());
    // At the small size, the laws may save less than their launches cost.
    Arc::make_mut(&mut settings.method).disabled.push(Builtin::SLOW_PLANS);
    settings.target.launch_us = 0.0;
    check_samples(&case, &settings, 1, |recipe| recipe.derivation.uses_laws());
}

/// The lines that make `i` a column and `j` a row of positions.
fn positions(length: u64) -> String {
    format!("j iota {{'size': {length}}}\n i reshape j {{'shape': [-1, 1]}}\n")
}

fn masked_products(length: u64, dtype: &str, scores: &str) -> Value {
    let rows: &[u64] = &[2, length, 16];
    let inputs = [("q", rows, dtype), ("k", rows, dtype), ("v", rows, dtype), ("rate", &[2, length], "f32")];
    graph(&inputs, &format!("{}kt transpose k\n s matmul q kt\n{scores}\n y matmul p v", positions(length)))
}

#[test]
fn a_causal_product_of_products_carries_a_state() {
    check(|n| masked_products(n, "bf16", "m le j i\n p where m s 0"), [512, 8192], 20.0);
}

#[test]
fn so_does_one_that_looks_ahead_through_a_mask_that_multiplies() {
    check(|n| masked_products(n, "f32", "m gt j i\n p mul m s"), [256, 8192], 20.0);
}

#[test]
fn a_decay_for_each_token_is_carried_without_overflow() {
    let scores = "
        r abs rate\n g cumsum r\n gi reshape g {'shape': [2, -1, 1]}\n gj reshape g {'shape': [2, 1, -1]}
        gap sub gj gi\n m le j i\n e where m gap -inf\n decay exp e\n wide mul s decay\n p cast wide {'dtype': 'bf16'}";
    check(|n| masked_products(n, "bf16", scores), [512, 8192], 20.0);
}

#[test]
fn a_mask_that_was_made_from_a_triangle_of_ones_is_seen_through() {
    let scores = "m le j i\n ones where m 1.0 0.0\n later eq ones 0\n p where later 0 s";
    check(|n| masked_products(n, "bf16", scores), [512, 8192], 20.0);
}

#[test]
fn a_constant_decay_is_carried() {
    let scores = "gap sub i j\n power pow 0.75 gap\n m ge gap 0\n decay where m power 0\n wide mul s decay
        p cast wide {'dtype': 'bf16'}";
    check(|n| masked_products(n, "bf16", scores), [512, 8192], 20.0);
}

#[test]
fn a_value_with_two_readers_goes_if_both_can_do_without_it() {
    let file = |n: u64| {
        let lines = "a abs q\n b abs k\n bt transpose b\n s matmul a bt\n m le j i\n p where m s 0\n top matmul p v
            bottom sum p {'axes': [-1], 'keepdims': true}\n y div top bottom";
        let rows = [n, 16];
        graph(&["q", "k", "v"].map(|name| (name, &rows[..], "bf16")), &(positions(n) + lines))
    };
    check(file, [512, 32768], 20.0);
}

#[test]
fn a_product_with_a_triangle_of_ones_is_a_scan() {
    let lines = "m le i j\n ones cast m {'dtype': 'f32'}\n y matmul x ones";
    check(|n| graph(&[("x", &[24, n], "f32")], &(positions(n) + lines)), [200, 4096], 100.0);
}

#[test]
fn kronecker_factors_are_applied_one_by_one() {
    let file = |n: u64| {
        let lines = format!(
            "w4 einsum a b {{'equation': 'ij,kl->ikjl'}}\n w reshape w4 {{'shape': [{}, -1]}}\n y linear x w",
            n * n
        );
        graph(&[("x", &[32, n * n], "bf16"), ("a", &[n, n], "bf16"), ("b", &[n, n], "bf16")], &lines)
    };
    check(file, [16, 64], 20.0);
    check_samples(&case(file(16)), &settings(), 3, |recipe| {
        recipe.derivation.uses_laws() && recipe.instances.len() == 1
    });
}

#[test]
fn a_product_with_a_one_hot_matrix_is_a_gather() {
    let file = |n: u64| {
        let lines = "chosen eq source j\n hot cast chosen {'dtype': 'f16'}\n rows matmul hot x\n y matmul rows w";
        let mut file = graph(
            &[("source", &[n, 1], "i64"), ("x", &[n, 32], "f16"), ("w", &[32, 16], "f16")],
            &(positions(n) + lines),
        );
        file["inputs"][0]["sample"] = json!({"low": -8, "high": n + 8});
        file
    };
    check(file, [128, 8192], 300.0);
}

#[test]
fn a_diagonal_and_a_low_rank_matrix_are_never_formed() {
    let file = |n: u64| {
        let lines = "on eq i j\n diagonal where on d 0\n low matmul u v\n w add diagonal low\n y matmul x w";
        let inputs: [(_, &[u64], _); 4] =
            [("x", &[16, n], "bf16"), ("d", &[n], "bf16"), ("u", &[n, 8], "bf16"), ("v", &[8, n], "bf16")];
        graph(&inputs, &(positions(n) + lines))
    };
    check(file, [256, 4096], 50.0);
}

#[test]
fn only_the_needed_part_of_a_chain_is_computed() {
    let lines = "h matmul x a\n r relu h\n z matmul r b\n y slice z {'axis': 1, 'start': -1}";
    check(
        |n| graph(&[("x", &[8, n, 32], "bf16"), ("a", &[32, 64], "bf16"), ("b", &[64, 32], "bf16")], lines),
        [64, 1024],
        500.0,
    );
}

#[test]
fn the_norm_of_a_gram_matrix_comes_from_the_smaller_one() {
    let lines = "xt transpose x\n gram matmul x xt\n squares mul gram gram\n y mean squares";
    check(|n| graph(&[("x", &[n, 16], "f16")], lines), [256, 8192], 100.0);
}

#[test]
fn what_wastes_nothing_is_left_alone() {
    for name in ["prefill/causal_attention", "prefill/gemm_norm_gemm"] {
        let graph = superopt_graph::load(format!("../bench/workloads/{name}.json").as_ref()).unwrap();
        assert!(restructured(&normalise(&lower(&graph, Numerics::Stable))).is_none(), "{name}");
    }
    let wasteful = program(&masked_products(4096, "bf16", "m le j i\n p where m s 0"));
    assert!(variants(&wasteful, &builtin_rules(), Numerics::Strict).iter().all(|own| !own.derivation.uses_laws()));
}

/// Whether a law applies to the last definition, once all that it reads is put in.
fn applies(file: &Value, law: Law) -> bool {
    let program = program(file);
    let (last, earlier) = program.definitions.split_last().unwrap();
    let inlined = earlier.iter().rev().filter(|own| program.terms.as_scan(own.body).is_none());
    let laws = inlined.map(|definition| Law::Inline(definition.tensor)).chain([law]);
    let steps = Vec::from_iter(laws.map(|law| Step { path: Vec::new(), by: Reason::Law(law) }));
    Context::new(&program).follow(last.body, &steps, &[]).is_ok()
}

#[test]
fn a_law_refuses_what_its_premises_do_not_cover() {
    let scores = |lines: &str| masked_products(64, "f32", lines);
    let causal = scores("m le j i\n p where m s 0");
    assert!(applies(&causal, Law::Chunk(16)) && applies(&causal, Law::Split(16)));
    for law in [Law::Chunk(0), Law::Chunk(24), Law::Chunk(64), Law::Split(0), Law::Split(24), Law::Pick] {
        assert!(!applies(&causal, law.clone()), "{law}");
    }
    let decayed = |gap: &str| format!("m le j i\n {gap}\n e exp gap\n t mul s e\n p where m t 0");
    assert!(applies(&scores(&decayed("gap sub j i")), Law::Chunk(16)));
    for lines in [
        "m le j i\n p where m s 1",
        "m le j i\n t relu s\n p where m t 0",
        "far add i 2\n m le j far\n p where m s 0",
        "near sub i 9\n a le j i\n b gt j near\n m and a b\n p where m s 0",
        &decayed("gap add i j"),
        &decayed("a sin i\n b cos j\n gap sub a b"),
        &decayed("d sub i j\n a sin j\n gap mul a d"),
    ] {
        assert!(!applies(&scores(lines), Law::Chunk(16)), "{lines}");
    }

    // The factors are q, k and v, and the mask guards the first two.
    let order =
        |joins: &[[usize; 2]]| Law::Order(joins.iter().map(|&operands| Join { operands, is_product: false }).collect());
    assert!(applies(&causal, order(&[[0, 1], [4, 3], [5, 2]])));
    for joins in
        [&[[0, 1], [4, 2]][..], &[[0, 3], [4, 1], [5, 2]], &[[0, 1], [4, 3], [5, 2], [6, 2]], &[[0, 1], [3, 4], [5, 2]]]
    {
        assert!(!applies(&causal, order(joins)), "{joins:?}");
    }
}

#[test]
fn the_mean_of_a_biased_product_is_a_product_of_means() {
    let file = |n: u64| {
        let lines = "p linear x w b\n q sub p c\n r mul q 0.5\n y mean r {'axes': [1]}";
        graph(&[("x", &[n, n], "bf16"), ("w", &[n, n], "bf16"), ("b", &[n], "bf16"), ("c", &[n], "bf16")], lines)
    };
    check(file, [256, 4096], 100.0);
}

#[test]
fn so_is_that_of_a_convolution_over_its_positions() {
    let file = |n: u64| {
        let inputs: [(_, &[u64], _); 3] =
            [("x", &[2, 4, n, n], "bf16"), ("w", &[256, 4, 3, 3], "bf16"), ("b", &[256], "bf16")];
        graph(&inputs, "c conv2d x w b\n y mean c {'axes': [2, 3]}")
    };
    check(file, [12, 512], 20.0);
}

#[test]
fn terms_that_recur_are_each_restructured() {
    let square: &[u64] = &[1024, 1024];
    let inputs = [("x", square, "bf16"), ("v", square, "bf16"), ("w", square, "bf16"), ("b", &[1024], "bf16")];
    let lines = "p linear x v b\n q linear x w b\n s mean p {'axes': [1]}\n t mean q {'axes': [1]}\n y maximum s t";
    let variant = restructured(&program(&graph(&inputs, lines))).unwrap();
    assert_eq!(variant.derivation.laws().filter(|&law| *law == Law::Spread).count(), 2);
}

#[test]
fn laws_that_run_out_of_time_cost_no_other_variant() {
    let inputs: [(_, &[u64], _); 3] =
        [("x", &[2, 16, 256, 256], "bf16"), ("w", &[256, 16, 3, 3], "bf16"), ("b", &[256], "bf16")];
    let written = program(&graph(&inputs, "c conv2d x w b\n y mean c {'axes': [2, 3]}"));
    for is_late in [false, true] {
        let all = variants_until(&written, &builtin_rules(), Numerics::Stable, [&|| false, &|| is_late]);
        let has = |label: &str| all.iter().any(|own| own.label == label);
        assert_eq!((has("restructured"), has("as written, laid out")), (!is_late, true));
    }
}

#[test]
fn a_sum_stays_outside_a_difference_that_may_cancel_and_a_product_that_others_read() {
    let square: &[u64] = &[1024, 1024];
    let inputs = [("x", square, "bf16"), ("w", square, "bf16"), ("t", square, "bf16"), ("b", &[1024], "bf16")];
    for lines in [
        "p linear x w\n q sub p t\n y mean q {'axes': [1]}",
        "p linear x w b\n m mean p {'axes': [1], 'keepdims': true}\n y sub p m",
    ] {
        let variant = restructured(&program(&graph(&inputs, lines)));
        assert!(variant.is_none_or(|own| own.derivation.laws().all(|law| *law != Law::Spread)), "{lines}");
    }
    let wide = inputs.map(|(name, shape, _)| (name, shape, "f32"));
    assert!(restructured(&program(&graph(&wide, "p linear x w b\n y mean p {'axes': [1]}"))).is_none());
}

#[test]
fn a_rule_can_name_laws_that_the_search_would_not_choose() {
    let inputs: [(_, &[u64], _); 3] = [("q", &[24, 16], "bf16"), ("k", &[24, 16], "bf16"), ("v", &[24, 16], "bf16")];
    let lines = "s linear q k\n j iota {'size': 24}\n i reshape j {'shape': [24, 1]}\n seen le j i
        p where seen s 0\n y matmul p v";
    let text = "stable in-threes: sum(j, fit(T, a) * fit(T, b)) then inline, inline, chunk(3), order
        strict in-halves: sum(j, a * b) => sum(j, b * a) then deal(2)";
    let mut settings = settings();
    settings.rules.extend(parse_rules(text, &[]).unwrap());
    Arc::make_mut(&mut settings.method).disabled.push(Builtin::SLOW_PLANS);
    for law in [Law::Chunk(3), Law::Deal(2)] {
        check_samples(&case(graph(&inputs, lines)), &settings, 2, |own| own.derivation.laws().any(|used| *used == law));
    }
}

#[test]
fn a_rule_that_names_a_law_wrongly_says_why() {
    for (rule, cause) in [
        ("strict r: sum(i, a) then order", "must be `stable`"),
        ("stable r: sum(i, a) then chunks(4)", "chunk"),
        ("stable r: sum(i, a) then split(0)", "a whole number"),
        ("stable r: sum(i, a) then split", "expected `(`"),
        ("stable r: sum(i, a) then", "expected a law"),
        ("stable r: sum(i, a)", "expected `=>`"),
    ] {
        let error = parse_rules(rule, &[]).unwrap_err().to_string();
        assert!(error.contains(cause), "{rule}: {error}");
    }
    assert_eq!(parse_rules("strict r: then * a => a * then", &[]).unwrap()[0].moves, []);
}
