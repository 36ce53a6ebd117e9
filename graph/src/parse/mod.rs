//! Reads and writes graph files, which `docs/graph-format.md` describes.

mod dims;
pub(crate) mod equation;
pub(crate) mod fields;
pub(crate) mod json;
mod operator;
mod window;
mod write;

use crate::dims::infer;
use crate::graph::{Graph, Operand, Order, Sample, Value};
use crate::limits;
use fields::{Field, Object};
use json::Data;
use rustc_hash::FxHashMap;
use std::io::Read;
use std::path::Path;
use superopt_ir::error::{Error, ErrorKind, Result, fail, nearest, quoted};
use superopt_ir::launch::InPlace;
use superopt_ir::scalar::Scalar;
use superopt_ir::size::shape_at;

/// The graph in a file's bytes. It is called `default_name` unless it names itself.
pub fn parse(bytes: &[u8], default_name: &str) -> Result<Graph> {
    from_json(Field { key: "", json: &json::read(bytes)? }, default_name)
}

/// Reads a graph file; its name defaults to the file's stem.
pub fn load(path: &Path) -> Result<Graph> {
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(limits::FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|cause| Error::new(ErrorKind::Io, format!("cannot read {}: {cause}", path.display())))?;
    parse(&bytes, &path.file_stem().unwrap_or_default().to_string_lossy())
}

pub(crate) fn from_json(file: Field, default_name: &str) -> Result<Graph> {
    let file = file.object()?;
    check_header(&file)?;
    let name = file.or("name", "", Field::text)?.trim();
    let mut graph = Graph::new(if name.is_empty() { default_name } else { name });
    graph.description = file.or("description", "", Field::text)?.into();
    graph.symbolic.dims = dims::declarations(&file)?;
    graph.boxes()?;

    let (inputs, nodes) = (file.items("inputs"), file.items("nodes"));
    if inputs.len() + nodes.len() > limits::TENSORS {
        fail!(Limit, "a graph may have at most {} inputs and nodes", limits::TENSORS);
    }
    let entries = Entries::new(&inputs, &nodes)?;
    for position in entries.in_order()? {
        let entry = &entries.list[position];
        let added = if entry.role == "input" { add_input(&mut graph, entry) } else { add_node(&mut graph, entry) };
        added.map_err(|error| entry.locate(error))?;
    }

    let outputs = file.require("outputs")?;
    for output in outputs.items() {
        let name = output.text()?;
        let value = graph.find(name).ok_or_else(|| entries.unknown(output, name, None).about("output", name))?;
        graph.add_output(value).map_err(|error| error.at(output.json.line))?;
    }
    for pairs in file.items("in_place") {
        for (output, json) in pairs.object()?.members {
            add_in_place(&mut graph, output, Field { key: "in_place", json }).map_err(|error| error.at(json.line))?;
        }
    }
    if !graph.dims().is_empty() {
        graph.padded(&graph.symbolic.bounds())?;
    }
    if graph.outputs().is_empty() { outputs.expected("at least one name") } else { Ok(graph) }
}

fn check_header(file: &Object) -> Result<()> {
    if let Some(version) = file.get("version")
        && version.integer()? != 1
    {
        let cause = format!("the file is of version {}, and this superopt reads version 1", version.integer()?);
        return Err(version.error(ErrorKind::Unsupported, cause));
    }
    file.allow(&["version", "name", "description", "inputs", "nodes", "outputs", "dims", "in_place"])
}

fn add_in_place(graph: &mut Graph, output: &str, input: Field) -> Result<()> {
    let position = |role: &str, name: &str, names: Vec<&str>| match names.iter().position(|&known| known == name) {
        Some(position) => Ok(position),
        None => fail!(Name, "in \"in_place\", no {role} is called {}{}", quoted(name), nearest(name, names)),
    };
    let output = position("output", output, graph.output_values().map(|value| value.name.as_str()).collect())?;
    let input = position("input", input.text()?, graph.input_values().map(|value| value.name.as_str()).collect())?;
    graph.add_in_place(InPlace { output, input })
}

/// An input or a node, as written.
struct Entry<'a> {
    role: &'static str,
    name: &'a str,
    object: Object<'a>,
}

struct Entries<'a> {
    list: Vec<Entry<'a>>,
    positions: FxHashMap<&'a str, usize>,
}

impl Entry<'_> {
    fn locate(&self, error: Error) -> Error {
        error.at(self.object.line).about(self.role, self.name)
    }
}

impl<'a> Entries<'a> {
    fn new(inputs: &[Field<'a>], nodes: &[Field<'a>]) -> Result<Self> {
        let mut entries = Entries { list: Vec::new(), positions: FxHashMap::default() };
        for (role, field) in inputs.iter().map(|f| ("input", f)).chain(nodes.iter().map(|f| ("node", f))) {
            let object = field.object()?;
            let entry = Entry { role, name: object.require("name")?.text()?, object };
            if let Some(first) = entries.positions.insert(entry.name, entries.list.len()) {
                let Entry { role, object, .. } = &entries.list[first];
                let cause = format!("the {role} on line {} has the same name", object.line);
                return Err(entry.locate(Error::new(ErrorKind::Name, cause)));
            }
            entries.list.push(entry);
        }
        Ok(entries)
    }

    fn unknown(&self, field: Field, name: &str, reader: Option<&str>) -> Error {
        let others = self.list.iter().map(|entry| entry.name).filter(|&other| Some(other) != reader);
        field.error(ErrorKind::Name, format!("no tensor is called {}{}", quoted(name), nearest(name, others)))
    }

    /// The positions of the entries that one reads, last first.
    fn needs(&self, entry: &Entry) -> Result<Vec<usize>> {
        let mut needs = Vec::new();
        for field in entry.object.items("inputs").into_iter().filter(|_| entry.role == "node") {
            let Data::Text(name) = &field.json.data else { continue };
            match self.positions.get(name.as_str()) {
                Some(&position) => needs.push(position),
                None if field.real().is_ok_and(|number| !number.is_finite()) => {}
                None if field.real().is_ok() => {
                    let cause = format!("no tensor is called {}; write a number without quotes", quoted(name));
                    return Err(entry.locate(field.error(ErrorKind::Name, cause)));
                }
                None => return Err(entry.locate(self.unknown(field, name, Some(entry.name)))),
            }
        }
        needs.reverse();
        Ok(needs)
    }

    /// The author's order, except that an entry comes forward when an earlier one reads it.
    fn in_order(&self) -> Result<Vec<usize>> {
        let mut needs = self.list.iter().map(|entry| self.needs(entry)).collect::<Result<Vec<_>>>()?;
        let (mut seen, mut placed) = (vec![false; needs.len()], vec![false; needs.len()]);
        let mut order = Vec::new();
        for start in 0..needs.len() {
            let mut path = if placed[start] { Vec::new() } else { vec![start] };
            while let Some(&reader) = path.last() {
                seen[reader] = true;
                match needs[reader].pop() {
                    Some(read) if placed[read] => {}
                    Some(read) if seen[read] => return Err(self.cycle(&path, read)),
                    Some(read) => path.push(read),
                    None => {
                        placed[reader] = true;
                        order.extend(path.pop());
                    }
                }
            }
        }
        Ok(order)
    }

    fn cycle(&self, path: &[usize], first: usize) -> Error {
        const SHOWN: usize = 8;
        let cycle = path.iter().skip_while(|&&position| position != first).chain([&first]);
        let mut names: Vec<String> = cycle.map(|&position| quoted(self.list[position].name)).collect();
        if names.len() > SHOWN {
            names.splice(SHOWN - 2..names.len() - 1, ["...".to_owned()]);
        }
        self.list[first]
            .locate(Error::new(ErrorKind::Name, format!("it is part of a cycle: {}", names.join(" reads "))))
    }
}

fn add_input(graph: &mut Graph, Entry { name, object, .. }: &Entry) -> Result<()> {
    object.allow(&["name", "shape", "dtype", "constant", "frozen", "sample"])?;
    let (shape, symbolic) = (object.require("shape")?, &mut graph.symbolic);
    let shape = if symbolic.dims.is_empty() && !shape.items().any(dims::is_formula) {
        shape.each(Field::size)?
    } else {
        let sizes = shape.each(|field| dims::size(field, symbolic))?;
        symbolic.check_shape(&sizes)?;
        symbolic.shapes.extend((!symbolic.dims.is_empty()).then(|| sizes.clone()));
        shape_at(&sizes, &symbolic.largest())
    };
    let value = Value::new(*name, &shape, object.require("dtype")?.dtype()?);
    let sample = object.get("sample").map(|field| sample(&field.object()?, Sample::standard(value.dtype)));
    let frozen = object.or("frozen", false, Field::flag)?;
    let added = graph.add_input(value, object.or("constant", false, Field::flag)? || frozen, sample.transpose()?)?;
    graph.freeze(added, frozen);
    Ok(())
}

fn sample(object: &Object, standard: Sample) -> Result<Sample> {
    Ok(match standard {
        Sample::Normal { mean, std } => {
            object.allow(&["mean", "std"])?;
            Sample::Normal { mean: object.or("mean", mean, Field::real)?, std: object.or("std", std, Field::real)? }
        }
        Sample::Integers { low, high, order } => {
            object.allow(&["low", "high", "order"])?;
            let (low, high) = (object.or("low", low, Field::integer)?, object.or("high", high, Field::integer)?);
            let order = object.or("order", order, |field| match field.keyword().as_deref() {
                Ok("random") => Ok(Order::Random),
                Ok("sorted") => Ok(Order::Sorted),
                Ok("permutation") => Ok(Order::Permutation),
                _ => field.expected("\"random\", \"sorted\" or \"permutation\""),
            })?;
            Sample::Integers { low, high, order }
        }
    })
}

fn add_node(graph: &mut Graph, Entry { name, object, .. }: &Entry) -> Result<()> {
    let op = operator::name(object)?;
    let mut fields = object.items("inputs");
    while fields.pop_if(|field| field.is_null()).is_some() {}
    let operands = fields.iter().enumerate().map(|(position, field)| match &field.json.data {
        Data::Text(name) if let Some(value) = graph.find(name) => Ok(Operand::Value(value)),
        Data::Null if op == "layer_norm" && position == 1 => Ok(Operand::Number(Scalar::real(1.0))),
        _ => field.scalar().map(Operand::Number).or_else(|_| field.expected("a tensor's name or a number")),
    });
    let operands = operands.collect::<Result<Vec<_>>>()?;
    if let Some(dims::Shaped { op, shape, ends }) = dims::shaped(graph, op, object, &operands)? {
        let value = graph.add_node(*name, op, &operands)?;
        if !graph.dims().is_empty() {
            graph.symbolic.shapes.push(shape);
            graph.symbolic.slices.extend(ends.map(|ends| (value, ends)));
        }
        return Ok(());
    }
    let shapes: Vec<&[u64]> = operands.iter().map(|&operand| graph.shape(operand)).collect();
    let op = operator::read(op, object, &shapes)?;
    graph.add_node(*name, op, &operands)?;
    if let Some(node) = graph.nodes().last().filter(|_| !graph.dims().is_empty()) {
        let shape = infer::result(graph, node)?;
        graph.symbolic.check_shape(&shape)?;
        graph.symbolic.shapes.push(shape);
    }
    Ok(())
}
