//! One node being translated: its inputs and attributes. Whatever its translation does not read is an error.

use super::data;
use super::draft::Draft;
use super::proto::{self, Attribute, AttributeKind};
use crate::build::Build;
use crate::graph::{Operand, Value, ValueId};
use crate::limits;
use crate::op::Op;
use std::cell::{Cell, RefCell};
use std::path::Path;
use superopt_ir::array::Array;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{Result, fail, quoted};
use superopt_ir::scalar::Scalar;

/// The draft is in a cell so that translations can nest calls as formulas do.
pub(super) struct Call<'d, 'a> {
    draft: RefCell<&'d mut Draft>,
    pub node: &'a proto::Node,
    pub opset: i64,
    path: &'a Path,
    inputs: Vec<(Option<ValueId>, Cell<bool>)>,
    attributes: Vec<(&'a str, &'a Attribute, Cell<bool>)>,
}

impl Build for Call<'_, '_> {
    fn emit(&self, op: Op, operands: &[Operand]) -> Result<ValueId> {
        self.draft.borrow_mut().node(format!("{}.{}", self.result_name(), op.name()), op, operands)
    }

    fn describe(&self, value: ValueId) -> Value {
        self.draft.borrow().graph.value(value).clone()
    }
}

impl<'d, 'a> Call<'d, 'a> {
    pub fn new(
        draft: &'d mut Draft,
        (node, opset, path): (&'a proto::Node, i64, &'a Path),
        inputs: Vec<Option<ValueId>>,
        attributes: Vec<(&'a str, &'a Attribute)>,
    ) -> Self {
        let inputs = inputs.into_iter().map(|input| (input, Cell::new(false))).collect();
        let attributes = attributes.into_iter().map(|(name, attribute)| (name, attribute, Cell::new(false))).collect();
        Call { draft: RefCell::new(draft), node, opset, path, inputs, attributes }
    }

    pub fn check_all_read(&self) -> Result<()> {
        if let Some((name, ..)) = self.attributes.iter().find(|(.., read)| !read.get()) {
            fail!(Unsupported, "its attribute {} is not supported", quoted(name));
        }
        match self.inputs.iter().position(|(input, read)| input.is_some() && !read.get()) {
            Some(position) => fail!(Unsupported, "its input number {} is not supported", position + 1),
            None => Ok(()),
        }
    }

    fn result_name(&self) -> &str {
        self.node.outputs.first().map_or("", |name| name)
    }

    pub fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    pub fn constant(&self, array: Array) -> Result<ValueId> {
        self.draft.borrow_mut().constant(self.result_name(), array)
    }

    pub fn optional(&self, position: usize) -> Option<ValueId> {
        let (input, read) = self.inputs.get(position)?;
        read.set(true);
        *input
    }

    pub fn input(&self, position: usize) -> Result<ValueId> {
        let Some(input) = self.optional(position) else {
            fail!(Syntax, "its input number {} is missing", position + 1)
        };
        Ok(input)
    }

    /// At least one.
    pub fn inputs(&self) -> Result<Vec<ValueId>> {
        (0..self.inputs.len().max(1)).map(|position| self.input(position)).collect()
    }

    /// An input that has at least `rank` axes, and its shape.
    pub fn ranked(&self, position: usize, rank: usize) -> Result<(ValueId, Vec<u64>)> {
        let input = self.input(position)?;
        match self.shape(input) {
            shape if shape.len() < rank => {
                fail!(Shape, "input {} needs {rank} or more axes, and is {shape:?}", position + 1)
            }
            shape => Ok((input, shape)),
        }
    }

    /// The elements of an input that decides a shape.
    pub fn known(&self, position: usize) -> Result<Vec<Scalar>> {
        let input = self.input(position)?;
        match self.draft.borrow().known(input) {
            Some(array) if array.len() <= limits::TENSORS => Ok(array.values().collect()),
            _ => fail!(
                Unsupported,
                "the value of {} is needed at import, so it must follow from small constants and shapes alone",
                quoted(&self.node.inputs[position])
            ),
        }
    }

    pub fn number(&self, position: usize) -> Result<Scalar> {
        match self.known(position)?[..] {
            [number] => Ok(number),
            _ => fail!(Shape, "{} must have one element", quoted(&self.node.inputs[position])),
        }
    }

    /// The elements of an integer input, if it is given.
    pub fn numbers(&self, position: usize) -> Result<Option<Vec<i64>>> {
        match self.optional(position).map(|input| self.dtype(input)) {
            None => Ok(None),
            Some(dtype) if dtype.kind() == Kind::Int => {
                Ok(Some(self.known(position)?.iter().map(|n| n.to_i64()).collect()))
            }
            Some(dtype) => fail!(Type, "{} must hold integers, and is {dtype}", quoted(&self.node.inputs[position])),
        }
    }

    pub fn required_numbers(&self, position: usize) -> Result<Vec<i64>> {
        self.input(position)?;
        Ok(self.numbers(position)?.unwrap_or_default())
    }

    /// A list that early opsets give as an attribute and later ones as an input.
    pub fn list(&self, name: &str, position: usize) -> Result<Option<Vec<i64>>> {
        self.ints(name)?.map_or_else(|| self.numbers(position), |list| Ok(Some(list.to_vec())))
    }

    pub fn attribute(&self, name: &str, kind: AttributeKind) -> Result<Option<&'a Attribute>> {
        let Some((_, attribute, read)) = self.attributes.iter().find(|(known, ..)| *known == name) else {
            return Ok(None);
        };
        if attribute.kind != kind as i32 {
            fail!(Type, "its attribute {name:?} must be of kind {kind:?}");
        }
        read.set(true);
        Ok(Some(attribute))
    }

    /// Accepts attributes that make no difference for the supported types.
    pub fn ignore(&self, names: &[&str]) {
        self.attributes.iter().filter(|(name, ..)| names.contains(name)).for_each(|(.., read)| read.set(true));
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.attribute(name, AttributeKind::Int)?.map_or(default, |attribute| attribute.int))
    }

    pub fn required_int(&self, name: &str) -> Result<i64> {
        let Some(attribute) = self.attribute(name, AttributeKind::Int)? else { fail!(Syntax, "{name:?} is missing") };
        Ok(attribute.int)
    }

    /// A required attribute that is at least 1.
    pub fn count(&self, name: &str) -> Result<u64> {
        match self.required_int(name)? {
            count if count < 1 || count as u64 > limits::WINDOW => fail!(Shape, "{name:?} cannot be {count}"),
            count => Ok(count as u64),
        }
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    pub fn float(&self, name: &str, default: f64) -> Result<f64> {
        Ok(self.attribute(name, AttributeKind::Float)?.map_or(default, |attribute| attribute.float.into()))
    }

    pub fn ints(&self, name: &str) -> Result<Option<&'a [i64]>> {
        Ok(self.attribute(name, AttributeKind::Ints)?.map(|attribute| &attribute.ints[..]))
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        Ok(self.attribute(name, AttributeKind::Text)?.map(|attribute| String::from_utf8_lossy(&attribute.text).into()))
    }

    /// One of `words`, of which the first is the default.
    pub fn choice(&self, name: &str, words: &[&'static str]) -> Result<&'static str> {
        let Some(text) = self.text(name)? else { return Ok(words[0]) };
        let Some(word) = words.iter().find(|word| **word == text) else {
            fail!(Unsupported, "{} as its {name} is not supported, only {}", quoted(&text), words.join(", "))
        };
        Ok(word)
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Array>> {
        let tensor = self.attribute(name, AttributeKind::Tensor)?.and_then(|attribute| attribute.tensor.as_ref());
        tensor.map(|tensor| data::array(tensor, self.path)).transpose()
    }

    /// A type's number, where 0 stands for the default too.
    pub fn dtype_attribute(&self, name: &str, default: DType) -> Result<DType> {
        self.int(name, 0).and_then(|number| if number == 0 { Ok(default) } else { data::dtype(number) })
    }

    /// The attribute `axis`, for a tensor of this rank.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis(self.int("axis", default)?, rank)
    }
}

pub(super) fn axis(axis: i64, rank: usize) -> Result<usize> {
    if !(-(rank as i64)..rank as i64).contains(&axis) {
        fail!(Shape, "a tensor of {rank} axes has no axis {axis}");
    }
    Ok(axis.rem_euclid(rank as i64) as usize)
}

/// Distinct axes.
pub(super) fn axes(list: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut axes = Vec::new();
    for &listed in list {
        match axis(listed, rank)? {
            axis if axes.contains(&axis) => fail!(Shape, "axis {axis} is listed twice"),
            axis => axes.push(axis),
        }
    }
    Ok(axes)
}
