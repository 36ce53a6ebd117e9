//! What passes between launches: each reads only inputs and what an earlier one wrote, and each output has one writer.

use super::verdict::{Claim, Finding, Verdict};
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use superopt_ir::launch::{Buffer, Calling, Launch, Plan};
use superopt_ir::thread::{Stmt, VarId};

/// The buffers that launches have written. `writers` proves that each was written whole.
#[derive(Default)]
struct Written {
    outputs: FxHashSet<u32>,
    /// The start and length of each part of the workspace that nothing has overwritten since.
    parts: BTreeMap<u64, u64>,
}

/// The bytes of each buffer of each launch.
pub(super) fn check(plan: &Plan) -> Result<Vec<Vec<u64>>, Verdict> {
    let finding = |launch, cause| Finding { claim: Claim::Plan, cause, launch, statement: None };
    if plan.calling != Calling::default() {
        return Err(Verdict::Unknown(finding(None, "in-place outputs and run-time sizes are not modelled".into())));
    }
    let (mut written, mut sizes) = (Written::default(), Vec::new());
    for (number, launch) in plan.launches.iter().enumerate() {
        let refuted = |cause| Verdict::Refuted(finding(Some(number), cause));
        launch.kernel.check(plan.arch).map_err(|invalid| refuted(invalid.to_string()))?;
        if let Some(var) = shadowed(&launch.kernel.body, &mut Vec::new()) {
            let cause = format!("`{}` is declared inside its own scope", launch.kernel.var(var).name);
            return Err(Verdict::Unknown(finding(Some(number), cause)));
        }
        sizes.push(written.launch(plan, launch).map_err(refuted)?);
    }
    let missing =
        (0..).zip(&plan.outputs).find(|(index, output)| output.bytes() > 0 && !written.outputs.contains(index));
    match missing {
        Some((_, output)) => Err(Verdict::Refuted(finding(None, format!("no launch writes `{}`", output.name)))),
        None => Ok(sizes),
    }
}

/// A variable that hides another declaration of itself. The proofs keep one value for each variable.
pub(super) fn shadowed(body: &[Stmt], open: &mut Vec<VarId>) -> Option<VarId> {
    let outer = open.len();
    for stmt in body {
        let before = open.len();
        if let Stmt::Let(var, _) | Stmt::Declare(var, _) | Stmt::ShuffleXor { into: var, .. } | Stmt::For { var, .. } =
            stmt
        {
            if open[..outer].contains(var) || (matches!(stmt, Stmt::For { .. }) && open.contains(var)) {
                return Some(*var);
            }
            open.push(*var);
        }
        if let Some(var) = stmt.bodies().into_iter().find_map(|body| shadowed(body, open)) {
            return Some(var);
        }
        if matches!(stmt, Stmt::For { .. }) {
            open.truncate(before);
        }
    }
    open.truncate(outer);
    None
}

impl Written {
    fn launch(&mut self, plan: &Plan, launch: &Launch) -> Result<Vec<u64>, String> {
        let parameters = &launch.kernel.buffers;
        if parameters.len() != launch.buffers.len() {
            return Err(format!("the kernel takes {} buffers, not {}", parameters.len(), launch.buffers.len()));
        }
        let bound = || parameters.iter().zip(launch.buffers.iter().copied());
        let sizes = bound().map(|(_, buffer)| bytes(plan, buffer)).collect::<Result<Vec<u64>, String>>()?;
        for ((parameter, buffer), _) in bound().zip(&sizes).filter(|(_, bytes)| **bytes > 0) {
            let name = &parameter.name;
            let is_constant = matches!(buffer, Buffer::Input(input) if plan.inputs[input as usize].constant);
            if parameter.constant && !is_constant {
                return Err(format!("`{name}` is taken for a constant"));
            } else if !parameter.written {
                self.holds(buffer).then_some(()).ok_or_else(|| format!("`{name}` is read, but holds no result"))?;
            } else if bound().filter(|&(_, other)| overlap(buffer, other)).count() > 1 {
                return Err(format!("`{name}` is written, and shares bytes with another buffer of the launch"));
            }
        }
        for (parameter, buffer) in bound().filter(|(parameter, _)| parameter.written) {
            self.write(buffer).map_err(|cause| format!("`{}` is written, but {cause}", parameter.name))?;
        }
        Ok(sizes)
    }

    fn holds(&self, buffer: Buffer) -> bool {
        match buffer {
            Buffer::Input(_) => true,
            Buffer::Output(index) => self.outputs.contains(&index),
            Buffer::Workspace { offset, bytes } => self.parts.get(&offset) == Some(&bytes),
            Buffer::Prepared { .. } => false,
        }
    }

    fn write(&mut self, buffer: Buffer) -> Result<(), &'static str> {
        match buffer {
            Buffer::Input(_) | Buffer::Prepared { .. } => Err("it is an input"),
            Buffer::Output(index) => self.outputs.insert(index).then_some(()).ok_or("an earlier launch wrote it"),
            Buffer::Workspace { bytes: 0, .. } => Ok(()),
            Buffer::Workspace { offset, bytes } => {
                while let Some((&start, &length)) = self.parts.range(..offset + bytes).next_back()
                    && start + length > offset
                {
                    self.parts.remove(&start);
                }
                self.parts.insert(offset, bytes);
                Ok(())
            }
        }
    }
}

pub(crate) fn bytes(plan: &Plan, buffer: Buffer) -> Result<u64, String> {
    let bytes = match buffer {
        Buffer::Input(index) => plan.inputs.get(index as usize).map(|tensor| tensor.bytes()),
        Buffer::Output(index) => plan.outputs.get(index as usize).map(|tensor| tensor.bytes()),
        Buffer::Workspace { offset, bytes } => {
            (offset % 256 == 0 && offset.saturating_add(bytes) <= plan.workspace_bytes).then_some(bytes)
        }
        Buffer::Prepared { .. } => None,
    };
    bytes.ok_or_else(|| format!("the plan has no {buffer:?}"))
}

pub(crate) fn overlap(a: Buffer, b: Buffer) -> bool {
    match (a, b) {
        (Buffer::Workspace { offset, bytes }, Buffer::Workspace { offset: other, bytes: other_bytes }) => {
            offset.max(other) < (offset + bytes).min(other + other_bytes)
        }
        _ => a == b,
    }
}
