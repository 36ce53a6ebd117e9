//! What may happen to rounding. `docs/numerics.md` has the contract.

use serde::{Deserialize, Serialize};

/// Which roundings of op-by-op evaluation must be kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Numerics {
    /// Values may stay wider than declared.
    #[default]
    Stable,
    /// Every node's result is rounded to its type.
    Strict,
}
