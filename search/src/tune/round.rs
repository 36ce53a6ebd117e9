//! Chooses a round's experiments: the bases of the outlines that can still win, then changes to them in proportion to
//! what each may gain.

use super::anchor::Anchor;
use super::belief::Belief;
use super::history::History;
use super::{Candidate, Experiment, Progress, Tuner};
use crate::outline::{Outline, Slot};
use crate::planner::Groups;
use rayon::prelude::*;
use std::collections::BTreeMap;

/// A round has this many changes times the square root of the best plan's distinct kernels, and some for each base.
const CHANGES: usize = 30;
const CHANGES_OF_BASE: usize = 2;

/// What is known of each group while a round is chosen.
struct Round<'a> {
    outlines: &'a [Outline],
    groups: &'a Groups,
    histories: &'a mut BTreeMap<usize, History>,
    anchors: &'a BTreeMap<usize, Anchor>,
    beliefs: BTreeMap<usize, Belief>,
    optimism: f64,
}

/// The slot of a base in which a group is tuned.
struct Place<'a> {
    base: &'a Candidate,
    slot: usize,
    group: usize,
    /// That the base's outline wins.
    chance: f64,
    /// Those that this round has made here so far.
    changes: u32,
}

impl Tuner<'_> {
    pub(super) fn propose(&mut self, progress: &mut Progress, optimism: f64, most_changes: usize) -> Vec<Experiment> {
        let bases = self.bases(progress);
        let is_untimed = progress.timed.is_empty();
        let mut round = self.begin_round(&bases, progress, optimism);

        let mut contenders = round.chances(&bases);
        contenders.retain(|&(_, chance)| chance > 0.0 || is_untimed);
        let unchanged = contenders.iter().map(|&(base, _)| Experiment { candidate: base.clone(), changed: None });

        let kernels = bases.first().map_or(0, |base| base.choices.len());
        let wanted = CHANGES * kernels.isqrt().max(1) + CHANGES_OF_BASE * bases.len();
        let mut places = round.places(&contenders);
        let changes = std::iter::from_fn(|| round.next_change(&mut places));
        unchanged.chain(changes.take(wanted.min(most_changes))).collect()
    }

    /// That of each outline, with the fastest outline's first.
    fn bases(&self, progress: &Progress) -> Vec<Candidate> {
        let mut bases = Vec::from_iter((0..self.outlines.len()).filter_map(|outline| self.base(outline, progress)));
        let us = |base: &Candidate| progress.outline_us(base.outline).unwrap_or(f64::INFINITY);
        bases.sort_by(|a, b| us(a).total_cmp(&us(b)));
        bases
    }

    /// The bases' instances count as tried, so that no change proposes them.
    fn begin_round<'a>(
        &'a mut self,
        bases: &[Candidate],
        Progress { histories, anchors, .. }: &'a mut Progress,
        optimism: f64,
    ) -> Round<'a> {
        for base in bases {
            for (slot, choice) in self.outlines[base.outline].slots.iter().zip(&base.choices) {
                histories.entry(slot.group).or_default().mark_tried(&self.groups.all[slot.group], choice);
            }
        }
        let belief = |(at, group)| Some((at, histories.get(&at)?.belief(group, &self.settings.target)));
        let beliefs = self.groups.all.par_iter_mut().enumerate().filter_map(belief).collect();
        Round { outlines: self.outlines, groups: self.groups, histories, anchors, beliefs, optimism }
    }
}

impl Round<'_> {
    fn slots(&self, base: &Candidate) -> &[Slot] {
        &self.outlines[base.outline].slots
    }

    /// What one use of a slot's instance takes: as measured, or else as predicted.
    fn instance_us(&self, base: &Candidate, slot: usize) -> f64 {
        let choice = &base.choices[slot];
        self.histories[&self.slots(base)[slot].group].us(choice).unwrap_or(choice.predicted_us)
    }

    fn total_us(&self, base: &Candidate) -> f64 {
        let own_us = |(at, slot): (usize, &Slot)| slot.uses as f64 * self.instance_us(base, at);
        match self.anchors.get(&base.outline) {
            Some(anchor) => anchor.promised_us(&self.outlines[base.outline], &base.choices, self.histories),
            None => self.slots(base).iter().enumerate().map(own_us).sum(),
        }
    }

    /// What the plan would save with its group's most promising instance in this slot.
    fn gain_us(&self, base: &Candidate, slot: usize) -> f64 {
        let Slot { group, uses, .. } = self.slots(base)[slot];
        let hoped_us = self.beliefs[&group].most_promising(self.optimism).map_or(f64::INFINITY, |(_, us)| us);
        uses as f64 * (self.instance_us(base, slot) - hoped_us).max(0.0)
    }

    /// Each base's chance to win: 1 for the best, and 0 for one that needs all its gains to draw level with it.
    fn chances<'b>(&self, bases: &'b [Candidate]) -> Vec<(&'b Candidate, f64)> {
        // One that has failed so far must not set the pace.
        let timed = bases.iter().filter(|base| self.anchors.is_empty() || self.anchors.contains_key(&base.outline));
        let best_us = timed.map(|base| self.total_us(base)).fold(f64::INFINITY, f64::min);
        let chance = |base: &Candidate| {
            let gains_us: f64 = (0..self.slots(base).len()).map(|slot| self.gain_us(base, slot)).sum();
            1.0 - (self.total_us(base) - best_us) / gains_us.max(1e-9)
        };
        bases.iter().map(|base| (base, chance(base))).collect()
    }

    /// Each group is tuned in the first contender that has it.
    fn places<'b>(&self, contenders: &[(&'b Candidate, f64)]) -> Vec<Place<'b>> {
        let mut places: Vec<Place> = Vec::new();
        for &(base, chance) in contenders {
            let of_earlier = places.len();
            for (slot, &Slot { group, .. }) in self.slots(base).iter().enumerate() {
                if places[..of_earlier].iter().all(|place| place.group != group) {
                    places.push(Place { base, slot, group, chance, changes: 0 });
                }
            }
        }
        places.retain(|place| place.chance > 0.0);
        places
    }

    /// Each change makes the next in the same place worth less.
    fn worth(&self, place: &Place) -> f64 {
        place.chance.powi(2) * self.gain_us(place.base, place.slot) / f64::from(2 + place.changes)
    }

    /// The most promising instance, in the place that is worth most. Nothing once no place promises a gain.
    fn next_change(&mut self, places: &mut [Place]) -> Option<Experiment> {
        let worths = places.iter_mut().map(|place| (self.worth(place), place));
        let (_, place) = worths.filter(|&(worth, _)| worth > 0.0).max_by(|a, b| a.0.total_cmp(&b.0))?;
        let belief = self.beliefs.get_mut(&place.group)?;
        let (pick, _) = belief.most_promising(self.optimism)?;
        let choice = belief.take(pick);
        self.histories.get_mut(&place.group)?.mark_tried(&self.groups.all[place.group], &choice);
        place.changes += 1;

        let mut candidate = place.base.clone();
        candidate.choices[place.slot] = choice;
        Some(Experiment { candidate, changed: Some(place.slot) })
    }
}
