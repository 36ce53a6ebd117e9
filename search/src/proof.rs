//! Proves the winner. One that fails its proof is a bug of the generator, and gives way to the plain lowering.

use crate::outline::plain_summaries;
use crate::{Event, Outcome, Settings};
use std::time::Instant;
use superopt_codegen::generate::witnesses;
use superopt_codegen::naive::naive;
use superopt_ir::program::Program;
use superopt_ir::recipe::Recipe;
use superopt_verify::{Deadline, Kernels, Proof, Subject};

pub fn proved(mut outcome: Outcome, input: &Program, settings: &Settings, deadline: Deadline) -> Outcome {
    (settings.observer)(&Event::Activity("proving".to_owned()));
    let (start, Settings { numerics, rules, target, .. }) = (Instant::now(), settings);
    let subject = Subject { input, numerics: *numerics, rules, recipe: &outcome.recipe, target };
    let witnesses = &witnesses(&outcome.recipe, target).unwrap_or_default();
    let is_plain = outcome.recipe.cuts.is_none();
    let fault = match Proof::before(deadline, subject, Kernels { plan: &outcome.plan, witnesses }) {
        // Only a check on a GPU can vouch for code that does not look like its terms.
        Ok(Proof { objection: Some(objection), .. }) if !is_plain && outcome.time_us.is_none() => objection,
        Ok(proof) => {
            let proof = Proof { seconds: start.elapsed().as_secs_f64(), obligations: Vec::new(), ..proof };
            return Outcome { proof, ..outcome };
        }
        Err(error) => error.to_string(),
    };
    if is_plain {
        outcome.proof.not_proved.push(fault);
        return outcome;
    }
    outcome.search.faults.insert(0, format!("the winner failed its proof; {fault}"));
    let (plan, recipe) = (naive(input, target.arch, false), Recipe::plain(input));
    let plain = Outcome { kernels: plain_summaries(&plan), plan, recipe, time_us: None, ..outcome };
    proved(plain, input, settings, deadline)
}
