//! Internal to superopt: runs a plan on the CPU with the GPU's semantics, and reports what would go wrong on a GPU.
//!
//! `resolve` flattens a kernel once. Clusters then run one after another, and their warps take turns, each until
//! it must wait. Races are found by happens-before (`clock`), so they do not depend on that order. An
//! asynchronous operation moves its data at once but counts as running until someone has waited for it: any
//! access that could tell the difference is a fault.

mod access;
mod arithmetic;
mod buffers;
mod clock;
mod copies;
mod fault;
mod machine;
mod matrix;
mod mbarrier;
mod memory;
mod report;
mod resolve;
mod sync;
mod warp;

pub use fault::{Fault, FaultKind, Place};

use buffers::Buffers;
use std::sync::Arc;
use superopt_codegen::preparation::with_preparation;
use superopt_ir::array::Array;
use superopt_ir::launch::Plan;

/// The plan's outputs for these inputs, or the first fault.
pub fn run(plan: &Plan, inputs: &[Array]) -> Result<Vec<Array>, Fault> {
    run_at(plan, &[], inputs)
}

/// As [`run`], with a value for each of the plan's dims.
pub fn run_at(plan: &Plan, dims: &[u64], inputs: &[Array]) -> Result<Vec<Array>, Fault> {
    let split = &*with_preparation(plan);
    let call = split.calling.select(dims, &split.launches);
    let call = call.map_err(|error| Fault::new(FaultKind::Invalid, error.to_string()))?;
    let launches = [split.calling.preparing(&split.launches), call].concat();
    let [input_tensors, outputs] = plan.calling.tensors(dims, &plan.inputs, &plan.outputs).map(Vec::from);
    let plan = &Plan { inputs: input_tensors, outputs, ..split.clone() };
    let mut buffers = Buffers::new(plan, inputs)?;
    for (number, launch) in launches.iter().enumerate() {
        let invalid = |cause: String| Fault::new(FaultKind::Invalid, format!("launch {number}: {cause}"));
        let mut kernel = launch.kernel.clone();
        if kernel.maps.iter().any(|map| !map.shortenings.is_empty()) {
            Arc::make_mut(&mut kernel).maps.iter_mut().for_each(|map| *map = map.at(dims).into_owned());
        }
        kernel.check(plan.arch).map_err(|error| invalid(error.to_string()))?;
        let code = resolve::resolve(&kernel, dims).map_err(invalid)?;
        let bound = buffers.bind(launch).map_err(invalid)?;
        machine::run_grid(&code, plan.arch, number, bound)?;
    }
    buffers.into_outputs()
}
