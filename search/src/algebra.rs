//! A derivation in words and formulas.

use superopt_ir::derivation::{Chain, Context};
use superopt_ir::program::Program;
use superopt_ir::recipe::Recipe;
use superopt_ir::rule::Rule;
use superopt_rewrite::Work;

/// For each definition that was rewritten, its body as written and after each step, with the reason.
/// A last block says what they saved together.
pub fn algebra(input: &Program, recipe: &Recipe, rules: &[Rule]) -> Vec<Vec<[String; 2]>> {
    let derivation = &recipe.derivation;
    if derivation.chains.is_empty() {
        return Vec::new();
    }
    let mut context = Context::new(input);
    let lines = |Chain { tensor, steps }: &Chain| {
        let definition = context.definition(*tensor)?;
        let terms = context.follow(definition.body, steps, rules).ok()?;
        let line = |(step, &term): (&superopt_ir::derivation::Step, _)| {
            [step.by.to_string(), format!("= {}", context.terms.show(term, &input.tensors))]
        };
        let first = ["as written".to_owned(), input.show_definition(definition)];
        Some([first].into_iter().chain(steps.iter().zip(&terms[1..]).map(line)).collect())
    };
    derivation.chains.iter().filter_map(lines).chain([savings(input, &recipe.program)]).collect()
}

fn savings(input: &Program, variant: &Program) -> Vec<[String; 2]> {
    let [before, after] = [input, variant].map(Work::of);
    let line = |(what, before, after): (&str, f64, f64)| {
        [what.to_owned(), format!("{before:.2e} as written, {after:.2e} now")]
    };
    let counts = [
        ("multiply-adds of products", before.products, after.products),
        ("other operations", before.pointwise, after.pointwise),
        ("intermediate values", before.intermediate, after.intermediate),
    ];
    counts.into_iter().map(line).collect()
}
