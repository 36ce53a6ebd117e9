//! An instance as a tile program for people: its loops, its rings, and what each block computes.

use crate::family::{Merge, Schedule};
use crate::fusion::{Fusion, Piece, Store};
use crate::index::Axis;
use crate::recipe::Instance;
use crate::term::Term;
use std::fmt;

impl fmt::Display for Instance {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Instance { fusion, mapping, .. } = self;
        for (piece, schedule) in fusion.pieces.iter().zip(&mapping.schedules) {
            let persistent = if mapping.persistent > 1 { ", each taking several tiles" } else { "" };
            writeln!(f, "blocks of {} threads{persistent}", mapping.threads)?;
            match schedule {
                Some(schedule) => write_schedule(f, fusion, piece, schedule)?,
                None => writeln!(f, "  spread over the threads by the fixed rule")?,
            }
            piece.prologue.iter().try_for_each(|store| write_store(f, fusion, "shared", store))?;
            piece.stores.iter().try_for_each(|store| write_store(f, fusion, "store", store))?;
        }
        Ok(())
    }
}

fn write_schedule(f: &mut fmt::Formatter, fusion: &Fusion, piece: &Piece, schedule: &Schedule<u64>) -> fmt::Result {
    let (axes, show) = (fusion.axes(&piece.stores), |term| fusion.terms.show(term, &fusion.tensors));
    let place = |axis: &Axis| axes.all().position(|own| own == *axis);
    let mut tilings = Vec::from_iter(&schedule.tilings);
    tilings.sort_by_key(|tiling| place(&tiling.axis).unwrap_or(usize::MAX));
    for tiling in tilings {
        let (axis, tile) = (tiling.axis, tiling.tile());
        let (kind, count) = if axes.outer.contains(&axis) { ("grid", "blocks") } else { ("loop", "steps") };
        writeln!(
            f,
            "  {kind}    {axis} < {}: {} {count} x tile {tile} ({} warps x {} repeats x {} lanes x {} in a vector)",
            axis.extent,
            axis.extent.div_ceil(tile * schedule.parts(axis)),
            tiling.warps.size,
            tiling.repeats,
            tiling.lanes.size,
            tiling.vector,
        )?;
    }
    if let Some(split) = &schedule.split {
        let merge = match split.merge {
            Merge::Everywhere => "in every block of the cluster",
            Merge::Slices => "on chip",
            Merge::NextKernel => "by the next kernel",
        };
        writeln!(f, "  split   {} over {} blocks, merged {merge}", split.axis, split.parts)?;
    }
    for ring in &schedule.rings {
        writeln!(
            f,
            "  ring    {} stages of {}",
            ring.stages,
            Vec::from_iter(ring.reads.iter().copied().map(show)).join(", ")
        )?;
    }
    let engine = format!("{:?}", schedule.engine).to_lowercase();
    schedule.dots.iter().try_for_each(|dot| {
        writeln!(
            f,
            "  {engine:7} rows {}, columns {}, summed over {}, in {}",
            dot.rows, dot.columns, dot.contracted, dot.dtype
        )
    })
}

fn write_store(f: &mut fmt::Formatter, fusion: &Fusion, kind: &str, store: &Store) -> fmt::Result {
    let mut terms = fusion.terms.clone();
    let place = terms.intern(Term::Read(store.tensor, vec![store.offset.clone()], terms.kind(store.value)));
    let [place, value] = [place, store.value].map(|term| terms.show(term, &fusion.tensors));
    writeln!(f, "  {kind:7} {place} = {}", value.replace('\n', "\n        "))
}
