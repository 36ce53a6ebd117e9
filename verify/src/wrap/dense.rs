//! Where each byte of a padded tensor lies in the caller's dense one.

use super::polynomial::{Polynomial, Symbols, are_same_margins};
use superopt_ir::program::Tensor;
use superopt_ir::size::Size;
use superopt_ir::thread::TensorMap;

#[derive(Clone)]
pub(super) struct Dense<'a> {
    pub padded: &'a Tensor,
    /// The true extents, within one box of sizes.
    pub shape: Vec<Size>,
}

impl Dense<'_> {
    pub fn whole(tensor: &Tensor) -> Dense<'_> {
        Dense { padded: tensor, shape: tensor.shape.iter().map(|&extent| extent.into()).collect() }
    }

    pub fn varying(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.shape.len()).filter(|&axis| self.shape[axis] != self.padded.shape[axis].into())
    }

    /// The bytes of what follows so many axes.
    fn bytes_after(&self, axes: usize) -> u64 {
        self.padded.shape[axes..].iter().product::<u64>() * self.padded.dtype.bytes()
    }

    /// The padded offset of any aligned access of so many bytes, if none can straddle an edge.
    pub fn any_offset(&self, bytes: u64, symbols: &mut Symbols) -> Option<Polynomial> {
        let outer = self.varying().next_back().map_or(0, |last| last + 1);
        let inner = self.bytes_after(outer);
        inner
            .is_multiple_of(bytes)
            .then(|| symbols.position(&[&self.padded.shape[..outer], &[inner / bytes]].concat()).0 * bytes)
    }

    /// The dense offset for a padded one, and the margins that are at least 0 if there is one.
    pub fn locate(&self, offset: &Polynomial, symbols: &Symbols) -> Option<(Polynomial, Vec<Polynomial>)> {
        let (mut dense, mut rest, mut margins, mut done) = (Polynomial::from(0), offset.clone(), Vec::new(), 0);
        for axis in self.varying() {
            let [between, within] = rest.divided(self.bytes_after(axis))?;
            let [digit, below] = within.divided(self.bytes_after(axis + 1))?;
            let (size, fixed) =
                (symbols.size(&self.shape[axis]), self.padded.shape[done..axis].iter().product::<u64>());
            (size.range().1 <= self.padded.shape[axis].into()).then_some(())?;
            margins.push(size.clone() - digit.clone() - 1);
            (dense, rest, done) = ((dense * fixed + between) * size + digit, below, axis + 1);
        }
        Some((dense * self.bytes_after(done) + rest, margins))
    }

    /// Whether `new` has just the true elements of the view that `old` has of the padded tensor.
    pub fn is_mapped(&self, [old, new]: [&TensorMap; 2], mut symbols: Symbols) -> Option<()> {
        let is_sane = new.shortenings.iter().all(|own| own.axis < new.extents.len() && own.capacity > 0);
        (is_sane && *old == TensorMap { shortenings: Vec::new(), ..new.clone() }).then_some(())?;
        let [extents, strides] = new.layout().map(|sizes| Vec::from_iter(sizes.iter().map(|size| symbols.size(size))));
        let (mut offsets, mut margins) = ([old.offset_bytes; 2].map(Polynomial::from), Vec::new());
        for (axis, &extent) in old.extents.iter().enumerate() {
            let steps = new.shortenings.iter().find(|own| own.axis == axis).map_or(extent, |own| own.capacity);
            let (at, _) = symbols.position(&[steps, extent / steps]);
            let is_legal = extents[axis].range().0 > 0 && (axis == 0 || strides[axis].is_multiple_of(16));
            (is_legal && extent.is_multiple_of(steps) && extents[axis].range().1 <= extent.into()).then_some(())?;
            offsets = [
                offsets[0].clone() + at.clone() * old.stride_bytes[axis],
                offsets[1].clone() + at.clone() * strides[axis].clone(),
            ];
            margins.push(extents[axis].clone() - at - 1);
        }
        let (dense, wanted) = self.locate(&offsets[0], &symbols)?;
        (dense == offsets[1] && are_same_margins(&margins, &wanted)).then_some(())
    }
}
