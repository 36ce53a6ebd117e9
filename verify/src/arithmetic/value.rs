//! What a register holds, as an expression in which equal parts have one handle.
//!
//! The block, the thread and loop counters are symbols. Where a value names the terms' axes, it is taken at the
//! coordinates that its tags give.

use super::approximate;
use crate::flow::{Condition, LARGEST, Place};
use rustc_hash::FxHashMap;
use std::hash::Hash;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::{TensorId, TermId};
use superopt_ir::thread::Approx;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Id(u32);

/// An index as a formula in the terms' axes, plus a rest in the symbols.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Name {
    pub formula: Index,
    pub rest: Index,
}

/// One byte of an element of a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Byte {
    pub of: Id,
    pub dtype: DType,
    pub number: u32,
}

/// A `usize` is a position in the list of that name in `Run`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    /// Unwritten, or not modelled. No two are the same.
    Unknown(usize),
    /// Made from a read of shared memory that never runs.
    Unreached,
    Const(Scalar),
    /// A `Data` atom is a value, less the least that it can be.
    Index(Index),
    Guard(Condition),
    /// An index or a mask of the terms, and how it is computed.
    Named(Name, Id),
    Read {
        tensor: TensorId,
        dtype: DType,
        name: Name,
        offset: Option<Index>,
    },
    /// One use of an element of a halo, and its offset.
    Halo(Id, Name, Index),
    Shared {
        place: Place,
        byte: u32,
        dtype: DType,
    },
    Map(Func, Vec<Id>),
    Approx(Approx, Id),
    Word([Byte; 4]),
    /// The bytes from this one on, as an element of another type.
    Bytes(Byte, DType),
    /// So many bits of an element from `start` on, less `zero`, as a real.
    Field {
        of: Id,
        dtype: DType,
        start: u32,
        bits: u32,
        zero: i64,
    },
    Labelled(Id, usize),
    /// Put in a cell that drops its tag along the axis.
    Total(Id, Axis, usize),
    /// That of the lane whose number is this one's xor the mask.
    Shuffled(Id, u32),
    /// One matrix instruction's products for the upper or lower eight rows, added to `before`.
    Product {
        before: Id,
        product: usize,
        half: usize,
    },
    /// A register that a loop changes, at the start of an iteration and after the last.
    Entry(usize),
    Exit(usize),
}

/// Gives equal things one number.
pub(super) struct Table<T> {
    all: Vec<T>,
    numbers: FxHashMap<T, usize>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Table { all: Vec::new(), numbers: FxHashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Table<T> {
    pub fn number(&mut self, item: T) -> usize {
        *self.numbers.entry(item).or_insert_with_key(|item| {
            self.all.push(item.clone());
            self.all.len() - 1
        })
    }
}

impl<T> std::ops::Index<usize> for Table<T> {
    type Output = T;
    fn index(&self, number: usize) -> &T {
        &self.all[number]
    }
}

const ALL_INTEGERS: (i64, i64) = (i64::MIN, i64::MAX);

#[derive(Default)]
pub(super) struct Values {
    table: Table<Value>,
    /// The kind of each, and its bounds if it is an integer.
    facts: Vec<(Kind, (i64, i64))>,
}

impl std::ops::Index<Id> for Values {
    type Output = Value;
    fn index(&self, id: Id) -> &Value {
        &self.table[id.0 as usize]
    }
}

/// The values behind an index's `Data` atoms.
pub(super) fn data_in(index: &Index) -> Vec<Id> {
    let mut all = Vec::new();
    index.walk(&mut |atom| all.extend(if let Atom::Data(TermId(id), _) = atom { Some(Id(*id)) } else { None }));
    all
}

impl Values {
    pub fn add(&mut self, value: Value) -> Id {
        let number = self.table.number(value);
        if number == self.facts.len() {
            self.facts.push(self.infer(&self.table[number]));
        }
        Id(number as u32)
    }

    pub fn unknown(&mut self) -> Id {
        self.add(Value::Unknown(self.facts.len()))
    }

    pub fn real(&mut self, value: f32) -> Id {
        self.add(Value::Const(Scalar::real(value.into())))
    }

    pub fn index(&mut self, index: Index) -> Id {
        self.add(index.as_constant().map_or(Value::Index(index), |value| Value::Const(Scalar::Int(value))))
    }

    pub fn kind(&self, id: Id) -> Kind {
        self.facts[id.0 as usize].0
    }

    pub fn range(&self, id: Id) -> (i64, i64) {
        self.facts[id.0 as usize].1
    }

    fn infer(&self, value: &Value) -> (Kind, (i64, i64)) {
        let of_type = |dtype: &DType| (dtype.kind(), dtype.int_range().unwrap_or(ALL_INTEGERS));
        match value {
            Value::Const(Scalar::Int(value)) => (Kind::Int, (*value, *value)),
            Value::Const(value) => (value.kind(), ALL_INTEGERS),
            Value::Index(index) => (Kind::Int, index.range()),
            Value::Guard(_) => (Kind::Bool, ALL_INTEGERS),
            Value::Read { dtype, .. } | Value::Shared { dtype, .. } | Value::Bytes(_, dtype) => of_type(dtype),
            Value::Named(_, inner) | Value::Halo(inner, ..) | Value::Total(inner, ..) => self.facts[inner.0 as usize],
            Value::Map(Func::Cast(dtype), _) => of_type(dtype),
            Value::Map(func, args) => {
                let (a, b) = (self.range(args[args.len().saturating_sub(2)]), self.range(args[args.len() - 1]));
                let range = match func {
                    Func::Min | Func::Max => (func.on_ints(a.0, b.0), func.on_ints(a.1, b.1)),
                    Func::Select => (a.0.min(b.0), a.1.max(b.1)),
                    Func::And if b.0 >= 0 => (0, b.1),
                    _ => ALL_INTEGERS,
                };
                (func.result(self.kind(args[args.len() - 1])), range)
            }
            _ => (Kind::Real, ALL_INTEGERS),
        }
    }

    /// An integer as an index, if it has bounds.
    pub fn as_index(&self, id: Id) -> Option<Index> {
        let (low, high) = self.range(id);
        match &self[id] {
            Value::Index(index) => Some(index.clone()),
            _ if low <= -LARGEST || high >= LARGEST => None,
            Value::Const(_) => Some(low.into()),
            // An atom of one value would vanish.
            _ => Some(Index::from(Atom::Data(TermId(id.0), (high - low + 1).max(2) as u64)) + low),
        }
    }

    pub fn as_constant(&self, id: Id) -> Option<Scalar> {
        if let Value::Const(value) = self[id] { Some(value) } else { None }
    }

    pub fn is_real(&self, id: Id, number: f32) -> bool {
        self.as_constant(id) == Some(Scalar::real(number.into()))
    }

    /// The operands, if the value is a call of this function.
    pub fn call<const N: usize>(&self, id: Id, func: Func) -> Option<[Id; N]> {
        match &self[id] {
            Value::Map(own, args) if *own == func => args[..].try_into().ok(),
            _ => None,
        }
    }

    /// The condition and the two arms of a choice that no data has a say in.
    pub fn guarded(&self, id: Id) -> Option<(&Condition, [Id; 2])> {
        let [condition, then, otherwise] = self.call(id, Func::Select)?;
        Some((self.as_guard(condition)?, [then, otherwise]))
    }

    /// A condition that no data has a say in.
    pub fn as_guard(&self, id: Id) -> Option<&Condition> {
        let Value::Guard(condition) = &self[id] else { return None };
        condition.indices().into_iter().all(|index| data_in(index).is_empty()).then_some(condition)
    }

    /// The operands of nested calls of `And`, but for those that are true.
    pub fn conjuncts(&self, id: Id) -> Vec<Id> {
        match self.call(id, Func::And) {
            Some([a, b]) => [self.conjuncts(a), self.conjuncts(b)].concat(),
            None => Vec::from_iter((self.as_constant(id) != Some(Scalar::Bool(true))).then_some(id)),
        }
    }

    pub fn map(&mut self, func: Func, args: &[Id]) -> Id {
        let strict = if func == Func::Select { &args[..1] } else { args };
        match (func, args) {
            _ if let Some(&id) = strict.iter().find(|&&id| self[id] == Value::Unreached) => id,
            (Func::Select, &[_, a, b]) if a == b => a,
            (Func::Select, _) if let Some(Scalar::Bool(holds)) = self.as_constant(args[0]) => {
                args[2 - usize::from(holds)]
            }
            (Func::Select, _) if let Some(exact) = approximate::recognise(self, args) => exact,
            (Func::Add, &[far, one])
                if self.is_real(one, 1.0)
                    && let Some(exact) = approximate::recognise_far(self, far) =>
            {
                self.add(Value::Map(func, vec![exact, one]))
            }
            (Func::And, _) if let Some(both) = args.iter().map(|&arg| self.as_guard(arg).cloned()).collect() => {
                self.add(Value::Guard(Condition::All(both)))
            }
            _ => self.add(Value::Map(func, args.to_vec())),
        }
    }

    /// The instructions stand for the functions that they approximate.
    pub fn approx(&mut self, unit: Approx, operand: Id) -> Id {
        match (unit, self.call(operand, Func::Mul)) {
            _ if self[operand] == Value::Unreached => operand,
            (Approx::Recip, _) => self.map(Func::Recip, &[operand]),
            (Approx::Rsqrt, _) => self.map(Func::Rsqrt, &[operand]),
            (Approx::Exp2, Some([x, factor])) if self.is_real(factor, std::f32::consts::LOG2_E) => {
                self.map(Func::Exp, &[x])
            }
            _ => self.add(Value::Approx(unit, operand)),
        }
    }

    /// The start of an expression, for a message.
    pub fn show(&self, id: Id, depth: u32) -> String {
        match &self[id] {
            Value::Const(value) => value.to_string(),
            Value::Map(func, _) if depth == 0 => format!("{func}(..)"),
            Value::Map(func, args) => {
                format!("{func}({})", Vec::from_iter(args.iter().map(|&arg| self.show(arg, depth - 1))).join(", "))
            }
            Value::Labelled(inner, _) | Value::Halo(inner, ..) | Value::Total(inner, ..) => self.show(*inner, depth),
            Value::Named(name, _) => format!("an index {}", name.formula),
            Value::Index(_) | Value::Guard(_) => "an index".into(),
            Value::Read { name, .. } => format!("an element at {}", name.formula),
            Value::Shared { .. } => "an element of shared memory".into(),
            Value::Word(_) | Value::Bytes(..) | Value::Field { .. } => "some bits".into(),
            Value::Approx(unit, _) => format!("{unit:?}(..)").to_lowercase(),
            Value::Shuffled(..) => "another lane's value".into(),
            Value::Product { .. } => "a sum of products".into(),
            Value::Entry(_) | Value::Exit(_) => "a loop's result".into(),
            Value::Unknown(_) | Value::Unreached => "an unknown value".into(),
        }
    }
}
