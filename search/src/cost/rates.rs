//! The cost model's constants. `make fit` fits them to recorded times, and rewrites the numbers in this file.
//! They are fitted together, so none is a measurement of what it names.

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
    start_slots = 38.9;
    step_slots = 7.45;
    ring_slots = 32.0 at most 32.0;
    mul_slots = 1.19 at most 1.2;
    /// What an addition adds to the multiplication that it joins.
    fused_slots = 0.192;
    /// A special function, what an exact one adds to that, and a series.
    approximate_slots = 4.8;
    exact_slots = 1.36;
    series_slots = 44.3;
    shared_move_slots = 3.61;
    global_move_slots = 1.67;
    /// For each element that lies in a register with others, and for each that may lie beyond an edge.
    unpack_slots = 1.1;
    edge_slots = 0.529;
    /// For each element of a held row that starts at a place of its own, since any vector may be cut.
    shifted_slots = 7.38;
    /// A window's addresses: for dividing out a tap, and for each load.
    tap_slots = 10.0;
    window_slots = 3.06;
    /// What a load from a window adds if it fills only half a register.
    scattered_slots = 4.08;
    /// The fixed rule spreads work less well than a family does.
    minor_slowdown = 1.42;
    /// Its kernels are also the hardest to predict, so they must win by this share.
    default_risk = 0.0562;

    // Cycles.
    /// Between two of a scheduler's special functions.
    special_cycles = 8.49;
    /// For a step of a loop, and for waiting at a ring's stage and releasing it.
    step_cycles = 16.7;
    ring_cycles = 70.2;
    wgmma_ring_cycles = 41.6;
    shuffle_cycles = 93.9;
    barrier_cycles = 75.2;
    wgmma_cycles = 100.0;
    mma_cycles = 7.26;
    /// For each line that a warp's access to global memory touches.
    line_cycles = 1.9;
    /// A producer's for a stage and for a box, and the copy engine's for a row of a box.
    producer_cycles = 89.6;
    box_cycles = 40.5;
    row_cycles = 2.01;
    /// Fetching an instruction for the first time.
    fetch_cycles = 0.234;

    // Bytes a cycle, for one multiprocessor.
    intake = 104.0;
    outflow = 32.9;
    peer_rate = 17.4;

    // Microseconds.
    /// A round trip by a thread's own load: the first, a later one to L2, and what memory adds to that.
    first_load_us = 0.37;
    load_us = 0.11;
    miss_us = 0.0731;
    minor_load_us = 0.14;
    /// A round trip through a ring: the first, and one under load.
    first_fill_us = 1.3;
    fill_us = 0.633;
    cluster_barrier_us = 0.459;
    cluster_block_us = 0.0995;
    /// Starting the first block of each multiprocessor.
    dispatch_us = 0.00335;
    /// Starting a block in the place of one that has ended.
    block_us = 0.293;
    /// Memory idles for this long as any kernel starts.
    ramp_us = 0.736;
    /// A second kernel, and what it adds by the root of the number of parts and for each further total.
    merge_kernel_us = 0.405;
    merge_total_us = 0.107;
    merge_part_us = 0.0754;

    // Shares and factors.
    /// What remains of a dependent launch's cost.
    dependent_launch = 0.258 at most 1.0;
    /// What that saves again if the blocks find multiprocessors of their own.
    spare_gain = 0.468 at most 0.7;
    /// What remains of the wait for a load that was requested early, and what futile requests cost.
    early_load_wait = 0.625 at most 1.0;
    early_cost = 0.0273;
    /// Rings of constants fill before the previous kernel ends: `ahead` if the blocks fit beside its own, and otherwise
    /// `behind`. These are the wait that remains, the share of them that is full, and that of memory's idle time saved.
    ahead_wait = 0.17 at most 1.0;
    behind_wait = 0.7 at most 1.0;
    ahead_share = 0.85 at most 1.0;
    behind_share = 0.3 at most 1.0;
    ahead_cover = 0.763 at most 1.0;
    behind_cover = 0.363 at most 1.0;
    /// L2's rate as a multiple of memory's.
    l2_rate = 4.0;
    /// The share of L2 that keeps an operand, and the share whose passing pushes half of one out.
    l2_kept = 0.279 at most 1.0;
    l2_turnover = 1.8;
    /// What a byte from memory costs a multiprocessor beyond one from L2.
    cold_surcharge = 0.318;
    /// What a stored byte costs memory beyond a loaded one, and what partial results cost for each of theirs.
    store_surcharge = 0.0994;
    partial_traffic = 4.39;
    /// Bytes that memory wastes on each narrow row, and on each piece that a row is copied in.
    row_waste = 11.4;
    copy_waste = 3.36;
    /// And on each run of a store whose neighbours follow much later.
    torn_bytes = 296.0;
    /// The share of wasted traffic that shows even where memory is not the limit.
    drag = 0.125;
    /// The shares of the tensor cores' rate that each instruction reaches, where both exist.
    mma_rate = 0.657;
    wgmma_rate = 1.21;
    /// The steps for which a stage is held.
    hold = 0.77;
    wgmma_hold = 1.68;
    /// How much of the shorter of pointwise work and products shows beside the longer, without and with overlap.
    exposed = 0.992 at most 1.0;
    exposed_overlapped = 0.854 at most 1.0;
    /// How long a warp waits for its own results, for each slot that it takes.
    dependence = 0.411;
    /// How far resources that are nearly as busy as the busiest add to its time.
    sharing = 0.798 at most 1.0;
    /// Blocks that share a multiprocessor take this norm of their time alone and that of the busiest unit.
    contention_power = 2.15;
    wgmma_contention_power = 2.23;
    /// How far they add to each other's time if they only happen to share.
    huddling = 0.427;
    /// The shares of a block's time and of one step's in which memory idles.
    ramp = 0.0599;
    drain = 0.181;
    /// The share of a first fill's time after which a prologue has hidden half of it.
    prologue_fill = 0.64;
    /// A persistent block's share of tiles that masks make unequal.
    imbalance = 0.076;
    /// The barriers that a cluster takes to exchange a total.
    exchange_barriers = 1.01;
    /// Multiprocessors left idle for each block of a cluster.
    cluster_waste = 3.05 at most 6.0;
    /// The lines that a warp's load from overlapping windows touches, for each that its rows span.
    window_lines = 2.49;
    /// The most that it touches if it takes single elements.
    scattered_lines = 6.0;
    /// Loads that a thread keeps in flight.
    loads_in_flight = 34.3;
    /// The least share of a small read's steps that wait as long as a miss does.
    hit_share = 0.2 at most 1.0;
    /// The compiler wants this multiple of the registers estimated for other values than totals, and more with early
    /// loads. A kernel slows by `spill` times the share that is missing.
    register_appetite = 1.51;
    early_appetite = 0.0794;
    spill = 0.463;
}
