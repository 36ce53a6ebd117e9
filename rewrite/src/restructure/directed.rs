//! Follows the laws that a user's rule names, whatever they seem to cost.

use super::Restructured;
use super::moves::{Form, Mover};
use crate::build::can_cut;
use crate::digits::Dependence;
use crate::tensors_read;
use superopt_ir::derivation::{Context, Reason};
use superopt_ir::law::Law;
use superopt_ir::program::Definition;
use superopt_ir::rule::{Move, Rule};

/// The definitions whose bodies the rule matches, and to which all its laws then apply.
pub fn directed(context: &mut Context, rules: &[Rule], rule: &Rule) -> Restructured {
    let (program, mut mover) =
        (context.program, Mover { context, rules, dependence: Dependence::default(), shares: false });
    let follow = |definition: &Definition| {
        let written = Form { term: definition.body, steps: Vec::new() };
        let matched = mover.step(&written, &[], Reason::Rule(rule.name.clone()))?;
        let Form { term, steps } = rule.moves.iter().try_fold(matched, |form, own| mover.make(&form, own))?;
        can_cut(mover.context, definition, (&steps, term), u64::MAX).then_some((definition.tensor, (steps, term)))
    };
    program.definitions.iter().filter_map(follow).collect()
}

impl Mover<'_, '_> {
    fn make(&mut self, form: &Form, wanted: &Move) -> Option<Form> {
        let made = match wanted {
            Move::Law(law) => self.at_first_sum(form, law),
            Move::Order => self.ordered_everywhere(form),
            Move::Inline => {
                let (program, read) = (self.context.program, tensors_read(&self.context.terms, form.term));
                let defined = read.into_iter().filter(|&tensor| self.context.definition(tensor).is_some());
                let largest = defined.max_by_key(|&tensor| program.tensor(tensor).elements())?;
                self.step(form, &[], Reason::Law(Law::Inline(largest)))
            }
        };
        let terms = &self.context.terms;
        made.filter(|made| !terms.is_bulky(&terms.reachable([made.term])))
    }
}
