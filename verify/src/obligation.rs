//! Claims for Z3. Each is SMT-LIB text, so what another solver is handed is exactly what was proved.

use crate::deadline::Deadline;
use crate::solver::{isolated, limited_with};
use rustc_hash::FxHashMap;
use std::fmt;
use std::sync::{LazyLock, Mutex};
use z3::SatResult;

/// Tried in turn, each with its limit on work. The second is complete for polynomials over the reals.
pub(crate) const TACTICS: [(&str, u32); 3] = [("smt", 50_000), ("qfnra-nlsat", 2_000_000), ("default", 5_000_000)];

/// Z3 does not count all of its work on polynomials, so a clock backs the limits up.
const MOST_MILLISECONDS: u32 = 20_000;

/// Lemmas and rules recur in every proof of a process.
static ANSWERS: LazyLock<Mutex<FxHashMap<String, Answer>>> = LazyLock::new(Mutex::default);

/// A claim, which holds if its script cannot be satisfied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obligation {
    pub name: String,
    /// Declarations, the hypotheses, and last the negated goal.
    pub script: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Proved,
    /// With a counterexample.
    Refuted(String),
    Unknown,
}

impl Obligation {
    pub fn prove(&self) -> Answer {
        self.prove_before(Deadline::NEVER)
    }

    pub(crate) fn prove_before(&self, deadline: Deadline) -> Answer {
        self.prove_with(&TACTICS, &[], deadline)
    }

    pub(crate) fn prove_with(&self, tactics: &[(&str, u32)], parameters: &[(&str, u32)], deadline: Deadline) -> Answer {
        let known = ANSWERS.lock().ok().and_then(|answers| answers.get(&self.script).cloned());
        known.unwrap_or_else(|| {
            if deadline.has_passed() {
                return Answer::Unknown;
            }
            let answer = isolated(|| solve(&self.script, tactics, parameters, deadline));
            // A later proof may have more time.
            if !deadline.has_passed() {
                ANSWERS.lock().map(|mut answers| answers.insert(self.script.clone(), answer.clone())).ok();
            }
            answer
        })
    }
}

fn solve(script: &str, tactics: &[(&str, u32)], parameters: &[(&str, u32)], deadline: Deadline) -> Answer {
    for &(tactic, steps) in tactics {
        let solver = limited_with(tactic, steps, parameters);
        deadline.bound(&solver, MOST_MILLISECONDS);
        solver.from_string(script);
        // A script that does not parse asserts nothing, which is no counterexample.
        if solver.get_assertions().is_empty() {
            break;
        }
        match solver.check() {
            SatResult::Unsat => return Answer::Proved,
            SatResult::Sat => {
                let model = solver.get_model().map(|model| model.to_string()).unwrap_or_default();
                let values = model.lines().filter(|line| line.contains(" -> ") && !line.ends_with('{'));
                let values = values.filter(|line| !line.starts_with(' ')).map(|line| line.replace(" -> ", " = "));
                return Answer::Refuted(values.collect::<Vec<_>>().join(", "));
            }
            SatResult::Unknown => {}
        }
    }
    Answer::Unknown
}

/// A whole SMT-LIB file.
impl fmt::Display for Obligation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = self.name.replace(char::is_control, " ");
        writeln!(f, "; {name}\n(set-logic ALL)\n(set-info :status unsat)\n{}\n(check-sat)", self.script.trim())
    }
}
