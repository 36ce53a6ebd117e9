//! Finds the results that hang on a near tie, which no check of accuracy can judge.
//!
//! Where 16-bit rounding may decide a sort, a top-k or an `argmax`, the graph is evaluated a second time with each near
//! tie going the other way. Whatever that changes is left out.

use crate::build::{Build, lowest};
use crate::compare::slack;
use crate::graph::{Graph, Node, Operand, Value, ValueId};
use crate::infer::with_extent;
use crate::op::{Op, Reduction, Unary};
use std::cell::RefCell;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::Result;
use superopt_ir::scalar::Scalar;

/// Keys are nearly tied within this many times their type's slack, relative to the largest of them.
const NEAR: f64 = 2.0;
/// A change counts if it is this much of its row's largest element. Sums in another order change less.
const CHANGED: f64 = 1e-3;
/// An output is judged whole where more than this share of it would be left out.
const MOST_LEFT_OUT: f64 = 0.875;

/// A node that orders its keys along an axis, and keeps the first `count`.
struct Choice {
    keys: ValueId,
    axis: usize,
    descending: bool,
    count: u64,
    margin: f64,
}

struct Extended(RefCell<Graph>);

impl Graph {
    /// The graph with NaN, or the least i32 or i64, in the results that a near tie decides. `None` if it can have none,
    /// or is too large to evaluate twice.
    pub fn marking_ties(&self) -> Option<Graph> {
        let mut slacks = vec![0.0; self.values().len()];
        let mut choices = Vec::new();
        for node in self.nodes() {
            let operands = node.operands.iter().filter_map(|operand| operand.value());
            let inherited = operands.map(|operand| slacks[operand.0 as usize]).fold(0.0, f64::max);
            slacks[node.value.0 as usize] = inherited.max(self.own_slack(node));
            choices.push(self.choice(node, NEAR * inherited).filter(|_| inherited > 0.0));
        }
        choices.iter().any(Option::is_some).then(|| self.marked(&choices).ok())?
    }

    fn own_slack(&self, node: &Node) -> f64 {
        let dtype = self.value(node.value).dtype;
        let only_picks = matches!(node.op, Op::Where | Op::Gather { .. } | Op::TakeAlong { .. } | Op::Sort { .. });
        let rounds = matches!(dtype, DType::F16 | DType::Bf16) && !only_picks && !node.op.is_layout();
        if rounds { slack(dtype) } else { 0.0 }
    }

    fn choice(&self, node: &Node, margin: f64) -> Option<Choice> {
        let (axis, descending, count) = match node.op {
            Op::Sort { axis, descending, count, .. } => (axis, descending, count),
            Op::Reduce { reduction, ref axes, .. } if reduction.is_arg() => {
                (*axes.first()?, reduction == Reduction::ArgMax, Some(1))
            }
            _ => return None,
        };
        let keys = node.operands[0].value()?;
        let length = *self.value(keys).shape.get(axis)?;
        let may_tie =
            self.value(keys).dtype.kind() == Kind::Real && length > 1 && self.value(node.value).elements() > 0;
        may_tie.then_some(Choice { keys, axis, descending, count: count.unwrap_or(length), margin })
    }

    fn marked(&self, choices: &[Option<Choice>]) -> Result<Graph> {
        let graph = Extended(RefCell::new(self.without_outputs()));
        // Each value, as it is when the ties go the other way.
        let mut rivals = Vec::from_iter((0..self.values().len() as u32).map(ValueId));
        for (node, choice) in self.nodes().iter().zip(choices) {
            let rival = |value: ValueId| rivals[value.0 as usize];
            let operands = Vec::from_iter(node.operands.iter().map(|o| o.value().map_or(*o, |own| rival(own).into())));
            rivals[node.value.0 as usize] = match choice {
                Some(choice) => {
                    let positions = graph.other_way(&Choice { keys: rival(choice.keys), ..*choice })?;
                    match node.op {
                        Op::Sort { axis, gives_positions: false, .. } => {
                            graph.apply(Op::TakeAlong { axis }, &[rival(choice.keys), positions])?
                        }
                        _ => graph.reshape(positions, &self.value(node.value).shape)?,
                    }
                }
                None if operands == node.operands => node.value,
                None => graph.emit(node.op.clone(), &operands)?,
            };
        }
        for &output in self.outputs() {
            let marked = graph.marked(output, rivals[output.0 as usize])?;
            graph.0.borrow_mut().add_output(marked)?;
        }
        Ok(graph.0.into_inner())
    }
}

impl Build for Extended {
    fn emit(&self, op: Op, operands: &[Operand]) -> Result<ValueId> {
        let mut graph = self.0.borrow_mut();
        let mut name = format!("tie#{}", graph.values().len());
        while graph.find(&name).is_some() {
            name.push('#');
        }
        graph.add_node(name, op, operands)
    }

    fn describe(&self, value: ValueId) -> Value {
        self.0.borrow().value(value).clone()
    }
}

impl Extended {
    /// The positions that are chosen if each key trades places with a neighbour that it nearly ties with.
    fn other_way(&self, &Choice { keys, axis, descending, count, margin }: &Choice) -> Result<ValueId> {
        let ranked = self.shape(keys)[axis].min(count + 1);
        let positions =
            self.apply(Op::Sort { axis, descending, count: Some(ranked), gives_positions: true }, &[keys])?;
        let sorted = self.cast(self.apply(Op::TakeAlong { axis }, &[keys, positions])?, DType::F32)?;
        let sizes = self.unary(Unary::Abs, sorted)?;
        let finite = self.select(self.less(sizes, f64::INFINITY)?, sizes, 0.0)?;
        let reach = self.mul(self.reduce(Reduction::Max, finite, &[axis], true)?, margin)?;
        let gaps = self.sub(self.slice(sorted, axis, 0..ranked - 1, 1)?, self.slice(sorted, axis, 1..ranked, 1)?)?;
        let is_near = self.cast(self.at_most(self.unary(Unary::Abs, gaps)?, reach)?, DType::I64)?;
        let [to_next, to_previous] = [[0, 1], [1, 0]].map(|pad| self.pad_axis(is_near, axis, pad, Scalar::Int(0)));
        let step = self.sub(self.mul(to_next?, 2)?, to_previous?)?;
        let places =
            self.add(self.positions(&with_extent(&self.shape(keys), axis, ranked), axis)?, self.min(step, 1)?)?;
        self.slice(self.apply(Op::TakeAlong { axis }, &[positions, places])?, axis, 0..count, 1)
    }

    fn marked(&self, own: ValueId, rival: ValueId) -> Result<ValueId> {
        let output = self.describe(own);
        let (changes, mark) = match output.dtype {
            _ if own == rival || output.elements() == 0 => return Ok(own),
            DType::I64 | DType::I32 => (self.differs(own, rival)?, lowest(output.dtype)),
            DType::F32 | DType::F16 | DType::Bf16 => {
                let largest = |value| {
                    let sizes = self.unary(Unary::Abs, value)?;
                    match output.shape.len() {
                        0 | 1 => Ok(sizes),
                        rank => self.reduce(Reduction::Max, sizes, &[rank - 1], true),
                    }
                };
                let noticed = self.mul(largest(own)?, CHANGED)?;
                (self.less(noticed, largest(self.sub(own, rival)?)?)?, Scalar::real(f64::NAN))
            }
            _ => return Ok(own),
        };
        let all = self.reshape(self.cast(changes, DType::F32)?, &[self.describe(changes).elements()])?;
        let leaves_enough = self.at_most(self.reduce(Reduction::Mean, all, &[0], false)?, MOST_LEFT_OUT)?;
        self.select(self.and(changes, leaves_enough)?, mark, own)
    }
}
