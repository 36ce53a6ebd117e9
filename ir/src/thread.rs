//! Thread programs: what each thread of a kernel does, instruction by instruction.
//!
//! The CUDA printer and the emulator both read this and add no logic of their own. Blocks and grids
//! are one-dimensional, and a block is a whole number of warps. Shared addresses are byte offsets
//! into the block's dynamic shared memory, whose start is 1024-byte aligned.

use crate::dtype::DType;
use crate::index::{Axis, Index};
use crate::scalar::Func;
use crate::size::{Size, shape_at};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;

/// The type of a register. `Word` is 32 raw bits: packed elements on their way to or from memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Ty {
    Bool,
    I32,
    I64,
    F32,
    Word,
}

/// A position in `Kernel::vars`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VarId(pub u32);

/// A thread's private scalar, or an array of `len` registers whose indices are constant once loops are unrolled.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Var {
    /// A hint for the printer: any text, and not unique.
    pub name: String,
    pub ty: Ty,
    pub len: Option<u32>,
}

/// Special-function-unit instructions (`.approx.ftz.f32`), good to about two ulps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Approx {
    Exp2,
    Recip,
    Rsqrt,
    /// Near 1 its error is absolute, and below 3e-7.
    Log2,
}

/// Some bits of a byte as a number, less `zero`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Field {
    pub shift: u32,
    pub bits: u32,
    pub zero: u32,
}

/// A value with no side effect. Operands of one operation have one type.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Expr {
    Bool(bool),
    I32(i32),
    I64(i64),
    /// The bits of an `f32`.
    F32(u32),
    Word(u32),
    /// `threadIdx.x`, `blockIdx.x`, and the warp's number as a value known to be uniform; all `I32`.
    Thread,
    Block,
    Warp,
    /// One of the call's run-time sizes, as an `I64`.
    Dim(u32),
    Var(VarId),
    Element(VarId, Box<Expr>),
    /// `I64` arithmetic wraps. `I32` is for addresses and tensor cores' sums, where overflow is a bug.
    /// `Cast` takes any type but `Word` and gives `F32`, `I64` or `Bool`, after the type's kind.
    /// A product may fuse into an `Add` but never into a `Sub`, so that x - x is 0.
    Apply(Func, Vec<Expr>),
    Approx(Approx, Box<Expr>),
    /// Quotient and remainder of a non-negative integer by a positive constant.
    Quotient(Box<Expr>, i64),
    Remainder(Box<Expr>, i64),
    Xor(Box<Expr>, Box<Expr>),
    /// Between `I32` and `I64`, of a value that fits.
    Resize(Ty, Box<Expr>),
    /// Element number `part` (from the low end) of a `Word` of `dtype`s, which is not f32 or i64.
    /// `ty` is that of the type's kind, or `F32` for i8 and u8, which convert without a conversion instruction.
    Unpack {
        dtype: DType,
        ty: Ty,
        word: Box<Expr>,
        part: Box<Expr>,
    },
    /// A `Word` holding these values (`F32`, `I64` or `Bool`, after the type's kind) cast to `dtype`,
    /// from the low end, with zeros above. The type is not f32 or i64.
    Pack(DType, Vec<Expr>),
    /// A field of byte number `part` of a `Word`, as an `F32`.
    Field {
        field: Field,
        word: Box<Expr>,
        part: Box<Expr>,
    },
    /// `a * b + c` in both halves of three `Word`s of f16 or bf16. The sum may or may not be rounded to f32 first.
    FusedPairs(DType, Vec<Expr>),
    /// Elements out of a halo, each with its note, or an index or a mask with one. Notes are neither printed nor run.
    Noted(Box<Expr>, Box<[Taken]>),
}

/// Consecutive registers of an array, from `index` on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Registers {
    pub array: VarId,
    pub index: Expr,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Space {
    /// A position in `Kernel::buffers`.
    Global(u32),
    Shared,
    /// The shared memory of the cluster's block of this rank, which is `Block % cluster`.
    Peer(Expr),
}

/// A byte offset (`I32`, or `I64` in global memory), aligned to the size of the access.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub space: Space,
    pub offset: Expr,
}

/// A `wgmma` operand in shared memory, in swizzled rows: the fields of its descriptor, in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SharedMatrix {
    pub address: Expr,
    pub leading: u32,
    pub stride: u32,
    /// The contiguous axis is M or N, not K.
    pub transposed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WgmmaLeft {
    Shared(SharedMatrix),
    /// Four `Word`s, laid out in each warp as `mma.sync`'s first operand.
    Registers(Registers),
}

/// Which element of a tensor an access starts at, in the axes of the terms that the kernel computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Element {
    /// The element's offset in its tensor is `offset` at the coordinates `at`, plus `rest`.
    pub offset: Index,
    /// For TMA, the tiled ones come first, in the order of the tensor map's axes.
    pub at: Vec<(Axis, Expr)>,
    /// Each says that the element also serves so many coordinates of an axis, this far apart, from the one in `at` on.
    pub serves: Vec<(Axis, u64, i64)>,
    /// For TMA, the coordinate along each of the map's axes.
    pub view: Vec<Index>,
    /// What depends on data. For an element of a halo, which has coordinates only where it is used, the whole offset.
    pub rest: Expr,
    /// The axis along which the access's further elements lie.
    pub along: Option<Axis>,
    pub bytes: u32,
}

/// One use of an element of a halo: its offset in its tensor, and the coordinates that it has in this use.
/// An index is its own offset, and a mask holds where its offset is at least 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Taken {
    pub offset: Expr,
    pub element: Element,
}

/// What a thread program means. A note is neither printed nor run: the data-flow proof holds the code to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Note {
    /// Describes the next statement: a load, a store or a copy. Before anything else it is a *label*, which gives only
    /// coordinates: of the value or summand of a `Set`, of all the registers of a `Total`, or of the first contracted
    /// element of a `wgmma`. A label's offset says how early its reduced axis starts.
    Element(Box<Element>),
    /// The array accumulates along this axis.
    Total(VarId, Axis),
    /// For the rest of the body, people read these bytes of shared memory under this name.
    View(String, std::ops::Range<u32>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stmt {
    Comment(String),
    Note(Note),
    /// Declares a scalar, in scope to the end of the enclosing body. A variable may be declared in several places.
    Let(VarId, Expr),
    /// Declares an array, with every register set to the value if there is one.
    Declare(VarId, Option<Expr>),
    Assign(VarId, Expr),
    Set(Registers, Expr),
    /// Declares `var` and runs it from `from` while it is below `to`. An unrolled loop has constant bounds.
    For {
        var: VarId,
        from: Expr,
        to: Expr,
        step: u32,
        unroll: bool,
        body: Vec<Stmt>,
    },
    If {
        condition: Expr,
        then: Vec<Stmt>,
        otherwise: Vec<Stmt>,
    },

    /// Moves 1, 2, 4, 8 or 16 bytes as they are. One or two bytes are the low end of a `Word`, zero-extended.
    Load {
        into: Registers,
        from: Address,
        bytes: u32,
    },
    Store {
        to: Address,
        from: Registers,
        bytes: u32,
    },
    /// Declares `into` as `value` (`F32` or `I64`) of the lane whose number is this one's xor `mask`. Whole warps only.
    ShuffleXor {
        into: VarId,
        value: Expr,
        mask: u32,
    },
    /// `ldmatrix` of `count` (1, 2 or 4) 8×8 matrices of 16-bit elements; lane 8m + r gives row r of matrix m.
    LoadMatrix {
        into: Registers,
        row: Expr,
        count: u32,
        transposed: bool,
    },
    /// `stmatrix`, likewise.
    StoreMatrix {
        row: Expr,
        from: Registers,
        count: u32,
    },
    /// Asks for the line at a global address to be brought into L2. It reads nothing.
    Prefetch(Address),

    /// `mma.sync.m16n8` over 32 bytes of each line, adding into `F32`, or `I32` for integers. Operands are `Word`s; all are in PTX's order.
    Mma {
        dtype: DType,
        sum: [Registers; 4],
        left: [Expr; 4],
        right: [Expr; 2],
    },
    /// `wgmma.mma_async.m64nN`, likewise, on `n / 2` registers, which are overwritten unless `accumulate` holds.
    Wgmma {
        dtype: DType,
        n: u32,
        sum: Registers,
        left: WgmmaLeft,
        right: SharedMatrix,
        accumulate: Expr,
    },
    WgmmaFence,
    WgmmaCommit,
    /// Waits until at most this many committed groups are running.
    WgmmaWait(u32),
    /// Keeps the compiler from moving accesses to an array across this point. It does nothing at run time.
    Pin(VarId),
    /// `setmaxnreg`, by a whole warpgroup.
    SetRegisters {
        count: u32,
        increase: bool,
    },

    SyncWarp,
    /// `bar.sync id, threads`.
    Barrier {
        id: u32,
        threads: u32,
    },
    /// `barrier.cluster.arrive`, by whole warps; threads that have exited count as arrived.
    /// Unless it is a `release`, it orders no memory access.
    ClusterArrive {
        release: bool,
    },
    ClusterWait,
    /// The barrier is usable after a block barrier. On sm_90a this includes the fence that TMA needs.
    MbarrierInit {
        barrier: Expr,
        arrivals: u32,
    },
    /// Arrives, first adding `expect_bytes` to the bytes that this phase waits for.
    MbarrierArrive {
        barrier: Expr,
        expect_bytes: u32,
    },
    /// Waits until the phase of this parity is complete. Parity 1 passes on a new barrier.
    MbarrierWait {
        barrier: Expr,
        parity: Expr,
    },

    /// Copies the box at `coordinates` (innermost first) of `Kernel::maps[map]` to shared memory, with zeros
    /// for elements out of range, and counts the whole box's bytes on `barrier`.
    TmaLoad {
        map: u32,
        coordinates: Vec<Expr>,
        to: Expr,
        barrier: Expr,
        evict_first: bool,
    },
    /// Asks for a box to be brought into L2. It reads nothing.
    TmaPrefetch {
        map: u32,
        coordinates: Vec<Expr>,
    },
    /// Copies a box out, skipping elements out of range, and commits it as one bulk group.
    TmaStore {
        map: u32,
        coordinates: Vec<Expr>,
        from: Expr,
    },
    /// Waits until at most this many of the thread's bulk groups have yet to read their source.
    TmaStoreWait(u32),
    /// `fence.proxy.async`: lets TMA and `wgmma` see this thread's earlier writes to shared memory.
    AsyncFence,
    /// `cp.async` of 16 bytes, or of 16 zeros without any read unless `valid` holds.
    CopyAsync {
        to: Expr,
        from: Address,
        valid: Expr,
    },
    /// `cp.async.mbarrier.arrive.noinc`: one of the barrier's expected arrivals, once this thread's copies land.
    CopyAsyncArrive {
        barrier: Expr,
    },

    /// `griddepcontrol.launch_dependents`.
    LaunchDependents,
    /// `griddepcontrol.wait`. In a `dependent` kernel a thread may only read constant buffers until it has run
    /// this or synchronised with a thread that has, and some thread of each block must run it.
    WaitForPrevious,
}

/// A global buffer as a kernel sees it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Parameter {
    /// A hint for the printer: any text, and not unique.
    pub name: String,
    pub written: bool,
    pub constant: bool,
}

/// A strided view of a buffer for TMA. All lists are innermost first, of one length from 1 to 5.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorMap {
    /// A position in `Kernel::buffers`.
    pub buffer: u32,
    pub offset_bytes: u64,
    pub element_bytes: u32,
    pub extents: Vec<u64>,
    /// The first is `element_bytes`; the others are multiples of 16.
    pub stride_bytes: Vec<u64>,
    pub box_extents: Vec<u32>,
    /// 32, 64 or 128, and then also the width of a box row; or 0 for none.
    pub swizzle_bytes: u32,
    /// The extents and strides above are those at the largest run-time sizes.
    pub shortenings: Vec<Shortening>,
}

/// The extent of one axis of a map, and every stride above that axis's own, is multiplied by `size / capacity`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shortening {
    pub axis: usize,
    pub size: Size,
    pub capacity: u64,
}

impl TensorMap {
    /// The extents and the strides, as formulas in the run-time sizes.
    pub fn layout(&self) -> [Vec<Size>; 2] {
        let scaled = |whole: u64, applies: &dyn Fn(&Shortening) -> bool| {
            let applied = || self.shortenings.iter().filter(|one| applies(one));
            let unit = Size::from(applied().fold(whole, |unit, one| unit / one.capacity));
            applied().fold(unit, |product, one| &product * &one.size)
        };
        let extents = (self.extents.iter().enumerate()).map(|(at, &extent)| scaled(extent, &|one| one.axis == at));
        let strides = self.stride_bytes.iter().map(|&own| scaled(own, &|one| own > self.stride_bytes[one.axis]));
        [extents.collect(), strides.collect()]
    }

    /// The map of one call.
    pub fn at(&self, dims: &[u64]) -> Cow<'_, TensorMap> {
        if self.shortenings.is_empty() {
            return Cow::Borrowed(self);
        }
        let [extents, stride_bytes] = self.layout().map(|sizes| shape_at(&sizes, dims));
        Cow::Owned(TensorMap { extents, stride_bytes, shortenings: Vec::new(), ..self.clone() })
    }
}

/// A kernel's arguments are one pointer for each of `buffers`, then each of `maps` by value, then the first `dims()`
/// of the call's run-time sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Kernel {
    /// What it computes, in lines of any text.
    pub description: String,
    pub buffers: Vec<Parameter>,
    pub maps: Vec<TensorMap>,
    pub blocks: u32,
    pub threads: u32,
    /// Blocks in a cluster, dividing `blocks`; 1 for none.
    pub cluster: u32,
    pub shared_bytes: u32,
    /// The second argument of `__launch_bounds__`.
    pub resident_blocks: u32,
    /// Launched with programmatic stream serialization, so it may start before the previous kernel ends.
    pub dependent: bool,
    pub vars: Vec<Var>,
    pub body: Vec<Stmt>,
}

impl SharedMatrix {
    /// The bytes of a row. Narrow rows come in groups of eight with nothing between them, so the stride tells.
    pub fn swizzle_bytes(&self) -> u32 {
        if matches!(self.stride, 256 | 512) { self.stride / 8 } else { 128 }
    }
}

impl Field {
    /// Whether it lies within its byte, and is small enough for the low bits of a bf16.
    pub fn is_proper(self) -> bool {
        (1..8).contains(&self.bits) && self.shift <= 8 - self.bits && self.zero < 1 << self.bits
    }
}

impl Expr {
    pub fn float(value: f32) -> Self {
        Self::F32(value.to_bits())
    }
}
