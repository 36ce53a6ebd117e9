//! The laws of index algebra: equations between sums of products that a rule cannot state, because they change indices
//! or take any number of factors. Each checks its own premises, and `verify/lemmas/algebra.smt2` proves its equation.

mod chunk;
mod contraction;
mod pick;
mod spread;

pub use contraction::{Contraction, Join, Mask, conjuncts, is_link};

use crate::derivation::Context;
use crate::dtype::Kind;
use crate::fusion::Product;
use crate::index::{Axis, Index};
use crate::normalise::inline;
use crate::scalar::{Func, Monoid};
use crate::term::{TensorId, Term, TermId, Terms};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::fmt;

const MOST_DEALT: u64 = 64;
const NO_TEST: &str = "no test along that axis is";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Law {
    /// Every read of a tensor becomes its definition, at the indices of the read.
    Inline(TensorId),
    /// A reduction becomes two, over the quotient and the remainder of its axis by this number.
    Split(u64),
    /// A reduction visits its axis with the quotient by this number changing fastest, and the remainder slowest.
    Turn(u64),
    /// A sum that a mask holds to one value of its axis is its body at that value.
    Pick,
    /// A sum of products is multiplied out in this order, each axis being summed as soon as it can be.
    Order(Vec<Join>),
    /// A sum over `j <= i` becomes one within the chunk of this length that holds `i`, and a state that a scan carries
    /// over the chunks before it.
    Chunk(u64),
    /// A sum becomes one for each remainder of its axis by this number, written out.
    Deal(u64),
    /// A matrix product's axis grows to this extent, with zeros in both operands.
    Extend(u64),
    /// A sum over this axis becomes one for each range of this length, written out. A term along it becomes a case for each.
    Ranges(Axis, u64),
    /// A test also demands that this axis is at least the first value at which the test holds.
    FromFirst(Axis),
    /// Or that it is at most the last.
    UpToLast(Axis),
    /// A sum goes inside the additions, and the factors free of its axis, that stand between it and a matrix product.
    Spread,
}

impl Law {
    /// The others change at most the order of a sum.
    pub fn moves_roundings(&self) -> bool {
        matches!(self, Self::Inline(_) | Self::Pick | Self::Order(_) | Self::Chunk(_) | Self::Spread)
    }

    pub fn bounds(&self) -> bool {
        matches!(self, Self::FromFirst(_) | Self::UpToLast(_))
    }

    /// The equal term, or the premise that fails.
    pub fn apply(&self, context: &mut Context, term: TermId) -> Result<TermId, &'static str> {
        match self {
            Self::Inline(tensor) => {
                let definition = context.definition(*tensor).ok_or("there is no such definition to put into")?;
                Ok(inline(&mut context.terms, term, definition))
            }
            Self::Split(by) => split(&mut context.terms, term, *by).ok_or("the number does not divide an axis of"),
            Self::Turn(by) => turn(&mut context.terms, term, *by).ok_or("the number does not divide an axis of"),
            Self::Deal(by) => deal(&mut context.terms, term, *by).ok_or("the number does not divide a sum's axis in"),
            Self::Extend(to) => extend(&mut context.terms, term, *to).ok_or("no shorter product is"),
            Self::Ranges(axis, length) => {
                in_ranges(&mut context.terms, term, *axis, *length).ok_or("no few ranges cover an axis of")
            }
            Self::FromFirst(axis) => bound(&mut context.terms, term, *axis, Monoid::Min).ok_or(NO_TEST),
            Self::UpToLast(axis) => bound(&mut context.terms, term, *axis, Monoid::Max).ok_or(NO_TEST),
            Self::Spread => spread::spread(&mut context.terms, term).ok_or("no offset product is summed in"),
            Self::Pick => pick::pick(context, term).ok_or("no mask picks one summand of"),
            Self::Order(joins) => {
                Contraction::of(context, term).ordered(context, joins).ok_or("that is no order of the factors of")
            }
            Self::Chunk(length) => chunk::chunk(context, term, *length).ok_or("no state can carry the chunks of"),
        }
    }
}

fn split(terms: &mut Terms, term: TermId, by: u64) -> Option<TermId> {
    let Term::Reduce(monoid, axis, body) = terms[term] else { return None };
    (axis.extent > 0 && axis.extent.is_multiple_of(by)).then(|| {
        let mut names = Names::above(terms, term);
        let (high, low) = (names.axis(axis.extent / by), names.axis(by));
        let body = terms.substitute(body, &[(axis, Index::from(high) * by as i64 + low)]);
        let inner = terms.reduce(monoid, low, body);
        terms.reduce(monoid, high, inner)
    })
}

fn turn(terms: &mut Terms, term: TermId, by: u64) -> Option<TermId> {
    let Term::Reduce(monoid, axis, body) = terms[term] else { return None };
    (axis.extent > 0 && axis.extent.is_multiple_of(by)).then(|| {
        let digits = Index::from(axis).unflatten(&[by, axis.extent / by]);
        let body = terms.substitute(body, &[(axis, digits[1].clone() * by as i64 + digits[0].clone())]);
        // A test for the end of the quotients no longer needs the remainder.
        let mut shorter = FxHashMap::default();
        for part in terms.reachable([body]) {
            if let Term::Test(margin) = &terms[part]
                && let whole = margin.floor_div(by as i64)
                && whole.atoms() < margin.atoms()
            {
                shorter.insert(part, terms.add(Term::Test(whole)));
            }
        }
        let body = terms.replace(body, &shorter);
        terms.reduce(monoid, axis, body)
    })
}

fn deal(terms: &mut Terms, term: TermId, by: u64) -> Option<TermId> {
    let Term::Reduce(Monoid::Sum, axis, body) = terms[term] else { return None };
    (axis.extent > by && axis.extent.is_multiple_of(by) && by <= MOST_DEALT).then_some(())?;
    let quotient = Names::above(terms, term).axis(axis.extent / by);
    let sum = |remainder: i64| {
        let body = terms.substitute(body, &[(axis, Index::from(quotient) * by as i64 + remainder)]);
        terms.reduce(Monoid::Sum, quotient, body)
    };
    let sums = Vec::from_iter((0..by as i64).map(sum));
    sums.into_iter().reduce(|done, next| terms.map(Func::Add, &[done, next]))
}

fn extend(terms: &mut Terms, term: TermId, extent: u64) -> Option<TermId> {
    let Product { axis, dtype, operands } = Product::of(terms, term)?;
    (0 < axis.extent && axis.extent <= extent && extent < 1 << 40).then_some(())?;
    let (longer, length) = (Axis { extent, ..axis }, axis.extent as i64);
    let is_inside = terms.add(Term::Test(Index::from(length - 1) - longer));
    let factors = operands.map(|operand| {
        let moved = terms.substitute(operand, &[(axis, Index::from(longer).modulo(length))]);
        let masked = contraction::masked(terms, is_inside, moved);
        terms.map(Func::Fit(dtype), &[masked])
    });
    let body = terms.map(Func::Mul, &factors);
    Some(terms.reduce(Monoid::Sum, longer, body))
}

/// The start and the length of each range, from the last, which may be shorter, to the first.
pub fn ranges(extent: u64, length: u64) -> impl DoubleEndedIterator<Item = (i64, u64)> {
    (0..extent.div_ceil(length)).rev().map(move |at| ((at * length) as i64, length.min(extent - at * length)))
}

fn in_ranges(terms: &mut Terms, term: TermId, axis: Axis, length: u64) -> Option<TermId> {
    (length > 0 && axis.extent.div_ceil(length) <= MOST_DEALT).then_some(())?;
    if let Term::Reduce(Monoid::Sum, binder, body) = terms[term]
        && binder == axis
    {
        let sum = |(start, extent): (i64, u64)| {
            let short = Axis { extent, ..axis };
            let body = terms.substitute(body, &[(axis, Index::from(short) + start)]);
            terms.reduce(Monoid::Sum, short, body)
        };
        let sums = Vec::from_iter(ranges(axis.extent, length).map(sum));
        return sums.into_iter().reduce(|done, next| terms.map(Func::Add, &[done, next]));
    }
    terms.free(term).contains(&axis).then_some(())?;
    ranges(axis.extent, length).rev().fold(None, |earlier, (start, extent)| {
        let own = terms.substitute(term, &[(axis, (Index::from(axis) - start).modulo(extent as i64) + start)]);
        let is_within = terms.add(Term::Test(Index::from(axis) - start));
        Some(earlier.map_or(own, |earlier| terms.map(Func::Select, &[is_within, own, earlier])))
    })
}

fn bound(terms: &mut Terms, test: TermId, axis: Axis, extreme: Monoid) -> Option<TermId> {
    (terms.kind(test) == Kind::Bool && terms.free(test).contains(&axis) && axis.extent < 1 << 30).then_some(())?;
    let other = Names::above(terms, test).axis(axis.extent);
    let holds = terms.substitute(test, &[(axis, other.into())]);
    let [here, there] = [axis, other].map(|own| terms.add(Term::Index(own.into())));
    let nowhere = terms.constant(extreme.identity(Kind::Int));
    let place = terms.map(Func::Select, &[holds, there, nowhere]);
    let end = terms.reduce(extreme, other, place);
    // Every element is compared with it, which 30 bits make cheaper. They keep every place, and an identity at its end.
    let bits = terms.int((1 << 30) - 1);
    let end = terms.map(Func::And, &[end, bits]);
    let is_within = terms.map(Func::Le, &if extreme == Monoid::Min { [end, here] } else { [here, end] });
    Some(terms.map(Func::And, &[test, is_within]))
}

/// A supply of axes that a term neither binds nor depends on.
#[derive(Clone, Copy)]
struct Names(u32);

impl Names {
    fn above(terms: &Terms, term: TermId) -> Names {
        let binders = terms.reachable([term]).into_iter().filter_map(|part| terms[part].binder());
        Names(binders.chain(terms.free(term).iter().copied()).map(|axis| axis.name + 1).max().unwrap_or(0))
    }

    fn axis(&mut self, extent: u64) -> Axis {
        self.0 += 1;
        Axis { name: self.0 - 1, extent }
    }
}

impl fmt::Display for Law {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Inline(_) => f.write_str("put in a definition"),
            Self::Split(by) => write!(f, "split the axis by {by}"),
            Self::Turn(by) => write!(f, "sum with the quotient by {by} innermost"),
            Self::Deal(by) => write!(f, "sum each remainder by {by} apart"),
            Self::Extend(to) => write!(f, "add zeros up to {to} summands"),
            Self::Ranges(_, length) => write!(f, "take the axis in ranges of {length}"),
            Self::FromFirst(_) => f.write_str("start where the mask first holds"),
            Self::UpToLast(_) => f.write_str("end where the mask last holds"),
            Self::Spread => f.write_str("sum a product apart from its offsets"),
            Self::Pick => f.write_str("read the one summand that the mask leaves"),
            Self::Order(_) => f.write_str("order the products"),
            Self::Chunk(1) => f.write_str("carry the sum as a scan"),
            Self::Chunk(length) => write!(f, "carry a state over chunks of {length}"),
        }
    }
}
