//! The symbols and constraints of a family under construction.

use superopt_ir::formula::{Constraint, Formula, Symbol};

#[derive(Clone, Default)]
pub struct Sizes {
    pub symbols: Vec<Symbol>,
    pub constraints: Vec<Constraint>,
}

/// The ascending `values`, up to the first that reaches `enough`.
pub fn up_to(values: &[u64], enough: u64) -> &[u64] {
    &values[..values.iter().position(|&value| value >= enough).map_or(values.len(), |last| last + 1)]
}

pub fn product(factors: impl IntoIterator<Item = Formula>) -> Formula {
    factors.into_iter().fold(1.into(), |product, factor| product * factor)
}

pub fn sum(summands: impl IntoIterator<Item = Formula>) -> Formula {
    summands.into_iter().fold(0.into(), |sum, summand| sum + summand)
}

pub fn greatest(formulas: impl IntoIterator<Item = Formula>) -> Formula {
    formulas.into_iter().fold(0.into(), Formula::max)
}

pub fn rounded_up(value: Formula, multiple: u64) -> Formula {
    value.ceil_div(multiple) * multiple
}

impl Sizes {
    /// The symbol of this name. The pieces of a kernel share their symbols, and the first piece sets the values.
    pub fn symbol(&mut self, name: &str, values: &[u64]) -> Formula {
        let position = self.symbols.iter().position(|symbol| symbol.name == name).unwrap_or_else(|| {
            self.symbols.push(Symbol { name: name.to_owned(), values: values.to_vec() });
            self.symbols.len() - 1
        });
        match self.symbols[position].values[..] {
            [only] => only.into(),
            _ => Formula::Symbol(position),
        }
    }

    pub fn require(&mut self, reason: &str, need: impl Into<Formula>, limit: impl Into<Formula>) {
        let constraint = Constraint { reason: reason.to_owned(), need: need.into(), limit: limit.into() };
        let is_trivial =
            matches!((&constraint.need, &constraint.limit), (Formula::Const(a), Formula::Const(b)) if a <= b);
        if !is_trivial && !self.constraints.contains(&constraint) {
            self.constraints.push(constraint);
        }
    }

    pub fn require_multiple(&mut self, reason: &str, value: Formula, of: u64) {
        self.require(reason, rounded_up(value.clone(), of), value);
    }
}
