//! Internal to superopt: from an instance to its tile program, its thread program and its CUDA text.

pub mod assemble;
pub mod cuda;
pub mod emit;
pub mod generate;
pub mod naive;
pub mod preparation;
pub mod probe;
pub mod tile;
mod wait_first;
pub mod wrap;
