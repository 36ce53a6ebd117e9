//! Random inputs.

use crate::graph::{Graph, Sample, Value};
use fastrand::Rng;
use rayon::prelude::*;
use superopt_ir::array::Array;
use superopt_ir::error::Result;
use superopt_ir::memory::allocate;
use superopt_ir::scalar::Scalar;

/// The elements that one generator draws, so that the result does not depend on the number of threads.
const CHUNK: usize = 1 << 14;

/// The graph's inputs, drawn as each one's `sample` says. Fails if they do not fit in memory.
pub fn sample(graph: &Graph, seed: u64) -> Result<Vec<Array>> {
    let mut rng = Rng::with_seed(seed);
    let drawn =
        graph.inputs().iter().zip(graph.input_values()).map(|(input, value)| {
            draw(value, input.sample, &mut rng).map_err(|error| error.about("input", &value.name))
        });
    drawn.collect()
}

fn draw(value: &Value, sample: Sample, rng: &mut Rng) -> Result<Array> {
    let (mut bytes, size) = (allocate::<u8>(value.bytes())?, value.dtype.bytes() as usize);
    // Quantised data fill their type's range, so the tails of a draw would overflow.
    let limit = value.dtype.f8_limit().unwrap_or(f64::INFINITY);
    let generators: Vec<Rng> = bytes.chunks(CHUNK * size).map(|_| rng.fork()).collect();
    bytes.par_chunks_mut(CHUNK * size).zip(generators).for_each(|(chunk, mut rng)| {
        let values = (0..chunk.len() / size).map(|_| match sample {
            Sample::Normal { mean, std } => Scalar::real((mean + std * normal(&mut rng)).clamp(-limit, limit)),
            Sample::Integers { low, high } => Scalar::Int(rng.i64(low..high)),
        });
        chunk.copy_from_slice(&Array::from_values(Vec::new(), value.dtype, values).bytes);
    });
    Ok(Array { shape: value.shape.clone(), dtype: value.dtype, bytes })
}

/// The Box-Muller transform.
fn normal(rng: &mut Rng) -> f64 {
    ((-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos()).into()
}
