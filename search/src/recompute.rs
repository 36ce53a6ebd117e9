//! Chooses the values that a plan might compute in every kernel that reads them, instead of storing them.

use crate::fuse::Liveness;
use crate::order::MUCH_LARGER;
use crate::outline::Outline;
use rustc_hash::FxHashSet;
use superopt_ir::program::Definition;
use superopt_ir::term::TensorId;

/// A stored value is written and then read, so computing it again may read up to this many times its size.
const TRIPS: u64 = 2;
/// A cheap value of this size is tried even if it is not stored, since it ties its readers to one kernel.
const LARGE_BYTES: u64 = 1 << 25;

/// A plan that recomputes one huge value may store another in its place, or be held together by one that is shared.
pub const ROUNDS: [Worth; 3] = [Worth::Huge, Worth::HugeOrShared, Worth::HugeOrCheap];

/// Which values are worth recomputing.
#[derive(Clone, Copy, PartialEq)]
pub enum Worth {
    Huge,
    /// If some huge value is stored, also those that are not, and have several readers.
    HugeOrShared,
    HugeOrCheap,
}

/// What computing a definition again would take.
struct Price {
    bytes: u64,
    /// What would be read for it, if its `sources` were computed again too.
    read_bytes: u64,
    /// The positions of the operands that are larger than what they are computed from.
    sources: Vec<usize>,
    is_pointwise: bool,
    readers: usize,
}

impl Price {
    fn is_huge(&self) -> bool {
        self.read_bytes <= self.bytes / MUCH_LARGER
    }

    /// With one reader, a cut before it would do the same.
    fn is_cheap(&self) -> bool {
        self.is_pointwise && self.readers > 1 && self.read_bytes / TRIPS < self.bytes
    }

    fn saves_reads(&self) -> bool {
        self.is_huge() || (self.is_pointwise && self.read_bytes < self.bytes)
    }
}

/// For each definition, whether to recompute it: those that `plans` store and that are worth it, and those that are
/// larger than `workspace`. Where that limit has left no plan, all values count as stored.
pub fn choose(liveness: &Liveness, plans: &[&Outline], worth: Worth, workspace: Option<u64>) -> Vec<bool> {
    let (definitions, prices) = (&liveness.program.definitions, prices(liveness));
    let stored: FxHashSet<&TensorId> = plans.iter().flat_map(|own| &own.cuts).flat_map(|cut| &cut.tensors).collect();
    let is_stored_huge = |(price, own): (&Price, &Definition)| price.is_huge() && stored.contains(&own.tensor);
    let takes_shared = worth == Worth::HugeOrShared && prices.iter().zip(definitions).any(is_stored_huge);
    let mut chosen = vec![false; prices.len()];
    for (position, price) in prices.iter().enumerate().rev() {
        let tensor = definitions[position].tensor;
        let is_stored = stored.contains(&tensor) || (plans.is_empty() && workspace.is_some());
        let may_gain = is_stored && (price.is_huge() || (worth == Worth::HugeOrCheap && price.is_cheap()));
        let may_gain = may_gain || (takes_shared && price.is_huge() && price.readers > 1);
        let may_gain = may_gain || (worth == Worth::HugeOrCheap && price.is_cheap() && price.bytes >= LARGE_BYTES);
        let is_output = liveness.last_read(tensor).is_none();
        chosen[position] |= !is_output && (may_gain || workspace.is_some_and(|limit| price.bytes > limit));
        if chosen[position] {
            price.sources.iter().for_each(|&source| chosen[source] = true);
        }
    }
    chosen
}

fn prices(liveness: &Liveness) -> Vec<Price> {
    let (program, mut prices) = (liveness.program, Vec::<Price>::new());
    for (definition, reads) in program.definitions.iter().zip(&liveness.reads) {
        let (mut read_bytes, mut sources) = (0u64, Vec::new());
        for tensor in FxHashSet::from_iter(reads.iter().map(|&(tensor, _)| tensor)) {
            let position = liveness.defined_at(tensor);
            position.into_iter().for_each(|at| prices[at].readers += 1);
            let source = position.filter(|&at| liveness.last_read(tensor).is_some() && prices[at].saves_reads());
            let bytes = source.map_or(program.tensor(tensor).bytes(), |at| prices[at].read_bytes);
            read_bytes = read_bytes.saturating_add(bytes);
            sources.extend(source);
        }
        let is_pointwise = program.terms[definition.body].binder().is_none();
        prices.push(Price {
            bytes: program.tensor(definition.tensor).bytes(),
            read_bytes,
            sources,
            is_pointwise,
            readers: 0,
        });
    }
    prices
}
