//! What side conditions ask about a term: its sign and its range. A fact that is not established is false.

use crate::dtype::{DType, Kind};
use crate::normalise::inline;
use crate::program::{Definition, Program};
use crate::scalar::{Func, Monoid};
use crate::scan::Combine;
use crate::term::{TensorId, Term, TermId, Terms};
use rustc_hash::FxHashMap;

/// Every integer up to this size is an f16 value.
const EXACT_IN_F16: u32 = 2048;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Facts {
    pub positive: bool,
    pub non_negative: bool,
    /// Rounding it to f16 loses no more range than op-by-op evaluation does.
    pub fits_f16: bool,
    /// It is a pointwise function of a maximum or minimum along an axis.
    pub from_peak: bool,
    /// It is `x - max(x)`.
    below_peak: bool,
    /// It is an integer of at most this size.
    small_integer: Option<u32>,
}

/// The facts about one program's tensors, and about terms in an arena that extends the program's.
pub struct Analysis {
    tensors: Vec<Facts>,
    terms: FxHashMap<TermId, Facts>,
}

impl Facts {
    fn of_type(dtype: DType) -> Self {
        let small_integer = match dtype {
            DType::Bool => Some(1),
            DType::I8 | DType::U8 => Some(255),
            _ => None,
        };
        Facts { fits_f16: DType::F16.holds(dtype), small_integer, ..Facts::default() }
    }

    fn of_constant(value: f64) -> Self {
        Facts {
            positive: value > 0.0,
            non_negative: value >= 0.0,
            fits_f16: half::f16::from_f64(value).to_f64() == value,
            small_integer: (value.fract() == 0.0).then_some(value.abs() as u32),
            ..Facts::default()
        }
    }

    /// A value with these facts, as a tensor or a cast of this type holds it.
    fn typed(self, dtype: DType) -> Self {
        let own = Self::of_type(dtype);
        Facts {
            fits_f16: self.fits_f16 || own.fits_f16,
            small_integer: self.small_integer.or(own.small_integer),
            ..self
        }
    }

    fn of_map(func: Func, operands: &[Facts], is_square: bool) -> Self {
        use Func::*;
        let (a, b) = (operands[usize::from(func == Select)], operands[operands.len() - 1]);
        let sizes = a.small_integer.zip(b.small_integer);
        let (positive, non_negative) = match func {
            Exp | Rsqrt => (true, true),
            Abs | Sqrt => (a.positive, true),
            Mul if is_square => (a.positive, true),
            Recip => (a.non_negative, a.non_negative),
            Add => (a.non_negative && b.non_negative && (a.positive || b.positive), a.non_negative && b.non_negative),
            Max => (a.positive || b.positive, a.non_negative || b.non_negative),
            Mul | Div | Min | Select | Fit(_) => (a.positive && b.positive, a.non_negative && b.non_negative),
            _ => (false, false),
        };
        let small_integer = match func {
            Add | Sub => sizes.map(|(a, b)| a.saturating_add(b)),
            Mul => sizes.map(|(a, b)| a.saturating_mul(b)),
            Neg | Abs | Max | Min | Select | Fit(_) => sizes.map(|(a, b)| a.max(b)),
            Cast(DType::I8 | DType::U8) => Some(255),
            Cast(_) | Shr => a.small_integer,
            And if b.non_negative => b.small_integer,
            _ => None,
        };
        let fits_f16 = match func {
            Exp => a.below_peak,
            Cast(DType::F16) => true,
            Neg | Abs | Max | Min | Select | Fit(_) | Cast(DType::F32) => a.fits_f16 && b.fits_f16,
            _ => false,
        };
        let from_peak = operands.iter().any(|operand| operand.from_peak);
        Facts { positive, non_negative, fits_f16, from_peak, below_peak: false, small_integer }
    }
}

impl Analysis {
    /// `terms` holds the program's terms, under the same handles.
    pub fn new(program: &Program, terms: &mut Terms) -> Self {
        let tensors = program.tensors.iter().map(|tensor| Facts::of_type(tensor.dtype)).collect();
        let mut analysis = Analysis { tensors, terms: FxHashMap::default() };
        let mut peaks = FxHashMap::default();
        for definition in &program.definitions {
            for part in terms.reachable([definition.body]) {
                let mut facts = analysis.facts(terms, part);
                facts.below_peak |= is_shifted(terms, part, &peaks);
                analysis.terms.insert(part, facts);
            }
            if matches!(terms[definition.body], Term::Reduce(Monoid::Max, ..)) {
                peaks.insert(definition.tensor, definition);
            }
            let facts = analysis.terms[&definition.body].typed(program.tensor(definition.tensor).dtype);
            analysis.tensors[definition.tensor.0 as usize] = facts;
        }
        analysis
    }

    pub fn facts(&mut self, terms: &Terms, term: TermId) -> Facts {
        if let Some(&known) = self.terms.get(&term) {
            return known;
        }
        let mut facts = match &terms[term] {
            Term::Const(value) => Facts::of_constant(value.to_f64()),
            Term::Index(_) => Facts::default(),
            Term::Scan(scan) => {
                let from_peak = matches!(scan.combine, Combine::Monoid(Monoid::Max | Monoid::Min));
                Facts { from_peak, ..Facts::default() }
            }
            Term::Test(_) => Facts::of_type(DType::Bool),
            Term::Read(tensor, ..) => self.tensors[tensor.0 as usize],
            Term::Map(func, args) => {
                let operands: Vec<Facts> = args.iter().map(|&arg| self.facts(terms, arg)).collect();
                Facts::of_map(*func, &operands, args.first() == args.last())
            }
            Term::Reduce(monoid, axis, body) => {
                let Facts { positive, non_negative, .. } = self.facts(terms, *body);
                let from_peak = matches!(monoid, Monoid::Max | Monoid::Min);
                Facts { positive: positive && axis.extent > 0, non_negative, from_peak, ..Facts::default() }
            }
        };
        // Integers wrap, so of their signs only a constant's is known.
        if terms.kind(term) != Kind::Real && terms.as_constant(term).is_none() {
            (facts.positive, facts.non_negative) = (false, false);
        }
        facts.small_integer = facts.small_integer.filter(|&size| size <= EXACT_IN_F16);
        facts.fits_f16 |= facts.small_integer.is_some();
        self.terms.insert(term, facts);
        facts
    }
}

/// Whether `term` is `x - m`, where `m` is a maximum that `x` took part in.
fn is_shifted(terms: &mut Terms, term: TermId, peaks: &FxHashMap<TensorId, &Definition>) -> bool {
    let Term::Map(Func::Sub, args) = &terms[term] else { return false };
    let (value, shift) = (args[0], args[1]);
    let Term::Read(tensor, ..) = terms[shift] else { return false };
    let Some(peak) = peaks.get(&tensor) else { return false };
    let maximum = inline(terms, shift, peak);
    let Term::Reduce(_, binder, body) = terms[maximum] else { return false };
    let alike: Vec<_> = terms.free(value).iter().copied().filter(|axis| axis.extent == binder.extent).collect();
    alike.into_iter().any(|axis| terms.substitute(body, &[(binder, axis.into())]) == value)
}
