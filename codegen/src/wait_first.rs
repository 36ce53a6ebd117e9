//! Makes a call safe after a kernel that wrote one of its constants, for `Target::wait_first`.
//!
//! Only the first kernel changes. The others start after its wait, so they still ask for their constants early.

use std::sync::Arc;
use superopt_ir::launch::{Launch, Plan};
use superopt_ir::thread::Stmt;

/// Has the plan's first kernel wait before it does anything else. One that is not `dependent` does so anyway.
pub(crate) fn apply(plan: &mut Plan) {
    plan.launches.first_mut().into_iter().for_each(apply_to);
}

/// Whether a launch touches nothing before the work ahead of it has ended.
pub(crate) fn holds(launch: &Launch) -> bool {
    !launch.kernel.dependent || launch.kernel.body.first() == Some(&Stmt::WaitForPrevious)
}

pub(crate) fn apply_to(launch: &mut Launch) {
    if !launch.kernel.dependent {
        return;
    }
    let kernel = Arc::make_mut(&mut launch.kernel);
    kernel.replace_statements(|stmt| match stmt {
        Stmt::WaitForPrevious | Stmt::LaunchDependents => Vec::new(),
        _ => vec![stmt],
    });
    kernel.body.splice(0..0, [Stmt::WaitForPrevious, Stmt::LaunchDependents]);
    // The compiler may move the load of a constant above the wait.
    kernel.buffers.iter_mut().for_each(|buffer| buffer.constant = false);
}

pub(crate) fn is_applied(plan: &Plan) -> bool {
    plan.launches.first().is_some_and(|launch| launch.kernel.body.first() == Some(&Stmt::WaitForPrevious))
}
