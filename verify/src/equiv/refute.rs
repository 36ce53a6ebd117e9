//! Looks for inputs on which two graphs differ, by running the interpreter in f64.

use superopt_graph::graph::{Sample, Value};
use superopt_graph::{Graph, Precision, interpret, sample};
use superopt_ir::Error;
use superopt_ir::array::Array;
use superopt_ir::dtype::Kind;
use superopt_ir::program::Program;
use superopt_ir::scalar::Scalar;
use superopt_ir::term::Term;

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

/// In this one, half of the integers are the ends of their type, where arithmetic wraps around.
const DRAW_OF_ENDS: usize = DRAWS.len() + 3;

/// The draws that a proof must survive, as far as these steps allow. None is so wide that f64 overflows.
const CHALLENGE_DRAWS: [usize; 7] = [0, 3, DRAW_OF_TIES, 5, 1, 2, 4];
const CHALLENGE_STEPS: f64 = 1e9;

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

/// A counterexample, and how clear it is.
pub struct Difference {
    pub found: Counterexample,
    size: f64,
    /// Rounding each operator moves no element of that output by as much.
    pub is_steady: bool,
    /// Op by op, a finite value of the element is lost to overflow or underflow. So it may be in f64, too.
    leaves_range: bool,
}

pub struct Trial<'a> {
    pub graphs: [&'a Graph; 2],
    pub programs: &'a [Program; 2],
    /// The inputs of both graphs.
    pub inputs: &'a Graph,
    pub seed: u64,
}

impl Trial<'_> {
    /// The clearest difference found, or what was tried.
    pub fn search(&self) -> Result<Counterexample, String> {
        let steps = self.steps_within(MOST_STEPS_AT_ONCE).ok_or("the graphs are too large to evaluate")?;
        let draws = ((MOST_STEPS / steps) as usize).clamp(3, MOST_DRAWS);
        let mut best: Option<Difference> = None;
        for draw in 0..draws {
            let found = self.try_draw(draw).map_err(|error| format!("evaluating them failed: {error}"))?;
            best = best.into_iter().chain(found).max_by(|a, b| a.size.total_cmp(&b.size));
            if best.as_ref().is_some_and(|best| best.size >= PLAIN || draw >= DRAWS.len()) {
                break;
            }
        }
        best.map(|best| best.found)
            .ok_or(format!("the graphs agreed on {draws} random inputs, wherever both were defined"))
    }

    /// A shorter search, for graphs that were proved equal. A steady difference comes before any other.
    pub fn challenge(&self) -> Option<Difference> {
        let count = (CHALLENGE_STEPS / self.steps_within(MOST_STEPS)?).max(1.0) as usize;
        let found = CHALLENGE_DRAWS.into_iter().take(count).filter_map(|draw| self.try_draw(draw).ok()?);
        found.filter(|found| !found.leaves_range).min_by_key(|found| !found.is_steady)
    }

    /// The work of one evaluation of both graphs, if that is affordable.
    fn steps_within(&self, limit: f64) -> Option<f64> {
        let is_huge = |graph: &&Graph| graph.values().iter().any(|value| value.elements() > MOST_ELEMENTS);
        Some(self.programs.iter().map(steps).sum()).filter(|&steps| steps <= limit && !self.graphs.iter().any(is_huge))
    }

    fn try_draw(&self, draw: usize) -> Result<Option<Difference>, Error> {
        let arrays = drawn(self.inputs, draw, self.seed)?;
        let run = |precision| -> Result<Vec<Vec<Array>>, Error> {
            let array = |value: &Value| arrays[self.inputs.find(&value.name).map_or(0, |id| id.0 as usize)].clone();
            let outputs =
                |graph: &&Graph| interpret(graph, &Vec::from_iter(graph.input_values().map(array)), precision);
            self.graphs.iter().map(outputs).collect()
        };
        let exact = run(Precision::Exact)?;
        // Only on ordinary inputs is an infinity a value, such as a mask's, rather than an overflow.
        let differences = exact[0].iter().zip(&exact[1]).map(|(a, b)| largest_difference(a, b, draw == 0));
        let found = differences.enumerate().filter_map(|(output, found)| Some((output, found?)));
        let Some((output, (size, offset))) = found.max_by(|a, b| a.1.0.total_cmp(&b.1.0)) else { return Ok(None) };

        let rounded = run(Precision::OpByOp)?;
        let [values, rounded_values] =
            [&exact, &rounded].map(|outputs| [0, 1].map(|side| outputs[side][output].get(offset).to_f64()));
        let errors = (0..2).flat_map(|side| exact[side][output].values().zip(rounded[side][output].values()));
        let errors = errors.map(|(a, b)| (a.to_f64() - b.to_f64()).abs()).filter(|error| error.is_finite());
        let (gap, noise) = ((values[0] - values[1]).abs(), errors.fold(0.0, f64::max));
        if exact[0][output].dtype.kind() == Kind::Real && gap <= NOISE_SHARE * noise {
            return Ok(None);
        }
        let shape = &exact[0][output].shape;
        let element =
            (0..shape.len()).map(|at| offset as u64 / shape[at + 1..].iter().product::<u64>() % shape[at]).collect();
        let inputs = self.inputs.input_values().cloned().collect();
        Ok(Some(Difference {
            found: Counterexample { inputs, arrays, output, element, values },
            size,
            is_steady: gap >= 2.0 * noise,
            leaves_range: (0..2).any(|side| values[side].is_finite() && !rounded_values[side].is_finite()),
        }))
    }
}

fn steps(program: &Program) -> f64 {
    let inputs: u64 = program.inputs.iter().map(|&input| program.tensor(input).elements()).sum();
    let definitions = program.definitions.iter().map(|definition| {
        let extent = if let Term::Reduce(_, axis, _) = program.terms[definition.body] { axis.extent } else { 0 };
        program.tensor(definition.tensor).elements() as f64 * (extent as f64 + STEPS_PER_ELEMENT)
    });
    inputs as f64 * STEPS_PER_ELEMENT + definitions.sum::<f64>()
}

fn drawn(inputs: &Graph, draw: usize, seed: u64) -> Result<Vec<Array>, Error> {
    let mut drawn = Graph::new("");
    for (input, value) in inputs.inputs().iter().zip(inputs.input_values()) {
        let sample = match (input.sample, value.dtype.int_range()) {
            (Sample::Normal { mean, std }, _) => {
                let (mean, std) = DRAWS[draw % DRAWS.len()](mean, std);
                Sample::Normal { mean: mean.clamp(f64::MIN, f64::MAX), std: std.min(f64::MAX) }
            }
            (_, Some((least, most))) if !draw.is_multiple_of(3) => {
                let reach = if draw % 3 == 1 { 8 } else { 1 << 20 };
                Sample::integers(least.max(-reach), most.min(reach) + 1)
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
    for array in arrays.iter_mut().filter(|_| draw == DRAW_OF_ENDS) {
        let Some((least, most)) = array.dtype.int_range() else { continue };
        let ends = [Some(most), Some(least), None, None].into_iter().cycle();
        let values = array.values().zip(ends).map(|(value, end)| end.map_or(value, Scalar::Int));
        *array = Array::from_values(array.shape.clone(), array.dtype, values);
    }
    Ok(arrays)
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
