//! Checks one kernel of a deep plan by its own results, which the plan's outputs may hardly show.
//!
//! A probe is a plan that runs as far as the kernel, and then computes the same from the same operands with plain kernels.

use crate::assemble::{Step, assemble};
use crate::emit::{Emitted, is_step};
use crate::generate::{placed, waiting_as_asked};
use crate::naive::{self, Rounding};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use superopt_graph::compare::{Errors, HOPELESS};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::launch::Plan;
use superopt_ir::program::{Program, Tensor};
use superopt_ir::recipe::Cut;
use superopt_ir::scalar::Func;
use superopt_ir::target::Target;
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// The error of fewer values depends too much on chance.
const FEWEST_ELEMENTS: u64 = 64;
/// The plain kernels of one probe may be predicted to take this long.
const LONGEST_US: f64 = 6e6;

pub struct Probe {
    /// Each result has three outputs in a row: the kernel's, that of rounding wherever a kernel may, and that in f32.
    pub plan: Plan,
    pub judge: Judge,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Judge {
    /// Any rounding can tip a value over a step, as in `x > 0`, and so spoil a row.
    has_steps: bool,
}

/// The probe of the last of `cuts`, or nothing if none of its results can be judged.
pub fn probe(program: &Program, cuts: &[Cut], instances: &[&Emitted], target: &Target) -> Option<Probe> {
    let cut = cuts.last()?;
    let definitions = Vec::from_iter(cut.computed().map(|at| &program.definitions[at]));
    let us: f64 = definitions.iter().map(|own| 2.0 * naive::definition_us(program, own, target)).sum();
    let terms = program.terms.reachable(definitions.iter().map(|own| own.body));
    let stepping = terms.into_iter().map(|term| floats_at_step(&program.terms, term)).max()?;
    // Two floats are compared to order them, where near ties are many.
    if us > LONGEST_US || stepping > 1 {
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
    let plan = waiting_as_asked(assemble(target.arch, &tensors, &program.inputs, &outputs, steps), instances);
    (!outputs.is_empty()).then_some(Probe { plan, judge: Judge { has_steps: stepping > 0 } })
}

impl Judge {
    /// What a result is allowed where the rounding plain kernels have these errors, or nothing if it cannot be judged.
    pub fn allowance(self, dtype: DType, rounded: Errors) -> Option<Errors> {
        // A wider value may be computed approximately if it ends in 16 bits.
        let usual = rounded.allowance(if dtype.is_f8() { dtype } else { DType::Bf16 });
        let judges_rows = !self.has_steps && rounded.worst_row < HOPELESS;
        let worst_row = if judges_rows { (2.0 * usual.worst_row).max(HOPELESS) } else { f64::INFINITY };
        (rounded.whole < HOPELESS).then_some(Errors { whole: 2.0 * usual.whole, worst_row })
    }
}

/// How many operands are floats that vary, if the term jumps at some finite value of theirs.
fn floats_at_step(terms: &Terms, term: TermId) -> usize {
    let Term::Map(func, operands) = &terms[term] else { return 0 };
    let constant = |own: &TermId| terms.as_constant(*own).map(|value| value.to_f64());
    let jumps = match func {
        Func::Eq | Func::Lt | Func::Le => !operands.iter().filter_map(constant).any(f64::is_infinite),
        Func::Cast(DType::Bool) => true,
        _ => is_step(terms, term),
    };
    operands.iter().filter(|own| jumps && terms.kind(**own) == Kind::Real && constant(own).is_none()).count()
}
