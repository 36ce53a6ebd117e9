//! The global memory of a plan.

use super::fault::{Fault, FaultKind};
use super::memory::Memory;
use rustc_hash::FxHashMap;
use superopt_ir::array::Array;
use superopt_ir::launch::{Buffer, Launch, Plan, WORKSPACE_ALIGNMENT};

/// Each part of the workspace has its own memory, so that it cannot read what an earlier part left in its bytes.
pub(super) struct Buffers<'a> {
    plan: &'a Plan,
    memories: FxHashMap<Buffer, Memory<'a>>,
}

/// The memories of one launch.
pub(super) struct Bound<'b, 'a> {
    memories: Vec<&'b mut Memory<'a>>,
    /// For each parameter, a position in `memories`.
    positions: Vec<usize>,
}

impl<'a> Bound<'_, 'a> {
    pub fn memory(&mut self, parameter: u32) -> &mut Memory<'a> {
        self.memories[self.positions[parameter as usize]]
    }
}

fn overlap(a: Buffer, b: Buffer) -> bool {
    match (a, b) {
        (Buffer::Workspace { offset, bytes }, Buffer::Workspace { offset: other, bytes: other_bytes })
        | (Buffer::Prepared { offset, bytes }, Buffer::Prepared { offset: other, bytes: other_bytes }) => {
            offset.max(other) < (offset + bytes).min(other + other_bytes)
        }
        _ => a == b,
    }
}

impl<'a> Buffers<'a> {
    pub fn new(plan: &'a Plan, inputs: &'a [Array]) -> Result<Self, Fault> {
        let invalid = |cause| Err(Fault::new(FaultKind::Invalid, cause));
        if inputs.len() != plan.inputs.len() {
            return invalid(format!("the plan takes {} inputs, not {}", plan.inputs.len(), inputs.len()));
        }
        let mut memories = FxHashMap::default();
        for ((array, tensor), index) in inputs.iter().zip(&plan.inputs).zip(0..) {
            if (array.dtype, &array.shape, array.bytes.len() as u64) != (tensor.dtype, &tensor.shape, tensor.bytes()) {
                return invalid(format!(
                    "input `{}` must be {}{:?}, not {}{:?} in {} bytes",
                    tensor.name,
                    tensor.dtype,
                    tensor.shape,
                    array.dtype,
                    array.shape,
                    array.bytes.len()
                ));
            }
            memories.insert(Buffer::Input(index), Memory::holding(&array.bytes));
        }
        for (tensor, index) in plan.outputs.iter().zip(0..) {
            let memory = Memory::global(tensor.bytes()).map_err(|cause| Fault::new(FaultKind::Invalid, cause))?;
            memories.insert(Buffer::Output(index), memory);
        }
        for pair in &plan.calling.in_place {
            memories.remove(&Buffer::Input(pair.input as u32));
            memories.insert(Buffer::Output(pair.output as u32), Memory::writable(&inputs[pair.input].bytes));
        }
        Ok(Buffers { plan, memories })
    }

    /// Makes `buffer` exist. A new part of the workspace ends the life of those that it overlaps.
    fn provide(&mut self, buffer: Buffer) -> Result<(), String> {
        if self.memories.contains_key(&buffer) {
            return Ok(());
        }
        let (offset, bytes, room) = match (buffer, &self.plan.calling.preparation) {
            (Buffer::Workspace { offset, bytes }, _) => (offset, bytes, self.plan.workspace_bytes),
            (Buffer::Prepared { offset, bytes }, Some(preparation)) => (offset, bytes, preparation.bytes),
            _ => return Err(format!("the plan has no {buffer:?}")),
        };
        if offset % WORKSPACE_ALIGNMENT != 0 || offset.saturating_add(bytes) > room {
            return Err(format!("{buffer:?} is not an aligned part of {room} bytes"));
        }
        self.memories.retain(|other, _| !overlap(buffer, *other));
        self.memories.insert(buffer, Memory::global(bytes)?);
        Ok(())
    }

    /// An input that an output lives in has that output's memory.
    fn home(&self, buffer: Buffer) -> Buffer {
        let pair = self.plan.calling.in_place.iter().find(|pair| buffer == Buffer::Input(pair.input as u32));
        pair.map_or(buffer, |pair| Buffer::Output(pair.output as u32))
    }

    pub fn bind(&mut self, launch: &Launch) -> Result<Bound<'_, 'a>, String> {
        let launch =
            Launch { buffers: launch.buffers.iter().map(|&buffer| self.home(buffer)).collect(), ..launch.clone() };
        let parameters = &launch.kernel.buffers;
        if parameters.len() != launch.buffers.len() {
            return Err(format!("the kernel takes {} buffers, not {}", parameters.len(), launch.buffers.len()));
        }
        for (position, (parameter, &buffer)) in parameters.iter().zip(&launch.buffers).enumerate() {
            self.provide(buffer)?;
            let input = if let Buffer::Input(index) = buffer { self.plan.inputs.get(index as usize) } else { None };
            if parameter.written && input.is_some() {
                return Err(format!("`{}` is written, but it is an input", parameter.name));
            }
            if launch.kernel.dependent && parameter.constant && !input.is_some_and(|input| input.constant) {
                return Err(format!("`{}` is taken as constant, but {buffer:?} is not", parameter.name));
            }
            for (earlier, &other) in parameters[..position].iter().zip(&launch.buffers) {
                if overlap(buffer, other) && (buffer != other || earlier.written != parameter.written) {
                    return Err(format!("`{}` and `{}` share bytes", earlier.name, parameter.name));
                }
            }
        }
        let (buffers, memories): (Vec<Buffer>, Vec<_>) =
            self.memories.iter_mut().filter(|(buffer, _)| launch.buffers.contains(buffer)).unzip();
        let positions = launch.buffers.iter().filter_map(|buffer| buffers.iter().position(|b| b == buffer)).collect();
        let mut bound = Bound { memories, positions };
        for (parameter, index) in parameters.iter().zip(0..) {
            bound.memory(index).start_launch(&parameter.name, parameter.written);
        }
        Ok(bound)
    }

    pub fn into_outputs(mut self) -> Result<Vec<Array>, Fault> {
        let outputs = self.plan.outputs.iter().zip(0..).map(|(tensor, index)| {
            let memory = self.memories.remove(&Buffer::Output(index)).expect("every output has memory");
            let bytes = memory.into_bytes().map_err(|unwritten| {
                let element = unwritten as u64 / tensor.dtype.bytes();
                let cause =
                    format!("element {element} of output `{}` {:?} is never written", tensor.name, tensor.shape);
                Fault::new(FaultKind::Unwritten, cause)
            })?;
            Ok(Array { shape: tensor.shape.clone(), dtype: tensor.dtype, bytes })
        });
        outputs.collect()
    }
}
