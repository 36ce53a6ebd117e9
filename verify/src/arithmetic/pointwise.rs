//! Compares a register's value with a term, at the coordinates of a label.

use super::facts::Facts;
use super::totals::Shift;
use super::value::{Byte, Id, Name, Value, data_in};
use super::{Checked, Checker};
use crate::flow::Condition;
use rustc_hash::FxHashMap;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::masks::Limit;
use superopt_ir::narrow::Values as Ranges;
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::{Term, TermId, Terms};

/// A small integer that is added to the bits of this number is added to the number.
const BASE: f32 = 12_582_912.0;

/// Bounds from above on some coordinates, beyond which a value is not needed. They hold in every thread.
pub(super) type Ends = Vec<(Axis, Index)>;

pub(super) struct Context<'k> {
    pub at: Vec<(Axis, Index)>,
    pub facts: Facts,
    pub ends: Ends,
    /// The max that a sum may be streamed with, and the value that has been found in its place.
    pub max: Option<TermId>,
    pub shift: Shift,
    /// How many facts a split has added.
    splits: usize,
    answers: FxHashMap<(Id, TermId), Checked<'k>>,
}

impl<'k> Context<'k> {
    pub fn coordinate(&self, axis: Axis) -> Checked<'k, &Index> {
        Ok(self.at.iter().find(|(own, _)| *own == axis).map(|(_, at)| at).ok_or("a note lacks a coordinate")?)
    }

    /// An index of the terms as one of the symbols, if it takes no data.
    pub fn placed(&self, index: &Index) -> Checked<'k, Index> {
        placed(&self.at, index, |_| None)
    }

    /// The bounds on those of some axes that have any.
    pub fn ends_of(&self, axes: &[Axis]) -> Ends {
        self.ends.iter().filter(|(axis, _)| axes.contains(axis)).cloned().collect()
    }
}

pub(super) fn placed<'k>(
    at: &[(Axis, Index)],
    index: &Index,
    mut data: impl FnMut(TermId) -> Option<Index>,
) -> Checked<'k, Index> {
    let mut is_complete = true;
    let placed = index.substitute(&mut |atom| {
        let found = match atom {
            Atom::Data(term, _) => data(*term),
            _ => at.iter().find(|(axis, _)| *atom == Atom::Axis(*axis)).map(|(_, at)| at.clone()),
        };
        is_complete &= found.is_some();
        found
    });
    Ok(is_complete.then_some(placed).ok_or("a coordinate or an index from data is missing")?)
}

/// Reals are the same if f32 has them so.
pub(super) fn are_same(a: Scalar, b: Scalar) -> bool {
    let (x, y) = (a.to_f64() as f32, b.to_f64() as f32);
    a == b || (a.kind() == Kind::Real && b.kind() == Kind::Real && (x == y || (x.is_nan() && y.is_nan())))
}

/// A term as `bits` bits of another from `start` on, less `zero`. With no `bits` they are all the rest.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Field {
    of: TermId,
    start: i64,
    bits: Option<u32>,
    zero: i64,
}

/// For fields of at most 7 bits and zeros from 0 to 127, which every cast on the way holds.
fn field_of(terms: &Terms, term: TermId) -> Option<Field> {
    let whole = |term| terms.as_constant(term).filter(|own| own.to_f64().fract() == 0.0).map(Scalar::to_i64);
    let shifted = |term| match &terms[term] {
        Term::Map(Func::Shr, args) => Some(Field { of: args[0], start: whole(args[1])?, bits: None, zero: 0 }),
        _ => Some(Field { of: term, start: 0, bits: None, zero: 0 }),
    };
    let Term::Map(func, args) = &terms[term] else { return None };
    match (func, &args[..]) {
        (Func::Fit(_), &[own]) => field_of(terms, own),
        (Func::Cast(to), &[own]) if to.holds(DType::I8) => field_of(terms, own),
        (Func::Sub, &[own, zero]) if let Some(zero @ 0..128) = whole(zero) => {
            field_of(terms, own).map(|own| Field { zero: own.zero + zero, ..own })
        }
        (Func::And, &[own, mask] | &[mask, own]) if let Some(mask @ 1..128) = whole(mask) => {
            Some(Field { bits: Some(((mask + 1).count_ones() == 1).then(|| mask.count_ones())?), ..shifted(own)? })
        }
        (Func::Shr, _) => shifted(term),
        _ => None,
    }
}

impl<'k> Checker<'k> {
    /// Where a label's coordinates are in range. It must have all of the term's.
    pub fn context(&mut self, label: usize, term: TermId, ends: &Ends) -> Checked<'k, Context<'k>> {
        let context = self.context_of(label, ends, None);
        self.terms.free(term).iter().try_for_each(|&axis| context.coordinate(axis).map(drop))?;
        Ok(context)
    }

    /// Where a label's coordinates are in range, but for that along `except`.
    pub fn context_of(&mut self, label: usize, ends: &Ends, except: Option<Axis>) -> Context<'k> {
        let (at, facts) = (self.run.labels[label].at.clone(), self.facts_of(self.run.labels[label].path));
        let answers = FxHashMap::default();
        let mut context = Context { at, facts, ends: ends.clone(), max: None, shift: Shift::Any, splits: 0, answers };
        for (axis, at) in context.at.iter().filter(|(axis, _)| Some(*axis) != except) {
            context.facts.assume(Condition::between(at, 0, axis.extent as i64 - 1));
            let own = ends.iter().filter(|(own, _)| own == axis);
            own.for_each(|(_, end)| context.facts.assume(Condition::at_most(at, end)));
        }
        context
    }

    /// Checks each value that guards may choose, with the facts on which they do.
    pub fn each_arm(
        &mut self,
        value: Id,
        context: &mut Context<'k>,
        check: &mut dyn FnMut(&mut Self, Id, &mut Context<'k>) -> Checked<'k>,
    ) -> Checked<'k> {
        let Some((condition, arms)) = self.run.values.guarded(value).filter(|_| self.late_products(value).is_none())
        else {
            return check(self, value, context);
        };
        let sides = [condition.clone(), condition.clone().not()];
        if let Some(side) = sides.iter().position(|side| context.facts.show(side)) {
            return self.each_arm(arms[side], context, check);
        }
        sides.into_iter().zip(arms).try_for_each(|(side, arm)| {
            self.given(side.clone(), context, |this, context| this.each_arm(arm, context, check))
                .or_else(|doubt| if self.implies(&context.facts, &side.not()) { Ok(()) } else { Err(doubt) })
        })
    }

    /// A value that nothing has loaded need not be right if its coordinates are never in range.
    pub fn unless_impossible(&mut self, outcome: Checked<'k>, context: &Context) -> Checked<'k> {
        outcome.or_else(|doubt| if self.are_impossible(&context.facts, &[]) { Ok(()) } else { Err(doubt) })
    }

    pub fn given(
        &mut self,
        fact: Condition,
        context: &mut Context<'k>,
        check: impl FnOnce(&mut Self, &mut Context<'k>) -> Checked<'k>,
    ) -> Checked<'k> {
        let more = context.facts.with(fact);
        let outer = std::mem::replace(&mut context.facts, more);
        context.splits += 1;
        let outcome = if context.facts.are_absurd() { Ok(()) } else { check(self, context) };
        (context.facts, context.splits) = (outer, context.splits - 1);
        outcome
    }

    /// An element of a type is the term, rounded to that type.
    pub fn is_rounded(&mut self, value: Id, term: TermId, dtype: DType, context: &mut Context<'k>) -> Checked<'k> {
        let Some([unrounded]) = self.run.values.call(value, Func::Cast(dtype)) else {
            return self.is_term(value, term, context);
        };
        // Packing does a last rounding's work.
        let inner = match &self.terms[term] {
            Term::Map(Func::Cast(own), args) if *own == dtype && self.terms.kind(args[0]) == Kind::Real => {
                Some(args[0])
            }
            _ => None,
        };
        let others = inner.map(|inner| (unrounded, inner)).into_iter().chain([(value, term)]);
        others.fold(self.is_term(unrounded, term, context), |outcome, (value, term)| {
            outcome.or_else(|doubt| self.is_term(value, term, context).map_err(|_| doubt))
        })
    }

    pub fn is_term(&mut self, value: Id, term: TermId, context: &mut Context<'k>) -> Checked<'k> {
        match context.answers.get(&(value, term)) {
            _ if context.facts.are_absurd() => return Ok(()),
            Some(answer) if answer.is_ok() || context.splits == 0 => return *answer,
            _ => self.spend()?,
        }
        let answer = self.each_arm(value, context, &mut |this, value, context| {
            this.compare(value, term, context).map_err(|doubt| doubt.about(value, term))
        });
        context.answers.extend((context.splits == 0).then_some(((value, term), answer)));
        answer
    }

    fn compare(&mut self, value: Id, term: TermId, context: &mut Context<'k>) -> Checked<'k> {
        let (terms, differ) = (self.terms, Err("the code does not compute the term".into()));
        let holds = |holds: bool| if holds { Ok(()) } else { differ };
        match (self.run.values[value].clone(), &terms[term]) {
            (Value::Unreached, _) => Ok(()),
            (_, Term::Map(Func::Fit(_), args)) => self.is_term(value, args[0], context),
            (_, Term::Map(Func::Cast(to @ (DType::F32 | DType::I64)), args)) if to.kind() == terms.kind(args[0]) => {
                self.is_term(value, args[0], context)
            }
            (own, Term::Map(Func::Cast(to), args))
                if !matches!(own, Value::Map(..))
                    && let Term::Read(tensor, ..) = terms[args[0]]
                    && self.witness.fusion.tensor(tensor).dtype == *to =>
            {
                self.is_term(value, args[0], context)
            }
            (_, Term::Reduce(..)) => self.is_total(value, term, context),
            (_, Term::Scan(scan)) => self.is_scan(value, (term, scan), context),
            (Value::Const(own), Term::Const(wanted)) => holds(are_same(own, *wanted)),
            (Value::Const(Scalar::Bool(own)), _) => holds(self.settle(term, context) == Some(own)),
            (Value::Named(name, _), Term::Index(index) | Term::Test(index))
                if self.run.values.kind(value) == terms.kind(term) =>
            {
                self.is_named(&name, index, context)
            }
            (Value::Index(own), Term::Index(index))
            | (Value::Guard(Condition::AtLeastZero(own)), Term::Test(index)) => {
                self.is_named(&Name { formula: 0.into(), rest: own }, index, context)
            }
            (Value::Guard(Condition::AtLeastZero(own)), Term::Map(..)) if let Some(limit) = Limit::of(terms, term) => {
                let data = self.data_for(limit.data, &own, context).ok_or("a mask takes other data")?;
                holds(self.are_equal(&context.facts, &own, &(context.placed(&limit.index)? + data * limit.sign)))
            }
            (Value::Read { tensor, name, .. }, Term::Read(wanted, offset, _)) if tensor == *wanted => {
                self.is_named(&name, &offset[0], context)
            }
            (Value::Halo(loaded, name, offset), Term::Read(wanted, meant, _)) => {
                self.is_named(&name, &meant[0], context)?;
                let (low, high) = meant[0].range();
                self.given(Condition::between(&offset, low, high), context, |this, context| {
                    this.each_arm(loaded, context, &mut |this, loaded, _| {
                        holds(matches!(&this.run.values[loaded], Value::Read { tensor, .. } if tensor == wanted))
                    })
                })
            }
            (Value::Shared { place, .. }, _) if self.may_arrive(term) => self.arrives(place, term),
            (Value::Field { of, dtype, start, bits, zero }, _) if let Some(field) = field_of(terms, term) => {
                let all_bits = field.bits.or(8u32.checked_sub(start).filter(|_| dtype == DType::U8));
                holds(
                    (field.start, all_bits, field.zero) == (start.into(), Some(bits), zero)
                        && dtype.kind() == Kind::Int,
                )?;
                self.is_term(of, field.of, context)
            }
            (_, Term::Map(func, args)) => self.is_call(value, *func, args, context).or_else(|doubt| {
                let simpler = self.without_settled(*func, args, context).ok_or(doubt)?;
                self.is_term(value, simpler, context)
            }),
            _ => differ,
        }
    }

    fn is_call(&mut self, value: Id, func: Func, args: &[TermId], context: &mut Context<'k>) -> Checked<'k> {
        let (values, ranges) = (&self.run.values, Ranges { terms: self.terms, tensors: &self.witness.fusion.tensors });
        let is_exact_cast = matches!(func, Func::Cast(to) if to.kind() == Kind::Real && !to.is_f8())
            && ranges.is_small_integer(args[0]);
        let operands = match (func, &values[value]) {
            (_, Value::Map(own, operands)) if *own == func => operands.clone(),
            (_, Value::Map(Func::Cast(DType::F32), operands)) if is_exact_cast => operands.clone(),
            _ if is_exact_cast && let Some(integer) = self.added_to_base(value) => vec![integer],
            (Func::Bits(dtype), _) if let Some(element) = self.bits_of(value, dtype) => vec![element],
            // What two fused halves make of a factor of -1 and of a summand of -0.
            (Func::Add, Value::Map(Func::Sub, both)) => {
                let ([c, a], minus_one) = ([both[0], both[1]], self.run.values.real(-1.0));
                vec![self.run.values.map(Func::Mul, &[a, minus_one]), c]
            }
            _ => return Err("the code applies another function".into()),
        };
        let mut all =
            |operands: &[Id]| operands.iter().zip(args).try_for_each(|(&own, &arg)| self.is_term(own, arg, context));
        match (all(&operands), &operands[..]) {
            (Err(doubt), &[a, b]) if func == Func::Add => all(&[b, a]).map_err(|_| doubt),
            (outcome, _) => outcome,
        }
    }

    /// The integer that a value converts by way of the low bits of `BASE`.
    fn added_to_base(&self, value: Id) -> Option<Id> {
        let values = &self.run.values;
        let [sum, _] = values.call(value, Func::Sub).filter(|&[_, base]| values.is_real(base, BASE))?;
        let [integer, base] = values.call(values.call::<1>(sum, Func::FromBits(DType::F32))?[0], Func::Add)?;
        (values.as_constant(base) == Some(Scalar::Int(BASE.to_bits().into()))).then_some(integer)
    }

    /// The element of one or two bytes that a value puts together from those.
    fn bits_of(&self, value: Id, dtype: DType) -> Option<Id> {
        let values = &self.run.values;
        let byte = |value: Id, wanted| match values[value] {
            Value::Bytes(Byte { of, dtype: own, number }, DType::U8) if (own, number) == (dtype, wanted) => Some(of),
            _ => None,
        };
        if dtype.bytes() == 1 {
            return byte(value, 0);
        }
        let [low, high] = values.call(value, Func::Or).filter(|_| dtype.bytes() == 2)?;
        let [high, _] =
            values.call(high, Func::Mul).filter(|&[_, by]| values.as_constant(by) == Some(Scalar::Int(256)))?;
        byte(low, 0).filter(|&of| byte(high, 1) == Some(of))
    }

    /// The operand that a call comes down to where the facts settle a mask in it.
    fn without_settled(&mut self, func: Func, args: &[TermId], context: &mut Context<'k>) -> Option<TermId> {
        match func {
            Func::Select => Some(args[2 - usize::from(self.settle(args[0], context)?)]),
            Func::And | Func::Or => {
                let neutral = (0..2).find(|&at| self.settle(args[at], context) == Some(func == Func::And))?;
                Some(args[1 - neutral])
            }
            _ => None,
        }
    }

    /// The value of a mask, if the facts leave it only one. Code leaves out only masks that hold all over a step.
    fn settle(&mut self, mask: TermId, context: &mut Context<'k>) -> Option<bool> {
        match &self.terms[mask] {
            Term::Const(Scalar::Bool(holds)) => Some(*holds),
            Term::Test(index) => {
                let index = context.placed(index).ok()?;
                let sides = [index.clone(), -index - 1];
                let side = sides.iter().position(|side| context.facts.show(&Condition::AtLeastZero(side.clone())));
                side.or_else(|| sides.iter().position(|side| self.path_implies(context.facts.path, side)))
                    .map(|side| side == 0)
            }
            Term::Map(Func::Not, args) => self.settle(args[0], context).map(|holds| !holds),
            Term::Map(Func::Select, args) => {
                let chosen = self.without_settled(Func::Select, args, context)?;
                self.settle(chosen, context)
            }
            Term::Map(func @ (Func::And | Func::Or), args) => {
                let (both, decisive) = ([0, 1].map(|at| self.settle(args[at], context)), *func == Func::Or);
                if both.contains(&Some(decisive)) { Some(decisive) } else { both[0].and(both[1]) }
            }
            _ => None,
        }
    }

    fn is_named(&mut self, name: &Name, index: &Index, context: &mut Context<'k>) -> Checked<'k> {
        if name.formula == *index && name.rest == 0.into() {
            return Ok(());
        }
        let at = context.at.clone();
        let rest =
            placed(&at, &(index.clone() - name.formula.clone()), |data| self.data_for(data, &name.rest, context))?;
        if self.are_equal(&context.facts, &rest, &name.rest) {
            Ok(())
        } else {
            Err("the code takes another index".into())
        }
    }

    /// The integer in an index that is this term.
    fn data_for(&mut self, term: TermId, index: &Index, context: &mut Context<'k>) -> Option<Index> {
        let found = data_in(index).into_iter().find(|&value| self.is_term(value, term, context).is_ok())?;
        self.run.values.as_index(found)
    }

    /// The value is this constant, given that its coordinate along an axis is out of range.
    pub fn is_constant(&mut self, value: Id, wanted: Scalar, outside: Axis, context: &mut Context<'k>) -> Checked<'k> {
        let is_zero = wanted.to_f64() == 0.0;
        self.each_arm(value, context, &mut |this, value, context| match this.run.values[value].clone() {
            Value::Unreached => Ok(()),
            Value::Const(own) if are_same(own, wanted) || (is_zero && own.to_f64() == 0.0) => Ok(()),
            Value::Map(Func::Cast(_), args) if is_zero => this.is_constant(args[0], wanted, outside, context),
            Value::Map(Func::Select, args) if is_zero && this.is_ruled_out(args[0], context) => {
                this.is_constant(args[2], wanted, outside, context)
            }
            Value::Shared { place, .. } if is_zero => this.arrives_as_zero(place, outside),
            _ => Err("what lies beyond an edge is not the identity".into()),
        })
    }

    fn is_ruled_out(&mut self, condition: Id, context: &Context) -> bool {
        let guards = self
            .run
            .values
            .conjuncts(condition)
            .into_iter()
            .filter_map(|own| self.run.values.as_guard(own).cloned())
            .collect();
        self.implies(&context.facts, &Condition::All(guards).not())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use superopt_ir::term::TensorId;

    #[test]
    fn adding_to_the_base_converts_every_small_integer() {
        for integer in -(1 << 22)..1 << 22 {
            assert_eq!(f32::from_bits(BASE.to_bits().wrapping_add_signed(integer)) - BASE, integer as f32);
        }
    }

    #[test]
    fn a_field_is_its_term_on_every_byte() {
        fn evaluate(terms: &Terms, term: TermId, read: i64) -> Scalar {
            match &terms[term] {
                Term::Const(value) => *value,
                Term::Map(func, args) => {
                    func.apply(&Vec::from_iter(args.iter().map(|&arg| evaluate(terms, arg, read))))
                }
                _ => Scalar::Int(read),
            }
        }
        let terms = &mut Terms::default();
        let read = terms.add(Term::Read(TensorId(0), vec![0.into()], Kind::Int));
        for (start, bits) in (0..8).flat_map(|start| (1..8).map(move |bits| (start, bits))) {
            for (zero, through) in [(0, DType::I8), ((1 << bits) - 1, DType::I8), (1 << (bits - 1), DType::Bf16)] {
                let steps = [(Func::Shr, start), (Func::And, (1 << bits) - 1), (Func::Sub, zero)];
                let integer = steps.into_iter().fold(read, |term, (func, by)| {
                    let by = terms.int(by);
                    terms.map(func, &[term, by])
                });
                let term = terms.map(Func::Cast(through), &[integer]);
                assert_eq!(field_of(terms, term), Some(Field { of: read, start, bits: Some(bits), zero }));
                for byte in -128..256 {
                    assert_eq!(evaluate(terms, term, byte).to_i64(), (byte >> start & ((1 << bits) - 1)) - zero);
                }
                let wrapped = terms.map(Func::Cast(DType::U8), &[integer]);
                assert_eq!(field_of(terms, wrapped), None);
            }
        }
    }
}
