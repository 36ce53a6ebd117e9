//! Internal to superopt: the shared representations, import and the reference interpreter.

pub mod array;
pub mod compare;
pub mod dtype;
pub mod error;
pub mod evaluate;
pub mod formula;
pub mod graph;
pub mod index;
mod infer;
pub mod interpret;
pub mod launch;
pub mod limits;
pub mod lower;
pub mod normalise;
pub mod op;
pub mod parse;
pub mod program;
pub mod sample;
pub mod scalar;
pub mod target;
pub mod tensor_file;
pub mod term;
pub mod testing;
pub mod thread;

pub use error::{Error, ErrorKind};
pub use evaluate::evaluate;
pub use graph::{Graph, Numerics};
pub use interpret::{Precision, interpret};
pub use lower::lower;
pub use normalise::normalise;
pub use parse::{load, parse};
pub use sample::sample;
pub mod thread_check;
