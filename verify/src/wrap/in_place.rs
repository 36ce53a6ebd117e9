//! The plan of a graph with updates in place runs that of its opened form, and makes each update when it is due.

use super::changes::{Change, is_changed_so};
use super::dense::Dense;
use super::memory::Memory;
use super::movers::{Job, jobs};
use super::polynomial::Symbols;
use crate::error::ensure;
use crate::flow::bytes;
use rustc_hash::FxHashMap;
use superopt_graph::in_place::{Opened, Port, Update};
use superopt_ir::launch::{Buffer, Launch, Plan};
use superopt_ir::program::Tensor;

#[derive(Clone, Copy, PartialEq)]
enum Held {
    /// An input or an output of the opened graph. Its last inputs are the updates' results.
    Port(Port),
    /// What one of its launches has written to the workspace, by its number and the parameter's.
    Work(usize, usize),
}

struct Closing<'a> {
    opened: &'a Opened,
    inner: &'a Plan,
    memory: Memory<'a, Held>,
    /// What each part of the inner plan's workspace should hold.
    work: FxHashMap<Buffer, Held>,
}

pub(super) fn check(opened: &Opened, inner: &Plan, closed: &Plan) -> Result<(), String> {
    let memory = Memory::new(closed, |input| Held::Port(Port::Input(input)));
    let mut closing = Closing { opened, inner, memory, work: FxHashMap::default() };
    let mut due = inner.launches.iter().enumerate().peekable();
    for launch in &closed.launches {
        let description = &launch.kernel.description;
        let outcome = closing.memory.check(launch).and_then(|()| {
            match due.next_if(|(_, own)| own.kernel.description == *description) {
                Some((number, own)) => closing.runs(number, own, launch),
                None => jobs(&launch.kernel)
                    .ok_or("it is not modelled")?
                    .iter()
                    .try_for_each(|job| closing.moves(job, launch)),
            }
        });
        outcome
            .map_err(|cause| format!("{cause}, in the kernel {:?}", description.lines().next().unwrap_or_default()))?;
    }
    let computed = opened.outputs.iter().enumerate().map(|(at, &output)| (output, Port::Output(at)));
    let updated = opened.updates.iter().map(|own| (own.pair.output, Port::Input(own.result)));
    for (output, port) in computed.chain(updated) {
        let name = &closed.outputs[output].name;
        ensure(closing.holds(Buffer::Output(output as u32), port), || format!("`{name}` does not end with its value"))?;
    }
    Ok(())
}

impl<'a> Closing<'a> {
    fn tensor(&self, port: Port) -> &'a Tensor {
        match port {
            Port::Input(input) => &self.inner.inputs[input],
            Port::Output(output) => &self.inner.outputs[output],
        }
    }

    fn holds(&self, buffer: Buffer, port: Port) -> bool {
        let is_idle = |own: &&Update| port == Port::Input(own.result) && self.tensor(own.rows).bytes() == 0;
        let port = self.opened.updates.iter().find(is_idle).map_or(port, |own| Port::Input(own.pair.input));
        self.tensor(port).bytes() == 0 || self.memory.get(buffer) == Some(Held::Port(port))
    }

    fn runs(&mut self, number: usize, old: &Launch, new: &Launch) -> Result<(), String> {
        let (mut changes, mut written) = (Vec::new(), Vec::new());
        for (at, (parameter, (&own, &buffer))) in
            old.kernel.buffers.iter().zip(old.buffers.iter().zip(&new.buffers)).enumerate()
        {
            let port = match own {
                Buffer::Input(input) => Some(Port::Input(input as usize)),
                Buffer::Output(output) => Some(Port::Output(output as usize)),
                _ => None,
            };
            let is_its_row =
                |update: &&Update| Some(update.rows) == port && buffer == Buffer::Output(update.pair.output as u32);
            let update = self.opened.updates.iter().find(is_its_row).filter(|_| parameter.written);
            changes.push(update.map(|update| self.redirection(update, new, buffer)).transpose()?);
            if parameter.written {
                let held =
                    update.map(|own| Port::Input(own.result)).or(port).map_or(Held::Work(number, at), Held::Port);
                written.push((own, buffer, held));
            } else {
                let is_work = || {
                    bytes(self.inner, own) == Ok(0)
                        || self.work.get(&own).is_some_and(|&held| self.memory.get(buffer) == Some(held))
                };
                ensure(port.map_or_else(is_work, |port| self.holds(buffer, port)), || {
                    format!("`{}` holds something else", parameter.name)
                })?;
            }
        }
        let is_same = changes.iter().all(Option::is_none) && old.kernel == new.kernel;
        let is_changed_so = || {
            changes.len() == old.buffers.len() && is_changed_so(&old.kernel, &new.kernel, &changes, &Symbols::new(&[]))
        };
        ensure(is_same || is_changed_so(), || "it is not the proved kernel, with its rows stored in place".into())?;
        written.into_iter().try_for_each(|(own, buffer, held)| {
            self.work.insert(own, held);
            self.memory.set(buffer, held, bytes(self.inner, own)?)
        })
    }

    /// How a launch that computes an update's only row must store it.
    fn redirection(&self, update: &Update, launch: &Launch, target: Buffer) -> Result<Change<'a>, String> {
        let (tensor, index) = (self.tensor(Port::Input(update.result)), self.tensor(update.index));
        let (outer, extent) = (tensor.shape[..update.axis].iter().product::<u64>(), tensor.shape[update.axis]);
        let row_bytes = tensor.shape[update.axis + 1..].iter().product::<u64>() * tensor.dtype.bytes();
        let is_one_row = index.elements() == 1 && self.tensor(update.rows).bytes() == outer * row_bytes;
        ensure(is_one_row && self.holds(target, Port::Input(update.pair.input)), || {
            "it stores rows in the wrong place".into()
        })?;
        let buffers = (0..).zip(&launch.buffers).filter(|(_, own)| self.holds(**own, update.index)).map(|(at, _)| at);
        Ok(Change::Row { outer, extent, row_bytes, index: (buffers.collect(), index.dtype) })
    }

    /// No job of a launch reads what one writes, so they can be taken in turn.
    fn moves(&mut self, job: &Job, launch: &Launch) -> Result<(), String> {
        let (reads, target) = (
            Vec::from_iter(job.reads.iter().map(|&at| launch.buffers[at as usize])),
            launch.buffers[job.writes as usize],
        );
        ensure(job.reads.iter().all(|&at| !launch.kernel.buffers[at as usize].written), || {
            "it reads what it writes".into()
        })?;
        let is_made = |update: &&Update| {
            let Some((&rows, indices)) = reads.split_last() else { return false };
            let tensors = [update.index, update.rows].map(|port| self.tensor(port));
            self.memory.place(target) == Buffer::Input(update.pair.input as u32)
                && self.holds(target, Port::Input(update.pair.input))
                && self.holds(rows, update.rows)
                && indices.iter().all(|&own| self.holds(own, update.index))
                && tensors.iter().chain([&self.tensor(Port::Input(update.result))]).all(|own| own.bytes() > 0)
                && job.scatters((self.tensor(Port::Input(update.result)), update.axis), tensors).is_some()
        };
        let port = match (&reads[..], reads.first().and_then(|&own| self.memory.get(own))) {
            ([_], Some(Held::Port(port))) => {
                job.copies([&Dense::whole(self.tensor(port)); 2], &Symbols::new(&[])).map(|()| port)
            }
            _ => self.opened.updates.iter().find(is_made).map(|update| Port::Input(update.result)),
        };
        let port = port.ok_or("it makes neither a copy nor an update")?;
        self.memory.set(target, Held::Port(port), self.tensor(port).bytes())
    }
}
