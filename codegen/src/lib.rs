//! Internal to superopt: thread programs, CUDA text and the emulator.

pub mod assemble;
pub mod cuda;
pub mod emulator;
pub mod generate;
pub mod lower;
pub mod naive;
pub mod tile;
mod wait_first;
pub mod wrap;
