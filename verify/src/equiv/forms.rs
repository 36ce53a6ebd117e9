//! The arena of normal forms: sums of rational multiples of products of powers of factors.
//!
//! Equal forms have one handle, and every operation keeps a form's value wherever that is defined. Infinity is a
//! factor like any other, and a form's value is its limit as that grows. No operation may write a value as infinite
//! terms that cancel, since `unmask` takes a sum with a term of -inf to be -inf or undefined.

use num_rational::BigRational;
use num_traits::{One, Signed, Zero};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};
use std::rc::Rc;
use superopt_ir::dtype::Kind;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::scalar::{Func, Monoid};

pub type Number = BigRational;
/// Sorted, with no power of 0. A fractional power is defined only where its base is not negative.
pub type Monomial = Vec<(FactorId, Number)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Form(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FactorId(u32);

/// Inside an index, a `Data` atom holds the handle of a form.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Factor {
    /// The element at a row-major offset.
    Input(Rc<str>, Index),
    Position(Index),
    Infinity,
    Nan,
    /// 1 where `index >= 0` has this truth value, else 0.
    Test(Index, bool),
    /// 1 where `Lt` or `Eq` on operands of this kind has this truth value, else 0.
    Compare(Func, Kind, [Form; 2], bool),
    /// Of one monomial; its coefficient is the factor's power.
    Exp(Form),
    /// `max(form, 0)`
    Ramp(Form),
    /// A form that is not multiplied out.
    Group(Form),
    /// On operands of this kind.
    Call(Func, Kind, Vec<Form>),
    Reduce(Monoid, Kind, Vec<Axis>, Form),
}

/// A place at which an axis is better taken apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Seam {
    /// A test changes here, as it does where tensors were concatenated.
    At(u64),
    /// It is divided by this, as it is where a tensor was reshaped.
    Every(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Effort {
    /// A sum of more terms is not multiplied out.
    pub expanded_terms: usize,
    /// The most axes that nested sums are joined over, so that their order does not matter.
    pub joined_sums: usize,
    /// A reduction no longer than this is written out.
    pub unrolled_extent: u64,
    pub asks_z3: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub free: Vec<Axis>,
    pub seams: Vec<(Seam, Axis)>,
    pub non_negative: bool,
    pub may_be_infinite: bool,
    /// It has a condition somewhere, so that a part of it may be undefined where the whole is not.
    pub is_masked: bool,
    /// A hash that ignores indices, so that choices made by it survive renaming.
    pub outline: u64,
}

pub struct Forms {
    pub effort: Effort,
    pub substituted: FxHashMap<(FactorId, Vec<(Axis, Index)>), Form>,
    /// What each real constant stands for, by the bits of its size.
    pub fractions: BTreeMap<u64, Number>,
    /// In terms and powers made.
    work_left: usize,
    forms: Vec<(Terms, Summary)>,
    /// By a hash of their terms.
    form_handles: FxHashMap<u64, Vec<Form>>,
    factors: Vec<(Factor, Summary)>,
    factor_handles: FxHashMap<Factor, FactorId>,
}

type Terms = Rc<[(Monomial, Number)]>;

pub const ZERO: Form = Form(0);
pub const ONE: Form = Form(1);

pub fn whole(value: i64) -> Number {
    Number::from_integer(value.into())
}

pub fn is_even(power: &Number) -> bool {
    power.is_integer() && !power.numer().bit(0)
}

/// Numbers are in lowest terms. Their own hash does not assume so, and is slow.
fn mixed(rest: impl Hash, number: &Number) -> u64 {
    FxBuildHasher.hash_one((rest, number.numer(), number.denom()))
}

impl Summary {
    fn include(&mut self, other: &Summary) {
        self.free.extend(&other.free);
        self.seams.extend(&other.seams);
        self.may_be_infinite |= other.may_be_infinite;
        self.is_masked |= other.is_masked;
    }

    fn finish(mut self) -> Summary {
        self.free.sort_unstable();
        self.free.dedup();
        self.seams.sort_unstable();
        self.seams.dedup();
        self
    }
}

impl Factor {
    pub fn is_condition(&self) -> bool {
        matches!(self, Self::Test(..) | Self::Compare(..))
    }

    fn operands(&self) -> &[Form] {
        match self {
            Self::Compare(_, _, pair, _) => pair,
            Self::Call(_, _, operands) => operands,
            Self::Exp(form) | Self::Ramp(form) | Self::Group(form) | Self::Reduce(.., form) => {
                std::slice::from_ref(form)
            }
            _ => &[],
        }
    }
}

impl Forms {
    pub fn new(effort: Effort, work_left: usize) -> Self {
        let (substituted, fractions, form_handles, factor_handles) = Default::default();
        let mut forms = Forms {
            effort,
            substituted,
            fractions,
            work_left,
            forms: vec![],
            form_handles,
            factors: vec![],
            factor_handles,
        };
        let handles = [Number::zero(), Number::one()].map(|value| forms.constant(value));
        assert_eq!(handles, [ZERO, ONE]);
        forms
    }

    /// Once this is so, operations give up at once and their results mean nothing.
    pub fn is_exhausted(&self) -> bool {
        self.work_left == 0
    }

    /// Whether there is room for this much work.
    pub fn afford(&mut self, work: usize) -> bool {
        self.work_left = self.work_left.saturating_sub(work);
        !self.is_exhausted()
    }

    pub fn terms(&self, form: Form) -> Terms {
        self.forms[form.0 as usize].0.clone()
    }

    pub fn summary(&self, form: Form) -> &Summary {
        &self.forms[form.0 as usize].1
    }

    pub fn factor(&self, factor: FactorId) -> &Factor {
        &self.factors[factor.0 as usize].0
    }

    pub fn about(&self, factor: FactorId) -> &Summary {
        &self.factors[factor.0 as usize].1
    }

    pub fn constant(&mut self, value: Number) -> Form {
        self.sum([(Vec::new(), value)])
    }

    pub fn as_constant(&self, form: Form) -> Option<Number> {
        match &self.terms(form)[..] {
            [] => Some(Number::zero()),
            [(monomial, value)] if monomial.is_empty() => Some(value.clone()),
            _ => None,
        }
    }

    /// The factor, if the form is nothing else.
    pub fn as_factor(&self, form: Form) -> Option<FactorId> {
        match &self.terms(form)[..] {
            [(monomial, weight)] if weight.is_one() && monomial.len() == 1 && monomial[0].1.is_one() => {
                Some(monomial[0].0)
            }
            _ => None,
        }
    }

    pub fn monomial(&mut self, monomial: Monomial) -> Form {
        self.sum([(monomial, Number::one())])
    }

    pub fn of(&mut self, factor: Factor) -> Form {
        let factor = self.intern(factor);
        self.monomial(vec![(factor, Number::one())])
    }

    pub fn sum(&mut self, terms: impl IntoIterator<Item = (Monomial, Number)>) -> Form {
        let mut collected: BTreeMap<Monomial, Number> = BTreeMap::new();
        for (monomial, weight) in terms {
            // Large numbers are as much work as many terms.
            self.afford(
                1 + monomial.len() + (weight.numer().bits() + weight.denom().bits()).pow(2) as usize / (1 << 16),
            );
            match collected.get_mut(&monomial) {
                Some(known) => *known += weight,
                None => _ = collected.insert(monomial, weight),
            }
        }
        let terms: Terms = collected.into_iter().filter(|(_, weight)| !weight.is_zero()).collect();
        let hash = terms.iter().fold(0, |hash, (monomial, weight)| {
            monomial.iter().fold(mixed(hash, weight), |hash, (factor, power)| mixed((hash, factor), power))
        });
        if let Some(&known) = self.form_handles.get(&hash).into_iter().flatten().find(|&&f| self.terms(f) == terms) {
            return known;
        }
        let mut summary = Summary { non_negative: true, ..Summary::default() };
        for (monomial, weight) in terms.iter() {
            monomial.iter().for_each(|(factor, _)| summary.include(self.about(*factor)));
            summary.non_negative &= weight.is_positive() && monomial.iter().all(|power| self.is_non_negative(power));
            summary.outline = summary.outline.wrapping_add(mixed(self.outline(monomial), weight));
        }
        let handle = Form(self.forms.len() as u32);
        self.form_handles.entry(hash).or_default().push(handle);
        self.forms.push((terms, summary.finish()));
        handle
    }

    pub fn is_non_negative(&self, (factor, power): &(FactorId, Number)) -> bool {
        self.about(*factor).non_negative || is_even(power) || !power.is_integer()
    }

    fn outline(&self, monomial: &Monomial) -> u64 {
        let outlines = monomial.iter().map(|(factor, power)| mixed(self.about(*factor).outline, power));
        outlines.fold(0, u64::wrapping_add)
    }

    /// The coefficient of one term, which is the same term in every multiple of the form.
    pub fn leading(&self, form: Form) -> Number {
        let terms = self.terms(form);
        terms.iter().max_by_key(|(monomial, _)| self.outline(monomial)).map_or(Number::one(), |term| term.1.clone())
    }

    pub fn intern(&mut self, factor: Factor) -> FactorId {
        if let Some(&known) = self.factor_handles.get(&factor) {
            return known;
        }
        let handle = FactorId(self.factors.len() as u32);
        self.factor_handles.insert(factor.clone(), handle);
        let summary = self.summarise(&factor);
        self.factors.push((factor, summary));
        handle
    }

    fn summarise(&self, factor: &Factor) -> Summary {
        let mut summary = Summary::default();
        factor.operands().iter().for_each(|&operand| summary.include(self.summary(operand)));
        if let Factor::Input(_, index) | Factor::Position(index) | Factor::Test(index, _) = factor {
            index.walk(&mut |atom| match atom {
                Atom::Axis(axis) => summary.free.push(*axis),
                Atom::Data(form, _) => summary.include(self.summary(Form(form.0))),
                Atom::Div(inner, by) | Atom::Mod(inner, by) => {
                    let divided = inner.as_axis().filter(|axis| axis.extent.is_multiple_of(*by as u64));
                    summary.seams.extend(divided.map(|axis| (Seam::Every(*by as u64), axis)));
                }
            });
        }
        match factor {
            Factor::Test(index, _) if let [(Atom::Axis(axis), 1)] = index.parts() => {
                summary.seams.push((Seam::At(index.constant().unsigned_abs()), *axis));
            }
            Factor::Reduce(_, _, binders, _) => {
                summary.free.retain(|axis| !binders.contains(axis));
                summary.seams.retain(|(_, axis)| !binders.contains(axis));
            }
            _ => {}
        }
        summary.may_be_infinite |= matches!(factor, Factor::Infinity | Factor::Nan);
        summary.is_masked |= factor.is_condition();
        summary.non_negative = match factor {
            Factor::Group(form) | Factor::Reduce(_, Kind::Real, _, form) => self.summary(*form).non_negative,
            other => other.is_condition() || matches!(other, Factor::Exp(_) | Factor::Ramp(_)),
        };
        let name = if let Factor::Input(name, _) = factor { &**name } else { "" };
        let operands = factor.operands().iter().fold(0, |sum: u64, &form| sum.wrapping_add(self.summary(form).outline));
        summary.outline = FxBuildHasher.hash_one((std::mem::discriminant(factor), name, operands));
        summary.finish()
    }
}
