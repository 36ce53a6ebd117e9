//! Expressions, as operations of two operands.

use super::{BLOCK, Compute, Op, Resolver, Slot, THREAD, Value, WARP};
use crate::arithmetic::{Guard, Operation};
use superopt_ir::dtype::DType;
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Expr, Field, Ty};

pub(super) fn range_guard(ty: Ty) -> Guard {
    if ty == Ty::I32 { Guard::ResultFitsI32 } else { Guard::None }
}

fn spelled_field(Field { shift, bits, zero }: Field, word: &Expr, part: &Expr) -> Expr {
    let byte = Expr::Unpack { dtype: DType::U8, ty: Ty::I64, word: word.clone().into(), part: part.clone().into() };
    let steps = [(Func::Shr, shift), (Func::And, (1 << bits) - 1), (Func::Sub, zero)];
    let number = steps.into_iter().fold(byte, |done, (func, by)| Expr::Apply(func, vec![done, Expr::I64(by.into())]));
    Expr::Apply(Func::Cast(DType::F32), vec![number])
}

fn spelled_pairs(dtype: DType, words: &[Expr]) -> Expr {
    let half = |part: i32| {
        let unpacked =
            |word: &Expr| Expr::Unpack { dtype, ty: Ty::F32, word: word.clone().into(), part: Expr::I32(part).into() };
        let product = Expr::Apply(Func::Mul, words[..2].iter().map(unpacked).collect());
        Expr::Apply(Func::Add, vec![product, unpacked(&words[2])])
    };
    Expr::Pack(dtype, vec![half(0), half(1)])
}

impl Resolver<'_> {
    pub(super) fn operand(&mut self, expr: &Expr) -> Slot {
        let value = self.value(expr);
        self.slot(value)
    }

    /// A new variable's value: in `slot`, unless it is known and may fold.
    pub(super) fn initialise(&mut self, slot: Slot, expr: &Expr, may_fold: bool) -> Value {
        let (start, live) = (self.code.ops.len(), self.live);
        let value = self.value(expr);
        self.live = live;
        if may_fold && matches!(value, Value::Known(_)) {
            return value;
        }
        self.deliver(start, slot, value, false);
        Value::In(slot)
    }

    /// Changes a register in the active lanes.
    pub(super) fn assign(&mut self, slot: Slot, expr: &Expr) {
        let (start, live) = (self.code.ops.len(), self.live);
        let value = self.value(expr);
        self.live = live;
        self.deliver(start, slot, value, true);
    }

    /// Puts in `slot` a value computed by the operations from `start` on.
    fn deliver(&mut self, start: usize, slot: Slot, value: Value, merges: bool) {
        match self.code.ops[start..].last_mut() {
            Some(Op::Compute(last)) if value == Value::In(last.into) => (last.into, last.merges) = (slot, merges),
            _ => self.copy(slot, value, merges),
        }
    }

    pub(super) fn copy(&mut self, into: Slot, value: Value, merges: bool) {
        let operands = [self.slot(value); 2];
        self.emit(Op::Compute(Compute { operation: Operation::Copy, guard: Guard::None, operands, into, merges }));
    }

    pub(super) fn compute(&mut self, operation: Operation, guard: Guard, a: Value, b: Value) -> Value {
        if let (Value::Known(a), Value::Known(b)) = (a, b) {
            let result = operation.on_one(a, b);
            if guard.holds(a, b, result) {
                return Value::Known(result);
            }
        }
        let (operands, into) = ([self.slot(a), self.slot(b)], self.scalar());
        self.emit(Op::Compute(Compute { operation, guard, operands, into, merges: false }));
        Value::In(into)
    }

    fn unary(&mut self, operation: Operation, guard: Guard, operand: &Expr) -> Value {
        let operand = self.value(operand);
        self.compute(operation, guard, operand, operand)
    }

    fn binary(&mut self, operation: Operation, guard: Guard, a: &Expr, b: &Expr) -> Value {
        let (a, b) = (self.value(a), self.value(b));
        self.compute(operation, guard, a, b)
    }

    pub(super) fn value(&mut self, expr: &Expr) -> Value {
        match expr {
            Expr::Bool(value) => Value::Known((*value).into()),
            Expr::I32(value) => Value::Known(*value as u64),
            Expr::I64(value) => Value::Known(*value as u64),
            Expr::F32(bits) | Expr::Word(bits) => Value::Known((*bits).into()),
            Expr::Thread => Value::In(THREAD),
            Expr::Block => Value::In(BLOCK),
            Expr::Warp => Value::In(WARP),
            Expr::Dim(dim) => Value::Known(self.dims[*dim as usize]),
            Expr::Var(var) => self.binding(*var),
            Expr::Element(array, index) => Value::In(self.elements(*array, index, 1)),
            Expr::Apply(func, operands) => self.apply(*func, operands),
            Expr::Approx(approx, operand) => self.unary(Operation::Approx(*approx), Guard::None, operand),
            Expr::Quotient(value, divisor) | Expr::Remainder(value, divisor) => {
                let (func, operand) = match (expr, divisor.count_ones()) {
                    (Expr::Quotient(..), 1) => (Func::Shr, divisor.ilog2().into()),
                    (Expr::Quotient(..), _) => (Func::FloorDiv, *divisor),
                    (_, 1) => (Func::And, divisor - 1),
                    _ => (Func::Mod, *divisor),
                };
                self.binary(Operation::Int(func), Guard::FirstNotNegative, value, &Expr::I64(operand))
            }
            Expr::Xor(a, b) => self.binary(Operation::Xor, Guard::None, a, b),
            Expr::Resize(Ty::I32, value) => self.unary(Operation::Copy, Guard::ResultFitsI32, value),
            Expr::Resize(_, value) | Expr::Noted(value, _) => self.value(value),
            Expr::Unpack { dtype, ty, word, part } => {
                self.binary(Operation::Unpack(*dtype, *ty), Guard::SecondBelow(4 / dtype.bytes()), word, part)
            }
            Expr::Field { field, word, part } => self.value(&spelled_field(*field, word, part)),
            Expr::FusedPairs(dtype, words) => self.value(&spelled_pairs(*dtype, words)),
            Expr::Pack(dtype, values) => {
                let mut word = None;
                for (value, part) in values.iter().zip(0..) {
                    let placed = self.binary(Operation::Place(*dtype), Guard::None, value, &Expr::I32(part));
                    word = Some(word.map_or(placed, |word| self.compute(Operation::Xor, Guard::None, word, placed)));
                }
                word.unwrap_or(Value::Known(0))
            }
        }
    }

    fn apply(&mut self, func: Func, operands: &[Expr]) -> Value {
        let (a, b) = (&operands[0], &operands[operands.len() - 1]);
        let (operation, guard) = match (func, self.code.kernel.type_of(b)) {
            (Func::Select, _) => return self.select(a, &operands[1], b),
            (Func::And | Func::Mul | Func::Min, Ty::Bool) => return self.select(a, b, &Expr::Bool(false)),
            (Func::Or | Func::Max, Ty::Bool) => return self.select(a, &Expr::Bool(true), b),
            (Func::Not, Ty::Bool) => return self.binary(Operation::Xor, Guard::None, a, &Expr::Bool(true)),
            (Func::Not, Ty::Word) => return self.binary(Operation::Xor, Guard::None, a, &Expr::Word(u32::MAX)),
            (Func::Fit(_), _) => return self.value(a),
            (Func::Add | Func::Sub, Ty::Bool) => (Operation::Xor, Guard::None),
            (Func::Cast(dtype), from) => (Operation::Cast(from, dtype), Guard::None),
            (Func::Bits(dtype), _) => (Operation::Bits(dtype), Guard::None),
            (Func::FromBits(dtype), _) => (Operation::FromBits(dtype), Guard::None),
            (_, Ty::F32) => (Operation::Real(func), Guard::None),
            (_, ty) => (Operation::Int(func), range_guard(ty)),
        };
        if operands.len() == 1 { self.unary(operation, guard, a) } else { self.binary(operation, guard, a, b) }
    }

    /// Each lane evaluates only the operand that it chooses.
    fn select(&mut self, condition: &Expr, then: &Expr, otherwise: &Expr) -> Value {
        match self.value(condition) {
            Value::Known(holds) => self.value(if holds != 0 { then } else { otherwise }),
            Value::In(condition) => {
                let result = self.scalar();
                self.branch(condition, |resolver, taken| resolver.assign(result, if taken { then } else { otherwise }));
                Value::In(result)
            }
        }
    }
}
