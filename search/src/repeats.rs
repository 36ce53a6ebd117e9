//! Tells without fusing that a run repeats an earlier one, as those of a model's layers do.

use crate::fuse::Liveness;
use crate::groups::{Run, State};
use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::term::{TensorId, Term, TermId};

/// One program's definitions, and the runs of them that are solved.
#[derive(Default)]
pub struct Repeats {
    /// For each definition, a number that it shares with those that differ only in their tensors' names.
    forms: Vec<usize>,
    /// For each definition, its own tensor and then that of each read.
    tensors: Vec<Vec<TensorId>>,
    /// The group, if there is one, and the fusion's tensors by their numbers in the pattern.
    solved: FxHashMap<Pattern, Option<(usize, Vec<usize>)>>,
}

/// All that solving can tell about a run.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Pattern {
    /// For each: its form, whether it is stored, and the numbers of its tensors, which count from the run's first.
    definitions: Vec<usize>,
    room: Option<u64>,
    /// The bits of the time that it is allowed.
    time: u64,
}

impl Repeats {
    pub fn new(Liveness { program, parts, .. }: &Liveness) -> Repeats {
        let (mut repeats, mut forms) = (Repeats::default(), FxHashMap::default());
        for (definition, parts) in program.definitions.iter().zip(parts) {
            let places: FxHashMap<TermId, TermId> = parts.iter().copied().zip((0..).map(TermId)).collect();
            let (place, mut tensors) = (|operand| places[&operand], vec![definition.tensor]);
            let mut terms = Vec::from_iter(parts.iter().map(|&part| program.terms[part].rebuilt(place, |_| None)));
            for term in &mut terms {
                if let Term::Read(tensor, ..) = term {
                    tensors.push(std::mem::replace(tensor, TensorId(0)));
                }
            }
            let types = tensors.iter().map(|&own| program.tensor(own)).map(|own| (&own.shape, own.dtype, own.constant));
            let next = forms.len();
            repeats.forms.push(*forms.entry((&definition.axes, terms, Vec::from_iter(types))).or_insert(next));
            repeats.tensors.push(tensors);
        }
        repeats
    }

    /// The state of each run. `solve` gets only the first run of each pattern that is not solved yet.
    pub fn solve(
        &mut self,
        liveness: &Liveness,
        runs: Vec<Run>,
        solve: impl FnOnce(&[Run]) -> Vec<State>,
    ) -> Vec<State> {
        let patterns = Vec::from_iter(runs.iter().map(|run| self.pattern(liveness, run)));
        let mut seen = FxHashSet::default();
        let all = runs.into_iter().zip(&patterns);
        let (runs, new): (Vec<_>, Vec<_>) =
            all.filter(|(_, (pattern, _))| !self.solved.contains_key(pattern) && seen.insert(pattern)).unzip();
        for (state, (pattern, numbered)) in solve(&runs).into_iter().zip(new) {
            let numbers: FxHashMap<TensorId, usize> = numbered.iter().copied().zip(0..).collect();
            let solution = match state {
                State::Solved(group, tensors) => Some((group, tensors.iter().map(|own| numbers[own]).collect())),
                State::Impossible => None,
                State::Open | State::Hopeless | State::Empty => continue,
            };
            self.solved.insert(pattern.clone(), solution);
        }
        let state = |(pattern, numbered): &(Pattern, Vec<TensorId>)| match self.solved.get(pattern) {
            Some(Some((group, numbers))) => State::Solved(*group, numbers.iter().map(|&own| numbered[own]).collect()),
            Some(None) => State::Impossible,
            None => State::Open,
        };
        patterns.iter().map(state).collect()
    }

    /// With the tensors that its numbers stand for.
    fn pattern(&self, liveness: &Liveness, run: &Run) -> (Pattern, Vec<TensorId>) {
        let (mut definitions, mut numbered, mut numbers) = (Vec::new(), Vec::new(), FxHashMap::default());
        let mut stored = liveness.stored(&run.definitions).peekable();
        for position in liveness.members(&run.definitions) {
            definitions.extend([self.forms[position], stored.next_if_eq(&position).is_some().into()]);
            definitions.extend(self.tensors[position].iter().map(|&tensor| {
                *numbers.entry(tensor).or_insert_with(|| {
                    numbered.push(tensor);
                    numbered.len() - 1
                })
            }));
        }
        (Pattern { definitions, room: run.allowance.room, time: run.allowance.us.to_bits() }, numbered)
    }
}
