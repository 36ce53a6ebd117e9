//! All that the laws can tell about a term, so that one which recurs is searched once.

use rustc_hash::FxHashMap;
use superopt_ir::derivation::Context;
use superopt_ir::dtype::DType;
use superopt_ir::rule::Facts;
use superopt_ir::term::{TensorId, Term, TermId};

/// Its parts, operands first, and the tensors that it reads. Both are numbered as they are met.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Signature {
    parts: Vec<(Term, Facts)>,
    tensors: Vec<(Vec<u64>, DType)>,
}

#[derive(Default)]
struct Numbers {
    parts: FxHashMap<TermId, TermId>,
    tensors: FxHashMap<TensorId, TensorId>,
}

impl Signature {
    pub fn of(context: &mut Context, term: TermId) -> Signature {
        let mut signature = Signature::default();
        signature.add(context, term, &mut Numbers::default());
        signature
    }

    fn add(&mut self, context: &mut Context, term: TermId, numbers: &mut Numbers) {
        if numbers.parts.contains_key(&term) {
            return;
        }
        context.terms[term].operands().into_iter().for_each(|operand| self.add(context, operand, numbers));
        let mut part = context.terms[term].rebuilt(|operand| numbers.parts[&operand], |_| None);
        if let Term::Read(tensor, ..) = &mut part {
            *tensor = *numbers.tensors.entry(*tensor).or_insert_with_key(|&own| {
                self.tensors.push((context.program.tensor(own).shape.clone(), context.program.tensor(own).dtype));
                TensorId(self.tensors.len() as u32 - 1)
            });
        }
        numbers.parts.insert(term, TermId(self.parts.len() as u32));
        self.parts.push((part, context.analysis.facts(&context.terms, term)));
    }
}
