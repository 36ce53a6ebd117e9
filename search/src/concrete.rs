//! The concrete strategy: enumerates the sizes of every family, and verifies each instance before it may count.

use crate::Settings;
use crate::group::{Choice, Group};
use superopt_codegen::lower::lower;
use superopt_graph::recipe::Instance;

impl Group {
    /// The families take turns, so that the result is of use whenever time runs out.
    pub(crate) fn enumerate_instances(&mut self, settings: &Settings) {
        let all = self.spaces.iter().map(|space| space.combinations(settings.seed));
        let mut waiting: Vec<_> = all.enumerate().collect();
        let mut has_one = false;
        while !waiting.is_empty() {
            waiting.retain_mut(|(family, combinations)| {
                let is_over = has_one && settings.must_stop().is_some();
                let Some(values) = combinations.next().filter(|_| !is_over) else { return false };
                self.enumerated += 1;
                let choice = Choice { family: *family, values, predicted_us: 0.0 };
                let space = &self.spaces[*family];
                if space.family().admits(&choice.values) && is_verified(&self.instance(&choice), settings) {
                    has_one |= space.visit(&choice.values, &mut self.visited[*family], &settings.target).is_some();
                }
                true
            });
        }
        // Tuning may not wander to instances that were not verified.
        for (space, visited) in self.spaces.iter_mut().zip(&self.visited) {
            space.listed = Some(visited.ranked().into_iter().map(|point| point.values).collect());
        }
    }
}

fn is_verified(instance: &Instance, settings: &Settings) -> bool {
    let lowered = lower(instance, &settings.target);
    lowered.is_ok_and(|own| own.kernels.iter().all(|(kernel, _)| kernel.check(settings.target.arch).is_ok()))
}
