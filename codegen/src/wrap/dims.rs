//! A plan for run-time sizes, from static ones: each works on the dense tensors, or else on padded copies of them.

use super::dense::{give_size, on_dense};
use super::kernels::{Job, launches};
use super::{Homes, around, reserve};
use superopt_graph::Graph;
use superopt_graph::graph::ValueId;
use superopt_ir::launch::{Buffer, Plan, SizeBox};
use superopt_ir::program::Tensor;
use superopt_ir::size::{Bounds, Size};

pub(super) const UNPADS: &str = "Copies outputs out of their padding.";

/// The plan of `graph` within `bounds`, from that of its padded form, whose extra inputs are `sizes`.
pub(super) fn unpad(graph: &Graph, bounds: &Bounds, sizes: &[Size], inner: &Plan) -> Plan {
    let mut plan = around(graph, inner);
    let mut searched = inner.launches.clone();
    // The shape of a tensor that needs a padded copy. The kernels are changed to do without one, if they can.
    let mut copied = |value: ValueId, tensor: &Tensor, buffers: &[Buffer]| {
        let shape: Vec<Size> = graph.sizes(value).iter().map(|size| size.within(bounds)).collect();
        let Some(changed) = on_dense(&searched, buffers, tensor, (&shape, bounds)) else { return Some(shape) };
        searched = changed;
        None
    };
    let (mut homes, mut before, mut after) = (Homes { inputs: vec![], outputs: vec![] }, vec![], vec![]);
    let mut shapes = Vec::new();
    for (position, (input, tensor)) in graph.inputs().iter().zip(&inner.inputs).enumerate() {
        let (own, pair) = (Buffer::Input(position as u32), graph.in_place().iter().find(|pair| pair.input == position));
        let names = Vec::from_iter(pair.map(|pair| Buffer::Output(pair.output as u32)).into_iter().chain([own]));
        shapes.push(copied(input.value, tensor, &names));
        homes.inputs.push(shapes[position].as_ref().map_or(own, |shape| {
            let padded = reserve(&mut plan, tensor.bytes());
            before.push(Job::pad(tensor, shape, own, padded));
            padded
        }));
    }
    for (position, (&output, tensor)) in graph.outputs().iter().zip(&inner.outputs).enumerate() {
        let (own, pair) =
            (Buffer::Output(position as u32), graph.in_place().iter().find(|pair| pair.output == position));
        let shape = pair.map_or_else(|| copied(output, tensor, &[own]), |pair| shapes[pair.input].clone());
        homes.outputs.push(shape.map_or(own, |shape| {
            let padded = pair.map_or_else(|| reserve(&mut plan, tensor.bytes()), |pair| homes.inputs[pair.input]);
            after.push(Job::unpad(tensor, &shape, padded, own));
            padded
        }));
    }
    for (size, tensor) in sizes.iter().zip(&inner.inputs[graph.inputs().len()..]) {
        give_size(&mut searched, Buffer::Input(homes.inputs.len() as u32), size);
        homes.inputs.push(reserve(&mut plan, tensor.bytes()));
    }
    plan.launches = launches("Pads inputs to this instance's sizes.", before, inner.arch);
    plan.launches.extend(searched.iter().map(|launch| homes.launch(launch)));
    plan.launches.extend(launches(UNPADS, after, inner.arch));
    plan
}

/// One plan that picks among `unpad`'s for each of the graph's boxes.
pub(super) fn dispatch(graph: &Graph, plans: Vec<(Vec<(u64, u64)>, Plan)>) -> Plan {
    let mut all = around(graph, &plans[0].1);
    all.calling.dims = graph.dims().to_vec();
    all.calling.input_shapes = graph.inputs().iter().map(|input| graph.sizes(input.value)).collect();
    all.calling.output_shapes = graph.outputs().iter().map(|&output| graph.sizes(output)).collect();
    for (bounds, Plan { workspace_bytes, launches, .. }) in plans {
        let start = all.launches.len();
        all.launches.extend(launches);
        all.workspace_bytes = all.workspace_bytes.max(workspace_bytes);
        all.calling.boxes.push(SizeBox { bounds, launches: start..all.launches.len(), workspace_bytes });
    }
    all
}
