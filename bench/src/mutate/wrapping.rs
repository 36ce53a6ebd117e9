//! Faults in what serves updates in place and run-time sizes: in the statements and buffers that joining parts adds.

use super::judge::{Judgement, Layer, objection};
use super::threads::{Change, first_changed, removed, shift_address, wrong_shuffle};
use crate::instances::{effort, small_target};
use fastrand::Rng;
use std::collections::HashSet;
use std::sync::Arc;
use superopt_codegen::generate::generate;
use superopt_codegen::wrap::{self, Parts};
use superopt_graph::Graph;
use superopt_graph::testing::Case;
use superopt_ir::launch::Plan;
use superopt_ir::program::Program;
use superopt_ir::scalar::Func;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Expr, Kernel, Stmt};
use superopt_ir::thread_walk::statements;
use superopt_search::{Search, Settings};
use superopt_verify::{Layer as ProofLayer, Proof, Served};

const MOST_EFFORT: u64 = 1 << 20;

type Fault = fn(&Joined, &mut Rng) -> Option<Plan>;

pub const KINDS: [(&str, Fault); 8] = [
    ("shifted address", |own, rng| own.changed(shift_address, rng)),
    ("dropped guard", |own, rng| own.changed(drop_guard, rng)),
    ("wrong bound", |own, rng| own.changed(wrong_bound, rng)),
    ("wrong size", |own, rng| own.changed(wrong_size, rng)),
    ("dropped statement", |own, rng| own.changed(|_, stmt| removed(!matches!(stmt, Stmt::Declare(..))), rng)),
    ("wrong shuffle", |own, rng| own.changed(wrong_shuffle, rng)),
    ("swapped buffers", swap_buffers),
    ("swapped launches", swap_launches),
];

/// A graph's plan from random instances of its parts.
pub struct Joined {
    graph: Arc<Graph>,
    parts: Parts,
    inner: Vec<(Program, Plan)>,
    plan: Plan,
}

fn drop_guard(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    let Stmt::If { then, .. } = stmt else { return None };
    Some(Stmt::If { condition: Expr::Bool(true), then: then.clone(), otherwise: Vec::new() })
}

fn wrong_bound(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    first_changed(stmt, |expr| match expr {
        Expr::Apply(Func::Lt, sides) => Some(Expr::Apply(Func::Le, sides.clone())),
        Expr::Apply(Func::Min, ends) => Some(ends[0].clone()),
        _ => None,
    })
}

fn wrong_size(_: &Kernel, stmt: &Stmt) -> Option<Stmt> {
    first_changed(stmt, |expr| {
        matches!(expr, Expr::Dim(_)).then(|| Expr::Apply(Func::Sub, vec![expr.clone(), Expr::I64(1)]))
    })
}

fn swap_buffers(joined: &Joined, rng: &mut Rng) -> Option<Plan> {
    let mut plan = joined.plan.clone();
    let buffers = &mut rng.choice(&mut plan.launches)?.buffers;
    let at = rng.choice(1..buffers.len())?;
    buffers.swap(at - 1, at);
    Some(plan)
}

fn swap_launches(joined: &Joined, rng: &mut Rng) -> Option<Plan> {
    let mut plan = joined.plan.clone();
    let at = rng.choice(1..plan.launches.len())?;
    plan.launches.swap(at - 1, at);
    Some(plan)
}

impl Joined {
    pub fn all(graph: Arc<Graph>, arch: Arch, samples: usize) -> Vec<Joined> {
        let (settings, mut rng) = (Settings::new(small_target(arch)), Rng::with_seed(0));
        let Ok(parts) = Parts::of(&graph) else { return Vec::new() };
        let settings =
            Vec::from_iter(parts.opened.iter().map(|own| Settings { waits: own.waits(), ..settings.clone() }));
        let searches = Vec::from_iter(
            parts.opened.iter().zip(&settings).map(|(opened, settings)| Search::new(&opened.graph, settings, false)),
        );
        let sample = |_| {
            let recipes = searches.iter().map(|own| own.sample(&mut rng));
            let inner = recipes.map(|own| generate(&own, &settings[0].target).ok().map(|plan| (own.program, plan)));
            let inner: Vec<(Program, Plan)> = inner.collect::<Option<_>>()?;
            let plan = parts.join(&graph, &Vec::from_iter(inner.iter().map(|own| &own.1))).ok()?;
            (effort(&plan) <= MOST_EFFORT).then_some(Joined {
                graph: graph.clone(),
                parts: Parts::of(&graph).ok()?,
                inner,
                plan,
            })
        };
        (0..=samples).filter_map(sample).collect()
    }

    /// The plan with a change to one of the statements that no part has.
    fn changed(&self, change: Change, rng: &mut Rng) -> Option<Plan> {
        let launches = self.inner.iter().flat_map(|(_, plan)| &plan.launches);
        let old: HashSet<&Stmt> = launches.flat_map(|own| statements(&own.kernel.body)).collect();
        super::with_changed_statement(&self.plan, rng, |kernel, stmt| {
            change(kernel, stmt).filter(|_| !old.contains(stmt))
        })
        .map(|(plan, _)| plan)
    }

    fn gap(&self, plan: &Plan) -> Option<String> {
        // With no dims, a fault in making the updates is in both plans.
        let closed = match self.graph.dims() {
            [] => vec![plan.clone()],
            _ => self.parts.closed(&Vec::from_iter(self.inner.iter().map(|own| &own.1))).unwrap_or_default(),
        };
        let boxes = self.parts.boxes.iter().zip(&closed).map(|(wrap::Served { bounds, padded, part }, closed)| {
            let (opened, (program, inner)) = (&self.parts.opened[*part], &self.inner[*part]);
            Served { bounds, padded, opened, program, inner, closed }
        });
        let mut proof = Proof::default();
        proof.add_wrapping(&self.graph, &Vec::from_iter(boxes), plan);
        proof.not_proved.pop()
    }

    /// It runs at both ends of each box of sizes, and between them.
    fn objection(&self, plan: &Plan) -> Option<(Layer, String)> {
        let ends = self.parts.boxes.iter().flat_map(|own| {
            [0, 1, 2].map(|at| Vec::from_iter(own.bounds.iter().map(|(low, high)| low + (high - low) * at / 2)))
        });
        ends.zip(0..).find_map(|(dims, seed)| objection(plan, &dims, &Case::sampled(self.graph.at(&dims).ok()?, seed)))
    }

    pub fn judge(&self, plan: &Plan, judgement: &mut Judgement) -> Result<(), String> {
        let name = format!("{} on {}", self.graph.name, plan.arch);
        if let Some(fault) = self.gap(&self.plan).or_else(|| self.objection(&self.plan).map(|(_, own)| own)) {
            return Err(format!("{name} fails with no fault planted: {fault}"));
        }
        judgement.remarks.push(name);
        self.gap(plan).into_iter().for_each(|gap| judgement.caught(Layer::Proof(ProofLayer::Wrapping), gap));
        self.objection(plan).into_iter().for_each(|(layer, remark)| judgement.caught(layer, remark));
        Ok(())
    }
}
