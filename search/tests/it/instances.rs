//! Winners, and instances that no search would pick, in the emulator.

use rayon::prelude::*;
use std::path::{Path, PathBuf};
use superopt_codegen::generate::generate;
use superopt_codegen::wrap::Parts;
use superopt_graph::testing::Case;
use superopt_ir::recipe::Recipe;
use superopt_ir::target::{Arch, Target};
use superopt_search::{Search, Settings};

/// What is wrong with the winner and with `samples` other instances, on both targets.
pub fn problems(case: &Case, samples: u64) -> Vec<String> {
    let mut problems = Vec::new();
    for arch in [Arch::Sm90a, Arch::Sm80] {
        // Few multiprocessors, so that small graphs have persistent blocks too.
        let settings = Settings::new(Target { multiprocessors: 4, is_checked: true, ..Target::typical(arch) });
        let mut search = Search::new(&case.graph, &settings, false);
        let mut recipes: Vec<Recipe> =
            (0..samples).map(|seed| search.sample(&mut fastrand::Rng::with_seed(seed))).collect();
        recipes.push(search.finish(None).recipe);
        for recipe in recipes {
            let Ok(plan) = generate(&recipe, &settings.target) else { continue };
            let outputs = superopt_emulator::run(&plan, &case.inputs).map_err(|fault| fault.to_string());
            if let Err(problem) = outputs.and_then(|outputs| case.check(&outputs)) {
                let kernels: Vec<&str> = recipe.instances.iter().map(|own| own.description.as_str()).collect();
                problems.push(format!("{} on {arch}: {problem}\n{}", case.graph.name, kernels.join("\n")));
            }
        }
    }
    problems
}

pub fn assert_right(cases: Vec<Case>, samples: u64) {
    let problems: Vec<String> = cases.par_iter().flat_map(|case| problems(case, samples)).collect();
    assert!(problems.is_empty(), "{}", problems.join("\n\n"));
}

#[test]
fn the_cases_are_right() {
    assert_right(Case::all(), 2);
}

#[test]
fn random_graphs_are_right() {
    let count = std::env::var("SUPEROPT_TEST_GRAPHS").map_or(24, |count| count.parse().unwrap());
    assert_right((0..count).map(Case::random).collect(), 3);
}

/// The graphs of `tests/graphs`: large enough for several ragged tiles, and small enough to emulate.
pub fn tiled_cases() -> Vec<Case> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/graphs");
    let case = |path: PathBuf| {
        let name = path.file_stem().unwrap().to_string_lossy();
        Case::sampled(superopt_graph::parse(&std::fs::read(&path).unwrap(), &name).unwrap(), 1)
    };
    folder.read_dir().unwrap().map(|entry| case(entry.unwrap().path())).collect()
}

/// Random instances for padded tensors, changed to use the dense ones. Gives how many tensor maps that shortened.
fn check_with_a_dim(case: &Case, nth: usize, arch: Arch) -> Option<usize> {
    let (graph, extent) = case.with_dim(nth)?;
    let parts = Parts::of(&graph).unwrap();
    let settings = Settings::new(Target { multiprocessors: 4, ..Target::typical(arch) });
    let searches = Vec::from_iter(parts.opened.iter().map(|opened| Search::new(&opened.graph, &settings, true)));
    let check = |seed| {
        let plan =
            |search: &Search| generate(&search.sample(&mut fastrand::Rng::with_seed(seed)), &settings.target).ok();
        let plans = searches.iter().map(plan).collect::<Option<Vec<_>>>()?;
        let plan = parts.join(&graph, &Vec::from_iter(&plans)).unwrap();
        let outputs = superopt_emulator::run_at(&plan, &[extent], &case.inputs).map_err(|fault| fault.to_string());
        let checked = outputs.and_then(|outputs| case.check(&outputs));
        checked.unwrap_or_else(|problem| panic!("{} with {extent} as a dim, on {arch}: {problem}", case.graph.name));
        Some(
            plan.launches
                .iter()
                .flat_map(|launch| &launch.kernel.maps)
                .filter(|map| !map.shortenings.is_empty())
                .count(),
        )
    };
    Some((0..3).filter_map(check).sum())
}

#[test]
fn instances_are_right_below_their_capacity() {
    let extra = std::env::var("SUPEROPT_TEST_GRAPHS").map_or(0, |count| count.parse().unwrap());
    let cases: Vec<Case> = tiled_cases().into_iter().chain((0..extra).map(Case::random)).collect();
    let check = |case: &Case| {
        [(0, Arch::Sm90a), (1, Arch::Sm80), (1, Arch::Sm90a)].map(|(nth, arch)| check_with_a_dim(case, nth, arch))
    };
    assert!(cases.par_iter().flat_map_iter(check).flatten().sum::<usize>() > 10);
}

#[test]
fn tiled_graphs_are_right() {
    assert_right(tiled_cases(), 8);
}
