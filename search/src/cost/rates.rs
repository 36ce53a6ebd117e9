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
    start_slots = 38.1;
    step_slots = 7.02;
    ring_slots = 32.0 at most 32.0;
    mul_slots = 1.2 at most 1.2;
    /// What an addition adds to the multiplication that it joins.
    fused_slots = 0.204;
    /// A special function, what an exact one adds to that, and a series.
    approximate_slots = 4.95;
    exact_slots = 1.36;
    series_slots = 31.2;
    shared_move_slots = 3.37;
    global_move_slots = 1.67;
    /// For each element that lies in a register with others, and for each that may lie beyond an edge.
    unpack_slots = 1.11;
    edge_slots = 0.498;
    /// For each element of a held row that starts at a place of its own, since any vector may be cut.
    shifted_slots = 14.7;
    /// A window's addresses: for dividing out a tap, and for each load.
    tap_slots = 10.0;
    window_slots = 3.0;
    /// What a load from a window adds if it fills only half a register.
    scattered_slots = 4.0;
    /// The fixed rule spreads work less well than a family does.
    minor_slowdown = 1.42;
    /// Its kernels are also the hardest to predict, so they must win by this share.
    default_risk = 0.0519;

    // Cycles.
    /// Between two of a scheduler's special functions.
    special_cycles = 8.84;
    /// For a step of a loop, and for waiting at a ring's stage and releasing it.
    step_cycles = 16.7;
    ring_cycles = 73.8;
    wgmma_ring_cycles = 38.8;
    shuffle_cycles = 91.1;
    barrier_cycles = 81.5;
    wgmma_cycles = 95.5;
    mma_cycles = 7.79;
    /// For each line that a warp's access to global memory touches.
    line_cycles = 1.39;
    /// A producer's for a stage and for a box, and the copy engine's for a row of a box.
    producer_cycles = 91.4;
    box_cycles = 43.0;
    row_cycles = 1.84;
    /// Fetching an instruction for the first time.
    fetch_cycles = 0.214;

    // Bytes a cycle, for one multiprocessor.
    intake = 67.3;
    outflow = 26.7;
    peer_rate = 17.4;

    // Microseconds.
    /// A round trip by a thread's own load: the first, a later one to L2, and what memory adds to that.
    first_load_us = 0.348;
    load_us = 0.102;
    miss_us = 0.0776;
    minor_load_us = 0.155;
    /// A round trip through a ring: the first, and one under load.
    first_fill_us = 1.19;
    fill_us = 0.59;
    cluster_barrier_us = 0.376;
    cluster_block_us = 0.0874;
    /// Starting the first block of each multiprocessor.
    dispatch_us = 0.0028;
    /// Starting a block in the place of one that has ended.
    block_us = 0.293;
    /// Memory idles for this long as any kernel starts.
    ramp_us = 0.679;
    /// A second kernel, and what it adds by the root of the number of parts and for each further total.
    merge_kernel_us = 0.426;
    merge_total_us = 0.109;
    merge_part_us = 0.0769;

    // Shares and factors.
    /// What remains of a dependent launch's cost.
    dependent_launch = 0.341 at most 1.0;
    /// What that saves again if the blocks find multiprocessors of their own.
    spare_gain = 0.528 at most 0.7;
    /// What remains of the wait for a load that was requested early, and what futile requests cost.
    early_load_wait = 0.677 at most 1.0;
    early_cost = 0.034;
    /// Rings of constants fill before the previous kernel ends: `ahead` if the blocks fit beside its own, and otherwise
    /// `behind`. These are the wait that remains, the share of them that is full, and that of memory's idle time saved.
    ahead_wait = 0.18 at most 1.0;
    behind_wait = 0.7 at most 1.0;
    ahead_share = 0.85 at most 1.0;
    behind_share = 0.3 at most 1.0;
    ahead_cover = 0.612 at most 1.0;
    behind_cover = 0.338 at most 1.0;
    /// L2's rate as a multiple of memory's.
    l2_rate = 3.92;
    /// The share of L2 that keeps an operand, and the share whose passing pushes half of one out.
    l2_kept = 0.285 at most 1.0;
    l2_turnover = 1.73;
    /// What a byte from memory costs a multiprocessor beyond one from L2.
    cold_surcharge = 0.312;
    /// What a stored byte costs memory beyond a loaded one, and what partial results cost for each of theirs.
    store_surcharge = 0.0814;
    partial_traffic = 4.43;
    /// Bytes that memory wastes on each narrow row, and on each piece that a row is copied in.
    row_waste = 8.94;
    copy_waste = 3.04;
    /// And on each run of a store whose neighbours follow much later.
    torn_bytes = 296.0;
    /// The share of wasted traffic that shows even where memory is not the limit.
    drag = 0.102;
    /// The shares of the tensor cores' rate that each instruction reaches, where both exist.
    mma_rate = 0.712;
    wgmma_rate = 1.13;
    /// The steps for which a stage is held.
    hold = 0.786;
    wgmma_hold = 1.31;
    /// How much of the shorter of pointwise work and products shows beside the longer, without and with overlap.
    exposed = 0.992 at most 1.0;
    exposed_overlapped = 0.812 at most 1.0;
    /// How long a warp waits for its own results, for each slot that it takes.
    dependence = 0.391;
    /// How far resources that are nearly as busy as the busiest add to its time.
    sharing = 0.628 at most 1.0;
    /// Blocks that share a multiprocessor take this norm of their time alone and that of the busiest unit.
    contention_power = 1.41;
    wgmma_contention_power = 1.88;
    /// How far they add to each other's time if they only happen to share.
    huddling = 0.522;
    /// The shares of a block's time and of one step's in which memory idles.
    ramp = 0.0587;
    drain = 0.162;
    /// The share of a first fill's time after which a prologue has hidden half of it.
    prologue_fill = 0.64;
    /// A persistent block's share of tiles that masks make unequal.
    imbalance = 0.0807;
    /// The barriers that a cluster takes to exchange a total.
    exchange_barriers = 1.01;
    /// Multiprocessors left idle for each block of a cluster.
    cluster_waste = 3.3 at most 6.0;
    /// The lines that a warp's load from overlapping windows touches, for each that its rows span.
    window_lines = 2.49;
    /// The most that it touches if it takes single elements.
    scattered_lines = 6.0;
    /// Loads that a thread keeps in flight.
    loads_in_flight = 39.4;
    /// The least share of a small read's steps that wait as long as a miss does.
    hit_share = 0.2 at most 1.0;
    /// The compiler wants this multiple of the registers estimated for other values than totals, and more with early
    /// loads. A kernel slows by `spill` times the share that is missing.
    register_appetite = 1.12;
    early_appetite = 0.0878;
    spill = 0.449;
}
