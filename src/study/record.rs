//! Makes recordings and reads them back.

use super::folder::write;
use super::{invalid, require_plain};
use crate::error::{Error, ErrorKind, Result};
use crate::optimize::{finish_bench, hardware, settings, start_bench};
use crate::{Graph, Options};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::time::Instant;
use superopt_graph::launch::Plan;
use superopt_runtime::Bench;
use superopt_search::recording::{Card, Recording, Sweep};
use superopt_search::{Event, Settings, Timer, Trial};

/// Gets a fresh bench after a failure, since one bench gives up after a few.
struct Patient<F> {
    start: F,
    bench: Result<Bench>,
}

/// Makes times up.
struct DryRun;

impl<F: Fn() -> Result<Bench>> Timer for Patient<F> {
    fn screen(&mut self, plans: &[Plan]) -> Vec<Trial> {
        let trials = self.bench.as_mut().map_or(Vec::new(), |bench| bench.screen(plans));
        if trials.iter().any(|trial| matches!(trial, Trial::Failed(_))) {
            let old = std::mem::replace(&mut self.bench, Err(invalid("the bench is being replaced")));
            self.bench = old.and_then(finish_bench).and_then(|()| (self.start)());
        }
        trials
    }

    fn race(&mut self, plans: &[Plan]) -> Vec<Trial> {
        self.screen(plans)
    }
}

impl Timer for DryRun {
    fn screen(&mut self, plans: &[Plan]) -> Vec<Trial> {
        let invent = |plan: &Plan| {
            let mut hasher = DefaultHasher::new();
            plan.hash(&mut hasher);
            Trial::Timed { us: 1000.0 + (hasher.finish() % 1000) as f64 }
        };
        plans.iter().map(invent).collect()
    }

    fn race(&mut self, plans: &[Plan]) -> Vec<Trial> {
        self.screen(plans)
    }
}

/// Sweeps at most `extent` layers and rounds of the graphs, which share the budget, and writes the file after each.
/// Unless `options` tunes, times are made up.
pub(crate) fn record(graphs: &[Graph], options: &Options, extent: [usize; 2], path: &Path) -> Result<Recording> {
    graphs.iter().try_for_each(require_plain)?;
    if path.symlink_metadata().is_ok() {
        return Err(Error::io("write", path, "it exists; move it, or choose another name"));
    }
    let (target, device) = hardware(options);
    let device = options.tune.then_some(device).transpose().map_err(|why| Error::new(ErrorKind::Unavailable, why))?;
    let (card, all) = (Card::of(&target), settings(options, target, Instant::now()));
    let gpu = device.as_ref().map_or("made-up times".into(), |device| device.name.clone());
    let mut recording = Recording {
        version: Recording::VERSION,
        gpu,
        card,
        numerics: all.numerics,
        seed: all.seed,
        sweeps: Vec::new(),
    };
    let save = |recording: &Recording| write(path, &serde_json::to_vec(recording).expect("a recording is plain data"));
    save(&recording)?;
    for (done, graph) in graphs.iter().enumerate() {
        (all.observer)(&Event::Phase(format!("recording {}", graph.name())));
        let (now, left) = (Instant::now(), (graphs.len() - done) as u32);
        let own = Settings {
            deadline: all.deadline.map(|end| now + end.saturating_duration_since(now) / left),
            ..all.clone()
        };
        let start = device.as_ref().map(|device| || start_bench(device, &graph.inner, &own));
        let mut bench = start.map(|start| Patient { start, bench: start() });
        let (sweep, faults) = match &mut bench {
            Some(bench) => superopt_search::sweep(&graph.inner, &own, extent, bench),
            None => superopt_search::sweep(&graph.inner, &own, extent, &mut DryRun),
        };
        faults.iter().for_each(|fault| (all.observer)(&Event::Phase(format!("bug: {fault}"))));
        bench.map(|patient| finish_bench(patient.bench?)).transpose()?;
        recording.sweeps.push(sweep);
        save(&recording)?;
    }
    Ok(recording)
}

pub(super) fn parse(bytes: &[u8]) -> Result<Recording> {
    let foreign = |cause: serde_json::Error| invalid(format!("not a recording: {cause}"));
    let file: serde_json::Value = serde_json::from_slice(bytes).map_err(foreign)?;
    if let Some(version) = file["version"].as_u64().filter(|&version| version != u64::from(Recording::VERSION)) {
        let cause =
            format!("the recording is of version {version}, and this superopt reads version {}", Recording::VERSION);
        return Err(Error::new(ErrorKind::Unsupported, cause));
    }
    let recording: Recording = serde_json::from_value(file).map_err(foreign)?;
    recording.card.target().map(|_| recording).ok_or_else(|| invalid("the recording describes no possible GPU"))
}

pub(super) fn sweep_of<'a>(recording: &'a Recording, graph: &Graph) -> Result<&'a Sweep> {
    let text = graph.to_json();
    let is_it = |sweep: &&Sweep| sweep.graph.to_string().parse::<Graph>().is_ok_and(|own| own.to_json() == text);
    recording.sweeps.iter().find(is_it).ok_or_else(|| {
        let names = Vec::from_iter(recording.sweeps.iter().map(|sweep| sweep.graph["name"].to_string())).join(", ");
        invalid(format!("the recording has no graph that equals {:?}; it has {names}", graph.name()))
    })
}
