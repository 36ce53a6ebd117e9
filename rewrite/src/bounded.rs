//! Gives a mask that is made from data the first and the last place at which it holds. Loops end at such limits, so the
//! tiles outside them cost nothing.

use crate::restructure::Restructured;
use crate::tensors_read;
use superopt_ir::derivation::{Context, Reason, Step};
use superopt_ir::fusion::Product;
use superopt_ir::index::Axis;
use superopt_ir::law::{Law, conjuncts};
use superopt_ir::masks::Limit;
use superopt_ir::program::{Definition, Program};
use superopt_ir::scalar::Func;
use superopt_ir::term::{Term, TermId, Terms};

/// A shorter axis has too few tiles to pay for finding its limits.
const SHORTEST: u64 = 512;

/// The steps for each definition that masks a product's results before they are reduced.
pub fn bounded(context: &mut Context) -> Restructured {
    let program = context.program;
    let bound = |definition: &Definition| {
        let (above, masked) = match &program.terms[definition.body] {
            Term::Map(Func::Cast(_), args) => (1, args[0]),
            _ => (0, definition.body),
        };
        let test = mask_of_product(context, masked)?;
        let axis = reduced_axis(program, definition).filter(|axis| axis.extent >= SHORTEST)?;
        let is_pointwise =
            |tensor| context.definition(tensor).is_some_and(|own| program.terms[own.body].binder().is_none());
        let is_stored = matches!(program.terms[test], Term::Read(tensor, ..) if is_pointwise(tensor));
        let opened = if is_stored { context.unfold(test)? } else { test };
        let ends = Some(missing_ends(&context.terms, opened, axis)).filter(|all| !all.is_empty())?;
        // The second end is also that of the test as written, so that neither has to wait for the other.
        let ends =
            ends.into_iter().zip(1..).map(|(law, depth)| Step { path: vec![0; above + depth], by: Reason::Law(law) });
        let unfolding = is_stored.then(|| Step { path: vec![0; above + 1], by: Reason::Unfold });
        let steps = Vec::from_iter(unfolding.into_iter().chain(ends));
        let result = context.follow(definition.body, &steps, &[]).ok()?.pop()?;
        Some((definition.tensor, (steps, result)))
    };
    program.definitions.iter().filter_map(bound).collect()
}

/// The test of a term that is made from a product where that holds, and is a constant elsewhere.
fn mask_of_product(context: &Context, term: TermId) -> Option<TermId> {
    let terms = &context.terms;
    let Term::Map(Func::Select, args) = &terms[term] else { return None };
    let is_product = |tensor| context.definition(tensor).is_some_and(|own| Product::of(terms, own.body).is_some());
    (terms.as_constant(args[2]).is_some() && tensors_read(terms, args[1]).into_iter().any(is_product)).then(|| args[0])
}

/// The axis of a definition along which a reader reduces it.
fn reduced_axis(program: &Program, definition: &Definition) -> Option<Axis> {
    let terms = &program.terms;
    let along = |reader: &Definition| {
        let binder = terms[reader.body].binder()?;
        terms.reachable([reader.body]).into_iter().find_map(|part| match &terms[part] {
            Term::Read(tensor, at, _) if *tensor == definition.tensor => {
                at.iter().position(|index| index.as_axis() == Some(binder))
            }
            _ => None,
        })
    };
    program.definitions.iter().find_map(along).map(|place| definition.axes[place])
}

/// A law for each end of the axis that the test does not state already, if data decides where it holds.
fn missing_ends(terms: &Terms, test: TermId, axis: Axis) -> Vec<Law> {
    let slope = |part: TermId| match &terms[part] {
        Term::Test(index) => Some(index.slope(axis)),
        _ => Limit::of(terms, part).map(|limit| limit.index.slope(axis)),
    };
    let parts = conjuncts(terms, test);
    let is_up_to_data = |&part: &TermId| {
        slope(part).is_none() && terms.free(part).contains(&axis) && !tensors_read(terms, part).is_empty()
    };
    let is_missing = |sign: i64| {
        parts.iter().any(is_up_to_data) && parts.iter().all(|&own| slope(own).map(i64::signum) != Some(sign))
    };
    let ends = [(1, Law::FromFirst(axis)), (-1, Law::UpToLast(axis))];
    ends.into_iter().filter(|&(sign, _)| is_missing(sign)).map(|(_, law)| law).collect()
}
