//! What tuning has learnt about one group, and which of its instances are worth a look next.

use super::belief::Belief;
use crate::Builtin;
use crate::cost::live;
use crate::group::{Choice, Group};
use rustc_hash::FxHashSet;
use superopt_ir::family::Mapping;
use superopt_ir::target::Target;

/// The pool has this many of the best predictions of each family, and the neighbours of this many measured instances.
const FROM_FAMILY: usize = 60;
const PARENTS: usize = 4;
/// The pool leaves out what is predicted to take this many times as long as the best prediction, or a parent's.
const WITHIN: f64 = 2.5;
/// Nor may a line of parents lead further than this many times as far from the best prediction.
const DRIFT: f64 = 4.0;
const LARGEST_POOL: usize = 2000;

#[derive(Default)]
pub struct History {
    /// The time that each instance adds to a plan, fastest first.
    pub measured: Vec<(Choice, f64)>,
    tried: FxHashSet<(usize, Mapping<u64>)>,
}

/// Different values can give one kernel, as when a ring has more stages than steps.
fn identity(group: &Group, choice: &Choice) -> (usize, Mapping<u64>) {
    let family = group.spaces[choice.family].family();
    (choice.family, family.instance(&live(family, &choice.values)))
}

impl History {
    pub fn us(&self, choice: &Choice) -> Option<f64> {
        self.measured.iter().find(|(own, _)| own == choice).map(|&(_, us)| us)
    }

    pub fn record(&mut self, choice: &Choice, us: f64) {
        self.measured.retain(|(own, _)| own != choice);
        self.measured.push((choice.clone(), us));
        self.measured.sort_by(|a, b| a.1.total_cmp(&b.1));
    }

    pub fn mark_tried(&mut self, group: &Group, choice: &Choice) {
        self.tried.insert(identity(group, choice));
    }

    pub fn belief(&self, group: &mut Group, target: &Target) -> Belief {
        let mut pool: Vec<Choice> = Vec::new();
        let within = group.method.threshold(Builtin::SLOW_INSTANCES, WITHIN);
        for (parent, _) in self.measured.iter().take(PARENTS) {
            let (space, visited) = (&group.spaces[parent.family], &mut group.visited[parent.family]);
            pool.extend(space.neighbours(&parent.values, true).into_iter().filter_map(|values| {
                let values = space.with_room(values)?;
                let predicted_us =
                    space.visit(&values, visited, target).filter(|&us| us < within * parent.predicted_us)?;
                Some(Choice { family: parent.family, values, predicted_us })
            }));
        }
        let ranked = group.ranked();
        group.too_slow_us = ranked.first().map(|best| within * best.predicted_us);
        pool.retain(|choice| group.too_slow_us.is_none_or(|us| choice.predicted_us <= DRIFT * us));
        let mut counts = vec![0; group.spaces.len()];
        for choice in ranked.iter().take_while(|choice| choice.predicted_us < within * ranked[0].predicted_us) {
            counts[choice.family] += 1;
            pool.extend((counts[choice.family] <= FROM_FAMILY).then(|| choice.clone()));
        }
        let mut seen = self.tried.clone();
        pool.retain(|choice| !group.dominated.contains(&choice.family) && seen.insert(identity(group, choice)));
        pool.truncate(LARGEST_POOL);
        Belief::new(group, pool, &self.measured)
    }
}
