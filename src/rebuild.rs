//! Makes the kernels of a folder whose `plan.bin` this build cannot use, from the choices in its certificate.
//!
//! Only the JSON files are read, so a field that is added to what they hold needs a serde default.

use crate::certificate::{Certificate, Generated, Part};
use crate::error::{Error, ErrorKind, Result};
use crate::graph::Graph;
use crate::optimized::{Found, Optimized};
use crate::options::Options;
use crate::parts::{self, Searched};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::Instant;
use superopt_codegen::cuda;
use superopt_graph::compare::Errors;
use superopt_ir::launch::Launch;
use superopt_ir::recipe::Cut;
use superopt_runtime::Accuracy;
use superopt_search::{KernelSummary, Outcome, Statistics};

/// What became of a folder that another build wrote: `rebuilt` in the report.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Rebuilt {
    pub from: String,
    /// Whether `kernel.cu` came out as it was.
    pub same_code: bool,
    /// What no longer holds, and why.
    pub lost: Option<String>,
}

/// `options` serve a new search, which is the last resort.
pub(crate) fn rebuild(graph: &Graph, certificate: &Certificate, report: &Value, options: Options) -> Result<Optimized> {
    let (from, start) = (certificate.generator.clone(), Instant::now());
    let generated = match certificate.generate(&graph.inner, None).and_then(Generated::with_kernels) {
        Err(error) if error.kind() == ErrorKind::Refuted && !certificate.is_of_this_build() => {
            let lost = format!("the tuned choices, so the graph was searched again; this build refuses them: {error}");
            let searched = crate::optimize(graph, &options.wait_first(certificate.waits_first()))?;
            return Ok(searched.with_origin(Some(Rebuilt { from, same_code: false, lost: Some(lost) })));
        }
        generated => generated?,
    };
    let same_code = certificate.certifies(cuda::source(&generated.plan, graph.name()));
    let mut gpu = parsed(&report["gpu"]).ok_or_else(|| parsed::<String>(&report["untimed"]).unwrap_or_default());
    let mut lost = None;
    if let (false, Ok(card), Some(us)) = (same_code, &gpu, report["time_us"].as_f64()) {
        lost = Some(format!("the measured errors and times ({us:.2} us on the {card}), which were of other code"));
        gpu = Err("another build timed these choices, and the code has changed since".into());
    }

    let Generated { parts, each, target, .. } = generated;
    let own = |(at, part): (usize, Part)| {
        // The report has the times of each box, and the counts of all searches together.
        let served = parts.as_ref().and_then(|parts| parts.boxes.iter().position(|one| one.part == at));
        let times = served.and_then(|served| report["instances"].get(served)).unwrap_or(report);
        let is_shown = parts.as_ref().is_none_or(|own| own.boxes[parts::shown(&graph.inner)].part == at);
        let search = parsed(&report["search"]).filter(|_| is_shown).unwrap_or_default();
        let kernels = match served {
            Some(_) => parsed::<Vec<usize>>(&times["kernels"]).unwrap_or_default(),
            None => (0..report["kernels"].as_array().map_or(0, Vec::len)).collect(),
        };
        let figures = Vec::from_iter(kernels.into_iter().map(|at| &report["kernels"][at]["figures"]));
        Ok(Found {
            outcome: outcome(part, times, &figures, same_code, search)?,
            numerics: certificate.numerics,
            target: target.clone(),
            gpu: gpu.clone(),
            accuracy: if same_code { accuracy(&report["accuracy"]).unwrap_or_default() } else { Vec::new() },
            compiled: None,
            searched: Searched::default(),
        })
    };
    let mut all = each.into_iter().enumerate().map(own).collect::<Result<Vec<_>>>()?;
    let mut found = match &parts {
        Some(parts) => parts::gather(&graph.inner, parts, all)?,
        None => all.remove(0),
    };
    found.outcome.proof.seconds = start.elapsed().as_secs_f64();
    let reported = parsed::<Vec<KernelSummary>>(&report["kernels"]);
    if let Some(kernels) = reported.filter(|kernels| same_code && kernels.len() == found.outcome.kernels.len()) {
        found.outcome.kernels = kernels;
    }
    Ok(Optimized::new(graph, found, false).with_origin(Some(Rebuilt { from, same_code, lost })))
}

fn parsed<T: DeserializeOwned>(value: &Value) -> Option<T> {
    T::deserialize(value).ok()
}

/// It goes through serde, which gives its default to whatever a folder does not store.
fn outcome(part: Part, times: &Value, figures: &[&Value], same_code: bool, search: Statistics) -> Result<Outcome> {
    // The report has these with each kernel. Only a cut's first kernel has a prediction.
    let of_kernels = |key: &'static str| figures.iter().filter_map(move |own| own[key].as_f64());
    let instances = part.recipe.cuts.iter().flatten().map(|cut| cut.instance);
    let mut search = json!(search);
    search["instance_us"] = BTreeMap::from_iter(instances.zip(of_kernels("predicted_us"))).into_values().collect();
    search["kernel_us"] = of_kernels("time_us").filter(|_| same_code).collect();
    let outcome = json!({
        "kernels": summaries(&part), "plan": part.plan, "recipe": part.recipe, "algebra": [], "search": search,
        "proof": part.proof,
        "time_us": times["time_us"].as_f64().filter(|_| same_code),
        "predicted_us": times["predicted_us"], "floor_us": times["floor_us"],
    });
    serde_json::from_value(outcome)
        .map_err(|cause| Error::new(ErrorKind::Invalid, format!("report.json lacks its times: {cause}")))
}

/// One for each launch. The report's may be of other launches, so these come from the recipe.
fn summaries(Part { recipe, plan, .. }: &Part) -> Vec<KernelSummary> {
    let mut cuts = recipe.cuts.iter().flatten().peekable();
    let description = |cut: &Cut| &recipe.instances[cut.instance].description;
    let mut last = None;
    let summary = |Launch { kernel, .. }: &Launch| {
        let Some(cut) = cuts.next_if(|cut| *description(cut) == kernel.description) else {
            let written = kernel.buffers.iter().filter(|buffer| buffer.written).map(|buffer| buffer.name.clone());
            let (fuses, family) = match last.take() {
                Some(merged) => (vec![merged], "merge of partial results"),
                None => (written.collect(), "plain"),
            };
            return KernelSummary { fuses, family: family.into(), ..KernelSummary::default() };
        };
        let definitions = cut.computed().map(|at| &recipe.program.definitions[at]);
        let fuses = Vec::from_iter(definitions.map(|own| recipe.program.tensor(own.tensor).name.clone()));
        last = fuses.last().cloned();
        // The last line is "FAMILY: NAME=VALUE ...".
        let line = description(cut).lines().last().unwrap_or_default();
        let (family, sizes) = line.rsplit_once(": ").unwrap_or((line, ""));
        let size = |word: &str| word.split_once('=').and_then(|(name, value)| Some((name.into(), value.parse().ok()?)));
        let mut summary = KernelSummary { fuses, family: family.into(), ..KernelSummary::default() };
        summary.sizes.extend(sizes.split(' ').filter_map(size));
        summary
    };
    plan.launches.iter().map(summary).collect()
}

/// JSON has `null` for an error that is not finite.
fn accuracy(entries: &Value) -> Option<Vec<Accuracy>> {
    let errors = |both: &Value| {
        let [whole, worst_row] = ["whole", "worst_row"].map(|key| both[key].as_f64().unwrap_or(f64::INFINITY));
        Errors { whole, worst_row }
    };
    let entry = |entry: &Value| {
        Some(Accuracy {
            inputs: parsed(&entry["inputs"])?,
            output: parsed(&entry["output"])?,
            error: errors(&entry["error"]),
            op_by_op: errors(&entry["op_by_op"]),
            allowed: entry["allowed"].is_object().then(|| errors(&entry["allowed"])),
        })
    };
    entries.as_array()?.iter().map(entry).collect()
}
