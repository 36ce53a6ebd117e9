//! Rewrite rules from the user's file.

use crate::error::{Error, ErrorKind, Result};
use std::path::Path;
use superopt_ir::rule::{Rule, load_rules};
use superopt_rewrite::builtin_rules;
use superopt_verify::{Answer, is_vacuous, prove_rule};

/// The file's rules, not yet proved.
pub(crate) fn load(path: &Path) -> Result<Vec<Rule>> {
    load_rules(path, &builtin_rules()).map_err(|error| Error::from_graph(error).in_file(path))
}

/// The file's rules, if every one is proved. A vacuous one is left out: it could only turn NaN into a number.
pub(crate) fn load_proved(path: &Path) -> Result<Vec<Rule>> {
    crate::optimize::require_z3()?;
    let rules = load(path)?;
    for rule in &rules {
        let (kind, cause) = match prove_rule(rule) {
            Answer::Proved => continue,
            Answer::Refuted(values) => (ErrorKind::Refuted, format!("is false; counterexample: {values}")),
            Answer::Unknown => (ErrorKind::Undecided, "was neither proved nor refuted, so it cannot be used".into()),
        };
        return Err(Error::new(kind, format!("rule {:?} {cause}", rule.name)).in_file(path));
    }
    Ok(rules.into_iter().filter(|rule| !is_vacuous(rule)).collect())
}
