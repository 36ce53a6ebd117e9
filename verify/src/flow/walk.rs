//! Runs a slice of a kernel, a warp at a time.

use super::lanes::{ALL, LANES, Lanes, each_lane};
use super::slice::{Code, Node, Operation};
use super::verdict::{Checked, refuted, unknown};
use crate::deadline::{Deadline, OUT_OF_TIME};
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Kernel, Stmt, VarId};

/// A walker gives up after this many statements, which take some seconds.
const MOST_STEPS: u64 = 1 << 27;

/// The state of an open loop that is not unrolled.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Counter {
    pub var: VarId,
    /// How many such loops are around it.
    pub depth: usize,
    /// `None` if the lanes differ.
    pub value: Option<i64>,
    /// It steps by more than 1, as a loop over a block's tiles does.
    pub strides: bool,
    /// Its value is that of the latest iteration that a reader has finished at its depth.
    pub is_previous: bool,
}

impl Counter {
    pub fn previous(depth: usize) -> Counter {
        Counter { var: VarId(0), depth, value: None, strides: false, is_previous: true }
    }
}

/// Which of the copies of a statement in unrolled loops is meant.
pub(crate) type Unrolling = u64;

/// The copy within one more loop, at this value of its variable.
pub(crate) fn copy_within(outer: Unrolling, value: i64) -> Option<Unrolling> {
    outer.checked_mul(1 << 10).filter(|_| (0..1 << 10).contains(&value)).map(|outer| outer + value as u64)
}

#[derive(Clone)]
pub(super) struct Walker<'k> {
    kernel: &'k Kernel,
    /// Each value, and the lanes that declared it.
    slots: Vec<(Lanes, u32)>,
    steps: u64,
    deadline: Deadline,
    /// Kept for its capacity.
    operands: Vec<Lanes>,
    pub block: u32,
    pub warp: u32,
    pub active: u32,
    pub counters: Vec<Counter>,
    /// For each depth, the counter of the latest iteration to have ended, if the whole warp ran it and it does not stride.
    pub finished: Vec<Option<i64>>,
    /// `None` in loops too long or too deep to number.
    pub copy: Option<Unrolling>,
}

/// Called for each wanted statement, with the values of its operands.
pub(super) type Visit<'k, 'v> = &'v mut dyn FnMut(&Walker<'k>, &Node<'k>, &[Lanes]) -> Checked<'k>;

impl<'k> Walker<'k> {
    pub fn new(kernel: &'k Kernel, deadline: Deadline) -> Self {
        let slots = vec![(Lanes::Same(0), ALL); kernel.vars.len() + 3];
        Walker {
            kernel,
            slots,
            steps: 0,
            deadline,
            operands: Vec::new(),
            block: 0,
            warp: 0,
            active: ALL,
            counters: Vec::new(),
            finished: Vec::new(),
            copy: Some(0),
        }
    }

    pub fn set(&mut self, var: VarId, value: i64) {
        self.slots[var.0 as usize] = (Lanes::Same(value), ALL);
    }

    /// Runs each warp of a block in turn.
    pub fn run(&mut self, slice: &[Node<'k>], block: u32, visit: Visit<'k, '_>) -> Checked<'k> {
        for warp in 0..self.kernel.threads / LANES as u32 {
            let threads = Lanes::Each(Box::new(std::array::from_fn(|lane| (warp as usize * LANES + lane) as i64)));
            let special = [threads, Lanes::Same(block.into()), Lanes::Same(warp.into())];
            self.slots.splice(self.kernel.vars.len().., special.map(|value| (value, ALL)));
            (self.block, self.warp) = (block, warp);
            self.finished.clear();
            self.body(slice, visit)?;
        }
        Ok(())
    }

    /// A thread of the running warp, and where it is in its loops.
    pub fn place(&self, lane: usize) -> String {
        place(self.kernel, self.block, self.warp as usize * LANES + lane, &self.counters)
    }

    pub fn body(&mut self, nodes: &[Node<'k>], visit: Visit<'k, '_>) -> Checked<'k> {
        for node in nodes {
            self.steps += 1;
            if self.steps > MOST_STEPS {
                return unknown(None, format!("the grid runs more than {MOST_STEPS} statements that matter here"));
            }
            if self.deadline.has_passed_at(self.steps) {
                return unknown(None, OUT_OF_TIME);
            }
            if node.is_wanted {
                let mut values = std::mem::take(&mut self.operands);
                for code in &node.operands {
                    values.push(self.value(node.stmt, code)?);
                }
                visit(self, node, &values)?;
                values.clear();
                self.operands = values;
            }
            match node.stmt {
                Stmt::Let(var, _) => {
                    self.slots[var.0 as usize] = (self.value(node.stmt, &node.operands[0])?, self.active)
                }
                Stmt::Assign(var, _) => {
                    let value = self.value(node.stmt, &node.operands[0])?;
                    let (old, declared) = &mut self.slots[var.0 as usize];
                    *old = if *declared == self.active { value } else { value.blend(self.active, old) };
                }
                Stmt::If { .. } => {
                    let (outer, holds) =
                        (self.active, self.value(node.stmt, &node.operands[0])?.lanes_where(|v| v != 0));
                    for (body, lanes) in
                        node.bodies.iter().zip([outer & holds, outer & !holds]).filter(|(_, l)| *l != 0)
                    {
                        self.active = lanes;
                        self.body(body, visit)?;
                    }
                    self.active = outer;
                }
                Stmt::For { var, step, unroll, .. } if !node.bodies[0].is_empty() => {
                    self.repeat(node, (*var, *step, *unroll), visit)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn repeat(
        &mut self,
        node: &Node<'k>,
        (var, step, unroll): (VarId, u32, bool),
        visit: Visit<'k, '_>,
    ) -> Checked<'k> {
        let (outer, copy, depth) = (self.active, self.copy, self.counters.len());
        let mut counter = self.value(node.stmt, &node.operands[0])?;
        loop {
            let to = self.value(node.stmt, &node.operands[1])?;
            self.active &= to.zip(counter.clone(), |to, at| (at < to).into()).lanes_where(|v| v != 0);
            if self.active == 0 {
                break;
            }
            let value = counter.uniform(self.active);
            if unroll {
                self.copy = copy.zip(value).and_then(|(copy, value)| copy_within(copy, value));
            } else {
                self.counters.push(Counter { var, depth, value, strides: step > 1, is_previous: false });
            }
            self.slots[var.0 as usize] = (counter.clone(), self.active);
            self.body(&node.bodies[0], visit)?;
            if !unroll {
                self.counters.truncate(depth);
                self.finished.resize(depth, None);
                self.finished.push(value.filter(|_| self.active == ALL && step == 1));
            }
            counter = counter.zip(Lanes::Same(step.into()), i64::saturating_add);
        }
        (self.active, self.copy) = (outer, copy);
        Ok(())
    }

    fn value(&self, stmt: &'k Stmt, code: &Code) -> Checked<'k, Lanes> {
        let (operation, is_narrow, [a, b]) = match code {
            Code::Constant(value) => return Ok(Lanes::Same(*value)),
            Code::Slot(slot) => return Ok(self.slots[*slot].0.clone()),
            Code::Select(operands) => {
                let holds = self.value(stmt, &operands[0])?.lanes_where(|value| value != 0);
                return Ok(self.value(stmt, &operands[1])?.blend(holds, &self.value(stmt, &operands[2])?));
            }
            Code::Binary { operation, is_narrow, operands } => (*operation, *is_narrow, &**operands),
        };
        let (a, b) = (self.value(stmt, a)?, self.value(stmt, b)?);
        if let Operation::Quotient | Operation::Remainder = operation {
            self.forbid(stmt, a.lanes_where(|value| value < 0), "a dividend is negative")?;
        }
        let by_shift = b.at(0).count_ones() == 1;
        let result = match operation {
            Operation::Apply(Func::Add) => a.zip(b, i64::wrapping_add),
            Operation::Apply(Func::Sub) => a.zip(b, i64::wrapping_sub),
            Operation::Apply(Func::Mul) => a.zip(b, i64::wrapping_mul),
            Operation::Apply(Func::Le) => a.zip(b, |a, b| (a <= b).into()),
            Operation::Apply(func @ (Func::Lt | Func::Eq)) => a.zip(b, |a, b| func.compare(a, b).into()),
            Operation::Apply(func) => a.zip(b, |a, b| func.on_ints(a, b)),
            Operation::Quotient if by_shift => a.zip(b, |a, b| a >> b.trailing_zeros()),
            Operation::Remainder if by_shift => a.zip(b, |a, b| a & (b - 1)),
            Operation::Quotient => a.zip(b, |a, b| a / b),
            Operation::Remainder => a.zip(b, |a, b| a % b),
            Operation::Xor => a.zip(b, |a, b| a ^ b),
        };
        if is_narrow && !result.fits_32_bits() {
            self.forbid(stmt, result.lanes_where(|value| i32::try_from(value).is_err()), "a value overflows 32 bits")?;
        }
        Ok(result)
    }

    #[inline]
    fn forbid(&self, stmt: &'k Stmt, lanes: u32, cause: &str) -> Checked<'k> {
        each_lane(lanes & self.active)
            .next()
            .map_or(Ok(()), |lane| refuted(stmt, format!("{cause} in {}", self.place(lane))))
    }
}

pub(super) fn place(kernel: &Kernel, block: u32, thread: usize, counters: &[Counter]) -> String {
    let counters = counters.iter().filter_map(|c| Some(format!(", {} = {}", kernel.var(c.var).name, c.value?)));
    format!("block {block}, thread {thread}{}", counters.collect::<String>())
}
