//! Copies definitions into a fusion, with those of the same run inlined and every read flattened.

use super::{Fused, Liveness, MOST_TERMS};
use rustc_hash::FxHashMap;
use std::ops::Range;
use superopt_ir::fusion::{Fusion, Store};
use superopt_ir::index::{Axis, Index};
use superopt_ir::term::{TensorId, Term, TermId};

/// Stored axes are named by their position, below this; each definition's binder has a name from here on.
const FIRST_BINDER: u32 = 16;
/// In all the indices of a kernel of several definitions.
const MOST_ATOMS: usize = 12_000;

pub struct Inliner<'a> {
    liveness: &'a Liveness<'a>,
    run: Range<usize>,
    members: Vec<usize>,
    atoms: usize,
    fused: Fused,
    locals: FxHashMap<TensorId, TensorId>,
    known: FxHashMap<(usize, Vec<Index>), TermId>,
}

impl<'a> Inliner<'a> {
    pub fn new(liveness: &'a Liveness<'a>, run: Range<usize>) -> Self {
        let fused = Fused { fusion: Fusion::default(), joined: None, tensors: Vec::new() };
        let members = liveness.members(&run);
        Inliner { liveness, run, members, atoms: 0, fused, locals: FxHashMap::default(), known: FxHashMap::default() }
    }

    pub fn finish(self) -> Fused {
        self.fused
    }

    /// The store of a definition. Tensors whose shapes start alike get the same axes.
    pub fn store(&mut self, position: usize) -> Option<Store> {
        let tensor = self.liveness.program.definitions[position].tensor;
        let shape = &self.liveness.program.tensor(tensor).shape;
        let name = |dimension: usize| shape[..dimension].iter().filter(|&&extent| extent > 1).count() as u32;
        let indices: Vec<Index> =
            (0..shape.len()).map(|at| Axis { name: name(at), extent: shape[at] }.into()).collect();
        let offset = Index::flatten(&indices, shape);
        Some(Store { value: self.element(position, indices)?, tensor: self.local(tensor), offset })
    }

    fn local(&mut self, tensor: TensorId) -> TensorId {
        *self.locals.entry(tensor).or_insert_with(|| {
            self.fused.tensors.push(tensor);
            self.fused.fusion.add_tensor(self.liveness.program.tensor(tensor).clone())
        })
    }

    /// Counts a term that is about to be added or inlined. A lone definition is a kernel whatever its size.
    fn has_room_for(&mut self, term: &Term) -> bool {
        self.atoms += term.atoms();
        let terms = self.fused.fusion.terms.len().max(self.known.len());
        self.members.len() == 1 || (terms <= MOST_TERMS && self.atoms <= MOST_ATOMS && !term.has_bulky_indices())
    }

    fn element(&mut self, position: usize, indices: Vec<Index>) -> Option<TermId> {
        let key = (position, indices);
        if let Some(&known) = self.known.get(&key) {
            return Some(known);
        }
        let (liveness, program) = (self.liveness, self.liveness.program);
        let definition = &program.definitions[position];
        let name = FIRST_BINDER + self.members.partition_point(|&member| member < position) as u32;
        let binder = |axis: Axis| Axis { name, ..axis };
        let place = |axis: Axis| match definition.axes.iter().position(|&own| own == axis) {
            Some(dimension) => Some(key.1[dimension].clone()),
            None => Some(binder(axis).into()),
        };
        let mut copies: FxHashMap<TermId, TermId> = FxHashMap::default();
        for &part in &liveness.parts[position] {
            let copy = match program.terms[part].rebuilt(|operand| copies[&operand], place) {
                placed if !self.has_room_for(&placed) => return None,
                Term::Read(tensor, at, kind) => match self.liveness.within(&self.run, tensor) {
                    Some(earlier) => self.element(earlier, at)?,
                    None => {
                        let offset = Index::flatten(&at, &program.tensor(tensor).shape);
                        let read = Term::Read(self.local(tensor), vec![offset], kind);
                        self.fused.fusion.terms.add(read)
                    }
                },
                other => self.fused.fusion.terms.add(other.map_binder(binder)),
            };
            copies.insert(part, copy);
        }
        self.known.insert(key, copies[&definition.body]);
        Some(copies[&definition.body])
    }
}
