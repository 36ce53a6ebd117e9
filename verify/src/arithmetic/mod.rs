//! The proof that thread programs compute their instance's terms. `docs/arithmetic.md` states the claims.
//!
//! `spec` holds the tile programs' stores to the terms. `run` gives each register's value as an expression, and the
//! rest compares those with the terms, from the stores down. It relies on the data-flow proof for every coordinate.

mod approximate;
mod evaluate;
mod facts;
mod loops;
mod partials;
mod places;
mod plain;
mod pointwise;
mod products;
mod run;
mod scans;
mod spec;
mod stores;
mod totals;
mod transfer;
mod value;
mod words;

use crate::deadline::{Deadline, OUT_OF_TIME};
use crate::error::ensure;
use crate::flow::{Arrivals, Condition, Place, bytes, describe, thread_axis};
use crate::obligation::Obligation;
use crate::stack::on_deep_stack;
use places::{Places, Threads};
use pointwise::Ends;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use spec::Spec;
use std::sync::Arc;
use superopt_ir::index::{Axis, Index};
use superopt_ir::launch::{Buffer, Plan};
use superopt_ir::program::Tensor;
use superopt_ir::recipe::{Cut, Recipe, Witness};
use superopt_ir::term::{TensorId, TermId, Terms};
use superopt_ir::thread::{Kernel, Stmt};
use totals::{Cover, Goal, Shift};
use value::{Id, Table};

/// Comparisons in one kernel.
const MOST_STEPS: u64 = 1 << 24;

/// Why a kernel is not proved. Code that differs from its term may still equal it, so nothing here refutes.
#[derive(Clone, Copy)]
struct Doubt<'k> {
    cause: &'static str,
    /// The innermost value that is not shown to be its term.
    pair: Option<(Id, TermId)>,
    stmt: Option<&'k Stmt>,
}

type Checked<'k, T = ()> = Result<T, Doubt<'k>>;

impl From<&'static str> for Doubt<'_> {
    fn from(cause: &'static str) -> Self {
        Doubt { cause, pair: None, stmt: None }
    }
}

impl<'k> Doubt<'k> {
    fn at(self, stmt: &'k Stmt) -> Self {
        Doubt { stmt: self.stmt.or(Some(stmt)), ..self }
    }

    fn about(self, value: Id, term: TermId) -> Self {
        Doubt { pair: self.pair.or(Some((value, term))), ..self }
    }
}

fn require<'k>(holds: bool, cause: &'static str) -> Checked<'k> {
    if holds { Ok(()) } else { Err(cause.into()) }
}

/// What has been worked out already. The registers of a tile share most of it.
#[derive(Default)]
struct Known<'k> {
    paths: FxHashMap<usize, facts::Facts>,
    /// For an index on a path, the greatest constant that is not shown to make it at least 0, and the least that is.
    bounds: FxHashMap<(usize, Index), [i64; 2]>,
    delivered: FxHashSet<(Id, TermId, Option<TensorId>)>,
    zeroed: FxHashSet<(Id, Axis)>,
    arrived: FxHashSet<(Place, Result<TermId, Axis>)>,
    goals: Table<Goal>,
    covers: FxHashMap<(Id, usize), Checked<'k, Cover>>,
    complete: FxHashMap<(Places, usize), bool>,
    products: FxHashMap<(usize, Vec<Id>, usize), Checked<'k, Cover>>,
    operands: FxHashMap<(Id, TermId, usize), (Shift, usize)>,
    late: FxHashSet<(Vec<usize>, usize, Condition)>,
    skips: FxHashSet<(Vec<usize>, usize, Places, usize)>,
    runs: FxHashMap<(Id, TermId, usize, Ends), scans::Runs>,
    carries: FxHashMap<(usize, TermId, Ends), scans::Start>,
    shares: FxHashMap<TensorId, partials::Share>,
    parts: FxHashMap<TensorId, Index>,
}

struct Checker<'k> {
    kernel: &'k Kernel,
    thread: Axis,
    witness: &'k Witness,
    terms: &'k Terms,
    spec: &'k Spec<'k>,
    arrivals: &'k Arrivals<'k>,
    run: run::Run<'k>,
    threads: Threads,
    known: Known<'k>,
    steps: u64,
    deadline: Deadline,
    asked: Vec<Obligation>,
}

impl<'k> Checker<'k> {
    fn spend(&mut self) -> Checked<'k> {
        self.steps += 1;
        self.steps = if self.deadline.has_passed_at(self.steps) { MOST_STEPS } else { self.steps };
        require(self.steps < MOST_STEPS, "the kernel takes too many steps to compare")
    }

    fn explain(&self, Doubt { cause, pair, stmt }: Doubt) -> String {
        let pair = pair.map(|(value, term)| format!(": it has {} for {term}", self.run.values.show(value, 2)));
        let stmt = stmt.map(|stmt| format!(", at {}", describe(self.kernel, stmt)));
        format!("{cause}{}{}", pair.unwrap_or_default(), stmt.unwrap_or_default())
    }
}

/// Gives what Z3 proved on the way.
fn check_kernel(
    spec: &Spec,
    (witness, number): (&Witness, usize),
    arrivals: &Arrivals,
    deadline: Deadline,
) -> Result<Vec<Obligation>, String> {
    let (kernel, terms) = (arrivals.kernel, &witness.fusion.terms);
    let buffers = Vec::from_iter(witness.kernels[number].iter().map(|&own| (own, witness.fusion.tensor(own).dtype)));
    let thread = thread_axis(kernel);
    let (run, known, asked) = Default::default();
    let threads = Threads::new(thread);
    let mut checker =
        Checker { kernel, thread, witness, terms, spec, arrivals, run, threads, known, steps: 0, deadline, asked };
    let outcome = run::run(kernel, &buffers, arrivals).and_then(|run| {
        checker.run = run;
        for (tensor, write) in std::mem::take(&mut checker.run.results) {
            checker.result(tensor, &write).map_err(|doubt| doubt.at(write.stmt))?;
        }
        checker.parts_are_whole()
    });
    outcome.map_err(|doubt| checker.explain(doubt))?;
    Ok(checker.asked)
}

/// Each launch is given the buffers that hold its tensors. Gives the instance of each, and which of its kernels it is.
fn check_buffers(
    recipe: &Recipe,
    cuts: &[Cut],
    witnesses: &[Witness],
    plan: &Plan,
) -> Result<Vec<(usize, usize)>, String> {
    let program = &recipe.program;
    // A tensor of partial results belongs to its cut.
    let mut held = FxHashMap::from_iter((0..).map(Buffer::Input).zip(program.inputs.iter().map(|&own| (own, None))));
    let (mut launches, mut kernels) = (plan.launches.iter(), Vec::new());
    for (at, cut) in cuts.iter().enumerate() {
        let witness = &witnesses[cut.instance];
        for (number, tensors) in witness.kernels.iter().enumerate() {
            let launch = launches.next().filter(|own| own.buffers.len() == tensors.len());
            let launch = launch.ok_or_else(|| format!("launch {} is not that of cut {at}", kernels.len()))?;
            for ((&buffer, parameter), &own) in launch.buffers.iter().zip(&launch.kernel.buffers).zip(tensors) {
                let tensor = cut.tensors.get(own.0 as usize).map_or((own, Some(at)), |&own| (own, None));
                let is_right = bytes(plan, buffer) == Ok(witness.fusion.tensor(own).bytes())
                    && (parameter.written || held.get(&buffer) == Some(&tensor));
                ensure(is_right, || format!("launch {} is not given `{}`", kernels.len(), parameter.name))?;
                held.insert(buffer, tensor);
            }
            kernels.push((cut.instance, number));
        }
    }
    let is_held = |(buffer, &output)| program.tensor(output).bytes() == 0 || held.get(&buffer) == Some(&(output, None));
    let has_outputs = (0..).map(Buffer::Output).zip(&program.outputs).all(is_held);
    ensure(has_outputs && launches.next().is_none(), || "the launches do not end with the outputs".into())?;
    Ok(kernels)
}

/// For a plan whose data flow is proved, with the arrivals of each launch.
pub(crate) fn prove(
    (recipe, witnesses): (&Recipe, &[Witness]),
    (plan, arrivals): (&Plan, &[Arc<Arrivals>]),
    deadline: Deadline,
) -> Result<Vec<Obligation>, String> {
    let program = &recipe.program;
    let are = |own: &[Tensor], ids: &[TensorId]| own.iter().eq(ids.iter().map(|&id| program.tensor(id)));
    ensure(are(&plan.inputs, &program.inputs) && are(&plan.outputs, &program.outputs), || {
        "the plan has other inputs or outputs".into()
    })?;
    let Some(cuts) = &recipe.cuts else { return on_deep_stack(|| plain::check(program, plan)) };
    ensure(witnesses.len() == recipe.instances.len(), || "there are not tile programs for each instance".into())?;
    let specs = recipe.instances.par_iter().zip(witnesses).map(|(instance, witness)| Spec::of(instance, witness));
    let specs = specs.collect::<Result<Vec<_>, _>>()?;
    let mut seen = FxHashSet::default();
    let all = check_buffers(recipe, cuts, witnesses, plan)?.into_iter().zip(arrivals).enumerate();
    let distinct = Vec::from_iter(all.filter(|(_, (own, arrivals))| seen.insert((*own, Arc::as_ptr(arrivals)))));
    let check = |(launch, ((instance, number), arrivals)): (usize, ((usize, usize), &Arc<Arrivals>))| {
        ensure(!deadline.has_passed(), String::new)?;
        on_deep_stack(|| check_kernel(&specs[instance], (&witnesses[instance], number), arrivals, deadline))
            .map_err(|cause| format!("{cause}, in launch {launch}"))
    };
    let outcomes: Vec<Result<Vec<Obligation>, String>> = distinct.into_par_iter().map(check).collect();
    let asked = outcomes.into_iter().collect::<Result<Vec<_>, _>>().map(|all| all.concat());
    asked.map_err(|cause| if deadline.has_passed() { OUT_OF_TIME.into() } else { cause })
}
