//! The stores of a whole grid as formulas in its blocks, threads and loop counters, where index algebra can say them.

use super::affine::{affine_by, scaled};
use super::lanes::LANES;
use super::lattice::Accesses;
use super::obligation::Condition;
use super::slice::Node;
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Address, Expr, Kernel, Space, Stmt};

pub(super) struct Stores {
    pub buffer: usize,
    pub bytes: u32,
    pub accesses: Accesses,
}

/// The loops and branches around a statement.
#[derive(Clone)]
struct Around {
    axes: Vec<Axis>,
    guards: Vec<Condition>,
    /// Axes that start a loop and are its step apart, each with the counter that it is the remainder of.
    merged: Vec<(Axis, Axis)>,
}

struct Reader<'k> {
    kernel: &'k Kernel,
    block: Index,
    thread: Index,
    indices: Vec<Option<Index>>,
    conditions: Vec<Option<Condition>>,
    found: Vec<Stores>,
}

/// `slice` has the kernel's stores, and what leads to them.
pub(super) fn of_grid(kernel: &Kernel, slice: &[Node]) -> Option<Vec<Stores>> {
    let axes = Axis::of_shape(&[kernel.blocks / kernel.cluster, kernel.cluster, kernel.threads].map(u64::from));
    let mut reader = Reader {
        kernel,
        block: Index::from(axes[0]) * kernel.cluster.into() + axes[1],
        thread: axes[2].into(),
        indices: vec![None; kernel.vars.len()],
        conditions: vec![None; kernel.vars.len()],
        found: Vec::new(),
    };
    let is_whole = kernel.blocks > 0 && kernel.blocks.is_multiple_of(kernel.cluster);
    is_whole.then(|| reader.body(slice, &Around { axes, guards: Vec::new(), merged: Vec::new() }))??;
    Some(reader.found)
}

impl Around {
    fn axis(&mut self, extent: u64) -> Axis {
        let axis = Axis { name: self.axes.len() as u32, extent };
        self.axes.push(axis);
        axis
    }

    /// The counter of a loop of so many steps. Blocks that take turns at tiles then count the tiles as one axis.
    fn counter(&mut self, from: Index, step: u32, steps: u64) -> Option<Index> {
        let is_free = |start: &Axis| start.extent == u64::from(step) && self.merged.iter().all(|own| own.0 != *start);
        let Some(start) = from.as_axis().filter(is_free) else {
            return Some(from + scaled(&self.axis(steps).into(), step.into())?);
        };
        let counter = self.axis(start.extent * steps);
        self.merged.push((start, counter));
        Some(counter.into())
    }

    fn accesses(self, offset: Index) -> Accesses {
        let apart = Accesses { axes: self.axes, guard: Condition::All(self.guards), offset };
        let merge = |all: Accesses, (start, counter): (Axis, Axis)| {
            all.with(start, &Index::from(counter).modulo(start.extent as i64), &[])
        };
        self.merged.into_iter().fold(apart, merge)
    }
}

impl Reader<'_> {
    fn index(&self, expr: &Expr) -> Option<Index> {
        match expr {
            Expr::Block => Some(self.block.clone()),
            Expr::Thread => Some(self.thread.clone()),
            Expr::Warp => Some(self.thread.floor_div(LANES as i64)),
            Expr::Var(var) => self.indices[var.0 as usize].clone(),
            Expr::Noted(value, _) => self.index(value),
            _ => affine_by(expr, |operand| self.index(operand)),
        }
    }

    fn condition(&self, expr: &Expr) -> Option<Condition> {
        let (func, operands) = match expr {
            Expr::Var(var) => return self.conditions[var.0 as usize].clone(),
            Expr::Noted(value, _) => return self.condition(value),
            Expr::Apply(func, operands) => (*func, &operands[..]),
            _ => return None,
        };
        Some(match (func, operands) {
            (Func::Le, [a, b]) => Condition::at_most(&self.index(a)?, &self.index(b)?),
            (Func::Lt, [a, b]) => Condition::at_most(&self.index(b)?, &self.index(a)?).not(),
            (Func::Eq, [a, b]) => Condition::equal(&self.index(a)?, &self.index(b)?),
            (Func::And, [a, b]) => Condition::All(vec![self.condition(a)?, self.condition(b)?]),
            (Func::Or, [a, b]) => self.condition(a)?.or(self.condition(b)?),
            (Func::Not, [a]) => self.condition(a)?.not(),
            _ => return None,
        })
    }

    fn body(&mut self, nodes: &[Node], around: &Around) -> Option<()> {
        nodes.iter().try_for_each(|node| self.statement(node, around.clone()))
    }

    fn statement(&mut self, node: &Node, mut around: Around) -> Option<()> {
        let (buffer, bytes, offset) = match node.stmt {
            Stmt::Let(var, value) => {
                let at = var.0 as usize;
                (self.indices[at], self.conditions[at]) = (self.index(value), self.condition(value));
                return Some(());
            }
            Stmt::If { condition, .. } => {
                let holds = self.condition(condition)?;
                return node.bodies.iter().zip([holds.clone(), holds.not()]).try_for_each(|(body, guard)| {
                    let mut around = around.clone();
                    around.guards.push(guard);
                    self.body(body, &around)
                });
            }
            &Stmt::For { var, ref from, ref to, step: step @ 1.., .. } => {
                let (from, to) = (self.index(from)?, self.index(to)?);
                let Ok(longest @ 1..) = u64::try_from(to.range().1 - from.range().0) else { return Some(()) };
                let counter = around.counter(from, step, longest.div_ceil(step.into()))?;
                around.guards.push(Condition::at_most(&to, &counter).not());
                self.indices[var.0 as usize] = Some(counter);
                return self.body(&node.bodies[0], &around);
            }
            Stmt::Store { to: Address { space: Space::Global(buffer), offset }, bytes, .. } => {
                (*buffer, *bytes, self.index(offset)?)
            }
            Stmt::TmaStore { map, coordinates, .. } => {
                let map = &self.kernel.maps[*map as usize];
                let mut offset = Index::from(map.offset_bytes as i64);
                for (axis, corner) in coordinates.iter().enumerate() {
                    let corner = self.index(corner).filter(|corner| corner.range().0 >= 0)?;
                    let at = corner + around.axis(map.box_extents[axis].into());
                    around.guards.push(Condition::at_most(&at, &(map.extents[axis] as i64 - 1).into()));
                    let stride = if axis == 0 { map.element_bytes.into() } else { map.stride_bytes[axis] };
                    offset = offset + scaled(&at, stride as i64)?;
                }
                (map.buffer, map.element_bytes, offset)
            }
            _ => return None,
        };
        self.found.push(Stores { buffer: buffer as usize, bytes, accesses: around.accesses(offset) });
        Some(())
    }
}
