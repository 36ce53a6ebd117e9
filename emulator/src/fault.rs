//! What went wrong, and where.

use super::memory::Access;
use std::fmt;

/// The class of a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FaultKind {
    /// Refused before running: wrong inputs, types or scopes, a launch limit, or a missing instruction.
    Invalid,
    OutOfBounds,
    Misaligned,
    /// An `I32` overflowed, or an operand was outside its operation's domain.
    Arithmetic,
    /// A register or byte was read, or an output returned, before anything wrote it.
    Unwritten,
    /// Two accesses, one a write, that nothing orders.
    Race,
    /// An `AsyncFence` or a `WgmmaFence` is missing.
    MissingFence,
    /// A block ended before its asynchronous operations did.
    InFlight,
    /// An access to a block of the cluster that may not have started, or may have exited.
    AbsentPeer,
    /// A barrier, or `setmaxnreg`, was used against its rules.
    Protocol,
    Deadlock,
    /// Threads that must run an instruction together did not.
    Divergence,
    /// A dependent kernel did not wait for the previous one.
    DependentLaunch,
}

/// A statement as one thread ran it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// A position in `Plan::launches`.
    pub launch: usize,
    /// The first line of the kernel's description.
    pub kernel: String,
    /// As it is printed in CUDA.
    pub statement: String,
    pub block: u32,
    pub thread: u32,
    /// The variables of the enclosing loops, outermost first.
    pub loops: Vec<(String, i64)>,
}

/// Something that would make a GPU fail, hang or give an unpredictable result.
#[derive(Clone, PartialEq, Eq)]
pub struct Fault {
    pub kind: FaultKind,
    pub cause: String,
    pub place: Option<Box<Place>>,
}

impl Fault {
    pub(super) fn new(kind: FaultKind, cause: String) -> Self {
        Fault { kind, cause, place: None }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.cause)?;
        let Some(place) = &self.place else { return Ok(()) };
        write!(f, "\n  at `{}`\n  in block {}, thread {}", place.statement, place.block, place.thread)?;
        place.loops.iter().try_for_each(|(name, value)| write!(f, ", {name} = {value}"))?;
        write!(f, "\n  of launch {}: {}", place.launch, place.kernel)
    }
}

/// Readable, since this is what a failing test prints.
impl fmt::Debug for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Fault {}

/// A fault of the running warp, before its place is looked up.
pub(super) struct Trap {
    pub kind: FaultKind,
    pub cause: String,
    /// The lanes at fault.
    pub lanes: u32,
    /// The other access involved.
    pub other: Option<Access>,
}

pub(super) type Step<T = ()> = Result<T, Box<Trap>>;

#[cold]
pub(super) fn trap<T>(kind: FaultKind, lanes: u32, cause: impl Into<String>) -> Step<T> {
    Err(Box::new(Trap { kind, cause: cause.into(), lanes, other: None }))
}

/// A trap whose cause is completed by the description of `other`.
#[cold]
pub(super) fn clash<T>(kind: FaultKind, lanes: u32, cause: impl Into<String>, other: Access) -> Step<T> {
    Err(Box::new(Trap { kind, cause: cause.into(), lanes, other: Some(other) }))
}
