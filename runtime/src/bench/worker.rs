//! The timing process: it answers requests until its input ends.

use super::Trial;
use super::protocol::{Failure, Findings, GREETING, Request, receive, send};
use super::rig::Rig;
use crate::driver::Context;
use crate::error::{Error, Result};
use std::io::{self, Write};
use std::sync::mpsc;

/// The argument that makes the `superopt` command a timing process.
pub const WORKER_ARGUMENT: &str = "--serve-timing";

unsafe extern "C" {
    /// Unlike `exit`, it runs none of the driver's handlers, which would wait for a kernel that hangs.
    safe fn _exit(status: i32) -> !;
}

/// Serves a bench over standard input and output, and ends the process when the bench has gone.
pub fn serve() -> ! {
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        while receive(&mut io::stdin()).is_ok_and(|request| sender.send(request).is_ok()) {}
        _exit(0)
    });
    _exit(answer(requests.iter(), io::stdout()).is_err().into())
}

pub(super) fn answer(requests: impl Iterator<Item = Request>, mut replies: impl Write) -> io::Result<()> {
    replies.write_all(GREETING.as_bytes())?;
    replies.flush()?;
    let mut rig = None;
    for request in requests {
        let reply = handle(&mut rig, request).map_err(|error| {
            let fatal = rig.as_ref().is_none_or(|rig| !rig.survives(&error));
            Failure { error, fatal }
        });
        send(&mut replies, &reply)?;
    }
    Ok(())
}

fn handle(rig: &mut Option<Rig>, request: Request) -> Result<Findings> {
    let mut findings = Findings::default();
    match (request, &mut *rig) {
        (Request::Reset(ordinal), _) => {
            *rig = None;
            Context::primary(ordinal)?;
        }
        (Request::Setup(setup), _) => *rig = Some(Rig::new(*setup)?),
        (Request::Screen(plan), Some(rig)) => findings.trials.push(rig.screen(plan)?),
        (Request::Enter(plan), Some(rig)) => findings.trials.push(rig.enter(plan)?),
        (Request::Race(allowed), Some(rig)) => {
            findings.trials.extend(rig.race(allowed)?.into_iter().map(|us| Trial::Timed { us }))
        }
        (Request::Measure(plan), Some(rig)) => findings.accuracy = rig.measure(plan)?,
        (Request::Profile(plan), Some(rig)) => findings.gaps_us = rig.profile(plan)?,
        (_, None) => return Err(Error::Worker("was not set up".into())),
    }
    Ok(findings)
}
