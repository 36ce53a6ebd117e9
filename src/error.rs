//! The one error type of the public API.

use std::path::Path;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A graph, a tensor or an option is wrong.
    Invalid,
    /// The input is valid, but this version cannot handle it.
    Unsupported,
    /// A file or folder cannot be read or written.
    Io,
    /// A GPU, NVRTC or Z3 is needed, and is missing or too old.
    Unavailable,
    /// The GPU has too little free memory.
    OutOfMemory,
    /// Kernels did not compile or did not run.
    Failed,
    /// A rule is false, or a certificate does not hold.
    Refuted,
    /// A rule was neither proved nor refuted.
    Undecided,
}

/// A failure, with one message that names its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The result of anything in this crate that can fail.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// What class of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Error { kind, message: message.to_string() }
    }

    pub(crate) fn io(action: &str, path: &Path, cause: impl std::fmt::Display) -> Self {
        Error::new(ErrorKind::Io, format!("cannot {action} {}: {cause}", path.display()))
    }

    pub(crate) fn from_graph(error: superopt_ir::Error) -> Self {
        let kind = match error.kind {
            superopt_ir::ErrorKind::Io => ErrorKind::Io,
            superopt_ir::ErrorKind::Unsupported => ErrorKind::Unsupported,
            _ => ErrorKind::Invalid,
        };
        Error::new(kind, error)
    }

    pub(crate) fn from_runtime(error: superopt_runtime::Error) -> Self {
        let kind = match error {
            superopt_runtime::Error::NoGpu(_) | superopt_runtime::Error::NoNvrtc(_) => ErrorKind::Unavailable,
            superopt_runtime::Error::OutOfMemory { .. } => ErrorKind::OutOfMemory,
            superopt_runtime::Error::Argument(_) => ErrorKind::Invalid,
            _ => ErrorKind::Failed,
        };
        Error::new(kind, error)
    }

    pub(crate) fn from_lab(error: superopt_lab::Error) -> Self {
        let kind = match error {
            superopt_lab::Error::Runtime(error) => return Error::from_runtime(error),
            superopt_lab::Error::Invalid(_) => ErrorKind::Invalid,
            superopt_lab::Error::Unsupported(_) => ErrorKind::Unsupported,
            superopt_lab::Error::Write { .. } => ErrorKind::Io,
            superopt_lab::Error::Interrupted => ErrorKind::Failed,
        };
        Error::new(kind, error)
    }

    /// Puts the file's name before the message, unless that is about the file already.
    pub(crate) fn in_file(self, path: &Path) -> Self {
        if self.kind == ErrorKind::Io { self } else { Error::new(self.kind, format!("{}: {self}", path.display())) }
    }
}
