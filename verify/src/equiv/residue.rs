//! Shows that a form which is not plainly 0 is 0 all the same: segment by segment, over a common denominator, or by Z3.

use super::forms::{Factor, FactorId, Form, Forms, Number, ZERO, whole};
use super::reductions::segments;
use crate::obligation::Answer;
use crate::script::Script;
use num_traits::{One, Signed, ToPrimitive};
use superopt_ir::dtype::Kind;
use superopt_ir::scalar::Func;

/// Z3 is asked only about a difference of at most this many powers of factors, and only this often.
const MOST_POWERS: usize = 48;
const QUERY_WORK: usize = 50_000;
const LARGEST_POWER: usize = 8;

impl Forms {
    pub fn vanishes(&mut self, form: Form) -> bool {
        let summary = self.summary(form).clone();
        match summary.seams.first() {
            _ if form == ZERO || self.is_exhausted() => form == ZERO,
            Some(&(seam, axis)) => segments(axis, seam, &summary.free).into_iter().all(|(index, _)| {
                let segment = self.substitute(form, &[(axis, index)]);
                self.vanishes(segment)
            }),
            None => self.numerator(form) == ZERO || (self.effort.asks_z3 && self.ask_z3(form)),
        }
    }

    /// The form times the sums that it is divided by, multiplied out.
    fn numerator(&mut self, mut form: Form) -> Form {
        while self.effort.expanded_terms == usize::MAX && !self.is_exhausted() {
            let (terms, is_masked) = (self.terms(form), self.summary(form).is_masked);
            let divisors = terms.iter().flat_map(|term| &term.0).filter(|(factor, power)| {
                let Factor::Group(sum) = *self.factor(*factor) else { return false };
                power.is_negative() && !(is_masked && self.may_annul(sum))
            });
            let Some((factor, power)) = divisors.max_by_key(|(factor, power)| (*factor, -power)) else { break };
            let divisor = self.monomial(vec![(*factor, -power)]);
            form = self.distribute(form, divisor);
        }
        form
    }

    /// Whether its product with a form other than 0 may be 0, as that of `|x| + x` and `|x| - x` is.
    fn may_annul(&self, form: Form) -> bool {
        let terms = self.terms(form);
        let is_positive = self.summary(form).non_negative && terms.iter().any(|term| term.0.is_empty());
        !is_positive
            && terms.iter().flat_map(|term| &term.0).any(|(factor, power)| match self.factor(*factor) {
                Factor::Group(inner) => !power.is_integer() || self.may_annul(*inner),
                other => other.is_condition(),
            })
    }

    fn ask_z3(&mut self, form: Form) -> bool {
        let mut encoder = Encoder { forms: self, script: Script::default(), room: MOST_POWERS };
        let Some(value) = encoder.form(form) else { return false };
        let claim = encoder.script.claim("the outputs are equal".into(), &format!("(= {value} 0.0)"));
        self.afford(QUERY_WORK) && claim.prove() == Answer::Proved
    }
}

/// Reductions, integers and what may be infinite are unknown reals.
struct Encoder<'a> {
    forms: &'a mut Forms,
    script: Script,
    room: usize,
}

fn number(value: &Number) -> String {
    format!("(/ ({} 0.0 {}.0) {}.0)", if value.is_negative() { "-" } else { "+" }, value.numer().abs(), value.denom())
}

impl Encoder<'_> {
    fn form(&mut self, form: Form) -> Option<String> {
        let mut sum = String::new();
        for (monomial, weight) in self.forms.terms(form).iter() {
            let powers =
                monomial.iter().map(|(factor, power)| self.power(*factor, power)).collect::<Option<Vec<_>>>()?;
            sum += &format!(" (* 1.0 {} {})", number(weight), powers.join(" "));
        }
        Some(self.script.define("Real", format!("(+ 0.0 0.0{sum})")))
    }

    fn power(&mut self, factor: FactorId, power: &Number) -> Option<String> {
        self.room = self.room.checked_sub(1)?;
        if let Factor::Exp(operand) = *self.forms.factor(factor) {
            let operand = self.forms.scale(operand, power);
            return self.call(Func::Exp, &[operand]);
        }
        let mut base = self.factor(factor)?;
        let mut count = power.abs();
        if !count.is_integer() {
            (base, count) = (self.script.apply(Func::Sqrt, &[base]), count * whole(2));
        }
        if power.is_negative() {
            base = self.script.apply(Func::Recip, &[base]);
        }
        let count = count.to_usize().filter(|&times| count.denom().is_one() && times <= LARGEST_POWER)?;
        Some(vec![base; count].join(" "))
    }

    fn call(&mut self, func: Func, args: &[Form]) -> Option<String> {
        let args = args.iter().map(|&arg| self.form(arg)).collect::<Option<Vec<_>>>()?;
        Some(self.script.apply(func, &args))
    }

    fn factor(&mut self, factor: FactorId) -> Option<String> {
        let is_finite = !self.forms.about(factor).may_be_infinite;
        Some(match self.forms.factor(factor).clone() {
            Factor::Group(form) => self.form(form)?,
            Factor::Ramp(form) => self.call(Func::Max, &[form, ZERO])?,
            Factor::Call(func, Kind::Real, args)
                if func.result(Kind::Real) == Kind::Real && (is_finite || func == Func::Max) =>
            {
                self.call(func, &args)?
            }
            Factor::Compare(func, Kind::Real, [a, b], truth) if is_finite => {
                let sign = if func == Func::Eq { "=" } else { "<" };
                format!("(ite (= {truth} ({sign} {} {})) 1.0 0.0)", self.form(a)?, self.form(b)?)
            }
            Factor::Test(_, truth) | Factor::Compare(.., truth) => {
                let positive = if truth { factor } else { self.forms.opposite(factor) };
                format!("(ite (= {truth} {}) 1.0 0.0)", self.script.unknown("holds", "Bool", format!("{positive:?}")).0)
            }
            _ => {
                let (name, is_new) = self.script.unknown("value", "Real", format!("{factor:?}"));
                if is_new && self.forms.about(factor).non_negative {
                    self.script.assume(format!("(>= {name} 0.0)"));
                }
                name
            }
        })
    }
}
