//! The summands that matrix instructions add. The tags have shown that the operands meet as they should.

use super::totals::{Cover, Shift};
use super::value::{Id, Value};
use super::{Checked, Checker, require};
use superopt_ir::dtype::DType;
use superopt_ir::family::Dot;
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::TermId;

/// The products of bf16 limbs that make up one of f32. The others are below its rounding.
pub(super) const LIMB_PAIRS: [[usize; 2]; 6] = [[0, 0], [0, 1], [1, 0], [1, 1], [0, 2], [2, 0]];
/// The first limb is clamped, so that it does not round to infinity.
pub(super) const LARGEST_BF16: f32 = f32::from_bits(0x7f7f_0000);
/// The bytes of each line that an instruction contracts.
const DEPTH_BYTES: i64 = 32;

impl<'k> Checker<'k> {
    /// What one instruction adds to the rows of one half, with its own left operand or another.
    pub fn products(&mut self, product: usize, half: usize, left: Option<&[Id]>, goal: usize) -> Checked<'k, Cover> {
        let left = left.unwrap_or(&self.run.products[product].left[half]).to_vec();
        let key = (product, left, goal);
        if let Some(known) = self.known.products.get(&key) {
            return known.clone();
        }
        let (spec, mut outcome) = (self.spec, Err("tensor cores add up something that is no product".into()));
        let term = self.reduction(goal).term;
        for dot in spec.dots.iter().filter(|dot| dot.term == term) {
            outcome = outcome.or_else(|_| self.products_of(dot, product, &key.1, goal));
        }
        let outcome = outcome.map_err(|doubt| doubt.at(self.run.products[product].stmt));
        self.known.products.insert(key, outcome.clone());
        outcome
    }

    fn products_of(&mut self, dot: &Dot, product: usize, left: &[Id], goal: usize) -> Checked<'k, Cover> {
        let (own, in_limbs) = (&self.run.products[product], dot.dtype == DType::F32);
        let (right, slab, dtype) = (own.right.clone(), own.label, if in_limbs { DType::Bf16 } else { dot.dtype });
        require((own.dtype, own.axis) == (dtype, Some(dot.contracted)), "the instruction is not the product's")?;
        // All of a sum's factors must have the same max.
        let max =
            self.reduction(goal).stream.map(|stream| stream.max).filter(|&max| !self.terms.contains(dot.right, max));
        let (mut cover, mut limbs) = (Cover::default(), [Vec::new(), Vec::new()]);
        for element in right {
            limbs[1].push(self.operand(element, (dot, dot.right), None, goal)?.1);
        }
        for &element in left {
            let (shift, limb) = self.operand(element, (dot, dot.left), max, goal)?;
            let label = slab.map_or_else(|| self.unlabelled(element).map(|(_, label)| label), Ok)?;
            let own = self.at_label(label, shift, goal)?;
            cover = self.merged(cover, own)?;
            limbs[0].push(limb);
        }
        if let (Some(slab), Some(places)) = (slab, &mut cover.places) {
            let note = self.run.labels[slab].note;
            let is_along = note.along == Some(dot.contracted) && dtype.bytes() == u64::from(note.bytes);
            require(is_along && note.at.iter().all(|(axis, _)| *axis == dot.contracted), "a label is not of a slab")?;
            places.offsets = (0..DEPTH_BYTES / dtype.bytes() as i64).map(|at| places.offsets[0] + at).collect();
        }
        // Four lanes hold each row.
        for mask in [1, 2].into_iter().filter(|_| slab.is_none()) {
            let route = self.threads.flip(mask);
            let others = self.moved(cover.clone(), route, goal)?;
            cover = self.merged(cover, others)?;
        }
        limbs.iter_mut().for_each(Vec::dedup);
        let ([left], [right]) = (&limbs[0][..], &limbs[1][..]) else { return Err("an operand mixes limbs".into()) };
        cover.limbs.extend(cover.places.take_if(|_| in_limbs).map(|places| ([*left, *right], places)));
        Ok(cover)
    }

    /// An element of an operand is its term, or 0 beyond the contracted axis. Gives its shift, and which limb it is.
    fn operand(
        &mut self,
        element: Id,
        (dot, term): (&Dot, TermId),
        max: Option<TermId>,
        goal: usize,
    ) -> Checked<'k, (Shift, usize)> {
        if let Some(&known) = self.known.operands.get(&(element, term, goal)) {
            return Ok(known);
        }
        let (axis, in_limbs) = (dot.contracted, dot.dtype == DType::F32);
        let known = match self.run.values[element] {
            Value::Unreached => (Shift::Any, 0),
            Value::Shared { place, .. } if !in_limbs => {
                self.arrives(place, term)?;
                self.arrives_as_zero(place, axis)?;
                (Shift::Any, 0)
            }
            _ => {
                let ((value, label), ends) = (self.unlabelled(element)?, self.known.goals[goal].ends.clone());
                let (value, limb) =
                    if in_limbs { self.limb(element).ok_or("an operand is no limb")? } else { (value, 0) };
                let mut context = self.context(label, term, &ends)?;
                context.coordinate(axis)?;
                context.max = max;
                let stmt = self.run.labels[label].stmt;
                let outcome = self.is_rounded(value, term, dot.dtype, &mut context);
                self.unless_impossible(outcome, &context).map_err(|doubt| doubt.at(stmt))?;
                self.beyond(label, axis, &ends, &mut |this, context| {
                    this.is_constant(value, Scalar::Int(0), axis, context)
                })
                .map_err(|doubt| doubt.at(stmt))?;
                (context.shift, limb)
            }
        };
        self.known.operands.insert((element, term, goal), known);
        Ok(known)
    }

    /// The value that a labelled element is a limb of, and how many limbs come before it.
    fn limb(&self, element: Id) -> Option<(Id, usize)> {
        let values = &self.run.values;
        let unrounded = |element| Some(values.call::<1>(self.unlabelled(element).ok()?.0, Func::Cast(DType::Bf16))?[0]);
        let own = unrounded(element)?;
        if let Some([rest, previous]) = values.call(own, Func::Sub) {
            let (whole, number) = self.limb(previous)?;
            return (Some(rest) == if number == 0 { Some(whole) } else { unrounded(previous) })
                .then_some((whole, number + 1));
        }
        let [below, low] = values.call(own, Func::Max)?;
        let [whole, high] = values.call(below, Func::Min)?;
        (values.is_real(low, -LARGEST_BF16) && values.is_real(high, LARGEST_BF16)).then_some((whole, 0))
    }

    /// Products of limbs count as one product where each pair of them has been added once.
    pub fn with_whole_limbs(&mut self, mut cover: Cover) -> Checked<'k, Cover> {
        let limbs = std::mem::take(&mut cover.limbs);
        let of_pair = |pair: [usize; 2]| limbs.iter().filter(move |(own, _)| *own == pair).map(|(_, places)| places);
        let is_whole = limbs.len() == LIMB_PAIRS.len() * of_pair([0, 0]).count()
            && LIMB_PAIRS.into_iter().all(|pair| of_pair(pair).eq(of_pair([0, 0])));
        require(is_whole, "a product lacks some products of its limbs")?;
        for own in of_pair([0, 0]) {
            cover.places = Some(cover.places.map_or(Ok(own.clone()), |all| self.threads.union(all, own))?);
        }
        Ok(cover)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// So the products of limbs that are left out come to little more than 2^-23 of the whole product.
    #[test]
    fn three_limbs_hold_every_significand() {
        let rounded = |value: f32| DType::Bf16.decode(DType::Bf16.encode(value));
        for whole in (1f32.to_bits()..2f32.to_bits()).map(f32::from_bits).chain([f32::MAX]) {
            let first = rounded(whole.min(LARGEST_BF16));
            let second = rounded(whole - first);
            let third = rounded(whole - first - second);
            assert_eq!(whole - first - second - third, 0.0);
            assert!(second.abs() <= whole / 255.0 && third.abs() <= whole / 65536.0, "{whole}");
        }
        assert!((0..3).all(|a| (0..3).all(|b| LIMB_PAIRS.contains(&[a, b]) == (a + b < 3))));
    }
}
