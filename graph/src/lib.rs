//! Internal to superopt: the user's graph, its readers, the reference interpreter, and lowering to terms.

mod build;
pub mod compare;
pub mod dims;
mod einsum;
pub mod evaluate;
pub mod file;
pub mod graph;
pub mod in_place;
mod infer;
pub mod interpret;
pub mod limits;
pub mod lower;
pub mod onnx;
pub mod op;
pub mod parse;
mod promotion;
pub mod roundings;
pub mod sample;
pub mod tensor_file;
pub mod testing;
mod ties;
pub mod window;

pub use evaluate::evaluate;
pub use graph::Graph;
pub use interpret::{Precision, interpret};
pub use lower::{Lowering, lower, lower_by};
pub use parse::{load, parse};
pub use sample::sample;
