//! Parts the offsets of a guarded access into lattices, by cutting its axes until no guard or division is left.

use super::obligation::Condition;
use superopt_ir::index::{Atom, Axis, Index, gcd};

/// An access for each point of the axes at which the guard holds.
#[derive(Clone)]
pub(super) struct Accesses {
    pub axes: Vec<Axis>,
    pub guard: Condition,
    pub offset: Index,
}

/// The offsets `first + Σ stride · i` for each `i < extent`, repeats included.
pub(super) struct Lattice {
    pub first: i64,
    /// Each stride with its extent, in rising order. None is negative.
    pub steps: Vec<(i64, u64)>,
}

enum Cut {
    /// Into the values below this one, and the others.
    At(Axis, u64),
    /// Into two digits, of which the lower has this extent.
    Digits(Axis, u64),
}

/// What is left of a guard after all that the ranges of its indices decide.
fn undecided(guard: &Condition) -> Result<Condition, bool> {
    match guard {
        Condition::AtLeastZero(index) => match index.range() {
            (0.., _) => Err(true),
            (_, ..0) => Err(false),
            _ => Ok(guard.clone()),
        },
        Condition::All(parts) => {
            let open = parts.iter().map(undecided).filter(|part| *part != Err(true)).collect::<Result<Vec<_>, _>>()?;
            if open.is_empty() { Err(true) } else { Ok(Condition::All(open)) }
        }
        Condition::Not(inner) => undecided(inner).map(Condition::not).map_err(|holds| !holds),
        Condition::Open => Ok(Condition::Open),
    }
}

fn changed(guard: &Condition, change: &impl Fn(&Index) -> Index) -> Condition {
    match guard {
        Condition::AtLeastZero(index) => Condition::AtLeastZero(change(index)),
        Condition::All(parts) => Condition::All(parts.iter().map(|part| changed(part, change)).collect()),
        Condition::Not(inner) => changed(inner, change).not(),
        Condition::Open => Condition::Open,
    }
}

/// The axis that moves an index most, and its coefficient.
fn widest(index: &Index) -> Option<(Axis, i64)> {
    let axes = index
        .parts()
        .iter()
        .filter_map(|(atom, by)| if let Atom::Axis(axis) = atom { Some((*axis, *by)) } else { None });
    axes.max_by_key(|(axis, by)| by.unsigned_abs().saturating_mul(axis.extent - 1))
}

/// A cut towards settling the sign of an index that has no divisions.
fn cut_for_sign(index: &Index) -> Option<Cut> {
    let (axis, by) = widest(index)?;
    let (low, high) = index.with(axis, &0.into()).range();
    // Where the sign changes for each end of the range of the rest.
    let changes = [low, high].map(|rest| if by > 0 { -rest.div_euclid(by) } else { rest.div_euclid(-by) + 1 });
    let inside = changes.into_iter().find(|at| (1..axis.extent as i64).contains(at));
    Some(Cut::At(axis, inside.map_or(axis.extent / 2, |at| at as u64)))
}

/// A cut towards removing an innermost division.
fn cut_for_division(index: &Index) -> Option<Cut> {
    index.parts().iter().find_map(|(atom, _)| {
        let (Atom::Div(inner, by) | Atom::Mod(inner, by)) = atom else { return None };
        cut_for_division(inner).or_else(|| {
            let (axis, coefficient) = widest(inner)?;
            match (by / gcd(coefficient, *by)) as u64 {
                period if period >= axis.extent || period == 1 => {
                    cut_for_sign(&((**inner).clone() - (inner.range().0.div_euclid(*by) + 1) * by))
                }
                period if axis.extent.is_multiple_of(period) => Some(Cut::Digits(axis, period)),
                period => Some(Cut::At(axis, axis.extent / period * period)),
            }
        })
    })
}

impl Accesses {
    /// The same with `value` in place of an axis, which is made of the `new` ones.
    pub fn with(&self, axis: Axis, value: &Index, new: &[Axis]) -> Accesses {
        let axes = self.axes.iter().filter(|&&own| own != axis).chain(new).copied().collect();
        let change = |index: &Index| index.with(axis, value);
        Accesses { axes, guard: changed(&self.guard, &change), offset: change(&self.offset) }
    }

    /// `None` if that takes more cuts than are left.
    pub fn lattices(self, cuts_left: &mut u64) -> Option<Vec<Lattice>> {
        let (mut open, mut lattices) = (vec![self], Vec::new());
        while let Some(mut part) = open.pop() {
            let cut = match undecided(&part.guard) {
                Err(false) => continue,
                Err(true) if part.offset.is_affine() => {
                    lattices.push(part.lattice()?);
                    continue;
                }
                Err(true) => {
                    part.guard = Condition::TRUE;
                    cut_for_division(&part.offset)?
                }
                Ok(guard) => {
                    part.guard = guard;
                    let index = *part.guard.indices().first()?;
                    cut_for_division(index).or_else(|| cut_for_sign(index))?
                }
            };
            *cuts_left = cuts_left.checked_sub(1)?;
            match cut {
                Cut::At(axis, at) => open.extend([(0, at), (at, axis.extent - at)].map(|(first, extent)| {
                    let own = Axis { extent, ..axis };
                    part.with(axis, &(Index::from(own) + first as i64), &[own])
                })),
                Cut::Digits(axis, extent) => {
                    let name = part.axes.iter().map(|own| own.name).max()? + 1;
                    let (upper, lower) = (Axis { extent: axis.extent / extent, ..axis }, Axis { name, extent });
                    open.push(part.with(axis, &(Index::from(upper) * extent as i64 + lower), &[upper, lower]));
                }
            }
        }
        Some(lattices)
    }

    fn lattice(&self) -> Option<Lattice> {
        let step = |axis: &Axis| Some((self.offset.stride(*axis)?.abs(), axis.extent));
        let mut steps = self.axes.iter().filter(|axis| axis.extent > 1).map(step).collect::<Option<Vec<_>>>()?;
        steps.sort_unstable();
        Some(Lattice { first: self.offset.range().0, steps })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AXES: [Axis; 3] = [Axis { name: 0, extent: 23 }, Axis { name: 1, extent: 4 }, Axis { name: 2, extent: 12 }];

    fn random(rng: &mut fastrand::Rng, depth: u32) -> Index {
        let part = |rng: &mut fastrand::Rng| match rng.u32(..if depth == 0 { 1 } else { 3 }) {
            0 => AXES[rng.usize(..3)].into(),
            1 => random(rng, depth - 1).floor_div(rng.i64(2..20)),
            _ => random(rng, depth - 1).modulo(rng.i64(2..20)),
        };
        part(rng) * rng.i64(-9..9) + part(rng) * rng.i64(-9..9) + rng.i64(-30..30)
    }

    #[test]
    fn lattices_hold_each_offset_as_often_as_it_is_accessed() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            let [offset, a, b, c] = [2, 0, 1, 1].map(|depth| random(&mut rng, depth));
            let mut wanted = Vec::new();
            for point in 0..23 * 4 * 12 {
                let digits = [point / 48, point / 12 % 4, point % 12];
                let at = |index: &Index| {
                    index.evaluate(&mut |atom| if let Atom::Axis(own) = atom { digits[own.name as usize] } else { 0 })
                };
                wanted.extend((at(&a) >= 0 && (at(&b) >= 0 || at(&c) >= 0)).then(|| at(&offset)));
            }
            let [a, b, c] = [a, b, c].map(Condition::AtLeastZero);
            let accesses = Accesses { axes: AXES.to_vec(), guard: Condition::All(vec![a, b.or(c)]), offset };
            let offsets = |Lattice { first, steps }| {
                steps.into_iter().fold(vec![first], |all, (stride, extent)| {
                    all.iter().flat_map(|from| (0..extent as i64).map(move |at| from + at * stride)).collect()
                })
            };
            let mut found = Vec::from_iter(accesses.lattices(&mut 9999).unwrap().into_iter().flat_map(offsets));
            [&mut found, &mut wanted].into_iter().for_each(|all| all.sort_unstable());
            assert_eq!(found, wanted);
        }
    }
}
