//! Internal to superopt: NVRTC, launches and timing. All calls into foreign code are in this crate.

mod compile;
mod device;
mod driver;
mod error;
mod launch;
mod nvrtc;
mod resources;
pub mod rig;

pub use compile::{Compiled, Compiler};
pub use device::Device;
pub use error::{Error, Result};
pub use launch::{Loaded, Pointers};
pub use nvrtc::{Nvrtc, offer_nvrtc_folder};
pub use resources::Resources;
pub use rig::{Accuracy, Clock, Reference, Rig, Trial};
