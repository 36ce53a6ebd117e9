//! Says where a fault happened, in the terms of the printed CUDA.

use super::fault::{Fault, FaultKind, Place, Trap};
use super::machine::Machine;
use super::memory::{Access, Effect};
use super::resolve::{Code, Op, Value};
use super::warp::{LANES, Warp};
use superopt_codegen::cuda::statement_source;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Kernel, Stmt};

/// The most places that the report of a deadlock lists.
const LISTED_WAITS: usize = 8;

pub(super) struct Reporter<'c> {
    pub code: &'c Code<'c>,
    pub arch: Arch,
    pub launch: usize,
}

impl Reporter<'_> {
    fn statement(&self, op: usize) -> String {
        let site = self.code.sites.get(op);
        site.map_or("the kernel's end".into(), |site| statement_source(self.code.kernel, self.arch, site.stmt))
    }

    fn place(&self, warp: &Warp, lanes: u32) -> Place {
        let (kernel, lane) = (self.code.kernel, lanes.trailing_zeros() as usize % LANES);
        let innermost = self.code.sites.get(warp.at).and_then(|site| site.within);
        let mut loops: Vec<(String, i64)> = std::iter::successors(innermost, |inner| self.code.loops[*inner].within)
            .map(|index| {
                let bits = match self.code.loops[index].value {
                    Value::Known(bits) => bits,
                    Value::In(slot) => warp.registers[slot].lanes[lane],
                };
                (kernel.var(self.code.loops[index].var).name.clone(), bits as i64)
            })
            .collect();
        loops.reverse();
        Place {
            launch: self.launch,
            kernel: kernel.description.lines().next().unwrap_or_default().to_owned(),
            statement: self.statement(warp.at),
            block: warp.cluster * kernel.cluster + warp.rank as u32,
            thread: (warp.index * LANES + lane) as u32,
            loops,
        }
    }

    pub fn fault(&self, warp: &Warp, trap: Trap) -> Fault {
        let Trap { kind, mut cause, lanes, other } = trap;
        if let Some(Access { origin, effect, .. }) = other {
            let Kernel { cluster, threads, .. } = self.code.kernel;
            cause += &format!(
                " `{}` ({} by block {}, thread {})",
                self.statement(origin.op as usize),
                if effect == Effect::Read { "a read" } else { "a write" },
                origin.cluster * cluster + origin.thread / threads,
                origin.thread % threads
            );
        }
        Fault { kind, cause, place: Some(Box::new(self.place(warp, lanes))) }
    }

    pub fn deadlock(&self, machine: &Machine, warps: &[Warp]) -> Fault {
        let mut cause = String::from("deadlock: every remaining warp waits");
        for group in warps.chunk_by(|a, b| (a.rank, a.at) == (b.rank, b.at)).take(LISTED_WAITS) {
            let (first, last) = (&group[0], &group[group.len() - 1]);
            let Place { block, statement, loops, .. } = self.place(first, first.active);
            cause += &format!("\n  block {block}, warps {} to {}, at `{statement}`", first.index, last.index);
            cause.extend(loops.iter().map(|(name, value)| format!(", {name} = {value}")));
            if let Op::Run(Stmt::MbarrierWait { .. }, operands) = &self.code.ops[first.at] {
                cause += &machine.blocks[first.rank].mbarrier_state(first, operands[0]).unwrap_or_default();
            }
        }
        Fault { kind: FaultKind::Deadlock, cause, place: Some(Box::new(self.place(&warps[0], warps[0].active))) }
    }
}
