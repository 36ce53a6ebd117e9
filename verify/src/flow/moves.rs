//! A kernel as the moves of values between cells, with its loops unrolled as the compiler will.
//!
//! A cell is a register in every thread, or one `grain` of bytes of a register of packed elements. Each declaration
//! gets cells of its own, so the order of the moves does not matter to what a cell may hold.

use super::affine::{affine, axes, scaled};
use super::footprint::Site;
use super::verdict::{Checked, unknown};
use super::walk::{Unrolling, copy_within};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Address, Element, Expr, Kernel, Note, Registers, Space, Stmt, Taken, Ty, VarId, WgmmaLeft};
use superopt_ir::thread_walk::{noted, statements};

const MOST_CELLS: usize = 1 << 20;
const FIRST_SERVED: u32 = 1 << 30;

pub(super) type Cell = usize;
/// It stands for a word of zeros that fills out a matrix.
pub(super) const PADDING: Cell = 0;

/// A note, with its coordinates as indices over the block, the thread, loop counters and `served_axis`.
pub(super) struct Meant<'k> {
    pub note: &'k Element,
    pub at: Vec<(Axis, Index)>,
    /// For an element of a halo, the byte offset at which it is loaded, or which its use asks for.
    pub halo: Option<Index>,
}

pub(super) enum Action {
    /// Each lane computes `into` from the cells of the lane whose number is its own xor `mask`.
    Compute { into: Cell, from: Vec<Cell>, mask: usize },
    /// `into` has the coordinates of the note. It is one use of an element of a halo, an index, a mask or a label.
    Take { into: Cell, from: Option<Vec<Cell>> },
    /// An iteration ends, and leaves what it put in `from` to the next as `into`.
    Carry { into: Cell, from: Cell },
    /// A load, a store or a copy of the statement's kind, with a cell for each grain of its registers.
    Transfer(Vec<Cell>),
    /// A `cp.async`, with the cells that decide what it copies.
    Copy(Vec<Cell>),
    /// An operand without cells is in shared memory.
    Product { sum: Vec<Cell>, left: Vec<Cell>, right: Vec<Cell> },
}

pub(super) struct Move<'k> {
    pub stmt: &'k Stmt,
    pub site: Site,
    pub action: Action,
    pub meant: Option<Meant<'k>>,
    pub context: Rc<Context>,
}

#[derive(Clone)]
pub(super) struct Context {
    /// How many loops that are not unrolled are open.
    pub depth: usize,
    /// The threads that may get here.
    pub threads: Vec<bool>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct CellUse {
    /// How many loops are open where it is declared.
    pub depth: usize,
    /// The axis along which it accumulates.
    pub total: Option<Axis>,
    /// From this move on, a later loop has run than the one that left a value in it.
    pub expires: Option<usize>,
}

pub(super) struct Moves<'k> {
    pub kernel: &'k Kernel,
    pub grain: u32,
    pub cells: Vec<CellUse>,
    pub moves: Vec<Move<'k>>,
}

#[derive(Clone)]
enum Binding {
    Index(Index),
    Cells(Cell),
}

pub(crate) fn block_axis(kernel: &Kernel) -> Axis {
    Axis { name: 0, extent: kernel.blocks.into() }
}

pub(crate) fn thread_axis(kernel: &Kernel) -> Axis {
    Axis { name: 1, extent: kernel.threads.into() }
}

/// The counter of whichever loop is open at this depth. A producer's loops then match its consumers'.
pub(super) fn counter_axis(depth: usize) -> Axis {
    Axis { name: 2 * depth as u32 + 2, extent: 1 << 31 }
}

/// The counter of the latest iteration to have ended at this depth.
pub(super) fn previous_axis(depth: usize) -> Axis {
    Axis { name: 2 * depth as u32 + 3, extent: 1 << 31 }
}

/// It numbers the coordinates that one element serves. A coordinate with such axes stands for all of its values.
pub(super) fn served_axis(number: usize, extent: u64) -> Axis {
    Axis { name: FIRST_SERVED + number as u32, extent }
}

pub(super) fn is_served(axis: Axis) -> bool {
    axis.name >= FIRST_SERVED
}

/// Whether a noted value comes out of registers. Any other must be an index or a mask.
pub(crate) fn is_element(value: &Expr) -> bool {
    matches!(value, Expr::Element(..) | Expr::Unpack { .. } | Expr::Field { .. })
}

/// The value in which `Expr::Noted` counts.
pub(super) fn assigned_value(stmt: &Stmt) -> Option<&Expr> {
    match stmt {
        Stmt::Let(_, value) | Stmt::Assign(_, value) | Stmt::Set(_, value) => Some(value),
        Stmt::ShuffleXor { value, .. } => Some(value),
        _ => None,
    }
}

struct Unroller<'k> {
    result: Moves<'k>,
    bindings: Vec<Binding>,
    assigned: Vec<bool>,
    context: Rc<Context>,
    copy: Unrolling,
    /// For each open loop, the cells declared just outside it that the iteration has overwritten, and their new selves.
    renewed: Vec<BTreeMap<Cell, Cell>>,
    /// Whether every iteration of the innermost loop gets here, and `order` follows that loop's iterations.
    may_renew: bool,
    /// The cells that loops have left values in.
    carried: BTreeSet<Cell>,
}

pub(super) fn moves(kernel: &Kernel) -> Checked<'_, Moves<'_>> {
    let is_bytewise = |stmt: &Stmt| match stmt {
        Stmt::Load { bytes, .. } | Stmt::Store { bytes, .. } => *bytes == 1,
        Stmt::Note(Note::Element(element)) => element.bytes == 1,
        Stmt::Mma { dtype, .. } | Stmt::Wgmma { dtype, .. } => dtype.bytes() == 1,
        _ => false,
    };
    let grain = if statements(&kernel.body).any(is_bytewise) { 1 } else { 2 };
    let mut unroller = Unroller {
        result: Moves { kernel, grain, cells: vec![CellUse::default()], moves: Vec::new() },
        bindings: vec![Binding::Cells(PADDING); kernel.vars.len()],
        assigned: kernel.assigned(),
        context: Rc::new(Context { depth: 0, threads: vec![true; kernel.threads as usize] }),
        copy: 0,
        renewed: Vec::new(),
        may_renew: false,
        carried: BTreeSet::new(),
    };
    unroller.body(&kernel.body)?;
    Ok(unroller.result)
}

impl<'k> Unroller<'k> {
    fn cells_per_register(&self, var: VarId) -> usize {
        if self.result.kernel.var(var).ty == Ty::Word { 4 / self.result.grain as usize } else { 1 }
    }

    fn declare(&mut self, stmt: &'k Stmt, var: VarId) -> Checked<'k, std::ops::Range<Cell>> {
        let first = self.result.cells.len();
        let end = first + self.result.kernel.var(var).len.unwrap_or(1) as usize * self.cells_per_register(var);
        if end.max(self.result.moves.len()) > MOST_CELLS {
            return unknown(stmt, "the kernel unrolls to too many registers");
        }
        self.result.cells.resize(end, CellUse { depth: self.context.depth, ..CellUse::default() });
        self.bindings[var.0 as usize] = Binding::Cells(first);
        Ok(first..end)
    }

    fn index(&self, expr: &Expr) -> Option<Index> {
        let kernel = self.result.kernel;
        match expr {
            Expr::Block => Some(block_axis(kernel).into()),
            Expr::Thread => Some(thread_axis(kernel).into()),
            Expr::Warp => Some(Index::from(thread_axis(kernel)).floor_div(32)),
            Expr::Var(var) => {
                if let Binding::Index(index) = &self.bindings[var.0 as usize] {
                    Some(index.clone())
                } else {
                    None
                }
            }
            _ => affine(expr, &expr.operands().map(|operand| self.index(operand)).collect::<Option<Vec<_>>>()?),
        }
    }

    fn constant(&self, stmt: &'k Stmt, expr: &Expr) -> Checked<'k, i64> {
        let value = self.index(expr).and_then(|index| index.as_constant());
        value.map_or_else(|| unknown(stmt, "a register's index or an unrolled loop's bound is not affine"), Ok)
    }

    /// The cells of `count` consecutive registers.
    fn registers(&self, stmt: &'k Stmt, array: VarId, index: &Expr, count: u32) -> Checked<'k, Vec<Cell>> {
        let (index, per_register) = (self.constant(stmt, index)?, self.cells_per_register(array));
        let var = self.result.kernel.var(array);
        match self.bindings[array.0 as usize] {
            Binding::Cells(first) if index >= 0 && index + i64::from(count) <= var.len.unwrap_or(1).into() => {
                let cells = (0..count as usize * per_register).map(|cell| first + index as usize * per_register + cell);
                let current =
                    |cell| self.renewed.iter().find_map(|renewed| renewed.get(&cell).copied()).unwrap_or(cell);
                Ok(cells.map(current).collect())
            }
            _ => unknown(stmt, format!("`{}` may be used at {index}, outside its registers", var.name)),
        }
    }

    /// The cell behind each grain of `bytes` bytes of registers.
    fn payload(&self, stmt: &'k Stmt, registers: &Registers, bytes: u32) -> Checked<'k, Vec<Cell>> {
        let (ty, grain) = (self.result.kernel.var(registers.array).ty, self.result.grain);
        let register_bytes = if ty == Ty::I64 { 8 } else { 4 };
        let cells = self.registers(stmt, registers.array, &registers.index, bytes.div_ceil(register_bytes))?;
        let cell_bytes = if ty == Ty::Word { grain } else { register_bytes };
        Ok((0..bytes / grain).map(|at| cells[(at * grain / cell_bytes) as usize]).collect())
    }

    /// Adds the cells that a value is computed from. For a word, `byte` selects one element.
    fn sources(&mut self, stmt: &'k Stmt, expr: &'k Expr, byte: Option<u32>, into: &mut Vec<Cell>) -> Checked<'k> {
        let grain = self.result.grain;
        let (var, index) = match (expr, byte) {
            (Expr::Var(var), _) if matches!(self.bindings[var.0 as usize], Binding::Cells(_)) => (*var, &Expr::I32(0)),
            (Expr::Element(array, index), _) => (*array, &**index),
            (Expr::Noted(value, notes), _) => {
                let mut from = Vec::new();
                self.sources(stmt, value, byte, &mut from)?;
                let note =
                    notes.first().and_then(|first| notes.get((byte.unwrap_or(0) / first.element.bytes) as usize));
                match note.filter(|_| assigned_value(stmt).is_some()) {
                    Some(note) => into.push(self.take(stmt, is_element(value).then_some(from), note)?),
                    None => into.extend(from),
                }
                return Ok(());
            }
            (Expr::Pack(dtype, parts), Some(byte)) => {
                let size = dtype.bytes() as u32;
                let mut held = parts.iter().skip((byte / size) as usize).take(grain.div_ceil(size) as usize);
                return held.try_for_each(|part| self.sources(stmt, part, None, into));
            }
            (Expr::FusedPairs(_, words), Some(byte)) => {
                let mut bytes = (byte / 2 * 2..byte / 2 * 2 + 2).step_by(grain as usize);
                return bytes
                    .try_for_each(|at| words.iter().try_for_each(|own| self.sources(stmt, own, Some(at), into)));
            }
            (Expr::Unpack { word, part, .. } | Expr::Field { word, part, .. }, _) => {
                let size = if let Expr::Unpack { dtype, .. } = expr { dtype.bytes() as u32 } else { 1 };
                let first = self.constant(stmt, part)? as u32 % 4 * size;
                let mut bytes = (first..first + size).step_by(grain as usize);
                return bytes.try_for_each(|byte| self.sources(stmt, word, Some(byte % 4), into));
            }
            _ => return expr.operands().try_for_each(|operand| self.sources(stmt, operand, None, into)),
        };
        let cells = self.registers(stmt, var, index, 1)?;
        match byte.filter(|_| cells.len() > 1) {
            Some(byte) => into.push(cells[(byte / grain) as usize]),
            None => into.extend(cells),
        }
        Ok(())
    }

    fn meant(&self, stmt: &'k Stmt, note: Option<&'k Element>, halo: Option<Index>) -> Checked<'k, Option<Meant<'k>>> {
        let Some(note) = note else { return Ok(None) };
        let coordinate = |(axis, first): &(Axis, Expr)| {
            let mut runs = note.serves.iter().filter(|(own, ..)| own == axis).enumerate();
            let all = runs.try_fold(self.index(first)?, |all, (number, &(_, count, apart))| {
                Some(all + scaled(&served_axis(number, count).into(), apart)?)
            });
            Some((*axis, all?))
        };
        match note.at.iter().map(coordinate).collect() {
            Some(at) => Ok(Some(Meant { note, at, halo })),
            None => unknown(stmt, "a coordinate is not affine"),
        }
    }

    fn take(
        &mut self,
        stmt: &'k Stmt,
        from: Option<Vec<Cell>>,
        Taken { offset, element }: &'k Taken,
    ) -> Checked<'k, Cell> {
        let into = self.result.cells.len();
        self.result.cells.push(CellUse { depth: self.context.depth, ..CellUse::default() });
        let offset = self.index(offset).and_then(|offset| scaled(&offset, element.bytes.into()));
        self.push(stmt, Action::Take { into, from }, self.meant(stmt, Some(element), offset)?);
        Ok(into)
    }

    /// What is loaded depends on what its address does. If no data explains the `rest` of its note, it is of a halo.
    fn load(&mut self, stmt: &'k Stmt, cells: Vec<Cell>, offset: &'k Expr, note: Option<&'k Element>) -> Checked<'k> {
        let mut from = Vec::new();
        self.sources(stmt, offset, None, &mut from)?;
        for &into in cells.chunk_by(Cell::eq).map(|same| &same[0]).filter(|_| !from.is_empty()) {
            self.push(stmt, Action::Compute { into, from: from.clone(), mask: 0 }, None);
        }
        let halo = note.filter(|note| note.rest != Expr::I32(0)).and_then(|_| self.index(offset));
        self.push(stmt, Action::Transfer(cells), self.meant(stmt, note, halo)?);
        Ok(())
    }

    fn push(&mut self, stmt: &'k Stmt, action: Action, meant: Option<Meant<'k>>) {
        self.result.moves.push(Move { stmt, site: (stmt, self.copy, 0), action, meant, context: self.context.clone() });
    }

    /// Computes one register's cells, or those of several alike.
    fn compute(
        &mut self,
        stmt: &'k Stmt,
        cells: impl IntoIterator<Item = Cell>,
        (value, label): (&'k Expr, Option<&'k Element>),
        mask: u32,
    ) -> Checked<'k> {
        let is_word = self.result.kernel.type_of(value) == Ty::Word;
        for (number, into) in (0..).zip(cells) {
            let mut from = Vec::new();
            if let Some(mut meant) = self.meant(stmt, label, None)? {
                let further = i64::from(number * self.result.grain / meant.note.bytes.max(1));
                let along = meant.at.iter_mut().find(|(axis, _)| Some(*axis) == meant.note.along);
                along.into_iter().for_each(|(_, at)| *at = at.clone() + further);
                from.push(self.result.cells.len());
                self.result.cells.push(CellUse { depth: self.context.depth, ..CellUse::default() });
                self.push(stmt, Action::Take { into: from[0], from: None }, Some(meant));
            }
            self.sources(stmt, value, is_word.then_some(number * self.result.grain % 4), &mut from)?;
            from.sort_unstable();
            from.dedup();
            from.retain(|&cell| cell != into || mask != 0);
            if !from.is_empty() {
                self.push(stmt, Action::Compute { into, from, mask: mask as usize }, None);
            }
        }
        Ok(())
    }

    /// The cells of the words of a matrix instruction's operand.
    fn operand(&mut self, stmt: &'k Stmt, words: &'k [Expr]) -> Checked<'k, Vec<Cell>> {
        let (per_word, mut cells) = (4 / self.result.grain as usize, Vec::new());
        for word in words {
            match word {
                Expr::Word(0) => cells.extend(vec![PADDING; per_word]),
                Expr::Element(array, index) => cells.extend(self.registers(stmt, *array, index, 1)?),
                _ => {
                    let fresh = self.result.cells.len()..self.result.cells.len() + per_word;
                    self.result.cells.resize(fresh.end, CellUse { depth: self.context.depth, ..CellUse::default() });
                    self.compute(stmt, fresh.clone(), (word, None), 0)?;
                    cells.extend(fresh);
                }
            }
        }
        Ok(cells)
    }

    fn body(&mut self, body: &'k [Stmt]) -> Checked<'k> {
        noted(body).try_for_each(|(stmt, note)| self.stmt(stmt, note))
    }

    fn within(&mut self, change: impl FnOnce(&mut Context), body: &'k [Stmt]) -> Checked<'k> {
        let outer = self.context.clone();
        change(Rc::make_mut(&mut self.context));
        self.body(body)?;
        self.context = outer;
        Ok(())
    }

    /// An index of the thread alone that is at least 0 just where the condition holds.
    fn thread_test(&self, condition: &Expr) -> Option<Index> {
        let Expr::Apply(func @ (Func::Lt | Func::Le), sides) = condition else { return None };
        let margin = self.index(&sides[1])? - self.index(&sides[0])? - i64::from(*func == Func::Lt);
        axes(&margin).iter().all(|&axis| axis == thread_axis(self.result.kernel)).then_some(margin)
    }

    fn stmt(&mut self, stmt: &'k Stmt, note: Option<&'k Element>) -> Checked<'k> {
        match stmt {
            Stmt::Let(var, value) => match self.index(value).filter(|_| !self.assigned[var.0 as usize]) {
                Some(index) => self.bindings[var.0 as usize] = Binding::Index(index),
                None => self.define(stmt, *var, Some(value), 0)?,
            },
            Stmt::Declare(array, value) => self.define(stmt, *array, value.as_ref(), 0)?,
            Stmt::ShuffleXor { into, value, mask } => self.define(stmt, *into, Some(value), *mask)?,
            Stmt::Assign(var, value) => {
                self.compute(stmt, self.registers(stmt, *var, &Expr::I32(0), 1)?, (value, None), 0)?
            }
            Stmt::Set(into, value) => self.set(stmt, into, (value, note))?,
            Stmt::Note(Note::Total(array, axis)) => {
                let count = self.result.kernel.var(*array).len.unwrap_or(1);
                for cell in self.registers(stmt, *array, &Expr::I32(0), count)? {
                    self.result.cells[cell].total = Some(*axis);
                    self.push(stmt, Action::Take { into: cell, from: None }, self.meant(stmt, note, None)?);
                }
            }
            Stmt::For { var, from, to, step, unroll: true, body } => {
                let outer = self.copy;
                for value in (self.constant(stmt, from)?..self.constant(stmt, to)?).step_by(*step as usize) {
                    let Some(copy) = copy_within(outer, value) else {
                        return unknown(stmt, "the unrolled loops are too long or too deep");
                    };
                    (self.copy, self.bindings[var.0 as usize]) = (copy, Binding::Index(value.into()));
                    self.body(body)?;
                }
                self.copy = outer;
            }
            Stmt::For { var, body, .. } => {
                self.bindings[var.0 as usize] = Binding::Index(counter_axis(self.context.depth).into());
                self.repeat(stmt, body)?;
            }
            Stmt::If { condition, then, otherwise } => self.branch(condition, [then, otherwise])?,
            Stmt::Load { into, from: Address { space: Space::Global(_), offset }, bytes } => {
                self.load(stmt, self.payload(stmt, into, *bytes)?, offset, note)?;
            }
            Stmt::Load { into: registers, bytes, .. } | Stmt::Store { from: registers, bytes, .. } => {
                self.push(
                    stmt,
                    Action::Transfer(self.payload(stmt, registers, *bytes)?),
                    self.meant(stmt, note, None)?,
                );
            }
            Stmt::LoadMatrix { into: registers, count, .. } | Stmt::StoreMatrix { from: registers, count, .. } => {
                self.push(stmt, Action::Transfer(self.payload(stmt, registers, 4 * count)?), None);
            }
            Stmt::TmaLoad { .. } | Stmt::TmaStore { .. } => {
                self.push(stmt, Action::Transfer(Vec::new()), self.meant(stmt, note, None)?)
            }
            Stmt::CopyAsync { from, valid, .. } => {
                let mut cells = Vec::new();
                [&from.offset, valid].into_iter().try_for_each(|own| self.sources(stmt, own, None, &mut cells))?;
                self.push(stmt, Action::Copy(cells), self.meant(stmt, note, None)?);
            }
            Stmt::Mma { sum, left, right, .. } => {
                let sum = sum
                    .iter()
                    .map(|sum| self.registers(stmt, sum.array, &sum.index, 1))
                    .collect::<Checked<Vec<_>>>()?
                    .concat();
                let (left, right) = (self.operand(stmt, left)?, self.operand(stmt, right)?);
                self.push(stmt, Action::Product { sum, left, right }, None);
            }
            Stmt::Wgmma { n, sum, left, .. } => {
                let left = match left {
                    WgmmaLeft::Registers(left) => self.payload(stmt, left, 16)?,
                    WgmmaLeft::Shared(_) => Vec::new(),
                };
                let sum = self.registers(stmt, sum.array, &sum.index, n / 2)?;
                self.push(stmt, Action::Product { sum, left, right: Vec::new() }, self.meant(stmt, note, None)?);
            }
            _ => {}
        }
        Ok(())
    }

    /// Words that every iteration overwrites get new cells, so that one iteration can leave an operand to the next.
    fn set(&mut self, stmt: &'k Stmt, into: &Registers, value: (&'k Expr, Option<&'k Element>)) -> Checked<'k> {
        let (cells, depth) = (self.registers(stmt, into.array, &into.index, 1)?, self.context.depth);
        let is_word = self.result.kernel.var(into.array).ty == Ty::Word;
        if !(self.may_renew && is_word && self.result.cells[cells[0]].depth + 1 == depth) {
            return self.compute(stmt, cells, value, 0);
        }
        let fresh = self.result.cells.len()..self.result.cells.len() + cells.len();
        self.result.cells.resize(fresh.end, CellUse { depth, ..CellUse::default() });
        self.compute(stmt, fresh.clone(), value, 0)?;
        self.renewed[depth - 1].extend(cells.into_iter().zip(fresh));
        Ok(())
    }

    fn branch(&mut self, condition: &Expr, bodies: [&'k [Stmt]; 2]) -> Checked<'k> {
        let (margin, outer) = (self.thread_test(condition), std::mem::take(&mut self.may_renew));
        for (body, taken) in bodies.into_iter().zip([true, false]).filter(|(body, _)| !body.is_empty()) {
            let Some(margin) = &margin else {
                self.body(body)?;
                continue;
            };
            let narrow = |(thread, may): (i64, &mut bool)| *may &= (margin.evaluate(&mut |_| thread) >= 0) == taken;
            self.within(|context| (0..).zip(&mut context.threads).for_each(narrow), body)?;
        }
        self.may_renew = outer;
        Ok(())
    }

    fn repeat(&mut self, stmt: &'k Stmt, body: &'k [Stmt]) -> Checked<'k> {
        let (start, depth) = (self.result.moves.len(), self.context.depth);
        let is_followed = statements(body).any(|stmt| matches!(stmt, Stmt::Wgmma { .. }));
        let outer = std::mem::replace(&mut self.may_renew, is_followed);
        self.renewed.push(BTreeMap::new());
        self.within(|context| context.depth += 1, body)?;
        self.may_renew = outer;
        let renewed = self.renewed.pop().expect("pushed above");
        for &cell in self.carried.iter().filter(|cell| !renewed.contains_key(cell)) {
            let usage = &mut self.result.cells[cell];
            usage.expires = usage.expires.or((usage.depth == depth).then_some(start));
        }
        for (into, from) in renewed {
            self.carried.insert(into);
            self.push(stmt, Action::Carry { into, from }, None);
        }
        Ok(())
    }

    fn define(&mut self, stmt: &'k Stmt, var: VarId, value: Option<&'k Expr>, mask: u32) -> Checked<'k> {
        let old = self.bindings[var.0 as usize].clone();
        let cells = self.declare(stmt, var)?;
        // The value may mention an earlier declaration of the variable.
        let new = std::mem::replace(&mut self.bindings[var.0 as usize], old);
        value.map_or(Ok(()), |value| self.compute(stmt, cells, (value, None), mask))?;
        self.bindings[var.0 as usize] = new;
        Ok(())
    }
}
