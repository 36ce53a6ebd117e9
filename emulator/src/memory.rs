//! Bytes that remember whether they were written, and the accesses that a new one could race with.

use super::clock::{Agent, Events, LanePasts};
use super::fault::{FaultKind, Step, clash, trap};
use std::borrow::Cow;
use std::ops::Range;
use superopt_ir::memory::{allocate, require};

/// The widest access. Being aligned, every access lies within one chunk.
pub(super) const CHUNK: usize = 16;

/// The `lanes` of an access that a warp makes as one, such as `ldmatrix`. Whatever follows any lane follows it.
pub(super) const AS_ONE: u32 = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    Read,
    Write,
    /// A write by TMA, which needs no fence to be seen by TMA or `wgmma`.
    AsyncWrite,
    /// The bytes are an mbarrier from now on.
    Barrier,
}

/// Who ran which operation.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub cluster: u32,
    /// The thread's number in its cluster.
    pub thread: u32,
    pub op: u32,
}

/// A past access to some bytes of a chunk. It is over for whoever has `events` in their past.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub origin: Origin,
    pub events: Events,
    pub effect: Effect,
    is_async: bool,
    bytes: u16,
}

/// Threads about to access memory.
#[derive(Clone, Copy)]
pub(super) struct Accessor<'w> {
    pub origin: Origin,
    /// The warp, its lanes that issue the access, and their past.
    pub agent: Agent,
    pub lanes: u32,
    pub pasts: &'w LanePasts,
    /// The events that end the access.
    pub events: Events,
    /// Whether TMA or `wgmma` makes it.
    pub is_async: bool,
}

impl Accessor<'_> {
    /// The access ends with `events`, not when the statement does.
    pub fn until(self, events: Events) -> Self {
        Accessor { events, ..self }
    }

    pub fn by_async_unit(self, events: Events) -> Self {
        Accessor { events, is_async: true, ..self }
    }

    pub fn access(&self, effect: Effect) -> Access {
        Access { origin: self.origin, events: self.events, effect, is_async: self.is_async, bytes: 0 }
    }

    pub fn follows(&self, earlier: &Access) -> bool {
        let Events { agent, time, lanes } = earlier.events;
        let in_program_order = agent == self.agent && (lanes == AS_ONE || self.lanes.is_power_of_two());
        let own = if in_program_order { self.lanes } else { 0 };
        earlier.origin.cluster == self.origin.cluster
            && self.pasts.of(self.lanes).all(|past| earlier.is_within(own | past.seen.lanes(agent, time)))
    }

    fn follows_fence_of(&self, earlier: &Access) -> bool {
        let Events { agent, time, .. } = earlier.events;
        self.pasts.of(self.lanes).all(|past| earlier.is_within(past.fenced.lanes(agent, time)))
    }
}

impl Access {
    /// Whether knowing these lanes of its agent is knowing the access.
    pub fn is_within(&self, lanes: u32) -> bool {
        lanes != 0 && self.events.lanes & !lanes == 0
    }
}

pub(super) struct Memory<'a> {
    name: String,
    is_global: bool,
    bytes: Cow<'a, [u8]>,
    /// A bit for each byte, by chunk. Empty for an input.
    written: Vec<u16>,
    /// By chunk. Empty while nothing can write.
    history: Vec<Vec<Access>>,
}

impl<'a> Memory<'a> {
    pub fn holding(bytes: &'a [u8]) -> Self {
        Memory { name: String::new(), is_global: true, bytes: bytes.into(), written: Vec::new(), history: Vec::new() }
    }

    pub fn writable(bytes: &'a [u8]) -> Self {
        Memory { written: vec![u16::MAX; bytes.len().div_ceil(CHUNK)], ..Memory::holding(bytes) }
    }

    fn unwritten(bytes: Vec<u8>) -> Self {
        Memory { written: vec![0; bytes.len().div_ceil(CHUNK)], bytes: bytes.into(), ..Memory::holding(&[]) }
    }

    pub fn global(len: u64) -> Result<Self, String> {
        let with_history = (len / CHUNK as u64).saturating_mul((CHUNK + size_of::<(Vec<Access>, Access)>()) as u64);
        let bytes = require(with_history).and_then(|()| allocate(len));
        bytes
            .map(Memory::unwritten)
            .map_err(|cause| format!("a buffer of {len} bytes is too large to emulate: {cause}"))
    }

    pub fn shared(len: u32) -> Self {
        let mut memory = Memory::unwritten(vec![0; len as usize]);
        memory.history.resize(memory.written.len(), Vec::new());
        Memory { name: "shared memory".into(), is_global: false, ..memory }
    }

    /// Everything that earlier launches did is in the past of this one.
    pub fn start_launch(&mut self, name: &str, may_write: bool) {
        self.name = format!("`{name}`");
        self.history = vec![Vec::new(); if may_write { self.written.len() } else { 0 }];
    }

    /// The bytes, or the offset of the first that is unwritten.
    pub fn into_bytes(self) -> Result<Vec<u8>, usize> {
        let gap = self.written.iter().position(|bits| *bits != u16::MAX);
        match gap.map(|chunk| chunk * CHUNK + self.written[chunk].trailing_ones() as usize) {
            Some(offset) if offset < self.bytes.len() => Err(offset),
            _ => Ok(self.bytes.into_owned()),
        }
    }

    /// Whether the order of accesses matters.
    pub fn is_tracked(&self) -> bool {
        !self.history.is_empty()
    }

    #[inline(always)]
    pub fn locate(&self, offset: i64, len: usize, alignment: usize, lanes: u32) -> Step<Range<usize>> {
        let start = offset as usize;
        if offset < 0 || start + len > self.bytes.len() || start & (alignment - 1) != 0 {
            return self.misplaced(offset, len, alignment, lanes);
        }
        Ok(start..start + len)
    }

    #[cold]
    fn misplaced<T>(&self, offset: i64, len: usize, alignment: usize, lanes: u32) -> Step<T> {
        let (name, size) = (&self.name, self.bytes.len());
        if offset < 0 || offset as usize + len > size {
            trap(FaultKind::OutOfBounds, lanes, format!("{len} bytes at {offset} are outside the {size} of {name}"))
        } else {
            trap(FaultKind::Misaligned, lanes, format!("offset {offset} of {name} is not a multiple of {alignment}"))
        }
    }

    /// At most a chunk. `who` is only asked for if the order matters.
    #[inline(always)]
    pub fn read<'w>(&mut self, offset: i64, len: usize, lanes: u32, who: impl FnOnce() -> Accessor<'w>) -> Step<&[u8]> {
        let range = self.locate(offset, len, len.next_power_of_two(), lanes)?;
        if self.is_tracked() {
            self.record_read(&range, &who())?;
        }
        if self.written.get(range.start / CHUNK).is_some_and(|written| byte_bits(&range) & !written != 0) {
            return self.unwritten_read(&range, lanes);
        }
        Ok(&self.bytes[range])
    }

    #[cold]
    fn unwritten_read<T>(&self, range: &Range<usize>, lanes: u32) -> Step<T> {
        let cause = format!("bytes {range:?} of {} are read, but nothing has written them all yet", self.name);
        trap(FaultKind::Unwritten, lanes, cause)
    }

    /// At most a chunk.
    pub fn write(&mut self, offset: i64, data: &[u8], effect: Effect, who: &Accessor) -> Step {
        let range = self.locate(offset, data.len(), data.len().next_power_of_two(), who.lanes)?;
        let (chunk, bytes) = (range.start / CHUNK, byte_bits(&range));
        for earlier in self.history[chunk].iter().filter(|earlier| earlier.bytes & bytes != 0) {
            self.check_order(&range, "written", who, earlier)?;
        }
        self.history[chunk].retain_mut(|earlier| {
            earlier.bytes &= !bytes;
            earlier.bytes != 0
        });
        self.history[chunk].push(Access { bytes, ..who.access(effect) });
        self.written[chunk] |= bytes;
        self.bytes.to_mut()[range].copy_from_slice(data);
        Ok(())
    }

    fn record_read(&mut self, range: &Range<usize>, who: &Accessor) -> Step {
        let (chunk, bytes) = (range.start / CHUNK, byte_bits(range));
        let new = Access { bytes, ..who.access(Effect::Read) };
        // An agent's earlier read of these bytes makes room for this one, which keeps the history short.
        let mut replaced = None;
        for (index, earlier) in self.history[chunk].iter().enumerate().filter(|(_, e)| e.bytes & bytes != 0) {
            let old = earlier.events;
            if earlier.effect != Effect::Read {
                self.check_order(range, "read", who, earlier)?;
            } else if (old.agent, earlier.bytes, earlier.origin.cluster)
                == (new.events.agent, bytes, new.origin.cluster)
            {
                if old.lanes == new.events.lanes || who.follows(earlier) {
                    replaced = Some((index, Events { time: old.time.max(new.events.time), ..new.events }));
                } else if old.time == new.events.time && old.lanes != AS_ONE && new.events.lanes != AS_ONE {
                    replaced = Some((index, Events { lanes: old.lanes | new.events.lanes, ..old }));
                }
            }
        }
        match replaced {
            Some((index, events)) => self.history[chunk][index] = Access { events, ..new },
            None => self.history[chunk].push(new),
        }
        Ok(())
    }

    #[inline]
    fn check_order(&self, range: &Range<usize>, verb: &str, who: &Accessor, earlier: &Access) -> Step {
        // Without a fence, TMA can overwrite shared memory while a thread's earlier load is still under way.
        let is_load = earlier.effect == Effect::Read && !earlier.is_async && !self.is_global;
        let needs_fence = who.is_async && (earlier.effect == Effect::Write || is_load);
        let (kind, problem) = if earlier.effect == Effect::Barrier {
            (FaultKind::Protocol, "but hold the mbarrier from")
        } else if !who.follows(earlier) {
            (FaultKind::Race, "in a race with")
        } else if needs_fence && (self.is_global || !who.follows_fence_of(earlier)) {
            (FaultKind::MissingFence, "asynchronously, with no proxy fence after")
        } else {
            return Ok(());
        };
        clash(kind, who.lanes, format!("bytes {range:?} of {} are {verb} {problem}", self.name), *earlier)
    }
}

fn byte_bits(range: &Range<usize>) -> u16 {
    (((1u32 << range.len()) - 1) << (range.start % CHUNK)) as u16
}
