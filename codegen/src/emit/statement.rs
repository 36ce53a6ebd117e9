//! Turns each statement of the tile program into thread code.

use super::scope::Emitter;
use superopt_ir::family::Engine;
use superopt_ir::thread::Stmt;
use superopt_ir::tile::{Sink, Statement};

impl Emitter<'_, '_> {
    /// The code of each statement goes under a comment that says it.
    pub fn run(&mut self, body: &[Statement]) {
        for statement in body {
            let start = self.scope().body.len();
            self.statement(statement);
            if self.scope().body.len() > start
                && let Some(caption) = self.context.captions.of(self.fusion(), &self.context.phase, statement)
            {
                self.scope().body.insert(start, Stmt::Comment(caption));
            }
        }
    }

    fn statement(&mut self, statement: &Statement) {
        let phase = self.context.phase.clone();
        match *statement {
            Statement::Load { tile, .. } => self.load_once(tile),
            Statement::Take { tile, .. } => self.acquire(tile.term),
            Statement::Compute { tile, is_kept } => self.compute(tile, is_kept),
            Statement::Start { pass } => self.start(pass),
            Statement::Loop { pass: Some(pass), ref body, .. } => self.loop_over(pass, body),
            Statement::Loop { axis, pass: None, ref body } => {
                let is_innermost = !body.iter().any(|own| matches!(own, Statement::Loop { pass: None, .. }));
                self.each_step(axis, None, is_innermost && self.shared.engine == Engine::Fma, &mut |this, _| {
                    this.run(body)
                });
            }
            Statement::Fold { pass, total } => self.accumulate(pass, total),
            Statement::Rescale { pass } => self.rescale_dots(pass),
            Statement::Pack { pass, total, side } => self.pack(pass, &phase.dot(pass, total), side),
            Statement::Multiply { pass, ref totals } => self.multiply(pass, totals),
            Statement::Finish { pass } => self.finish(pass),
            Statement::StartScan { term } => self.start_scan(term),
            Statement::Scan { tile } => self.scan(tile.term),
            Statement::Barrier => self.emit([vec![self.barrier()], self.shared.late_views.clone()].concat()),
            Statement::Release => self.release_stages(),
            Statement::Store { store, to: Sink::Staged } => self.store_staged(&phase.stores[store]),
            Statement::Store { store, .. } => self.store(&phase.stores[store]),
        }
    }
}
