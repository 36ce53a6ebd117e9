//! Every global access is aligned, inside its buffer and at the element that its note names, in every block and thread.

use super::affine::{axes, scaled};
use super::moves::{assigned_value, is_element};
use super::obligation::{Condition, discharge};
use super::symbolic::{ANYTHING, Filling, Symbolic, Value};
use super::verdict::{Checked, refuted, unknown};
use crate::deadline::Deadline;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::thread::{Address, Element, Expr, Kernel, Space, Stmt, Taken, TensorMap, Ty, VarId};
use superopt_ir::thread_walk::{noted, statements};
use superopt_ir::tile::Dimension;

struct Bounds<'k, 's> {
    known: Symbolic<'k>,
    sizes: &'s [u64],
    /// For each variable, how many statements change it.
    changes: Vec<u32>,
    /// The variables in the order of their declarations so far.
    declared: Vec<VarId>,
}

/// Whether an expression reads no register of an array.
fn is_of_indices(expr: &Expr) -> bool {
    !matches!(expr, Expr::Element(..)) && expr.operands().all(is_of_indices)
}

pub(super) fn check<'k>(
    kernel: &'k Kernel,
    sizes: &[u64],
    deadline: Deadline,
    asked: &mut Vec<crate::Obligation>,
) -> Checked<'k> {
    for map in &kernel.maps {
        let last = map
            .extents
            .iter()
            .zip(&map.stride_bytes)
            .map(|(extent, stride)| u128::from(extent - 1) * u128::from(*stride));
        let end = last.sum::<u128>() + u128::from(map.offset_bytes) + u128::from(map.element_bytes);
        let (name, size) = (&kernel.buffers[map.buffer as usize].name, sizes[map.buffer as usize]);
        if end > size.into() {
            return refuted(None, format!("a tensor map reaches byte {end} of `{name}`, which has {size}"));
        }
    }
    let mut changes = vec![0; kernel.vars.len()];
    for stmt in statements(&kernel.body) {
        match stmt {
            Stmt::Assign(var, _) | Stmt::Declare(var, Some(_)) => changes[var.0 as usize] += 1,
            Stmt::Set(into, _) | Stmt::Load { into, .. } => changes[into.array.0 as usize] += 1,
            _ => {}
        }
    }
    let mut bounds = Bounds { known: Symbolic::new(kernel), sizes, changes, declared: Vec::new() };
    let visited = bounds.body(&kernel.body);
    discharge(&bounds.known.obligations, &bounds.known.symbols, bounds.known.block_and_thread, deadline, asked)
        .and(visited)
}

impl<'k> Bounds<'k, '_> {
    fn body(&mut self, body: &'k [Stmt]) -> Checked<'k> {
        noted(body).try_for_each(|(stmt, note)| self.stmt(stmt, note))
    }

    /// Runs `check` where `fact` holds.
    fn given(&mut self, fact: Condition, check: impl FnOnce(&mut Self) -> Checked<'k>) -> Checked<'k> {
        self.known.facts.push(fact);
        let outcome = check(self);
        self.known.facts.pop();
        outcome
    }

    fn stmt(&mut self, stmt: &'k Stmt, note: Option<&Element>) -> Checked<'k> {
        let kernel = self.known.kernel;
        assigned_value(stmt).map_or(Ok(()), |value| self.uses(stmt, value))?;
        let declared = if let Stmt::Declare(_, value) = stmt { value.as_ref() } else { None };
        assigned_value(stmt).or(declared).into_iter().for_each(|value| self.indices_in(stmt, value, false));
        if let Stmt::Let(var, _) | Stmt::Declare(var, _) | Stmt::ShuffleXor { into: var, .. } | Stmt::For { var, .. } =
            stmt
        {
            self.declared.push(*var);
            self.known.fillings.remove(var);
        }
        let changes = |var: &VarId| self.changes[var.0 as usize];
        match stmt {
            Stmt::Let(var, value) if changes(var) == 0 => {
                self.known.values[var.0 as usize] = self.known.value(stmt, value)
            }
            Stmt::Let(var, _) | Stmt::Declare(var, _) | Stmt::ShuffleXor { into: var, .. } => {
                self.known.values[var.0 as usize] = ANYTHING;
            }
            Stmt::Set(into, value) if changes(&into.array) == 1 && kernel.var(into.array).ty == Ty::I64 => {
                let (low, high) = self.known.value(stmt, value).range();
                self.known.values[into.array.0 as usize] = Value::Within(low, high);
                if is_of_indices(value) {
                    let later =
                        Vec::from_iter(self.declared.iter().rev().copied().take_while(|&var| var != into.array));
                    let filling = Filling { slot: &into.index, value, values: self.known.values.clone(), later };
                    self.known.fillings.insert(into.array, filling);
                }
            }
            Stmt::For { var, from, to, step, body, .. } => return self.repeat(stmt, *var, [from, to], *step, body),
            Stmt::If { condition, then, otherwise } => {
                let condition = self.known.value(stmt, condition).truth();
                self.given(condition.clone(), |this| this.body(then))?;
                return self.given(condition.not(), |this| this.body(otherwise));
            }
            Stmt::Load { from, bytes, .. } => return self.access(stmt, from, *bytes, note),
            Stmt::Store { to, bytes, .. } => return self.access(stmt, to, *bytes, note),
            Stmt::CopyAsync { from, valid, .. } => {
                let valid = self.known.value(stmt, valid).truth();
                return self.given(valid, |this| this.access(stmt, from, 16, note));
            }
            Stmt::TmaLoad { map, coordinates, .. } | Stmt::TmaStore { map, coordinates, .. } => {
                return self.copy_box(stmt, &kernel.maps[*map as usize], coordinates, note);
            }
            _ => {}
        }
        Ok(())
    }

    fn repeat(&mut self, stmt: &'k Stmt, var: VarId, ends: [&Expr; 2], step: u32, body: &'k [Stmt]) -> Checked<'k> {
        let [from, to] = ends.map(|end| self.known.value(stmt, end));
        let range = (from.range().0, to.range().1.saturating_sub(1));
        if range.0 > range.1 {
            return Ok(());
        }
        let described = self.known.kernel.var(var);
        let counter = self.known.symbol(range, Some(&described.name), |_| Condition::TRUE);
        self.known.values[var.0 as usize] = counter.clone();
        let (Some(counter), Some(from), Some(to)) = (counter.exact(), from.exact(), to.exact()) else {
            return self.given(Condition::Open, |this| this.body(body));
        };
        let done = counter.clone() - from;
        let in_step = Condition::equal(&done.modulo(step.into()), &0.into());
        let fact = Condition::All(vec![Condition::AtLeastZero(done), Condition::at_most(&to, &counter).not(), in_step]);
        self.given(fact, |this| {
            // Tags take counters to be natural numbers.
            this.known.require(stmt, Condition::AtLeastZero(counter.clone()), ("a counter", &counter), &|| {
                "is negative".into()
            });
            if described.ty == Ty::I32 {
                this.known.require_narrow(stmt, &(counter + i64::from(step)));
            }
            this.body(body)
        })
    }

    fn index(&mut self, stmt: &'k Stmt, expr: &Expr) -> Checked<'k, Index> {
        let value = self.known.value(stmt, expr).exact();
        value
            .map_or_else(|| unknown(stmt, "an index is not bounded: it depends on data or on an earlier iteration"), Ok)
    }

    /// Reads of a buffer that the kernel writes could race with those writes, which is not modelled.
    fn require_stable(&self, stmt: &'k Stmt, buffer: u32) -> Checked<'k> {
        let parameter = &self.known.kernel.buffers[buffer as usize];
        if parameter.written && !matches!(stmt, Stmt::Store { .. } | Stmt::TmaStore { .. }) {
            return unknown(stmt, format!("the kernel both reads and writes `{}`", parameter.name));
        }
        Ok(())
    }

    fn access(&mut self, stmt: &'k Stmt, address: &Address, bytes: u32, note: Option<&Element>) -> Checked<'k> {
        let Space::Global(buffer) = address.space else {
            return note.iter().flat_map(|note| &note.at).try_for_each(|(_, at)| self.index(stmt, at).map(drop));
        };
        self.require_stable(stmt, buffer)?;
        let (name, size) = (&self.known.kernel.buffers[buffer as usize].name, self.sizes[buffer as usize]);
        let offset = self.index(stmt, &address.offset)?;
        let subject = ("a byte offset", &offset);
        let inside = Condition::between(&offset, 0, size as i64 - i64::from(bytes));
        self.known.require(stmt, inside, subject, &|| format!("puts {bytes} bytes outside the {size} of `{name}`"));
        if !offset.is_multiple_of(bytes.into()) {
            let aligned = Condition::equal(&offset.modulo(bytes.into()), &0.into());
            self.known.require(stmt, aligned, subject, &|| format!("in `{name}` is not a multiple of {bytes}"));
        }
        note.map_or(Ok(()), |note| self.require_meant(stmt, (&offset, bytes), note, &format!("`{name}`")))
    }

    /// No index in a value overflows or divides a negative number, those in the masks of reals included.
    fn indices_in(&mut self, stmt: &'k Stmt, expr: &Expr, is_seen: bool) {
        let is_followed =
            !matches!(expr, Expr::Element(..)) && !matches!(self.known.kernel.type_of(expr), Ty::F32 | Ty::Word);
        if is_followed && !is_seen {
            self.known.value(stmt, expr);
        }
        expr.operands().for_each(|own| self.indices_in(stmt, own, is_followed));
    }

    /// The offset in each note on a value is that of the note's coordinates, and an index or a mask is made of it.
    fn uses(&mut self, stmt: &'k Stmt, expr: &Expr) -> Checked<'k> {
        expr.operands().try_for_each(|own| self.uses(stmt, own))?;
        let Expr::Noted(value, notes) = expr else { return Ok(()) };
        for Taken { offset, element } in notes {
            let offset = self.index(stmt, offset)?;
            let Some(bytes) = scaled(&offset, element.bytes.into()) else {
                return unknown(stmt, "the note does not say which element is meant");
            };
            self.require_meant(stmt, (&bytes, element.bytes), element, "a note")?;
            let holds = Condition::AtLeastZero(offset.clone());
            let same = match self.known.value(stmt, value) {
                _ if is_element(value) => continue,
                Value::Truth(mask) if mask == holds => continue,
                Value::Truth(mask) => Condition::All(vec![mask.clone().or(holds.clone().not()), mask.not().or(holds)]),
                other => other.exact().map_or(Condition::Open, |index| Condition::equal(&index, &offset)),
            };
            let complaint = || format!("is not what the code takes for {}", element.offset);
            self.known.require(stmt, same, ("an index", &offset), &complaint);
        }
        Ok(())
    }

    /// So many bytes from this offset on are the elements that the note names, at every coordinate that they serve.
    fn require_meant(
        &mut self,
        stmt: &'k Stmt,
        (offset, bytes): (&Index, u32),
        note: &Element,
        place: &str,
    ) -> Checked<'k> {
        let mut at =
            note.at.iter().map(|(axis, at)| Ok((*axis, self.index(stmt, at)?))).collect::<Checked<Vec<_>>>()?;
        for (axis, at) in &mut at {
            for &(_, count, apart) in note.serves.iter().filter(|(own, ..)| own == axis) {
                let number = self.known.symbol((0, count as i64 - 1), None, |_| Condition::TRUE).exact();
                let Some(step) = number.and_then(|number| scaled(&number, apart)) else {
                    return unknown(stmt, "the note does not say which element is meant");
                };
                *at = at.clone() + step;
            }
        }
        let rest = self.index(stmt, &note.rest)?;
        for number in 0..i64::from(if note.along.is_some() { bytes / note.bytes } else { 1 }) {
            let mut is_complete = true;
            let meant = note.offset.substitute(&mut |atom| {
                let found = at.iter().find(|(axis, _)| *atom == Atom::Axis(*axis));
                is_complete &= found.is_some();
                found.map(|(axis, at)| at.clone() + if note.along == Some(*axis) { number } else { 0 })
            });
            let Some(meant) = scaled(&(meant + rest.clone() - number), note.bytes.into()).filter(|_| is_complete)
            else {
                return unknown(stmt, "the note does not say which element is meant");
            };
            let complaint = || format!("in {place} is not that of the element meant, {}", note.offset);
            self.known.require(stmt, Condition::equal(offset, &meant), ("a byte offset", offset), &complaint);
        }
        Ok(())
    }

    /// The hardware keeps a box inside its map.
    fn copy_box(
        &mut self,
        stmt: &'k Stmt,
        map: &TensorMap,
        coordinates: &[Expr],
        note: Option<&Element>,
    ) -> Checked<'k> {
        self.require_stable(stmt, map.buffer)?;
        let corner = coordinates.iter().map(|at| self.index(stmt, at)).collect::<Checked<Vec<Index>>>()?;
        let aligned = Condition::equal(&corner[0].modulo((16 / map.element_bytes).into()), &0.into());
        self.known
            .require(stmt, aligned, ("a box's column", &corner[0]), &|| "is not at a multiple of 16 bytes".into());
        let Some(note) = note else { return Ok(()) };
        if !lays_out(map, note) {
            return refuted(
                stmt,
                format!("the tensor map {map:?} does not lay out the elements meant, {}", note.offset),
            );
        }
        // Any element of the box is as far from its corner along the map's axes as it is along the note's.
        let mut step = |&extent: &u32| self.known.symbol((0, i64::from(extent) - 1), None, |_| Condition::TRUE).exact();
        let steps = Vec::from_iter(map.box_extents.iter().map(|extent| step(extent).unwrap_or_default()));
        let mut at = Vec::new();
        for (position, (axis, meant)) in note.at.iter().enumerate() {
            at.push((Atom::Axis(*axis), self.index(stmt, meant)? + steps.get(position).cloned().unwrap_or_default()));
        }
        for ((coordinate, step), formula) in corner.iter().zip(steps).zip(&note.view) {
            let meant =
                formula.substitute(&mut |atom| at.iter().find(|(own, _)| own == atom).map(|(_, own)| own.clone()));
            let same = Condition::equal(&(coordinate.clone() + step), &meant);
            self.known.require(stmt, same, ("a box's coordinate", coordinate), &|| {
                format!("is not the one meant along {formula}")
            });
        }
        Ok(())
    }
}

/// Whether the note's offset is the map's at the note's coordinates, and the map ends where those of its own axes do.
fn lays_out(map: &TensorMap, note: &Element) -> bool {
    let dimensions = note.view.iter().zip(&map.extents).zip(&map.stride_bytes);
    let mut dimensions =
        dimensions.map(|((own, &extent), &stride)| Dimension { coordinate: own.clone(), extent, stride });
    let mapped = dimensions.clone().fold(Index::from(map.offset_bytes as i64), |sum, own| sum + own.part());
    let is_named = |axis: &Axis| note.at.iter().any(|(own, _)| own == axis);
    (note.bytes, note.view.len()) == (map.element_bytes, map.extents.len())
        && note.serves.is_empty()
        && note.view.iter().flat_map(axes).all(|axis| is_named(&axis))
        && dimensions.all(|own| own.coordinate.as_axis().is_none_or(|axis| axis.extent >= own.extent))
        && scaled(&note.offset, note.bytes.into()) == Some(mapped)
}
