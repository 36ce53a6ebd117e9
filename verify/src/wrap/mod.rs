//! The proof that a plan with updates in place or run-time sizes does what the proved plans of its parts do.
//! `docs/run-time-sizes.md` states the claims.

mod changes;
mod dense;
mod dims;
mod in_place;
mod memory;
mod movers;
mod padding;
mod polynomial;

use crate::error::ensure;
use crate::flow::check_alone;
use rustc_hash::FxHashSet;
use std::sync::Arc;
use superopt_graph::Graph;
use superopt_graph::dims::pad::Padded;
use superopt_graph::graph::ValueId;
use superopt_graph::in_place::Opened;
use superopt_ir::launch::Plan;
use superopt_ir::program::Program;
use superopt_ir::size::Bounds;

/// One box of sizes, on its way from the graph to its launches.
pub struct Served<'a> {
    pub bounds: &'a Bounds,
    pub padded: &'a Padded,
    pub opened: &'a Opened,
    /// The variant of the opened graph, and the plan that is proved to compute it.
    pub program: &'a Program,
    pub inner: &'a Plan,
    /// The plan of the padded graph. It is not trusted.
    pub closed: &'a Plan,
}

/// With what serves each of the graph's boxes.
pub(crate) fn check(graph: &Graph, boxes: &[Served], plan: &Plan) -> Result<(), String> {
    let calling = &plan.calling;
    let has_boxes = match graph.dims() {
        [] => calling.boxes.is_empty() && boxes.len() == 1,
        _ => calling.boxes.iter().map(|own| &own.bounds[..]).eq(boxes.iter().map(|own| own.bounds)),
    };
    let sizes = |values: Vec<ValueId>| {
        Vec::from_iter(values.into_iter().map(|own| graph.sizes(own)).filter(|_| !graph.dims().is_empty()))
    };
    let has_sizes = calling.dims == graph.dims()
        && calling.input_shapes == sizes(graph.inputs().iter().map(|own| own.value).collect())
        && calling.output_shapes == sizes(graph.outputs().to_vec());
    let are_its_own = is_of(graph, plan) && boxes.iter().all(|own| is_of(&own.padded.graph, own.closed));
    ensure(has_boxes && has_sizes && are_its_own, || "the plan is not called as the graph says".into())?;
    let mut seen = FxHashSet::default();
    let mut launches = boxes.iter().flat_map(|own| &own.closed.launches).chain(&plan.launches);
    launches.try_for_each(|own| {
        if seen.insert(Arc::as_ptr(&own.kernel)) { check_alone(&own.kernel, plan.arch) } else { Ok(()) }
    })?;
    for (at, served) in boxes.iter().enumerate() {
        let (launches, workspace_bytes) = match calling.boxes.get(at) {
            Some(own) => (
                plan.launches.get(own.launches.clone()).unwrap_or_default(),
                own.workspace_bytes.min(plan.workspace_bytes),
            ),
            None => (&plan.launches[..], plan.workspace_bytes),
        };
        let own = Plan {
            workspace_bytes,
            launches: Vec::new(),
            inputs: plan.inputs.clone(),
            outputs: plan.outputs.clone(),
            calling: calling.clone(),
            arch: plan.arch,
        };
        let check = || {
            in_place::check(served.opened, served.inner, served.closed)?;
            let read_back = dims::check(graph, served, (&own, launches))?;
            let is_right = read_back.is_empty() || padding::is_ignored(graph, served, &read_back);
            ensure(is_right, || "a result may depend on the padding of an output that is read back".into())
        };
        check().map_err(|cause| {
            if served.bounds.is_empty() { cause } else { format!("{cause}, for the sizes {:?}", served.bounds) }
        })?;
    }
    Ok(())
}

/// Whether a plan has the graph's inputs and outputs.
fn is_of(graph: &Graph, plan: &Plan) -> bool {
    let tensors = plan.inputs.iter().chain(&plan.outputs).map(|own| (&own.shape, own.dtype));
    tensors.eq(graph.input_values().chain(graph.output_values()).map(|own| (&own.shape, own.dtype)))
        && plan
            .inputs
            .iter()
            .map(|own| (own.constant, own.frozen))
            .eq(graph.inputs().iter().map(|own| (own.constant, own.frozen)))
        && plan.calling.in_place == graph.in_place()
        && plan.calling.preparation.is_none()
}
