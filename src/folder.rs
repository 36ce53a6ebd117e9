//! Writes an output folder: whole or not at all, and never over a file that superopt did not write.
//!
//! Every file is first written to a hidden folder, and then renamed into place. The report lists the checksums of the
//! files that came with it, which tells them from the user's.

use crate::error::{Error, Result};
use crate::report::{self, Manifest};
use crate::sealed::digest;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// The names that every output folder uses.
const ALWAYS_WRITTEN: [&str; 7] = [
    "kernel.cu",
    "kernel.h",
    "input.graph.json",
    "plan.bin",
    crate::page::FILE,
    crate::certificate::FILE,
    report::FILE,
];

/// Fails, before any search, where `write` is sure to.
pub(crate) fn check(folder: &Path) -> Result<()> {
    let check = || {
        stage(&std::path::absolute(folder)?)?;
        own_files(folder, ALWAYS_WRITTEN)
    };
    check().map(drop).map_err(|cause| Error::io("write", folder, cause))
}

pub(crate) fn write(folder: &Path, files: &[(&str, Vec<u8>)], report: &str) -> Result<()> {
    let files = files.iter().map(|(name, bytes)| (*name, &bytes[..])).chain([(report::FILE, report.as_bytes())]);
    let written = std::path::absolute(folder).and_then(|folder| write_files(&folder, &files.collect::<Vec<_>>()));
    written.map_err(|cause| Error::io("write", folder, cause))
}

fn write_files(folder: &Path, files: &[(&str, &[u8])]) -> io::Result<()> {
    let stage = stage(folder)?;
    let staged = stage.path().join("folder");
    fs::create_dir(&staged)?;
    for (name, bytes) in files {
        File::create(staged.join(name))?.write_all(bytes)?;
    }
    if !folder.exists() {
        folder.parent().map_or(Ok(()), fs::create_dir_all)?;
        match fs::rename(&staged, folder) {
            // Another process was quicker.
            Err(_) if folder.exists() => {}
            renamed => return renamed,
        }
    }
    // Not every file system has locks, and they only matter between concurrent writers.
    let _lock = File::open(folder).and_then(|folder| folder.lock().map(|()| folder));
    let own = own_files(folder, files.iter().map(|&(name, _)| name))?;
    files.iter().try_for_each(|(name, _)| fs::rename(staged.join(name), folder.join(name)))?;
    own.iter().filter(|path| files.iter().all(|(name, _)| !path.ends_with(name))).try_for_each(fs::remove_file)
}

/// A hidden folder on the same file system, which is removed when it is dropped.
fn stage(folder: &Path) -> io::Result<TempDir> {
    let existing = folder.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(folder);
    if !existing.is_dir() {
        return Err(io::Error::other(format!("{} is not a folder", existing.display())));
    }
    let staged = tempfile::Builder::new().prefix(".superopt").tempdir_in(existing);
    staged
        .map_err(|cause| io::Error::other(format!("no file can be made in {} ({})", existing.display(), cause.kind())))
}

/// The files that superopt wrote here earlier. Fails if writing `wanted` would lose anything else.
fn own_files<'a>(folder: &Path, wanted: impl IntoIterator<Item = &'a str>) -> io::Result<Vec<PathBuf>> {
    let contents =
        |path: &Path| path.symlink_metadata().is_ok_and(|kind| kind.is_file()).then(|| fs::read(path).ok())?;
    let mut own = Vec::new();
    if let Ok(Manifest { files, .. }) = Manifest::read(folder) {
        let listed = files.iter().filter(|(name, _)| !name.contains('/')).map(|(name, sum)| (folder.join(name), sum));
        own.extend(
            listed.filter(|(path, sum)| contents(path).is_some_and(|old| digest(&old) == **sum)).map(|(path, _)| path),
        );
        own.push(folder.join(report::FILE));
    }
    for name in wanted {
        let path = folder.join(name);
        if path.symlink_metadata().is_ok() && !own.contains(&path) {
            return Err(io::Error::other(format!(
                "its {name} is not as superopt wrote it; move it, or choose another folder"
            )));
        }
    }
    Ok(own)
}
