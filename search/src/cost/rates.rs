//! The cost model's constants. `make fit` fits them to recorded times, and rewrites the numbers in this file.

macro_rules! rates {
    ($($(#[$doc:meta])* $name:ident = $value:literal $(at most $most:literal)?;)*) => {
        #[derive(Clone, Debug)]
        pub struct Rates {
            $($(#[$doc])* pub $name: f64,)*
        }

        impl Rates {
            pub const FITTED: Rates = Rates { $($name: $value,)* };

            /// Each constant with its name, and the greatest value that has a meaning. All are positive.
            pub fn each(&mut self) -> Vec<(&'static str, &mut f64, f64)> {
                vec![$((stringify!($name), &mut self.$name, f64::INFINITY$(.min($most))?),)*]
            }
        }
    };
}

rates! {
    // Issue slots of one thread.
    start_slots = 37.0;
    step_slots = 4.7;
    ring_slots = 8.5;
    mul_slots = 1.2;
    approximate_slots = 6.1;
    exact_slots = 7.0;
    series_slots = 26.0;
    shared_move_slots = 2.4;
    global_move_slots = 1.1;
    /// For each element that lies in a register with others, and for each that may lie beyond an edge.
    unpack_slots = 1.1;
    edge_slots = 0.46;
    /// The fixed rule spreads work less well than a family does.
    minor_slowdown = 1.7;
    /// Its kernels are also the hardest to predict, so they must win by this share.
    default_risk = 0.04;

    // Cycles.
    /// Between two instructions of one warp.
    issue_gap = 1.3;
    shuffle_cycles = 20.0;
    barrier_cycles = 90.0;
    wgmma_cycles = 220.0;
    mma_cycles = 11.0;
    /// For each line that a warp's access to global memory touches.
    line_cycles = 1.5;
    /// Fetching an instruction for the first time.
    fetch_cycles = 0.59;

    // Bytes a cycle, for one multiprocessor.
    intake = 81.0;
    outflow = 24.0;
    peer_rate = 14.0;

    // Microseconds.
    /// A round trip to memory under load, by a thread's own load and through a ring. A loop's later loads overlap others.
    first_load_us = 0.4;
    load_us = 0.17;
    fill_us = 1.1;
    cluster_barrier_us = 0.82;
    cluster_block_us = 0.03;
    /// Starting a block in the place of one that has ended.
    block_us = 0.57;
    merge_kernel_us = 1.5;

    // Shares and factors.
    /// What remains of a launch's cost when the next kernel's blocks fit beside this one's.
    overlapped_launch = 0.7 at most 1.0;
    /// What remains of the wait for data that was requested before the previous kernel ended.
    early_wait = 0.88 at most 1.0;
    /// L2's rate as a multiple of memory's, and what a stored byte costs memory beyond a loaded one.
    l2_rate = 6.2;
    store_surcharge = 0.083;
    /// Bytes that memory wastes on each narrow row, and what partial results cost for each of theirs.
    row_waste = 6.7;
    partial_traffic = 3.2;
    /// The shares of the tensor cores' rate that each instruction reaches, where both exist.
    mma_rate = 0.5;
    wgmma_rate = 1.1;
    /// The steps for which `wgmma` holds a stage.
    wgmma_hold = 1.7;
    /// How much of the shorter of pointwise work and products shows beside the longer, without and with overlap.
    exposed = 0.69 at most 1.0;
    exposed_overlapped = 0.44 at most 1.0;
    /// How far resources that are nearly as busy as the busiest add to its time, and blocks that share them to each other's.
    sharing = 0.96 at most 1.0;
    contention = 0.39;
    /// A block's time adds this share to memory's, which idles while the first blocks start and the last ones end.
    ramp = 0.064;
    /// A persistent block's share of tiles that masks make unequal.
    imbalance = 0.091;
    /// Multiprocessors left idle for each block of a cluster.
    cluster_waste = 3.3;
    /// Loads that a thread keeps in flight.
    loads_in_flight = 16.0;
    /// The least share of a small read's steps that wait as long as a miss does.
    hit_share = 0.2 at most 1.0;
    /// The compiler wants this multiple of the registers estimated for other values than totals.
    /// A kernel slows by `spill` times the share that is missing.
    register_appetite = 1.35;
    spill = 0.44;
}
