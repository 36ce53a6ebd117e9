//! What the two ends of a rig say to each other: a greeting, then one reply for each request.

use super::Trial;
use super::inputs::{Accuracy, Distribution};
use crate::compile::{Compiled, Cubin};
use crate::error::Error;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::time::Duration;
use superopt_codegen::probe::Judge;

/// The last number changes whenever a message does.
pub(super) const GREETING: &str = concat!("superopt ", env!("CARGO_PKG_VERSION"), " timing process 6\n");

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Setup {
    pub ordinal: u32,
    pub l2_bytes: u64,
    pub seed: u64,
    pub tools: Cubin,
    pub distributions: Vec<Distribution>,
    pub exact: Compiled,
    pub op_by_op: Compiled,
    /// As in `Reference`.
    pub allowance: Duration,
    pub has_ties: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Source {
    /// The NVRTC to use.
    pub library: OsString,
    pub version: (i32, i32),
    pub text: String,
    pub chip: String,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Frees what the last setup took, and makes a context on this device ahead of the next.
    Reset(u32),
    Setup(Box<Setup>),
    Screen(Compiled),
    Enter(Compiled),
    /// With the time that it may take.
    Race(Duration),
    Measure(Compiled),
    Profile(Compiled),
    Probe(Compiled, Judge),
    /// It needs no GPU and no setup.
    Compile(Source),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Failure {
    pub error: Error,
    /// The process can do no more.
    pub fatal: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Findings {
    pub trials: Vec<Trial>,
    pub accuracy: Vec<Accuracy>,
    /// The time from the end of each kernel to that of the next.
    pub gaps_us: Vec<f64>,
    /// For other searches to give up the card.
    pub waited: Duration,
    pub cubin: Vec<u8>,
}

pub(super) type Reply = Result<Findings, Failure>;

pub(super) fn send(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    to.write_all(&(bytes.len() as u64).to_le_bytes())?;
    to.write_all(&bytes)?;
    to.flush()
}

pub(super) fn receive<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 8], Vec::new());
    from.read_exact(&mut length)?;
    from.take(u64::from_le_bytes(length)).read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
