//! Formulas in a family's symbols: its sizes, its resource needs and its bound on time.

use serde::{Deserialize, Serialize};
use std::ops::{Add, Mul};
use std::sync::Arc;

/// A size left open, and the positive values that it may take.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Symbol {
    pub name: String,
    pub values: Vec<u64>,
}

/// A natural number. Evaluation saturates at `u64::MAX`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Formula {
    Const(u64),
    /// A position in the family's symbols.
    Symbol(usize),
    Binary(Operator, Arc<(Formula, Formula)>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operator {
    Add,
    Mul,
    /// The divisor is positive.
    CeilDiv,
    Min,
    Max,
}

/// `need <= limit`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Constraint {
    /// The resource, as the report names it.
    pub reason: String,
    pub need: Formula,
    pub limit: Formula,
}

impl Operator {
    fn apply(self, a: u64, b: u64) -> u64 {
        match self {
            Self::Add => a.saturating_add(b),
            Self::Mul => a.saturating_mul(b),
            Self::CeilDiv => a.div_ceil(b.max(1)),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
        }
    }
}

impl Formula {
    fn binary(self, operator: Operator, other: impl Into<Formula>) -> Formula {
        match (operator, self, other.into()) {
            (_, Self::Const(a), Self::Const(b)) => Self::Const(operator.apply(a, b)),
            (Operator::Add | Operator::Max, Self::Const(0), other) | (Operator::Mul, Self::Const(1), other) => other,
            (Operator::Add, other, Self::Const(0)) | (Operator::Mul | Operator::CeilDiv, other, Self::Const(1)) => {
                other
            }
            (_, a, b) => Self::Binary(operator, Arc::new((a, b))),
        }
    }

    pub fn ceil_div(self, by: impl Into<Formula>) -> Formula {
        self.binary(Operator::CeilDiv, by)
    }

    pub fn min(self, other: impl Into<Formula>) -> Formula {
        self.binary(Operator::Min, other)
    }

    pub fn max(self, other: impl Into<Formula>) -> Formula {
        self.binary(Operator::Max, other)
    }

    /// The value, given one for each symbol.
    pub fn evaluate(&self, values: &[u64]) -> u64 {
        match self {
            Self::Const(value) => *value,
            Self::Symbol(position) => values[*position],
            Self::Binary(operator, pair) => operator.apply(pair.0.evaluate(values), pair.1.evaluate(values)),
        }
    }

    /// Bounds on the value, given bounds on each symbol; all are inclusive.
    pub fn interval(&self, bounds: &[(u64, u64)]) -> (u64, u64) {
        match self {
            Self::Const(value) => (*value, *value),
            Self::Symbol(position) => bounds[*position],
            Self::Binary(operator, pair) => {
                let (a, b) = (pair.0.interval(bounds), pair.1.interval(bounds));
                let b = if *operator == Operator::CeilDiv { (b.1, b.0) } else { b };
                (operator.apply(a.0, b.0), operator.apply(a.1, b.1))
            }
        }
    }
}

impl Constraint {
    pub fn holds(&self, values: &[u64]) -> bool {
        self.need.evaluate(values) <= self.limit.evaluate(values)
    }
}

impl From<u64> for Formula {
    fn from(value: u64) -> Self {
        Self::Const(value)
    }
}

impl<T: Into<Formula>> Add<T> for Formula {
    type Output = Formula;
    fn add(self, other: T) -> Formula {
        self.binary(Operator::Add, other)
    }
}

impl<T: Into<Formula>> Mul<T> for Formula {
    type Output = Formula;
    fn mul(self, other: T) -> Formula {
        self.binary(Operator::Mul, other)
    }
}
