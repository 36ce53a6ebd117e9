//! The producer warp of a ring: TMA on sm_90a, `cp.async` on sm_80.

use super::builder::{Builder, Role, apply, int, only_if};
use super::note::Meaning;
use super::ring::{Feed, RingState, Window};
use super::steps::Range;
use superopt_ir::family::Digit;
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Address, Space, Stmt};

pub struct Producer<'a> {
    pub builder: &'a mut Builder,
    pub arch: Arch,
    pub ring: &'a RingState,
    pub number: usize,
    /// The coordinates of the block.
    pub coordinates: &'a [Axis],
}

impl Producer<'_> {
    /// Everything that the warp does. `per_tile` wraps what it does for one tile of the grid.
    pub fn run(
        &mut self,
        feeds: &[Feed],
        prefetch: bool,
        per_tile: &dyn Fn(&Builder, Vec<Stmt>) -> Vec<Stmt>,
    ) -> Vec<Stmt> {
        let mut body = self.ring.start_counting(self.builder).to_vec();
        if self.arch.abilities().dependent_launch && !self.ring.constant {
            if prefetch {
                body.extend(self.follow(feeds, true));
            }
            body.push(Stmt::WaitForPrevious);
        }
        let fills = self.follow(feeds, false);
        body.extend(per_tile(self.builder, fills));
        body.extend(self.drain());
        self.in_its_lanes(body)
    }

    /// A thread's copies must land before it exits.
    pub fn drain(&mut self) -> Vec<Stmt> {
        if self.ring.uses_tma(self.arch) {
            return Vec::new();
        }
        let step = self.builder.axis("drain", self.ring.stages, Role::Uniform);
        let drain = [vec![self.ring.wait_until_empty(self.builder)], self.ring.advance(self.builder)].concat();
        vec![Range { step, from: int(0), to: int(self.ring.stages), foreseen: None }.around(self.builder, drain)]
    }

    /// One stage, for a warp that does other work as well. It does not advance.
    pub fn fill_in_its_lanes(&mut self, corners: &[Vec<Index>]) -> Vec<Stmt> {
        let fill = self.fill(corners, false);
        self.in_its_lanes(fill)
    }

    /// Only the prefetch, for a kernel that must wait for data before it knows its loops.
    pub fn request(&mut self, feeds: &[Feed]) -> Vec<Stmt> {
        let requests = self.follow(feeds, true);
        self.in_its_lanes(requests)
    }

    fn in_its_lanes(&mut self, body: Vec<Stmt>) -> Vec<Stmt> {
        if !self.ring.uses_tma(self.arch) {
            return body;
        }
        let lane = self.builder.digit(Digit { stride: 1, size: 32 });
        only_if(self.builder.all_hold(&[-Index::from(lane)]), body)
    }

    /// The ring's share of the feeds. With `prefetch`, only its first turn, and only as far as L2.
    fn follow(&mut self, feeds: &[Feed], prefetch: bool) -> Vec<Stmt> {
        let mut body = Vec::new();
        for feed in feeds {
            match feed {
                Feed::Fill(number, corners) if *number == self.number => {
                    body.extend(self.fill(corners, prefetch));
                    body.extend(self.ring.advance(self.builder).into_iter().filter(|_| !prefetch));
                }
                Feed::Fill(..) => {}
                Feed::Loop(range, inner) => {
                    let mut range = range.clone();
                    if prefetch {
                        let turn = apply(Func::Add, [range.from.clone(), int(self.ring.stages)]);
                        [range.from, range.to] =
                            range.foreseen.take().unwrap_or([range.from, apply(Func::Min, [range.to, turn])]);
                    }
                    let inner = self.follow(inner, prefetch);
                    body.extend((!inner.is_empty()).then(|| range.around(self.builder, inner)));
                }
            }
        }
        body
    }

    fn fill(&mut self, corners: &[Vec<Index>], prefetch: bool) -> Vec<Stmt> {
        let ring = self.ring;
        let mut copies = Vec::new();
        for ((_, window, start), corner) in ring.tiles.iter().zip(corners) {
            copies.extend(match self.arch.abilities().tma {
                true => self.copy_boxes(window, corner, ring.tile_base(*start, false), prefetch),
                false => self.copy_chunks(window, corner, ring.tile_base(*start, false)),
            });
        }
        if prefetch {
            return copies;
        }
        let barrier = ring.full(self.builder);
        let mut body = vec![ring.wait_until_empty(self.builder)];
        if self.arch.abilities().tma {
            let bytes =
                ring.tiles.iter().map(|(_, Window { panels, .. }, _)| panels.rows * panels.width * panels.count);
            body.push(Stmt::MbarrierArrive { barrier, expect_bytes: bytes.sum::<u64>() as u32 });
            body.extend(copies);
        } else {
            body.extend(copies);
            body.push(Stmt::CopyAsyncArrive { barrier });
        }
        body
    }

    fn copy_boxes(&mut self, window: &Window, corner: &[Index], base: Index, prefetch: bool) -> Vec<Stmt> {
        let panel = self.builder.axis("panel", window.panels.count, Role::Register);
        let map = window.map(self.builder, false);
        let position = window.position(corner, &0.into(), Index::from(panel) * window.panel_columns() as i64);
        let coordinates = Vec::from_iter(window.coordinates(&position).iter().map(|at| self.builder.narrow(at)));
        // What no other block reads need not stay in L2.
        let evict_first = window.source.offset.is_affine()
            && self.coordinates.iter().all(|&axis| axis.extent == 1 || corner.iter().any(|at| at.mentions(axis)));
        let copy = if prefetch {
            Stmt::TmaPrefetch { map, coordinates }
        } else {
            let to = self.builder.narrow(&(base + Index::from(panel) * window.panels.panel_bytes() as i64));
            Stmt::TmaLoad { map, coordinates, to, barrier: self.ring.full(self.builder), evict_first }
        };
        let note =
            (!prefetch).then(|| Meaning::in_window(window, &position).note(self.builder, window.source.element_bytes));
        self.builder.unrolled(&[panel], note.into_iter().chain([copy]).collect())
    }

    fn copy_chunks(&mut self, window: &Window, corner: &[Index], base: Index) -> Vec<Stmt> {
        let per_row = window.panels.width * window.panels.count / 16;
        let chunks = per_row * window.panels.rows;
        let turn = self.builder.axis("turn", chunks.div_ceil(32), Role::Register);
        let chunk = Index::from(turn) * 32 + self.builder.digit(Digit { stride: 1, size: 32 });
        let (row, column) = (chunk.floor_div(per_row as i64), chunk.modulo(per_row as i64));
        let element_bytes = window.source.element_bytes;
        let position = window.position(corner, &row, column.clone() * (16 / element_bytes) as i64);
        let coordinates = window.coordinates(&position);
        let view = window.view();
        let along = || view.dimensions.iter().zip(&coordinates);
        let lower = along().filter(|(own, _)| own.coordinate.range().0 < 0).map(|(_, at)| at.clone());
        let inside =
            Vec::from_iter(along().map(|(own, at)| Index::from(own.extent as i64 - 1) - at.clone()).chain(lower));
        let offset =
            along().fold(Index::from(view.start as i64), |sum, (own, at)| sum + at.clone() * own.stride as i64);
        let space = Space::Global(self.builder.buffer(window.source.tensor, false));
        let copy = Stmt::CopyAsync {
            to: window.panels.address(self.builder, &base, &row, &(column * 16)),
            from: Address { space, offset: self.builder.offset(&(offset * element_bytes as i64)) },
            valid: self.builder.all_hold(&inside),
        };
        let in_tile = self.builder.all_hold(&[Index::from(chunks as i64 - 1) - chunk]);
        let note = Meaning::in_window(window, &position).note(self.builder, element_bytes);
        self.builder.unrolled(&[turn], only_if(in_tile, vec![note, copy]))
    }
}
