//! Checks the kernels of a deep winner singly, and replaces those that are wrong.

use super::{Candidate, Experiment, Progress, Tuner};
use crate::group::Choice;
use crate::{Event, Timer, Trial};
use rayon::prelude::*;
use superopt_codegen::probe::probe;

/// In a plan of so many kernels, the rounding of the others can hide the fault of one.
const DEEP: usize = 8;
const MOST_REPLACEMENTS: usize = 4;

impl Tuner<'_> {
    /// The winner and its time, with other instances where its own fail. Nothing if those fail too.
    pub(super) fn probed(
        &mut self,
        (mut winner, us): (Candidate, f64),
        progress: &Progress,
        timer: &mut dyn Timer,
    ) -> Option<(Candidate, f64)> {
        if self.outlines[winner.outline].cuts.len() < DEEP || self.settings.method.replay.is_some() {
            return Some((winner, us));
        }
        (self.settings.observer)(&Event::Activity("checking each kernel".to_owned()));
        let mut suspects = Vec::from_iter(0..winner.choices.len());
        let (mut time, mut rejected, mut passed) = (Some(us), vec![Vec::new(); suspects.len()], 0);
        loop {
            // If the plan failed as a whole, all that were just replaced stay suspect.
            if let Some(us) = time {
                suspects = self.wrong_slots(&winner, &suspects, &mut passed, timer)?;
                if suspects.is_empty() {
                    self.statistics.checked_singly = passed;
                    return Some((winner, us));
                }
            }
            if suspects.iter().any(|&slot| rejected[slot].len() == MOST_REPLACEMENTS) {
                return None;
            }
            for &slot in &suspects {
                rejected[slot].push(winner.choices[slot].clone());
                winner.choices[slot] = self.replacement(winner.outline, slot, &rejected[slot], progress)?;
            }
            let mended = [Experiment { candidate: winner.clone(), changed: None }];
            time = self.try_out(&mended, |plans| timer.race(plans))[0];
        }
    }

    fn wrong_slots(
        &mut self,
        candidate: &Candidate,
        slots: &[usize],
        passed: &mut usize,
        timer: &mut dyn Timer,
    ) -> Option<Vec<usize>> {
        let (outline, emitted) = (&self.outlines[candidate.outline], self.emit_all(candidate)?);
        let (program, instances) = (&self.variants[outline.variant].program, Vec::from_iter(&emitted));
        let of_slot = |&slot: &usize| {
            let cuts = &outline.cuts[..=outline.slots[slot].first_cut];
            Some((slot, probe(program, cuts, &instances, &self.settings.target)?))
        };
        let (slots, probes): (Vec<_>, Vec<_>) = slots.par_iter().filter_map(of_slot).unzip();
        let mut wrong = Vec::new();
        for (slot, trial) in slots.into_iter().zip(timer.probe(&probes)) {
            match trial {
                Trial::Timed { .. } => *passed += 1,
                Trial::Wrong(cause) => {
                    self.statistics.faults.push(format!("{}: {cause}", self.describe(candidate, Some(slot))));
                    wrong.push(slot);
                }
                // The kernel itself has run before, so this says nothing against it.
                Trial::Failed(cause) => {
                    (self.settings.observer)(&Event::Activity(format!("a kernel is not checked singly: {cause}")))
                }
            }
        }
        Some(wrong)
    }

    /// The best instance that is left. One of another family comes first, since neighbours tend to share a fault.
    fn replacement(&self, outline: usize, slot: usize, rejected: &[Choice], progress: &Progress) -> Option<Choice> {
        let group = self.outlines[outline].slots[slot].group;
        let measured = progress.histories.get(&group).into_iter().flat_map(|history| &history.measured);
        let mut left =
            Vec::from_iter(measured.map(|(choice, _)| choice.clone()).chain(self.groups.all[group].ranked()));
        left.retain(|choice| !rejected.contains(choice));
        left.sort_by_key(|choice| rejected.iter().any(|other| other.family == choice.family));
        left.into_iter().find(|choice| self.emit_choice(outline, slot, choice).is_some())
    }
}
