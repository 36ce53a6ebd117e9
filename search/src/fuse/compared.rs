//! Totals that are compared with their own extremes, as in `x == max(x)`. Two copies of one may be summed in different
//! orders, and then no element equals the extreme. So each must be computed in one place.

use rustc_hash::FxHashSet;
use superopt_ir::dtype::Kind;
use superopt_ir::program::Program;
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{Term, TermId, Terms};

fn is_extreme(terms: &Terms, term: TermId) -> bool {
    matches!(terms[term], Term::Reduce(Monoid::Max | Monoid::Min, ..))
}

/// Whether its bits depend on the order in which it is computed.
pub fn is_inexact_total(terms: &Terms, term: TermId) -> bool {
    terms[term].binder().is_some() && terms.kind(term) == Kind::Real && !is_extreme(terms, term)
}

/// For each definition, whether it is such a total. `parts` lists each one's terms, and `defined_at` is by tensor.
pub fn compared_totals(program: &Program, parts: &[Vec<TermId>], defined_at: &[Option<usize>]) -> Vec<bool> {
    let terms = &program.terms;
    let is_comparison = |&part: &TermId| matches!(&terms[part], Term::Map(Func::Eq | Func::Le | Func::Lt, args) if terms.kind(args[0]) == Kind::Real);
    let sources = |parts: &[TermId]| {
        let source = |&part: &TermId| match terms[part] {
            Term::Read(tensor, _, Kind::Real) => defined_at[tensor.0 as usize],
            _ => None,
        };
        Vec::from_iter(parts.iter().filter_map(source))
    };
    let mut is_compared = vec![false; parts.len()];
    for comparison in parts.iter().flatten().copied().filter(is_comparison) {
        // Each definition that it depends on with no total between, and whether an extreme lies between.
        let mut open = Vec::from_iter(sources(&terms.reachable([comparison])).into_iter().map(|at| (at, false)));
        let mut seen = FxHashSet::from_iter(open.iter().copied());
        while let Some((at, is_behind)) = open.pop() {
            let body = program.definitions[at].body;
            if is_inexact_total(terms, body) {
                is_compared[at] |= seen.contains(&(at, !is_behind));
                continue;
            }
            let below = sources(&parts[at]).into_iter().map(|own| (own, is_behind || is_extreme(terms, body)));
            open.extend(below.filter(|&own| seen.insert(own)));
        }
    }
    is_compared
}
