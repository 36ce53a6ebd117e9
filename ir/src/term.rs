//! Terms: index notation over named axes, in an arena where equal terms have one handle.
//!
//! A term is a function of its free axes. Every read is in range for all values of them, whatever
//! `Select` surrounds it, so any subterm may be evaluated anywhere.

use crate::dtype::Kind;
use crate::index::{Atom, Axis, Index};
use crate::scalar::{Func, Monoid, Scalar};
use crate::scan::Scan;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::collections::BinaryHeap;
use std::fmt;

/// Folding stops at an index of so many atoms, since each step can double it. Inlining gives up well before.
const LARGEST_FOLDED: usize = 1000;

/// A term's handle. Operands have lower handles than their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TermId(pub u32);

/// A position in the table of tensors that goes with a set of terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TensorId(pub u32);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Term {
    Const(Scalar),
    /// An index as an integer.
    Index(Index),
    /// Whether an index is at least 0. Comparisons of indices take this form, so that masks can narrow loops.
    Test(Index),
    /// An element of a tensor, widened to its kind.
    Read(TensorId, Vec<Index>, Kind),
    Map(Func, Vec<TermId>),
    /// Binds the axis in the body.
    Reduce(Monoid, Axis, TermId),
    Scan(Box<Scan>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "Vec<Term>", into = "Vec<Term>")]
pub struct Terms {
    entries: Vec<Entry>,
    handles: FxHashMap<Term, TermId>,
}

#[derive(Clone, Debug)]
struct Entry {
    term: Term,
    kind: Kind,
    free: Vec<Axis>,
}

impl Term {
    pub fn indices(&self) -> &[Index] {
        match self {
            Self::Index(index) | Self::Test(index) => std::slice::from_ref(index),
            Self::Read(_, indices, _) => indices,
            Self::Scan(scan) => std::slice::from_ref(&scan.at),
            _ => &[],
        }
    }

    /// The axis that a reduction or a scan runs along.
    pub fn binder(&self) -> Option<Axis> {
        match self {
            Self::Reduce(_, binder, _) => Some(*binder),
            Self::Scan(scan) => Some(scan.binder),
            _ => None,
        }
    }

    /// Renames the binder alone, for a caller that has renamed it in the operands.
    pub fn map_binder(mut self, rename: impl FnOnce(Axis) -> Axis) -> Term {
        match &mut self {
            Self::Reduce(_, binder, _) => *binder = rename(*binder),
            Self::Scan(scan) => scan.binder = rename(scan.binder),
            _ => {}
        }
        self
    }

    /// The terms directly below this one, without those inside its indices.
    pub fn arguments(&self) -> &[TermId] {
        match self {
            Self::Map(_, args) => args,
            Self::Reduce(_, _, body) => std::slice::from_ref(body),
            Self::Scan(scan) => &scan.elements,
            _ => &[],
        }
    }

    /// The terms directly below this one, those inside its indices included.
    pub fn operands(&self) -> Vec<TermId> {
        let mut operands = self.arguments().to_vec();
        for index in self.indices() {
            index.walk(&mut |atom| operands.extend(if let Atom::Data(term, _) = atom { Some(*term) } else { None }));
        }
        operands
    }

    /// The term with each operand replaced by `operand`'s answer and each axis in an index by `axis`'s.
    /// A binder is left as it is.
    pub fn rebuilt(&self, mut operand: impl FnMut(TermId) -> TermId, axis: impl Fn(Axis) -> Option<Index>) -> Term {
        let mut reindex = |index: &Index| {
            index.substitute(&mut |atom| match atom {
                Atom::Axis(a) => axis(*a),
                Atom::Data(term, extent) => Some(Atom::Data(operand(*term), *extent).into()),
                _ => None,
            })
        };
        match self {
            Self::Const(_) => self.clone(),
            Self::Index(index) => Self::Index(reindex(index)),
            Self::Test(index) => Self::Test(reindex(index)),
            Self::Read(tensor, indices, kind) => Self::Read(*tensor, indices.iter().map(reindex).collect(), *kind),
            Self::Map(func, args) => Self::Map(*func, args.iter().map(|&arg| operand(arg)).collect()),
            Self::Reduce(monoid, binder, body) => Self::Reduce(*monoid, *binder, operand(*body)),
            Self::Scan(scan) => {
                let at = reindex(&scan.at);
                let elements = scan.elements.iter().map(|&element| operand(element)).collect();
                Self::Scan(Scan { elements, at, ..**scan }.into())
            }
        }
    }
}

impl Terms {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn kind(&self, term: TermId) -> Kind {
        self.entries[term.0 as usize].kind
    }

    /// The free axes, sorted.
    pub fn free(&self, term: TermId) -> &[Axis] {
        &self.entries[term.0 as usize].free
    }

    /// The free axes of some indices, sorted; those of the terms inside them are included.
    pub fn free_in(&self, indices: &[Index]) -> Vec<Axis> {
        let mut free = Vec::new();
        for index in indices {
            index.walk(&mut |atom| match atom {
                Atom::Axis(axis) => free.push(*axis),
                Atom::Data(term, _) => free.extend(self.free(*term)),
                _ => {}
            });
        }
        free.sort_unstable();
        free.dedup();
        free
    }

    /// Adds exactly this term.
    pub fn intern(&mut self, term: Term) -> TermId {
        if let Some(&known) = self.handles.get(&term) {
            return known;
        }
        let mut free = self.free_in(term.indices());
        let kind = match &term {
            Term::Const(value) => value.kind(),
            Term::Index(_) => Kind::Int,
            Term::Test(_) => Kind::Bool,
            Term::Read(_, _, kind) => *kind,
            Term::Map(func, args) => {
                free.extend(args.iter().flat_map(|&arg| self.free(arg)));
                func.result(self.kind(args[args.len() - 1]))
            }
            Term::Reduce(_, binder, body) => {
                free.extend(self.free(*body).iter().filter(|axis| *axis != binder));
                self.kind(*body)
            }
            Term::Scan(scan) => {
                free.extend(scan.elements.iter().flat_map(|&own| self.free(own)).filter(|axis| **axis != scan.binder));
                self.kind(scan.elements[0])
            }
        };
        free.sort_unstable();
        free.dedup();
        let handle = TermId(self.entries.len() as u32);
        self.handles.insert(term.clone(), handle);
        self.entries.push(Entry { term, kind, free });
        handle
    }

    /// Adds a term, after folding constants and index arithmetic. Folding is exact, for NaN too.
    pub fn add(&mut self, term: Term) -> TermId {
        match &term {
            Term::Index(index) if let Some(value) = index.as_constant() => self.int(value),
            Term::Test(index) if index.range().0 >= 0 => self.constant(Scalar::Bool(true)),
            Term::Test(index) if index.range().1 < 0 => self.constant(Scalar::Bool(false)),
            Term::Map(func, args) if let Some(folded) = self.fold(*func, args) => folded,
            Term::Reduce(monoid, Axis { extent: 0, .. }, body) => self.constant(monoid.identity(self.kind(*body))),
            Term::Reduce(_, Axis { extent: 1, .. }, body) => *body,
            Term::Scan(scan) if scan.binder.extent == 1 => {
                let last = scan.elements.len() - 1;
                let identity = scan.combine.identity(self.kind(scan.elements[0]))[last];
                if scan.exclusive { self.constant(identity) } else { scan.elements[last] }
            }
            Term::Scan(scan) if let Some(mirrored) = scan.mirrored(self) => self.intern(Term::Scan(mirrored.into())),
            _ => self.intern(term),
        }
    }

    pub fn constant(&mut self, value: Scalar) -> TermId {
        self.intern(Term::Const(value))
    }

    pub fn int(&mut self, value: i64) -> TermId {
        self.constant(Scalar::Int(value))
    }

    pub fn real(&mut self, value: f64) -> TermId {
        self.constant(Scalar::real(value))
    }

    pub fn map(&mut self, func: Func, args: &[TermId]) -> TermId {
        self.add(Term::Map(func, args.to_vec()))
    }

    pub fn reduce(&mut self, monoid: Monoid, axis: Axis, body: TermId) -> TermId {
        self.add(Term::Reduce(monoid, axis, body))
    }

    pub fn as_constant(&self, term: TermId) -> Option<Scalar> {
        if let Term::Const(value) = self[term] { Some(value) } else { None }
    }

    /// The roots and every term below them, operands first.
    pub fn reachable(&self, roots: impl IntoIterator<Item = TermId>) -> Vec<TermId> {
        let mut order: Vec<TermId> = self.descending(roots).collect();
        order.reverse();
        order
    }

    /// The same terms, latest first. Operands are older than their users, so repeats come out together.
    fn descending(&self, roots: impl IntoIterator<Item = TermId>) -> impl Iterator<Item = TermId> {
        let mut open: BinaryHeap<TermId> = roots.into_iter().collect();
        std::iter::from_fn(move || {
            let term = open.pop()?;
            while open.peek() == Some(&term) {
                open.pop();
            }
            match &self[term] {
                Term::Map(_, args) => open.extend(args),
                other => open.extend(other.operands()),
            }
            Some(term)
        })
    }

    pub fn contains(&self, term: TermId, part: TermId) -> bool {
        self.descending([term]).find(|&below| below <= part) == Some(part)
    }

    /// `term` with the subterms in `replacements` replaced. The caller makes sure that no binder captures an axis.
    pub fn replace(&mut self, term: TermId, replacements: &FxHashMap<TermId, TermId>) -> TermId {
        let mut done = replacements.clone();
        for part in self.reachable([term]) {
            if !done.contains_key(&part) {
                let rebuilt = self[part].rebuilt(|operand| done[&operand], |_| None);
                done.insert(part, self.add(rebuilt));
            }
        }
        done[&term]
    }

    /// `term` with free axes replaced by indices, all at once. A binder that would capture one takes the lowest unused name.
    pub fn substitute(&mut self, term: TermId, values: &[(Axis, Index)]) -> TermId {
        self.substitute_in(term, values, &mut FxHashMap::default())
    }

    fn substitute_in(
        &mut self,
        term: TermId,
        values: &[(Axis, Index)],
        done: &mut FxHashMap<TermId, TermId>,
    ) -> TermId {
        if !values.iter().any(|(axis, _)| self.free(term).contains(axis)) {
            return term;
        }
        if let Some(&known) = done.get(&term) {
            return known;
        }
        let value_of = |axis| values.iter().find(|(a, _)| *a == axis).map(|(_, value)| value.clone());
        let rebuilt = match self[term].clone() {
            Term::Reduce(monoid, binder, body) => {
                let (binder, inner) = self.below_binder(term, binder, value_of);
                Term::Reduce(monoid, binder, self.substitute(body, &inner))
            }
            Term::Scan(scan) => {
                let (binder, mut inner) = self.below_binder(term, scan.binder, value_of);
                // The binder may be free in the position too, where it is another axis.
                inner.retain(|(axis, _)| *axis != scan.binder);
                inner.push((scan.binder, binder.into()));
                let elements = scan.elements.iter().map(|&element| self.substitute(element, &inner)).collect();
                let at = Term::Index(scan.at).rebuilt(|operand| self.substitute_in(operand, values, done), value_of);
                Term::Scan(Scan { binder, elements, at: at.indices()[0].clone(), ..*scan }.into())
            }
            other => other.rebuilt(|operand| self.substitute_in(operand, values, done), value_of),
        };
        let result = self.add(rebuilt);
        done.insert(term, result);
        result
    }

    /// A binder for `term` that captures none of the values, and what the axes below it become.
    fn below_binder(
        &self,
        term: TermId,
        binder: Axis,
        value_of: impl Fn(Axis) -> Option<Index>,
    ) -> (Axis, Vec<(Axis, Index)>) {
        let mut inner: Vec<_> = self.free(term).iter().map(|&a| (a, value_of(a).unwrap_or(a.into()))).collect();
        let taken = self.free_in(&inner.iter().map(|(_, value)| value.clone()).collect::<Vec<_>>());
        if !taken.contains(&binder) {
            return (binder, inner);
        }
        let name = (0..).find(|&name| taken.iter().all(|a| a.name != name)).unwrap_or_default();
        inner.push((binder, Axis { name, ..binder }.into()));
        (Axis { name, ..binder }, inner)
    }

    /// An integer term as an index, if it is one and small enough that a sum or product of two cannot overflow.
    pub fn as_index(&self, term: TermId) -> Option<Index> {
        let index = match &self[term] {
            Term::Const(Scalar::Int(value)) => Index::from(*value),
            Term::Index(index) if index.atoms() <= LARGEST_FOLDED => index.clone(),
            _ => return None,
        };
        let (low, high) = index.range();
        (low >= -(1 << 31) && high <= 1 << 31).then_some(index)
    }

    fn fold(&mut self, func: Func, args: &[TermId]) -> Option<TermId> {
        if let Some(values) = args.iter().map(|&arg| self.as_constant(arg)).collect::<Option<Vec<_>>>() {
            return Some(self.constant(func.apply(&values)));
        }
        let (first, last) = (args[0], args[args.len() - 1]);
        match (func, &self[first], &self[last]) {
            (Func::Select, Term::Const(holds), _) => return Some(args[if holds.to_i64() == 1 { 1 } else { 2 }]),
            (Func::Not, Term::Test(index), _) => return Some(self.add(Term::Test(-index.clone() - 1))),
            (Func::And | Func::Or, Term::Const(Scalar::Bool(holds)), _) => {
                return Some(if *holds == (func == Func::And) { last } else { first });
            }
            (Func::And | Func::Or, _, Term::Const(Scalar::Bool(_))) => return self.fold(func, &[last, first]),
            _ => {}
        }
        let (a, b) = (self.as_index(first)?, self.as_index(last)?);
        let folded = match (func, a.as_constant(), b.as_constant()) {
            (Func::Add, ..) => Term::Index(a + b),
            (Func::Sub, ..) => Term::Index(a - b),
            (Func::Neg, ..) => Term::Index(-a),
            (Func::Mul, Some(factor), _) => Term::Index(b * factor),
            (Func::Mul, _, Some(factor)) => Term::Index(a * factor),
            (Func::FloorDiv, _, Some(by @ 1..)) => Term::Index(a.floor_div(by)),
            (Func::Mod, _, Some(by @ 1..)) => Term::Index(a.modulo(by)),
            (Func::Le, ..) => Term::Test(b - a),
            (Func::Lt, ..) => Term::Test(b - a - 1),
            (Func::Cast(dtype), ..) => {
                let (low, high) = dtype.int_range()?;
                return (low <= a.range().0 && a.range().1 <= high).then_some(first);
            }
            _ => return None,
        };
        Some(self.add(folded))
    }
}

impl std::ops::Index<TermId> for Terms {
    type Output = Term;
    fn index(&self, term: TermId) -> &Term {
        &self.entries[term.0 as usize].term
    }
}

impl From<Terms> for Vec<Term> {
    fn from(terms: Terms) -> Self {
        terms.entries.into_iter().map(|entry| entry.term).collect()
    }
}

impl TryFrom<Vec<Term>> for Terms {
    type Error = String;
    fn try_from(list: Vec<Term>) -> Result<Self, String> {
        let mut terms = Terms::default();
        for (position, term) in list.into_iter().enumerate() {
            let well_formed = term.operands().iter().all(|operand| (operand.0 as usize) < position)
                && !matches!(&term, Term::Map(func, args) if func.arity() != args.len())
                && !matches!(&term, Term::Scan(scan) if scan.combine.width() != scan.elements.len());
            if !well_formed || terms.intern(term).0 as usize != position {
                return Err(format!("term {position} is malformed or repeats an earlier one"));
            }
        }
        Ok(terms)
    }
}

impl fmt::Display for TermId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}
