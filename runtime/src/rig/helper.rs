//! A process that only compiles. NVRTC parses one source at a time, so one process cannot keep many cores busy.

use super::link::Link;
use super::protocol::{Request, Source};
use crate::error::{Error, Result};
use crate::nvrtc::Nvrtc;
use std::sync::OnceLock;

pub(crate) struct Helper(Link);

impl Helper {
    /// Nothing where no `superopt` command is found.
    pub fn start() -> Option<Helper> {
        Link::to_process().map(Helper)
    }

    /// What `nvrtc` gives for this source, or nothing if that fails for any cause.
    pub fn compile(&mut self, nvrtc: &Nvrtc, text: &str, chip: &str) -> Option<Vec<u8>> {
        let source =
            Source { library: nvrtc.path.clone(), version: nvrtc.version, text: text.into(), chip: chip.into() };
        self.0.ask(&Request::Compile(source)).ok().map(|findings| findings.cubin)
    }
}

/// The helper's end. It serves one parent, and so one library.
pub(super) fn compile(Source { library, version, text, chip }: Source) -> Result<Vec<u8>> {
    static LIBRARY: OnceLock<Option<Nvrtc>> = OnceLock::new();
    let nvrtc = LIBRARY.get_or_init(|| Nvrtc::open(&library).ok()).as_ref().filter(|own| own.version == version);
    nvrtc.ok_or_else(|| Error::Worker("has not the same NVRTC".into()))?.compile(&text, &chip)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_helper_gives_the_same_machine_code_or_none() {
        let (nvrtc, text) = (Nvrtc::get().unwrap(), r#"extern "C" __global__ void k(int* a) { *a = 7; }"#);
        let mut helper = Helper(Link::on_thread().unwrap());
        assert_eq!(helper.compile(nvrtc, text, "sm_80"), Some(nvrtc.compile(text, "sm_80").unwrap()));
        assert_eq!(helper.compile(nvrtc, "no source", "sm_80"), None);
        let other = Source { library: nvrtc.path.clone(), version: (11, 0), text: text.into(), chip: "sm_80".into() };
        assert!(compile(other).is_err());
    }
}
