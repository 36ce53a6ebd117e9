//! One search of a study.

use super::{Audit, Record, VERSION};
use crate::{Error, Result, start_rig};
use cpu_time::ProcessTime;
use serde_json::{Value, json};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Instant;
use superopt_graph::Graph;
use superopt_runtime::{Device, Rig};
use superopt_search::recording::{Recording, Section};
use superopt_search::{Event, NoTimer, Replay, Search, Settings, StopReason, Timer, Trial};

/// A graph's part of a recording, and its replay, which the runs of that graph share.
#[derive(Clone)]
pub struct Recorded<'a> {
    pub recording: &'a Recording,
    section: &'a Section,
    /// The search is not held to its candidates, and only knows their best time.
    gives_only_best: bool,
    replay: Arc<OnceLock<Arc<Replay>>>,
}

pub struct Run<'a> {
    pub name: String,
    pub graph: &'a Graph,
    /// What the set of pruners is called.
    pub pruners: &'a str,
    pub recorded: Option<Recorded<'a>>,
}

#[derive(Default)]
struct Log {
    trace: Vec<Value>,
    progress: Vec<[f64; 2]>,
    replayed_seconds: f64,
}

impl<'a> Recorded<'a> {
    pub fn new(recording: &'a Recording, graph: &Graph, gives_only_best: bool) -> Result<Self> {
        let text = graph.to_json();
        let is_it = |section: &&Section| {
            superopt_graph::parse(section.graph.to_string().as_bytes(), "graph").is_ok_and(|own| own.to_json() == text)
        };
        let section = recording.sections.iter().find(is_it).ok_or_else(|| {
            let names =
                Vec::from_iter(recording.sections.iter().map(|section| section.graph["name"].to_string())).join(", ");
            Error::Invalid(format!("the recording has no graph that equals {:?}; it has {names}", graph.name))
        })?;
        Ok(Recorded { recording, section, gives_only_best, replay: Arc::default() })
    }
}

impl Run<'_> {
    /// `settings_at` gives those of a search that begins at some moment. A replay takes no device.
    pub fn execute(&self, device: Option<Device>, settings_at: impl Fn(Instant) -> Settings) -> Result<Record> {
        let graph = self.graph;
        let timer = match &self.recorded {
            Some(recorded) if recorded.gives_only_best => format!("best time on {}", recorded.recording.gpu),
            Some(recorded) => format!("replay of {}", recorded.recording.gpu),
            None => device.as_ref().map_or("none".into(), |device| device.name.clone()),
        };
        let replayed = self.recorded.as_ref().filter(|recorded| !recorded.gives_only_best);
        let replay = replayed.map(|Recorded { section, replay, .. }| {
            replay.get_or_init(|| Arc::new(Replay::new(graph, section, &settings_at(Instant::now())))).clone()
        });

        let (start, cpu, log) = (Instant::now(), ProcessTime::now(), Arc::new(Mutex::new(Log::default())));
        let (shared, wait) = (log.clone(), replay.as_ref().map_or(0.0, |replay| replay.seconds_per_candidate));
        let observer =
            move |event: &Event| shared.lock().unwrap_or_else(PoisonError::into_inner).add(event, start, wait);
        let mut settings = Settings { observer: Arc::new(observer), ..settings_at(start) };
        let method = Arc::make_mut(&mut settings.method);
        (method.replay, method.traces) = (replay.clone(), true);
        method.best_known_us =
            self.recorded.as_ref().filter(|own| own.gives_only_best).and_then(|own| own.section.best_us());
        let mut rig = device.map(|device| start_rig(&device, graph, &settings)).transpose()?;
        let mut no_timer = replay.is_some().then_some(NoTimer);
        let timer_in_use = rig.as_mut().map(|own| own as &mut dyn Timer).or(no_timer.as_mut().map(|own| own as _));
        let mut search = Search::new(graph, &settings, timer_in_use.is_none());
        let mut outcome = search.finish(timer_in_use);
        let cpu_seconds = cpu.elapsed().as_secs_f64();
        outcome.search.seconds = start.elapsed().as_secs_f64();
        rig.map(Rig::finish).transpose()?;
        if outcome.search.stop_reason == StopReason::Interrupted {
            return Err(Error::Interrupted);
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
            strategy: settings.method.strategy.name().into(),
            pruners: self.pruners.into(),
            cost_model: settings.method.cost_model.as_ref().map_or("built-in".into(), |model| model.name.clone()),
            seed: settings.seed,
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

impl Log {
    /// The trace holds no reading of a clock, so that it is the same on every run.
    fn add(&mut self, event: &Event, start: Instant, replayed_seconds: f64) {
        self.trace.push(match event {
            Event::Decided(decision) => decision.clone(),
            Event::Activity(activity) => json!({"decision": "phase", "phase": activity}),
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
