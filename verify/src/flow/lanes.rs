//! An integer for each lane of a warp.

pub(super) const LANES: usize = 32;
pub(super) const ALL: u32 = u32::MAX;

/// The lanes of a mask, lowest first.
pub(super) fn each_lane(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Lanes {
    Same(i64),
    Each(Box<[i64; LANES]>),
}

impl Lanes {
    #[inline]
    pub fn at(&self, lane: usize) -> i64 {
        match self {
            Self::Same(value) => *value,
            Self::Each(values) => values[lane % LANES],
        }
    }

    /// The value, if these lanes agree on it.
    pub fn uniform(&self, mask: u32) -> Option<i64> {
        let first = self.at(mask.trailing_zeros() as usize);
        (matches!(self, Self::Same(_)) || each_lane(mask).all(|lane| self.at(lane) == first)).then_some(first)
    }

    #[inline]
    pub fn lanes_where(&self, holds: impl Fn(i64) -> bool) -> u32 {
        match self {
            Self::Same(value) => ALL * u32::from(holds(*value)),
            Self::Each(values) => values.iter().rev().fold(0, |mask, value| mask << 1 | u32::from(holds(*value))),
        }
    }

    #[inline]
    pub fn zip(self, other: Lanes, combine: impl Fn(i64, i64) -> i64) -> Lanes {
        Lanes::Each(match (self, other) {
            (Self::Same(a), Self::Same(b)) => return Lanes::Same(combine(a, b)),
            (Self::Each(mut all), Self::Same(b)) => {
                all.iter_mut().for_each(|a| *a = combine(*a, b));
                all
            }
            (Self::Same(a), Self::Each(mut all)) => {
                all.iter_mut().for_each(|b| *b = combine(a, *b));
                all
            }
            (Self::Each(mut all), Self::Each(others)) => {
                all.iter_mut().zip(others.iter()).for_each(|(a, b)| *a = combine(*a, *b));
                all
            }
        })
    }

    #[inline]
    pub fn fits_32_bits(&self) -> bool {
        let excess = |value: &i64| value.wrapping_add(1 << 31) as u64 >> 32;
        match self {
            Self::Same(value) => excess(value) == 0,
            Self::Each(values) => values.iter().fold(0, |all, value| all | excess(value)) == 0,
        }
    }

    pub fn blend(&self, mask: u32, otherwise: &Lanes) -> Lanes {
        Lanes::Each(Box::new(std::array::from_fn(|lane| if mask >> lane & 1 == 1 { self } else { otherwise }.at(lane))))
    }
}
