//! Happens-before: vector clocks, what the lanes of a warp know, and barriers that pass knowledge on in phases.

use super::lanes::ALL;

/// An event of an agent: a warp, one of its queues, or a barrier. Each numbers its events from 1.
#[derive(Clone, Copy, Default)]
pub(super) struct Epoch {
    pub agent: usize,
    pub time: u32,
}

/// For each agent its latest event that is known, and the latest that a proxy fence is known to follow.
#[derive(Clone, Default)]
pub(super) struct Clock(Vec<[u32; 2]>);

impl Clock {
    pub fn follows(&self, epoch: Epoch) -> bool {
        self.0.get(epoch.agent).map_or(0, |times| times[0]) >= epoch.time
    }

    pub fn follows_fence_of(&self, epoch: Epoch) -> bool {
        self.0.get(epoch.agent).map_or(0, |times| times[1]) >= epoch.time
    }

    pub fn add(&mut self, epoch: Epoch, fenced: u32) {
        self.0.resize(self.0.len().max(epoch.agent + 1), [0; 2]);
        let times = &mut self.0[epoch.agent];
        *times = [times[0].max(epoch.time), times[1].max(fenced)];
    }

    pub fn join(&mut self, other: &Clock) {
        self.0.resize(self.0.len().max(other.0.len()), [0; 2]);
        self.0
            .as_flattened_mut()
            .iter_mut()
            .zip(other.0.as_flattened())
            .for_each(|(own, other)| *own = (*own).max(*other));
    }

    pub fn fence(&mut self) {
        self.0.iter_mut().for_each(|times| times[1] = times[0]);
    }
}

/// What all lanes of a warp know, and then what some sets of them know.
pub(super) struct Knowledge(Vec<(u32, Clock)>);

impl Knowledge {
    pub fn new() -> Self {
        Knowledge(vec![(ALL, Clock::default())])
    }

    /// What each of these lanes knows, or less.
    pub fn of(&self, lanes: u32) -> &Clock {
        let sets = self.0.iter().filter(|(set, _)| lanes & !set == 0);
        &sets.min_by_key(|(set, _)| set.count_ones()).expect("the first set has all lanes").1
    }

    pub fn learn(&mut self, lanes: u32, change: impl Fn(&mut Clock)) {
        if self.0.iter().all(|(set, _)| *set != lanes) {
            self.0.push((lanes, self.of(lanes).clone()));
        }
        self.0.iter_mut().filter(|(set, _)| set & !lanes == 0).for_each(|(_, clock)| change(clock));
    }

    /// Lets every lane know what any does.
    pub fn unite(&mut self) -> &mut Clock {
        while self.0.len() > 1 {
            let (_, some) = self.0.pop().expect("there are several");
            self.0[0].1.join(&some);
        }
        &mut self.0[0].1
    }
}

/// An mbarrier, a block's named barrier or a cluster's barrier.
pub(super) struct Phases {
    agent: usize,
    /// The arrivals that end a phase.
    pub arrivals: u32,
    pub missing: u32,
    /// Bytes expected in this phase, less those copied.
    pub bytes: i64,
    pub completed: u32,
    pub gathered: Clock,
    /// What waiting for the last completed phase teaches.
    pub released: Clock,
}

impl Phases {
    pub fn new(agent: usize, arrivals: u32) -> Self {
        let (gathered, released) = Default::default();
        Phases { agent, arrivals, missing: arrivals, bytes: 0, completed: 0, gathered, released }
    }

    /// The end of the phase with this number, counted from 1.
    pub fn end_of(&self, phase: u32) -> Epoch {
        Epoch { agent: self.agent, time: phase }
    }

    /// Whether something that comes after `past` counts towards the current phase however the warps are scheduled.
    pub fn is_current(&self, past: &Clock) -> bool {
        past.follows(self.end_of(self.completed))
    }

    pub fn count(&mut self, arrivals: u32, bytes: i64) -> Result<(), &'static str> {
        self.missing = self.missing.checked_sub(arrivals).ok_or("the barrier gets more arrivals than it expects")?;
        self.bytes += bytes;
        if self.missing > 0 || self.bytes > 0 {
            return Ok(());
        } else if self.bytes < 0 {
            return Err("the barrier gets more bytes than it expects");
        }
        (self.completed, self.missing) = (self.completed + 1, self.arrivals);
        self.released.join(&self.gathered);
        self.released.add(self.end_of(self.completed), 0);
        Ok(())
    }
}
