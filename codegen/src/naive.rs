//! One plain kernel for each definition, straight from the terms.
//!
//! Tuning checks optimized kernels against these, so they share nothing with the emitter. A thread
//! computes one element, or a warp does where its lanes can share a reduction. All index arithmetic is 64-bit.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::launch::Plan;
use superopt_ir::program::{Definition, Program, Tensor};
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::target::{Arch, Target};
use superopt_ir::term::{TensorId, Term, TermId, Terms};
use superopt_ir::thread::{Address, Expr, Kernel, Parameter, Registers, Space, Stmt, Ty, Var, VarId};

mod scan;

use crate::assemble::{Step, assemble};

const WARP: u64 = 32;
const THREADS: u64 = 256;
const MOST_BLOCKS: u64 = 1 << 16;
/// With fewer elements than this, a thread for each would leave most of a GPU idle.
const FEW_ELEMENTS: u64 = 1 << 12;
/// Roughly: the terms that a multiprocessor evaluates in a cycle, and the cycles of one step of a lone warp's loop.
const TERMS_PER_CYCLE: f64 = 32.0;
const STEP_CYCLES: f64 = 200.0;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rounding {
    /// Every float that is defined is stored in f32, and no cast to 16 bits rounds. Reductions run backwards, so that
    /// the result differs from the others by f32's own rounding as well.
    None,
    Declared,
    /// Also of each product's operands, which tensor cores may round.
    Most,
}

/// The program, definition by definition. With `widen` it rounds to nothing narrower than f32, even in its outputs.
pub fn naive(program: &Program, arch: Arch, widen: bool) -> Plan {
    let rounding = if widen { Rounding::None } else { Rounding::Declared };
    let (tensors, steps) = steps(program, &Vec::from_iter(&program.definitions), rounding);
    assemble(arch, &tensors, &program.inputs, &program.outputs, steps)
}

/// The program's tensors in the types that they have here, and the steps that compute these definitions.
pub(crate) fn steps(program: &Program, definitions: &[&Definition], rounding: Rounding) -> (Vec<Tensor>, Vec<Step>) {
    let mut tensors = program.tensors.clone();
    for definition in definitions.iter().filter(|_| rounding == Rounding::None) {
        let dtype = &mut tensors[definition.tensor.0 as usize].dtype;
        *dtype = widened(*dtype);
    }
    let mut distinct: FxHashSet<Arc<Kernel>> = FxHashSet::default();
    let mut steps = Vec::new();
    for definition in definitions.iter().filter(|d| program.tensor(d.tensor).elements() > 0) {
        let step = Builder::new(&program.terms, &tensors, definition, rounding).step(definition);
        let kernel = distinct.get(&step.kernel).cloned().unwrap_or(step.kernel);
        distinct.insert(kernel.clone());
        steps.push(Step { kernel, tensors: step.tensors });
    }
    (tensors, steps)
}

/// The order of magnitude of the plan's time.
pub fn predicted_us(program: &Program, target: &Target) -> f64 {
    program.definitions.iter().map(|definition| definition_us(program, definition, target)).sum()
}

/// A kernel is bound by its work, or by its longest loop.
pub(crate) fn definition_us(program: &Program, definition: &Definition, target: &Target) -> f64 {
    let terms = &program.terms;
    let steps = |term: TermId| -> f64 {
        let reduced = terms.free(term).iter().filter(|axis| !definition.axes.contains(axis));
        reduced.map(|axis| axis.extent as f64).product()
    };
    let steps = Vec::from_iter(terms.reachable([definition.body]).into_iter().map(steps));
    let work = program.tensor(definition.tensor).elements() as f64 * steps.iter().sum::<f64>();
    let longest = steps.into_iter().fold(0.0, f64::max);
    let (work, longest) = match terms.as_scan(definition.body) {
        Some(scan) => (work / scan.binder.extent as f64, longest),
        None => (work, longest / WARP as f64),
    };
    let cycles = (work / (TERMS_PER_CYCLE * target.multiprocessors as f64)).max(longest * STEP_CYCLES);
    target.launch_us + cycles / target.cycles_per_us
}

fn widened(dtype: DType) -> DType {
    if dtype.kind() == Kind::Real { DType::F32 } else { dtype }
}

struct Builder<'a> {
    terms: &'a Terms,
    tensors: &'a [Tensor],
    rounding: Rounding,
    /// The kernel's buffers; the first is the tensor that it defines.
    buffers: Vec<TensorId>,
    vars: Vec<Var>,
}

/// A body under construction, and what is known in it.
#[derive(Default)]
struct Scope {
    body: Vec<Stmt>,
    axes: FxHashMap<Axis, Expr>,
    values: FxHashMap<TermId, Expr>,
    /// The lane's number, while all lanes of the warp work on the same values.
    lane: Option<Expr>,
}

impl<'a> Builder<'a> {
    fn new(terms: &'a Terms, tensors: &'a [Tensor], definition: &Definition, rounding: Rounding) -> Self {
        Builder { terms, tensors, rounding, buffers: vec![definition.tensor], vars: Vec::new() }
    }

    fn widens(&self) -> bool {
        self.rounding == Rounding::None
    }

    fn tensor(&self, tensor: TensorId) -> &'a Tensor {
        &self.tensors[tensor.0 as usize]
    }

    fn step(mut self, definition: &Definition) -> Step {
        let result = self.tensor(definition.tensor);
        let scan = self.terms.as_scan(definition.body);
        let along = scan.and_then(|scan| scan.at.as_axis());
        let items = result.elements() / along.map_or(1, |axis| axis.extent);
        let suits_lanes = |term| scan.is_none() && self.suits_lanes(term);
        let by_warp = self.terms.reachable([definition.body]).into_iter().any(suits_lanes);
        let lanes = if by_warp { WARP } else { 1 };
        let blocks = items.div_ceil(THREADS / lanes).min(MOST_BLOCKS);
        let wide = |value| Expr::Resize(Ty::I64, Box::new(value));

        let element = self.var("element", Ty::I64, None);
        let lane = by_warp.then(|| remainder(wide(Expr::Thread), WARP as i64));
        let mut scope = Scope { lane, ..Scope::default() };
        let mut stride = items;
        for &axis in definition.axes.iter().filter(|&&axis| Some(axis) != along) {
            stride /= axis.extent;
            let digit = remainder(quotient(Expr::Var(element), stride as i64), axis.extent as i64);
            let digit = self.bind(&mut scope, "i", Ty::I64, digit);
            scope.axes.insert(axis, digit);
        }
        let store = match scan {
            Some(scan) => self.scan_line(&scope, definition, scan),
            None => {
                let value = self.evaluate(&mut scope, definition.body);
                self.store(result.dtype, Expr::Var(element), value)
            }
        };
        match scope.lane {
            Some(lane) => {
                let condition = apply(Func::Eq, lane, Expr::I64(0));
                scope.body.push(Stmt::If { condition, then: store, otherwise: Vec::new() });
            }
            None => scope.body.extend(store),
        }

        let thread = apply(Func::Add, scaled(wide(Expr::Block), THREADS as i64), wide(Expr::Thread));
        let (from, to) = (quotient(thread, lanes as i64), Expr::I64(items as i64));
        let parameter = |position| Parameter {
            name: if position == 0 { "result".into() } else { format!("operand{position}") },
            written: position == 0,
            constant: false,
        };
        let kernel = Kernel {
            description: format!(
                "One operation as written, a {} for each {}.",
                if by_warp { "warp" } else { "thread" },
                if scan.is_some() { "line" } else { "element" }
            ),
            buffers: (0..self.buffers.len()).map(parameter).collect(),
            maps: Vec::new(),
            blocks: blocks as u32,
            threads: THREADS as u32,
            cluster: 1,
            shared_bytes: 0,
            resident_blocks: 1,
            dependent: false,
            body: vec![repeat(element, from, to, blocks * THREADS / lanes, scope.body)],
            vars: self.vars,
        };
        Step { kernel: Arc::new(kernel), tensors: self.buffers }
    }

    /// Whether this is a reduction for a warp to share: a long one, either along memory or for few results.
    fn suits_lanes(&self, term: TermId) -> bool {
        let Term::Reduce(_, axis, body) = self.terms[term] else { return false };
        let stride = |part: TermId| match &self.terms[part] {
            Term::Read(tensor, indices, _) => Index::flatten(indices, &self.tensor(*tensor).shape).stride(axis),
            _ => None,
        };
        let along_memory = || self.terms.reachable([body]).into_iter().filter_map(stride).all(|s| s.abs() <= 1);
        axis.extent >= WARP && (self.tensor(self.buffers[0]).elements() < FEW_ELEMENTS || along_memory())
    }

    fn var(&mut self, name: &str, ty: Ty, len: Option<u32>) -> VarId {
        self.vars.push(Var { name: name.into(), ty, len });
        VarId(self.vars.len() as u32 - 1)
    }

    fn bind(&mut self, scope: &mut Scope, name: &str, ty: Ty, value: Expr) -> Expr {
        let var = self.var(name, ty, None);
        scope.body.push(Stmt::Let(var, value));
        Expr::Var(var)
    }

    /// Computes a term, operands first. Only reductions recurse, so a long chain cannot overflow the stack.
    fn evaluate(&mut self, scope: &mut Scope, root: TermId) -> Expr {
        let mut pending = vec![root];
        while let Some(&term) = pending.last() {
            let mut missing =
                if let Term::Reduce(..) = self.terms[term] { Vec::new() } else { self.terms[term].operands() };
            missing.retain(|operand| !scope.values.contains_key(operand));
            if scope.values.contains_key(&term) {
                pending.pop();
            } else if missing.is_empty() {
                let value = self.compute(scope, term);
                scope.values.insert(term, value);
            } else {
                pending.extend(missing);
            }
        }
        scope.values[&root].clone()
    }

    fn compute(&mut self, scope: &mut Scope, term: TermId) -> Expr {
        let terms = self.terms;
        let value = match &terms[term] {
            Term::Const(value) => return constant(*value),
            Term::Index(index) => scope.index(index),
            Term::Test(index) => apply(Func::Le, Expr::I64(0), scope.index(index)),
            Term::Read(tensor, indices, _) => self.load(scope, *tensor, indices, self.tensor(*tensor).dtype),
            // Widening a NaN may change its payload.
            Term::Map(Func::Bits(dtype), args)
                if let Term::Read(tensor, indices, _) = &terms[args[0]]
                    && self.tensor(*tensor).dtype == *dtype =>
            {
                let word = self.load(scope, *tensor, indices, DType::I32);
                apply(Func::And, word, Expr::I64((1 << dtype.bits()) - 1))
            }
            Term::Map(Func::Fit(_), args) if self.rounding != Rounding::Most => return scope.values[&args[0]].clone(),
            Term::Map(func, args) => {
                let func = match *func {
                    Func::Cast(dtype) if self.widens() && dtype.is_half() => Func::Cast(DType::F32),
                    Func::Fit(dtype) => Func::Cast(dtype),
                    func => func,
                };
                Expr::Apply(func, args.iter().map(|arg| scope.values[arg].clone()).collect())
            }
            Term::Reduce(monoid, axis, body) => return self.reduce(scope, term, *monoid, *axis, *body),
            Term::Scan(_) => unreachable!("a scan is a whole body"),
        };
        self.bind(scope, "v", register(terms.kind(term)), value)
    }

    /// Computes, ahead of a reduction's loop, its parts that no binder inside it affects.
    fn hoist(&mut self, scope: &mut Scope, reduction: TermId) {
        let terms = self.terms;
        let parts = terms.reachable([reduction]);
        let binder = |&part: &TermId| if let Term::Reduce(_, axis, _) = terms[part] { Some(axis) } else { None };
        let binders: Vec<Axis> = parts.iter().filter_map(binder).collect();
        for &part in parts.iter().filter(|&&part| part != reduction) {
            if !terms.free(part).iter().any(|axis| binders.contains(axis)) {
                self.evaluate(scope, part);
            }
        }
    }

    /// A thread's n values are taken in runs of about √n, which keeps long sums accurate.
    fn reduce(&mut self, scope: &mut Scope, term: TermId, monoid: Monoid, axis: Axis, body: TermId) -> Expr {
        self.hoist(scope, term);
        let lane = scope.lane.clone().filter(|_| self.suits_lanes(term));
        let lanes = if lane.is_some() { WARP } else { 1 };
        let run = lanes * axis.extent.div_ceil(lanes).isqrt().clamp(32, 1 << 20);
        let (extent, kind) = (axis.extent as i64, self.terms.kind(body));
        let [start, position] = ["start", "position"].map(|name| self.var(name, Ty::I64, None));
        let [total, partial] = ["total", "partial"].map(|name| self.var(name, register(kind), None));
        let empty = |var| Stmt::Let(var, constant(monoid.identity(kind)));
        let merge = |var, value| Stmt::Assign(var, apply(monoid.func(), Expr::Var(var), value));

        let mut inner = Scope {
            body: Vec::new(),
            axes: scope.axes.clone(),
            values: scope.values.clone(),
            lane: scope.lane.clone().filter(|_| lane.is_none()),
        };
        inner.values.retain(|&known, _| !self.terms.free(known).contains(&axis));
        let backwards = apply(Func::Sub, Expr::I64(extent - 1), Expr::Var(position));
        inner.axes.insert(axis, if self.widens() { backwards } else { Expr::Var(position) });
        let value = self.evaluate(&mut inner, body);
        inner.body.push(merge(partial, value));

        let from = lane.into_iter().fold(Expr::Var(start), |start, lane| apply(Func::Add, start, lane));
        let to = apply(Func::Min, apply(Func::Add, Expr::Var(start), Expr::I64(run as i64)), Expr::I64(extent));
        let one_run =
            vec![empty(partial), repeat(position, from, to, lanes, inner.body), merge(total, Expr::Var(partial))];
        scope.body.extend([empty(total), repeat(start, Expr::I64(0), Expr::I64(extent), run, one_run)]);
        for bit in 0..lanes.ilog2() {
            let other = self.var("other", register(kind), None);
            scope.body.push(Stmt::ShuffleXor { into: other, value: Expr::Var(total), mask: 1 << bit });
            scope.body.push(merge(total, Expr::Var(other)));
        }
        Expr::Var(total)
    }

    /// An element's bytes, with zeros above, as a value of `seen`.
    fn load(&mut self, scope: &mut Scope, id: TensorId, indices: &[Index], seen: DType) -> Expr {
        let Tensor { shape, dtype, .. } = self.tensor(id);
        let buffer = self.buffers.iter().position(|&known| known == id).unwrap_or_else(|| {
            self.buffers.push(id);
            self.buffers.len() - 1
        });
        let from = address(buffer, scope.index(&Index::flatten(indices, shape)), *dtype);
        let array = self.var("loaded", carrier(seen), Some(1));
        scope.body.push(Stmt::Declare(array, None));
        scope.body.push(Stmt::Load {
            into: Registers { array, index: Expr::I32(0) },
            from,
            bytes: dtype.bytes() as u32,
        });
        let loaded = Expr::Element(array, Box::new(Expr::I32(0)));
        if carrier(seen) != Ty::Word {
            return loaded;
        }
        Expr::Unpack { dtype: seen, ty: register(seen.kind()), word: Box::new(loaded), part: Box::new(Expr::I32(0)) }
    }

    fn store(&mut self, dtype: DType, element: Expr, value: Expr) -> Vec<Stmt> {
        let array = self.var("stored", carrier(dtype), Some(1));
        let value = if carrier(dtype) == Ty::Word { Expr::Pack(dtype, vec![value]) } else { value };
        let from = Registers { array, index: Expr::I32(0) };
        vec![
            Stmt::Declare(array, Some(value)),
            Stmt::Store { to: address(0, element, dtype), from, bytes: dtype.bytes() as u32 },
        ]
    }
}

impl Scope {
    fn index(&self, index: &Index) -> Expr {
        let parts = index.parts().iter().map(|(atom, coefficient)| {
            let value = match atom {
                Atom::Axis(axis) => self.axes[axis].clone(),
                Atom::Data(term, _) => self.values[term].clone(),
                Atom::Div(inner, by) => apply(Func::FloorDiv, self.index(inner), Expr::I64(*by)),
                Atom::Mod(inner, by) => apply(Func::Mod, self.index(inner), Expr::I64(*by)),
            };
            scaled(value, *coefficient)
        });
        let offset = (index.constant() != 0).then(|| Expr::I64(index.constant()));
        parts.chain(offset).reduce(|sum, part| apply(Func::Add, sum, part)).unwrap_or(Expr::I64(0))
    }
}

/// The register type that values of a kind are computed in.
fn register(kind: Kind) -> Ty {
    match kind {
        Kind::Bool => Ty::Bool,
        Kind::Int => Ty::I64,
        Kind::Real => Ty::F32,
    }
}

/// The register type that elements travel to and from memory in.
fn carrier(dtype: DType) -> Ty {
    if matches!(dtype, DType::F32 | DType::I64) { register(dtype.kind()) } else { Ty::Word }
}

fn constant(value: Scalar) -> Expr {
    match value {
        Scalar::Bool(value) => Expr::Bool(value),
        Scalar::Int(value) => Expr::I64(value),
        Scalar::Real(_) => Expr::float(value.to_f64() as f32),
    }
}

fn apply(func: Func, a: Expr, b: Expr) -> Expr {
    Expr::Apply(func, vec![a, b])
}

fn scaled(value: Expr, factor: i64) -> Expr {
    if factor == 1 { value } else { apply(Func::Mul, value, Expr::I64(factor)) }
}

fn quotient(value: Expr, by: i64) -> Expr {
    if by == 1 { value } else { Expr::Quotient(Box::new(value), by) }
}

fn remainder(value: Expr, by: i64) -> Expr {
    Expr::Remainder(Box::new(value), by)
}

fn address(buffer: usize, element: Expr, dtype: DType) -> Address {
    Address { space: Space::Global(buffer as u32), offset: scaled(element, dtype.bytes() as i64) }
}

fn repeat(var: VarId, from: Expr, to: Expr, step: u64, body: Vec<Stmt>) -> Stmt {
    Stmt::For { var, from, to, step: step as u32, unroll: false, body }
}
