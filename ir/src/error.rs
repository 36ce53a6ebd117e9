//! What can be wrong with a graph, a rule file, or the tensors and sizes of a call.

use std::fmt;

/// The class of an [`Error`], for callers that treat some differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A file that cannot be read or written.
    Io,
    /// Text that is not a graph file, or an attribute with a wrong value.
    Syntax,
    /// An unknown, missing or repeated name, or a cycle.
    Name,
    Shape,
    Type,
    /// Larger than a limit allows.
    Limit,
    /// Valid in the format, but not handled by this version.
    Unsupported,
}

/// One message, with as much of a place as is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: ErrorKind,
    pub line: Option<u32>,
    /// Such as `node "y"`.
    pub subject: Option<String>,
    pub cause: String,
}

pub type Result<T> = std::result::Result<T, Error>;

/// Returns an [`Error`] of the named kind with a formatted cause.
#[macro_export]
macro_rules! fail {
    ($kind:ident, $($cause:tt)*) => {
        return Err($crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($cause)*)))
    };
}
pub use fail;

impl Error {
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Error { kind, line: None, subject: None, cause: cause.into() }
    }

    /// Sets the line, unless a more precise one is known.
    pub fn at(self, line: u32) -> Self {
        Error { line: self.line.or(Some(line)), ..self }
    }

    pub fn about(self, role: &str, name: &str) -> Self {
        Error { subject: self.subject.or_else(|| Some(format!("{role} {}", quoted(name)))), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        if let Some(subject) = &self.subject {
            write!(f, "{subject}: ")?;
        }
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Error {}

/// Text longer than this is cut short in messages.
const SHOWN_CHARS: usize = 100;

fn head(text: &str) -> &str {
    text.char_indices().nth(SHOWN_CHARS).map_or(text, |(end, _)| &text[..end])
}

/// The user's text as it appears in a message: on one line, and not endless.
pub fn quoted(text: &str) -> String {
    format!("{:?}{}", head(text), if head(text).len() < text.len() { "..." } else { "" })
}

/// A clause that names the valid word nearest to `word`, or nothing if there is none.
pub fn nearest<'a>(word: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let word = head(word).to_lowercase();
    let likeness = |other: &str| {
        let other = head(other).to_lowercase();
        strsim::jaro_winkler(&word, &other) + strsim::normalized_levenshtein(&word, &other)
    };
    let scored = valid.into_iter().map(|other| (likeness(other), other));
    let best = scored.reduce(|best, next| if next.0 > best.0 { next } else { best });
    best.map_or_else(String::new, |(_, other)| format!("; the nearest valid name is {}", quoted(other)))
}
