//! Reads `dims`, and the attributes in which they may stand.

use super::fields::{Field, Object};
use super::json::Data;
use super::operator::axis;
use crate::dims::Symbolic;
use crate::graph::{Graph, Operand};
use crate::infer::check_arity;
use crate::limits;
use crate::op::Op;
use superopt_ir::dtype::DType;
use superopt_ir::error::{Error, ErrorKind, Result, fail, nearest, quoted};
use superopt_ir::size::{DIMS, Dim, Size, shape_at, show_shape};

/// The longest text of one size.
const LONGEST: usize = 100;

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

pub(super) fn declarations(file: &Object) -> Result<Vec<Dim>> {
    let mut dims: Vec<Dim> = Vec::new();
    for field in file.items("dims") {
        let object = field.object()?;
        let name = object.require("name")?.text()?.trim();
        let read = || {
            object.allow(&["name", "min", "max", "tune"])?;
            if !name.chars().all(is_in_name) || !name.starts_with(|c: char| !c.is_ascii_digit()) {
                fail!(Name, "its name may have letters, digits and '_', and must not start with a digit");
            }
            if dims.iter().any(|dim| dim.name == name) {
                fail!(Name, "another size has this name");
            }
            let (min, max) = (object.or("min", 1, Field::size)?, object.require("max")?.size()?);
            if dims.len() == DIMS || max > limits::ELEMENTS {
                fail!(Limit, "a graph may have at most {} dims, of up to 2^{}", DIMS, limits::ELEMENTS.ilog2());
            }
            let mut tune = object.or("tune", Vec::new(), |field| field.each(Field::size))?;
            tune.extend(tune.is_empty().then_some(max));
            tune.sort_unstable();
            tune.dedup();
            if !tune.iter().all(|size| (min..=max).contains(size)) {
                fail!(Shape, "it needs min <= tune <= max");
            }
            Ok(Dim { name: name.into(), min, max, tune })
        };
        dims.push(read().map_err(|error| error.at(object.line).about("size", name))?);
    }
    Ok(dims)
}

pub(super) fn is_formula(field: Field) -> bool {
    field.text().is_ok() && field.integer().is_err()
}

/// A whole number, or a formula in the dims.
pub(super) fn size(field: Field, symbolic: &Symbolic) -> Result<Size> {
    match &field.json.data {
        Data::Text(text) if is_formula(field) => {
            let mut reader = Formula { rest: text.trim_start(), symbolic };
            let size = if text.len() <= LONGEST { reader.sum() } else { Ok(None) };
            match size.map_err(|error| error.at(field.json.line))? {
                Some(size) if reader.rest.is_empty() => Ok(size),
                _ => field.expected("a whole number, or a short formula of sizes with +, - and *"),
            }
        }
        _ => Ok(field.integer()?.clamp(-2 * limits::ELEMENTS as i64, 2 * limits::ELEMENTS as i64).into()),
    }
}

/// Each rule gives `None` for text that is no formula.
struct Formula<'a> {
    rest: &'a str,
    symbolic: &'a Symbolic,
}

impl Formula<'_> {
    fn eat(&mut self, mark: char) -> bool {
        self.rest.strip_prefix(mark).map(|rest| self.rest = rest.trim_start()).is_some()
    }

    fn sum(&mut self) -> Result<Option<Size>> {
        let (mut sum, mut subtracts) = (Size::default(), self.eat('-'));
        while let Some(term) = self.product()? {
            sum = if subtracts { &sum - &term } else { &sum + &term };
            subtracts = self.eat('-');
            if !subtracts && !self.eat('+') {
                return Ok(Some(sum));
            }
        }
        Ok(None)
    }

    fn product(&mut self) -> Result<Option<Size>> {
        let mut product = Size::from(1);
        while let Some(factor) = self.factor()? {
            self.symbolic.check_magnitude(&[product.clone(), factor.clone()])?;
            product = &product * &factor;
            if !self.eat('*') {
                return Ok(Some(product));
            }
        }
        Ok(None)
    }

    fn factor(&mut self) -> Result<Option<Size>> {
        if self.eat('(') {
            return Ok(self.sum()?.filter(|_| self.eat(')')));
        }
        let (word, rest) = self.rest.split_at(self.rest.find(|c| !is_in_name(c)).unwrap_or(self.rest.len()));
        self.rest = rest.trim_start();
        let names = || self.symbolic.dims.iter().map(|dim| dim.name.as_str());
        match names().position(|name| name == word) {
            Some(dim) => Ok(Some(Size::dim(dim))),
            None if !word.starts_with(|c: char| !c.is_ascii_digit()) => Ok(word.parse::<i64>().ok().map(Size::from)),
            None => fail!(Name, "\"dims\" has no size called {}{}", quoted(word), nearest(word, names())),
        }
    }
}

/// A node whose attributes give its shape.
pub(super) struct Shaped {
    /// At the largest sizes.
    pub op: Op,
    pub shape: Vec<Size>,
    pub ends: Option<[Size; 2]>,
}

/// The node, if it is one whose attributes give its shape and a dim is involved.
pub(super) fn shaped(graph: &Graph, name: &str, node: &Object, operands: &[Operand]) -> Result<Option<Shaped>> {
    check_arity(name, operands.len())?;
    let (symbolic, x) = (&graph.symbolic, operands.first().map_or(Vec::new(), |&x| graph.sizes(x)));
    let fields = || ["shape", "size", "start", "stop"].into_iter().flat_map(|key| node.items(key));
    let has_formula = fields().any(is_formula);
    if !["reshape", "broadcast", "iota", "slice"].contains(&name) || !has_formula && !x.iter().any(Size::varies) {
        return Ok(None);
    }
    let (show, largest) = (|shape: &[Size]| show_shape(shape, &symbolic.dims), symbolic.largest());
    let listed = || node.require("shape")?.each(|field| size(field, symbolic));
    let is_open = |size: &Size| *size == Size::from(-1);
    let (op, shape) = match name {
        "iota" => {
            let shape = vec![size(node.require("size")?, symbolic)?];
            (Op::Iota { size: shape[0].at(&largest) as u64, dtype: node.or("dtype", DType::I32, Field::dtype)? }, shape)
        }
        "reshape" => {
            let mut shape = listed()?;
            symbolic.check_magnitude(&shape)?;
            if let Some(open) = shape.iter().position(is_open) {
                shape[open] = 1.into();
                shape[open] = Size::product(&x).divided(&Size::product(&shape)).unwrap_or((-1).into());
            }
            if shape.iter().any(is_open) || Size::product(&shape) != Size::product(&x) {
                fail!(Shape, "cannot reshape {} to {} for every size", show(&x), show(&listed()?));
            }
            (Op::Reshape(shape_at(&shape, &largest)), shape)
        }
        "broadcast" => {
            let mut shape = listed()?;
            for (size, own) in shape.iter_mut().rev().zip(x.iter().rev()) {
                if is_open(size) {
                    size.clone_from(own);
                } else if size != own && *own != 1.into() {
                    fail!(Shape, "cannot broadcast {} to {} for every size", show(&x), show(&listed()?));
                }
            }
            (Op::Broadcast(shape_at(&shape, &largest)), shape)
        }
        _ => return slice(graph, node, operands[0]).map(Some),
    };
    symbolic.check_shape(&shape)?;
    Ok(Some(Shaped { op, shape, ends: None }))
}

fn slice(graph: &Graph, node: &Object, x: Operand) -> Result<Shaped> {
    let (symbolic, mut shape) = (&graph.symbolic, graph.sizes(x));
    let axis = axis(node.require("axis")?, graph.shape(x))?;
    let Some(extent) = shape.get(axis).cloned() else { fail!(Shape, "shape [] has no axis {axis}") };
    let unsettled =
        |what: &str| Error::new(ErrorKind::Unsupported, format!("{what} for some sizes and not for others"));
    let end = |field: Field| {
        let at = match size(field, symbolic)? {
            at if symbolic.never_less(&at, &0.into()) => at,
            at if symbolic.never_less(&(-1).into(), &at) => &at + &extent,
            _ => return Err(unsettled(&format!("{:?} is negative", field.key))),
        };
        let raised = symbolic.ordered(at, 0.into()).map(|[_, greater]| greater);
        let clamped = raised.and_then(|at| symbolic.ordered(at, extent.clone())).map(|[lesser, _]| lesser);
        clamped.ok_or_else(|| unsettled(&format!("{:?} lies outside the axis", field.key)))
    };
    let (start, stop) = (node.or("start", 0.into(), end)?, node.or("stop", extent.clone(), end)?);
    let [_, stop] = symbolic.ordered(start.clone(), stop).ok_or_else(|| unsettled("\"stop\" is before \"start\""))?;
    let step = node.or("step", 1, |field| match field.integer()? {
        step @ 1.. => Ok(step.min(limits::ELEMENTS as i64)),
        _ => field.expected("a step of 1 or more"),
    })?;
    shape[axis] = (&stop - &start).div_ceil(step).ok_or_else(|| unsettled("the step divides the length"))?;
    let [first, last] = [&start, &stop].map(|end| end.at(&symbolic.largest()) as u64);
    Ok(Shaped { op: Op::Slice { axis, start: first, stop: last, step: step as u64 }, shape, ends: Some([start, stop]) })
}
