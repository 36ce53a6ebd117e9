//! Spares a search that cannot come near the code that the caller would otherwise run.

use crate::error::Result;
use crate::optimized::Found;
use crate::parts;
use std::time::{Duration, Instant};
use superopt_graph::Graph;
use superopt_search::{Search, Settings, StopReason};

/// A plan that is predicted to take this many times the rival's time is given up.
const HOPELESS: f64 = 10.0;
/// Most graphs show after this much planning that they stand a chance.
const GLANCE: Duration = Duration::from_millis(50);

/// The cost model's plan, neither compiled nor proved, if it is predicted to lose to the rival by far.
pub(crate) fn lost(graph: &Graph, settings: &Settings, rival_us: f64) -> Result<Option<Found>> {
    let glance = Instant::now() + GLANCE;
    let hurried =
        Settings { deadline: Some(settings.deadline.map_or(glance, |end| end.min(glance))), ..settings.clone() };
    let loses = |found: &Found| found.outcome.predicted_us > HOPELESS * rival_us;
    let mut found = parts::search(graph, &hurried, forecast)?;
    if loses(&found) && found.outcome.search.stop_reason == StopReason::Budget {
        found = parts::search(graph, settings, forecast)?;
    }
    found.gpu = Err(format!(
        "the best plan is predicted to take {:.1} us, more than {HOPELESS} times the {rival_us:.1} us of the code that \
         it would replace",
        found.outcome.predicted_us
    ));
    Ok(Some(found).filter(loses))
}

fn forecast(graph: &Graph, settings: &Settings) -> Result<Found> {
    let mut outcome = Search::new(graph, settings, true).finish(None);
    outcome.proof.not_proved.push("anything, since the kernels are too slow to be used".into());
    Ok(crate::optimize::found(outcome, settings, Err(String::new())))
}
