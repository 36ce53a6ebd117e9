//! The tuning bench: checks candidates against a reference and times them.
//!
//! Kernels are compiled here and run in a child process, so that one that faults or hangs costs only itself.

mod inputs;
mod link;
mod protocol;
mod rig;
mod tools;
mod worker;

pub use inputs::{Accuracy, Inputs};
pub use link::offer_command;
pub use worker::{WORKER_ARGUMENT, serve};

use crate::compile::{Compiled, Compiler};
use crate::device::Device;
use crate::error::{Error, Result};
use link::Link;
use protocol::{Findings, Request, Setup};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::thread::JoinHandle;
use superopt_codegen::naive::naive;
use superopt_graph::launch::Plan;
use superopt_graph::target::Arch;
use superopt_graph::{Graph, Numerics};

/// A restart takes about a second, so screening ends after this many.
const MOST_RESTARTS: usize = 5;

/// What became of a candidate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Trial {
    /// Its outputs were right.
    Timed {
        us: f64,
    },
    Wrong(String),
    /// It did not compile, faulted or hung.
    Failed(String),
}

/// The plans that give the right answer, and how far from it a candidate may be.
pub struct Reference {
    /// With every float in f32.
    pub exact: Plan,
    pub op_by_op: Plan,
}

impl Reference {
    pub fn of(graph: &Graph, arch: Arch) -> Reference {
        let program = superopt_graph::lower(graph, Numerics::Strict);
        Reference { exact: naive(&program, arch, true), op_by_op: naive(&program, arch, false) }
    }
}

pub struct Bench {
    compiler: Arc<Compiler>,
    ordinal: u32,
    starting: Option<JoinHandle<Result<(Setup, Link)>>>,
    /// What a new timing process must be told, or why none can work.
    setup: Result<Setup>,
    link: Option<Link>,
    restarts: usize,
}

impl Bench {
    /// Returns at once, and gets ready in the background. `finish` tells if that failed.
    pub fn start(device: &Device, graph: &Graph, reference: Reference, seed: u64) -> Result<Bench> {
        let compiler = Arc::new(Compiler::new(&device.chip())?);
        let (ordinal, l2_bytes, shared) = (device.ordinal, device.l2_bytes, compiler.clone());
        let distributions = graph.inputs().iter().map(|input| input.sample.into()).collect();
        let starting = std::thread::spawn(move || {
            let mut link = Link::open(ordinal)?;
            let Reference { exact, op_by_op } = &reference;
            let (tools, ()) = rayon::join(|| shared.cubin(tools::SOURCE), || shared.prepare([exact, op_by_op]));
            let (exact, op_by_op) = (shared.collect(exact)?, shared.collect(op_by_op)?);
            let setup = Setup { ordinal, l2_bytes, seed, tools: tools?, distributions, exact, op_by_op };
            set_up(&mut link, &setup).map(|()| (setup, link))
        });
        let setup = Err(Error::Worker("did not start".into()));
        Ok(Bench { compiler, ordinal, starting: Some(starting), setup, link: None, restarts: 0 })
    }

    /// Checks each plan and times it briefly, while later ones compile.
    pub fn screen(&mut self, plans: &[Plan]) -> Vec<Trial> {
        let compiler = self.compiler.clone();
        std::thread::scope(|scope| {
            scope.spawn(|| compiler.prepare(plans));
            let screen = |plan| match self.restarts {
                MOST_RESTARTS.. => Trial::Failed(format!("not run, since {MOST_RESTARTS} others faulted or hung")),
                _ => self.trial(plan, Request::Screen),
            };
            plans.iter().map(screen).collect()
        })
    }

    /// Checks each plan, also on harsher inputs and for identical bits, and times the right ones against each other.
    pub fn race(&mut self, plans: &[Plan]) -> Vec<Trial> {
        self.compiler.prepare(plans);
        let mut trials = vec![Trial::Timed { us: 0.0 }; plans.len()];
        let in_race = |trial: &Trial| matches!(trial, Trial::Timed { .. });
        // A restart forgets the finalists, so those that are left enter again.
        let mut next = 0;
        while let Some(position) = (next..plans.len()).find(|&position| in_race(&trials[position])) {
            trials[position] = self.trial(&plans[position], Request::Enter);
            next = if self.link.is_some() { position + 1 } else { 0 };
        }
        if trials.iter().any(in_race) {
            let times = self.ask(&Request::Race);
            for (place, trial) in trials.iter_mut().filter(|trial| in_race(trial)).enumerate() {
                *trial = nth(&times, place);
            }
        }
        trials
    }

    /// The plan's errors beside those of op-by-op evaluation, for each kind of inputs and each output.
    pub fn accuracy(&mut self, plan: &Plan) -> Result<Vec<Accuracy>> {
        let compiled = self.compiler.collect(plan)?;
        self.ask(&Request::Measure(compiled)).map(|findings| findings.accuracy)
    }

    /// The plan's machine code, which is at hand if it was a candidate.
    pub fn compile(&self, plan: &Plan) -> Result<Compiled> {
        self.compiler.compile(plan)
    }

    /// Frees the GPU. Fails if the bench could not work at all, as with too little memory.
    pub fn finish(mut self) -> Result<()> {
        self.await_start();
        if let Some(link) = self.link {
            link.park(self.ordinal);
        }
        self.setup.map(drop)
    }

    fn trial(&mut self, plan: &Plan, request: fn(Compiled) -> Request) -> Trial {
        nth(&self.compiler.collect(plan).and_then(|compiled| self.ask(&request(compiled))), 0)
    }

    fn await_start(&mut self) {
        if let Some(Ok(started)) = self.starting.take().map(JoinHandle::join) {
            self.setup = started.map(|(setup, link)| {
                self.link = Some(link);
                setup
            });
        }
    }

    fn ask(&mut self, request: &Request) -> Result<Findings> {
        self.await_start();
        let mut link = self.link.take().map_or_else(|| self.restart(), Ok)?;
        let reply = link.ask(request);
        match &reply {
            Err(failure) if failure.fatal => self.restarts += 1,
            _ => self.link = Some(link),
        }
        reply.map_err(|failure| failure.error)
    }

    fn restart(&mut self) -> Result<Link> {
        let setup = self.setup.as_ref().map_err(Clone::clone)?;
        let link = Link::open(self.ordinal).and_then(|mut link| set_up(&mut link, setup).map(|()| link));
        link.inspect_err(|error| self.setup = Err(error.clone()))
    }
}

fn set_up(link: &mut Link, setup: &Setup) -> Result<()> {
    link.ask(&Request::Setup(Box::new(setup.clone()))).map(drop).map_err(|failure| failure.error)
}

fn nth(reply: &Result<Findings>, position: usize) -> Trial {
    match reply {
        Ok(Findings { trials, .. }) => {
            trials.get(position).cloned().unwrap_or_else(|| Trial::Failed("it was not timed".into()))
        }
        Err(error) => Trial::Failed(error.to_string()),
    }
}
