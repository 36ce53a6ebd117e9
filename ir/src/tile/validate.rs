//! Checks the invariants of a phase that emission and the cost model rely on:
//!
//! - A tile is made before it is used, in the same body or one around it, and in the view of its use.
//! - A statement lies inside a loop along each of its axes that is looped.
//! - A pass is started, has every total added to in each step, and is finished in the body that started it.
//! - A dot's operands are packed or taken before it is multiplied.
//! - A scan is started just outside the loop along its axis, which goes in its direction and skips no step.
//! - Each store happens once.

use super::{Phase, Side, Source, Statement, Tile, View};
use crate::fusion::Fusion;
use crate::index::Axis;
use crate::term::{Term, TermId};
use rustc_hash::FxHashSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Fact {
    Made(Tile),
    /// A matrix instruction can read it.
    Ready(Tile),
    Started(usize),
    Added(usize, usize),
    Scanning(TermId),
    /// The loop may leave steps out.
    Narrowed,
}

struct Validator<'a> {
    fusion: &'a Fusion,
    phase: &'a Phase,
    /// For each open body, its loop's axis and what it has established.
    bodies: Vec<(Option<Axis>, FxHashSet<Fact>)>,
    stored: Vec<usize>,
}

type Checked = Result<(), String>;

impl Phase {
    /// The error names the first statement that breaks an invariant.
    pub fn validate(&self, fusion: &Fusion) -> Checked {
        let mut validator = Validator { fusion, phase: self, bodies: vec![Default::default()], stored: Vec::new() };
        validator.body(&self.body)?;
        validator.stored.sort_unstable();
        require(validator.stored.iter().copied().eq(0..self.stores.len()), || "a store is missing or repeated".into())
    }
}

fn require(holds: bool, cause: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(cause()) }
}

impl Validator<'_> {
    fn body(&mut self, body: &[Statement]) -> Checked {
        body.iter().try_for_each(|statement| match statement {
            Statement::Loop { .. } => self.statement(statement),
            _ => self.statement(statement).map_err(|cause| format!("{statement:?}: {cause}")),
        })
    }

    fn need(&self, fact: Fact) -> Checked {
        require(self.bodies.iter().any(|(_, facts)| facts.contains(&fact)), || format!("it comes before {fact:?}"))
    }

    fn need_made(&self, term: TermId, view: View) -> Checked {
        self.need(Fact::Made(Tile::new(&self.fusion.terms, term, view)))
    }

    fn learn(&mut self, fact: Fact) {
        self.bodies.last_mut().expect("the phase's own body stays open").1.insert(fact);
    }

    fn need_loops(&self, axes: &[Axis]) -> Checked {
        let is_open = |axis: &Axis| self.bodies.iter().any(|(along, _)| *along == Some(*axis));
        let missing = axes.iter().find(|axis| self.phase.looped.contains(axis) && !is_open(axis));
        missing.map_or(Ok(()), |axis| Err(format!("it lies outside the loop along {axis}")))
    }

    fn need_added(&self, pass: usize) -> Checked {
        (0..self.phase.passes[pass].totals.len()).try_for_each(|total| self.need(Fact::Added(pass, total)))
    }

    fn scan(&mut self, tile: Tile) -> Checked {
        let scan = self.fusion.terms.as_scan(tile.term).ok_or("it is no scan")?;
        self.need_loops(self.fusion.terms.free(tile.term))?;
        scan.elements.iter().try_for_each(|&element| self.need_made(element, None))?;
        let mut bodies = self.bodies.iter().rev();
        if self.phase.looped.contains(&scan.binder) {
            let is_whole =
                |(along, facts): &(_, FxHashSet<_>)| *along == Some(scan.binder) && !facts.contains(&Fact::Narrowed);
            let is_ordered = scan.reversed == (self.phase.backwards == Some(scan.binder));
            require(bodies.next().is_some_and(is_whole) && is_ordered, || {
                "its loop does not visit each step in turn".into()
            })?;
        }
        let is_started = bodies.next().is_some_and(|(_, facts)| facts.contains(&Fact::Scanning(tile.term)));
        require(is_started, || "it did not start just before its loop".into())?;
        self.learn(Fact::Made(tile));
        Ok(())
    }

    fn statement(&mut self, statement: &Statement) -> Checked {
        let (terms, phase) = (&self.fusion.terms, self.phase);
        match *statement {
            Statement::Load { tile, from: Source::Partials } => self.learn(Fact::Made(tile)),
            Statement::Load { tile, from: Source::Ring(_) } => {
                self.need_loops(terms.free(tile.term))?;
                self.learn(Fact::Made(tile));
            }
            Statement::Load { tile, .. } | Statement::Compute { tile, .. } => {
                let is_load = matches!(statement, Statement::Load { .. });
                require(is_load == matches!(terms[tile.term], Term::Read(..)), || "only reads are loaded".into())?;
                self.need_loops(terms.free(tile.term))?;
                terms[tile.term].operands().into_iter().try_for_each(|operand| self.need_made(operand, tile.view))?;
                self.learn(Fact::Made(tile));
            }
            Statement::Take { tile, .. } => {
                self.need_loops(terms.free(tile.term))?;
                self.learn(Fact::Ready(tile));
            }
            Statement::Start { pass } => self.learn(Fact::Started(pass)),
            Statement::Loop { axis, pass, ref body } => {
                let narrows = |&at: &usize| !phase.passes[at].masks.is_empty() || !phase.passes[at].limits.is_empty();
                self.bodies.push((Some(axis), pass.filter(narrows).map(|_| Fact::Narrowed).into_iter().collect()));
                self.body(body)?;
                pass.map_or(Ok(()), |pass| self.need_added(pass)).map_err(|cause| format!("a step ends: {cause}"))?;
                self.bodies.pop();
                let totals =
                    pass.into_iter().flat_map(|at| (0..phase.passes[at].totals.len()).map(move |own| (at, own)));
                totals.for_each(|(pass, total)| self.learn(Fact::Added(pass, total)));
            }
            Statement::Fold { pass, total } => {
                let (own, view) = (&phase.passes[pass].totals[total], phase.passes[pass].view);
                self.need(Fact::Started(pass))?;
                self.need_loops(&[own.reduction.axis])?;
                self.need_made(own.reduction.body, view)?;
                self.learn(Fact::Added(pass, total));
                if phase.passes[pass].streams_with(own).next().is_some() {
                    self.learn(Fact::Made(Tile::new(terms, own.reduction.term, view)));
                }
            }
            Statement::Rescale { pass } => self.need(Fact::Started(pass))?,
            Statement::Pack { pass, total, side } => {
                let tile = phase.dot(pass, total).operand(terms, side);
                self.need(Fact::Made(tile))?;
                self.learn(Fact::Ready(tile));
            }
            Statement::Multiply { pass, ref totals } => {
                self.need(Fact::Started(pass))?;
                self.need_loops(&[phase.passes[pass].axis])?;
                for &total in totals {
                    let sides = [Side::Left, Side::Right].map(|side| phase.dot(pass, total).operand(terms, side));
                    sides.into_iter().try_for_each(|tile| self.need(Fact::Ready(tile)))?;
                    self.learn(Fact::Added(pass, total));
                }
            }
            Statement::Finish { pass } => {
                let is_here = self.bodies.last().is_some_and(|(_, facts)| facts.contains(&Fact::Started(pass)));
                require(is_here, || "its pass did not start in this body".into())?;
                self.need_added(pass)?;
                for total in &phase.passes[pass].totals {
                    self.learn(Fact::Made(Tile::new(terms, total.reduction.term, phase.passes[pass].view)));
                }
            }
            Statement::StartScan { term } => self.learn(Fact::Scanning(term)),
            Statement::Scan { tile } => self.scan(tile)?,
            Statement::Barrier | Statement::Release => {}
            Statement::Store { store, .. } => {
                self.need_loops(&terms.free_in(std::slice::from_ref(&phase.stores[store].offset)))?;
                self.need_made(phase.stores[store].value, None)?;
                self.stored.push(store);
            }
        }
        Ok(())
    }
}
