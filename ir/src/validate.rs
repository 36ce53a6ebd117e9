//! Checks a program's invariants:
//! - each tensor is an input or is defined at most once, over distinct axes of its extents, before it is read;
//! - a body has no free axis but its definition's, and has its tensor's kind;
//! - a function's operands are of one kind, on which it is defined;
//! - a read has its tensor's rank and kind, and is in range for all values of its axes;
//! - a scan is a whole body, and is read along one of its definition's axes;
//! - the outputs are distinct defined tensors.

use crate::dtype::Kind;
use crate::index::{Atom, Index};
use crate::program::{Definition, Program};
use crate::scalar::Func;
use crate::scan::{Combine, Scan};
use crate::term::{TensorId, Term, TermId};
use rustc_hash::FxHashSet;

fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

fn is_defined_on(func: Func, kind: Kind) -> bool {
    use Func::*;
    match func {
        Cast(_) | Select | Eq | Lt | Le => true,
        Not | And | Or => kind != Kind::Real,
        Shl | Shr | FromBits(_) => kind == Kind::Int,
        Neg | Abs | Add | Sub | Mul | Pow | FloorDiv | Mod | Max | Min => kind != Kind::Bool,
        _ => kind == Kind::Real,
    }
}

/// Whether an index is certain to leave `0..extent`. Its bounds are exact only if it is affine;
/// any other is tried at the corners where all its axes are least and greatest.
fn leaves(index: &Index, extent: u64) -> bool {
    let greatest = &mut |atom: &Atom| if let Atom::Axis(axis) = atom { (axis.extent as i64 - 1).max(0) } else { 0 };
    let (a, b) = if index.is_affine() { index.range() } else { (index.evaluate(&mut |_| 0), index.evaluate(greatest)) };
    a.min(b) < 0 || a.max(b) as u64 >= extent
}

impl Program {
    /// Says which invariant is broken, and where. Reductions may be nested.
    pub fn validate(&self) -> Result<(), String> {
        let mut ready = FxHashSet::default();
        let exists = |tensor: TensorId| (tensor.0 as usize) < self.tensors.len();
        for &input in &self.inputs {
            ensure(exists(input) && ready.insert(input), || format!("input {} is unknown or repeated", input.0))?;
        }
        for definition in &self.definitions {
            let tensor = definition.tensor;
            ensure(exists(tensor), || format!("the defined tensor {} is unknown", tensor.0))?;
            let checked = self.validate_definition(definition, &ready);
            let checked = checked.and_then(|()| ensure(ready.insert(tensor), || "it already has a value".into()));
            checked.map_err(|fault| format!("in the definition of {:?}: {fault}", self.tensor(tensor).name))?;
        }
        self.inputs.iter().for_each(|input| _ = ready.remove(input));
        let fault = |output: &TensorId| format!("output {} is not a defined tensor, or is repeated", output.0);
        self.outputs.iter().try_for_each(|output| ensure(ready.remove(output), || fault(output)))
    }

    fn validate_definition(&self, definition: &Definition, ready: &FxHashSet<TensorId>) -> Result<(), String> {
        let (Definition { axes, body, .. }, tensor) = (definition, self.tensor(definition.tensor));
        let distinct = axes.iter().collect::<FxHashSet<_>>().len() == axes.len();
        ensure(distinct && axes.iter().map(|axis| &axis.extent).eq(&tensor.shape), || {
            format!("its axes are not one for each extent of {:?}", tensor.shape)
        })?;
        ensure((body.0 as usize) < self.terms.len(), || format!("its body {body} is unknown"))?;
        ensure(self.terms.kind(*body) == tensor.dtype.kind(), || {
            format!("its body is not of {}'s kind", tensor.dtype)
        })?;
        if let Some(axis) = self.terms.free(*body).iter().find(|axis| !axes.contains(axis)) {
            return Err(format!("{axis} < {} is not bound", axis.extent));
        }
        self.terms.reachable([*body]).into_iter().try_for_each(|part| {
            let is_placed = |scan: &Scan| part == *body && scan.along(&self.terms).is_some();
            ensure(self.terms.as_scan(part).is_none_or(is_placed), || "a scan is not read along an axis".into())?;
            self.fault_in(part, ready).map_or(Ok(()), |fault| Err(format!("{} {fault}", self.show(part))))
        })
    }

    fn fault_in(&self, term: TermId, ready: &FxHashSet<TensorId>) -> Option<&'static str> {
        let kind = |term: &TermId| self.terms.kind(*term);
        match &self.terms[term] {
            Term::Map(func, args) => {
                let (conditions, values) = args.split_at(usize::from(*func == Func::Select));
                let fits = args.len() == func.arity()
                    && conditions.iter().all(|condition| kind(condition) == Kind::Bool)
                    && values.iter().all(|value| kind(value) == kind(&values[0]) && is_defined_on(*func, kind(value)));
                (!fits).then_some("has operands of the wrong kinds")
            }
            Term::Reduce(_, _, body) => (kind(body) == Kind::Bool).then_some("reduces truth values"),
            Term::Scan(scan) => {
                let is_number =
                    |own| own == Kind::Real || (own == Kind::Int && matches!(scan.combine, Combine::Monoid(_)));
                (!scan.elements.iter().map(kind).all(is_number)).then_some("scans values of the wrong kind")
            }
            other if other.operands().iter().any(|data| kind(data) != Kind::Int) => Some("indexes with no integer"),
            Term::Read(tensor, ..) if !ready.contains(tensor) => Some("reads a tensor that has no value yet"),
            Term::Read(tensor, indices, kind) => {
                let tensor = self.tensor(*tensor);
                if indices.len() != tensor.shape.len() || *kind != tensor.dtype.kind() {
                    return Some("does not have its tensor's rank and kind");
                }
                indices
                    .iter()
                    .zip(&tensor.shape)
                    .any(|(index, &extent)| leaves(index, extent))
                    .then_some("is out of range")
            }
            _ => None,
        }
    }
}
