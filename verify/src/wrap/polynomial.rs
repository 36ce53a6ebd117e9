//! Addresses as polynomials in run-time sizes and digits, so that one comparison holds for all of them.

use std::collections::BTreeMap;
use std::ops::{Add, Mul, Sub};
use superopt_ir::scalar::Func;
use superopt_ir::size::{Bounds, Size};
use superopt_ir::thread::{Expr, Kernel, Ty};

/// It runs from 0 to `most`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Symbol {
    name: usize,
    most: u64,
}

/// The coefficient of each sorted product of symbols. None is 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Polynomial(BTreeMap<Vec<Symbol>, i128>);

/// The symbols so far. The first are the dims, less their least values.
#[derive(Clone)]
pub(super) struct Symbols {
    dims: Vec<Polynomial>,
    count: usize,
}

impl Symbols {
    pub fn new(bounds: &Bounds) -> Symbols {
        let mut symbols = Symbols { dims: Vec::new(), count: 0 };
        symbols.dims = bounds.iter().map(|&(low, high)| symbols.below(high - low + 1) + low).collect();
        symbols
    }

    pub fn below(&mut self, extent: u64) -> Polynomial {
        self.count += 1;
        let symbol = Symbol { name: self.count, most: extent.saturating_sub(1) };
        Polynomial::of((extent > 1).then(|| (vec![symbol], 1)))
    }

    /// Any row-major position in a box, and its digits.
    pub fn position(&mut self, extents: &[u64]) -> (Polynomial, Vec<Polynomial>) {
        let digits = Vec::from_iter(extents.iter().map(|&extent| self.below(extent)));
        (
            digits.iter().zip(extents).fold(0.into(), |all: Polynomial, (digit, &extent)| all * extent + digit.clone()),
            digits,
        )
    }

    pub fn size(&self, size: &Size) -> Polynomial {
        let term = |(first, dims): (i64, Vec<usize>)| {
            dims.iter().fold(Polynomial::number(first.into()), |product, &dim| product * self.dims[dim].clone())
        };
        size.terms().map(term).fold(0.into(), Add::add)
    }
}

impl Polynomial {
    fn of(terms: impl IntoIterator<Item = (Vec<Symbol>, i128)>) -> Polynomial {
        let mut all = BTreeMap::new();
        for (symbols, coefficient) in terms {
            let sum: &mut i128 = all.entry(symbols).or_default();
            *sum = sum.saturating_add(coefficient);
        }
        all.retain(|_, coefficient| *coefficient != 0);
        Polynomial(all)
    }

    fn number(value: i128) -> Polynomial {
        Polynomial::of([(Vec::new(), value)])
    }

    pub fn range(&self) -> (i128, i128) {
        self.0.iter().fold((0, 0), |(low, high), (symbols, &coefficient)| {
            let far = symbols.iter().fold(coefficient, |product, own| product.saturating_mul(own.most.into()));
            let near = if symbols.is_empty() { coefficient } else { 0 };
            (low.saturating_add(far.min(near)), high.saturating_add(far.max(near)))
        })
    }

    pub fn as_number(&self) -> Option<u64> {
        let (low, high) = self.range();
        u64::try_from(low).ok().filter(|_| low == high)
    }

    pub fn is_multiple_of(&self, factor: u64) -> bool {
        self.0.values().all(|coefficient| coefficient % i128::from(factor) == 0)
    }

    /// The quotient and the remainder, if those are polynomials.
    pub fn divided(&self, by: u64) -> Option<[Polynomial; 2]> {
        let by = i128::from(by.max(1));
        let whole =
            Polynomial::of(self.0.iter().filter(|(_, own)| *own % by == 0).map(|(key, own)| (key.clone(), own / by)));
        let (low, high) = (self.clone() - whole.clone() * Polynomial::number(by)).range();
        let quotient =
            (low.div_euclid(by) == high.div_euclid(by)).then(|| whole + Polynomial::number(low.div_euclid(by)))?;
        Some([quotient.clone(), self.clone() - quotient * Polynomial::number(by)])
    }

    /// Whether the two are at least 0 for the same values, because the other is a quotient of this one.
    pub fn has_sign_of(&self, other: &Polynomial) -> bool {
        let ratio = |(symbols, own): (&Vec<Symbol>, &i128)| u64::try_from(self.0.get(symbols)? / own).ok();
        let ratio = other.0.iter().find(|(symbols, _)| !symbols.is_empty()).and_then(ratio);
        self.divided(ratio.unwrap_or(1)).is_some_and(|[quotient, _]| quotient == *other)
    }
}

impl From<u64> for Polynomial {
    fn from(value: u64) -> Polynomial {
        Polynomial::number(value.into())
    }
}

impl<T: Into<Polynomial>> Add<T> for Polynomial {
    type Output = Polynomial;
    fn add(self, other: T) -> Polynomial {
        Polynomial::of(self.0.into_iter().chain(other.into().0))
    }
}

impl<T: Into<Polynomial>> Sub<T> for Polynomial {
    type Output = Polynomial;
    fn sub(self, other: T) -> Polynomial {
        self + other.into() * Polynomial::number(-1)
    }
}

impl<T: Into<Polynomial>> Mul<T> for Polynomial {
    type Output = Polynomial;
    fn mul(self, other: T) -> Polynomial {
        let other = other.into();
        Polynomial::of(self.0.iter().flat_map(|(a, x)| {
            other.0.iter().map(move |(b, y)| {
                let mut symbols = [&a[..], b].concat();
                symbols.sort_unstable();
                (symbols, x.saturating_mul(*y))
            })
        }))
    }
}

/// Gives expressions their values, if they are polynomials in which nothing overflows.
pub(super) struct Reader<'a> {
    pub kernel: &'a Kernel,
    pub symbols: Symbols,
    /// The values of some expressions, whatever is in them.
    pub given: Vec<(Expr, Polynomial)>,
}

impl Reader<'_> {
    pub fn value(&self, expr: &Expr) -> Option<Polynomial> {
        if let Some((_, value)) = self.given.iter().find(|(own, _)| own == expr) {
            return Some(value.clone());
        }
        let operands = expr.operands().map(|own| self.value(own)).collect::<Option<Vec<_>>>()?;
        let divided = |by: i64| operands[0].divided(by.try_into().ok()?).filter(|_| operands[0].range().0 >= 0);
        let value = match (expr, &operands[..]) {
            (Expr::I32(value), _) => Polynomial::number((*value).into()),
            (Expr::I64(value), _) => Polynomial::number((*value).into()),
            (Expr::Dim(dim), _) => self.symbols.dims.get(*dim as usize)?.clone(),
            (Expr::Resize(..), [a]) => a.clone(),
            (Expr::Quotient(_, by), _) => divided(*by)?[0].clone(),
            (Expr::Remainder(_, by), _) => divided(*by)?[1].clone(),
            (Expr::Apply(Func::Add, _), [a, b]) => a.clone() + b.clone(),
            (Expr::Apply(Func::Sub, _), [a, b]) => a.clone() - b.clone(),
            (Expr::Apply(Func::Mul, _), [a, b]) => a.clone() * b.clone(),
            _ => return None,
        };
        let (limit, (low, high)) =
            (if self.kernel.type_of(expr) == Ty::I32 { 1 << 31 } else { 1 << 63 }, value.range());
        (-limit <= low && high < limit).then_some(value)
    }

    pub fn is(&self, expr: &Expr, wanted: impl Into<Polynomial>) -> bool {
        self.value(expr) == Some(wanted.into())
    }

    /// What is at least 0 just where a comparison holds.
    fn margin(&self, condition: &Expr) -> Option<Polynomial> {
        let Expr::Apply(func @ (Func::Le | Func::Lt), sides) = condition else { return None };
        Some(self.value(&sides[1])? - self.value(&sides[0])? - u64::from(*func == Func::Lt))
    }

    /// Whether all the conditions hold just where all the margins are at least 0.
    pub fn hold_where(&self, conditions: &[&Expr], margins: &[Polynomial]) -> bool {
        let own = conditions.iter().flat_map(|own| conjuncts(own)).map(|own| self.margin(own));
        own.collect::<Option<Vec<_>>>().is_some_and(|own| are_same_margins(&own, margins))
    }
}

pub(super) fn are_same_margins(own: &[Polynomial], wanted: &[Polynomial]) -> bool {
    let holds = |margin: &Polynomial| margin.range().0 >= 0;
    own.iter().all(|own| holds(own) || wanted.iter().any(|wanted| own.has_sign_of(wanted)))
        && wanted.iter().all(|wanted| holds(wanted) || own.iter().any(|own| own.has_sign_of(wanted)))
}

pub(super) fn conjuncts(condition: &Expr) -> Vec<&Expr> {
    match condition {
        Expr::Apply(Func::And, both) => both.iter().flat_map(conjuncts).collect(),
        Expr::Bool(true) => Vec::new(),
        _ => vec![condition],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotients_and_ranges_are_true_at_every_point() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut symbols = Symbols::new(&[]);
        let all = [3, 4, 5].map(|extent| symbols.below(extent));
        let at = |own: &Polynomial, point: [i128; 3]| -> i128 {
            own.0
                .iter()
                .map(|(symbols, own)| symbols.iter().map(|one| point[one.name - 1]).product::<i128>() * own)
                .sum()
        };
        let mut divisions = 0;
        for _ in 0..2000 {
            let mut term = || all[rng.usize(..3)].clone() * Polynomial::number([-12, -1, 1, 1, 4, 12][rng.usize(..6)]);
            let own = term() * term() + term() + term() - rng.u64(..9);
            let (by, point) = ([4, 6, 12][rng.usize(..3)], [3, 4, 5].map(|extent| rng.i128(0..extent)));
            let (value, (low, high)) = (at(&own, point), own.range());
            assert!((low..=high).contains(&value));
            if let Some(both) = own.divided(by) {
                assert_eq!(both.map(|own| at(&own, point)), [value.div_euclid(by.into()), value.rem_euclid(by.into())]);
                divisions += 1;
            }
        }
        assert!(divisions > 200);
    }
}
