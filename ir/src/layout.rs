//! The order in which a tensor's axes lie in memory. A program is free to choose it for the tensors that it keeps to itself.

use crate::program::{Definition, Program};
use crate::term::{TensorId, Term, TermId, Terms};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    pub tensor: TensorId,
    /// Its axes as they were, from the one that is now outermost.
    pub order: Vec<usize>,
}

impl Layout {
    pub fn inverse(&self) -> Layout {
        let mut order = Vec::from_iter(0..self.order.len());
        order.sort_by_key(|&at| self.order[at]);
        Layout { order, ..*self }
    }

    pub fn arrange<T: Clone>(&self, items: &[T]) -> Vec<T> {
        self.order.iter().map(|&at| items[at].clone()).collect()
    }
}

impl Program {
    /// An equal program. Nothing unless each layout orders all axes of a tensor of its own that the caller does not see.
    pub fn with_layouts(&self, layouts: &[Layout]) -> Option<Program> {
        let mut program = Program { terms: Terms::default(), definitions: Vec::new(), ..self.clone() };
        let mut by_tensor = FxHashMap::default();
        for layout @ Layout { tensor, order } in layouts {
            let shape = &mut program.tensors.get_mut(tensor.0 as usize)?.shape;
            let is_order = order.len() == shape.len() && (0..shape.len()).all(|axis| order.contains(&axis));
            let is_seen = self.inputs.contains(tensor) || self.outputs.contains(tensor);
            if !is_order || is_seen || by_tensor.insert(*tensor, layout).is_some() {
                return None;
            }
            *shape = layout.arrange(shape);
        }
        let mut copies: FxHashMap<TermId, TermId> = FxHashMap::default();
        for part in self.terms.reachable(self.definitions.iter().map(|definition| definition.body)) {
            let mut copy = self.terms[part].rebuilt(|operand| copies[&operand], |_| None);
            if let Term::Read(tensor, indices, _) = &mut copy
                && let Some(layout) = by_tensor.get(tensor)
            {
                *indices = layout.arrange(indices);
            }
            copies.insert(part, program.terms.intern(copy));
        }
        for Definition { tensor, axes, body } in &self.definitions {
            let axes = by_tensor.get(tensor).map_or_else(|| axes.clone(), |layout| layout.arrange(axes));
            program.definitions.push(Definition { tensor: *tensor, axes, body: copies[body] });
        }
        Some(program)
    }
}
