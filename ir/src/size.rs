//! Run-time dims, and the sizes that depend on them: polynomials with whole coefficients.

use crate::error::{Result, fail};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::{Add, Mul, Sub};

/// The most dims that a graph may have.
pub const DIMS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dim {
    pub name: String,
    pub min: u64,
    pub max: u64,
    /// Sorted, distinct and not empty.
    pub tune: Vec<u64>,
}

/// The power of each dim in a term.
type Powers = [u8; DIMS];

/// The least and the greatest value of each dim.
pub type Bounds = [(u64, u64)];

/// Terms are sorted and none is 0, so sizes are equal if they are for all values of the dims.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size(Vec<(Powers, i64)>);

impl Size {
    fn of(terms: impl IntoIterator<Item = (Powers, i64)>) -> Size {
        let mut sums: BTreeMap<Powers, i64> = BTreeMap::new();
        for (powers, coefficient) in terms {
            sums.entry(powers).and_modify(|sum| *sum = sum.saturating_add(coefficient)).or_insert(coefficient);
        }
        Size(sums.into_iter().filter(|&(_, coefficient)| coefficient != 0).collect())
    }

    pub fn dim(dim: usize) -> Size {
        Size(vec![(std::array::from_fn(|other| u8::from(other == dim)), 1)])
    }

    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Size {
        sizes.into_iter().fold(1.into(), |product, size| &product * size)
    }

    /// Each term's coefficient, and its dims as often as they are factors. The constant comes last.
    pub fn terms(&self) -> impl Iterator<Item = (i64, Vec<usize>)> {
        let factors = |powers: &Powers| (0..DIMS).flat_map(|dim| vec![dim; powers[dim].into()]).collect();
        self.0.iter().rev().map(move |(powers, coefficient)| (*coefficient, factors(powers)))
    }

    fn constant(&self) -> i64 {
        self.0.first().filter(|(powers, _)| *powers == [0; DIMS]).map_or(0, |&(_, value)| value)
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.0.iter().all(|(powers, _)| *powers == [0; DIMS]).then(|| self.constant())
    }

    pub fn varies(&self) -> bool {
        self.as_constant().is_none()
    }

    fn values(&self, dim: impl Fn(usize) -> u64) -> impl Iterator<Item = i64> {
        self.terms().map(move |(first, dims)| dims.iter().fold(first, |value, &d| value.saturating_mul(dim(d) as i64)))
    }

    pub fn at(&self, dims: &[u64]) -> i64 {
        self.values(|dim| dims[dim]).fold(0, i64::saturating_add)
    }

    /// No partial sum or product in its evaluation is larger than this.
    pub fn magnitude(&self, bounds: &Bounds) -> u64 {
        self.values(|dim| bounds[dim].1.max(2)).map(i64::unsigned_abs).fold(0, u64::saturating_add)
    }

    pub fn substitute(&self, dim: impl Fn(usize) -> Size) -> Size {
        let term = |(first, dims): (i64, Vec<usize>)| dims.iter().fold(first.into(), |term: Size, &d| &term * &dim(d));
        Size::of(self.terms().flat_map(|found| term(found).0))
    }

    /// With a number for each dim that has only one value.
    pub fn within(&self, bounds: &Bounds) -> Size {
        self.substitute(|dim| if bounds[dim].0 == bounds[dim].1 { bounds[dim].0.into() } else { Size::dim(dim) })
    }

    /// Limits on its values, which are reached if it is linear or has no negative coefficient.
    pub fn range(&self, bounds: &Bounds) -> (i64, i64) {
        let from_least = self.substitute(|dim| &Size::dim(dim) + &bounds[dim].0.into());
        let least = from_least.constant();
        let changes = &from_least - &least.into();
        let changes = changes.values(|dim| bounds[dim].1 - bounds[dim].0);
        changes.fold((least, least), |(low, high), by| (low.saturating_add(by.min(0)), high.saturating_add(by.max(0))))
    }

    /// The quotient, if there is no remainder.
    pub fn divided(&self, by: &Size) -> Option<Size> {
        const MOST_STEPS: usize = 1000;
        let (&(leading, factor), mut rest, mut quotient) = (by.0.last()?, self.clone(), Size::default());
        for _ in 0..MOST_STEPS {
            let Some(&(mut powers, coefficient)) = rest.0.last() else { return Some(quotient) };
            for (power, less) in powers.iter_mut().zip(leading) {
                *power = power.checked_sub(less)?;
            }
            let term = Size(vec![(powers, coefficient.checked_div(factor).filter(|_| coefficient % factor == 0)?)]);
            (rest, quotient) = (&rest - &(&term * by), &quotient + &term);
        }
        None
    }

    /// The quotient rounded up, if that is a polynomial.
    pub fn div_ceil(&self, by: i64) -> Option<Size> {
        let varying = (self - &self.constant().into()).divided(&by.into())?;
        Some(&varying - &(-self.constant()).div_euclid(by).into())
    }

    /// As a formula, which is also one in C.
    pub fn show(&self, name: impl Fn(usize) -> String) -> String {
        let mut terms: Vec<_> = self.terms().collect();
        terms.sort_by_key(|(coefficient, _)| *coefficient < 0);
        let mut text = String::new();
        for (coefficient, dims) in terms {
            let number = (coefficient.abs() != 1 || dims.is_empty()).then(|| coefficient.unsigned_abs().to_string());
            text += if coefficient < 0 { "-" } else { "+" };
            text += &number.into_iter().chain(dims.into_iter().map(&name)).collect::<Vec<_>>().join("*");
        }
        if text.is_empty() { "0".into() } else { text.trim_start_matches('+').into() }
    }
}

impl From<i64> for Size {
    fn from(value: i64) -> Size {
        Size::of([([0; DIMS], value)])
    }
}

impl From<u64> for Size {
    fn from(value: u64) -> Size {
        (value as i64).into()
    }
}

impl From<i32> for Size {
    fn from(value: i32) -> Size {
        i64::from(value).into()
    }
}

impl Add for &Size {
    type Output = Size;
    fn add(self, other: &Size) -> Size {
        Size::of(self.0.iter().chain(&other.0).copied())
    }
}

impl Sub for &Size {
    type Output = Size;
    fn sub(self, other: &Size) -> Size {
        self + &(other * &Size::from(-1))
    }
}

impl Mul for &Size {
    type Output = Size;
    fn mul(self, other: &Size) -> Size {
        let times = |(a, x): &(Powers, i64), (b, y): &(Powers, i64)| {
            (std::array::from_fn(|dim| a[dim].saturating_add(b[dim])), x.saturating_mul(*y))
        };
        Size::of(self.0.iter().flat_map(|a| other.0.iter().map(move |b| times(a, b))))
    }
}

pub fn show_shape(shape: &[Size], dims: &[Dim]) -> String {
    format!("[{}]", shape.iter().map(|size| size.show(|dim| dims[dim].name.clone())).collect::<Vec<_>>().join(", "))
}

pub fn shape_at(shape: &[Size], dims: &[u64]) -> Vec<u64> {
    shape.iter().map(|size| size.at(dims) as u64).collect()
}

/// Checks that there is one size for each dim, within its range.
pub fn check(dims: &[Dim], sizes: &[u64]) -> Result<()> {
    if sizes.len() != dims.len() {
        fail!(Shape, "expected {} run-time size(s), and got {}", dims.len(), sizes.len());
    }
    match dims.iter().zip(sizes).find(|(dim, size)| !(dim.min..=dim.max).contains(size)) {
        Some((Dim { name, min, max, .. }, size)) => fail!(Shape, "{name} must be from {min} to {max}, and is {size}"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_and_quotients_agree_with_evaluation() {
        let mut rng = fastrand::Rng::with_seed(1);
        let bounds = [(0, 5), (2, 7)];
        for _ in 0..500 {
            let mut factor = || &(&Size::dim(rng.usize(..2)) * &rng.i64(-3..4).into()) + &rng.i64(-4..5).into();
            let (a, b) = (&factor() * &factor(), &factor() + &factor());
            let (product, at) = (&a * &b, [rng.u64(0..=5), rng.u64(2..=7)]);
            assert_eq!(product.at(&at), a.at(&at) * b.at(&at));
            assert!((product.range(&bounds).0..=product.range(&bounds).1).contains(&product.at(&at)));
            assert_eq!(product.divided(&b), (b != 0.into()).then_some(a.clone()));
            assert!(a.div_ceil(2).is_none_or(|half| half.at(&at) == (a.at(&at) + 1).div_euclid(2)));
        }
    }
}
