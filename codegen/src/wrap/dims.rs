//! A plan for run-time sizes, from static ones: each copies its tensors into padded form and back.

use super::kernels::{Job, launches};
use super::{Homes, around, reserve};
use superopt_graph::Graph;
use superopt_graph::dims::{Bounds, Size};
use superopt_graph::graph::ValueId;
use superopt_graph::launch::{Buffer, Instance, Plan};

/// The plan of `graph` within `bounds`, from that of its padded form, whose extra inputs are `sizes`.
pub(super) fn unpad(graph: &Graph, bounds: &Bounds, sizes: &[Size], inner: &Plan) -> Plan {
    let mut plan = around(graph, inner);
    let varying = |value: ValueId| {
        let shape: Vec<Size> = graph.sizes(value).iter().map(|size| size.within(bounds)).collect();
        shape.iter().any(Size::varies).then_some(shape)
    };
    let (mut homes, mut before, mut after) = (Homes { inputs: vec![], outputs: vec![] }, vec![], vec![]);
    for ((input, tensor), own) in graph.inputs().iter().zip(&inner.inputs).zip((0..).map(Buffer::Input)) {
        homes.inputs.push(varying(input.value).map_or(own, |shape| {
            let padded = reserve(&mut plan, tensor.bytes());
            before.push(Job::pad(tensor, &shape, own, padded));
            padded
        }));
    }
    for (size, tensor) in sizes.iter().zip(&inner.inputs[graph.inputs().len()..]) {
        let home = reserve(&mut plan, tensor.bytes());
        before.push(Job::size(tensor, size, home));
        homes.inputs.push(home);
    }
    for (position, (&output, tensor)) in graph.outputs().iter().zip(&inner.outputs).enumerate() {
        let (own, pair) =
            (Buffer::Output(position as u32), graph.in_place().iter().find(|pair| pair.output == position));
        homes.outputs.push(varying(output).map_or(own, |shape| {
            let padded = pair.map_or_else(|| reserve(&mut plan, tensor.bytes()), |pair| homes.inputs[pair.input]);
            after.push(Job::unpad(tensor, &shape, padded, own));
            padded
        }));
    }
    plan.launches = launches("Pads inputs to this instance's sizes.", before, inner.arch);
    plan.launches.extend(inner.launches.iter().map(|launch| homes.launch(launch)));
    plan.launches.extend(launches("Copies outputs out of their padding.", after, inner.arch));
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
        all.calling.instances.push(Instance { bounds, launches: start..all.launches.len(), workspace_bytes });
    }
    all
}
