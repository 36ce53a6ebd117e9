//! Internal to superopt: NVRTC, launches and timing. All calls into foreign code are in this crate.

pub mod bench;
mod compile;
mod device;
mod driver;
mod error;
mod launch;
mod nvrtc;
mod resources;

pub use bench::{Accuracy, Bench, Clock, Reference, Trial};
pub use compile::{Compiled, Compiler};
pub use device::Device;
pub use error::{Error, Result};
pub use launch::{Loaded, Pointers};
pub use nvrtc::{Nvrtc, offer_nvrtc_folder};
pub use resources::Resources;
