//! What a check that fails says.

use std::fmt;

/// The claim that a check is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    Rules,
    Derivation,
    Cuts,
    Schedule,
    SecondOpinion,
    DataFlow,
    Arithmetic,
    Wrapping,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{layer}: {cause}")]
pub struct Error {
    pub layer: Layer,
    pub cause: String,
}

impl Layer {
    pub(crate) fn error(self, cause: impl ToString) -> Error {
        Error { layer: self, cause: cause.to_string() }
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Rules => "rules",
            Self::Derivation => "derivation",
            Self::Cuts => "cuts",
            Self::Schedule => "schedule",
            Self::SecondOpinion => "second opinion",
            Self::DataFlow => "data flow",
            Self::Arithmetic => "arithmetic",
            Self::Wrapping => "wrapping",
        })
    }
}

pub(crate) fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}
