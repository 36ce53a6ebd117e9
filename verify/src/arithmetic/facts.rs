//! What follows from the conditions that hold at a place: by comparing indices, or else by Z3.

use super::Checker;
use super::value::{Id, Value, Values, data_in};
use crate::flow::Condition;
use crate::obligation::Answer;
use crate::script::{Script, all, integer};
use rustc_hash::FxHashMap;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Index, gcd};
use superopt_ir::scalar::{Func, Scalar};

/// With its limit on work. The claims are linear, so Z3's other tactics have nothing to add.
const TACTICS: [(&str, u32); 1] = [("smt", 30_000_000)];
/// Propagating bounds along a chain of minima would take most of the time.
const PARAMETERS: [(&str, u32); 1] = [("arith.propagation_mode", 0)];

/// Those of a path, and then more.
#[derive(Clone, Default)]
pub(super) struct Facts {
    pub path: usize,
    all: Vec<Condition>,
    /// Indices in lowest terms that they make at least 0.
    bounds: Vec<Index>,
    is_absurd: bool,
}

/// `index + sign * data` is at least 0.
pub(super) type DataBound = (Index, i64, Id);

/// An index that is at least 0 just where this one is.
fn lowest_terms(index: &Index) -> Index {
    match index.parts().iter().fold(0, |common, (_, coefficient)| gcd(common, *coefficient)) {
        common @ 2.. => index.floor_div(common),
        _ => index.clone(),
    }
}

impl Facts {
    pub fn assume(&mut self, fact: Condition) {
        match fact {
            Condition::All(parts) => parts.into_iter().for_each(|part| self.assume(part)),
            Condition::AtLeastZero(index) if index.range().0 >= 0 => {}
            Condition::AtLeastZero(index) => {
                self.is_absurd |= self.show_bound(&(-index.clone() - 1));
                self.bounds.push(lowest_terms(&index));
                self.all.push(Condition::AtLeastZero(index));
            }
            other => {
                self.is_absurd |= self.show(&other.clone().not());
                self.all.push(other);
            }
        }
    }

    pub fn with(&self, fact: Condition) -> Facts {
        let mut more = self.clone();
        more.assume(fact);
        more
    }

    /// Whether they plainly contradict each other.
    pub fn are_absurd(&self) -> bool {
        self.is_absurd
    }

    /// Whether the goal plainly follows.
    pub fn show(&self, goal: &Condition) -> bool {
        match goal {
            _ if self.is_absurd => true,
            Condition::AtLeastZero(index) => self.show_bound(index),
            Condition::All(parts) => parts.iter().all(|part| self.show(part)),
            Condition::Not(inner) if let Condition::All(parts) = &**inner => {
                parts.iter().any(|part| self.show(&part.clone().not()))
            }
            _ => false,
        }
    }

    fn show_bound(&self, index: &Index) -> bool {
        let (low, high) = index.range();
        if low >= 0 || high < 0 {
            return low >= 0;
        }
        let index = lowest_terms(index);
        self.bounds.iter().any(|bound| bound.parts() == index.parts() && bound.constant() <= index.constant())
    }
}

/// Integers and truth values as integers. Functions that no proof needs to look into are uninterpreted.
struct Query<'a> {
    values: &'a Values,
    script: Script,
    known: FxHashMap<Id, String>,
}

impl Query<'_> {
    fn index(&mut self, index: &Index) -> String {
        for id in data_in(index) {
            let (value, own) = (self.value(id), self.values.as_index(id).map(|own| self.script.index(&own)));
            own.into_iter().for_each(|own| self.script.assume(format!("(= {own} {value})")));
        }
        self.script.index(index)
    }

    fn condition(&mut self, condition: &Condition) -> String {
        match condition {
            Condition::AtLeastZero(index) => format!("(>= {} 0)", self.index(index)),
            Condition::All(parts) => all(Vec::from_iter(parts.iter().map(|part| self.condition(part)))),
            Condition::Not(inner) => format!("(not {})", self.condition(inner)),
            Condition::Open => unreachable!("a run has values for what depends on data"),
        }
    }

    fn value(&mut self, id: Id) -> String {
        if let Some(known) = self.known.get(&id) {
            return known.clone();
        }
        let values = self.values;
        let text = match &values[id] {
            Value::Const(value @ (Scalar::Int(_) | Scalar::Bool(_))) => integer(value.to_i64()),
            Value::Index(index) => self.index(index),
            Value::Guard(condition) => format!("(ite {} 1 0)", self.condition(condition)),
            Value::Named(_, exact) => self.value(*exact),
            Value::Read { tensor, offset: Some(offset), dtype, .. } if dtype.kind() != Kind::Real => {
                let offset = self.index(offset);
                self.script.uninterpreted(&format!("tensor{}", tensor.0), "Int", &[offset])
            }
            Value::Map(func, args) if args.iter().all(|&arg| values.kind(arg) != Kind::Real) => {
                let args = Vec::from_iter(args.iter().map(|&arg| self.value(arg)));
                let (a, b) = (&args[0], &args[args.len() - 1]);
                match func {
                    // Z3 gets through a long chain of these far faster than through one of `ite`.
                    Func::Min | Func::Max => {
                        let (own, _) = self.script.unknown("extreme", "Int", format!("{id:?}"));
                        let order = if *func == Func::Min { "<=" } else { ">=" };
                        self.script.assume(format!(
                            "(and ({order} {own} {a}) ({order} {own} {b}) (or (= {own} {a}) (= {own} {b})))"
                        ));
                        own
                    }
                    Func::Select => format!("(ite (= {a} 0) {b} {})", args[1]),
                    Func::Cast(DType::I32) => {
                        let wrapped = self.script.uninterpreted("wrapped", "Int", &args);
                        format!("(ite (<= {} {a} {}) {a} {wrapped})", integer(i32::MIN.into()), i32::MAX)
                    }
                    _ => self.script.uninterpreted(&format!("{func}_{:?}", values.kind(id)), "Int", &args),
                }
            }
            _ => self.script.unknown("x", "Int", format!("{id:?}")).0,
        };
        let (name, (low, high)) = (self.script.define("Int", text), values.range(id));
        if (low, high) != (i64::MIN, i64::MAX) {
            self.script.assume(format!("(<= {} {name} {})", integer(low), integer(high)));
        }
        self.known.insert(id, name.clone());
        name
    }
}

impl Checker<'_> {
    pub fn facts_of(&mut self, path: usize) -> Facts {
        let of_path =
            || self.run.paths[path].iter().fold(Facts { path, ..Facts::default() }, |all, own| all.with(own.clone()));
        self.known.paths.entry(path).or_insert_with(of_path).clone()
    }

    pub fn implies(&mut self, facts: &Facts, goal: &Condition) -> bool {
        match goal {
            _ if facts.show(goal) => true,
            Condition::All(parts) => parts.iter().all(|part| self.implies(facts, part)),
            _ if goal.follows_by_intervals(&facts.all) => true,
            Condition::AtLeastZero(index) if self.path_implies(facts.path, index) => true,
            _ => self.are_impossible(&facts.with(goal.clone().not()), &[]),
        }
    }

    /// The registers of a tile ask for bounds that differ only in their constants, so one answer serves many.
    pub fn path_implies(&mut self, path: usize, index: &Index) -> bool {
        let (facts, index) = (self.facts_of(path), lowest_terms(index));
        let (constant, key) = (index.constant(), (path, index.clone() - index.constant()));
        let [fails, holds] = *self.known.bounds.get(&key).unwrap_or(&[i64::MIN, i64::MAX]);
        if constant <= fails || constant >= holds || facts.all.is_empty() {
            return constant >= holds || index.range().0 >= 0;
        }
        let goal = Condition::AtLeastZero(index);
        let is_implied = goal.follows_by_intervals(&facts.all) || self.are_impossible(&facts.with(goal.not()), &[]);
        self.known.bounds.insert(key, if is_implied { [fails, constant] } else { [constant, holds] });
        is_implied
    }

    pub fn are_equal(&mut self, facts: &Facts, a: &Index, b: &Index) -> bool {
        a == b || self.implies(facts, &Condition::equal(a, b))
    }

    pub fn are_impossible(&mut self, facts: &Facts, data: &[DataBound]) -> bool {
        let contradicts = |at: usize| facts.all[at].clone().not().follows_by_intervals(&facts.all[..at]);
        if facts.is_absurd || (0..facts.all.len()).any(contradicts) {
            return true;
        }
        let mut query = Query { values: &self.run.values, script: Script::default(), known: FxHashMap::default() };
        let mut parts = Vec::from_iter(facts.all.iter().map(|fact| query.condition(fact)));
        for (index, sign, data) in data {
            parts.push(format!("(>= (+ {} (* {} {})) 0)", query.index(index), integer(*sign), query.value(*data)));
        }
        let claim = query.script.claim("arithmetic: a case that never arises".into(), &format!("(not {})", all(parts)));
        let is_proved = claim.prove_with(&TACTICS, &PARAMETERS, self.deadline) == Answer::Proved;
        self.asked.extend(is_proved.then_some(claim));
        is_proved
    }
}
