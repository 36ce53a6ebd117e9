//! Times every candidate of a bounded space, which neither the cost model nor any pruner has a say in.
//!
//! The space has every way to cut each variant into one kernel or two, and grows in layers. A layer adds, for a lone
//! kernel, one instance of each family, drawn uniformly from the sizes that fit. For each kernel of a pair it adds one
//! instance, taking the families in a random order, and every pairing of it with the other kernel's.
//!
//! Few draws are fast. So each of the rounds that follow takes the lone kernels that were measured fastest, one of a
//! family, and adds all their neighbours: the instances in which one size is the next value, the double or the half.

use crate::fuse::{Fused, Liveness};
use crate::group::{Choice, Group, Key};
use crate::outline::{Outline, Slot};
use crate::planner::Groups;
use crate::recording::{self, Section};
use crate::{Event, Settings, Timer, Trial};
use fastrand::Rng;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use std::time::{Duration, Instant};
use superopt_codegen::emit::{Emitted, emit};
use superopt_codegen::generate::link;
use superopt_graph::Graph;
use superopt_ir::family::Family;
use superopt_ir::recipe::Cut;
use superopt_rewrite::{Variant, variants};

/// The kernels of a pair grow for this many layers, since pairings grow with its square.
const PAIR_LAYERS: usize = 8;
/// A family is left out once this many draws in a row give nothing new that fits.
const MOST_MISSES: usize = 20_000;
const MOST_EMISSIONS: usize = 8;
/// Layers are timed together until they have this many new kernels, which keeps all cores compiling.
const BATCH: usize = 64;

/// The share of the time until the deadline that goes to layers.
const LAYERS_SHARE: f64 = 0.4;

/// The instances drawn for one group.
struct Drawn {
    /// The outline and slot in which it first occurs.
    place: (usize, usize),
    rng: Rng,
    /// The families that may have more, with the one whose turn it is first.
    open: Vec<usize>,
    instances: Vec<(Choice, Emitted)>,
    /// The positions of those whose neighbours have been added.
    surrounded: Vec<usize>,
}

struct Recorder<'a> {
    settings: &'a Settings,
    variants: Vec<Variant>,
    groups: Groups,
    outlines: Vec<Outline>,
}

/// Records this many layers and rounds, or as many as end near the deadline. Also gives the candidates' faults.
pub fn record(
    graph: &Graph,
    settings: &Settings,
    [draws, rounds]: [usize; 2],
    timer: &mut dyn Timer,
) -> (Section, Vec<String>) {
    let (recorder, start) = (Recorder::new(graph, settings), Instant::now());
    let mut drawn = recorder.nothing_drawn();
    let plan = |outline: &Outline| recording::Plan { kernels: outline.groups_in_order(), times: Vec::new() };
    let mut section = Section { plans: recorder.outlines.iter().map(plan).collect(), ..Section::default() };
    let (mut faults, mut batch) = (Vec::new(), Duration::ZERO);
    let budget = settings.deadline.map_or(f64::INFINITY, |end| end.saturating_duration_since(start).as_secs_f64());
    loop {
        let (began, before) = (Instant::now(), Vec::from_iter(drawn.iter().map(|own| own.instances.len())));
        let is_full = |drawn: &[Drawn]| {
            drawn.iter().map(|own| own.instances.len()).sum::<usize>() >= before.iter().sum::<usize>() + BATCH
        };
        let has_time =
            |share: f64| settings.must_stop().is_none() && (start.elapsed() + batch / 2).as_secs_f64() < share * budget;
        if section.draws == 0 || (section.draws < draws && section.rounds == 0 && has_time(LAYERS_SHARE)) {
            while section.draws < draws.max(1) && !is_full(&drawn) {
                drawn.par_iter_mut().for_each(|own| recorder.add_layer(own, section.draws));
                section.draws += 1;
            }
        } else if section.rounds < rounds && has_time(1.0) {
            for (group, pick) in fastest_of_families(&section, &drawn) {
                if !is_full(&drawn) {
                    recorder.surround(&mut drawn[group], pick);
                }
            }
            section.rounds += 1;
        } else {
            break;
        }
        let candidates = recorder.new_candidates(&drawn, &before);
        let plans: Vec<_> = candidates.par_iter().map(|(at, picks)| recorder.link(*at, picks, &drawn)).collect();
        for ((at, picks), trial) in candidates.into_iter().zip(timer.screen(&plans)) {
            let us = match trial {
                Trial::Timed { us } => Some((us * 1000.0).round() / 1000.0),
                Trial::Wrong(cause) | Trial::Failed(cause) => {
                    faults.push(format!("{}: {cause}", recorder.describe(at, &picks, &drawn)));
                    None
                }
            };
            section.plans[at].times.push((picks, us));
        }
        let progress =
            format!("{} draws, {} rounds, {} candidates", section.draws, section.rounds, section.candidates());
        (settings.observer)(&Event::Activity(progress));
        batch = began.elapsed();
    }
    section.seconds = start.elapsed().as_secs_f64();
    section.graph = serde_json::from_str(&graph.to_json()).expect("a graph prints as JSON");
    section.kernels = drawn.iter().enumerate().map(|(group, own)| recorder.kernel(group, own)).collect();
    (section, faults)
}

/// Of each family of a lone kernel, the group and position of its fastest instance that is not surrounded. Fastest first.
fn fastest_of_families(section: &Section, drawn: &[Drawn]) -> Vec<(usize, usize)> {
    let mut timed = Vec::new();
    for plan in section.plans.iter().filter(|plan| plan.kernels.len() == 1) {
        timed.extend(plan.times.iter().filter_map(|(picks, us)| Some(((*us)?, plan.kernels[0], picks[0]))));
    }
    timed.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut seen = FxHashSet::default();
    let is_next = |&(group, pick): &(usize, usize)| {
        !drawn[group].surrounded.contains(&pick) && seen.insert((group, drawn[group].instances[pick].0.family))
    };
    timed.into_iter().map(|(_, group, pick)| (group, pick)).filter(is_next).collect()
}

impl<'a> Recorder<'a> {
    fn new(graph: &Graph, settings: &'a Settings) -> Self {
        let input = superopt_ir::normalise(&superopt_graph::lower(graph, settings.numerics));
        let variants = variants(&input, &settings.rules, settings.numerics);
        let (mut fusions, mut by_key, mut outlines) = (Vec::new(), FxHashMap::default(), Vec::<Outline>::new());
        for (variant, Variant { program, .. }) in variants.iter().enumerate() {
            let (liveness, count) = (Liveness::new(program), program.definitions.len());
            for cut in 0..count {
                let runs = [0..cut, cut..count].into_iter().filter(|run| !run.is_empty());
                let fuse = |run: Range<usize>| {
                    Some((liveness.stored(&run).next().and_then(|_| liveness.fuse(&run))?, run.clone()))
                };
                let Some(fused) = runs.map(fuse).collect::<Option<Vec<_>>>() else { continue };
                let mut outline = Outline { variant, cuts: Vec::new(), slots: Vec::new() };
                for (instance, (Fused { fusion, tensors, .. }, definitions)) in fused.into_iter().enumerate() {
                    let group = *by_key.entry(Key::of(&fusion)).or_insert_with(|| {
                        fusions.push(fusion);
                        fusions.len() - 1
                    });
                    outline.slots.push(Slot { group, first_cut: instance, uses: 1 });
                    outline.cuts.push(Cut { definitions, recomputed: Vec::new(), instance, tensors });
                }
                if outlines.iter().all(|other| other.groups_in_order() != outline.groups_in_order()) {
                    outlines.push(outline);
                }
            }
        }
        let mut groups = Groups::default();
        groups.all = fusions.into_par_iter().map(|fusion| Group::unsolved(fusion, settings)).collect();
        Recorder { settings, variants, groups, outlines }
    }

    fn nothing_drawn(&self) -> Vec<Drawn> {
        let mut rng = Rng::with_seed(self.settings.seed);
        let mut drawn = Vec::new();
        for (at, outline) in self.outlines.iter().enumerate() {
            for (slot, own) in outline.slots.iter().enumerate() {
                // Groups are numbered in the order in which they first occur.
                if own.group == drawn.len() {
                    let mut open = Vec::from_iter(0..self.groups.all[own.group].spaces.len());
                    rng.shuffle(&mut open);
                    drawn.push(Drawn {
                        place: (at, slot),
                        rng: rng.fork(),
                        open,
                        instances: Vec::new(),
                        surrounded: Vec::new(),
                    });
                }
            }
        }
        drawn
    }

    fn add_layer(&self, drawn: &mut Drawn, layer: usize) {
        let is_lone = self.outlines[drawn.place.0].slots.len() == 1;
        let wanted = drawn.instances.len() + if is_lone { usize::MAX / 2 } else { usize::from(layer < PAIR_LAYERS) };
        for _ in 0..drawn.open.len() {
            if drawn.instances.len() < wanted {
                let family = drawn.open.remove(0);
                if let Some(instance) = self.draw(drawn, family) {
                    drawn.instances.push(instance);
                    drawn.open.push(family);
                }
            }
        }
    }

    fn family(&self, (outline, slot): (usize, usize), family: usize) -> &Family {
        self.groups.all[self.outlines[outline].slots[slot].group].spaces[family].family()
    }

    /// Tells whether values fit the constraints and give a mapping that the family's instances do not have yet.
    fn is_new(&self, drawn: &Drawn, family: usize) -> impl FnMut(&Vec<u64>) -> bool + use<'_> {
        let own = self.family(drawn.place, family);
        let known = drawn.instances.iter().filter(|(choice, _)| choice.family == family);
        let mut known: FxHashSet<_> = known.map(|(choice, _)| own.instance(&choice.values)).collect();
        move |values| own.admits(values) && known.insert(own.instance(values))
    }

    fn emit(&self, (outline, slot): (usize, usize), family: usize, values: Vec<u64>) -> Option<(Choice, Emitted)> {
        let (outline, choice) = (&self.outlines[outline], Choice { family, values, predicted_us: 0.0 });
        let instance = outline.instance(&self.variants[outline.variant].program, &self.groups, slot, &choice);
        Some((choice, emit(&instance, &self.settings.target).ok()?))
    }

    fn draw(&self, drawn: &mut Drawn, family: usize) -> Option<(Choice, Emitted)> {
        let (symbols, is_new) = (&self.family(drawn.place, family).symbols, self.is_new(drawn, family));
        let draw = |_| symbols.iter().map(|symbol| drawn.rng.choice(&symbol.values).copied()).collect();
        let fitting = (0..MOST_MISSES).filter_map(draw).filter(is_new);
        fitting.take(MOST_EMISSIONS).find_map(|values| self.emit(drawn.place, family, values))
    }

    fn surround(&self, drawn: &mut Drawn, pick: usize) {
        let Choice { family, values, .. } = drawn.instances[pick].0.clone();
        let mut neighbours = Vec::new();
        for (at, symbol) in self.family(drawn.place, family).symbols.iter().enumerate() {
            let place = symbol.values.iter().position(|&value| value == values[at]).unwrap_or_default();
            for (other, &value) in symbol.values.iter().enumerate() {
                if other.abs_diff(place) == 1 || value == 2 * values[at] || 2 * value == values[at] {
                    neighbours.push([&values[..at], &[value], &values[at + 1..]].concat());
                }
            }
        }
        neighbours.retain(self.is_new(drawn, family));
        let place = drawn.place;
        drawn.instances.par_extend(neighbours.into_par_iter().filter_map(|values| self.emit(place, family, values)));
        drawn.surrounded.push(pick);
    }

    /// Each outline with an instance for each slot, of which at least one is not among the first `before`.
    fn new_candidates(&self, drawn: &[Drawn], before: &[usize]) -> Vec<(usize, Vec<usize>)> {
        let mut candidates = Vec::new();
        for (at, outline) in self.outlines.iter().enumerate() {
            let mut all: Vec<Vec<usize>> = vec![Vec::new()];
            for slot in &outline.slots {
                let picks = 0..drawn[slot.group].instances.len();
                all = all.iter().flat_map(|head| picks.clone().map(|pick| [&head[..], &[pick]].concat())).collect();
            }
            all.retain(|picks| picks.iter().zip(&outline.slots).any(|(&pick, slot)| pick >= before[slot.group]));
            candidates.extend(all.into_iter().map(|picks| (at, picks)));
        }
        candidates
    }

    fn link(&self, outline: usize, picks: &[usize], drawn: &[Drawn]) -> superopt_ir::launch::Plan {
        let Outline { variant, cuts, slots } = &self.outlines[outline];
        let emitted: Vec<_> =
            slots.iter().zip(picks).map(|(slot, &pick)| &drawn[slot.group].instances[pick].1).collect();
        link(&self.variants[*variant].program, cuts, &emitted, self.settings.target.arch)
    }

    fn describe(&self, outline: usize, picks: &[usize], drawn: &[Drawn]) -> String {
        let Outline { variant, cuts, slots } = &self.outlines[outline];
        let kernel = |((slot, cut), &pick): ((&Slot, &Cut), &usize)| {
            let instance = self.groups.all[slot.group].instance(&drawn[slot.group].instances[pick].0);
            format!("[{:?}] {}", cut.definitions, instance.description)
        };
        let kernels: Vec<String> = slots.iter().zip(cuts).zip(picks).map(kernel).collect();
        format!("({}) {}", self.variants[*variant].label, kernels.join("; "))
    }

    fn kernel(&self, group: usize, drawn: &Drawn) -> recording::Kernel {
        let (outline, group) = (&self.outlines[drawn.place.0], &self.groups.all[group]);
        let (mut families, mut instances) = (Vec::new(), Vec::new());
        for (choice, _) in &drawn.instances {
            let (names, values) = group.sizes(choice).map(|(name, value)| (name.to_owned(), value)).unzip();
            let family = (group.spaces[choice.family].family().label.clone(), names);
            let position = families.iter().position(|other| *other == family).unwrap_or(families.len());
            families.extend((position == families.len()).then_some(family));
            instances.push((position, values));
        }
        let (variant, definitions) = (&self.variants[outline.variant].label, &outline.cuts[drawn.place.1].definitions);
        recording::Kernel { variant: variant.clone(), definitions: definitions.clone(), families, instances }
    }
}
