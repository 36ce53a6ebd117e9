//! Evaluates single elements of a program, or of a recipe tile by tile, with every reduction cut short.

use super::field::{Value, hash};
use crate::deadline::Deadline;
use crate::recipe::{digits, passes};
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;
use superopt_ir::dtype::Kind;
use superopt_ir::family::Schedule;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::passes::Reduction;
use superopt_ir::program::{Program, Tensor};
use superopt_ir::recipe::Recipe;
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::scan::Scan;
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// Terms under evaluation within each other, which the deep stack has room for.
const MOST_DEPTH: u32 = 400_000;

#[derive(Clone, Copy)]
pub struct Scale {
    /// How many elements of each reduced axis are kept.
    pub extent: u64,
    /// The most terms to evaluate.
    pub steps: u64,
}

/// The terms of a program or of one piece, and how its reductions run.
struct Unit<'a> {
    terms: &'a Terms,
    tensors: &'a [Tensor],
    /// For a piece, what its tensors are called in the machine.
    names: Option<Vec<TensorId>>,
    schedule: Option<&'a Schedule<u64>>,
    passes: Vec<(Vec<Reduction>, Vec<Index>)>,
}

/// What computes a tensor: a term, and the strides of its axes.
struct Source<'a> {
    unit: Rc<Unit<'a>>,
    digits: Vec<(Axis, i64)>,
    value: TermId,
}

/// The bound axes, innermost last, and the running max of each pass that is under way.
#[derive(Default)]
struct Scope {
    axes: Vec<(Axis, i64)>,
    shifts: Vec<(TermId, Value)>,
}

/// A partial result, and the max that it is shifted by if it is streamed.
#[derive(Clone, Copy)]
struct State {
    max: Value,
    total: Value,
}

pub struct Machine<'a> {
    program: &'a Program,
    sources: FxHashMap<TensorId, Rc<Source<'a>>>,
    /// Tensors that are read as if they were inputs.
    given: FxHashSet<TensorId>,
    /// By a hash of the unit, the term and the scope.
    known: FxHashMap<u64, Value>,
    extent: u64,
    depth: u32,
    deadline: Deadline,
    /// Once this is spent, values mean nothing.
    pub steps_left: u64,
}

impl Scope {
    fn position(&self, axis: Axis) -> i64 {
        self.axes.iter().rev().find(|(bound, _)| *bound == axis).map_or(0, |(_, position)| *position)
    }
}

impl<'a> Machine<'a> {
    /// The definitions as they stand.
    pub fn of_program(program: &'a Program, scale: Scale, deadline: Deadline) -> Self {
        let (terms, tensors) = (&program.terms, &program.tensors[..]);
        let unit = Rc::new(Unit { terms, tensors, names: None, schedule: None, passes: Vec::new() });
        let sources = program.definitions.iter().map(|definition| {
            let stride = |at: usize| definition.axes[at + 1..].iter().map(|axis| axis.extent as i64).product();
            let digits = definition.axes.iter().enumerate().map(|(at, &axis)| (axis, stride(at))).collect();
            (definition.tensor, Rc::new(Source { unit: unit.clone(), digits, value: definition.body }))
        });
        Machine {
            program,
            sources: sources.collect(),
            given: FxHashSet::default(),
            known: FxHashMap::default(),
            extent: scale.extent,
            depth: 0,
            deadline,
            steps_left: scale.steps,
        }
    }

    /// The stores of the fusions. A store that does not cover its tensor leaves it random.
    pub fn of_recipe(recipe: &'a Recipe, scale: Scale, deadline: Deadline) -> Self {
        let mut machine = Machine::of_program(&recipe.program, scale, deadline);
        machine.sources.retain(|_, _| recipe.cuts.is_none());
        let mut on_chip = (recipe.program.tensors.len() as u32..).map(TensorId);
        for cut in recipe.cuts.iter().flatten() {
            let (fusion, mapping) = (&recipe.instances[cut.instance].fusion, &recipe.instances[cut.instance].mapping);
            let names: Vec<TensorId> =
                cut.tensors.iter().copied().chain(&mut on_chip).take(fusion.tensors.len()).collect();
            for (piece, schedule) in fusion.pieces.iter().zip(&mapping.schedules) {
                for (stores, schedule) in [(&piece.prologue, None), (&piece.stores, schedule.as_ref())] {
                    let (terms, tensors, passes) = (&fusion.terms, &fusion.tensors[..], passes(fusion, stores));
                    let unit = Rc::new(Unit { terms, tensors, names: Some(names.clone()), schedule, passes });
                    machine.sources.extend(stores.iter().filter_map(|store| {
                        let digits = digits(&store.offset, fusion.tensor(store.tensor).elements())?;
                        Some((
                            names[store.tensor.0 as usize],
                            Rc::new(Source { unit: unit.clone(), digits, value: store.value }),
                        ))
                    }));
                }
            }
        }
        machine
    }

    /// From now on, reads of just these tensors give random values in place of their own.
    pub fn give(&mut self, tensors: &[TensorId]) {
        (self.given, self.known) = (tensors.iter().copied().collect(), FxHashMap::default());
    }

    fn random(&self, tensor: TensorId, offset: i64) -> Value {
        let bits = hash(&[tensor.0.into(), offset as u64]);
        let dtype = self.program.tensors.get(tensor.0 as usize).map(|tensor| tensor.dtype);
        match dtype.map(|dtype| (dtype, dtype.kind())) {
            Some((_, Kind::Bool)) => Value::Plain(Scalar::Bool(!bits.is_multiple_of(4))),
            Some((dtype, Kind::Int)) => Value::Plain(Scalar::Int((bits % self.extent) as i64).cast(dtype)),
            _ => Value::random(bits),
        }
    }

    pub fn element(&mut self, tensor: TensorId, offset: i64) -> Value {
        let Some(source) = self.sources.get(&tensor).cloned() else { return self.random(tensor, offset) };
        let axes = source.digits.iter().map(|&(axis, stride)| (axis, offset / stride % axis.extent as i64)).collect();
        self.value(&source.unit, source.value, &mut Scope { axes, shifts: Vec::new() })
    }

    fn index(&mut self, unit: &Unit, index: &Index, scope: &mut Scope) -> i64 {
        index.evaluate(&mut |atom| match *atom {
            Atom::Axis(axis) => scope.position(axis),
            Atom::Data(term, extent) => self.value(unit, term, scope).integer().clamp(0, extent as i64 - 1),
            _ => unreachable!("a leaf is an axis or data"),
        })
    }

    fn value(&mut self, unit: &Unit, term: TermId, scope: &mut Scope) -> Value {
        if self.depth == MOST_DEPTH || self.deadline.has_passed_at(self.steps_left) {
            self.steps_left = 0;
        }
        self.depth += 1;
        let value = self.evaluate(unit, term, scope);
        self.depth -= 1;
        value
    }

    fn evaluate(&mut self, unit: &Unit, term: TermId, scope: &mut Scope) -> Value {
        if let Some((_, shift)) = scope.shifts.iter().find(|(max, _)| *max == term) {
            return *shift;
        }
        // Only a later term can contain a running max.
        let shifts = scope.shifts.iter().filter(|(max, _)| *max < term).map(|(_, shift)| shift.key());
        let positions = unit.terms.free(term).iter().map(|&axis| scope.position(axis) as u64);
        let key =
            positions.chain(shifts).fold(hash(&[std::ptr::from_ref(unit) as u64, term.0.into()]), |a, b| hash(&[a, b]));
        if let Some(&known) = self.known.get(&key) {
            return known;
        }
        if self.steps_left == 0 {
            return Value::of(Monoid::Sum.identity(unit.terms.kind(term)));
        }
        self.steps_left -= 1;
        let value = match &unit.terms[term] {
            Term::Const(value) => Value::of(*value),
            Term::Index(index) => return Value::Plain(Scalar::Int(self.index(unit, index, scope))),
            Term::Test(index) => return Value::Plain(Scalar::Bool(self.index(unit, index, scope) >= 0)),
            Term::Read(tensor, indices, _) => {
                let extents = unit.tensors[tensor.0 as usize].shape.iter().map(|&extent| extent as i64).chain([1]);
                let offset = indices
                    .iter()
                    .zip(extents)
                    .fold(0, |at, (index, extent)| at * extent + self.index(unit, index, scope));
                let tensor = unit.names.as_ref().map_or(*tensor, |names| names[tensor.0 as usize]);
                return if self.given.contains(&tensor) {
                    self.random(tensor, offset)
                } else {
                    self.element(tensor, offset)
                };
            }
            Term::Map(func, args) => {
                let mut values = [Value::Plain(Scalar::Int(0)); 3];
                values.iter_mut().zip(args).for_each(|(value, &arg)| *value = self.value(unit, arg, scope));
                if self.steps_left == 0 { values[0] } else { Value::apply(*func, &values[..args.len()]) }
            }
            Term::Scan(scan) => self.scan(unit, scan, scope),
            &Term::Reduce(monoid, axis, body) => {
                match unit.passes.iter().find(|(pass, _)| pass.iter().any(|r| r.term == term)) {
                    Some((pass, masks)) => self.tiled(unit, term, (pass, masks), scope),
                    None => {
                        let all: Vec<i64> = (0..axis.extent.min(self.extent) as i64).collect();
                        self.fold(
                            unit,
                            (monoid, axis, body),
                            Value::of(monoid.identity(unit.terms.kind(term))),
                            &all,
                            scope,
                        )
                    }
                }
            }
        };
        self.known.insert(key, value);
        value
    }

    /// Only the first steps of a scan are kept.
    fn scan(&mut self, unit: &Unit, scan: &Scan, scope: &mut Scope) -> Value {
        let steps = self.index(unit, &scan.position(scan.at.clone()), scope) + i64::from(!scan.exclusive);
        let mut state =
            Vec::from_iter(scan.combine.identity(unit.terms.kind(scan.elements[0])).into_iter().map(Value::of));
        for step in 0..steps.min(self.extent as i64) {
            scope.axes.push((scan.binder, scan.position(step).constant()));
            let element = Vec::from_iter(scan.elements.iter().map(|&own| self.value(unit, own, scope)));
            scope.axes.pop();
            if self.steps_left > 0 {
                state = scan.combine.apply(&state, &element, Value::apply);
            }
        }
        state[state.len() - 1]
    }

    fn fold(
        &mut self,
        unit: &Unit,
        (monoid, axis, body): (Monoid, Axis, TermId),
        start: Value,
        positions: &[i64],
        scope: &mut Scope,
    ) -> Value {
        positions.iter().fold(start, |total, &position| {
            scope.axes.push((axis, position));
            let element = self.value(unit, body, scope);
            scope.axes.pop();
            if self.steps_left == 0 { total } else { Value::apply(monoid.func(), &[total, element]) }
        })
    }

    /// A reduction as a kernel runs it: each thread of each part folds its share of the tiles that no mask rules out,
    /// and then the threads are merged, and the parts. Every size of the mapping that is above 1 becomes 2.
    fn tiled(
        &mut self,
        unit: &Unit,
        term: TermId,
        (pass, masks): (&[Reduction], &[Index]),
        scope: &mut Scope,
    ) -> Value {
        let (leader, own) = (pass[0], *pass.iter().find(|r| r.term == term).unwrap_or(&pass[0]));
        let axis = own.axis;
        let sizes = unit.schedule.map_or([1, 2, 2], |schedule| {
            let tiling = schedule.tiling(axis);
            [schedule.parts(axis), tiling.lanes.size * tiling.warps.size, tiling.registers()]
        });
        let [parts, threads, registers] = sizes.map(|size| size.min(2) as usize);
        let empty = State {
            max: Value::of(Monoid::Max.identity(Kind::Real)),
            total: Value::of(own.monoid.identity(unit.terms.kind(term))),
        };
        let mut states = vec![empty; parts * threads];
        let all: Vec<i64> = (0..axis.extent.min(self.extent) as i64).collect();
        let is_known = |other: &Axis| *other == axis || unit.terms.free(term).contains(other);
        let masks: Vec<&Index> =
            masks.iter().filter(|mask| unit.terms.free_in(&[(*mask).clone()]).iter().all(is_known)).collect();
        for (number, tile) in all.chunks(threads * registers).enumerate() {
            if masks.iter().any(|mask| tile.iter().all(|&at| self.index(unit, &mask.with(axis, &at.into()), scope) < 0))
            {
                continue;
            }
            for (state, share) in states[number % parts * threads..].iter_mut().zip(tile.chunks(registers)) {
                if own.stream.is_some() {
                    let max = self.fold(unit, (leader.monoid, axis, leader.body), state.max, share, scope);
                    *state = State { max, total: rescaled(&own, *state, finite_or_zero(max)) };
                    scope.shifts.push((leader.term, finite_or_zero(max)));
                }
                state.total = self.fold(unit, (own.monoid, axis, own.body), state.total, share, scope);
                scope.shifts.pop_if(|_| own.stream.is_some());
            }
        }
        let blocks: Vec<State> = states.chunks(threads).map(|block| merged(&own, block, finite_or_zero)).collect();
        if self.steps_left == 0 { empty.total } else { merged(&own, &blocks, |max| max).total }
    }
}

fn finite_or_zero(max: Value) -> Value {
    if max.is(f64::NEG_INFINITY) { Value::of(Scalar::real(0.0)) } else { max }
}

fn rescaled(sum: &Reduction, state: State, shift: Value) -> Value {
    let Some(stream) = sum.stream else { return state.total };
    let correction = Value::apply(Func::Exp, &[Value::apply(Func::Sub, &[state.max, shift])]);
    (0..stream.power).fold(state.total, |total, _| Value::apply(Func::Mul, &[total, correction]))
}

fn merged(reduction: &Reduction, states: &[State], shift: fn(Value) -> Value) -> State {
    let max = states.iter().fold(states[0].max, |max, state| Value::apply(Func::Max, &[max, state.max]));
    let totals = states.iter().map(|&state| rescaled(reduction, state, shift(max)));
    State {
        max,
        total: totals.reduce(|a, b| Value::apply(reduction.monoid.func(), &[a, b])).unwrap_or(states[0].total),
    }
}
