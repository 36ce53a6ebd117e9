//! Processes that only compile. NVRTC parses one source at a time, so one process cannot keep many cores busy.

use super::link::Link;
use super::protocol::{Request, Source};
use crate::error::{Error, Result};
use crate::nvrtc::Nvrtc;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

/// So many threads seldom wait for each other at the parser.
const OWN_THREADS: usize = 4;
const MOST_STARTS: usize = 12;

#[derive(Default)]
pub(crate) struct Helpers(Mutex<State>);

#[derive(Default)]
struct State {
    compiling_here: usize,
    starts: usize,
    idle: Vec<Link>,
}

impl Helpers {
    /// What `nvrtc` gives for this source. A helper that fails is dismissed, and its work is done here.
    pub fn compile(&self, nvrtc: &Nvrtc, text: &str, chip: &str) -> Result<Vec<u8>> {
        let mut state = self.state();
        if state.compiling_here >= OWN_THREADS && (state.starts < MOST_STARTS || !state.idle.is_empty()) {
            let idle = state.idle.pop();
            state.starts += usize::from(idle.is_none());
            drop(state);
            let (library, version) = (nvrtc.path.clone().into(), nvrtc.version);
            let request = Request::Compile(Source { library, version, text: text.into(), chip: chip.into() });
            if let Some(mut link) = idle.or_else(Link::to_process)
                && let Ok(findings) = link.ask(&request)
            {
                self.state().idle.push(link);
                return Ok(findings.cubin);
            }
            state = self.state();
        }
        state.compiling_here += 1;
        drop(state);
        let cubin = nvrtc.compile(text, chip);
        self.state().compiling_here -= 1;
        cubin
    }

    pub fn idle(&self) -> usize {
        self.state().idle.len()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A helper's end. It serves one parent, and so one library.
pub(super) fn serve(Source { library, version, text, chip }: Source) -> Result<Vec<u8>> {
    static LIBRARY: OnceLock<Option<Nvrtc>> = OnceLock::new();
    let nvrtc = LIBRARY.get_or_init(|| Nvrtc::open(library.as_ref()).ok()).as_ref();
    let same = nvrtc.filter(|own| own.version == version);
    same.ok_or_else(|| Error::Worker("has another NVRTC".into()))?.compile(&text, &chip)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_helper_that_fails_is_dismissed_and_the_error_is_found_here() {
        let (nvrtc, text) = (Nvrtc::get().unwrap(), r#"extern "C" __global__ void k(int* a) { *a = 7; }"#);
        let idle = vec![Link::on_thread().unwrap()];
        let helpers = Helpers(State { compiling_here: OWN_THREADS, starts: MOST_STARTS, idle }.into());
        let result = |text| (helpers.compile(nvrtc, text, "sm_80"), helpers.idle());
        assert_eq!(result(text), (nvrtc.compile(text, "sm_80"), 1));
        assert_eq!(result("no source"), (nvrtc.compile("no source", "sm_80"), 0));
        let library = nvrtc.path.clone().into();
        assert!(serve(Source { library, version: (11, 0), text: text.into(), chip: "sm_80".into() }).is_err());
    }
}
