//! The primitive functions on forms. A truth value is 0, 1 or a product of conditions.

use super::forms::{Factor, FactorId, Form, Forms, Number, ONE, ZERO, whole};
use super::products::Factored;
use num_traits::{One, Signed, ToPrimitive, Zero};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::Index;
use superopt_ir::scalar::{Func, Scalar};

/// Constants were folded in f64, so a number stands for a simple fraction within this many bits of it.
const TRUSTED_BITS: u32 = 50;

/// The first convergent of a positive number's continued fraction that is close enough.
fn fraction(exact: Number) -> Number {
    let tolerance = &exact / whole(1 << TRUSTED_BITS);
    let (mut before, mut last, mut rest) =
        ([Number::zero(), Number::one()], [Number::one(), Number::zero()], exact.clone());
    loop {
        let next = [0, 1].map(|part| rest.floor() * &last[part] + &before[part]);
        let value = &next[0] / &next[1];
        if (&value - &exact).abs() <= tolerance {
            return value;
        }
        (before, last, rest) = (last, next, rest.fract().recip());
    }
}

impl Forms {
    pub fn scalar(&mut self, value: Scalar) -> Form {
        match (value, Number::from_float(value.to_f64())) {
            (Scalar::Real(_), Some(exact)) if exact.is_integer() => self.constant(exact),
            (Scalar::Real(_), Some(exact)) => {
                let size = self.fraction_for(value.to_f64().abs(), exact.abs());
                self.constant(size * exact.signum())
            }
            (Scalar::Real(_), None) if value.to_f64().is_nan() => self.of(Factor::Nan),
            (Scalar::Real(_), None) => {
                let infinity = self.of(Factor::Infinity);
                self.scale(infinity, &whole(value.to_f64().signum() as i64))
            }
            _ => self.constant(whole(value.to_i64())),
        }
    }

    /// Numbers that differ only in their last bits get one fraction, and reciprocals get reciprocal ones.
    fn fraction_for(&mut self, size: f64, exact: Number) -> Number {
        let ulps = 1 << (f64::MANTISSA_DIGITS - TRUSTED_BITS - 1);
        let mut near = self.fractions.range(size.to_bits().saturating_sub(ulps)..=size.to_bits() + ulps);
        if let Some((_, known)) = near.next().filter(|_| size.is_normal()) {
            return known.clone();
        }
        let found = fraction(exact);
        self.fractions.extend([(size.to_bits(), found.clone()), (size.recip().to_bits(), found.recip())]);
        found
    }

    pub fn as_integer(&self, form: Form) -> Option<i64> {
        self.as_constant(form).filter(Number::is_integer)?.to_i64()
    }

    pub fn position(&mut self, index: Index) -> Form {
        match index.as_constant() {
            Some(value) => self.constant(whole(value)),
            None => self.of(Factor::Position(index)),
        }
    }

    pub fn test(&mut self, index: Index, truth: bool) -> Form {
        match index.range() {
            (0.., _) => truth_value(truth),
            (_, ..0) => truth_value(!truth),
            _ if index.parts()[0].1 < 0 => self.of(Factor::Test(-index - 1, !truth)),
            _ => self.of(Factor::Test(index, truth)),
        }
    }

    /// `func` is `Lt` or `Eq`.
    pub fn compare(&mut self, func: Func, kind: Kind, mut pair: [Form; 2], truth: bool) -> Form {
        let constant =
            |form| if kind == Kind::Real { self.as_constant(form) } else { self.as_integer(form).map(whole) };
        if let (Some(a), Some(b)) = (constant(pair[0]), constant(pair[1])) {
            return truth_value(func.compare(a, b) == truth);
        }
        let is_plain = |form| !self.summary(form).may_be_infinite && !self.summary(form).is_masked;
        if kind == Kind::Real && pair.into_iter().all(is_plain) {
            pair = self.balanced(pair);
            if let [Some(a), Some(b)] = pair.map(|form| self.as_constant(form)) {
                return truth_value(func.compare(a, b) == truth);
            }
        }
        if func == Func::Eq {
            pair.sort_unstable();
            let infinity = self.of(Factor::Infinity);
            let is_finite = |form| !self.summary(form).may_be_infinite;
            if pair.contains(&infinity) && pair.into_iter().any(is_finite) {
                return truth_value(!truth);
            }
            if pair[0] == ZERO && self.is_truth_value(pair[1]) {
                return match self.as_factor(pair[1]) {
                    _ if !truth => pair[1],
                    Some(condition) => {
                        let opposite = self.opposite(condition);
                        self.monomial(vec![(opposite, Number::one())])
                    }
                    None => self.of(Factor::Compare(func, Kind::Real, pair, truth)),
                };
            }
        }
        self.of(Factor::Compare(func, kind, pair, truth))
    }

    /// Finite sides that compare alike, without what they share, a positive factor, or an exponential around both.
    fn balanced(&mut self, [a, b]: [Form; 2]) -> [Form; 2] {
        let difference = self.subtract(a, b);
        let is_positive = |forms: &Self, power: &(FactorId, Number)| {
            matches!(forms.factor(power.0), Factor::Exp(_)) || (power.1.is_negative() && forms.is_non_negative(power))
        };
        let rest = self.factor_out(difference, is_positive).rest;
        let terms = self.terms(rest);
        let operand = |(factor, power): &(FactorId, Number), sign: &Number| match *self.factor(*factor) {
            Factor::Exp(operand) => Some((operand, power * sign)),
            _ => None,
        };
        if let [(_, first), (_, second)] = &terms[..]
            && (first + second).is_zero()
            && let Some(operands) = terms
                .iter()
                .flat_map(|(own, sign)| own.iter().map(|power| operand(power, sign)))
                .collect::<Option<Vec<_>>>()
        {
            let scaled = Vec::from_iter(operands.into_iter().map(|(operand, by)| self.scale(operand, &by)));
            let exponent = self.total(scaled);
            return self.balanced([exponent, ZERO]);
        }
        [true, false].map(|side| {
            let own = terms.iter().filter(|term| term.1.is_positive() == side);
            self.sum(own.map(|(monomial, weight)| (monomial.clone(), weight.abs())))
        })
    }

    fn is_truth_value(&self, form: Form) -> bool {
        let is_condition = |(factor, _): &(FactorId, Number)| self.factor(*factor).is_condition();
        let terms = self.terms(form);
        terms.len() <= 1 && terms.iter().all(|(monomial, weight)| weight.is_one() && monomial.iter().all(is_condition))
    }

    fn not(&mut self, form: Form) -> Form {
        self.compare(Func::Eq, Kind::Real, [form, ZERO], true)
    }

    /// `Max` or `Min`, if the condition chooses between two finite values by comparing them.
    fn as_extreme(&mut self, condition: Form, then: Form, otherwise: Form) -> Option<Func> {
        let condition = self.as_factor(condition).filter(|&factor| !self.about(factor).may_be_infinite)?;
        let &Factor::Compare(Func::Lt, Kind::Real, pair, truth) = self.factor(condition) else { return None };
        let is_about = |this: &mut Self, own: [Form; 2]| {
            own == pair
                || Some(condition)
                    == Some(this.compare(Func::Lt, Kind::Real, own, truth)).and_then(|own| this.as_factor(own))
        };
        let is_first_smaller =
            [[otherwise, then], [then, otherwise]].into_iter().position(|own| is_about(self, own))? == 1;
        Some(if is_first_smaller == truth { Func::Min } else { Func::Max })
    }

    /// `kind` is that of the last operand.
    pub fn apply(&mut self, func: Func, kind: Kind, args: &[Form]) -> Form {
        let (a, b) = (args[0], args[args.len() - 1]);
        match (func, kind) {
            (Func::Select, Kind::Bool) => {
                let otherwise = self.not(a);
                let branches = [self.distribute(a, args[1]), self.distribute(otherwise, b)];
                self.apply(Func::Or, kind, &branches)
            }
            (Func::Select, Kind::Real) if let Some(extreme) = self.as_extreme(a, args[1], b) => {
                self.on_reals(extreme, &args[1..])
            }
            (Func::Select, _) => {
                let otherwise = self.not(a);
                let branches = [self.distribute(a, args[1]), self.distribute(otherwise, b)];
                self.total(branches)
            }
            (Func::Not, Kind::Bool) => self.not(a),
            (Func::And, Kind::Bool) => self.distribute(a, b),
            (Func::Or, Kind::Bool) => {
                let [a, b] = [a, b].map(|form| self.not(form));
                let neither = self.distribute(a, b);
                self.not(neither)
            }
            (Func::Eq | Func::Lt, _) => self.compare(func, kind, [a, b], true),
            (Func::Le, _) => self.compare(Func::Lt, kind, [b, a], false),
            (Func::Cast(DType::Bool), _) => self.compare(Func::Eq, kind, [a, ZERO], false),
            (Func::Cast(_), _) if self.is_truth_value(a) => a,
            (Func::Cast(DType::F8e4m3 | DType::F8e5m2) | Func::Bits(_) | Func::FromBits(_), _) => {
                self.of(Factor::Call(func, kind, vec![a]))
            }
            (Func::Cast(to) | Func::Fit(to), Kind::Real) if to.kind() == kind => a,
            (Func::Cast(to), _) if to.kind() == Kind::Real => match self.as_integer(a) {
                Some(_) => a,
                None => self.of(Factor::Call(Func::Cast(DType::F32), kind, vec![a])),
            },
            // Integers wrap, which keeps the laws of a ring.
            (Func::Neg, _) => self.negate(a),
            (Func::Add, _) => self.total([a, b]),
            (Func::Sub, _) => self.subtract(a, b),
            (Func::Mul, _) => self.multiply(a, b),
            (_, Kind::Real) => self.on_reals(func, args),
            (_, Kind::Int) => self.on_integers(func, args),
            _ => self.of(Factor::Call(func, kind, args.to_vec())),
        }
    }

    fn on_reals(&mut self, func: Func, args: &[Form]) -> Form {
        let (a, b, half) = (args[0], args[args.len() - 1], whole(2).recip());
        match func {
            Func::Recip => self.power(a, &whole(-1)),
            Func::Sqrt => self.power(a, &half),
            Func::Rsqrt => self.power(a, &-half),
            Func::Pow if let Some(exponent) = self.as_constant(b) => self.power(a, &exponent),
            Func::Abs => {
                let square = self.power(a, &whole(2));
                self.power(square, &half)
            }
            Func::Div => {
                let inverse = self.power(b, &whole(-1));
                self.multiply(a, inverse)
            }
            Func::Exp => self.exp(a),
            Func::Log => self.log(a),
            Func::Log1p => {
                let sum = self.total([a, ONE]);
                self.log(sum)
            }
            Func::Max => self.maximum(a, b),
            Func::Min => {
                let [a, b] = [a, b].map(|form| self.negate(form));
                let larger = self.maximum(a, b);
                self.negate(larger)
            }
            Func::Tanh | Func::Erf | Func::Sin | Func::Cos if self.leading(a).is_negative() => {
                let negated = self.negate(a);
                let mirrored = self.with_positive_operand(func, negated);
                if func == Func::Cos { mirrored } else { self.negate(mirrored) }
            }
            Func::Tanh => self.with_positive_operand(func, a),
            _ => self.of(Factor::Call(func, Kind::Real, args.to_vec())),
        }
    }

    /// A function with a symmetry. `tanh` takes the form that a sigmoid has.
    fn with_positive_operand(&mut self, func: Func, operand: Form) -> Form {
        if func != Func::Tanh || self.summary(operand).may_be_infinite {
            return self.of(Factor::Call(func, Kind::Real, vec![operand]));
        }
        let exponent = self.scale(operand, &whole(-2));
        let decay = self.exp(exponent);
        let sum = self.total([ONE, decay]);
        let sigmoid = self.power(sum, &whole(-1));
        let doubled = self.scale(sigmoid, &whole(2));
        self.subtract(doubled, ONE)
    }

    fn maximum(&mut self, a: Form, b: Form) -> Form {
        for (masked, other) in [(a, b), (b, a)] {
            if let Some((kept, rest)) = self.unmask(masked) {
                let larger = if kept == ZERO { ZERO } else { self.maximum(rest, other) };
                return self.apply(Func::Select, Kind::Real, &[kept, larger, other]);
            }
        }
        let difference = self.subtract(a, b);
        // An infinite base would cancel against the ramp.
        let starts_at_a = match [a, b].map(|form| self.summary(form).may_be_infinite) {
            [true, true] => return self.of(Factor::Call(Func::Max, Kind::Real, vec![a.min(b), a.max(b)])),
            [false, false] => self.leading(difference).is_negative(),
            [_, b_may_be] => b_may_be,
        };
        let (base, rise) = if starts_at_a { (a, self.negate(difference)) } else { (b, difference) };
        let Factored { weight, common, rest } = self.factor_out(rise, Self::is_non_negative);
        let ramp = if self.summary(rest).non_negative { rest } else { self.of(Factor::Ramp(rest)) };
        let scale = self.sum([(common, weight)]);
        let scaled = self.distribute(scale, ramp);
        self.total([base, scaled])
    }

    fn exp(&mut self, form: Form) -> Form {
        if let Some((kept, rest)) = self.unmask(form) {
            let value = if kept == ZERO { ZERO } else { self.exp(rest) };
            return self.distribute(kept, value);
        }
        self.exponentials(form)
    }

    /// `exp` as one factor for each term. None of them is taken to its limit, since another may outgrow it.
    pub fn exponentials(&mut self, form: Form) -> Form {
        let (mut powers, mut bases) = (Vec::new(), Vec::new());
        for (monomial, weight) in self.terms(form).iter() {
            let operand = self.monomial(monomial.clone());
            match self.as_factor(operand).map(|factor| self.factor(factor).clone()) {
                Some(Factor::Call(Func::Log, _, args)) => bases.push(self.power(args[0], weight)),
                _ => powers.push((self.intern(Factor::Exp(operand)), weight.clone())),
            }
        }
        powers.sort_unstable();
        let start = self.monomial(powers);
        bases.into_iter().fold(start, |product, base| self.multiply(product, base))
    }

    /// If a condition makes the form -inf: the truth value of its opposite, and the form where that holds.
    fn unmask(&mut self, form: Form) -> Option<(Form, Form)> {
        let (infinity, terms) = ((self.intern(Factor::Infinity), Number::one()), self.terms(form));
        let mut masks = Vec::new();
        for (monomial, weight) in terms.iter().filter(|term| term.0.iter().any(|power| power.0 == infinity.0)) {
            let mask = self.monomial(monomial.iter().filter(|power| **power != infinity).cloned().collect());
            masks.push((weight.is_negative() && self.is_truth_value(mask)).then_some((mask, monomial))?);
        }
        let &(mask, masked) = masks.first().filter(|_| self.afford(terms.len()))?;
        let kept = self.not(mask);
        let (holds, fails) = (self.as_factor(kept), self.as_factor(mask));
        let live = terms.iter().filter(|term| term.0 != *masked && term.0.iter().all(|power| Some(power.0) != fails));
        let simplified = live.map(|(monomial, weight)| {
            (monomial.iter().filter(|power| Some(power.0) != holds).cloned().collect(), weight.clone())
        });
        Some((kept, self.sum(simplified)))
    }

    /// Where the logarithm is defined, a factor that is not negative is positive.
    fn log(&mut self, form: Form) -> Form {
        let Factored { weight, common, rest } = self.factor_out(form, |forms, power| forms.about(power.0).non_negative);
        let mut parts = vec![(self.constant(weight), Number::one()), (rest, Number::one())];
        parts.extend(common.into_iter().map(|(factor, power)| (self.monomial(vec![(factor, Number::one())]), power)));
        let mut logarithms = Vec::new();
        for (base, power) in parts.into_iter().filter(|(base, _)| *base != ONE) {
            let log = match self.as_factor(base).map(|factor| self.factor(factor)) {
                Some(&Factor::Exp(operand)) => operand,
                Some(&Factor::Group(operand)) => self.of(Factor::Call(Func::Log, Kind::Real, vec![operand])),
                _ => self.of(Factor::Call(Func::Log, Kind::Real, vec![base])),
            };
            logarithms.push(self.scale(log, &power));
        }
        self.total(logarithms)
    }
}

fn truth_value(truth: bool) -> Form {
    if truth { ONE } else { ZERO }
}
