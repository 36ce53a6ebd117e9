//! Shares the tiles of a piece out among blocks.

use super::builder::{Builder, Role, int, volume};
use super::phase::Block;
use superopt_ir::family::{Mapping, Schedule};
use superopt_ir::fusion::{Fusion, Piece};
use superopt_ir::index::{Axis, Index};
use superopt_ir::term::Term;
use superopt_ir::thread::{Expr, Stmt};

pub struct Grid {
    pub block: Block,
    /// The digits of a tile's number, slowest first.
    pub coordinates: Vec<Axis>,
    tile: Axis,
    /// The number of the piece's first block.
    first: u64,
    pub blocks: u64,
}

impl Grid {
    /// With `persistent` blocks, each loops over tiles; otherwise each tile has a block.
    pub fn new(
        builder: &mut Builder,
        (fusion, piece): (&Fusion, &Piece),
        (mapping, schedule): (&Mapping<u64>, &Schedule<u64>),
        first: u64,
        persistent: Option<u64>,
    ) -> Grid {
        let parts = schedule.split.as_ref().map_or(1, |split| split.parts);
        let part = builder.axis("part", parts, Role::Uniform);
        let mut block = Block { threads: mapping.threads, tiles: Default::default(), part };
        let (mut slow, mut middle, mut fast) = (Vec::new(), Vec::new(), Vec::new());
        for axis in fusion.axes(&piece.stores).outer {
            let span = schedule.tiling(axis).tile();
            let count = axis.extent.div_ceil(span);
            let mut number = if schedule.dots.first().is_some_and(|dot| dot.rows == axis) {
                // Blocks that run together then share both operands in L2.
                let band = Grid::band(mapping.band, count);
                slow.push(builder.axis("row_band", count / band, Role::Uniform));
                fast.push(builder.axis("row_tile", band, Role::Uniform));
                Index::from(slow[0]) * band as i64 + fast[0]
            } else {
                middle.push(builder.axis("tile", count, Role::Uniform));
                middle[middle.len() - 1].into()
            };
            if grows_along(fusion, piece, axis) {
                number = Index::from(count as i64 - 1) - number;
            }
            block.tiles.insert(axis, (number * span as i64, span));
        }
        let coordinates = [slow, middle, fast, vec![part]].concat();
        let tiles = volume(&coordinates);
        let tile = builder.axis("tile_number", tiles, Role::Uniform);
        Grid { block, coordinates, tile, first, blocks: persistent.map_or(tiles, |blocks| blocks.min(tiles)) }
    }

    /// The tiles in a band: as many as are wanted, if those divide all that there are.
    pub fn band(wanted: u64, count: u64) -> u64 {
        (1..=wanted.min(count)).rfind(|band| count.is_multiple_of(*band)).unwrap_or(1)
    }

    pub fn is_persistent(&self) -> bool {
        self.blocks < self.tile.extent
    }

    /// Runs `body` for each of the block's tiles.
    pub fn per_tile(&self, builder: &Builder, body: Vec<Stmt>) -> Vec<Stmt> {
        let body = [self.decode(builder), body].concat();
        let (var, from) = (builder.var_of(self.tile), self.own_number());
        if self.is_persistent() {
            vec![Stmt::For { var, from, to: int(self.tile.extent), step: self.blocks as u32, unroll: false, body }]
        } else {
            body
        }
    }

    /// Declares the coordinates of a block that has just one tile.
    pub fn locate(&self, builder: &Builder) -> Vec<Stmt> {
        if self.is_persistent() {
            return Vec::new();
        }
        [vec![Stmt::Let(builder.var_of(self.tile), self.own_number())], self.coordinate_values(builder)].concat()
    }

    fn decode(&self, builder: &Builder) -> Vec<Stmt> {
        if self.is_persistent() { self.coordinate_values(builder) } else { Vec::new() }
    }

    fn coordinate_values(&self, builder: &Builder) -> Vec<Stmt> {
        let digits =
            Index::from(self.tile).unflatten(&self.coordinates.iter().map(|axis| axis.extent).collect::<Vec<_>>());
        let named = self.coordinates.iter().zip(digits).filter(|(axis, _)| axis.extent > 1);
        named.map(|(&axis, digit)| Stmt::Let(builder.var_of(axis), builder.narrow(&digit))).collect()
    }

    fn own_number(&self) -> Expr {
        match self.first {
            0 => Expr::Block,
            first => super::builder::apply(superopt_ir::scalar::Func::Sub, [Expr::Block, int(first)]),
        }
    }
}

/// Whether an index mask ties `axis` to an inner one. Such tiles usually grow with it, and the largest should start first.
fn grows_along(fusion: &Fusion, piece: &Piece, axis: Axis) -> bool {
    let inner = fusion.axes(&piece.stores).inner;
    fusion.needed(&piece.stores).into_iter().any(|term| match &fusion.terms[term] {
        Term::Test(index) => index.mentions(axis) && inner.iter().any(|&other| index.mentions(other)),
        _ => false,
    })
}
