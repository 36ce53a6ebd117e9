//! The timed candidates of one recorded graph, ready to be predicted with other constants than the fitted ones.

use crate::group::Choice;
use crate::order::ordered;
use crate::recording::Section;
use crate::replay::{Found, find};
use crate::{Rates, Settings};
use rayon::prelude::*;
use superopt_graph::Graph;
use superopt_ir::program::Program;
use superopt_ir::target::Target;
use superopt_rewrite::variants;

pub struct Samples {
    /// Measured, for each candidate that was right and that this build still generates.
    pub times: Vec<f64>,
    /// Of each candidate's kernels, the position in `kernels` and that of the instance.
    picks: Vec<Vec<(usize, usize)>>,
    kernels: Vec<Option<Found>>,
    target: Target,
}

impl Samples {
    pub fn new(graph: &Graph, section: &Section, settings: &Settings) -> Samples {
        let input = superopt_ir::normalise(&superopt_graph::lower(graph, settings.numerics));
        // `record` names kernels by their places in the file's order, and the log of a search by those in the planner's.
        let found = [false, true].map(|is_planned| {
            let in_order = |own: &Program| if is_planned { ordered(own, &settings.waits) } else { own.clone() };
            let mut variants = variants(&in_order(&input), &settings.rules, settings.numerics);
            variants.iter_mut().skip(1).for_each(|variant| variant.program = in_order(&variant.program));
            section.kernels.par_iter().map(|kernel| find(kernel, &variants, settings)).collect::<Vec<_>>()
        });
        let count =
            |kernels: &Vec<Option<Found>>| kernels.iter().flatten().flat_map(|own| &own.instances).flatten().count();
        let kernels = found.into_iter().max_by_key(count).unwrap_or_default();
        let instance = |&(kernel, pick): &(usize, usize)| kernels.get(kernel)?.as_ref()?.instances.get(pick)?.as_ref();
        let (mut times, mut picks) = (Vec::new(), Vec::new());
        for plan in &section.plans {
            for (own, us) in &plan.times {
                let own = Vec::from_iter(plan.kernels.iter().copied().zip(own.iter().copied()));
                let is_whole = own.len() == plan.kernels.len().max(1) && own.iter().all(|at| instance(at).is_some());
                if let Some(us) = us.filter(|us| is_whole && us.is_normal() && *us > 0.0) {
                    times.push(us);
                    picks.push(own);
                }
            }
        }
        Samples { times, picks, kernels, target: settings.target.clone() }
    }

    /// The mean over the candidates.
    pub fn kernels_each(&self) -> f64 {
        self.picks.iter().map(Vec::len).sum::<usize>() as f64 / self.picks.len() as f64
    }

    /// In the order of `times`.
    pub fn predict(&self, rates: &Rates) -> Vec<f64> {
        let of_kernel = |Found { group, instances, .. }: &Found| {
            Vec::from_iter(instances.iter().map(|instance| {
                instance.as_ref().map_or(0.0, |own| group.spaces[own.number].us(&own.values, &self.target, rates))
            }))
        };
        let each = Vec::from_iter(self.kernels.iter().map(|kernel| kernel.as_ref().map(of_kernel).unwrap_or_default()));
        self.picks.iter().map(|picks| picks.iter().map(|&(kernel, pick)| each[kernel][pick]).sum()).collect()
    }

    /// A candidate's families and sizes.
    pub fn describe(&self, candidate: usize) -> String {
        let kernel = |&(kernel, pick): &(usize, usize)| {
            let Found { group, instances, .. } = self.kernels[kernel].as_ref()?;
            let own = instances[pick].as_ref()?;
            let choice = Choice { family: own.number, values: own.values.clone(), predicted_us: 0.0 };
            Some(group.instance(&choice).description)
        };
        Vec::from_iter(self.picks[candidate].iter().filter_map(kernel)).join("; ")
    }
}
