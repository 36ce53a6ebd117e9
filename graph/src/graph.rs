//! A graph of tensor operators, as its author wrote it.
//!
//! A `Graph` is valid by construction: each node is typed and shaped when it is added, and can only
//! read what was added before it.

use crate::dims::Symbolic;
use crate::infer::{check_shape, infer};
use crate::limits;
use crate::op::Op;
use rustc_hash::FxHashMap;
use superopt_ir::array::Array;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{Error, ErrorKind, Result, fail};
use superopt_ir::launch::InPlace;
use superopt_ir::scalar::Scalar;

/// The handle of an input or of a node's result. Operands have lower handles than their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub u32);

/// A named tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    pub name: String,
    pub shape: Vec<u64>,
    pub dtype: DType,
}

/// How to draw test data for an input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sample {
    /// For float types.
    Normal { mean: f64, std: f64 },
    /// Uniform on `low..high`, for the other types.
    Integers { low: i64, high: i64, order: Order },
}

/// How a tensor's integers relate to each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Order {
    #[default]
    Random,
    /// They never fall along the last axis.
    Sorted,
    /// None comes twice before all of the range have come once.
    Permutation,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    pub value: ValueId,
    /// No unfinished work in the stream writes it.
    pub constant: bool,
    /// Its values are the same in every call. It is then `constant` too.
    pub frozen: bool,
    pub sample: Sample,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Value(ValueId),
    /// Acts as a tensor of rank 0 that yields to every other tensor of its kind in type promotion.
    Number(Scalar),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub value: ValueId,
    pub op: Op,
    pub operands: Vec<Operand>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub name: String,
    pub description: String,
    values: Vec<Value>,
    handles: FxHashMap<String, ValueId>,
    inputs: Vec<Input>,
    nodes: Vec<Node>,
    outputs: Vec<ValueId>,
    in_place: Vec<InPlace>,
    pub(crate) symbolic: Symbolic,
}

impl Value {
    pub fn new(name: impl Into<String>, shape: &[u64], dtype: DType) -> Self {
        Value { name: name.into(), shape: shape.to_vec(), dtype }
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> u64 {
        self.elements() * self.dtype.bytes()
    }

    /// Checks that `array` can be this tensor's elements.
    pub fn accepts(&self, array: &Array) -> Result<()> {
        let Value { name, shape, dtype } = self;
        let (kind, cause) = if (*dtype, shape) != (array.dtype, &array.shape) {
            let kind = if *dtype == array.dtype { ErrorKind::Shape } else { ErrorKind::Type };
            (kind, format!("the graph needs {dtype}{shape:?}, and was given {}{:?}", array.dtype, array.shape))
        } else if self.bytes() != array.bytes.len() as u64 {
            (ErrorKind::Shape, format!("{dtype}{shape:?} takes {} bytes, not {}", self.bytes(), array.bytes.len()))
        } else {
            return Ok(());
        };
        Err(Error::new(kind, cause).about("tensor", name))
    }
}

impl Sample {
    /// What an input gets that says nothing.
    pub fn standard(dtype: DType) -> Self {
        match dtype.kind() {
            Kind::Real => Self::Normal { mean: 0.0, std: 1.0 },
            _ => Self::integers(0, 2),
        }
    }

    pub fn integers(low: i64, high: i64) -> Self {
        Self::Integers { low, high, order: Order::Random }
    }

    fn check(self, dtype: DType) -> Result<()> {
        let (least, most) = dtype.int_range().unwrap_or((0, 1));
        match (self, dtype.kind() == Kind::Real) {
            (Self::Normal { mean, std }, true) if mean.is_finite() && std.is_finite() && std >= 0.0 => Ok(()),
            (Self::Normal { .. }, true) => fail!(Syntax, "a sample needs a finite mean and a finite std of 0 or more"),
            (Self::Integers { low, high, .. }, false) if least <= low && low < high && high - 1 <= most => Ok(()),
            (Self::Integers { low, high, .. }, false) => {
                fail!(Syntax, "the sample range from {low} up to but excluding {high} is empty or does not fit {dtype}")
            }
            (_, true) => fail!(Type, "a sample of {dtype} takes \"mean\" and \"std\""),
            (_, false) => fail!(Type, "a sample of {dtype} takes \"low\" and \"high\""),
        }
    }
}

impl Operand {
    pub fn value(self) -> Option<ValueId> {
        if let Self::Value(value) = self { Some(value) } else { None }
    }
}

impl From<ValueId> for Operand {
    fn from(value: ValueId) -> Self {
        Self::Value(value)
    }
}

impl From<Scalar> for Operand {
    fn from(number: Scalar) -> Self {
        Self::Number(number)
    }
}

impl From<f64> for Operand {
    fn from(number: f64) -> Self {
        Self::Number(Scalar::real(number))
    }
}

impl From<i64> for Operand {
    fn from(number: i64) -> Self {
        Self::Number(Scalar::Int(number))
    }
}

impl Graph {
    pub fn new(name: impl Into<String>) -> Self {
        Graph { name: name.into(), ..Self::default() }
    }

    /// Adds an input. Without a `sample` it gets [`Sample::standard`].
    pub fn add_input(&mut self, value: Value, constant: bool, sample: Option<Sample>) -> Result<ValueId> {
        let (name, sample) = (value.name.clone(), sample.unwrap_or(Sample::standard(value.dtype)));
        let added = sample.check(value.dtype).and_then(|()| self.add_value(value));
        let value = added.map_err(|error| error.about("input", &name))?;
        self.inputs.push(Input { value, constant, frozen: false, sample });
        Ok(value)
    }

    /// Adds an input with the promises and the sample of another graph's.
    pub(crate) fn add_input_like(&mut self, value: Value, like: &Input) -> Result<ValueId> {
        let added = self.add_input(value, like.constant, Some(like.sample))?;
        self.freeze(added, like.frozen);
        Ok(added)
    }

    /// Says whether a `constant` input is frozen.
    pub fn freeze(&mut self, input: ValueId, frozen: bool) {
        if let Some(input) = self.inputs.iter_mut().rfind(|own| own.value == input) {
            input.frozen = frozen && input.constant;
        }
    }

    /// Adds a node, after checking its operands and inferring its shape and type.
    pub fn add_node(&mut self, name: impl Into<String>, op: Op, operands: &[Operand]) -> Result<ValueId> {
        let name = name.into();
        let added = (operands.iter().filter_map(|operand| operand.value()).try_for_each(|value| self.check(value)))
            .and_then(|()| infer(self, &op, operands))
            .and_then(|(shape, dtype)| self.add_value(Value { name: name.clone(), shape, dtype }));
        let value = added.map_err(|error| error.about("node", &name))?;
        self.nodes.push(Node { value, op, operands: operands.to_vec() });
        Ok(value)
    }

    /// Adds an output. It may be an input, and may be listed more than once.
    pub fn add_output(&mut self, value: ValueId) -> Result<()> {
        self.check(value)?;
        if self.outputs.len() == limits::TENSORS {
            fail!(Limit, "a graph may have at most {} outputs", limits::TENSORS);
        }
        self.outputs.push(value);
        Ok(())
    }

    pub(crate) fn without_outputs(&self) -> Graph {
        Graph { outputs: Vec::new(), in_place: Vec::new(), ..self.clone() }
    }

    /// Lets an output live in an input's buffer.
    pub fn add_in_place(&mut self, pair: InPlace) -> Result<()> {
        self.check_in_place(pair).map(|()| self.in_place.push(pair))
    }

    pub fn in_place(&self) -> &[InPlace] {
        &self.in_place
    }

    /// No other tensor may have the name.
    pub(crate) fn rename(&mut self, value: ValueId, name: &str) {
        self.handles.remove(&std::mem::replace(&mut self.values[value.0 as usize].name, name.into()));
        self.handles.insert(name.into(), value);
    }

    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// In an order in which they can be evaluated.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn outputs(&self) -> &[ValueId] {
        &self.outputs
    }

    /// All tensors, by handle.
    pub fn values(&self) -> &[Value] {
        &self.values
    }

    pub fn value(&self, value: ValueId) -> &Value {
        &self.values[value.0 as usize]
    }

    pub fn input_values(&self) -> impl ExactSizeIterator<Item = &Value> + Clone {
        self.inputs.iter().map(|input| self.value(input.value))
    }

    pub fn output_values(&self) -> impl ExactSizeIterator<Item = &Value> + Clone {
        self.outputs.iter().map(|&output| self.value(output))
    }

    pub fn find(&self, name: &str) -> Option<ValueId> {
        self.handles.get(name).copied()
    }

    pub fn shape(&self, operand: Operand) -> &[u64] {
        operand.value().map_or(&[], |value| &self.value(value).shape)
    }

    /// A number has PyTorch's default type for its kind.
    pub fn dtype(&self, operand: Operand) -> DType {
        match operand {
            Operand::Value(value) => self.value(value).dtype,
            Operand::Number(Scalar::Bool(_)) => DType::Bool,
            Operand::Number(Scalar::Int(_)) => DType::I64,
            Operand::Number(Scalar::Real(_)) => DType::F32,
        }
    }

    fn check(&self, value: ValueId) -> Result<()> {
        if value.0 as usize >= self.values.len() {
            fail!(Name, "tensor {} is not of this graph", value.0);
        }
        Ok(())
    }

    fn add_value(&mut self, value: Value) -> Result<ValueId> {
        check_shape(&value.shape)?;
        if self.values.len() == limits::TENSORS {
            fail!(Limit, "a graph may have at most {} inputs and nodes", limits::TENSORS);
        }
        if self.handles.contains_key(&value.name) {
            fail!(Name, "another tensor has this name");
        }
        let handle = ValueId(self.values.len() as u32);
        self.handles.insert(value.name.clone(), handle);
        self.values.push(value);
        Ok(handle)
    }
}
