//! Shows that a form which is not plainly 0 is 0 all the same: segment by segment, over a common denominator, or by Z3.

use super::forms::{Factor, FactorId, Form, Forms, Number, ZERO, whole};
use super::reductions::segments;
use crate::deadline::Deadline;
use crate::obligation::{Answer, TACTICS};
use crate::script::{Script, integer};
use num_traits::{One, Signed, ToPrimitive};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Atom, Index};
use superopt_ir::scalar::Func;

/// Z3 is asked only about a difference of at most this many powers of factors, and only this often.
const MOST_POWERS: usize = 48;
const MOST_INTEGERS: usize = 2000;
const MOST_INTEGER_STEPS: u32 = 1_000_000;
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
        let may_pick = self.summary(form).is_masked;
        [false, true].into_iter().filter(|&sees_integers| may_pick || !sees_integers).any(|sees_integers| {
            let (script, room, integer_room) = (Script::default(), MOST_POWERS, MOST_INTEGERS);
            let mut encoder = Encoder { forms: self, script, room, integer_room, sees_integers };
            let Some(value) = encoder.form(form) else { return false };
            let claim = encoder.script.claim("the outputs are equal".into(), &format!("(= {value} 0.0)"));
            let tactics = if sees_integers { &[("smt", MOST_INTEGER_STEPS)][..] } else { &TACTICS };
            self.afford(QUERY_WORK) && claim.prove_with(tactics, &[], Deadline::NEVER) == Answer::Proved
        })
    }
}

/// Reductions and what may be infinite are unknown.
struct Encoder<'a> {
    forms: &'a mut Forms,
    script: Script,
    room: usize,
    integer_room: usize,
    /// Otherwise each condition on integers is unknown, and Z3 has a complete method for what is left.
    sees_integers: bool,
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

    /// An integer form, wrapped to so many bits.
    fn integer(&mut self, form: Form, bits: u32) -> Option<String> {
        let mut sum = String::new();
        for (monomial, weight) in self.forms.terms(form).iter() {
            sum += &format!(" (* 1 {}", integer(weight.to_i64().filter(|_| weight.is_integer())?));
            for (factor, power) in monomial {
                let times = power.to_usize().filter(|&times| power.is_integer() && times <= LARGEST_POWER)?;
                sum += &format!(" {}", self.integer_factor(*factor)?).repeat(times);
            }
            sum += ")";
        }
        let (sum, half) = (self.script.define("Int", format!("(+ 0 0{sum})")), 1u128 << (bits - 1));
        let wrapped = format!("(- (mod (+ {sum} {half}) {}) {half})", 2 * half);
        Some(self.script.define("Int", format!("(ite (and (<= (- {half}) {sum}) (< {sum} {half})) {sum} {wrapped})")))
    }

    fn integer_factor(&mut self, factor: FactorId) -> Option<String> {
        self.integer_room = self.integer_room.checked_sub(1)?;
        Some(match self.forms.factor(factor).clone() {
            Factor::Position(index) => self.index(&index)?,
            Factor::Group(form) => self.integer(form, 64)?,
            Factor::Call(Func::Cast(DType::I32), Kind::Int, args) => self.integer(args[0], 32)?,
            Factor::Call(Func::Max, Kind::Int, args) => {
                let (a, b) = (self.integer(args[0], 64)?, self.integer(args[1], 64)?);
                format!("(ite (>= {a} {b}) {a} {b})")
            }
            Factor::Call(Func::FloorDiv, Kind::Int, args) if let Some(by @ 1..) = self.forms.as_integer(args[1]) => {
                format!("(div {} {by})", self.integer(args[0], 64)?)
            }
            own if own.is_condition() => format!("(ite {} 1 0)", self.condition(factor)?),
            _ => self.script.unknown("whole", "Int", format!("integer {factor:?}")).0,
        })
    }

    fn index(&mut self, index: &Index) -> Option<String> {
        let mut data = Vec::new();
        index.walk(&mut |atom| {
            data.extend(if let Atom::Data(form, _) = atom { Some((Form(form.0), atom.clone())) } else { None })
        });
        for (form, atom) in data {
            let (own, value) = (self.script.index(&atom.into()), self.integer(form, 64)?);
            self.script.assume(format!("(= {own} {value})"));
        }
        Some(self.script.index(index))
    }

    fn condition(&mut self, factor: FactorId) -> Option<String> {
        let sign = |func| if func == Func::Eq { "=" } else { "<" };
        let (holds, truth) = match self.forms.factor(factor).clone() {
            Factor::Compare(func, Kind::Real, [a, b], truth) if !self.forms.about(factor).may_be_infinite => {
                (format!("({} {} {})", sign(func), self.form(a)?, self.form(b)?), truth)
            }
            Factor::Compare(func, Kind::Int, [a, b], truth) if self.sees_integers => {
                (format!("({} {} {})", sign(func), self.integer(a, 64)?, self.integer(b, 64)?), truth)
            }
            Factor::Test(index, truth) if self.sees_integers => (format!("(>= {} 0)", self.index(&index)?), truth),
            Factor::Test(_, truth) | Factor::Compare(.., truth) => {
                let positive = if truth { factor } else { self.forms.opposite(factor) };
                (self.script.unknown("holds", "Bool", format!("{positive:?}")).0, truth)
            }
            _ => return None,
        };
        Some(format!("(= {truth} {holds})"))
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
            own if own.is_condition() => format!("(ite {} 1.0 0.0)", self.condition(factor)?),
            Factor::Input(name, index) if self.sees_integers => {
                let (offset, tensor) =
                    (self.index(&index)?, self.script.unknown("tensor", "Int", format!("tensor {name}")).0);
                self.script.uninterpreted("element", "Real", &[tensor, offset])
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
