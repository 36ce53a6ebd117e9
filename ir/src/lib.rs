//! Internal to superopt: the compiler's representations, from terms to launch plans.

pub mod array;
mod bulk;
pub mod derivation;
pub mod dtype;
pub mod error;
pub mod family;
pub mod formula;
pub mod fusion;
pub mod index;
pub mod instruction;
pub mod launch;
pub mod law;
pub mod masks;
pub mod memory;
pub mod normalise;
mod numerics;
pub mod passes;
pub mod print;
pub mod program;
pub mod recipe;
pub mod rule;
pub mod scalar;
pub mod scan;
pub mod size;
pub mod target;
pub mod term;
pub mod text;
pub mod thread;
pub mod thread_check;
pub mod thread_walk;
pub mod tile;
mod unused;
mod validate;

pub use error::{Error, ErrorKind};
pub use normalise::normalise;
pub use numerics::Numerics;
