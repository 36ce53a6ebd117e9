//! Finds the registers that CUDA 12.8 to 13.0 would lose.
//!
//! Where a loop runs two `wgmma` with left operands in registers, and one of those was filled before the loop, ptxas may
//! give its registers to the other. Every step but the first is then wrong. A use after the loop prevents that.

use superopt_ir::thread::{Stmt, VarId, WgmmaLeft};
use superopt_ir::thread_walk::statements;

/// The arrays that must be used again after this statement.
pub(super) fn outliving(stmt: &Stmt) -> Vec<VarId> {
    let Stmt::For { unroll: false, body, .. } = stmt else { return Vec::new() };
    let (mut lefts, mut changed) = (Vec::new(), Vec::new());
    for own in statements(body) {
        match own {
            Stmt::Wgmma { left: WgmmaLeft::Registers(left), .. } if !lefts.contains(&left.array) => {
                lefts.push(left.array)
            }
            Stmt::Declare(array, _) => changed.push(*array),
            Stmt::Set(into, _) => changed.push(into.array),
            _ => {}
        }
    }
    let has_several = lefts.len() > 1;
    lefts.retain(|left| has_several && !changed.contains(left));
    lefts
}
