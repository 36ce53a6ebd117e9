//! Halos: sums within an index whose parts overlap, as a position and a tap do. Many pairs of their values then name one
//! element, which a thread need only load once.

use crate::formula::Formula;
use crate::index::{Atom, Axis, Index};
use crate::term::{Term, TermId, Terms};
use rustc_hash::FxHashMap;

/// A sum of digits of axes, with its least coefficient 1 in size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Halo(Index);

/// The index with each sum of overlapping atoms replaced by what `merge` gives for it. Only `candidates` are summed.
pub fn merge_overlaps(
    index: &Index,
    is_candidate: &impl Fn(&Atom) -> bool,
    merge: &mut impl FnMut(Index) -> Index,
) -> Index {
    let (mut merged, mut candidates) = (Index::from(index.constant()), Vec::new());
    for (atom, coefficient) in index.parts() {
        let own = match atom {
            _ if is_candidate(atom) => {
                candidates.push((Index::from(atom.clone()), *coefficient));
                continue;
            }
            Atom::Div(inner, by) => merge_overlaps(inner, is_candidate, merge).floor_div(*by),
            Atom::Mod(inner, by) => merge_overlaps(inner, is_candidate, merge).modulo(*by),
            _ => atom.clone().into(),
        };
        merged = merged + own * *coefficient;
    }
    candidates.sort_by_key(|(_, coefficient)| coefficient.abs());
    let mut rest = candidates.into_iter().peekable();
    while let Some((first, coefficient)) = rest.next() {
        let (unit, mut sum, mut is_overlap) = (coefficient.abs(), first * coefficient.signum(), false);
        while let Some((atom, step)) = rest.next_if(|(_, step)| step % unit == 0 && step.abs() / unit <= spread(&sum)) {
            (sum, is_overlap) = (sum + atom * (step / unit), true);
        }
        merged = merged + if is_overlap { merge(sum) } else { sum } * unit;
    }
    merged
}

fn spread(index: &Index) -> i64 {
    let (low, high) = index.range();
    high.saturating_sub(low)
}

/// The axis of which an atom is a digit.
fn digit_of(atom: &Atom) -> Option<Axis> {
    match atom {
        Atom::Axis(axis) => Some(*axis),
        Atom::Div(inner, _) | Atom::Mod(inner, _) => match inner.parts() {
            [(only, 1)] if inner.constant() == 0 => digit_of(only),
            _ => None,
        },
        Atom::Data(..) => None,
    }
}

/// How many values a digit takes on a run of its axis.
fn values(atom: &Atom, run: &impl Fn(Axis) -> Formula) -> Formula {
    match atom {
        Atom::Axis(axis) => run(*axis).min(axis.extent),
        Atom::Div(inner, by) => values(&inner.parts()[0].0, run).ceil_div(*by as u64),
        Atom::Mod(inner, by) => values(&inner.parts()[0].0, run).min(*by as u64),
        Atom::Data(..) => 1.into(),
    }
}

impl Halo {
    pub fn all_in(index: &Index) -> Vec<Halo> {
        let mut found = Vec::new();
        merge_overlaps(index, &|atom| digit_of(atom).is_some(), &mut |sum| {
            found.push(Halo(sum.clone()));
            sum
        });
        found
    }

    /// Those of the terms, which are listed operands first, that depend on the axes of their halos only through them.
    pub fn of_terms(terms: &Terms, listed: &[TermId]) -> FxHashMap<TermId, Vec<Halo>> {
        let mut all: FxHashMap<TermId, Vec<Halo>> = FxHashMap::default();
        for &term in listed {
            let (mut own, operands) = (Vec::new(), terms[term].operands());
            let inherited = operands.iter().filter_map(|operand| all.get(operand)).flatten().cloned();
            for halo in terms[term].indices().iter().flat_map(Halo::all_in).chain(inherited) {
                own.extend((!own.contains(&halo)).then_some(halo));
            }
            let is_apart = |operand: &TermId| {
                all.contains_key(operand) || own.iter().flat_map(Halo::axes).all(|a| !terms.free(*operand).contains(&a))
            };
            if !own.is_empty()
                && !matches!(terms[term], Term::Reduce(..) | Term::Scan(_))
                && operands.iter().all(is_apart)
            {
                all.insert(term, own);
            }
        }
        all
    }

    pub fn axes(&self) -> impl Iterator<Item = Axis> + '_ {
        self.0.parts().iter().filter_map(|(atom, _)| digit_of(atom))
    }

    /// About how many of a thread's `elements` differ, if it holds runs of so many values of each axis.
    pub fn distinct(&self, elements: Formula, run: impl Fn(Axis) -> Formula) -> Formula {
        let (mut span, mut pairs) = (Formula::from(0), Formula::from(1));
        for (atom, coefficient) in self.0.parts() {
            span = span + values(atom, &run) * coefficient.unsigned_abs();
            pairs = pairs * values(atom, &run);
        }
        (elements.clone() * span).ceil_div(pairs).min(elements)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sums_that_overlap_are_halos() {
        let [y, x, tap] = [(0, 20), (1, 30), (2, 9)].map(|(name, extent)| Index::from(Axis { name, extent }));
        let (down, across) = (y.clone() * 2 + tap.floor_div(3), x.clone() * 2 + tap.modulo(3));
        let window = (down.clone() - 1).modulo(40) * 64 + across.clone();
        assert_eq!(Halo::all_in(&window), [Halo(down), Halo(across)]);
        assert_eq!(merge_overlaps(&window, &|atom| digit_of(atom).is_some(), &mut |sum| sum), window);
        let tiling = (y * 3 + tap.floor_div(3)) * 90 + x * 3 + tap.modulo(3);
        assert_eq!(Halo::all_in(&tiling), []);
    }
}
