//! Rows that data picks come through rings, and are right and proved there.

use crate::algebra::graph;
use crate::bounded::{case, check_samples, settings};
use crate::windows::{planned, with_slow_plans};
use rayon::prelude::*;
use serde_json::{Value, json};
use superopt_ir::family::Engine;
use superopt_ir::masks::limits;
use superopt_ir::passes::reductions;
use superopt_ir::recipe::{Instance, Recipe};
use superopt_ir::target::{Arch, Target};
use superopt_search::{Search, Settings};

fn picks_rows(recipe: &Recipe, engine: Engine) -> bool {
    let mut schedules = recipe.instances.iter().flat_map(|own| own.mapping.schedules.iter().flatten());
    schedules.any(|schedule| schedule.engine == engine && schedule.picks_rows())
}

/// Its first input is an index into so many rows. Some of its values lie outside them.
fn indexed(rows: i64, inputs: &[(&str, &[u64], &str)], lines: &str) -> Value {
    let mut file = graph(inputs, lines);
    file["inputs"][0]["sample"] = json!({"low": -rows - 2, "high": rows + 2});
    file
}

fn tokens(count: u64, [width, depth]: [u64; 2]) -> Value {
    let inputs: [(_, &[u64], _); 3] =
        [("at", &[count], "i64"), ("x", &[count + 7, depth], "bf16"), ("w", &[width, depth], "bf16")];
    indexed(count as i64 + 7, &inputs, "rows gather x at {'axis': 0}\n y linear rows w")
}

fn experts() -> Value {
    let inputs: [(_, &[u64], _); 3] = [("at", &[3], "i32"), ("x", &[3, 40, 72], "f16"), ("w", &[5, 72, 64], "f16")];
    indexed(5, &inputs, "chosen gather w at {'axis': 0}\n y matmul x chosen")
}

fn pages(batch: u64, pages: u64) -> Value {
    let pool: &[u64] = &[batch * pages, 8, 64];
    let inputs: [(_, &[u64], _); 4] = [
        ("table", &[batch, pages], "i32"),
        ("q", &[batch, 1, 4, 64], "bf16"),
        ("keys", pool, "bf16"),
        ("values", pool, "bf16"),
    ];
    let lines = format!(
        "a gather keys table {{'axis': 0}}\n k reshape a {{'shape': [{batch}, 1, -1, 64]}}
        b gather values table {{'axis': 0}}\n v reshape b {{'shape': [{batch}, 1, -1, 64]}}\n y attention q k v"
    );
    indexed((batch * pages) as i64, &inputs, &lines)
}

#[test]
fn picked_rows_are_right_and_proved() {
    let engines = [(Arch::Sm90a, Engine::Wgmma), (Arch::Sm90a, Engine::Mma), (Arch::Sm80, Engine::Mma)];
    let files = [tokens(90, [24, 136]), experts(), pages(2, 11)];
    files.into_par_iter().for_each(|file| {
        for (arch, engine) in engines {
            let mut settings = with_slow_plans(arch);
            settings.target.multiprocessors = 2;
            check_samples(&case(file.clone()), &settings, 1, |recipe| picks_rows(recipe, engine));
        }
    });
}

#[test]
fn products_beyond_a_count_run_no_loop() {
    let inputs: [(_, &[u64], _); 4] =
        [("at", &[6], "i32"), ("n", &[1], "i32"), ("x", &[6, 16, 256], "f16"), ("w", &[5, 16, 256], "f16")];
    let lines =
        "t iota {'size': 6}\n own reshape t {'shape': [6, 1, 1]}\n used lt own n\n chosen gather w at {'axis': 0}
        kept where used chosen 0\n y einsum x kept {'equation': 'tmk,tnk->tmn'}";
    let mut file = indexed(5, &inputs, lines);
    file["inputs"][1]["sample"] = json!({"low": 2, "high": 5});
    let is_limited = |own: &Instance| {
        let all = reductions(&own.fusion, &own.fusion.pieces[0].stores, |_, _| true);
        all.iter().any(|sum| !limits(&own.fusion.terms, &[*sum]).is_empty())
    };
    let is_wanted = |recipe: &Recipe| picks_rows(recipe, Engine::Mma) && recipe.instances.iter().any(is_limited);
    check_samples(&case(file), &with_slow_plans(Arch::Sm90a), 3, is_wanted);
}

#[test]
fn many_picked_rows_are_never_stored() {
    for file in [tokens(8192, [512, 2048]), pages(256, 256)] {
        let outcome = planned(&file);
        assert!(Engine::of(settings().target.arch).into_iter().any(|engine| picks_rows(&outcome.recipe, engine)));
        assert!(outcome.plan.workspace_bytes < 1 << 24, "{}", outcome.plan.workspace_bytes);
    }
}

/// Attention within documents, each of which is the tokens with one number.
fn within_documents(length: u64, order: &str, [more, mask]: [&str; 2]) -> Value {
    let lines = format!(
        "own reshape e {{'shape': [-1, 1]}}\n same eq own d\n {more}
        s linear q k\n masked where {mask} s -inf\n p softmax masked\n y matmul p v"
    );
    let inputs: [(_, &[u64], _); 5] = [
        ("d", &[length], "i32"),
        ("e", &[40], "i32"),
        ("q", &[40, 16], "bf16"),
        ("k", &[length, 16], "bf16"),
        ("v", &[length, 16], "bf16"),
    ];
    let mut file = graph(&inputs, &lines);
    file["inputs"][0]["sample"] = json!({"high": 5, "order": order});
    file["inputs"][1]["sample"] = json!({"low": 1, "high": 4, "order": order});
    file
}

#[test]
fn a_mask_from_data_ends_loops_where_it_first_and_last_holds() {
    let below = "j iota {'size': 520}\n early lt j 400\n both and same early";
    for (order, mask, ends) in
        [("sorted", ["", "same"], 2), ("random", ["", "same"], 2), ("sorted", [below, "both"], 1)]
    {
        let is_narrowed = |recipe: &Recipe| {
            let limits = |own: &Instance| {
                let all = reductions(&own.fusion, &own.fusion.pieces[0].stores, |_, _| true);
                all.iter().map(|sum| limits(&own.fusion.terms, &[*sum]).len()).max().unwrap_or(0)
            };
            recipe.derivation.laws().count() == ends && recipe.instances.iter().any(|own| limits(own) == ends)
        };
        check_samples(&case(within_documents(520, order, mask)), &with_slow_plans(Arch::Sm90a), 4, is_narrowed);
    }
}

#[test]
fn plans_with_bounded_masks_are_always_among_those_to_time() {
    let graph = case(within_documents(520, "sorted", ["", "same"])).graph;
    let settings = Settings::new(Target::typical(Arch::Sm90a));
    let search = Search::new(&graph, &settings, false);
    let sampled = (0..200).map(|seed| search.sample(&mut fastrand::Rng::with_seed(seed)));
    let bounded = Vec::from_iter(sampled.filter(|recipe| recipe.derivation.uses_laws()).map(|recipe| recipe.cuts));
    assert!(bounded.iter().any(|cuts| *cuts != bounded[0]));
}
