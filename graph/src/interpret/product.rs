//! Contractions.

use super::Call;
use super::reduce::softmax;
use super::tensor::{Tensor, copied};
use crate::op::Equation;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::Result;
use superopt_ir::scalar::{Func, Scalar};

/// Independent partial sums, which let the processor overlap additions.
const LANES: usize = 4;

fn dot(kind: Kind, a: &[u64], b: &[u64]) -> Scalar {
    if kind != Kind::Real {
        return Scalar::Int(a.iter().zip(b).fold(0u64, |sum, (a, b)| sum.wrapping_add(a.wrapping_mul(*b))) as i64);
    }
    let product = |a: u64, b: u64| f64::from_bits(a) * f64::from_bits(b);
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + product(a[lane], b[lane]));
    }
    Scalar::real(sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| product(*a, *b))).sum())
}

fn last_two_swapped(x: &Tensor) -> Result<Tensor> {
    let last = x.shape.len() - 1;
    x.permuted(&(0..last - 1).chain([last, last - 1]).collect::<Vec<_>>())
}

/// `x`, whose axes have `letters`, with the axes `wanted`. Each letter must be among those.
fn arranged(x: &Tensor, letters: &[char], wanted: &[(char, u64)], shape: &[u64]) -> Result<Tensor> {
    let stride = |letter: char| -> u64 {
        let axes = (0..letters.len()).filter(|&axis| letters[axis] == letter && x.shape[axis] != 1);
        axes.map(|axis| x.shape[axis + 1..].iter().product::<u64>()).sum()
    };
    let digits: Vec<(u64, u64)> = wanted.iter().rev().map(|&(letter, extent)| (extent, stride(letter))).collect();
    let flat = Tensor::generate(&[shape.iter().product()], x.kind, |at| {
        let step = |(offset, rest), (extent, stride): &(u64, u64)| (offset + rest % extent * stride, rest / extent);
        x.get(digits.iter().fold((0, at[0]), step).0)
    });
    Ok(flat?.reshaped(shape))
}

impl Call<'_> {
    /// The rows of `a[.., M, K]` times those of `b[.., N, K]`, for a position in `[.., M, N]`.
    fn rows_times_rows(a: &Tensor, b: &Tensor, at: &[u64]) -> Scalar {
        let rank = at.len() - 1;
        let other = &mut copied(&at[..rank])[..rank];
        other[rank - 1] = at[rank];
        dot(a.kind, a.row(&at[..rank]), b.row(other))
    }

    pub fn matmul(&self) -> Result<Tensor> {
        let (mut a, mut b, mut shape) = (self.operands[0].clone(), self.operands[1].clone(), self.result.shape.clone());
        if b.shape.len() == 1 {
            b.shape.push(1);
            shape.push(1);
        }
        if a.shape.len() == 1 {
            a.shape.insert(0, 1);
            shape.insert(shape.len() - 1, 1);
        }
        let b = last_two_swapped(&b)?;
        let product = Tensor::generate(&shape, a.kind, |at| self.store(Self::rows_times_rows(&a, &b, at)))?;
        Ok(product.reshaped(&self.result.shape))
    }

    pub fn linear(&self) -> Result<Tensor> {
        let (x, w) = (&self.operands[0], &self.operands[1]);
        self.each(|at| {
            let product = dot(x.kind, x.row(&at[..x.shape.len() - 1]), w.row(at));
            self.operands.get(2).map_or(product, |bias| Func::Add.apply(&[product, bias.at(at)]))
        })
    }

    pub fn einsum(&self, equation: &Equation) -> Result<Tensor> {
        let shapes: Vec<&[u64]> = self.operands.iter().map(|operand| &operand.shape[..]).collect();
        let mut done = self.operands[0].clone();
        let one = Tensor::scalar(if done.kind == Kind::Real { Scalar::real(1.0) } else { Scalar::Int(1) });
        for step in equation.steps(&shapes)? {
            let (next, letters) = step.next.map_or((&one, &[][..]), |n| (&self.operands[n], &equation.operands[n]));
            let kept: Vec<(char, u64)> = step.kept.iter().copied().zip(step.shape.iter().copied()).collect();
            let summed: Vec<(char, u64)> = step.summed.iter().copied().zip(step.over.iter().copied()).collect();
            // Each side becomes rows along the summed letters, of extent 1 on the kept letters that it lacks.
            let side = |x: &Tensor, letters: &[char]| {
                let own =
                    kept.iter().map(|&(letter, extent)| (letter, if letters.contains(&letter) { extent } else { 1 }));
                let own: Vec<(char, u64)> = own.collect();
                let shape: Vec<u64> = own.iter().map(|axis| axis.1).chain([step.over.iter().product()]).collect();
                arranged(x, letters, &[&own[..], &summed].concat(), &shape)
            };
            let (a, b) = (side(&done, &step.done)?, side(next, letters)?);
            done = Tensor::generate(&step.shape, a.kind, |at| self.store(dot(a.kind, a.row(at), b.row(at))))?;
        }
        Ok(done)
    }

    /// Op by op, this rounds as fused kernels do: the scores to f32, and the weights to the operands' type.
    pub fn attention(&self, scale: f64, causal: bool) -> Result<Tensor> {
        let (q, k, values) = (&self.operands[0], &self.operands[1], last_two_swapped(&self.operands[2])?);
        let (&[.., heads, rows, width], &[.., key_heads, keys, _]) = (&self.result.shape[..], &k.shape[..]) else {
            unreachable!("a graph's shapes are checked")
        };
        Tensor::by_rows(&self.result.shape, Kind::Real, |at| {
            let (last, mut source) = (at.len() - 1, at.to_vec());
            source[last - 1] /= heads / key_heads;
            let scores = (0..keys).map(|key| {
                source[last] = key;
                let mask = self.operands.get(3).map(|mask| mask.at(&[at, &[key]].concat()));
                if mask == Some(Scalar::Bool(false)) || causal && key + rows > at[last] + keys {
                    return f64::NEG_INFINITY;
                }
                let product = self.precision.convert(dot(Kind::Real, q.row(at), k.row(&source)), DType::F32);
                product.to_f64() * scale + mask.filter(|mask| mask.kind() == Kind::Real).map_or(0.0, Scalar::to_f64)
            });
            let mut weights: Vec<f64> = scores.collect();
            softmax(&mut weights);
            let weights: Vec<u64> = weights.iter().map(|&w| self.store(Scalar::real(w)).to_f64().to_bits()).collect();
            let row = (0..width).map(|column| {
                source[last] = column;
                self.store(dot(Kind::Real, &weights, values.row(&source)))
            });
            row.collect()
        })
    }
}
