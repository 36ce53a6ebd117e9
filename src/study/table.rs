//! A study's records as a table for people.

use crate::html::number;
use crate::summary::printable;
use superopt_lab::study::Record;

pub(super) const HEAD: [&str; 11] = [
    "strategy",
    "pruners",
    "seed",
    "ended",
    "CPU s",
    "families",
    "costed",
    "timed",
    "predicted µs",
    "best µs",
    "regret",
];

pub(super) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub(super) fn row(record: &Record) -> [String; HEAD.len()] {
    let search = &record.search;
    [
        record.strategy.clone(),
        record.pruners.clone(),
        record.seed.to_string(),
        record.ending().as_str().unwrap_or_default().into(),
        format!("{:.2}", record.cpu_seconds),
        search.families.to_string(),
        search.costed.to_string(),
        search.timed.to_string(),
        number(record.predicted_us),
        record.time_us.map_or("-".into(), number),
        record.regret().map_or("-".into(), percent),
    ]
}

pub(super) fn summary(records: &[Record]) -> String {
    let line = |graph: &str, cells: &[String]| {
        Vec::from_iter([graph].into_iter().chain(cells.iter().map(String::as_str)).map(printable))
    };
    let mut lines = vec![line("graph", &HEAD.map(String::from))];
    lines.extend(records.iter().map(|record| line(&record.graph, &row(record))));
    let width = |column: usize| lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0).min(60);
    let widths: Vec<usize> = (0..=HEAD.len()).map(width).collect();
    let pad = |cells: &Vec<String>| {
        String::from_iter(cells.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  ")))
    };
    let mut text = Vec::from_iter(lines.iter().map(|cells| pad(cells).trim_end().to_owned()));
    for record in records {
        let found = record.search.enumeration.iter().flat_map(|own| &own.discoveries);
        for rule in found.filter_map(|own| own.candidate_rule.as_ref()) {
            let note = format!("candidate rule from {} (tested, not proved): {rule}", printable(&record.graph));
            text.extend((!text.contains(&note)).then_some(note));
        }
    }
    text.join("\n")
}
