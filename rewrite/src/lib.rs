//! Internal to superopt: saturation and extraction.
//!
//! Each definition is rewritten in an e-graph of its own, which holds a bounded neighbourhood of it. The laws of index
//! algebra are searched apart. Both yield only a chain of steps; the variant is then built by following the chain.

mod bounded;
mod build;
mod cost;
mod digits;
mod layouts;
mod neighbourhood;
mod packed;
mod pitched;
mod ranges;
mod restructure;
mod saturate;
mod work;

pub use build::{apply, cut};
pub use ranges::in_ranges;
pub use work::Work;

use cost::Goal;
use layouts::FewChannels;
use neighbourhood::{Neighbourhood, Shape};
use restructure::{Restructured, directed, restructure};
use rustc_hash::FxHashMap;
use superopt_ir::Numerics;
use superopt_ir::derivation::{Chain, Context, Derivation, Step};
use superopt_ir::program::{Definition, Program};
use superopt_ir::rule::{Rule, parse_rules};
use superopt_ir::term::{TensorId, Term, TermId, Terms};
use work::Price;

/// A program equal to the one that it was derived from, with the same inputs and outputs.
///
/// Its table of tensors extends the original's, so it may list tensors that it no longer defines,
/// and a new tensor's number says nothing about its place among the definitions.
#[derive(Clone, Debug)]
pub struct Variant {
    pub label: String,
    pub program: Program,
    pub derivation: Derivation,
}

/// Each definition takes the first of a variant's goals that improves it.
const VARIANTS: [(&str, &[Goal]); 3] = [
    ("delayed", &[Goal::Delay]),
    ("reordered", &[Goal::Reorder]),
    ("reordered and delayed", &[Goal::Reorder, Goal::Delay]),
];

/// A restructured variant must cost at most this share of the cheapest other.
const RESTRUCTURED_SHARE: f64 = 0.99;

/// So many of the rules that name laws get a variant each.
const MOST_DIRECTED: usize = 4;

pub fn builtin_rules() -> Vec<Rule> {
    parse_rules(include_str!("../rules.txt"), &[]).expect("the built-in rules parse")
}

/// The normalised program as written, then its distinct rewritings.
pub fn variants(program: &Program, rules: &[Rule], numerics: Numerics) -> Vec<Variant> {
    variants_until(program, rules, numerics, [&|| false; 2])
}

/// Those of [`variants`] that are finished before `must_stop` says so. The search of the laws, which can take longest and
/// which most programs do without, ends when `is_late` does.
pub fn variants_until(
    program: &Program,
    rules: &[Rule],
    numerics: Numerics,
    [must_stop, is_late]: [&dyn Fn() -> bool; 2],
) -> Vec<Variant> {
    let rules: Vec<Rule> = rules.iter().filter(|rule| rule.tier.is_allowed(numerics)).cloned().collect();
    let mut rewriter = Rewriter::new(program, &rules);
    let as_written =
        Variant { label: "as written".into(), program: program.clone(), derivation: Derivation::default() };
    let mut variants = vec![as_written];
    for (label, goals) in VARIANTS {
        let Some(derivation) = rewriter.derive(goals, &Restructured::default(), must_stop) else { break };
        if variants.iter().all(|variant| variant.derivation != derivation) {
            let program = build::build(&mut rewriter.context, &derivation, &rules).expect("each chain was followed");
            variants.push(Variant { label: label.into(), program, derivation });
        }
    }
    if numerics == Numerics::Stable
        && let Some(variant) = rewriter.restructured(&|| must_stop() || is_late())
        && let price = Price::of_program(&variant.program)
        && variants.iter().all(|other| price <= RESTRUCTURED_SHARE * Price::of_program(&other.program))
    {
        variants.push(variant);
    }
    // The last has most rewritten. It may have taken apart what the first can lay out.
    let bases = variants.first().into_iter().chain(variants[1..].last()).filter(|_| !must_stop());
    let ways = bases.flat_map(|base| [(base, FewChannels::Padded), (base, FewChannels::Gathered)]);
    let mut laid_out =
        Vec::from_iter(ways.filter_map(|(base, few)| layouts::laid_out(&mut rewriter.context, base, few)));
    laid_out.dedup_by(|a, b| a.derivation == b.derivation);
    let unpacked = (numerics == Numerics::Stable).then(|| rewriter.unpacked(must_stop)).flatten();
    let bounded = rewriter.bounded(must_stop);
    let with_laws = rules.iter().filter(|rule| !rule.moves.is_empty());
    let directed = with_laws.filter_map(|rule| rewriter.directed(rule, must_stop)).take(MOST_DIRECTED);
    let pitched = variants.last().and_then(pitched::pitched);
    variants.into_iter().chain(pitched).chain(laid_out).chain(unpacked).chain(bounded).chain(directed).collect()
}

struct Rewriter<'a> {
    context: Context<'a>,
    rules: &'a [Rule],
    readers: Vec<u32>,
    solved: FxHashMap<(Goal, Shape), Option<Vec<Step>>>,
}

impl<'a> Rewriter<'a> {
    fn new(program: &'a Program, rules: &'a [Rule]) -> Self {
        Rewriter { context: Context::new(program), rules, readers: readers(program), solved: FxHashMap::default() }
    }

    /// Definitions that no law improves are reordered or delayed.
    fn restructured(&mut self, must_stop: &dyn Fn() -> bool) -> Option<Variant> {
        let found =
            restructure(&mut self.context, self.rules, &self.readers, must_stop).filter(|all| !all.is_empty())?;
        let derivation = self.derive(&[Goal::Reorder, Goal::Delay], &found, must_stop)?;
        let program = build::build(&mut self.context, &derivation, self.rules).ok()?;
        Some(Variant { label: "restructured".into(), program, derivation })
    }

    fn unpacked(&mut self, must_stop: &dyn Fn() -> bool) -> Option<Variant> {
        let found = packed::unpacked(&mut self.context, &self.readers);
        let variant = self.delayed_around("unpacked", &found, must_stop)?;
        Some(Variant { program: packed::with_dealt_operands(variant.program), ..variant })
    }

    fn bounded(&mut self, must_stop: &dyn Fn() -> bool) -> Option<Variant> {
        let found = (!must_stop()).then(|| bounded::bounded(&mut self.context))?;
        self.delayed_around("bounded", &found, must_stop)
    }

    fn directed(&mut self, rule: &Rule, must_stop: &dyn Fn() -> bool) -> Option<Variant> {
        let found = (!must_stop()).then(|| directed(&mut self.context, self.rules, rule))?;
        self.delayed_around(&format!("by {}", rule.name), &found, must_stop)
    }

    /// The variant with what laws have `found`, if that is anything, and with the other definitions delayed.
    fn delayed_around(&mut self, label: &str, found: &Restructured, must_stop: &dyn Fn() -> bool) -> Option<Variant> {
        let derivation = (!found.is_empty()).then(|| self.derive(&[Goal::Delay], found, must_stop))??;
        let program = build::build(&mut self.context, &derivation, self.rules).ok()?;
        Some(Variant { label: label.into(), program, derivation })
    }

    /// Goes from last to first, so that a definition which a rewriting has absorbed is skipped.
    fn derive(&mut self, goals: &[Goal], found: &Restructured, must_stop: &dyn Fn() -> bool) -> Option<Derivation> {
        let program = self.context.program;
        let (mut live, mut chains) = (vec![false; program.tensors.len()], Vec::new());
        program.outputs.iter().for_each(|output| live[output.0 as usize] = true);
        for definition in program.definitions.iter().rev() {
            if must_stop() {
                return None;
            }
            if !live[definition.tensor.0 as usize] {
                continue;
            }
            let mut body = definition.body;
            let improved = || goals.iter().find_map(|&goal| self.improve(definition, goal, found));
            if let Some((steps, result)) = found.get(&definition.tensor).cloned().or_else(improved) {
                chains.push(Chain { tensor: definition.tensor, steps });
                body = result;
            }
            tensors_read(&self.context.terms, body).into_iter().for_each(|tensor| live[tensor.0 as usize] = true);
        }
        chains.reverse();
        Some(Derivation { chains, layouts: Vec::new() })
    }

    /// It takes in no definition that laws have `found` a better form of.
    fn improve(&mut self, definition: &Definition, goal: Goal, found: &Restructured) -> Option<(Vec<Step>, TermId)> {
        let Rewriter { context, rules, readers, solved } = self;
        let around = Neighbourhood::new(context, definition.body, goal, rules, readers)?;
        let is_found =
            |&(read, _): &(TermId, _)| matches!(context.terms[read], Term::Read(own, ..) if found.contains_key(&own));
        if around.unfolded.iter().any(is_found) {
            return None;
        }
        let key = (goal, around.shape(context));
        let steps = solved.entry(key).or_insert_with(|| saturate::improve(context, &around, goal, rules)).clone()?;
        let result = context.follow(definition.body, &steps, rules).ok()?.pop()?;
        build::can_cut(context, definition, (&steps, result), around.largest(context)).then_some((steps, result))
    }
}

/// For each tensor, how many definitions read it; the caller counts as one.
fn readers(program: &Program) -> Vec<u32> {
    let mut readers = vec![0; program.tensors.len()];
    let read = program.definitions.iter().flat_map(|definition| tensors_read(&program.terms, definition.body));
    read.chain(program.outputs.iter().copied()).for_each(|tensor| readers[tensor.0 as usize] += 1);
    readers
}

/// Each once.
fn tensors_read(terms: &Terms, term: TermId) -> Vec<TensorId> {
    let tensor = |part| if let Term::Read(tensor, ..) = terms[part] { Some(tensor) } else { None };
    let mut tensors: Vec<TensorId> = terms.reachable([term]).into_iter().filter_map(tensor).collect();
    tensors.sort_unstable();
    tensors.dedup();
    tensors
}

/// How many values a term has.
fn volume(terms: &Terms, term: TermId) -> u64 {
    terms.free(term).iter().fold(1, |volume, axis| volume.saturating_mul(axis.extent))
}
