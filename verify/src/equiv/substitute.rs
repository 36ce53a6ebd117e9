//! Replaces the free axes of a form, and brings the result to normal form again.

use super::forms::{Factor, FactorId, Form, Forms, Number, ZERO};
use super::reductions::{renaming, unused};
use num_traits::One;
use superopt_ir::dtype::Kind;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::term::TermId;

type Values = [(Axis, Index)];

/// A larger index makes the question undecided.
const MOST_ATOMS: usize = 1000;

impl Forms {
    pub fn substitute(&mut self, form: Form, values: &Values) -> Form {
        if relevant(values, &self.summary(form).free).is_empty() {
            return form;
        }
        let mut terms = Vec::new();
        for (monomial, weight) in self.terms(form).iter() {
            if !self.afford(monomial.len()) {
                return ZERO;
            }
            let mut powers = Vec::new();
            for (factor, power) in monomial {
                let mut value = self.substitute_factor(*factor, values);
                if !power.is_one() || matches!(self.factor(*factor), Factor::Group(_)) {
                    value = self.power(value, power);
                }
                powers.push(value);
            }
            terms.push(self.distribute_all(&powers, weight));
        }
        if let [only] = terms[..] { only } else { self.total(terms) }
    }

    /// An integer form as an index.
    pub fn as_index(&self, form: Form, extent: u64) -> Index {
        self.as_integer(form).map_or(Atom::Data(TermId(form.0), extent).into(), Index::from)
    }

    fn substitute_index(&mut self, index: &Index, values: &Values) -> Index {
        let index = index.substitute(&mut |atom| match atom {
            Atom::Data(form, extent) => {
                let form = self.substitute(Form(form.0), values);
                Some(self.as_index(form, *extent))
            }
            _ => values.iter().find(|(axis, _)| Atom::Axis(*axis) == *atom).map(|(_, value)| value.clone()),
        });
        // Repeated shuffles nest indices, which doubles their size each time.
        let atoms = index.atoms();
        if self.afford(if atoms > MOST_ATOMS { usize::MAX } else { atoms }) { index } else { 0.into() }
    }

    fn substitute_factor(&mut self, factor: FactorId, values: &Values) -> Form {
        let key = (factor, relevant(values, &self.about(factor).free));
        if let Some(&known) = self.substituted.get(&key) {
            return known;
        }
        let values = &key.1[..];
        let result = match self.factor(factor).clone() {
            Factor::Input(name, index) => {
                let index = self.substitute_index(&index, values);
                self.of(Factor::Input(name, index))
            }
            Factor::Position(index) => {
                let index = self.substitute_index(&index, values);
                self.position(index)
            }
            Factor::Test(index, truth) => {
                let index = self.substitute_index(&index, values);
                self.test(index, truth)
            }
            Factor::Group(form) => self.substitute(form, values),
            _ if values.is_empty() => self.monomial(vec![(factor, Number::one())]),
            Factor::Compare(func, kind, pair, truth) => {
                let pair = pair.map(|form| self.substitute(form, values));
                self.compare(func, kind, pair, truth)
            }
            Factor::Exp(form) => {
                let operand = self.substitute(form, values);
                self.exponentials(operand)
            }
            Factor::Ramp(form) => self.apply_to(Func::Max, Kind::Real, &[form, ZERO], values),
            Factor::Call(func, kind, args) => self.apply_to(func, kind, &args, values),
            Factor::Reduce(monoid, kind, binders, body) => {
                let stays = |axis: &Axis| values.iter().all(|(replaced, _)| replaced != axis);
                let mut taken: Vec<Axis> = self.about(factor).free.iter().copied().filter(stays).collect();
                for (_, value) in values {
                    let position = self.position(value.clone());
                    taken.extend(&self.summary(position).free);
                }
                let fresh = unused(&taken, binders.iter().map(|axis| axis.extent));
                let body = self.substitute(body, &[values, &renaming(&binders, &fresh)].concat());
                self.reduce(monoid, kind, &fresh, body)
            }
            constant @ (Factor::Infinity | Factor::Nan) => self.of(constant),
        };
        self.substituted.insert(key, result);
        result
    }

    fn apply_to(&mut self, func: Func, kind: Kind, args: &[Form], values: &Values) -> Form {
        let args: Vec<Form> = args.iter().map(|&arg| self.substitute(arg, values)).collect();
        self.apply(func, kind, &args)
    }
}

/// The values that change something with these free axes.
fn relevant(values: &Values, free: &[Axis]) -> Vec<(Axis, Index)> {
    let changes = |axis: &Axis| values.iter().find(|(own, value)| own == axis && value.as_axis() != Some(*axis));
    free.iter().filter_map(changes).cloned().collect()
}
