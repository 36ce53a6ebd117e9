//! Ties the times of an outline's kernels to the last timing of its whole base.
//!
//! A kernel's time is known only from differences, which are noisy and depend on its neighbours. The best of many
//! promises too much, and sums of such times drift away from the plan's.

use super::history::History;
use crate::group::Choice;
use crate::outline::Outline;
use std::collections::BTreeMap;

/// An instance is taken to need at least this share of its predicted time.
pub const LEAST_OF_PREDICTION: f64 = 0.05;

pub struct Anchor {
    pub choices: Vec<Choice>,
    pub us: f64,
}

impl Anchor {
    /// What the outline should take with these choices.
    pub fn promised_us(&self, outline: &Outline, choices: &[Choice], histories: &BTreeMap<usize, History>) -> f64 {
        self.us - self.gains_us(outline, choices, histories).iter().sum::<f64>()
    }

    /// Charges what `next` fell short of its promise to the instances that are new in it, in proportion to their gains.
    pub fn settle(&self, outline: &Outline, next: &Anchor, histories: &mut BTreeMap<usize, History>) {
        let gains = self.gains_us(outline, &next.choices, histories);
        let shortfall = next.us - (self.us - gains.iter().sum::<f64>());
        let all: f64 = gains.iter().map(|gain| gain.max(0.0)).sum();
        for ((slot, choice), gain) in outline.slots.iter().zip(&next.choices).zip(gains).filter(|own| own.1 > 0.0) {
            let history = histories.entry(slot.group).or_default();
            let Some(us) = history.us(choice) else { continue };
            let settled = us + shortfall * gain / all / slot.uses as f64;
            history.record(choice, settled.max(LEAST_OF_PREDICTION * choice.predicted_us));
        }
    }

    fn gains_us(&self, outline: &Outline, choices: &[Choice], histories: &BTreeMap<usize, History>) -> Vec<f64> {
        let gain = |at: usize| {
            let history = histories.get(&outline.slots[at].group)?;
            Some(outline.slots[at].uses as f64 * (history.us(&self.choices[at])? - history.us(&choices[at])?))
        };
        (0..choices.len()).map(|at| gain(at).unwrap_or(0.0)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outline::Slot;

    #[test]
    fn instances_that_do_not_keep_their_promise_give_way_to_the_old_ones() {
        let choice = |size| Choice { family: 0, values: vec![size], predicted_us: 4.0 };
        let slots = [(0, 1), (1, 2), (2, 1)].map(|(group, uses)| Slot { group, first_cut: 0, uses }).into();
        let (outline, mut histories) = (Outline { variant: 0, cuts: Vec::new(), slots }, BTreeMap::new());
        for (group, size, us) in [(0, 1, 4.0), (0, 2, 3.0), (1, 1, 4.0), (1, 2, 2.5), (2, 1, 4.0)] {
            History::record(histories.entry(group).or_default(), &choice(size), us);
        }
        let anchor = |sizes: [u64; 3], us| Anchor { choices: sizes.map(choice).into(), us };
        let (old, new) = (anchor([1, 1, 1], 20.0), anchor([2, 2, 1], 22.0));
        assert_eq!(old.promised_us(&outline, &new.choices, &histories), 16.0);

        old.settle(&outline, &new, &mut histories);
        assert_eq!(old.promised_us(&outline, &new.choices, &histories), 22.0);
        assert_eq!([0, 1].map(|group| histories[&group].us(&choice(2))), [Some(4.5), Some(4.75)]);
        assert!(histories.values().all(|history| history.measured[0].0 == choice(1)));
    }
}
