//! Names for stretches of shared memory. An address is printed from the view that its constant part lies in.

use super::expr::Binding;
use super::{Builtin, Printer};
use std::ops::Range;
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Expr, Note, Stmt};

pub(super) struct View {
    name: String,
    bytes: Range<u32>,
}

/// The terms of a sum of `I32`, and its constant. Nothing if it subtracts, since the constant then says little.
fn summands(offset: &Expr) -> Option<(Vec<&Expr>, u32)> {
    match offset {
        Expr::I32(constant) => Some((Vec::new(), u32::try_from(*constant).ok()?)),
        Expr::Apply(Func::Sub | Func::Neg, _) => None,
        Expr::Apply(Func::Add, pair) => {
            let ((first, constant), (second, other)) = (summands(&pair[0])?, summands(&pair[1])?);
            Some(([first, second].concat(), constant.checked_add(other)?))
        }
        _ => Some((vec![offset], 0)),
    }
}

impl Printer<'_> {
    /// The declaration of the view that a statement names, if it does.
    pub(super) fn open_view(&mut self, stmt: &Stmt) -> Option<String> {
        let Stmt::Note(Note::View(hint, bytes)) = stmt else { return None };
        let (name, base) = (self.names.lasting(hint), self.builtin(Builtin::Shared));
        self.views.push(View { name: name.clone(), bytes: bytes.clone() });
        Some(format!("[[maybe_unused]] const int {name} = {base} + {};  // {} bytes", bytes.start, bytes.len()))
    }

    pub(super) fn shared(&mut self, offset: &Expr) -> String {
        let named = summands(offset).and_then(|(terms, constant)| {
            let view = self.views.iter().rfind(|view| view.bytes.contains(&constant))?;
            Some((view.name.clone(), terms, constant - view.bytes.start))
        });
        let Some((name, terms, rest)) = named else {
            let base = self.builtin(Builtin::Shared);
            return self.offset(base, offset, Binding::Sum);
        };
        let terms = terms.into_iter().map(|term| self.expr(term).within(Binding::Product));
        [name].into_iter().chain(terms).chain((rest > 0).then(|| rest.to_string())).collect::<Vec<_>>().join(" + ")
    }
}
