//! A fusion: the mathematics of one kernel, with every tensor that stays on chip inlined.

use crate::dtype::DType;
use crate::index::{Atom, Axis, Index};
use crate::program::Tensor;
use crate::scalar::{Func, Monoid};
use crate::term::{TensorId, Term, TermId, Terms};
use serde::{Deserialize, Serialize};

/// `tensor[offset] = value`, for all values of the offset's axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Store {
    pub tensor: TensorId,
    pub offset: Index,
    pub value: TermId,
}

/// Stores that the same blocks compute. The pieces of a fusion share only their launch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Piece {
    /// Values that each block first puts in shared memory. They are read only at the offset they are stored at.
    pub prologue: Vec<Store>,
    pub stores: Vec<Store>,
}

/// Every read has one index, a row-major offset.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fusion {
    pub tensors: Vec<Tensor>,
    pub terms: Terms,
    pub pieces: Vec<Piece>,
}

/// A read or a store.
#[derive(Clone, Debug)]
pub struct Access {
    pub tensor: TensorId,
    pub offset: Index,
    pub axes: Vec<Axis>,
    /// `None` for a store.
    pub read: Option<TermId>,
}

/// A sum over `axis` of the product of two operands, each of which may be rounded to `dtype`.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub axis: Axis,
    pub dtype: DType,
    pub operands: [TermId; 2],
}

/// The axes of some stores, and which of them must not share threads.
#[derive(Clone, Debug)]
pub struct Axes {
    /// Stored and never reduced, so that blocks can share them out. The most contiguous comes last.
    pub outer: Vec<Axis>,
    /// Reduced or scanned somewhere. One that is stored as well is a row held between passes.
    pub inner: Vec<Axis>,
    /// The sets of axes that are free together in some term or store.
    together: Vec<Vec<Axis>>,
}

impl Fusion {
    pub fn tensor(&self, tensor: TensorId) -> &Tensor {
        &self.tensors[tensor.0 as usize]
    }

    pub fn add_tensor(&mut self, tensor: Tensor) -> TensorId {
        self.tensors.push(tensor);
        TensorId(self.tensors.len() as u32 - 1)
    }

    /// Every term that the stores need, operands first.
    pub fn needed(&self, stores: &[Store]) -> Vec<TermId> {
        self.terms.reachable(stores.iter().map(|store| store.value))
    }

    pub fn access(&self, tensor: TensorId, offset: &Index, read: Option<TermId>) -> Access {
        Access { tensor, offset: offset.clone(), axes: self.terms.free_in(std::slice::from_ref(offset)), read }
    }

    /// The reads that the stores need, then the stores.
    pub fn accesses(&self, stores: &[Store]) -> Vec<Access> {
        let reads = self.needed(stores).into_iter().filter_map(|term| match &self.terms[term] {
            Term::Read(tensor, indices, _) => Some(self.access(*tensor, &indices[0], Some(term))),
            _ => None,
        });
        reads.chain(stores.iter().map(|store| self.access(store.tensor, &store.offset, None))).collect()
    }

    /// The most bytes of its tensor that an access reaches.
    pub fn bytes(&self, access: &Access) -> u64 {
        let tensor = self.tensor(access.tensor);
        access
            .axes
            .iter()
            .fold(tensor.dtype.bytes(), |bytes, axis| bytes.saturating_mul(axis.extent))
            .min(tensor.bytes())
    }

    pub fn axes(&self, stores: &[Store]) -> Axes {
        let stored = |store: &Store| self.terms.free_in(std::slice::from_ref(&store.offset));
        let mut together: Vec<Vec<Axis>> = stores.iter().map(stored).collect();
        let mut outer = together.concat();
        let mut inner = Vec::new();
        let mut seen: Vec<&[Axis]> = Vec::new();
        for term in self.needed(stores) {
            let free = self.terms.free(term);
            if let Some(axis) = self.terms[term].binder() {
                inner.push(axis);
                together.push([free, &[axis]].concat());
            } else if !seen.contains(&free) {
                seen.push(free);
                together.push(free.to_vec());
            }
        }
        for axes in [&mut outer, &mut inner] {
            axes.sort_unstable();
            axes.dedup();
        }
        together.sort_unstable();
        together.dedup();
        outer.retain(|axis| !inner.contains(axis));
        outer.sort_by_key(|&axis| std::cmp::Reverse(stores.iter().filter_map(|s| s.offset.stride(axis)).max()));
        Axes { outer, inner, together }
    }

    /// Defines a new tensor as `value`, laid out along `axes`, and gives its store and a read of it.
    pub fn name(&mut self, tensor: Tensor, axes: &[Axis], value: TermId) -> (Store, TermId) {
        let shape: Vec<u64> = axes.iter().map(|axis| axis.extent).collect();
        let offset = Index::flatten(&axes.iter().map(|&axis| axis.into()).collect::<Vec<_>>(), &shape);
        let tensor = self.add_tensor(Tensor { shape, ..tensor });
        let read = self.terms.add(Term::Read(tensor, vec![offset.clone()], self.terms.kind(value)));
        (Store { tensor, offset, value }, read)
    }
}

impl Product {
    pub fn of(terms: &Terms, term: TermId) -> Option<Product> {
        let Term::Reduce(Monoid::Sum, axis, body) = terms[term] else { return None };
        let Term::Map(Func::Mul, factors) = &terms[body] else { return None };
        match (&terms[factors[0]], &terms[factors[1]]) {
            (Term::Map(Func::Fit(dtype), a), Term::Map(Func::Fit(other), b)) if dtype == other => {
                Some(Product { axis, dtype: *dtype, operands: [a[0], b[0]] })
            }
            _ => None,
        }
    }
}

impl Access {
    /// The divisor, if elements are consecutive along an axis until its remainder by that wraps around.
    pub fn wraps_after(&self, axis: Axis) -> Option<i64> {
        self.offset.parts().iter().find_map(|part| match part {
            (Atom::Mod(inner, by), 1) if inner.as_axis() == Some(axis) => Some(*by),
            _ => None,
        })
    }

    /// The axis along which consecutive elements lie.
    pub fn contiguous(&self) -> Option<Axis> {
        self.axes.iter().copied().find(|&axis| self.offset.stride(axis) == Some(1))
    }
}

impl Axes {
    pub fn all(&self) -> impl Iterator<Item = Axis> + '_ {
        self.outer.iter().chain(&self.inner).copied()
    }

    /// Whether some value depends on both axes.
    pub fn meet(&self, a: Axis, b: Axis) -> bool {
        a != b && self.together.iter().any(|axes| axes.contains(&a) && axes.contains(&b))
    }

    /// `axes` in the order of their strides in a new tensor: outer ones as they are stored, then inner ones.
    pub fn ordered(&self, axes: &[Axis]) -> Vec<Axis> {
        self.all().filter(|axis| axes.contains(axis)).collect()
    }
}
