//! Abstract expressions: what a value is computed from and how, with every index forgotten.
//!
//! They are kept in a normal form under the axioms that sums and products commute, associate and distribute, and that
//! a reduction's factors may leave it. Nothing cancels, so "is a subterm of something equal to" is decided by division.

use rustc_hash::FxHashMap;
use std::hash::Hash;
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// A product with more monomials is not multiplied out.
const MOST_MONOMIALS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Expression(usize);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Atom {
    Input(TensorId),
    Leaf(TermId),
    Call(Func, Vec<Expression>),
    Fold(Monoid, u64, Expression),
}

/// The sum of this many products of these atoms, which are sorted.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Monomial(u128, Vec<usize>);

#[derive(Default)]
pub struct Abstraction {
    atoms: FxHashMap<Atom, usize>,
    numbers: FxHashMap<Vec<Monomial>, usize>,
    /// Each is sorted.
    polynomials: Vec<Vec<Monomial>>,
    /// The target, and the operands of all the atoms in it.
    wholes: Vec<Expression>,
    verdicts: FxHashMap<Expression, bool>,
}

fn number<T: Eq + Hash>(table: &mut FxHashMap<T, usize>, key: T) -> usize {
    let next = table.len();
    *table.entry(key).or_insert(next)
}

/// What is left of `whole` without each of `parts`, if it has them all.
fn without<T: Clone + PartialEq>(whole: &[T], parts: impl IntoIterator<Item = T>) -> Option<Vec<T>> {
    let mut rest = whole.to_vec();
    for part in parts {
        rest.remove(rest.iter().position(|own| *own == part)?);
    }
    Some(rest)
}

impl Monomial {
    fn times(&self, other: &Monomial) -> Monomial {
        let mut atoms = [&self.1[..], &other.1].concat();
        atoms.sort_unstable();
        Monomial(self.0.saturating_mul(other.0), atoms)
    }

    fn over(&self, other: &Monomial) -> Option<Monomial> {
        let atoms = without(&self.1, other.1.iter().copied()).filter(|_| self.0.is_multiple_of(other.0))?;
        Some(Monomial(self.0 / other.0, atoms))
    }
}

impl Abstraction {
    /// Makes `term` the target, and gives its expression. `parts` are its operators and leaves, operands first.
    pub fn aim_at(&mut self, terms: &Terms, parts: &[TermId], is_leaf: impl Fn(TermId) -> bool) -> Expression {
        let mut done: FxHashMap<TermId, Expression> = FxHashMap::default();
        for &part in parts {
            let expression = match &terms[part] {
                Term::Map(func, args) if !is_leaf(part) => {
                    self.map(*func, &Vec::from_iter(args.iter().map(|arg| done[arg])))
                }
                Term::Reduce(monoid, axis, body) if !is_leaf(part) => self.reduce(*monoid, axis.extent, done[body]),
                _ => self.leaf(terms, part),
            };
            done.insert(part, expression);
        }
        let target = done[&parts[parts.len() - 1]];
        let operands = |atom: &Atom| match atom {
            Atom::Call(_, operands) => operands.clone(),
            Atom::Fold(_, _, body) => vec![*body],
            _ => Vec::new(),
        };
        self.wholes = self.atoms.keys().flat_map(operands).chain([target]).collect();
        target
    }

    pub fn leaf(&mut self, terms: &Terms, term: TermId) -> Expression {
        self.atom(if let Term::Read(tensor, ..) = terms[term] { Atom::Input(tensor) } else { Atom::Leaf(term) })
    }

    pub fn map(&mut self, func: Func, operands: &[Expression]) -> Expression {
        match (func, &Vec::from_iter(operands.iter().map(|operand| &self.polynomials[operand.0]))[..]) {
            (Func::Add, [a, b]) => self.polynomial([&a[..], b].concat()),
            (Func::Mul, [a, b]) if a.len() * b.len() <= MOST_MONOMIALS => {
                self.polynomial(a.iter().flat_map(|a| b.iter().map(|b| a.times(b))).collect())
            }
            _ => self.atom(Atom::Call(func, operands.to_vec())),
        }
    }

    pub fn reduce(&mut self, monoid: Monoid, extent: u64, body: Expression) -> Expression {
        if monoid != Monoid::Sum {
            return self.atom(Atom::Fold(monoid, extent, body));
        }
        let count = Monomial(extent.into(), Vec::new());
        self.polynomial(self.polynomials[body.0].iter().map(|own| own.times(&count)).collect())
    }

    /// Whether it is a subterm of some expression that equals the target.
    pub fn is_subterm(&mut self, expression: Expression) -> bool {
        let own = &self.polynomials[expression.0];
        let is_in = |whole: &Expression| {
            let whole = &self.polynomials[whole.0];
            let mut factors = whole.iter().filter_map(|monomial| monomial.over(&own[0]));
            factors.any(|factor| without(whole, own.iter().map(|monomial| monomial.times(&factor))).is_some())
        };
        *self.verdicts.entry(expression).or_insert_with(|| self.wholes.iter().any(is_in))
    }

    fn atom(&mut self, atom: Atom) -> Expression {
        let atom = number(&mut self.atoms, atom);
        self.polynomial(vec![Monomial(1, vec![atom])])
    }

    fn polynomial(&mut self, mut monomials: Vec<Monomial>) -> Expression {
        monomials.sort_unstable();
        let position = number(&mut self.numbers, monomials.clone());
        self.polynomials.extend((position == self.polynomials.len()).then_some(monomials));
        Expression(position)
    }
}
