//! The inputs that candidates are checked on: those that the graph describes, and harsher ones made from them.

use serde::{Deserialize, Serialize};
use std::fmt;
use superopt_graph::compare::{Errors, HOPELESS};
use superopt_graph::graph::{Order, Sample};
use superopt_ir::dtype::{DType, Kind};

/// Squares of values this large overflow f16, and their exponentials f32.
const SCALE: f64 = 256.0;
/// In deviations. A variance taken as a difference of squares loses four digits.
const LARGE_MEAN: f64 = 100.0;
/// Harsh inputs look for overflow and cancellation, and their errors scatter more: this many times the usual is allowed.
const HARSH_MARGIN: f64 = 4.0;

/// What is done to the float inputs that are not `constant`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Inputs {
    Sampled,
    ScaledUp,
    ScaledDown,
    LargeMean,
    /// The first half of each row is -inf.
    InfinitePrefixes,
}

/// How to draw one input.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Distribution {
    pub mean: f64,
    pub deviation: f64,
    pub low: i64,
    pub range: u64,
    pub order: Order,
    pub infinite_prefixes: bool,
}

impl From<Sample> for Distribution {
    fn from(sample: Sample) -> Self {
        match sample {
            Sample::Normal { mean, std } => Distribution { mean, deviation: std, ..Self::default() },
            Sample::Integers { low, high, order } => {
                Distribution { low, range: high.abs_diff(low), order, ..Self::default() }
            }
        }
    }
}

impl Inputs {
    pub const ALL: [Inputs; 5] =
        [Self::Sampled, Self::ScaledUp, Self::ScaledDown, Self::LargeMean, Self::InfinitePrefixes];

    pub(super) fn is_harsh(self) -> bool {
        self != Self::Sampled
    }

    pub(super) fn change(self, law: Distribution) -> Distribution {
        let scaled = |by: f64| Distribution { mean: law.mean * by, deviation: law.deviation * by, ..law };
        match self {
            Self::Sampled => law,
            Self::ScaledUp => scaled(SCALE),
            Self::ScaledDown => scaled(SCALE.recip()),
            Self::LargeMean => Distribution { mean: law.mean + LARGE_MEAN * law.deviation, ..law },
            Self::InfinitePrefixes => Distribution { infinite_prefixes: true, ..law },
        }
    }

    /// What an output is allowed where op-by-op evaluation has these errors, or nothing if it cannot be judged.
    pub(super) fn allowance(self, op_by_op: Errors, dtype: DType) -> Option<Errors> {
        let usual = op_by_op.allowance(dtype);
        if !self.is_harsh() {
            return Some(usual);
        }
        let judged = dtype.kind() == Kind::Real && op_by_op.whole.max(op_by_op.worst_row) < HOPELESS;
        // Harsh inputs make a few rows ill-conditioned, such as near ties among huge scores, where any two orders of
        // f32 sums disagree. So a single row counts only if it is grossly wrong.
        judged.then_some(Errors { whole: HARSH_MARGIN * usual.whole, worst_row: HOPELESS })
    }
}

impl fmt::Display for Inputs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Sampled => "sampled inputs",
            Self::ScaledUp => "inputs scaled up",
            Self::ScaledDown => "inputs scaled down",
            Self::LargeMean => "inputs with a large mean",
            Self::InfinitePrefixes => "inputs with -inf prefixes",
        })
    }
}

/// The measured errors of one output on one kind of inputs, against the graph evaluated in f32.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Accuracy {
    pub inputs: Inputs,
    pub output: String,
    pub error: Errors,
    pub op_by_op: Errors,
    pub allowed: Option<Errors>,
}

impl Accuracy {
    /// Whether some outputs fail, but with no NaN or infinity out of place.
    pub(super) fn may_be_chance(outputs: &[Accuracy]) -> bool {
        let mut failed = outputs.iter().filter(|output| output.excess().is_some()).peekable();
        failed.peek().is_some() && failed.all(|output| output.error.worst_row.is_finite())
    }

    /// What is wrong, if the error is more than allowed.
    pub(super) fn excess(&self) -> Option<String> {
        let excess = format!("on {}, output {:?} has {}", self.inputs, self.output, self.error.beyond(self.allowed?)?);
        Some(match self.op_by_op.whole.max(self.op_by_op.worst_row) {
            off if off >= HOPELESS => {
                format!("{excess}; the graph may be ill-conditioned, as op by op is {off:.1e} off")
            }
            _ => excess,
        })
    }
}
