//! `in_place` and run-time sizes, as changes to the plans of plain graphs that only move bytes.

mod copies;
mod dense;
mod dims;
mod in_place;
mod kernels;
mod redirect;

pub use copies::whole_copies;

use crate::wait_first;
use superopt_graph::Graph;
use superopt_graph::dims::pad::Padded;
use superopt_graph::graph::{Input, Value};
use superopt_graph::in_place::Opened;
use superopt_ir::launch::{Buffer, Launch, Plan, WORKSPACE_ALIGNMENT};
use superopt_ir::program::Tensor;

/// The plain graphs that a graph comes down to.
pub struct Parts {
    /// All different.
    pub opened: Vec<Opened>,
    /// In the order of `Graph::boxes`.
    pub boxes: Vec<Served>,
}

/// A box of sizes, and what serves it.
pub struct Served {
    pub bounds: Vec<(u64, u64)>,
    pub padded: Padded,
    /// A position in `Parts::opened`.
    pub part: usize,
}

impl Parts {
    pub fn of(graph: &Graph) -> Result<Parts, superopt_ir::Error> {
        let mut parts = Parts { opened: Vec::new(), boxes: Vec::new() };
        for bounds in graph.boxes()? {
            let padded = graph.padded(&bounds)?;
            let same = parts.boxes.iter().find(|earlier| earlier.padded.graph == padded.graph);
            let part = same.map_or(parts.opened.len(), |earlier| earlier.part);
            if part == parts.opened.len() {
                parts.opened.push(padded.graph.opened()?);
            }
            parts.boxes.push(Served { bounds, padded, part });
        }
        Ok(parts)
    }

    /// For each box the plan of its padded graph, from one for each part.
    pub fn closed(&self, plans: &[&Plan]) -> Result<Vec<Plan>, String> {
        self.boxes
            .iter()
            .map(|own| in_place::close(&own.padded.graph, &self.opened[own.part], plans[own.part]))
            .collect()
    }

    /// The graph's plan, from one for each part. Fails if one does not heed its part's `waits`.
    pub fn join(&self, graph: &Graph, plans: &[&Plan]) -> Result<Plan, String> {
        let mut boxes = Vec::new();
        for (Served { bounds, padded, part }, closed) in self.boxes.iter().zip(self.closed(plans)?) {
            let mut plan = dims::unpad(graph, bounds, &padded.sizes, &closed);
            if wait_first::is_applied(plans[*part]) {
                wait_first::apply(&mut plan);
            }
            boxes.push((bounds.clone(), plan));
        }
        Ok(if graph.dims().is_empty() { boxes.remove(0).1 } else { dims::dispatch(graph, boxes) })
    }
}

/// A plan with the graph's inputs and outputs, and the workspace of `inner`, but no launch yet.
fn around(graph: &Graph, inner: &Plan) -> Plan {
    let tensor = |value: &Value, input: Option<&Input>| Tensor {
        name: value.name.clone(),
        shape: value.shape.clone(),
        dtype: value.dtype,
        constant: input.is_some_and(|input| input.constant),
        frozen: input.is_some_and(|input| input.frozen),
        stays: false,
    };
    let mut plan = Plan {
        arch: inner.arch,
        inputs: graph.input_values().zip(graph.inputs()).map(|(value, input)| tensor(value, Some(input))).collect(),
        outputs: graph.output_values().map(|value| tensor(value, None)).collect(),
        workspace_bytes: inner.workspace_bytes,
        launches: Vec::new(),
        calling: Default::default(),
    };
    plan.calling.in_place = graph.in_place().to_vec();
    plan
}

/// A new part of the workspace, which lasts as long as the plan runs.
fn reserve(plan: &mut Plan, bytes: u64) -> Buffer {
    let offset = plan.workspace_bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
    plan.workspace_bytes = offset + bytes;
    Buffer::Workspace { offset, bytes }
}

/// Where the inputs and outputs of an inner plan are.
struct Homes {
    inputs: Vec<Buffer>,
    outputs: Vec<Buffer>,
}

impl Homes {
    fn of(&self, buffer: Buffer) -> Buffer {
        match buffer {
            Buffer::Input(input) => self.inputs[input as usize],
            Buffer::Output(output) => self.outputs[output as usize],
            Buffer::Workspace { .. } | Buffer::Prepared { .. } => buffer,
        }
    }

    fn launch(&self, inner: &Launch) -> Launch {
        Launch { kernel: inner.kernel.clone(), buffers: inner.buffers.iter().map(|&buffer| self.of(buffer)).collect() }
    }
}
