//! Overlaps a tile's pointwise work with a product, in a loop where one dot feeds another.
//!
//! Step n starts its own first dot and then the second dot of step n - 1, which runs while step n's operand is computed.

use super::builder::{apply, only_if};
use super::reduce::Running;
use super::scope::Emitter;
use super::steps::Range;
use super::value::Array;
use superopt_ir::family::Dot;
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Expr, Stmt};
use superopt_ir::tile::Statement;

/// The previous step's products, waiting for this step's first dot to go ahead of them.
pub struct Delayed {
    scopes: usize,
    /// Whether there was a previous step.
    started: Expr,
    products: Vec<Stmt>,
}

impl Emitter<'_, '_> {
    /// Whether every dot of the pass has a left operand that another dot feeds.
    pub fn can_overlap(&self, pass: &[Running]) -> bool {
        let (terms, all) = (&self.fusion().terms, &self.context.dots);
        let is_fed =
            |dot: &Dot| all.iter().any(|first| first.columns == dot.contracted && terms.contains(dot.left, first.term));
        let mut dots = pass.iter().filter_map(|running| running.dot).peekable();
        self.shared.overlap && self.context.delayed.is_none() && dots.peek().is_some() && dots.all(|dot| is_fed(&dot))
    }

    /// Starts the delayed products behind those of `pass`, if this is their place, and waits for `pass` alone.
    pub fn start_delayed(&mut self, pass: &[Running]) -> bool {
        let scopes = self.context.scopes.len();
        let is_place = |delayed: &mut Delayed| delayed.scopes == scopes && pass.iter().all(|own| own.dot.is_some());
        let Some(delayed) = self.context.delayed.take_if(is_place) else { return false };
        // The assembler ends a group at a branch, so each side waits for itself.
        let then = [delayed.products, vec![Stmt::WgmmaWait(1)]].concat();
        self.emit([Stmt::If { condition: delayed.started, then, otherwise: vec![Stmt::WgmmaWait(0)] }]);
        self.emit(pass.iter().map(|running| Stmt::Pin(running.total.var)));
        // A stage that held nothing but these operands is free already.
        let uses = |dots: &mut dyn Iterator<Item = Dot>, read| {
            dots.filter(|dot| dot.left == read || dot.right == read).count()
        };
        let is_spent = |this: &Self, ring: usize| {
            this.shared.rings[ring].tiles.iter().all(|&(read, ..)| {
                let (own, all) = (&mut pass.iter().filter_map(|own| own.dot), &mut this.context.dots.iter().copied());
                !this.context.phase.loads(read) && uses(own, read) == uses(all, read)
            })
        };
        let spent: Vec<usize> = self.acquired().into_iter().filter(|&ring| is_spent(self, ring)).collect();
        let release = self.release(&spent, false);
        self.emit(release);
        self.scope().released = spent;
        true
    }

    pub fn loop_overlapped(&mut self, pass: usize, body: &[Statement]) {
        let phase = self.context.phase.clone();
        let dots: Vec<(Dot, Array)> =
            self.active(pass).totals.iter().filter_map(|r| Some((r.dot?, r.total.clone()))).collect();
        let lefts: Vec<_> = dots.iter().map(|(dot, _)| self.declare_operand(dot, None)).collect();
        let held = dots.iter().map(|(_, total)| total.var).chain(lefts.iter().map(|left| left.array.var));
        let pins: Vec<Stmt> = held.map(Stmt::Pin).collect();
        let mut products = self.products(&dots, &Vec::from_iter(lefts.iter().cloned().map(Some)), true, true);
        products.push(Stmt::WgmmaCommit);
        let mut late: Vec<usize> = dots.iter().filter_map(|(dot, _)| self.ring_of(dot.right)).collect();
        late.sort_unstable();
        late.dedup();
        let release_late = self.release(&late, true);

        let range =
            self.each_step(phase.passes[pass].axis, Some(&phase.passes[pass]), true, &mut |this, range: &Range| {
                let started = apply(Func::Lt, [range.from.clone(), this.builder.narrow(&range.step.into())]);
                let scopes = this.context.scopes.len();
                this.context.delayed = Some(Delayed { scopes, started: started.clone(), products: products.clone() });
                this.active(pass).next_lefts = Some(Default::default());
                // It ends by taking the right operands. That wait is a loop, which keeps the assembler from waiting for the
                // products before the work is done.
                this.step(pass, body);
                let rescales = std::mem::take(&mut this.active(pass).rescales);
                let values = this.active(pass).next_lefts.take().unwrap_or_default();
                let unplaced = this.context.delayed.take().map(|delayed| only_if(delayed.started, delayed.products));
                this.emit(unplaced.into_iter().flatten().chain([Stmt::WgmmaWait(0)]).chain(pins.clone()));
                this.emit(only_if(started, release_late.clone()));
                this.emit(rescales);
                for ((dot, _), left) in dots.iter().zip(&lefts) {
                    this.fill_operand(dot, left, &values[&dot.left], dot.dtype);
                }
                this.emit(pins.clone());
                let (all, released) = (this.acquired(), this.scope().released.clone());
                let left_over = all.iter().copied().filter(|ring| !late.contains(ring) && !released.contains(ring));
                let release = this.release(&Vec::from_iter(left_over), false);
                this.emit(release);
                this.advance(&all);
            });
        let last = [products, vec![Stmt::WgmmaWait(0)], pins, release_late].concat();
        self.emit(only_if(apply(Func::Lt, [range.from, range.to]), last));
    }
}
