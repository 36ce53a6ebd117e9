//! Times whole plans in rounds. A candidate changes one kernel of an outline's best plan so far, so the difference in
//! time is that kernel's, with all that its neighbours in the stream do to it.

mod anchor;
mod belief;
mod history;
mod probe;
mod round;

use crate::group::Choice;
use crate::outline::Outline;
use crate::planner::Groups;
use crate::{Attempt, Builtin, Event, Settings, Statistics, StopReason, Timer, Trial};
use anchor::{Anchor, LEAST_OF_PREDICTION};
use history::History;
use rayon::prelude::*;
use std::collections::BTreeMap;
use superopt_codegen::emit::{Emitted, emit};
use superopt_codegen::generate::link;
use superopt_ir::launch::Plan;
use superopt_rewrite::Variant;

/// Only plans of many kernels still gain after half of these.
const MOST_ROUNDS: usize = 16;
/// Of the bases, in one round.
const MOST_CHANGES: usize = 96;
/// Tuning ends after two rounds that gain less than this share.
const NEGLIGIBLE: f64 = 0.005;
/// Within this many times the floor, it ends after one.
const NEAR_FLOOR: f64 = 1.15;
/// Events between kernels that are shorter in the mean would distort their times.
const SHORTEST_PROFILED_US: f64 = 15.0;
const FINALISTS: usize = 5;
const MOST_RACES: usize = 4;
/// A candidate does not race against one that screening found this many times as fast.
const HOPELESS: f64 = 10.0;

/// An outline with a choice for each of its slots.
#[derive(Clone, PartialEq)]
pub struct Candidate {
    pub outline: usize,
    pub choices: Vec<Choice>,
}

/// A candidate, and the slot in which it differs from its outline's base.
struct Experiment {
    candidate: Candidate,
    changed: Option<usize>,
}

pub struct Tuner<'a> {
    pub variants: &'a [Variant],
    pub outlines: &'a [Outline],
    pub groups: &'a mut Groups,
    pub settings: &'a Settings,
    pub statistics: &'a mut Statistics,
}

#[derive(Default)]
struct Progress {
    histories: BTreeMap<usize, History>,
    /// By outline.
    anchors: BTreeMap<usize, Anchor>,
    /// Fastest first.
    timed: Vec<(Candidate, f64)>,
    /// The timer left plans out, so it will take no more.
    is_cut_short: bool,
}

impl Progress {
    fn best_us(&self) -> f64 {
        self.timed.first().map_or(f64::INFINITY, |&(_, us)| us)
    }

    fn outline_us(&self, outline: usize) -> Option<f64> {
        self.timed.iter().find(|(candidate, _)| candidate.outline == outline).map(|&(_, us)| us)
    }
}

/// How many standard deviations a round hopes for: early rounds explore, and late ones polish. A round gives each of
/// many kernels few changes, so those are explored for longer.
fn optimism(round: usize, kernels: usize) -> f64 {
    match round {
        ..2 => 2.0,
        _ if round < 4 * kernels.isqrt().max(1) => 1.5,
        _ => 1.0,
    }
}

impl Tuner<'_> {
    /// The fastest candidate that was right, and its time.
    pub fn run(&mut self, timer: &mut dyn Timer, floor_us: f64) -> Option<(Candidate, f64)> {
        let mut progress = Progress::default();
        let mut idle_rounds = 0;
        for round in 0..MOST_ROUNDS {
            let optimism = optimism(round, progress.timed.first().map_or(1, |(best, _)| best.choices.len()));
            let stop = self.stop(timer);
            let is_near_floor = progress.best_us() < NEAR_FLOOR * (floor_us - self.settings.target.launch_us);
            let has_converged = idle_rounds >= if is_near_floor { 1 } else { 2 };
            if stop == Some(StopReason::Interrupted) || (stop.is_some() && round > 0) || has_converged {
                break;
            }
            (self.settings.observer)(&Event::Activity(format!("timing, round {}", round + 1)));
            let before = progress.best_us();
            let most_changes = if stop.is_some() { 0 } else { MOST_CHANGES };
            let experiments = self.propose(&mut progress, optimism, most_changes);
            self.screen(&experiments, &mut progress, timer);
            if progress.is_cut_short {
                break;
            }
            self.prune(&progress);
            idle_rounds = if progress.best_us() < before * (1.0 - NEGLIGIBLE) { 0 } else { idle_rounds + 1 };
        }
        let ending = if progress.is_cut_short { StopReason::Budget } else { StopReason::Converged };
        self.statistics.stop_reason = self.stop(timer).unwrap_or(ending);
        let winner = self.race(&progress, timer)?;
        self.probed(winner, &progress, timer)
    }

    fn stop(&self, timer: &dyn Timer) -> Option<StopReason> {
        self.settings.must_stop().filter(|&reason| reason != StopReason::Budget || !timer.has_time())
    }

    /// An outline with the best instance so far in each slot.
    fn base(&self, outline: usize, progress: &Progress) -> Option<Candidate> {
        let best = |group: usize| {
            let measured = progress.histories.get(&group).and_then(|history| history.measured.first());
            measured.map(|(choice, _)| choice.clone()).or_else(|| self.groups.all[group].best.clone())
        };
        let choices = self.outlines[outline].slots.iter().map(|slot| best(slot.group)).collect::<Option<_>>()?;
        Some(Candidate { outline, choices })
    }

    fn emit_slot(&self, candidate: &Candidate, slot: usize) -> Option<Emitted> {
        self.emit_choice(candidate.outline, slot, &candidate.choices[slot])
    }

    fn emit_choice(&self, outline: usize, slot: usize, choice: &Choice) -> Option<Emitted> {
        let outline = &self.outlines[outline];
        let program = &self.variants[outline.variant].program;
        emit(&outline.instance(program, self.groups, slot, choice), &self.settings.target).ok()
    }

    fn emit_all(&self, candidate: &Candidate) -> Option<Vec<Emitted>> {
        (0..candidate.choices.len()).into_par_iter().map(|slot| self.emit_slot(candidate, slot)).collect()
    }

    /// `None` for a candidate that turns out not to fit the GPU.
    fn plans(&self, experiments: &[Experiment]) -> Vec<Option<Plan>> {
        let emit_own = |Experiment { candidate, changed }: &Experiment| {
            let slots = changed.map_or(0..candidate.choices.len(), |slot| slot..slot + 1);
            slots.into_par_iter().map(|slot| self.emit_slot(candidate, slot)).collect::<Option<Vec<Emitted>>>()
        };
        let emitted: Vec<_> = experiments.par_iter().map(emit_own).collect();
        let plan = |(at, Experiment { candidate, changed }): (usize, &Experiment)| {
            let is_base = |other: &Experiment| other.changed.is_none() && other.candidate.outline == candidate.outline;
            let base = if changed.is_some() { experiments.iter().position(is_base)? } else { at };
            let mut instances: Vec<&Emitted> = emitted[base].as_ref()?.iter().collect();
            if let Some(slot) = *changed {
                instances[slot] = &emitted[at].as_ref()?[0];
            }
            let outline = &self.outlines[candidate.outline];
            Some(link(&self.variants[outline.variant].program, &outline.cuts, &instances, self.settings.target.arch))
        };
        experiments.par_iter().enumerate().map(plan).collect()
    }

    /// What became of the experiments that fit the GPU or, in a replay, that were recorded, each with its position.
    fn trials(&self, experiments: &[Experiment], run: impl FnOnce(&[Plan]) -> Vec<Trial>) -> Vec<(usize, Trial)> {
        if let Some(replay) = &self.settings.method.replay {
            let trial = |own: &Candidate| replay.trial(&self.outlines[own.outline], &own.choices, self.groups);
            return experiments.iter().enumerate().filter_map(|(at, own)| Some((at, trial(&own.candidate)?))).collect();
        }
        let (fitting, plans): (Vec<usize>, Vec<Plan>) =
            self.plans(experiments).into_iter().enumerate().filter_map(|(at, plan)| Some((at, plan?))).unzip();
        fitting.into_iter().zip(run(&plans)).collect()
    }

    /// Runs the experiments, and gives the times of those that were right.
    fn try_out(&mut self, experiments: &[Experiment], run: impl FnOnce(&[Plan]) -> Vec<Trial>) -> Vec<Option<f64>> {
        let mut times = vec![None; experiments.len()];
        for (at, trial) in self.trials(experiments, run) {
            let Experiment { candidate, changed } = &experiments[at];
            let description = self.describe(candidate, *changed);
            match &trial {
                Trial::Timed { us } => times[at] = Some(*us),
                Trial::Wrong(cause) | Trial::Failed(cause) => {
                    self.statistics.faults.push(format!("{description}: {cause}"))
                }
            }
            let predicted_us = self.outlines[candidate.outline].us(&candidate.choices);
            self.statistics.attempts.extend(times[at].map(|us| Attempt {
                candidate: description.clone(),
                predicted_us,
                us,
            }));
            (self.settings.observer)(&Event::Tried { candidate: description, predicted_us, trial });
        }
        times
    }

    fn describe(&self, candidate: &Candidate, changed: Option<usize>) -> String {
        let outline = &self.outlines[candidate.outline];
        let kernel = |at: usize| {
            let slot = outline.slots[at];
            let description = self.groups.all[slot.group].instance(&candidate.choices[at]).description;
            format!("[{:?}] {description}", outline.cuts[slot.first_cut].definitions)
        };
        let kernels: Vec<String> = changed.map_or(0..outline.slots.len(), |at| at..at + 1).map(kernel).collect();
        format!("plan {} ({}) {}", candidate.outline, self.variants[outline.variant].label, kernels.join("; "))
    }

    fn screen(&mut self, experiments: &[Experiment], progress: &mut Progress, timer: &mut dyn Timer) {
        let times = self.try_out(experiments, |plans| {
            let trials = timer.screen(plans);
            progress.is_cut_short = trials.len() < plans.len();
            trials
        });
        let mut bases: BTreeMap<usize, (&Candidate, f64)> = BTreeMap::new();
        for (Experiment { candidate, changed }, us) in experiments.iter().zip(times) {
            let Some(us) = us else { continue };
            let outline = &self.outlines[candidate.outline];
            let scale = us / outline.us(&candidate.choices);
            let is_new = changed.is_none() && progress.outline_us(candidate.outline).is_none();
            let profile = is_new.then(|| self.profile(candidate, us, timer)).flatten();
            for (at, (slot, choice)) in outline.slots.iter().zip(&candidate.choices).enumerate() {
                let history = progress.histories.entry(slot.group).or_default();
                let from_base =
                    bases.get(&candidate.outline).filter(|_| *changed == Some(at)).and_then(|(base, base_us)| {
                        Some(history.us(&base.choices[at])? + (us - base_us) / slot.uses.max(1) as f64)
                    });
                match from_base {
                    _ if outline.cuts.len() == 1 => history.record(choice, us),
                    Some(own) => history.record(choice, own.max(LEAST_OF_PREDICTION * choice.predicted_us)),
                    // With nothing to compare it with, a kernel gets its share of the plan's time.
                    None if history.us(choice).is_none() => {
                        let profiled = profile.as_ref().map(|all| all[at]).filter(|&own| own > 0.0);
                        history.record(choice, profiled.unwrap_or(choice.predicted_us * scale))
                    }
                    None => {}
                }
            }
            if changed.is_none() {
                bases.insert(candidate.outline, (candidate, us));
                let anchor = Anchor { choices: candidate.choices.clone(), us };
                if let Some(last) = progress.anchors.get(&candidate.outline).filter(|_| outline.cuts.len() > 1) {
                    last.settle(outline, &anchor, &mut progress.histories);
                }
                progress.anchors.insert(candidate.outline, anchor);
            }
            if us < progress.best_us() {
                (self.settings.observer)(&Event::Best { us });
            }
            progress.timed.retain(|(other, _)| other != candidate);
            progress.timed.insert(progress.timed.partition_point(|&(_, other)| other <= us), (candidate.clone(), us));
        }
        self.statistics.timed = progress.timed.len();
    }

    /// What one use of each slot takes, so that a kernel which the cost model misjudged gets the changes.
    fn profile(&self, candidate: &Candidate, us: f64, timer: &mut dyn Timer) -> Option<Vec<f64>> {
        let outline = &self.outlines[candidate.outline];
        let has_long_kernels = outline.cuts.len() > 1 && us > SHORTEST_PROFILED_US * outline.cuts.len() as f64;
        (has_long_kernels && self.settings.method.replay.is_none()).then_some(())?;
        let emitted = self.emit_all(candidate)?;
        let program = &self.variants[outline.variant].program;
        let plan = link(program, &outline.cuts, &Vec::from_iter(&emitted), self.settings.target.arch);
        let (mut launches, mut totals) = (timer.profile(&plan, us)?.into_iter(), vec![0.0; emitted.len()]);
        for cut in &outline.cuts {
            totals[cut.instance] += launches.by_ref().take(emitted[cut.instance].kernels.len()).sum::<f64>();
        }
        Some(totals.iter().zip(&outline.slots).map(|(total, slot)| total / slot.uses.max(1) as f64).collect())
    }

    /// Discards the families that cannot beat the best plan even with the other kernels taking no time.
    fn prune(&mut self, progress: &Progress) {
        let best_us = self.settings.method.threshold(Builtin::DOMINATED, progress.best_us());
        for &group in progress.histories.keys().filter(|_| best_us.is_finite()) {
            let group = &mut self.groups.all[group];
            let is_dominated = |&family: &usize| {
                !group.dominated.contains(&family)
                    && group.visited[family].best_us() > best_us
                    && group.spaces[family].is_dominated(best_us)
            };
            let dominated: Vec<usize> = (0..group.spaces.len()).into_par_iter().filter(is_dominated).collect();
            group.dominated.extend(dominated);
        }
    }

    fn race(&mut self, progress: &Progress, timer: &mut dyn Timer) -> Option<(Candidate, f64)> {
        (self.settings.observer)(&Event::Activity("timing the finalists".to_owned()));
        let combined = self.base(progress.timed.first()?.0.outline, progress);
        let mut waiting = progress.timed.clone();
        waiting.retain(|(candidate, _)| Some(candidate) != combined.as_ref());
        waiting.splice(0..0, combined.map(|candidate| (candidate, progress.best_us())));
        // The race checks more than screening does, so all its finalists may drop out.
        (0..MOST_RACES).find_map(|_| {
            let limit = HOPELESS * waiting.first()?.1;
            let count = waiting.partition_point(|&(_, us)| us <= limit).min(FINALISTS);
            let enter = |(candidate, _)| Experiment { candidate, changed: None };
            let finalists = Vec::from_iter(waiting.drain(..count).map(enter));
            let times = self.try_out(&finalists, |plans| timer.race(plans));
            let finished = finalists.into_iter().zip(times).filter_map(|(own, us)| Some((own.candidate, us?)));
            finished.min_by(|a, b| a.1.total_cmp(&b.1))
        })
    }
}
