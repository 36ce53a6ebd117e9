//! Why a study or a recording cannot be made or read.

use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: String },
    #[error("the study was interrupted; run it again to resume")]
    Interrupted,
    #[error(transparent)]
    Runtime(#[from] superopt_runtime::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn write(path: &Path, cause: impl ToString) -> Error {
        Error::Write { path: path.into(), cause: cause.to_string() }
    }
}
