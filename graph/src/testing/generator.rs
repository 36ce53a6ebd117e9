//! Grows a random graph as a chain of steps, each of which may add inputs and read earlier links.

use super::Case;
use super::steps::STEPS;
use crate::compare::{errors, slack};
use crate::graph::{Graph, Operand, Sample, Value, ValueId};
use crate::interpret::{Precision, interpret};
use crate::op::{Binary, Op};
use fastrand::Rng;
use superopt_ir::array::Array;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::Result;

const RAGGED: [u64; 12] = [1, 2, 3, 5, 7, 13, 17, 19, 31, 33, 37, 70];
const ALIGNED: [u64; 10] = [8, 16, 16, 24, 32, 40, 48, 64, 72, 136];
/// Long enough for several tiles, turns of a ring and parts of a split.
const LONG: [u64; 10] = [128, 131, 192, 200, 256, 257, 333, 392, 520, 1032];
/// The largest tensor of a small and of a large graph, which keeps an emulated run short.
const MOST_ELEMENTS: [u64; 2] = [6000, 70_000];
/// Errors are statistics: with fewer elements than this, luck decides whether one is within twice another.
const FEWEST_OUTPUT_ELEMENTS: u64 = 24;

pub(super) struct Generator {
    pub rng: Rng,
    pub graph: Graph,
    /// The type of every link.
    pub dtype: DType,
    /// The chain so far.
    pub links: Vec<ValueId>,
    is_large: bool,
}

/// The first graph of the seed's sequence in which rounding errors stay small.
pub(super) fn case(seed: u64, is_large: bool) -> Case {
    let mut rng = Rng::with_seed(seed);
    loop {
        let graph =
            Generator::grow(format!("random_{seed}"), rng.fork(), is_large).expect("an input and outputs are valid");
        let case = Case::sampled(graph, seed);
        if is_well_conditioned(&case) && !norms_a_level_row(&case) {
            return case;
        }
    }
}

fn is_well_conditioned(Case { graph, inputs, .. }: &Case) -> bool {
    let run = |precision| interpret(graph, inputs, precision).expect("a small graph fits in memory");
    run(Precision::OpByOp).iter().zip(&run(Precision::Exact)).all(|(rounded, exact)| {
        let limit = if rounded.dtype == DType::F32 { 0.03 } else { 2.0 } * slack(rounded.dtype);
        let is_real = exact.dtype.kind() == Kind::Real;
        let sizes = || exact.values().map(|value| value.to_f64().abs());
        let is_moderate = sizes().all(|size| size < 1e4) && sizes().any(|size| size > 1e-2);
        errors(rounded, exact).whole <= limit
            && (!is_real || is_moderate && exact.len() as u64 >= FEWEST_OUTPUT_ELEMENTS)
    })
}

/// A layer norm magnifies the rounding of such a row's mean, which op-by-op evaluation does not round.
fn norms_a_level_row(Case { graph, inputs, .. }: &Case) -> bool {
    let mut normed = graph.without_outputs();
    for node in graph.nodes().iter().filter(|node| matches!(node.op, Op::LayerNorm { eps } if eps < 0.01)) {
        normed.add_output(node.operands[0].value().expect("it norms a tensor")).expect("it is of this graph");
    }
    let is_level = |row: &[f64]| row.iter().all(|value| (value - row[0]).abs() < 0.05 * row[0].abs());
    let has_level_row = |x: &Array| {
        Vec::from_iter(x.values().map(|value| value.to_f64())).chunks(x.shape[x.shape.len() - 1] as usize).any(is_level)
    };
    !normed.outputs().is_empty()
        && interpret(&normed, inputs, Precision::Exact).expect("a small graph fits in memory").iter().any(has_level_row)
}

impl Generator {
    fn grow(name: String, mut rng: Rng, is_large: bool) -> Result<Graph> {
        let dtype = [DType::F32, DType::F16, DType::Bf16][rng.usize(..3)];
        let mut generator = Generator { rng, graph: Graph::new(name), dtype, links: Vec::new(), is_large };
        let mut shape = vec![generator.extent(), generator.extent()];
        while shape.len() < 4 && generator.rng.u8(..3) == 0 {
            shape.insert(0, generator.rng.u64(1..4));
        }
        while shape.iter().product::<u64>() > generator.most_elements() {
            let rows = shape.len() - 2;
            shape[rows] = shape[rows].div_ceil(2);
        }
        let mut last = generator.normal(&shape, 0.0, 1.0)?;
        let length = generator.rng.usize(1..=5);
        while generator.links.len() < length {
            let before = generator.graph.clone();
            generator.links.push(last);
            match generator.step(last) {
                Some(next) => last = next,
                None => (generator.graph, _) = (before, generator.links.pop()),
            }
        }
        generator.graph.add_output(last)?;
        if generator.rng.u8(..5) == 0 {
            let also = generator.pick(&generator.links.clone());
            generator.graph.add_output(also)?;
        }
        Ok(generator.graph)
    }

    /// One more link, unless the step drawn does not suit `x`.
    fn step(&mut self, x: ValueId) -> Option<ValueId> {
        let weighted: Vec<_> = STEPS.iter().flat_map(|&(weight, step)| std::iter::repeat_n(step, weight)).collect();
        let next = self.pick(&weighted)(self, x).ok()?;
        let is_small = self.graph.values().iter().all(|value| (1..=self.most_elements()).contains(&value.elements()));
        (is_small && self.shape(next).len() >= 2).then_some(next)
    }

    fn most_elements(&self) -> u64 {
        MOST_ELEMENTS[usize::from(self.is_large)]
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    pub fn extent(&mut self) -> u64 {
        if self.is_large && self.rng.bool() {
            return self.pick(&LONG);
        }
        if self.rng.bool() { self.pick(&RAGGED) } else { self.pick(&ALIGNED) }
    }

    pub fn shape(&self, x: ValueId) -> Vec<u64> {
        self.graph.value(x).shape.clone()
    }

    /// The last axis and its extent.
    pub fn last(&self, x: ValueId) -> (usize, u64) {
        let shape = self.shape(x);
        (shape.len() - 1, shape[shape.len() - 1])
    }

    /// An axis and its extent, more often than not the last.
    pub fn axis(&mut self, x: ValueId) -> (usize, u64) {
        let shape = self.shape(x);
        let axis = self.rng.usize(..shape.len() * 2).min(shape.len() - 1);
        (axis, shape[axis])
    }

    fn input(&mut self, shape: &[u64], dtype: DType, sample: Sample) -> Result<ValueId> {
        let name = format!("in{}", self.graph.inputs().len());
        self.graph.add_input(Value::new(name, shape, dtype), self.rng.bool(), Some(sample))
    }

    pub fn normal(&mut self, shape: &[u64], mean: f64, std: f64) -> Result<ValueId> {
        self.input(shape, self.dtype, Sample::Normal { mean, std })
    }

    /// Weights that keep the size of what they multiply, in a sum of `depth` terms.
    pub fn weights(&mut self, shape: &[u64], depth: u64) -> Result<ValueId> {
        self.normal(shape, 0.0, (depth as f64).powf(-0.5))
    }

    pub fn integers(&mut self, shape: &[u64], dtype: DType, low: i64, high: i64) -> Result<ValueId> {
        self.input(shape, dtype, Sample::integers(low, high))
    }

    fn add(&mut self, op: Op, operands: &[Operand]) -> Result<ValueId> {
        self.graph.add_node(format!("{}{}", op.name(), self.graph.nodes().len()), op, operands)
    }

    pub fn node(&mut self, op: Op, operands: &[ValueId]) -> Result<ValueId> {
        self.add(op, &operands.iter().map(|&operand| operand.into()).collect::<Vec<_>>())
    }

    pub fn binary(&mut self, binary: Binary, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<ValueId> {
        self.add(Op::Binary(binary), &[a.into(), b.into()])
    }

    pub fn select(&mut self, condition: ValueId, then: ValueId, otherwise: impl Into<Operand>) -> Result<ValueId> {
        self.add(Op::Where, &[condition.into(), then.into(), otherwise.into()])
    }
}
