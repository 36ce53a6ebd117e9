//! Accounts for a search: how much reached each level, what each pruner removed, and the trace of its decisions.

use crate::group::Group;
use crate::outline::Outline;
use crate::planner::Groups;
use crate::{Builtin, Event, Ground, Settings, Statistics};
use serde_json::{Value, json};
use std::ops::Range;
use superopt_rewrite::Variant;

impl Settings {
    /// Callers are outside parallel loops, so that the trace does not depend on the number of threads.
    pub fn trace(&self, decision: impl FnOnce() -> Value) {
        if self.method.traces {
            (self.observer)(&Event::Decided(decision()));
        }
    }
}

impl Statistics {
    pub(crate) fn count_removed(&mut self, pruner: &str, count: usize) {
        if count > 0 {
            *self.removed.entry(pruner.to_owned()).or_default() += count;
        }
    }

    fn count_refuted(&mut self, ground: Ground, count: usize) {
        if count > 0 {
            *self.refuted.entry(ground.name().to_owned()).or_default() += count;
        }
    }

    /// Counts what became of the groups, once the search is over.
    pub(crate) fn account(&mut self, groups: &Groups, outlines: &[Outline], settings: &Settings) {
        let mut is_used = vec![false; groups.all.len()];
        outlines.iter().flat_map(|outline| &outline.slots).for_each(|slot| is_used[slot.group] = true);
        (self.fusions, self.plans) = (groups.all.len(), outlines.len());
        self.count_removed(Builtin::FLOOR.name, groups.unsolved);
        self.count_refuted(Ground::Plan, groups.hopeless);
        for (at, (group, is_used)) in groups.all.iter().zip(is_used).enumerate() {
            self.families += group.spaces.len() + group.discarded.len();
            let mut pruned = |reason: &str, count: usize| {
                if count > 0 {
                    *self.pruned.entry(reason.to_owned()).or_default() += count;
                }
            };
            let outranked = if is_used { 0 } else { group.spaces.len() };
            group.discarded.iter().for_each(|family| pruned(&family.reason, 1));
            pruned("heuristic: in no plan that is predicted to be fast", outranked);
            pruned(Builtin::DOMINATED.name, group.dominated.len());

            self.count_refuted(Ground::Engine, group.too_slow.len());
            for (pruner, ground) in group.discarded.iter().filter_map(|family| family.refuted) {
                self.count_removed(pruner.name, 1);
                self.count_refuted(ground, 1);
            }
            self.count_removed(
                Builtin::SLOW_PLANS.name,
                outranked * usize::from(group.method.uses(Builtin::SLOW_PLANS)),
            );
            self.count_removed(Builtin::DOMINATED.name, group.dominated.len());
            self.count_removed(Builtin::SLOW_FAMILIES.name, group.passed_over.len());
            self.count_removed(Builtin::SLOW_INSTANCES.name, group.slow_instances());
            let refused = group.visited.iter().chain(group.discarded.iter().map(|family| &family.visited));
            refused
                .flat_map(|own| own.refused.values())
                .for_each(|&by| self.count_removed(&group.method.pruners[by].name, 1));

            self.combinations += group.combinations;
            self.enumerated += group.enumerated;
            self.costed += group.visited.iter().map(|visited| visited.count()).sum::<usize>();
            settings.trace(|| json!({"decision": "families", "group": at, "kept": is_used, "families": fates(group)}));
        }
    }
}

fn fates(group: &Group) -> Vec<Value> {
    let kept = group.spaces.iter().zip(&group.visited).enumerate().map(|(family, (space, visited))| {
        let pruner = match () {
            _ if group.dominated.contains(&family) => Some(Builtin::DOMINATED.name),
            _ if group.passed_over.contains(&family) => Some(Builtin::SLOW_FAMILIES.name),
            _ => None,
        };
        json!({
            "family": space.family().label, "costed": visited.count(), "refused": visited.refused.len(),
            "predicted_us": visited.best_us(), "pruned": pruner,
        })
    });
    kept.chain(group.discarded.iter().map(|family| json!({"family": family.label, "pruned": family.reason}))).collect()
}

pub(crate) fn variant(at: usize, variant: &Variant) -> Value {
    json!({"decision": "variant", "variant": at, "label": variant.label, "program": variant.program.to_string()})
}

/// A run without a group was not solved, for the given reason.
pub(crate) fn fusion(
    variant: usize,
    run: &Range<usize>,
    members: &[usize],
    group: Result<(usize, &Group), &str>,
) -> Value {
    let predicted_us = group.ok().and_then(|(_, group)| Some(group.best.as_ref()?.predicted_us));
    json!({
        "decision": "fusion", "variant": variant, "definitions": [run.start, run.end],
        "recomputed": members[..members.partition_point(|&member| member < run.start)],
        "group": group.ok().map(|(at, _)| at), "predicted_us": predicted_us, "pruned": group.err(),
    })
}

/// `place` is the outline's among those that are kept.
pub(crate) fn plan(outline: &Outline, groups: &Groups, place: Option<usize>) -> Value {
    json!({
        "decision": "plan", "plan": place, "variant": outline.variant, "groups": outline.groups_in_order(),
        "predicted_us": outline.predicted_us(groups), "pruned": place.is_none().then_some(Builtin::SLOW_PLANS.name),
    })
}
