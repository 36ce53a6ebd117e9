//! Cuts each variant's definitions into kernels: a shortest path whose edges are runs of definitions.
//!
//! An edge costs its floor until a path uses it, and only then is it fused and solved. A variant whose best path stores
//! huge or cheap values is planned again with those recomputed.

use crate::floor::Floor;
use crate::fuse::Liveness;
use crate::group::Allowance;
pub use crate::groups::Groups;
use crate::groups::{Run, State};
use crate::outline::{Outline, Slot};
use crate::repeats::Repeats;
use crate::workspace::Demand;
use crate::{Builtin, Settings, ledger, recompute};
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use superopt_ir::law::Law;
use superopt_ir::recipe::Cut;
use superopt_ir::target::Target;
use superopt_rewrite::Variant;
use superopt_verify::Deadline;

/// The most definitions in one kernel.
const LONGEST_RUN: usize = 24;
/// The share of a launch's usual cost that a run adds to its floor.
const LEAST_LAUNCH: f64 = 0.7;
/// A plan is worth timing if it is predicted to take at most this many times the best, and this much more.
const SLACK: (f64, f64) = (1.25, 1.5);
const MOST_OUTLINES: usize = 8;
const MOST_ATTEMPTS: usize = 4;
/// How many detours of one variant are traced, and how many with one profile are kept.
const MOST_PATHS: usize = 200;
const MOST_ALIKE: usize = 2;
/// How many detours from the best path are solved, in the search for other plans.
const MOST_DETOURS: usize = 48;
/// A kernel that is predicted at this many times its floor is also tried as two.
const FAR_FROM_FLOOR: f64 = 1.75;
/// What a kernel takes beyond this many times its floor, the runs that contain its own are taken to need as well.
const AWKWARD: f64 = 4.0;
/// A run is solved only after its beginnings of these lengths, which show most that is awkward for a fraction of the work.
const BEGINNINGS: [usize; 3] = [3, 6, 12];
/// Neither of the two applies to a program of so few definitions, whose runs are soon solved.
const FEW_DEFINITIONS: usize = 32;

/// The share of its time that a kernel counts for if it only prepares: enough to prefer fewer and faster ones.
const PREPARING: f64 = 1e-3;

#[derive(Clone, Copy)]
pub struct Limits {
    /// The end of the time for finding any plan.
    pub grace: Deadline,
    /// That of the time for finding better ones in other variants.
    pub comparing: Deadline,
    /// And that of the time for finding others that are worth timing.
    pub exploring: Deadline,
    /// The bytes that may be live together. If no plan manages with these, those that need least are found.
    pub workspace: Option<u64>,
}

struct Edge {
    run: Range<usize>,
    floor: Floor,
    floor_us: f64,
    /// The most that a run within it takes for being awkward.
    inherited_us: f64,
    /// With more, no plan that has it beats the best time known.
    allowed_us: f64,
    workspace: u64,
    /// Its kernel runs once, before all calls.
    prepares: bool,
    state: State,
}

struct Planner<'a> {
    variant: usize,
    liveness: Liveness<'a>,
    repeats: Repeats,
    /// Sorted by where they start.
    edges: Vec<Edge>,
    limits: Limits,
    /// Edges that need more workspace are not taken.
    ceiling: u64,
}

/// For each place between definitions, the least time to it from one end, and the last edge on that way.
type Distances = Vec<(f64, usize)>;

/// The plans that are worth timing, the predicted best first. With `only_best`, no time is spent on others.
/// There are none if the grace passes before one is found.
pub fn outlines(
    variants: &[Variant],
    groups: &mut Groups,
    settings: &Settings,
    only_best: bool,
    limits: Limits,
) -> Vec<Outline> {
    let mut attempts = 1..=MOST_ATTEMPTS;
    loop {
        let (found, promised_us) = attempt(variants, groups, settings, only_best, limits);
        // The instances that a plan was chosen for may turn out not to fit. Other plans then deserve another look.
        let has_slipped = found.first().is_some_and(|best| best.predicted_us(groups) > SLACK.0 * promised_us);
        if !has_slipped || attempts.next() == Some(MOST_ATTEMPTS) || settings.must_stop().is_some() {
            return found;
        }
        (groups.unsolved, groups.hopeless) = (0, 0);
    }
}

/// With the time that the best of them promised before any of its instances was emitted.
fn attempt(
    variants: &[Variant],
    groups: &mut Groups,
    settings: &Settings,
    only_best: bool,
    limits: Limits,
) -> (Vec<Outline>, f64) {
    let mut planners: Vec<Planner> = (0..variants.len())
        .take_while(|_| !limits.grace.has_passed())
        .map(|variant| Planner::new(variant, Liveness::new(&variants[variant].program), groups, settings, limits))
        .collect();
    let mut found: Vec<Outline> = Vec::new();
    let limit = |found: &[Outline], groups: &Groups| {
        let best = found.iter().map(|outline| outline.predicted_us(groups)).fold(f64::INFINITY, f64::min);
        if only_best && !found.iter().any(|own| own.is_lavish(&variants[own.variant].program)) {
            best * 1.1
        } else {
            best * SLACK.0 + SLACK.1
        }
    };
    // Only a timing shows what loops save that end where data says, so such plans are held against each other.
    let is_bounded = |variant: usize| !only_best && variants[variant].derivation.laws().any(Law::bounds);
    let bounded_limit = |found: &[Outline], groups: &Groups| {
        let bounded = found.iter().filter(|own| is_bounded(own.variant)).map(|own| own.predicted_us(groups));
        bounded.reduce(f64::min).map_or(0.0, |best| best * SLACK.0 + SLACK.1)
    };
    let keeps_all = !settings.method.uses(Builtin::SLOW_PLANS);
    let add_best = |planners: &mut [Planner], ceiling: u64, found: &mut Vec<Outline>, groups: &mut Groups| {
        // Rewritten variants tend to be faster, and so to spare work on the rest.
        for planner in planners.iter_mut().rev() {
            planner.ceiling = ceiling;
            let limit = limit(found, groups);
            found.extend(planner.shortest(limit, groups, settings).map(|path| planner.outline(&path)));
        }
    };
    let mut ceiling = limits.workspace.unwrap_or(u64::MAX);
    add_best(&mut planners, ceiling, &mut found, groups);
    // A recording has no plan that recomputes.
    for variant in (0..planners.len()).rev().filter(|_| settings.method.replay.is_none()) {
        let mut tried = vec![planners[variant].liveness.is_recomputed.clone()];
        let is_enough = |own: &Outline| own.variant == variant && planners[variant].is_one_fast_kernel(own, groups);
        if limits.workspace.is_none() && found.iter().any(is_enough) {
            continue;
        }
        for worth in recompute::ROUNDS {
            let plans = Vec::from_iter(found.iter().filter(|outline| outline.variant == variant));
            let chosen = recompute::choose(&planners[variant].liveness, &plans, worth, limits.workspace);
            let has_time = settings.must_stop().is_none() || (found.is_empty() && !limits.grace.has_passed());
            if has_time && !tried.contains(&chosen) {
                tried.push(chosen.clone());
                let liveness = Liveness::recomputing(&variants[variant].program, chosen);
                let mut again = [Planner::new(variant, liveness, groups, settings, limits)];
                add_best(&mut again, ceiling, &mut found, groups);
                planners.extend(again);
            }
        }
    }
    while found.is_empty()
        && let Some(least) = planners.iter().filter_map(|planner| planner.least_workspace(groups)).min()
        && least > ceiling
    {
        ceiling = least;
        add_best(&mut planners, ceiling, &mut found, groups);
    }
    if !only_best || keeps_all {
        let [of_all, of_bounded] = [limit(&found, groups), bounded_limit(&found, groups)];
        for planner in &mut planners {
            let limit = if is_bounded(planner.variant) { of_bounded.max(of_all) } else { of_all };
            found.extend(planner.detours(limit, groups, settings).iter().map(|path| planner.outline(path)));
        }
    }
    planners.iter().for_each(|planner| planner.account(groups, settings));
    found.retain(|outline| settings.method.replay.as_ref().is_none_or(|replay| replay.has(outline, groups)));
    if limits.workspace.is_none() && !keeps_all {
        let limit = found.iter().map(|own| own.predicted_us(groups)).fold(f64::INFINITY, f64::min) * SLACK.0;
        let is_lavish = |own: &Outline| own.is_lavish(&variants[own.variant].program);
        if found.iter().any(|own| !is_lavish(own) && own.predicted_us(groups) < limit) {
            found.retain(|own| !is_lavish(own));
        }
    }
    let rank = |found: &mut Vec<Outline>, groups: &Groups, most: usize| {
        let (limit, most) = if keeps_all { (f64::INFINITY, usize::MAX) } else { (limit(found, groups), most) };
        found.sort_by(|a, b| a.predicted_us(groups).total_cmp(&b.predicted_us(groups)));
        let mut seen = FxHashSet::default();
        found.retain(|outline| seen.insert(outline.groups_in_order()));
        let mut kept = found.partition_point(|outline| outline.predicted_us(groups) < limit).min(most);
        let limit = bounded_limit(found, groups);
        let is_wanted = |own: &Outline| is_bounded(own.variant) && own.predicted_us(groups) < limit;
        // These may add half as many again.
        for at in Vec::from_iter(found.iter().positions(is_wanted).take(most / 2)) {
            if at >= kept {
                found[kept..=at].rotate_right(1);
                kept += 1;
            }
        }
        found.drain(kept..).for_each(|outline| settings.trace(|| ledger::plan(&outline, groups, None)));
    };
    rank(&mut found, groups, 2 * MOST_OUTLINES);
    let promised_us = found.first().map_or(f64::INFINITY, |best| best.predicted_us(groups));
    let used: FxHashSet<usize> = found.iter().flat_map(|outline| &outline.slots).map(|slot| slot.group).collect();
    let used = groups.all.par_iter_mut().enumerate().filter(|(at, _)| used.contains(at));
    used.for_each(|(_, group)| group.refine(&settings.target, settings.seed, limits.grace));
    rank(&mut found, groups, MOST_OUTLINES);
    found.iter().enumerate().for_each(|(at, outline)| settings.trace(|| ledger::plan(outline, groups, Some(at))));
    (found, promised_us)
}

impl<'a> Planner<'a> {
    fn new(variant: usize, liveness: Liveness<'a>, groups: &mut Groups, settings: &Settings, limits: Limits) -> Self {
        let (count, target) = (liveness.program.definitions.len(), &settings.target);
        let runs = (0..count).flat_map(|start| (start + 1..=count.min(start + LONGEST_RUN)).map(move |end| start..end));
        let earliest = liveness.earliest_starts(&settings.waits);
        let runs = runs.filter(|run| earliest[run.clone()].iter().all(|&start| start <= run.start));
        // A run that begins or ends with a recomputed definition gives the same kernel as one that does not.
        let is_trimmed =
            |run: &Range<usize>| !liveness.is_recomputed[run.start] && !liveness.is_recomputed[run.end - 1];
        let runs = runs.filter(|run| run.len() == 1 || (is_trimmed(run) && liveness.members(run).len() <= LONGEST_RUN));
        let is_fixed = liveness.fixed();
        let prepares = |run: &Range<usize>| run.clone().all(|at| is_fixed[at]);
        // Whatever could be prepared and is stored is prepared, so that its readers can be too.
        let runs = runs.filter(|run| prepares(run) || !liveness.stored(run).any(|at| is_fixed[at]));
        let demand = Demand::new(&liveness);
        let edge = |run: Range<usize>| {
            let floor = Floor::of_run(&liveness, &run);
            Edge {
                state: if liveness.stored(&run).next().is_some() { State::Open } else { State::Empty },
                workspace: demand.of_run(&liveness, &run),
                prepares: prepares(&run),
                run,
                floor,
                floor_us: target.launch_us * LEAST_LAUNCH + floor.us(target),
                inherited_us: 0.0,
                allowed_us: f64::INFINITY,
            }
        };
        let is_wanted = |run: &Range<usize>| {
            run.len() == 1
                || settings.must_stop().is_none()
                || (limits.workspace.is_some() && !limits.grace.has_passed())
        };
        let edges = runs.collect::<Vec<_>>().into_par_iter().filter(is_wanted).map(edge).collect();
        let repeats = Repeats::new(&liveness);
        let mut planner = Planner { variant, repeats, liveness, edges, limits, ceiling: u64::MAX };
        if let Some(best_us) = settings.method.best_known_us.filter(|_| settings.method.uses(Builtin::DOMINATED)) {
            planner.share_out(best_us, target);
        }
        if !settings.method.uses(Builtin::FLOOR) {
            planner.solve_all(groups, settings);
        }
        planner
    }

    /// Allows each edge what the other kernels of any plan must leave it, and gives up on those that need more.
    fn share_out(&mut self, best_us: f64, target: &Target) {
        let serial = |edge: usize| match &self.edges[edge] {
            Edge { state: State::Empty, .. } | Edge { prepares: true, .. } => 0.0,
            Edge { floor, .. } if floor.is_up_to_data => 0.0,
            Edge { floor, .. } => floor.serial_us(target),
        };
        let (before, after) = (self.distances(false, serial), self.distances(true, serial));
        for edge in self.edges.iter_mut().filter(|edge| matches!(edge.state, State::Open) && !edge.prepares) {
            edge.allowed_us = best_us - before[edge.run.start].0 - after[edge.run.end].0;
            if edge.allowed_us < if edge.floor.is_up_to_data { 0.0 } else { edge.floor.least_us(None, target) } {
                edge.state = State::Hopeless;
            }
        }
    }

    fn us(&self, edge: usize, groups: &Groups) -> f64 {
        if self.edges[edge].workspace > self.ceiling { f64::INFINITY } else { self.unlimited_us(edge, groups) }
    }

    fn unlimited_us(&self, edge: usize, groups: &Groups) -> f64 {
        let us = match self.edges[edge].state {
            State::Open => self.edges[edge].floor_us + self.edges[edge].inherited_us,
            State::Impossible | State::Hopeless => f64::INFINITY,
            State::Empty => 0.0,
            State::Solved(group, _) => groups.all[group].best.as_ref().map_or(f64::INFINITY, |best| best.predicted_us),
        };
        if self.edges[edge].prepares { PREPARING * us } else { us }
    }

    /// Where an edge starts and ends, for a way from the first definition or, if `backward`, from the last.
    fn ends(&self, edge: usize, backward: bool) -> (usize, usize) {
        let Range { start, end } = self.edges[edge].run;
        if backward { (end, start) } else { (start, end) }
    }

    fn distances(&self, backward: bool, cost: impl Fn(usize) -> f64) -> Distances {
        let count = self.liveness.program.definitions.len();
        let mut distances = vec![(f64::INFINITY, usize::MAX); count + 1];
        distances[if backward { count } else { 0 }].0 = 0.0;
        for number in 0..self.edges.len() {
            let edge = if backward { self.edges.len() - 1 - number } else { number };
            let (from, to) = self.ends(edge, backward);
            let us = distances[from].0 + cost(edge);
            if us < distances[to].0 {
                distances[to] = (us, edge);
            }
        }
        distances
    }

    /// The edges from `place` back to where the distances are counted from.
    fn trace(&self, distances: &Distances, mut place: usize, backward: bool) -> Vec<usize> {
        let mut path = Vec::new();
        while distances[place].1 != usize::MAX {
            path.push(distances[place].1);
            place = self.ends(distances[place].1, backward).0;
        }
        path
    }

    /// The lowest ceiling under which there is a path, for all that is known.
    fn least_workspace(&self, groups: &Groups) -> Option<u64> {
        let mut least = vec![None; self.liveness.program.definitions.len() + 1];
        least[0] = Some(0);
        for (_, edge) in self.edges.iter().enumerate().filter(|&(at, _)| self.unlimited_us(at, groups).is_finite()) {
            let through = least[edge.run.start].map(|before: u64| before.max(edge.workspace));
            least[edge.run.end] = through.into_iter().chain(least[edge.run.end]).min();
        }
        least.pop()?
    }

    fn is_open(&self, edge: usize) -> bool {
        matches!(self.edges[edge].state, State::Open)
    }

    /// The best path, if it takes less than `limit`. When time is up, the best that needs least further work.
    fn shortest(&mut self, limit: f64, groups: &mut Groups, settings: &Settings) -> Option<Vec<usize>> {
        let end = self.liveness.program.definitions.len();
        loop {
            let Limits { grace, comparing, .. } = self.limits;
            let must_stop = || settings.must_stop().is_some() || (limit.is_finite() && comparing.has_passed());
            let is_late = must_stop();
            let may_finish = limit.is_infinite() && !grace.has_passed();
            let within = |longest_open: usize| {
                let is_barred = |edge| self.is_open(edge) && self.edges[edge].run.len() > longest_open;
                self.distances(false, |edge| if is_barred(edge) { f64::INFINITY } else { self.us(edge, groups) })
            };
            let mut distances = within(if is_late { usize::from(may_finish) } else { LONGEST_RUN });
            // Only fusing can get under a limit on workspace.
            if is_late && may_finish && distances[end].0.is_infinite() && self.limits.workspace.is_some() {
                distances = within(LONGEST_RUN);
            }
            if distances[end].0 >= limit {
                return None;
            }
            let path = self.trace(&distances, end, false);
            if !path.iter().any(|&edge| self.is_open(edge)) {
                return Some(path);
            }
            let next = Vec::from_iter(path.iter().map(|&edge| self.first_to_solve(edge, settings)));
            self.solve(&next, groups, settings, || if is_late { grace.has_passed() } else { must_stop() });
        }
    }

    /// Such a plan stores nothing, and has nothing to gain from being cut.
    fn is_one_fast_kernel(&self, outline: &Outline, groups: &Groups) -> bool {
        let whole = self.edges.iter().find(|edge| edge.run.len() == self.liveness.program.definitions.len());
        outline.cuts.len() == 1
            && whole.is_some_and(|edge| outline.predicted_us(groups) < FAR_FROM_FLOOR * edge.floor_us)
    }

    fn learns(&self, settings: &Settings) -> bool {
        self.liveness.program.definitions.len() > FEW_DEFINITIONS && settings.method.replay.is_none()
    }

    /// The edge itself, unless it is open and so is one of its beginnings.
    fn first_to_solve(&self, edge: usize, settings: &Settings) -> usize {
        let start = self.edges[edge].run.start;
        let shorter = self.edges[..edge].partition_point(|own| own.run.start < start)..edge;
        let beginning = |length: usize| shorter.clone().find(|&own| self.edges[own].run.len() >= length);
        let mut beginnings = BEGINNINGS.into_iter().filter_map(beginning).filter(|&own| self.is_open(own));
        beginnings.next().filter(|_| self.is_open(edge) && self.learns(settings)).unwrap_or(edge)
    }

    /// Tells the runs around a solved one what it takes for being awkward.
    fn pass_on(&mut self, edge: usize, groups: &Groups) {
        let (run, us) = (self.edges[edge].run.clone(), self.unlimited_us(edge, groups));
        let excess_us = us - AWKWARD * self.edges[edge].floor_us;
        let [first, end] = [run.end.saturating_sub(LONGEST_RUN), run.start + 1]
            .map(|start| self.edges.partition_point(|own| own.run.start < start));
        for own in self.edges[first..end].iter_mut().filter(|own| own.run.end >= run.end && us.is_finite()) {
            own.inherited_us = own.inherited_us.max(excess_us);
        }
    }

    /// The most promising two edges in place of each slow one of the best path. A detour has only one open edge.
    fn halves(&self, limit: f64, groups: &Groups) -> Vec<usize> {
        let us = |edge: usize| self.us(edge, groups);
        let distances = self.distances(false, |edge| if self.is_open(edge) { f64::INFINITY } else { us(edge) });
        let end = distances.len() - 1;
        let edge_of: FxHashMap<_, _> = self.edges.iter().map(|edge| edge.run.clone()).zip(0..).collect();
        let halves = |whole: usize| {
            let run = &self.edges[whole].run;
            let at = |middle| Some([*edge_of.get(&(run.start..middle))?, *edge_of.get(&(middle..run.end))?]);
            let total = |&[first, second]: &[usize; 2]| distances[end].0 - us(whole) + us(first) + us(second);
            run.clone().filter_map(at).filter(|pair| total(pair) < limit).min_by(|a, b| total(a).total_cmp(&total(b)))
        };
        let is_slow = |&edge: &usize| us(edge) > FAR_FROM_FLOOR * self.edges[edge].floor_us;
        self.trace(&distances, end, false).into_iter().filter(is_slow).filter_map(halves).flatten().collect()
    }

    /// The best path through each edge, for those edges where that takes less than `limit`.
    fn detours(&mut self, limit: f64, groups: &mut Groups, settings: &Settings) -> Vec<Vec<usize>> {
        let (mut budget, keeps_all) = (MOST_DETOURS, !settings.method.uses(Builtin::SLOW_PLANS));
        let exploring = self.limits.exploring;
        let must_stop = || settings.must_stop().is_some() || exploring.has_passed();
        self.solve(&self.halves(limit, groups), groups, settings, must_stop);
        loop {
            let cost = |edge| if self.is_open(edge) { f64::INFINITY } else { self.us(edge, groups) };
            let (before, after) = (self.distances(false, cost), self.distances(true, cost));
            let through = |edge: usize| {
                let Range { start, end } = self.edges[edge].run;
                before[start].0 + self.us(edge, groups) + after[end].0
            };
            let is_wanted =
                |&edge: &usize| through(edge) < if keeps_all && !self.is_open(edge) { f64::INFINITY } else { limit };
            let mut edges: Vec<usize> = (0..self.edges.len()).filter(is_wanted).collect();
            edges.sort_by(|&a, &b| through(a).total_cmp(&through(b)));
            let open: Vec<usize> =
                edges.iter().copied().filter(|&edge| self.is_open(edge)).take(budget.min(16)).collect();
            if !open.is_empty() && !must_stop() {
                budget -= open.len();
                self.solve(&open, groups, settings, must_stop);
                continue;
            }
            let mut paths: Vec<Vec<usize>> = Vec::new();
            let mut seen = FxHashMap::default();
            let most = if keeps_all { usize::MAX } else { MOST_PATHS };
            for edge in edges.into_iter().filter(|&edge| !self.is_open(edge)).take(most) {
                if (keeps_all || paths.len() < MOST_OUTLINES) && paths.iter().all(|path| !path.contains(&edge)) {
                    let Range { start, end } = self.edges[edge].run;
                    let path = [self.trace(&before, start, false), vec![edge], self.trace(&after, end, true)].concat();
                    let alike = seen.entry(self.profile(&path)).or_insert(0);
                    *alike += 1;
                    paths.extend((keeps_all || *alike <= MOST_ALIKE).then_some(path));
                }
            }
            return paths;
        }
    }

    fn solve_all(&mut self, groups: &mut Groups, settings: &Settings) {
        for edges in Vec::from_iter(0..self.edges.len()).chunks(16).take_while(|_| settings.must_stop().is_none()) {
            self.solve(edges, groups, settings, || settings.must_stop().is_some());
        }
    }

    fn account(&self, groups: &mut Groups, settings: &Settings) {
        groups.unsolved += (0..self.edges.len()).filter(|&edge| self.is_open(edge)).count();
        groups.hopeless += self.edges.iter().filter(|edge| matches!(edge.state, State::Hopeless)).count();
        for Edge { run, state, .. } in &self.edges {
            let group = match *state {
                State::Solved(group, _) => Ok((group, &groups.all[group])),
                State::Open => Err(Builtin::FLOOR.name),
                State::Hopeless => Err(Builtin::DOMINATED.name),
                State::Impossible if settings.method.replay.is_some() => Err("not recorded"),
                State::Impossible => Err("too much for one kernel"),
                State::Empty => continue,
            };
            settings.trace(|| ledger::fusion(self.variant, run, &self.liveness.members(run), group));
        }
    }

    /// The rough sizes of a path's kernels. Paths that only move a small definition between two kernels have the same.
    fn profile(&self, path: &[usize]) -> Vec<i64> {
        let mut sizes: Vec<i64> = path.iter().map(|&edge| (self.edges[edge].floor_us.ln() * 8.0) as i64).collect();
        sizes.sort_unstable();
        sizes
    }

    /// Solves those of the edges that are open. Once `must_stop` says so, the rest stay open.
    fn solve(
        &mut self,
        edges: &[usize],
        groups: &mut Groups,
        settings: &Settings,
        must_stop: impl Fn() -> bool + Sync,
    ) {
        let open: Vec<usize> = edges.iter().copied().filter(|&edge| self.is_open(edge)).collect();
        let runs = Vec::from_iter(open.iter().map(|&edge| {
            let Edge { run, workspace, allowed_us, .. } = &self.edges[edge];
            let room = self.limits.workspace.map(|bytes| bytes.saturating_sub(*workspace));
            Run { definitions: run.clone(), allowance: Allowance { room, us: *allowed_us } }
        }));
        let states =
            self.repeats.solve(&self.liveness, runs, |new| groups.solve(&self.liveness, new, settings, must_stop));
        for (edge, state) in open.into_iter().zip(states) {
            self.edges[edge].state = state;
            if self.learns(settings) {
                self.pass_on(edge, groups);
            }
        }
    }

    fn outline(&self, path: &[usize]) -> Outline {
        let mut outline = Outline { variant: self.variant, cuts: Vec::new(), slots: Vec::new() };
        let mut path = path.to_vec();
        path.sort_unstable();
        let mut slot_of = FxHashMap::default();
        for edge in path.into_iter().map(|edge| &self.edges[edge]) {
            let State::Solved(group, tensors) = &edge.state else { continue };
            let instance = *slot_of.entry(*group).or_insert_with(|| {
                outline.slots.push(Slot { group: *group, first_cut: outline.cuts.len(), uses: 0 });
                outline.slots.len() - 1
            });
            outline.slots[instance].uses += usize::from(!edge.prepares);
            let recomputed = self.liveness.members(&edge.run).into_iter().filter(|&at| at < edge.run.start).collect();
            outline.cuts.push(Cut { definitions: edge.run.clone(), recomputed, instance, tensors: tensors.clone() });
        }
        outline
    }
}
