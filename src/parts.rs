//! A graph with `in_place` or `dims` is searched as one or more plain graphs, whose results are joined here.

use crate::error::{Error, ErrorKind, Result};
use crate::optimized::Found;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};
use superopt_codegen::wrap::Parts;
use superopt_graph::Graph;
use superopt_ir::launch::{Launch, Plan};
use superopt_ir::recipe::Recipe;
use superopt_search::{KernelSummary, Outcome, Settings, StopReason};
use superopt_verify::{Proof, Served};

/// The searches behind a joined plan. Empty for a plain graph.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Searched {
    /// One for each of `Parts::opened`.
    pub outcomes: Vec<Outcome>,
    /// For each of the plan's boxes, a position in `outcomes`.
    pub of_boxes: Vec<usize>,
    /// The box that the time and the floor are of: that of the largest tuned sizes.
    pub shown: usize,
}

/// Nothing for a plain graph.
pub(crate) fn of(graph: &Graph) -> Result<Option<Parts>> {
    let is_plain = graph.dims().is_empty() && graph.in_place().is_empty();
    (!is_plain).then(|| Parts::of(graph).map_err(Error::from_graph)).transpose()
}

/// `search` handles a plain graph. The result has no machine code unless the graph is plain.
pub(crate) fn search(
    graph: &Graph,
    settings: &Settings,
    search: impl Fn(&Graph, &Settings) -> Result<Found>,
) -> Result<Found> {
    let Some(parts) = of(graph)? else { return search(graph, settings) };
    let mut all = Vec::new();
    let share = |time: Duration, among: usize| time / among as u32;
    let whole = settings.deadline.map(|end| end.saturating_duration_since(Instant::now()));
    for (done, opened) in parts.opened.iter().enumerate() {
        // A part that overruns must not leave the next with no time to plan.
        let (now, count) = (Instant::now(), parts.opened.len());
        let own = |(end, whole): (Instant, _)| {
            share(end.saturating_duration_since(now), count - done).max(share(whole, count))
        };
        let deadline = settings.deadline.zip(whole).map(|limits| now + own(limits));
        all.push(search(&opened.graph, &Settings { deadline, waits: opened.waits(), ..settings.clone() })?);
    }
    let found = gather(graph, &parts, all)?;
    settings.require_workspace(found.outcome.plan.workspace_bytes).map_err(Error::from_graph)?;
    Ok(found)
}

/// The box of the largest tuned sizes.
pub(crate) fn shown(graph: &Graph) -> usize {
    graph.dims().iter().map(|dim| dim.tune.len()).product::<usize>() - 1
}

/// The graph's result, from one for each of `Parts::opened`.
pub(crate) fn gather(graph: &Graph, parts: &Parts, mut all: Vec<Found>) -> Result<Found> {
    let of_boxes: Vec<usize> = parts.boxes.iter().map(|one| one.part).collect();
    let (shown, numerics, target) = (shown(graph), all[0].numerics, all[0].target.clone());
    let gpu = all.iter().map(|found| &found.gpu).find(|gpu| gpu.is_err()).unwrap_or(&all[0].gpu).clone();
    let accuracy = std::mem::take(&mut all[of_boxes[shown]].accuracy);
    let searched = Searched { outcomes: all.into_iter().map(|found| found.outcome).collect(), of_boxes, shown };
    let mut outcome = join(graph, parts, &searched)?;
    outcome.time_us.take_if(|_| gpu.is_err());
    Ok(Found { outcome, numerics, target, gpu, accuracy, compiled: None, searched })
}

fn join(graph: &Graph, parts: &Parts, Searched { outcomes, of_boxes, shown }: &Searched) -> Result<Outcome> {
    let plans: Vec<_> = outcomes.iter().map(|outcome| &outcome.plan).collect();
    let plan = parts.join(graph, &plans).map_err(|cause| Error::new(ErrorKind::Failed, cause))?;
    let mut searched =
        of_boxes.iter().flat_map(|&part| plans[part].launches.iter().zip(&outcomes[part].kernels)).peekable();
    let summary = |Launch { kernel, .. }: &Launch| match searched
        .next_if(|(own, _)| own.kernel.description == kernel.description)
    {
        Some((_, summary)) => summary.clone(),
        None => KernelSummary {
            fuses: kernel.buffers.iter().filter(|buffer| buffer.written).map(|buffer| buffer.name.clone()).collect(),
            family: kernel.description.trim_end_matches('.').to_lowercase() + " (not timed)",
            ..KernelSummary::default()
        },
    };
    let kernels = plan.launches.iter().map(summary).collect();
    let own = of_boxes[*shown];
    let mut whole = Outcome { plan, kernels, ..outcomes[own].clone() };
    for (_, Outcome { search, proof, .. }) in outcomes.iter().enumerate().filter(|&(part, _)| part != own) {
        let total = &mut whole.search;
        total.seconds += search.seconds;
        total.variants += search.variants;
        total.families += search.families;
        total.fusions += search.fusions;
        total.plans += search.plans;
        total.combinations += search.combinations;
        total.costed += search.costed;
        search.removed.iter().for_each(|(name, count)| *total.removed.entry(name.clone()).or_default() += count);
        total.timed += search.timed;
        total.faults.extend_from_slice(&search.faults);
        search.pruned.iter().for_each(|(reason, count)| *total.pruned.entry(reason.clone()).or_default() += count);
        if matches!(search.stop_reason, StopReason::Budget | StopReason::Interrupted)
            && total.stop_reason != StopReason::Interrupted
        {
            total.stop_reason = search.stop_reason;
        }
        whole.proof.absorb(proof.clone());
    }
    let each = Vec::from_iter(outcomes.iter().map(|own| (&own.recipe, &own.plan)));
    let closed = parts.closed(&plans).map_err(|cause| Error::new(ErrorKind::Failed, cause))?;
    whole.proof = with_wrapping(whole.proof, (graph, parts), &each, (&closed, &whole.plan));
    Ok(whole)
}

/// Adds to the proof of all parts that `plan` joins them rightly, by way of each box's `closed` plan.
pub(crate) fn with_wrapping(
    mut proof: Proof,
    (graph, parts): (&Graph, &Parts),
    each: &[(&Recipe, &Plan)],
    (closed, plan): (&[Plan], &Plan),
) -> Proof {
    let start = Instant::now();
    let boxes = parts.boxes.iter().zip(closed).map(|(own, closed)| {
        let (opened, (recipe, inner)) = (&parts.opened[own.part], each[own.part]);
        Served { bounds: &own.bounds, padded: &own.padded, opened, program: &recipe.program, inner, closed }
    });
    proof.add_wrapping(graph, &Vec::from_iter(boxes), plan);
    Proof { seconds: proof.seconds + start.elapsed().as_secs_f64(), ..proof }
}
