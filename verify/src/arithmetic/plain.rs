//! The arithmetic of the plain lowering, in which each variable is set once and stands for one term.
//!
//! Its loops have one form, so they are recognised whole. The data-flow proof has shown that its stores write each
//! element once.

use super::pointwise::are_same;
use crate::error::ensure;
use crate::flow::{affine, block_axis, bytes};
use crate::obligation::{Answer, Obligation};
use crate::script::Script;
use rustc_hash::FxHashMap;
use superopt_ir::dtype::DType;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::launch::{Buffer, Plan};
use superopt_ir::program::{Definition, Program};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::scan::{Combine, Scan};
use superopt_ir::term::{TensorId, Term, TermId};
use superopt_ir::thread::{Address, Expr, Kernel, Registers, Space, Stmt, Ty, VarId};

const WARP: u32 = 32;
/// The axes that stand for loops' counters start here, clear of those of terms.
const FIRST_COUNTER: u32 = 1 << 31;

/// The index that each of a term's axes is at.
type At = [(Axis, Index)];

#[derive(Clone)]
enum Meaning<'k> {
    Let(&'k Expr),
    Counter(Index),
    Loaded(&'k Address, u32),
    /// The summand is taken once for each value of the counter.
    Total {
        func: Func,
        identity: &'k Expr,
        counter: Axis,
        summand: &'k Expr,
    },
}

/// A loop over `0..extent` in runs, and one within each run, whose steps so many lanes share out.
struct Runs<'k> {
    counter: VarId,
    extent: i64,
    lanes: u32,
    before: &'k [Stmt],
    body: &'k [Stmt],
    after: &'k [Stmt],
}

/// Whether a variable holds a term at these coordinates.
type Question = (VarId, TermId, Vec<(Axis, Index)>);

struct Plain<'k> {
    program: &'k Program,
    kernel: &'k Kernel,
    assigned: Vec<bool>,
    tensors: Vec<Option<TensorId>>,
    meanings: FxHashMap<VarId, Meaning<'k>>,
    answers: FxHashMap<Question, bool>,
    asked: Vec<Obligation>,
}

/// Gives what Z3 proved on the way.
pub(super) fn check(program: &Program, plan: &Plan) -> Result<Vec<Obligation>, String> {
    let mut held = FxHashMap::from_iter((0..).map(Buffer::Input).zip(program.inputs.iter().copied()));
    let (mut launches, mut asked) = (plan.launches.iter().enumerate(), Vec::new());
    for definition in program.definitions.iter().filter(|own| program.tensor(own.tensor).elements() > 0) {
        let (result, (number, launch)) =
            (program.tensor(definition.tensor), launches.next().ok_or("a launch is missing")?);
        let tensors = launch.buffers.iter().map(|own| held.get(own).copied()).collect();
        let (meanings, answers) = Default::default();
        let mut plain = Plain {
            program,
            kernel: &launch.kernel,
            assigned: launch.kernel.assigned(),
            tensors,
            meanings,
            answers,
            asked,
        };
        let writes_first = launch.kernel.buffers.iter().enumerate().all(|(at, own)| own.written == (at == 0))
            && launch.buffers.first().is_some_and(|&own| bytes(plan, own) == Ok(result.bytes()));
        let is_right = writes_first && plain.defines(definition).is_some();
        ensure(is_right, || format!("the code does not compute {:?}, in launch {number}", result.name))?;
        held.insert(launch.buffers[0], definition.tensor);
        asked = plain.asked;
    }
    let is_held = |(buffer, output): (Buffer, &TensorId)| {
        program.tensor(*output).bytes() == 0 || held.get(&buffer) == Some(output)
    };
    let has_outputs = (0..).map(Buffer::Output).zip(&program.outputs).all(is_held);
    ensure(has_outputs && launches.next().is_none(), || "the launches do not end with the outputs".into())
        .map(|()| asked)
}

fn call(func: Func, args: &[Expr]) -> Expr {
    Expr::Apply(func, args.to_vec())
}

fn is_constant(expr: &Expr, value: Scalar) -> bool {
    let own = match *expr {
        Expr::Bool(holds) => Scalar::Bool(holds),
        Expr::I64(number) => Scalar::Int(number),
        Expr::F32(bits) => Scalar::real(f32::from_bits(bits).into()),
        _ => return false,
    };
    are_same(own, value)
}

fn lane() -> Expr {
    Expr::Remainder(Expr::Resize(Ty::I64, Expr::Thread.into()).into(), WARP.into())
}

impl<'k> Runs<'k> {
    fn of(stmt: &'k Stmt) -> Option<Runs<'k>> {
        let Stmt::For { var: start, from: Expr::I64(0), to: Expr::I64(extent), step: run, body: outer, .. } = stmt
        else {
            return None;
        };
        let at = outer.iter().position(|own| matches!(own, Stmt::For { .. }))?;
        let Stmt::For { var, from, to, step: lanes, body, .. } = &outer[at] else { return None };
        let (start, length) = (Expr::Var(*start), Expr::I64((*run).into()));
        let first = if *lanes == WARP { call(Func::Add, &[start.clone(), lane()]) } else { start.clone() };
        let end = call(Func::Min, &[call(Func::Add, &[start, length]), Expr::I64(*extent)]);
        ([1, WARP].contains(lanes) && (from, to) == (&first, &end)).then(|| Runs {
            counter: *var,
            extent: *extent,
            lanes: *lanes,
            before: &outer[..at],
            body,
            after: &outer[at + 1..],
        })
    }
}

impl<'k> Plain<'k> {
    fn defines(&mut self, definition: &Definition) -> Option<()> {
        let (terms, result) = (&self.program.terms, self.program.tensor(definition.tensor));
        let [Stmt::For { var, from, to: Expr::I64(items), body, .. }] = &self.kernel.body[..] else { return None };
        let scan = terms.as_scan(definition.body);
        let flattened = |axes: &[Axis]| axes.iter().fold(Index::from(0), |all, &axis| all * axis.extent as i64 + axis);
        let own = Vec::from_iter(
            definition.axes.iter().copied().filter(|&axis| scan.is_none_or(|scan| scan.at.as_axis() != Some(axis))),
        );
        self.mean(*var, Meaning::Counter(flattened(&own))).filter(|()| *items == flattened(&own).range().1 + 1)?;

        let (warp, lane) =
            (Axis { name: 1, extent: (self.kernel.threads / WARP).into() }, Axis { name: 2, extent: WARP.into() });
        let mut symbols = |expr: &Expr| match expr {
            Expr::Block => Some(block_axis(self.kernel).into()),
            Expr::Thread => Some(Index::from(warp) * WARP.into() + lane),
            _ => None,
        };
        let is_uniform = evaluate(from, &mut symbols).is_some_and(|own| !own.mentions(lane));
        let (mut rest, mut at) =
            (self.read(body, is_uniform)?, Vec::from_iter(own.iter().map(|&axis| (axis, axis.into()))));
        if let [Stmt::If { then, otherwise, .. }] = rest
            && otherwise.is_empty()
            && scan.is_none()
        {
            rest = then;
        }
        let stored = match scan {
            Some(scan) => self.scans(rest, scan, result.dtype, &mut at)?,
            None => Some(stored(rest, result.dtype)?).filter(|(value, _)| self.is_term(value, definition.body, &at))?,
        };
        self.is_index(stored.1, &(flattened(&definition.axes) * result.dtype.bytes() as i64), &at).then_some(())
    }

    fn mean(&mut self, var: VarId, meaning: Meaning<'k>) -> Option<()> {
        self.meanings.insert(var, meaning).is_none().then_some(())
    }

    /// Takes in the statements at the start of a body that set variables once, and gives the rest.
    /// With `is_uniform`, all lanes of a warp run them for the same coordinates.
    fn read(&mut self, mut body: &'k [Stmt], is_uniform: bool) -> Option<&'k [Stmt]> {
        loop {
            body = match body {
                [Stmt::Let(var, value), rest @ ..] if !self.assigned[var.0 as usize] => {
                    self.mean(*var, Meaning::Let(value)).map(|()| rest)?
                }
                [Stmt::Declare(array, None), Stmt::Load { into, from, bytes }, rest @ ..]
                    if *into == first_of(*array) =>
                {
                    self.mean(*array, Meaning::Loaded(from, *bytes)).map(|()| rest)?
                }
                [Stmt::Let(total, identity), runs, rest @ ..]
                    if let Some(runs) = Runs::of(runs)
                        && let Some((Stmt::Assign(partial, Expr::Apply(func, both)), inner)) =
                            runs.body.split_last()
                        && runs.before == [Stmt::Let(*partial, identity.clone())]
                        && !inner.iter().any(|own| matches!(own, Stmt::Store { .. })) =>
                {
                    let merge = |into: VarId, other: VarId| {
                        Stmt::Assign(into, call(*func, &[Expr::Var(into), Expr::Var(other)]))
                    };
                    let counter = self.count(&runs)?;
                    let is_reduction = runs.after == [merge(*total, *partial)]
                        && both.len() == 2
                        && both[0] == Expr::Var(*partial)
                        && total != partial;
                    (is_reduction
                        && (is_uniform || runs.lanes == 1)
                        && self.read(inner, is_uniform && runs.lanes == 1)?.is_empty())
                    .then_some(())?;
                    let (merges, rest) = rest.split_at_checked(2 * runs.lanes.ilog2() as usize)?;
                    let is_merged = (0..).zip(merges.chunks(2)).all(|(bit, pair)| {
                        matches!(pair[0], Stmt::ShuffleXor { into, value: Expr::Var(own), mask } if (own, mask) == (*total, 1 << bit) && into != own && pair[1] == merge(own, into))
                    });
                    self.mean(*total, Meaning::Total { func: *func, identity, counter, summand: &both[1] })
                        .filter(|()| is_merged)
                        .map(|()| rest)?
                }
                _ => return Some(body),
            };
        }
    }

    fn count(&mut self, runs: &Runs) -> Option<Axis> {
        let counter = Axis { name: FIRST_COUNTER + runs.counter.0, extent: runs.extent.try_into().ok()? };
        self.mean(runs.counter, Meaning::Counter(counter.into())).map(|()| counter)
    }

    /// Each step adds its element to the run's state, and stores that after the earlier runs'. Gives that store.
    fn scans(
        &mut self,
        body: &'k [Stmt],
        scan: &Scan,
        dtype: DType,
        at: &mut Vec<(Axis, Index)>,
    ) -> Option<(&'k Expr, &'k Expr)> {
        let (identity, width) =
            (scan.combine.identity(self.program.terms.kind(scan.elements[0])), scan.combine.width());
        let empty = |starts: &[Stmt]| {
            let own = starts.iter().zip(&identity).map(|(stmt, &value)| {
                if let Stmt::Let(var, own) = stmt
                    && is_constant(own, value)
                {
                    Some(*var)
                } else {
                    None
                }
            });
            own.collect::<Option<Vec<_>>>()
                .filter(|own| starts.len() == width && own.windows(2).all(|pair| pair[0] != pair[1]))
        };
        let (last, starts) = body.split_last()?;
        let runs = Runs::of(last).filter(|own| own.lanes == 1 && own.extent as u64 == scan.binder.extent)?;
        let (total, partial, position) = (empty(starts)?, empty(runs.before)?, scan.position(self.count(&runs)?));
        let values = |state: &[VarId]| Vec::from_iter(state.iter().copied().map(Expr::Var));
        let combined = |state: &[VarId], later: &[Expr]| scan.combine.apply(&values(state), later, call);
        let merge = |state: &[VarId], later: &[Expr]| {
            Vec::from_iter(state.iter().zip(combined(state, later)).rev().map(|(&var, own)| Stmt::Assign(var, own)))
        };

        let (first, second) = self.read(runs.body, false)?.split_at_checked(if scan.exclusive { 2 } else { width })?;
        let (step, store) = if scan.exclusive { (second, first) } else { (first, second) };
        let Stmt::Assign(_, update) = step.first()? else { return None };
        let elements = match scan.combine {
            Combine::Monoid(_) => vec![update.operands().last()?],
            Combine::LogSumExp => vec![update.operands().last()?.operands().last()?],
            Combine::Linear => vec![update.operands().next()?.operands().last()?, update.operands().last()?],
        };
        let inside = [&at[..], &[(scan.binder, position.clone())]].concat();
        at.push((scan.at.as_axis()?, position));
        let (value, offset) = stored(store, dtype)?;
        (total.iter().all(|own| !partial.contains(own))
            && step == merge(&partial, &Vec::from_iter(elements.iter().copied().cloned()))
            && runs.after == merge(&total, &values(&partial))
            && combined(&total, &values(&partial)).last() == Some(value)
            && elements.iter().zip(&scan.elements).all(|(own, &term)| self.is_term(own, term, &inside)))
        .then_some((value, offset))
    }

    fn is_term(&mut self, expr: &'k Expr, term: TermId, at: &At) -> bool {
        let terms = &self.program.terms;
        let var = match (expr, &terms[term]) {
            (_, Term::Map(Func::Fit(_), args)) => return self.is_term(expr, args[0], at),
            (_, Term::Const(value)) => return is_constant(expr, *value),
            (Expr::Var(var), _) => *var,
            _ => return false,
        };
        // The last binding of an axis is the innermost.
        let own = terms.free(term).iter().map(|&axis| at.iter().rfind(|(own, _)| *own == axis).cloned());
        let Some(key) = own.collect::<Option<Vec<_>>>().map(|at| (var, term, at)) else { return false };
        let answer = self.answers.get(&key).copied().unwrap_or_else(|| self.stands_for(var, term, &key.2).is_some());
        *self.answers.entry(key).or_insert(answer)
    }

    fn stands_for(&mut self, var: VarId, term: TermId, at: &At) -> Option<()> {
        let terms = &self.program.terms;
        let holds = match (self.meanings.get(&var)?.clone(), &terms[term]) {
            (Meaning::Let(own), Term::Index(index)) => self.is_index(own, index, at),
            (Meaning::Let(Expr::Apply(Func::Le, sides)), Term::Test(index)) => {
                sides[0] == Expr::I64(0) && self.is_index(&sides[1], index, at)
            }
            (Meaning::Let(own), Term::Read(tensor, ..)) => {
                self.is_read(own, (term, self.program.tensor(*tensor).dtype), at)
            }
            (Meaning::Let(Expr::Apply(Func::And, both)), Term::Map(Func::Bits(dtype), args)) => {
                let is_its_own =
                    matches!(terms[args[0]], Term::Read(tensor, ..) if self.program.tensor(tensor).dtype == *dtype);
                is_its_own
                    && both[1] == Expr::I64((1 << dtype.bits()) - 1)
                    && self.is_read(&both[0], (args[0], DType::I32), at)
            }
            (Meaning::Let(Expr::Apply(own, operands)), Term::Map(func, args)) => {
                own == func && operands.iter().zip(args).all(|(own, &arg)| self.is_term(own, arg, at))
            }
            (Meaning::Total { func, identity, counter, summand }, &Term::Reduce(monoid, axis, body)) => {
                (func, counter.extent) == (monoid.func(), axis.extent)
                    && is_constant(identity, monoid.identity(terms.kind(term)))
                    && self.is_term(summand, body, &[at, &[(axis, counter.into())]].concat())
            }
            _ => false,
        };
        holds.then_some(())
    }

    /// The expression has the bytes of a read, with zeros above, as a value of `seen`.
    fn is_read(&mut self, expr: &'k Expr, (read, seen): (TermId, DType), at: &At) -> bool {
        let Term::Read(tensor, indices, _) = &self.program.terms[read] else { return false };
        let register = match expr {
            Expr::Unpack { dtype, ty, word, part }
                if (*dtype, *ty, &**part) == (seen, Ty::of(seen.kind()), &Expr::I32(0)) =>
            {
                word
            }
            _ if matches!(seen, DType::F32 | DType::I64) && self.kernel.type_of(expr) == Ty::of(seen.kind()) => expr,
            _ => return false,
        };
        let Expr::Element(array, slot) = register else { return false };
        let Some(&Meaning::Loaded(Address { space: Space::Global(buffer), offset }, bytes)) = self.meanings.get(array)
        else {
            return false;
        };
        let own = self.program.tensor(*tensor);
        (**slot == Expr::I32(0)
            && self.tensors[*buffer as usize] == Some(*tensor)
            && u64::from(bytes) == own.dtype.bytes())
            && self.is_index(offset, &(Index::flatten(indices, &own.shape) * bytes.into()), at)
    }

    fn is_index(&mut self, expr: &'k Expr, index: &Index, at: &At) -> bool {
        let mut data = Vec::new();
        index.walk(&mut |atom| {
            data.extend(if let Atom::Data(term, _) = atom { Some((*term, atom.clone())) } else { None })
        });
        let wanted = index
            .substitute(&mut |atom| at.iter().rfind(|(axis, _)| *atom == Atom::Axis(*axis)).map(|(_, at)| at.clone()));
        let Some(own) = self.index(expr, &data, at) else { return false };
        own == wanted || {
            let mut script = Script::default();
            let goal = format!("(= {} {})", script.index(&own), script.index(&wanted));
            let claim = script.claim("arithmetic: two forms of an index are equal".into(), &goal);
            let is_proved = claim.prove() == Answer::Proved;
            self.asked.extend(is_proved.then_some(claim));
            is_proved
        }
    }

    fn index(&mut self, expr: &'k Expr, data: &[(TermId, Atom)], at: &At) -> Option<Index> {
        evaluate(expr, &mut |expr| {
            let Expr::Var(var) = expr else { return None };
            match (data.iter().find(|(term, _)| self.is_term(expr, *term, at)), self.meanings.get(var)?.clone()) {
                (Some((_, atom)), _) => Some(atom.clone().into()),
                (_, Meaning::Counter(index)) => Some(index),
                (_, Meaning::Let(own)) => self.index(own, &[], at),
                _ => None,
            }
        })
    }
}

/// Arithmetic in 64 bits on what `leaf` has a value for, if no dividend is negative.
fn evaluate<'k>(expr: &'k Expr, leaf: &mut dyn FnMut(&'k Expr) -> Option<Index>) -> Option<Index> {
    leaf(expr).or_else(|| {
        let operands = expr.operands().map(|own| evaluate(own, leaf)).collect::<Option<Vec<_>>>()?;
        let is_defined = match expr {
            Expr::Quotient(..) | Expr::Remainder(..) => operands[0].range().0 >= 0,
            _ => !matches!(expr, Expr::I32(_) | Expr::Resize(Ty::I32, _)),
        };
        affine(expr, &operands).filter(|_| is_defined)
    })
}

fn first_of(array: VarId) -> Registers {
    Registers { array, index: Expr::I32(0) }
}

/// The value that these statements store to the first buffer as one element of a type, and its byte offset.
fn stored(body: &[Stmt], dtype: DType) -> Option<(&Expr, &Expr)> {
    let [
        Stmt::Declare(array, Some(value)),
        Stmt::Store { to: Address { space: Space::Global(0), offset }, from, bytes },
    ] = body
    else {
        return None;
    };
    let value = match value {
        Expr::Pack(own, parts) if *own == dtype => parts.first()?,
        _ => matches!(dtype, DType::F32 | DType::I64).then_some(value)?,
    };
    (*from == first_of(*array) && u64::from(*bytes) == dtype.bytes()).then_some((value, offset))
}
