//! The tile program: what one block does, as a tree of loops over statements on tiles.
//!
//! It is the one description of a kernel's loops. Its sizes are in its schedule: formulas in a family, numbers in an
//! instance. Constraints, the bound on time and the cost model are folds over it, and emission turns one statement at a
//! time into thread code.

mod print;
mod source;
mod validate;

pub use print::Captions;
pub use source::{Dimension, RingSource, StridedView};

use crate::family::{Dot, Schedule};
use crate::fusion::Store;
use crate::index::{Axis, Index};
use crate::masks::Limit;
use crate::passes::Reduction;
use crate::term::{TermId, Terms};
use rustc_hash::FxHashSet;

/// The right operand of a dot holds its columns across groups of lanes, as other values hold their rows.
/// A view names the axis that is held so, if any.
pub type View = Option<Axis>;

/// A term's values at the current position of each loop, spread over the block's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub term: TermId,
    pub view: View,
}

/// One piece of a kernel.
#[derive(Clone, Debug)]
pub struct Program<S> {
    /// The axes that blocks share out.
    pub grid: Vec<Axis>,
    pub schedule: Schedule<S>,
    pub phases: Vec<Phase>,
}

/// Work that has one layout of each axis. Phases pass values on through shared memory.
#[derive(Clone, Debug)]
pub struct Phase {
    pub role: Role,
    /// The axes that take more than one step.
    pub looped: Vec<Axis>,
    /// The axis whose steps go from its end to its start.
    pub backwards: Option<Axis>,
    pub stores: Vec<Store>,
    pub passes: Vec<Pass>,
    pub body: Vec<Statement>,
}

/// The schedule tiles the main phase, and a fixed rule the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Works out from data where a loop ends, or which rows a ring gets.
    Bound,
    Prologue,
    Main,
    MergeWarps,
    MergeCluster,
    /// With open sizes: all that follows partial results, whichever merges an instance has.
    Epilogue,
}

/// Reductions over one axis that advance together. Their totals are one tuple of state.
#[derive(Clone, Debug)]
pub struct Pass {
    pub axis: Axis,
    pub view: View,
    /// Each max comes before the sums that stream with it.
    pub totals: Vec<Total>,
    /// Steps in which one of these is negative throughout, or one of the limits fails, add nothing.
    pub masks: Vec<Index>,
    pub limits: Vec<Limit>,
}

#[derive(Clone, Copy, Debug)]
pub struct Total {
    pub reduction: Reduction,
    /// If it runs on tensor cores.
    pub dot: Option<Dot>,
}

/// Numbers are positions among the phase's passes, a pass's totals, and the phase's stores.
#[derive(Clone, Debug)]
pub enum Statement {
    Load {
        tile: Tile,
        from: Source,
    },
    /// Waits for a read in a ring, where the matrix instruction itself finds it.
    Take {
        tile: Tile,
        ring: usize,
    },
    /// One pointwise operation. Unless it is kept in registers, it becomes part of its one user.
    Compute {
        tile: Tile,
        is_kept: bool,
    },
    /// Sets a pass's totals to their identities.
    Start {
        pass: usize,
    },
    /// The steps of a pass, or else all steps along an axis that is stored.
    Loop {
        axis: Axis,
        pass: Option<usize>,
        body: Vec<Statement>,
    },
    /// Adds this step to a total that is no dot. A max also rescales those of its sums that are none.
    Fold {
        pass: usize,
        total: usize,
    },
    /// Moves the dots that stream with a max to its new value.
    Rescale {
        pass: usize,
    },
    /// Rounds an operand of a dot into the instruction's fragments.
    Pack {
        pass: usize,
        total: usize,
        side: Side,
    },
    /// Adds this step to dots, as one group of instructions.
    Multiply {
        pass: usize,
        totals: Vec<usize>,
    },
    /// Merges the totals of the threads that share the axis, as far as no later phase does.
    Finish {
        pass: usize,
    },
    /// Sets a scan's state to its identity.
    StartScan {
        term: TermId,
    },
    /// Gives this step's tile of a scan, and moves its state past it.
    Scan {
        tile: Tile,
    },
    /// Waits for the block's other threads.
    Barrier,
    /// Hands the stages that this body has taken back to their producers.
    Release,
    Store {
        store: usize,
        to: Sink,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Left,
    Right,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Global,
    /// Where an earlier phase left it.
    Shared,
    Ring(usize),
    /// With open sizes: a total, merged from its partial results.
    Partials,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sink {
    Global,
    /// Through shared memory and TMA.
    Staged,
    Shared,
    /// With open sizes: wherever the instance keeps partial results.
    Partials,
}

/// The axes of a dot by their part in it. The instruction tiles the first of each of the last three groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Groups {
    pub batch: Vec<Axis>,
    pub rows: Vec<Axis>,
    pub columns: Vec<Axis>,
    pub contracted: Vec<Axis>,
}

impl Tile {
    /// A view of an axis that the term lacks is no view.
    pub fn new(terms: &Terms, term: TermId, view: View) -> Tile {
        Tile { term, view: view.filter(|axis| terms.free(term).contains(axis)) }
    }
}

impl Dot {
    pub fn operand(&self, terms: &Terms, side: Side) -> Tile {
        match side {
            Side::Left => Tile { term: self.left, view: None },
            Side::Right => Tile::new(terms, self.right, Some(self.columns)),
        }
    }

    pub fn groups(&self, terms: &Terms) -> Groups {
        let (left, right) = (terms.free(self.left), terms.free(self.right));
        let group = |tiled: Option<Axis>, sides: (bool, bool)| {
            let is_in = |axis: &Axis| (left.contains(axis), right.contains(axis)) == sides && Some(*axis) != tiled;
            tiled.into_iter().chain(terms.free(self.term).iter().copied().filter(is_in)).collect()
        };
        Groups {
            batch: group(None, (true, true)),
            rows: group(Some(self.rows), (true, false)),
            columns: group(self.column_axis(), (false, true)),
            contracted: vec![self.contracted],
        }
    }
}

impl<S> Program<S> {
    pub fn phase(&self, role: Role) -> Option<&Phase> {
        self.phases.iter().find(|phase| phase.role == role)
    }

    pub fn main(&self) -> &Phase {
        self.phase(Role::Main).expect("every program has a main phase")
    }
}

impl Pass {
    pub fn dots(&self) -> impl Iterator<Item = Dot> + '_ {
        self.totals.iter().filter_map(|total| total.dot)
    }

    /// The sums that are rescaled when this total grows.
    pub fn streams_with(&self, max: &Total) -> impl Iterator<Item = &Total> {
        let max = max.reduction.term;
        self.totals.iter().filter(move |sum| sum.reduction.stream.is_some_and(|stream| stream.max == max))
    }
}

impl Phase {
    /// Every statement, each loop before its body.
    pub fn statements(&self) -> impl Iterator<Item = &Statement> {
        let mut open = vec![self.body.iter()];
        std::iter::from_fn(move || {
            loop {
                let Some(statement) = open.last_mut()?.next() else {
                    open.pop();
                    continue;
                };
                if let Statement::Loop { body, .. } = statement {
                    open.push(body.iter());
                }
                return Some(statement);
            }
        })
    }

    /// Whether a loop lies inside another along the same axis.
    pub fn nests_in_itself(&self) -> bool {
        fn repeats(body: &[Statement], around: &[Axis]) -> bool {
            body.iter().any(|statement| match statement {
                Statement::Loop { axis, body, .. } => {
                    around.contains(axis) || repeats(body, &[around, &[*axis]].concat())
                }
                _ => false,
            })
        }
        repeats(&self.body, &[])
    }

    /// Panics unless the total is a dot.
    pub fn dot(&self, pass: usize, total: usize) -> Dot {
        self.passes[pass].totals[total].dot.expect("only dots are packed and multiplied")
    }

    /// The first tile of each term that the phase loads or computes, with the statement that does. Totals are not among them.
    pub fn tiles(&self) -> impl Iterator<Item = (Tile, &Statement)> {
        let mut seen = FxHashSet::default();
        self.statements().filter_map(move |statement| match statement {
            Statement::Load { tile, .. } | Statement::Compute { tile, .. } | Statement::Scan { tile }
                if seen.insert(tile.term) =>
            {
                Some((*tile, statement))
            }
            _ => None,
        })
    }

    /// The first tile of each total.
    pub fn totals(&self, terms: &Terms) -> Vec<Tile> {
        let mut seen = FxHashSet::default();
        let all = self.passes.iter().flat_map(|pass| pass.totals.iter().map(|total| (total.reduction.term, pass.view)));
        all.filter(|(term, _)| seen.insert(*term)).map(|(term, view)| Tile::new(terms, term, view)).collect()
    }

    /// Whether a matrix instruction reads it from a ring.
    pub fn takes(&self, read: TermId) -> bool {
        self.statements().any(|statement| matches!(statement, Statement::Take { tile, .. } if tile.term == read))
    }

    /// Whether threads load it into their registers.
    pub fn loads(&self, read: TermId) -> bool {
        self.statements().any(|statement| matches!(statement, Statement::Load { tile, .. } if tile.term == read))
    }
}
