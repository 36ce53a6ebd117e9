//! Where a plan rounds to 16 bits otherwise than op-by-op evaluation does.

use crate::graph::Graph;
use crate::lower::{lower, unrounded};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use superopt_ir::Numerics;
use superopt_ir::dtype::DType;
use superopt_ir::recipe::Recipe;
use superopt_ir::scalar::Func;
use superopt_ir::term::{TensorId, Term, TermId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Rounding {
    pub tensor: String,
    pub dtype: DType,
    pub change: Change,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// The node's result stays in f32, or is never formed.
    Removed,
    /// It is rounded at most where a product takes it, and its other readers see it in f32.
    OnlyAsOperand,
    /// A value that is no node's result may be rounded, as a product's operand.
    Added,
}

/// In the order of the graph's nodes, and then of the variant's definitions.
pub fn moved(graph: &Graph, numerics: Numerics, recipe: &Recipe) -> Vec<Rounding> {
    let (program, stored) = (&recipe.program, stored(recipe));
    let name = |tensor: &TensorId| program.tensor(*tensor).name.as_str();
    let mut operands: FxHashMap<TensorId, DType> = FxHashMap::default();
    for term in (0..program.terms.len() as u32).map(TermId) {
        if let Term::Map(Func::Fit(dtype), args) = &program.terms[term]
            && let Term::Read(tensor, ..) = program.terms[args[0]]
        {
            operands.extend(dtype.is_half().then_some((tensor, *dtype)));
        }
    }
    let as_written = lower(graph, numerics);
    let live: FxHashSet<&str> = as_written.tensors.iter().map(|tensor| tensor.name.as_str()).collect();
    let (stored_names, operand_names): (FxHashSet<_>, FxHashSet<_>) =
        (stored.iter().map(name).collect(), operands.keys().map(name).collect());
    let of_nodes = unrounded(graph, numerics).into_iter().map(|value| graph.value(value));
    let of_nodes = of_nodes.filter(|value| live.contains(&*value.name) && !stored_names.contains(&*value.name));
    let of_nodes = of_nodes.map(|value| Rounding {
        tensor: value.name.clone(),
        dtype: value.dtype,
        change: if operand_names.contains(&*value.name) { Change::OnlyAsOperand } else { Change::Removed },
    });
    let computed = program.definitions.iter().filter(|own| !matches!(program.terms[own.body], Term::Read(..)));
    let new = computed.map(|definition| &definition.tensor).filter(|t| graph.find(name(t)).is_none());
    let added =
        new.filter_map(|t| Some(Rounding { tensor: name(t).into(), dtype: *operands.get(t)?, change: Change::Added }));
    of_nodes.chain(added).collect()
}

/// The tensors that reach global memory.
fn stored(recipe: &Recipe) -> Vec<TensorId> {
    let Some(cuts) = &recipe.cuts else { return recipe.program.definitions.iter().map(|own| own.tensor).collect() };
    let stores = |cut: &superopt_ir::recipe::Cut| {
        let stores = recipe.instances[cut.instance].fusion.pieces.iter().flat_map(|piece| &piece.stores);
        stores.map(|store| cut.tensors[store.tensor.0 as usize]).collect::<Vec<_>>()
    };
    cuts.iter().flat_map(stores).collect()
}
