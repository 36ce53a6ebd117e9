//! The pairwise products that an einsum equation stands for.

use crate::op::Equation;
use superopt_ir::error::{Result, fail};

/// The product of all operands so far with the next one.
pub(crate) struct Step {
    /// The letters of the product so far.
    pub done: Vec<char>,
    /// Absent if the equation has one operand.
    pub next: Option<usize>,
    /// The letters that later operands or the result need, and their extents.
    pub kept: Vec<char>,
    pub shape: Vec<u64>,
    /// The other letters, and their extents.
    pub summed: Vec<char>,
    pub over: Vec<u64>,
}

impl Equation {
    /// Each letter with its extent, in order of first appearance. An extent of 1 broadcasts.
    pub(crate) fn extents(&self, shapes: &[&[u64]]) -> Result<Vec<(char, u64)>> {
        if self.operands.len() != shapes.len() {
            fail!(Shape, "the equation has {} operand(s), and the node has {}", self.operands.len(), shapes.len());
        }
        let mut extents: Vec<(char, u64)> = Vec::new();
        for (letters, shape) in self.operands.iter().zip(shapes) {
            if letters.len() != shape.len() || !letters.iter().all(char::is_ascii_alphabetic) {
                fail!(Shape, "the equation needs one letter for each axis of {shape:?}");
            }
            for (&letter, &extent) in letters.iter().zip(*shape) {
                let is_square = letters.iter().zip(*shape).all(|(l, e)| *l != letter || *e == extent);
                match extents.iter_mut().find(|(known, _)| *known == letter) {
                    _ if !is_square => fail!(Shape, "{letter:?} repeats over axes of different extents in {shape:?}"),
                    None => extents.push((letter, extent)),
                    Some((_, known @ 1)) => *known = extent,
                    Some((_, known)) if extent == 1 || extent == *known => {}
                    Some((_, known)) => fail!(Shape, "{letter:?} stands for both {known} and {extent} in {shapes:?}"),
                }
            }
        }
        for (position, letter) in self.result.iter().enumerate() {
            if self.result[..position].contains(letter) || extents.iter().all(|(known, _)| known != letter) {
                fail!(Shape, "the result's letter {letter:?} is repeated or is in no operand");
            }
        }
        Ok(extents)
    }

    /// The steps from left to right; the last gives the result.
    pub(crate) fn steps(&self, shapes: &[&[u64]]) -> Result<Vec<Step>> {
        let extents = self.extents(shapes)?;
        let extent = |letter: &char| extents.iter().find(|(known, _)| known == letter).map_or(1, |(_, extent)| *extent);
        let mut steps: Vec<Step> = Vec::new();
        for last in usize::from(shapes.len() > 1)..shapes.len() {
            let done = steps.last().map_or(&self.operands[0], |step| &step.kept).clone();
            let later = &self.operands[last + 1..];
            let present = extents
                .iter()
                .map(|(letter, _)| *letter)
                .filter(|l| done.contains(l) || self.operands[last].contains(l));
            let (mut kept, summed): (Vec<char>, Vec<char>) =
                present.partition(|letter| later.iter().chain([&self.result]).any(|letters| letters.contains(letter)));
            if later.is_empty() {
                kept.clone_from(&self.result);
            }
            let (shape, over) = (kept.iter().map(extent).collect(), summed.iter().map(extent).collect());
            steps.push(Step { done, next: (last > 0).then_some(last), kept, shape, summed, over });
        }
        Ok(steps)
    }
}
