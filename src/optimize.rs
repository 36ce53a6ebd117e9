//! The main job: finds the GPU, asks the cache, and runs the search with a bench as its timer.

use crate::cache::Entry;
use crate::error::{Error, ErrorKind, Result};
use crate::graph::Graph;
use crate::optimized::{Found, Optimized};
use crate::options::{Event, Options};
use crate::parts::{self, Searched};
use std::sync::Arc;
use std::time::Instant;
use superopt_graph::target::{Arch, Target};
use superopt_runtime::{Bench, Compiler, Device, Nvrtc, Reference};
use superopt_search::{Settings, StopReason};

/// Searches for the fastest kernels that compute the graph.
///
/// With no GPU or no NVRTC it still succeeds, with kernels that the cost model chose: see [`Optimized::untimed`].
pub fn optimize(graph: &Graph, options: &Options) -> Result<Optimized> {
    let start = Instant::now();
    require_z3()?;
    let (target, device) = hardware(options);
    let settings = settings(options, target, start);
    let card =
        device.as_ref().map(|device| (&device.name, device.driver, Nvrtc::get().ok().map(|nvrtc| nvrtc.version)));
    let rules: Vec<&str> = settings.rules.iter().map(|rule| rule.text.as_str()).collect();
    let text = if options.cache_any_samples { without_samples(graph) } else { graph.to_json() };
    let limits = (options.budget, options.max_workspace, options.wait_first);
    let key = (rules, text, &settings.target, card, settings.numerics, options.seed, limits);
    let entry = (options.cache && options.method.is_default()).then(|| Entry::of(&key)).flatten();
    if let Some(found) = entry.as_ref().and_then(Entry::read) {
        return Ok(Optimized::new(graph, found, true));
    }
    let mut found = parts::search(&graph.inner, &settings, |graph, settings| search(graph, settings, &device))?;
    if let (Ok(device), None) = (&device, &found.compiled) {
        let compiled = Compiler::new(&device.chip()).and_then(|compiler| compiler.compile(&found.outcome.plan));
        found.compiled = Some((device.chip(), compiled.map_err(Error::from_runtime)?));
    }
    let search = &found.outcome.search;
    let repeatable = search.stop_reason != StopReason::Interrupted && found.outcome.time_us.is_some() == device.is_ok();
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
        ..Settings::new(target)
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
    let target = able.as_ref().map_or_else(|_| Target::typical(arch), |(target, _)| target.clone());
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
    let search = |timer| superopt_search::optimize(graph, settings, timer).map_err(Error::from_graph);
    let (numerics, target) = (settings.numerics, settings.target.clone());
    let idle = Err("the graph only moves rows".to_owned());
    let device = match if graph.outputs().is_empty() { &idle } else { device } {
        Ok(device) => device,
        Err(reason) => {
            return Ok(Found {
                outcome: search(None)?,
                numerics,
                target,
                gpu: Err(reason.clone()),
                accuracy: Vec::new(),
                compiled: None,
                searched: Searched::default(),
            });
        }
    };
    let mut bench = start_bench(device, graph, settings)?;
    let outcome = search(Some(&mut bench))?;
    let accuracy = outcome.time_us.and_then(|_| bench.accuracy(&outcome.plan).ok()).unwrap_or_default();
    let compiled = bench.compile(&outcome.plan);
    let compiled = bench.finish().and(compiled).map_err(Error::from_runtime)?;
    let gpu = match outcome.time_us {
        Some(_) => Ok(device.name.clone()),
        None if outcome.search.faults.is_empty() => Err("the search ended before any timing".into()),
        None => Err("no candidate passed its check on the GPU".into()),
    };
    Ok(Found {
        outcome,
        numerics,
        target,
        gpu,
        accuracy,
        compiled: Some((device.chip(), compiled)),
        searched: Searched::default(),
    })
}

pub(crate) fn start_bench(device: &Device, graph: &superopt_graph::Graph, settings: &Settings) -> Result<Bench> {
    let reference = Reference::of(graph, settings.target.arch);
    Bench::start(device, graph, reference, settings.seed).map_err(Error::from_runtime)
}

pub(crate) fn finish_bench(bench: Bench) -> Result<()> {
    bench.finish().map_err(Error::from_runtime)
}
