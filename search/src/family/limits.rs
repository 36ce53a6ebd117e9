//! Holds a family against the hardware's limits.

use super::needs::Folds;
use super::sizes::{Sizes, greatest, rounded_up};
use superopt_ir::family::Mapping;
use superopt_ir::formula::Formula;
use superopt_ir::target::Target;

pub const SHARED_MEMORY: &str = "shared memory";
pub const REGISTER_FILE: u64 = 1 << 16;
const MOST_REGISTERS: u64 = 240;
/// Addresses, counters and temporaries.
const SPARE_REGISTERS: u64 = 24;
/// What the hardware sets aside for each block.
const RESERVED_SHARED_BYTES: u64 = 1024;
/// Beyond this many unrolled operations, compiling takes too long and the instruction cache thrashes.
const MOST_OPERATIONS: u64 = 6000;
/// An axis this long keeps a loop if data can cut it short.
const WORTH_NARROWING: u64 = 1024;
/// The fewest results of a block that may have no work, unless there are no more blocks than this.
const WORTH_STARTING: u64 = 512;

/// Estimates for one block, which the compiler has the last word on.
#[derive(Clone, Debug)]
pub struct Needs {
    /// With producers.
    pub threads: Formula,
    pub registers: Formula,
    /// Those of the registers that hold totals, which are known exactly.
    pub totals: Formula,
    /// What a tile takes that waits for its second use, with the spare ones.
    pub widened: Formula,
    pub shared_bytes: Formula,
}

impl Needs {
    /// The registers that the compiler may give a thread. A lone block's `wgmma` producers give nearly all of theirs up.
    pub fn register_limit(&self, mapping: &Mapping<u64>, values: &[u64]) -> u64 {
        let is_shifted = mapping.resident == 1 && mapping.is_asynchronous();
        let threads = if is_shifted { mapping.threads + 16 } else { self.threads.evaluate(values) * mapping.resident };
        (REGISTER_FILE / threads / 8 * 8).min(255)
    }
    /// How many blocks fit on a multiprocessor, of which the compiler was told to allow for `resident`.
    pub fn occupancy(&self, values: &[u64], resident: u64, target: &Target) -> u64 {
        let threads = self.threads.evaluate(values);
        let unbounded = (self.registers.evaluate(values) * 3 / 2).clamp(32, 255);
        let by_shared = (target.shared_bytes + RESERVED_SHARED_BYTES)
            / (self.shared_bytes.evaluate(values) + RESERVED_SHARED_BYTES);
        (REGISTER_FILE / (threads * unbounded)).max(resident).min(by_shared).min(2048 / threads).clamp(1, 32)
    }
}

/// `pieces` has one entry for each of the mapping's schedules.
pub fn constrain(
    pieces: &[Folds],
    mapping: &Mapping<Formula>,
    is_joined: bool,
    sizes: &mut Sizes,
    target: &Target,
) -> Needs {
    let scheduled: Vec<&Folds> =
        pieces.iter().zip(&mapping.schedules).filter(|(_, own)| own.is_some()).map(|(piece, _)| piece).collect();
    let most = |need: &dyn Fn(&Folds) -> Formula| greatest(scheduled.iter().map(|piece| need(piece)));
    let needs = Needs {
        threads: mapping.threads.clone() + most(&|piece| (32 * piece.program.schedule.producer_warps()).into()),
        registers: most(&|piece| piece.total_registers() + piece.passing_registers(&mapping.overlap, is_joined))
            + SPARE_REGISTERS,
        totals: most(&|piece| piece.total_registers()),
        widened: most(&|piece| piece.reused_elements()) + SPARE_REGISTERS,
        shared_bytes: most(&|piece| piece.shared_bytes(&mapping.threads)),
    };
    fit_multiprocessor(&needs, mapping, sizes, target);
    scheduled.iter().for_each(|piece| fit_piece(piece, &needs, mapping, sizes));
    // Values that would change nothing: room for more than this kernel and the next, and a loop over one tile.
    if let ([only], [_]) = (&scheduled[..], pieces) {
        let room = mapping.resident.clone() * target.multiprocessors;
        sizes.require("idle", mapping.resident.clone(), only.blocks().ceil_div(target.multiprocessors) * 2);
        sizes.require("idle", mapping.persistent.clone() * room.clone() + 1, only.blocks() + room);
    }
    needs
}

fn fit_multiprocessor(needs: &Needs, mapping: &Mapping<Formula>, sizes: &mut Sizes, target: &Target) {
    let resident = || mapping.resident.clone();
    sizes.require("threads", needs.threads.clone(), 1024);
    sizes.require("threads", needs.threads.clone() * resident(), 2048);
    sizes.require("registers", needs.registers.clone(), MOST_REGISTERS);
    // Registers go to warps in fours.
    let registers = rounded_up(needs.registers.clone(), 8);
    let mut in_use = registers.clone() * rounded_up(needs.threads.clone() * resident(), 128);
    if mapping.is_asynchronous() {
        // A lone block's producers give nearly all of theirs up. The cube rules that out for any other.
        let shifted = registers * mapping.threads.clone() + 128 * 32;
        in_use = in_use.min(shifted * resident() * resident() * resident());
    }
    sizes.require("registers", in_use, REGISTER_FILE);
    let shared_bytes = (needs.shared_bytes.clone() + RESERVED_SHARED_BYTES) * resident();
    sizes.require(SHARED_MEMORY, shared_bytes, target.shared_bytes + RESERVED_SHARED_BYTES);
}

fn fit_piece(piece: &Folds, needs: &Needs, mapping: &Mapping<Formula>, sizes: &mut Sizes) {
    let schedule = &piece.program.schedule;
    sizes.require("code size", piece.operations(), MOST_OPERATIONS);
    sizes.require("blocks", piece.blocks(), 1 << 30);
    for axis in piece.limited_axes().filter(|axis| axis.extent >= WORTH_NARROWING || axis.extent == 2) {
        sizes.require(
            "a loop for data to narrow",
            schedule.tiling(axis).tile() * schedule.parts(axis) * 2,
            axis.extent,
        );
    }
    // A loop of two steps is there to be skipped, and then nothing but the starting of blocks takes time.
    if piece.limited_axes().any(|axis| axis.extent == 2) {
        let results: u64 = piece.program.grid.iter().map(|axis| axis.extent).product();
        sizes.require("blocks worth starting", piece.blocks(), (results / WORTH_STARTING).max(WORTH_STARTING));
    }
    for dot in schedule.dots.iter().filter(|_| schedule.engine.is_asynchronous()) {
        // The assembler holds each instruction against the registers that the block starts with.
        let instruction = rounded_up(schedule.tiling(dot.columns).registers() * 2 + SPARE_REGISTERS + 6, 8);
        sizes.require("registers", instruction * needs.threads.clone() * mapping.resident.clone(), REGISTER_FILE);
    }
}
