//! Random inputs.

use crate::graph::{Graph, Order, Sample, Value};
use fastrand::Rng;
use rayon::prelude::*;
use superopt_ir::array::Array;
use superopt_ir::error::Result;
use superopt_ir::index::gcd;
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
    let (row, start) = (i128::from(*value.shape.last().unwrap_or(&1)), rng.clone().u32(..));
    let cycle = if let Sample::Integers { low, high, .. } = sample { cycle(high.abs_diff(low)) } else { [1; 2] };
    bytes.par_chunks_mut(CHUNK * size).zip(generators).enumerate().for_each(|(number, (chunk, mut rng))| {
        let values = (number as i128 * CHUNK as i128..).take(chunk.len() / size).map(|at| match sample {
            Sample::Normal { mean, std } => Scalar::real((mean + std * normal(&mut rng)).clamp(-limit, limit)),
            Sample::Integers { low, high, order } => {
                let (range, drawn) = (i128::from(high.abs_diff(low)), rng.i64(low..high));
                let above = match order {
                    Order::Random => return Scalar::Int(drawn),
                    Order::Sorted => (at % row * range + i128::from(drawn.abs_diff(low))) / row,
                    Order::Permutation => (at + i128::from(start)) * i128::from(cycle[1]) % i128::from(cycle[0]),
                };
                Scalar::Int(low.wrapping_add(above as i64))
            }
        });
        chunk.copy_from_slice(&Array::from_values(Vec::new(), value.dtype, values).bytes);
    });
    Ok(Array { shape: value.shape.clone(), dtype: value.dtype, bytes })
}

/// The length of a permutation of a range, and a step that visits all of it. Neighbours land far apart.
pub fn cycle(range: u64) -> [u64; 2] {
    let length = range.clamp(1, 1 << 32);
    let golden = (length as f64 * 0.618) as u64;
    [length, (golden..length).find(|&step| gcd(step as i64, length as i64) == 1).unwrap_or(1)]
}

/// The Box-Muller transform.
fn normal(rng: &mut Rng) -> f64 {
    ((-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos()).into()
}
