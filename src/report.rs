//! `report.json`.

use crate::error::{Error, ErrorKind, Result};
use crate::figures::{Figures, figures};
use crate::optimized::Optimized;
use crate::options::Options;
use crate::sealed::digest;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;
use superopt_graph::graph::ValueId;
use superopt_graph::roundings::{Rounding, moved};
use superopt_ir::launch::{InPlace, SizeBox};
use superopt_ir::size::Size;
use superopt_ir::thread::Kernel;
use superopt_search::{KernelSummary, Outcome};

pub(crate) const FILE: &str = "report.json";
const VERSION: u32 = 1;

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
    let of_box = |(served, &part): (&SizeBox, &usize)| {
        let Outcome { time_us, predicted_us, floor_us, .. } = &found.searched.outcomes[part];
        json!({
            "sizes": served.bounds, "kernels": Vec::from_iter(served.launches.clone()),
            "workspace_bytes": served.workspace_bytes, "time_us": time_us, "predicted_us": predicted_us,
            "floor_us": floor_us,
        })
    };
    let pair = |pair: &InPlace| (&outcome.plan.outputs[pair.output].name, &outcome.plan.inputs[pair.input].name);
    let kernel = |((kernel, summary), figures): ((&Kernel, KernelSummary), Figures)| {
        let launch = json!({
            "blocks": kernel.blocks, "threads": kernel.threads, "cluster": kernel.cluster,
            "shared_bytes": kernel.shared_bytes, "dependent": kernel.dependent,
        });
        with(with(json!(summary), "launch", launch), "figures", json!(figures))
    };
    let mut search = json!(outcome.search);
    if let Value::Object(search) = &mut search {
        // The kernels' figures have these.
        search.retain(|key, _| key != "instance_us" && key != "kernel_us");
    }
    let report = json!({
        "version": VERSION,
        "generator": concat!("superopt ", env!("CARGO_PKG_VERSION")),
        "name": graph.name,
        "inputs": Value::from_iter(graph.inputs().iter().map(|input| tensor(&input.value))),
        "outputs": Value::from_iter(graph.outputs().iter().map(tensor)),
        "dims": graph.dims(),
        "in_place": BTreeMap::from_iter(graph.in_place().iter().map(pair)),
        "instances": Value::from_iter(outcome.plan.calling.boxes.iter().zip(&found.searched.of_boxes).map(of_box)),
        "target": outcome.plan.arch,
        "numerics": found.numerics,
        "tuned": outcome.time_us.is_some(),
        "gpu": found.gpu.as_ref().ok(),
        "untimed": optimized.untimed(),
        "cached": optimized.cached,
        "time_us": outcome.time_us,
        "predicted_us": outcome.predicted_us,
        "floor_us": outcome.floor_us,
        "kernels": Value::from_iter(kernels(outcome).zip(figures(found)).map(kernel)),
        "workspace_bytes": outcome.plan.workspace_bytes,
        "prepared_bytes": optimized.prepared_bytes(),
        "accuracy": found.accuracy,
        "roundings": roundings(optimized),
        "search": search,
        "warnings": optimized.warnings(),
        "proof": with(json!(outcome.proof), "status", status(outcome).into()),
        "files": Value::from_iter(files.iter().map(|(name, bytes)| (*name, digest(bytes)))),
    });
    format!("{report:#}\n")
}

/// Those of the box that the time is of.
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
