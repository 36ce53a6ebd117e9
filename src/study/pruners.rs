//! The sets of pruners that a study can ask for.

use super::invalid;
use crate::error::Result;
use crate::method::no_such_pruner;
use superopt_search::{Builtin, Method};

#[derive(Clone)]
pub(super) struct Selection {
    pub label: String,
    /// The names of those that are switched off.
    off: Vec<String>,
}

impl Selection {
    pub fn all() -> Selection {
        Selection { label: "all".into(), off: Vec::new() }
    }

    pub fn parse(text: &str, method: &Method) -> Result<Vec<Selection>> {
        let custom = method.pruners.iter().map(|pruner| pruner.name.as_str());
        let names: Vec<&str> = Builtin::ALL.iter().map(|pruner| pruner.name).chain(custom).collect();
        let select = |label: &str, is_on: &dyn Fn(&str) -> bool| Selection {
            label: label.into(),
            off: names.iter().filter(|name| !is_on(name)).map(|&name| name.into()).collect(),
        };
        let without = |name: &str| select(&format!("without:{name}"), &|other| other != name);
        let is_sound = |name: &str| Builtin::ALL.iter().any(|pruner| pruner.name == name && pruner.is_sound);
        let text = text.trim();
        Ok(match (text, text.split_once(':')) {
            ("all", _) => vec![Selection::all()],
            ("none", _) => vec![select(text, &|_| false)],
            ("sound", _) => vec![select(text, &is_sound)],
            ("each", _) => names.iter().map(|name| without(name)).collect(),
            (_, Some(("only" | "without", name))) if !names.contains(&name) => return Err(no_such_pruner(name, names)),
            (_, Some(("only", name))) => vec![select(text, &|other| other == name)],
            (_, Some(("without", name))) => vec![without(name)],
            _ => {
                return Err(invalid(format!(
                    "a set of pruners is all, none, sound, each, only:NAME or without:NAME, not {text:?}"
                )));
            }
        })
    }

    pub fn apply(&self, method: &mut Method) {
        method
            .disabled
            .extend(Builtin::ALL.into_iter().filter(|pruner| self.off.iter().any(|name| name == pruner.name)));
        method.pruners.retain(|pruner| !self.off.contains(&pruner.name));
    }
}
