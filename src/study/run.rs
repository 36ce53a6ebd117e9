//! One search of a study, and the record that it leaves.

use super::{VERSION, invalid};
use crate::error::{Error, ErrorKind, Result};
use crate::optimize::{finish_bench, hardware, settings, start_bench};
use crate::summary::printable;
use crate::{Graph, Options};
use cpu_time::ProcessTime;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Instant;
use superopt_search::recording::{Recording, Sweep};
use superopt_search::{Event, Measured, NoTimer, Replay, Search, Settings, Statistics, StopReason, Timer, Trial};

/// The cost model is judged by the fastest among this many of its favourites.
pub(super) const TOPS: [usize; 3] = [1, 10, 30];

/// A graph's sweep, and its replay, which the runs of one graph share.
type Recorded<'a> = (&'a Recording, &'a Sweep, Arc<OnceLock<Arc<Replay>>>);

pub(super) struct Run<'a> {
    pub name: String,
    pub graph: &'a Graph,
    pub pruners: &'a str,
    pub options: Options,
    pub recorded: Option<Recorded<'a>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub version: u32,
    pub run: String,
    pub graph: String,
    pub strategy: String,
    pub pruners: String,
    pub cost_model: String,
    pub seed: u64,
    /// Where the times came from.
    pub timer: String,
    pub cpu_seconds: f64,
    pub search: Statistics,
    pub predicted_us: f64,
    pub time_us: Option<f64>,
    pub floor_us: f64,
    /// Seconds, and the best time until then. A replay adds what timing each candidate took when it was recorded.
    pub progress: Vec<[f64; 2]>,
    pub audit: Option<Audit>,
    pub trace: Vec<Value>,
}

/// A search held against its recording. A regret is the share by which a time exceeds the best recorded one.
#[derive(Serialize, Deserialize)]
pub(crate) struct Audit {
    /// The predicted and the measured time of each candidate.
    pub candidates: Vec<[f64; 2]>,
    pub stale: usize,
    pub best_us: f64,
    /// Candidates that ran faster than their family's lower bound, which a sound bound has none of.
    pub below_bound: usize,
    /// Of the best candidate that no pruner removed.
    pub kept_regret: Option<f64>,
    pub top_regrets: [f64; TOPS.len()],
    /// For each pruner, how many candidates it removed, and the regret of the best that it left.
    pub removed: BTreeMap<String, (usize, Option<f64>)>,
}

#[derive(Default)]
struct Log {
    trace: Vec<Value>,
    progress: Vec<[f64; 2]>,
    replayed_seconds: f64,
}

impl Run<'_> {
    pub fn execute(&self) -> Result<Record> {
        let (graph, mut options) = (&*self.graph.inner, self.options.clone());
        let (target, device, timer) = match &self.recorded {
            Some((recording, ..)) => {
                let is_other = options.target.is_some_and(|target| target.arch() != recording.card.arch);
                let target =
                    recording.card.target().filter(|_| !is_other && recording.numerics == options.numerics.inner());
                let target =
                    target.ok_or_else(|| invalid("the recording is of another target, or of other numerics"))?;
                (target, None, format!("replay of {}", recording.gpu))
            }
            None => {
                let (target, device) = hardware(&options);
                let timer = device.as_ref().map_or("none".into(), |device| device.name.clone());
                (target, device.ok(), timer)
            }
        };
        let replay = self.recorded.as_ref().map(|(_, sweep, replay)| {
            let new = || Arc::new(Replay::new(graph, sweep, &settings(&options, target.clone(), Instant::now())));
            replay.get_or_init(new).clone()
        });
        (options.method.replay, options.method.traces) = (replay.clone(), true);

        let (start, cpu, log) = (Instant::now(), ProcessTime::now(), Arc::new(Mutex::new(Log::default())));
        let (shared, wait) = (log.clone(), replay.as_ref().map_or(0.0, |replay| replay.seconds_per_candidate));
        let observer =
            move |event: &Event| shared.lock().unwrap_or_else(PoisonError::into_inner).add(event, start, wait);
        let settings = Settings { observer: Arc::new(observer), ..settings(&options, target, start) };
        let mut bench = device.map(|device| start_bench(&device, graph, &settings)).transpose()?;
        let mut no_timer = replay.is_some().then_some(NoTimer);
        let timer_in_use = bench.as_mut().map(|own| own as &mut dyn Timer).or(no_timer.as_mut().map(|own| own as _));
        let mut search = Search::new(graph, &settings, timer_in_use.is_none());
        let mut outcome = search.finish(timer_in_use);
        let cpu_seconds = cpu.elapsed().as_secs_f64();
        outcome.search.seconds = start.elapsed().as_secs_f64();
        bench.map(finish_bench).transpose()?;
        if outcome.search.stop_reason == StopReason::Interrupted {
            return Err(Error::new(ErrorKind::Failed, "the study was interrupted; run it again to resume"));
        }

        let Log { mut trace, mut progress, replayed_seconds } =
            std::mem::take(&mut *log.lock().unwrap_or_else(PoisonError::into_inner));
        progress.extend(progress.last().map(|&[_, us]| [outcome.search.seconds + replayed_seconds, us]));
        let kernels = Vec::from_iter(outcome.recipe.instances.iter().map(|instance| &instance.description));
        trace.push(json!({"decision": "winner", "kernels": kernels, "predicted_us": outcome.predicted_us, "us": outcome.time_us}));
        Ok(Record {
            version: VERSION,
            run: self.name.clone(),
            graph: graph.name.clone(),
            strategy: options.method.strategy.name().into(),
            pruners: self.pruners.into(),
            cost_model: options.method.cost_model.map_or("built-in".into(), |model| model.name),
            seed: options.seed,
            timer,
            cpu_seconds,
            search: outcome.search,
            predicted_us: outcome.predicted_us,
            time_us: outcome.time_us,
            floor_us: outcome.floor_us,
            progress,
            audit: replay.and_then(|replay| Audit::new(search.audit(), replay.stale)),
            trace,
        })
    }
}

impl fmt::Display for Run<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Options { method, seed, .. } = &self.options;
        write!(f, "{}, {}, {}, seed {seed}", printable(self.graph.name()), method.strategy.name(), self.pruners)
    }
}

impl Log {
    /// The trace holds no reading of a clock, so that it is the same on every run.
    fn add(&mut self, event: &Event, start: Instant, replayed_seconds: f64) {
        self.trace.push(match event {
            Event::Decided(decision) => decision.clone(),
            Event::Phase(phase) => json!({"decision": "phase", "phase": phase}),
            Event::Tried { candidate, predicted_us, trial } => {
                self.replayed_seconds += replayed_seconds;
                let (key, value) = match trial {
                    Trial::Timed { us } => ("us", json!(us)),
                    Trial::Wrong(cause) | Trial::Failed(cause) => ("fault", json!(cause)),
                };
                json!({"decision": "trial", "candidate": candidate, "predicted_us": predicted_us, key: value})
            }
            Event::Best { us } => {
                self.progress.push([start.elapsed().as_secs_f64() + self.replayed_seconds, *us]);
                json!({"decision": "best", "us": us})
            }
        });
    }
}

impl Audit {
    fn new(mut all: Vec<Measured>, stale: usize) -> Option<Audit> {
        fn fastest<'a>(some: impl Iterator<Item = &'a Measured>) -> Option<f64> {
            some.map(|own| own.us).reduce(f64::min)
        }
        all.sort_by(|a, b| a.predicted_us.total_cmp(&b.predicted_us));
        let best_us = fastest(all.iter())?;
        let regret = |us: f64| us / best_us - 1.0;
        let removed = |name: &String| {
            let left = all.iter().filter(|own| !own.removed_by.contains(name));
            (name.clone(), (all.len() - left.clone().count(), fastest(left).map(regret)))
        };
        let names: std::collections::BTreeSet<&String> = all.iter().flat_map(|own| &own.removed_by).collect();
        Some(Audit {
            candidates: all.iter().map(|own| [own.predicted_us, own.us]).collect(),
            stale,
            best_us,
            below_bound: all.iter().filter(|own| own.us < own.bound_us).count(),
            kept_regret: fastest(all.iter().filter(|own| own.removed_by.is_empty())).map(regret),
            top_regrets: TOPS.map(|top| fastest(all.iter().take(top)).map_or(0.0, regret)),
            removed: names.into_iter().map(removed).collect(),
        })
    }
}

impl Record {
    pub fn regret(&self) -> Option<f64> {
        Some(self.time_us? / self.audit.as_ref()?.best_us - 1.0)
    }

    pub fn label(&self) -> String {
        format!("{}, {}, seed {}", self.strategy, self.pruners, self.seed)
    }
}
