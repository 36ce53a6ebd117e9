//! The whole search, from a graph to the plan that wins.

use crate::algebra::algebra;
use crate::floor::Floor;
use crate::fuse::Liveness;
use crate::group::Choice;
use crate::order::ordered;
use crate::outline::{Outline, plain_summaries};
use crate::planner::{Groups, Limits, outlines};
use crate::tune::{Candidate, Tuner};
use crate::workspace::{Limited, OVER_THE_LIMIT};
use crate::{
    Builtin, Event, Measured, Outcome, Proof, Settings, Statistics, StopReason, Strategy, Timer, Trial, ledger,
};
use fastrand::Rng;
use itertools::Itertools;
use rayon::prelude::*;
use std::time::Instant;
use superopt_codegen::emit::{Emitted, emit};
use superopt_codegen::generate::link;
use superopt_codegen::naive::naive;
use superopt_graph::{Graph, Lowering, lower_by};
use superopt_ir::Error;
use superopt_ir::launch::Plan;
use superopt_ir::program::Program;
use superopt_ir::recipe::Recipe;
use superopt_rewrite::{Variant, in_ranges, variants_until};
use superopt_verify::Deadline;

/// A graph's variants, and the ways to cut them into kernels that are worth timing.
pub struct Search<'a> {
    settings: &'a Settings,
    input: Program,
    variants: Vec<Variant>,
    groups: Groups,
    outlines: Vec<Outline>,
    statistics: Statistics,
    /// Of the plans that were dropped for needing too much.
    least_workspace: u64,
}

/// The fastest plan found, with its proof. Without a timer, the cost model chooses.
pub fn optimize(graph: &Graph, settings: &Settings, timer: Option<&mut dyn Timer>) -> Result<Outcome, Error> {
    let start = Instant::now();
    let mut settings = settings.clone();
    settings.target.is_checked = timer.is_some();
    let mut search = Search::new(graph, &settings, timer.is_none());
    let mut outcome = search.finish(timer);
    outcome.search.seconds = start.elapsed().as_secs_f64();
    if !settings.admits(outcome.plan.workspace_bytes) && search.outlines.is_empty() {
        settings.require_workspace(outcome.plan.workspace_bytes.min(search.least_workspace))?;
    }
    let outcome = crate::proof::proved(outcome, &search.input, &settings, settings.grace(start));
    // The plain lowering takes the place of a winner that is faulty.
    settings.require_workspace(outcome.plan.workspace_bytes).map_err(|mut error| {
        error.cause.extend(outcome.search.faults.first().map(|fault| format!("; a smaller one failed: {fault}")));
        error
    })?;
    Ok(outcome)
}

impl<'a> Search<'a> {
    /// With `only_best`, it does not look for plans that the cost model ranks second.
    pub fn new(graph: &Graph, settings: &'a Settings, only_best: bool) -> Self {
        (settings.observer)(&Event::Activity("rewriting".to_owned()));
        let grace = settings.grace(Instant::now());
        let lowering = settings.method.replay.as_ref().map_or(Lowering::Current, |replay| replay.lowering);
        let input = superopt_ir::normalise(&lower_by(lowering, graph, settings.numerics));
        // A recording names its kernels by their places in the file's order.
        let in_order =
            |own: &Program| if settings.method.replay.is_some() { own.clone() } else { ordered(own, &settings.waits) };
        let start = in_order(&input);
        let (must_stop, restructuring) = (|| settings.must_stop().is_some(), settings.restructuring());
        let mut variants =
            variants_until(&start, &settings.rules, settings.numerics, [&must_stop, &|| restructuring.has_passed()]);
        // Ranges need no copy in longer rows, which is all that a variant with an earlier one's steps adds.
        let bases = variants.iter().dedup_by(|a, b| a.derivation == b.derivation).collect_vec();
        let ranged = |limit| bases.iter().rev().find_map(|base| in_ranges(base, limit));
        let ranged = settings.max_workspace.and_then(ranged);
        variants.extend(ranged);
        variants.retain(|variant| lowering == Lowering::Current || !variant.derivation.uses_laws());
        variants.iter_mut().skip(1).for_each(|variant| variant.program = in_order(&variant.program));
        let mut statistics =
            Statistics { variants: variants.len(), stop_reason: StopReason::Untimed, ..Default::default() };
        variants.retain(|variant| {
            if grace.has_passed() {
                return false;
            }
            let replayed = superopt_verify::replay(&input, &variant.program, &variant.derivation, &settings.rules);
            replayed.map_err(|error| statistics.faults.push(format!("variant {:?}: {error}", variant.label))).is_ok()
        });
        if let Strategy::Enumerate(enumerate) = settings.method.strategy {
            let (enumerated, report) = enumerate(&start, &variants, settings);
            statistics.count_removed(Builtin::SUBTERM.name, report.pruned);
            (statistics.variants, statistics.enumeration, variants) = (enumerated.len(), Some(report), enumerated);
        }
        variants.iter().enumerate().for_each(|(at, variant)| settings.trace(|| ledger::variant(at, variant)));

        (settings.observer)(&Event::Activity("planning".to_owned()));
        let (groups, outlines) = Default::default();
        let mut search = Search { settings, input, variants, groups, outlines, statistics, least_workspace: u64::MAX };
        search.plan(only_best, grace);
        search
    }

    /// Finds the outlines, with ever less workspace until some are within the limit.
    fn plan(&mut self, only_best: bool, grace: Deadline) {
        let exploring = self.settings.exploring();
        let comparing = if only_best { Deadline::NEVER } else { self.settings.comparing() };
        for workspace in self.settings.allowances() {
            self.outlines = outlines(
                &self.variants,
                &mut self.groups,
                self.settings,
                only_best,
                Limits { grace, comparing, exploring, workspace },
            );
            if workspace.is_some() {
                self.drop_oversized();
            }
            if !self.outlines.is_empty() {
                return;
            }
        }
    }

    fn drop_oversized(&mut self) {
        let need = |outline: usize| {
            let choices = self.outlines[outline].predicted(&self.groups)?;
            Some(self.generate(&Candidate { outline, choices })?.2.workspace_bytes)
        };
        let needs = Vec::from_iter((0..self.outlines.len()).map(need));
        for (outline, need) in std::mem::take(&mut self.outlines).into_iter().zip(needs) {
            match need {
                Some(bytes) if self.settings.admits(bytes) => self.outlines.push(outline),
                _ => self.least_workspace = self.least_workspace.min(need.unwrap_or(u64::MAX)),
            }
        }
    }

    /// A random outline with a random family and feasible sizes in each slot, for tests. It may not fit the GPU.
    pub fn sample(&self, rng: &mut Rng) -> Recipe {
        let mut choose = |outline: &Outline| -> Option<Vec<Choice>> {
            let choose = |slot: &crate::outline::Slot| {
                let visited = &self.groups.all[slot.group].visited;
                let family = rng.choice(0..visited.len())?;
                let point = rng.choice(visited[family].ranked())?;
                Some(Choice { family, values: point.values, predicted_us: point.us })
            };
            outline.slots.iter().map(choose).collect()
        };
        let sampled = self
            .outlines
            .iter()
            .enumerate()
            .filter_map(|(outline, own)| Some(Candidate { outline, choices: choose(own)? }));
        let sampled: Vec<Candidate> = sampled.collect();
        rng.choice(&sampled).map_or_else(|| Recipe::plain(&self.input), |candidate| self.recipe(candidate))
    }

    /// The candidates of the replay, if there is one, and what the pruners have done to each.
    pub fn audit(&self) -> Vec<Measured> {
        self.settings.method.replay.iter().flat_map(|replay| replay.audit(&self.groups, &self.outlines)).collect()
    }

    pub fn finish(&mut self, timer: Option<&mut dyn Timer>) -> Outcome {
        let Some(timer) = timer else {
            let predicted = self.outlines.first().and_then(|outline| outline.predicted(&self.groups));
            self.statistics.stop_reason = self.settings.must_stop().unwrap_or(StopReason::Untimed);
            return self.outcome(predicted.map(|choices| Candidate { outline: 0, choices }));
        };
        let floor_us = self.floor_us();
        let Search { settings, variants, groups, outlines, statistics, .. } = self;
        let timer = &mut Limited { timer, settings };
        let winner = Tuner { variants, outlines, groups, settings, statistics }.run(timer, floor_us);
        statistics.faults.retain(|fault| !fault.ends_with(OVER_THE_LIMIT));
        match winner {
            Some((candidate, us)) => Outcome { time_us: Some(us), ..self.outcome(Some(candidate)) },
            None if self.statistics.faults.is_empty() && !self.outlines.is_empty() => self.finish(None),
            None => {
                let mut outcome = self.outcome(None);
                if let [Trial::Timed { us }] = timer.race(std::slice::from_ref(&outcome.plan))[..] {
                    outcome.time_us = Some(us);
                }
                outcome
            }
        }
    }

    fn recipe(&self, candidate: &Candidate) -> Recipe {
        let outline = &self.outlines[candidate.outline];
        let Variant { program, derivation, .. } = self.variants[outline.variant].clone();
        let instance = |(slot, choice)| outline.instance(&program, &self.groups, slot, choice);
        let instances = candidate.choices.iter().enumerate().map(instance).collect();
        Recipe { program, derivation, cuts: Some(outline.cuts.clone()), instances }
    }

    /// Nothing if an instance turns out not to fit the GPU.
    fn generate(&self, candidate: &Candidate) -> Option<(Recipe, Vec<Emitted>, Plan)> {
        let (target, recipe) = (&self.settings.target, self.recipe(candidate));
        let emitted: Vec<_> = recipe.instances.par_iter().map(|own| emit(own, target).ok()).collect::<Option<_>>()?;
        let plan =
            link(&recipe.program, &self.outlines[candidate.outline].cuts, &Vec::from_iter(&emitted), target.arch);
        Some((recipe, emitted, plan))
    }

    /// The outcome with a candidate's plan, or else with the plain lowering.
    fn outcome(&self, candidate: Option<Candidate>) -> Outcome {
        let target = &self.settings.target;
        let instance_us = candidate.iter().flat_map(|own| &own.choices).map(|own| own.predicted_us).collect();
        let built = candidate.and_then(|candidate| {
            let (outline, (recipe, emitted, plan)) = (&self.outlines[candidate.outline], self.generate(&candidate)?);
            let launches: Vec<usize> = emitted.iter().map(|own| own.kernels.len()).collect();
            let kernels = outline.summaries(&recipe.program, &self.groups, &candidate.choices, &launches);
            Some((kernels, plan, recipe, outline.us(&candidate.choices)))
        });
        let floor_us = self.floor_us();
        let (kernels, plan, recipe, predicted_us) = built.unwrap_or_else(|| {
            let plan = naive(&self.input, target.arch, false);
            (plain_summaries(&plan), plan, Recipe::plain(&self.input), floor_us)
        });
        let mut search = Statistics { instance_us, ..self.statistics.clone() };
        search.account(&self.groups, &self.outlines, self.settings);
        let algebra = algebra(&self.input, &recipe, &self.settings.rules);
        Outcome {
            plan,
            recipe,
            algebra,
            kernels,
            time_us: None,
            predicted_us,
            floor_us,
            search,
            proof: Proof::default(),
        }
    }

    /// One launch that moves the inputs and outputs once, or the products of the plan that has fewest.
    fn floor_us(&self) -> f64 {
        let target = &self.settings.target;
        let whole = Floor::of_run(&Liveness::new(&self.input), &(0..self.input.definitions.len()));
        let products_us = |outline: &Outline| {
            let own = |slot: &crate::outline::Slot| {
                let floors =
                    self.groups.all[slot.group].spaces.iter().map(|own| own.expanded.floor.products_us(target));
                slot.uses as f64 * floors.reduce(f64::min).unwrap_or_default()
            };
            outline.slots.iter().map(own).sum::<f64>() * outline.needed_share(&self.variants[outline.variant], target)
        };
        let products_us = self.outlines.iter().map(products_us).reduce(f64::min).unwrap_or_default();
        products_us.max(target.launch_us + whole.memory_us(target))
    }
}
