//! What terms from a file must meet before anything computes with them.

use crate::error::ensure;
use superopt_graph::limits;
use superopt_ir::index::{Atom, Index};
use superopt_ir::program::Tensor;
use superopt_ir::term::{Term, TermId, Terms};

fn is_modest(index: &Index) -> bool {
    let mut has_proper_atoms = true;
    let is_sorted =
        |index: &Index| index.parts().is_sorted_by(|a, b| a.0 < b.0) && index.parts().iter().all(|p| p.1 != 0);
    index.walk(&mut |atom| {
        has_proper_atoms &= match atom {
            Atom::Axis(axis) => (2..=limits::STEPS).contains(&axis.extent),
            Atom::Data(_, extent) => *extent <= limits::ELEMENTS,
            Atom::Div(inner, by) | Atom::Mod(inner, by) => (2..=limits::STEPS as i64).contains(by) && is_sorted(inner),
        }
    });
    has_proper_atoms && is_sorted(index) && index.range().0 > i64::MIN && index.range().1 < i64::MAX
}

pub(crate) fn check_index(index: &Index) -> Result<(), String> {
    ensure(is_modest(index), || "an index is not in its simplest form, or is too large".into())
}

pub(crate) fn check_form(terms: &Terms, tensors: &[Tensor]) -> Result<(), String> {
    for tensor in tensors {
        let elements = tensor.shape.iter().fold(1u64, |count, &extent| count.saturating_mul(extent.max(1)));
        ensure(elements <= limits::STEPS, || format!("{:?} is too large", tensor.name))?;
    }
    for term in (0..terms.len() as u32).map(TermId) {
        terms[term]
            .indices()
            .iter()
            .try_for_each(check_index)
            .map_err(|fault| format!("in term {}, {fault}", term.0))?;
        let is_proper = match &terms[term] {
            Term::Read(tensor, _, kind) => tensors.get(tensor.0 as usize).is_some_and(|own| own.dtype.kind() == *kind),
            other => other.binder().is_none_or(|axis| axis.extent <= limits::STEPS),
        };
        ensure(is_proper, || format!("term {} reads no tensor of its kind, or has too long an axis", term.0))?;
    }
    Ok(())
}
