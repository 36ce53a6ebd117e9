//! Where tensors live, and the address of a thread's element in each kind of home.

use super::builder::{Builder, apply, int};
use super::evaluate::DataAxes;
use super::phase::Block;
use super::scope::Emitter;
use superopt_ir::fusion::{Fusion, Store};
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::term::TensorId;
use superopt_ir::thread::{Address, Expr, Space};
use superopt_ir::tile::View;

/// The block's tile of a tensor that passes from one phase to the next in shared memory.
#[derive(Clone, Debug)]
pub struct Home {
    base: u64,
    offset: Index,
    /// The axis that selects a block of the cluster.
    rank: Option<Axis>,
}

/// A tile as TMA lays it out: panels side by side, each of `rows` rows of `width` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Panels {
    pub rows: u64,
    pub width: u64,
    pub count: u64,
    pub swizzled: bool,
}

/// An element's address, with positions counted in elements.
#[derive(Clone, Debug)]
pub enum Place {
    Global {
        buffer: u32,
        offset: Index,
    },
    Shared {
        base: u64,
        offset: Index,
        rank: Option<Index>,
    },
    /// `base` is in bytes.
    Tile {
        base: Index,
        panels: Panels,
        row: Index,
        column: Index,
    },
}

impl Home {
    pub fn allocate(builder: &mut Builder, fusion: &Fusion, block: &Block, store: &Store, rank: Option<Axis>) -> Home {
        let mut axes = fusion.terms.free_in(std::slice::from_ref(&store.offset));
        axes.retain(|&axis| Some(axis) != rank);
        axes.sort_by_key(|&axis| store.offset.stride(axis));
        let (mut offset, mut stride) = (Index::from(0), 1);
        for (number, &axis) in axes.iter().enumerate() {
            let span = block.tiles.get(&axis).map_or(axis.extent, |(_, span)| axis.extent.min(*span));
            offset = offset + Index::from(axis).modulo(span as i64) * stride as i64;
            // Padding the rows sends the lanes of a fragment to different banks.
            stride *= if number == 0 && span >= 16 { span.next_multiple_of(8) + 8 } else { span };
        }
        let tensor = fusion.tensor(store.tensor);
        Home {
            base: builder.allocate_shared(&format!("{}_shared", tensor.name), stride * tensor.dtype.bytes(), 16),
            offset,
            rank,
        }
    }
}

impl Panels {
    /// The layout of `rows` rows of `bytes` bytes each, which is a multiple of 16.
    pub fn new(rows: u64, bytes: u64, element: u64) -> Panels {
        let aligned = 1 << bytes.trailing_zeros();
        let width = match rows {
            1 if bytes <= 256 * element => bytes,
            1 => aligned.min(256 * element),
            _ => aligned.min(128),
        };
        Panels { rows, width, count: bytes / width, swizzled: rows > 1 && width > 16 }
    }

    pub fn panel_bytes(&self) -> u64 {
        (self.rows * self.width).next_multiple_of(128)
    }

    pub fn bytes(&self) -> u64 {
        self.panel_bytes() * self.count
    }

    /// The offset of a byte of a row before swizzling, as `wgmma` descriptors take it.
    pub fn linear(&self, row: &Index, byte: &Index) -> Index {
        let width = self.width as i64;
        byte.floor_div(width) * self.panel_bytes() as i64 + row.clone() * width + byte.modulo(width)
    }

    pub fn address(&self, builder: &Builder, base: &Index, row: &Index, byte: &Index) -> Expr {
        let linear = base.clone() + self.linear(row, byte);
        if !self.swizzled {
            return builder.narrow(&linear);
        }
        let width = self.width as i64;
        let chunk = byte.modulo(width).floor_div(16);
        let key = row.floor_div(128 / width).modulo(width / 16);
        let moved = Expr::Xor(builder.narrow(&chunk).into(), builder.narrow(&key).into());
        apply(Func::Add, [builder.narrow(&(linear - chunk * 16)), apply(Func::Mul, [moved, int(16)])])
    }
}

impl Place {
    /// The position along which elements are consecutive, and the indices that must stay fixed for that.
    pub fn indices(&self) -> (&Index, Option<&Index>) {
        match self {
            Self::Global { offset, .. } => (offset, None),
            Self::Shared { offset, rank, .. } => (offset, rank.as_ref()),
            Self::Tile { row, column, .. } => (column, Some(row)),
        }
    }

    pub fn with(&self, axis: Axis, value: &Index) -> Place {
        let mut place = self.clone();
        let (first, second) = match &mut place {
            Self::Global { offset, .. } => (offset, None),
            Self::Shared { offset, rank, .. } => (offset, rank.as_mut()),
            Self::Tile { row, column, .. } => (column, Some(row)),
        };
        for index in [first].into_iter().chain(second) {
            *index = index.with(axis, value);
        }
        place
    }

    pub fn address(&self, builder: &Builder, element_bytes: u64) -> Address {
        let bytes = |index: &Index| index.clone() * element_bytes as i64;
        match self {
            Self::Global { buffer, offset } => {
                Address { space: Space::Global(*buffer), offset: builder.offset(&bytes(offset)) }
            }
            Self::Shared { base, offset, rank } => Address {
                space: rank.as_ref().map_or(Space::Shared, |rank| Space::Peer(builder.narrow(rank))),
                offset: builder.narrow(&(bytes(offset) + *base as i64)),
            },
            Self::Tile { base, panels, row, column } => {
                Address { space: Space::Shared, offset: panels.address(builder, base, row, &bytes(column)) }
            }
        }
    }
}

impl Emitter<'_, '_> {
    pub fn locate(&mut self, tensor: TensorId, offset: &Index, view: View, written: bool) -> (Place, DataAxes) {
        match self.shared.homes.get(&tensor).cloned() {
            Some(Home { base, offset, rank }) => {
                let rank = rank.filter(|_| !written).map(|rank| self.place(&rank.into(), view));
                (Place::Shared { base, offset: self.place(&offset, view), rank }, Vec::new())
            }
            None => {
                let (offset, data) = self.place_with_data(offset, view);
                (Place::Global { buffer: self.builder.buffer(tensor, written), offset }, data)
            }
        }
    }
}
