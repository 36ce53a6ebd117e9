//! The timing process: it answers requests until its input ends.

use super::Trial;
use super::protocol::{Failure, Findings, GREETING, Request, receive, send};
use super::turn::Turns;
use super::worker::Worker;
use crate::driver::Context;
use crate::error::{Error, Result};
use std::io::{self, Write};
use std::sync::mpsc;
use std::time::Instant;

/// The argument that makes the `superopt` command a timing process.
pub const WORKER_ARGUMENT: &str = "--serve-timing";

unsafe extern "C" {
    /// Unlike `exit`, it runs none of the driver's handlers, which would wait for a kernel that hangs.
    safe fn _exit(status: i32) -> !;
}

/// Serves a rig over standard input and output, and ends the process when the rig has gone.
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
    let (mut worker, mut turns) = (None, None);
    for request in requests {
        if let Request::Reset(ordinal) = request {
            turns = Turns::of(ordinal);
        }
        let start = Instant::now();
        let _turn = turns.as_ref().filter(|_| !matches!(request, Request::Reset(_))).map(Turns::take);
        let findings = Findings { waited: start.elapsed(), ..Findings::default() };
        let reply = handle(&mut worker, request, findings).map_err(|error| {
            let fatal = worker.as_ref().is_none_or(|worker| !worker.survives(&error));
            Failure { error, fatal }
        });
        send(&mut replies, &reply)?;
    }
    Ok(())
}

fn handle(worker: &mut Option<Worker>, request: Request, mut findings: Findings) -> Result<Findings> {
    match (request, &mut *worker) {
        (Request::Reset(ordinal), _) => {
            *worker = None;
            Context::primary(ordinal)?;
        }
        (Request::Compile(source), _) => findings.cubin = super::helpers::serve(source)?,
        (Request::Setup(setup), _) => *worker = Some(Worker::new(*setup)?),
        (Request::Screen(plan), Some(worker)) => findings.trials.push(worker.screen(plan)?),
        (Request::Enter(plan), Some(worker)) => findings.trials.push(worker.enter(plan)?),
        (Request::Race(allowed), Some(worker)) => {
            findings.trials.extend(worker.race(allowed)?.into_iter().map(|us| Trial::Timed { us }))
        }
        (Request::Measure(plan), Some(worker)) => findings.accuracy = worker.measure(plan)?,
        (Request::Profile(plan), Some(worker)) => findings.gaps_us = worker.profile(plan)?,
        (Request::Probe(plan, judge), Some(worker)) => findings.trials.push(worker.probe(plan, judge)?),
        (_, None) => return Err(Error::Worker("was not set up".into())),
    }
    Ok(findings)
}
