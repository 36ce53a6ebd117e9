//! The terms that enumeration builds: a whole program as one real term, with no marks on products' operands.

use rustc_hash::FxHashMap;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::Axis;
use superopt_ir::normalise::inline;
use superopt_ir::program::{Definition, Program};
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{Term, TermId, Terms};

/// A program whose term has more parts is far beyond enumeration.
const MOST_PARTS: usize = 200;
/// Binders are named from here on, above any axis of a tensor.
const FIRST_BINDER: u32 = 100;

#[derive(Default)]
pub struct Language {
    pub terms: Terms,
    /// The type that products round their operands to, if any does.
    product_type: Option<DType>,
    binders: Vec<Axis>,
    classes: FxHashMap<TermId, TermId>,
}

pub fn output(program: &Program) -> Option<&Definition> {
    program.definitions.last().filter(|last| program.outputs == [last.tensor])
}

impl Language {
    /// The only output in terms of the inputs, unless there are several or that is too long.
    pub fn add(&mut self, program: &Program) -> Option<TermId> {
        let (mut terms, mut body) = (program.terms.clone(), output(program)?.body);
        for definition in program.definitions.iter().rev() {
            body =
                Some(inline(&mut terms, body, definition)).filter(|&all| terms.reachable([all]).len() <= MOST_PARTS)?;
        }
        let body = self.terms.import(&terms, body);
        Some(self.standard(body, &mut FxHashMap::default()))
    }

    /// Without `Fit`, and with each binder under the first name that is not in use around it.
    pub fn standard(&mut self, term: TermId, done: &mut FxHashMap<TermId, TermId>) -> TermId {
        if let Some(&known) = done.get(&term) {
            return known;
        }
        let result = match self.terms[term].clone() {
            _ if self.is_leaf(term) => term,
            Term::Map(Func::Fit(dtype), args) => {
                self.product_type.get_or_insert(dtype);
                self.standard(args[0], done)
            }
            Term::Reduce(monoid, old, body) => {
                let is_unused = |axis: &&Axis| axis.extent == old.extent && !self.terms.free(term).contains(axis);
                let binder = self.binders.iter().find(is_unused).copied().unwrap_or_else(|| {
                    self.binders.push(Axis { name: FIRST_BINDER + self.binders.len() as u32, ..old });
                    self.binders[self.binders.len() - 1]
                });
                let body = self.terms.substitute(body, &[(old, binder.into())]);
                let body = self.standard(body, done);
                self.terms.reduce(monoid, binder, body)
            }
            other => {
                let rebuilt = other.rebuilt(|operand| self.standard(operand, done), |_| None);
                self.terms.add(rebuilt)
            }
        };
        done.insert(term, result);
        result
    }

    /// Whatever is not a reduction or a function of one or two reals is taken whole.
    pub fn is_leaf(&self, term: TermId) -> bool {
        let operands = self.terms[term].operands();
        let is_real = operands.iter().chain([&term]).all(|&part| self.terms.kind(part) == Kind::Real);
        !(is_real && matches!(self.terms[term], Term::Map(..) | Term::Reduce(..)))
    }

    /// The operators and leaves of a term, operands first.
    pub fn parts(&self, term: TermId) -> Vec<TermId> {
        let mut parts = std::collections::BTreeSet::from([term]);
        for part in self.terms.reachable([term]).into_iter().rev() {
            if parts.contains(&part) && !self.is_leaf(part) {
                parts.extend(self.terms[part].operands());
            }
        }
        parts.into_iter().collect()
    }

    /// The two factors of a sum of products, which is one operator.
    pub fn factors(&self, term: TermId) -> Option<[TermId; 2]> {
        let Term::Reduce(Monoid::Sum, _, body) = self.terms[term] else { return None };
        let Term::Map(Func::Mul, factors) = &self.terms[body] else { return None };
        Some([factors[0], factors[1]])
    }

    /// The type and operands of a sum of products that is a matrix product.
    pub fn product(&self, term: TermId) -> Option<(DType, [TermId; 2])> {
        self.product_type.zip(self.factors(term).filter(|&[a, b]| self.terms.free(a) != self.terms.free(b)))
    }

    /// One term for all that differ only in the order and grouping of pointwise sums and products.
    pub fn class(&mut self, term: TermId) -> TermId {
        if let Some(&known) = self.classes.get(&term) {
            return known;
        }
        let class = match (self.terms[term].clone(), self.factors(term)) {
            _ if self.is_leaf(term) => return term,
            (Term::Reduce(monoid, axis, _), Some(factors)) => {
                let [a, b] = factors.map(|factor| self.class(factor));
                let body = self.terms.intern(Term::Map(Func::Mul, vec![a.min(b), a.max(b)]));
                self.terms.intern(Term::Reduce(monoid, axis, body))
            }
            (Term::Map(func @ (Func::Add | Func::Mul), mut open), _) => {
                let mut flat = Vec::new();
                while let Some(operand) = open.pop() {
                    match &self.terms[operand] {
                        Term::Map(own, operands) if *own == func => open.extend(operands),
                        _ => flat.push(self.class(operand)),
                    }
                }
                flat.sort_unstable();
                flat[1..].iter().fold(flat[0], |all, &next| self.terms.intern(Term::Map(func, vec![all, next])))
            }
            (other, _) => {
                let rebuilt = other.rebuilt(|operand| self.class(operand), |_| None);
                self.terms.intern(rebuilt)
            }
        };
        self.classes.insert(term, class);
        class
    }

    /// A program like `input` whose output is `term`.
    pub fn program(&self, input: &Program, term: TermId) -> Option<Program> {
        let (mut terms, mut done) = (input.terms.clone(), FxHashMap::default());
        for part in self.terms.reachable([term]) {
            let mut copy = self.terms[part].rebuilt(|operand| done[&operand], |_| None);
            if let (Term::Reduce(_, _, body), Some((dtype, operands))) = (&mut copy, self.product(part)) {
                let operands = operands.map(|operand| terms.map(Func::Fit(dtype), &[done[&operand]]));
                *body = terms.map(Func::Mul, &operands);
            }
            done.insert(part, terms.add(copy));
        }
        Some(superopt_rewrite::cut(input, &mut terms, output(input)?, done[&term]))
    }
}
