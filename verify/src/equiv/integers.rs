//! Functions of wrapping integers, each in terms of as few others as it can be.

use super::forms::{Factor, FactorId, Form, Forms, Number, ONE, ZERO, whole};
use num_traits::One;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::Axis;
use superopt_ir::scalar::{Func, Scalar};

impl Forms {
    /// Any function but those of a ring.
    pub fn on_integers(&mut self, func: Func, args: &[Form]) -> Form {
        if let Some(values) = args.iter().map(|&arg| self.as_integer(arg).map(Scalar::Int)).collect::<Option<Vec<_>>>()
        {
            return self.scalar(func.apply(&values));
        }
        let (a, b) = (args[0], args[args.len() - 1]);
        let low_bits =
            |form| self.as_integer(form).filter(|&mask| (1..1 << 62).contains(&mask) && (mask + 1) & mask == 0);
        let masked = [[a, b], [b, a]].into_iter().find_map(|[own, mask]| Some((own, low_bits(mask)? + 1)));
        match (func, self.as_integer(b)) {
            (Func::Not, _) => {
                let next = self.total([a, ONE]);
                self.negate(next)
            }
            (Func::Shl, Some(count @ 0..63)) => self.scale(a, &whole(1 << count)),
            (Func::Shr, Some(count @ 0..63)) => self.by_constant(Func::FloorDiv, a, 1 << count),
            (Func::And, _) if let Some((own, modulus)) = masked => self.by_constant(Func::Mod, own, modulus),
            (Func::FloorDiv, Some(1)) => a,
            (Func::Mod, Some(by @ 1..)) => {
                let quotient = self.on_integers(Func::FloorDiv, args);
                let multiple = self.scale(quotient, &whole(by));
                self.subtract(a, multiple)
            }
            (Func::Min | Func::Or, _) => {
                let (other, both) =
                    (self.on_integers(if func == Func::Min { Func::Max } else { Func::And }, args), self.total([a, b]));
                self.subtract(both, other)
            }
            (Func::Max | Func::And, _) => self.of(Factor::Call(func, Kind::Int, vec![a.min(b), a.max(b)])),
            (Func::Cast(DType::I64), _) => a,
            (Func::Cast(to), _) => {
                let operand = self.without_casts(a, to);
                if operand == a {
                    self.of(Factor::Call(func, Kind::Int, vec![a]))
                } else {
                    self.apply(func, Kind::Int, &[operand])
                }
            }
            _ => self.of(Factor::Call(func, Kind::Int, args.to_vec())),
        }
    }

    fn by_constant(&mut self, func: Func, form: Form, by: i64) -> Form {
        let by = self.constant(whole(by));
        self.on_integers(func, &[form, by])
    }

    /// A form with the same low bits, as many as `to` has, less the casts of its factors that keep those.
    fn without_casts(&mut self, form: Form, to: DType) -> Form {
        let mut terms = Vec::new();
        for (monomial, weight) in self.terms(form).iter() {
            let factors = monomial.iter().map(|(factor, power)| match self.factor(*factor) {
                Factor::Call(Func::Cast(own), Kind::Int, args)
                    if own.kind() == Kind::Int && own.bytes() >= to.bytes() && power.is_one() =>
                {
                    args[0]
                }
                _ => self.monomial(vec![(*factor, power.clone())]),
            });
            let factors = Vec::from_iter(factors);
            terms.push(self.distribute_all(&factors, weight));
        }
        self.total(terms)
    }

    /// If a term is 0 but where an axis equals an integer that is free of it, the sum of the term over that axis.
    pub fn picked(&mut self, axis: Axis, monomial: &[(FactorId, Number)]) -> Option<Form> {
        let position = self.position(axis.into());
        let (at, place) = monomial.iter().enumerate().find_map(|(at, (factor, _))| {
            let &Factor::Compare(Func::Eq, Kind::Int, pair, true) = self.factor(*factor) else { return None };
            let place = pair[1 - pair.iter().position(|&side| side == position)?];
            (!self.summary(place).free.contains(&axis)).then_some((at, place))
        })?;
        let (raised, last) = (self.on_integers(Func::Max, &[place, ZERO]), axis.extent as i64 - 1);
        let clamped = self.by_constant(Func::Min, raised, last);
        let (index, is_inside) = match self.as_factor(place).map(|own| self.factor(own)) {
            Some(Factor::Position(index)) if index.range().0 >= 0 && index.range().1 <= last => (index.clone(), ONE),
            _ => (self.as_index(clamped, axis.extent), self.compare(Func::Eq, Kind::Int, [clamped, place], true)),
        };
        let rest = self.monomial([&monomial[..at], &monomial[at + 1..]].concat());
        let value = self.substitute(rest, &[(axis, index)]);
        Some(self.distribute(is_inside, value))
    }
}
