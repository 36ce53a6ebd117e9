//! The winner's tile programs, for people.

use crate::optimized::Found;
use std::fmt;
use superopt_codegen::emit::emit;

/// One for each launch. The plain kernels, and those that only move bytes, have none.
pub(crate) struct Tiles(Vec<Option<String>>);

impl Tiles {
    pub fn new(found: &Found) -> Tiles {
        let mut searched = Vec::new();
        for &part in found.searched.of_boxes.iter().chain(found.searched.of_boxes.is_empty().then_some(&0)) {
            let recipe = &found.parts()[part].recipe;
            let emitted: Vec<_> = recipe.instances.iter().map(|instance| emit(instance, &found.target).ok()).collect();
            for own in recipe.cuts.iter().flatten().filter_map(|cut| emitted[cut.instance].as_ref()) {
                let shown = |at: usize| (own.kernels[at].0.description.clone(), own.show_tiles(at));
                searched.extend((0..own.kernels.len()).map(shown));
            }
        }
        let mut searched = searched.into_iter().peekable();
        let launches = found.outcome.plan.launches.iter();
        Tiles(launches.map(|launch| Some(searched.next_if(|(own, _)| *own == launch.kernel.description)?.1)).collect())
    }

    pub fn of(&self, launch: usize) -> Option<&str> {
        self.0[launch].as_deref()
    }
}

impl fmt::Display for Tiles {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (at, text) in self.0.iter().enumerate() {
            let text = text.as_deref().unwrap_or("a plain kernel, with no tile program").trim_end();
            writeln!(f, "kernel {}: {}", at + 1, text.replace('\n', "\n  "))?;
        }
        Ok(())
    }
}
