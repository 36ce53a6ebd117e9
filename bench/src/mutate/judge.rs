//! Which layers catch a faulty plan, and whether a fault that none catches matters.

use crate::instances::{describe, effort, instances, prove_kernels, small_target, survive};
use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use superopt_codegen::generate::generate;
use superopt_graph::Graph;
use superopt_graph::testing::Case;
use superopt_ir::array::Array;
use superopt_ir::dtype::Kind;
use superopt_ir::launch::Plan;
use superopt_ir::recipe::Recipe;
use superopt_ir::scalar::Scalar;
use superopt_ir::target::Arch;
use superopt_search::Settings;
use superopt_verify::{Claim, Layer as ProofLayer, Proof, Verdict, data_flow, second_opinion};

/// Factors and shifts for the float inputs that are not constant. The first leaves them as they are.
const DISTORTIONS: [(f64, f64); 4] = [(1.0, 0.0), (64.0, 0.0), (1.0, 100.0), (1.0, -100.0)];
/// Every fault runs on the inputs of the first seed. The others tell whether one that the proof passes changes results.
const SEEDS: u64 = 3;
/// Instances that waste so much work that they take long to emulate are left out.
const MOST_EFFORT: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    /// Of a rule, of a recipe before it is emitted, or of the arithmetic.
    Proof(ProofLayer),
    /// The emitter refuses the instance, or the plan is not valid.
    Validity,
    DataFlow(Claim),
    Emulator,
    /// The emulator's outputs are too far from the f64 interpreter's.
    Reference,
}

#[derive(Default)]
pub struct Judgement {
    pub layers: BTreeSet<Layer>,
    /// What each layer said.
    pub remarks: Vec<String>,
}

/// An instance that is right, to plant faults in.
pub struct Subject {
    pub graph: Arc<Graph>,
    pub settings: Settings,
    pub recipe: Recipe,
    pub plan: Plan,
    /// What is wrong with it as it is.
    fault: OnceLock<Option<String>>,
    /// By seed and distortion, the inputs if the plan is right on them.
    cases: [[OnceLock<Option<Case>>; DISTORTIONS.len()]; SEEDS as usize],
}

impl Judgement {
    /// By a layer that executes nothing.
    pub fn is_refused(&self) -> bool {
        let tests = [Layer::Proof(ProofLayer::SecondOpinion), Layer::Emulator, Layer::Reference];
        self.layers.iter().any(|layer| !tests.contains(layer))
    }

    /// The proof passed it, and a test did not.
    pub fn is_missed(&self) -> bool {
        !self.is_refused() && !self.layers.is_empty()
    }

    pub fn caught(&mut self, layer: Layer, remark: impl ToString) {
        self.layers.insert(layer);
        self.remarks.push(remark.to_string());
    }
}

impl Subject {
    pub fn all(graph: Arc<Graph>, arch: Arch, samples: usize) -> Vec<Subject> {
        let settings = Settings::new(small_target(arch));
        let (winner, samples) = instances(&graph, &settings, samples, |_| true);
        let subject = |recipe: Recipe| {
            let plan = generate(&recipe, &settings.target).ok().filter(|plan| effort(plan) <= MOST_EFFORT)?;
            let (fault, cases) = Default::default();
            Some(Subject { graph: graph.clone(), settings: settings.clone(), recipe, plan, fault, cases })
        };
        let plain = Recipe::plain(&superopt_ir::normalise(&superopt_graph::lower(&graph, settings.numerics)));
        samples
            .into_iter()
            .chain([winner.recipe])
            .chain((arch == Arch::Sm80).then_some(plain))
            .filter_map(subject)
            .collect()
    }

    pub fn name(&self) -> String {
        format!("{} on {} ({})", self.graph.name, self.plan.arch, describe(&self.recipe).join("; "))
    }

    /// A layer that rejected the plan as it is would seem to catch every fault.
    pub fn check_unchanged(&self) -> Result<(), String> {
        let fault = self.fault.get_or_init(|| {
            let mut judgement = Judgement::default();
            self.judge_recipe(&self.recipe, &mut judgement);
            let is_wrong = || self.case(0, 0).is_none().then(|| "its result is wrong".into());
            judgement.remarks.pop().or_else(|| self.gap(&self.recipe, &self.plan)).or_else(is_wrong)
        });
        fault.as_ref().map_or(Ok(()), |fault| Err(format!("{} fails with no fault planted: {fault}", self.name())))
    }

    fn case(&self, seed: u64, distortion: usize) -> Option<&Case> {
        let make = || {
            let (mut case, (factor, shift)) = (Case::sampled(Graph::clone(&self.graph), seed), DISTORTIONS[distortion]);
            for (array, input) in case.inputs.iter_mut().zip(self.graph.inputs()) {
                if array.dtype.kind() == Kind::Real && !input.constant {
                    let values = array.values().map(|value| Scalar::real(value.to_f64() * factor + shift));
                    *array = Array::from_values(array.shape.clone(), array.dtype, values);
                }
            }
            objection(&self.plan, &[], &case).is_none().then_some(case)
        };
        self.cases[seed as usize][distortion].get_or_init(make).as_ref()
    }

    fn objection_with_seed(&self, plan: &Plan, seed: u64) -> Option<(Layer, String)> {
        (0..DISTORTIONS.len()).find_map(|distortion| objection(plan, &[], self.case(seed, distortion)?))
    }

    /// The proof stops at its first layer that fails, so the second opinion is asked apart from it.
    pub fn judge_recipe(&self, recipe: &Recipe, judgement: &mut Judgement) {
        let Settings { numerics, rules, target, .. } = &self.settings;
        let input = &superopt_ir::normalise(&superopt_graph::lower(&self.graph, *numerics));
        if let Err(error) =
            Proof::of_recipe(superopt_verify::Subject { input, numerics: *numerics, rules, recipe, target })
        {
            judgement.caught(Layer::Proof(error.layer), error);
        }
        if let Ok(Err(doubt)) = survive(|| second_opinion(input, recipe, &[])) {
            judgement.caught(Layer::Proof(ProofLayer::SecondOpinion), doubt);
        }
    }

    /// The data flow is asked apart first, since the proof does not say which of its claims fails.
    pub fn judge(&self, recipe: &Recipe, plan: &Plan, judgement: &mut Judgement) {
        match data_flow(plan) {
            Verdict::Refuted(finding) if finding.claim == Claim::Plan => {
                return judgement.caught(Layer::Validity, finding);
            }
            Verdict::Refuted(finding) | Verdict::Unknown(finding) => {
                judgement.caught(Layer::DataFlow(finding.claim), finding)
            }
            // The later layers rely on the earlier ones.
            Verdict::Proved if judgement.is_refused() => {}
            Verdict::Proved => self
                .gap(recipe, plan)
                .into_iter()
                .for_each(|gap| judgement.caught(Layer::Proof(ProofLayer::Arithmetic), gap)),
        }
        let seeds = if judgement.is_refused() { 1 } else { SEEDS };
        if let Some((layer, remark)) = (0..seeds).find_map(|seed| self.objection_with_seed(plan, seed)) {
            judgement.caught(layer, remark);
        }
    }

    fn gap(&self, recipe: &Recipe, plan: &Plan) -> Option<String> {
        let proof = prove_kernels(Proof::default(), recipe, &self.settings.target, plan);
        proof.map_or_else(|fault| Some(fault.to_string()), |proof| proof.not_proved.into_iter().next())
    }
}

pub fn objection(plan: &Plan, dims: &[u64], case: &Case) -> Option<(Layer, String)> {
    match superopt_emulator::run_at(plan, dims, &case.inputs) {
        Ok(outputs) => case.check(&outputs).err().map(|error| (Layer::Reference, error)),
        Err(fault) => Some((Layer::Emulator, format!("emulator: {:?}: {}", fault.kind, fault.cause))),
    }
}
