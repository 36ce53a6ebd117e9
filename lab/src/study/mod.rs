//! A study's runs, and the files that they leave. The root crate's `Study` says which runs there are.

pub mod folder;
mod record;
mod results;
mod run;

pub use record::{Audit, Record, TOPS};
pub use run::{Recorded, Run};

const VERSION: u32 = 1;
