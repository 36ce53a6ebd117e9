//! Writes an output folder: whole or not at all, and never over a file that superopt did not write.
//!
//! The report lists the checksums of the files that came with it, which tells them from the user's.

use crate::error::{Error, Result};
use crate::report::{self, Manifest};
use crate::sealed::{digest, digest_file};
use crate::switch;
use std::fs::{self, File};
use std::io;
use std::path::Path;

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
        require_writable(&std::path::absolute(folder)?)?;
        let _lock = lock(folder, File::lock);
        switch::settle(folder)?;
        own_files(folder, ALWAYS_WRITTEN)
    };
    check().map(drop).map_err(|cause| Error::io("write", folder, cause))
}

pub(crate) fn write(folder: &Path, files: &[(&str, Vec<u8>)], report: &str) -> Result<()> {
    let files = files.iter().map(|(name, bytes)| (*name, &bytes[..])).chain([(report::FILE, report.as_bytes())]);
    let written = std::path::absolute(folder).and_then(|folder| write_files(&folder, &files.collect::<Vec<_>>()));
    written.map_err(|cause| Error::io("write", folder, cause))
}

/// Holds the folder until the result is dropped. Not every file system has locks, and they only matter while another
/// process writes.
pub(crate) fn lock(folder: &Path, how: fn(&File) -> io::Result<()>) -> Option<File> {
    folder.is_dir().then(|| File::open(folder).ok())?.filter(|folder| how(folder).is_ok())
}

fn write_files(folder: &Path, files: &[(&str, &[u8])]) -> io::Result<()> {
    require_writable(folder)?;
    let name = digest(folder.file_name().unwrap_or_default().as_encoded_bytes());
    let drafts = folder.with_file_name(format!(".superopt-drafts-{name:.16}"));
    match (!folder.exists()).then(|| create(folder, &drafts, files)) {
        Some(Ok(())) => {}
        Some(Err(cause)) if !folder.exists() => {
            fs::remove_dir(drafts).ok();
            return Err(cause);
        }
        // It was there, or another process was quicker.
        _ => rewrite(folder, files)?,
    }
    // No draft can take the folder's place now, whether its writer was killed or is still at work.
    fs::remove_dir_all(drafts).ok();
    Ok(())
}

fn create(folder: &Path, drafts: &Path, files: &[(&str, &[u8])]) -> io::Result<()> {
    fs::create_dir_all(drafts)?;
    let draft = tempfile::tempdir_in(drafts)?;
    switch::fill(draft.path(), files)?;
    fs::rename(&draft, folder)
}

fn rewrite(folder: &Path, files: &[(&str, &[u8])]) -> io::Result<()> {
    let _lock = lock(folder, File::lock);
    switch::settle(folder)?;
    switch::replace(folder, &own_files(folder, files.iter().map(|&(name, _)| name))?, files)
}

fn require_writable(folder: &Path) -> io::Result<()> {
    let existing = folder.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(folder);
    if !existing.is_dir() {
        return Err(io::Error::other(format!("{} is not a folder", existing.display())));
    }
    tempfile::tempfile_in(existing)
        .map(drop)
        .map_err(|cause| io::Error::other(format!("no file can be made in {} ({})", existing.display(), cause.kind())))
}

/// The names of the files that superopt wrote here earlier. Fails if writing `wanted` would lose anything else.
fn own_files<'a>(folder: &Path, wanted: impl IntoIterator<Item = &'a str>) -> io::Result<Vec<String>> {
    let has = |path: &Path, sum: &str| {
        path.symlink_metadata().is_ok_and(|kind| kind.is_file()) && digest_file(path).is_ok_and(|own| own == sum)
    };
    let mut own = Vec::new();
    if let Ok(Manifest { files, .. }) = Manifest::read(folder) {
        let listed = files.into_iter().filter(|(name, sum)| !name.contains('/') && has(&folder.join(name), sum));
        own.extend(listed.map(|(name, _)| name).chain([report::FILE.into()]));
    }
    for name in wanted {
        if folder.join(name).symlink_metadata().is_ok() && own.iter().all(|own| own != name) {
            return Err(io::Error::other(format!(
                "its {name} is not as superopt wrote it; move it, or choose another folder"
            )));
        }
    }
    Ok(own)
}
