//! Evaluates both sides of a rule on short axes and plain numbers, simplest first.

use super::axes_of;
use fastrand::Rng;
use superopt_ir::rule::{Condition, Pattern, Rule};
use superopt_ir::scalar::Func;

const TRIES: usize = 1200;
const PLAIN: [f64; 12] = [1.0, 2.0, -1.0, 0.0, 3.0, -2.0, 0.5, -0.5, 10.0, -10.0, 100.0, -100.0];
/// Sides that differ by less than this share of the largest value on the way may differ by rounding alone.
const NOISE: f64 = 1e-9;

struct Point<'a> {
    rule: &'a Rule,
    extent: usize,
    /// For each variable, its values along the axes that it may mention, row-major.
    values: Vec<Vec<f64>>,
    /// The axes that a variable depended on where nothing bound them.
    unbound: Vec<bool>,
    largest: f64,
    /// Something overflowed or underflowed, or rounding may have moved an operand across the edge of a domain.
    is_doubtful: bool,
}

pub(super) fn find(rule: &Rule) -> Option<String> {
    let mut numbers = PLAIN.to_vec();
    for part in [&rule.from, &rule.to].into_iter().flat_map(Pattern::parts) {
        if let Pattern::Const(value) = part {
            numbers.extend([1.0, -1.0, 2.0, -2.0].map(|factor| factor * value.to_f64()));
        }
    }
    let mut rng = Rng::with_seed(0);
    (0..TRIES).find_map(|attempt| {
        let (extent, pool) = (1 + attempt % 3, &numbers[..numbers.len().min(4 + attempt / 30)]);
        let draw = |value: usize| {
            let has = |condition| rule.conditions.contains(&condition);
            let allowed: Vec<f64> = (pool.iter().copied())
                .filter(|&x| x > 0.0 || !has(Condition::Positive(value)))
                .filter(|&x| x >= 0.0 || !has(Condition::NonNegative(value)))
                .collect();
            let count = extent.pow(axes_of(rule, value).count() as u32);
            (0..count).map(|_| allowed[rng.usize(..allowed.len())]).collect()
        };
        let values = (0..rule.values.len()).map(draw).collect();
        Point { rule, extent, values, unbound: vec![false; rule.axes.len()], largest: 0.0, is_doubtful: false }.fault()
    })
}

impl Point<'_> {
    fn fault(&mut self) -> Option<String> {
        let outside = vec![None; self.rule.axes.len()];
        let (left, right) = (self.evaluate(&self.rule.from, &outside)?, self.evaluate(&self.rule.to, &outside));
        if self.is_doubtful || right.is_some_and(|right| (left - right).abs() <= NOISE * self.largest) {
            return None;
        }
        let mut given: Vec<String> = (0..self.values.len()).map(|value| self.describe(value)).collect();
        for (axis, &is_unbound) in self.rule.axes.iter().zip(&self.unbound) {
            given.push(format!(
                "{axis} < {}{}",
                self.extent,
                if is_unbound { " (0 outside its reduction)" } else { "" }
            ));
        }
        let (left, right) = (left + 0.0, right.map_or("undefined".into(), |right| (right + 0.0).to_string()));
        let given = if given.is_empty() { String::new() } else { format!("with {}, ", given.join(", ")) };
        Some(format!("{given}the left side is {left} and the right side is {right}"))
    }

    fn describe(&self, value: usize) -> String {
        let axes: Vec<&str> = axes_of(self.rule, value).map(|axis| self.rule.axes[axis].as_str()).collect();
        let mut items: Vec<String> = self.values[value].iter().map(f64::to_string).collect();
        for _ in &axes {
            items = items.chunks(self.extent).map(|row| format!("[{}]", row.join(", "))).collect();
        }
        let along = if axes.is_empty() { String::new() } else { format!("[{}]", axes.join(", ")) };
        format!("{}{along} = {}", self.rule.values[value], items[0])
    }

    /// Nothing where the pattern is undefined.
    fn evaluate(&mut self, pattern: &Pattern, places: &[Option<usize>]) -> Option<f64> {
        let result = match pattern {
            Pattern::Const(value) => value.to_f64(),
            Pattern::Fit(_, operand) => self.evaluate(operand, places)?,
            Pattern::Value(value) => {
                let offset = axes_of(self.rule, *value).fold(0, |offset, axis| {
                    self.unbound[axis] |= places[axis].is_none();
                    offset * self.extent + places[axis].unwrap_or(0)
                });
                self.values[*value][offset]
            }
            Pattern::Map(func, operands) => {
                let args: Vec<f64> = operands.iter().map(|part| self.evaluate(part, places)).collect::<Option<_>>()?;
                self.apply(pattern, *func, [args[0], args[args.len() - 1]])?
            }
            Pattern::Reduce(monoid, axis, body) => {
                let (mut inside, mut total) = (places.to_vec(), None);
                for place in 0..self.extent {
                    inside[*axis] = Some(place);
                    let element = self.evaluate(body, &inside)?;
                    total = Some(total.map_or(element, |total| monoid.func().on_reals(total, element)));
                }
                total?
            }
        };
        self.is_doubtful |= !result.is_finite();
        self.largest = self.largest.max(result.abs());
        Some(result)
    }

    fn apply(&mut self, pattern: &Pattern, func: Func, [a, b]: [f64; 2]) -> Option<f64> {
        let (edge, operand) = if func == Func::Div { (b, 1) } else { (a + f64::from(func == Func::Log1p), 0) };
        // Sums and products of the plain numbers are exact, so their zeros are true ones.
        let is_inexact = |part: &&Pattern| match part {
            Pattern::Map(func, _) => {
                !matches!(func, Func::Add | Func::Sub | Func::Mul | Func::Neg | Func::Abs | Func::Max | Func::Min)
            }
            Pattern::Const(value) => (value.to_f64() * 1024.0).fract() != 0.0,
            _ => false,
        };
        let is_near_edge = pattern.is_partial() && edge.abs() <= 1e-6 * self.largest;
        self.is_doubtful |= is_near_edge && pattern.operands()[operand].parts().iter().any(is_inexact);
        let result = func.on_reals(a, b);
        let is_outside = result.is_nan() || (result.is_infinite() && edge == 0.0);
        (!is_outside).then_some(result)
    }
}
