//! No thread touches what something that it has not waited for may be using, and none exits with work under way.
//!
//! That covers the registers of a `wgmma`, TMA stores, the previous kernel and the cluster's other blocks. Branches
//! are not told apart, so what may be under way after either is so after both.

use super::verdict::{Checked, unknown};
use std::collections::{BTreeMap, BTreeSet};
use superopt_ir::thread::{Address, Expr, Kernel, Space, Stmt, VarId, WgmmaLeft};

/// What may be so at a statement.
#[derive(Clone, PartialEq)]
struct Pending {
    /// The arrays of running products, each with the fewest groups that have been committed since it started.
    running: BTreeMap<u32, u32>,
    /// The arrays written since the last `wgmma` fence.
    unfenced: BTreeSet<u32>,
    is_storing: bool,
    previous_kernel_runs: bool,
    peers_may_not_run: bool,
    /// The steps that a cluster barrier has yet to take before a peer's memory is known to be out of use.
    barrier_steps: u8,
}

pub(super) fn check(kernel: &Kernel) -> Checked<'_> {
    let (running, unfenced, previous_kernel_runs) = (BTreeMap::new(), BTreeSet::new(), kernel.dependent);
    let mut pending = Pending {
        running,
        unfenced,
        is_storing: false,
        previous_kernel_runs,
        peers_may_not_run: true,
        barrier_steps: 0,
    };
    pending.body(kernel, &kernel.body)?;
    match pending {
        Pending { running, .. } if !running.is_empty() => unknown(None, "a thread may exit while a `wgmma` runs"),
        Pending { is_storing: true, .. } => unknown(None, "a thread may exit while TMA stores its tile"),
        Pending { barrier_steps: 1.., .. } => unknown(None, "a block may exit while another uses its memory"),
        _ => Ok(()),
    }
}

fn arrays_in(expr: &Expr, arrays: &mut Vec<VarId>) {
    arrays.extend(if let Expr::Element(array, _) = expr { Some(*array) } else { None });
    expr.operands().for_each(|own| arrays_in(own, arrays));
}

/// The arrays that a statement other than a `wgmma` reads, and those that it writes.
fn arrays(stmt: &Stmt) -> [Vec<VarId>; 2] {
    let mut read = Vec::new();
    match stmt {
        Stmt::If { condition, .. } => arrays_in(condition, &mut read),
        Stmt::For { from, to, .. } => [from, to].into_iter().for_each(|own| arrays_in(own, &mut read)),
        Stmt::Store { from, .. } | Stmt::StoreMatrix { from, .. } => read.push(from.array),
        _ => {}
    }
    if stmt.bodies().is_empty() {
        stmt.clone().operands_mut().into_iter().for_each(|own| arrays_in(own, &mut read));
    }
    let written = match stmt {
        Stmt::Declare(array, _) => vec![*array],
        Stmt::Set(into, _) | Stmt::Load { into, .. } | Stmt::LoadMatrix { into, .. } => vec![into.array],
        Stmt::Mma { sum, .. } => sum.iter().map(|own| own.array).collect(),
        _ => Vec::new(),
    };
    [read, written]
}

impl Pending {
    fn join(&mut self, other: Pending) {
        for (array, age) in other.running {
            self.running.entry(array).and_modify(|own| *own = age.min(*own)).or_insert(age);
        }
        self.unfenced.extend(other.unfenced);
        self.is_storing |= other.is_storing;
        self.previous_kernel_runs |= other.previous_kernel_runs;
        self.peers_may_not_run |= other.peers_may_not_run;
        self.barrier_steps = self.barrier_steps.max(other.barrier_steps);
    }

    fn body<'k>(&mut self, kernel: &'k Kernel, body: &'k [Stmt]) -> Checked<'k> {
        body.iter().try_for_each(|stmt| self.stmt(kernel, stmt))
    }

    fn stmt<'k>(&mut self, kernel: &'k Kernel, stmt: &'k Stmt) -> Checked<'k> {
        let [read, written] = arrays(stmt);
        if let Some(&array) = read.iter().chain(&written).find(|array| self.running.contains_key(&array.0)) {
            return unknown(stmt, format!("a `wgmma` may still be using `{}`", kernel.var(array).name));
        }
        self.unfenced.extend(written.iter().map(|array| array.0));
        match stmt {
            Stmt::For { body, .. } => loop {
                let (before, mut after) = (self.clone(), self.clone());
                after.body(kernel, body)?;
                self.join(after);
                if *self == before {
                    break;
                }
            },
            Stmt::If { then, otherwise, .. } => {
                let mut other = self.clone();
                self.body(kernel, then)?;
                other.body(kernel, otherwise)?;
                self.join(other);
            }
            Stmt::Wgmma { sum, left, .. } => {
                let left = if let WgmmaLeft::Registers(left) = left { Some(left.array) } else { None };
                for array in left.into_iter().chain([sum.array]) {
                    if self.unfenced.contains(&array.0) {
                        return unknown(
                            stmt,
                            format!("no fence may follow the last write of `{}`", kernel.var(array).name),
                        );
                    }
                    self.running.insert(array.0, 0);
                }
            }
            Stmt::WgmmaFence => self.unfenced.clear(),
            Stmt::WgmmaCommit => self.running.values_mut().for_each(|age| *age += 1),
            Stmt::WgmmaWait(groups) => self.running.retain(|_, age| *age <= *groups),
            Stmt::TmaStoreWait(0) => self.is_storing = false,
            Stmt::WaitForPrevious => self.previous_kernel_runs = false,
            Stmt::ClusterArrive { .. } => self.barrier_steps = self.barrier_steps.min(1),
            Stmt::ClusterWait => {
                self.peers_may_not_run = false;
                self.barrier_steps -= u8::from(self.barrier_steps == 1);
            }
            Stmt::TmaLoad { map, .. } | Stmt::TmaStore { map, .. } => {
                self.is_storing |= matches!(stmt, Stmt::TmaStore { .. });
                return self.access(kernel, stmt, &Space::Global(kernel.maps[*map as usize].buffer));
            }
            Stmt::Load { from: Address { space, .. }, .. }
            | Stmt::Store { to: Address { space, .. }, .. }
            | Stmt::CopyAsync { from: Address { space, .. }, .. } => return self.access(kernel, stmt, space),
            _ => {}
        }
        Ok(())
    }

    fn access<'k>(&mut self, kernel: &'k Kernel, stmt: &'k Stmt, space: &Space) -> Checked<'k> {
        match space {
            Space::Global(buffer) if self.previous_kernel_runs && !kernel.buffers[*buffer as usize].constant => {
                unknown(stmt, "the previous kernel may still be running")
            }
            Space::Peer(_) if self.peers_may_not_run => unknown(stmt, "the other block may not have started"),
            Space::Peer(_) => {
                self.barrier_steps = 2;
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
