//! An element of a halo has coordinates only where it is used, and each use must get the very element that it names.
//!
//! `bounds` holds the offset in a use's note to the note's coordinates, and `tags` follows those from there on.

use super::moves::{Action, Cell, Meant, Move, Moves};
use super::tag::{show, somewhere};
use super::verdict::{Checked, Failure, unknown};
use superopt_ir::index::Index;

/// The cells that a move may put an element of a halo in, each with that element's byte offset.
fn written(step: &Move, grain: usize, held: &[Option<Index>]) -> Vec<(Cell, Option<Index>)> {
    match (&step.action, &step.meant) {
        (Action::Transfer(cells), Some(Meant { note, halo: Some(start), .. })) => {
            let offset = |at: usize| start.clone() + (at * grain - at * grain % note.bytes as usize) as i64;
            cells.iter().enumerate().map(|(at, &cell)| (cell, Some(offset(at)))).collect()
        }
        (Action::Compute { into, from, mask: 0 }, _) => from.iter().map(|&from| (*into, held[from].clone())).collect(),
        _ => Vec::new(),
    }
}

pub(super) fn check<'k>(Moves { kernel, grain, cells, moves }: &Moves<'k>) -> Checked<'k> {
    let mut held = vec![None; cells.len()];
    for step in moves {
        for (cell, offset) in written(step, *grain as usize, &held) {
            held[cell] = held[cell].take().or(offset);
        }
    }
    let mut outcome = Ok(());
    for step in moves {
        let are_plain = |cells: &[Cell]| cells.iter().all(|&cell| held[cell].is_none());
        let is_followed = match (&step.action, step.meant.as_ref().and_then(|meant| meant.halo.as_ref())) {
            (Action::Take { from: None, .. }, _) => true,
            (Action::Take { from: Some(from), .. }, Some(meant)) => {
                let mut offsets = from.iter().filter_map(|&cell| held[cell].as_ref());
                if let Some(loaded) = offsets.find(|&loaded| loaded != meant) {
                    let cause = format!("the element at byte {} is taken for that at {}", show(loaded), show(meant));
                    let is_refuted = somewhere(kernel, &(loaded.clone() - meant.clone()), |apart| apart != 0);
                    let failure = Err(Failure { is_refuted, cause, stmt: Some(step.stmt) }.into());
                    if is_refuted {
                        return failure;
                    }
                    outcome = outcome.and(failure);
                }
                !from.is_empty() && from.iter().all(|&cell| held[cell].is_some())
            }
            (Action::Take { .. }, None) => false,
            // An offset speaks of one thread and one iteration, and a cell holds one element or none.
            (Action::Transfer(_), Some(_)) | (Action::Compute { mask: 0, .. }, _) => {
                written(step, *grain as usize, &held).into_iter().all(|(cell, offset)| {
                    held[cell] == offset && (offset.is_none() || cells[cell].depth == step.context.depth)
                })
            }
            (Action::Compute { into, from, .. }, _) => are_plain(&[*into]) && are_plain(from),
            (Action::Carry { into, from }, _) => are_plain(&[*into, *from]),
            (Action::Transfer(cells) | Action::Copy(cells), _) => are_plain(cells),
            (Action::Product { sum, left, right }, _) => [sum, left, right].into_iter().all(|cells| are_plain(cells)),
        };
        if !is_followed {
            outcome = outcome.and(unknown(step.stmt, "no note and load say which element of a halo is used"));
        }
    }
    outcome
}
