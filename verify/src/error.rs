//! What a check that fails says.

use std::fmt;

/// The claim that a check is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Rules,
    Derivation,
    Cut,
    Schedule,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{layer}: {cause}")]
pub struct Error {
    pub layer: Layer,
    pub cause: String,
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
