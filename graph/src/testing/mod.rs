//! Support for the tests of every crate: case files and random graphs.

mod generator;
pub mod onnx;
mod steps;

use crate::compare::{Errors, allowed_errors, excess};
use crate::graph::{Graph, Value};
use crate::interpret::{Precision, interpret};
use crate::parse::fields::{Field, Object};
use crate::parse::{from_json, json};
use crate::sample::sample;
use std::path::Path;
use std::sync::OnceLock;
use superopt_ir::array::Array;
use superopt_ir::error::Result;

/// A graph with inputs, and a way to judge outputs.
pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Array>,
    /// Outputs, by name, that are held to given values instead of the interpreter's.
    expected: Vec<(String, Array, Errors)>,
    /// The first answer, since many plans are held to one case.
    interpreted: OnceLock<Interpreted>,
}

#[derive(Clone)]
struct Interpreted {
    /// The graph file and the inputs that it is the answer to.
    question: (String, Vec<Array>),
    exact: Vec<Array>,
    op_by_op: Vec<Array>,
}

impl Case {
    pub fn new(graph: Graph, inputs: Vec<Array>) -> Case {
        Case { graph, inputs, expected: Vec::new(), interpreted: OnceLock::new() }
    }

    /// Every case of `tests/cases`, sorted by name.
    pub fn all() -> Vec<Case> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/cases");
        let mut paths: Vec<_> = folder.read_dir().expect("tests/cases").map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        let load = |path: &Path| {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            Self::parse(&std::fs::read(path).unwrap(), &name).unwrap_or_else(|error| panic!("{name}: {error}"))
        };
        paths.iter().map(|path| load(path)).collect()
    }

    /// A case file: a `graph`, and optionally `values` for some inputs and `expect` for some outputs, with a `tolerance`.
    pub fn parse(bytes: &[u8], name: &str) -> Result<Case> {
        let json = json::read(bytes)?;
        let file = Field { key: "", json: &json }.object()?;
        file.allow(&["about", "graph", "values", "expect", "tolerance"])?;
        let graph = from_json(file.require("graph")?, name)?;
        let mut inputs = sample(&graph, 0)?;
        for (position, _, array) in patterns(&file, "values", graph.input_values())? {
            inputs[position] = array;
        }
        let tolerance = Errors::both(file.or("tolerance", 1e-3, Field::real)?);
        let outputs: Vec<Value> = (graph.output_values())
            .map(|value| Value { dtype: Precision::Exact.output_type(value.dtype), ..value.clone() })
            .collect();
        let expected = patterns(&file, "expect", outputs.iter())?;
        let expected = expected.into_iter().map(|(_, name, array)| (name, array, tolerance)).collect();
        Ok(Case { expected, ..Case::new(graph, inputs) })
    }

    /// A graph with sampled inputs.
    pub fn sampled(graph: Graph, seed: u64) -> Case {
        let inputs = sample(&graph, seed).expect("the inputs fit in memory");
        Case::new(graph, inputs)
    }

    /// A small, well-conditioned random graph called `random_SEED`, with sampled inputs.
    pub fn random(seed: u64) -> Case {
        generator::case(seed, false)
    }

    /// Likewise, with extents of up to a thousand.
    pub fn random_large(seed: u64) -> Case {
        generator::case(seed, true)
    }

    /// The graph with the `nth` long extent of its inputs made a dim wherever it occurs, if that is valid, and the extent.
    pub fn with_dim(&self, nth: usize) -> Option<(Graph, u64)> {
        let extents = self.graph.input_values().flat_map(|value| &value.shape);
        let extent = *extents.filter(|&&extent| extent > 3).nth(nth)?;
        let mut file: serde_json::Value = serde_json::from_str(&self.graph.to_json()).ok()?;
        for list in ["inputs", "nodes"] {
            let shapes =
                file[list].as_array_mut()?.iter_mut().filter_map(|entry| entry.get_mut("shape")?.as_array_mut());
            shapes.flatten().filter(|size| **size == extent).for_each(|size| *size = "n".into());
        }
        let max = (extent + 1).next_multiple_of(16);
        file["dims"] = serde_json::json!([{"name": "n", "min": extent - 2, "max": max}]);
        Some((crate::parse(file.to_string().as_bytes(), "").ok()?, extent))
    }

    fn interpret(&self) -> Result<Interpreted> {
        let question = (self.graph.to_json(), self.inputs.clone());
        if let Some(known) = self.interpreted.get().filter(|known| known.question == question) {
            return Ok(known.clone());
        }
        let run = |precision| interpret(&self.graph, &self.inputs, precision);
        let answer = Interpreted { question, exact: run(Precision::Exact)?, op_by_op: run(Precision::OpByOp)? };
        self.interpreted.get_or_init(|| answer.clone());
        Ok(answer)
    }

    /// Says what is wrong with `outputs`, if anything.
    pub fn check(&self, outputs: &[Array]) -> std::result::Result<(), String> {
        let name = &self.graph.name;
        if outputs.len() != self.graph.outputs().len() {
            return Err(format!("{name}: {} outputs instead of {}", outputs.len(), self.graph.outputs().len()));
        }
        let Interpreted { exact, op_by_op, .. } = self.interpret().map_err(|error| format!("{name}: {error}"))?;
        for (position, (value, got)) in self.graph.output_values().zip(outputs).enumerate() {
            // Outputs of `Precision::Exact` are wider than declared.
            let wide = Value { dtype: Precision::Exact.output_type(value.dtype), ..value.clone() };
            wide.accepts(got).or_else(|_| value.accepts(got)).map_err(|error| format!("{name}: {error}"))?;
            let fault = match self.expected.iter().find(|(output, ..)| *output == value.name) {
                Some((_, wanted, tolerance)) => excess(got, wanted, *tolerance),
                None => excess(got, &exact[position], allowed_errors(&op_by_op[position], &exact[position])),
            };
            if let Some(fault) = fault {
                return Err(format!("{name}: output {:?} has {fault}", value.name));
            }
        }
        Ok(())
    }
}

/// The tensors under `key`, with their positions and names. Each is a list that repeats, where `[n, v]` is n times v.
fn patterns<'a>(
    file: &Object,
    key: &str,
    values: impl Iterator<Item = &'a Value> + Clone,
) -> Result<Vec<(usize, String, Array)>> {
    let Some(patterns) = file.get(key).map(Field::object).transpose()? else { return Ok(Vec::new()) };
    patterns.allow(&values.clone().map(|value| value.name.as_str()).collect::<Vec<_>>())?;
    let mut found = Vec::new();
    for (position, value) in values.enumerate() {
        let Some(pattern) = patterns.get(&value.name) else { continue };
        let runs = pattern.each(|entry| match entry.items().collect::<Vec<_>>()[..] {
            [count, element] => Ok(vec![element.scalar()?; count.size()? as usize]),
            _ => Ok(vec![entry.scalar()?]),
        })?;
        let elements = runs.concat().into_iter().cycle().take(value.elements() as usize);
        found.push((position, value.name.clone(), Array::from_values(value.shape.clone(), value.dtype, elements)));
    }
    Ok(found)
}
