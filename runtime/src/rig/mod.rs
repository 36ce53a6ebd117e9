//! The rig: checks candidates against a reference and times them.
//!
//! Kernels are compiled here and run in a child process, so that one that faults or hangs costs only itself.

mod clock;
mod helpers;
mod inputs;
mod link;
mod protocol;
mod reference;
mod serve;
mod tools;
mod turn;
mod worker;

pub use clock::Clock;
pub(crate) use helpers::Helpers;
pub use inputs::{Accuracy, Inputs};
pub use link::offer_command;
pub use reference::Reference;
pub use serve::{WORKER_ARGUMENT, serve};

use crate::compile::{Compiled, Compiler};
use crate::device::Device;
use crate::error::{Error, Result};
use link::Link;
use protocol::{Findings, Request, Setup};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use superopt_codegen::probe::Probe;
use superopt_graph::Graph;
use superopt_ir::launch::Plan;

/// A restart takes about a second, so screening ends after this many.
const MOST_RESTARTS: usize = 5;
/// The cost model does not foresee all spills, so a budget ends screening only after this many plans that have one.
const LEAST_SPILLING: usize = 6;
/// Plans that were compiled while a slower one held them up are screened for this long after the time is up.
const OVERTIME: Duration = Duration::from_millis(300);
/// A kernel is taken to fill at least this share of the time between its events.
const LEAST_OF_GAP: f64 = 0.2;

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

pub struct Rig {
    compiler: Arc<Compiler>,
    ordinal: u32,
    /// The timing process must then end with the rig, or the caller could not use the GPU.
    is_exclusive: bool,
    starting: Option<JoinHandle<Result<(Setup, Link)>>>,
    /// What a new timing process must be told, or why none can work.
    setup: Result<Setup>,
    link: Option<Link>,
    restarts: usize,
    clock: Clock,
    /// Right plans that screening still has to time before a budget may end it.
    owed: usize,
}

impl Rig {
    /// Returns at once, and gets ready in the background. `finish` tells if that failed.
    pub fn start(device: &Device, graph: &Graph, reference: Reference, seed: u64) -> Result<Rig> {
        let compiler = Arc::new(Compiler::new(&device.chip())?);
        let (ordinal, l2_bytes, shared) = (device.ordinal, device.l2_bytes, compiler.clone());
        let distributions = graph.inputs().iter().map(|input| input.sample.into()).collect();
        let starting = std::thread::spawn(move || {
            let mut link = Link::open(ordinal)?;
            let Reference { exact, op_by_op, .. } = &reference;
            let tools = std::thread::scope(|scope| {
                scope.spawn(|| shared.prepare([exact, op_by_op]));
                shared.cubin(tools::SOURCE)
            });
            let (exact, op_by_op) = (shared.collect(exact)?, shared.collect(op_by_op)?);
            let (tools, allowance, has_ties) = (tools?, reference.allowance, reference.has_ties);
            let setup = Setup { ordinal, l2_bytes, seed, tools, distributions, exact, op_by_op, allowance, has_ties };
            set_up(&mut link, &setup).map(|()| (setup, link))
        });
        let setup = Err(Error::Worker("did not start".into()));
        let (starting, clock, is_exclusive) = (Some(starting), Clock::default(), device.is_exclusive);
        let owed = LEAST_SPILLING;
        Ok(Rig { compiler, ordinal, is_exclusive, starting, setup, link: None, restarts: 0, clock, owed })
    }

    /// Holds screening and races to this clock. It stands still while they wait for the rig or for the card.
    pub fn timed_by(self, clock: Clock) -> Rig {
        Rig { clock, ..self }
    }

    pub fn has_time_to_screen(&self) -> bool {
        self.clock.is_running()
    }

    /// Checks each plan and times it briefly, while later ones compile.
    ///
    /// The last plans get no trial if the rig cannot work, or if time is up and enough plans have been right.
    pub fn screen(&mut self, plans: &[Plan]) -> Vec<Trial> {
        let (compiler, has_ended) = (self.compiler.clone(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| compiler.prepare_while(plans, || !has_ended.load(Ordering::Relaxed)));
            self.await_start();
            let mut overtime = None;
            let screen = |plan| {
                if self.setup.is_err() {
                    return None;
                }
                if self.may_end_screening() {
                    has_ended.store(true, Ordering::Relaxed);
                    let end = *overtime.get_or_insert(self.clock.now() + OVERTIME);
                    (self.clock.now() < end && !self.clock.is_interrupted() && compiler.has(plan)).then_some(())?;
                }
                let trial = match self.restarts {
                    MOST_RESTARTS.. => Trial::Failed(format!("not run, since {MOST_RESTARTS} others faulted or hung")),
                    _ => self.trial(plan, Request::Screen),
                };
                if self.owed > 0 && matches!(trial, Trial::Timed { .. }) {
                    self.owed = if self.spills(plan) { self.owed - 1 } else { 0 };
                }
                self.setup.is_ok().then_some(trial)
            };
            let trials = plans.iter().map_while(screen).collect();
            has_ended.store(true, Ordering::Relaxed);
            trials
        })
    }

    /// Checks each plan, also on harsher inputs and for identical bits, and times the right ones against each other.
    ///
    /// The last plans get no trial if time is up and an earlier one was right. None does if the rig cannot work.
    pub fn race(&mut self, plans: &[Plan]) -> Vec<Trial> {
        self.compiler.prepare(plans);
        self.await_start();
        let (end, restarts) = (self.clock.now() + self.clock.for_finalists(), self.restarts);
        let mut trials = vec![Trial::Timed { us: 0.0 }; plans.len()];
        let in_race = |trial: &Trial| matches!(trial, Trial::Timed { .. });
        // A restart forgets the finalists, so those that are left enter again.
        let mut next = 0;
        while let Some(position) = (next..plans.len()).find(|&position| in_race(&trials[position])) {
            if self.clock.now() >= end && self.restarts == restarts && trials[..position].iter().any(in_race) {
                trials.truncate(position);
                break;
            }
            trials[position] = self.trial(&plans[position], Request::Enter);
            next = if self.link.is_some() { position + 1 } else { 0 };
        }
        if self.setup.is_err() {
            return Vec::new();
        }
        if trials.iter().any(in_race) {
            let times = self.ask(&Request::Race(end.saturating_duration_since(self.clock.now())));
            for (place, trial) in trials.iter_mut().filter(|trial| in_race(trial)).enumerate() {
                *trial = nth(&times, place);
            }
        }
        trials
    }

    /// Judges each probe while later ones compile, and times none. Its kernels must have run before, since nothing
    /// here ends one that hangs. After an interrupt, the last get no trial.
    pub fn probe(&mut self, probes: &[Probe]) -> Vec<Trial> {
        let (compiler, has_ended) = (self.compiler.clone(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            let plans = probes.iter().map(|probe| &probe.plan);
            scope.spawn(|| compiler.prepare_while(plans, || !has_ended.load(Ordering::Relaxed)));
            let judge = |Probe { plan, judge }: &Probe| {
                (!self.clock.is_interrupted()).then(|| self.trial(plan, |own| Request::Probe(own, *judge)))
            };
            let trials = probes.iter().map_while(judge).collect();
            has_ended.store(true, Ordering::Relaxed);
            trials
        })
    }

    /// The plan's errors beside those of op-by-op evaluation, for each kind of inputs and each output.
    pub fn accuracy(&mut self, plan: &Plan) -> Result<Vec<Accuracy>> {
        let compiled = self.compiler.collect(plan)?;
        self.ask(&Request::Measure(compiled)).map(|findings| findings.accuracy)
    }

    /// Each launch's part of `plan_us`, the time that the plan took in the race. One that prepares has none.
    pub fn kernel_us(&mut self, plan: &Plan, plan_us: f64) -> Result<Vec<f64>> {
        if plan.launches.len() < 2 {
            return Ok(vec![plan_us; plan.launches.len()]);
        }
        let compiled = self.compiler.collect(plan)?;
        let calling = compiled.calling.clone();
        let mut shares = shared_out(plan_us, &self.ask(&Request::Profile(compiled))?.gaps_us).into_iter();
        let share = |at| if calling.prepares(at) { Some(0.0) } else { shares.next() };
        Ok((0..plan.launches.len()).map_while(share).collect())
    }

    /// The plan's machine code, which is at hand if it was a candidate.
    pub fn compile(&self, plan: &Plan) -> Result<Compiled> {
        self.compiler.compile(plan)
    }

    /// Frees the GPU. Fails if the rig could not work at all, as with too little memory.
    pub fn finish(mut self) -> Result<()> {
        self.await_start();
        if let Some(link) = self.link.filter(|_| !self.is_exclusive) {
            link.park(self.ordinal);
        }
        self.setup.map(drop)
    }

    fn may_end_screening(&self) -> bool {
        let is_served = self.owed == 0 || (self.owed < LEAST_SPILLING && self.clock.is_interrupted());
        is_served && self.clock.has_ended_screening()
    }

    fn spills(&self, plan: &Plan) -> bool {
        let resources = self.compiler.collect(plan).map(|compiled| compiled.resources()).unwrap_or_default();
        resources.into_iter().flatten().any(|own| own.local_bytes > 0)
    }

    fn trial(&mut self, plan: &Plan, request: impl Fn(Compiled) -> Request) -> Trial {
        nth(&self.compiler.collect(plan).and_then(|compiled| self.ask(&request(compiled))), 0)
    }

    fn await_start(&mut self) {
        let start = Instant::now();
        if let Some(Ok(started)) = self.starting.take().map(JoinHandle::join) {
            self.clock.postpone(start.elapsed());
            self.setup = started.map(|(setup, link)| {
                self.link = Some(link);
                setup
            });
        }
    }

    fn ask(&mut self, request: &Request) -> Result<Findings> {
        self.await_start();
        let mut link = self.link.take().map_or_else(|| self.restart(), Ok)?;
        let reply = link.ask(request).inspect(|findings| self.clock.postpone(findings.waited));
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

/// An event between two kernels keeps them apart, which adds about the same to every gap.
fn shared_out(plan_us: f64, gaps_us: &[f64]) -> Vec<f64> {
    let added = (gaps_us.iter().sum::<f64>() - plan_us).max(0.0) / gaps_us.len() as f64;
    let own = Vec::from_iter(gaps_us.iter().map(|gap| (gap - added).max(LEAST_OF_GAP * gap).max(f64::EPSILON)));
    let scale = plan_us / own.iter().sum::<f64>();
    own.iter().map(|us| us * scale).collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_times_add_up_to_the_plans() {
        assert_eq!(shared_out(30.0, &[5.0, 23.0, 11.0]), [2.0, 20.0, 8.0]);
        assert_eq!(shared_out(30.0, &[5.0, 10.0]), [10.0, 20.0]);
        let [short, long] = shared_out(10.0, &[1.0, 29.0])[..] else { panic!("there are two kernels") };
        assert!(short > 0.0 && (short + long - 10.0).abs() < 1e-9);
    }
}
