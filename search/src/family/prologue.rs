//! Moves small values that products wait for into a prologue, where a block computes each element once.

use rustc_hash::FxHashMap;
use std::sync::Arc;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::fusion::{Fusion, Piece, Product};
use superopt_ir::index::Axis;
use superopt_ir::program::Tensor;
use superopt_ir::term::{Term, TermId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prologue {
    None,
    /// The reductions inside operands, such as a row's norm.
    Reductions,
    /// The smaller operand of each product, if it is computed.
    Operands,
}

/// A value for the prologue: its term, its type, and the axis along which it should be contiguous.
type Choice = (TermId, DType, Option<Axis>);

impl Prologue {
    pub const ALL: [Prologue; 3] = [Self::None, Self::Reductions, Self::Operands];

    pub fn label(self) -> Option<&'static str> {
        match self {
            Self::None => None,
            Self::Reductions => Some("reductions first"),
            Self::Operands => Some("operands first"),
        }
    }

    /// `None` if the first piece has nothing of this kind that a block can compute alone.
    pub fn apply(self, original: &Arc<Fusion>) -> Option<Arc<Fusion>> {
        if self == Self::None {
            return Some(original.clone());
        }
        self.choose(original, &original.pieces[0]).first()?;
        original.pieces.iter().all(|piece| original.course(&piece.stores).is_none()).then_some(())?;
        let mut fusion = Fusion::clone(original);
        for (position, piece) in original.pieces.iter().enumerate() {
            let axes = original.axes(&piece.stores);
            let mut reads = FxHashMap::default();
            for (term, dtype, last) in self.choose(original, piece) {
                let mut along = axes.ordered(original.terms.free(term));
                along.sort_by_key(|&axis| Some(axis) == last);
                let name = if last.is_some() { "operand" } else { "row_total" }.to_owned();
                let (store, read) = fusion.name(Tensor::new(name, Vec::new(), dtype), &along, term);
                fusion.pieces[position].prologue.push(store);
                reads.insert(term, read);
            }
            for store in &mut fusion.pieces[position].stores {
                store.value = fusion.terms.replace(store.value, &reads);
            }
        }
        // A block has only its own tile of an axis on the grid, so its prologue cannot reduce along one.
        let is_whole = |piece: &Piece| {
            let grid = fusion.axes(&piece.stores).outer;
            fusion.axes(&piece.prologue).inner.iter().all(|axis| !grid.contains(axis))
        };
        fusion.pieces.iter().all(is_whole).then(|| Arc::new(fusion))
    }

    fn choose(self, fusion: &Fusion, piece: &Piece) -> Vec<Choice> {
        let terms = &fusion.terms;
        let inner = fusion.axes(&piece.stores).inner;
        let volume = |term| terms.free(term).iter().map(|axis| axis.extent as f64).product::<f64>();
        let mut chosen: Vec<Choice> = Vec::new();
        for product in fusion.needed(&piece.stores).into_iter().filter_map(|term| Product::of(terms, term)) {
            let [a, b] = product.operands;
            let smaller = if volume(a) <= volume(b) { a } else { b };
            let in_no_loop =
                |term, but| terms.free(term).iter().all(|&axis| Some(axis) == but || !inner.contains(&axis));
            if self == Self::Reductions {
                let is_total = |&term: &TermId| {
                    matches!(terms[term], Term::Reduce(..)) && terms.kind(term) == Kind::Real && in_no_loop(term, None)
                };
                chosen.extend(terms.reachable([smaller]).into_iter().filter(is_total).map(|t| (t, DType::F32, None)));
            } else if !matches!(terms[smaller], Term::Read(..)) && in_no_loop(smaller, Some(product.axis)) {
                chosen.push((smaller, product.dtype, Some(product.axis)));
            }
        }
        chosen.sort_unstable();
        chosen.dedup();
        // A value that is also needed unrounded, or in two types, stays where it is.
        let users = |term: TermId| {
            fusion.needed(&piece.stores).into_iter().filter(move |&user| terms[user].operands().contains(&term))
        };
        let is_only_operand = |term| users(term).count() == 1 && piece.stores.iter().all(|store| store.value != term);
        chosen.retain(|&(term, _, last)| last.is_none() || is_only_operand(term));
        let all = chosen.clone();
        chosen.retain(|&(term, ..)| all.iter().all(|&(other, ..)| other == term || !terms.contains(other, term)));
        chosen
    }
}
