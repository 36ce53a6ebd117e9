//! The cache on disk: one sealed file for each search. It only ever saves time, so its failures are ignored.

use crate::optimized::Found;
use crate::sealed::{digest, is_sealed, seal, unseal};
use serde::Serialize;
use std::fs::{self, DirEntry, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const LIMIT_VARIABLE: &str = "SUPEROPT_CACHE_BYTES";
const USUAL_LIMIT: u64 = 1 << 30;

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
        let path = self.folder.join(&self.name);
        let (name, found): (String, Found) = unseal(&fs::read(&path).ok()?)?;
        // The time of the last change stands for that of the last use, which many file systems do not keep.
        File::open(path).and_then(|file| file.set_modified(SystemTime::now())).ok();
        (name == self.name).then_some(found)
    }

    pub fn write(&self, found: &Found) {
        let limit = limit();
        let write = || {
            let bytes = seal(&(&self.name, found)).filter(|bytes| bytes.len() as u64 <= kept_of(limit))?;
            fs::create_dir_all(&self.folder).ok()?;
            superopt_graph::file::replace(&self.folder.join(&self.name), &bytes).ok()
        };
        write();
        evict(&self.folder, limit);
    }
}

fn limit() -> u64 {
    let Some(text) = std::env::var_os(LIMIT_VARIABLE).filter(|text| !text.is_empty()) else { return USUAL_LIMIT };
    text.to_str().and_then(|text| text.parse().ok()).unwrap_or_else(|| {
        let complaint = format!("{LIMIT_VARIABLE} must be a whole number of bytes, and is {text:?}");
        writeln!(std::io::stderr(), "warning: {complaint}; nothing is removed from the cache").ok();
        u64::MAX
    })
}

/// What an eviction leaves. The room below the limit spares the next writes from opening every file.
fn kept_of(limit: u64) -> u64 {
    limit - limit / 8
}

/// A file that is named as one of superopt's.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Held {
    used: SystemTime,
    bytes: u64,
    path: PathBuf,
}

/// Removes the least recently used files. It needs no lock: processes go in the same order, and a reader keeps what it
/// has opened.
fn evict(folder: &Path, limit: u64) {
    let is_digest = |name: &str| name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    // A writer that is killed leaves its draft.
    let mut files = held(folder, |name| is_digest(name) || name.starts_with(".tmp"));
    if files.iter().map(|file| file.bytes).sum::<u64>() <= limit {
        return;
    }
    files.retain(|file| is_sealed(&file.path));
    files.sort();
    let mut total: u64 = files.iter().map(|file| file.bytes).sum();
    let goal = if total > limit { kept_of(limit) } else { limit };
    for file in files {
        if total > goal {
            fs::remove_file(file.path).ok();
            total -= file.bytes;
        }
    }
}

fn held(folder: &Path, is_named: impl Fn(&str) -> bool) -> Vec<Held> {
    let held = |entry: DirEntry| {
        let file = is_named(entry.file_name().to_str()?).then(|| entry.metadata().ok())?.filter(|own| own.is_file())?;
        Some(Held { used: file.modified().ok()?, bytes: file.len(), path: entry.path() })
    };
    folder.read_dir().into_iter().flatten().flatten().filter_map(held).collect()
}
