//! A section of a recording, matched with the candidates that this build generates.

use crate::fuse::Liveness;
use crate::group::{Choice, Group, Key};
use crate::outline::Outline;
use crate::planner::Groups;
use crate::recording::{Kernel, Section};
use crate::{Builtin, Settings, Timer, Trial};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use superopt_graph::{Graph, Lowering, lower_by};
use superopt_ir::launch::Plan;
use superopt_rewrite::{Variant, variants};

pub struct Replay {
    pub(crate) lowering: Lowering,
    by_key: FxHashMap<Key, usize>,
    /// The instances of each recorded kernel, but for those that are no longer generated.
    kernels: Vec<Vec<Option<Instance>>>,
    /// By the kernels, then by an instance of each.
    times: BTreeMap<Vec<usize>, BTreeMap<Vec<usize>, Option<f64>>>,
    /// How many recorded candidates are no longer generated.
    pub stale: usize,
    pub seconds_per_candidate: f64,
}

pub(crate) struct Instance {
    /// The family's place among all that its fusion expands to.
    pub number: usize,
    pub values: Vec<u64>,
    predicted_us: f64,
    bound_us: f64,
    serial_us: f64,
}

/// A recorded kernel, as this build generates it.
pub(crate) struct Found {
    key: Key,
    pub group: Group,
    pub instances: Vec<Option<Instance>>,
}

/// A recorded candidate that was right.
#[derive(Clone, Debug)]
pub struct Measured {
    pub us: f64,
    pub predicted_us: f64,
    /// What its families promise that it takes at least.
    pub bound_us: f64,
    /// The pruners that a search removed it with.
    pub removed_by: BTreeSet<String>,
}

/// The timer of a search whose times all come from a replay.
pub struct NoTimer;

impl Timer for NoTimer {
    fn screen(&mut self, _: &[Plan]) -> Vec<Trial> {
        Vec::new()
    }

    fn race(&mut self, _: &[Plan]) -> Vec<Trial> {
        Vec::new()
    }
}

impl Replay {
    pub fn new(graph: &Graph, section: &Section, settings: &Settings) -> Replay {
        let current = Replay::of(Lowering::Current, graph, section, settings);
        let released = (current.stale > 0).then(|| Replay::of(Lowering::Released, graph, section, settings));
        released.filter(|released| released.stale < current.stale).unwrap_or(current)
    }

    fn of(lowering: Lowering, graph: &Graph, section: &Section, settings: &Settings) -> Replay {
        let input = superopt_ir::normalise(&lower_by(lowering, graph, settings.numerics));
        let variants = variants(&input, &settings.rules, settings.numerics);
        let found: Vec<_> = section.kernels.par_iter().map(|kernel| find(kernel, &variants, settings)).collect();
        let mut replay = Replay {
            lowering,
            by_key: FxHashMap::default(),
            kernels: Vec::new(),
            times: BTreeMap::new(),
            stale: 0,
            seconds_per_candidate: section.seconds / section.candidates().max(1) as f64,
        };
        for (at, found) in found.into_iter().enumerate() {
            let is_new = |Found { key, .. }: &Found| *replay.by_key.entry(key.clone()).or_insert(at) == at;
            replay.kernels.push(found.filter(is_new).map(|found| found.instances).unwrap_or_default());
        }
        for plan in &section.plans {
            for (picks, us) in &plan.times {
                let is_time = us.is_none_or(|us| us.is_normal() && us > 0.0);
                if is_time && replay.instances(&plan.kernels, picks).is_some() {
                    replay.times.entry(plan.kernels.clone()).or_default().insert(picks.clone(), *us);
                } else {
                    replay.stale += 1;
                }
            }
        }
        replay
    }

    fn instances(&self, kernels: &[usize], picks: &[usize]) -> Option<Vec<&Instance>> {
        let instance = |(&kernel, &pick): (&usize, &usize)| self.kernels.get(kernel)?.get(pick)?.as_ref();
        (kernels.len() == picks.len()).then(|| kernels.iter().zip(picks).map(instance).collect())?
    }

    pub(crate) fn kernel(&self, key: &Key) -> Option<usize> {
        self.by_key.get(key).copied()
    }

    /// The recorded values of a family's symbols.
    pub(crate) fn listed(&self, kernel: usize, number: usize) -> BTreeSet<Vec<u64>> {
        let own = self.kernels[kernel].iter().flatten().filter(|instance| instance.number == number);
        own.map(|instance| instance.values.clone()).collect()
    }

    pub(crate) fn has(&self, outline: &Outline, groups: &Groups) -> bool {
        kernels_of(outline, groups).is_some_and(|kernels| self.times.contains_key(&kernels))
    }

    /// Nothing if the candidate was not recorded.
    pub(crate) fn trial(&self, outline: &Outline, choices: &[Choice], groups: &Groups) -> Option<Trial> {
        let pick = |cut: &superopt_ir::recipe::Cut| {
            let (group, choice) = (&groups.all[outline.slots[cut.instance].group], &choices[cut.instance]);
            let is_it =
                |own: &Instance| own.number == group.spaces[choice.family].number && own.values == choice.values;
            self.kernels[group.recorded?].iter().position(|own| own.as_ref().is_some_and(is_it))
        };
        let picks: Vec<usize> = outline.cuts.iter().map(pick).collect::<Option<_>>()?;
        let us = self.times.get(&kernels_of(outline, groups)?)?.get(&picks)?;
        Some(us.map_or_else(|| Trial::Failed("it failed when it was recorded".into()), |us| Trial::Timed { us }))
    }

    /// Every recorded candidate, with what a search that ended with these groups and outlines did to it.
    pub(crate) fn audit(&self, groups: &Groups, outlines: &[Outline]) -> Vec<Measured> {
        let mut all = Vec::new();
        for (kernels, times) in &self.times {
            let group_of = |&kernel: &usize| groups.all.iter().find(|group| group.recorded == Some(kernel));
            let own: Vec<Option<&Group>> = kernels.iter().map(group_of).collect();
            let of_plan = match outlines.iter().any(|outline| kernels_of(outline, groups).as_ref() == Some(kernels)) {
                _ if own.iter().any(Option::is_none) => Some(Builtin::FLOOR.name),
                false if own.iter().flatten().all(|group| group.best.is_some()) => Some(Builtin::SLOW_PLANS.name),
                _ => None,
            };
            for (picks, us) in times {
                let Some((&us, instances)) = us.as_ref().zip(self.instances(kernels, picks)) else { continue };
                let fates =
                    own.iter().zip(&instances).filter_map(|(group, own)| (*group)?.remover(own.number, &own.values));
                all.push(Measured {
                    us,
                    predicted_us: instances.iter().map(|own| own.predicted_us).sum(),
                    bound_us: instances.iter().map(|own| own.serial_us).sum::<f64>()
                        + instances.iter().map(|own| own.bound_us - own.serial_us).fold(0.0, f64::max),
                    removed_by: fates.chain(of_plan).map(str::to_owned).collect(),
                });
            }
        }
        all
    }
}

fn kernels_of(outline: &Outline, groups: &Groups) -> Option<Vec<usize>> {
    outline.groups_in_order().into_iter().map(|group| groups.all[group].recorded).collect()
}

/// A symbol that the recording does not name takes its first value, which for a switch is off.
pub(crate) fn find(kernel: &Kernel, variants: &[Variant], settings: &Settings) -> Option<Found> {
    let program = &variants.iter().find(|variant| variant.label == kernel.variant)?.program;
    let (liveness, run) = (Liveness::new(program), &kernel.definitions);
    program.definitions.get(run.clone()).and_then(|_| liveness.stored(run).next())?;
    let fusion = liveness.fuse(run)?.fusion;
    let (key, group) = (Key::of(&fusion), Group::unsolved(fusion, settings));
    let instance = |(family, recorded): &(usize, Vec<u64>)| {
        let (label, names) = kernel.families.get(*family)?;
        let value_of = |name: &String| recorded.get(names.iter().position(|own| own == name)?);
        group.spaces.iter().filter(|space| space.family().label == *label).find_map(|space| {
            let symbols = &space.family().symbols;
            let values = symbols.iter().map(|symbol| {
                value_of(&symbol.name).or(symbol.values.first()).filter(|value| symbol.values.contains(value)).copied()
            });
            let has_all = names.iter().all(|name| symbols.iter().any(|symbol| symbol.name == *name));
            let values = values.collect::<Option<Vec<u64>>>().filter(|own| has_all && space.family().admits(own))?;
            let view = space.view(&values, &settings.target);
            let (predicted_us, bound_us) = (settings.method.predict(view), view.bound_us());
            let floor = space.expanded.floor;
            let serial_us = if floor.is_up_to_data { 0.0 } else { floor.serial_us(&settings.target) };
            Some(Instance { number: space.number, values, predicted_us, bound_us, serial_us })
        })
    };
    let instances = kernel.instances.iter().map(instance).collect();
    Some(Found { key, group, instances })
}
