//! Writes a file whole or not at all.

use std::io::Write;
use std::path::Path;

/// Readers see the old file or the new one, whole.
pub fn replace(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    // A pipe, a device or a link must stay what it is.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return std::fs::write(path, bytes);
    }
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    folder.metadata()?;
    let mut draft = tempfile::Builder::new().make_in(folder, |name| std::fs::File::create_new(name))?;
    draft.write_all(bytes)?;
    draft.persist(&path).map(drop).map_err(|failure| failure.error)
}
