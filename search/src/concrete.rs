//! The concrete strategy: enumerates the sizes of every family, and verifies each instance before it may count.

use crate::Settings;
use crate::fuse::Liveness;
use crate::group::{Choice, Group};
use std::ops::Range;
use superopt_ir::program::Program;
use superopt_ir::recipe::{Cut, Instance, Recipe};
use superopt_ir::term::TensorId;
use superopt_verify::second_opinion;

/// A run of definitions as a program of its own, which instances are tested against.
pub struct Excerpt {
    program: Program,
    cut: Cut,
}

impl Excerpt {
    /// `tensors` are the program's behind those of the run's fusion.
    pub fn new(liveness: &Liveness, run: &Range<usize>, tensors: &[TensorId]) -> Excerpt {
        let whole = liveness.program;
        let program = Program {
            inputs: tensors.iter().copied().filter(|&tensor| liveness.within(run, tensor).is_none()).collect(),
            outputs: liveness.stored(run).map(|position| whole.definitions[position].tensor).collect(),
            definitions: liveness
                .members(run)
                .into_iter()
                .map(|position| whole.definitions[position].clone())
                .collect(),
            ..whole.clone()
        };
        let definitions = 0..program.definitions.len();
        Excerpt { program, cut: Cut { definitions, recomputed: Vec::new(), instance: 0, tensors: tensors.to_vec() } }
    }

    fn is_computed_by(&self, instance: Instance) -> bool {
        let (program, cuts) = (self.program.clone(), Some(vec![self.cut.clone()]));
        let recipe = Recipe { program, derivation: Default::default(), cuts, instances: vec![instance] };
        second_opinion(&self.program, &recipe, &[]).is_ok()
    }
}

impl Group {
    /// The families take turns, so that the result is of use whenever time runs out.
    pub(crate) fn enumerate_instances(&mut self, excerpt: &Excerpt, settings: &Settings) {
        let all = self.spaces.iter().map(|space| space.combinations(settings.seed));
        let mut waiting: Vec<_> = all.enumerate().collect();
        let mut has_tested = false;
        while !waiting.is_empty() {
            waiting.retain_mut(|(family, combinations)| {
                let is_over = has_tested && settings.must_stop().is_some();
                let Some(values) = combinations.next().filter(|_| !is_over) else { return false };
                self.enumerated += 1;
                let (choice, space) = (Choice { family: *family, values, predicted_us: 0.0 }, &self.spaces[*family]);
                if space.family().admits(&choice.values) {
                    has_tested = true;
                    if excerpt.is_computed_by(self.instance(&choice)) {
                        space.visit(&choice.values, &mut self.visited[*family], &settings.target);
                    }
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
