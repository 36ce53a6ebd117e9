//! From a recipe to its launch plan.

use crate::assemble::{Step, assemble};
use crate::emit::{Emitted, TooLarge, emit};
use crate::naive::naive;
use crate::wait_first;
use superopt_ir::launch::Plan;
use superopt_ir::program::{Program, Tensor};
use superopt_ir::recipe::{Cut, Recipe, Witness};
use superopt_ir::target::{Arch, Target};
use superopt_ir::term::TensorId;

pub fn generate(recipe: &Recipe, target: &Target) -> Result<Plan, TooLarge> {
    let Some(cuts) = &recipe.cuts else { return Ok(naive(&recipe.program, target.arch, false)) };
    let emitted = recipe.instances.iter().map(|instance| emit(instance, target)).collect::<Result<Vec<_>, _>>()?;
    Ok(link(&recipe.program, cuts, &Vec::from_iter(&emitted), target.arch))
}

/// One for each of the recipe's instances, for the proof of what `generate` gives.
pub fn witnesses(recipe: &Recipe, target: &Target) -> Result<Vec<Witness>, TooLarge> {
    recipe.instances.iter().map(|instance| Ok(emit(instance, target)?.witness())).collect()
}

/// The plan that runs each cut with the kernels of its instance.
pub fn link(program: &Program, cuts: &[Cut], instances: &[&Emitted], arch: Arch) -> Plan {
    let (tensors, steps) = placed(program, cuts, instances);
    waiting_as_asked(assemble(arch, &tensors, &program.inputs, &program.outputs, steps), instances)
}

pub(crate) fn waiting_as_asked(mut plan: Plan, instances: &[&Emitted]) -> Plan {
    if instances.iter().any(|emitted| emitted.wait_first) {
        wait_first::apply(&mut plan);
    }
    plan
}

/// The program's tensors with those that the kernels add, and the cuts' steps on them.
pub(crate) fn placed(program: &Program, cuts: &[Cut], instances: &[&Emitted]) -> (Vec<Tensor>, Vec<Step>) {
    let mut tensors = program.tensors.clone();
    let mut steps = Vec::new();
    for cut in cuts {
        let emitted = instances[cut.instance];
        let added = (tensors.len() as u32..).map(TensorId).take(emitted.fusion.tensors.len() - cut.tensors.len());
        let placed: Vec<TensorId> = cut.tensors.iter().copied().chain(added).collect();
        tensors.extend_from_slice(&emitted.fusion.tensors[cut.tensors.len()..]);
        for (kernel, own) in &emitted.kernels {
            steps.push(Step { kernel: kernel.clone(), tensors: own.iter().map(|id| placed[id.0 as usize]).collect() });
        }
    }
    (tensors, steps)
}
