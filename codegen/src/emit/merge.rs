//! Gives every thread the total over the lanes, warps and cluster that share an axis, always in the same order.

use super::builder::{Role, only_if, position, volume};
use super::phase::across_warps;
use super::reduce::Running;
use super::scope::Emitter;
use super::value::{Array, Value, register_type};
use superopt_ir::dtype::Kind;
use superopt_ir::family::Digit;
use superopt_ir::index::{Axis, Index};
use superopt_ir::thread::{Address, Expr, Space, Stmt};
use superopt_ir::tile::View;

/// Shared memory in which each of `count` contributors leaves its copy of a total.
struct Mailbox<'a> {
    running: &'a Running,
    /// The byte offset of the first contribution to the thread's element.
    start: Index,
    bytes: u64,
    count: u64,
}

impl Emitter<'_, '_> {
    pub fn merge(&mut self, totals: &[&Running], view: View) {
        let Some(axis) = totals.first().map(|running| running.reduction.axis) else { return };
        for running in totals.iter().filter(|running| !running.lanes_merged) {
            self.merge_lanes(running, view);
        }
        let partial = self.context.partial.clone();
        let unless = |deferred: bool| -> Vec<&Running> {
            totals.iter().copied().filter(|r| !(deferred && partial.terms.contains(&r.reduction.term))).collect()
        };
        self.merge_warps(&unless(partial.across_warps), across_warps(&self.layout(axis).tiling), view);
        if let Some(rank) = self.layout(axis).part {
            self.merge_cluster(&unless(partial.across_blocks), rank, view);
        }
    }

    pub fn merge_lanes(&mut self, running: &Running, view: View) {
        let Digit { stride, size } = self.lanes(running.reduction.axis, view);
        let ty = register_type(self.fusion().terms.kind(running.reduction.term));
        let mut body = Vec::new();
        for mask in (0..size.ilog2()).map(|bit| stride << bit).filter(|&mask| mask < 32) {
            let other = self.builder.var("other", ty, None);
            let value = Value::from(&running.total).expr(self.builder);
            body.push(Stmt::ShuffleXor { into: other, value, mask: mask as u32 });
            body.push(running.total.update(self.builder, running.reduction.monoid.func(), Expr::Var(other)));
        }
        if !body.is_empty() {
            self.emit_unrolled(&self.builder.register_axes([&running.total.slot]), body);
        }
    }

    fn merge_warps(&mut self, totals: &[&Running], warps: Digit<u64>, view: View) {
        if warps.size == 1 || totals.is_empty() {
            return;
        }
        let warp = self.builder.digit(warps);
        let mailboxes: Vec<Mailbox> = totals.iter().map(|r| self.post(r, warp, Some(warps), view)).collect();
        self.emit([self.barrier()]);
        mailboxes.iter().for_each(|mailbox| self.collect(mailbox));
        if self.context.scopes.len() > 1 || self.shared.persistent {
            self.emit([self.barrier()]);
        }
    }

    fn merge_cluster(&mut self, totals: &[&Running], rank: Axis, view: View) {
        if totals.is_empty() {
            return;
        }
        if std::mem::take(&mut self.shared.awaits_peers) {
            self.emit([Stmt::ClusterWait]);
        }
        let mailboxes: Vec<Mailbox> = totals.iter().map(|r| self.post(r, rank, None, view)).collect();
        self.emit([Stmt::ClusterArrive { release: true }, Stmt::ClusterWait]);
        mailboxes.iter().for_each(|mailbox| self.collect(mailbox));
    }

    /// Writes the total of `sender`: a warp of this block if `warps` is given, else a block of the cluster.
    fn post<'r>(&mut self, running: &'r Running, sender: Axis, warps: Option<Digit<u64>>, view: View) -> Mailbox<'r> {
        let free = self.free(running.reduction.term);
        let laid_out = free.iter().filter(|axis| self.context.layouts.contains_key(axis));
        let digits: Vec<Digit<u64>> =
            laid_out.flat_map(|&axis| [self.lanes(axis, view), self.layout(axis).tiling.warps]).collect();
        let registers = self.builder.register_axes([&running.total.slot]);
        let element = [registers.clone(), digits.iter().map(|&digit| self.builder.digit(digit)).collect()].concat();
        let bytes = if self.fusion().terms.kind(running.reduction.term) == Kind::Real { 4 } else { 8 };
        let base = self.builder.allocate_shared("mailbox", volume(&element) * sender.extent * bytes, 16);
        let view = self.builder.views.pop();
        self.emit(view);
        let start = position(&element) * (sender.extent * bytes) as i64 + base as i64;

        let offset = self.builder.narrow(&(start.clone() + Index::from(sender) * bytes as i64));
        let peer = self.builder.axis("peer", if warps.is_some() { 1 } else { sender.extent }, Role::Register);
        let space = if warps.is_some() { Space::Shared } else { Space::Peer(self.builder.narrow(&peer.into())) };
        let from = self.builder.registers(running.total.var, &running.total.slot);
        let store = Stmt::Store { to: Address { space, offset }, from, bytes: bytes as u32 };
        let leader = self.builder.leader(&[digits, Vec::from_iter(warps)].concat(), self.shared.threads);
        let stores = self.builder.unrolled(&[registers, vec![peer]].concat(), vec![store]);
        self.emit(only_if(self.builder.all_hold(&[leader]), stores));
        Mailbox { running, start, bytes, count: sender.extent }
    }

    fn collect(&mut self, mailbox: &Mailbox) {
        let Mailbox { running, start, bytes, count } = mailbox;
        let kind = self.fusion().terms.kind(running.reduction.term);
        let width = (16 / bytes).min(1 << count.trailing_zeros());
        let vector = self.builder.axis("group", count / width, Role::Register);
        let sender = self.builder.axis("sender", count - 1, Role::Register);
        let posted = self.builder.var("posted", register_type(kind), Some(*count));
        let offset = self.builder.narrow(&(start.clone() + Index::from(vector) * (width * bytes) as i64));
        let into = self.builder.registers(posted, &(Index::from(vector) * width as i64));
        let load = Stmt::Load { into, from: Address { space: Space::Shared, offset }, bytes: (width * bytes) as u32 };
        let contribution = |slot: Index| Value::Array(Array::new(posted, slot)).expr(self.builder);
        let add =
            running.total.update(self.builder, running.reduction.monoid.func(), contribution(Index::from(sender) + 1));

        let mut body = vec![Stmt::Declare(posted, None)];
        body.extend(self.builder.unrolled(&[vector], vec![load]));
        body.push(Stmt::Set(self.builder.registers(running.total.var, &running.total.slot), contribution(0.into())));
        body.extend(self.builder.unrolled(&[sender], vec![add]));
        self.emit_unrolled(&self.builder.register_axes([&running.total.slot]), body);
    }
}
