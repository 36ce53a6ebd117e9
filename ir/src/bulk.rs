//! How large inlining may make a term. Within these bounds, all later code may recurse over it and write it out.
//!
//! Counting terms is not enough: they are shared, but an index is a tree, and each substitution can multiply it.

use crate::dtype::Kind;
use crate::index::{Atom, Index};
use crate::term::{Term, TermId, Terms};
use rustc_hash::FxHashMap;

/// In the indices of one term.
const MOST_ATOMS: usize = 400;
/// Divisions and remainders within each other. A certificate with more is too deep for its JSON reader.
const MOST_NESTING: usize = 22;
const MOST_DEPTH: usize = 200;
const LONGEST_EXPRESSION: usize = 4000;

impl Index {
    /// How many atoms it has, nested ones included.
    pub fn atoms(&self) -> usize {
        let mut count = 0;
        self.walk(&mut |_| count += 1);
        count
    }

    pub fn nesting(&self) -> usize {
        let below = |(atom, _): &(Atom, i64)| match atom {
            Atom::Div(inner, _) | Atom::Mod(inner, _) => 1 + inner.nesting(),
            _ => 0,
        };
        self.parts().iter().map(below).max().unwrap_or(0)
    }
}

impl Term {
    pub fn atoms(&self) -> usize {
        self.indices().iter().map(Index::atoms).sum()
    }

    pub fn has_bulky_indices(&self) -> bool {
        self.atoms() > MOST_ATOMS || self.indices().iter().any(|index| index.nesting() > MOST_NESTING)
    }
}

impl Terms {
    /// Whether one of `parts`, as [`Terms::reachable`] gives them, is too large to be the result of inlining.
    pub fn is_bulky(&self, parts: &[TermId]) -> bool {
        let mut uses: FxHashMap<TermId, usize> = FxHashMap::default();
        parts.iter().flat_map(|&part| self[part].operands()).for_each(|operand| *uses.entry(operand).or_default() += 1);
        let mut measured: FxHashMap<TermId, (usize, usize)> = FxHashMap::default();
        parts.iter().any(|&part| {
            let (mut depth, mut length) = (1, 1);
            for operand in self[part].operands() {
                // A kernel keeps a shared number in a register, and writes a shared condition out each time.
                let is_kept = uses[&operand] > 1 && self.kind(operand) != Kind::Bool;
                depth = depth.max(1 + measured[&operand].0);
                length += if is_kept { 1 } else { measured[&operand].1 };
            }
            measured.insert(part, (depth, length));
            depth > MOST_DEPTH || length > LONGEST_EXPRESSION || self[part].has_bulky_indices()
        })
    }
}
