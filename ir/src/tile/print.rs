//! Tile programs as text for people.

use super::{Pass, Phase, Program, Role, Side, Sink, Source, Statement, Total};
use crate::family::{Engine, Merge, Tiling};
use crate::fusion::Fusion;
use crate::index::Axis;
use crate::print::{LONGEST, Texts, name};
use crate::scalar::Monoid;
use crate::term::{Term, TermId};
use rustc_hash::{FxHashMap, FxHashSet};

/// A line of text for each statement of a phase.
pub struct Captions {
    engine: Engine,
    texts: Texts,
    /// For each term that has a name, what that stands for.
    meanings: FxHashMap<TermId, String>,
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl Captions {
    pub fn new(fusion: &Fusion, phase: &Phase, engine: Engine) -> Self {
        let terms = &fusion.terms;
        let mut kept: FxHashSet<TermId> = (phase.tiles())
            .filter(|(_, statement)| !matches!(statement, Statement::Compute { is_kept: false, .. }))
            .map(|(tile, _)| tile.term)
            .collect();
        let taken = phase
            .statements()
            .filter_map(|own| if let Statement::Take { tile, .. } = own { Some(tile.term) } else { None });
        kept.extend(taken);
        let roots = phase.stores.iter().map(|store| store.value).chain(phase.tiles().map(|(tile, _)| tile.term));
        let (mut texts, mut meanings, mut counts) = (Texts::default(), FxHashMap::default(), FxHashMap::default());
        for term in terms.reachable(roots) {
            let text = texts.add(term, terms, &fusion.tensors);
            let stem = match &terms[term] {
                Term::Read(tensor, ..) => name(&fusion.tensor(*tensor).name),
                _ if phase.passes.iter().flat_map(Pass::dots).any(|dot| dot.term == term) => "dot".to_owned(),
                Term::Reduce(monoid, ..) => monoid.to_string(),
                Term::Scan(scan) => scan.combine.to_string(),
                Term::Map(..) if kept.contains(&term) || text.len() > LONGEST => "t".to_owned(),
                _ => continue,
            };
            let count: &mut usize = counts.entry(stem.clone()).or_default();
            *count += 1;
            texts.rename(term, if *count > 1 { format!("{stem}'{count}") } else { stem });
            meanings.insert(term, text);
        }
        Captions { engine, texts, meanings }
    }

    fn text(&self, term: TermId) -> String {
        self.texts.operand(term, 0)
    }

    fn totals(&self, pass: &Pass, wanted: impl Fn(&Total) -> bool) -> String {
        listed(pass.totals.iter().filter(|own| wanted(own)).map(|own| self.text(own.reduction.term)))
    }

    /// Nothing for a statement that reads best as part of its user.
    pub fn of(&self, fusion: &Fusion, phase: &Phase, statement: &Statement) -> Option<String> {
        let terms = &fusion.terms;
        Some(match *statement {
            Statement::Load { tile, from } => {
                let (own, read) = (self.text(tile.term), self.meanings.get(&tile.term)?);
                match from {
                    Source::Global => format!("{own} = load {read}"),
                    Source::Shared => format!("{own} = load shared {read}"),
                    Source::Ring(ring) => format!("{own} = load ring {ring} {read}"),
                    Source::Partials => format!("{own} = merge of its partial results"),
                }
            }
            Statement::Take { tile, ring } => {
                format!("{} = take ring {ring} {}", self.text(tile.term), self.meanings.get(&tile.term)?)
            }
            Statement::Compute { tile, .. } | Statement::Scan { tile } => {
                format!("{} = {}", self.text(tile.term), self.meanings.get(&tile.term)?)
            }
            Statement::StartScan { term } => format!("start {}", self.text(term)),
            Statement::Start { pass } => {
                listed(phase.passes[pass].totals.iter().map(|Total { reduction: own, .. }| {
                    let identity = own.monoid.identity(terms.kind(own.term));
                    format!("{}[{}] = {identity}", self.text(own.term), listed(terms.free(own.term)))
                }))
            }
            Statement::Loop { axis, pass, .. } => {
                let pass = pass.map(|pass| &phase.passes[pass]);
                let masks = pass.iter().flat_map(|pass| &pass.masks).map(|mask| self.texts.index(mask));
                let limits = pass.iter().flat_map(|pass| &pass.limits).map(|limit| {
                    let sign = if limit.sign > 0 { '+' } else { '-' };
                    format!("{} {sign} {}", self.texts.index(&limit.index), self.text(limit.data))
                });
                let conditions: String = masks.chain(limits).map(|index| format!(", where {index} >= 0")).collect();
                let direction = if phase.backwards == Some(axis) { ", backwards" } else { "" };
                format!("for {axis} < {}{direction}{conditions}", axis.extent)
            }
            Statement::Fold { pass, total } => {
                let own = &phase.passes[pass].totals[total];
                let (total, body) = (self.text(own.reduction.term), self.text(own.reduction.body));
                let sums = phase.passes[pass].streams_with(own).filter(|sum| sum.dot.is_none());
                let rescaled: String = sums.map(|sum| format!("; rescale {}", self.text(sum.reduction.term))).collect();
                match own.reduction.monoid {
                    Monoid::Sum => format!("{total} += {body}"),
                    monoid => format!("{total} = {monoid}({total}, {body}){rescaled}"),
                }
            }
            Statement::Rescale { pass } => {
                format!(
                    "rescale {}",
                    self.totals(&phase.passes[pass], |own| own.dot.is_some() && own.reduction.stream.is_some())
                )
            }
            Statement::Pack { pass, total, side } => {
                let dot = phase.dot(pass, total);
                let (word, term) = if side == Side::Left { ("left", dot.left) } else { ("right", dot.right) };
                format!("pack {word} {} as {}", self.text(term), dot.dtype)
            }
            Statement::Multiply { pass, ref totals } => listed(totals.iter().map(|&total| {
                let dot = phase.dot(pass, total);
                let ([sum, left, right], groups) =
                    ([dot.term, dot.left, dot.right].map(|own| self.text(own)), dot.groups(terms));
                let [rows, columns, contracted] = [groups.rows, groups.columns, groups.contracted].map(listed);
                format!("{sum} += {}[{rows} | {columns} | {contracted}]({left}, {right})", self.engine.name())
            })),
            Statement::Finish { pass } => format!("finish {}", self.totals(&phase.passes[pass], |_| true)),
            Statement::Barrier => "barrier".to_owned(),
            Statement::Release => "release".to_owned(),
            Statement::Store { store, to } => {
                let store = &phase.stores[store];
                let place = format!("{}[{}]", name(&fusion.tensor(store.tensor).name), self.texts.index(&store.offset));
                match to {
                    Sink::Global => format!("store {place} = {}", self.text(store.value)),
                    Sink::Staged => format!("store by TMA {place} = {}", self.text(store.value)),
                    Sink::Shared => format!("store shared {place} = {}", self.text(store.value)),
                    Sink::Partials => format!("store partial {}", self.text(store.value)),
                }
            }
        })
    }

    fn write(&self, (fusion, phase): (&Fusion, &Phase), body: &[Statement], depth: usize, lines: &mut Vec<String>) {
        for statement in body {
            lines.extend(self.of(fusion, phase, statement).map(|caption| "  ".repeat(depth) + &caption));
            if let Statement::Loop { body, .. } = statement {
                self.write((fusion, phase), body, depth + 1, lines);
            }
        }
    }
}

impl Role {
    pub fn title(self) -> &'static str {
        match self {
            Self::Bound => "ends of loops",
            Self::Prologue => "prologue",
            Self::Main => "main",
            Self::MergeWarps => "merge the warps' partial results",
            Self::MergeCluster => "merge the cluster's partial results",
            Self::Epilogue => "epilogue",
        }
    }
}

impl Program<u64> {
    /// The tile of each axis, the rings, and then the phases.
    pub fn lines(&self, fusion: &Fusion) -> Vec<String> {
        let schedule = &self.schedule;
        let place = |axis: Axis| self.grid.iter().position(|&own| own == axis).unwrap_or(usize::MAX);
        let mut tilings = Vec::from_iter(&schedule.tilings);
        tilings.sort_by_key(|tiling| place(tiling.axis));
        let tiled = |tiling: &Tiling<u64>| {
            let Tiling { axis, vector, lanes, repeats, warps } = tiling;
            let kind = if self.grid.contains(axis) { "grid" } else { "axis" };
            let digits = format!("{} warps x {repeats} repeats x {} lanes x {vector}", warps.size, lanes.size);
            format!("{kind} {axis} < {} by {} ({digits})", axis.extent, tiling.tile())
        };
        let mut lines: Vec<String> = tilings.into_iter().map(tiled).collect();
        lines.extend(schedule.split.as_ref().map(|split| {
            let merge = match split.merge {
                Merge::Everywhere => "in every block of the cluster",
                Merge::Slices => "on chip",
                Merge::NextKernel => "by the next kernel",
            };
            format!("split {} over {} blocks, merged {merge}", split.axis, split.parts)
        }));
        for (number, ring) in schedule.rings.iter().enumerate() {
            let reads = ring.reads.iter().map(|&read| fusion.terms.show(read, &fusion.tensors));
            lines.push(format!("ring {number}: {} stages of {}", ring.stages, listed(reads)));
        }
        for phase in &self.phases {
            lines.push(format!("{}:", phase.role.title()));
            Captions::new(fusion, phase, schedule.engine).write((fusion, phase), &phase.body, 1, &mut lines);
        }
        lines
    }
}
