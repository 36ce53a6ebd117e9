//! `study.html`.

use super::table::{HEAD, percent, row};
use crate::html::plot::{Guide, Scale, Series, plot};
use crate::html::{folded, legend, number, page, table, tag};
use superopt_lab::study::{Audit, Record, TOPS};
use superopt_search::{Builtin, Discovery, Enumeration};

const LEVELS: [&str; 6] = ["variants", "fusions", "families", "sizes", "costed", "timed"];

pub(super) fn html(records: &[Record]) -> String {
    let pruner = |own: Builtin| {
        [
            own.name.into(),
            if own.is_sound { "sound" } else { "heuristic" }.into(),
            format!("{} {}", own.unit, own.removes),
        ]
    };
    let mut body = folded("The pruners", &table(&["pruner", "kind", "removes"], Builtin::ALL.map(pruner)));
    for runs in records.chunk_by(|a, b| a.graph == b.graph) {
        body += &(tag("h2", &runs[0].graph)
            + &tag("p", &format!("Timer: {}. Cost model: {}.", runs[0].timer, runs[0].cost_model)));
        body += &table(&HEAD, runs.iter().map(row));
        body += &legend(Vec::from_iter(runs.iter().map(Record::label)).iter().map(String::as_str));
        body += &format!("<div class=\"plots\">{}{}{}</div>\n", funnel(runs), progress(runs), predictions(runs));
        body.extend(runs[0].audit.as_ref().map(recording));
        body += &folded("What each pruner removed", &removals(runs));
        body.extend(runs.iter().filter_map(|run| Some(enumeration(run, run.search.enumeration.as_ref()?))));
    }
    page("superopt study", &body)
}

fn series(runs: &[Record], is_joined: bool, points: impl Fn(&Record) -> Vec<([f64; 2], String)>) -> Vec<Series> {
    runs.iter().enumerate().rev().map(|(colour, run)| Series { colour, is_joined, points: points(run) }).collect()
}

fn funnel(runs: &[Record]) -> String {
    let points = |run: &Record| {
        let own = &run.search;
        let counts = [
            own.variants as f64,
            own.fusions as f64,
            own.families as f64,
            own.combinations,
            own.costed as f64,
            own.timed as f64,
        ];
        (0..)
            .zip(counts)
            .map(|(at, count)| ([f64::from(at), count], format!("{}: {}", run.label(), number(count))))
            .collect()
    };
    let axes = [("", Scale::Named(&LEVELS)), ("count", Scale::Logarithmic)];
    plot("From variants to timed instances", axes, &series(runs, true, points), Guide::None)
}

fn progress(runs: &[Record]) -> String {
    let is_timed = runs.iter().any(|run| !run.progress.is_empty());
    let points = |run: &Record| {
        let untimed = [[run.search.seconds, run.predicted_us]];
        let mut points: Vec<([f64; 2], String)> = Vec::new();
        for &[seconds, us] in if is_timed { &run.progress[..] } else { &untimed } {
            points.extend(points.last().map(|&([_, before], _)| ([seconds, before], String::new())));
            points.push(([seconds, us], format!("{}: {us:.2} µs", run.label())));
        }
        points
    };
    let guide = runs[0]
        .audit
        .as_ref()
        .map_or(Guide::Level("floor", runs[0].floor_us), |own| Guide::Level("best recorded", own.best_us));
    let axes = [("seconds", Scale::Linear), (if is_timed { "best µs" } else { "predicted µs" }, Scale::Logarithmic)];
    plot("Best time against search time", axes, &series(runs, true, points), guide)
}

fn predictions(runs: &[Record]) -> String {
    let timed = |run: &Record| {
        Vec::from_iter(run.search.attempts.iter().map(|own| ([own.predicted_us, own.us], own.candidate.clone())))
    };
    let series = match &runs[0].audit {
        Some(audit) => {
            series(&runs[..1], false, |_| audit.candidates.iter().map(|&point| (point, String::new())).collect())
        }
        None => series(runs, false, timed),
    };
    if series.iter().all(|own| own.points.is_empty()) {
        return String::new();
    }
    let axes = [("predicted µs", Scale::Logarithmic), ("measured µs", Scale::Logarithmic)];
    plot("Predicted against measured", axes, &series, Guide::Diagonal)
}

fn recording(audit: &Audit) -> String {
    let tops = Vec::from_iter(
        TOPS.iter().zip(audit.top_regrets).map(|(top, regret)| format!("{} at its top {top}", percent(regret))),
    );
    let Audit { candidates, stale, best_us, below_bound, .. } = audit;
    let text = format!(
        "The best of {} recorded candidates takes {best_us:.2} µs; {stale} more are no longer generated, and \
         {below_bound} beat their lower bound. The cost model's regret is {}.",
        candidates.len(),
        tops.join(", "),
    );
    tag("p", &text)
}

fn removals(runs: &[Record]) -> String {
    let rows = runs.iter().flat_map(|run| {
        run.search.removed.iter().map(move |(name, count)| {
            let unit = Builtin::ALL.iter().find(|own| own.name == name).map_or("instances", |own| own.unit);
            let (recorded, regret) = run.audit.as_ref().and_then(|audit| audit.removed.get(name).copied()).unzip();
            let recorded = recorded.map_or("-".into(), |count| count.to_string());
            [
                run.label(),
                name.clone(),
                format!("{count} {unit}"),
                recorded,
                regret.flatten().map_or("-".into(), percent),
            ]
        })
    });
    table(&["run", "pruner", "removed", "recorded candidates removed", "regret of the rest"], rows)
}

fn enumeration(run: &Record, own: &Enumeration) -> String {
    let Enumeration { operators, completed, prefixes, pruned, tested, discoveries, cut_short } = own;
    let ending = cut_short.as_ref().map_or(String::new(), |why| format!(" It ended there because {why}."));
    let text = format!(
        "{prefixes} prefixes built, {pruned} pruned, {tested} programs tested, {} new. \
         Complete up to {completed} of the input's {operators} operators.{ending}",
        discoveries.len(),
    );
    let discovery = |Discovery { program, candidate_rule, .. }: &Discovery| {
        let status = candidate_rule
            .as_ref()
            .map_or("proved: rewriting derives it too".into(), |rule| format!("tested; candidate rule: {rule}"));
        folded(&status, &tag("pre", program))
    };
    tag("h3", &run.label()) + &tag("p", &text) + &String::from_iter(discoveries.iter().map(discovery))
}
