//! The answers of the data-flow proof.

use std::fmt;
use superopt_ir::thread::{Kernel, Space, Stmt};
use superopt_ir::thread_walk::statements;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Claim {
    /// Each kernel is a valid thread program, and is given buffers that hold what it reads.
    Plan,
    /// Each global access is aligned, inside its buffer, and at the element that its note names.
    Bounds,
    /// Each byte of a written buffer is written exactly once.
    Writers,
    /// Each shared access is in bounds, and barriers order it with every access that it conflicts with.
    Order,
    /// Nothing is touched, and no thread exits, before what may be using it has been waited for.
    Pending,
    /// Values that meet, in a matrix instruction or at a store, have the same coordinates.
    Tags,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub claim: Claim,
    /// What happens to which element in which thread, or what is not modelled.
    pub cause: String,
    pub launch: Option<usize>,
    /// A position in `thread_walk::statements`, and the statement in words.
    pub statement: Option<(usize, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Proved,
    Refuted(Finding),
    Unknown(Finding),
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.claim, self.cause)?;
        self.statement.iter().try_for_each(|(_, words)| write!(f, ", at {words}"))?;
        self.launch.iter().try_for_each(|launch| write!(f, ", in launch {launch}"))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Proved => f.write_str("proved"),
            Self::Refuted(finding) => write!(f, "refuted ({finding})"),
            Self::Unknown(finding) => write!(f, "unknown ({finding})"),
        }
    }
}

/// Why one kernel is not proved.
#[derive(Clone)]
pub(super) struct Failure<'k> {
    pub is_refuted: bool,
    pub cause: String,
    pub stmt: Option<&'k Stmt>,
}

pub(super) type Checked<'k, T = ()> = Result<T, Box<Failure<'k>>>;

#[cold]
pub(super) fn refuted<'k, T>(stmt: impl Into<Option<&'k Stmt>>, cause: impl Into<String>) -> Checked<'k, T> {
    Err(Box::new(Failure { is_refuted: true, cause: cause.into(), stmt: stmt.into() }))
}

#[cold]
pub(super) fn unknown<'k, T>(stmt: impl Into<Option<&'k Stmt>>, cause: impl Into<String>) -> Checked<'k, T> {
    Err(Box::new(Failure { is_refuted: false, cause: cause.into(), stmt: stmt.into() }))
}

impl Failure<'_> {
    pub fn verdict(self, claim: Claim, launch: usize, kernel: &Kernel) -> Verdict {
        let statement = self.stmt.map(|stmt| (position(kernel, stmt), describe(kernel, stmt)));
        let finding = Finding { claim, cause: self.cause, launch: Some(launch), statement };
        if self.is_refuted { Verdict::Refuted(finding) } else { Verdict::Unknown(finding) }
    }
}

fn position(kernel: &Kernel, stmt: &Stmt) -> usize {
    statements(&kernel.body).position(|other| std::ptr::eq(other, stmt)).expect("the statement is the kernel's")
}

/// A statement's number, its kind and what it touches.
pub(crate) fn describe(kernel: &Kernel, stmt: &Stmt) -> String {
    let buffer = |buffer: u32| format!("`{}`", kernel.buffers[buffer as usize].name);
    let memory = |space: &Space| match space {
        Space::Global(index) => buffer(*index),
        Space::Shared => "shared memory".into(),
        Space::Peer(_) => "a peer's shared memory".into(),
    };
    let named = |var| format!("`{}`", kernel.var(var).name);
    let detail = match stmt {
        Stmt::Load { into, from, .. } => format!(" of {} from {}", named(into.array), memory(&from.space)),
        Stmt::Store { to, from, .. } => format!(" of {} to {}", named(from.array), memory(&to.space)),
        Stmt::CopyAsync { from, .. } => format!(" of {}", memory(&from.space)),
        Stmt::TmaLoad { map, .. } | Stmt::TmaStore { map, .. } => {
            format!(" of {}", buffer(kernel.maps[*map as usize].buffer))
        }
        Stmt::LoadMatrix { into: registers, .. }
        | Stmt::StoreMatrix { from: registers, .. }
        | Stmt::Set(registers, _) => {
            format!(" of {}", named(registers.array))
        }
        Stmt::Let(var, _) | Stmt::Assign(var, _) | Stmt::For { var, .. } => format!(" {}", named(*var)),
        _ => String::new(),
    };
    format!("statement {} ({}{detail})", position(kernel, stmt), stmt.kind())
}
