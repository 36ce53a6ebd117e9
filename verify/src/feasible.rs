//! Whether some values of a family's symbols meet all of its constraints.
//!
//! Z3 takes up to seconds on these nonlinear formulas, as integers or as bit-vectors. So the arithmetic is done
//! with intervals: bisection either reaches a solution or leaves boxes of values, each of which breaks one
//! constraint throughout. Z3 then proves that those boxes leave no values out, and names the constraints needed.

use crate::solver::{isolated, limited};
use std::collections::BTreeSet;
use superopt_ir::formula::{Constraint, Formula, Symbol};
use z3::SatResult;
use z3::ast::Bool;

const MOST_BOXES: usize = 50_000;
const MOST_Z3_STEPS: u32 = 20_000_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Feasibility {
    /// A value for each symbol.
    Feasible(Vec<u64>),
    /// The reasons of constraints that cannot hold together, in their given order, joined by " and ".
    /// If it took Z3, `core` has their positions.
    Infeasible { reason: String, core: Vec<usize> },
    /// A limit on work was reached. The limits do not depend on time or on the thread.
    Unknown,
}

/// For each symbol, the first and last position among its sorted values.
type Region = Vec<(usize, usize)>;

struct Problem<'a> {
    values: Vec<Vec<u64>>,
    constraints: &'a [Constraint],
    /// The symbols of each constraint.
    mentioned: Vec<BTreeSet<usize>>,
}

/// Finds values that meet every constraint, or proves that there are none.
pub fn feasible(symbols: &[Symbol], constraints: &[Constraint]) -> Feasibility {
    feasible_within(symbols, constraints, MOST_BOXES)
}

/// As [`feasible`], giving up after this many boxes.
pub fn feasible_within(symbols: &[Symbol], constraints: &[Constraint], most_boxes: usize) -> Feasibility {
    if let Some(symbol) = symbols.iter().find(|symbol| symbol.values.is_empty()) {
        return Feasibility::Infeasible { reason: format!("no value for {}", symbol.name), core: Vec::new() };
    }
    let problem = Problem::new(symbols, constraints);
    let mut refuted = BTreeSet::new();
    let mut open = vec![(problem.everything(), (0..constraints.len()).collect::<Vec<_>>())];
    for _ in 0..most_boxes {
        let Some((region, mut undecided)) = open.pop() else { return problem.prove_covered(&refuted) };
        let bounds = problem.bounds(&region);
        if let Some(&broken) = undecided.iter().find(|&&at| fails_throughout(&constraints[at], &bounds)) {
            if open.is_empty() && refuted.is_empty() {
                return Feasibility::Infeasible { reason: constraints[broken].reason.clone(), core: Vec::new() };
            }
            refuted.insert((broken, problem.widen(broken, region)));
            continue;
        }
        undecided.retain(|&at| constraints[at].need.interval(&bounds).1 > constraints[at].limit.interval(&bounds).0);
        let Some(symbol) = problem.loosest(&undecided, &bounds) else {
            return Feasibility::Feasible(bounds.iter().map(|&(low, _)| low).collect());
        };
        let (first, last) = region[symbol];
        for half in [(first.midpoint(last) + 1, last), (first, first.midpoint(last))] {
            let mut part = region.clone();
            part[symbol] = half;
            open.push((part, undecided.clone()));
        }
    }
    Feasibility::Unknown
}

fn fails_throughout(constraint: &Constraint, bounds: &[(u64, u64)]) -> bool {
    constraint.need.interval(bounds).0 > constraint.limit.interval(bounds).1
}

fn symbols_of(formula: &Formula) -> BTreeSet<usize> {
    match formula {
        Formula::Const(_) => BTreeSet::new(),
        Formula::Symbol(position) => BTreeSet::from([*position]),
        Formula::Binary(_, pair) => &symbols_of(&pair.0) | &symbols_of(&pair.1),
    }
}

impl<'a> Problem<'a> {
    fn new(symbols: &[Symbol], constraints: &'a [Constraint]) -> Self {
        let sorted = |symbol: &Symbol| BTreeSet::from_iter(symbol.values.iter().copied()).into_iter().collect();
        let mentioned = constraints.iter().map(|c| &symbols_of(&c.need) | &symbols_of(&c.limit)).collect();
        Problem { values: symbols.iter().map(sorted).collect(), constraints, mentioned }
    }

    fn everything(&self) -> Region {
        self.values.iter().map(|values| (0, values.len() - 1)).collect()
    }

    fn bounds(&self, region: &Region) -> Vec<(u64, u64)> {
        region.iter().zip(&self.values).map(|(&(first, last), values)| (values[first], values[last])).collect()
    }

    /// The symbol to bisect: the one whose range leaves the undecided constraints most uncertain.
    fn loosest(&self, undecided: &[usize], bounds: &[(u64, u64)]) -> Option<usize> {
        let mut gains = vec![None; bounds.len()];
        let mut pinned = bounds.to_vec();
        for &at in undecided {
            let Constraint { need, limit, .. } = &self.constraints[at];
            let margin =
                |bounds: &[_]| (need.interval(bounds).0 as f64 + 1.0) / (limit.interval(bounds).1 as f64 + 1.0);
            let now = margin(bounds);
            for &symbol in self.mentioned[at].iter().filter(|&&symbol| bounds[symbol].0 < bounds[symbol].1) {
                let ends = [bounds[symbol].0, bounds[symbol].1].map(|end| {
                    pinned[symbol] = (end, end);
                    margin(&pinned).min(1.0) - now
                });
                pinned[symbol] = bounds[symbol];
                *gains[symbol].get_or_insert(0.0) += ends[0] + ends[1];
            }
        }
        let gaining = gains.into_iter().enumerate().filter_map(|(symbol, gain)| Some((symbol, gain?)));
        gaining.max_by(|a, b| f64::total_cmp(&a.1, &b.1)).map(|(symbol, _)| symbol)
    }

    /// Drops each bound of the region without which the constraint still fails, so that many regions become one.
    fn widen(&self, constraint: usize, mut region: Region) -> Region {
        for (symbol, (_, end)) in self.everything().into_iter().enumerate() {
            for side in [|(_, last), _| (0, last), |(first, _), end| (first, end)] {
                let before = region[symbol];
                region[symbol] = side(before, end);
                let matters = region[symbol] != before && self.mentioned[constraint].contains(&symbol);
                if matters && !fails_throughout(&self.constraints[constraint], &self.bounds(&region)) {
                    region[symbol] = before;
                }
            }
        }
        region
    }

    fn prove_covered(&self, refuted: &BTreeSet<(usize, Region)>) -> Feasibility {
        isolated(|| {
            let solver = limited("smt", MOST_Z3_STEPS);
            let flags = |count| (0..count).map(|_| Bool::fresh_const("flag")).collect::<Vec<_>>();
            // `beyond[symbol][n]` says that the symbol's position is above `n`.
            let beyond: Vec<Vec<Bool>> = self.values.iter().map(|values| flags(values.len() - 1)).collect();
            beyond.iter().flat_map(|flags| flags.windows(2)).for_each(|pair| solver.assert(pair[1].implies(&pair[0])));
            let required = flags(self.constraints.len());
            for (constraint, region) in refuted {
                let mut ways_out = vec![required[*constraint].not()];
                for (&(first, last), beyond) in region.iter().zip(&beyond) {
                    ways_out.extend(first.checked_sub(1).map(|before| beyond[before].not()));
                    ways_out.extend(beyond.get(last).cloned());
                }
                solver.assert(Bool::or(&ways_out));
            }
            if solver.check_assumptions(&required) != SatResult::Unsat {
                return Feasibility::Unknown;
            }
            let flagged = solver.get_unsat_core();
            let core = Vec::from_iter((0..required.len()).filter(|&at| flagged.contains(&required[at])));
            let mut reasons: Vec<&str> = Vec::new();
            for Constraint { reason, .. } in core.iter().map(|&at| &self.constraints[at]) {
                reasons.extend((!reasons.contains(&reason.as_str())).then_some(reason.as_str()));
            }
            Feasibility::Infeasible { reason: reasons.join(" and "), core }
        })
    }
}
