//! The validator of tile programs accepts those that are derived, and refuses them once a statement is lost or late.

use crate::instances::tiled_cases;
use superopt_codegen::emit::emit;
use superopt_ir::target::{Arch, Target};
use superopt_ir::tile::{Phase, Statement};
use superopt_search::{Search, Settings};

/// These order threads, which the data-flow proof checks, or may be repeated.
fn is_optional(statement: &Statement) -> bool {
    matches!(statement, Statement::Barrier | Statement::Release | Statement::Rescale { .. } | Statement::Take { .. })
}

/// The body with one statement left out, for each statement in turn.
fn with_one_lost(body: &[Statement]) -> Vec<Vec<Statement>> {
    let mut all = Vec::new();
    for (at, statement) in body.iter().enumerate().filter(|(_, statement)| !is_optional(statement)) {
        let replaced = |by: Option<Statement>| [&body[..at], by.as_slice(), &body[at + 1..]].concat();
        all.push(replaced(None));
        if let &Statement::Loop { axis, pass, ref body } = statement {
            all.extend(
                with_one_lost(body).into_iter().map(|body| replaced(Some(Statement::Loop { axis, pass, body }))),
            );
        }
    }
    all
}

#[test]
fn a_lost_statement_is_noticed() {
    let (settings, mut refused) = (Settings::new(Target::typical(Arch::Sm90a)), 0);
    for case in tiled_cases().iter().filter(|case| ["causal_ragged", "odd_rows"].contains(&&*case.graph.name)) {
        let search = Search::new(&case.graph, &settings, false);
        let recipes = (0..4).map(|seed| search.sample(&mut fastrand::Rng::with_seed(seed)));
        for emitted in recipes.flat_map(|recipe| recipe.instances).filter_map(|own| emit(&own, &settings.target).ok()) {
            for phase in emitted.tiles.iter().flatten().flat_map(|program| &program.phases) {
                assert_eq!(phase.validate(&emitted.fusion), Ok(()));
                let reversed = Phase { body: phase.body.iter().rev().cloned().collect(), ..phase.clone() };
                assert!(phase.body.len() < 2 || reversed.validate(&emitted.fusion).is_err());
                for body in with_one_lost(&phase.body) {
                    let changed = Phase { body, ..phase.clone() };
                    assert!(changed.validate(&emitted.fusion).is_err(), "{:?}\nfrom {:?}", changed.body, phase.body);
                    refused += 1;
                }
            }
        }
    }
    assert!(refused > 100, "{refused}");
}
