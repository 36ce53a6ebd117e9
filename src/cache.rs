//! The cache on disk: one sealed file for each search. It only ever saves time, so its failures are ignored.

use crate::optimized::Found;
use crate::sealed::{digest, seal, unseal};
use serde::Serialize;
use std::path::PathBuf;

pub(crate) fn folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let shared = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("SUPEROPT_CACHE_DIR").or_else(|| Some(shared()?.join("superopt")))
}

pub(crate) struct Entry {
    folder: PathBuf,
    /// The file's name, which it also holds, so that one copied over another is not believed.
    name: String,
}

impl Entry {
    /// The entry for everything that the search depends on. Sealing adds the generator's version.
    pub fn of(key: &impl Serialize) -> Option<Entry> {
        Some(Entry { folder: folder()?, name: digest(&seal(key)?) })
    }

    pub fn read(&self) -> Option<Found> {
        let (name, found): (String, Found) = unseal(&std::fs::read(self.folder.join(&self.name)).ok()?)?;
        (name == self.name).then_some(found)
    }

    pub fn write(&self, found: &Found) {
        let write = || {
            std::fs::create_dir_all(&self.folder).ok()?;
            superopt_graph::file::replace(&self.folder.join(&self.name), &seal(&(&self.name, found))?).ok()
        };
        write();
    }
}
