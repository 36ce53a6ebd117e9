//! Predicts an instance's time from its blocks' demands, the waves that they run in, and the traffic to memory.
//!
//! It only has to rank candidates: with a GPU, measurements correct them.

mod block;
mod card;
mod piece;
mod rates;
mod traffic;
mod work;

use crate::family::Expanded;
use crate::floor::Floor;
use card::Card;
use piece::{PieceModel, Times};
use superopt_ir::family::{Engine, Family};
use superopt_ir::formula::Formula;
use superopt_ir::target::Target;

pub use rates::Rates;

/// Of two instances that compile to the same, the one with less dead code wins by this share.
const DEAD_CODE: f64 = 0.01;

/// The cost model, prepared for one family.
pub struct Model {
    floor: Floor,
    pieces: Vec<PieceModel>,
}

impl Model {
    pub fn new(expanded: &Expanded) -> Model {
        let fusion = &*expanded.family.fusion;
        Model {
            floor: expanded.floor,
            pieces: fusion.pieces.iter().map(|piece| PieceModel::new(fusion, piece)).collect(),
        }
    }

    pub fn us(&self, expanded: &Expanded, values: &[u64], target: &Target, rates: &Rates) -> f64 {
        let (given, values) = (values, &live(&expanded.family, values));
        let dead: f64 = given.iter().zip(values).map(|(&given, &live)| (given as f64 / live as f64).log2()).sum();
        let (fusion, mapping) = (&*expanded.family.fusion, expanded.family.instance(values));
        let card = Card::new(&mapping, &expanded.needs, values, target, rates);
        let mut total = Times::default();
        let mut longest: f64 = 0.0;
        for ((model, piece), schedule) in self.pieces.iter().zip(&fusion.pieces).zip(&mapping.schedules) {
            let times = model.times((fusion, piece), schedule.as_ref(), &card);
            longest = longest.max(times.multiprocessor);
            total.memory += times.memory;
            total.idle = total.idle.max(times.idle);
            total.ahead += times.ahead;
            total.preparing += times.preparing;
            total.futile = total.futile.max(times.futile);
            total.l2 += times.l2;
            total.multiprocessor += times.multiprocessor * (times.blocks / target.multiprocessors as f64).min(1.0);
            total.tail = total.tail.max(times.tail);
            total.blocks += times.blocks;
        }
        let gap = card.launch_us(total.blocks) + total.tail;
        // Rings of constants keep memory at work between two kernels, as far as they hold.
        let cover = match () {
            _ if !target.arch.abilities().dependent_launch => 0.0,
            _ if card.has_room(total.blocks) => rates.ahead_cover,
            _ => rates.behind_cover,
        };
        let (idle, ahead) = (cover * (gap + total.idle) + total.preparing, total.ahead);
        let hidden = idle * ahead / idle.hypot(ahead).max(f64::MIN_POSITIVE);
        let traffic = self.floor.memory_us(target) + total.memory;
        let memory = (traffic + total.idle + total.preparing - hidden).max(0.0);
        let risk = if mapping.schedules[0].is_none() { 1.0 + rates.default_risk } else { 1.0 };
        let work = card.slowest([memory, total.l2, total.multiprocessor.max(longest)]) + rates.drag * total.memory;
        (gap + risk * (1.0 + total.futile) * card.spilling * work) * (1.0 + DEAD_CODE * dead)
    }
}

/// The values without the repeats that lie wholly beyond an axis, of which the compiler leaves nothing.
pub fn live(family: &Family, values: &[u64]) -> Vec<u64> {
    let mut live = values.to_vec();
    let [Some(schedule)] = &family.mapping.schedules[..] else { return live };
    if schedule.engine != Engine::Fma || !schedule.rings.is_empty() || schedule.align.is_some() {
        return live;
    }
    for tiling in &schedule.tilings {
        let Formula::Symbol(at) = tiling.repeats else { continue };
        let each = tiling.vector.evaluate(values) * tiling.lanes.size.evaluate(values);
        let sharers = schedule.tilings.iter().filter(|other| other.repeats == tiling.repeats);
        live[at] = sharers.map(|other| other.axis.extent.div_ceil(each)).fold(1, u64::max).min(values[at]);
    }
    live
}
