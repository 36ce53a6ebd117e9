//! Weights that are packed into integers, or have 8 bits, are unpacked in registers on their way to the product.

use crate::algebra::graph;
use crate::bounded::{case, check_samples, settings};
use crate::windows::{planned, with_slow_plans};
use serde_json::{Value, json};
use std::sync::Arc;
use superopt_ir::Numerics;
use superopt_ir::dtype::DType;
use superopt_ir::family::{Engine, Schedule};
use superopt_ir::recipe::Recipe;
use superopt_ir::target::Arch;
use superopt_search::{Builtin, Search, Settings};

/// Fields of so many bits along the contracted axis, with a zero point and a scale for each 64 of them.
fn packed(rows: u64, [width, depth]: [u64; 2], (word, word_bits): (&str, u64), bits: u64) -> Value {
    let fields = word_bits / bits;
    let lines = format!(
        "at iota {{'size': {fields}, 'dtype': '{word}'}}\n shifts mul at {bits}\n moved shr q shifts\n codes and moved {}
        groups reshape codes {{'shape': [{width}, -1, 64]}}\n levels cast groups {{'dtype': 'bf16'}}\n centred sub levels 2
        scaled mul centred s\n w reshape scaled {{'shape': [{width}, -1]}}\n y linear x w",
        (1 << bits) - 1
    );
    let inputs: [(_, &[u64], _); 3] = [
        ("q", &[width, depth / fields, 1], word),
        ("s", &[width, depth / 64, 1], "bf16"),
        ("x", &[rows, depth], "bf16"),
    ];
    let mut file = graph(&inputs, &lines);
    let low = if word == "u8" { 0 } else { -(1i64 << (word_bits - 1)) };
    file["inputs"][0]["sample"] = json!({"low": low, "high": low + (1 << word_bits)});
    file
}

#[test]
fn each_field_has_a_product_of_its_own_that_is_right_and_proved() {
    let mut settings = settings();
    Arc::make_mut(&mut settings.method).disabled.push(Builtin::SLOW_PLANS);
    for (rows, word, bits) in [(1, ("u8", 8), 4), (9, ("u8", 8), 2), (16, ("i32", 32), 4), (3, ("i32", 32), 8)] {
        check_samples(&case(packed(rows, [24, 256], word, bits)), &settings, 3, |own| own.derivation.uses_laws());
    }
}

#[test]
fn a_computed_matrix_meets_a_vector_on_tensor_cores() {
    let has_vector = |recipe: &Recipe| {
        let schedules = recipe.instances.iter().flat_map(|own| own.mapping.schedules.iter().flatten());
        schedules.flat_map(|own| &own.dots).any(|dot| dot.column_axis().is_none())
    };
    let inputs: [(_, &[u64], _); 2] = [("s", &[3, 21, 72], "f16"), ("v", &[3, 72, 1], "f16")];
    let streamed = graph(&inputs, "p softmax s\n y matmul p v");
    for (file, arch) in [(packed(1, [40, 256], ("u8", 8), 4), Arch::Sm90a), (streamed, Arch::Sm80)] {
        check_samples(&case(file), &with_slow_plans(arch), 12, has_vector);
    }
}

#[test]
fn fields_may_pair_with_the_other_operand_in_any_fixed_order() {
    let lines = "at iota {'size': 4, 'dtype': 'i32'}\n shifts mul at 8\n moved shr q shifts\n codes and moved 15
        levels cast codes {'dtype': 'bf16'}\n w reshape levels {'shape': [24, 256]}
        digits reshape x {'shape': [9, 8, 2, 8, 2]}\n turned transpose digits {'perm': [0, 1, 3, 4, 2]}
        paired reshape turned {'shape': [9, 256]}\n y linear paired w";
    let file = graph(&[("q", &[24, 64, 1], "i32"), ("x", &[9, 256], "bf16")], lines);
    let has_copy = |own: &Recipe| own.program.tensors.iter().any(|tensor| tensor.name == "x.dealt");
    check_samples(&case(file), &with_slow_plans(Arch::Sm90a), 3, has_copy);
}

#[test]
fn large_weights_are_never_stored_unpacked() {
    for rows in [1, 16] {
        let outcome = planned(&packed(rows, [8192, 4096], ("u8", 8), 4));
        assert!(outcome.plan.workspace_bytes < 8192 * 4096 / 8 && outcome.predicted_us < 3.0 * outcome.floor_us);
    }
}

#[test]
fn a_product_of_8_bit_floats_runs_on_tensor_cores_and_loses_nothing() {
    let file = graph(
        &[("a", &[40, 96], "f8e4m3"), ("b", &[96, 24], "f8e5m2")],
        "w cast b {'dtype': 'f32'}
        v cast a {'dtype': 'f32'}\n y matmul v w",
    );
    check_samples(&case(file), &settings(), 3, |recipe| has_dot(recipe, Engine::Mma, DType::Bf16));
}

#[test]
fn a_short_product_of_widened_operands_runs_in_16_bits() {
    let of_depth = |depth| case(of_bytes([40, 24, depth], ["bf16", "f32", "f32"]));
    check_samples(&of_depth(96), &settings(), 2, |recipe| has_dot(recipe, Engine::Mma, DType::Bf16));
    for (long, dtype) in
        [(of_depth(4096), DType::Bf16), (case(of_bytes([40, 24, 1024], ["f16", "f32", "f32"])), DType::F16)]
    {
        let outcome = superopt_search::optimize(&long.graph, &settings(), None).unwrap();
        assert!(!has_dot(&outcome.recipe, Engine::Mma, dtype));
    }
}

#[test]
fn short_rows_take_narrow_swizzles_either_way_round() {
    for width in [32, 48] {
        let inputs = [("x", &[70, width][..], "bf16"), ("k", &[64, width], "bf16")];
        let case = case(graph(&inputs, "s linear x k\n t tanh s\n y matmul t k"));
        let is_narrow = |own: &Schedule<u64>| {
            own.engine == Engine::Wgmma
                && own
                    .dots
                    .iter()
                    .any(|dot| dot.columns.extent == width && !own.tiling(dot.columns).tile().is_multiple_of(64))
        };
        check_samples(&case, &with_slow_plans(Arch::Sm90a), 2, |recipe| {
            recipe.instances.iter().flat_map(|own| own.mapping.schedules.iter().flatten()).any(is_narrow)
        });
    }
}

fn has_dot(recipe: &Recipe, engine: Engine, dtype: DType) -> bool {
    let schedules = recipe.instances.iter().flat_map(|own| own.mapping.schedules.iter().flatten());
    schedules.filter(|own| own.engine == engine).flat_map(|own| &own.dots).any(|dot| dot.dtype == dtype)
}

/// The product of two matrices of bytes, which are first widened to `wide`.
fn of_bytes([rows, columns, depth]: [u64; 3], [byte, wide, result]: [&str; 3]) -> Value {
    let lines = format!(
        "v cast a {{'dtype': '{wide}'}}\n w cast b {{'dtype': '{wide}'}}\n p linear v w\n y cast p {{'dtype': '{result}'}}"
    );
    let mut file = graph(&[("a", &[rows, depth], byte), ("b", &[columns, depth], byte)], &lines);
    for at in (0..2).filter(|_| wide == "i32") {
        file["inputs"][at]["sample"] =
            if byte == "u8" { json!({"low": 0, "high": 256}) } else { json!({"low": -128, "high": 128}) };
    }
    file
}

#[test]
fn products_of_bytes_use_their_own_instructions() {
    for (types, dtype, arch, engine) in [
        (["i8", "i32", "i32"], DType::I8, Arch::Sm90a, Engine::Wgmma),
        (["u8", "i32", "i32"], DType::U8, Arch::Sm90a, Engine::Mma),
        (["i8", "i32", "f32"], DType::I8, Arch::Sm80, Engine::Mma),
        (["f8e4m3", "f32", "bf16"], DType::F8e4m3, Arch::Sm90a, Engine::Wgmma),
        (["f8e5m2", "f32", "bf16"], DType::F8e5m2, Arch::Sm90a, Engine::Wgmma),
    ] {
        let file = of_bytes([70, 168, 400], types);
        check_samples(&case(file), &with_slow_plans(arch), 4, |recipe| has_dot(recipe, engine, dtype));
    }
}

#[test]
fn only_a_stable_product_that_is_rounded_to_16_bits_is_summed_coarsely() {
    let is_coarse = |then: &str, numerics| {
        let lines = format!("v cast a {{'dtype': 'f32'}}\n w cast b {{'dtype': 'f32'}}\n p linear v w\n {then}");
        let file = graph(&[("a", &[2048; 2], "f8e4m3"), ("b", &[2048; 2], "f8e4m3")], &lines).to_string();
        let graph = superopt_graph::parse(file.as_bytes(), "graph").unwrap();
        let recipe = Search::new(&graph, &Settings { numerics, ..settings() }, true).finish(None).recipe;
        has_dot(&recipe, Engine::Wgmma, DType::F8e4m3)
    };
    let rounded = "s mul p 3\n r cast s {'dtype': 'bf16'}\n y sin r";
    assert!(is_coarse(rounded, Numerics::Stable) && !is_coarse(rounded, Numerics::Strict));
    for exposed in ["y mul p 3", "s sin p\n y cast s {'dtype': 'f16'}", "s floor p\n y cast s {'dtype': 'bf16'}"] {
        assert!(!is_coarse(exposed, Numerics::Stable), "{exposed}");
    }
}

#[test]
fn products_of_integers_and_of_8_bit_floats_may_share_a_pass() {
    let inputs: [(_, &[u64], _); 4] =
        [("a", &[64, 512], "i8"), ("b", &[32, 512], "i8"), ("c", &[64, 512], "f8e4m3"), ("d", &[32, 512], "f8e4m3")];
    let lines = "ai cast a {'dtype': 'i32'}\n bi cast b {'dtype': 'i32'}\n p linear ai bi\n pf cast p {'dtype': 'f32'}
        cf cast c {'dtype': 'f32'}\n df cast d {'dtype': 'f32'}\n q linear cf df\n af cast a {'dtype': 'f32'}
        m mul af cf\n r sum m {'axes': [1], 'keepdims': true}\n s mul pf q\n t add s r\n y cast t {'dtype': 'bf16'}";
    let case = case(graph(&inputs, lines));
    let search_settings = with_slow_plans(Arch::Sm90a);
    let search = Search::new(&case.graph, &search_settings, false);
    for recipe in (0..300).map(|seed| search.sample(&mut fastrand::Rng::with_seed(seed))) {
        let is_mixed = |own: &Schedule<u64>| {
            own.dots.iter().any(|dot| dot.dtype == DType::I8) && own.dots.iter().any(|dot| dot.dtype.is_f8())
        };
        assert!(!recipe.instances.iter().flat_map(|own| own.mapping.schedules.iter().flatten()).any(is_mixed));
    }
    check_samples(&case, &search_settings, 4, |own| own.instances.len() == 1);
}

#[test]
fn a_product_beside_packed_weights_keeps_an_operand_whose_index_is_computed() {
    let inputs: [(_, &[u64], _); 4] =
        [("q", &[24, 64, 1], "u8"), ("x", &[9, 128], "bf16"), ("u", &[9, 128], "bf16"), ("v", &[3, 128, 24], "bf16")];
    let lines = "at iota {'size': 2, 'dtype': 'u8'}\n shifts mul at 4\n moved shr q shifts\n codes and moved 15
        levels cast codes {'dtype': 'bf16'}\n w reshape levels {'shape': [-1, 128]}\n z linear u w
        front slice x {'axis': 1, 'stop': 100}\n padded pad front {'pads': [[0, 0], [0, 28]], 'mode': 'replicate'}
        s sum z {'axes': [1], 'keepdims': true}\n scaled mul padded s\n p matmul scaled v\n y add p z";
    assert_eq!(planned(&graph(&inputs, lines)).search.faults, [""; 0]);
}

#[test]
fn a_scale_for_each_block_leaves_the_inner_sum() {
    let file = |rows: u64, blocks: u64| {
        let (values, scales): (&[u64], &[u64]) = (&[rows, blocks, 128], &[rows, blocks, 1]);
        let side = |side: &str| {
            format!(
                "w{side} cast {side} {{'dtype': 'f32'}}\n m{side} mul w{side} s{side}
                r{side} reshape m{side} {{'shape': [{rows}, -1]}}\n"
            )
        };
        let inputs = [("a", values, "f8e4m3"), ("b", values, "f8e4m3"), ("sa", scales, "f32"), ("sb", scales, "f32")];
        graph(&inputs, &format!("{}{}p linear ra rb\n y cast p {{'dtype': 'bf16'}}", side("a"), side("b")))
    };
    let is_coarse = |recipe: &Recipe| has_dot(recipe, Engine::Wgmma, DType::F8e4m3);
    check_samples(&case(file(72, 3)), &with_slow_plans(Arch::Sm90a), 3, is_coarse);
    let large = planned(&file(2048, 32));
    assert!(is_coarse(&large.recipe) && large.plan.workspace_bytes == 0);
}
