//! The instances of one family: finding a feasible one, and walking to those that the cost model likes.

use crate::cost::Model;
use crate::family::Expanded;
use fastrand::Rng;
use rustc_hash::FxHashMap;
use superopt_graph::family::Family;
use superopt_graph::formula::Constraint;
use superopt_graph::target::Target;
use superopt_verify::{Feasibility, feasible};

/// Random draws for each feasible point that is wanted.
const DRAWS: usize = 8;

pub struct Space {
    pub expanded: Expanded,
    model: Model,
}

/// Values for a family's symbols, and the time predicted for them.
#[derive(Clone, Debug)]
pub struct Point {
    pub values: Vec<u64>,
    pub us: f64,
}

/// The points of a family that have been costed.
#[derive(Clone, Default)]
pub struct Visited(FxHashMap<Vec<u64>, f64>);

impl Visited {
    /// Fastest first.
    pub fn ranked(&self) -> Vec<Point> {
        let mut points: Vec<Point> = self.0.iter().map(|(values, &us)| Point { values: values.clone(), us }).collect();
        points.sort_by(|a, b| a.us.total_cmp(&b.us).then_with(|| a.values.cmp(&b.values)));
        points
    }

    pub fn best_us(&self) -> f64 {
        self.0.values().copied().fold(f64::INFINITY, f64::min)
    }
}

impl Space {
    pub fn new(expanded: Expanded) -> Space {
        Space { model: Model::new(&expanded), expanded }
    }

    pub fn family(&self) -> &Family {
        &self.expanded.family
    }

    /// The predicted time, if the values meet the constraints.
    pub fn visit(&self, values: &[u64], visited: &mut Visited, target: &Target) -> Option<f64> {
        if let Some(&known) = visited.0.get(values) {
            return Some(known);
        }
        let us = self.family().admits(values).then(|| self.model.us(&self.expanded, values, target))?;
        visited.0.insert(values.to_vec(), us);
        Some(us)
    }

    /// Visits up to `count` random points. If it finds none, the solver finds one or says why there is none.
    pub fn sample(&self, count: usize, rng: &mut Rng, visited: &mut Visited, target: &Target) -> Result<(), String> {
        let Family { symbols, constraints, .. } = self.family();
        let wanted = visited.0.len() + count;
        for _ in 0..count * DRAWS {
            // Small values are likelier to fit.
            let mut draw = |values: &[u64]| values[(rng.f64().powf(1.5) * values.len() as f64) as usize];
            self.visit(&Vec::from_iter(symbols.iter().map(|symbol| draw(&symbol.values))), visited, target);
            if visited.0.len() >= wanted {
                break;
            }
        }
        if !visited.0.is_empty() {
            return Ok(());
        }
        match feasible(symbols, constraints) {
            Feasibility::Feasible(values) => self.visit(&values, visited, target).map(drop).ok_or_else(String::new),
            Feasibility::Infeasible { reason } => Err(format!("infeasible: {reason}")),
            Feasibility::Unknown => Err("heuristic: no feasible sizes found".to_owned()),
        }
    }

    /// Whether it is proved that no instance can be faster than `us`.
    pub fn is_dominated(&self, us: f64) -> bool {
        let family = self.family();
        let need = family.bound_ns.clone();
        let faster = Constraint { reason: "time".to_owned(), need, limit: ((us * 1000.0).ceil() as u64).into() };
        let constraints = [&[faster][..], &family.constraints].concat();
        matches!(feasible(&family.symbols, &constraints), Feasibility::Infeasible { .. })
    }

    /// The values with one symbol changed. With `pairs`, also those with two symbols moved a step or doubled or halved.
    pub fn neighbours(&self, values: &[u64], pairs: bool) -> Vec<Vec<u64>> {
        let mut steps: Vec<(usize, u64)> = Vec::new();
        let mut found = Vec::new();
        let with = |changes: &[(usize, u64)]| {
            let mut moved = values.to_vec();
            changes.iter().for_each(|&(at, value)| moved[at] = value);
            moved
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
            let mut around = self.neighbours(&here.values, pairs);
            rng.shuffle(&mut around);
            let better = around.into_iter().take(left).find_map(|values| {
                left -= 1;
                let us = self.visit(&values, visited, target).filter(|&us| us < here.us * 0.999)?;
                Some(Point { values, us })
            });
            match better {
                Some(point) => (here, pairs) = (point, false),
                None if pairs => return,
                None => pairs = true,
            }
        }
    }
}
