//! Finds the updates in place that cost a copy of their whole buffer.

use super::dims::UNPADS;
use super::in_place::{COPIES_HOME, KEEPS_OLD};
use superopt_ir::launch::{Buffer, InPlace, Plan};

/// Each such input of a joined plan, and the cause.
pub fn whole_copies(plan: &Plan) -> impl Iterator<Item = (usize, &'static str)> {
    plan.calling.in_place.iter().filter_map(|&InPlace { output, input }| {
        let (old, new) = (Buffer::Input(input as u32), Buffer::Output(output as u32));
        let causes = [
            (UNPADS, new, "the kernels need it padded to one of the tuned sizes"),
            (KEEPS_OLD, old, "its old value is read after the update"),
            (COPIES_HOME, new, "the new value is not one `scatter` into the old"),
        ];
        let (.., cause) = causes.into_iter().find(|(description, buffer, _)| {
            plan.launches.iter().any(|own| own.kernel.description == *description && own.buffers.contains(buffer))
        })?;
        Some((input, cause))
    })
}
