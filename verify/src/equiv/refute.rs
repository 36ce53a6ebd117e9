//! Looks for inputs on which two graphs differ, by running the interpreter in f64.

use superopt_graph::array::Array;
use superopt_graph::dtype::Kind;
use superopt_graph::graph::{Sample, Value};
use superopt_graph::program::Program;
use superopt_graph::scalar::Scalar;
use superopt_graph::term::Term;
use superopt_graph::{Error, Graph, Precision, interpret, sample};

/// Multiply-adds in one evaluation of both graphs, and in all of them; an element counts as several.
const MOST_STEPS_AT_ONCE: f64 = 4e11;
const MOST_STEPS: f64 = 1e10;
const STEPS_PER_ELEMENT: f64 = 100.0;
const MOST_ELEMENTS: u64 = 1 << 28;
const MOST_DRAWS: usize = 60;

/// A relative difference that shows in every type, so that no clearer one is looked for.
const PLAIN: f64 = 0.05;
/// Below these, a difference may come from rounding the outputs to f32, or from underflow.
const LEAST_RELATIVE: f64 = 1e-6;
const LEAST_ABSOLUTE: f64 = 1e-12;
/// Errors in f64 are far smaller than this share of those of op-by-op evaluation.
const NOISE_SHARE: f64 = 1e-4;

/// From an input's own mean and deviation to those that it is drawn with.
type Draw = fn(f64, f64) -> (f64, f64);

/// How real inputs are drawn, in turn. The first is as the graphs say.
const DRAWS: [Draw; 8] = [
    |mean, std| (mean, std),
    // An epsilon shows beside small values.
    |mean, std| (mean / 512.0, std / 512.0),
    |_, _| (0.0, 1.0),
    // Roots and logarithms are defined.
    |_, _| (1.0, 0.125),
    |mean, std| (mean * 16.0, std * 16.0),
    |_, _| (-1.0, 0.125),
    |_, _| (0.0, 1000.0),
    |_, _| (0.0, 1e-6),
];

/// This draw, of standard normals, is rounded to whole numbers: only zeros and ties tell `<` from `<=`.
const DRAW_OF_TIES: usize = DRAWS.len() + 2;

#[derive(Clone, Debug)]
pub struct Counterexample {
    /// The inputs of both graphs, and their elements.
    pub inputs: Vec<Value>,
    pub arrays: Vec<Array>,
    /// The position of an output, of one of its elements, and that element in each graph.
    pub output: usize,
    pub element: Vec<u64>,
    pub values: [f64; 2],
}

/// The clearest difference found, or what was tried. `inputs` has the inputs of both graphs.
pub fn search(
    graphs: [&Graph; 2],
    programs: &[Program; 2],
    inputs: &Graph,
    seed: u64,
) -> Result<Counterexample, String> {
    let steps: f64 = programs.iter().map(steps).sum();
    let is_huge = |graph: &&Graph| graph.values().iter().any(|value| value.elements() > MOST_ELEMENTS);
    if steps > MOST_STEPS_AT_ONCE || graphs.iter().any(is_huge) {
        return Err("the graphs are too large to evaluate".into());
    }
    let draws = ((MOST_STEPS / steps) as usize).clamp(3, MOST_DRAWS);
    let mut best: Option<(f64, Counterexample)> = None;
    for draw in 0..draws {
        let found = try_draw(graphs, inputs, draw, seed).map_err(|error| format!("evaluating them failed: {error}"))?;
        best = best.into_iter().chain(found).max_by(|a, b| a.0.total_cmp(&b.0));
        if best.as_ref().is_some_and(|(size, _)| *size >= PLAIN || draw >= DRAWS.len()) {
            break;
        }
    }
    best.map(|(_, found)| found)
        .ok_or(format!("the graphs agreed on {draws} random inputs, wherever both were defined"))
}

fn steps(program: &Program) -> f64 {
    let inputs: u64 = program.inputs.iter().map(|&input| program.tensor(input).elements()).sum();
    let definitions = program.definitions.iter().map(|definition| {
        let extent = if let Term::Reduce(_, axis, _) = program.terms[definition.body] { axis.extent } else { 0 };
        program.tensor(definition.tensor).elements() as f64 * (extent as f64 + STEPS_PER_ELEMENT)
    });
    inputs as f64 * STEPS_PER_ELEMENT + definitions.sum::<f64>()
}

fn try_draw(
    graphs: [&Graph; 2],
    inputs: &Graph,
    draw: usize,
    seed: u64,
) -> Result<Option<(f64, Counterexample)>, Error> {
    let mut drawn = Graph::new("");
    for (input, value) in inputs.inputs().iter().zip(inputs.input_values()) {
        let sample = match (input.sample, value.dtype.int_range()) {
            (Sample::Normal { mean, std }, _) => {
                let (mean, std) = DRAWS[draw % DRAWS.len()](mean, std);
                Sample::Normal { mean: mean.clamp(f64::MIN, f64::MAX), std: std.min(f64::MAX) }
            }
            (_, Some((least, most))) if !draw.is_multiple_of(3) => {
                let reach = if draw % 3 == 1 { 8 } else { 1 << 20 };
                Sample::Integers { low: least.max(-reach), high: most.min(reach) + 1 }
            }
            (given, _) => given,
        };
        drawn.add_input(value.clone(), false, Some(sample))?;
    }
    let mut arrays = sample(&drawn, seed.wrapping_add(draw as u64))?;
    for array in arrays.iter_mut().filter(|array| draw == DRAW_OF_TIES && array.dtype.kind() == Kind::Real) {
        let whole = array.values().map(|value| Scalar::real(value.to_f64().round()));
        *array = Array::from_values(array.shape.clone(), array.dtype, whole);
    }
    let run = |precision| -> Result<Vec<Vec<Array>>, Error> {
        let position = |value: &Value| drawn.find(&value.name).map_or(0, |id| id.0 as usize);
        let own = |graph: &Graph| -> Vec<Array> { graph.input_values().map(|v| arrays[position(v)].clone()).collect() };
        graphs.iter().map(|graph| interpret(graph, &own(graph), precision)).collect()
    };
    let exact = run(Precision::Exact)?;
    // Only on ordinary inputs is an infinity a value, such as a mask's, rather than an overflow.
    let differences = exact[0].iter().zip(&exact[1]).map(|(a, b)| largest_difference(a, b, draw == 0));
    let found = differences.enumerate().filter_map(|(output, found)| Some((output, found?)));
    let Some((output, (size, offset))) = found.max_by(|a, b| a.1.0.total_cmp(&b.1.0)) else { return Ok(None) };

    let values = [0, 1].map(|side| exact[side][output].get(offset).to_f64());
    if exact[0][output].dtype.kind() == Kind::Real {
        let rounded = run(Precision::OpByOp)?;
        let errors = (0..2).flat_map(|side| exact[side][output].values().zip(rounded[side][output].values()));
        let errors = errors.map(|(a, b)| (a.to_f64() - b.to_f64()).abs()).filter(|error| error.is_finite());
        if (values[0] - values[1]).abs() <= NOISE_SHARE * errors.fold(0.0, f64::max) {
            return Ok(None);
        }
    }
    let shape = &exact[0][output].shape;
    let element =
        (0..shape.len()).map(|at| offset as u64 / shape[at + 1..].iter().product::<u64>() % shape[at]).collect();
    Ok(Some((
        size,
        Counterexample { inputs: drawn.input_values().cloned().collect(), arrays, output, element, values },
    )))
}

/// The largest difference, relative to the elements or to a typical one, and its offset.
fn largest_difference(a: &Array, b: &Array, counts_infinity: bool) -> Option<(f64, usize)> {
    let finite = a.values().map(Scalar::to_f64).filter(|value| value.is_finite());
    let typical = finite.map(f64::abs).sum::<f64>() / a.len() as f64;
    let size = |(x, y): (Scalar, Scalar)| match (x.to_f64(), y.to_f64()) {
        _ if x.kind() != Kind::Real => f64::from(x.to_i64() != y.to_i64()),
        (x, y) if x.is_nan() || y.is_nan() || x == y => 0.0,
        (x, y) if x.is_infinite() || y.is_infinite() => f64::from(counts_infinity && x.abs().min(y.abs()) < 1e30),
        (x, y) => ((x - y).abs() - LEAST_ABSOLUTE) / x.abs().max(y.abs()).max(typical),
    };
    let sizes = a.values().zip(b.values()).map(size).zip(0..);
    sizes.filter(|(size, _)| *size > LEAST_RELATIVE).reduce(|best, next| if next.0 > best.0 { next } else { best })
}
