//! The launches for a box of sizes run the padded graph's plan, on the caller's dense tensors or on padded copies.

use super::Served;
use super::changes::{Change, is_changed_so};
use super::dense::Dense;
use super::memory::Memory;
use super::movers::{Job, jobs};
use super::polynomial::Symbols;
use crate::error::ensure;
use crate::flow::bytes;
use rustc_hash::FxHashMap;
use superopt_graph::Graph;
use superopt_ir::launch::{Buffer, Launch, Plan};

/// A buffer of the padded plan, as it is after so many launches have written it.
#[derive(Clone, Copy, PartialEq)]
struct Held {
    buffer: Buffer,
    writes: usize,
    /// It has the caller's layout.
    is_dense: bool,
}

struct Unpadding<'a> {
    graph: &'a Graph,
    served: &'a Served<'a>,
    symbols: Symbols,
    memory: Memory<'a, Held>,
    writes: FxHashMap<Buffer, usize>,
    /// The outputs that are read back with zeros in their padding.
    read_back: Vec<usize>,
}

/// Gives the outputs that later kernels read with zeros in the place of what was computed for their padding.
pub(super) fn check(
    graph: &Graph,
    served: &Served,
    (plan, launches): (&Plan, &[Launch]),
) -> Result<Vec<usize>, String> {
    let memory = Memory::new(plan, |input| Held { buffer: Buffer::Input(input as u32), writes: 0, is_dense: true });
    let (symbols, writes) = (Symbols::new(served.bounds), FxHashMap::default());
    let mut unpadding = Unpadding { graph, served, symbols, memory, writes, read_back: Vec::new() };
    let mut due = served.closed.launches.iter().peekable();
    for launch in launches {
        let description = &launch.kernel.description;
        let outcome = unpadding.memory.check(launch).and_then(|()| {
            match due.next_if(|own| own.kernel.description == *description) {
                Some(own) => unpadding.runs(own, launch),
                None => jobs(&launch.kernel)
                    .ok_or("it is not modelled")?
                    .iter()
                    .try_for_each(|job| unpadding.moves(job, launch)),
            }
        });
        outcome
            .map_err(|cause| format!("{cause}, in the kernel {:?}", description.lines().next().unwrap_or_default()))?;
    }
    ensure(due.next().is_none(), || "a kernel is left out".into())?;
    for (output, tensor) in (0..).map(Buffer::Output).zip(&served.closed.outputs) {
        let is_held = tensor.bytes() == 0 || unpadding.memory.get(output) == Some(unpadding.latest(output, output));
        ensure(is_held, || format!("`{}` does not end with its value", tensor.name))?;
    }
    Ok(unpadding.read_back)
}

impl<'a> Unpadding<'a> {
    /// For an input or an output of the graph.
    fn dense(&self, buffer: Buffer) -> Option<Dense<'a>> {
        let (graph, closed) = (self.graph, self.served.closed);
        let (value, padded) = match buffer {
            Buffer::Input(input) => (graph.inputs().get(input as usize)?.value, &closed.inputs[input as usize]),
            Buffer::Output(output) => (graph.outputs()[output as usize], &closed.outputs[output as usize]),
            _ => return None,
        };
        Some(Dense { padded, shape: graph.sizes(value).iter().map(|size| size.within(self.served.bounds)).collect() })
    }

    /// What `home` must hold for the padded plan's buffer.
    fn latest(&self, buffer: Buffer, home: Buffer) -> Held {
        let buffer = self.memory.place(buffer);
        Held {
            buffer,
            writes: self.writes.get(&buffer).copied().unwrap_or(0),
            is_dense: self.memory.place(home) == buffer && self.dense(buffer).is_some(),
        }
    }

    fn runs(&mut self, old: &Launch, new: &Launch) -> Result<(), String> {
        ensure(old.buffers.len() == new.buffers.len(), || "it takes other buffers".into())?;
        let (mut changes, served) = (Vec::new(), self.served);
        for (parameter, (&own, &home)) in old.kernel.buffers.iter().zip(old.buffers.iter().zip(&new.buffers)) {
            let (held, needed) = (self.latest(own, home), bytes(served.closed, own)?);
            if let Buffer::Input(input) = own
                && let Some(size) = (input as usize).checked_sub(self.graph.inputs().len())
            {
                changes.push(Some(Change::Size(&served.padded.sizes[size])));
                continue;
            }
            let dense = self.dense(own).filter(|own| held.is_dense && own.varying().next().is_some());
            // An update keeps the rest of its buffer.
            if !parameter.written || held.buffer != own {
                let is_held = needed == 0 || self.memory.get(home) == Some(held);
                ensure(is_held, || format!("`{}` holds something else", parameter.name))?;
            }
            if parameter.written {
                self.writes.insert(held.buffer, held.writes + 1);
                self.memory.set(home, self.latest(own, home), if held.is_dense { 0 } else { needed })?;
            } else if let (Buffer::Output(output), Some(_)) = (held.buffer, &dense) {
                self.read_back.push(output as usize);
            }
            changes.push(dense.map(Change::Dense));
        }
        let is_same = changes.iter().all(Option::is_none) && old.kernel == new.kernel;
        let is_right = is_same || is_changed_so(&old.kernel, &new.kernel, &changes, &self.symbols);
        ensure(is_right, || "it is not the proved kernel, moved onto dense tensors".into())
    }

    fn moves(&mut self, job: &Job, launch: &Launch) -> Result<(), String> {
        let target = launch.buffers[job.writes as usize];
        let moved = || {
            let [source] =
                job.reads[..].try_into().ok().filter(|&[at]: &[u32; 1]| !launch.kernel.buffers[at as usize].written)?;
            let held = self.memory.get(launch.buffers[source as usize])?;
            let dense = self.dense(held.buffer)?;
            let (new, whole) = (Held { is_dense: !held.is_dense, ..held }, Dense::whole(dense.padded));
            job.copies(if held.is_dense { [&dense, &whole] } else { [&whole, &dense] }, &self.symbols)?;
            (new == self.latest(held.buffer, target))
                .then_some((new, if new.is_dense { 0 } else { whole.padded.bytes() }))
        };
        let (held, needed) = moved().ok_or("it copies a tensor neither into padding nor out of it")?;
        self.memory.set(target, held, needed)
    }
}
