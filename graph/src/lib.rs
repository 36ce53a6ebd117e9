//! Internal to superopt: the shared representations, import and the reference interpreter.

pub mod array;
pub mod dtype;
pub mod formula;
pub mod index;
pub mod launch;
pub mod program;
pub mod scalar;
pub mod target;
pub mod term;
pub mod thread;
