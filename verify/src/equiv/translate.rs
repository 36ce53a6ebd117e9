//! From a program to the forms of its outputs.

use super::forms::{Factor, Form, Forms, ZERO, whole};
use rustc_hash::FxHashMap;
use superopt_ir::dtype::Kind;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::program::Program;
use superopt_ir::scalar::Func;
use superopt_ir::term::{TensorId, Term, TermId};

/// A tensor with this many times more terms than are multiplied out becomes one factor.
const LONG_SUM: usize = 8;

impl Forms {
    /// The outputs at these positions, over axes that are named by their dimension.
    pub fn outputs(&mut self, program: &Program, positions: &[usize]) -> Vec<Form> {
        let outputs = positions.iter().map(|&position| program.outputs[position]).collect();
        let mut program = Program { outputs, ..program.clone() }.without_unused();
        for definition in &mut program.definitions {
            if let Some(scan) = program.terms.as_scan(definition.body).cloned() {
                definition.body = scan.as_reductions(&mut program.terms);
            }
        }
        let mut defined: FxHashMap<TensorId, Form> = FxHashMap::default();
        let mut forms: FxHashMap<TermId, Form> = FxHashMap::default();
        for definition in &program.definitions {
            for term in program.terms.reachable([definition.body]) {
                if !forms.contains_key(&term) {
                    let form =
                        if self.is_exhausted() { ZERO } else { self.translate(&program, term, &forms, &defined) };
                    forms.insert(term, form);
                }
            }
            let standard = super::reductions::renaming(&definition.axes, &dimensions(&program, definition.tensor));
            let mut form = self.substitute(forms[&definition.body], &standard);
            // A long chain of residuals would otherwise take quadratic time.
            if self.terms(form).len() / LONG_SUM > self.effort.expanded_terms {
                form = self.power(form, &whole(1));
            }
            defined.insert(definition.tensor, form);
        }
        program.outputs.iter().map(|output| defined[output]).collect()
    }

    fn translate(
        &mut self,
        program: &Program,
        term: TermId,
        forms: &FxHashMap<TermId, Form>,
        defined: &FxHashMap<TensorId, Form>,
    ) -> Form {
        let data =
            |atom: &Atom| if let Atom::Data(term, n) = atom { Some(self.as_index(forms[term], *n)) } else { None };
        let mut indices: Vec<Index> = program.terms[term].indices().iter().map(|i| i.substitute(&mut &data)).collect();
        match &program.terms[term] {
            Term::Const(value) => self.scalar(*value),
            Term::Index(_) => self.position(indices.remove(0)),
            Term::Test(_) => self.test(indices.remove(0), true),
            Term::Read(tensor, ..) if let Some(&form) = defined.get(tensor) => {
                self.substitute(form, &dimensions(program, *tensor).into_iter().zip(indices).collect::<Vec<_>>())
            }
            Term::Read(tensor, _, kind) => {
                let tensor = program.tensor(*tensor);
                let element =
                    self.of(Factor::Input(tensor.name.as_str().into(), Index::flatten(&indices, &tensor.shape)));
                if *kind == Kind::Bool { self.compare(Func::Eq, Kind::Int, [element, ZERO], false) } else { element }
            }
            Term::Map(func, args) => {
                let kind = program.terms.kind(args[args.len() - 1]);
                self.apply(*func, kind, &args.iter().map(|arg| forms[arg]).collect::<Vec<_>>())
            }
            Term::Reduce(monoid, axis, body) => self.reduce(*monoid, program.terms.kind(term), &[*axis], forms[body]),
            Term::Scan(_) => unreachable!("scans were spelled out"),
        }
    }
}

fn dimensions(program: &Program, tensor: TensorId) -> Vec<Axis> {
    Axis::of_shape(&program.tensor(tensor).shape)
}
