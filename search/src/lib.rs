//! Internal to superopt: families, pruning, the cost model and the tuning loop.

mod algebra;
mod concrete;
mod cost;
mod enumeration;
mod family;
mod floor;
mod fuse;
mod group;
mod groups;
mod ledger;
mod method;
mod outcome;
mod outline;
mod planner;
mod proof;
mod record;
pub mod recording;
mod repeats;
mod replay;
mod samples;
mod search;
mod settings;
mod space;
mod tune;
mod workspace;

pub use cost::Rates;
pub use enumeration::{Discovery, Enumerate, Enumeration};
pub use method::{Builtin, Custom, Method, Strategy, View};
pub use outcome::{Attempt, KernelSummary, Outcome, Statistics, StopReason};
pub use record::record;
pub use replay::{Measured, NoTimer, Replay};
pub use samples::Samples;
pub use search::{Search, optimize};
pub use settings::{Event, Settings, Timer};
pub use superopt_runtime::Trial;
pub use superopt_verify::Proof;
