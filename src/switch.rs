//! Replaces several files of a folder in one step, and touches no other.
//!
//! Each name first becomes a link, through `current`, to what it already holds. One rename points `current` at the new
//! files, and these then take the places of their links. So whenever the process dies, the names all lead to the old
//! files or all to the new ones. Exchanging two folders would not do: the user's files, or a shell, may be in this one.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

const DRAFT: &str = ".superopt-unfinished";

fn link_target(name: impl AsRef<Path>) -> PathBuf {
    Path::new(DRAFT).join("current").join(name)
}

pub(crate) fn fill(folder: &Path, files: &[(&str, &[u8])]) -> io::Result<()> {
    files.iter().try_for_each(|(name, bytes)| fs::write(folder.join(name), bytes))
}

/// Replaces the files called `old` with `new`. The folder must be locked and settled.
pub(crate) fn replace(folder: &Path, old: &[String], new: &[(&str, &[u8])]) -> io::Result<()> {
    let switched = switch(folder, old, new);
    switched.and(settle(folder))
}

fn switch(folder: &Path, old: &[String], new: &[(&str, &[u8])]) -> io::Result<()> {
    let draft = folder.join(DRAFT);
    fs::create_dir_all(draft.join("old"))?;
    fs::create_dir(draft.join("new"))?;
    fill(&draft.join("new"), new)?;
    let names = || new.iter().map(|&(name, _)| name);
    let mut dropped = old.iter().map(String::as_str).filter(|name| names().all(|kept| kept != *name));
    let point = |link: PathBuf, target: PathBuf| {
        symlink(target, draft.join("link")).and_then(|()| fs::rename(draft.join("link"), link))
    };
    let linked = old.iter().try_for_each(|name| fs::hard_link(folder.join(name), draft.join("old").join(name)));
    match linked.and_then(|()| point(draft.join("current"), "old".into())) {
        // With no links, as on FAT, only each file is replaced in one step.
        Err(cause) if matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::Unsupported) => {
            names().try_for_each(|name| fs::rename(draft.join("new").join(name), folder.join(name)))?;
            dropped.try_for_each(|name| fs::remove_file(folder.join(name)))
        }
        Err(cause) => Err(cause),
        Ok(()) => {
            names().chain(dropped).try_for_each(|name| point(folder.join(name), link_target(name)))?;
            point(draft.join("current"), "new".into())
        }
    }
}

/// Puts what each link leads to in its place. That ends a replacement, or cleans up after one that was killed.
pub(crate) fn settle(folder: &Path) -> io::Result<()> {
    if !folder.join(DRAFT).symlink_metadata().is_ok_and(|draft| draft.is_dir()) {
        return Ok(());
    }
    for entry in folder.read_dir()?.collect::<io::Result<Vec<_>>>()? {
        let (link, target) = (entry.path(), link_target(entry.file_name()));
        if link.read_link().is_ok_and(|own| own == target) {
            if link.try_exists()? { fs::rename(folder.join(target), link) } else { fs::remove_file(link) }?;
        }
    }
    fs::remove_dir_all(folder.join(DRAFT))
}
