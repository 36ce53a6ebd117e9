//! What a piece moves to and from memory beyond the floor.

use super::block::{Demand, Stream};
use super::card::Card;
use superopt_codegen::emit::Grid;
use superopt_ir::family::Schedule;

/// Narrow rows waste memory's bursts, and what L2 cannot keep is read again.
pub fn extra_bytes(demand: &Demand, schedule: &Schedule<u64>, (blocks, running): (f64, f64), card: &Card) -> f64 {
    let Card { mapping, target, rates, .. } = *card;
    let kept = rates.l2_kept * target.l2_bytes as f64;
    let row_tiles = schedule.dots.first().map_or(1, |dot| dot.rows.extent.div_ceil(schedule.tiling(dot.rows).tile()));
    let bands = row_tiles.div_ceil(mapping.band) as f64;
    let band = Grid::band(mapping.band, row_tiles);
    // What passes through L2 from one band to the next pushes out what all bands read.
    let in_band = |stream: &Stream| if stream.spans_rows { stream.all_bytes / bands } else { stream.all_bytes };
    let pressure =
        (demand.streams.iter().map(in_band).sum::<f64>() / (rates.l2_turnover * target.l2_bytes as f64)).powi(4);
    let pushed_out = pressure / (1.0 + pressure);
    let extra = |stream: &Stream| {
        let reads = stream.block_bytes * blocks / stream.all_bytes.max(1.0);
        let again = match () {
            _ if !stream.spans_rows => 1.0 + (bands - 1.0) * pushed_out,
            _ if stream.all_bytes < kept => 1.0,
            // The rows of a band wait in L2 for the other tiles.
            _ if stream.all_bytes / bands > kept && row_tiles > 1 => blocks / running,
            _ => 1.0,
        };
        // The rest of a run is then moved a whole band later, and memory has to merge what was stored of a line.
        let is_torn = stream.runs_along_rows && stream.is_store && band < row_tiles && stream.all_bytes > kept;
        let moved = stream.all_bytes
            * again.min(reads).max(1.0)
            * (1.0
                + rates.row_waste / stream.width.max(8.0)
                + rates.copy_waste / stream.copied.max(16.0)
                + rates.torn_bytes * f64::from(is_torn) / (stream.width * band as f64).max(32.0)
                + rates.store_surcharge * f64::from(stream.is_store));
        match stream.is_repeat {
            true => moved * (stream.block_bytes * running / kept / 2.0).min(1.0) * f64::from(stream.all_bytes > kept),
            false => moved - stream.all_bytes,
        }
    };
    demand.streams.iter().map(extra).sum()
}
