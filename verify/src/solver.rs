//! How Z3 is called: in a fresh context and under a resource limit, so that every answer is repeatable.

use z3::{Config, Params, Solver, Tactic};

/// The `z3` crate links older libraries silently, and then misreads their enumerations.
const OLDEST_Z3: [u32; 3] = [4, 13, 3];

/// The Z3 library that was loaded is too old to trust.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "found Z3 {found}, but superopt needs {}.{}.{} or newer: run `make setup`, or `pip install z3-solver` and put \
     its lib folder first in LD_LIBRARY_PATH",
    OLDEST_Z3[0], OLDEST_Z3[1], OLDEST_Z3[2]
)]
pub struct OldZ3 {
    pub found: String,
}

/// The version of the Z3 library in use.
pub fn z3_version() -> Result<String, OldZ3> {
    accept_version(z3::full_version())
}

fn accept_version(text: &str) -> Result<String, OldZ3> {
    let found = text.split_whitespace().find(|word| word.contains('.')).unwrap_or(text).to_string();
    let numbers: Vec<u32> = found.split('.').map_while(|part| part.parse().ok()).collect();
    if numbers.as_slice() >= OLDEST_Z3.as_slice() { Ok(found) } else { Err(OldZ3 { found }) }
}

/// Runs `queries` in a context of their own: in a shared one, what Z3 does depends on what it did before.
pub(crate) fn isolated<R: Send + Sync>(queries: impl FnOnce() -> R + Send + Sync) -> R {
    z3::with_z3_config(&Config::new(), queries)
}

/// A solver that gives up after `steps` of Z3's own units of work.
pub(crate) fn limited(tactic: &str, steps: u32) -> Solver {
    limited_with(tactic, steps, &[])
}

/// As `limited`, with these of Z3's numeric parameters.
pub(crate) fn limited_with(tactic: &str, steps: u32, parameters: &[(&str, u32)]) -> Solver {
    let solver = Tactic::new(tactic).solver();
    let mut params = Params::new();
    parameters.iter().for_each(|&(name, value)| params.set_u32(name, value));
    params.set_u32("rlimit", steps);
    params.set_bool("unsat_core", true);
    // Z3 would take Ctrl-C for itself while it works, and only give up the one query.
    params.set_bool("ctrl_c", false);
    solver.set_params(&params);
    solver
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_libraries_are_refused() {
        assert!(z3_version().is_ok());
        assert_eq!(accept_version("Z3 4.13.3.0").as_deref(), Ok("4.13.3.0"));
        assert_eq!(accept_version("4.8.12.0"), Err(OldZ3 { found: "4.8.12.0".into() }));
        assert!(accept_version("unknown").is_err());
    }

    #[test]
    fn ctrl_c_is_left_to_the_program() {
        const SIGINT_BIT: u64 = 1 << 1;
        let is_caught = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
            u64::from_str_radix(caught.trim(), 16).unwrap() & SIGINT_BIT != 0
        };
        let pigeons: String = (0..20).map(|n| format!("(declare-const p{n} Int) (assert (< 0 p{n} 20))")).collect();
        let names: String = (0..20).map(|n| format!(" p{n}")).collect();
        let query = std::thread::spawn(move || {
            isolated(|| {
                let solver = limited("smt", 500_000);
                solver.from_string(format!("{pigeons} (assert (distinct{names}))"));
                solver.check()
            })
        });
        while !query.is_finished() {
            assert!(!is_caught());
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        assert_eq!(query.join().unwrap(), z3::SatResult::Unknown, "the query must run up to its limit");
    }
}
