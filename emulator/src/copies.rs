//! Asynchronous copies: TMA and `cp.async`.

use super::clock::Events;
use super::fault::{FaultKind, Step, trap};
use super::machine::Machine;
use super::memory::{CHUNK, Effect};
use super::resolve::Slot;
use super::warp::{Queue, Warp, each_lane};
use superopt_ir::thread::{Space, TensorMap};

/// TMA needs this of a shared address. The swizzle follows the address's bits wherever a box starts.
const BOX_ALIGNMENT: usize = 128;

/// Where a byte of shared memory goes under a swizzle of this width, or of 0 for none.
pub(super) fn swizzle(offset: i64, width: u32) -> i64 {
    offset ^ (offset >> 3 & i64::from(width.saturating_sub(16)))
}

/// Sixteen bytes of a box.
struct Stretch {
    shared: i64,
    global: i64,
    /// How many of the bytes are inside the tensor.
    len: usize,
}

/// A box of a tensor, as one lane asks for it.
struct TensorBox<'k> {
    map: &'k TensorMap,
    start: Vec<i64>,
}

impl<'k> TensorBox<'k> {
    fn new(map: &'k TensorMap, warp: &Warp, lane: usize, coordinates: &[Slot]) -> Step<Self> {
        let start = coordinates.iter().map(|slot| warp.integer(*slot, lane)).collect::<Step<Vec<i64>>>()?;
        if start[0] * i64::from(map.element_bytes) % CHUNK as i64 != 0 {
            let cause = format!("a box must start at a multiple of 16 bytes in its row, not at {start:?}");
            return trap(FaultKind::Misaligned, 1 << lane, cause);
        }
        Ok(TensorBox { map, start })
    }

    fn bytes(&self) -> usize {
        (self.map.box_extents.iter().product::<u32>() * self.map.element_bytes) as usize
    }

    fn stretches(&self, shared: i64) -> impl Iterator<Item = Stretch> {
        let TensorMap { element_bytes, extents, stride_bytes, box_extents, .. } = self.map;
        let row_bytes = i64::from(box_extents[0] * element_bytes);
        (0..self.bytes() as i64).step_by(CHUNK).map(move |position| {
            let column = self.start[0] * i64::from(*element_bytes) + position % row_bytes;
            let to_edge = if column < 0 { 0 } else { extents[0] as i64 * i64::from(*element_bytes) - column };
            let (mut global, mut len) = (column.saturating_add_unsigned(self.map.offset_bytes), to_edge);
            let mut row = position / row_bytes;
            for axis in 1..extents.len() {
                let coordinate = self.start[axis] + row % i64::from(box_extents[axis]);
                row /= i64::from(box_extents[axis]);
                global = global.saturating_add(coordinate.saturating_mul(stride_bytes[axis] as i64));
                len = if (0..extents[axis] as i64).contains(&coordinate) { len } else { 0 };
            }
            let len = len.clamp(0, CHUNK as i64) as usize;
            Stretch { shared: swizzle(shared + position, self.map.swizzle_bytes), global, len }
        })
    }
}

impl Machine<'_, '_, '_> {
    /// The operands are the destination, the barrier and the coordinates.
    pub fn tma_load(&mut self, warp: &Warp, map: u32, operands: &[Slot]) -> Step {
        let map = &self.kernel.maps[map as usize];
        self.buffer(warp, warp.active, map.buffer)?;
        let (global, block) = (self.global.memory(map.buffer), &mut self.blocks[warp.rank]);
        for lane in each_lane(warp.active) {
            let (tile, to) = (TensorBox::new(map, warp, lane, &operands[2..])?, warp.integer(operands[0], lane)?);
            block.shared.locate(to, tile.bytes(), BOX_ALIGNMENT, 1 << lane)?;
            let offset = warp.integer(operands[1], lane)?;
            let who = warp.accessor(1 << lane).by_async_unit(block.mbarrier(warp, 1 << lane, offset)?.phase_end());
            for stretch in tile.stretches(to) {
                let mut bytes = [0; CHUNK];
                if stretch.len > 0 {
                    bytes[..stretch.len].copy_from_slice(global.read(
                        stretch.global,
                        stretch.len,
                        who.lanes,
                        || who,
                    )?);
                }
                block.shared.write(stretch.shared, &bytes, Effect::AsyncWrite, &who)?;
            }
            block.mbarrier(warp, who.lanes, offset)?.count(warp, who.lanes, 0, -(tile.bytes() as i64))?;
            block.start(who.access(Effect::AsyncWrite));
        }
        Ok(())
    }

    pub fn tma_prefetch(&self, warp: &Warp, map: u32, coordinates: &[Slot]) -> Step {
        let map = &self.kernel.maps[map as usize];
        each_lane(warp.active).try_for_each(|lane| TensorBox::new(map, warp, lane, coordinates).map(drop))
    }

    /// The operands are the source and the coordinates.
    pub fn tma_store(&mut self, warp: &mut Warp, map: u32, operands: &[Slot]) -> Step {
        let map = &self.kernel.maps[map as usize];
        self.buffer(warp, warp.active, map.buffer)?;
        let (global, block) = (self.global.memory(map.buffer), &mut self.blocks[warp.rank]);
        for lane in each_lane(warp.active) {
            let (tile, from) = (TensorBox::new(map, warp, lane, &operands[1..])?, warp.integer(operands[0], lane)?);
            block.shared.locate(from, tile.bytes(), BOX_ALIGNMENT, 1 << lane)?;
            if tile.start.iter().any(|coordinate| *coordinate < 0) {
                return trap(
                    FaultKind::OutOfBounds,
                    1 << lane,
                    format!("a stored box cannot start at {:?}", tile.start),
                );
            }
            warp.tma_stores.push(lane);
            let read =
                Events { agent: warp.agent(Queue::TmaStores), time: warp.tma_stores.len() as u32, lanes: 1 << lane };
            let reader = warp.accessor(1 << lane).by_async_unit(read);
            // Nothing waits for the writes but the kernel's end.
            let writer = reader.until(Events { time: u32::MAX, ..read });
            for stretch in tile.stretches(from).filter(|stretch| stretch.len > 0) {
                let bytes = block.shared.read(stretch.shared, stretch.len, reader.lanes, || reader)?;
                global.write(stretch.global, bytes, Effect::AsyncWrite, &writer)?;
            }
            block.start(reader.access(Effect::Read));
        }
        Ok(())
    }

    /// The operands are the destination, the source's offset and whether to read it.
    pub fn copy_async(&mut self, warp: &mut Warp, from: &Space, operands: &[Slot]) -> Step {
        let Space::Global(buffer) = *from else { unreachable!("a checked kernel copies from global memory") };
        let valid = warp.holding(operands[2])?;
        self.buffer(warp, valid, buffer)?;
        let (global, block) = (self.global.memory(buffer), &mut self.blocks[warp.rank]);
        warp.copies_issued += 1;
        let copies = Events { agent: warp.agent(Queue::CopiesAsync), time: warp.copies_issued, lanes: warp.active };
        for lane in each_lane(warp.active) {
            let who = warp.accessor(1 << lane).until(Events { lanes: 1 << lane, ..copies });
            let bytes = match valid & who.lanes {
                0 => &[0; CHUNK],
                _ => global.read(warp.integer(operands[1], lane)?, CHUNK, who.lanes, || who)?,
            };
            block.shared.write(warp.integer(operands[0], lane)?, bytes, Effect::Write, &who)?;
        }
        block.start(warp.accessor(warp.active).until(copies).access(Effect::Write));
        Ok(())
    }
}

impl Warp<'_> {
    pub fn tma_store_wait(&mut self, reading: u32) {
        let agent = self.agent(Queue::TmaStores);
        for lane in each_lane(self.active) {
            let mut own = self.tma_stores.iter().enumerate().rev().filter(|(_, issuer)| **issuer == lane);
            if let Some((index, _)) = own.nth(reading as usize) {
                let read = Events { agent, time: index as u32 + 1, lanes: 1 << lane };
                self.pasts.update(read.lanes, |_, past| past.seen.add(read));
            }
        }
    }
}
