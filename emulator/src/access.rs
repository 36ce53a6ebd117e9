//! Loads, stores and shuffles.

use super::clock::{CLUSTER_BARRIER, PREVIOUS_KERNEL};
use super::fault::{FaultKind, Step, trap};
use super::machine::{Block, Machine};
use super::memory::{CHUNK, Effect, Memory};
use super::resolve::Slot;
use super::warp::{ALL, LANES, Lanes, Warp, each_lane};
use superopt_ir::thread::{Space, Ty, VarId};

/// What each lane loads or stores, little-endian.
type Payload = [u128; LANES];

/// The 16-bit elements of an 8×8 matrix, row by row.
type Tile = [u128; 8];

fn gather(memory: &mut Memory, warp: &Warp, lanes: u32, offsets: Slot, len: usize, payload: &mut Payload) -> Step {
    match len {
        1 => gather_sized::<1>(memory, warp, lanes, offsets, payload),
        2 => gather_sized::<2>(memory, warp, lanes, offsets, payload),
        4 => gather_sized::<4>(memory, warp, lanes, offsets, payload),
        8 => gather_sized::<8>(memory, warp, lanes, offsets, payload),
        _ => gather_sized::<CHUNK>(memory, warp, lanes, offsets, payload),
    }
}

/// Neighbouring lanes that read the same bytes do so together.
fn gather_sized<const LEN: usize>(memory: &mut Memory, warp: &Warp, lanes: u32, at: Slot, into: &mut Payload) -> Step {
    let offsets = &warp.read(at)?.lanes;
    let mut left = lanes;
    while left != 0 {
        let first = left.trailing_zeros() as usize;
        let end = (first + 1..LANES).find(|lane| offsets[*lane] != offsets[first]).unwrap_or(LANES);
        let readers = left & (ALL >> (LANES - end));
        let mut bytes = [0; CHUNK];
        bytes[..LEN].copy_from_slice(memory.read(offsets[first] as i64, LEN, readers, || warp.accessor(readers))?);
        into[first..end].fill(u128::from_le_bytes(bytes));
        left ^= readers;
    }
    Ok(())
}

fn scatter(memory: &mut Memory, warp: &Warp, lanes: u32, offsets: Slot, len: usize, payload: &Payload) -> Step {
    let offsets = &warp.read(offsets)?.lanes;
    each_lane(lanes).try_for_each(|lane| {
        let bytes = payload[lane].to_le_bytes();
        memory.write(offsets[lane] as i64, &bytes[..len], Effect::Write, &warp.accessor(1 << lane))
    })
}

fn register_bits(ty: Ty) -> u32 {
    if ty == Ty::I64 { 64 } else { 32 }
}

impl<'a> Machine<'_, '_, 'a> {
    /// A global buffer, if these lanes may touch it yet.
    pub fn buffer(&mut self, warp: &Warp, lanes: u32, index: u32) -> Step<&mut Memory<'a>> {
        let parameter = &self.kernel.buffers[index as usize];
        if self.kernel.dependent && !parameter.constant && !warp.pasts.follow(lanes, PREVIOUS_KERNEL, 1) {
            let early = each_lane(lanes).find(|lane| !warp.pasts.follow(1 << lane, PREVIOUS_KERNEL, 1));
            let cause = format!("`{}` is accessed while the previous kernel may be running", parameter.name);
            return trap(FaultKind::DependentLaunch, early.map_or(lanes, |lane| 1 << lane), cause);
        }
        Ok(self.global.memory(index))
    }

    /// The block of this rank, if these lanes can count on it being there.
    fn peer(&mut self, warp: &Warp, lanes: u32, rank: i64, effect: Effect) -> Step<&mut Block> {
        let Some(block) = self.blocks.get_mut(rank as usize) else {
            return trap(FaultKind::OutOfBounds, lanes, format!("the cluster has no block of rank {rank}"));
        };
        if rank as usize == warp.rank {
            return Ok(block);
        }
        if !warp.pasts.follow(lanes, CLUSTER_BARRIER, 1) {
            return trap(FaultKind::AbsentPeer, lanes, format!("the block of rank {rank} may not have started"));
        }
        if block.running_warps == 0 {
            return trap(FaultKind::AbsentPeer, lanes, format!("the block of rank {rank} has exited"));
        }
        if block.visited_until.is_none_or(|(phase, _)| phase <= warp.cluster_arrivals) {
            block.visited_until = Some((warp.cluster_arrivals + 1, warp.accessor(lanes).access(effect)));
        }
        Ok(block)
    }

    /// Visits each memory that the active lanes address, with those lanes.
    fn visit(
        &mut self,
        warp: &Warp,
        (space, rank): (&Space, Slot),
        effect: Effect,
        mut visit: impl FnMut(&mut Memory, u32) -> Step,
    ) -> Step {
        match space {
            Space::Global(index) => visit(self.buffer(warp, warp.active, *index)?, warp.active),
            Space::Shared => visit(&mut self.blocks[warp.rank].shared, warp.active),
            Space::Peer(_) => (warp.by_value(rank, warp.active)?.into_iter())
                .try_for_each(|(lanes, rank)| visit(&mut self.peer(warp, lanes, rank, effect)?.shared, lanes)),
        }
    }

    /// The operands are the first register, the offset and the rank.
    pub fn load(&mut self, warp: &mut Warp, array: VarId, space: &Space, bytes: u32, operands: &[Slot]) -> Step {
        let mut payload = [0; LANES];
        self.visit(warp, (space, operands[2]), Effect::Read, |memory, lanes| {
            gather(memory, warp, lanes, operands[1], bytes as usize, &mut payload)
        })?;
        let (ty, active) = (self.kernel.var(array).ty, warp.active);
        for (slot, shift) in (operands[0]..).zip((0..8 * bytes).step_by(register_bits(ty) as usize)) {
            let register = warp.write(slot)?;
            for lane in each_lane(active) {
                let bits = (payload[lane] >> shift) as u64;
                register.lanes[lane] = match ty {
                    Ty::I64 => bits,
                    Ty::I32 => bits as i32 as u64,
                    _ => bits as u32 as u64,
                };
            }
        }
        Ok(())
    }

    /// The operands are as for `load`.
    pub fn store(&mut self, warp: &Warp, array: VarId, space: &Space, bytes: u32, operands: &[Slot]) -> Step {
        let width = register_bits(self.kernel.var(array).ty);
        let mut payload = [0; LANES];
        for (slot, shift) in (operands[0]..).zip((0..8 * bytes).step_by(width as usize)) {
            for (bits, value) in payload.iter_mut().zip(&warp.read(slot)?.lanes) {
                *bits |= u128::from(value & u64::MAX >> (64 - width)) << shift;
            }
        }
        self.visit(warp, (space, operands[2]), Effect::Write, |memory, lanes| {
            scatter(memory, warp, lanes, operands[1], bytes as usize, &payload)
        })
    }
}

impl Block {
    /// The operands are the first register and the rows' offsets. Lane 4r + c gets columns 2c and 2c + 1 of row r.
    pub fn load_matrices(&mut self, warp: &mut Warp, count: u32, transposed: bool, operands: &[Slot]) -> Step {
        for matrix in 0..count as usize {
            let (mut tile, who): (Tile, _) = ([0; 8], warp.collective());
            for (row, lane) in tile.iter_mut().zip(8 * matrix..) {
                let bytes = self.shared.read(warp.integer(operands[1], lane)?, CHUNK, 1 << lane, || who)?;
                *row = u128::from_le_bytes(bytes.try_into().expect("a row is a chunk"));
            }
            let element = |row: usize, column: usize| u64::from((tile[row] >> (16 * column)) as u16);
            let at = |row, column| if transposed { element(column, row) } else { element(row, column) };
            warp.write(operands[0] + matrix)?.lanes =
                std::array::from_fn(|lane| at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16);
        }
        Ok(())
    }

    /// The reverse of `load_matrices`.
    pub fn store_matrices(&mut self, warp: &Warp, count: u32, operands: &[Slot]) -> Step {
        let rows = &warp.read(operands[1])?.lanes[..8 * count as usize];
        for (lane, offset) in rows.iter().enumerate() {
            if rows[..lane].contains(offset) {
                return trap(FaultKind::Race, 1 << lane, format!("two rows are both stored at {offset}"));
            }
            let words = &warp.read(operands[0] + lane / 8)?.lanes[lane % 8 * 4..][..4];
            let row = words.iter().rev().fold(0, |row, word| row << 32 | u128::from(*word));
            self.shared.write(*offset as i64, &row.to_le_bytes(), Effect::Write, &warp.collective())?;
        }
        Ok(())
    }
}

impl Warp<'_> {
    /// The operands are the result and the value.
    pub fn shuffle(&mut self, mask: u32, operands: &[Slot]) -> Step {
        let values = &self.read(operands[1])?.lanes;
        let shuffled: Lanes = std::array::from_fn(|lane| values[lane ^ mask as usize]);
        self.write(operands[0])?.lanes = shuffled;
        Ok(())
    }
}
