//! The groups of all variants. Runs of definitions that give equal fusions share one, which is solved once.

use crate::concrete::Excerpt;
use crate::fuse::{Fused, Liveness};
use crate::group::{Allowance, Group, Key};
use crate::{Settings, Strategy};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use superopt_ir::term::TensorId;

/// A program of so few definitions has few fusions, and each can be searched harder.
const SHORT_PROGRAM: usize = 16;

#[derive(Default)]
pub struct Groups {
    pub all: Vec<Group>,
    /// With the time that the group was allowed.
    by_key: FxHashMap<(Key, Option<u64>), (usize, f64)>,
    /// How many runs were never fused, because of their floor.
    pub unsolved: usize,
    /// And how many, because no plan with them can be as fast as the best time known.
    pub hopeless: usize,
}

pub struct Run {
    pub definitions: Range<usize>,
    pub allowance: Allowance,
}

/// What is known of a run.
pub enum State {
    Open,
    Impossible,
    Hopeless,
    /// It stores nothing.
    Empty,
    /// Its group, and the program's tensors behind the fusion's.
    Solved(usize, Vec<TensorId>),
}

impl Groups {
    /// The state of each run. Those that are not begun before `must_stop` says so stay open.
    pub fn solve(
        &mut self,
        liveness: &Liveness,
        runs: &[Run],
        settings: &Settings,
        must_stop: impl Fn() -> bool + Sync,
    ) -> Vec<State> {
        let replay = settings.method.replay.as_ref();
        let fuse = |run: &Run| {
            if must_stop() {
                return Err(State::Open);
            }
            let fused = liveness.fuse(&run.definitions).ok_or(State::Impossible)?;
            let key = Key::of(&fused.fusion);
            let recorded = replay.map(|replay| replay.kernel(&key).ok_or(State::Impossible)).transpose()?;
            let room = run.allowance.room.filter(|_| key.has_reductions());
            Ok(((key, room), fused, recorded))
        };
        let fused: Vec<_> = runs.par_iter().map(fuse).collect();

        let mut seen = FxHashSet::default();
        let all = runs.iter().zip(&fused).filter_map(|(run, fused)| Some((run, fused.as_ref().ok()?)));
        let mut new = Vec::from_iter(all.filter(|(run, (key, ..))| self.serving(key, run).is_none()));
        new.sort_by(|a, b| b.0.allowance.us.total_cmp(&a.0.allowance.us));
        new.retain(|(_, (key, ..))| seen.insert(key));
        let is_short = liveness.program.definitions.len() <= SHORT_PROGRAM;
        let solved = new.into_par_iter().filter(|_| !must_stop()).map(|(run, (key, fused, recorded))| {
            let is_concrete = settings.method.strategy == Strategy::Concrete;
            let excerpt = is_concrete.then(|| Excerpt::new(liveness, &run.definitions, &fused.tensors));
            let allowance = Allowance { room: key.1, ..run.allowance };
            (key.clone(), allowance.us, Group::solve(fused, allowance, *recorded, excerpt, is_short, settings))
        });
        for (key, us, group) in solved.collect::<Vec<_>>() {
            self.by_key.insert(key, (self.all.len(), us));
            self.all.push(group);
        }
        let state = |(run, fused)| match fused {
            Ok((key, Fused { tensors, .. }, _)) => {
                self.serving(&key, run).map_or(State::Open, |group| State::Solved(group, tensors))
            }
            Err(state) => state,
        };
        runs.iter().zip(fused).map(state).collect()
    }

    fn serving(&self, key: &(Key, Option<u64>), run: &Run) -> Option<usize> {
        self.by_key.get(key).filter(|(_, us)| *us >= run.allowance.us).map(|(group, _)| *group)
    }
}
