//! Which terms a narrow type holds exactly, so that their products can run on tensor cores and lose nothing.

use crate::dtype::{DType, Kind};
use crate::fusion::Product;
use crate::program::Tensor;
use crate::scalar::{Func, Monoid};
use crate::term::{Term, TermId, Terms};

/// bf16 has every integer up to this size, and so has f16.
const EXACT_IN_BF16: i64 = 256;
/// So many products of two bytes cannot overflow 32 bits.
const MOST_INTEGER_TERMS: u64 = 1 << 15;
/// Tensor cores truncate as they add. Over so many terms of one sign, that loses less than 5e-6 of the sum.
/// Products of f16 have more bits to lose.
const MOST_TRUNCATED_TERMS: [(DType, u64); 2] = [(DType::Bf16, 2048), (DType::F16, 512)];
/// How many operators below a term are looked at.
const DEPTH: u32 = 10;

/// The least and the greatest of some integers.
type Range = (i64, i64);

/// Terms, and the tensors that they read.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub terms: &'a Terms,
    pub tensors: &'a [Tensor],
}

impl Values<'_> {
    /// Whether all of a term's values are integers that bf16 holds.
    pub fn is_small_integer(self, term: TermId) -> bool {
        self.range(term, DEPTH).is_some()
    }

    /// Only ranges that every type of 16 bits or more holds are followed, so no step between can round or wrap.
    fn range(self, term: TermId, depth: u32) -> Option<Range> {
        let of = |term| self.range(term, depth.checked_sub(1)?);
        let stored = |range: Option<Range>, dtype: DType| match (range, dtype) {
            (_, DType::Bool) => Some((0, 1)),
            (_, DType::F8e4m3 | DType::F8e5m2) => None,
            (_, DType::I8 | DType::U8) => {
                let (least, most) = dtype.int_range()?;
                range.filter(|&(low, high)| least <= low && high <= most).or(Some((least, most)))
            }
            _ => range,
        };
        let range = match &self.terms[term] {
            _ if self.terms.kind(term) == Kind::Bool => (0, 1),
            Term::Const(value) if value.to_f64().fract() == 0.0 => (value.to_i64(), value.to_i64()),
            Term::Read(tensor, ..) => stored(None, self.tensors[tensor.0 as usize].dtype)?,
            Term::Map(Func::Cast(dtype), args) => stored(of(args[0]), *dtype)?,
            Term::Map(Func::And, args) => {
                (0, args.iter().filter_map(|&arg| of(arg)).filter(|range| range.0 >= 0).map(|range| range.1).min()?)
            }
            Term::Map(func @ (Func::Add | Func::Sub | Func::Shr | Func::Select), args) => {
                let (a, b) = (of(args[args.len() - 2])?, of(args[args.len() - 1])?);
                match func {
                    Func::Add => (a.0 + b.0, a.1 + b.1),
                    Func::Sub => (a.0 - b.1, a.1 - b.0),
                    Func::Shr => (a.0.min(0), a.1.max(0)),
                    _ => (a.0.min(b.0), a.1.max(b.1)),
                }
            }
            _ => return None,
        };
        (-EXACT_IN_BF16 <= range.0 && range.1 <= EXACT_IN_BF16).then_some(range)
    }

    /// Whether every value of a real term is one of this float type.
    fn fits(self, term: TermId, dtype: DType, depth: u32) -> bool {
        let fits = |&term: &TermId| depth > 0 && self.fits(term, dtype, depth - 1);
        match &self.terms[term] {
            Term::Const(value) => value.cast(dtype) == *value,
            Term::Read(tensor, ..) => dtype.holds(self.tensors[tensor.0 as usize].dtype),
            Term::Map(Func::Cast(own) | Func::FromBits(own), _) if dtype.holds(*own) => true,
            Term::Map(Func::Cast(own), args) if self.terms.kind(args[0]) == Kind::Real => {
                own.holds(dtype) && fits(&args[0])
            }
            Term::Map(Func::Select, args) => args[1..].iter().all(fits),
            _ => false,
        }
    }
}

impl Product {
    /// The forms of a sum that tensor cores may have an instruction for, the narrowest first.
    pub fn forms(terms: &Terms, tensors: &[Tensor], term: TermId) -> Vec<Product> {
        let (values, real) = (Values { terms, tensors }, Product::of(terms, term));
        let Some(product) = real.or_else(|| Product::of_integers(terms, term)) else { return Vec::new() };
        let holds = |dtype: DType, operand: TermId| match dtype.int_range() {
            Some((least, most)) => {
                real.is_none() && values.range(operand, DEPTH).is_some_and(|(low, high)| least <= low && high <= most)
            }
            None => real.is_some() && values.fits(operand, dtype, DEPTH),
        };
        let bytes = [DType::I8, DType::U8, DType::F8e4m3, DType::F8e5m2].into_iter();
        let bytes = bytes.filter(|&dtype| product.operands.iter().all(|&operand| holds(dtype, operand))).take(1);
        let real = real.map(|own| own.narrowed(terms, tensors));
        let is_short = |most| real.is_some_and(|own| own.dtype == DType::F32 && own.axis.extent <= most);
        let holds_both = |&dtype: &DType| product.operands.iter().all(|&operand| holds(dtype, operand));
        let half = MOST_TRUNCATED_TERMS.into_iter().filter(|own| is_short(own.1)).map(|own| own.0).find(holds_both);
        bytes.chain(half).map(|dtype| Product { dtype, ..product }).chain(real).collect()
    }

    fn of_integers(terms: &Terms, term: TermId) -> Option<Product> {
        let Term::Reduce(Monoid::Sum, axis, body) = terms[term] else { return None };
        let Term::Map(Func::Mul, factors) = &terms[body] else { return None };
        (terms.kind(term) == Kind::Int && axis.extent <= MOST_INTEGER_TERMS).then(|| Product {
            axis,
            dtype: DType::I64,
            operands: [factors[0], factors[1]],
        })
    }

    /// The product in 16 bits, if it is one of f32 with an operand widened from a byte, and that changes no operand.
    fn narrowed(self, terms: &Terms, tensors: &[Tensor]) -> Product {
        if self.dtype != DType::F32 {
            return self;
        }
        let values = Values { terms, tensors };
        let is_byte = |&operand: &TermId| {
            values.is_small_integer(operand)
                || [DType::F8e4m3, DType::F8e5m2].iter().any(|&dtype| values.fits(operand, dtype, DEPTH))
        };
        let is_exact = |&dtype: &DType| {
            self.operands.iter().any(is_byte)
                && self.operands.iter().all(|operand| is_byte(operand) || values.fits(*operand, dtype, DEPTH))
        };
        Product { dtype: [DType::Bf16, DType::F16].into_iter().find(is_exact).unwrap_or(self.dtype), ..self }
    }
}
