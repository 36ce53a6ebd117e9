//! Evaluates a program in `f64`.

use crate::interpret::Precision;
use rustc_hash::FxHashMap;
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::program::{Definition, Program};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::scan::Scan;
use superopt_ir::term::{Term, TermId};

/// The program's outputs. `OpByOp` rounds at each `Cast` and `Fit` and stores each tensor in its type.
///
/// # Panics
/// If the inputs do not fit the program, or a read is out of range, even on the side of a `Select` that is not taken.
pub fn evaluate(program: &Program, inputs: &[Array], precision: Precision) -> Vec<Array> {
    let mut evaluator = Evaluator {
        program,
        precision,
        tensors: vec![Vec::new(); program.tensors.len()],
        scope: Vec::new(),
        memories: vec![Memory::Nothing; program.terms.len()],
    };
    assert_eq!(inputs.len(), program.inputs.len(), "the number of inputs");
    for (&input, array) in program.inputs.iter().zip(inputs) {
        assert_eq!(array.shape, program.tensor(input).shape, "the shape of {:?}", program.tensor(input).name);
        evaluator.tensors[input.0 as usize] = array.values().collect();
    }
    program.definitions.iter().for_each(|definition| evaluator.define(definition));
    let arrays = program.outputs.iter().map(|&output| {
        let (tensor, values) = (program.tensor(output), &evaluator.tensors[output.0 as usize]);
        Array::from_values(tensor.shape.clone(), precision.output_type(tensor.dtype), values.iter().copied())
    });
    arrays.collect()
}

/// What is kept of a term's values, by the position of its free axes.
#[derive(Clone)]
enum Memory {
    Nothing,
    /// For a term with several users.
    Last(Option<(u128, Scalar)>),
    /// For a reduction inside another term.
    All(FxHashMap<u128, Scalar>),
}

struct Evaluator<'a> {
    program: &'a Program,
    precision: Precision,
    tensors: Vec<Vec<Scalar>>,
    /// The bound axes with their values, innermost last.
    scope: Vec<(Axis, i64)>,
    memories: Vec<Memory>,
}

impl Evaluator<'_> {
    fn define(&mut self, Definition { tensor, axes, body }: &Definition) {
        let (terms, declared) = (&self.program.terms, self.program.tensor(*tensor));
        let mut users: FxHashMap<TermId, u32> = FxHashMap::default();
        for operand in terms.reachable([*body]).into_iter().flat_map(|part| terms[part].operands()) {
            *users.entry(operand).or_default() += 1;
        }
        for (&part, &count) in &users {
            self.memories[part.0 as usize] = match terms[part] {
                Term::Reduce(..) => Memory::All(FxHashMap::default()),
                Term::Map(..) if count > 1 => Memory::Last(None),
                _ => Memory::Nothing,
            };
        }
        self.scope = axes.iter().map(|&axis| (axis, 0)).collect();
        let values = match terms.as_scan(*body) {
            Some(scan) => self.scan(scan, declared.elements()),
            None => (0..declared.elements()).map(|offset| self.at(offset).value(*body)).collect(),
        };
        self.tensors[tensor.0 as usize] = values.into_iter().map(|own| self.convert(own, declared.dtype)).collect();
        users.keys().for_each(|part| self.memories[part.0 as usize] = Memory::Nothing);
    }

    /// Gives the definition's axes the values of the element at this offset.
    fn at(&mut self, mut offset: u64) -> &mut Self {
        for (axis, value) in self.scope.iter_mut().rev() {
            (*value, offset) = ((offset % axis.extent) as i64, offset / axis.extent);
        }
        self
    }

    fn scan(&mut self, scan: &Scan, elements: u64) -> Vec<Scalar> {
        let later = self.scope.iter().rev().take_while(|(axis, _)| Some(*axis) != scan.at.as_axis());
        let (stride, extent) = (later.map(|(axis, _)| axis.extent).product::<u64>(), scan.binder.extent);
        let mut values = vec![Scalar::Int(0); elements as usize];
        for first in (0..elements / extent).map(|line| line / stride * stride * extent + line % stride) {
            let mut state = scan.combine.identity(self.program.terms.kind(scan.elements[0]));
            for position in (0..extent as i64).map(|step| scan.position(step).constant()) {
                let offset = first + position as u64 * stride;
                self.at(offset).scope.push((scan.binder, position));
                let element: Vec<Scalar> = scan.elements.iter().map(|&own| self.value(own)).collect();
                self.scope.pop();
                let next = scan.combine.apply(&state, &element, Func::apply);
                values[offset as usize] = if scan.exclusive { &state } else { &next }[next.len() - 1];
                state = next;
            }
        }
        values
    }

    fn convert(&self, value: Scalar, dtype: DType) -> Scalar {
        self.precision.convert(value, dtype)
    }

    fn axis(&self, axis: Axis) -> i64 {
        self.scope.iter().rev().find(|(bound, _)| *bound == axis).unwrap_or_else(|| panic!("{axis} is not bound")).1
    }

    fn index(&mut self, index: &Index) -> i64 {
        index.evaluate(&mut |atom| match *atom {
            Atom::Axis(axis) => self.axis(axis),
            Atom::Data(term, extent) => {
                let value = self.value(term).to_i64();
                assert!(
                    (0..extent as i64).contains(&value),
                    "{} is {value}, not in 0..{extent}",
                    self.program.show(term)
                );
                value
            }
            _ => unreachable!("a leaf is an axis or data"),
        })
    }

    fn value(&mut self, term: TermId) -> Scalar {
        if matches!(self.memories[term.0 as usize], Memory::Nothing) {
            return self.compute(term);
        }
        let free = self.program.terms.free(term).iter();
        let point = free.fold(0, |point, &axis| point * u128::from(axis.extent) + self.axis(axis) as u128);
        match &self.memories[term.0 as usize] {
            Memory::Last(Some((last, value))) if *last == point => return *value,
            Memory::All(known) if let Some(value) = known.get(&point) => return *value,
            _ => {}
        }
        let value = self.compute(term);
        match &mut self.memories[term.0 as usize] {
            Memory::All(known) => _ = known.insert(point, value),
            other => *other = Memory::Last(Some((point, value))),
        }
        value
    }

    fn compute(&mut self, term: TermId) -> Scalar {
        let program = self.program;
        match &program.terms[term] {
            Term::Const(value) => *value,
            Term::Index(index) => Scalar::Int(self.index(index)),
            Term::Test(index) => Scalar::Bool(self.index(index) >= 0),
            Term::Read(tensor, indices, _) => {
                let offset = indices.iter().zip(&program.tensor(*tensor).shape).fold(0, |offset, (index, &extent)| {
                    let at = self.index(index) as u64;
                    assert!(at < extent, "{} is out of range at {:?}", program.show(term), self.scope);
                    offset * extent + at
                });
                self.tensors[tensor.0 as usize][offset as usize]
            }
            Term::Map(Func::Cast(dtype) | Func::Fit(dtype), args) => {
                let value = self.value(args[0]);
                self.convert(value, *dtype)
            }
            Term::Map(func, args) => {
                let mut values = [Scalar::Int(0); 3];
                values.iter_mut().zip(args).for_each(|(value, &arg)| *value = self.value(arg));
                func.apply(&values[..args.len()])
            }
            &Term::Reduce(monoid, axis, body) => {
                let identity = monoid.identity(program.terms.kind(body));
                (0..axis.extent as i64).fold(identity, |total, step| {
                    self.scope.push((axis, step));
                    let value = self.value(body);
                    self.scope.pop();
                    monoid.func().apply(&[total, value])
                })
            }
            Term::Scan(_) => unreachable!("a scan is a whole body"),
        }
    }
}
