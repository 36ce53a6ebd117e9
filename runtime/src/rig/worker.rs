//! What the timing process holds on the GPU: sets of inputs and outputs, the right answer, and the finalists.

use super::Trial;
use super::inputs::{Accuracy, Distribution, Inputs};
use super::protocol::Setup;
use super::tools::{Exact, Tools};
use crate::compile::Compiled;
use crate::driver::{Context, Entered, Memory, Replay, Stream};
use crate::error::{Error, Result};
use crate::launch::{Loaded, POISON, Pointers};
use std::rc::Rc;
use std::time::{Duration, Instant};
use superopt_codegen::probe::Judge;
use superopt_graph::compare::Errors;
use superopt_ir::program::Tensor;

/// As PyTorch's allocator aligns tensors.
const ALIGNMENT: u64 = 512;
/// The sets together exceed the L2 this many times over, so that each call finds it cold.
const L2_TURNOVER: u64 = 4;
const MOST_SETS: u64 = 256;
/// One set of so many bytes is enough, and answers of that size for harsh inputs are computed anew for each plan.
const HUGE_BYTES: u64 = 1 << 30;
/// A replay makes at least this many calls, unless each is long enough to hide the gap between replays.
const FEWEST_CALLS: u64 = 8;
const LONG_SCREEN_CALL_US: f64 = 60.0;
const LONG_RACE_CALL_US: f64 = 1e3;
/// Calls so slow that a replay over all the sets would take longer are not bound by memory, and use fewer sets.
const LONGEST_REPLAY_US: f64 = 20e3;
/// Screening times a short plan again while its replays take no more microseconds than this, up to so many times.
const SCREENING: (f64, f64) = (4e3, 7.0);
/// A candidate is not replayed if one call takes this many times the best time, and this much more.
const HOPELESS: (f64, f64) = (3.0, 100.0);
/// A busy host can delay a launch by this much.
const JITTER_US: f64 = 5e3;
/// One call of this length is timed well enough for screening.
const SLOW_CALL_US: f64 = 10e3;
/// Kernels hang if they take this much longer than twice op-by-op evaluation.
const PATIENCE: Duration = Duration::from_secs(1);
const MOST_ROUNDS: usize = 7;
/// A race ends after this many rounds if no finalist's times differ by more than this share.
const STEADY: (usize, f64) = (3, 0.01);
const PROFILES: usize = 3;
/// Overflow and cancellation show on every draw of harsh inputs. A near tie among huge scores, which any rounding can
/// tip, shows on few. So each kind may be drawn again, this many times for all finalists together.
const MOST_REDRAWS: u64 = 2;
/// A few rows that all hang on near ties are judged whole. So in a graph with ties, one check may draw again so often.
const REDRAWS_FOR_TIES: u64 = 4;
/// Sustained work reaches the card's power limit, so a turn follows a rest of this many times its length, up to a cap.
const REST: (f64, Duration) = (8.0, Duration::from_millis(30));

/// The lower of two in the middle.
fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[(times.len() - 1) / 2]
}

fn are_alike(a: &[Tensor], b: &[Tensor]) -> bool {
    a.iter().map(|tensor| (&tensor.shape, tensor.dtype)).eq(b.iter().map(|tensor| (&tensor.shape, tensor.dtype)))
}

/// Copies of a list of tensors in one allocation.
struct Sets {
    memory: Memory,
    offsets: Vec<u64>,
    stride: u64,
}

impl Sets {
    fn new(tensors: &[Tensor], count: u64) -> Result<Sets> {
        let (mut offsets, mut stride) = (Vec::new(), 0u64);
        for tensor in tensors {
            offsets.push(stride);
            stride = stride.saturating_add(tensor.bytes().next_multiple_of(ALIGNMENT));
        }
        Ok(Sets { memory: Memory::new(stride.saturating_mul(count))?, offsets, stride })
    }

    fn addresses(&self, set: u64) -> Vec<u64> {
        self.offsets.iter().map(|offset| self.memory.address + set * self.stride + offset).collect()
    }
}

/// Back-to-back calls of one plan over the first `sets` sets.
struct Runner {
    replay: Replay,
    calls: u64,
    sets: u64,
}

impl Runner {
    /// How long a turn in the race takes if a call takes `us`, and the rest that follows it.
    fn turn(&self, us: f64) -> [Duration; 2] {
        let turn = Duration::from_secs_f64(2e-6 * us * self.calls as f64);
        [turn, turn.mul_f64(REST.0).min(REST.1)]
    }
}

/// The right outputs for one kind of inputs, and how far op-by-op evaluation is from them.
struct Answer {
    exact: Vec<Exact>,
    op_by_op: Vec<Errors>,
}

pub(super) struct Worker {
    /// Each with its time on entering.
    finalists: Vec<(Runner, f64)>,
    stream: Stream,
    tools: Tools,
    ordinal: u32,
    seed: u64,
    signature: (Vec<Tensor>, Vec<Tensor>),
    distributions: Vec<Distribution>,
    sets: u64,
    inputs: Sets,
    outputs: Sets,
    /// The last is in use. Smaller ones stay while a finalist's replay may point into them.
    workspaces: Vec<Memory>,
    /// A prepared buffer for each set. The last is that of the plan that was loaded last, and the others are finalists'.
    prepared: Vec<Memory>,
    /// One for each of `Inputs::ALL`, or for as many as there was time for.
    answers: Vec<Option<Answer>>,
    redraws: [u64; Inputs::ALL.len()],
    has_ties: bool,
    /// What is left of the time for the draws that ties ask for.
    spare: Duration,
    /// The plans that give the answers: in f32, and op by op.
    references: Rc<[Loaded; 2]>,
    /// How long op-by-op evaluation takes, which no candidate should exceed by much.
    plain_call: Option<Duration>,
    best_us: f64,
    /// Last, so that the context is current while the rest is dropped.
    _entered: Entered,
}

impl Worker {
    pub fn new(setup: Setup) -> Result<Worker> {
        let Setup { ordinal, l2_bytes, seed, tools, distributions, exact, op_by_op, allowance, has_ties } = setup;
        let context = Context::primary(ordinal)?;
        let entered = context.enter()?;
        let (inputs, outputs) = (op_by_op.inputs.clone(), op_by_op.outputs.clone());
        let bytes = inputs.iter().chain(&outputs).fold(1u64, |sum, tensor| sum.saturating_add(tensor.bytes()));
        let sets = (L2_TURNOVER * l2_bytes).div_ceil(bytes).clamp(if bytes < HUGE_BYTES { 2 } else { 1 }, MOST_SETS);
        let mut worker = Worker {
            finalists: Vec::new(),
            stream: Stream::new()?,
            tools: Tools::new(context, &tools)?,
            ordinal,
            seed,
            distributions,
            sets,
            inputs: Sets::new(&inputs, sets)?,
            outputs: Sets::new(&outputs, sets)?,
            signature: (inputs, outputs),
            workspaces: Vec::new(),
            prepared: Vec::new(),
            answers: Vec::new(),
            redraws: Default::default(),
            has_ties,
            spare: if has_ties { allowance } else { Duration::ZERO },
            references: Rc::new([Loaded::new(exact, ordinal)?, Loaded::new(op_by_op, ordinal)?]),
            plain_call: None,
            best_us: f64::INFINITY,
            _entered: entered,
        };
        let mut spent = Duration::ZERO;
        for (done, inputs) in (1..).zip(Inputs::ALL) {
            let start = Instant::now();
            let answer = worker.keeps(inputs).then(|| worker.answer(inputs)).transpose()?;
            spent += if answer.is_some() { start.elapsed() } else { spent / (done - 1) };
            worker.answers.push(answer);
            if spent / done * (done + 1) > allowance {
                break;
            }
        }
        worker.workspaces.clear();
        worker.sample(Inputs::Sampled, sets)?;
        Ok(worker)
    }

    fn keeps(&self, inputs: Inputs) -> bool {
        !inputs.is_harsh() || self.references[0].plan.outputs.iter().map(Tensor::bytes).sum::<u64>() < HUGE_BYTES
    }

    /// Draws the first `sets` sets afresh. A set gets the same values each time.
    fn sample(&self, inputs: Inputs, sets: u64) -> Result<()> {
        let mut seeds = fastrand::Rng::with_seed(self.seed.wrapping_add(self.redraws[inputs as usize]));
        for ((tensor, address), &law) in self.signature.0.iter().zip(self.inputs.addresses(0)).zip(&self.distributions)
        {
            let law = if tensor.constant { law } else { inputs.change(law) };
            // SAFETY: `inputs` was laid out for these tensors.
            unsafe {
                self.tools.sample(&self.stream, tensor, [address, sets, self.inputs.stride], law, seeds.u64(..))
            }?;
        }
        // A kernel may read constants ahead of earlier work in the stream.
        self.stream.wait(Duration::MAX)
    }

    fn answer(&mut self, inputs: Inputs) -> Result<Answer> {
        let [wide, plain] = &*self.references.clone();
        self.reserve(wide.plan.workspace_bytes.max(plain.plan.workspace_bytes))?;
        self.sample(inputs, 1)?;
        let finite_only = inputs.is_harsh() || self.has_ties;
        let memory = |tensor: &Tensor| Memory::new(tensor.bytes()).map(|memory| Exact::new(memory, finite_only));
        let mut exact = wide.plan.outputs.iter().map(memory).collect::<Result<Vec<_>>>()?;
        let outputs: Vec<u64> = exact.iter().map(|exact| exact.memory.address).collect();
        let pointers = Pointers { inputs: &self.inputs.addresses(0), outputs: &outputs, workspace: self.workspace() };
        // SAFETY: the outputs were just made for this plan, which has the graph's inputs.
        unsafe { wide.launch(pointers, self.stream.0.cast()) }?;
        self.stream.wait(Duration::MAX)?;
        let us = self.call_once(plain, 0)?;
        self.plain_call.get_or_insert(Duration::from_secs_f64(1e-6 * us));
        Ok(Answer { op_by_op: self.errors(&mut exact)?, exact })
    }

    fn workspace(&self) -> u64 {
        self.workspaces.last().map_or(0, |workspace| workspace.address)
    }

    fn reserve(&mut self, bytes: u64) -> Result<()> {
        if self.workspaces.last().is_none_or(|workspace| workspace.bytes < bytes) {
            if self.finalists.is_empty() {
                self.workspaces.clear();
            }
            self.workspaces.push(Memory::new(bytes)?);
        }
        Ok(())
    }

    fn load(&mut self, plan: Compiled) -> Result<Loaded> {
        if !are_alike(&plan.inputs, &self.signature.0) || !are_alike(&plan.outputs, &self.signature.1) {
            return Err(Error::Argument("the plan's inputs and outputs are not the graph's".into()));
        }
        self.reserve(plan.workspace_bytes)?;
        if let Some(bytes) = plan.prepared_bytes() {
            if self.finalists.is_empty() {
                self.prepared.clear();
            }
            self.prepared.push(Memory::new(bytes * self.sets)?);
        }
        Loaded::new(plan, self.ordinal)
    }

    /// The address of a set's prepared buffer, if the plan takes one.
    fn prepared_at(&self, plan: &Loaded, set: u64) -> Option<u64> {
        Some(self.prepared.last()?.address + set * plan.prepared_bytes()?)
    }

    fn prepare(&self, plan: &Loaded, set: u64) -> Result<()> {
        let Some(prepared) = self.prepared_at(plan, set) else { return Ok(()) };
        // SAFETY: `load` held the plan against the sets, and made room for what it prepares.
        unsafe { plan.prepare(&self.inputs.addresses(set), prepared, self.stream.0.cast()) }
    }

    fn arguments(&self, plan: &Loaded, set: u64) -> Vec<u64> {
        self.inputs.addresses(set).into_iter().chain(self.prepared_at(plan, set)).collect()
    }

    fn call(&self, plan: &Loaded, set: u64) -> Result<()> {
        let workspace = self.workspace();
        let pointers =
            Pointers { inputs: &self.arguments(plan, set), outputs: &self.outputs.addresses(set), workspace };
        // SAFETY: `load` held the plan against the sets, and made room for its workspace.
        unsafe { plan.launch(pointers, self.stream.0.cast()) }
    }

    /// Waits for this many queued calls, unless they hang.
    fn wait(&self, calls: u32) -> Result<()> {
        self.stream.wait(self.plain_call.map_or(Duration::MAX, |plain| PATIENCE + 2 * plain * calls))
    }

    fn poison_outputs(&self, sets: u64) -> Result<()> {
        self.stream.fill(&self.outputs.memory, sets * self.outputs.stride, POISON)
    }

    /// One call on an idle GPU, over a poisoned workspace. Its time includes the launch.
    fn call_once(&self, plan: &Loaded, set: u64) -> Result<f64> {
        if let Some(workspace) = self.workspaces.last() {
            self.stream.fill(workspace, plan.plan.workspace_bytes, POISON)?;
        }
        self.prepare(plan, set)?;
        let start = self.stream.mark()?;
        self.call(plan, set)?;
        let end = self.stream.mark()?;
        self.wait(1)?;
        end.us_since(&start)
    }

    fn errors(&self, exact: &mut [Exact]) -> Result<Vec<Errors>> {
        let outputs = self.signature.1.iter().zip(self.outputs.addresses(0)).zip(exact);
        // SAFETY: both were allocated for this output.
        outputs.map(|((tensor, got), exact)| unsafe { self.tools.errors(&self.stream, tensor, got, exact) }).collect()
    }

    /// One call over poison on the first set, which must hold these inputs: its time, and each output's errors.
    fn judge(&mut self, plan: &Loaded, inputs: Inputs) -> Result<(f64, Vec<Accuracy>)> {
        let mut answer = self.answers[inputs as usize].take().map_or_else(|| self.answer(inputs), Ok)?;
        let called = self.poison_outputs(1).and_then(|()| self.call_once(plan, 0));
        let judged = called.and_then(|us| Ok((us, self.errors(&mut answer.exact)?)));
        let op_by_op = answer.op_by_op.clone();
        self.answers[inputs as usize] = Some(answer).filter(|_| self.keeps(inputs));
        let (us, errors) = judged?;
        let accuracy = |((error, &op_by_op), tensor): ((Errors, &Errors), &Tensor)| {
            let allowed = inputs.allowance(op_by_op, tensor.dtype);
            Accuracy { inputs, output: tensor.name.clone(), error, op_by_op, allowed }
        };
        Ok((us, errors.into_iter().zip(&op_by_op).zip(&self.signature.1).map(accuracy).collect()))
    }

    /// As `judge`, on further draws while a failure may be chance.
    fn judge_fairly(&mut self, plan: &Loaded, inputs: Inputs) -> Result<(f64, Vec<Accuracy>)> {
        let (kind, mut judged) = (inputs as usize, self.judge(plan, inputs)?);
        let last_for_ties = self.redraws[kind] + REDRAWS_FOR_TIES;
        while Accuracy::may_be_chance(&judged.1)
            && (inputs.is_harsh() && self.redraws[kind] < MOST_REDRAWS
                || !self.spare.is_zero() && self.redraws[kind] < last_for_ties)
        {
            let start = Instant::now();
            self.redraws[kind] += 1;
            self.answers[kind] = None;
            judged = self.judge(plan, inputs)?;
            self.spare = self.spare.saturating_sub(start.elapsed());
        }
        Ok(judged)
    }

    /// One call, judged by its outputs.
    fn check(&mut self, plan: &Loaded) -> Result<Trial> {
        let (us, accuracy) = self.judge_fairly(plan, Inputs::Sampled)?;
        let Some(excess) = accuracy.iter().find_map(Accuracy::excess) else { return Ok(Trial::Timed { us }) };
        // It may have written over the inputs too.
        self.sample(Inputs::Sampled, self.sets)?;
        Ok(Trial::Wrong(excess))
    }

    fn accuracy(&mut self, plan: &Loaded) -> Result<Vec<Accuracy>> {
        let mut accuracy = Vec::new();
        for inputs in Inputs::ALL.into_iter().take(self.answers.len()) {
            self.sample(inputs, 1)?;
            accuracy.extend(self.judge_fairly(plan, inputs)?.1);
        }
        self.sample(Inputs::Sampled, 1).map(|()| accuracy)
    }

    pub fn measure(&mut self, plan: Compiled) -> Result<Vec<Accuracy>> {
        let plan = self.load(plan)?;
        self.accuracy(&plan)
    }

    /// Judges a probe on the sampled inputs.
    pub fn probe(&mut self, plan: Compiled, judge: Judge) -> Result<Trial> {
        if !are_alike(&plan.inputs, &self.signature.0) {
            return Err(Error::Argument("the probe's inputs are not the graph's".into()));
        }
        let plan = Loaded::new(plan, self.ordinal)?;
        // SAFETY: the set holds these inputs.
        let outputs = unsafe { plan.call_afresh(&[], &self.inputs.addresses(0), &self.stream) }?;
        let mut outputs = plan.plan.outputs.iter().zip(outputs);
        let mut trial = Trial::Failed("rounding alone spoils its results".into());
        while let [Some((result, got)), Some((_, rounded)), Some((_, exact))] = [(); 3].map(|()| outputs.next()) {
            let mut exact = Exact::new(exact, true);
            // SAFETY: a probe gives all three in this shape, the first two in this type and the last in f32.
            let mut errors = |own: Memory| unsafe { self.tools.errors(&self.stream, result, own.address, &mut exact) };
            let Some(allowed) = judge.allowance(result.dtype, errors(rounded)?) else { continue };
            if let Some(excess) = errors(got)?.beyond(allowed) {
                return Ok(Trial::Wrong(format!("checked singly, {:?} has {excess}", result.name)));
            }
            trial = Trial::Timed { us: 0.0 };
        }
        Ok(trial)
    }

    /// `us` is the time of a single call.
    fn runner(&self, plan: &Loaded, mut us: f64, long_calls: bool) -> Result<Runner> {
        // A delayed launch must not earn a fast plan a warm cache.
        if self.sets > 2 && us * self.sets as f64 > LONGEST_REPLAY_US {
            us = us.min(self.call_once(plan, 1)?);
        }
        let sets = ((LONGEST_REPLAY_US / us) as u64).max(2).min(self.sets);
        let calls =
            if long_calls || us > LONG_RACE_CALL_US { sets.max(2) } else { FEWEST_CALLS.next_multiple_of(sets) };
        (0..sets).try_for_each(|set| self.prepare(plan, set))?;
        let replay = self.stream.capture(|| (0..calls).try_for_each(|call| self.call(plan, call % sets)))?;
        Ok(Runner { replay, calls, sets })
    }

    /// The time of a call in the fastest of some replays. One more goes first, to keep the GPU busy meanwhile.
    fn time(&self, runner: &Runner, replays: u32) -> Result<f64> {
        // SAFETY: the sets live as long as the worker, and the workspace as long as the runner.
        let replay = |_| unsafe { runner.replay.launch(&self.stream) }.and_then(|()| self.stream.mark());
        let marks = (0..=replays).map(replay).collect::<Result<Vec<_>>>()?;
        self.wait((replays + 1) * runner.calls as u32)?;
        let times = marks.windows(2).map(|pair| pair[1].us_since(&pair[0])).collect::<Result<Vec<_>>>()?;
        Ok(times.into_iter().fold(f64::INFINITY, f64::min) / runner.calls as f64)
    }

    pub fn screen(&mut self, plan: Compiled) -> Result<Trial> {
        let plan = self.load(plan)?;
        let mut us = match self.check(&plan)? {
            Trial::Timed { us } => us,
            wrong => return Ok(wrong),
        };
        let limit = HOPELESS.0 * self.best_us + HOPELESS.1;
        if us > limit && us < limit + JITTER_US {
            us = us.min(self.call_once(&plan, 1 % self.sets)?);
        }
        if us <= limit.min(SLOW_CALL_US) {
            let runner = self.runner(&plan, us, us > LONG_SCREEN_CALL_US && self.sets <= 2)?;
            us = self.time(&runner, 2)?;
            // The GPU would only wait for the compiler meanwhile.
            let samples = (SCREENING.0 / (3.0 * us * runner.calls as f64)).clamp(1.0, SCREENING.1) as usize;
            us = median((1..samples).map(|_| self.time(&runner, 2)).chain([Ok(us)]).collect::<Result<_>>()?);
        }
        self.best_us = self.best_us.min(us);
        Ok(Trial::Timed { us })
    }

    /// Makes the plan a finalist, if it is right on every kind of inputs and its replays write the same bits as single calls do.
    pub fn enter(&mut self, plan: Compiled) -> Result<Trial> {
        let plan = self.load(plan)?;
        let us = match self.check(&plan)? {
            Trial::Timed { us } => us,
            wrong => return Ok(wrong),
        };
        if let Some(excess) = self.accuracy(&plan)?.iter().find_map(Accuracy::excess) {
            return Ok(Trial::Wrong(excess));
        }
        // Only now, since another draw may have moved the workspace.
        let runner = self.runner(&plan, us, false)?;
        self.poison_outputs(self.sets)?;
        (0..runner.sets).try_for_each(|set| self.call_once(&plan, set).map(drop))?;
        let singly = self.tools.digest(&self.stream, &self.outputs.memory)?;
        self.poison_outputs(self.sets)?;
        let us = self.time(&runner, 1)?;
        if self.tools.digest(&self.stream, &self.outputs.memory)? != singly {
            return Ok(Trial::Wrong("back-to-back calls and single calls give different bits".into()));
        }
        self.finalists.push((runner, us));
        Ok(Trial::Timed { us })
    }

    /// Each finalist's median over as many rested turns, in shuffled order, as there is time for; or else its time on
    /// entering. There are no finalists afterwards.
    pub fn race(&mut self, allowed: Duration) -> Result<Vec<f64>> {
        let finalists = std::mem::take(&mut self.finalists);
        let round: Duration = finalists.iter().flat_map(|(runner, us)| runner.turn(*us)).sum();
        let rounds = (allowed.div_duration_f64(round) as usize).min(MOST_ROUNDS);
        if rounds == 0 {
            return Ok(finalists.iter().map(|&(_, us)| us).collect());
        }
        let mut times = vec![Vec::new(); finalists.len()];
        let mut order: Vec<usize> = (0..finalists.len()).collect();
        let (mut rng, mut rest) = (fastrand::Rng::with_seed(self.seed), REST.1);
        let is_steady = |own: &Vec<f64>| {
            own.len() >= STEADY.0 && own.iter().all(|a| own.iter().all(|b| *a <= (1.0 + STEADY.1) * b))
        };
        while times.iter().any(|own| own.len() < rounds) && !times.iter().all(is_steady) {
            rng.shuffle(&mut order);
            for &turn in &order {
                std::thread::sleep(rest);
                let (runner, _) = &finalists[turn];
                let us = self.time(runner, 1)?;
                [_, rest] = runner.turn(us);
                times[turn].push(us);
            }
        }
        Ok(times.into_iter().map(median).collect())
    }

    /// The least time, over a few calls, between the events that surround each kernel.
    pub fn profile(&mut self, plan: Compiled) -> Result<Vec<f64>> {
        let plan = self.load(plan)?;
        let us = self.call_once(&plan, 1 % self.sets)?;
        let ahead = (us < SLOW_CALL_US).then(|| self.runner(&plan, us, false)).transpose()?;
        let (inputs, outputs) = (self.arguments(&plan, 0), self.outputs.addresses(0));
        self.prepare(&plan, 0)?;
        let pointers = Pointers { inputs: &inputs, outputs: &outputs, workspace: self.workspace() };
        let mut least = vec![f64::INFINITY; plan.plan.at(&[])?.0.len()];
        for _ in 0..if ahead.is_some() { PROFILES } else { 1 } {
            // Two replays keep the GPU busy until the call is queued, or the gaps would be the host's.
            for runner in ahead.iter().chain(&ahead) {
                // SAFETY: the sets live as long as the worker, and the workspace as long as the runner.
                unsafe { runner.replay.launch(&self.stream) }?;
            }
            let mut marks = vec![self.stream.mark()?];
            let mark = || self.stream.mark().map(|mark| marks.push(mark));
            // SAFETY: `load` held the plan against the sets, and made room for its workspace.
            unsafe { plan.launch_each(&[], pointers, self.stream.0.cast(), mark) }?;
            self.wait(1 + ahead.as_ref().map_or(0, |runner| 2 * runner.calls as u32))?;
            for (least, pair) in least.iter_mut().zip(marks.windows(2)) {
                *least = least.min(pair[1].us_since(&pair[0])?);
            }
        }
        Ok(least)
    }

    /// Whether the GPU can go on after an error: a fault stays with the process, and so does a kernel that hangs.
    pub fn survives(&self, error: &Error) -> bool {
        !matches!(error, Error::Hang(_)) && self.wait(1).is_ok()
    }
}
