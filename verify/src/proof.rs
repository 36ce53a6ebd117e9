//! The proof that a recipe's kernels compute a program, layer by layer. Nothing in the recipe is trusted.

use crate::deadline::{Deadline, OUT_OF_TIME};
use crate::error::{Error, Layer};
use crate::flow::{self, Verdict};
use crate::lemmas::Lemma;
use crate::obligation::{Answer, Obligation};
use crate::opinion::second_opinion_before;
use crate::recipe::{check_cuts, check_form, check_schedule, pass_obligations};
use crate::rules::prove_as_applied;
use crate::wrap::{self, Served};
use crate::{arithmetic, replay, rule_obligations};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use superopt_graph::Graph;
use superopt_ir::Numerics;
use superopt_ir::launch::Plan;
use superopt_ir::law::Law;
use superopt_ir::program::Program;
use superopt_ir::recipe::{Recipe, Witness};
use superopt_ir::rule::Rule;
use superopt_ir::target::Target;

/// What is claimed: the recipe computes `input`, a normalised program, within what `numerics` allows.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub input: &'a Program,
    pub numerics: Numerics,
    pub rules: &'a [Rule],
    pub recipe: &'a Recipe,
    pub target: &'a Target,
}

/// What a recipe generates, with a witness for each of its instances.
#[derive(Clone, Copy)]
pub struct Kernels<'a> {
    pub plan: &'a Plan,
    pub witnesses: &'a [Witness],
}

/// The layers of which nothing was found wrong. Each entry starts with its layer's name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Proof {
    pub proved: Vec<String>,
    /// What a test confirmed, beside the proof.
    pub passed: Vec<String>,
    pub not_proved: Vec<String>,
    /// Why the arithmetic was left open, if not for the deadline. The code may equal its terms all the same.
    #[serde(skip)]
    pub objection: Option<String>,
    /// The rules that it relies on, as lines of a rule file.
    pub rules: Vec<String>,
    /// For the caller to fill in.
    pub seconds: f64,
    /// Everything that Z3 was asked.
    #[serde(skip)]
    pub obligations: Vec<Obligation>,
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl Proof {
    /// Every layer but those of the kernels. Only a recipe that passes is fit to be emitted.
    pub fn of_recipe(subject: Subject) -> Result<Proof, Error> {
        Proof::of_recipe_before(subject, Deadline::NEVER)
    }

    /// Adds the data flow and the arithmetic to the proof of this recipe.
    pub fn with_kernels(self, recipe: &Recipe, kernels: Kernels) -> Result<Proof, Error> {
        self.with_kernels_before(recipe, kernels, Deadline::NEVER)
    }

    /// Every layer. Those that the deadline cuts off are listed as not proved.
    pub fn before(deadline: Deadline, subject: Subject, kernels: Kernels) -> Result<Proof, Error> {
        Proof::of_recipe_before(subject, deadline)?.with_kernels_before(subject.recipe, kernels, deadline)
    }

    fn of_recipe_before(subject: Subject, deadline: Deadline) -> Result<Proof, Error> {
        let mut proof = Proof::default();
        let rules = proof.add_rules(subject)?;
        proof.add_derivation(subject, &rules)?;
        proof.add_cuts(subject.recipe, deadline)?;
        proof.add_schedules(subject, deadline)?;
        let opinion = second_opinion_before(subject.input, subject.recipe, &rules, deadline);
        let list = if opinion.is_ok() { &mut proof.passed } else { &mut proof.not_proved };
        list.push(format!("{}: {}", Layer::SecondOpinion, opinion.unwrap_or_else(|doubt| doubt)));
        Ok(proof)
    }

    fn with_kernels_before(mut self, recipe: &Recipe, kernels: Kernels, deadline: Deadline) -> Result<Proof, Error> {
        let (Kernels { plan, witnesses }, all) = (kernels, counted(kernels.plan.launches.len(), "kernel"));
        let arrivals = match flow::prove(plan, deadline, &mut self.obligations) {
            Ok(arrivals) => arrivals,
            Err(Verdict::Refuted(finding)) => return Err(Layer::DataFlow.error(finding)),
            Err(verdict) => {
                let cause = if let Verdict::Unknown(finding) = verdict { finding.to_string() } else { String::new() };
                self.not_proved.push(format!("{}: {cause}", Layer::DataFlow));
                let cause = if deadline.has_passed() { OUT_OF_TIME } else { "it rests on the data flow" };
                self.not_proved.push(format!("{}: {cause}", Layer::Arithmetic));
                return Ok(self);
            }
        };
        self.record(Layer::DataFlow, format!("bounds, single writers, barriers and index tags of {all}"));
        match arithmetic::prove((recipe, witnesses), (plan, &arrivals), deadline) {
            Ok(mut asked) => {
                asked.extend(
                    witnesses.iter().enumerate().flat_map(|(number, own)| pass_obligations(&own.fusion, number)),
                );
                let mut seen = FxHashSet::from_iter(self.obligations.iter().map(|own| own.script.clone()));
                asked.retain(|own| seen.insert(own.script.clone()));
                self.discharge(Layer::Arithmetic, asked, false, deadline)?;
            }
            Err(cause) => {
                let gap = format!("{}: {cause}", Layer::Arithmetic);
                self.objection = (!deadline.has_passed()).then(|| gap.clone());
                self.not_proved.push(gap);
            }
        }
        self.record(Layer::Arithmetic, format!("the statements of {all} compute the terms"));
        Ok(self)
    }

    /// For a graph with updates in place or run-time sizes, once this is the proof of all its parts.
    pub fn add_wrapping(&mut self, graph: &Graph, boxes: &[Served], plan: &Plan) {
        match wrap::check(graph, boxes, plan) {
            Ok(()) => {
                self.record(Layer::Wrapping, "the launches run the proved kernels on the caller's tensors".into())
            }
            Err(cause) => self.not_proved.push(format!("{}: {cause}", Layer::Wrapping)),
        }
    }

    /// Adds the proof of another part of one program.
    pub fn absorb(&mut self, other: Proof) {
        let lists = [&mut self.proved, &mut self.passed, &mut self.not_proved, &mut self.rules];
        for (own, more) in lists.into_iter().zip([other.proved, other.passed, other.not_proved, other.rules]) {
            own.extend(Vec::from_iter(more.into_iter().filter(|entry| !own.contains(entry))));
        }
        let layer = |entry: &String| entry.split(':').next().map(str::to_owned);
        self.proved.retain(|claim| self.not_proved.iter().all(|gap| layer(gap) != layer(claim)));
        self.seconds += other.seconds;
        self.obligations.extend(other.obligations);
    }

    /// Lists a layer as proved, unless a part of it is not.
    fn record(&mut self, layer: Layer, claim: String) {
        if !self.not_proved.iter().any(|entry| entry.starts_with(&format!("{layer}: "))) {
            self.proved.push(format!("{layer}: {claim}"));
        }
    }

    fn cut_off(&mut self, layer: Layer) -> Result<(), Error> {
        self.not_proved.push(format!("{layer}: {OUT_OF_TIME}"));
        Ok(())
    }

    /// Gives the rules that the derivation uses.
    fn add_rules(&mut self, subject: Subject) -> Result<Vec<Rule>, Error> {
        let used: Vec<Rule> = subject.recipe.derivation.uses(subject.rules).cloned().collect();
        for (rule, answer) in used.iter().zip(used.par_iter().map(prove_as_applied).collect::<Vec<_>>()) {
            let name = &rule.name;
            match answer {
                _ if !rule.tier.is_allowed(subject.numerics) => {
                    return Err(
                        Layer::Rules.error(format!("{name:?} is {}, which these numerics forbid", rule.tier.name()))
                    );
                }
                Answer::Refuted(values) => return Err(Layer::Rules.error(format!("{name:?} is false: {values}"))),
                Answer::Unknown => self.not_proved.push(format!("{}: Z3 did not decide {name:?}", Layer::Rules)),
                Answer::Proved => {}
            }
            self.rules.push(rule.text.clone());
            self.obligations.extend(rule_obligations(rule));
        }
        let mut names: Vec<&str> = used.iter().map(|rule| rule.name.as_str()).collect();
        if subject.recipe.derivation.uses_laws() {
            if subject.numerics == Numerics::Strict && subject.recipe.derivation.laws().any(Law::moves_roundings) {
                return Err(Layer::Rules.error("the laws of index algebra move roundings, which these numerics forbid"));
            }
            self.discharge(Layer::Rules, Lemma::Algebra.obligations(), true, Deadline::NEVER)?;
            names.push("the laws of index algebra");
        }
        self.record(Layer::Rules, if names.is_empty() { "none is used".into() } else { names.join(", ") });
        Ok(used)
    }

    fn add_derivation(&mut self, Subject { input, recipe, .. }: Subject, rules: &[Rule]) -> Result<(), Error> {
        check_form(&recipe.program.terms, &recipe.program.tensors).map_err(|fault| Layer::Derivation.error(fault))?;
        replay(input, &recipe.program, &recipe.derivation, rules)?;
        let steps = recipe.derivation.chains.iter().map(|chain| chain.steps.len()).sum();
        self.record(Layer::Derivation, format!("the variant follows from the graph in {}", counted(steps, "step")));
        Ok(())
    }

    fn add_cuts(&mut self, recipe: &Recipe, deadline: Deadline) -> Result<(), Error> {
        let obligations = check_cuts(recipe, deadline).map_err(|fault| Layer::Cuts.error(fault))?;
        let Some(obligations) = obligations else { return self.cut_off(Layer::Cuts) };
        self.discharge(Layer::Cuts, obligations, true, deadline)?;
        let claim = match &recipe.cuts {
            Some(cuts) => format!("the variant's definitions equal the stores of {}", counted(cuts.len(), "fusion")),
            None => "each definition is a kernel as it stands".into(),
        };
        self.record(Layer::Cuts, claim);
        Ok(())
    }

    fn add_schedules(&mut self, Subject { recipe, target, .. }: Subject, deadline: Deadline) -> Result<(), Error> {
        let mut lemmas = BTreeSet::from([Lemma::Cover, Lemma::Merge]);
        let mut premises = Vec::new();
        for (number, instance) in recipe.instances.iter().enumerate() {
            if deadline.has_passed() {
                return self.cut_off(Layer::Schedule);
            }
            let relied_on = check_schedule(instance, target);
            lemmas.extend(relied_on.map_err(|fault| Layer::Schedule.error(format!("instance {number}: {fault}")))?);
            premises.extend(pass_obligations(&instance.fusion, number));
        }
        self.discharge(Layer::Schedule, lemmas.iter().flat_map(|lemma| lemma.obligations()).collect(), true, deadline)?;
        self.discharge(Layer::Schedule, premises, false, deadline)?;
        let names: Vec<String> = lemmas.into_iter().map(Lemma::name).collect();
        self.record(Layer::Schedule, format!("the mappings meet the premises of the lemmas {}", names.join(", ")));
        Ok(())
    }

    /// Unless the obligations are `exact`, they leave facts out, and a model of one refutes nothing.
    fn discharge(
        &mut self,
        layer: Layer,
        obligations: Vec<Obligation>,
        exact: bool,
        deadline: Deadline,
    ) -> Result<(), Error> {
        let answers: Vec<Answer> = obligations.par_iter().map(|own| own.prove_before(deadline)).collect();
        for (Obligation { name, .. }, answer) in obligations.iter().zip(answers) {
            match answer {
                Answer::Proved => {}
                Answer::Refuted(values) if exact => return Err(layer.error(format!("{name}: false for {values}"))),
                _ if deadline.has_passed() => return self.cut_off(layer),
                _ => self.not_proved.push(format!("{layer}: Z3 did not prove {name}")),
            }
        }
        self.obligations.extend(obligations);
        Ok(())
    }
}
