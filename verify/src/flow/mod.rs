//! The data-flow proof of a plan's thread programs, at their full sizes. `docs/data-flow.md` states the claims.
//!
//! `bounds` keeps blocks, threads and loop counters symbolic. `writers` visits every store of the grid. `order` runs
//! the barriers and shared accesses of one cluster for each way in which clusters differ, and tells `tags` which
//! writes each read sees. `tags` follows coordinates through every thread, with blocks and counters symbolic again.

mod affine;
mod batch;
mod bounds;
mod buffers;
mod clock;
mod footprint;
mod given;
mod halos;
mod lanes;
mod moves;
mod obligation;
mod order;
mod slice;
mod sources;
mod symbolic;
mod tag;
mod tags;
mod trace;
mod verdict;
mod walk;
mod writers;

pub use verdict::{Claim, Finding, Verdict};

use crate::deadline::{Deadline, OUT_OF_TIME};
use crate::obligation::Obligation;
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use std::sync::Arc;
use superopt_ir::launch::Plan;
use superopt_ir::thread::Kernel;
use verdict::Failure;

/// Proves the plan's data flow, or says what is wrong or what could not be decided. The answer is repeatable.
pub fn data_flow(plan: &Plan) -> Verdict {
    prove(plan, Deadline::NEVER, &mut Vec::new())
}

/// Also gives what Z3 proved on the way.
pub(crate) fn data_flow_recorded(plan: &Plan, deadline: Deadline) -> (Verdict, Vec<Obligation>) {
    let mut asked = Vec::new();
    (prove(plan, deadline, &mut asked), asked)
}

fn prove(plan: &Plan, deadline: Deadline, asked: &mut Vec<Obligation>) -> Verdict {
    let cut_off =
        Verdict::Unknown(Finding { claim: Claim::Plan, cause: OUT_OF_TIME.into(), launch: None, statement: None });
    if deadline.has_passed() {
        return cut_off;
    }
    let sizes = match buffers::check(plan) {
        Ok(sizes) => sizes,
        Err(verdict) => return verdict,
    };
    let mut seen = FxHashSet::default();
    let launches = plan.launches.iter().map(|launch| &launch.kernel).zip(&sizes).enumerate();
    let distinct = Vec::from_iter(launches.filter(|(_, own)| seen.insert(*own)));
    let check = |(number, (kernel, sizes)): (usize, (&Arc<Kernel>, &Vec<u64>))| {
        let mut asked = Vec::new();
        if deadline.has_passed() {
            return (vec![cut_off.clone()], asked);
        }
        let failures = failures(kernel, sizes, deadline, &mut asked).into_iter();
        (failures.map(|(claim, failure)| failure.verdict(claim, number, kernel)).collect(), asked)
    };
    let (verdicts, obligations): (Vec<Vec<_>>, Vec<Vec<_>>) = distinct.into_par_iter().map(check).unzip();
    asked.extend(obligations.into_iter().flatten());
    verdicts.into_iter().flatten().min_by_key(|own| !matches!(own, Verdict::Refuted(_))).unwrap_or(Verdict::Proved)
}

/// The claims that a valid kernel is not proved to meet, given the bytes of each of its buffers.
fn failures<'k>(
    kernel: &'k Kernel,
    sizes: &[u64],
    deadline: Deadline,
    asked: &mut Vec<Obligation>,
) -> Vec<(Claim, Failure<'k>)> {
    let failure = |claim, outcome: verdict::Checked<'k>| outcome.err().map(|failure| (claim, *failure));
    let of_global_memory = || {
        [
            failure(Claim::Bounds, bounds::check(kernel, sizes, deadline, asked)),
            failure(Claim::Writers, writers::check(kernel, sizes, deadline)),
        ]
    };
    let of_the_chip = || match order::check(kernel, deadline) {
        Ok(flows) => failure(Claim::Tags, tags::check(kernel, &flows, deadline)),
        Err(fault) => Some((Claim::Order, *fault)),
    };
    let (global, on_chip) = rayon::join(of_global_memory, of_the_chip);
    global.into_iter().chain([on_chip]).flatten().collect()
}
