//! A derivation in words and formulas.

use superopt_ir::derivation::{Chain, Context, Derivation};
use superopt_ir::program::Program;
use superopt_ir::rule::Rule;

/// For each definition that was rewritten, its body as written and after each step, with the reason.
pub fn algebra(input: &Program, derivation: &Derivation, rules: &[Rule]) -> Vec<Vec<[String; 2]>> {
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
    derivation.chains.iter().filter_map(lines).collect()
}
