//! An outline: a variant cut into kernels, each of which has yet to be given a family and sizes.

use crate::KernelSummary;
use crate::floor::Floor;
use crate::group::Choice;
use crate::order::MUCH_LARGER;
use crate::planner::Groups;
use superopt_ir::launch::Plan;
use superopt_ir::law::Law;
use superopt_ir::program::Program;
use superopt_ir::recipe::{Cut, Instance};
use superopt_ir::target::Target;
use superopt_ir::term::TensorId;
use superopt_rewrite::Variant;

/// A kernel's comment names at most this many tensors.
const MOST_NAMES: usize = 12;
const LAVISH_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug)]
pub struct Outline {
    pub variant: usize,
    pub cuts: Vec<Cut>,
    /// One for each instance that the cuts name.
    pub slots: Vec<Slot>,
}

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub group: usize,
    /// The cut that lends the kernel its names, and how many launch it in each call.
    pub first_cut: usize,
    pub uses: usize,
}

fn computed(program: &Program, cut: &Cut) -> Vec<String> {
    cut.computed().map(|position| program.tensor(program.definitions[position].tensor).name.clone()).collect()
}

impl Outline {
    /// The cost model's choice for each slot, if all have one.
    pub fn predicted(&self, groups: &Groups) -> Option<Vec<Choice>> {
        self.slots.iter().map(|slot| groups.all[slot.group].best.clone()).collect()
    }

    pub fn predicted_us(&self, groups: &Groups) -> f64 {
        self.predicted(groups).map_or(f64::INFINITY, |choices| self.us(&choices))
    }

    pub fn us(&self, choices: &[Choice]) -> f64 {
        self.slots.iter().zip(choices).map(|(slot, choice)| slot.uses as f64 * choice.predicted_us).sum()
    }

    /// The share of its products that would be left if it recomputed none.
    pub fn needed_share(&self, Variant { program, derivation, .. }: &Variant, target: &Target) -> f64 {
        // A range recomputes only its own part, which no other does.
        if derivation.laws().any(|law| matches!(law, Law::Ranges(..))) {
            return 1.0;
        }
        let us = |&at: &usize| {
            Floor::of_products(&program.terms, &program.tensors, [program.definitions[at].body]).products_us(target)
        };
        let mut computed = Vec::from_iter(self.cuts.iter().flat_map(Cut::computed));
        computed.sort_unstable();
        let all: f64 = computed.iter().map(us).sum();
        computed.dedup();
        if all > 0.0 { computed.iter().map(us).sum::<f64>() / all } else { 1.0 }
    }

    /// Whether it stores a value that is large in itself, and much larger than all that the caller holds.
    pub fn is_lavish(&self, program: &Program) -> bool {
        let bytes = |tensor: &TensorId| program.tensor(*tensor).bytes();
        let given = program.inputs.iter().chain(&program.outputs).map(bytes).fold(0, u64::saturating_add);
        let largest = self.cuts.iter().flat_map(|cut| &cut.tensors).map(bytes).max().unwrap_or(0);
        largest >= LAVISH_BYTES && largest / MUCH_LARGER > given
    }

    pub fn groups_in_order(&self) -> Vec<usize> {
        self.cuts.iter().map(|cut| self.slots[cut.instance].group).collect()
    }

    pub fn instance(&self, program: &Program, groups: &Groups, slot: usize, choice: &Choice) -> Instance {
        let Slot { group, first_cut, .. } = self.slots[slot];
        let (mut instance, cut) = (groups.all[group].instance(choice), &self.cuts[first_cut]);
        for (own, &tensor) in instance.fusion.tensors.iter_mut().zip(&cut.tensors) {
            *own = program.tensor(tensor).clone();
        }
        let names = computed(program, cut);
        let last = &names[names.len().saturating_sub(MOST_NAMES)..];
        instance.description = format!("Computes {}.\n{}", last.join(", "), instance.description);
        instance
    }

    /// One summary for each launch, given how many launches each slot takes.
    pub fn summaries(
        &self,
        program: &Program,
        groups: &Groups,
        choices: &[Choice],
        launches: &[usize],
    ) -> Vec<KernelSummary> {
        let mut summaries = Vec::new();
        for cut in &self.cuts {
            let (group, choice) = (&groups.all[self.slots[cut.instance].group], &choices[cut.instance]);
            let fuses = computed(program, cut);
            let last = fuses[fuses.len() - 1..].to_vec();
            summaries.push(KernelSummary {
                fuses,
                family: group.spaces[choice.family].family().label.clone(),
                sizes: group.sizes(choice).map(|(name, value)| (name.to_owned(), value)).collect(),
            });
            let merge =
                KernelSummary { fuses: last, family: "merge of partial results".to_owned(), ..Default::default() };
            summaries.extend(std::iter::repeat_n(merge, launches[cut.instance] - 1));
        }
        summaries
    }
}

/// The summaries of the plain lowering's kernels.
pub fn plain_summaries(plan: &Plan) -> Vec<KernelSummary> {
    let summary = |launch: &superopt_ir::launch::Launch| KernelSummary {
        fuses: launch.kernel.buffers.iter().filter(|buffer| buffer.written).map(|buffer| buffer.name.clone()).collect(),
        family: "plain".to_owned(),
        ..Default::default()
    };
    plan.launches.iter().map(summary).collect()
}
