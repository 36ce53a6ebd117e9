//! Internal to superopt: families, pruning, the cost model and the tuning loop.

mod cost;
mod family;
mod floor;
mod fuse;
mod group;
mod outcome;
mod outline;
mod planner;
mod search;
mod settings;
mod space;
mod tune;

pub use outcome::{KernelSummary, Outcome, Proof, Statistics, StopReason};
pub use search::{Search, optimize};
pub use settings::{Event, Settings, Timer, Trial};
