//! Turns a run of consecutive definitions into the mathematics of one kernel.

mod axes;
mod compared;
mod inline;
mod pieces;

use crate::floor::Floor;
use crate::group::Key;
use crate::order;
use compared::{compared_totals, is_inexact_total};
use inline::Inliner;
use std::ops::Range;
use superopt_ir::dtype::Kind;
use superopt_ir::fusion::{Fusion, Piece, Store};
use superopt_ir::masks;
use superopt_ir::program::Program;
use superopt_ir::scalar::Func;
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// Bounds on a kernel of several definitions, which keep the search and the generated code small.
const MOST_TERMS: usize = 1500;
const MOST_REDUCTIONS: usize = 8;
const MOST_INNER_AXES: usize = 3;
const MOST_PIECES: usize = 6;
/// A value is stored after all if computing it again would take more definitions.
const MOST_RECOMPUTED: usize = 8;

/// A program, and where each of its tensors is defined and last read.
///
/// A recomputed definition is never stored: it is part of each definition that reads it, and so are its reads.
pub struct Liveness<'a> {
    pub program: &'a Program,
    defined_at: Vec<Option<usize>>,
    last_read: Vec<usize>,
    pub is_recomputed: Vec<bool>,
    is_compared: Vec<bool>,
    /// For each definition, the positions of the recomputed ones that are part of it.
    includes: Vec<Vec<usize>>,
    /// For each definition, its terms as `order::parts` gives them.
    pub parts: Vec<Vec<TermId>>,
    /// For each definition, the tensors that it reads and how many elements of each.
    pub reads: Vec<Vec<(TensorId, f64)>>,
    pub products: Vec<Floor>,
    /// Whether each compares indices.
    pub masked: Vec<bool>,
}

/// How much the stores and reductions of a kernel share.
#[derive(Clone, Copy, PartialEq)]
enum Sharing {
    /// What leaves the blocks as many as they would be otherwise.
    Free,
    /// Also what makes a block hold more, or leave partial results.
    Most,
}

/// A fusion, and the program's tensor behind each of its own.
pub struct Fused {
    pub fusion: Fusion,
    /// The same with more sharing and less parallelism, if it has such a form.
    pub joined: Option<Fusion>,
    pub tensors: Vec<TensorId>,
}

impl<'a> Liveness<'a> {
    pub fn new(program: &'a Program) -> Self {
        Liveness::recomputing(program, vec![false; program.definitions.len()])
    }

    /// `is_recomputed` has a flag for each definition, which is not set for an output.
    pub fn recomputing(program: &'a Program, mut is_recomputed: Vec<bool>) -> Self {
        let (mut defined_at, mut last_read) = (vec![None; program.tensors.len()], vec![0; program.tensors.len()]);
        let (mut reads, mut includes) = (Vec::<Vec<_>>::new(), Vec::<Vec<usize>>::new());
        let direct_reads = |position: usize| crate::floor::reads(&program.terms, program.definitions[position].body);
        for (position, definition) in program.definitions.iter().enumerate() {
            defined_at[definition.tensor.0 as usize] = Some(position);
        }
        let bodies = || program.definitions.iter().map(|definition| definition.body);
        let parts = Vec::from_iter(bodies().map(|body| order::parts(&program.terms, body)));
        let is_compared = compared_totals(program, &parts, &defined_at);
        for position in 0..program.definitions.len() {
            let recomputed = |tensor: TensorId| defined_at[tensor.0 as usize].filter(|&at| is_recomputed[at]);
            let mut read = direct_reads(position);
            let operands = read.iter().filter_map(|&(tensor, _)| recomputed(tensor));
            let mut included = Vec::from_iter(operands.flat_map(|at| includes[at].iter().copied().chain([at])));
            included.sort_unstable();
            included.dedup();
            read.extend(included.iter().flat_map(|&at| direct_reads(at)));
            read.retain(|&(tensor, _)| recomputed(tensor).is_none());
            is_recomputed[position] &= included.len() < MOST_RECOMPUTED && !is_compared[position];
            if is_recomputed[position] {
                read.clear();
            }
            read.iter().for_each(|(tensor, _)| last_read[tensor.0 as usize] = position);
            reads.push(read);
            includes.push(included);
        }
        program.outputs.iter().for_each(|output| last_read[output.0 as usize] = usize::MAX);
        let products = bodies().map(|body| Floor::of_products(&program.terms, &program.tensors, [body])).collect();
        let masked = parts.iter().map(|own| own.iter().any(|&part| matches!(program.terms[part], Term::Test(_))));
        let masked = masked.collect();
        Liveness {
            program,
            defined_at,
            last_read,
            is_recomputed,
            is_compared,
            includes,
            parts,
            reads,
            products,
            masked,
        }
    }

    pub fn defined_at(&self, tensor: TensorId) -> Option<usize> {
        self.defined_at[tensor.0 as usize]
    }

    /// The position of the tensor's definition, if the kernel of `run` would compute it rather than read it.
    pub fn within(&self, run: &Range<usize>, tensor: TensorId) -> Option<usize> {
        self.defined_at(tensor).filter(|&position| run.contains(&position) || self.is_recomputed[position])
    }

    /// The positions of the definitions that the kernel of `run` computes, in order.
    pub fn members(&self, run: &Range<usize>) -> Vec<usize> {
        let own = run.clone().filter(|&position| !self.is_recomputed[position]);
        let mut members = Vec::from_iter(own.flat_map(|at| self.includes[at].iter().copied().chain([at])));
        members.sort_unstable();
        members.dedup();
        members
    }

    /// The position of the last definition that reads the tensor, unless it is an output.
    pub fn last_read(&self, tensor: TensorId) -> Option<usize> {
        Some(self.last_read[tensor.0 as usize]).filter(|&position| position != usize::MAX)
    }

    /// For each definition, whether it is no output, and has the same value in every call because inputs are frozen.
    pub fn fixed(&self) -> Vec<bool> {
        let Program { inputs, definitions, terms, .. } = self.program;
        let mut is_fixed = vec![false; self.program.tensors.len()];
        inputs.iter().for_each(|&input| is_fixed[input.0 as usize] = self.program.tensor(input).frozen);
        let has_frozen = is_fixed.contains(&true);
        for (own, parts) in definitions.iter().zip(&self.parts).filter(|_| has_frozen) {
            let varies = |&part: &TermId| matches!(terms[part], Term::Read(read, ..) if !is_fixed[read.0 as usize]);
            is_fixed[own.tensor.0 as usize] = self.last_read(own.tensor).is_some() && !parts.iter().any(varies);
        }
        definitions.iter().map(|own| is_fixed[own.tensor.0 as usize]).collect()
    }

    /// For each definition, how early a run that holds it may start, given `Settings::waits`.
    pub fn earliest_starts(&self, waits: &[(usize, usize)]) -> Vec<usize> {
        let mut ready = vec![0; self.program.tensors.len()];
        for &(input, output) in waits {
            let own = &mut ready[self.program.inputs[input].0 as usize];
            *own = self.defined_at[self.program.outputs[output].0 as usize].map_or(0, |at| at + 1).max(*own);
        }
        // A range of a larger value is there to be stored.
        for position in (0..self.parts.len()).filter(|&position| self.range_share(position).is_some()) {
            ready[self.program.definitions[position].tensor.0 as usize] = position + 1;
        }
        let latest = |reads: &Vec<(TensorId, f64)>| reads.iter().map(|(tensor, _)| ready[tensor.0 as usize]).max();
        self.reads.iter().map(|reads| latest(reads).unwrap_or(0)).collect()
    }

    /// If a definition only copies a part of a recomputed value for others to read, the share of that part.
    pub fn range_share(&self, position: usize) -> Option<f64> {
        let (program, own) = (self.program, &self.program.definitions[position]);
        let read @ &Term::Read(whole, ..) = &program.terms[own.body] else { return None };
        let share = program.tensor(own.tensor).elements() as f64 / program.tensor(whole).elements() as f64;
        let is_copy = read.operands().is_empty() && self.last_read(own.tensor).is_some();
        (is_copy && share < 1.0 && self.is_recomputed[self.defined_at(whole)?]).then_some(share)
    }

    /// The definitions of `run` whose tensors are needed after it.
    pub fn stored(&self, run: &Range<usize>) -> impl Iterator<Item = usize> {
        let end = run.end;
        run.clone().filter(move |&position| {
            let tensor = self.program.definitions[position].tensor;
            self.last_read[tensor.0 as usize] >= end && self.program.tensor(tensor).elements() > 0
        })
    }

    /// `None` if the run is too much for one kernel.
    pub fn fuse(&self, run: &Range<usize>) -> Option<Fused> {
        let (mut inliner, is_lone) = (Inliner::new(self, run.clone()), self.members(run).len() == 1);
        let stores = self.stored(run).map(|position| inliner.store(position)).collect::<Option<Vec<_>>>()?;
        let Fused { fusion, tensors, .. } = inliner.finish();
        if !is_lone && fusion.terms.is_bulky(&fusion.needed(&stores)) {
            return None;
        }
        if ranks_totals(&fusion, &stores) || searches_for_limit(&fusion, &stores) {
            return None;
        }
        let arranged = |sharing| self.arranged(run, fusion.clone(), stores.clone(), sharing);
        let apart = arranged(Sharing::Free)?;
        let may_join = stores.len() > 1 || pieces::products(&fusion, &stores) > 1;
        let joined = may_join.then(|| arranged(Sharing::Most)).flatten().filter(|own| Key::of(own) != Key::of(&apart));
        Some(Fused { fusion: apart, joined, tensors })
    }

    /// The fusion with its stores in pieces, and its axes chosen.
    fn arranged(&self, run: &Range<usize>, mut fusion: Fusion, stores: Vec<Store>, sharing: Sharing) -> Option<Fusion> {
        let (mut pieces, is_lone) = (pieces::partition(&mut fusion, stores, sharing), self.members(run).len() == 1);
        if pieces.len() > MOST_PIECES {
            return None;
        }
        for stores in &mut pieces {
            if !axes::choose(&mut fusion, stores, sharing) {
                return None;
            }
            let is_reduction = |&term: &TermId| fusion.terms[term].binder().is_some();
            let reductions = fusion.needed(stores).into_iter().filter(is_reduction).count();
            if !is_lone && (reductions > MOST_REDUCTIONS || fusion.axes(stores).inner.len() > MOST_INNER_AXES) {
                return None;
            }
        }
        if self.repeats_compared(run, &fusion, &pieces) {
            return None;
        }
        fusion.pieces = pieces.into_iter().map(|stores| Piece { prologue: Vec::new(), stores }).collect();
        Some(compacted(fusion))
    }

    /// Whether the run has a total that must be computed in one place, and its pieces compute some total in several.
    fn repeats_compared(&self, run: &Range<usize>, fusion: &Fusion, pieces: &[Vec<Store>]) -> bool {
        let (members, Program { terms, definitions, .. }) = (self.members(run), self.program);
        let defined = members.iter().filter(|&&at| is_inexact_total(terms, definitions[at].body));
        let computed = pieces.iter().flat_map(|stores| fusion.needed(stores));
        members.len() > 1
            && members.iter().any(|&at| self.is_compared[at])
            && computed.filter(|&term| is_inexact_total(&fusion.terms, term)).count() > defined.count()
    }
}

/// Whether it takes the bits of a total in several places. Each copy may be summed in another order, and a sort that
/// sees two values of one element gives no permutation.
fn ranks_totals(fusion: &Fusion, stores: &[Store]) -> bool {
    let terms = &fusion.terms;
    let is_real_total = |part: TermId| terms[part].binder().is_some() && terms.kind(part) == Kind::Real;
    let is_of_total = |&term: &TermId| {
        matches!(terms[term], Term::Map(Func::Bits(_), _)) && terms.reachable([term]).into_iter().any(is_real_total)
    };
    fusion.needed(stores).into_iter().filter(is_of_total).nth(1).is_some()
}

/// Whether it compares an index with a place that it has yet to find. A loop can only end at one that is stored.
fn searches_for_limit(fusion: &Fusion, stores: &[Store]) -> bool {
    let terms = &fusion.terms;
    fusion.needed(stores).into_iter().any(|term| {
        matches!(&terms[term], Term::Map(Func::Le, args) if args.iter().any(|&own| matches!(terms[own], Term::Index(_))))
            && terms.reachable([term]).into_iter().any(|part| masks::search(terms, part).is_some())
    })
}

/// Drops the terms that no store needs, so that equal runs give equal fusions.
fn compacted(mut fusion: Fusion) -> Fusion {
    let stores: Vec<Store> = fusion.pieces.iter().flat_map(|piece| piece.stores.clone()).collect();
    let (mut terms, mut moved) = (Terms::default(), rustc_hash::FxHashMap::default());
    for term in fusion.needed(&stores) {
        let copy = terms.intern(fusion.terms[term].rebuilt(|operand| moved[&operand], |_| None));
        moved.insert(term, copy);
    }
    fusion.pieces.iter_mut().flat_map(|piece| &mut piece.stores).for_each(|store| store.value = moved[&store.value]);
    Fusion { terms, ..fusion }
}
