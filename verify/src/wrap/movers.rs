//! The kernels that only move bytes: copies, into padding or out of it, and scatters.

use super::dense::Dense;
use super::polynomial::{Polynomial, Reader, Symbols, conjuncts};
use superopt_ir::dtype::DType;
use superopt_ir::program::Tensor;
use superopt_ir::scalar::Func::{self, *};
use superopt_ir::thread::{Address, Expr, Kernel, Registers, Space, Stmt, Ty, VarId};
use superopt_ir::thread_walk::statements;

const WARP: u64 = 32;

/// A body that runs once for each value of `at` below `count`, with 32 consecutive ones in the lanes of a warp.
pub(super) struct Job<'a> {
    kernel: &'a Kernel,
    at: VarId,
    count: u64,
    body: &'a [Stmt],
    /// The buffers that it loads from, in order, and the one that it stores to.
    pub reads: Vec<u32>,
    pub writes: u32,
}

/// One unit's way through registers.
struct Transfer<'a> {
    bytes: u64,
    offsets: [&'a Expr; 2],
    /// Those of the load, and those of the store.
    guards: [Vec<&'a Expr>; 2],
}

fn call(func: Func, a: &Expr, b: &Expr) -> Expr {
    Expr::Apply(func, vec![a.clone(), b.clone()])
}

/// The element of this type that a load has put in an array.
pub(super) fn loaded_integer(array: VarId, dtype: DType) -> Expr {
    let word = Expr::Element(array, Expr::I32(0).into());
    if dtype == DType::I64 {
        word
    } else {
        Expr::Unpack { dtype, ty: Ty::I64, word: word.into(), part: Expr::I32(0).into() }
    }
}

/// Whether the conditions say just that an integer is in `0..extent`.
pub(super) fn is_in_range(conditions: &[&Expr], place: &Expr, extent: u64) -> bool {
    let wanted = [call(Le, &Expr::I64(0), place), call(Lt, place, &Expr::I64(extent as i64))];
    conditions.iter().flat_map(|own| conjuncts(own)).eq(&wanted)
}

/// Nothing unless the kernel is a list of jobs.
pub(super) fn jobs(kernel: &Kernel) -> Option<Vec<Job<'_>>> {
    let own = kernel.body.iter().filter(|stmt| !matches!(stmt, Stmt::WaitForPrevious | Stmt::LaunchDependents));
    own.map(|stmt| Job::of(kernel, stmt)).collect()
}

impl<'a> Job<'a> {
    fn of(kernel: &'a Kernel, stmt: &'a Stmt) -> Option<Job<'a>> {
        let Stmt::If { condition, then, otherwise } = stmt else { return None };
        let ([Stmt::For { var, from, to, step, body, .. }], []) = (&then[..], &otherwise[..]) else { return None };
        let mut reader = Reader { kernel, symbols: Symbols::new(&[]), given: Vec::new() };
        let Expr::Apply(Le, sides) = conjuncts(condition).first()? else { return None };
        let (first, threads) = (reader.value(&sides[0])?.as_number()?, u64::from(kernel.threads));
        let (end, block) = (first + u64::from(*step) / threads, Expr::Resize(Ty::I64, Expr::Block.into()));
        let has_blocks =
            conjuncts(condition) == [&call(Le, &sides[0], &block), &call(Lt, &block, &Expr::I64(end as i64))];
        let (number, digits) = reader.symbols.position(&[end - first, threads]);
        reader.given = vec![(Expr::Block, digits[0].clone() + first), (Expr::Thread, digits[1].clone())];
        let covers =
            has_blocks && end <= kernel.blocks.into() && step.is_multiple_of(kernel.threads) && reader.is(from, number);

        let (mut reads, mut writes) = (Vec::new(), None);
        for stmt in statements(body) {
            match stmt {
                Stmt::Load { from: Address { space: Space::Global(buffer), .. }, .. } => reads.push(*buffer),
                Stmt::Store { to: Address { space: Space::Global(buffer), .. }, .. } => writes = Some(*buffer),
                Stmt::Load { .. } | Stmt::Store { .. } => return None,
                _ => {}
            }
        }
        Some(Job {
            kernel,
            at: *var,
            count: reader.value(to)?.as_number().filter(|_| covers)?,
            body,
            reads,
            writes: writes?,
        })
    }

    fn reader(&self, symbols: &Symbols) -> Reader<'a> {
        Reader { kernel: self.kernel, symbols: symbols.clone(), given: Vec::new() }
    }

    /// Whether it copies a tensor from one layout to another, of which one at least is whole. Padding gets zeros.
    pub fn copies(&self, [from, to]: [&Dense; 2], symbols: &Symbols) -> Option<()> {
        let (Transfer { bytes, offsets, guards }, mut reader) = (Transfer::of(self.body)?, self.reader(symbols));
        let is_whole = |own: &Dense| own.varying().next().is_none();
        let padded = if is_whole(from) { to } else { from }.any_offset(bytes, &mut reader.symbols)?;
        reader.given.push((Expr::Var(self.at), padded.divided(bytes)?[0].clone()));
        let ((source, is_there), (target, has_room)) = (from.locate(&padded, symbols)?, to.locate(&padded, symbols)?);
        (self.count * bytes == from.padded.bytes()
            && reader.is(offsets[0], source)
            && reader.is(offsets[1], target)
            && reader.hold_where(&guards[0], &[is_there, has_room.clone()].concat())
            && reader.hold_where(&guards[1], &has_room))
        .then_some(())
    }

    /// Whether it puts each row where its index says, unless that is out of range or a later index says so too.
    pub fn scatters(&self, (target, axis): (&Tensor, usize), [index, rows]: [&Tensor; 2]) -> Option<()> {
        let (extent, count) = (target.shape[axis], index.elements());
        let (outer, row_bytes) = (
            target.shape[..axis].iter().product::<u64>(),
            target.bytes() / target.shape[..=axis].iter().product::<u64>(),
        );
        let (shares, mut reader) = (self.count / (count * WARP), self.reader(&Symbols::new(&[])));
        let (at, digits) = reader.symbols.position(&[count, shares, WARP]);
        let [row, share, lane] = <[Polynomial; 3]>::try_from(digits).ok()?;
        reader.given.push((Expr::Var(self.at), at));
        let fits = shares * count * WARP == self.count
            && rows.bytes() == outer * count * row_bytes
            && rows.dtype == target.dtype;

        let (place, rest) = integer(self.body, index.dtype, (&reader, row.clone())).filter(|_| fits)?;
        let (Stmt::If { condition, then, otherwise }, search) = rest.split_last()? else { return None };
        let mut conditions = conjuncts(condition);
        if count > 1 || !search.is_empty() {
            let last = last_alike(search, (&place, index), &mut reader, [&row, &lane])?;
            let Expr::Apply(Eq, sides) = conditions.pop()? else { return None };
            (sides[0] == Expr::Var(last) && reader.is(&sides[1], row.clone())).then_some(())?;
        }
        let ([Stmt::For { var, from, to: Expr::Apply(Min, ends), step, body, .. }], []) = (&then[..], &otherwise[..])
        else {
            return None;
        };
        let Transfer { bytes, offsets, guards } = Transfer::of(body)?;
        let (start, units) = (reader.value(from)? - lane, outer * (row_bytes / bytes));
        let length = (reader.value(&ends[0])? - start.clone()).as_number()?;
        let covers = start == share * length
            && u64::from(*step) == WARP
            && length * shares >= units
            && reader.is(&ends[1], units);

        let (unit, digits) = reader.symbols.position(&[outer, row_bytes / bytes]);
        let goes_to = reader.symbols.below(extent);
        reader.given.extend([(Expr::Var(*var), unit), (place.clone(), goes_to.clone())]);
        let offset =
            |rows: u64, row: Polynomial| (digits[0].clone() * rows + row) * row_bytes + digits[1].clone() * bytes;
        (covers
            && is_in_range(&conditions, &place, extent)
            && row_bytes.is_multiple_of(bytes)
            && guards.iter().all(Vec::is_empty)
            && reader.is(offsets[0], offset(count, row))
            && reader.is(offsets[1], offset(extent, goes_to)))
        .then_some(())
    }
}

/// The element at a position that a body starts by loading, and the rest of the body.
fn integer<'b>(
    body: &'b [Stmt],
    dtype: DType,
    (reader, position): (&Reader, Polynomial),
) -> Option<(Expr, &'b [Stmt])> {
    let [Stmt::Declare(array, _), Stmt::Load { into, from, bytes }, rest @ ..] = body else { return None };
    let is_whole = *into == Registers { array: *array, index: Expr::I32(0) } && u64::from(*bytes) == dtype.bytes();
    let is_declared_again = statements(rest).any(|stmt| matches!(stmt, Stmt::Declare(own, _) if own == array));
    (is_whole && !is_declared_again && reader.is(&from.offset, position * dtype.bytes()))
        .then(|| (loaded_integer(*array, dtype), rest))
}

/// The variable that these statements set to the last row, from this one on, whose index is `place`.
/// Each lane looks through every 32nd row, and then the warp takes the greatest that a lane has found.
fn last_alike(
    body: &[Stmt],
    (place, index): (&Expr, &Tensor),
    reader: &mut Reader,
    [row, lane]: [&Polynomial; 2],
) -> Option<VarId> {
    let [Stmt::Let(last, first), Stmt::For { var, from, to, step, body, .. }, merges @ ..] = body else { return None };
    let (own, later) = (Expr::Var(*last), reader.symbols.below(index.elements()));
    let covers =
        reader.is(first, row.clone()) && reader.is(from, row.clone() + lane.clone()) && reader.is(to, index.elements());
    reader.given.push((Expr::Var(*var), later.clone()));
    let (other, rest) = integer(body, index.dtype, (reader, later))?;
    reader.given.pop();
    let keeps = Stmt::If {
        condition: call(Eq, &other, place),
        then: vec![Stmt::Assign(*last, Expr::Var(*var))],
        otherwise: Vec::new(),
    };
    let Stmt::ShuffleXor { into, .. } = *merges.first()? else { return None };
    let merge = |bit: u32| {
        [
            Stmt::ShuffleXor { into, value: own.clone(), mask: 1 << bit },
            Stmt::Assign(*last, call(Max, &own, &Expr::Var(into))),
        ]
    };
    let is_merged = into != *last && (0..WARP.ilog2()).flat_map(merge).eq(merges.iter().cloned());
    (covers && u64::from(*step) == WARP && rest == [keeps] && is_merged).then_some(*last)
}

impl<'a> Transfer<'a> {
    fn of(body: &'a [Stmt]) -> Option<Transfer<'a>> {
        fn flatten<'a>(body: &'a [Stmt], guards: &[&'a Expr]) -> Vec<(&'a Stmt, Vec<&'a Expr>)> {
            let one = |stmt: &'a Stmt| match stmt {
                Stmt::If { condition, then, otherwise } if otherwise.is_empty() => {
                    flatten(then, &[guards, &[condition]].concat())
                }
                _ => vec![(stmt, guards.to_vec())],
            };
            body.iter().flat_map(one).collect()
        }
        let [(declare, _), (load, of_load), (store, of_store)] = <[_; 3]>::try_from(flatten(body, &[])).ok()?;
        let (
            Stmt::Declare(array, Some(Expr::Word(0))),
            Stmt::Load { into, from, bytes },
            Stmt::Store { to, from: own, bytes: stored },
        ) = (declare, load, store)
        else {
            return None;
        };
        (into.array == *array && (into, bytes) == (own, stored)).then_some(Transfer {
            bytes: (*bytes).into(),
            offsets: [&from.offset, &to.offset],
            guards: [of_load, of_store],
        })
    }
}
