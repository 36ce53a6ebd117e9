//! The coordinates along a reduced axis that a total has taken in, in each thread.

use super::run::FIRST_SERVED;
use super::value::Table;
use super::{Checked, require};
use crate::flow::axes;
use rustc_hash::FxHashMap;
use superopt_ir::index::{Axis, Index};

/// All sums of `base`, one of `offsets`, one of the thread's own numbers and any multiple of `period`, less `early`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Places {
    /// The same in all of a block's threads.
    pub base: Index,
    /// In the axes that the total keeps, so the same for all that add to it.
    pub early: Index,
    /// Sorted, with any repeats.
    pub offsets: Vec<i64>,
    pub lanes: Lanes,
    pub period: i64,
}

/// Some numbers for each thread, with any repeats. A thread that has none never gets the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Lanes(usize);

pub(super) struct Threads {
    thread: Axis,
    sets: Table<Vec<i64>>,
    lanes: Table<Vec<usize>>,
    /// For each thread, the one that it gets a value from.
    routes: Table<Vec<Option<usize>>>,
    of_indices: FxHashMap<Index, Lanes>,
    moved: FxHashMap<(Lanes, usize, i64), Lanes>,
    joined: FxHashMap<[Lanes; 2], Lanes>,
    included: FxHashMap<[Lanes; 2], bool>,
    flips: FxHashMap<u32, usize>,
}

impl Threads {
    pub fn new(thread: Axis) -> Threads {
        let (sets, lanes, routes, of_indices, moved, joined, included, flips) = Default::default();
        Threads { thread, sets, lanes, routes, of_indices, moved, joined, included, flips }
    }

    /// The parts of an index that are the same in all threads, those that depend on nothing else, and the constant.
    pub fn split<'k>(&self, index: &Index) -> Checked<'k, (Index, Index, i64)> {
        let mut sides = [Index::from(0), Index::from(0)];
        for (atom, coefficient) in index.parts() {
            let part = Index::from(atom.clone()) * *coefficient;
            let own = axes(&part);
            let is_uniform = own.iter().all(|axis| *axis != self.thread && axis.name < FIRST_SERVED);
            require(is_uniform || own == [self.thread], "a coordinate mixes the thread with other things")?;
            sides[usize::from(!is_uniform)] = sides[usize::from(!is_uniform)].clone() + part;
        }
        let [uniform, own] = sides;
        Ok((uniform, own, index.constant()))
    }

    /// The values in each thread of an index that depends on nothing else.
    pub fn table(&self, index: &Index) -> Vec<i64> {
        (0..self.thread.extent as i64).map(|thread| index.evaluate(&mut |_| thread)).collect()
    }

    pub fn single<'k>(&mut self, position: &Index, early: &Index) -> Checked<'k, Places> {
        let (base, own, offset) = self.split(position)?;
        if !self.of_indices.contains_key(&own) {
            let sets = self.table(&own).into_iter().map(|number| self.sets.number(vec![number])).collect();
            self.of_indices.insert(own.clone(), Lanes(self.lanes.number(sets)));
        }
        Ok(Places { base, early: early.clone(), offsets: vec![offset], lanes: self.of_indices[&own], period: 0 })
    }

    pub fn route(&mut self, senders: Vec<Option<usize>>) -> usize {
        self.routes.number(senders)
    }

    /// The route of a shuffle.
    pub fn flip(&mut self, mask: u32) -> usize {
        let senders = (0..self.thread.extent as usize).map(|thread| Some(thread ^ mask as usize));
        *self.flips.entry(mask).or_insert_with(|| self.routes.number(senders.collect()))
    }

    pub fn senders(&self, route: usize) -> &[Option<usize>] {
        &self.routes[route]
    }

    /// The senders' numbers, plus a constant.
    pub fn moved(&mut self, lanes: Lanes, route: usize, plus: i64) -> Lanes {
        *self.moved.entry((lanes, route, plus)).or_insert_with(|| {
            let mut new = FxHashMap::default();
            let sets = self.routes[route].iter().map(|sender| {
                let set = sender.and_then(|sender| self.lanes[lanes.0].get(sender).copied());
                *new.entry(set).or_insert_with(|| {
                    let numbers = set.iter().flat_map(|&set| &self.sets[set]).map(|number| number + plus).collect();
                    self.sets.number(numbers)
                })
            });
            let sets = sets.collect();
            Lanes(self.lanes.number(sets))
        })
    }

    fn joined(&mut self, both: [Lanes; 2]) -> Lanes {
        *self.joined.entry(both).or_insert_with(|| {
            let mut new = FxHashMap::default();
            let sets = self.lanes[both[0].0].iter().zip(&self.lanes[both[1].0]).map(|(&a, &b)| {
                *new.entry([a, b]).or_insert_with(|| {
                    let own = [&self.sets[a][..], &self.sets[b]];
                    let mut numbers = if own.contains(&&[][..]) { Vec::new() } else { own.concat() };
                    numbers.sort_unstable();
                    self.sets.number(numbers)
                })
            });
            let sets = sets.collect();
            Lanes(self.lanes.number(sets))
        })
    }

    /// Whether each thread that has both has all of the second's numbers among the first's.
    pub fn includes(&mut self, both: [Lanes; 2]) -> bool {
        *self.included.entry(both).or_insert_with(|| {
            let mut pairs = Vec::from_iter(self.lanes[both[0].0].iter().zip(&self.lanes[both[1].0]));
            pairs.sort_unstable();
            pairs.dedup();
            pairs.into_iter().all(|(&a, &b)| self.sets[a].is_empty() || is_among(&self.sets[b], &self.sets[a]))
        })
    }

    /// Two totals differ either in their registers or in their threads.
    pub fn union<'k>(&mut self, mut a: Places, b: &Places) -> Checked<'k, Places> {
        let are_alike = (&a.base, &a.early, a.period) == (&b.base, &b.early, b.period);
        require(are_alike && (a.lanes == b.lanes || a.offsets == b.offsets), "totals of unlike parts are merged")?;
        if a.lanes == b.lanes {
            a.offsets.extend(&b.offsets);
            a.offsets.sort();
        } else {
            a.lanes = self.joined([a.lanes, b.lanes]);
        }
        Ok(a)
    }

    pub fn has_all(&mut self, all: &Places, some: &Places) -> bool {
        (&all.base, &all.early, all.period) == (&some.base, &some.early, some.period)
            && is_among(&some.offsets, &all.offsets)
            && self.includes([all.lanes, some.lanes])
    }

    /// The distinct lists of an offset plus a thread's number, and which of them each thread has.
    pub fn spelled_out(&self, places: &Places) -> (Vec<Vec<i64>>, Vec<Option<usize>>) {
        let (mut lists, mut numbers) = (Vec::new(), FxHashMap::default());
        let of_thread = self.lanes[places.lanes.0].iter().map(|&set| {
            let own = Some(&self.sets[set]).filter(|own| !own.is_empty())?;
            Some(*numbers.entry(set).or_insert_with(|| {
                let mut all = Vec::from_iter(own.iter().flat_map(|at| places.offsets.iter().map(move |own| own + at)));
                all.sort_unstable();
                lists.push(all);
                lists.len() - 1
            }))
        });
        let of_thread = of_thread.collect();
        (lists, of_thread)
    }

    /// The least and the greatest of an offset plus a thread's number.
    pub fn span(&self, places: &Places) -> Option<(i64, i64)> {
        let sets = || self.lanes[places.lanes.0].iter().map(|&set| &self.sets[set]);
        let (low, high) = (sets().filter_map(|own| own.first()).min()?, sets().filter_map(|own| own.last()).max()?);
        Some((low + places.offsets.first()?, high + places.offsets.last()?))
    }
}

fn is_among(some: &[i64], sorted: &[i64]) -> bool {
    some.iter().all(|number| sorted.binary_search(number).is_ok())
}

/// Whether sorted numbers, as those of `places`, give every coordinate of the axis: once, unless `may_repeat`.
pub(super) fn is_whole(numbers: &[i64], places: &Places, axis: Axis, may_repeat: bool) -> bool {
    let (Some(&low), Some(&high), (least, most)) = (numbers.first(), numbers.last(), places.early.range()) else {
        return false;
    };
    let has_no_gap = numbers.windows(2).all(|pair| pair[1] - pair[0] == 1 || (may_repeat && pair[1] == pair[0]));
    has_no_gap
        && match places.period {
            0 => low - least <= 0 && high - most >= axis.extent as i64 - 1,
            period => high - low + 1 == period.abs(),
        }
}
