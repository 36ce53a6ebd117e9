//! The check of each kernel of a deep plan by its own results.

use crate::bounded::{case, input};
use rayon::prelude::*;
use serde_json::json;
use std::sync::Arc;
use superopt_codegen::emit::emit;
use superopt_codegen::probe::{Probe, probe};
use superopt_graph::compare::{Errors, errors};
use superopt_graph::testing::Case;
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::launch::Plan;
use superopt_ir::target::{Arch, Target};
use superopt_ir::thread::Kernel;
use superopt_search::{Outcome, Search, Settings, Timer, Trial, optimize};

fn settings() -> Settings {
    Settings::new(Target { multiprocessors: 4, is_checked: true, ..Target::typical(Arch::Sm90a) })
}

/// For each result that can be judged, what is wrong with it.
fn verdicts(Probe { plan, judge }: &Probe, case: &Case) -> Vec<Option<String>> {
    let outputs = superopt_emulator::run(plan, &case.inputs).unwrap();
    let excess = |[got, rounded, exact]: &[Array; 3]| {
        Some(errors(got, exact).beyond(judge.allowance(got.dtype, errors(rounded, exact))?))
    };
    outputs.as_chunks().0.iter().filter_map(excess).collect()
}

#[test]
fn right_kernels_pass() {
    let count = std::env::var("SUPEROPT_TEST_GRAPHS").map_or(16, |count| count.parse().unwrap());
    let mut cases = Vec::from_iter((0..count).map(Case::random));
    cases.extend(crate::instances::tiled_cases().into_iter().filter(|_| count > 16).chain(Case::all()));
    let settings = settings();
    let faults = |case: &Case| {
        let recipe = Search::new(&case.graph, &settings, false).sample(&mut fastrand::Rng::with_seed(0));
        let emitted: Vec<_> =
            recipe.instances.iter().map(|own| emit(own, &settings.target).ok()).collect::<Option<_>>()?;
        let (cuts, instances) = (recipe.cuts?, Vec::from_iter(&emitted));
        let probes =
            (1..=cuts.len()).filter_map(|end| probe(&recipe.program, &cuts[..end], &instances, &settings.target));
        let judged = probes.map(|probe| verdicts(&probe, case)).filter(|all| !all.is_empty());
        let faults = judged.map(|all| all.into_iter().flatten().next());
        Some(Vec::from_iter(faults.map(|fault| fault.map(|why| format!("{}: {why}", case.graph.name)))))
    };
    let judged: Vec<Option<String>> = cases.par_iter().filter_map(faults).flatten().collect();
    assert!(judged.len() > 30, "{}", judged.len());
    assert_eq!(Vec::from_iter(judged.into_iter().flatten()), [""; 0]);
}

#[test]
fn a_row_that_a_step_may_have_tipped_is_not_judged_and_an_order_not_at_all() {
    let rows = |other: serde_json::Value| {
        let nodes = json!([
            {"name": "h", "op": "matmul", "inputs": ["a", "a"]},
            {"name": "above", "op": "gt", "inputs": ["h", other]},
            {"name": "y", "op": "where", "inputs": ["above", "a", 0]},
        ]);
        let graph = case(json!({"inputs": [input("a", &[16, 16], "bf16")], "nodes": nodes, "outputs": ["y"]})).graph;
        let (recipe, target) = (Search::new(&graph, &settings(), true).finish(None).recipe, settings().target);
        let emitted = emit(&recipe.instances[0], &target).unwrap();
        let Probe { judge, .. } = probe(&recipe.program, &recipe.cuts?, &[&emitted], &target)?;
        Some(judge.allowance(DType::Bf16, Errors::both(0.0))?.worst_row)
    };
    assert_eq!([json!("-inf"), json!(0), json!("a")].map(rows), [Some(0.1), Some(f64::INFINITY), None]);
}

/// A product, then running sums that no kernel can join.
fn deep() -> Case {
    let mut nodes = vec![json!({"name": "x0", "op": "matmul", "inputs": ["a", "b"]})];
    let sum =
        |at| json!({"name": format!("x{at}"), "op": "cumsum", "inputs": [format!("x{}", at - 1)], "axis": at % 2});
    nodes.extend((1..=9).map(sum));
    case(
        json!({"inputs": [input("a", &[16, 16], "f32"), input("b", &[16, 16], "f32")], "nodes": nodes, "outputs": ["x9"]}),
    )
}

/// A compiler that spoils first kernels, where the plan's outputs do not show it.
struct Miscompiling<'a> {
    case: &'a Case,
    /// How many more of the kernels that it meets it spoils.
    more: usize,
    spoilt: Vec<Arc<Kernel>>,
    /// How many more of the plans that race after that crash.
    crashes: usize,
}

impl Timer for Miscompiling<'_> {
    fn screen(&mut self, plans: &[Plan]) -> Vec<Trial> {
        plans.iter().map(|plan| Trial::Timed { us: 100.0 - plan.launches.len() as f64 }).collect()
    }

    fn race(&mut self, plans: &[Plan]) -> Vec<Trial> {
        if self.spoilt.is_empty() || self.crashes == 0 {
            return self.screen(plans);
        }
        self.crashes -= 1;
        vec![Trial::Failed("it crashed".into())]
    }

    fn probe(&mut self, probes: &[Probe]) -> Vec<Trial> {
        let judge = |probe: &Probe| {
            let mut probe = Probe { plan: probe.plan.clone(), judge: probe.judge };
            let first = &mut probe.plan.launches[0];
            if self.more > 0 && !self.spoilt.contains(&first.kernel) {
                self.more -= 1;
                self.spoilt.push(first.kernel.clone());
            }
            if self.spoilt.contains(&first.kernel) {
                // It reads one operand in place of the other.
                let read = Vec::from_iter((0..first.buffers.len()).filter(|&at| !first.kernel.buffers[at].written));
                first.buffers[read[0]] = first.buffers[read[1]];
            }
            verdicts(&probe, self.case).into_iter().flatten().next().map_or(Trial::Timed { us: 0.0 }, Trial::Wrong)
        };
        probes.iter().map(judge).collect()
    }
}

fn tuned(case: &Case, more: usize, crashes: usize) -> (Outcome, Vec<Arc<Kernel>>) {
    let mut timer = Miscompiling { case, more, spoilt: Vec::new(), crashes };
    (optimize(&case.graph, &settings(), Some(&mut timer)).unwrap(), timer.spoilt)
}

#[test]
fn a_wrong_kernel_is_replaced_and_so_is_a_replacement_that_fails() {
    let case = deep();
    let (outcome, spoilt) = tuned(&case, 2, 1);
    assert_eq!((spoilt.len(), outcome.search.faults.len()), (2, 3), "{:?}", outcome.search.faults);
    assert!(outcome.plan.launches.iter().all(|launch| !spoilt.contains(&launch.kernel)));
    assert_eq!(outcome.search.checked_singly, outcome.recipe.instances.len());
    assert!(outcome.recipe.cuts.is_some() && outcome.time_us.is_some());
}

#[test]
fn the_plain_lowering_serves_if_every_replacement_is_wrong() {
    let (outcome, spoilt) = tuned(&deep(), usize::MAX, 0);
    assert!(outcome.recipe.cuts.is_none() && spoilt.len() > 2 && outcome.search.checked_singly == 0);
}
