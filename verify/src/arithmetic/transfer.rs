//! What loads give, and what stores and copies move.

use super::Checked;
use super::run::{FIRST_SERVED, Runner, Write};
use super::value::{Id, Name, Value};
use crate::flow::{Condition, Place};
use superopt_ir::dtype::DType;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::thread::{Address, Element, Registers, Space, Stmt, Ty};

/// It runs over the elements of one copy, or along one axis of a box.
fn step(number: usize, extent: u32) -> Index {
    Axis { name: FIRST_SERVED - 1 - number as u32, extent: extent.into() }.into()
}

impl<'k> Runner<'k> {
    pub fn transfer(&mut self, stmt: &'k Stmt, note: Option<&'k Element>) -> Checked<'k> {
        let (place, noted) = (self.place(stmt, 0), note.ok_or("an access of global memory has no note"));
        match stmt {
            Stmt::Load { into, from: Address { space: Space::Global(buffer), offset }, bytes } => {
                let ((tensor, dtype), note) = (self.buffers[*buffer as usize], self.fitting(noted?, *buffer)?);
                let (name, first) = (self.name(note)?, self.index(offset)?.floor_div(note.bytes.into()));
                self.fill(into, (dtype, *bytes), |this, number| {
                    let rest = name.rest.clone() + if note.along.is_some() { 0 } else { i64::from(number) };
                    let (name, offset) = (Name { rest, ..name.clone() }, Some(first.clone() + i64::from(number)));
                    this.run.values.add(Value::Read { tensor, dtype, name, offset })
                })?;
            }
            Stmt::Load { into, bytes, .. } => self.receive(place, into, *bytes, note)?,
            Stmt::LoadMatrix { into, count, transposed, .. } => {
                if *transposed && self.arriving_type(place)?.is_some_and(|dtype| dtype.bytes() != 2) {
                    return Err("elements that are not of 16 bits are transposed".into());
                }
                self.receive(place, into, 4 * count, None)?;
            }
            Stmt::Store { to, from, bytes } => {
                let write = self.stored(stmt, note, from, *bytes)?;
                match to.space {
                    Space::Global(buffer) => self.run.results.push((self.buffers[buffer as usize].0, write)),
                    _ => _ = self.run.writes.insert(place, write),
                }
            }
            Stmt::StoreMatrix { from, count, .. } => {
                let write = self.stored(stmt, None, from, 4 * count)?;
                self.run.writes.insert(place, write);
            }
            Stmt::CopyAsync { from: Address { space: Space::Global(buffer), .. }, valid, .. } => {
                let (note, valid) = (self.fitting(noted?, *buffer)?, self.value(valid)?);
                let label = self.label(stmt, note, step(0, 16 / note.bytes))?;
                self.copy(place, *buffer, valid, label)?;
            }
            Stmt::TmaLoad { map, .. } | Stmt::TmaStore { map, .. } => {
                let (buffer, (label, inside)) =
                    (self.kernel.maps[*map as usize].buffer, self.boxed(stmt, noted?, *map)?);
                if matches!(stmt, Stmt::TmaLoad { .. }) {
                    let inside = self.run.values.add(Value::Guard(inside));
                    return self.copy(place, buffer, inside, label);
                }
                self.run.labels[label].path = self.run.paths.len();
                self.run.paths.push([&self.run.paths[self.path][..], &[inside]].concat());
                self.run.noted_reads.insert(place, noted?);
                let (tensor, dtype) = self.buffers[buffer as usize];
                let element = self.shared(place, 0, dtype);
                let elements = vec![self.run.values.add(Value::Labelled(element, label))];
                self.run.results.push((tensor, Write { stmt, note, dtype, elements, cell: 0 }));
            }
            _ => {}
        }
        Ok(())
    }

    fn fitting(&self, note: &'k Element, buffer: u32) -> Checked<'k, &'k Element> {
        let fits = self.buffers[buffer as usize].1.bytes() == u64::from(note.bytes);
        Ok(fits.then_some(note).ok_or("a note's elements are not the tensor's")?)
    }

    /// The label of any element of a box, and the condition on which that lies inside its map.
    fn boxed(&mut self, stmt: &'k Stmt, note: &'k Element, map: u32) -> Checked<'k, (usize, Condition)> {
        let map = &self.kernel.maps[map as usize];
        let label = self.label(stmt, self.fitting(note, map.buffer)?, 0.into())?;
        let at = &mut self.run.labels[label].at;
        for (number, ((_, at), &extent)) in at.iter_mut().zip(&map.box_extents).enumerate() {
            *at = at.clone() + step(number, extent);
        }
        let placed =
            &mut |atom: &Atom| at.iter().find(|(axis, _)| *atom == Atom::Axis(*axis)).map(|(_, at)| at.clone());
        let inside = |(own, &extent): (&Index, &u64)| Condition::between(&own.substitute(placed), 0, extent as i64 - 1);
        Ok((label, Condition::All(note.view.iter().zip(&map.extents).map(inside).collect())))
    }

    fn copy(&mut self, place: Place, buffer: u32, valid: Id, label: usize) -> Checked<'k> {
        let ((tensor, dtype), note) = (self.buffers[buffer as usize], self.run.labels[label].note);
        let (name, values) = (self.name(note)?, &mut self.run.values);
        let read = values.add(Value::Read { tensor, dtype, name, offset: None });
        let zero = values.add(Value::Const(Scalar::Int(0).cast(dtype)));
        let value = values.add(Value::Map(Func::Select, vec![valid, read, zero]));
        let elements = vec![values.add(Value::Labelled(value, label))];
        self.run
            .writes
            .insert(place, Write { stmt: self.run.labels[label].stmt, note: Some(note), dtype, elements, cell: 0 });
        Ok(())
    }

    /// The type of what a read of shared memory sees, unless it never runs.
    fn arriving_type(&self, place: Place) -> Checked<'k, Option<DType>> {
        let mut types = self.arrivals.writers(place).iter().map(|(write, stmt)| match stmt {
            Stmt::TmaLoad { map, .. } => Some(self.buffers[self.kernel.maps[*map as usize].buffer as usize].1),
            Stmt::CopyAsync { from: Address { space: Space::Global(buffer), .. }, .. } => {
                Some(self.buffers[*buffer as usize].1)
            }
            _ => self.run.writes.get(write).map(|own| own.dtype),
        });
        let Some(first) = types.next() else { return Ok(None) };
        Ok(Some(first.filter(|_| types.all(|own| own == first)).ok_or("a read of shared memory sees several types")?))
    }

    pub fn shared(&mut self, place: Place, byte: u32, dtype: DType) -> Id {
        match self.arriving_type(place) {
            Ok(None) => self.run.values.add(Value::Unreached),
            Ok(Some(own)) if own == dtype => self.run.values.add(Value::Shared { place, byte, dtype }),
            _ => self.run.values.unknown(),
        }
    }

    fn receive(&mut self, place: Place, into: &Registers, bytes: u32, note: Option<&'k Element>) -> Checked<'k> {
        self.run.noted_reads.extend(note.map(|note| (place, note)));
        let Some(dtype) = self.arriving_type(place)? else {
            let register_bytes = if self.kernel.var(into.array).ty == Ty::I64 { 8 } else { 4 };
            let unreached = self.run.values.add(Value::Unreached);
            self.registers(into, bytes.div_ceil(register_bytes))?.for_each(|cell| self.write(cell, unreached));
            return Ok(());
        };
        self.fill(into, (dtype, bytes), |this, number| {
            this.run.values.add(Value::Shared { place, byte: number * dtype.bytes() as u32, dtype })
        })
    }

    /// Puts so many bytes of elements in registers.
    fn fill(
        &mut self,
        into: &Registers,
        (dtype, bytes): (DType, u32),
        mut element: impl FnMut(&mut Self, u32) -> Id,
    ) -> Checked<'k> {
        let (size, ty) = (dtype.bytes() as u32, self.kernel.var(into.array).ty);
        let is_whole = matches!(dtype, DType::F32 | DType::I64);
        if bytes < size || ty != if is_whole { Ty::of(dtype.kind()) } else { Ty::Word } {
            return Err("a load's registers do not suit its elements".into());
        }
        let elements = Vec::from_iter((0..bytes / size).map(|number| element(self, number)));
        for (cell, own) in
            self.registers(into, bytes.div_ceil(size.max(4)))?.zip(elements.chunks((4 / size).max(1) as usize))
        {
            let value = if is_whole { own[0] } else { self.run.values.word(dtype, own) };
            self.write(cell, value);
        }
        Ok(())
    }

    fn stored(
        &mut self,
        stmt: &'k Stmt,
        note: Option<&'k Element>,
        from: &Registers,
        bytes: u32,
    ) -> Checked<'k, Write<'k>> {
        let ty = self.kernel.var(from.array).ty;
        let cells = self.registers(from, bytes.div_ceil(if ty == Ty::I64 { 8 } else { 4 }))?;
        let (cell, mut elements) = (cells.start, Vec::from_iter(cells.map(|cell| self.cells[cell].value)));
        let dtype = match ty {
            Ty::F32 => DType::F32,
            Ty::I64 => DType::I64,
            Ty::Word => self.run.values.bytes(elements[0])[0].dtype,
            _ => return Err("a store's registers are not modelled".into()),
        };
        if ty == Ty::Word {
            elements = self.elements(dtype, &elements);
        }
        elements.truncate((u64::from(bytes) / dtype.bytes()) as usize);
        if elements.is_empty() || note.is_some_and(|note| dtype.bytes() != u64::from(note.bytes)) {
            return Err("a store does not move whole elements".into());
        }
        for (number, element) in (0i64..).zip(&mut elements) {
            *element = note.map_or(Ok(*element), |note| self.labelled(*element, stmt, note, number.into()))?;
        }
        Ok(Write { stmt, note, dtype, elements, cell })
    }
}
