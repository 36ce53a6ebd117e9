//! Inlines the definitions at which no plan would cut.

use crate::program::Program;

/// An equal program without dead, layout and single-use pointwise definitions.
pub fn normalise(_program: &Program) -> Program {
    todo!()
}
