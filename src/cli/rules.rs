//! `superopt rules`: lists and proves the rewrite rules and the lemmas.

use super::{DONE, FAILED, UNDECIDED, say};
use crate::Result;
use std::path::PathBuf;
use superopt_verify::{Answer, Lemma, is_vacuous, prove_rule};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A file of further rules
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    crate::optimize::require_z3()?;
    let own = arguments.rules.as_deref().map(crate::rules::load).transpose()?.unwrap_or_default();
    let builtin = superopt_rewrite::builtin_rules();
    let lemmas = Lemma::ALL.into_iter().map(|lemma| {
        let mut answers = lemma.obligations().into_iter().map(|obligation| obligation.prove());
        let answer = answers.find(|answer| *answer != Answer::Proved).unwrap_or(Answer::Proved);
        (format!("lemma {}: {}", lemma.name(), lemma.summary()), answer, None)
    });
    let rules = builtin.iter().chain(&own).map(|rule| (rule.to_string(), prove_rule(rule), Some(rule)));
    let (mut proved, mut vacuous, mut refuted, mut undecided) = (0, 0, 0, 0);
    for (claim, answer, rule) in lemmas.chain(rules) {
        let (count, line) = match answer {
            Answer::Proved if rule.is_some_and(is_vacuous) => (
                &mut vacuous,
                format!("vacuous    {claim}\n           its left side is defined nowhere, so it is not used"),
            ),
            Answer::Proved => (&mut proved, format!("proved     {claim}")),
            Answer::Refuted(values) => {
                (&mut refuted, format!("refuted    {claim}\n           counterexample: {values}"))
            }
            Answer::Unknown => (&mut undecided, format!("undecided  {claim}")),
        };
        *count += 1;
        say(line)?;
    }
    let others = [(vacuous, "vacuous"), (refuted, "refuted"), (undecided, "undecided")];
    let others = others.into_iter().filter(|(count, _)| *count > 0);
    say(others.fold(format!("{proved} proved"), |line, (count, word)| format!("{line}, {count} {word}")))?;
    Ok(match (refuted, undecided) {
        (0, 0) => DONE,
        (0, _) => UNDECIDED,
        _ => FAILED,
    })
}
