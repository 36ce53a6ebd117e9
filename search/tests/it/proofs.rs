//! Every instance passes the proof of its recipe, and no changed recipe passes unless it is still right.

use crate::instances::tiled_cases;
use fastrand::Rng;
use rayon::prelude::*;
use serde_json::Value;
use superopt_codegen::generate::{generate, witnesses};
use superopt_graph::compare::{errors, slack};
use superopt_graph::testing::Case;
use superopt_graph::{Precision, interpret, lower};
use superopt_ir::program::Program;
use superopt_ir::recipe::Recipe;
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::target::{Arch, Target};
use superopt_ir::term::{Term, Terms};
use superopt_ir::{Numerics, normalise};
use superopt_rewrite::{Variant, variants};
use superopt_search::{Search, Settings};
use superopt_verify::{Error, Kernels, Layer, Proof, Subject, second_opinion};

struct Searched {
    case: Case,
    settings: Settings,
    input: Program,
    /// The winner first.
    recipes: Vec<Recipe>,
}

impl Searched {
    fn new(case: Case, numerics: Numerics, samples: u64) -> Self {
        let settings =
            Settings { numerics, ..Settings::new(Target { is_checked: true, ..Target::typical(Arch::Sm90a) }) };
        let mut search = Search::new(&case.graph, &settings, false);
        let mut recipes: Vec<Recipe> = (0..samples).map(|seed| search.sample(&mut Rng::with_seed(seed))).collect();
        recipes.insert(0, search.finish(None).recipe);
        // The checker meets the graph as a file.
        let graph = superopt_graph::parse(case.graph.to_json().as_bytes(), "graph").unwrap();
        Searched { input: normalise(&lower(&graph, numerics)), case, settings, recipes }
    }

    fn named(name: &str) -> Self {
        Searched::new(tiled_cases().into_iter().find(|case| case.graph.name == name).unwrap(), Numerics::Stable, 2)
    }

    fn prove(&self, recipe: &Recipe) -> Result<Proof, Error> {
        let Settings { numerics, rules, target, .. } = &self.settings;
        Proof::of_recipe(Subject { input: &self.input, numerics: *numerics, rules, recipe, target })
    }

    fn gaps(&self) -> Vec<String> {
        let gaps = |recipe| self.prove(recipe).map_or_else(|error| vec![error.to_string()], |proof| proof.not_proved);
        self.recipes.iter().flat_map(gaps).map(|gap| format!("{}: {gap}", self.case.graph.name)).collect()
    }
}

#[test]
fn every_instance_is_proved() {
    let count = std::env::var("SUPEROPT_TEST_GRAPHS").map_or(30, |count| count.parse().unwrap());
    let cases: Vec<Case> = Case::all().into_iter().chain(tiled_cases()).chain((0..count).map(Case::random)).collect();
    let gaps: Vec<String> =
        cases.into_par_iter().flat_map(|case| Searched::new(case, Numerics::Stable, 4).gaps()).collect();
    assert!(gaps.is_empty(), "{}", gaps.join("\n"));
}

#[test]
fn strict_kernels_are_proved_and_round_as_op_by_op_does() {
    let cases: Vec<Case> = tiled_cases().into_iter().chain((0..10).map(Case::random)).collect();
    let problems = |case| {
        let searched = Searched::new(case, Numerics::Strict, 0);
        let Case { graph, inputs, .. } = &searched.case;
        let outputs =
            superopt_emulator::run(&generate(&searched.recipes[0], &searched.settings.target).unwrap(), inputs)
                .unwrap();
        let mut problems = searched.gaps();
        for (got, wanted) in outputs.iter().zip(interpret(graph, inputs, Precision::OpByOp).unwrap()) {
            // Sums in another order, and the weights inside an attention, are all that may round otherwise.
            let error = errors(got, &wanted).whole;
            problems.extend((error > slack(got.dtype)).then(|| format!("{}: {error:e} from op by op", graph.name)));
        }
        problems
    };
    assert_eq!(cases.into_par_iter().flat_map(problems).collect::<Vec<_>>(), Vec::<String>::new());
}

#[test]
fn strict_numerics_refuse_a_stable_rule() {
    let mut searched = Searched::named("one_query");
    let Variant { program, derivation, .. } =
        variants(&searched.input, &searched.settings.rules, Numerics::Stable).remove(1);
    let rewritten = Recipe { program, derivation, cuts: None, instances: Vec::new() };
    searched.prove(&rewritten).unwrap();
    searched.settings.numerics = Numerics::Strict;
    assert_eq!(searched.prove(&rewritten).unwrap_err().layer, Layer::Rules);
}

#[test]
fn the_second_opinion_alone_sees_a_changed_fusion() {
    let searched = Searched::named("causal_ragged");
    let changes: [fn(&Term) -> Option<Term>; 3] = [
        |term| if let Term::Test(index) = term { Some(Term::Test(index.clone() - 1000)) } else { None },
        |term| if let Term::Map(Func::Recip, args) = term { Some(Term::Map(Func::Neg, args.clone())) } else { None },
        |term| match term {
            Term::Const(value) if value.to_f64().is_normal() => {
                Some(Term::Const(Scalar::real(value.to_f64().next_up())))
            }
            _ => None,
        },
    ];
    for change in changes {
        let mut recipe = searched.recipes[0].clone();
        for instance in &mut recipe.instances {
            let terms = Vec::from(instance.fusion.terms.clone()).into_iter().map(|term| change(&term).unwrap_or(term));
            instance.fusion.terms = terms.collect::<Vec<_>>().try_into().unwrap();
        }
        assert!(second_opinion(&searched.input, &recipe, &[]).unwrap_err().contains("differs from the graph"));
        assert_eq!(searched.prove(&recipe).unwrap_err().layer, Layer::Cuts);
    }
}

#[test]
fn a_long_sort_gets_its_second_opinion_in_parts() {
    let sort = crate::algebra::graph(&[("x", &[65536], "i32")], "y argsort x");
    let searched = Searched::new(crate::bounded::case(sort), Numerics::Stable, 0);
    let opinion = |recipe: &Recipe| second_opinion(&searched.input, recipe, &[]);
    assert!(opinion(&searched.recipes[0]).unwrap().contains("kernel by kernel"));
    let narrow = |terms: &mut Terms| {
        let change = |term| if let Term::Map(Func::Lt, args) = term { Term::Map(Func::Eq, args) } else { term };
        *terms = Vec::from_iter(Vec::from(terms.clone()).into_iter().map(change)).try_into().unwrap();
    };
    let mut recipe = searched.recipes[0].clone();
    recipe.instances.iter_mut().for_each(|instance| narrow(&mut instance.fusion.terms));
    assert!(opinion(&recipe).unwrap_err().contains("the tiled program differs from the variant"));
    narrow(&mut recipe.program.terms);
    assert!(opinion(&recipe).unwrap_err().contains("the variant differs from the graph"));
}

fn numbers(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().flat_map(numbers).collect(),
        Value::Object(members) => members.values_mut().flat_map(numbers).collect(),
        number => Vec::from_iter(number.is_number().then_some(number)),
    }
}

#[test]
fn a_changed_number_is_refused_or_harmless() {
    let refused = ["one_query", "skinny_layer_norm", "odd_rows", "low_rank"].into_par_iter().map(|name| {
        let (searched, mut rng, mut refused) = (Searched::named(name), Rng::with_seed(1), 0);
        for _ in 0..150 {
            let mut file = serde_json::to_value(rng.choice(&searched.recipes)).unwrap();
            let number = rng.choice(numbers(&mut file)).unwrap();
            let old = number.as_i64().unwrap_or(0);
            *number = rng.choice([old + 1, old - 1, old.wrapping_mul(2), 0, 1 << 31, i64::MAX]).unwrap().into();
            let Ok(recipe) = serde_json::from_value::<Recipe>(file) else { continue };
            let Ok(proof) = searched.prove(&recipe) else {
                refused += 1;
                continue;
            };
            // The lowering may refuse sizes that no family offers, by an assertion too.
            let target = &searched.settings.target;
            let Ok(Ok(plan)) = std::panic::catch_unwind(|| generate(&recipe, target)) else { continue };
            let is_new = searched.recipes.iter().all(|old| generate(old, target).as_ref() != Ok(&plan));
            let kernels = Kernels { plan: &plan, witnesses: &witnesses(&recipe, target).unwrap() };
            if is_new && proof.with_kernels(&recipe, kernels).is_ok_and(|proof| proof.not_proved.is_empty()) {
                searched.case.check(&superopt_emulator::run(&plan, &searched.case.inputs).unwrap()).unwrap();
            }
        }
        refused
    });
    assert!(refused.sum::<u32>() > 250);
}
