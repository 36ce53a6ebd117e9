//! The mutation suite: plants faults in rules, derivations, families and thread programs, and counts which layers catch them.
//! One that changes a result must be refused by the proof alone.

mod arithmetic;
mod derivations;
mod families;
mod judge;
mod rules;
mod threads;
mod wrapping;

use crate::Outcome;
use crate::instances::{ARCHES, survive};
use fastrand::Rng;
use judge::{Judgement, Layer, Subject};
use rayon::prelude::*;
use std::path::PathBuf;
use std::sync::Arc;
use superopt_codegen::generate::generate;
use superopt_ir::launch::Plan;
use superopt_ir::recipe::Recipe;
use superopt_ir::rule::Rule;
use superopt_ir::thread::{Kernel, Stmt};
use superopt_ir::thread_walk::statements;
use superopt_verify::{Answer, Claim, Layer as ProofLayer, prove_rule};
use wrapping::Joined;

const COLUMNS: [(&str, Layer); 15] = [
    ("rules", Layer::Proof(ProofLayer::Rules)),
    ("replay", Layer::Proof(ProofLayer::Derivation)),
    ("cuts", Layer::Proof(ProofLayer::Cuts)),
    ("schedule", Layer::Proof(ProofLayer::Schedule)),
    ("field", Layer::Proof(ProofLayer::SecondOpinion)),
    ("validity", Layer::Validity),
    ("bounds", Layer::DataFlow(Claim::Bounds)),
    ("writers", Layer::DataFlow(Claim::Writers)),
    ("order", Layer::DataFlow(Claim::Order)),
    ("pending", Layer::DataFlow(Claim::Pending)),
    ("tags", Layer::DataFlow(Claim::Tags)),
    ("arithmetic", Layer::Proof(ProofLayer::Arithmetic)),
    ("wrapping", Layer::Proof(ProofLayer::Wrapping)),
    ("emulator", Layer::Emulator),
    ("reference", Layer::Reference),
];

#[derive(clap::Args)]
pub struct Options {
    /// Graphs small enough to emulate, whose instances get the faults
    #[arg(required = true)]
    graphs: Vec<PathBuf>,
    /// The most faults of each kind
    #[arg(long, default_value_t = 12)]
    each: usize,
    /// Random instances of each graph on each target, besides the cost model's winner
    #[arg(long, default_value_t = 8)]
    samples: usize,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Describe every fault, and what each layer said of it
    #[arg(long, short)]
    verbose: bool,
}

enum Mutant<'s> {
    Rule(Rule),
    Family(&'s Subject, Recipe),
    /// With the launch and the statement that differ.
    Thread(&'s Subject, Plan, (usize, usize)),
    Joined(&'s Joined, Plan),
}

/// The level that the faults are planted at, their kind, and what became of each.
type Row = (&'static str, &'static str, Vec<Judgement>);

impl Mutant<'_> {
    fn judge(&self) -> Result<Judgement, String> {
        let mut judgement = Judgement::default();
        match self {
            Self::Rule(rule) => {
                judgement.remarks.push(format!("{}: {:?} if {:?}", rule.name, rule.to, rule.conditions));
                match prove_rule(rule) {
                    Answer::Proved => {}
                    refusal => judgement.caught(Layer::Proof(ProofLayer::Rules), format!("{refusal:?}")),
                }
            }
            Self::Family(subject, recipe) => {
                subject.check_unchanged()?;
                judgement.remarks.push(subject.name());
                subject.judge_recipe(recipe, &mut judgement);
                match survive(|| generate(recipe, &subject.settings.target).map_err(|error| error.to_string()))
                    .flatten()
                {
                    Ok(plan) => subject.judge(recipe, &plan, &mut judgement),
                    Err(refusal) => judgement.caught(Layer::Validity, refusal),
                }
            }
            Self::Thread(subject, plan, (launch, statement)) => {
                subject.check_unchanged()?;
                let was = statements(&subject.plan.launches[*launch].kernel.body).nth(*statement);
                let was: String = format!("{was:?}").chars().take(200).collect();
                judgement.remarks.push(format!("{}, launch {launch}, statement {statement}: {was}", subject.name()));
                subject.judge(&subject.recipe, plan, &mut judgement);
            }
            Self::Joined(joined, plan) => joined.judge(plan, &mut judgement)?,
        }
        Ok(judgement)
    }
}

fn in_derivation<'s>(subject: &'s Subject, change: derivations::Change, rng: &mut Rng) -> Option<Mutant<'s>> {
    let mut recipe = subject.recipe.clone();
    change(&mut recipe, rng).map(|()| Mutant::Family(subject, recipe))
}

fn in_family<'s>(subject: &'s Subject, change: families::Change, rng: &mut Rng) -> Option<Mutant<'s>> {
    let mut recipe = subject.recipe.clone();
    change(rng.choice(&mut recipe.instances)?, rng)?;
    Some(Mutant::Family(subject, recipe))
}

/// The plan with one statement changed, and the numbers of its launch and of the statement.
fn with_changed_statement(
    plan: &Plan,
    rng: &mut Rng,
    change: impl Fn(&Kernel, &Stmt) -> Option<Stmt>,
) -> Option<(Plan, (usize, usize))> {
    let mut sites = Vec::new();
    for (launch, own) in plan.launches.iter().enumerate() {
        let changed = statements(&own.kernel.body).map(|stmt| change(&own.kernel, stmt)).enumerate();
        sites.extend(changed.filter_map(|(statement, new)| Some((launch, statement, new?))));
    }
    let (launch, statement, new) = rng.choice(sites)?;
    let (mut plan, mut numbers) = (plan.clone(), 0..);
    Arc::make_mut(&mut plan.launches[launch].kernel).change_statements(|stmt| {
        if numbers.next() == Some(statement) {
            *stmt = new.clone();
        }
    });
    Some((plan, (launch, statement)))
}

fn in_threads<'s>(subject: &'s Subject, change: threads::Change, rng: &mut Rng) -> Option<Mutant<'s>> {
    with_changed_statement(&subject.plan, rng, change).map(|(plan, place)| Mutant::Thread(subject, plan, place))
}

/// Up to `count` faults, each in another subject.
fn plant<'s, S>(
    subjects: &'s [S],
    count: usize,
    rng: &mut Rng,
    mutate: impl Fn(&'s S, &mut Rng) -> Option<Mutant<'s>>,
) -> Vec<Mutant<'s>> {
    let mut order: Vec<&S> = subjects.iter().collect();
    rng.shuffle(&mut order);
    order.into_iter().filter_map(|subject| mutate(subject, rng)).take(count).collect()
}

fn rows(options: &Options) -> Result<Vec<Row>, Box<dyn std::error::Error>> {
    let graphs =
        options.graphs.iter().map(|path| superopt_graph::load(path).map(Arc::new)).collect::<Result<Vec<_>, _>>()?;
    let pairs = graphs.iter().flat_map(|graph| ARCHES.map(|arch| (graph.clone(), arch)));
    let (pairs, wrapped): (Vec<_>, Vec<_>) =
        pairs.partition(|(graph, _)| graph.dims().is_empty() && graph.in_place().is_empty());
    let joined: Vec<Joined> =
        wrapped.into_par_iter().flat_map(|(graph, arch)| Joined::all(graph, arch, options.samples)).collect();
    let subjects: Vec<Subject> =
        pairs.into_par_iter().flat_map(|(graph, arch)| Subject::all(graph, arch, options.samples)).collect();
    let (rng, mut planted) = (&mut Rng::with_seed(options.seed), Vec::new());
    for (kind, change) in rules::KINDS {
        let mut all: Vec<Rule> = superopt_rewrite::builtin_rules().iter().flat_map(change).collect();
        rng.shuffle(&mut all);
        planted.push(("rule", kind, all.into_iter().take(options.each).map(Mutant::Rule).collect()));
    }
    for (kind, change) in derivations::KINDS {
        planted.push((
            "derivation",
            kind,
            plant(&subjects, options.each, rng, |subject, rng| in_derivation(subject, change, rng)),
        ));
    }
    for (kind, change) in families::KINDS {
        planted.push((
            "family",
            kind,
            plant(&subjects, options.each, rng, |subject, rng| in_family(subject, change, rng)),
        ));
    }
    let of_threads = threads::KINDS.map(|own| ("thread", own)).into_iter();
    for (level, (kind, change)) in of_threads.chain(arithmetic::KINDS.map(|own| ("arithmetic", own))) {
        planted.push((
            level,
            kind,
            plant(&subjects, options.each, rng, |subject, rng| in_threads(subject, change, rng)),
        ));
    }
    for (kind, change) in wrapping::KINDS {
        let mutants = plant(&joined, options.each, rng, |own, rng| Some(Mutant::Joined(own, change(own, rng)?)));
        planted.push(("wrapping", kind, mutants));
    }
    // Not nested in rayon's pool, where a task could come to wait for inputs that its own thread is preparing.
    let judged = planted.into_iter().map(|(level, kind, mutants): (_, _, Vec<Mutant>)| {
        eprintln!("{kind}: {} faults", mutants.len());
        Ok((level, kind, mutants.iter().map(Mutant::judge).collect::<Result<_, String>>()?))
    });
    judged.collect()
}

fn table(rows: &[Row]) -> String {
    let line = |name: String, judgements: &[&Judgement]| {
        let count = |holds: &dyn Fn(&Judgement) -> bool| judgements.iter().filter(|own| holds(own)).count();
        let by_layer = COLUMNS.map(|(_, layer)| count(&|own| own.layers.contains(&layer)));
        let by_layer = by_layer.map(|count| if count == 0 { String::new() } else { count.to_string() }).join(" | ");
        let (refused, missed) = (count(&Judgement::is_refused), count(&Judgement::is_missed));
        let harmless = judgements.len() - refused - missed;
        format!("| {name} | {} | {by_layer} | {refused} | {harmless} | {missed} |\n", judgements.len())
    };
    let names = COLUMNS.map(|(name, _)| name).join(" | ");
    let mut text = format!("| in | fault | planted | {names} | refused | harmless | missed |\n|---|---|");
    text += &("--:|".repeat(COLUMNS.len() + 4) + "\n");
    text.extend(rows.iter().map(|(level, kind, all)| line(format!("{level} | {kind}"), &Vec::from_iter(all))));
    let kinds = rows.iter().filter(|(.., all)| !all.is_empty()).count();
    text + &line(format!("all | {kinds} kinds"), &Vec::from_iter(rows.iter().flat_map(|(.., all)| all)))
}

pub fn run(options: &Options) -> Outcome {
    // The emitter refuses some faulty families by panicking, which is counted and is no news.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if panic.location().is_none_or(|place| !place.file().starts_with("codegen/src/emit")) {
            report(panic);
        }
    }));
    let rows = rows(options)?;
    for (_, kind, judgements) in &rows {
        for judgement in judgements.iter().filter(|judgement| options.verbose || judgement.is_missed()) {
            let fate = if judgement.is_missed() { "missed".into() } else { format!("{:?}", judgement.layers) };
            eprintln!("{kind}: {fate}\n  {}", judgement.remarks.join("\n  "));
        }
    }
    print!("{}", table(&rows));
    Ok(rows.iter().flat_map(|(.., all)| all).all(|judgement| !judgement.is_missed()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_fault_is_missed() {
        let folder = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
        let graph = |name| folder.join(format!("../search/tests/graphs/{name}.json"));
        let mut graphs = Vec::from(["causal_ragged", "gated_pair", "odd_rows"].map(graph));
        graphs.extend(["halos", "updates"].map(|name| folder.join(format!("src/mutate/graphs/{name}.json"))));
        let rows = rows(&Options { graphs, each: 2, samples: 6, seed: 0, verbose: false }).unwrap();
        for (_, kind, judgements) in &rows {
            for judgement @ Judgement { layers, remarks } in judgements {
                assert!(!judgement.is_missed(), "{kind}: {remarks:?}");
                assert!(*kind != "wrong tap" || layers.contains(&Layer::DataFlow(Claim::Tags)), "{remarks:?}");
            }
        }
        assert!(rows.iter().any(|(_, kind, all)| *kind == "wrong tap" && !all.is_empty()));
        let has_caught = |layer| rows.iter().flat_map(|(.., all)| all).any(|own| own.layers.contains(&layer));
        let idle: Vec<&str> = COLUMNS.iter().filter(|(_, layer)| !has_caught(*layer)).map(|(name, _)| *name).collect();
        assert!(idle.is_empty(), "{idle:?}");
    }
}
