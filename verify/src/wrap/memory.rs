//! What each buffer of a plan holds, from launch to launch.

use crate::error::ensure;
use crate::flow::{bytes, overlap};
use superopt_ir::launch::{Buffer, Launch, Plan};

pub(super) struct Memory<'a, T> {
    plan: &'a Plan,
    held: Vec<(Buffer, T)>,
}

impl<'a, T: Copy + PartialEq> Memory<'a, T> {
    pub fn new(plan: &'a Plan, of_input: impl Fn(usize) -> T) -> Self {
        Memory { plan, held: (0..plan.inputs.len()).map(|at| (Buffer::Input(at as u32), of_input(at))).collect() }
    }

    /// An output in place is its input.
    pub fn place(&self, buffer: Buffer) -> Buffer {
        let pair = self.plan.calling.in_place.iter().find(|pair| buffer == Buffer::Output(pair.output as u32));
        pair.map_or(buffer, |pair| Buffer::Input(pair.input as u32))
    }

    pub fn get(&self, buffer: Buffer) -> Option<T> {
        let place = self.place(buffer);
        self.held.iter().rfind(|(own, _)| *own == place).map(|(_, held)| *held)
    }

    /// Fails unless the buffer may be written, and has room for so many bytes.
    pub fn set(&mut self, buffer: Buffer, held: T, needed: u64) -> Result<(), String> {
        let fits = !matches!(buffer, Buffer::Input(_)) && bytes(self.plan, buffer)? >= needed;
        let place = self.place(buffer);
        self.held.retain(|(own, _)| !overlap(*own, place));
        self.held.push((place, held));
        ensure(fits, || "it writes an input, or a buffer that is too small".into())
    }

    /// No buffer that a launch writes shares bytes with another of them, and its constants are the plan's.
    pub fn check(&self, Launch { kernel, buffers }: &Launch) -> Result<(), String> {
        ensure(kernel.buffers.len() == buffers.len(), || "it is not given one buffer for each parameter".into())?;
        for (parameter, &buffer) in kernel.buffers.iter().zip(buffers) {
            let sharers = || buffers.iter().filter(|&&other| overlap(self.place(buffer), self.place(other))).count();
            let is_constant = matches!(buffer, Buffer::Input(at) if self.plan.inputs.get(at as usize).is_some_and(|own| own.constant));
            let is_right = (!parameter.written || sharers() <= 1) && (is_constant || !parameter.constant);
            ensure(is_right, || format!("`{}` may change while it is in use", parameter.name))?;
        }
        Ok(())
    }
}
