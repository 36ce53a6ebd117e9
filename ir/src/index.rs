//! Index arithmetic over named axes, kept in a simplified, sorted form so that equal indices compare equal.

use crate::term::TermId;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};

/// A variable that ranges over `0..extent`. Two axes are the same only if both fields are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Axis {
    pub name: u32,
    pub extent: u64,
}

impl Axis {
    /// One for each extent, named by its position.
    pub fn of_shape(shape: &[u64]) -> Vec<Axis> {
        (0..).zip(shape).map(|(name, &extent)| Axis { name, extent }).collect()
    }
}

/// What an index is a weighted sum of. Division rounds down, and divisors are positive.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Atom {
    Axis(Axis),
    Div(Box<Index>, i64),
    Mod(Box<Index>, i64),
    /// The value of an integer term, which must lie in `0..extent` for every input.
    Data(TermId, u64),
}

/// `constant + Σ coefficient · atom`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Stored")]
pub struct Index {
    parts: Vec<(Atom, i64)>,
    constant: i64,
}

/// An index as a file gives it, with any numbers.
#[derive(Deserialize)]
struct Stored {
    parts: Vec<(Atom, i64)>,
    constant: i64,
}

impl TryFrom<Stored> for Index {
    type Error = &'static str;

    /// Inner indices have passed already.
    fn try_from(Stored { parts, constant }: Stored) -> Result<Index, Self::Error> {
        let widen = |(low, high): (i64, i64), (atom, coefficient): &(Atom, i64)| {
            let is_sane = match atom {
                Atom::Axis(Axis { extent, .. }) | Atom::Data(_, extent) => i64::try_from(*extent).is_ok(),
                Atom::Div(_, by) | Atom::Mod(_, by) => *by > 0,
            };
            let (from, to) = is_sane.then(|| atom.range())?;
            let (a, b) = (from.checked_mul(*coefficient)?, to.checked_mul(*coefficient)?);
            Some((low.checked_add(a.min(b))?, high.checked_add(a.max(b))?))
        };
        let range = parts.iter().try_fold((constant, constant), widen);
        range.map(|_| Index { parts, constant }).ok_or("an index exceeds 64 bits, or has a divisor below 1")
    }
}

pub fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}

impl Atom {
    fn range(&self) -> (i64, i64) {
        match self {
            Self::Axis(Axis { extent, .. }) | Self::Data(_, extent) => (0, (*extent as i64 - 1).max(0)),
            Self::Div(inner, by) => {
                let (low, high) = inner.range();
                (low.div_euclid(*by), high.div_euclid(*by))
            }
            Self::Mod(_, by) => (0, by - 1),
        }
    }
}

impl Index {
    /// The row-major offset of `indices` in a tensor of this shape.
    pub fn flatten(indices: &[Index], shape: &[u64]) -> Index {
        indices
            .iter()
            .zip(shape)
            .fold(Index::from(0), |offset, (index, &extent)| offset * extent as i64 + index.clone())
    }

    /// The inverse of `flatten`, for an offset that is in range.
    pub fn unflatten(&self, shape: &[u64]) -> Vec<Index> {
        let mut stride = 1;
        let mut indices = vec![Index::from(0); shape.len()];
        for (position, &extent) in shape.iter().enumerate().rev() {
            let extent = extent.max(1) as i64;
            indices[position] = self.floor_div(stride).modulo(extent);
            stride *= extent;
        }
        indices
    }

    pub fn parts(&self) -> &[(Atom, i64)] {
        &self.parts
    }

    pub fn constant(&self) -> i64 {
        self.constant
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.parts.is_empty().then_some(self.constant)
    }

    pub fn as_axis(&self) -> Option<Axis> {
        match (self.parts.as_slice(), self.constant) {
            ([(Atom::Axis(axis), 1)], 0) => Some(*axis),
            _ => None,
        }
    }

    /// Whether every atom is an axis.
    pub fn is_affine(&self) -> bool {
        self.parts.iter().all(|(atom, _)| matches!(atom, Atom::Axis(_)))
    }

    /// How much the index grows with each step along `axis`, unless a division or remainder involves it.
    /// Axes inside `Data` terms are not seen.
    pub fn stride(&self, axis: Axis) -> Option<i64> {
        self.parts.iter().try_fold(0, |stride, (atom, coefficient)| match atom {
            Atom::Axis(a) if *a == axis => Some(*coefficient),
            Atom::Div(inner, _) | Atom::Mod(inner, _) if inner.mentions(axis) => None,
            _ => Some(stride),
        })
    }

    /// How much the index grows with a step along `axis` at which no remainder wraps around and no quotient changes.
    pub fn slope(&self, axis: Axis) -> i64 {
        let of_atom = |atom: &Atom| match atom {
            Atom::Mod(inner, _) => inner.slope(axis),
            _ => i64::from(*atom == Atom::Axis(axis)),
        };
        self.parts
            .iter()
            .fold(0, |sum, (atom, coefficient)| sum.saturating_add(of_atom(atom).saturating_mul(*coefficient)))
    }

    /// Bounds on the value, both inclusive.
    pub fn range(&self) -> (i64, i64) {
        self.parts.iter().fold((self.constant, self.constant), |(low, high), (atom, coefficient)| {
            let (from, to) = atom.range();
            let (a, b) = (from.saturating_mul(*coefficient), to.saturating_mul(*coefficient));
            (low.saturating_add(a.min(b)), high.saturating_add(a.max(b)))
        })
    }

    /// Whether the value is known to be a multiple of `factor`.
    pub fn is_multiple_of(&self, factor: i64) -> bool {
        let mut residue = Index::from(self.constant);
        for (atom, coefficient) in &self.parts {
            let congruent = match atom {
                Atom::Mod(inner, by) if (by * coefficient) % factor == 0 => (**inner).clone(),
                _ => Index::from(atom.clone()),
            };
            residue = residue + congruent * *coefficient;
        }
        residue.constant % factor == 0 && residue.parts.iter().all(|(_, coefficient)| coefficient % factor == 0)
    }

    /// Calls `visit` on every atom, nested ones included.
    pub fn walk(&self, visit: &mut impl FnMut(&Atom)) {
        for (atom, _) in &self.parts {
            visit(atom);
            if let Atom::Div(inner, _) | Atom::Mod(inner, _) = atom {
                inner.walk(visit);
            }
        }
    }

    pub fn mentions(&self, axis: Axis) -> bool {
        let mut found = false;
        self.walk(&mut |atom| found |= *atom == Atom::Axis(axis));
        found
    }

    /// Replaces each `Axis` and `Data` atom for which `replace` has an answer, and simplifies.
    pub fn substitute(&self, replace: &mut impl FnMut(&Atom) -> Option<Index>) -> Index {
        self.parts.iter().fold(Index::from(self.constant), |sum, (atom, coefficient)| {
            let value = match atom {
                Atom::Div(inner, by) => inner.substitute(replace).floor_div(*by),
                Atom::Mod(inner, by) => inner.substitute(replace).modulo(*by),
                leaf => replace(leaf).unwrap_or_else(|| leaf.clone().into()),
            };
            sum + value * *coefficient
        })
    }

    /// The index with `axis` replaced by `value`.
    pub fn with(&self, axis: Axis, value: &Index) -> Index {
        self.substitute(&mut |atom| (*atom == Atom::Axis(axis)).then(|| value.clone()))
    }

    /// The value, given that of each `Axis` and `Data` atom.
    pub fn evaluate(&self, leaf: &mut impl FnMut(&Atom) -> i64) -> i64 {
        self.parts.iter().fold(self.constant, |sum, (atom, coefficient)| {
            sum + coefficient
                * match atom {
                    Atom::Div(inner, by) => inner.evaluate(leaf).div_euclid(*by),
                    Atom::Mod(inner, by) => inner.evaluate(leaf).rem_euclid(*by),
                    _ => leaf(atom),
                }
        })
    }

    pub fn floor_div(&self, by: i64) -> Index {
        let (whole, rest) = self.split(by);
        let (low, high) = rest.range();
        if low.div_euclid(by) == high.div_euclid(by) {
            return whole + low.div_euclid(by);
        }
        if let Some((factor, upper, _)) = rest.low_digit(by) {
            return whole + upper.floor_div(by / factor);
        }
        whole
            + match rest.lone_atom() {
                Some(Atom::Div(inner, first)) => inner.floor_div(first * by),
                Some(Atom::Mod(inner, period)) if period % by == 0 => inner.floor_div(by).modulo(period / by),
                _ => Atom::Div(Box::new(rest), by).into(),
            }
    }

    pub fn modulo(&self, by: i64) -> Index {
        let (_, rest) = self.split(by);
        let (low, high) = rest.range();
        if low.div_euclid(by) == high.div_euclid(by) {
            return rest - low.div_euclid(by) * by;
        }
        if let Some((factor, upper, digit)) = rest.low_digit(by) {
            return upper.modulo(by / factor) * factor + digit;
        }
        match rest.lone_atom() {
            Some(Atom::Mod(inner, period)) if period % by == 0 => inner.modulo(by),
            _ => Atom::Mod(Box::new(rest), by).into(),
        }
    }

    fn lone_atom(&self) -> Option<&Atom> {
        match (self.parts.as_slice(), self.constant) {
            ([(atom, 1)], 0) => Some(atom),
            _ => None,
        }
    }

    /// `(whole, rest)` with `self = whole * by + rest`.
    fn split(&self, by: i64) -> (Index, Index) {
        let (whole, rest): (Vec<_>, Vec<_>) = self.parts.iter().cloned().partition(|(_, c)| c % by == 0);
        let whole = whole.into_iter().map(|(atom, coefficient)| (atom, coefficient / by)).collect();
        (
            Index { parts: whole, constant: self.constant.div_euclid(by) },
            Index { parts: rest, constant: self.constant.rem_euclid(by) },
        )
    }

    /// `(factor, upper, digit)` with `self = upper * factor + digit`, `0 <= digit < factor`, and `factor` dividing `by`.
    fn low_digit(&self, by: i64) -> Option<(i64, Index, Index)> {
        let mut factors: Vec<i64> = self.parts.iter().map(|(_, c)| gcd(*c, by)).filter(|&g| g > 1).collect();
        factors.sort_unstable();
        factors.into_iter().rev().find_map(|factor| {
            let (upper, digit) = self.split(factor);
            let (low, high) = digit.range();
            (low >= 0 && high < factor).then_some((factor, upper, digit))
        })
    }

    fn add_parts(mut self, other: Index) -> Index {
        self.constant += other.constant;
        for (atom, coefficient) in other.parts {
            match self.parts.binary_search_by(|(a, _)| a.cmp(&atom)) {
                Ok(at) => self.parts[at].1 += coefficient,
                Err(at) => self.parts.insert(at, (atom, coefficient)),
            }
        }
        self.parts.retain(|(_, coefficient)| *coefficient != 0);
        self
    }

    /// Puts digits back together: `c·(x / c) + x % c` is `x`, and `c·(x / c % d) + x % c` is `x % (c·d)`.
    fn recombine(self) -> Index {
        for (at, (atom, weight)) in self.parts.iter().enumerate() {
            let Atom::Mod(inner, by) = atom else { continue };
            let mut partners = self.parts.iter().enumerate().filter(|(_, (_, c))| Some(*c) == weight.checked_mul(*by));
            let joined = partners.find_map(|(other, (partner, _))| {
                let quotient = inner.floor_div(*by);
                match partner {
                    _ if quotient.lone_atom() == Some(partner) => Some((other, (**inner).clone())),
                    Atom::Mod(upper, period) if **upper == quotient => {
                        Some((other, Atom::Mod(inner.clone(), by * period).into()))
                    }
                    _ => None,
                }
            });
            if let Some((other, whole)) = joined {
                let kept = self.parts.iter().enumerate().filter(|(i, _)| *i != at && *i != other);
                let rest = Index { parts: kept.map(|(_, part)| part.clone()).collect(), constant: self.constant };
                return rest + whole * *weight;
            }
        }
        self
    }
}

impl From<i64> for Index {
    fn from(constant: i64) -> Self {
        Index { parts: Vec::new(), constant }
    }
}

impl From<Atom> for Index {
    fn from(atom: Atom) -> Self {
        match atom {
            Atom::Axis(Axis { extent: 1, .. }) | Atom::Data(_, 1) => Index::from(0),
            atom => Index { parts: vec![(atom, 1)], constant: 0 },
        }
    }
}

impl From<Axis> for Index {
    fn from(axis: Axis) -> Self {
        Atom::Axis(axis).into()
    }
}

impl<T: Into<Index>> Add<T> for Index {
    type Output = Index;
    fn add(self, other: T) -> Index {
        self.add_parts(other.into()).recombine()
    }
}

impl<T: Into<Index>> Sub<T> for Index {
    type Output = Index;
    fn sub(self, other: T) -> Index {
        self.add(-other.into())
    }
}

impl Neg for Index {
    type Output = Index;
    fn neg(self) -> Index {
        self * -1
    }
}

impl Mul<i64> for Index {
    type Output = Index;
    fn mul(mut self, factor: i64) -> Index {
        self.parts.iter_mut().for_each(|(_, coefficient)| *coefficient *= factor);
        self.parts.retain(|(_, coefficient)| *coefficient != 0);
        self.constant *= factor;
        self
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "i{}", self.name)
    }
}

impl fmt::Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let operand = |inner: &Index| inner.as_axis().map_or_else(|| format!("({inner})"), |axis| axis.to_string());
        let mut summands: Vec<String> = (self.parts.iter())
            .map(|(atom, coefficient)| {
                let atom = match atom {
                    Atom::Axis(axis) => axis.to_string(),
                    Atom::Div(inner, by) => format!("({}/{by})", operand(inner)),
                    Atom::Mod(inner, by) => format!("({}%{by})", operand(inner)),
                    Atom::Data(term, _) => format!("{term}"),
                };
                if *coefficient == 1 { atom } else { format!("{coefficient}*{atom}") }
            })
            .collect();
        if self.constant != 0 || summands.is_empty() {
            summands.push(self.constant.to_string());
        }
        f.write_str(&summands.join(" + "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AXES: [Axis; 3] = [Axis { name: 0, extent: 12 }, Axis { name: 1, extent: 4 }, Axis { name: 2, extent: 7 }];

    /// A random index, with its value at `point` computed by plain arithmetic.
    fn random(rng: &mut fastrand::Rng, point: [i64; 3], depth: u32) -> (Index, i64) {
        if depth == 0 {
            let which = rng.usize(..3);
            return (AXES[which].into(), point[which]);
        }
        let (index, value) = random(rng, point, depth - 1);
        let n = [2, 3, 4, 6, 8, 12, 28][rng.usize(..7)];
        match rng.u8(..6) {
            0 => (index.floor_div(n), value.div_euclid(n)),
            1 => (index.modulo(n), value.rem_euclid(n)),
            2 => (index - n, value - n),
            3 => (-index, -value),
            _ => {
                let (other, more) = random(rng, point, depth - 1);
                (index * n + other, value * n + more)
            }
        }
    }

    #[test]
    fn simplifying_keeps_values_ranges_and_divisibility_true() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..30_000 {
            let point = AXES.map(|axis| rng.i64(0..axis.extent as i64));
            let (index, value) = random(&mut rng, point, 5);
            let leaf = &mut |atom: &Atom| if let Atom::Axis(a) = atom { point[a.name as usize] } else { 0 };
            assert_eq!(index.evaluate(leaf), value, "{index} at {point:?}");
            assert!(index.range().0 <= value && value <= index.range().1, "{index}");
            assert!(!index.is_multiple_of(4) || value % 4 == 0, "{index}");
        }
    }

    #[test]
    fn a_stored_index_must_have_a_value_everywhere() {
        let read = |index: &Index| serde_json::from_value::<Index>(serde_json::to_value(index).unwrap()).ok();
        let inner = || Box::new(Index::from(AXES[0]));
        let with = |atom: Atom, coefficient, constant| Index { parts: vec![(atom, coefficient)], constant };
        let largest = with(Atom::Mod(inner(), 5), 2, i64::MAX - 8);
        assert_eq!(read(&largest), Some(largest));
        for broken in [
            with(Atom::Mod(inner(), 5), 2, i64::MAX - 7),
            with(Atom::Div(inner(), 2), i64::MAX, 0),
            with(Atom::Div(inner(), 0), 1, 0),
            with(Atom::Mod(inner(), -3), 1, 0),
            with(Atom::Axis(Axis { name: 0, extent: u64::MAX }), 1, 0),
            with(Atom::Mod(with(Atom::Axis(AXES[0]), i64::MIN, 0).into(), 5), 1, 0),
        ] {
            assert_eq!(read(&broken), None, "{broken}");
        }
    }

    #[test]
    fn a_reshape_and_its_inverse_cancel() {
        let offset = Index::from(Axis { name: 0, extent: 210 });
        assert_eq!(Index::flatten(&offset.unflatten(&[5, 6, 7]), &[5, 6, 7]), offset);
        let indices = AXES.map(Index::from);
        assert_eq!(Index::flatten(&indices, &[12, 4, 7]).unflatten(&[12, 4, 7]), indices);
    }
}
