//! Tensor-core instructions. A warp of a `wgmma` computes 16 rows, laid out as `mma.sync`'s.

use super::arithmetic::{from_half, from_real, real};
use super::clock::{Agent, Events};
use super::copies::swizzle;
use super::fault::{FaultKind, Step, trap};
use super::machine::{Block, Progress};
use super::memory::{Accessor, CHUNK, Effect};
use super::resolve::Slot;
use super::warp::{ALL, LANES, Lanes, Queue, Warp, agent};
use std::ops::Range;
use superopt_ir::dtype::DType;
use superopt_ir::thread::{SharedMatrix, WgmmaLeft};

/// The bytes of each line that an instruction contracts.
const DEPTH_BYTES: usize = 32;
const WARP_ROWS: usize = 16;
/// The bits that a sum of 8-bit floats keeps below the leading one of its greatest term.
const COARSE_BITS: i32 = 13;

/// Eight rows of the left operand, or eight columns of the right one, by position along K.
type Panel = Vec<[f32; 8]>;

/// A warp's counts of `wgmma` events.
#[derive(Default)]
pub(super) struct WgmmaProgress {
    pub fences: u32,
    committed: u32,
    /// The groups that it has waited for.
    pub finished: u32,
}

#[derive(Clone, Default)]
pub(super) struct Warpgroup {
    /// Each instruction and its uniform operands, as the first warp to reach it had them.
    issued: Vec<(usize, [i64; 3])>,
    /// For each warp.
    instructions: [usize; 4],
    committed: [u32; 4],
}

impl Warpgroup {
    pub fn is_uneven(&self) -> bool {
        self.instructions.iter().any(|count| *count != self.issued.len())
    }
}

fn empty_panel(dtype: DType) -> Panel {
    vec![[0.0; 8]; DEPTH_BYTES / dtype.bytes() as usize]
}

fn elements(dtype: DType, bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.chunks(dtype.bytes() as usize).map(move |own| match dtype {
        DType::I8 => (own[0] as i8).into(),
        DType::U8 => own[0].into(),
        _ if dtype.is_f8() => dtype.decode(own[0].into()),
        _ => from_half(dtype, u16::from_le_bytes([own[0], own[1]])),
    })
}

/// The panel in two words of each lane: lane 4i + j holds, of line i, word j of each half of K.
fn panel(dtype: DType, halves: [&Lanes; 2]) -> Panel {
    let mut panel = empty_panel(dtype);
    let per_word = panel.len() / 8;
    for (half, words) in halves.into_iter().enumerate() {
        for (lane, word) in words.iter().enumerate() {
            for (part, element) in elements(dtype, &word.to_le_bytes()[..4]).enumerate() {
                panel[(4 * half + lane % 4) * per_word + part][lane / 4] = element;
            }
        }
    }
    panel
}

fn left_panels(dtype: DType, words: [&Lanes; 4]) -> [Panel; 2] {
    [panel(dtype, [words[0], words[2]]), panel(dtype, [words[1], words[3]])]
}

/// Adds a 16×8 product to one of its four registers: lane 4i + j holds columns 2j and 2j + 1 of rows i and i + 8.
fn add_product(dtype: DType, (left, right): (&[Panel], &Panel), register: usize, sums: &mut Lanes) {
    for (lane, sum) in sums.iter_mut().enumerate() {
        let pairs = left[register / 2].iter().zip(right).map(|(a, b)| [a[lane / 4], b[lane % 4 * 2 + register % 2]]);
        let exact = || pairs.clone().fold(0.0, |sum, [a, b]| sum + a * b);
        *sum = match dtype {
            DType::I8 | DType::U8 => (*sum as i32).wrapping_add(exact() as i32) as u64,
            _ if dtype.is_f8() && (real(*sum) + exact()).is_finite() => from_real(coarse_sum(dtype, real(*sum), pairs)),
            _ => from_real(real(*sum) + exact()),
        };
    }
}

/// Each term is cut off below the greatest exponent among them, and so is their sum below its own.
fn coarse_sum(dtype: DType, sum: f32, pairs: impl Iterator<Item = [f32; 2]> + Clone) -> f32 {
    let exponent = |value: f64| ((value.to_bits() >> 52) & 0x7ff) as i32 - 1023;
    let cut = |value: f64, top: i32| (value * 2f64.powi(COARSE_BITS - top)).trunc() * 2f64.powi(top - COARSE_BITS);
    let least = if dtype == DType::F8e4m3 { -6 } else { -14 };
    let products = pairs.filter(|[a, b]| a * b != 0.0).map(|pair| {
        let [a, b] = pair.map(f64::from);
        (a * b, exponent(a).max(least) + exponent(b).max(least))
    });
    let terms = products.chain((sum != 0.0).then(|| (sum.into(), exponent(sum.into()))));
    let Some(top) = terms.clone().map(|(_, exponent)| exponent).max() else { return 0.0 };
    let total: f64 = terms.map(|(value, _)| cut(value, top)).sum();
    if total == 0.0 { 0.0 } else { cut(total, exponent(total)) as f32 }
}

impl Warp<'_> {
    /// The operands are four sums, four left words and two right words.
    pub fn mma(&mut self, dtype: DType, operands: &[Slot]) -> Step {
        let word = |index: usize| self.read(operands[index]).map(|register| &register.lanes);
        let left = left_panels(dtype, [word(4)?, word(5)?, word(6)?, word(7)?]);
        let right = panel(dtype, [word(8)?, word(9)?]);
        for index in 0..4 {
            if operands[..index].contains(&operands[index]) {
                return trap(FaultKind::Race, ALL, "two of the sums are one register");
            }
            self.read(operands[index])?;
            add_product(dtype, (&left, &right), index, &mut self.write(operands[index])?.lanes);
        }
        Ok(())
    }

    fn wgmma_agent(&self) -> Agent {
        agent(self.id - self.index % 4, Queue::Wgmma)
    }

    fn uniform(&self, slot: Slot) -> Step<i64> {
        match self.by_value(slot, ALL)?[..] {
            [(_, value)] => Ok(value),
            _ => trap(FaultKind::Divergence, ALL, "the lanes disagree on a wgmma's descriptor or on whether it adds"),
        }
    }

    /// Hands registers to the open `wgmma` group. Earlier groups may still hold them: those run in order.
    fn lend(&mut self, slots: Range<Slot>, is_read: bool) -> Step {
        for register in &mut self.registers[slots] {
            if is_read && register.written != ALL {
                return trap(FaultKind::Unwritten, !register.written, "a wgmma reads a register that nothing wrote");
            }
            if register.fences >= self.wgmma.fences {
                return trap(FaultKind::MissingFence, ALL, "no wgmma fence follows the last write of these registers");
            }
            (register.written, register.uniform, register.group) = (ALL, false, self.wgmma.committed + 1);
        }
        Ok(())
    }
}

impl Block {
    /// Some rows or columns of an operand in shared memory, which starts at `start`.
    fn panels(
        &mut self,
        dtype: DType,
        matrix: &SharedMatrix,
        start: i64,
        lines: Range<usize>,
        who: &Accessor,
    ) -> Step<Vec<Panel>> {
        let [leading, stride, width] = [matrix.leading, matrix.stride, matrix.swizzle_bytes()].map(i64::from);
        if start % 16 != 0 || start % (8 * width) >= width {
            let cause =
                format!("a wgmma operand at {start} is not 16-byte aligned in the first row of a swizzle pattern");
            return trap(FaultKind::Misaligned, ALL, cause);
        }
        let mut panels = vec![empty_panel(dtype); lines.len() / 8];
        for (panel, group) in panels.iter_mut().zip(lines.start as i64 / 8..) {
            // A chunk is eight lines at one k if the matrix is transposed, and else half of K on one line.
            for (half, row) in (0..16).map(|chunk| (chunk / 8, chunk % 8)) {
                let core = match matrix.transposed {
                    true => group * 16 / width * leading + group * 16 % width + half as i64 * stride,
                    false => group * stride + half as i64 * 16,
                };
                let offset = swizzle(start + core + row as i64 * width, matrix.swizzle_bytes());
                let bytes = self.shared.read(offset, CHUNK, ALL, || *who)?;
                let start = panel.len() / 2 * half;
                for (position, element) in elements(dtype, bytes).enumerate() {
                    let (k, line) = if matrix.transposed { (row, position) } else { (position, row) };
                    panel[start + k][line] = element;
                }
            }
        }
        Ok(panels)
    }

    /// The operands are the first sum, the left address or first register, the right address, and whether to add.
    pub fn wgmma(
        &mut self,
        warp: &mut Warp,
        dtype: DType,
        n: u32,
        left: &WgmmaLeft,
        right: &SharedMatrix,
        operands: &[Slot],
    ) -> Step {
        let left_start = if let WgmmaLeft::Shared(_) = left { warp.uniform(operands[1])? } else { 0 };
        let (right_start, accumulate) = (warp.uniform(operands[2])?, warp.uniform(operands[3])?);
        self.join_wgmma(warp, [left_start, right_start, accumulate])?;
        let sums = operands[0]..operands[0] + n as usize / 2;
        warp.lend(sums.clone(), accumulate != 0)?;
        if let WgmmaLeft::Registers(_) = left {
            warp.lend(operands[1]..operands[1] + 4, true)?;
        }

        let who = warp.collective().by_async_unit(Events::whole(warp.wgmma_agent(), warp.wgmma.committed + 1));
        let first_row = warp.index % 4 * WARP_ROWS;
        let left = match left {
            WgmmaLeft::Shared(matrix) => {
                self.panels(dtype, matrix, left_start, first_row..first_row + WARP_ROWS, &who)?
            }
            WgmmaLeft::Registers(_) => {
                left_panels(dtype, [0, 1, 2, 3].map(|i| &warp.registers[operands[1] + i].lanes)).into()
            }
        };
        let right = self.panels(dtype, right, right_start, 0..n as usize, &who)?;
        self.start(who.access(Effect::Read));
        for (number, register) in warp.registers[sums].iter_mut().enumerate() {
            if accumulate == 0 {
                register.lanes = [0; LANES];
            }
            add_product(dtype, (&left, &right[number / 4]), number % 4, &mut register.lanes);
        }
        Ok(())
    }

    /// All four warps must issue the same instructions, with the same descriptors.
    fn join_wgmma(&mut self, warp: &Warp, operands: [i64; 3]) -> Step {
        let Warpgroup { issued, instructions, .. } = &mut self.warpgroups[warp.index / 4];
        let number = instructions[warp.index % 4];
        instructions[warp.index % 4] += 1;
        if number == issued.len() {
            issued.push((warp.at, operands));
        }
        if issued[number] != (warp.at, operands) {
            return trap(FaultKind::Divergence, ALL, "another warp of the warpgroup runs a different wgmma here");
        }
        Ok(())
    }

    pub fn wgmma_commit(&mut self, warp: &mut Warp) {
        warp.wgmma.committed += 1;
        self.warpgroups[warp.index / 4].committed[warp.index % 4] = warp.wgmma.committed;
    }

    /// A group finishes for the whole warpgroup at once, so not before all of its warps have committed it.
    pub fn wgmma_wait(&mut self, warp: &mut Warp, running: u32) -> Progress {
        let finished = warp.wgmma.committed.saturating_sub(running).max(warp.wgmma.finished);
        if self.warpgroups[warp.index / 4].committed.iter().any(|committed| *committed < finished) {
            return Progress::Waiting;
        }
        warp.wgmma.finished = finished;
        let groups = Events::whole(warp.wgmma_agent(), finished);
        warp.pasts.update(ALL, |_, past| past.seen.add(groups));
        Progress::Done
    }
}
