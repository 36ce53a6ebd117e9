//! The differential fuzzer: kernels of random graphs against the f64 interpreter.

use crate::Outcome;
use crate::instances::{ARCHES, describe, effort, families, instances, prove_kernels, small_target, survive};
use crate::shrink::shrink;
use rayon::prelude::*;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use superopt_codegen::cuda;
use superopt_codegen::generate::generate;
use superopt_codegen::naive::naive;
use superopt_graph::Graph;
use superopt_graph::testing::Case;
use superopt_ir::Numerics;
use superopt_ir::array::Array;
use superopt_ir::launch::Plan;
use superopt_ir::recipe::Recipe;
use superopt_ir::target::Arch;
use superopt_runtime::{Compiler, Device, Loaded};
use superopt_search::{Builtin, Method, Settings};
use superopt_verify::{Proof, Subject};

/// Every this many seeds, one keeps all roundings, and one has a large graph.
const STRICT_EVERY: u64 = 8;
const LARGE_EVERY: u64 = 5;
/// Random sizes can waste so much work that emulating one instance takes minutes. The GPU runs those too.
const MOST_EMULATED_EFFORT: u64 = 1 << 18;
/// A smaller graph has other families, so more of them are tried in the search for the same problem.
const SAMPLES_WHILE_SHRINKING: usize = 8;

#[derive(clap::Args)]
pub struct Options {
    /// Graph files to try instead of random graphs
    files: Vec<PathBuf>,
    /// How many random graphs
    #[arg(long, default_value_t = 100)]
    graphs: u64,
    /// The seed of the first graph; each further one takes the next
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Random instances for each graph and target, besides the cost model's winner
    #[arg(long, default_value_t = 3)]
    samples: usize,
    /// Run the kernels on the first GPU instead of in the emulator
    #[arg(long)]
    gpu: bool,
    /// Emulate the samples that --gpu would run, however long they take
    #[arg(long)]
    any_effort: bool,
    /// Sample plans within this many bytes of workspace, slow ones too: they recompute, or work in ranges
    #[arg(long)]
    max_workspace: Option<u64>,
    /// Where graphs that fail are written, after shrinking, with their kernels
    #[arg(long, short, default_value = "out/fuzz")]
    out: PathBuf,
    /// Write graphs that fail as they are
    #[arg(long)]
    no_shrink: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Panic,
    /// The emulator, the compiler or the GPU refused the kernels.
    Fault,
    WrongResult,
    /// A layer of the proof found something wrong.
    Refuted,
    /// The plan ran right, but its proof was left open. This is reported, and is no failure.
    NotProved,
}

#[derive(Debug)]
struct Problem {
    kind: Kind,
    arch: Arch,
    text: String,
    plan: Option<Plan>,
}

#[derive(Default)]
struct Tally {
    graphs: u64,
    plans: u64,
    too_large: u64,
    families: BTreeSet<String>,
    problems: Vec<Problem>,
}

type Run<'a> = &'a (dyn Fn(&Plan, &[Array]) -> Result<Vec<Array>, String> + Sync);

#[derive(Clone, Copy)]
struct Runner<'a> {
    run: Run<'a>,
    /// Random instances that take more are drawn again.
    most_effort: u64,
    max_workspace: Option<u64>,
}

fn emulate(plan: &Plan, inputs: &[Array]) -> Result<Vec<Array>, String> {
    superopt_emulator::run(plan, inputs).map_err(|fault| fault.to_string())
}

/// Runs a plan and proves it.
fn try_plan(subject: Subject, plan: &Plan, case: &Case, runner: Runner) -> Result<(), (Kind, String)> {
    let proof = Proof::of_recipe(subject).and_then(|proof| prove_kernels(proof, subject.recipe, subject.target, plan));
    let said = match &proof {
        Ok(proof) => proof.not_proved.first().map_or("yet it was proved".into(), |gap| format!("not proved: {gap}")),
        Err(error) => error.to_string(),
    };
    let outputs = (runner.run)(plan, &case.inputs).map_err(|fault| (Kind::Fault, format!("{fault}; {said}")))?;
    case.check(&outputs).map_err(|error| (Kind::WrongResult, format!("{error}; {said}")))?;
    let gaps = proof.map_err(|_| (Kind::Refuted, said))?.not_proved;
    gaps.into_iter().next().map_or(Ok(()), |gap| Err((Kind::NotProved, gap)))
}

impl Tally {
    fn merge(mut self, other: Tally) -> Tally {
        self.graphs += other.graphs;
        self.plans += other.plans;
        self.too_large += other.too_large;
        self.families.extend(other.families);
        self.problems.extend(other.problems);
        self
    }

    fn try_on(&mut self, arch: Arch, case: &Case, (seed, samples): (u64, usize), runner: Runner) {
        let numerics = if seed % STRICT_EVERY == STRICT_EVERY - 1 { Numerics::Strict } else { Numerics::Stable };
        let max_workspace = runner.max_workspace;
        let disabled = Vec::from_iter(max_workspace.map(|_| Builtin::SLOW_PLANS));
        let method = Method { disabled, ..Method::default() }.into();
        let settings = Settings { seed, numerics, max_workspace, method, ..Settings::new(small_target(arch)) };
        let mut report = |kind, text, plan| self.problems.push(Problem { kind, arch, text, plan });
        let suits = |recipe: &Recipe| {
            generate(recipe, &settings.target).map_or(true, |plan| effort(&plan) <= runner.most_effort)
        };
        let (winner, samples) = match survive(|| instances(&case.graph, &settings, samples, suits)) {
            Ok(found) => found,
            Err(text) => return report(Kind::Panic, text, None),
        };
        winner.search.faults.iter().for_each(|fault| report(Kind::Refuted, fault.clone(), None));
        let input = &superopt_ir::normalise(&superopt_graph::lower(&case.graph, numerics));
        for recipe in samples.iter().chain([&winner.recipe]) {
            let subject = Subject { input, numerics, rules: &settings.rules, recipe, target: &settings.target };
            let Some(plan) = survive(|| generate(recipe, &settings.target).ok()).transpose() else {
                self.too_large += 1;
                continue;
            };
            let tried =
                plan.as_ref().map_err(String::clone).and_then(|plan| survive(|| try_plan(subject, plan, case, runner)));
            if let Err((kind, text)) = tried.unwrap_or_else(|text| Err((Kind::Panic, text))) {
                report(kind, format!("{text}\n  {}", describe(recipe).join("\n  ")), plan.ok());
            }
            self.plans += 1;
            self.families.extend(families(recipe));
        }
    }
}

fn try_case(case: &Case, arches: &[Arch], draw: (u64, usize), runner: Runner) -> Tally {
    let mut tally = Tally { graphs: 1, ..Tally::default() };
    arches.iter().for_each(|&arch| tally.try_on(arch, case, draw, runner));
    tally
}

/// The smallest graph found that has the same kind of problem, and that problem.
fn smallest(graph: &Graph, seed: u64, problem: &Problem, runner: Runner) -> Option<(Graph, Problem)> {
    shrink(graph, |graph| {
        let case = Case::sampled(graph.clone(), seed);
        // Where even the plain kernels miss the tolerance, the graph is ill-conditioned and shows no bug.
        let plain = || naive(&superopt_graph::lower(graph, Numerics::Stable), problem.arch, false);
        let is_fair = || emulate(&plain(), &case.inputs).is_ok_and(|outputs| case.check(&outputs).is_ok());
        let found = try_case(&case, &[problem.arch], (seed, SAMPLES_WHILE_SHRINKING), runner).problems;
        found.into_iter().find(|found| found.kind == problem.kind && (found.kind != Kind::WrongResult || is_fair()))
    })
}

pub fn run(options: &Options) -> Outcome {
    let (mut arches, mut compiler) = (ARCHES.to_vec(), None);
    if options.gpu {
        let device = Device::open(0)?;
        arches.retain(|&arch| device.target(arch).is_ok());
        compiler = Some(Compiler::new(&device.chip())?);
    }
    // A kernel that faults leaves the GPU's context unusable.
    let is_lost = AtomicBool::new(false);
    let run = |plan: &Plan, inputs: &[Array]| {
        let Some(compiler) = &compiler else { return emulate(plan, inputs) };
        let compiled = compiler.compile(plan).map_err(|error| error.to_string())?;
        Loaded::new(compiled, 0).and_then(|loaded| loaded.run(inputs)).map_err(|error| {
            is_lost.store(true, Ordering::Relaxed);
            error.to_string()
        })
    };
    let most_effort = if options.gpu || options.any_effort { u64::MAX } else { MOST_EMULATED_EFFORT };
    let runner = Runner { run: &run, most_effort, max_workspace: options.max_workspace };
    let files = options.files.iter().map(|path| superopt_graph::load(path)).collect::<Result<Vec<Graph>, _>>()?;
    let count = if files.is_empty() { options.graphs } else { files.len() as u64 };
    std::fs::create_dir_all(&options.out)
        .map_err(|error| format!("cannot create {}: {error}", options.out.display()))?;
    let try_number = |number: u64| {
        let file = files.get(number as usize);
        let seed = options.seed.wrapping_add(if file.is_some() { 0 } else { number });
        let random = if seed.is_multiple_of(LARGE_EVERY) { Case::random_large } else { Case::random };
        let case = file.map_or_else(|| random(seed), |graph| Case::sampled(graph.clone(), seed));
        let tally = try_case(&case, &arches, (seed, options.samples), runner);
        if let Some(problem) = tally.problems.iter().min_by_key(|problem| problem.kind == Kind::NotProved) {
            println!("{} on {}: {:?}: {}", case.graph.name, problem.arch, problem.kind, problem.text);
            let shrinks = !options.no_shrink && !is_lost.load(Ordering::Relaxed);
            let smaller = shrinks.then(|| smallest(&case.graph, seed, problem, runner)).flatten();
            let (graph, problem) = smaller.as_ref().map_or((&case.graph, problem), |(graph, problem)| (graph, problem));
            let path = options.out.join(format!("seed_{seed}_{number}.json"));
            let source = problem.plan.iter().map(|plan| (path.with_extension("cu"), cuda::source(plan, "fuzzed")));
            for (path, text) in source.chain([(path.clone(), graph.to_json())]) {
                std::fs::write(&path, text).map_err(|error| format!("cannot write {}: {error}", path.display()))?;
            }
            let mut repeat = format!("fuzz {} --seed {seed} --samples {SAMPLES_WHILE_SHRINKING}", path.display());
            repeat.extend(options.max_workspace.map(|bytes| format!(" --max-workspace {bytes}")));
            println!("{} nodes, for `{repeat}`: {}\n", graph.nodes().len(), problem.text);
        }
        Ok::<Tally, String>(tally)
    };
    let numbers = (0..count).into_par_iter().filter(|_| !is_lost.load(Ordering::Relaxed));
    let tally = numbers.map(try_number).try_reduce(Tally::default, |a, b| Ok(a.merge(b)))?;
    let not_proved = tally.problems.iter().filter(|problem| problem.kind == Kind::NotProved).count();
    println!(
        "{} graphs, {} plans of {} families run on {}: {} problems; {} not proved; {} more did not fit",
        tally.graphs,
        tally.plans,
        tally.families.len(),
        if options.gpu { "the GPU" } else { "the emulator" },
        tally.problems.len() - not_proved,
        not_proved,
        tally.too_large
    );
    Ok(tally.problems.len() == not_proved)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runner(run: Run) -> Runner {
        Runner { run, most_effort: MOST_EMULATED_EFFORT, max_workspace: None }
    }

    #[test]
    fn a_wrong_result_is_found_and_shrunk() {
        let text = br#"{"version": 1, "inputs": [{"name": "x", "shape": [33, 70], "dtype": "f32"}], "outputs": ["d"], "nodes": [
            {"name": "a", "op": "tanh", "inputs": ["x"]}, {"name": "b", "op": "softmax", "inputs": ["a"]},
            {"name": "c", "op": "sin", "inputs": ["b"]}, {"name": "d", "op": "add", "inputs": ["c", "a"]}]}"#;
        let case = Case::sampled(superopt_graph::parse(text, "planted").unwrap(), 0);
        let with_cosines = |plan: &Plan, inputs: &[Array]| {
            use superopt_ir::scalar::Func;
            use superopt_ir::thread::Expr;
            let mut swap = |expr: &mut Expr| {
                if let Expr::Apply(func @ Func::Sin, _) = expr {
                    *func = Func::Cos;
                }
            };
            let mut plan = plan.clone();
            for launch in &mut plan.launches {
                let kernel = std::sync::Arc::make_mut(&mut launch.kernel);
                kernel
                    .change_statements(|stmt| stmt.operands_mut().into_iter().for_each(|expr| expr.change(&mut swap)));
            }
            emulate(&plan, inputs)
        };
        assert!(try_case(&case, &[Arch::Sm80], (0, 1), runner(&emulate)).problems.is_empty());
        let problem = try_case(&case, &[Arch::Sm80], (0, 1), runner(&with_cosines)).problems.remove(0);
        assert_eq!(problem.kind, Kind::WrongResult);
        let (graph, _) = smallest(&case.graph, 0, &problem, runner(&with_cosines)).unwrap();
        assert_eq!(Vec::from_iter(graph.nodes().iter().map(|node| node.op.name())), ["sin"]);
        assert!(graph.values().iter().all(|value| value.elements() == 1));
    }
}
