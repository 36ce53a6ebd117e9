//! The data-flow proof of a plan's thread programs, at their full sizes. `docs/data-flow.md` states the claims.
//!
//! `bounds` keeps blocks, threads and loop counters symbolic. `writers` marks every store of the grid. `order` runs
//! the barriers and shared accesses of one cluster for each way in which clusters differ, and tells `tags` which
//! writes each read sees. `tags` follows coordinates through every thread, with blocks and counters symbolic again.

mod affine;
mod arrivals;
mod batch;
mod bounds;
mod buffers;
mod clock;
mod footprint;
mod given;
mod halos;
mod lanes;
mod lattice;
mod moves;
mod obligation;
mod order;
mod pending;
mod slice;
mod sources;
mod stores;
mod symbolic;
mod tag;
mod tags;
mod trace;
mod verdict;
mod walk;
mod writers;

pub use verdict::{Claim, Finding, Verdict};

pub(crate) use affine::{LARGEST, affine, axes};
pub(crate) use arrivals::{Arrivals, Place, Posted};
pub(crate) use buffers::{bytes, overlap};
pub(crate) use moves::{block_axis, is_element, thread_axis};
pub(crate) use obligation::Condition;
pub(crate) use verdict::describe;
pub(crate) use walk::copy_within;

use crate::deadline::{Deadline, OUT_OF_TIME};
use crate::error::ensure;
use crate::obligation::Obligation;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::Arc;
use superopt_ir::launch::Plan;
use superopt_ir::target::Arch;
use superopt_ir::thread::Kernel;
use verdict::Failure;

/// Proves the plan's data flow, or says what is wrong or what could not be decided. The answer is repeatable.
pub fn data_flow(plan: &Plan) -> Verdict {
    prove(plan, Deadline::NEVER, &mut Vec::new()).err().unwrap_or(Verdict::Proved)
}

/// Gives the arrivals of each launch, and adds what Z3 proved on the way to `asked`.
pub(crate) fn prove<'k>(
    plan: &'k Plan,
    deadline: Deadline,
    asked: &mut Vec<Obligation>,
) -> Result<Vec<Arc<Arrivals<'k>>>, Verdict> {
    let cut_off =
        Verdict::Unknown(Finding { claim: Claim::Plan, cause: OUT_OF_TIME.into(), launch: None, statement: None });
    if deadline.has_passed() {
        return Err(cut_off);
    }
    let sizes = buffers::check(plan)?;
    let mut firsts = FxHashMap::default();
    let launches = plan.launches.iter().map(|launch| &launch.kernel).zip(&sizes).enumerate();
    let firsts = Vec::from_iter(launches.map(|(number, own)| *firsts.entry(own).or_insert(number)));
    let check = |number: usize| {
        let (kernel, mut asked) = (&*plan.launches[number].kernel, Vec::new());
        if deadline.has_passed() {
            return ((number, Err(vec![cut_off.clone()])), asked);
        }
        let verdicts = |all: Vec<(Claim, Failure)>| {
            all.into_iter().map(|(claim, own)| own.verdict(claim, number, kernel)).collect()
        };
        ((number, check_kernel(kernel, &sizes[number], deadline, &mut asked).map(Arc::new).map_err(verdicts)), asked)
    };
    let distinct = (0..firsts.len()).into_par_iter().filter(|&number| firsts[number] == number);
    let (outcomes, obligations): (BTreeMap<_, _>, Vec<Vec<_>>) = distinct.map(check).unzip();
    asked.extend(obligations.into_iter().flatten());
    let verdicts = outcomes.values().filter_map(|own| own.as_ref().err()).flatten();
    match verdicts.min_by_key(|own| !matches!(own, Verdict::Refuted(_))) {
        Some(verdict) => Err(verdict.clone()),
        None => Ok(firsts.iter().filter_map(|first| outcomes[first].clone().ok()).collect()),
    }
}

/// What can be said of a kernel with no buffers' sizes: it is valid, and waits for what it must.
pub(crate) fn check_alone(kernel: &Kernel, arch: Arch) -> Result<(), String> {
    kernel.check(arch).map_err(|invalid| invalid.to_string())?;
    ensure(buffers::shadowed(&kernel.body, &mut Vec::new()).is_none(), || "a variable hides itself".into())?;
    pending::check(kernel).map_err(|failure| failure.cause)
}

/// Fails with the claims that a valid kernel is not proved to meet, given the bytes of each of its buffers.
fn check_kernel<'k>(
    kernel: &'k Kernel,
    sizes: &[u64],
    deadline: Deadline,
    asked: &mut Vec<Obligation>,
) -> Result<Arrivals<'k>, Vec<(Claim, Failure<'k>)>> {
    let failure = |claim, outcome: verdict::Checked<'k>| outcome.err().map(|failure| (claim, *failure));
    let of_global_memory = || {
        [
            failure(Claim::Bounds, bounds::check(kernel, sizes, deadline, asked)),
            failure(Claim::Pending, pending::check(kernel)),
            failure(Claim::Writers, writers::check(kernel, sizes, deadline)),
        ]
    };
    let of_the_chip = || {
        let flows = order::check(kernel, deadline).map_err(|fault| (Claim::Order, *fault))?;
        tags::check(kernel, &flows, deadline).map_err(|fault| (Claim::Tags, *fault))
    };
    let (global, on_chip) = rayon::join(of_global_memory, of_the_chip);
    let failures = Vec::from_iter(global.into_iter().flatten());
    match on_chip {
        Ok(arrivals) if failures.is_empty() => Ok(arrivals),
        other => Err(failures.into_iter().chain(other.err()).collect()),
    }
}
