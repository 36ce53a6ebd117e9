//! Checks one kernel of a deep plan by its own results, which the plan's outputs may hardly show.
//!
//! A probe is a plan that runs as far as the kernel, and then computes the same from the same operands with plain kernels.

use crate::assemble::{Step, assemble};
use crate::emit::Emitted;
use crate::generate::placed;
use crate::naive::{self, Rounding};
use rustc_hash::FxHashMap;
use superopt_graph::compare::{Errors, HOPELESS};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::launch::Plan;
use superopt_ir::program::{Definition, Program, Tensor};
use superopt_ir::recipe::Cut;
use superopt_ir::scalar::Func;
use superopt_ir::target::Target;
use superopt_ir::term::{TensorId, Term};

/// The error of fewer values depends too much on chance.
const FEWEST_ELEMENTS: u64 = 64;
/// The plain kernels of one probe may be predicted to take this long.
const LONGEST_US: f64 = 6e6;

/// The probe of the last of `cuts`, or nothing if none of its results can be judged.
///
/// Each result has three outputs in a row: the kernel's, that of rounding wherever a kernel may, and that in f32.
pub fn probe(program: &Program, cuts: &[Cut], instances: &[&Emitted], target: &Target) -> Option<Plan> {
    let cut = cuts.last()?;
    let definitions = Vec::from_iter(cut.computed().map(|at| &program.definitions[at]));
    let us: f64 = definitions.iter().map(|own| 2.0 * naive::definition_us(program, own, target)).sum();
    if us > LONGEST_US || definitions.iter().any(|own| orders_floats(program, own)) {
        return None;
    }
    let (mut tensors, mut steps) = placed(program, cuts, instances);
    let own_steps = &steps[steps.len() - instances[cut.instance].kernels.len()..];
    let is_stored = |id: &TensorId| own_steps.iter().any(|step| step.tensors.contains(id));
    let can_be_judged = |tensor: &Tensor| tensor.dtype.kind() == Kind::Real && tensor.elements() >= FEWEST_ELEMENTS;
    let defined = program.definitions[cut.definitions.clone()].iter().map(|own| own.tensor);
    let results = Vec::from_iter(defined.filter(|id| is_stored(id) && can_be_judged(program.tensor(*id))));

    let [rounded, wide] = [Rounding::Most, Rounding::None].map(|rounding| {
        let (typed, plain) = naive::steps(program, &definitions, rounding);
        let defined = definitions.iter().map(|own| own.tensor);
        let copies = FxHashMap::from_iter(defined.clone().zip((tensors.len() as u32..).map(TensorId)));
        tensors.extend(defined.map(|id| typed[id.0 as usize].clone()));
        let copied = |ids: Vec<TensorId>| ids.iter().map(|id| *copies.get(id).unwrap_or(id)).collect();
        steps.extend(plain.into_iter().map(|Step { kernel, tensors }| Step { kernel, tensors: copied(tensors) }));
        copies
    });
    let outputs = Vec::from_iter(results.iter().flat_map(|id| [*id, rounded[id], wide[id]]));
    (!outputs.is_empty()).then(|| assemble(target.arch, &tensors, &program.inputs, &outputs, steps))
}

/// What is wrong with a result, given its errors and those of the rounding plain kernels.
pub fn excess(result: &Tensor, error: Errors, rounded: Errors) -> Option<String> {
    if rounded.whole.max(rounded.worst_row) >= HOPELESS {
        return None;
    }
    // A wider value may be computed approximately if it ends in 16 bits.
    let usual = rounded.allowance(if result.dtype.is_f8() { result.dtype } else { DType::Bf16 });
    let allowed = Errors { whole: 2.0 * usual.whole, worst_row: (2.0 * usual.worst_row).max(HOPELESS) };
    error.beyond(allowed).map(|excess| format!("checked singly, {:?} has {excess}", result.name))
}

/// Whether it compares two floats that vary, as a sort does. Any rounding can tip a near tie.
fn orders_floats(program: &Program, definition: &Definition) -> bool {
    let terms = &program.terms;
    let is_varying_float = |&term: &_| terms.kind(term) == Kind::Real && !matches!(terms[term], Term::Const(_));
    terms.reachable([definition.body]).into_iter().any(|term| {
        matches!(&terms[term], Term::Map(Func::Eq | Func::Lt | Func::Le, operands) if operands.iter().all(is_varying_float))
    })
}
