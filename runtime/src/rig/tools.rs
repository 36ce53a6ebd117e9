//! Sampling, comparing and hashing on the GPU, where the tensors are: the host side of `tools.cu`.

use super::inputs::Distribution;
use crate::compile::{Cubin, Grid};
use crate::driver::{Context, Memory, Stream};
use crate::error::Result;
use crate::launch::Function;
use superopt_graph::compare::Errors;
use superopt_graph::sample::cycle;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::program::Tensor;

pub(super) const SOURCE: &str = include_str!("tools.cu");

const GRID: Grid = Grid { blocks: 512, threads: 1024, cluster: 1, shared_bytes: 0, dependent: false };
/// Rows below this count are too few for a warp each to fill the GPU.
const FEW_ROWS: u64 = 2048;
/// A tensor that is one row is cut into segments of this length.
const PIECE: u64 = 1024;
/// The least squared size of a typical row.
const TINY: f64 = 1e-60;

/// An output as it should be. Floats are in f32.
pub(super) struct Exact {
    pub memory: Memory,
    /// The mean over rows of their squared norm, which the first comparison finds.
    typical_size: Option<f64>,
    /// Elements that are not finite, nearly overflow, or are the least i32 or i64, are left out of comparisons.
    finite_only: bool,
}

impl Exact {
    pub fn new(memory: Memory, finite_only: bool) -> Self {
        Exact { memory, typical_size: None, finite_only }
    }
}

pub(super) struct Tools {
    sample: Function,
    compare: Function,
    digest: Function,
    totals: Memory,
}

impl Tools {
    pub fn new(context: Context, cubin: &Cubin) -> Result<Tools> {
        let load = |name| Function::load(context, cubin, name, GRID);
        Ok(Tools {
            sample: load("sample")?,
            compare: load("compare")?,
            digest: load("digest")?,
            totals: Memory::new(32)?,
        })
    }

    /// Fills `copies` tensors, `stride` bytes apart, each with other values.
    ///
    /// # Safety
    /// They must lie in allocated memory.
    pub unsafe fn sample(
        &self,
        stream: &Stream,
        tensor: &Tensor,
        [address, copies, stride]: [u64; 3],
        law: Distribution,
        seed: u64,
    ) -> Result<()> {
        let (dtype, elements, row) = (code(tensor.dtype), tensor.elements(), *tensor.shape.last().unwrap_or(&1));
        let (mean, deviation, low) = (law.mean.to_bits(), law.deviation.to_bits(), law.low as u64);
        let prefix = if law.infinite_prefixes { row / 2 } else { 0 };
        let (order, [length, step]) = (law.order as u64, cycle(law.range));
        let fields = [
            address, dtype, elements, copies, stride, seed, mean, deviation, low, law.range, order, length, step, row,
            prefix,
        ];
        // SAFETY: the fields are those of `Sample`, and the caller vouches for the memory.
        unsafe { launch(self.sample, fields, stream) }
    }

    /// What `superopt_graph::compare::errors` gives.
    ///
    /// # Safety
    /// `got` and `exact` must both hold a tensor of this shape, and `got` one of this type.
    pub unsafe fn errors(&self, stream: &Stream, tensor: &Tensor, got: u64, exact: &mut Exact) -> Result<Errors> {
        let elements = tensor.elements();
        if elements == 0 {
            return Ok(Errors { whole: 0.0, worst_row: 0.0 });
        }
        let rows = elements / tensor.shape.last().unwrap_or(&1);
        let row_length = if rows == 1 { PIECE } else { elements / rows };
        let by_block = rows < FEW_ROWS && row_length > PIECE;
        let lanes = if by_block { GRID.threads.into() } else { (row_length / 4).clamp(1, 32).next_power_of_two() };
        let totals = |typical: f64| {
            let (dtype, finite_only, exact) = (code(tensor.dtype), exact.finite_only.into(), exact.memory.address);
            let fields =
                [got, exact, dtype, elements, row_length, lanes, typical.to_bits(), finite_only, self.totals.address];
            // SAFETY: the fields are those of `Compare`, and the caller vouches for the memory.
            unsafe { self.totals(self.compare, fields, stream) }.map(|words| words.map(f64::from_bits))
        };
        let typical = match exact.typical_size {
            Some(known) => known,
            None => (totals(1.0)?[0] / rows as f64).max(TINY),
        };
        let [_, miss, worst, _] = totals(typical)?;
        exact.typical_size = Some(typical);
        let real = tensor.dtype.kind() == Kind::Real;
        let whole = if real { (miss / rows as f64 / typical).sqrt() } else { miss / elements as f64 };
        Ok(Errors { whole, worst_row: if real && rows > 1 { worst.sqrt() } else { whole } })
    }

    /// A hash of the whole allocation.
    pub fn digest(&self, stream: &Stream, memory: &Memory) -> Result<u64> {
        // SAFETY: the fields are those of `Digest`, and the words lie in the allocation.
        Ok(unsafe { self.totals(self.digest, [memory.address, memory.bytes / 8, self.totals.address], stream) }?[3])
    }

    unsafe fn totals<const N: usize>(&self, kernel: Function, fields: [u64; N], stream: &Stream) -> Result<[u64; 4]> {
        stream.fill(&self.totals, self.totals.bytes, 0)?;
        // SAFETY: the caller vouches for the fields.
        unsafe { launch(kernel, fields, stream) }?;
        let bytes = stream.download(&self.totals)?;
        Ok(std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word])))
    }
}

unsafe fn launch<const N: usize>(kernel: Function, mut fields: [u64; N], stream: &Stream) -> Result<()> {
    // SAFETY: each kernel takes one struct of 8-byte fields, for which the caller vouches.
    unsafe { kernel.launch(GRID, &mut [fields.as_mut_ptr().cast()], stream.0) }
}

/// The value of `Type` in `tools.cu`.
fn code(dtype: DType) -> u64 {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 1,
        DType::Bf16 => 2,
        DType::F8e4m3 => 3,
        DType::F8e5m2 => 4,
        DType::I64 => 5,
        DType::I32 => 6,
        DType::I8 => 7,
        DType::U8 => 8,
        DType::Bool => 9,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::Entered;
    use crate::{Compiler, Device};
    use std::io::Write;
    use superopt_graph::compare;
    use superopt_graph::graph::{Order, Sample};
    use superopt_ir::array::Array;
    use superopt_ir::scalar::Scalar;

    fn on_gpu(test: impl FnOnce(&Tools, &Stream)) {
        let Ok(device) = Device::open(0) else {
            return writeln!(std::io::stderr(), "SKIPPED: this test needs a GPU").unwrap();
        };
        let context = Context::primary(0).unwrap();
        let _entered: Entered = context.enter().unwrap();
        let cubin = Compiler::new(&device.chip()).unwrap().cubin(SOURCE).unwrap();
        test(&Tools::new(context, &cubin).unwrap(), &Stream::new().unwrap());
    }

    fn tensor(shape: &[u64], dtype: DType) -> Tensor {
        Tensor::new(String::new(), shape.to_vec(), dtype)
    }

    #[test]
    fn the_tools_compile_for_both_targets() {
        for chip in ["sm_80", "sm_90a"] {
            assert!(Compiler::new(chip).unwrap().cubin(SOURCE).unwrap().starts_with(b"\x7fELF"));
        }
    }

    #[test]
    fn errors_are_those_that_the_host_finds() {
        let shapes: [&[u64]; 8] =
            [&[], &[0, 3], &[5000], &[700, 1], &[33, 13], &[3, 4099], &[2, 9, 300], &[20000, 130]];
        let specials = [(1.0, 1.0), (f64::NAN, f64::NAN), (f64::NAN, 1.0), (1.0, f64::INFINITY), (9.0, 1.0)];
        on_gpu(|tools, stream| {
            let mut rng = fastrand::Rng::with_seed(3);
            for (number, (shape, dtype)) in
                shapes.iter().flat_map(|shape| DType::ALL.map(|dtype| (shape, dtype))).enumerate()
            {
                let tensor = tensor(shape, dtype);
                let mut pair = || Some(rng.f64() * 6.0).map(|value| (value + rng.f64() * 0.05, value));
                let mut pairs: Vec<_> = std::iter::from_fn(&mut pair).take(tensor.elements() as usize).collect();
                pairs.last_mut().into_iter().for_each(|last| *last = specials[number % specials.len()]);
                let got = Array::from_values(shape.to_vec(), dtype, pairs.iter().map(|pair| Scalar::real(pair.0)));
                let wide = if dtype.kind() == Kind::Real { DType::F32 } else { dtype };
                let exact = Array::from_values(shape.to_vec(), wide, pairs.iter().map(|pair| Scalar::real(pair.1)));
                let (on_device, mut answer) =
                    (stream.upload(&got.bytes).unwrap(), Exact::new(stream.upload(&exact.bytes).unwrap(), false));
                // SAFETY: both were just uploaded.
                let found = unsafe { tools.errors(stream, &tensor, on_device.address, &mut answer) }.unwrap();
                let wanted = compare::errors(&got, &exact);
                let close = |a: f64, b: f64| a == b || (a - b).abs() < 1e-9 * a.min(b);
                let agree = close(found.whole, wanted.whole) && close(found.worst_row, wanted.worst_row);
                assert!(agree, "{dtype}{shape:?}: {found:?} and {wanted:?}");
            }
        });
    }

    #[test]
    fn integers_may_be_sorted_or_a_permutation() {
        on_gpu(|tools, stream| {
            let tensor = tensor(&[3, 5000], DType::I32);
            let memory = Memory::new(tensor.bytes()).unwrap();
            let [sorted, mut shuffled] = [Order::Sorted, Order::Permutation].map(|order| {
                let law = Sample::Integers { low: -7, high: 14_993, order }.into();
                // SAFETY: there is room for one copy.
                unsafe { tools.sample(stream, &tensor, [memory.address, 1, 0], law, 1) }.unwrap();
                let array = Array { shape: vec![15_000], dtype: DType::I32, bytes: stream.download(&memory).unwrap() };
                Vec::from_iter(array.values().map(|value| value.to_i64()))
            });
            assert!(sorted.chunks(5000).all(|row| row.is_sorted() && row[0] < 0 && row[4999] > 14_980));
            assert!(!shuffled.is_sorted());
            shuffled.sort_unstable();
            assert_eq!(shuffled, Vec::from_iter(-7..14_993));
        });
    }

    #[test]
    fn samples_follow_their_distribution_and_differ_between_copies() {
        let (normal, integers) = (Sample::Normal { mean: 3.0, std: 0.5 }, Sample::integers(-5, 3));
        on_gpu(|tools, stream| {
            for dtype in [DType::F32, DType::F16, DType::Bf16, DType::F8e4m3, DType::I64, DType::I32, DType::I8] {
                let (law, mean, variance) = if dtype.kind() == Kind::Real {
                    (normal, 3.0, if dtype.is_f8() { 0.255 } else { 0.25 })
                } else {
                    (integers, -1.5, 5.25)
                };
                let tensor = tensor(&[300_000], dtype);
                let memory = Memory::new(2 * tensor.bytes()).unwrap();
                // SAFETY: there is room for two copies.
                unsafe { tools.sample(stream, &tensor, [memory.address, 2, tensor.bytes()], law.into(), 1) }.unwrap();
                let array = Array { shape: vec![600_000], dtype, bytes: stream.download(&memory).unwrap() };
                let moment = |power| array.values().map(|value| (value.to_f64() - mean).powi(power)).sum::<f64>() / 6e5;
                assert!(moment(1).abs() < 0.02 && (moment(2) / variance - 1.0).abs() < 0.02, "{dtype}");
                assert!(array.bytes[..64] != array.bytes[tensor.bytes() as usize..][..64]);

                let before = tools.digest(stream, &memory).unwrap();
                assert_eq!(tools.digest(stream, &memory).unwrap(), before);
                stream.fill(&memory, 1, !array.bytes[0]).unwrap();
                assert_ne!(tools.digest(stream, &memory).unwrap(), before);
            }
        });
    }
}
