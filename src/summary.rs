//! What a search found, in a few lines for a terminal.

use crate::figures::{described, size};
use crate::optimized::Optimized;
use crate::report::status;
use std::fmt;
use superopt_ir::launch::SizeBox;
use superopt_runtime::rig::Inputs;
use superopt_search::{Outcome, StopReason};

/// The summary lists this many kernels.
const SHOWN: usize = 12;

/// The user's text with nothing in it that a terminal would act on.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

pub(crate) fn write(optimized: &Optimized, f: &mut fmt::Formatter) -> fmt::Result {
    let outcome = &optimized.found.outcome;
    let Outcome { plan, search, floor_us, predicted_us, .. } = outcome;
    let shown = plan.calling.boxes.get(optimized.found.searched.shown);
    let kernels = described(&optimized.found);
    let (name, count) = (printable(optimized.graph().name()), kernels.len());
    write!(f, "{name}: {} for {}", counted(count, "kernel", "kernels"), plan.arch)?;
    if let Some(SizeBox { bounds, .. }) = shown {
        let sizes = plan.calling.dims.iter().zip(bounds).map(|(dim, (size, _))| format!("{}={size}", dim.name));
        let boxes = counted(plan.calling.boxes.len(), "instance", "instances");
        write!(f, " at {}, of {boxes} in all", sizes.collect::<Vec<_>>().join(" "))?;
    }
    writeln!(f)?;
    for (what, figures) in kernels.iter().take(SHOWN) {
        writeln!(f, "  {what}\n     {figures}")?;
    }
    if count > SHOWN {
        writeln!(f, "  and {} more", count - SHOWN)?;
    }
    match (outcome.time_us, &optimized.found.gpu) {
        (Some(us), Ok(gpu)) => writeln!(f, "time:   {us:.2} us on the {gpu}; the floor is {floor_us:.2} us")?,
        (_, Ok(reason) | Err(reason)) => {
            writeln!(f, "time:   untimed ({reason})")?;
            writeln!(f, "        the cost model predicts {predicted_us:.2} us; the floor is {floor_us:.2} us")?;
        }
    }
    let prepared = optimized.prepared_bytes().map_or(String::new(), |bytes| format!(", {} prepared", size(bytes)));
    writeln!(f, "memory: {} of workspace{prepared}", size(plan.workspace_bytes))?;
    let sampled = optimized.found.accuracy.iter().filter(|accuracy| accuracy.inputs == Inputs::Sampled);
    if let Some(worst) = sampled.max_by(|a, b| a.error.whole.total_cmp(&b.error.whole)) {
        writeln!(f, "error:  {:.1e} relative; op by op has {:.1e}", worst.error.whole, worst.op_by_op.whole)?;
        if search.checked_singly > 0 {
            let (passed, distinct) = (search.checked_singly, outcome.recipe.instances.len());
            writeln!(f, "        {passed} of {distinct} distinct kernels were checked singly")?;
        }
        let is_left_out = |kind: &&Inputs| optimized.found.accuracy.iter().all(|own| own.inputs != **kind);
        let left_out = Vec::from_iter(Inputs::ALL.iter().filter(is_left_out).map(Inputs::to_string));
        if !left_out.is_empty() {
            writeln!(f, "        the reference was too slow for a check on {}", left_out.join(", "))?;
        }
    }
    let ending = match search.stop_reason {
        _ if optimized.cached => " (from the cache)",
        StopReason::Budget => " (the budget ran out)",
        StopReason::Interrupted => " (interrupted)",
        _ => "",
    };
    let (variants, families) =
        (counted(search.variants, "variant", "variants"), counted(search.families, "family", "families"));
    let pruned: usize = search.pruned.values().sum();
    writeln!(
        f,
        "search: {variants}, {families}, {pruned} pruned, {} timed, {:.1} s{ending}",
        search.timed, search.seconds
    )?;
    write!(f, "proof:  {}", status(outcome))?;
    if let Some(first) = outcome.proof.not_proved.first() {
        let others = outcome.proof.not_proved.len() - 1;
        write!(
            f,
            "; not proved: {}{}",
            printable(first),
            if others > 0 { format!(", and {others} more") } else { String::new() }
        )?;
    }
    if let Some(first) = search.faults.first() {
        let faults = counted(search.faults.len(), "candidate", "candidates");
        write!(f, "\nbug:    {faults} failed, the first so: {}", printable(first))?;
    }
    optimized.warnings().iter().try_for_each(|warning| write!(f, "\nwarning: {warning}"))
}
