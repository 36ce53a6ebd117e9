//! Runs a thread program on symbols. Unrolled loops are unrolled, other loops run once, and a branch runs both ways.

use super::Checked;
use super::value::{Id, Name, Value, Values, data_in};
use crate::flow::{Arrivals, Condition, Place, block_axis, copy_within};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use superopt_ir::dtype::DType;
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::TensorId;
use superopt_ir::thread::{Element, Expr, Kernel, Note, Registers, Stmt, Ty, VarId, WgmmaLeft};
use superopt_ir::thread_walk::{noted, statements};

/// The block and the thread come before it.
const FIRST_SYMBOL: u32 = 2;
/// Symbols from here on number the coordinates that one label stands for.
pub(super) const FIRST_SERVED: u32 = 1 << 30;

/// The coordinates that a note gives, and where it stands.
#[derive(Clone)]
pub(super) struct Label<'k> {
    pub stmt: &'k Stmt,
    pub note: &'k Element,
    pub at: Vec<(Axis, Index)>,
    pub path: usize,
}

pub(super) struct Loop {
    pub counter: Axis,
    pub from: Index,
    pub to: Index,
    pub step: u32,
    /// The paths around it and in it.
    pub outside: usize,
    pub inside: usize,
}

/// A register that a loop may change.
pub(super) struct Carried {
    /// A position in `Run::loops`.
    pub by: usize,
    pub initial: Id,
    pub next: Id,
    /// If it is a total, the label of all its array.
    pub label: Option<usize>,
}

pub(super) struct Product<'k> {
    pub stmt: &'k Stmt,
    pub dtype: DType,
    /// Along which the tags hold the operands to each other.
    pub axis: Option<Axis>,
    /// A thread's elements of the upper and the lower rows, and of the right operand.
    pub left: [Vec<Id>; 2],
    pub right: Vec<Id>,
    /// For a left operand in shared memory.
    pub label: Option<usize>,
}

/// What a store or a copy moves. Each element has the label of the note, if there is one.
#[derive(Clone)]
pub(super) struct Write<'k> {
    pub stmt: &'k Stmt,
    pub note: Option<&'k Element>,
    pub dtype: DType,
    pub elements: Vec<Id>,
    /// The first of the registers that it stores.
    pub cell: usize,
}

#[derive(Default)]
pub(super) struct Run<'k> {
    pub values: Values,
    pub labels: Vec<Label<'k>>,
    /// What holds at a place in the code.
    pub paths: Vec<Vec<Condition>>,
    /// Each counts the blocks of one piece, from the one with this number on.
    pub blocks: Vec<(Axis, i64)>,
    pub loops: Vec<Loop>,
    pub carried: Vec<Carried>,
    pub products: Vec<Product<'k>>,
    /// The accesses of shared memory.
    pub writes: FxHashMap<Place, Write<'k>>,
    pub noted_reads: FxHashMap<Place, &'k Element>,
    /// The stores to global memory.
    pub results: Vec<(TensorId, Write<'k>)>,
}

#[derive(Clone)]
pub(super) enum Known {
    Index(Index),
    Value(Id),
}

#[derive(Clone)]
pub(super) enum Binding {
    Scalar(Known),
    /// The first of its cells.
    Cells(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub value: Id,
    is_word: bool,
    total: Option<(Axis, Option<usize>)>,
}

pub(super) struct Runner<'k> {
    pub kernel: &'k Kernel,
    /// The tensor behind each buffer, and its type.
    pub buffers: &'k [(TensorId, DType)],
    pub arrivals: &'k Arrivals<'k>,
    pub run: Run<'k>,
    pub bindings: Vec<Binding>,
    pub cells: Vec<Cell>,
    assigned: Vec<bool>,
    /// Each change of a cell, with the value before it.
    trail: Vec<(usize, Id)>,
    pub path: usize,
    pub block: Index,
    copy: u64,
}

pub(super) fn run<'k>(
    kernel: &'k Kernel,
    buffers: &'k [(TensorId, DType)],
    arrivals: &'k Arrivals<'k>,
) -> Checked<'k, Run<'k>> {
    let mut run = Run { paths: vec![Vec::new()], blocks: vec![(block_axis(kernel), 0)], ..Run::default() };
    let block = block_axis(kernel).into();
    let bindings = vec![Binding::Scalar(Known::Value(run.values.unknown())); kernel.vars.len()];
    let (cells, trail, assigned) = (Vec::new(), Vec::new(), kernel.assigned());
    let mut runner =
        Runner { kernel, buffers, arrivals, run, bindings, cells, assigned, trail, path: 0, block, copy: 0 };
    runner.body(&kernel.body)?;
    Ok(runner.run)
}

fn written_arrays(stmt: &Stmt) -> Vec<VarId> {
    match stmt {
        Stmt::Assign(var, _) => vec![*var],
        Stmt::Set(into, _) | Stmt::Load { into, .. } | Stmt::LoadMatrix { into, .. } => vec![into.array],
        Stmt::Wgmma { sum, .. } => vec![sum.array],
        Stmt::Mma { sum, .. } => sum.iter().map(|own| own.array).collect(),
        _ => Vec::new(),
    }
}

impl<'k> Runner<'k> {
    fn body(&mut self, body: &'k [Stmt]) -> Checked<'k> {
        noted(body).try_for_each(|(stmt, note)| self.stmt(stmt, note).map_err(|doubt| doubt.at(stmt)))
    }

    fn stmt(&mut self, stmt: &'k Stmt, note: Option<&'k Element>) -> Checked<'k> {
        match stmt {
            Stmt::Let(var, value) if self.assigned[var.0 as usize] => self.declare(*var, Some(value))?,
            Stmt::Let(var, value) => {
                let known = self.assigned_value(value)?;
                let of_data = self.as_index(&known).filter(|index| !data_in(index).is_empty());
                self.bindings[var.0 as usize] = Binding::Scalar(of_data.map_or(known, Known::Index));
            }
            Stmt::Declare(array, value) => self.declare(*array, value.as_ref())?,
            Stmt::ShuffleXor { into, value, mask } => {
                let shuffled = Value::Shuffled(self.assigned_id(value)?, *mask);
                self.bindings[into.0 as usize] = Binding::Scalar(Known::Value(self.run.values.add(shuffled)));
            }
            Stmt::Assign(var, value) => self.set(stmt, &Registers { array: *var, index: Expr::I32(0) }, value, None)?,
            Stmt::Set(into, value) => self.set(stmt, into, value, note)?,
            Stmt::Note(Note::Total(array, axis)) => {
                let label = note.map(|note| self.label(stmt, note, 0.into())).transpose()?;
                for cell in self.cells_of(*array) {
                    self.cells[cell].total = Some((*axis, label));
                    self.write(cell, self.cells[cell].value);
                }
            }
            Stmt::For { var, from, to, step, unroll: true, body } => {
                let outer = self.copy;
                for value in (self.constant(from)?..self.constant(to)?).step_by(*step as usize) {
                    self.copy = copy_within(outer, value).ok_or("the unrolled loops are too long")?;
                    self.bindings[var.0 as usize] = Binding::Scalar(Known::Index(value.into()));
                    self.body(body)?;
                }
                self.copy = outer;
            }
            Stmt::For { var, from, to, step, body, .. } => self.repeat(*var, [from, to], *step, body)?,
            Stmt::If { condition, then, otherwise } => self.branch(condition, [then, otherwise])?,
            Stmt::Mma { dtype, sum, left, right } => {
                let words = left.iter().chain(right).map(|word| self.value(word)).collect::<Checked<Vec<Id>>>()?;
                let sum = sum.iter().map(|own| Ok(self.registers(own, 1)?.start)).collect::<Checked<Vec<_>>>()?;
                let (left, right) = (self.halves(*dtype, &words[..4]), self.elements(*dtype, &words[4..]));
                self.multiply(Product { stmt, dtype: *dtype, axis: None, left, right, label: None }, &sum, true);
            }
            Stmt::Wgmma { dtype, n, sum, left, accumulate, .. } => {
                let (left, label) = match left {
                    WgmmaLeft::Registers(left) => {
                        let words = Vec::from_iter(self.registers(left, 4)?.map(|cell| self.cells[cell].value));
                        (self.halves(*dtype, &words), None)
                    }
                    WgmmaLeft::Shared(_) => {
                        let label = self.label(stmt, note.ok_or("a product has no label")?, 0.into())?;
                        let element = self.shared(self.place(stmt, 0), 0, *dtype);
                        ([vec![element], vec![element]], Some(label))
                    }
                };
                let adds = self.condition(accumulate)?.and_then(|own| own.as_constant());
                let (right, sum) = (vec![self.shared(self.place(stmt, 1), 0, *dtype)], self.registers(sum, n / 2)?);
                let adds = adds.ok_or("a product may or may not add to its sums")?;
                self.multiply(
                    Product { stmt, dtype: *dtype, axis: None, left, right, label },
                    &Vec::from_iter(sum),
                    adds,
                );
            }
            _ => self.transfer(stmt, note)?,
        }
        Ok(())
    }

    pub fn place(&self, stmt: &Stmt, operand: u8) -> Place {
        Place::of((stmt, self.copy, operand))
    }

    fn cells_of(&self, var: VarId) -> std::ops::Range<usize> {
        match self.bindings[var.0 as usize] {
            Binding::Cells(first) => first..first + self.kernel.var(var).len.unwrap_or(1) as usize,
            Binding::Scalar(_) => 0..0,
        }
    }

    pub fn cell(&mut self, array: VarId, index: &Expr, count: u32) -> Checked<'k, std::ops::Range<usize>> {
        let (all, index) = (self.cells_of(array), usize::try_from(self.constant(index)?).ok());
        let index = index.filter(|index| index + count as usize <= all.len()).ok_or("a register is out of range")?;
        Ok(all.start + index..all.start + index + count as usize)
    }

    pub fn registers(&mut self, first: &Registers, count: u32) -> Checked<'k, std::ops::Range<usize>> {
        self.cell(first.array, &first.index, count)
    }

    fn declare(&mut self, var: VarId, value: Option<&Expr>) -> Checked<'k> {
        let (value, var_of) = (value.map(|value| self.value(value)).transpose()?, self.kernel.var(var));
        self.bindings[var.0 as usize] = Binding::Cells(self.cells.len());
        for _ in 0..var_of.len.unwrap_or(1) {
            let value = value.unwrap_or_else(|| self.run.values.unknown());
            self.cells.push(Cell { value, is_word: var_of.ty == Ty::Word, total: None });
        }
        Ok(())
    }

    fn replace(&mut self, cell: usize, value: Id) {
        self.trail.push((cell, std::mem::replace(&mut self.cells[cell].value, value)));
    }

    pub fn write(&mut self, cell: usize, value: Id) {
        let total = self.cells[cell].total.map(|(axis, _)| self.run.values.add(Value::Total(value, axis, cell)));
        self.replace(cell, total.unwrap_or(value));
    }

    /// In an update of a total, the label is the summand's.
    fn set(&mut self, stmt: &'k Stmt, into: &Registers, value: &Expr, label: Option<&'k Element>) -> Checked<'k> {
        let cell = self.registers(into, 1)?.start;
        let value = match (label, value) {
            (None, _) => self.assigned_id(value)?,
            (Some(label), Expr::Apply(func, both)) if both.len() == 2 && self.cells[cell].total.is_some() => {
                let [before, summand] = [self.assigned_id(&both[0])?, self.assigned_id(&both[1])?];
                let summand = self.labelled(summand, stmt, label, 0.into())?;
                self.run.values.map(*func, &[before, summand])
            }
            (Some(label), _) => {
                let value = self.assigned_id(value)?;
                match self.cells[cell].is_word {
                    true => self.labelled_word(value, stmt, label)?,
                    false => self.labelled(value, stmt, label, 0.into())?,
                }
            }
        };
        self.write(cell, value);
        Ok(())
    }

    fn labelled_word(&mut self, word: Id, stmt: &'k Stmt, note: &'k Element) -> Checked<'k, Id> {
        let (count, values) = (i64::from(4 / note.bytes), &mut self.run.values);
        let word = if values.is_zero(word) && note.bytes <= 2 {
            values.word(if note.bytes == 1 { DType::U8 } else { DType::Bf16 }, &vec![word; count as usize])
        } else {
            word
        };
        let labels = (0..count).map(|at| self.label(stmt, note, at.into())).collect::<Checked<Vec<_>>>()?;
        Ok(self.run.values.each_element(word, |values, byte, start| {
            match byte.dtype.bytes() == u64::from(note.bytes) {
                true => values.add(Value::Labelled(byte.of, labels[(start / note.bytes) as usize])),
                false => byte.of,
            }
        }))
    }

    pub fn labelled(&mut self, value: Id, stmt: &'k Stmt, note: &'k Element, further: Index) -> Checked<'k, Id> {
        let label = self.label(stmt, note, further)?;
        Ok(self.run.values.add(Value::Labelled(value, label)))
    }

    /// The label of the element that lies so much further along the note's vector.
    pub fn label(&mut self, stmt: &'k Stmt, note: &'k Element, further: Index) -> Checked<'k, usize> {
        if note.along.is_none() && further != 0.into() {
            return Err("a note does not say along which axis its elements lie".into());
        }
        let mut at = Vec::new();
        for (axis, first) in &note.at {
            let runs = (FIRST_SERVED + 1..).zip(&note.serves).filter(|(_, (own, ..))| own == axis);
            let first = self.index(first)? + if note.along == Some(*axis) { further.clone() } else { 0.into() };
            at.push((
                *axis,
                runs.fold(first, |all, (name, &(_, extent, apart))| all + Index::from(Axis { name, extent }) * apart),
            ));
        }
        self.run.labels.push(Label { stmt, note, at, path: self.path });
        Ok(self.run.labels.len() - 1)
    }

    pub fn name(&mut self, note: &Element) -> Checked<'k, Name> {
        Ok(Name { formula: note.offset.clone(), rest: self.index(&note.rest)? })
    }

    pub fn elements(&mut self, dtype: DType, words: &[Id]) -> Vec<Id> {
        let starts = || (0..4).step_by(dtype.bytes() as usize);
        words
            .iter()
            .flat_map(|&word| starts().map(move |at| (word, at)))
            .map(|(word, at)| self.run.values.element(word, dtype, at))
            .collect()
    }

    /// The words of a left operand take turns between its upper and its lower rows.
    fn halves(&mut self, dtype: DType, words: &[Id]) -> [Vec<Id>; 2] {
        [0, 1].map(|half| self.elements(dtype, &[words[half], words[half + 2]]))
    }

    fn multiply(&mut self, product: Product<'k>, sum: &[usize], adds: bool) {
        let zero = self.run.values.add(Value::Const(Scalar::Int(0).cast(product.dtype)));
        self.run.products.push(Product { axis: self.cells[sum[0]].total.map(|(axis, _)| axis), ..product });
        for (register, &cell) in sum.iter().enumerate() {
            let (before, product) = (if adds { self.cells[cell].value } else { zero }, self.run.products.len() - 1);
            let value = self.run.values.add(Value::Product { before, product, half: register / 2 % 2 });
            self.write(cell, value);
        }
    }

    fn symbol(&self, extent: i64) -> Axis {
        Axis { name: FIRST_SYMBOL + (self.run.blocks.len() + self.run.loops.len()) as u32, extent: extent as u64 }
    }

    /// A piece's indices simplify only within the range of its own blocks.
    fn narrow_block(&mut self, fact: &Condition) {
        let (low, high) = self.block.range();
        let Condition::AtLeastZero(margin) = fact else { return };
        let (low, high) = match [margin.clone() - self.block.clone(), margin.clone() + self.block.clone()]
            .map(|own| own.as_constant())
        {
            [Some(less), None] => (low.max(-less), high),
            [None, Some(most)] => (low, high.min(most)),
            _ => return,
        };
        if low <= high {
            let own = self.symbol(high - low + 1);
            self.run.blocks.push((own, low));
            self.block = Index::from(own) + low;
        }
    }

    /// Runs a body where some more conditions hold, and gives that path.
    fn within(&mut self, conditions: impl IntoIterator<Item = Condition>, body: &'k [Stmt]) -> Checked<'k, usize> {
        let (outer, inner) = (self.path, self.run.paths.len());
        self.run.paths.push(self.run.paths[outer].iter().cloned().chain(conditions).collect());
        self.path = inner;
        self.body(body)?;
        self.path = outer;
        Ok(inner)
    }

    fn branch(&mut self, condition: &Expr, bodies: [&'k [Stmt]; 2]) -> Checked<'k> {
        let is_dispatch = condition.operands().next() == Some(&Expr::Block);
        let (fact, condition) = (self.condition(condition)?, self.value(condition)?);
        let (outer_cells, mut changed) = (self.cells.len(), BTreeMap::<usize, [Id; 2]>::new());
        for (side, body) in bodies.into_iter().enumerate().filter(|(_, body)| !body.is_empty()) {
            let (start, block) = (self.trail.len(), self.block.clone());
            let fact = fact.clone().map(|fact| if side == 0 { fact } else { fact.not() });
            fact.iter().filter(|_| is_dispatch).for_each(|fact| self.narrow_block(fact));
            self.within(fact, body)?;
            self.block = block;
            let mut before = BTreeMap::new();
            before.extend(self.trail.drain(start..).rev().filter(|(cell, _)| *cell < outer_cells));
            for (cell, old) in before {
                changed.entry(cell).or_insert([old; 2])[side] = std::mem::replace(&mut self.cells[cell].value, old);
            }
        }
        for (cell, [then, otherwise]) in changed {
            let value = match self.cells[cell].is_word {
                _ if self.run.values[then] == Value::Unreached => otherwise,
                _ if self.run.values[otherwise] == Value::Unreached => then,
                true => self.run.values.choose_word(condition, [then, otherwise]),
                false => self.run.values.map(Func::Select, &[condition, then, otherwise]),
            };
            self.replace(cell, value);
        }
        Ok(())
    }

    fn repeat(&mut self, var: VarId, [from, to]: [&Expr; 2], step: u32, body: &'k [Stmt]) -> Checked<'k> {
        let (from, to, by) = (self.index(from)?, self.index(to)?, self.run.loops.len());
        if from.range().0 >= to.range().1 {
            return Ok(());
        }
        // An axis of one value would vanish from the coordinates. The bounds proof shows that no counter is negative.
        let counter = self.symbol(to.range().1.max(2));
        let facts = [Condition::at_most(&from, &counter.into()), Condition::at_most(&to, &counter.into()).not()];
        self.run.loops.push(Loop { counter, from, to, step, outside: self.path, inside: 0 });
        let mut cells = Vec::from_iter(statements(body).flat_map(written_arrays).flat_map(|var| self.cells_of(var)));
        cells.sort_unstable();
        cells.dedup();
        let numbered = Vec::from_iter((self.run.carried.len()..).zip(cells));
        for &(number, cell) in &numbered {
            let (Cell { value: initial, total, .. }, entry) =
                (self.cells[cell], self.run.values.add(Value::Entry(number)));
            self.run.carried.push(Carried { by, initial, next: entry, label: total.and_then(|(_, label)| label) });
            self.replace(cell, entry);
        }
        self.bindings[var.0 as usize] = Binding::Scalar(Known::Index(counter.into()));
        self.run.loops[by].inside = self.within(facts, body)?;
        for (number, cell) in numbered {
            self.run.carried[number].next = self.cells[cell].value;
            let exit = self.run.values.add(Value::Exit(number));
            self.replace(cell, exit);
        }
        Ok(())
    }
}
