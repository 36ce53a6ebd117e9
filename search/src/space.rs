//! The instances of one family: finding a feasible one, and walking to those that the cost model likes.

use crate::cost::{Model, Rates};
use crate::family::{Expanded, SHARED_MEMORY, STAGES};
use crate::refute::{Answer, Cores, Ground};
use crate::{Builtin, Method, Settings, View};
use fastrand::Rng;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::sync::Arc;
use superopt_ir::family::{Engine, Family};
use superopt_ir::formula::{Constraint, Formula};
use superopt_ir::target::Target;
use superopt_verify::{Feasibility, feasible};

/// Random draws for each feasible point that is wanted.
const DRAWS: usize = 8;
const HELD_DRAWS: usize = 40;
/// Without the solver, this many combinations of a family are tried in turn before it is given up.
const MOST_TRIES: usize = 1 << 20;

/// The reason of the constraints that hold a family's bound to a limit.
pub const TIME: &str = "time";

fn within_time(bound_ns: &Formula, us: f64) -> Constraint {
    Constraint { reason: TIME.to_owned(), need: bound_ns.clone(), limit: ((us * 1000.0).ceil() as u64).into() }
}

pub struct Space {
    pub expanded: Expanded,
    /// The family's place among all that its fusion expands to.
    pub number: usize,
    /// If given, the only points that may be visited.
    pub listed: Option<BTreeSet<Vec<u64>>>,
    model: Model,
    method: Arc<Method>,
}

/// Why a family has no instance to offer.
pub enum Empty {
    /// With the constraints that cannot hold together.
    Infeasible(String, Ground),
    NoneFound,
}

/// Values for a family's symbols, and the time predicted for them.
#[derive(Clone, Debug)]
pub struct Point {
    pub values: Vec<u64>,
    pub us: f64,
}

/// The points of a family that have been costed.
#[derive(Clone, Default)]
pub struct Visited {
    costed: FxHashMap<Vec<u64>, f64>,
    /// Each with the position of the pruner from outside that discarded it.
    pub refused: FxHashMap<Vec<u64>, usize>,
}

impl Visited {
    pub fn count(&self) -> usize {
        self.costed.len()
    }

    pub fn us(&self, values: &[u64]) -> Option<f64> {
        self.costed.get(values).copied()
    }

    /// Fastest first.
    pub fn ranked(&self) -> Vec<Point> {
        let mut points: Vec<Point> =
            self.costed.iter().map(|(values, &us)| Point { values: values.clone(), us }).collect();
        points.sort_by(|a, b| a.us.total_cmp(&b.us).then_with(|| a.values.cmp(&b.values)));
        points
    }

    pub fn best_us(&self) -> f64 {
        self.costed.values().copied().fold(f64::INFINITY, f64::min)
    }
}

impl Space {
    pub fn new(expanded: Expanded, number: usize, method: Arc<Method>) -> Space {
        Space { model: Model::new(&expanded), expanded, number, listed: None, method }
    }

    pub fn family(&self) -> &Family {
        &self.expanded.family
    }

    /// The values must meet the constraints.
    pub fn view<'a>(&'a self, values: &'a [u64], target: &Target) -> View<'a> {
        View { expanded: &self.expanded, values, predicted_us: self.us(values, target, &Rates::FITTED) }
    }

    pub fn us(&self, values: &[u64], target: &Target, rates: &Rates) -> f64 {
        self.model.us(&self.expanded, values, target, rates)
    }

    /// The predicted time, if the values meet the constraints and no pruner discards them.
    pub fn visit(&self, values: &[u64], visited: &mut Visited, target: &Target) -> Option<f64> {
        if let Some(known) = visited.us(values) {
            return Some(known);
        }
        let is_open = self.listed.as_ref().is_none_or(|listed| listed.contains(values));
        if !is_open || visited.refused.contains_key(values) || !self.family().admits(values) {
            return None;
        }
        let view = self.view(values, target);
        if let Some(pruner) = self.method.discarder(view) {
            visited.refused.insert(values.to_vec(), pruner);
            return None;
        }
        let us = self.method.predict(view);
        visited.costed.insert(values.to_vec(), us);
        Some(us)
    }

    /// Visits up to `count` random points.
    pub fn sample(&self, count: usize, rng: &mut Rng, visited: &mut Visited, target: &Target) {
        let wanted = visited.count() + count;
        for _ in 0..count * DRAWS {
            // Small values are likelier to fit.
            let mut draw = |values: &[u64]| values[(rng.f64().powf(1.5) * values.len() as f64) as usize];
            let values = Vec::from_iter(self.family().symbols.iter().map(|symbol| draw(&symbol.values)));
            self.visit(&values, visited, target);
            if visited.count() >= wanted {
                break;
            }
        }
        for values in self.without_loops(count * HELD_DRAWS, rng).take(count / 3) {
            self.visit(&values, visited, target);
        }
    }

    /// Random points at which registers hold the reduced axes whole. Such a block reads nothing twice, but its
    /// neighbours do, so no descent leads to it.
    fn without_loops(&self, draws: usize, rng: &mut Rng) -> impl Iterator<Item = Vec<u64>> {
        let family = self.family();
        let inner = family.fusion.axes(&family.fusion.pieces[0].stores).inner;
        let schedule = family.mapping.schedules[0]
            .as_ref()
            .filter(|own| own.engine == Engine::Fma && own.rings.is_empty() && !inner.is_empty());
        schedule.into_iter().cycle().take(draws).filter_map(move |schedule| {
            let mut values: Vec<u64> =
                family.symbols.iter().map(|symbol| rng.choice(&symbol.values).copied()).collect::<Option<_>>()?;
            for tiling in &schedule.tilings {
                let Formula::Symbol(at) = tiling.repeats else { continue };
                let split = schedule.split.as_ref().filter(|split| split.axis == tiling.axis);
                let parts = split.map_or(1, |split| split.parts.evaluate(&values));
                let each = parts * tiling.vector.evaluate(&values) * tiling.lanes.size.evaluate(&values);
                let needed = if inner.contains(&tiling.axis) { tiling.axis.extent.div_ceil(each) } else { 1 };
                values[at] = family.symbols[at].values.iter().copied().find(|&value| value >= needed)?;
            }
            family.admits(&values).then_some(values)
        })
    }

    /// Keeps only the instances whose bound is within the limit.
    pub fn limit_time(&mut self, us: f64) {
        let Expanded { family, bounds_ns, .. } = &mut self.expanded;
        family.constraints.splice(0..0, bounds_ns.iter().map(|bound_ns| within_time(bound_ns, us)));
    }

    /// Where chance has found no point, the solver is to find one or say why there is none.
    pub fn needs_solver(&self, visited: &Visited) -> bool {
        visited.count() == 0 && self.method.uses(Builtin::INFEASIBLE)
    }

    /// Visits a first point, if there is none. `answer` is the solver's, if it was needed.
    pub fn start(&mut self, answer: Option<Answer>, visited: &mut Visited, settings: &Settings) -> Result<(), Empty> {
        let target = &settings.target;
        if let Some(answer) = answer {
            match answer {
                Answer::Fits(values) => drop(self.visit(&values, visited, target)),
                Answer::Refuted(reason, ground) => return Err(Empty::Infeasible(reason, ground)),
                // What is not proved too slow stays.
                Answer::Unknown if self.family().constraints.iter().any(|own| own.reason == TIME) => {
                    self.expanded.family.constraints.retain(|own| own.reason != TIME);
                    return self.start(Cores::decide(&[self.family()]).pop(), visited, settings);
                }
                Answer::Unknown => {}
            }
        } else if visited.count() == 0 {
            let mut in_turn =
                self.combinations(settings.seed).take(MOST_TRIES).take_while(|_| settings.must_stop().is_none());
            in_turn.find_map(|values| self.visit(&values, visited, target));
        }
        for values in self.listed.iter().flatten() {
            self.visit(values, visited, target);
        }
        if visited.count() == 0 { Err(Empty::NoneFound) } else { Ok(()) }
    }

    /// How many combinations of values there are, whether they meet the constraints or not.
    pub fn size(&self) -> u64 {
        let all = self.family().symbols.iter().fold(1, |size: u64, own| size.saturating_mul(own.values.len() as u64));
        self.listed.as_ref().map_or(all, |listed| listed.len() as u64)
    }

    /// Each combination once, in an order that spreads them out.
    pub fn combinations(&self, seed: u64) -> Box<dyn Iterator<Item = Vec<u64>>> {
        // A prime above the number of any symbol's values, so that it shares no factor with the size.
        const STRIDE: u128 = 2_654_435_761;
        if let Some(listed) = &self.listed {
            return Box::new(listed.clone().into_iter());
        }
        let (size, symbols) = (self.size(), self.family().symbols.clone());
        Box::new((0..size).map(move |step| {
            let mut rest = ((u128::from(step) + u128::from(seed)) * STRIDE % u128::from(size)) as usize;
            let mut digit = |values: &[u64]| {
                let value = values[rest % values.len()];
                rest /= values.len();
                value
            };
            symbols.iter().map(|symbol| digit(&symbol.values)).collect()
        }))
    }

    /// Whether it is proved that no instance can be faster than `us`.
    pub fn is_dominated(&self, us: f64) -> bool {
        let family = self.family();
        let faster = within_time(&family.bound_ns, us);
        let constraints = [&[faster][..], &family.constraints].concat();
        matches!(feasible(&family.symbols, &constraints), Feasibility::Infeasible { .. })
    }

    /// The values with as few stages as it takes for the rings to fit. Tiles could hardly ever grow otherwise.
    fn fitted(&self, mut values: Vec<u64>) -> Vec<u64> {
        let Family { symbols, constraints, .. } = self.family();
        let limit = constraints.iter().find(|constraint| constraint.reason == SHARED_MEMORY);
        if let Some((at, limit)) = symbols.iter().position(|symbol| symbol.name == STAGES).zip(limit) {
            for &stages in symbols[at].values.iter().rev() {
                if stages < values[at] && !limit.holds(&values) {
                    values[at] = stages;
                }
            }
        }
        values
    }

    /// The values with as many resident blocks as then fit, if there are too many. Blocks could hardly grow otherwise.
    pub fn with_room(&self, values: Vec<u64>) -> Option<Vec<u64>> {
        let family = self.family();
        let Formula::Symbol(at) = family.mapping.resident else { return Some(values) };
        let fewer = family.symbols[at].values.iter().rev().filter(|&&resident| resident <= values[at]);
        let with = |&resident: &u64| [&values[..at], &[resident], &values[at + 1..]].concat();
        fewer.map(with).find(|values| family.admits(values))
    }

    /// The values with one symbol changed. With `pairs`, also those with two symbols moved a step or doubled or halved.
    pub fn neighbours(&self, values: &[u64], pairs: bool) -> Vec<Vec<u64>> {
        let mut steps: Vec<(usize, u64)> = Vec::new();
        let mut found = Vec::new();
        let with = |changes: &[(usize, u64)]| {
            let mut moved = values.to_vec();
            changes.iter().for_each(|&(at, value)| moved[at] = value);
            self.fitted(moved)
        };
        for (at, symbol) in self.family().symbols.iter().enumerate() {
            let place = symbol.values.iter().position(|&value| value == values[at]).unwrap_or_default();
            for (other, &value) in symbol.values.iter().enumerate().filter(|&(other, _)| other != place) {
                found.push(with(&[(at, value)]));
                if other.abs_diff(place) == 1 || value == 2 * values[at] || 2 * value == values[at] {
                    steps.push((at, value));
                }
            }
        }
        for &first in steps.iter().filter(|_| pairs) {
            found.extend(steps.iter().filter(|second| second.0 > first.0).map(|&second| with(&[first, second])));
        }
        found
    }

    /// Moves from `start` to better neighbours until there is none, or about `effort` points have been tried.
    pub fn descend(&self, start: Point, effort: usize, rng: &mut Rng, visited: &mut Visited, target: &Target) {
        let (mut here, mut left, mut pairs) = (start, effort, false);
        while left > 0 {
            let origin = here.values.clone();
            let mut around = self.neighbours(&origin, pairs);
            rng.shuffle(&mut around);
            around.truncate(left);
            left -= around.len();
            // Each change is tried on top of those that have paid so far.
            for neighbour in around {
                let changed = |at: usize| if neighbour[at] == origin[at] { here.values[at] } else { neighbour[at] };
                let values = self.fitted((0..origin.len()).map(changed).collect());
                if let Some(us) = self.visit(&values, visited, target).filter(|&us| us < here.us * 0.999) {
                    here = Point { values, us };
                }
            }
            if here.values == origin && pairs {
                return;
            }
            pairs = here.values == origin;
        }
    }
}
