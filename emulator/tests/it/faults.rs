//! Each kind of fault is found, and blamed on the right statement.

use crate::results::inputs;
use crate::samples::build::{BLOCK, THREAD, expr};
use crate::samples::*;
use superopt_emulator::FaultKind::*;
use superopt_emulator::{Fault, FaultKind, run};
use superopt_ir::launch::Plan;
use superopt_ir::thread::Stmt;

fn fault(plan: Plan) -> Fault {
    run(&plan, &inputs(&plan)).map(drop).expect_err("the fault was missed")
}

#[track_caller]
fn check(plan: Plan, kind: FaultKind, statement: &str) {
    let fault = fault(plan);
    assert!(fault.kind == kind && fault.to_string().contains(statement), "{fault:?}");
}

fn wgmma() -> Plan {
    wgmma_product(Product::RAGGED, 4)
}

fn mma() -> Plan {
    mma_product(Product::RAGGED)
}

fn sums() -> Plan {
    cluster_sums(3, 300)
}

#[test]
fn a_fault_names_its_statement_thread_and_iteration() {
    let fault = fault(with_operand(sums(), "For", 0, 1, |end| end + 1));
    let place = fault.place.unwrap();
    assert_eq!((fault.kind, place.block, place.thread), (OutOfBounds, 4, 44));
    assert_eq!(place.loops, [("column".to_owned(), 300)]);
    assert!(place.statement.starts_with("op::load4(loaded, x_ptr + "), "{}", place.statement);
}

#[test]
fn bad_addresses() {
    check(with_operand(reversal(2), "Store", 0, 0, |to| to + 4), OutOfBounds, "store4_shared");
    check(with_operand(reversal(2), "Load", 0, 0, |from| from + -4), OutOfBounds, "x_ptr");
    check(with_operand(reversal(2), "Load", 0, 0, |from| from + 2), Misaligned, "x_ptr");
    check(with_operand(reversal(2), "Load", 0, 0, |from| from * (1 << 30)), Arithmetic, "overflows");
    check(with_operand(reversal(2), "Load", 0, 0, |from| (from + -1) / 4), Arithmetic, "negative");
    check(with_operand(sums(), "Store", 0, 1, |rank| rank + 2), OutOfBounds, "rank 2");
    check(with_operand(mma(), "LoadMatrix", 0, 0, |row| row + 8), Misaligned, "ldmatrix");
    check(with_operand(mma(), "CopyAsync", 0, 2, |_| THREAD.below(96)), OutOfBounds, "copy_async");
    check(with_operand(wgmma(), "TmaLoad", 0, 0, |k| k + 1), Misaligned, "tma_load");
    check(with_operand(wgmma(), "TmaLoad", 0, 2, |to| to + 64), Misaligned, "tma_load");
    check(with_operand(wgmma(), "Wgmma", 0, 0, |left| left + 128), Misaligned, "wgmma_bf16");
    check(with_operand(mma(), "For", 6, 1, |_| 3.into()), OutOfBounds, "registers");
}

#[test]
fn reads_of_what_nothing_wrote() {
    check(without(reversal(2), "Store", 0), Unwritten, "load4_shared");
    check(without(reversal(2), "Load", 0), Unwritten, "register");
    check(with_kernel(reversal(2), |kernel| kernel.blocks = 1), Unwritten, "element 64 of output `y`");
    check(with_operand(wgmma(), "Wgmma", 0, 2, |_| THREAD.below(256)), Unwritten, "wgmma_bf16");
}

#[test]
fn races() {
    let reading_own_warp = with_operand(reversal(1), "Load", 1, 0, |_| (THREAD ^ 1.into()) * 4);
    check(without(reading_own_warp, "Barrier", 0), Race, "store4_shared");
    check(with_operand(reversal(2), "Store", 1, 0, |_| THREAD * 4), Race, "by block 0");
    check(with_operand(reversal(2), "Store", 1, 0, |_| BLOCK * 4), Race, "store4(y_ptr");
    check(changed(sums(), "ClusterArrive", 1, |stmt| *stmt = Stmt::ClusterArrive { release: false }), Race, "_peer");
    check(without(wgmma(), "TmaStoreWait", 0), Race, "tma_store");
    check(without(wgmma(), "Barrier", 2), Unwritten, "tma_store");
    check(without(wgmma(), "Barrier", 3), Race, "tma_store");
    check(without(wgmma(), "Barrier", 0), Race, "mbarrier_init");
}

#[test]
fn a_stage_read_early_or_refilled_in_use() {
    check(without(mma(), "MbarrierWait", 0), Race, "copy_async");
    check(without(mma(), "MbarrierWait", 1), Race, "ldmatrix");
    check(without(wgmma(), "MbarrierWait", 0), Protocol, "mbarrier_arrive_expect");
    check(without(wgmma(), "MbarrierWait", 1), Race, "wgmma_bf16");
    check(with_operand(wgmma(), "MbarrierWait", 1, 1, |parity| parity ^ 1.into()), Deadlock, "mbarrier_wait");
    check(changed(wgmma(), "WgmmaWait", 0, |stmt| *stmt = Stmt::WgmmaWait(1)), Race, "wgmma_bf16");
}

#[test]
fn missing_fences() {
    check(without(wgmma(), "AsyncFence", 0), MissingFence, "tma_store");
    check(without(wgmma(), "WgmmaFence", 0), MissingFence, "wgmma_bf16");
}

#[test]
fn misused_barriers() {
    let expecting = |bytes| {
        changed(wgmma(), "MbarrierArrive", 0, move |stmt| {
            if let Stmt::MbarrierArrive { expect_bytes, .. } = stmt {
                *expect_bytes = bytes;
            }
        })
    };
    check(expecting(3 * 8192 + 16), Deadlock, "lacks 0 arrivals and 16 bytes");
    check(expecting(2 * 8192), Protocol, "tma_load");
    check(without(mma(), "MbarrierInit", 1), Protocol, "no mbarrier");
    check(without(mma(), "MbarrierArrive", 0), Deadlock, "lacks 2 arrivals");
    check(without(wgmma(), "SetRegisters", 0), Deadlock, "raise_registers");
    check(without(sums(), "ClusterWait", 1), Unwritten, "load4_shared");
    check(without(sums(), "ClusterArrive", 0), Protocol, "cluster_wait");
}

#[test]
fn divergence() {
    let by_some = |threads| {
        move |stmt: &mut Stmt| {
            *stmt = Stmt::If { condition: expr(THREAD.below(threads)), then: vec![stmt.clone()], otherwise: vec![] };
        }
    };
    check(changed(reversal(1), "Barrier", 0, by_some(16)), Divergence, "__syncthreads");
    check(with_operand(wgmma(), "Wgmma", 0, 1, |right| right + THREAD / 32 % 2 * 32), Divergence, "wgmma_bf16");
}

#[test]
fn a_block_that_ends_too_soon_or_is_visited_too_soon() {
    check(without(without(sums(), "ClusterArrive", 0), "ClusterWait", 0), AbsentPeer, "may not have started");
    let one_tile = wgmma_product(Product { m: 64, n: 64, k: 64, ..Product::RAGGED }, 1);
    let one_store = with_operand(one_tile, "For", 6, 1, |_| 1.into());
    check(without(one_store, "TmaStoreWait", 0), InFlight, "tma_store");
}

#[test]
fn a_dependent_kernel_that_does_not_wait() {
    check(without(sums(), "WaitForPrevious", 0), DependentLaunch, "`x` is accessed");
    let by_one = |stmt: &mut Stmt| {
        *stmt = Stmt::If { condition: expr(THREAD.is(0)), then: vec![stmt.clone()], otherwise: vec![] };
    };
    let fault = fault(changed(sums(), "WaitForPrevious", 0, by_one));
    assert_eq!((fault.kind, fault.place.unwrap().thread), (DependentLaunch, 1));
    check(with_kernel(sums(), |kernel| kernel.buffers[0].constant = true), Invalid, "taken as constant");
}

#[test]
fn invalid_launches_and_inputs() {
    check(with_kernel(reversal(1), |kernel| kernel.threads = 48), Invalid, "48 threads");
    check(changed(reversal(1), "Barrier", 0, |stmt| *stmt = Stmt::AsyncFence), Invalid, "sm_80 lacks");
    assert!(run(&reversal(1), &inputs(&reversal(2))).unwrap_err().cause.contains("input `x` must be f32[1, 64]"));
}
