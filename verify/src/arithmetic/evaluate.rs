//! The value of a thread program's expression.

use super::Checked;
use super::run::{Binding, Known, Runner};
use super::value::{Byte, Id, Value, data_in};
use crate::flow::{Condition, affine, is_element, thread_axis};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::Index;
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::thread::{Expr, Taken, Ty};

/// What other proofs have shown of an expression.
#[derive(Clone, Copy)]
struct Shown {
    /// The tags follow its notes.
    notes: bool,
    /// No index in it overflows, or it is in a note and never runs.
    bounds: bool,
}

const BOUNDED: Shown = Shown { notes: false, bounds: true };

fn is_narrow((low, high): (i64, i64)) -> bool {
    i32::try_from(low).is_ok() && i32::try_from(high).is_ok()
}

impl<'k> Runner<'k> {
    /// That of a `Let`, an `Assign`, a `Set` or a shuffle.
    pub fn assigned_value(&mut self, expr: &Expr) -> Checked<'k, Known> {
        self.evaluate(expr, Shown { notes: true, bounds: false })
    }

    pub fn assigned_id(&mut self, expr: &Expr) -> Checked<'k, Id> {
        self.assigned_value(expr).map(|known| self.id(known))
    }

    pub fn value(&mut self, expr: &Expr) -> Checked<'k, Id> {
        self.evaluate(expr, Shown { notes: false, bounds: false }).map(|known| self.id(known))
    }

    /// An address, a loop's end, or a part of a note.
    pub fn index(&mut self, expr: &Expr) -> Checked<'k, Index> {
        let known = self.evaluate(expr, BOUNDED)?;
        Ok(self.as_index(&known).ok_or("an index has no bounds")?)
    }

    pub fn constant(&mut self, expr: &Expr) -> Checked<'k, i64> {
        Ok(self.index(expr)?.as_constant().ok_or("a register's number is not constant")?)
    }

    /// A truth value, if it is one of indices.
    pub fn condition(&mut self, expr: &Expr) -> Checked<'k, Option<Condition>> {
        let value = self.value(expr)?;
        Ok(match &self.run.values[value] {
            Value::Guard(condition) => Some(condition.clone()),
            Value::Const(holds) => Some(Condition::AtLeastZero((holds.to_i64() - 1).into())),
            _ => None,
        })
    }

    pub fn id(&mut self, known: Known) -> Id {
        match known {
            Known::Index(index) => self.run.values.index(index),
            Known::Value(id) => id,
        }
    }

    pub fn as_index(&self, known: &Known) -> Option<Index> {
        match known {
            Known::Index(index) => Some(index.clone()),
            Known::Value(id) => self.run.values.as_index(*id),
        }
    }

    fn evaluate(&mut self, expr: &Expr, shown: Shown) -> Checked<'k, Known> {
        let value = match expr {
            Expr::I32(value) => return Ok(Known::Index(i64::from(*value).into())),
            Expr::Block => return Ok(Known::Index(self.block.clone())),
            Expr::Thread => return Ok(Known::Index(thread_axis(self.kernel).into())),
            Expr::Warp => return Ok(Known::Index(Index::from(thread_axis(self.kernel)).floor_div(32))),
            Expr::Var(var) => {
                return Ok(match &self.bindings[var.0 as usize] {
                    Binding::Scalar(known) => known.clone(),
                    Binding::Cells(cell) => Known::Value(self.cells[*cell].value),
                });
            }
            Expr::Element(array, index) => {
                let cell = self.cell(*array, index, 1)?.start;
                return Ok(Known::Value(self.cells[cell].value));
            }
            Expr::Noted(value, notes) if shown.notes => return self.noted(value, notes).map(Known::Value),
            Expr::Noted(value, _) => return self.evaluate(value, shown),
            Expr::Bool(holds) => Scalar::Bool(*holds),
            Expr::I64(value) => Scalar::Int(*value),
            Expr::Word(bits) => Scalar::Int((*bits as i32).into()),
            Expr::F32(bits) => Scalar::real(f32::from_bits(*bits).into()),
            _ => {
                let operands = expr.operands().map(|own| self.evaluate(own, shown)).collect::<Checked<Vec<_>>>()?;
                if let Some(known) = self.of_indices(expr, &operands, shown) {
                    return Ok(known);
                }
                let operands = Vec::from_iter(operands.into_iter().map(|known| self.id(known)));
                return Ok(Known::Value(self.operation(expr, &operands)));
            }
        };
        Ok(Known::Value(self.run.values.add(Value::Const(value))))
    }

    /// Arithmetic in 64 bits is a term's own, unless it is on indices and constants alone.
    fn of_indices(&mut self, expr: &Expr, operands: &[Known], shown: Shown) -> Option<Known> {
        let is_plain = |known: &Known| !matches!(known, Known::Value(id) if self.run.values.as_constant(*id).is_none());
        let is_index = |known: &Known| matches!(known, Known::Index(_));
        let is_ours = match operands.iter().all(is_plain) {
            true => shown.bounds || operands.iter().any(is_index),
            false => self.kernel.type_of(expr.operands().last()?) == Ty::I32 && !matches!(expr, Expr::Resize(..)),
        };
        let indices =
            operands.iter().map(|known| self.as_index(known).filter(|_| is_ours)).collect::<Option<Vec<_>>>()?;
        let condition = match (expr, &indices[..]) {
            (Expr::Apply(Func::Le, _), [a, b]) => Condition::at_most(a, b),
            (Expr::Apply(Func::Lt, _), [a, b]) => Condition::at_most(b, a).not(),
            _ => {
                let index = affine(expr, &indices)?;
                // The bounds proof has seen all arithmetic on the block, the thread and counters.
                let is_defined = shown.bounds
                    || (operands.iter().all(is_plain) && data_in(&index).is_empty())
                    || ((is_narrow(index.range()) || self.kernel.type_of(expr) == Ty::I64)
                        && (!matches!(expr, Expr::Quotient(..) | Expr::Remainder(..)) || indices[0].range().0 >= 0));
                return is_defined.then_some(Known::Index(index));
            }
        };
        Some(Known::Value(self.run.values.add(Value::Guard(condition))))
    }

    fn operation(&mut self, expr: &Expr, operands: &[Id]) -> Id {
        let values = &mut self.run.values;
        let part = operands.last().and_then(|&part| u32::try_from(values.as_constant(part)?.to_i64()).ok());
        match (expr, operands, part.filter(|&part| part < 4)) {
            // In 32 bits these may overflow, which terms never do.
            (Expr::Apply(Func::Add | Func::Sub | Func::Mul | Func::Neg, _), ..)
                if self.kernel.type_of(expr) == Ty::I32 =>
            {
                values.unknown()
            }
            (Expr::Apply(Func::Cast(DType::I64), own), &[value], _) if self.kernel.type_of(&own[0]) == Ty::I32 => value,
            (Expr::Apply(func, _), ..) => values.map(*func, operands),
            (Expr::Approx(unit, _), &[value], _) => values.approx(*unit, value),
            (Expr::Resize(ty, _), &[value], _) if *ty == Ty::I64 || is_narrow(values.range(value)) => value,
            (Expr::Resize(..), ..) => values.map(Func::Cast(DType::I32), operands),
            (Expr::Pack(dtype, _), ..) => {
                let elements = Vec::from_iter(operands.iter().map(|&value| values.rounded(*dtype, value)));
                values.word(*dtype, &elements)
            }
            (Expr::FusedPairs(dtype, _), &[a, b, c], _) => values.fused_pairs(*dtype, [a, b, c]),
            (Expr::Unpack { dtype, ty, .. }, &[word, _], Some(part)) => {
                let element = values.element(word, *dtype, part * dtype.bytes() as u32);
                let converts = *ty == Ty::F32 && dtype.kind() == Kind::Int;
                if converts { values.map(Func::Cast(DType::F32), &[element]) } else { element }
            }
            (Expr::Field { field, .. }, &[word, _], Some(part)) => match values.bytes(word)[part as usize] {
                Byte { of, .. } if values[of] == Value::Unreached => of,
                Byte { of, dtype, number } => {
                    let (start, zero) = (8 * number + field.shift, field.zero.into());
                    values.add(Value::Field { of, dtype, start, bits: field.bits, zero })
                }
            },
            _ => values.unknown(),
        }
    }

    fn noted(&mut self, value: &Expr, notes: &[Taken]) -> Checked<'k, Id> {
        let names = notes.iter().map(|own| Ok((self.name(&own.element)?, self.index(&own.offset)?)));
        let names = names.collect::<Checked<Vec<_>>>()?;
        let (name, offset) = names.first().cloned().ok_or("a value has an empty list of notes")?;
        if !is_element(value) {
            let exact = self.evaluate(value, BOUNDED).map(|known| self.id(known))?;
            return Ok(self.run.values.add(Value::Named(name, exact)));
        }
        // The note goes on the element as it was loaded, below any conversion.
        let mut operands = match value {
            Expr::Element(..) => vec![self.value(value)?],
            _ => value.operands().map(|own| self.value(own)).collect::<Checked<Vec<_>>>()?,
        };
        let ty = self.kernel.type_of(value);
        if matches!(value, Expr::Element(..)) && ty != Ty::Word {
            return Ok(self.run.values.add(Value::Halo(operands[0], name, offset)));
        }
        operands[0] = self.run.values.each_element(operands[0], |values, byte, start| {
            match names.get(if ty == Ty::Word { start / notes[0].element.bytes } else { 0 } as usize) {
                Some((name, offset)) => values.add(Value::Halo(byte.of, name.clone(), offset.clone())),
                None => byte.of,
            }
        });
        Ok(if ty == Ty::Word { operands[0] } else { self.operation(value, &operands) })
    }
}
