//! `report.json`, and the summary for people.

use crate::error::{Error, ErrorKind, Result};
use crate::optimized::Optimized;
use crate::options::Options;
use crate::sealed::digest;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use superopt_graph::dims::Size;
use superopt_graph::graph::ValueId;
use superopt_graph::in_place::InPlace;
use superopt_graph::launch::Instance;
use superopt_graph::roundings::{Rounding, moved};
use superopt_graph::thread::Kernel;
use superopt_runtime::bench::Inputs;
use superopt_search::{KernelSummary, Outcome, StopReason};

pub(crate) const FILE: &str = "report.json";
const VERSION: u32 = 1;
/// The summary lists this many kernels, and this many tensors of each.
const SHOWN: usize = 12;

/// The part of a report that superopt reads back.
#[derive(Deserialize)]
pub(crate) struct Manifest {
    version: u32,
    target: String,
    numerics: String,
    /// The SHA-256 of each other file that was written with it.
    pub files: BTreeMap<String, String>,
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Manifest> {
        let path = folder.join(FILE);
        let bytes = std::fs::read(&path).map_err(|cause| Error::io("read", &path, cause))?;
        let foreign = |cause| Error::new(ErrorKind::Invalid, format!("not a report of superopt: {cause}"));
        serde_json::from_slice(&bytes).map_err(|cause| foreign(cause).in_file(&path))
    }
}

/// The options that decide what the folder's kernels mean.
pub(crate) fn options(folder: &Path) -> Result<Options> {
    let Manifest { version, target, numerics, .. } = Manifest::read(folder)?;
    if version > VERSION {
        let cause = format!("the folder is of version {version}, and this superopt reads version {VERSION}");
        return Err(Error::new(ErrorKind::Unsupported, cause).in_file(folder));
    }
    Ok(Options::new().target(target.parse()?).numerics(numerics.parse()?))
}

pub(crate) fn kernels(outcome: &Outcome) -> impl Iterator<Item = (&Kernel, KernelSummary)> {
    let summaries = outcome.kernels.iter().cloned().chain(std::iter::repeat_with(KernelSummary::default));
    outcome.plan.launches.iter().map(|launch| &*launch.kernel).zip(summaries)
}

pub(crate) fn status(outcome: &Outcome) -> &'static str {
    if outcome.proof.not_proved.is_empty() && !outcome.proof.proved.is_empty() { "proved" } else { "tested" }
}

pub(crate) fn json(optimized: &Optimized, files: &[(&str, Vec<u8>)]) -> String {
    let (graph, found, outcome) = (&optimized.graph().inner, &optimized.found, &optimized.found.outcome);
    let tensor = |&handle: &ValueId| {
        let (value, sizes) = (graph.value(handle), graph.sizes(handle));
        let size = |size: &Size| {
            size.as_constant().map_or_else(|| json!(size.show(|dim| graph.dims()[dim].name.clone())), Value::from)
        };
        json!({"name": value.name, "shape": Value::from_iter(sizes.iter().map(size)), "dtype": value.dtype})
    };
    let instance = |(instance, &part): (&Instance, &usize)| {
        let Outcome { time_us, predicted_us, floor_us, .. } = &found.searched.outcomes[part];
        json!({
            "sizes": instance.bounds, "kernels": Vec::from_iter(instance.launches.clone()),
            "workspace_bytes": instance.workspace_bytes, "time_us": time_us, "predicted_us": predicted_us,
            "floor_us": floor_us,
        })
    };
    let pair = |pair: &InPlace| (&outcome.plan.outputs[pair.output].name, &outcome.plan.inputs[pair.input].name);
    let kernel = |(kernel, summary): (&Kernel, KernelSummary)| {
        let launch = json!({
            "blocks": kernel.blocks, "threads": kernel.threads, "cluster": kernel.cluster,
            "shared_bytes": kernel.shared_bytes, "dependent": kernel.dependent,
        });
        with(json!(summary), "launch", launch)
    };
    let report = json!({
        "version": VERSION,
        "generator": concat!("superopt ", env!("CARGO_PKG_VERSION")),
        "name": graph.name,
        "inputs": Value::from_iter(graph.inputs().iter().map(|input| tensor(&input.value))),
        "outputs": Value::from_iter(graph.outputs().iter().map(tensor)),
        "dims": graph.dims(),
        "in_place": BTreeMap::from_iter(graph.in_place().iter().map(pair)),
        "instances": Value::from_iter(outcome.plan.calling.instances.iter().zip(&found.searched.of_instances).map(instance)),
        "target": outcome.plan.arch,
        "numerics": found.numerics,
        "tuned": outcome.time_us.is_some(),
        "gpu": found.gpu.as_ref().ok(),
        "untimed": optimized.untimed(),
        "cached": optimized.cached,
        "time_us": outcome.time_us,
        "predicted_us": outcome.predicted_us,
        "floor_us": outcome.floor_us,
        "kernels": Value::from_iter(kernels(outcome).map(kernel)),
        "workspace_bytes": outcome.plan.workspace_bytes,
        "accuracy": found.accuracy,
        "roundings": roundings(optimized),
        "search": outcome.search,
        "proof": with(json!(outcome.proof), "status", status(outcome).into()),
        "files": Value::from_iter(files.iter().map(|(name, bytes)| (*name, digest(bytes)))),
    });
    format!("{report:#}\n")
}

/// Those of the instance that the time is of.
fn roundings(optimized: &Optimized) -> Vec<Rounding> {
    let (graph, found) = (&*optimized.graph().inner, &optimized.found);
    let parts = crate::parts::of(graph).ok().flatten();
    let plain = parts.as_ref().map_or(graph, |parts| &parts.opened[parts.boxes[found.searched.shown].part].graph);
    moved(plain, found.numerics, &found.outcome.recipe)
}

fn with(mut object: Value, key: &str, value: Value) -> Value {
    object[key] = value;
    object
}

/// The user's text with nothing in it that a terminal would act on.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

pub(crate) fn summary(optimized: &Optimized, f: &mut fmt::Formatter) -> fmt::Result {
    let outcome = &optimized.found.outcome;
    let Outcome { plan, search, floor_us, predicted_us, .. } = outcome;
    let shown = plan.calling.instances.get(optimized.found.searched.shown);
    let launches = shown.map_or(0..plan.launches.len(), |instance| instance.launches.clone());
    let (name, count) = (printable(optimized.graph().name()), launches.len());
    write!(f, "{name}: {} for {}", counted(count, "kernel", "kernels"), plan.arch)?;
    if let Some(Instance { bounds, .. }) = shown {
        let sizes = plan.calling.dims.iter().zip(bounds).map(|(dim, (size, _))| format!("{}={size}", dim.name));
        let instances = counted(plan.calling.instances.len(), "instance", "instances");
        write!(f, " at {}, of {instances} in all", sizes.collect::<Vec<_>>().join(" "))?;
    }
    writeln!(f)?;
    for (number, (_, KernelSummary { fuses, family, .. })) in
        (1..).zip(kernels(outcome).skip(launches.start).take(count.min(SHOWN)))
    {
        let more = if fuses.len() > SHOWN { format!(" and {} more", fuses.len() - SHOWN) } else { String::new() };
        let names = printable(&fuses[..fuses.len().min(SHOWN)].join(", "));
        writeln!(f, "  {number}. {names}{more}: {}", printable(&family))?;
    }
    if count > SHOWN {
        writeln!(f, "  and {} more", count - SHOWN)?;
    }
    match (outcome.time_us, &optimized.found.gpu) {
        (Some(us), Ok(gpu)) => writeln!(f, "time:   {us:.2} us on the {gpu}; the floor is {floor_us:.2} us")?,
        (_, Ok(reason) | Err(reason)) => {
            writeln!(f, "time:   untimed ({reason})")?;
            writeln!(f, "        the cost model predicts {predicted_us:.2} us; the floor is {floor_us:.2} us")?;
        }
    }
    let sampled = optimized.found.accuracy.iter().filter(|accuracy| accuracy.inputs == Inputs::Sampled);
    if let Some(worst) = sampled.max_by(|a, b| a.error.whole.total_cmp(&b.error.whole)) {
        writeln!(f, "error:  {:.1e} relative; op by op has {:.1e}", worst.error.whole, worst.op_by_op.whole)?;
    }
    let ending = match search.stop_reason {
        _ if optimized.cached => " (from the cache)",
        StopReason::Budget => " (the budget ran out)",
        StopReason::Interrupted => " (interrupted)",
        _ => "",
    };
    let (variants, families) =
        (counted(search.variants, "variant", "variants"), counted(search.families, "family", "families"));
    let pruned: usize = search.pruned.values().sum();
    writeln!(
        f,
        "search: {variants}, {families}, {pruned} pruned, {} timed, {:.1} s{ending}",
        search.timed, search.seconds
    )?;
    write!(f, "proof:  {}", status(outcome))?;
    if let Some(first) = outcome.proof.not_proved.first() {
        let others = outcome.proof.not_proved.len() - 1;
        write!(
            f,
            "; not proved: {}{}",
            printable(first),
            if others > 0 { format!(", and {others} more") } else { String::new() }
        )?;
    }
    if let Some(first) = search.faults.first() {
        let faults = counted(search.faults.len(), "candidate", "candidates");
        write!(f, "\nbug:    {faults} failed, the first so: {}", printable(first))?;
    }
    Ok(())
}
