//! A changed kernel is a proved one, statement for statement, but for where some accesses go.

use super::dense::Dense;
use super::movers::{is_in_range, loaded_integer};
use super::polynomial::{Reader, Symbols, conjuncts};
use superopt_ir::dtype::DType;
use superopt_ir::scalar::Func;
use superopt_ir::size::Size;
use superopt_ir::thread::{Address, Expr, Kernel, Registers, Space, Stmt, TensorMap, Ty, VarId};

/// What the new kernel should do with one of the old one's buffers.
pub(super) enum Change<'a> {
    /// Padding reads as zeros, and is not written.
    Dense(Dense<'a>),
    /// It holds this value, and need not be read.
    Size(&'a Size),
    /// It is one row in each of `outer` slabs of `extent`, and goes to the row that is in a buffer, if that exists.
    Row { outer: u64, extent: u64, row_bytes: u64, index: (Vec<u32>, DType) },
}

struct Comparison<'a> {
    old: &'a Kernel,
    new: &'a Kernel,
    changes: &'a [Option<Change<'a>>],
    symbols: &'a Symbols,
    /// The new variables that hold the start of a buffer, with the bytes that they hold.
    loaded: Vec<(VarId, u32, u32)>,
}

/// Those that neither compute nor order the threads of one kernel. `flow::pending` sees to the waits.
fn is_inert(stmt: &Stmt) -> bool {
    matches!(stmt, Stmt::Comment(_) | Stmt::Note(_) | Stmt::WaitForPrevious | Stmt::LaunchDependents)
}

fn address(stmt: &mut Stmt) -> Option<(&mut Address, u32)> {
    match stmt {
        Stmt::Load { from: address, bytes, .. } | Stmt::Store { to: address, bytes, .. } => Some((address, *bytes)),
        Stmt::CopyAsync { from, .. } => Some((from, 16)),
        Stmt::Prefetch(address) => Some((address, 1)),
        _ => None,
    }
}

fn mentions(expr: &Expr, array: VarId) -> bool {
    matches!(expr, Expr::Element(own, _) if *own == array) || expr.operands().any(|own| mentions(own, array))
}

/// With a change, or none, for each of the old kernel's buffers.
pub(super) fn is_changed_so(old: &Kernel, new: &Kernel, changes: &[Option<Change>], symbols: &Symbols) -> bool {
    let shape = |own: &Kernel| (own.blocks, own.threads, own.cluster, own.shared_bytes, own.dependent, own.maps.len());
    let are_buffers_alike = old.buffers.len() <= new.buffers.len()
        && new
            .buffers
            .iter()
            .enumerate()
            .all(|(at, own)| own.written == old.buffers.get(at).is_some_and(|own| own.written));
    let is_mapped = |(old, new): (&TensorMap, &TensorMap)| match &changes[old.buffer as usize] {
        None => old == new,
        Some(Change::Dense(dense)) => dense.is_mapped([old, new], symbols.clone()).is_some(),
        Some(_) => false,
    };
    shape(old) == shape(new)
        && are_buffers_alike
        && new.vars.starts_with(&old.vars)
        && old.maps.iter().zip(&new.maps).all(is_mapped)
        && Comparison { old, new, changes, symbols, loaded: Vec::new() }.body(&old.body, &new.body).is_some()
}

impl<'a> Comparison<'a> {
    fn body(&mut self, old: &'a [Stmt], new: &'a [Stmt]) -> Option<()> {
        let (mut new, outer) = (new.iter().filter(|stmt| !is_inert(stmt)).peekable(), self.loaded.clone());
        for old in old.iter().filter(|stmt| !is_inert(stmt)) {
            while new.next_if(|stmt| self.takes_in(stmt)).is_some() {}
            match (old, *new.peek()?) {
                (
                    Stmt::For { var, from, to, step, unroll, body },
                    Stmt::For { var: a, from: b, to: c, step: d, unroll: e, body: new },
                ) => {
                    ((var, from, to, step, unroll) == (a, b, c, d, e)).then_some(())?;
                    self.body(body, new)?;
                }
                (Stmt::If { condition, then, otherwise }, Stmt::If { condition: own, then: a, otherwise: b }) => {
                    (condition == own).then_some(())?;
                    self.body(then, a).and_then(|()| self.body(otherwise, b))?;
                }
                (_, same) => match self.change_of(old) {
                    None => (old == same).then_some(())?,
                    Some(change) => {
                        self.access(old, &mut new, change)?;
                        continue;
                    }
                },
            }
            new.next();
        }
        let is_over = new.all(|stmt| self.takes_in(stmt));
        self.loaded.retain(|own| outer.contains(own));
        is_over.then_some(())
    }

    /// Whether a statement only declares or loads a new variable. One that is loaded is not changed again.
    fn takes_in(&mut self, stmt: &Stmt) -> bool {
        let is_new = |var: VarId| var.0 as usize >= self.old.vars.len();
        match *stmt {
            Stmt::Declare(var, None) => is_new(var) && self.loaded.iter().all(|own| own.0 != var),
            Stmt::Load {
                into: Registers { array, index: Expr::I32(0) },
                from: Address { space: Space::Global(buffer), offset: Expr::I64(0) },
                bytes,
            } => {
                let is_index = |own: &Option<Change>| matches!(own, Some(Change::Row { index, .. }) if index.0.contains(&buffer) && index.1.bytes() == u64::from(bytes));
                let is_same = self.loaded.iter().all(|&own| own.0 != array || own == (array, buffer, bytes));
                let is_taken = is_new(array) && is_same && self.changes.iter().any(is_index);
                self.loaded.extend(is_taken.then_some((array, buffer, bytes)));
                is_taken
            }
            _ => false,
        }
    }

    fn change_of(&self, stmt: &Stmt) -> Option<&'a Change<'a>> {
        let mut stmt = stmt.bodies().is_empty().then(|| stmt.clone())?;
        let Space::Global(buffer) = address(&mut stmt)?.0.space else { return None };
        self.changes[buffer as usize].as_ref()
    }

    /// Takes what stands for an access: its guards, and for a load the zeros before them.
    fn guarded(
        &self,
        old: &Stmt,
        new: &mut dyn Iterator<Item = &'a Stmt>,
        guards: &mut Vec<&'a Expr>,
    ) -> Option<&'a Stmt> {
        let (mut stmt, mut zeroed) = (new.next()?, 0);
        if let Stmt::Load { into, from, bytes } = old {
            let count = bytes.div_ceil(if self.old.var(into.array).ty == Ty::I64 { 8 } else { 4 }) as i32;
            while let Stmt::Set(own, Expr::Word(0) | Expr::F32(0) | Expr::I64(0)) = stmt {
                let further = Expr::Apply(Func::Add, vec![into.index.clone(), Expr::I32(zeroed)]);
                let is_next =
                    own.array == into.array && own.index == if zeroed == 0 { into.index.clone() } else { further };
                (stmt, zeroed) = (new.next().filter(|_| is_next && zeroed < count)?, zeroed + 1);
            }
            let is_guarded = matches!(stmt, Stmt::If { .. });
            (zeroed == if is_guarded { count } else { 0 } && !mentions(&from.offset, into.array)).then_some(())?;
        }
        let Stmt::If { condition, then, otherwise } = stmt else { return Some(stmt) };
        guards.push(condition);
        let mut inner = then.iter();
        self.guarded(old, &mut inner, guards).filter(|_| inner.next().is_none() && otherwise.is_empty())
    }

    fn access(&self, old: &'a Stmt, new: &mut dyn Iterator<Item = &'a Stmt>, change: &Change) -> Option<()> {
        let mut reader = Reader { kernel: self.new, symbols: self.symbols.clone(), given: Vec::new() };
        if let (Change::Size(size), Stmt::Load { into, bytes: 8, .. }) = (change, old) {
            let Stmt::Set(own, value) = new.next()? else { return None };
            return (own == into && self.new.type_of(value) == Ty::I64 && reader.is(value, reader.symbols.size(size)))
                .then_some(());
        }
        let mut guards = Vec::new();
        let found = self.guarded(old, new, &mut guards)?;
        let kept = if let Stmt::CopyAsync { valid, .. } = old { Some(valid) } else { None };
        let (mut old, mut rest) = (old.clone(), found.clone());
        if let (Some(kept), Stmt::CopyAsync { valid, .. }, Stmt::CopyAsync { valid: own, .. }) =
            (kept, &mut rest, found)
        {
            // A copy that a guard skips would leave no zeros.
            let all = guards.is_empty().then(|| conjuncts(own))?;
            (guards, *valid) = (all.strip_prefix(&conjuncts(kept)[..])?.to_vec(), kept.clone());
        }
        let (before, bytes) = address(&mut old).map(|(own, bytes)| (own.offset.clone(), u64::from(bytes)))?;
        let offset = std::mem::replace(&mut address(&mut rest)?.0.offset, before.clone());
        (rest == old).then_some(())?;
        if matches!(old, Stmt::Prefetch(_)) {
            return Some(());
        }
        // A number in the new address need not stand for the old one.
        let known = reader.value(&before);
        let (wanted, margins) = match change {
            Change::Dense(dense) => {
                let padded = dense.any_offset(bytes, &mut reader.symbols).map(|any| known.unwrap_or(any))?;
                reader.given.push((before, padded.clone()));
                dense.locate(&padded, &reader.symbols)?
            }
            Change::Row { outer, extent, row_bytes, index }
                if matches!(old, Stmt::Store { .. }) && row_bytes.is_multiple_of(bytes) =>
            {
                let own = known.unwrap_or(reader.symbols.position(&[*outer, row_bytes / bytes]).0 * bytes);
                let [slab, within] = own.divided(*row_bytes)?;
                let places =
                    self.loaded.iter().filter(|own| index.0.contains(&own.1)).map(|own| loaded_integer(own.0, index.1));
                let place = places.into_iter().find(|place| is_in_range(&guards, place, *extent))?;
                let row = reader.symbols.below(*extent);
                reader.given.extend([(before, own), (place, row.clone())]);
                guards.clear();
                ((slab * *extent + row) * *row_bytes + within, Vec::new())
            }
            _ => return None,
        };
        (reader.is(&offset, wanted) && reader.hold_where(&guards, &margins)).then_some(())
    }
}
