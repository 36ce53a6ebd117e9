//! Drops what a program's outputs do not need.

use crate::program::{Definition, Program};
use crate::term::{TensorId, Term, TermId};
use rustc_hash::FxHashMap;

impl Program {
    /// The program without dead definitions and terms. The inputs, used or not, become the first
    /// tensors, and the defined ones follow in order.
    pub fn without_unused(&self) -> Program {
        let mut live = vec![false; self.tensors.len()];
        self.outputs.iter().for_each(|output| live[output.0 as usize] = true);
        let mut kept = Vec::new();
        for definition in self.definitions.iter().rev() {
            if live[definition.tensor.0 as usize] {
                let parts = self.terms.reachable([definition.body]);
                for &part in &parts {
                    if let Term::Read(tensor, ..) = self.terms[part] {
                        live[tensor.0 as usize] = true;
                    }
                }
                kept.push((definition, parts));
            }
        }
        kept.reverse();

        let mut smaller = Program::default();
        let mut tensors = FxHashMap::default();
        for &tensor in self.inputs.iter().chain(kept.iter().map(|(definition, _)| &definition.tensor)) {
            tensors.insert(tensor, TensorId(smaller.tensors.len() as u32));
            smaller.tensors.push(self.tensor(tensor).clone());
        }
        let mut copies: FxHashMap<TermId, TermId> = FxHashMap::default();
        for (Definition { tensor, axes, body }, parts) in kept {
            for part in parts {
                let mut copy = self.terms[part].clone();
                if !copy.operands().is_empty() {
                    copy = copy.rebuilt(|operand| copies[&operand], |_| None);
                }
                if let Term::Read(tensor, ..) = &mut copy {
                    *tensor = tensors[tensor];
                }
                copies.insert(part, smaller.terms.intern(copy));
            }
            smaller.definitions.push(Definition { tensor: tensors[tensor], axes: axes.clone(), body: copies[body] });
        }
        smaller.inputs = self.inputs.iter().map(|input| tensors[input]).collect();
        smaller.outputs = self.outputs.iter().map(|output| tensors[output]).collect();
        smaller
    }
}
