//! The bytes of shared memory that an instruction touches, and which such sets overlap.
//!
//! A kernel repeats a few thousand footprints millions of times, so each is worked out once. The shared memories of a
//! cluster's blocks are numbered as one.

use super::lanes::{LANES, Lanes};
use super::verdict::{Checked, refuted, unknown};
use super::walk::{Unrolling, Walker};
use rustc_hash::FxHashMap;
use superopt_ir::thread::{Kernel, SharedMatrix, Stmt};

const CHUNK: u32 = 16;
/// The addresses that each block of a cluster gets.
const BLOCK_SPAN: u32 = 1 << 18;

/// A position in `Footprints::all`.
pub(super) type FootprintId = u32;

/// How an instruction's runs of bytes follow from its address operand.
#[derive(Clone, Copy)]
pub(super) enum Shape<'k> {
    /// A run for each lane.
    PerLane { bytes: u32 },
    /// A run of 16 bytes for each of this many rows of 8×8 matrices.
    Rows(u32),
    /// A run for each 16 bytes of a TMA box, in the box's order.
    Box { map: u32 },
    /// For each eight of these rows or columns of a `wgmma` operand, the 16 runs of its two 8×8 matrices.
    Operand { matrix: &'k SharedMatrix, first: u32, count: u32 },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    Read,
    Write,
    /// The bytes are an mbarrier from now on.
    Barrier,
}

/// A copy of a statement, and which of its shared operands: 1 is the right one of a `wgmma`.
pub(crate) type Site = (*const Stmt, Unrolling, u8);

pub(super) struct Footprint<'k> {
    pub stmt: &'k Stmt,
    pub site: Site,
    pub shape: Shape<'k>,
    pub effect: Effect,
    pub is_noted: bool,
    /// The block's rank, the warp's number in it, and the lanes that run the instruction.
    pub rank: u32,
    pub warp: u32,
    pub lanes: u32,
    /// Where each run starts, or `None` for a lane that is not active.
    pub runs: Vec<Option<u32>>,
    pub run_bytes: u32,
    /// The footprints that overlap this one where one of the two writes. A write overlaps itself.
    pub conflicts: Vec<FootprintId>,
    /// The writes that this one overwrites whole.
    pub covers: Vec<FootprintId>,
    /// The first footprint in which a warp of the same warpgroup reads the same right operand, or else this one.
    pub twin: FootprintId,
}

pub(super) struct Request<'k, 'a> {
    pub stmt: &'k Stmt,
    pub is_noted: bool,
    pub operand: u8,
    pub shape: Shape<'k>,
    pub effect: Effect,
    pub address: &'a Lanes,
    /// The block whose memory it is, unless that is the warp's own.
    pub peer: Option<&'a Lanes>,
}

#[derive(Default)]
pub(super) struct Footprints<'k> {
    pub all: Vec<Footprint<'k>>,
    known: FxHashMap<(Site, [u32; 3], Lanes, Option<Lanes>), FootprintId>,
    twins: FxHashMap<(Site, [u32; 2], i64), FootprintId>,
    /// For each chunk, the footprints that read it and those that write it, with a bit for each byte.
    by_chunk: FxHashMap<u32, [Vec<(FootprintId, u16)>; 2]>,
}

/// Where a byte goes under a swizzle of this width, or of 0 for none.
fn swizzle(offset: i64, width: u32) -> i64 {
    offset ^ ((offset >> 3) & i64::from(width.saturating_sub(16)))
}

impl Footprint<'_> {
    pub fn bytes(&self) -> u32 {
        self.runs.iter().flatten().count() as u32 * self.run_bytes
    }

    /// Whether TMA or `wgmma` makes the access.
    pub fn is_async(&self) -> bool {
        matches!(self.shape, Shape::Box { .. } | Shape::Operand { .. })
    }

    /// The thread of its block that is answerable for a run.
    pub fn thread(&self, run: usize) -> usize {
        let by_lane = matches!(self.shape, Shape::PerLane { .. } | Shape::Rows(_));
        self.warp as usize * LANES + if by_lane { run } else { self.lanes.trailing_zeros() as usize }
    }

    /// The runs of the two footprints that overlap, and the first byte of each overlap within its block.
    pub fn overlaps<'a>(&'a self, other: &'a Footprint) -> impl Iterator<Item = (usize, usize, u32)> + 'a {
        let runs =
            |footprint: &'a Footprint| footprint.runs.iter().enumerate().filter_map(|(run, at)| Some((run, (*at)?)));
        runs(self).flat_map(move |(own, a)| {
            let meeting = runs(other).filter(move |&(_, b)| a < b + other.run_bytes && b < a + self.run_bytes);
            meeting.map(move |(run, b)| (own, run, within_block(a.max(b))))
        })
    }
}

pub(super) fn within_block(address: u32) -> u32 {
    address % BLOCK_SPAN
}

impl<'k> Footprints<'k> {
    pub fn find(&mut self, kernel: &Kernel, walker: &Walker, request: Request<'k, '_>) -> Checked<'k, FootprintId> {
        let Request { stmt, is_noted, operand, shape, effect, address, peer } = request;
        let Some(copy) = walker.copy else { return unknown(stmt, "the unrolled loops are too long or too deep") };
        let (site, rank): (Site, _) = ((stmt, copy, operand), walker.block % kernel.cluster);
        let key = (site, [rank, walker.warp, walker.active], address.clone(), peer.cloned());
        if let Some(&known) = self.known.get(&key) {
            return Ok(known);
        }
        let id = self.all.len() as FootprintId;
        let (runs, run_bytes) = runs(kernel, walker, &request)?;
        let twin = if operand == 1 {
            *self.twins.entry((site, [rank, walker.warp / 4], address.at(0))).or_insert(id)
        } else {
            id
        };
        let (warp, lanes, conflicts, covers) = (walker.warp, walker.active, Vec::new(), Vec::new());
        self.all.push(Footprint {
            stmt,
            site,
            shape,
            effect,
            is_noted,
            rank,
            warp,
            lanes,
            runs,
            run_bytes,
            conflicts,
            covers,
            twin,
        });
        self.known.insert(key, id);
        self.link(id).or_else(|(run, byte)| {
            refuted(stmt, format!("two lanes write byte {byte} of shared memory, one being {}", walker.place(run)))
        })?;
        Ok(id)
    }

    /// Finds the conflicts of a new footprint, or a run and a byte at which it overwrites itself.
    fn link(&mut self, id: FootprintId) -> Result<(), (usize, u32)> {
        let new = &self.all[id as usize];
        let (writes, own_bytes) = (new.effect != Effect::Read, new.bytes());
        let mut common: FxHashMap<FootprintId, u32> = FxHashMap::default();
        for (run, start) in new.runs.iter().enumerate().filter_map(|(run, at)| Some((run, (*at)?))) {
            let bits = (((1u32 << new.run_bytes) - 1) << (start % CHUNK)) as u16;
            let lists = self.by_chunk.entry(start / CHUNK).or_default();
            for &(other, other_bits) in lists[usize::from(!writes)..].iter().flatten().filter(|(_, b)| b & bits != 0) {
                if other == id {
                    return Err((run, within_block(start)));
                }
                *common.entry(other).or_default() += (other_bits & bits).count_ones();
            }
            lists[usize::from(writes)].push((id, bits));
        }
        let mut common: Vec<(FootprintId, u32)> = common.into_iter().collect();
        common.sort_unstable();
        for (other, bytes) in common {
            for (a, b) in [(id, other), (other, id)] {
                let (both_write, whole) = (writes && self.all[other as usize].effect != Effect::Read, b == id);
                let covered = both_write && bytes == if whole { own_bytes } else { self.all[b as usize].bytes() };
                self.all[a as usize].conflicts.push(b);
                self.all[a as usize].covers.extend(covered.then_some(b));
            }
        }
        self.all[id as usize].conflicts.extend(writes.then_some(id));
        Ok(())
    }
}

/// The start of each run, checked to be in bounds and aligned, and the runs' length.
fn runs<'k>(kernel: &Kernel, walker: &Walker, request: &Request<'k, '_>) -> Checked<'k, (Vec<Option<u32>>, u32)> {
    let Request { stmt, shape, address, peer, .. } = *request;
    let first_lane = walker.active.trailing_zeros() as usize;
    let fault =
        |lane, offset: i64, what: &str| format!("byte {offset} of shared memory {what}, in {}", walker.place(lane));
    let start = address.at(first_lane);
    let (offsets, bytes): (Vec<(usize, i64)>, u32) = match shape {
        Shape::PerLane { bytes } => ((0..LANES).map(|lane| (lane, address.at(lane))).collect(), bytes),
        Shape::Rows(rows) => ((0..rows as usize).map(|lane| (lane, address.at(lane))).collect(), CHUNK),
        Shape::Box { .. } if start % 128 != 0 => return refuted(stmt, fault(first_lane, start, "cannot start a box")),
        Shape::Box { map } => {
            let map = &kernel.maps[map as usize];
            let positions = (0..map.box_extents.iter().product::<u32>() * map.element_bytes).step_by(CHUNK as usize);
            (positions.map(|at| (first_lane, swizzle(start + i64::from(at), map.swizzle_bytes))).collect(), CHUNK)
        }
        Shape::Operand { matrix, first, count } => {
            let [leading, stride, width] = [matrix.leading, matrix.stride, matrix.swizzle_bytes()].map(i64::from);
            if start % (8 * width) >= width {
                return refuted(stmt, fault(first_lane, start, "is not in the first row of a swizzle pattern"));
            }
            let run = |run: i64| {
                let (group, half, row) = (run / 16, run / 8 % 2, run % 8);
                let core = match matrix.transposed {
                    true => group * 16 / width * leading + group * 16 % width + half * stride,
                    false => group * stride + half * 16,
                };
                (first_lane, swizzle(start + core + row * width, matrix.swizzle_bytes()))
            };
            ((2 * first..2 * (first + count)).map(i64::from).map(run).collect(), CHUNK)
        }
    };
    let locate = |(lane, offset): (usize, i64)| {
        let rank = peer.map_or((walker.block % kernel.cluster).into(), |peer| peer.at(lane));
        match offset {
            _ if walker.active >> lane & 1 == 0 => Ok(None),
            _ if !(0..kernel.cluster.into()).contains(&rank) => {
                refuted(stmt, fault(lane, offset, &format!("is sought in the cluster's block {rank}")))
            }
            _ if offset < 0 || offset + i64::from(bytes) > kernel.shared_bytes.into() => refuted(
                stmt,
                fault(lane, offset, &format!("starts {bytes} bytes that leave the {}", kernel.shared_bytes)),
            ),
            _ if offset % i64::from(bytes) != 0 => refuted(stmt, fault(lane, offset, "is not aligned")),
            _ => Ok(Some(rank as u32 * BLOCK_SPAN + offset as u32)),
        }
    };
    Ok((offsets.into_iter().map(locate).collect::<Checked<_>>()?, bytes))
}
