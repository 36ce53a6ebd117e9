//! The figures that the summary, the reports and the Python package give of a search's result.

use crate::optimized::{Found, Optimized};
use crate::report::kernels;
use crate::summary::printable;
use serde::Serialize;
use std::fmt;
use std::ops::Range;
use superopt_codegen::preparation::with_preparation;
use superopt_codegen::wrap::whole_copies;
use superopt_search::{KernelSummary, Outcome};

/// A kernel's line names at most this many tensors.
const MOST_NAMES: usize = 12;

/// What is known of one launch. One that only moves bytes around the searched kernels has no time and no floor.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Figures {
    /// It is made once, before all calls.
    prepares: bool,
    time_us: Option<f64>,
    predicted_us: Option<f64>,
    floor_us: Option<f64>,
    /// The floor over the measured time, or else over the predicted one.
    share_of_floor: Option<f64>,
    bytes: Option<u64>,
    /// Of a thread. These are known once the kernel is compiled for a GPU.
    registers: Option<u32>,
    spilled_bytes: Option<u32>,
    shared_bytes: u32,
}

/// One for each of the plan's launches.
pub(crate) fn figures(found: &Found) -> Vec<Figures> {
    let of_part = |part: &Outcome| {
        let own = |(at, ((bytes, floor_us), predicted_us)): (usize, ((u64, f64), Option<f64>))| {
            let time_us = found.outcome.time_us.and(part.search.kernel_us.get(at).copied());
            let share_of_floor = time_us.or(predicted_us).map(|us| floor_us / us);
            let (bytes, floor_us) = (Some(bytes), Some(floor_us));
            Figures { time_us, predicted_us, floor_us, share_of_floor, bytes, ..Figures::default() }
        };
        Vec::from_iter(part.floors(&found.target).into_iter().zip(part.predictions()).enumerate().map(own))
    };
    let (parts, order) = (found.parts(), &found.searched.of_boxes);
    let of_parts = Vec::from_iter(parts.iter().map(of_part));
    let order = if order.is_empty() { &[0] } else { &order[..] };
    let mut searched = order.iter().flat_map(|&part| parts[part].plan.launches.iter().zip(&of_parts[part])).peekable();
    let mut resources = found.compiled.iter().flat_map(|(_, compiled)| compiled.resources());
    let plan = with_preparation(&found.outcome.plan);
    let launches = plan.launches.iter().enumerate().map(|(at, launch)| {
        let own = searched.next_if(|(own, _)| own.kernel.description == launch.kernel.description);
        let (registers, spilled_bytes) = resources.next().flatten().map(|own| (own.registers, own.local_bytes)).unzip();
        let shared_bytes = launch.kernel.shared_bytes;
        let prepares = plan.calling.prepares(at);
        let own = own.filter(|_| !prepares).map_or_else(Figures::default, |(_, own)| *own);
        Figures { prepares, registers, spilled_bytes, shared_bytes, ..own }
    });
    launches.collect()
}

/// The launches of the call that the time is of.
pub(crate) fn shown(found: &Found) -> Range<usize> {
    let plan = &found.outcome.plan;
    plan.calling.boxes.get(found.searched.shown).map_or(0..plan.launches.len(), |own| own.launches.clone())
}

/// For each of those launches, what it computes and how, and its figures.
pub(crate) fn described(found: &Found) -> Vec<(String, Figures)> {
    let describe = |(number, ((_, KernelSummary { fuses, family, .. }), figures))| {
        let (named, rest) = fuses.split_at(fuses.len().min(MOST_NAMES));
        let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        (printable(&format!("{number}. {}{more}: {family}", named.join(", "))), figures)
    };
    let (all, shown) = (kernels(&found.outcome).zip(figures(found)), shown(found));
    (1_usize..).zip(all.take(shown.end).skip(shown.start)).map(describe).collect()
}

pub(crate) fn size(bytes: u64) -> String {
    let unit = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(bits, _)| bytes >> bits > 0);
    unit.map_or(format!("{bytes} B"), |(bits, name)| format!("{:.1} {name}", bytes as f64 / f64::from(1 << bits)))
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts = [
            self.prepares.then(|| "done once".to_owned()),
            self.time_us
                .map(|us| format!("{us:.2} us"))
                .or(self.predicted_us.map(|us| format!("{us:.2} us predicted"))),
            self.share_of_floor.map(|share| format!("{:.0}% of its floor's speed", 100.0 * share)),
            self.bytes.map(|bytes| format!("{} moved", size(bytes))),
            self.registers.map(|count| format!("{count} registers")),
            self.spilled_bytes.map(|bytes| format!("{} spilled", size(bytes.into()))),
            Some(format!("{} shared", size(self.shared_bytes.into()))),
        ];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }
}

/// These are public only for the Python package, which needs them without the cost of a whole report.
#[doc(hidden)]
impl Optimized {
    pub fn predicted_us(&self) -> f64 {
        self.found.outcome.predicted_us
    }

    pub fn workspace_bytes(&self) -> u64 {
        self.found.outcome.plan.workspace_bytes
    }

    pub fn prepared_bytes(&self) -> Option<u64> {
        with_preparation(&self.found.outcome.plan).calling.preparation.as_ref().map(|own| own.bytes)
    }

    /// How many candidates were wrong or failed.
    pub fn faults(&self) -> usize {
        self.found.outcome.search.faults.len()
    }

    /// One for each launch of the call that the time is of.
    pub fn kernel_lines(&self) -> Vec<String> {
        described(&self.found).iter().map(|(what, figures)| format!("{what}; {figures}")).collect()
    }

    /// What makes a call slower than its author would expect.
    pub fn warnings(&self) -> Vec<String> {
        let plan = &self.found.outcome.plan;
        let warning = |(input, cause): (usize, &str)| {
            let (name, bytes) = (&plan.inputs[input].name, size(plan.inputs[input].bytes()));
            format!("the update of {name:?} in place copies the whole buffer ({bytes}), because {cause}")
        };
        // A counter is rewritten whole however it is updated.
        whole_copies(plan).filter(|&(input, _)| plan.inputs[input].elements() > 1).map(warning).collect()
    }
}
