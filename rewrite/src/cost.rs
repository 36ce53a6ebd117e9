//! What extraction minimises.

use crate::neighbourhood::{Head, Neighbourhood};
use crate::volume;
use superopt_ir::scalar::Func;
use superopt_ir::term::{Term, TermId, Terms};

/// How much more a read counts inside a sum than after it.
const INSIDE_SUM: u128 = 16;
/// In multiply-adds on tensor cores: one pointwise operation, and writing and reading back one element.
const POINTWISE: u128 = 16;
const STORED: u128 = 256;
/// A reordering must leave at most this share of the work, in tenths.
const WORTHWHILE: u128 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Goal {
    /// As few factors inside sums as possible.
    Delay,
    /// As little arithmetic and traffic as possible.
    Reorder,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    work: u128,
    /// Breaks ties towards the term as written.
    novelty: u64,
    /// Where its first leaf was written; the type or axis of an operator has no place.
    place: Option<usize>,
    summands: u128,
    /// It is a pointwise function, which as a product's operand needs a definition of its own.
    is_computed: bool,
    is_operand: bool,
}

impl Goal {
    /// The cost of an operator that has `size` values and, if it is a reduction, `extent` summands for each.
    pub fn node(self, head: Head, [size, extent]: [u64; 2], operands: &[Cost], is_new: bool) -> Cost {
        let total = |part: fn(&Cost) -> u128| operands.iter().map(part).fold(0, u128::saturating_add);
        let (below, size) = (total(|cost| cost.work), u128::from(size));
        let summands = size * u128::from(extent);
        let own = match (self, head) {
            (Self::Delay, Head::Reduce(_)) => below.saturating_mul(INSIDE_SUM),
            (Self::Delay, Head::Fit) => u128::from(operands[0].is_computed),
            (Self::Delay, Head::Map(_)) => 0,
            (Self::Reorder, Head::Reduce(_)) => summands.saturating_add(STORED * size),
            (Self::Reorder, Head::Fit) => STORED * size * u128::from(operands[0].is_computed),
            (Self::Reorder, Head::Map(Func::Mul)) if operands.iter().all(|cost| cost.is_operand) => 0,
            (Self::Reorder, Head::Map(_)) => POINTWISE * size,
        };
        let places = operands.iter().filter_map(|cost| cost.place);
        let novelty = 1 + u64::from(is_new) + u64::from(!places.clone().is_sorted());
        Cost {
            work: below.saturating_add(own),
            novelty: operands.iter().map(|cost| cost.novelty).fold(novelty, u64::saturating_add),
            place: places.min(),
            summands: total(|cost| cost.summands).saturating_add(summands),
            is_computed: matches!(head, Head::Map(_)),
            is_operand: head == Head::Fit,
        }
    }

    /// The cost of a term as it stands. A read that was unfolded costs what its body does.
    pub fn as_written(self, terms: &Terms, around: &Neighbourhood, term: TermId) -> Cost {
        if let Some(head) = around.head(terms, term) {
            let operands: Vec<Cost> =
                terms[term].operands().iter().map(|&t| self.as_written(terms, around, t)).collect();
            let extent = if let Term::Reduce(_, axis, _) = terms[term] { axis.extent } else { 0 };
            return self.node(head, [volume(terms, term), extent], &operands, false);
        }
        match around.body_of(term) {
            Some(body) => Cost { novelty: 0, ..self.as_written(terms, around, body) },
            None => Cost {
                work: u128::from(self == Self::Delay && terms.as_constant(term).is_none()),
                place: around.place(term),
                ..Cost::default()
            },
        }
    }

    pub fn is_gain(self, before: Cost, after: Cost) -> bool {
        let is_less = |after: u128, before: u128| after.saturating_mul(10) <= before.saturating_mul(WORTHWHILE);
        match self {
            Self::Delay => after.work < before.work,
            Self::Reorder if before.summands == 0 => after.work < before.work,
            Self::Reorder => after.work < before.work && is_less(after.summands, before.summands),
        }
    }
}
