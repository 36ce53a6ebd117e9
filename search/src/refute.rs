//! Proves that a family has no sizes, as cheaply as it can, and remembers why for the fusion's other families.

use rayon::prelude::*;
use superopt_ir::family::Family;
use superopt_ir::formula::{Constraint, Formula, Symbol};
use superopt_verify::{Feasibility, feasible_within};

/// A family in which no random point fits is seldom worth a long search, and a large graph has thousands.
const MOST_BOXES: usize = 1_500;

/// What a sound removal rests on, from the cheapest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    /// The bound of a fusion in its best plan, before it has any family.
    Plan,
    /// The bound of a family of which only the engine is chosen.
    Engine,
    /// One constraint fails on the intervals of all symbols.
    Intervals,
    /// The constraints include those that refuted another family.
    Core,
    /// Z3 shows that boxes, each of which breaks a constraint, cover all values.
    Solver,
}

/// Sets of constraints that cannot hold together, each with the symbols that it is over, and its reason.
#[derive(Default)]
pub struct Cores(Vec<(Vec<Constraint>, Vec<Symbol>, String)>);

pub enum Answer {
    Fits(Vec<u64>),
    Refuted(String, Ground),
    Unknown,
}

impl Ground {
    pub const ALL: [Ground; 5] = [Self::Plan, Self::Engine, Self::Intervals, Self::Core, Self::Solver];

    pub fn name(self) -> &'static str {
        ["plan", "engine", "intervals", "core", "solver"][self as usize]
    }
}

/// Whether two formulas are the same, where each symbol of the second takes only values that its namesake does.
fn is_special_case(general: (&Formula, &[Symbol]), special: (&Formula, &[Symbol])) -> bool {
    match (general.0, special.0) {
        (Formula::Const(a), Formula::Const(b)) => a == b,
        (Formula::Symbol(a), Formula::Symbol(b)) => {
            let (a, b) = (&general.1[*a], &special.1[*b]);
            a.name == b.name && b.values.iter().all(|value| a.values.contains(value))
        }
        (Formula::Binary(operator, a), Formula::Binary(other, b)) => {
            operator == other
                && [(&a.0, &b.0), (&a.1, &b.1)].iter().all(|(a, b)| is_special_case((a, general.1), (b, special.1)))
        }
        _ => false,
    }
}

impl Cores {
    /// As if each were decided after the one before, so the answers do not depend on the number of threads.
    pub fn decide(families: &[&Family]) -> Vec<Answer> {
        let (mut cores, mut answers) = (Cores::default(), Vec::new());
        for batch in families.chunks(rayon::current_num_threads()) {
            let solve = |family: &&Family| match cores.refuting(family) {
                Some(_) => Feasibility::Unknown,
                None => feasible_within(&family.symbols, &family.constraints, MOST_BOXES),
            };
            let solved: Vec<Feasibility> = batch.par_iter().map(solve).collect();
            answers.extend(batch.iter().zip(solved).map(|(family, solved)| cores.learn(family, solved)));
        }
        answers
    }

    fn refuting(&self, Family { symbols, constraints, .. }: &Family) -> Option<&String> {
        let has = |known: &Constraint, over: &[Symbol]| {
            let is_alike = |a: &Formula, b: &Formula| is_special_case((a, over), (b, symbols));
            constraints.iter().any(|own| is_alike(&known.need, &own.need) && is_alike(&known.limit, &own.limit))
        };
        self.0.iter().find(|(core, over, _)| core.iter().all(|known| has(known, over))).map(|(.., reason)| reason)
    }

    fn learn(&mut self, family @ Family { symbols, constraints, .. }: &Family, solved: Feasibility) -> Answer {
        if let Some(reason) = self.refuting(family) {
            return Answer::Refuted(reason.clone(), Ground::Core);
        }
        match solved {
            Feasibility::Feasible(values) => Answer::Fits(values),
            Feasibility::Infeasible { reason, core } if core.is_empty() => Answer::Refuted(reason, Ground::Intervals),
            Feasibility::Infeasible { reason, core } => {
                self.0.push((
                    core.iter().map(|&at| constraints[at].clone()).collect(),
                    symbols.clone(),
                    reason.clone(),
                ));
                Answer::Refuted(reason, Ground::Solver)
            }
            Feasibility::Unknown => Answer::Unknown,
        }
    }
}
