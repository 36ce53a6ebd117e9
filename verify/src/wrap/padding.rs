//! No true element of a result depends on the padding of an output that kernels read back.

use super::Served;
use rustc_hash::FxHashMap;
use superopt_graph::Graph;
use superopt_ir::dtype::DType;
use superopt_ir::index::{Atom, Index};
use superopt_ir::law::conjuncts;
use superopt_ir::masks::Limit;
use superopt_ir::program::Definition;
use superopt_ir::scalar::Func;
use superopt_ir::size::Size;
use superopt_ir::term::{Term, TermId};

/// A value owes nothing to such padding where each of these indices is below its size.
type Needs = Vec<(Index, Size)>;

/// Whether the two say the same, one in units that are some times the other's.
fn is_same(a: &(Index, Size), b: &(Index, Size)) -> bool {
    [(a, b), (b, a)].into_iter().any(|(fine, coarse)| {
        let ratio = fine.1.divided(&coarse.1).and_then(|ratio| ratio.as_constant());
        ratio.is_some_and(|ratio| ratio > 0 && fine.0.floor_div(ratio) == coarse.0)
    })
}

/// `read_back` are positions among the graph's outputs.
pub(super) fn is_ignored(graph: &Graph, served: &Served, read_back: &[usize]) -> bool {
    let (program, opened) = (served.program, served.opened);
    let (terms, mut defined) = (&program.terms, FxHashMap::<_, (&Definition, Needs)>::default());
    let size_of = |mut data: TermId| {
        while let Term::Map(Func::Cast(DType::I64), args) = &terms[data] {
            data = args[0];
        }
        let Term::Read(tensor, ..) = terms[data] else { return None };
        served
            .padded
            .sizes
            .get(program.inputs.iter().position(|&own| own == tensor)?.checked_sub(graph.inputs().len())?)
    };
    let mask_of = |test| {
        let limit = Limit::of(terms, test).filter(|own| own.sign == 1)?;
        Some((-limit.index - 1, size_of(limit.data)?.clone()))
    };
    for definition in &program.definitions {
        let mut known: FxHashMap<TermId, Needs> = FxHashMap::default();
        for term in terms.reachable([definition.body]) {
            let mut needs = Vec::new();
            for (at, operand) in terms[term].operands().into_iter().enumerate() {
                let masks = match &terms[term] {
                    Term::Map(Func::Select, args) if at == 1 => {
                        conjuncts(terms, args[0]).into_iter().filter_map(mask_of).collect()
                    }
                    _ => Vec::new(),
                };
                needs.extend(
                    known[&operand].iter().filter(|need| !masks.iter().any(|mask| is_same(mask, need))).cloned(),
                );
            }
            if let Term::Read(tensor, indices, _) = &terms[term]
                && let Some((own, theirs)) = defined.get(tensor)
            {
                let at = &mut |atom: &Atom| {
                    own.axes.iter().position(|&axis| *atom == Atom::Axis(axis)).map(|at| indices[at].clone())
                };
                needs.extend(theirs.iter().map(|(index, size)| (index.substitute(at), size.clone())));
            }
            needs.retain(|(index, size)| index.range().1 >= size.range(served.bounds).0);
            let is_lost = |(index, _): &(Index, Size)| {
                !Term::Index(index.clone()).operands().is_empty()
                    || terms[term].binder().is_some_and(|axis| index.mentions(axis))
            };
            if needs.iter().any(is_lost) {
                return false;
            }
            let distinct =
                needs.iter().enumerate().filter(|(at, own)| !needs[..*at].contains(own)).map(|(_, own)| own.clone());
            known.insert(term, distinct.collect());
        }
        let mut needs = known.remove(&definition.body).unwrap_or_default();
        for (at, _) in program.outputs.iter().enumerate().filter(|(_, own)| **own == definition.tensor) {
            let output = opened.outputs.get(at);
            let value = output
                .map(|&own| graph.outputs()[own])
                .or_else(|| graph.find(&opened.graph.value(opened.graph.outputs()[at]).name));
            let sizes = value.map_or(Vec::new(), |value| graph.sizes(value));
            let own = definition.axes.iter().zip(sizes).map(|(&axis, size)| (axis.into(), size.within(served.bounds)));
            let own = Needs::from_iter(own.filter(|(_, size)| size.varies()));
            if !needs.iter().all(|need| own.iter().any(|own| is_same(own, need))) {
                return false;
            }
            needs = if output.is_some_and(|own| read_back.contains(own)) { own } else { needs };
        }
        defined.insert(definition.tensor, (definition, needs));
    }
    true
}
