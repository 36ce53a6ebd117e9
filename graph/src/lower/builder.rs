//! The two forms of definition, pointwise and reduction, and the reads between them.

use crate::infer::broadcast;
use rustc_hash::FxHashMap;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Axis, Index};
use superopt_ir::program::{Definition, Program, Tensor};
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::{TensorId, Term, TermId};

#[derive(Default)]
pub(super) struct Builder {
    pub program: Program,
    /// Whether the node being lowered must give what op-by-op evaluation does.
    pub exact: bool,
    /// For an order along an axis, the place of each element in it.
    pub inverses: FxHashMap<(TensorId, usize), TensorId>,
    node: String,
    /// How many definitions earlier nodes made.
    earlier: usize,
}

/// The type of a tensor inside an operator.
fn wide(kind: Kind) -> DType {
    match kind {
        Kind::Bool => DType::Bool,
        Kind::Int => DType::I64,
        Kind::Real => DType::F32,
    }
}

/// `indices` with the one at `axis` replaced.
pub(super) fn with_index(indices: &[Index], axis: usize, index: Index) -> Vec<Index> {
    [&indices[..axis], &[index], &indices[axis + 1..]].concat()
}

impl Builder {
    pub fn begin(&mut self, node: &str, exact: bool) {
        (self.node, self.exact, self.earlier) = (node.into(), exact, self.program.definitions.len());
    }

    /// The body of `tensor`, if it is the last that the current node defined.
    pub fn just_defined(&self, tensor: TensorId) -> Option<TermId> {
        self.program.definitions[self.earlier..].last().filter(|last| last.tensor == tensor).map(|last| last.body)
    }

    /// Gives the last tensor the node's name and a type, to which `cast` converts its body.
    pub fn conclude(&mut self, last: TensorId, dtype: DType, cast: bool) {
        let Program { tensors, terms, definitions, .. } = &mut self.program;
        let tensor = &mut tensors[last.0 as usize];
        (tensor.name, tensor.dtype) = (self.node.clone(), dtype);
        let changes =
            |definition: &&mut Definition| cast && (dtype, terms.kind(definition.body)) != (DType::Bool, Kind::Bool);
        if let Some(definition) = definitions.last_mut().filter(changes) {
            definition.body = terms.map(Func::Cast(dtype), &[definition.body]);
        }
    }

    /// Whether a tensor is defined by some function of others.
    pub fn is_computed(&self, tensor: TensorId) -> bool {
        let position = (tensor.0 as usize).checked_sub(self.program.inputs.len());
        position.is_some_and(|at| matches!(self.program.terms[self.program.definitions[at].body], Term::Map(..)))
    }

    /// Lets a plan store a defined tensor, in a type that holds it or that its node rounds it to.
    pub fn offer_cut(&mut self, tensor: TensorId, dtype: DType) {
        let tensor = &mut self.program.tensors[tensor.0 as usize];
        (tensor.dtype, tensor.stays) = (dtype, true);
    }

    pub fn declare(&mut self, tensor: Tensor) -> TensorId {
        self.program.tensors.push(tensor);
        TensorId(self.program.tensors.len() as u32 - 1)
    }

    pub fn shape(&self, tensor: TensorId) -> Vec<u64> {
        self.program.tensor(tensor).shape.clone()
    }

    pub fn dtype(&self, tensor: TensorId) -> DType {
        self.program.tensor(tensor).dtype
    }

    pub fn kind(&self, tensor: TensorId) -> Kind {
        self.dtype(tensor).kind()
    }

    pub fn is_real(&self, tensor: TensorId) -> bool {
        self.kind(tensor) == Kind::Real
    }

    /// The value of a tensor that has the same one everywhere.
    pub fn uniform(&self, tensor: TensorId) -> Option<Scalar> {
        self.program.terms.as_constant(self.body(tensor)?)
    }

    /// Nothing for an input.
    pub fn body(&self, tensor: TensorId) -> Option<TermId> {
        let position = (tensor.0 as usize).checked_sub(self.program.inputs.len())?;
        Some(self.program.definitions[position].body)
    }

    pub fn map(&mut self, func: Func, args: &[TermId]) -> TermId {
        self.program.terms.map(func, args)
    }

    pub fn constant(&mut self, value: Scalar) -> TermId {
        self.program.terms.constant(value)
    }

    pub fn zero(&mut self, kind: Kind) -> TermId {
        self.constant(Scalar::Int(0).cast(wide(kind)))
    }

    pub fn index(&mut self, index: Index) -> TermId {
        self.program.terms.add(Term::Index(index))
    }

    /// Whether `index` is at least 0.
    pub fn test(&mut self, index: Index) -> TermId {
        self.program.terms.add(Term::Test(index))
    }

    pub fn choose(&mut self, condition: TermId, then: TermId, otherwise: TermId) -> TermId {
        if then == otherwise { then } else { self.map(Func::Select, &[condition, then, otherwise]) }
    }

    /// An element, with broadcasting: leading indices and those of unit axes are ignored. An empty tensor gives 0.
    pub fn read(&mut self, tensor: TensorId, indices: &[Index]) -> TermId {
        let (shape, kind) = (self.shape(tensor), self.kind(tensor));
        if shape.contains(&0) {
            return self.zero(kind);
        }
        if let Some(value) = self.uniform(tensor) {
            return self.constant(value);
        }
        let own = indices[indices.len() - shape.len()..].iter().zip(shape);
        let indices = own.map(|(index, extent)| if extent == 1 { 0.into() } else { index.clone() }).collect();
        self.program.terms.add(Term::Read(tensor, indices, kind))
    }

    pub fn define(
        &mut self,
        step: &str,
        shape: &[u64],
        kind: Kind,
        body: impl FnOnce(&mut Self, &[Index]) -> TermId,
    ) -> TensorId {
        let axes = Axis::of_shape(shape);
        let indices: Vec<Index> = axes.iter().map(|&axis| axis.into()).collect();
        let body = if shape.contains(&0) { self.zero(kind) } else { body(self, &indices) };
        let name = format!("{}.{step}", self.node);
        let tensor = self.declare(Tensor::new(name, shape.to_vec(), wide(kind)));
        self.program.definitions.push(Definition { tensor, axes, body });
        tensor
    }

    /// A reduction over the box `over`, which one binder runs through. `body` gets the result's indices, then the box's.
    pub fn fold(
        &mut self,
        step: &str,
        shape: &[u64],
        (monoid, kind): (Monoid, Kind),
        over: &[u64],
        body: impl FnOnce(&mut Self, &[Index], &[Index]) -> TermId,
    ) -> TensorId {
        let binder = Axis { name: shape.len() as u32, extent: over.iter().product() };
        self.define(step, shape, kind, |builder, at| {
            let body = if binder.extent == 0 {
                builder.zero(kind)
            } else {
                body(builder, at, &Index::from(binder).unflatten(over))
            };
            builder.program.terms.reduce(monoid, binder, body)
        })
    }

    /// A function of the broadcast elements of some tensors.
    pub fn zip<const N: usize>(
        &mut self,
        step: &str,
        kind: Kind,
        operands: [TensorId; N],
        function: impl FnOnce(&mut Self, [TermId; N]) -> TermId,
    ) -> TensorId {
        let shapes = operands.map(|operand| &self.program.tensor(operand).shape[..]);
        let shape = broadcast(&shapes).expect("a graph's shapes are checked");
        self.define(step, &shape, kind, |builder, at| {
            let elements = operands.map(|operand| builder.read(operand, at));
            function(builder, elements)
        })
    }

    /// The elements of `source`, rearranged.
    pub fn view(&mut self, source: TensorId, shape: &[u64], place: impl FnOnce(&[Index]) -> Vec<Index>) -> TensorId {
        self.define("view", shape, self.kind(source), |builder, at| builder.read(source, &place(at)))
    }

    pub fn number(&mut self, value: Scalar) -> TensorId {
        self.define("number", &[], value.kind(), |builder, _| builder.constant(value))
    }
}
