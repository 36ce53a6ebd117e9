//! Convolutions reach tensor cores through rings, and are right and proved there.

use crate::algebra::graph;
use crate::bounded::{case, check_samples, settings};
use rayon::prelude::*;
use serde_json::Value;
use std::sync::Arc;
use superopt_ir::family::Engine;
use superopt_ir::law::Law;
use superopt_ir::recipe::Recipe;
use superopt_ir::target::{Arch, Target};
use superopt_ir::term::Term;
use superopt_ir::tile::RingSource;
use superopt_search::{Builtin, Outcome, Search, Settings};

/// With both tensors and the result channels last, or else channels first.
fn convolution(op: &str, x: &[u64], w: &[u64], attributes: &str, is_last: bool) -> Value {
    let moved =
        |shape: &[u64]| if is_last { [&shape[..1], &shape[2..], &shape[1..2]].concat() } else { shape.to_vec() };
    let back = if is_last {
        Vec::from_iter([0, x.len() - 1].into_iter().chain(1..x.len() - 1))
    } else {
        (0..x.len()).collect()
    };
    let forth = moved(&Vec::from_iter(0..x.len() as u64));
    let lines = format!(
        "a transpose x {{'perm': {back:?}}}\n b transpose w {{'perm': {back:?}}}\n c {op} a b {{{attributes}}}
        r relu c\n y transpose r {{'perm': {forth:?}}}"
    );
    graph(&[("x", &moved(x), "bf16"), ("w", &moved(w), "bf16")], &lines)
}

/// Whether a ring of an instance with this engine holds a window, and one with a border if `is_bordered`.
fn has_window(recipe: &Recipe, engine: Engine, is_bordered: bool) -> bool {
    recipe.instances.iter().any(|own| {
        let schedules = own.mapping.schedules.iter().flatten().filter(|schedule| schedule.engine == engine);
        schedules.flat_map(|schedule| &schedule.rings).flat_map(|ring| &ring.reads).any(|&read| {
            let is_window = RingSource::of(&own.fusion, read).is_some_and(|source| !source.offset.is_affine());
            is_window && (!is_bordered || matches!(own.fusion.terms[read], Term::Map(..)))
        })
    })
}

#[test]
fn windows_in_rings_are_right_and_proved() {
    let cases = [
        (
            convolution("conv2d", &[2, 64, 5, 11], &[24, 64, 3, 2], "'padding': 1", true),
            Arch::Sm90a,
            Engine::Wgmma,
            true,
        ),
        (
            convolution("conv2d", &[2, 16, 9, 7], &[16, 16, 3, 3], "'padding': [2, 0], 'dilation': 2", true),
            Arch::Sm80,
            Engine::Mma,
            true,
        ),
        (
            convolution("conv2d", &[3, 32, 9, 8], &[16, 16, 3, 3], "'padding': 1, 'stride': 2, 'groups': 2", false),
            Arch::Sm90a,
            Engine::Mma,
            false,
        ),
        (
            convolution("conv2d", &[2, 32, 5, 7], &[24, 32, 2, 3], "'padding': 1", true),
            Arch::Sm90a,
            Engine::Wgmma,
            true,
        ),
        (convolution("conv1d", &[2, 48, 9], &[16, 48, 3], "'padding': 1", true), Arch::Sm90a, Engine::Wgmma, true),
        (
            convolution("conv3d", &[1, 64, 3, 4, 6], &[8, 64, 2, 1, 3], "'padding': [1, 0, 1]", true),
            Arch::Sm90a,
            Engine::Wgmma,
            true,
        ),
        (
            convolution("conv_transpose1d", &[2, 64, 13], &[64, 16, 4], "'padding': 1, 'stride': 2", false),
            Arch::Sm90a,
            Engine::Wgmma,
            false,
        ),
    ];
    cases.into_par_iter().for_each(|(file, arch, engine, is_bordered)| {
        check_samples(&case(file), &with_slow_plans(arch), 3, |recipe| has_window(recipe, engine, is_bordered));
    });
}

fn uses(recipe: &Recipe, law: Law) -> bool {
    recipe.derivation.laws().any(|own| *own == law)
}

#[test]
fn few_channels_are_padded_to_a_vector_or_gathered_into_a_matrix() {
    let mut settings = settings();
    Arc::make_mut(&mut settings.method).disabled.push(Builtin::SLOW_PLANS);
    for is_last in [false, true] {
        let small = convolution("conv2d", &[2, 3, 11, 9], &[16, 3, 3, 5], "'padding': 1, 'stride': 2", is_last);
        for law in [Law::Extend(4 * 15), Law::Extend(48)] {
            check_samples(&case(small.clone()), &settings, 2, |recipe| uses(recipe, law.clone()));
        }
        let large = convolution("conv2d", &[32, 3, 200, 200], &[64, 3, 5, 5], "'padding': 2, 'stride': 2", is_last);
        assert!(planned(&large).recipe.derivation.uses_laws());
    }
}

#[test]
fn a_strided_transposed_convolution_is_one_wide_product_and_a_shuffle() {
    let file = convolution("conv_transpose2d", &[16, 64, 64, 64], &[64, 64, 3, 3], "'stride': 2", false);
    let Outcome { recipe, predicted_us, floor_us, .. } = planned(&file);
    assert!(has_window(&recipe, Engine::Wgmma, false) && predicted_us < 5.0 * floor_us, "{predicted_us}");
}

#[test]
fn results_that_no_input_reaches_are_the_bias() {
    let inputs = [("x", &[1, 16, 4, 5][..], "bf16"), ("w", &[16, 4, 2, 3], "bf16"), ("b", &[8], "bf16")];
    let line = "y conv_transpose2d x w b {'stride': [4, 3], 'dilation': [2, 3], 'padding': [1, 4], 'groups': 2}";
    check_samples(&case(graph(&inputs, line)), &with_slow_plans(Arch::Sm90a), 4, |_| true);
}

#[test]
fn a_norm_of_groups_follows_the_layout_of_the_convolution_before_it() {
    let lines = "c conv2d x w\n g reshape c {'shape': [2, 2, 8, 15]}\n y mean g {'axes': [2, 3]}";
    let file = graph(&[("x", &[2, 16, 4, 6], "f16"), ("w", &[16, 16, 2, 2], "f16")], lines);
    check_samples(&case(file), &with_slow_plans(Arch::Sm90a), 4, |recipe| uses(recipe, Law::Turn(15)));
}

fn has_halos(recipe: &Recipe) -> bool {
    recipe.instances.iter().any(|own| own.description.contains("halos"))
}

#[test]
fn windows_that_share_their_loads_are_right_and_proved() {
    let pool = graph(&[("x", &[2, 3, 13, 18], "f16")], "y max_pool2d x {'kernel': 3, 'stride': 2, 'padding': 1}");
    let cases = [
        convolution("conv2d", &[2, 16, 9, 11], &[16, 1, 3, 5], "'padding': [1, 2], 'groups': 16", true),
        convolution("conv2d", &[1, 3, 10, 21], &[6, 1, 3, 3], "'dilation': 2, 'groups': 3", false),
        convolution("conv1d", &[2, 2, 70], &[3, 2, 4], "'padding': 3", false),
        pool,
    ];
    cases.into_par_iter().for_each(|file| check_samples(&case(file), &settings(), 6, has_halos));
}

#[test]
fn a_depthwise_window_is_not_loaded_again_for_each_tap() {
    let outcome =
        planned(&convolution("conv2d", &[32, 256, 30, 30], &[256, 1, 5, 5], "'padding': 2, 'groups': 256", true));
    assert!(has_halos(&outcome.recipe) && outcome.predicted_us < 4.0 * outcome.floor_us, "{}", outcome.predicted_us);
}

pub fn planned(file: &Value) -> Outcome {
    let graph = superopt_graph::parse(file.to_string().as_bytes(), "graph").unwrap();
    Search::new(&graph, &settings(), true).finish(None)
}

#[test]
fn a_padded_input_with_its_channels_last_is_read_where_it_lies() {
    let outcome = planned(&convolution("conv2d", &[32, 128, 30, 30], &[128, 128, 3, 3], "'padding': 1", true));
    assert!(has_window(&outcome.recipe, Engine::Wgmma, true));
    assert_eq!((outcome.plan.launches.len(), outcome.plan.workspace_bytes), (1, 0));
    assert!(outcome.predicted_us < 2.0 * outcome.floor_us, "{}", outcome.predicted_us);
}

#[test]
fn a_classifier_after_a_convolution_reads_its_weights_in_order() {
    let lines = "c conv2d x v {'padding': 1}\n r relu c\n f reshape r {'shape': [256, 4608]}\n y linear f w";
    let inputs = [("x", &[256, 128, 6, 6][..], "f16"), ("v", &[128, 128, 3, 3], "f16"), ("w", &[4096, 4608], "f16")];
    let outcome = planned(&graph(&inputs, lines));
    assert!(has_window(&outcome.recipe, Engine::Wgmma, true));
    assert!(outcome.predicted_us < 2.75 * outcome.floor_us, "{}", outcome.predicted_us);
}

#[test]
fn what_passes_between_two_convolutions_is_stored_once() {
    let lines = "a conv2d x v {'padding': 1}\n r relu a\n y conv2d r w {'padding': 1}";
    let weights: &[u64] = &[128, 128, 3, 3];
    let outcome =
        planned(&graph(&[("x", &[16, 128, 32, 32], "f16"), ("v", weights, "f16"), ("w", weights, "f16")], lines));
    // The copies of the input and of the weights, and the two products.
    assert!(outcome.plan.launches.len() <= 4, "{:?}", outcome.kernels);
}

fn random_convolution(rng: &mut fastrand::Rng) -> Value {
    let (rank, is_transposed, groups) = (rng.usize(1..=3), rng.u8(..4) == 0, [1, 1, 2][rng.usize(..3)]);
    let (from, to) = ([3, 8, 16, 24, 64][rng.usize(..5)], 8 * rng.u64(1..4));
    let mut x = vec![rng.u64(1..4), from * groups];
    let mut w = if is_transposed { vec![from * groups, to] } else { vec![to * groups, from] };
    let [mut stride, mut padding, mut dilation] = [(); 3].map(|()| Vec::new());
    for _ in 0..rank {
        let (taps, gap) = (rng.u64(1..=[5, 3, 2][rank - 1]), [1, 1, 2][rng.usize(..3)]);
        x.push(gap * (taps - 1) + rng.u64(1..[40, 9, 4][rank - 1]));
        w.push(taps);
        stride.push([1, 1, 2, 3][rng.usize(..4)]);
        padding.push(rng.u64(..taps));
        dilation.push(gap);
    }
    let op = format!("conv{}{rank}d", if is_transposed { "_transpose" } else { "" });
    let attributes =
        format!("'stride': {stride:?}, 'padding': {padding:?}, 'dilation': {dilation:?}, 'groups': {groups}");
    convolution(&op, &x, &w, &attributes, rng.bool())
}

/// The search with the plans that pay only at larger sizes.
pub fn with_slow_plans(arch: Arch) -> Settings {
    let mut settings = Settings::new(Target { launch_us: 0.0, multiprocessors: 2, ..Target::typical(arch) });
    Arc::make_mut(&mut settings.method).disabled.push(Builtin::SLOW_PLANS);
    settings
}

#[test]
fn random_convolutions_are_right_and_proved() {
    (0..16).into_par_iter().for_each(|seed| {
        let file = random_convolution(&mut fastrand::Rng::with_seed(seed));
        check_samples(&case(file), &with_slow_plans([Arch::Sm90a, Arch::Sm80][seed as usize % 2]), 3, |_| true);
    });
}

#[test]
fn a_stride_may_be_as_long_as_a_padded_axis() {
    let file =
        convolution("conv3d", &[1, 64, 2, 2, 2], &[8, 64, 2, 1, 2], "'padding': [0, 0, 1], 'stride': [2, 1, 2]", false);
    for arch in [Arch::Sm90a, Arch::Sm80] {
        check_samples(&case(file.clone()), &with_slow_plans(arch), 6, |recipe| recipe.derivation.uses_laws());
    }
}

#[test]
fn a_sum_equals_its_own_maximum_somewhere_in_every_plan() {
    let lines = "p linear a b\n image reshape p {'shape': [1, 1, 12, 9]}
        top max_pool2d image {'kernel': 3, 'stride': 2}\n column reshape top {'shape': [-1, 1, 1]}
        hit eq column p\n number cast hit {'dtype': 'f32'}\n found max number {'axes': [1, 2]}";
    let case = case(graph(&[("a", &[12, 40], "f32"), ("b", &[9, 40], "f32")], lines));
    let settings = with_slow_plans(Arch::Sm90a);
    let search = Search::new(&case.graph, &settings, false);
    let recipes = (0..150).map(|seed| search.sample(&mut fastrand::Rng::with_seed(seed)));
    for plan in recipes.filter_map(|recipe| superopt_codegen::generate::generate(&recipe, &settings.target).ok()) {
        let outputs = superopt_emulator::run(&plan, &case.inputs).unwrap();
        assert!(outputs[0].values().all(|found| found.to_f64() == 1.0));
    }
}

#[test]
fn reads_that_skip_or_run_backwards_are_predicted_near_their_floor() {
    let cases: [(&[u64], _); 3] = [
        (&[8, 24, 96, 96, 96], "y avg_pool3d x {'kernel': 3, 'stride': 2, 'padding': 1}"),
        (&[8, 24, 96, 96, 96], "y max_pool3d x {'kernel': 3, 'stride': 2, 'padding': 1, 'dilation': 3}"),
        (&[8192, 8192], "j iota {'size': 8192}\n back sub 8191 j\n y gather x back {'axis': 1}"),
    ];
    for (shape, line) in cases {
        let graph =
            superopt_graph::parse(graph(&[("x", shape, "bf16")], line).to_string().as_bytes(), "graph").unwrap();
        let Outcome { predicted_us, floor_us, .. } = Search::new(&graph, &settings(), true).finish(None);
        assert!(predicted_us < 2.5 * floor_us, "{line}: {predicted_us} against {floor_us}");
    }
}
