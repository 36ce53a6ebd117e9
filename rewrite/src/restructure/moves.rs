//! Searches the laws of index algebra for the cheapest form of one term.

use super::order::cheapest;
use crate::build::has_only_whole_products;
use crate::digits::Dependence;
use crate::work::Price;
use superopt_ir::derivation::{Context, Reason, Step};
use superopt_ir::index::Atom;
use superopt_ir::law::{Contraction, Law, is_link};
use superopt_ir::rule::Rule;
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{Term, TermId, Terms};

/// The most nodes of a term, written out as a tree.
const LARGEST: usize = 400;
/// How many moves may follow each other before one pays.
const OPENINGS: usize = 2;
const LONGEST_CHUNK: u64 = 512;
/// A chunk that is a multiple of this fills the tiles of matrix instructions.
const TILE: u64 = 16;

/// A term, and the steps that led to it.
#[derive(Clone)]
pub struct Form {
    pub term: TermId,
    pub steps: Vec<Step>,
}

pub struct Mover<'a, 'p> {
    pub context: &'a mut Context<'p>,
    pub rules: &'a [Rule],
    pub dependence: Dependence,
    /// Others read a value that the term has taken in, so a sum that goes inside it would not spare its product.
    pub shares: bool,
}

struct Place {
    path: Vec<usize>,
    term: TermId,
    /// Whether a contraction starts here.
    is_root: bool,
}

/// Every place comes after those below it, so that a step there leaves the later paths valid.
fn places(terms: &Terms, root: TermId) -> Vec<Place> {
    let (mut places, mut open) =
        (Vec::new(), vec![Place { path: Vec::new(), term: root, is_root: is_link(terms, root) }]);
    while let Some(place) = open.pop() {
        if places.len() == LARGEST {
            return Vec::new();
        }
        for (at, &term) in terms[place.term].arguments().iter().enumerate() {
            let is_root = is_link(terms, term) && !is_link(terms, place.term);
            open.push(Place { path: [&place.path[..], &[at]].concat(), term, is_root });
        }
        places.push(place);
    }
    places.reverse();
    places
}

fn sums(terms: &Terms, root: TermId) -> Vec<Place> {
    let is_sum =
        |place: &Place| matches!(terms[place.term], Term::Reduce(Monoid::Sum, ..)) && is_link(terms, place.term);
    places(terms, root).into_iter().filter(is_sum).collect()
}

/// The least number that a sum's own axis is divided by.
fn divisor(terms: &Terms, sum: TermId) -> Option<u64> {
    let (axis, mut divisors) = (terms[sum].binder()?, Vec::new());
    for index in terms.reachable([sum]).into_iter().flat_map(|part| terms[part].indices()) {
        index.walk(&mut |atom| match atom {
            Atom::Div(inner, by) | Atom::Mod(inner, by) if inner.as_axis() == Some(axis) => divisors.push(*by as u64),
            _ => {}
        });
    }
    divisors.into_iter().filter(|&by| 1 < by && by < axis.extent && axis.extent.is_multiple_of(by)).min()
}

fn chunk_lengths(extent: u64) -> Vec<u64> {
    let mut lengths = Vec::from_iter((1..=LONGEST_CHUNK.min(extent / 2)).filter(|&own| extent.is_multiple_of(own)));
    if lengths.iter().any(|own| own.is_multiple_of(TILE)) {
        lengths.retain(|&own| own == 1 || own.is_multiple_of(TILE));
    }
    lengths
}

impl Mover<'_, '_> {
    pub fn price(&mut self, term: TermId) -> Price {
        Price::of(self.context.program, &self.context.terms, &mut self.dependence, term)
    }

    pub fn step(&mut self, form: &Form, path: &[usize], by: Reason) -> Option<Form> {
        let step = [Step { path: path.to_vec(), by }];
        let term = self.context.try_step(form.term, &step[0], self.rules)?;
        Some(Form { term, steps: [&form.steps[..], &step].concat() })
    }

    pub fn best(&mut self, form: Form) -> Form {
        self.best_within(form, OPENINGS)
    }

    fn best_within(&mut self, form: Form, moves: usize) -> Form {
        let picked = self.everywhere(form, &[], |_, _| Some(Law::Pick));
        let mut best = self.ordered(picked.clone());
        for opened in if moves > 0 { self.openings(&picked) } else { Vec::new() } {
            let other = self.best_within(opened, moves - 1);
            if self.price(other.term).total() < self.price(best.term).total() {
                best = other;
            }
        }
        best
    }

    /// Moves that pay only once the products that they make are ordered.
    fn openings(&mut self, form: &Form) -> Vec<Form> {
        let mut opened = Vec::new();
        for Place { path, term, .. } in sums(&self.context.terms, form.term) {
            let extent = self.context.terms[term].binder().map_or(0, |axis| axis.extent);
            let is_whole = form.steps.iter().all(|step| !matches!(step.by, Reason::Law(Law::Chunk(_))));
            let lengths = chunk_lengths(extent).into_iter().filter(|_| is_whole);
            opened.extend(lengths.map_while(|length| self.step(form, &path, Reason::Law(Law::Chunk(length)))));
            if !self.shares {
                opened.extend(self.step(form, &path, Reason::Law(Law::Spread)));
            }
            let swapped = self.step(form, &[&path[..], &[0]].concat(), Reason::Rule("multiply-commutes".into()));
            for side in [Some(form), swapped.as_ref()].into_iter().flatten() {
                opened.extend(self.step(side, &path, Reason::Rule("distribute-product".into())));
            }
        }
        opened
    }

    /// Applies a law to the sums at and below a path until it applies to none.
    fn everywhere(&mut self, mut form: Form, below: &[usize], law: impl Fn(&Terms, TermId) -> Option<Law>) -> Form {
        loop {
            let mut sums = sums(&self.context.terms, form.term).into_iter().filter(|sum| sum.path.starts_with(below));
            let next = sums.find_map(|sum| {
                let law = law(&self.context.terms, sum.term)?;
                self.step(&form, &sum.path, Reason::Law(law))
            });
            let Some(next) = next else { return form };
            form = next;
        }
    }

    /// Orders each contraction, where that is cheaper or an earlier step has left its products in pieces.
    fn ordered(&mut self, mut form: Form) -> Form {
        for Place { path, term, .. } in places(&self.context.terms, form.term).into_iter().filter(|own| own.is_root) {
            let terms = &self.context.terms;
            let contracts = |part| matches!(terms[part], Term::Reduce(Monoid::Sum, ..) | Term::Map(Func::Fit(_), _));
            if !terms.reachable([term]).into_iter().any(contracts) {
                continue;
            }
            let is_whole = has_only_whole_products(terms, term);
            if let Some(ordered) = self.ordered_at(&form, &path)
                && (!is_whole || self.price(ordered.term).total() < self.price(form.term).total())
            {
                form = ordered;
            }
        }
        form
    }

    /// Applies a law to the innermost sum that admits it.
    pub fn at_first_sum(&mut self, form: &Form, law: &Law) -> Option<Form> {
        let sums = sums(&self.context.terms, form.term);
        sums.into_iter().find_map(|sum| self.step(form, &sum.path, Reason::Law(law.clone())))
    }

    /// Orders each contraction that has a sum, cheaper or not.
    pub fn ordered_everywhere(&mut self, form: &Form) -> Option<Form> {
        let terms = &self.context.terms;
        let mut roots = places(terms, form.term);
        roots.retain(|own| own.is_root && !sums(terms, own.term).is_empty());
        roots.into_iter().try_fold(form.clone(), |form, root| self.ordered_at(&form, &root.path))
    }

    fn ordered_at(&mut self, form: &Form, path: &[usize]) -> Option<Form> {
        let split = self.everywhere(form.clone(), path, |terms, sum| divisor(terms, sum).map(Law::Split));
        let term =
            path.iter().try_fold(split.term, |term, &at| self.context.terms[term].arguments().get(at).copied())?;
        let contraction = Contraction::of(self.context, term);
        let joins = cheapest(&self.context.terms, &mut self.dependence, &contraction)?;
        self.step(&split, path, Reason::Law(Law::Order(joins)))
    }
}
