//! Expands a fusion into families: each choice of structure gives one, with its sizes left as symbols.

mod bound;
mod feed;
mod limits;
mod matrix;
mod needs;
mod prologue;
mod scalar;
mod sizes;
mod split;

pub use feed::STAGES;
pub use limits::{Needs, SHARED_MEMORY};
pub use needs::halos;
pub use scalar::{runs_in_parts, short_run};
pub use split::partial_bytes;

use crate::Settings;
use crate::floor::Floor;
use needs::Folds;
use prologue::Prologue;
use rayon::prelude::*;
use sizes::{Sizes, greatest};
use std::sync::Arc;
use superopt_codegen::tile;
use superopt_ir::family::{Engine, Family, Mapping, Merge, OFF, Schedule, switch};
use superopt_ir::formula::Formula;
use superopt_ir::fusion::{Fusion, Piece, Store};
use superopt_ir::halo::Halo;
use superopt_ir::index::Axis;
use superopt_ir::target::{Arch, Target};
use superopt_ir::term::TermId;

/// A piece that moves less than this share of the first piece's bytes is spread by the fixed rule.
const MINOR_SHARE: u64 = 16;
/// A fusion of more terms is a table or a long concatenation. It gets only the fixed rule, as each family walks it often.
const MOST_TERMS: usize = 4000;

/// The choices that make a family.
#[derive(Clone, Copy, Debug)]
struct Structure {
    engine: Engine,
    /// Which of the candidates is the rows of the dots or, with `Fma`, the axis that gets the slow lanes.
    lead: usize,
    /// A warp's rows lie along the lead axis, and the warps along a second one.
    pairs_rows: bool,
    merge: Option<Merge>,
    rings: bool,
    /// Rings also fetch rows that data picks.
    picks_rows: bool,
    /// Each thread holds neighbouring windows, which share their loads.
    has_halos: bool,
    staged_stores: bool,
    /// It is of a fusion's joined form.
    is_joined: bool,
}

/// A piece's schedule, the threads that it takes, and its lead axis in words.
struct Sketch {
    schedule: Schedule<Formula>,
    threads: Formula,
    lead: String,
}

/// A family that has yet to be held against the hardware's limits.
struct Draft {
    label: String,
    sizes: Sizes,
    mapping: Mapping<Formula>,
    is_joined: bool,
}

/// A family, and what its instances need of a multiprocessor.
pub struct Expanded {
    pub family: Family,
    pub needs: Needs,
    pub floor: Floor,
    /// The family's bound is the greatest of these.
    pub bounds_ns: Vec<Formula>,
    pub is_joined: bool,
}

/// The first family spreads every piece by the fixed rule, which suits any fusion; a joined one does without. An engine
/// that cannot finish within `limit_us` gets no others, and is listed apart.
pub fn expand(
    fusion: &Arc<Fusion>,
    is_joined: bool,
    limit_us: f64,
    settings: &Settings,
) -> (Vec<Expanded>, Vec<Engine>) {
    let (floor, target) = (Floor::of_fusion(fusion), &settings.target);
    let mut too_slow = Engine::of(target.arch);
    too_slow.retain(|&engine| !floor.is_up_to_data && floor.least_us(Some(engine), target) > limit_us);
    let mut families = Vec::from_iter((!is_joined).then(|| plain(fusion).finish(fusion, floor, target)));
    for prologue in Prologue::ALL.into_iter().filter(|_| fusion.terms.len() <= MOST_TERMS) {
        let Some(fusion) = prologue.apply(fusion) else { continue };
        let structures = structures(target.arch).filter(|s| prologue == Prologue::None || s.engine != Engine::Fma);
        let accesses = fusion.accesses(&fusion.pieces[0].stores);
        let is_picked =
            accesses.iter().any(|own| own.read.is_some_and(|read| !fusion.terms[read].operands().is_empty()));
        let has_halos = accesses.iter().any(|own| !Halo::all_in(&own.offset).is_empty());
        let structures = structures.filter(|s| (is_picked || !s.picks_rows) && (has_halos || !s.has_halos));
        let drafts = Vec::from_iter(structures.filter(|s| !too_slow.contains(&s.engine)))
            .into_par_iter()
            .filter_map(|structure| draft(&fusion, prologue, Structure { is_joined, ..structure }, floor, settings));
        families.par_extend(drafts.map(|draft| draft.finish(&fusion, floor, target)));
    }
    (families, too_slow)
}

fn structures(arch: Arch) -> impl Iterator<Item = Structure> {
    let mut all = Vec::new();
    for engine in Engine::of(arch) {
        for merge in [None, Some(Merge::Everywhere), Some(Merge::Slices), Some(Merge::NextKernel)] {
            for (rings, staged_stores) in [(false, false), (true, false), (true, true)] {
                let leads = 0..if engine == Engine::Fma || !rings { 3 } else { 5 };
                all.extend(leads.map(|lead| Structure {
                    engine,
                    lead,
                    pairs_rows: false,
                    merge,
                    rings,
                    picks_rows: false,
                    has_halos: false,
                    staged_stores,
                    is_joined: false,
                }));
            }
        }
    }
    let may_pair = |s: &&Structure| s.engine != Engine::Fma && s.rings && s.merge.is_none();
    all.extend(Vec::from_iter(all.iter().filter(may_pair).map(|&s| Structure { pairs_rows: true, ..s })));
    let may_pick = |s: &&Structure| s.engine != Engine::Fma && s.rings && !s.pairs_rows;
    all.extend(Vec::from_iter(all.iter().filter(may_pick).map(|&s| Structure { picks_rows: true, ..s })));
    let may_share = |s: &&Structure| s.engine == Engine::Fma && !s.rings && s.merge.is_none();
    all.extend(Vec::from_iter(all.iter().filter(may_share).map(|&s| Structure { has_halos: true, ..s })));
    // A window's axes cannot be merged, so any of five may be the best for the rows.
    let is_direct = |s: &&Structure| s.engine != Engine::Fma && !s.rings && s.merge.is_none() && s.lead == 0;
    let direct = Vec::from_iter(all.iter().filter(is_direct).copied());
    all.extend(direct.iter().flat_map(|&s| (3..5).map(move |lead| Structure { lead, ..s })));
    all.into_iter().filter(move |s| {
        let is_everywhere = s.merge == Some(Merge::Everywhere);
        (arch.abilities().clusters || !is_everywhere)
            && (!s.engine.is_asynchronous() || s.rings)
            && (!s.staged_stores || (s.engine.is_asynchronous() && s.merge != Some(Merge::Slices)))
            && (!is_everywhere || (s.engine == Engine::Fma && !s.rings))
    })
}

fn plain(fusion: &Fusion) -> Draft {
    let mut sizes = Sizes::default();
    let mapping = Mapping {
        threads: sizes.symbol("threads", &[64, 128, 256]),
        resident: 1.into(),
        early: sizes.symbol("early", switch(true)),
        overlap: OFF.into(),
        persistent: OFF.into(),
        band: 1.into(),
        schedules: vec![None; fusion.pieces.len()],
    };
    Draft { label: "fma, spread by the fixed rule".to_owned(), sizes, mapping, is_joined: false }
}

fn draft(
    fusion: &Fusion,
    prologue: Prologue,
    structure: Structure,
    floor: Floor,
    settings: &Settings,
) -> Option<Draft> {
    let target = &settings.target;
    let sketch = |piece: &Piece, sizes: &mut Sizes| {
        let split = match structure.merge {
            Some(merge) => Some(split::split(fusion, piece, (merge, structure.is_joined), sizes, target)?),
            None => None,
        };
        let sketch = match structure.engine {
            Engine::Fma => scalar::sketch(fusion, piece, structure, split, sizes),
            _ if fusion.course(&piece.stores).is_some() => None,
            _ => matrix::sketch(fusion, piece, structure, split, sizes, settings),
        };
        let (sketch, looped) = (sketch?, looped_axes(fusion, piece, structure.is_joined));
        for axis in fusion.axes(&piece.stores).inner.into_iter().filter(|axis| !looped.contains(axis)) {
            sizes.require(
                "a held axis",
                axis.extent,
                sketch.schedule.tiling(axis).tile() * sketch.schedule.parts(axis),
            );
        }
        (!structure.rings || rings_can_serve(fusion, piece, &sketch.schedule, &looped)).then_some(sketch)
    };
    let bytes = |piece: &Piece| fusion.accesses(&piece.stores).iter().map(|a| fusion.bytes(a)).max().unwrap_or(0);
    let is_matrix = structure.engine != Engine::Fma;
    // Warps that merge their partial results overwrite the rings.
    let merges_warps = structure
        .merge
        .is_some_and(|merge| merge == Merge::Slices || (is_matrix && !structure.engine.is_asynchronous()));
    let may_persist = is_matrix && structure.rings && !merges_warps && fusion.pieces.len() == 1;
    let mut sizes = Sizes::default();
    let persistent = sizes.symbol("persistent", switch(may_persist));
    let first = sketch(&fusion.pieces[0], &mut sizes)?;
    let mut schedules = vec![Some(first.schedule)];
    for piece in &fusion.pieces[1..] {
        let mut extended = sizes.clone();
        let is_major = bytes(piece) * MINOR_SHARE >= bytes(&fusion.pieces[0]);
        let own = is_major.then(|| sketch(piece, &mut extended)).flatten().filter(|own| own.threads == first.threads);
        if own.is_some() {
            sizes = extended;
        }
        schedules.push(own.map(|own| own.schedule));
    }
    let dots: Vec<_> = schedules.iter().flatten().flat_map(|schedule| &schedule.dots).collect();
    let is_chained = dots.iter().any(|dot| dots.iter().any(|first| first.columns == dot.contracted));
    // The order of the tiles matters only if the operands are reused, and L2 cannot hold them all.
    let is_banded = is_matrix
        && floor.bytes > 0.5 * target.l2_bytes as f64
        && 8.0 * floor.products_us(target) > floor.memory_us(target);
    let mapping = Mapping {
        threads: first.threads,
        resident: sizes.symbol("resident", if is_matrix { &[1, 2, 3, 4] } else { &[1, 2, 3, 4, 6, 8, 12, 16] }),
        early: sizes.symbol("early", switch(true)),
        overlap: sizes.symbol("overlap", switch(is_chained && structure.engine.is_asynchronous())),
        persistent,
        band: sizes.symbol("band", if is_banded { &[1, 4, 16, 64] } else { &[1] }),
        schedules,
    };
    Some(Draft { label: structure.label(&first.lead, prologue), sizes, mapping, is_joined: structure.is_joined })
}

/// One ring cannot serve both a loop and another inside it along the same axis, which takes a second axis between them.
fn rings_can_serve(fusion: &Fusion, piece: &Piece, schedule: &Schedule<Formula>, looped: &[Axis]) -> bool {
    looped.len() < 2 || !tile::open(fusion, piece, schedule, looped).main().nests_in_itself()
}

/// The inner axes that may take several steps. A joined form holds whole those that some reduction keeps: a loop along
/// one would repeat the loops that it was joined to share.
fn looped_axes(fusion: &Fusion, piece: &Piece, is_joined: bool) -> Vec<Axis> {
    let mut inner = fusion.axes(&piece.stores).inner;
    if is_joined {
        let last = last_reductions(fusion, &piece.stores);
        let longest = last.iter().filter_map(|&term| fusion.terms[term].binder()).max_by_key(|axis| axis.extent);
        let is_kept = |axis: &Axis| {
            last.iter().any(|&term| fusion.terms[term].binder() == longest && fusion.terms.free(term).contains(axis))
        };
        inner.retain(|axis| !is_kept(axis));
    }
    inner
}

/// Those that are inside no other.
fn last_reductions(fusion: &Fusion, stores: &[Store]) -> Vec<TermId> {
    let mut all = fusion.needed(stores);
    all.retain(|&term| fusion.terms[term].binder().is_some());
    let nested = fusion.terms.reachable(all.iter().flat_map(|&term| fusion.terms[term].operands()));
    all.retain(|term| !nested.contains(term));
    all
}

impl Draft {
    fn finish(self, fusion: &Arc<Fusion>, floor: Floor, target: &Target) -> Expanded {
        let Draft { label, mut sizes, mapping, is_joined } = self;
        let minor = Schedule::scalar(Vec::new());
        let program = |(piece, schedule): (&Piece, &Option<_>)| {
            tile::open(fusion, piece, schedule.as_ref().unwrap_or(&minor), &looped_axes(fusion, piece, is_joined))
        };
        let programs: Vec<_> = fusion.pieces.iter().zip(&mapping.schedules).map(program).collect();
        let pieces: Vec<Folds> = programs.iter().map(|program| Folds::new(fusion, program)).collect();
        let needs = limits::constrain(&pieces, &mapping, is_joined, &mut sizes, target);
        let bounds_ns = bound::bounds_ns(&pieces, &mapping, floor, target);
        let bound_ns = greatest(bounds_ns.iter().cloned());
        let Sizes { symbols, constraints } = sizes;
        let family = Family { label, fusion: fusion.clone(), symbols, constraints, bound_ns, mapping };
        Expanded { family, needs, floor, bounds_ns, is_joined }
    }
}

impl Structure {
    fn label(self, lead: &str, prologue: Prologue) -> String {
        let merge = self.merge.map(|merge| match merge {
            Merge::Everywhere => "rows held by a cluster",
            Merge::Slices => "split on chip",
            Merge::NextKernel => "split with a second kernel",
        });
        let feed = [(self.picks_rows, "ring of picked rows"), (self.rings, "ring"), (self.has_halos, "halos")];
        let feed = feed.into_iter().find_map(|(applies, words)| applies.then_some(words));
        let options = [
            feed,
            merge,
            prologue.label(),
            self.staged_stores.then_some("TMA stores"),
            self.is_joined.then_some("joined"),
        ];
        [self.engine.name(), lead].into_iter().chain(options.into_iter().flatten()).collect::<Vec<_>>().join(", ")
    }
}
