//! Which digits of its axes a term depends on. One that reads only at `i / 8` has an eighth of the values.

use rustc_hash::FxHashMap;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::term::{TermId, Terms};

/// `axis % above / unit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digit {
    pub axis: Axis,
    pub unit: u64,
    above: u64,
}

/// Sorted, and with a gap between any two of one axis.
#[derive(Clone, Debug, Default)]
pub struct Digits(pub Vec<Digit>);

/// The digits of each term asked about so far.
#[derive(Default)]
pub struct Dependence(FxHashMap<TermId, Digits>);

impl Digit {
    pub fn whole(axis: Axis) -> Digit {
        Digit { axis, unit: 1, above: axis.extent }
    }

    pub fn extent(self) -> u64 {
        self.above / self.unit
    }

    pub fn index(self) -> Index {
        Index::from(self.axis).floor_div(self.unit as i64).modulo(self.extent().max(1) as i64)
    }

    fn of(atom: &Atom) -> Option<Digit> {
        let (inner, by) = match atom {
            Atom::Axis(axis) => return Some(Digit::whole(*axis)),
            Atom::Div(inner, by) | Atom::Mod(inner, by) => (inner, *by as u64),
            Atom::Data(..) => return None,
        };
        let ([(lone, 1)], 0) = (inner.parts(), inner.constant()) else { return None };
        let digit = Digit::of(lone).filter(|digit| digit.extent() > 0 && digit.extent().is_multiple_of(by))?;
        let cut = digit.unit * by;
        Some(if matches!(atom, Atom::Div(..)) { Digit { unit: cut, ..digit } } else { Digit { above: cut, ..digit } })
    }
}

impl Digits {
    fn new(mut digits: Vec<Digit>) -> Digits {
        digits.sort_unstable();
        let mut merged: Vec<Digit> = Vec::new();
        for own in digits.chunk_by(|a, b| a.axis == b.axis) {
            let cuts = || own.iter().flat_map(|digit| [digit.unit, digit.above]);
            if !cuts().all(|a| cuts().all(|b| a.max(b).is_multiple_of(a.min(b)))) {
                merged.push(Digit::whole(own[0].axis));
                continue;
            }
            for digit in own {
                match merged.last_mut().filter(|last| last.axis == digit.axis && last.above >= digit.unit) {
                    Some(last) => last.above = last.above.max(digit.above),
                    None => merged.push(*digit),
                }
            }
        }
        Digits(merged)
    }

    pub fn with(&self, other: &Digits) -> Digits {
        Digits::new([self.0.as_slice(), &other.0].concat())
    }

    pub fn without(mut self, is_dropped: impl Fn(Axis) -> bool) -> Digits {
        self.0.retain(|digit| !is_dropped(digit.axis));
        self
    }

    pub fn volume(&self) -> f64 {
        self.0.iter().map(|digit| digit.extent() as f64).product()
    }
}

impl Dependence {
    pub fn of(&mut self, terms: &Terms, term: TermId) -> Digits {
        if let Some(known) = self.0.get(&term) {
            return known.clone();
        }
        let mut digits =
            Vec::from_iter(terms[term].operands().into_iter().flat_map(|operand| self.of(terms, operand).0));
        digits.retain(|digit| Some(digit.axis) != terms[term].binder());
        terms[term].indices().iter().for_each(|index| collect(index, &mut digits));
        self.0.entry(term).or_insert(Digits::new(digits)).clone()
    }
}

fn collect(index: &Index, digits: &mut Vec<Digit>) {
    for (atom, _) in index.parts() {
        match (Digit::of(atom), atom) {
            (Some(digit), _) => digits.push(digit),
            (None, Atom::Div(inner, _) | Atom::Mod(inner, _)) => collect(inner, digits),
            _ => {}
        }
    }
}
