//! The cost model's constants, fitted to the times of some thousands of candidates on an H100 and an H200.

// Issue slots of one thread.
pub const START_SLOTS: f64 = 37.0;
pub const STEP_SLOTS: f64 = 4.7;
pub const RING_SLOTS: f64 = 8.5;
pub const MUL_SLOTS: f64 = 1.2;
pub const APPROXIMATE_SLOTS: f64 = 6.1;
pub const EXACT_SLOTS: f64 = 7.0;
pub const SERIES_SLOTS: f64 = 26.0;
pub const SHARED_MOVE_SLOTS: f64 = 2.4;
pub const GLOBAL_MOVE_SLOTS: f64 = 1.1;
/// For each element that lies in a register with others, and for each that may lie beyond an edge.
pub const UNPACK_SLOTS: f64 = 1.1;
pub const EDGE_SLOTS: f64 = 0.46;
/// The fixed rule spreads work less well than a family does.
pub const MINOR_SLOWDOWN: f64 = 1.7;
/// Its kernels are also the hardest to predict, so they must win by this factor.
pub const DEFAULT_RISK: f64 = 1.04;

// Cycles.
/// Between two instructions of one warp.
pub const ISSUE_GAP: f64 = 1.3;
pub const SHUFFLE_CYCLES: f64 = 20.0;
pub const BARRIER_CYCLES: f64 = 90.0;
pub const WGMMA_CYCLES: f64 = 220.0;
pub const MMA_CYCLES: f64 = 11.0;
/// For each line that a warp's access to global memory touches.
pub const LINE_CYCLES: f64 = 1.5;
/// Fetching an instruction for the first time.
pub const FETCH_CYCLES: f64 = 0.59;

// Bytes a cycle, for one multiprocessor.
pub const INTAKE: f64 = 81.0;
pub const OUTFLOW: f64 = 24.0;
pub const PEER_RATE: f64 = 14.0;

// Microseconds.
/// A round trip to memory under load, by a thread's own load and through a ring. A loop's later loads overlap others.
pub const FIRST_LOAD_US: f64 = 0.4;
pub const LOAD_US: f64 = 0.17;
pub const FILL_US: f64 = 1.1;
pub const CLUSTER_BARRIER_US: f64 = 0.82;
pub const CLUSTER_BLOCK_US: f64 = 0.03;
/// Starting a block in the place of one that has ended.
pub const BLOCK_US: f64 = 0.57;
pub const MERGE_KERNEL_US: f64 = 1.5;

// Shares and factors.
/// What remains of a launch's cost when the next kernel's blocks fit beside this one's.
pub const OVERLAPPED_LAUNCH: f64 = 0.7;
/// What remains of the wait for data that was requested before the previous kernel ended.
pub const EARLY_WAIT: f64 = 0.88;
/// L2's rate as a multiple of memory's, and what a stored byte costs memory beyond a loaded one.
pub const L2_RATE: f64 = 6.2;
pub const STORE_SURCHARGE: f64 = 0.083;
/// Bytes that memory wastes on each narrow row, and what partial results cost for each of theirs.
pub const ROW_WASTE: f64 = 6.7;
pub const PARTIAL_TRAFFIC: f64 = 3.2;
/// The shares of the tensor cores' rate that each instruction reaches, where both exist.
pub const MMA_RATE: f64 = 0.5;
pub const WGMMA_RATE: f64 = 1.1;
/// The steps for which `wgmma` holds a stage.
pub const WGMMA_HOLD: f64 = 1.7;
/// How much of the shorter of pointwise work and products shows beside the longer, without and with overlap.
pub const EXPOSED: f64 = 0.69;
pub const EXPOSED_OVERLAPPED: f64 = 0.44;
/// How far resources that are nearly as busy as the busiest add to its time, and blocks that share them to each other's.
pub const SHARING: f64 = 0.96;
pub const CONTENTION: f64 = 0.39;
/// A block's time adds this share to memory's, which idles while the first blocks start and the last ones end.
pub const RAMP: f64 = 0.064;
/// A persistent block's share of tiles that masks make unequal.
pub const IMBALANCE: f64 = 0.091;
/// Multiprocessors left idle for each block of a cluster.
pub const CLUSTER_WASTE: f64 = 3.3;
/// Loads that a thread keeps in flight.
pub const LOADS_IN_FLIGHT: f64 = 16.0;
/// The least share of a small read's steps that wait as long as a miss does.
pub const HIT_SHARE: f64 = 0.2;
/// The compiler wants this multiple of the registers estimated for other values than totals.
/// A kernel slows by `SPILL` times the share that is missing.
pub const REGISTER_APPETITE: f64 = 1.35;
pub const SPILL: f64 = 0.44;
