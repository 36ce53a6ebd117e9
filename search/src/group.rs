//! A group: one fusion with its families, solved once for all the runs of definitions that give it.

use crate::family::expand;
use crate::space::{Space, Visited};
use fastrand::Rng;
use std::sync::Arc;
use superopt_codegen::lower::lower;
use superopt_graph::dtype::DType;
use superopt_graph::fusion::{Fusion, Piece};
use superopt_graph::recipe::Instance;
use superopt_graph::target::Target;
use superopt_graph::term::Term;

/// What the planner spends on a family: random points, then points on the way down from the best of them.
const QUICK: Effort = Effort { samples: 6, starts: 1, steps: 120, within: 4.0 };
/// What the groups of the best plans get.
const THOROUGH: Effort = Effort { samples: 40, starts: 4, steps: 500, within: 2.5 };
/// The predicted best may exceed a limit that is only known exactly once it is lowered.
const MOST_LOWERINGS: usize = 12;

#[derive(Clone, Copy)]
struct Effort {
    samples: usize,
    starts: usize,
    steps: usize,
    /// Families whose best point is this many times slower than the group's get no more effort.
    within: f64,
}

/// A fusion without its names.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(Vec<Term>, Vec<Piece>, Vec<(u64, DType, bool)>);

pub struct Group {
    pub spaces: Vec<Space>,
    pub visited: Vec<Visited>,
    /// Why each of the other families was discarded.
    pub pruned: Vec<String>,
    /// `None` if no instance fits the GPU.
    pub best: Option<Choice>,
    is_thorough: bool,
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
    pub fn of(fusion: &Fusion) -> Key {
        let tensors = fusion.tensors.iter().map(|tensor| (tensor.elements(), tensor.dtype, tensor.constant));
        Key(fusion.terms.clone().into(), fusion.pieces.clone(), tensors.collect())
    }
}

impl Group {
    pub fn solve(fusion: Fusion, target: &Target, seed: u64) -> Group {
        let mut rng = Rng::with_seed(seed);
        let mut group = Group { spaces: vec![], visited: vec![], pruned: vec![], best: None, is_thorough: false };
        for expanded in expand(&Arc::new(fusion), target) {
            let (space, mut visited) = (Space::new(expanded), Visited::default());
            match space.sample(QUICK.samples, &mut rng, &mut visited, target) {
                Ok(()) => {
                    group.spaces.push(space);
                    group.visited.push(visited);
                }
                Err(reason) => group.pruned.push(reason),
            }
        }
        group.descend(QUICK, &mut rng, target);
        group.best = group.ranked().into_iter().next();
        group
    }

    /// Searches harder, and makes sure that the best instance can be lowered.
    pub fn refine(&mut self, target: &Target, seed: u64) {
        if std::mem::replace(&mut self.is_thorough, true) {
            return;
        }
        let mut rng = Rng::with_seed(!seed);
        for (space, visited) in self.spaces.iter().zip(&mut self.visited) {
            space.sample(THOROUGH.samples, &mut rng, visited, target).ok();
        }
        self.descend(THOROUGH, &mut rng, target);
        let ranked = self.ranked();
        let plain = ranked.iter().filter(|choice| choice.family == 0);
        let mut in_turn = ranked.iter().take(MOST_LOWERINGS).chain(plain);
        self.best = in_turn.find(|choice| lower(&self.instance(choice), target).is_ok()).cloned();
    }

    fn descend(&mut self, effort: Effort, rng: &mut Rng, target: &Target) {
        let mut order: Vec<usize> = (0..self.spaces.len()).collect();
        order.sort_by(|&a, &b| self.visited[a].best_us().total_cmp(&self.visited[b].best_us()));
        let mut best = f64::INFINITY;
        for family in order {
            let visited = &mut self.visited[family];
            for start in visited.ranked().into_iter().take(effort.starts) {
                if visited.best_us() < effort.within * best {
                    self.spaces[family].descend(start, effort.steps, rng, visited, target);
                }
            }
            best = best.min(visited.best_us());
        }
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
