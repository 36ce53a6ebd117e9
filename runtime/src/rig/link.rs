//! Starts a timing process and talks to it. Where no `superopt` command is found, a thread does its work.

use super::protocol::{Failure, Findings, GREETING, Reply, Request, receive, send};
use super::serve::{WORKER_ARGUMENT, answer};
use crate::error::{Error, Result};
use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

const GREETING_PATIENCE: Duration = Duration::from_secs(20);
/// The process times its kernels out itself; this is for a driver that hangs.
const REPLY_PATIENCE: Duration = Duration::from_secs(600);
/// Starting takes about a second, so a process stays this long for the next rig.
const IDLE: Duration = Duration::from_secs(20);

static OFFERED: OnceLock<Vec<OsString>> = OnceLock::new();
static PARKED: Mutex<Option<(Instant, Link)>> = Mutex::new(None);

/// Names the program and arguments that run the `superopt` command of this very build.
pub fn offer_command(words: Vec<OsString>) {
    OFFERED.get_or_init(|| words);
}

pub(super) struct Link {
    requests: PipeWriter,
    replies: Receiver<Reply>,
    unanswered: usize,
    child: Option<Child>,
}

impl Link {
    /// A link whose other end is making a context on this device.
    pub fn open(ordinal: u32) -> Result<Link> {
        if let Some((_, link)) = PARKED.lock().unwrap_or_else(PoisonError::into_inner).take()
            && let Some(link) = link.still_running()
        {
            return Ok(link.told(&Request::Reset(ordinal)));
        }
        let link = Link::to_process().map_or_else(Link::on_thread, Ok);
        Ok(link.map_err(|cause| Error::Worker(format!("did not start: {cause}")))?.told(&Request::Reset(ordinal)))
    }

    pub fn to_process() -> Option<Link> {
        commands().iter().find_map(|words| Link::spawn(words).ok())
    }

    fn still_running(mut self) -> Option<Link> {
        self.child.as_mut().is_none_or(|child| matches!(child.try_wait(), Ok(None))).then_some(self)
    }

    fn spawn(words: &[OsString]) -> io::Result<Link> {
        let ((input, requests), (replies, output)) = (io::pipe()?, io::pipe()?);
        let [program, arguments @ ..] = words else { return Err(io::ErrorKind::NotFound.into()) };
        // In a group of its own, Ctrl-C does not reach it.
        let child = Command::new(program)
            .args(arguments)
            .arg(WORKER_ARGUMENT)
            .stdin(input)
            .stdout(output)
            .process_group(0)
            .spawn()?;
        Link::greet(requests, replies, Some(child))
    }

    pub fn on_thread() -> io::Result<Link> {
        let ((mut input, requests), (replies, output)) = (io::pipe()?, io::pipe()?);
        std::thread::spawn(move || answer(std::iter::from_fn(|| receive(&mut input).ok()), output));
        Link::greet(requests, replies, None)
    }

    fn greet(requests: PipeWriter, mut from: PipeReader, child: Option<Child>) -> io::Result<Link> {
        let (sender, replies) = mpsc::channel();
        std::thread::spawn(move || {
            let mut greeting = [0; GREETING.len()];
            let greeted = from.read_exact(&mut greeting).is_ok() && greeting == GREETING.as_bytes();
            if greeted && sender.send(Ok(Findings::default())).is_ok() {
                while receive(&mut from).is_ok_and(|reply| sender.send(reply).is_ok()) {}
            }
        });
        let link = Link { requests, replies, unanswered: 0, child };
        link.replies.recv_timeout(GREETING_PATIENCE).map_err(io::Error::other).map(|_| link)
    }

    /// Sends a request without waiting. If it fails, the next `ask` does.
    fn told(mut self, request: &Request) -> Link {
        self.tell(request);
        self
    }

    fn tell(&mut self, request: &Request) {
        // A broken pipe shows as a missing reply.
        send(&mut self.requests, request).ok();
        self.unanswered += 1;
    }

    pub fn ask(&mut self, request: &Request) -> Reply {
        self.tell(request);
        let lost = |cause| {
            let what = if cause == RecvTimeoutError::Timeout { "stopped answering" } else { "ended unexpectedly" };
            Err(Failure { error: Error::Worker(what.into()), fatal: true })
        };
        let replies = (0..std::mem::take(&mut self.unanswered)).map(|_| self.replies.recv_timeout(REPLY_PATIENCE));
        replies.map(|reply| reply.unwrap_or_else(lost)).try_fold(Findings::default(), |_, reply| reply)
    }

    /// Frees the rig's memory, and keeps the link a while for the next one.
    pub fn park(mut self, ordinal: u32) {
        if self.ask(&Request::Reset(ordinal)).is_err() {
            return;
        }
        let now = Instant::now();
        *PARKED.lock().unwrap_or_else(PoisonError::into_inner) = Some((now, self));
        std::thread::spawn(move || {
            std::thread::sleep(IDLE);
            PARKED.lock().unwrap_or_else(PoisonError::into_inner).take_if(|(since, _)| *since == now);
        });
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

/// The host's offer, `superopt` beside the running program or a folder up (as for Cargo's examples), then on the path.
fn commands() -> Vec<Vec<OsString>> {
    let executable = std::env::current_exe().unwrap_or_default();
    let near = executable.ancestors().skip(1).take(2).filter(|folder| folder.is_absolute());
    let programs = near.map(|folder| folder.join("superopt").into()).chain(["superopt".into()]);
    OFFERED.get().cloned().into_iter().chain(programs.map(|program| vec![program])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> io::Result<Link> {
        Link::spawn(&["sh", "-c", script, "sh"].map(OsString::from))
    }

    #[test]
    fn another_program_or_version_is_not_used() {
        assert!(shell("true").is_err());
        assert!(shell("echo superopt 0.0.0 timing process 0 and more; sleep 1").is_err());
    }

    #[test]
    fn a_process_that_dies_is_a_fatal_failure() {
        let mut link = shell(&format!("printf '{GREETING}'")).unwrap();
        let Err(Failure { error, fatal }) = link.ask(&Request::Race(IDLE)) else { panic!("it answered") };
        assert_eq!((error.to_string().as_str(), fatal), ("the timing process ended unexpectedly", true));
    }

    #[test]
    fn a_thread_answers_in_place_of_a_process() {
        let Err(failure) = Link::on_thread().unwrap().ask(&Request::Race(IDLE)) else { panic!("it raced") };
        assert_eq!(failure.error, Error::Worker("was not set up".into()));
    }
}
