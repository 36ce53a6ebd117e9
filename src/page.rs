//! `report.html`.

use crate::figures::{self, Figures};
use crate::html::drawing::drawing;
use crate::html::plot::{Guide, Scale, Series, bars, plot};
use crate::html::{escaped, folded, legend, number, page, swatch, table, tag};
use crate::optimized::Optimized;
use crate::report;
use crate::tiles::Tiles;
use std::collections::HashMap;
use superopt_codegen::cuda::kernel_source;
use superopt_ir::thread::Kernel;
use superopt_search::{Attempt, Builtin, KernelSummary, Outcome, Statistics};

pub(crate) const FILE: &str = "report.html";
/// `kernel.cu` and `report.json` have the rest.
const MOST_KERNELS: usize = 64;
const FASTEST: usize = 10;

pub(crate) fn html(optimized: &Optimized) -> String {
    let (found, graph) = (&optimized.found, &optimized.graph().inner);
    let (outcome, searched) = (&found.outcome, &found.searched);
    let part = searched.of_boxes.get(searched.shown).map_or(outcome, |&part| &searched.outcomes[part]);
    let shown = outcome.plan.calling.boxes.get(searched.shown);
    let (launches, tiles) = (figures::shown(found), Tiles::new(found));
    let figures = &figures::figures(found)[launches.clone()];
    let kernels: Vec<_> = report::kernels(outcome).take(launches.end).skip(launches.start).collect();

    let time = match (outcome.time_us, &found.gpu) {
        (Some(us), Ok(gpu)) => format!("{us:.2} µs on the {gpu}"),
        (_, Ok(reason) | Err(reason)) => format!("untimed ({reason}); {:.2} µs predicted", outcome.predicted_us),
    };
    let facts = [
        format!("{} for {}", kernels.len(), outcome.plan.arch),
        time,
        format!("{:.2} µs", outcome.floor_us),
        figures::size(outcome.plan.workspace_bytes),
        report::status(outcome).into(),
    ];
    let mut body = tag("p", &graph.description) + &table(&["kernels", "time", "floor", "workspace", "proof"], [facts]);
    body.extend(optimized.warnings().iter().map(|warning| tag("p", &format!("Warning: {warning}."))));
    if shown.is_some() {
        body += &tag("p", "The graph has run-time sizes. This page shows the kernels for the largest tuned ones.");
    }

    let mut kernel_of = HashMap::new();
    for (number, (_, summary)) in kernels.iter().enumerate().rev() {
        kernel_of.extend(summary.fuses.iter().map(|name| (name.as_str(), number)));
    }
    let names: Vec<String> = (1..=kernels.len().min(MOST_KERNELS)).map(|number| format!("kernel {number}")).collect();
    body += &(tag("h2", "Graph") + &legend(names.iter().map(String::as_str)));
    body += &drawing(graph, |name| kernel_of.get(name).copied());
    body += &(tag("h2", "Derivation") + &derivation(part));
    body += &tag("h2", "Kernels");
    body.extend(
        kernels
            .iter()
            .take(MOST_KERNELS)
            .enumerate()
            .map(|(at, (own, summary))| kernel(at, own, summary, figures[at], tiles.of(launches.start + at), part)),
    );
    if kernels.len() > MOST_KERNELS {
        body += &tag("p", &format!("kernel.cu has {} more.", kernels.len() - MOST_KERNELS));
    }
    body += &(tag("h2", "Pruning") + &funnel(&outcome.search));
    body += &(tag("h2", "Candidates") + &candidates(&part.search.attempts, part.floor_us));
    body += &(tag("h2", "Proof") + &proof(outcome));
    page(&graph.name, &body)
}

fn derivation(outcome: &Outcome) -> String {
    let program = tag("pre", &outcome.recipe.program.to_string());
    if outcome.recipe.derivation.chains.is_empty() {
        return tag("p", "No rule was needed. The kernels compute the graph as written, which in index notation is:")
            + &program;
    }
    let chain =
        |steps: &Vec<[String; 2]>| format!("<div class=\"algebra\">{}</div>", table(&["by", "term"], steps.clone()));
    String::from_iter(outcome.algebra.iter().map(chain)) + &tag("p", "So the kernels compute:") + &program
}

fn kernel(
    at: usize,
    kernel: &Kernel,
    summary: &KernelSummary,
    figures: Figures,
    tiles: Option<&str>,
    outcome: &Outcome,
) -> String {
    let heading = format!("<h3>{}Kernel {}: {}</h3>\n", swatch(at), at + 1, escaped(&summary.family));
    let sizes = Vec::from_iter(summary.sizes.iter().map(|(name, value)| format!("{name}={value}")));
    let launch = [kernel.blocks, kernel.threads, kernel.cluster, kernel.shared_bytes].map(|count| count.to_string());
    let row = [summary.fuses.join(", ")].into_iter().chain(launch).chain([sizes.join(" ")]);
    heading
        + &tag("p", &figures.to_string())
        + &table(&["computes", "blocks", "threads", "cluster", "shared bytes", "sizes"], [row])
        + &tiles.map_or(String::new(), |text| tag("pre", text))
        + &folded("CUDA", &tag("pre", &kernel_source(kernel, outcome.plan.arch)))
}

fn funnel(search: &Statistics) -> String {
    let counts = [
        ("variants", search.variants as f64),
        ("fusions", search.fusions as f64),
        ("families", search.families as f64),
        ("combinations of sizes", search.combinations),
        ("instances costed", search.costed as f64),
        ("candidates timed", search.timed as f64),
    ];
    let row = |(name, count): (&String, &usize)| {
        let builtin = Builtin::ALL.into_iter().find(|pruner| pruner.name == name);
        let kind = if builtin.is_some_and(|pruner| pruner.is_sound) { "sound" } else { "heuristic" };
        let what = builtin.map_or("instances".into(), |pruner| format!("{} {}", pruner.unit, pruner.removes));
        [name.clone(), kind.into(), count.to_string(), what]
    };
    let pruners = table(&["pruner", "kind", "removed", ""], search.removed.iter().map(row));
    format!("<div class=\"plots\">{}{pruners}</div>", bars("What reached each stage (logarithmic)", &counts))
}

fn candidates(attempts: &[Attempt], floor_us: f64) -> String {
    if attempts.is_empty() {
        return tag("p", "No candidate was timed.");
    }
    let series = |x: &dyn Fn(usize, &Attempt) -> f64| {
        let point =
            |(at, own): (usize, &Attempt)| ([x(at, own), own.us], format!("{:.2} µs: {}", own.us, own.candidate));
        [Series { colour: 0, is_joined: false, points: attempts.iter().enumerate().map(point).collect() }]
    };
    let measured = ("measured µs", Scale::Logarithmic);
    let in_turn = series(&|at, _| at as f64 + 1.0);
    let in_turn = plot(
        "Times against the floor",
        [("candidate", Scale::Linear), measured],
        &in_turn,
        Guide::Level("floor", floor_us),
    );
    let predicted = [("predicted µs", Scale::Logarithmic), measured];
    let predicted = plot("Predicted against measured", predicted, &series(&|_, own| own.predicted_us), Guide::Diagonal);
    let mut fastest = Vec::from_iter(attempts);
    fastest.sort_by(|a, b| a.us.total_cmp(&b.us));
    let row =
        |own: &Attempt| [number(own.us), number(own.us / floor_us), number(own.predicted_us), own.candidate.clone()];
    let fastest = table(&["µs", "floors", "predicted", "fastest timings"], fastest.into_iter().take(FASTEST).map(row));
    format!("<div class=\"plots\">{in_turn}{predicted}</div>{fastest}")
}

fn proof(outcome: &Outcome) -> String {
    let lists = [
        ("proved", &outcome.proof.proved),
        ("not proved", &outcome.proof.not_proved),
        ("fault", &outcome.search.faults),
    ];
    let rows =
        lists.into_iter().flat_map(|(status, list)| list.iter().map(move |entry| [status.into(), entry.clone()]));
    tag("p", &format!("The status is “{}”.", report::status(outcome))) + &table(&["", "claim"], rows)
}
