//! Internal to superopt: experiments on the search itself. No ordinary search uses any of it.

mod enumerate;
mod error;
pub mod fit;
pub mod recording;
pub mod study;

pub use error::{Error, Result};

use std::path::Path;
use superopt_graph::Graph;
use superopt_runtime::{Device, Reference, Rig};
use superopt_search::{Settings, Strategy};

pub const STRATEGIES: [Strategy; 3] =
    [Strategy::Symbolic, Strategy::Concrete, Strategy::Enumerate(enumerate::enumerate)];

fn start_rig(device: &Device, graph: &Graph, settings: &Settings) -> superopt_runtime::Result<Rig> {
    Rig::start(device, graph, Reference::of(graph, &settings.target), settings.seed)
}

/// Whole or not at all, with the folders above it.
fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let folders = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    folders.and_then(|()| superopt_graph::file::replace(path, bytes)).map_err(|cause| Error::write(path, cause))
}
