//! Pointwise statements, and the registers that hold their results.

use super::approximate::{approximately, curve_beside_one, without_series};
use super::builder::{position, volume};
use super::scope::Emitter;
use super::value::{Array, Value, register_type};
use rustc_hash::FxHashMap;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::fusion::Fusion;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::masks::Limit;
use superopt_ir::narrow::Values;
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::{Term, TermId, Terms};
use superopt_ir::thread::{Approx, Expr, Stmt, Ty};
use superopt_ir::tile::{Tile, View};

/// Axes that stand for the `Data` atoms of an index, and their values.
pub type DataAxes = Vec<(Axis, Value)>;

/// A bound below a real term that is made of squares and constants.
fn at_least(terms: &Terms, term: TermId) -> f64 {
    let mut bounds: FxHashMap<TermId, f64> = FxHashMap::default();
    for part in terms.reachable([term]) {
        let bound = match &terms[part] {
            Term::Const(value) => value.to_f64(),
            Term::Map(Func::Add, args) => bounds[&args[0]] + bounds[&args[1]],
            Term::Map(Func::Mul, args) if args[0] == args[1] || args.iter().all(|arg| bounds[arg] >= 0.0) => 0.0,
            Term::Reduce(Monoid::Sum, _, body) if bounds[body] >= 0.0 => 0.0,
            _ => f64::NEG_INFINITY,
        };
        // Negative bounds could cancel in rounding, and integers wrap.
        bounds.insert(part, if bound >= 0.0 && terms.kind(part) == Kind::Real { bound } else { f64::NEG_INFINITY });
    }
    bounds[&term]
}

/// The integer becomes the low bits of 1.5 * 2^23. The instruction that converts has an eighth of an addition's rate.
fn small_integer_as_real(value: Value) -> Value {
    const BASE: f32 = 12_582_912.0;
    let bits = Value::Apply(Func::Add, vec![value, Value::Const(Scalar::Int(BASE.to_bits().into()))]);
    Value::Apply(Func::Sub, vec![Value::Apply(Func::FromBits(DType::F32), vec![bits]), Value::real(BASE.into())])
}

impl Emitter<'_, '_> {
    /// Whether a term is a small integer that was worked out. Whole bytes have a conversion of their own.
    fn is_field(&self, term: TermId) -> bool {
        let Fusion { terms, tensors, .. } = self.fusion();
        matches!(terms[term], Term::Map(..)) && Values { terms, tensors }.is_small_integer(term)
    }

    /// How many values an integer has, if a mask holds it to few enough bits for an index.
    pub fn narrow_extent(&self, term: TermId) -> Option<u64> {
        let Term::Map(Func::And, args) = self.term(term) else { return None };
        let bits = self.fusion().terms.as_constant(args[1])?.to_i64();
        (1..1 << 30).contains(&bits).then_some(bits as u64 + 1)
    }

    pub fn compute(&mut self, Tile { term, view }: Tile, is_kept: bool) {
        let (mut value, kind) = (self.operation(term, view), self.fusion().terms.kind(term));
        if is_kept && matches!(value, Value::Apply(..) | Value::Approx(..)) && kind != Kind::Bool {
            value = Value::Array(self.keep(&self.hint(term), kind, &value));
        }
        self.define(term, view, value);
    }

    fn operation(&mut self, term: TermId, view: View) -> Value {
        match self.term(term) {
            Term::Const(value) => Value::Const(*value),
            Term::Index(written) | Term::Test(written) => {
                let (index, data) = self.place_with_data(written, view);
                let kind = self.fusion().terms.kind(term);
                let value = match kind {
                    Kind::Bool if self.holds(&index) => return Value::Const(Scalar::Bool(true)),
                    Kind::Bool if self.holds(&(-index.clone() - 1)) => return Value::Const(Scalar::Bool(false)),
                    Kind::Bool => Value::Test(vec![index.clone()]),
                    _ => Value::Index(index.clone()),
                };
                match data.is_empty() {
                    true => Value::Noted(value.into(), self.uses((written, view), index, 1)),
                    false => Value::Array(self.keep_with("index", kind, &value, &data)),
                }
            }
            Term::Map(..)
                if let Some(Limit { index, sign, data }) = Limit::of(&self.fusion().terms, term)
                    && let Some(extent) = self.narrow_extent(data) =>
            {
                // As a test of indices it takes 32 bits, and one instruction for each element.
                let axis = self.builder.data_axis(extent);
                let test = Value::Test(vec![self.place(&index, view) + Index::from(axis) * sign]);
                Value::Array(self.keep_with("within", Kind::Bool, &test, &vec![(axis, self.value(data, view))]))
            }
            Term::Map(func, args) => {
                let values: Vec<Value> = args.iter().map(|&arg| self.value(arg, view)).collect();
                match (func, self.fusion().terms.kind(args[0])) {
                    (Func::Cast(DType::F32), Kind::Real) | (Func::Cast(DType::I64), Kind::Int) => values[0].clone(),
                    (Func::Cast(to), Kind::Int) if to.kind() == Kind::Real && !to.is_f8() && self.is_field(args[0]) => {
                        values[0].as_field().unwrap_or_else(|| small_integer_as_real(values[0].clone()))
                    }
                    // The exact function is this instruction with a detour for subnormal numbers.
                    (Func::Rsqrt, _) if at_least(&self.fusion().terms, args[0]) >= f32::MIN_POSITIVE.into() => {
                        Value::Approx(Approx::Rsqrt, values[0].clone().into())
                    }
                    (Func::Tanh | Func::Log1p | Func::Erf, _) if self.shared.approximate => {
                        let operand =
                            self.keep(if *func == Func::Log1p { "rise" } else { "angle" }, Kind::Real, &values[0]);
                        approximately(*func, &[Value::Array(operand)])
                    }
                    (Func::Add, _)
                        if self.shared.approximate
                            && let Some(at) = curve_beside_one(&self.fusion().terms, args) =>
                    {
                        Value::Apply(Func::Add, vec![without_series(&values[at]), Value::real(1.0)])
                    }
                    _ => self.apply(*func, values),
                }
            }
            Term::Read(..) | Term::Reduce(..) | Term::Scan(_) => unreachable!("other statements give these"),
        }
    }

    pub fn apply(&self, func: Func, args: Vec<Value>) -> Value {
        if self.shared.approximate { approximately(func, &args) } else { Value::apply(func, args) }
    }

    pub fn hint(&self, term: TermId) -> String {
        match self.term(term) {
            Term::Read(tensor, ..) => format!("{}_tile", self.fusion().tensor(*tensor).name),
            Term::Map(Func::Fit(_), args) => self.hint(args[0]),
            Term::Map(func, _) => format!("t_{func}"),
            Term::Reduce(monoid, ..) => format!("row_{monoid}"),
            Term::Scan(scan) => scan.combine.to_string(),
            _ => "t".to_owned(),
        }
    }

    /// Declares an array with a register for each value of `axes`.
    pub fn declare(&mut self, name: &str, ty: Ty, axes: &[Axis], initial: Option<Expr>) -> Array {
        let var = self.builder.var(name, ty, Some(volume(axes)));
        self.emit([Stmt::Declare(var, initial)]);
        Array::new(var, position(axes))
    }

    /// Computes a value into registers.
    pub fn keep(&mut self, name: &str, kind: Kind, value: &Value) -> Array {
        self.keep_with(name, kind, value, &Vec::new())
    }

    fn keep_with(&mut self, name: &str, kind: Kind, value: &Value, data: &DataAxes) -> Array {
        let axes = self.builder.register_axes(data.iter().flat_map(|(_, data)| data.indices()).chain(value.indices()));
        let array = self.declare(name, register_type(kind), &axes, None);
        let mut body = self.bind(data);
        body.push(Stmt::Set(self.builder.registers(array.var, &array.slot), value.expr(self.builder)));
        self.emit_unrolled(&axes, body);
        array
    }

    /// Places an index, with a new axis for each `Data` atom.
    pub fn place_with_data(&mut self, index: &Index, view: View) -> (Index, DataAxes) {
        let mut data = Vec::new();
        let placed = self.place(index, view).substitute(&mut |atom| {
            let Atom::Data(term, extent) = atom else { return None };
            let axis = self.builder.data_axis(*extent);
            data.push((axis, self.value(*term, view)));
            Some(axis.into())
        });
        (placed, data)
    }

    pub fn bind(&self, data: &DataAxes) -> Vec<Stmt> {
        data.iter().map(|(axis, value)| self.builder.bind(*axis, value.expr(self.builder))).collect()
    }
}
