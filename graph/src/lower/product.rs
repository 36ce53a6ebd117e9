//! Contractions.

use super::builder::Builder;
use crate::op::{Binary, Equation};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::Index;
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::TensorId;

impl Builder {
    /// A sum over `over` of products of operands of type `dtype`, whose indices `place` gives.
    pub fn contract(
        &mut self,
        (step, shape): (&str, &[u64]),
        (factors, dtype): ([TensorId; 2], DType),
        over: &[u64],
        place: impl FnOnce(&[Index], &[Index]) -> [Vec<Index>; 2],
    ) -> TensorId {
        // No rewriting may round a new operand to 8 bits.
        let dtype = if dtype.is_f8() { DType::F32 } else { dtype };
        let marked = dtype.kind() == Kind::Real && over.iter().any(|&extent| extent > 1);
        self.fold(step, shape, (Monoid::Sum, dtype.kind()), over, |b, at, bound| {
            let places = place(at, bound);
            let operands = [0, 1].map(|side| {
                let element = b.read(factors[side], &places[side]);
                if marked { b.map(Func::Fit(dtype), &[element]) } else { element }
            });
            b.map(Func::Mul, &operands)
        })
    }

    pub fn matmul(&mut self, a: TensorId, b: TensorId, shape: &[u64]) -> TensorId {
        let left = self.shape(a);
        let (rows, columns) = (usize::from(left.len() > 1), usize::from(self.shape(b).len() > 1));
        self.contract(("product", shape), ([a, b], self.dtype(a)), &left[left.len() - 1..], |at, k| {
            let (front, column) = at.split_at(at.len() - columns);
            [[front, k].concat(), [&front[..front.len() - rows], k, column].concat()]
        })
    }

    pub fn linear(&mut self, operands: &[TensorId], shape: &[u64]) -> TensorId {
        let (x, w, weights) = (operands[0], operands[1], self.shape(operands[1]));
        let product =
            self.contract(("product", shape), ([x, w], self.dtype(x)), &weights[weights.len() - 1..], |at, k| {
                let (front, row) = at.split_at(at.len() + 1 - weights.len());
                [[front, k].concat(), [row, k].concat()]
            });
        operands.get(2).map_or(product, |&bias| self.binary(Binary::Add, product, bias))
    }

    /// Multiplies from left to right, summing over each letter once nothing later needs it.
    pub fn einsum(&mut self, equation: &Equation, operands: &[TensorId]) -> TensorId {
        let shapes: Vec<&[u64]> = operands.iter().map(|&operand| &self.program.tensor(operand).shape[..]).collect();
        let steps = equation.steps(&shapes).expect("a graph's shapes are checked");
        let dtype = self.dtype(operands[0]);
        steps.iter().fold(operands[0], |done, step| {
            let place = |letters: &[char], at: &[Index], bound: &[Index]| -> Vec<Index> {
                let known = || step.kept.iter().chain(&step.summed).zip(at.iter().chain(bound));
                letters
                    .iter()
                    .filter_map(|letter| Some(known().find(|(known, _)| *known == letter)?.1.clone()))
                    .collect()
            };
            match step.next {
                Some(next) => {
                    self.contract(("product", &step.shape), ([done, operands[next]], dtype), &step.over, |at, k| {
                        [place(&step.done, at, k), place(&equation.operands[next], at, k)]
                    })
                }
                None => self.fold("sum", &step.shape, (Monoid::Sum, dtype.kind()), &step.over, |b, at, k| {
                    b.read(done, &place(&step.done, at, k))
                }),
            }
        })
    }

    pub fn attention(&mut self, operands: &[TensorId], scale: f64, causal: bool, shape: &[u64]) -> TensorId {
        let (q, k, v) = (operands[0], operands[1], operands[2]);
        let (key_shape, dtype) = (self.shape(k), self.dtype(q));
        let (&[.., heads, rows, _], &[.., key_heads, keys, depth]) = (shape, &key_shape[..]) else {
            unreachable!("a graph's shapes are checked")
        };
        let row_axis = shape.len() - 2;
        let key_head =
            |at: &[Index]| [&at[..row_axis - 1], &[at[row_axis - 1].floor_div((heads / key_heads) as i64)]].concat();
        let score_shape = [&shape[..=row_axis], &[keys]].concat();
        let product = self.contract(("scores", &score_shape), ([q, k], dtype), &[depth], |at, d| {
            [[&at[..=row_axis], d].concat(), [&key_head(at), &at[row_axis + 1..], d].concat()]
        });
        let mut scores = self.with_number(Binary::Mul, product, scale);
        let hidden = self.number(Scalar::real(f64::NEG_INFINITY));
        match operands.get(3) {
            Some(&bias) if self.is_real(bias) => scores = self.binary(Binary::Add, scores, bias),
            Some(&visible) => scores = self.select(visible, scores, hidden),
            None => {}
        }
        if causal {
            let visible = self.define("mask", &[rows, keys], Kind::Bool, |b, at| {
                b.test(at[0].clone() + (keys as i64 - rows as i64) - at[1].clone())
            });
            scores = self.select(visible, scores, hidden);
        }
        let weights = self.softmax(scores, row_axis + 1);
        self.contract(("product", shape), ([weights, v], dtype), &[keys], |at, key| {
            [[&at[..=row_axis], key].concat(), [&key_head(at), key, &at[row_axis + 1..]].concat()]
        })
    }
}
