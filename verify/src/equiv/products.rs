//! Sums, products and powers of forms.

use super::forms::{Factor, FactorId, Form, Forms, Monomial, Number, ONE, ZERO, is_even, whole};
use num_traits::{One, Pow, Signed, ToPrimitive, Zero};
use std::collections::BTreeMap;

/// A higher power of a sum or a number stays as it is.
const LARGEST_EXPANDED_POWER: u32 = 16;

/// `weight * common * rest`
pub struct Factored {
    pub weight: Number,
    pub common: Monomial,
    pub rest: Form,
}

impl Forms {
    pub fn total(&mut self, forms: impl IntoIterator<Item = Form>) -> Form {
        let terms: Vec<_> = forms.into_iter().flat_map(|form| self.terms(form).to_vec()).collect();
        self.sum(terms)
    }

    pub fn scale(&mut self, form: Form, by: &Number) -> Form {
        if by.is_one() {
            return form;
        }
        self.sum(self.terms(form).iter().map(|(monomial, weight)| (monomial.clone(), weight * by)))
    }

    pub fn negate(&mut self, form: Form) -> Form {
        self.scale(form, &whole(-1))
    }

    pub fn subtract(&mut self, a: Form, b: Form) -> Form {
        let negated = self.negate(b);
        self.total([a, negated])
    }

    pub fn multiply(&mut self, a: Form, b: Form) -> Form {
        let is_scaling = self.as_constant(a).is_some() || self.as_constant(b).is_some();
        let [a, b] = [a, b].map(|form| match !is_scaling && self.terms(form).len() > self.effort.expanded_terms {
            true => self.power(form, &Number::one()),
            false => form,
        });
        self.distribute(a, b)
    }

    /// The product, multiplied out whatever the effort.
    pub fn distribute(&mut self, a: Form, b: Form) -> Form {
        if a == ONE || b == ONE {
            return if a == ONE { b } else { a };
        }
        let (a, b) = (self.terms(a), self.terms(b));
        let size = |terms: &[(Monomial, Number)]| terms.iter().map(|term| 1 + term.0.len()).sum::<usize>();
        if !self.afford((size(&a) * b.len() + size(&b) * a.len()) / 2) {
            return ZERO;
        }
        let mut terms = Vec::new();
        for ((x, v), (y, w)) in a.iter().flat_map(|x| b.iter().map(move |y| (x, y))) {
            terms.extend(self.product(x.iter().chain(y).cloned(), v * w));
        }
        self.sum(terms)
    }

    /// The product of several forms, multiplied out.
    pub fn distribute_all(&mut self, forms: &[Form], weight: &Number) -> Form {
        let (single, others): (Vec<Form>, Vec<Form>) = forms.iter().partition(|&&form| self.terms(form).len() == 1);
        let single: Vec<_> = single.into_iter().map(|form| self.terms(form)).collect();
        let weight =
            single.iter().filter(|terms| !terms[0].1.is_one()).fold(weight.clone(), |all, terms| all * &terms[0].1);
        let terms = self.product(single.iter().flat_map(|terms| terms[0].0.iter().cloned()), weight);
        let start = self.sum(terms);
        others.into_iter().fold(start, |product, form| self.distribute(product, form))
    }

    /// The terms of a product of powers. Conditions never cancel, so what they mask out may be undefined.
    fn product(&mut self, powers: impl Iterator<Item = (FactorId, Number)>, weight: Number) -> Vec<(Monomial, Number)> {
        let mut merged: BTreeMap<FactorId, Number> = BTreeMap::new();
        for (factor, power) in powers {
            match merged.get_mut(&factor) {
                _ if self.factor(factor).is_condition() => _ = merged.insert(factor, Number::one()),
                Some(known) => *known += power,
                None => _ = merged.insert(factor, power),
            }
        }
        let (mut monomial, mut expanded) = (Vec::new(), Vec::new());
        for (&factor, power) in merged.iter().filter(|(_, power)| !power.is_zero()) {
            if self.factor(factor).is_condition() && merged.contains_key(&self.opposite(factor)) {
                return Vec::new();
            }
            match (self.factor(factor), small(power)) {
                (&Factor::Group(form), Some(count)) if self.terms(form).len() <= self.effort.expanded_terms => {
                    expanded.extend(std::iter::repeat_n(form, count as usize));
                }
                _ => monomial.push((factor, power.clone())),
            }
        }
        if expanded.is_empty() {
            return vec![(monomial, weight)];
        }
        let start = self.sum([(monomial, weight)]);
        let result = expanded.into_iter().fold(start, |result, form| self.distribute(result, form));
        self.terms(result).to_vec()
    }

    /// The condition that holds where this one does not.
    pub fn opposite(&mut self, condition: FactorId) -> FactorId {
        let mut factor = self.factor(condition).clone();
        if let Factor::Test(_, truth) | Factor::Compare(.., truth) = &mut factor {
            *truth = !*truth;
        }
        self.intern(factor)
    }

    /// Takes out the `wanted` powers that all terms share, and a positive weight that leaves the leading term's at 1 or -1.
    pub fn factor_out(&mut self, form: Form, wanted: impl Fn(&Self, &(FactorId, Number)) -> bool) -> Factored {
        let terms = self.terms(form);
        let mut powers: BTreeMap<FactorId, Vec<&Number>> = BTreeMap::new();
        terms
            .iter()
            .flat_map(|term| &term.0)
            .for_each(|(factor, power)| powers.entry(*factor).or_default().push(power));
        let zero = Number::zero();
        let shared = |(factor, mut found): (FactorId, Vec<_>)| {
            found.extend((found.len() < terms.len()).then_some(&zero));
            let (least, most): (&Number, &Number) = (found.iter().copied().min()?, found.iter().copied().max()?);
            // Only the exponential of a finite value is never 0, so that it can be taken out of a term that lacks it.
            let is_never_zero = matches!(self.factor(factor), Factor::Exp(_)) && !self.about(factor).may_be_infinite;
            let power = if is_never_zero || least.is_positive() { least } else { most.min(&zero) };
            // A root that a condition masks out says nothing of its base's sign in the other terms.
            let spreads_root =
                !power.is_integer() && !self.about(factor).non_negative && found.iter().any(|own| own.is_integer());
            (!power.is_zero() && !spreads_root).then(|| (factor, power.clone()))
        };
        let common: Monomial = powers.into_iter().filter_map(shared).filter(|power| wanted(self, power)).collect();
        let divided = terms.iter().map(|(monomial, weight)| {
            let mut left: BTreeMap<FactorId, Number> = monomial.iter().cloned().collect();
            common.iter().for_each(|(factor, power)| *left.entry(*factor).or_insert_with(Number::zero) -= power);
            (left.into_iter().filter(|(_, power)| !power.is_zero()).collect(), weight.clone())
        });
        let rest = self.sum(divided);
        let weight = self.leading(rest).abs();
        Factored { rest: self.scale(rest, &weight.recip()), weight, common }
    }

    pub fn power(&mut self, form: Form, exponent: &Number) -> Form {
        if exponent.is_zero() || form == ONE {
            return ONE;
        }
        if form == ZERO || self.is_exhausted() {
            return if exponent.is_positive() { ZERO } else { self.of(Factor::Nan) };
        }
        let is_whole = exponent.is_integer();
        let Factored { mut weight, common, mut rest } = self.factor_out(form, |f, p| is_whole || f.is_non_negative(p));
        if is_whole && self.leading(rest).is_negative() {
            (weight, rest) = (-weight, self.negate(rest));
        }
        let mut powers = Vec::new();
        for (mut factor, mut power) in common {
            // The root of x * x is not x.
            if !is_whole && is_even(&power) && !self.about(factor).non_negative {
                let square = self.monomial(vec![(factor, whole(2))]);
                (factor, power) = (self.intern(Factor::Group(square)), power / whole(2));
            }
            powers.push((factor, power * exponent));
        }
        let exact = exact_power(&weight, exponent);
        let number = if exact.is_some() { ONE } else { self.constant(weight) };
        for base in [rest, number].into_iter().filter(|&base| base != ONE) {
            let factor = self.as_factor(base).unwrap_or_else(|| self.intern(Factor::Group(base)));
            powers.push((factor, exponent.clone()));
        }
        let terms = self.product(powers.into_iter(), exact.unwrap_or_else(Number::one));
        self.sum(terms)
    }
}

fn small(power: &Number) -> Option<u32> {
    power.is_integer().then(|| power.numer().to_u32())?.filter(|&count| count <= LARGEST_EXPANDED_POWER)
}

/// The power of a number, if that is rational and of a modest size.
fn exact_power(base: &Number, exponent: &Number) -> Option<Number> {
    if base.is_one() {
        return Some(Number::one());
    }
    let [times, degree] = [exponent.numer().abs(), exponent.denom().clone()].map(|part| small(&part.into()));
    let (times, degree) = (times?, degree?);
    let root = Number::new(base.numer().nth_root(degree), base.denom().nth_root(degree));
    let result = Pow::pow(&root, times);
    (Pow::pow(&root, degree) == *base).then(|| if exponent.is_negative() { result.recip() } else { result })
}
