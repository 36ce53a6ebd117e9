//! The main job: finds the GPU, asks the cache, and runs the search with a rig as its timer.

use crate::cache::Entry;
use crate::error::{Error, ErrorKind, Result};
use crate::graph::Graph;
use crate::optimized::{Found, Optimized};
use crate::options::{Event, Options};
use crate::parts::{self, Searched};
use crate::rival;
use std::sync::Arc;
use std::time::Instant;
use superopt_codegen::cuda::SMALLEST_SHARED_BYTES;
use superopt_codegen::naive;
use superopt_ir::target::{Arch, PORTABLE_CLUSTER, Target};
use superopt_runtime::{Clock, Compiler, Device, Nvrtc, Reference, Rig};
use superopt_search::{Outcome, Settings, StopReason};

/// Searches for the fastest kernels that compute the graph.
///
/// With no GPU or no NVRTC it still succeeds, with kernels that the cost model chose: see [`Optimized::untimed`].
pub fn optimize(graph: &Graph, options: &Options) -> Result<Optimized> {
    let start = Instant::now();
    require_z3()?;
    let (target, device) = hardware(options);
    let mut settings = settings(options, target, start);
    let card =
        device.as_ref().map(|device| (&device.name, device.driver, Nvrtc::get().ok().map(|nvrtc| nvrtc.version)));
    let rules: Vec<&str> = settings.rules.iter().map(|rule| rule.text.as_str()).collect();
    let text = if options.cache_any_samples { without_samples(graph) } else { graph.to_json() };
    let limits = (options.budget, options.max_workspace);
    let key = (rules, text, &settings.target, card, settings.numerics, options.seed, limits);
    let entry = (options.cache && options.method.is_default()).then(|| Entry::of(&key)).flatten();
    if let Some(found) = entry.as_ref().and_then(Entry::read) {
        return Ok(Optimized::new(graph, found, true));
    }
    // Only now, since asking may take a context.
    if let (Ok(device), Arch::Sm90a) = (Device::open(options.device), settings.target.arch)
        && device.arch() == Arch::Sm90a
    {
        let asked = (!device.is_exclusive).then(|| device.largest_cluster().ok()).flatten();
        settings.target.max_cluster = settings.target.max_cluster.min(asked.unwrap_or(PORTABLE_CLUSTER.into()));
    }
    if let Some(rival_us) = options.rival_us {
        let (start, target) = (Instant::now(), Target { is_checked: device.is_ok(), ..settings.target.clone() });
        if let Some(found) = rival::lost(&graph.inner, &Settings { target, ..settings.clone() }, rival_us)? {
            return Ok(Optimized::new(graph, found, false));
        }
        // A search that has no time left cannot even fuse.
        settings.deadline = settings.deadline.and_then(|end| end.checked_add(start.elapsed()));
    }
    let mut found = parts::search(&graph.inner, &settings, |graph, settings| search(graph, settings, &device))?;
    if let (Ok(device), None) = (&device, &found.compiled) {
        let compiled = Compiler::new(&device.chip()).and_then(|compiler| compiler.compile(&found.outcome.plan));
        found.compiled = Some((device.chip(), compiled.map_err(Error::from_runtime)?));
    }
    let search = &found.outcome.search;
    let was_cut_off = found.outcome.proof.not_proved.iter().any(|what| what.contains("the budget ran out"));
    let repeatable = search.stop_reason != StopReason::Interrupted
        && !was_cut_off
        && found.outcome.time_us.is_some() == device.is_ok();
    if let Some(entry) = entry.filter(|_| repeatable) {
        entry.write(&found);
    }
    Ok(Optimized::new(graph, found, false))
}

/// The budget counts from `start`.
pub(crate) fn settings(options: &Options, target: Target, start: Instant) -> Settings {
    let observer = options.observer.clone();
    Settings {
        numerics: options.numerics.inner(),
        seed: options.seed,
        rules: [superopt_rewrite::builtin_rules(), options.rules.clone()].concat(),
        max_workspace: options.max_workspace,
        method: Arc::new(options.method.clone()),
        deadline: options.budget.and_then(|budget| start.checked_add(budget)),
        interrupted: options.interrupted.clone(),
        observer: Arc::new(move |event| observer(&Event(event))),
        ..Settings::new(Target { wait_first: options.wait_first, ..target })
    }
}

pub(crate) fn require_z3() -> Result<()> {
    superopt_verify::z3_version().map(drop).map_err(|old| Error::new(ErrorKind::Unavailable, old))
}

fn without_samples(graph: &Graph) -> String {
    let mut file: serde_json::Value = serde_json::from_str(&graph.to_json()).expect("a graph prints as JSON");
    let inputs = file["inputs"].as_array_mut().into_iter().flatten();
    inputs.for_each(|input| input["sample"] = serde_json::Value::Null);
    file.to_string()
}

/// What to make kernels for, and the GPU to time them on or the reason for timing none.
pub(crate) fn hardware(options: &Options) -> (Target, std::result::Result<Device, String>) {
    let device = Device::open(options.device);
    let present = device.as_ref().map_or(Arch::Sm90a, Device::arch);
    let arch = options.target.map_or(present, |target| target.arch());
    let able = device.and_then(|device| Ok((device.target(arch)?, device)));
    let mut target = able.as_ref().map_or_else(|_| Target::typical(arch), |(target, _)| target.clone());
    if options.target == Some(crate::Target::Sm86) {
        target.shared_bytes = target.shared_bytes.min(SMALLEST_SHARED_BYTES.into());
    }
    if !options.tune {
        return (target, Err("tuning is switched off".into()));
    }
    (target, able.and_then(|(_, device)| Nvrtc::get().map(|_| device)).map_err(|error| error.to_string()))
}

fn search(
    graph: &superopt_graph::Graph,
    settings: &Settings,
    device: &std::result::Result<Device, String>,
) -> Result<Found> {
    let untimed = |settings: &Settings, reason: String| {
        Ok(found(superopt_search::optimize(graph, settings, None).map_err(Error::from_graph)?, settings, Err(reason)))
    };
    let device = match device {
        _ if graph.outputs().is_empty() => return untimed(settings, "the graph only moves rows".into()),
        Err(reason) => return untimed(settings, reason.clone()),
        Ok(device) => device,
    };
    let budget = settings.deadline.map(|end| end.saturating_duration_since(Instant::now()));
    let reference = match Reference::of(graph, &settings.target).within(budget) {
        Ok(reference) => reference,
        Err(reason) => return untimed(settings, reason),
    };
    let rig = Rig::start(device, graph, reference, settings.seed).map_err(Error::from_runtime)?;
    let mut rig = rig.timed_by(Clock::new(settings.deadline, settings.interrupted.clone()));
    let mut outcome = superopt_search::optimize(graph, settings, Some(&mut rig)).map_err(Error::from_graph)?;
    let accuracy = outcome.time_us.and_then(|_| rig.accuracy(&outcome.plan).ok()).unwrap_or_default();
    let kernel_us = outcome.time_us.and_then(|us| rig.kernel_us(&outcome.plan, us).ok());
    outcome.search.kernel_us = kernel_us.unwrap_or_default();
    let (compiled, finished) = (rig.compile(&outcome.plan), rig.finish());
    let gpu = match (outcome.time_us, finished) {
        (Some(_), _) => Ok(device.name.clone()),
        (None, Err(cause)) => Err(format!(
            "timing needs a CUDA context of its own and room for copies of the tensors, and failed: {cause}"
        )),
        (None, Ok(())) if outcome.search.faults.is_empty() => Err("the search ended before any timing".into()),
        (None, Ok(())) => Err("no candidate passed its check on the GPU".into()),
    };
    if let (Err(reason), true) = (&gpu, outcome.needs_check()) {
        let deadline = budget.and_then(|budget| Instant::now().checked_add(budget));
        return untimed(&Settings { deadline, ..settings.clone() }, reason.clone());
    }
    let compiled = Some((device.chip(), compiled.map_err(Error::from_runtime)?));
    Ok(Found { accuracy, compiled, ..found(outcome, settings, gpu) })
}

/// The result for a plain graph, with nothing from a GPU.
pub(crate) fn found(mut outcome: Outcome, settings: &Settings, gpu: std::result::Result<String, String>) -> Found {
    let (numerics, target) = (settings.numerics, settings.target.clone());
    if outcome.recipe.cuts.is_none() {
        outcome.predicted_us = naive::predicted_us(&outcome.recipe.program, &target).max(outcome.floor_us);
    }
    Found { outcome, numerics, target, gpu, accuracy: Vec::new(), compiled: None, searched: Searched::default() }
}
