//! A group: one fusion with its families, solved once for all the runs of definitions that give it.

use crate::concrete::Excerpt;
use crate::family::{expand, partial_bytes};
use crate::fuse::Fused;
use crate::refute::{Cores, Ground};
use crate::space::{Empty, Space, TIME, Visited};
use crate::{Builtin, Method, Settings};
use fastrand::Rng;
use rayon::prelude::*;
use std::collections::BTreeSet;
use std::sync::Arc;
use superopt_codegen::emit::emit;
use superopt_ir::dtype::DType;
use superopt_ir::family::Engine;
use superopt_ir::formula::Constraint;
use superopt_ir::fusion::{Fusion, Piece};
use superopt_ir::recipe::Instance;
use superopt_ir::target::Target;
use superopt_ir::term::Term;
use superopt_verify::Deadline;

/// What the planner spends on a family: random points, then points on the way down from the best of them.
const QUICK: Effort = Effort { samples: 6, starts: 1, steps: 100, within: 3.0 };
/// What its best families get next.
const POLISH: Effort = Effort { samples: 0, starts: 2, steps: 600, within: 1.6 };
/// What the groups of the best plans get.
const THOROUGH: Effort = Effort { samples: 40, starts: 4, steps: 500, within: 2.5 };
/// The predicted best may exceed a limit that is only known exactly once it is emitted.
const MOST_EMISSIONS: usize = 12;

#[derive(Clone, Copy)]
struct Effort {
    samples: usize,
    starts: usize,
    steps: usize,
    /// Families whose best point is this many times slower than the group's get no more effort.
    within: f64,
}

/// What the rest of a plan leaves to one kernel.
#[derive(Clone, Copy)]
pub struct Allowance {
    /// The workspace for partial results, if there is a limit.
    pub room: Option<u64>,
    /// With more, the plan is slower than the best time that is known.
    pub us: f64,
}

/// A fusion without its names.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(Vec<Term>, Vec<Piece>, Vec<(u64, DType, bool)>);

#[derive(Default)]
pub struct Group {
    pub spaces: Vec<Space>,
    pub visited: Vec<Visited>,
    /// `None` if no instance fits the GPU.
    pub best: Option<Choice>,
    pub method: Arc<Method>,
    /// Its position among the kernels of a replay.
    pub recorded: Option<usize>,
    /// The families that are not in `spaces`.
    pub discarded: Vec<Discarded>,
    /// The engines that got no families, since none could be fast enough.
    pub too_slow: Vec<Engine>,
    /// Positions in `spaces`: of the families that cannot win, and of those that got no descent.
    pub dominated: BTreeSet<usize>,
    pub passed_over: BTreeSet<usize>,
    /// Tuning left out the instances that are predicted to take this long.
    pub too_slow_us: Option<f64>,
    /// As in `Statistics`.
    pub combinations: f64,
    pub enumerated: usize,
    is_thorough: bool,
}

pub struct Discarded {
    pub number: usize,
    pub label: String,
    pub reason: String,
    /// The sound pruner that removed it, if one did.
    pub refuted: Option<(Builtin, Ground)>,
    pub visited: Visited,
}

/// An instance of one of a group's families.
#[derive(Clone, Debug)]
pub struct Choice {
    pub family: usize,
    pub values: Vec<u64>,
    pub predicted_us: f64,
}

impl PartialEq for Choice {
    fn eq(&self, other: &Self) -> bool {
        (self.family, &self.values) == (other.family, &other.values)
    }
}

impl Key {
    /// Whether a kernel of it could leave partial results.
    pub fn has_reductions(&self) -> bool {
        self.0.iter().any(|term| matches!(term, Term::Reduce(..)))
    }

    pub fn of(fusion: &Fusion) -> Key {
        let tensors = fusion.tensors.iter().map(|tensor| (tensor.elements(), tensor.dtype, tensor.constant));
        Key(fusion.terms.clone().into(), fusion.pieces.clone(), tensors.collect())
    }
}

/// Families are searched in parallel, so each draws its own numbers.
fn own_rng(seed: u64, space: &Space) -> Rng {
    Rng::with_seed(seed.wrapping_mul(2 * space.number as u64 + 1))
}

impl Group {
    /// All of a fusion's families, with no point visited.
    pub fn unsolved(fusion: Fusion, settings: &Settings) -> Group {
        Group::within(f64::INFINITY, fusion, None, settings)
    }

    fn within(limit_us: f64, fusion: Fusion, joined: Option<Fusion>, settings: &Settings) -> Group {
        let (mut families, too_slow) = expand(&Arc::new(fusion), false, limit_us, settings);
        families.extend(joined.into_iter().flat_map(|own| expand(&Arc::new(own), true, limit_us, settings).0));
        let families = families.into_iter().enumerate();
        let spaces: Vec<_> = families.map(|(number, own)| Space::new(own, number, settings.method.clone())).collect();
        let visited = vec![Visited::default(); spaces.len()];
        Group { spaces, visited, too_slow, method: settings.method.clone(), ..Group::default() }
    }

    /// With an excerpt, by the concrete strategy.
    pub fn solve(
        Fused { fusion, joined, .. }: &Fused,
        Allowance { room, us: limit_us }: Allowance,
        recorded: Option<usize>,
        excerpt: Option<Excerpt>,
        is_of_few: bool,
        settings: &Settings,
    ) -> Group {
        // Neither a recording nor the concrete strategy has joined forms.
        let joined = joined.clone().filter(|_| recorded.is_none() && excerpt.is_none());
        let mut group = Group { recorded, ..Group::within(limit_us, fusion.clone(), joined, settings) };
        for space in &mut group.spaces {
            if limit_us.is_finite() {
                space.limit_time(limit_us);
            }
            space.listed = settings.method.replay.as_ref().zip(recorded).map(|(own, at)| own.listed(at, space.number));
            let family = &mut space.expanded.family;
            let limit =
                |room: u64| Constraint { reason: "workspace".into(), need: partial_bytes(family), limit: room.into() };
            family.constraints.extend(room.map(limit));
            group.combinations += space.size() as f64;
        }
        let mut rng = Rng::with_seed(settings.seed);
        if let Some(excerpt) = excerpt {
            group.enumerate_instances(&excerpt, settings);
            group.keep(|_, visited| if visited.count() == 0 { Err(Empty::NoneFound) } else { Ok(()) });
        } else {
            let seed = rng.u64(..);
            let unlisted = group.spaces.par_iter().zip(&mut group.visited).filter(|(space, _)| space.listed.is_none());
            unlisted
                .for_each(|(space, own)| space.sample(QUICK.samples, &mut own_rng(seed, space), own, &settings.target));
            let open = group.spaces.iter().zip(&group.visited).filter(|(space, own)| space.needs_solver(own));
            let mut answers = Cores::decide(&Vec::from_iter(open.map(|(space, _)| space.family()))).into_iter();
            group.keep(|space, own| {
                space.start(space.needs_solver(own).then(|| answers.next()).flatten(), own, settings)
            });
            group.descend(QUICK, &mut rng, &settings.target);
            // A kernel that is mostly launch has little to gain, unless the graph has little else.
            let is_long = |space: &Space| space.expanded.floor.us(&settings.target) > 4.0 * settings.target.launch_us;
            if is_of_few || group.spaces.first().is_some_and(is_long) {
                let passed_over = std::mem::take(&mut group.passed_over);
                group.descend(POLISH, &mut rng, &settings.target);
                group.passed_over.retain(|family| passed_over.contains(family));
            }
        }
        group.best = group.ranked().into_iter().next();
        group
    }

    /// Discards the families that `examine` finds empty.
    fn keep(&mut self, mut examine: impl FnMut(&mut Space, &mut Visited) -> Result<(), Empty>) {
        for (mut space, mut visited) in
            std::mem::take(&mut self.spaces).into_iter().zip(std::mem::take(&mut self.visited))
        {
            let Err(why) = examine(&mut space, &mut visited) else {
                self.spaces.push(space);
                self.visited.push(visited);
                continue;
            };
            let refuted = match &why {
                Empty::Infeasible(reason, ground) if reason.starts_with(TIME) => Some((Builtin::DOMINATED, *ground)),
                Empty::Infeasible(_, ground) => Some((Builtin::INFEASIBLE, *ground)),
                Empty::NoneFound => None,
            };
            let reason = match (&why, visited.refused.values().min()) {
                (Empty::Infeasible(reason, _), _) => format!("infeasible: {reason}"),
                (_, Some(&pruner)) => format!("heuristic: {}", self.method.pruners[pruner].name),
                _ if self.recorded.is_some() => "not recorded".to_owned(),
                _ => "heuristic: no feasible sizes found".to_owned(),
            };
            let label = space.family().label.clone();
            self.discarded.push(Discarded { number: space.number, label, reason, refuted, visited });
        }
    }

    /// Searches harder if there is time, and makes sure that the best instance can be emitted.
    pub fn refine(&mut self, target: &Target, seed: u64, grace: Deadline) {
        if std::mem::replace(&mut self.is_thorough, true) {
            return;
        }
        if !grace.has_passed() {
            let mut rng = Rng::with_seed(!seed);
            for (space, visited) in
                self.spaces.iter().zip(&mut self.visited).filter(|(space, _)| space.listed.is_none())
            {
                space.sample(THOROUGH.samples, &mut rng, visited, target);
            }
            self.descend(THOROUGH, &mut rng, target);
        }
        let ranked = self.ranked();
        let plain = ranked.iter().filter(|choice| choice.family == 0);
        let mut in_turn = ranked.iter().take(MOST_EMISSIONS).chain(plain);
        self.best = in_turn.find(|choice| emit(&self.instance(choice), target).is_ok()).cloned();
    }

    fn descend(&mut self, effort: Effort, rng: &mut Rng, target: &Target) {
        let (seed, within) = (rng.u64(..), self.method.threshold(Builtin::SLOW_FAMILIES, effort.within));
        let best = self.visited.iter().map(Visited::best_us).fold(f64::INFINITY, f64::min);
        let descend = |(family, (space, visited)): (usize, (&Space, &mut Visited))| {
            // Random points seldom hold an axis whole, and the solver's point says nothing about speed.
            let is_unknown = space.expanded.is_joined && visited.count() == 1;
            if space.listed.is_none() && !is_unknown && visited.best_us() >= within * best {
                return Some(family);
            }
            let mut rng = own_rng(seed, space);
            for start in visited.ranked().into_iter().take(effort.starts).filter(|_| space.listed.is_none()) {
                space.descend(start, effort.steps, &mut rng, visited, target);
            }
            None
        };
        self.passed_over = self.spaces.par_iter().zip(&mut self.visited).enumerate().filter_map(descend).collect();
    }

    pub fn slow_instances(&self) -> usize {
        let count = |limit: f64| self.ranked().iter().filter(|choice| choice.predicted_us >= limit).count();
        self.too_slow_us.map_or(0, count)
    }

    /// The name of the pruner that removed an instance of the family with this number, if one did.
    pub fn remover(&self, number: usize, values: &[u64]) -> Option<&str> {
        let refuser = |visited: &Visited| Some(self.method.pruners[*visited.refused.get(values)?].name.as_str());
        if let Some(family) = self.discarded.iter().find(|family| family.number == number) {
            return family.refuted.map(|(pruner, _)| pruner.name).or_else(|| refuser(&family.visited));
        }
        let family = self.spaces.iter().position(|space| space.number == number)?;
        let is_slow = self.visited[family].us(values).zip(self.too_slow_us).is_some_and(|(us, limit)| us >= limit);
        let builtin = if self.dominated.contains(&family) {
            Some(Builtin::DOMINATED)
        } else {
            is_slow.then_some(Builtin::SLOW_INSTANCES)
        };
        refuser(&self.visited[family]).or(builtin.map(|pruner| pruner.name))
    }

    /// Every instance that has been costed, fastest first.
    pub fn ranked(&self) -> Vec<Choice> {
        let choices = self.visited.iter().enumerate().flat_map(|(family, visited)| {
            visited.ranked().into_iter().map(move |point| Choice {
                family,
                values: point.values,
                predicted_us: point.us,
            })
        });
        let mut choices: Vec<Choice> = choices.collect();
        choices.sort_by(|a, b| a.predicted_us.total_cmp(&b.predicted_us));
        choices
    }

    /// The symbols that have more than one value, with the chosen ones.
    pub fn sizes<'a>(&'a self, choice: &'a Choice) -> impl Iterator<Item = (&'a str, u64)> {
        let symbols = self.spaces[choice.family].family().symbols.iter().zip(&choice.values);
        symbols.filter(|(symbol, _)| symbol.values.len() > 1).map(|(symbol, &value)| (symbol.name.as_str(), value))
    }

    pub fn instance(&self, choice: &Choice) -> Instance {
        let family = self.spaces[choice.family].family();
        let sizes: Vec<String> = self.sizes(choice).map(|(name, value)| format!("{name}={value}")).collect();
        let description = format!("{}: {}", family.label, sizes.join(" "));
        Instance { fusion: Fusion::clone(&family.fusion), mapping: family.instance(&choice.values), description }
    }
}
