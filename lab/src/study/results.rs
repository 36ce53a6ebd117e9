//! A study's records as `results.csv` and as `trace.jsonl`.

use super::{Record, TOPS, VERSION};
use serde_json::{Value, json};
use superopt_search::{Builtin, Ground};

fn columns(record: &Record, pruners: &[&str]) -> Vec<(String, Value)> {
    let Record { search, audit, .. } = record;
    let (audit, enumeration) = (audit.as_ref(), search.enumeration.as_ref());
    let unproved = enumeration.map(|own| own.discoveries.iter().filter(|own| own.candidate_rule.is_some()).count());
    let fixed = [
        ("version", json!(VERSION)),
        ("run", json!(record.run)),
        ("graph", json!(record.graph)),
        ("strategy", json!(record.strategy)),
        ("pruners", json!(record.pruners)),
        ("cost_model", json!(record.cost_model)),
        ("seed", json!(record.seed)),
        ("timer", json!(record.timer)),
        ("stop_reason", record.ending()),
        ("seconds", json!(search.seconds)),
        ("cpu_seconds", json!(record.cpu_seconds)),
        ("variants", json!(search.variants)),
        ("fusions", json!(search.fusions)),
        ("plans", json!(search.plans)),
        ("families", json!(search.families)),
        ("combinations", json!(search.combinations)),
        ("enumerated", json!(search.enumerated)),
        ("costed", json!(search.costed)),
        ("timed", json!(search.timed)),
        ("faults", json!(search.faults.len())),
        ("predicted_us", json!(record.predicted_us)),
        ("time_us", json!(record.time_us)),
        ("floor_us", json!(record.floor_us)),
        ("operators", json!(enumeration.map(|own| own.operators))),
        ("operators_completed", json!(enumeration.map(|own| own.completed))),
        ("prefixes", json!(enumeration.map(|own| own.prefixes))),
        ("discoveries", json!(enumeration.map(|own| own.discoveries.len()))),
        ("candidate_rules", json!(unproved)),
        ("recorded", json!(audit.map(|own| own.candidates.len()))),
        ("stale", json!(audit.map(|own| own.stale))),
        ("recorded_best_us", json!(audit.map(|own| own.best_us))),
        ("below_bound", json!(audit.map(|own| own.below_bound))),
        ("regret", json!(record.regret())),
        ("kept_regret", json!(audit.and_then(|own| own.kept_regret))),
    ];
    let mut columns = Vec::from(fixed.map(|(name, value)| (name.to_owned(), value)));
    for (at, top) in TOPS.iter().enumerate() {
        columns.push((format!("top{top}_regret"), json!(audit.map(|own| own.top_regrets[at]))));
    }
    for &pruner in pruners {
        let (count, regret) = audit.map(|own| own.removed.get(pruner).copied().unwrap_or((0, Some(0.0)))).unzip();
        columns.push((format!("removed:{pruner}"), json!(search.removed.get(pruner).unwrap_or(&0))));
        columns.push((format!("recorded_removed:{pruner}"), json!(count)));
        columns.push((format!("regret:{pruner}"), json!(regret)));
    }
    let refuted =
        |ground: Ground| (format!("refuted:{}", ground.name()), json!(search.refuted.get(ground.name()).unwrap_or(&0)));
    columns.extend(Ground::ALL.map(refuted));
    columns
}

/// Text is quoted, and gets an apostrophe where a spreadsheet would take it for a formula.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => {
            let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
            format!("\"{}{}\"", if is_formula { "'" } else { "" }, text.replace('"', "\"\""))
        }
        number => number.to_string(),
    }
}

pub(super) fn csv(records: &[Record]) -> String {
    let mut pruners = Vec::from(Builtin::ALL.map(|pruner| pruner.name));
    for name in records.iter().flat_map(|record| record.search.removed.keys()) {
        pruners.extend((!pruners.contains(&name.as_str())).then_some(name.as_str()));
    }
    let rows: Vec<_> = records.iter().map(|record| columns(record, &pruners)).collect();
    let head = rows.first().map(|row| Vec::from_iter(row.iter().map(|(name, _)| cell(&json!(name)))));
    let rows = rows.iter().map(|row| Vec::from_iter(row.iter().map(|(_, value)| cell(value))));
    head.into_iter().chain(rows).map(|cells| cells.join(",") + "\n").collect()
}

pub(super) fn trace(records: &[Record]) -> String {
    let lines = records.iter().flat_map(|Record { run, graph, strategy, pruners, seed, trace, .. }| {
        let start = json!({
            "decision": "start", "version": VERSION, "graph": graph, "strategy": strategy, "pruners": pruners, "seed": seed,
        });
        [start].into_iter().chain(trace.iter().cloned()).map(move |mut line| {
            line.as_object_mut().map(|fields| fields.insert("run".into(), json!(run)));
            format!("{line}\n")
        })
    });
    lines.collect()
}
