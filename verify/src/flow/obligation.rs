//! Claims about indices under the conditions that guard a statement, decided by intervals or else by Z3.

use super::verdict::{Checked, refuted, unknown};
use crate::deadline::{Deadline, OUT_OF_TIME};
use crate::solver::{isolated, limited};
use std::collections::BTreeMap;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::thread::Stmt;
use z3::SatResult;
use z3::ast::{Bool, Int};

const MOST_Z3_STEPS: u32 = 3_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Condition {
    AtLeastZero(Index),
    All(Vec<Condition>),
    Not(Box<Condition>),
    /// It depends on data.
    Open,
}

/// What an axis of the proof stands for. Its name is its position among the symbols.
pub(super) struct Symbol {
    /// How a counterexample calls it, and its value when the axis is 0.
    pub label: Option<(String, i64)>,
    pub definition: Condition,
}

pub(super) struct Obligation<'k> {
    pub stmt: &'k Stmt,
    pub facts: Vec<Condition>,
    pub goal: Condition,
    /// A counterexample says the value of this index, and then `complaint`.
    pub subject: (&'static str, Index),
    pub complaint: String,
}

impl Condition {
    pub const TRUE: Condition = Condition::All(Vec::new());

    pub fn at_most(a: &Index, b: &Index) -> Condition {
        Condition::AtLeastZero(b.clone() - a.clone())
    }

    pub fn between(index: &Index, low: i64, high: i64) -> Condition {
        Condition::All(vec![Self::at_most(&low.into(), index), Self::at_most(index, &high.into())])
    }

    pub fn equal(a: &Index, b: &Index) -> Condition {
        Self::between(&(a.clone() - b.clone()), 0, 0)
    }

    pub fn not(self) -> Condition {
        match self {
            Self::AtLeastZero(index) => Self::AtLeastZero(-index - 1),
            Self::Not(inner) => *inner,
            other => Self::Not(other.into()),
        }
    }

    pub fn or(self, other: Condition) -> Condition {
        Condition::All(vec![self.not(), other.not()]).not()
    }

    pub fn as_constant(&self) -> Option<bool> {
        if let Self::AtLeastZero(index) = self { index.as_constant().map(|value| value >= 0) } else { None }
    }

    pub fn indices(&self) -> Vec<&Index> {
        match self {
            Self::AtLeastZero(index) => vec![index],
            Self::All(parts) => parts.iter().flat_map(Self::indices).collect(),
            Self::Not(inner) => inner.indices(),
            Self::Open => Vec::new(),
        }
    }

    /// Indices that the condition makes at least 0.
    pub fn consequences(&self) -> Vec<&Index> {
        match self {
            Self::AtLeastZero(index) => vec![index],
            Self::All(parts) => parts.iter().flat_map(Self::consequences).collect(),
            _ => Vec::new(),
        }
    }

    pub fn follows_by_intervals(&self, facts: &[Condition]) -> bool {
        match self {
            Self::AtLeastZero(index) => index.range().0 >= 0 || is_sum_of_facts(index, facts),
            Self::All(parts) => parts.iter().all(|part| part.follows_by_intervals(facts)),
            _ => false,
        }
    }
}

/// Whether taking multiples of facts away from the index, best first, leaves something that is plainly at least 0.
fn is_sum_of_facts(index: &Index, facts: &[Condition]) -> bool {
    let facts: Vec<&Index> = facts.iter().flat_map(Condition::consequences).collect();
    let mut rest = index.clone();
    for _ in 0..facts.len() {
        let without = |fact: &&Index| {
            let ratio = |(atom, own): &(Atom, i64)| Some(rest.parts().iter().find(|(a, _)| a == atom)?.1 / own);
            let multiple = fact.parts().iter().filter_map(ratio).filter(|&ratio| ratio > 0).min()?;
            let scaled = super::affine::scaled(fact, multiple)?;
            Some(rest.clone() - scaled)
        };
        match facts.iter().filter_map(without).max_by_key(|rest| rest.range().0) {
            Some(better) if better.range().0 >= 0 => return true,
            Some(better) if better.range().0 > rest.range().0 => rest = better,
            _ => break,
        }
    }
    false
}

/// One query, with a variable for each axis that it has met.
struct Query<'a> {
    symbols: &'a [Symbol],
    solver: z3::Solver,
    variables: BTreeMap<Axis, Int>,
    depends_on_data: bool,
}

impl Query<'_> {
    fn axis(&mut self, axis: Axis) -> Int {
        if let Some(known) = self.variables.get(&axis) {
            return known.clone();
        }
        let variable = Int::fresh_const("axis");
        self.variables.insert(axis, variable.clone());
        self.solver.assert(variable.ge(0) & variable.lt(Int::from_u64(axis.extent)));
        let definition = self.condition(&self.symbols[axis.name as usize].definition);
        self.solver.assert(definition);
        variable
    }

    fn index(&mut self, index: &Index) -> Int {
        index.parts().iter().fold(Int::from_i64(index.constant()), |sum, (atom, coefficient)| {
            let atom = match atom {
                Atom::Axis(axis) => self.axis(*axis),
                Atom::Div(inner, by) => self.index(inner).div(Int::from_i64(*by)),
                Atom::Mod(inner, by) => self.index(inner).modulo(Int::from_i64(*by)),
                Atom::Data(..) => unreachable!("thread programs hold no terms"),
            };
            sum + atom * Int::from_i64(*coefficient)
        })
    }

    fn condition(&mut self, condition: &Condition) -> Bool {
        match condition {
            Condition::AtLeastZero(index) => self.index(index).ge(0),
            // Z3 prints an empty `and` in a way that other solvers refuse.
            Condition::All(parts) if parts.is_empty() => Bool::from_bool(true),
            Condition::All(parts) => Bool::and(&parts.iter().map(|part| self.condition(part)).collect::<Vec<_>>()),
            Condition::Not(inner) => self.condition(inner).not(),
            Condition::Open => {
                self.depends_on_data = true;
                Bool::fresh_const("data")
            }
        }
    }
}

impl<'k> Obligation<'k> {
    fn decide(
        &self,
        symbols: &[Symbol],
        always_named: [Axis; 2],
        deadline: Deadline,
        asked: &mut Vec<crate::Obligation>,
    ) -> Checked<'k> {
        if deadline.has_passed() {
            return unknown(None, OUT_OF_TIME);
        }
        let solver = limited("smt", MOST_Z3_STEPS);
        deadline.bound(&solver, u32::MAX);
        let mut query = Query { symbols, solver, variables: BTreeMap::new(), depends_on_data: false };
        let broken = query.condition(&Condition::All([self.facts.clone(), vec![self.goal.clone().not()]].concat()));
        let (noun, subject) = (self.subject.0, query.index(&self.subject.1));
        always_named.into_iter().for_each(|axis| _ = query.axis(axis));
        query.solver.assert(broken);
        let complaint = &self.complaint;
        let name = format!("data flow: never {noun} that {complaint}");
        asked.push(crate::Obligation { name, script: query.solver.to_string() });
        let model = match query.solver.check() {
            SatResult::Unsat => return Ok(()),
            SatResult::Sat if query.depends_on_data => {
                return unknown(self.stmt, format!("data may lead to {noun} that {complaint}"));
            }
            SatResult::Sat => query.solver.get_model(),
            SatResult::Unknown if deadline.has_passed() => return unknown(None, OUT_OF_TIME),
            SatResult::Unknown => None,
        };
        let Some(model) = model else {
            return unknown(self.stmt, format!("Z3 reached its limit looking for {noun} that {complaint}"));
        };
        let value = |term: &Int| model.eval(term, true).and_then(|value| value.as_i64()).unwrap_or_default();
        let named = query.variables.iter().filter_map(|(axis, variable)| {
            let (label, low) = symbols[axis.name as usize].label.as_ref()?;
            Some(format!("{label} {}", low + value(variable)))
        });
        refuted(
            self.stmt,
            format!("{noun} of {} {complaint}, in {}", value(&subject), named.collect::<Vec<_>>().join(", ")),
        )
    }
}

/// Gives the first refutation, or else the first obligation that is undecided.
pub(super) fn discharge<'k>(
    obligations: &[Obligation<'k>],
    symbols: &[Symbol],
    always_named: [Axis; 2],
    deadline: Deadline,
    asked: &mut Vec<crate::Obligation>,
) -> Checked<'k> {
    if obligations.is_empty() {
        return Ok(());
    }
    isolated(|| {
        let mut outcome = Ok(());
        for obligation in obligations {
            match obligation.decide(symbols, always_named, deadline, asked) {
                Err(failure) if failure.is_refuted => return Err(failure),
                other => outcome = outcome.and(other),
            }
        }
        outcome
    })
}
