//! Matrix products through a ring. Their layouts and descriptors are those of kernels that were run on an H100.

use super::build::*;
use superopt_ir::dtype::DType;
use superopt_ir::launch::Plan;
use superopt_ir::program::Tensor;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Expr, SharedMatrix, Stmt, TensorMap, Ty, VarId, WgmmaLeft};

const STAGES: i32 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Left {
    Shared,
    /// Stored [k, m].
    Transposed,
    Registers,
}

/// y[m, n] = x[m, k] w[n, k]. All extents are multiples of 8.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub m: i32,
    pub n: i32,
    pub k: i32,
    pub dtype: DType,
    pub left: Left,
    /// w is stored [k, n].
    pub right_transposed: bool,
}

impl Product {
    pub const RAGGED: Product =
        Product { m: 136, n: 200, k: 264, dtype: DType::Bf16, left: Left::Shared, right_transposed: false };

    fn tensors(self) -> (Vec<Tensor>, Tensor) {
        let Product { m, n, k, dtype, .. } = self;
        let x = tensor("x", &if self.left == Left::Transposed { [k, m] } else { [m, k] }, dtype);
        let w = tensor("w", &if self.right_transposed { [k, n] } else { [n, k] }, dtype);
        (vec![x, w], tensor("y", &[m, n], dtype))
    }

    fn pair(self, sums: VarId, first: E) -> Expr {
        Expr::Pack(self.dtype, vec![element(sums, first), element(sums, first + 1)])
    }
}

fn tiles(extent: i32, tile: i32) -> i32 {
    (extent + tile - 1) / tile
}

fn swizzled(row: E, chunk: E) -> E {
    row * 128 + (chunk ^ (row % 8)) * 16
}

/// Initialises the ring's barriers at `offset`, and gives the first full one and the first empty one.
fn ring(b: &mut Builder, offset: i32, arrivals: [u32; 2]) -> [E; 2] {
    let barriers = [offset, offset + 8 * STAGES].map(E::from);
    b.when(THREAD.below(STAGES), |b| {
        for (first, arrivals) in barriers.into_iter().zip(arrivals) {
            b.push(Stmt::MbarrierInit { barrier: expr(first + THREAD * 8), arrivals });
        }
    });
    b.barrier();
    barriers
}

/// Persistent blocks with 64×128 tiles: a TMA producer, a `wgmma` warpgroup, and stores by `stmatrix` and TMA.
pub fn wgmma_product(product: Product, blocks: i32) -> Plan {
    const STAGE: i32 = 3 * 8192;
    const OUT: i32 = STAGES * STAGE;
    let (inputs, y) = product.tensors();
    let map = |(tensor, buffer): (&Tensor, u32)| TensorMap {
        buffer,
        offset_bytes: 0,
        element_bytes: 2,
        extents: vec![tensor.shape[1], tensor.shape[0]],
        stride_bytes: vec![2, 2 * tensor.shape[1]],
        box_extents: vec![64, 64],
        swizzle_bytes: 128,
        shortenings: Vec::new(),
    };
    let maps = inputs.iter().chain([&y]).zip(0..).map(map).collect();
    let mut b = Builder::new(inputs, y, blocks, 256, OUT + 8192 + 16 * STAGES);
    b.kernel.maps = maps;
    let [full, empty] = ring(&mut b, OUT + 8192, [1, 1]);
    let (across, left_transposed) = (tiles(product.n, 128), product.left == Left::Transposed);
    let (count, lane) = (tiles(product.m, 64) * across, THREAD % 32);
    let turn = b.bind("turn", 0);
    let (stage, lap) = (E::from(turn) % STAGES, E::from(turn) / STAGES);
    let advance = Stmt::Assign(turn, expr(E::from(turn) + 1));

    let produce = |b: &mut Builder, tile: E, k: E| {
        let coordinates = |line: E, transposed| if transposed { [line, k] } else { [k, line] }.map(expr).to_vec();
        let load = |map, coordinates, to: E| {
            let barrier = expr(full + stage * 8);
            Stmt::TmaLoad { map, coordinates, to: expr(stage * STAGE + to), barrier, evict_first: map == 1 }
        };
        b.push(Stmt::TmaPrefetch { map: 0, coordinates: coordinates(tile / across * 64, left_transposed) });
        b.wait(empty + stage * 8, (lap + 1) % 2);
        b.arrive(full + stage * 8, STAGE);
        b.push(load(0, coordinates(tile / across * 64, left_transposed), 0.into()));
        b.unrolled(2, |b, half| {
            b.push(load(1, coordinates(tile % across * 128 + half * 64, product.right_transposed), half * 8192 + 8192))
        });
        b.push(advance.clone());
    };
    let consume = |b: &mut Builder, sums: VarId, k: E| {
        b.wait(full + stage * 8, lap % 2);
        let words = b.array("words", Ty::Word, 16, None);
        if product.left == Left::Registers {
            b.unrolled(4, |b, step| {
                let row = expr(stage * STAGE + swizzled(WARP % 4 * 16 + lane % 16, step * 2 + lane / 16));
                b.push(Stmt::LoadMatrix { into: at(words, step * 4), row, count: 4, transposed: false });
            });
            b.push(Stmt::Pin(words));
        }
        b.push(Stmt::WgmmaFence);
        b.unrolled(4, |b, step| {
            let matrix = |start: i32, transposed| SharedMatrix {
                address: expr(stage * STAGE + start + step * if transposed { 2048 } else { 32 }),
                leading: if transposed { 8192 } else { 16 },
                stride: 1024,
                transposed,
            };
            let left = match product.left {
                Left::Registers => WgmmaLeft::Registers(at(words, step * 4)),
                _ => WgmmaLeft::Shared(matrix(0, left_transposed)),
            };
            let (right, accumulate) = (matrix(8192, product.right_transposed), expr(E::from(0).below(k + step)));
            b.push(Stmt::Wgmma { dtype: product.dtype, n: 128, sum: at(sums, 0), left, right, accumulate });
        });
        b.push(Stmt::WgmmaCommit);
        b.push(Stmt::WgmmaWait(0));
        b.push(Stmt::Pin(sums));
        if product.left == Left::Registers {
            b.push(Stmt::AsyncFence);
        }
        b.push(Stmt::Barrier { id: 1, threads: 128 });
        b.when(THREAD.is(128), |b| b.arrive(empty + stage * 8, 0));
        b.push(advance.clone());
    };
    let store = |b: &mut Builder, sums: VarId, tile: E, half: E| {
        b.unrolled(4, |b, step| {
            let words = b.array("words", Ty::Word, 4, None);
            b.unrolled(4, |b, i| b.push(Stmt::Set(at(words, i), product.pair(sums, half * 32 + step * 8 + i * 2))));
            let row = expr(swizzled(WARP % 4 * 16 + lane % 16, step * 2 + lane / 16) + OUT);
            b.push(Stmt::StoreMatrix { row, from: at(words, 0), count: 4 });
        });
        b.push(Stmt::AsyncFence);
        b.push(Stmt::Barrier { id: 1, threads: 128 });
        b.when(THREAD.is(128), |b| {
            let coordinates = vec![expr(tile % across * 128 + half * 64), expr(tile / across * 64)];
            b.push(Stmt::TmaStore { map: 2, coordinates, from: expr(OUT) });
            b.push(Stmt::TmaStoreWait(0));
        });
        b.push(Stmt::Barrier { id: 1, threads: 128 });
    };
    let producer = |b: &mut Builder| {
        b.push(Stmt::SetRegisters { count: 40, increase: false });
        b.when(THREAD.is(0), |b| {
            b.repeat("tile", BLOCK, count, blocks, |b, tile| {
                b.repeat("k", 0, product.k, 64, |b, k| produce(b, tile, k))
            })
        });
    };
    let consumer = |b: &mut Builder| {
        b.push(Stmt::SetRegisters { count: 216, increase: true });
        b.repeat("tile", BLOCK, count, blocks, |b, tile| {
            let sums = b.array("sums", Ty::F32, 64, None);
            b.repeat("k", 0, product.k, 64, |b, k| consume(b, sums, k));
            b.unrolled(2, |b, half| store(b, sums, tile, half));
        });
    };
    b.kernel.resident_blocks = 2;
    b.branch(WARP.below(4), producer, consumer);
    b.finish(Arch::Sm90a)
}

/// Blocks with 16×64 tiles: one warp feeds a ring by `cp.async`, and two run `mma.sync`. x is stored [m, k].
pub fn mma_product(product: Product) -> Plan {
    const STAGE: i32 = 2048 + 8192;
    let Product { m, n, k: depth, right_transposed, .. } = product;
    let ((inputs, y), across) = (product.tensors(), tiles(n, 64));
    let mut b = Builder::new(inputs, y, tiles(m, 16) * across, 96, STAGES * (STAGE + 16));
    let [full, empty] = ring(&mut b, STAGES * STAGE, [32, 2]);
    let (top, left, lane) = (BLOCK / across * 16, BLOCK % across * 64, THREAD % 32);

    let copy = |b: &mut Builder, buffer, to: E, rows: i32, corner: [E; 2], shape: [i32; 2]| {
        b.unrolled(rows / 4, |b, i| {
            let (row, chunk) = (i * 4 + lane / 8, lane % 8);
            let (y, x) = (corner[0] + row, corner[1] + chunk * 8);
            let (from, valid) = (global(buffer, (y * shape[1] + x) * 2), expr(y.below(shape[0]) & x.below(shape[1])));
            b.push(Stmt::CopyAsync { to: expr(to + swizzled(row, chunk)), from, valid });
        })
    };
    let producer = |b: &mut Builder| {
        b.repeat("turn", 0, tiles(depth, 64), 1, |b, turn| {
            let (stage, k) = (turn % STAGES, turn * 64);
            b.wait(empty + stage * 8, (turn / STAGES + 1) % 2);
            copy(b, 0, stage * STAGE, 16, [top, k], [m, depth]);
            let (corner, shape) = if right_transposed { ([k, left], [depth, n]) } else { ([left, k], [n, depth]) };
            copy(b, 1, stage * STAGE + 2048, 64, corner, shape);
            b.push(Stmt::CopyAsyncArrive { barrier: expr(full + stage * 8) });
        })
    };
    let multiply = |b: &mut Builder, sums: VarId, start: E, step: E| {
        let [x, w] = ["x", "w"].map(|name| b.array(name, Ty::Word, 4, None));
        let row = expr(start + swizzled(lane % 16, step * 2 + lane / 16));
        b.push(Stmt::LoadMatrix { into: at(x, 0), row, count: 4, transposed: false });
        b.unrolled(2, |b, j| {
            let group = WARP * 2 + j;
            let row = match right_transposed {
                true => swizzled(step * 16 + lane % 16, group * 2 + lane / 16),
                false => swizzled(group * 16 + lane / 16 * 8 + lane % 8, step * 2 + lane / 8 % 2),
            };
            let row = expr(start + 2048 + row);
            b.push(Stmt::LoadMatrix { into: at(w, 0), row, count: 4, transposed: right_transposed });
            b.unrolled(2, |b, half| {
                b.push(Stmt::Mma {
                    dtype: product.dtype,
                    sum: [0, 1, 2, 3].map(|i| at(sums, j * 8 + half * 4 + i)),
                    left: [0, 1, 2, 3].map(|i| element(x, i)),
                    right: [0, 1].map(|i| element(w, half * 2 + i)),
                })
            });
        });
    };
    let consumers = |b: &mut Builder| {
        let sums = b.array("sums", Ty::F32, 16, Some(expr(0.0)));
        b.repeat("turn", 0, tiles(depth, 64), 1, |b, turn| {
            let stage = turn % STAGES;
            b.wait(full + stage * 8, turn / STAGES % 2);
            b.unrolled(4, |b, step| multiply(b, sums, stage * STAGE, step));
            b.push(Stmt::SyncWarp);
            b.when(lane.is(0), |b| b.arrive(empty + stage * 8, 0));
        });
        b.unrolled(8, |b, i| {
            let (y, x) = (top + lane / 4 + i % 2 * 8, left + WARP * 32 + i / 2 * 8 + lane % 4 * 2);
            b.when(y.below(m) & x.below(n), |b| b.store(global(2, (y * n + x) * 2), product.pair(sums, i * 2)));
        });
    };
    b.branch(WARP.is(2), producer, consumers);
    b.finish(Arch::Sm80)
}
