//! Happens-before, as vector clocks that can tell the lanes of a warp apart.

use super::warp::ALL;

/// Something whose events are numbered from 1: a warp, one of its asynchronous queues, or a barrier's phases.
pub(super) type Agent = u16;

/// Its event 1 is the end of the previous kernel.
pub(super) const PREVIOUS_KERNEL: Agent = 0;
/// Its events are the phases of the cluster's barrier.
pub(super) const CLUSTER_BARRIER: Agent = 1;
pub(super) const FIRST_FREE_AGENT: Agent = 2;

/// The events of some lanes of an agent, up to a time.
#[derive(Clone, Copy)]
pub(super) struct Events {
    pub agent: Agent,
    pub time: u32,
    pub lanes: u32,
}

impl Events {
    pub fn whole(agent: Agent, time: u32) -> Self {
        Events { agent, time, lanes: ALL }
    }

    fn includes(self, other: Events) -> bool {
        self.agent == other.agent && self.time >= other.time && other.lanes & !self.lanes == 0
    }
}

/// A set of events.
#[derive(Clone, Default)]
pub(super) struct Clock {
    /// For each agent, the time up to which all of its lanes are included.
    whole: Vec<u32>,
    /// Later events of some lanes. There are few of these.
    partial: Vec<Events>,
}

impl Clock {
    pub fn time(&self, agent: Agent) -> u32 {
        self.whole.get(usize::from(agent)).copied().unwrap_or(0)
    }

    /// The lanes of `agent` whose events up to `time` are included.
    pub fn lanes(&self, agent: Agent, time: u32) -> u32 {
        if self.time(agent) >= time {
            return ALL;
        }
        self.partial.iter().filter(|known| known.agent == agent && known.time >= time).fold(0, |all, e| all | e.lanes)
    }

    pub fn add(&mut self, events: Events) {
        if self.time(events.agent) >= events.time || self.partial.iter().any(|known| known.includes(events)) {
            return;
        }
        self.partial.retain(|known| !events.includes(*known));
        if events.lanes == ALL {
            let index = usize::from(events.agent);
            self.whole.resize(self.whole.len().max(index + 1), 0);
            self.whole[index] = events.time;
        } else {
            self.partial.push(events);
        }
    }

    pub fn join(&mut self, other: &Clock) {
        self.whole.resize(self.whole.len().max(other.whole.len()), 0);
        self.whole.iter_mut().zip(&other.whole).for_each(|(time, other)| *time = (*time).max(*other));
        let whole = &self.whole;
        self.partial.retain(|known| whole.get(usize::from(known.agent)).is_none_or(|time| *time < known.time));
        other.partial.iter().for_each(|events| self.add(*events));
    }
}

/// What happens before some point.
#[derive(Clone, Default)]
pub(super) struct Past {
    pub seen: Clock,
    /// The part of `seen` that an `AsyncFence` has followed.
    pub fenced: Clock,
}

impl Past {
    pub fn join(&mut self, other: &Past) {
        self.seen.join(&other.seen);
        self.fenced.join(&other.fenced);
    }
}

/// The past of each lane of a warp, as groups of lanes that share one. A converged warp has one group.
pub(super) struct LanePasts(Vec<(u32, Past)>);

impl LanePasts {
    pub fn new() -> Self {
        LanePasts(vec![(ALL, Past::default())])
    }

    pub fn of(&self, lanes: u32) -> impl Iterator<Item = &Past> {
        self.0.iter().filter(move |(group, _)| group & lanes != 0).map(|(_, past)| past)
    }

    /// Whether all of `lanes` come after this event of `agent`.
    pub fn follow(&self, lanes: u32, agent: Agent, time: u32) -> bool {
        self.of(lanes).all(|past| past.seen.time(agent) >= time)
    }

    /// Changes the past of `lanes`, group by group.
    pub fn update(&mut self, lanes: u32, change: impl Fn(u32, &mut Past)) {
        for index in 0..self.0.len() {
            let (inside, outside) = (self.0[index].0 & lanes, self.0[index].0 & !lanes);
            if inside == 0 {
                continue;
            }
            if outside != 0 {
                self.0.push((outside, self.0[index].1.clone()));
                self.0[index].0 = inside;
            }
            change(inside, &mut self.0[index].1);
        }
    }

    /// Gives every lane the past of all.
    pub fn unite(&mut self) -> &mut Past {
        for (_, past) in self.0.split_off(1) {
            self.0[0].1.join(&past);
        }
        self.0[0].0 = ALL;
        &mut self.0[0].1
    }
}
