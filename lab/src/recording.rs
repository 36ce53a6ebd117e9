//! Makes recordings and reads them back.

use crate::{Error, Result, start_rig, write};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::time::Instant;
use superopt_graph::Graph;
use superopt_ir::launch::Plan;
use superopt_runtime::{Device, Rig};
use superopt_search::recording::{Card, Recording};
use superopt_search::{Event, Settings, Timer, Trial};

/// Gets a fresh rig after a failure, since one rig gives up after a few.
struct Patient<F> {
    start: F,
    rig: superopt_runtime::Result<Rig>,
}

/// Makes times up.
struct DryRun;

impl<F: Fn() -> superopt_runtime::Result<Rig>> Timer for Patient<F> {
    fn screen(&mut self, plans: &[Plan]) -> Vec<Trial> {
        let trials = self.rig.as_mut().map_or(Vec::new(), |rig| rig.screen(plans));
        if trials.iter().any(|trial| matches!(trial, Trial::Failed(_))) {
            let old =
                std::mem::replace(&mut self.rig, Err(superopt_runtime::Error::Worker("is being replaced".into())));
            self.rig = old.and_then(Rig::finish).and_then(|()| (self.start)());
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

/// Records at most `extent` layers and rounds of the graphs, which share the budget, and writes the file after each.
/// With no device, times are made up.
pub fn make(
    graphs: &[&Graph],
    device: Option<&Device>,
    all: &Settings,
    extent: [usize; 2],
    path: &Path,
) -> Result<Recording> {
    let gpu = device.map_or("made-up times".into(), |device| device.name.clone());
    let mut recording = Recording {
        version: Recording::VERSION,
        gpu,
        card: Card::of(&all.target),
        numerics: all.numerics,
        seed: all.seed,
        sections: Vec::new(),
    };
    let save = |recording: &Recording| write(path, &serde_json::to_vec(recording).expect("a recording is plain data"));
    save(&recording)?;
    for (done, graph) in graphs.iter().enumerate() {
        (all.observer)(&Event::Activity(format!("recording {}", graph.name)));
        let (now, left) = (Instant::now(), (graphs.len() - done) as u32);
        let own = Settings {
            deadline: all.deadline.map(|end| now + end.saturating_duration_since(now) / left),
            ..all.clone()
        };
        let start = device.map(|device| || start_rig(device, graph, &own));
        let mut rig = start.map(|start| Patient { start, rig: start() });
        let (section, faults) = match &mut rig {
            Some(rig) => superopt_search::record(graph, &own, extent, rig),
            None => superopt_search::record(graph, &own, extent, &mut DryRun),
        };
        faults.iter().for_each(|fault| (all.observer)(&Event::Activity(format!("bug: {fault}"))));
        rig.map(|patient| patient.rig?.finish()).transpose()?;
        recording.sections.push(section);
        save(&recording)?;
    }
    Ok(recording)
}

pub fn parse(bytes: &[u8]) -> Result<Recording> {
    let foreign = |cause: serde_json::Error| Error::Invalid(format!("not a recording: {cause}"));
    let file: serde_json::Value = serde_json::from_slice(bytes).map_err(foreign)?;
    if let Some(version) = file["version"].as_u64().filter(|&version| version != u64::from(Recording::VERSION)) {
        let cause =
            format!("the recording is of version {version}, and this superopt reads version {}", Recording::VERSION);
        return Err(Error::Unsupported(cause));
    }
    let recording: Recording = serde_json::from_value(file).map_err(foreign)?;
    recording
        .card
        .target()
        .map(|_| recording)
        .ok_or_else(|| Error::Invalid("the recording describes no possible GPU".into()))
}
