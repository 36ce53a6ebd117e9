//! The enumerate strategy: builds programs bottom-up, and keeps those that equal the input in a finite field.
//!
//! A prefix is an operator with all that it depends on. Prefixes grow by one operator at a time, up to as many as the
//! input has, from the input's own leaves and kinds of operator. No rewrite rule has a part in that.

mod abstraction;
mod language;
mod rule;

use abstraction::{Abstraction, Expression};
use language::Language;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::json;
use std::collections::BTreeSet;
use superopt_ir::index::Axis;
use superopt_ir::program::Program;
use superopt_ir::recipe::Recipe;
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{Term, TermId};
use superopt_rewrite::Variant;
use superopt_search::{Builtin, Discovery, Enumeration, Settings};

/// Limits that do not depend on time: prefixes in memory, pairs of them looked at, and programs handed to the planner.
const MOST_KEPT: usize = 200_000;
const MOST_PAIRS: u64 = 200_000_000;
const MOST_VARIANTS: usize = 6;

struct Prefix {
    term: TermId,
    /// The positions of the prefixes that end in its operators.
    operators: Vec<u32>,
    /// Missing if pruning is off.
    expression: Option<Expression>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Operator {
    Map(Func),
    Reduce(Monoid, Axis),
    Dot(Axis),
}

struct Enumerator<'a> {
    input: &'a Program,
    settings: &'a Settings,
    language: Language,
    target: TermId,
    abstraction: Abstraction,
    goal: Option<Expression>,
    /// What an operator makes of its operands' expressions, unless that is pruned.
    applied: FxHashMap<(Operator, [Expression; 2]), Option<Expression>>,
    unary: Vec<Operator>,
    binary: Vec<Operator>,
    /// No value may have more elements.
    largest: f64,
    prefixes: Vec<Prefix>,
    seen: FxHashSet<TermId>,
    pairs: u64,
    found: Vec<(TermId, usize, Program)>,
    report: Enumeration,
}

/// The input as written and the programs found equal to it. `derived` only tells which of those the rules prove.
pub fn enumerate(input: &Program, derived: &[Variant], settings: &Settings) -> (Vec<Variant>, Enumeration) {
    let variant = |label: String, program: Program| Variant { label, program, derivation: Default::default() };
    let mut variants = vec![variant("as written".into(), input.clone())];
    let mut language = Language::default();
    let Some(target) = language.add(input) else {
        let cut_short = Some("the graph has several outputs, or too many operators".to_owned());
        return (variants, Enumeration { cut_short, ..Enumeration::default() });
    };
    let mut enumerator = Enumerator::new(input, settings, language, target);
    enumerator.report.cut_short = enumerator.run().err().map(str::to_owned);

    let Enumerator { mut language, found, mut report, .. } = enumerator;
    let mut proved = Vec::new();
    for variant in derived {
        proved.extend(language.add(&variant.program).map(|term| language.class(term)));
    }
    let mut known = FxHashSet::from_iter([language.class(target)]);
    for (term, operators, program) in found {
        let term = language.standard(term, &mut FxHashMap::default());
        let class = language.class(term);
        if known.insert(class) {
            let candidate_rule = (!proved.contains(&class)).then(|| rule::candidate_rule(&mut language, target, term));
            report.discoveries.push(Discovery { program: program.to_string(), operators, candidate_rule });
            variants.extend(
                (variants.len() <= MOST_VARIANTS).then(|| variant(format!("enumerated {}", variants.len()), program)),
            );
        }
    }
    (variants, report)
}

fn union<'a>(a: &'a [u32], b: &'a [u32]) -> impl Iterator<Item = u32> {
    a.iter().chain(b.iter().filter(|own| !a.contains(own))).copied()
}

fn elements(axes: impl Iterator<Item = Axis>) -> f64 {
    axes.map(|axis| axis.extent as f64).product()
}

impl<'a> Enumerator<'a> {
    fn new(input: &'a Program, settings: &'a Settings, language: Language, target: TermId) -> Self {
        let (parts, terms) = (language.parts(target), &language.terms);
        let (leaves, mut operators): (Vec<TermId>, Vec<TermId>) =
            parts.iter().partition(|&&part| language.is_leaf(part));
        let summands = operators.iter().filter(|&&part| language.factors(part).is_some());
        let summands: Vec<TermId> = summands.flat_map(|&part| terms[part].operands()).collect();
        operators.retain(|part| !summands.contains(part));

        let (mut funcs, mut monoids, mut axes) =
            (BTreeSet::from([Func::Add, Func::Mul]), BTreeSet::new(), BTreeSet::new());
        for &part in &operators {
            if let Term::Map(func, _) = terms[part] {
                funcs.insert(func);
            } else if let Term::Reduce(monoid, axis, _) = terms[part] {
                monoids.insert(monoid);
                axes.insert(axis);
            }
        }
        let maps = |arity| funcs.iter().filter(move |func| func.arity() == arity).map(|&func| Operator::Map(func));
        let reductions =
            monoids.iter().flat_map(|&monoid| axes.iter().map(move |&axis| Operator::Reduce(monoid, axis)));
        let sizes = operators.iter().map(|&part| elements(terms.free(part).iter().copied()));

        let mut abstraction = Abstraction::default();
        let prunes = settings.method.uses(Builtin::SUBTERM);
        let goal = prunes.then(|| abstraction.aim_at(terms, &parts, |part| language.is_leaf(part)));
        let leaf =
            |term| Prefix { term, operators: Vec::new(), expression: prunes.then(|| abstraction.leaf(terms, term)) };
        Enumerator {
            prefixes: leaves.into_iter().map(leaf).collect(),
            unary: maps(1).chain(reductions).collect(),
            binary: maps(2).chain(axes.iter().map(|&axis| Operator::Dot(axis))).collect(),
            largest: sizes.chain(input.tensors.iter().map(|tensor| tensor.elements() as f64)).fold(1.0, f64::max),
            report: Enumeration { operators: operators.len(), ..Enumeration::default() },
            applied: FxHashMap::default(),
            seen: FxHashSet::default(),
            found: Vec::new(),
            pairs: 0,
            input,
            settings,
            language,
            target,
            abstraction,
            goal,
        }
    }

    fn run(&mut self) -> Result<(), &'static str> {
        for size in 1..=self.report.operators {
            let (before, count) = (self.report.clone(), self.prefixes.len());
            let grown = (0..count).try_for_each(|first| self.grow(first, size));
            let Enumeration { prefixes, pruned, tested, .. } = self.report;
            self.settings.trace(|| json!({
                "decision": "prefixes", "operators": size, "built": prefixes - before.prefixes,
                "pruned": pruned - before.pruned, "kept": self.prefixes.len() - count, "tested": tested - before.tested,
            }));
            grown?;
            self.report.completed = size;
        }
        Ok(())
    }

    /// Builds the prefixes of `size` operators whose last one reads the prefix `first` and none after it.
    fn grow(&mut self, first: usize, size: usize) -> Result<(), &'static str> {
        let missing = size - 1 - self.prefixes[first].operators.len();
        for at in (0..self.unary.len()).filter(|_| missing == 0) {
            self.build(self.unary[at], [first, first]);
        }
        let from = self.prefixes.partition_point(|prefix| prefix.operators.len() < missing);
        for second in from..=first {
            self.pairs += 1;
            if union(&self.prefixes[first].operators, &self.prefixes[second].operators).count() != size - 1 {
                continue;
            }
            for at in 0..self.binary.len() {
                let operator = self.binary[at];
                self.build(operator, [second, first]);
                if !matches!(operator, Operator::Dot(_) | Operator::Map(Func::Add | Func::Mul | Func::Max | Func::Min))
                {
                    self.build(operator, [first, second]);
                }
            }
        }
        match () {
            _ if self.settings.must_stop().is_some() => Err("the budget ran out"),
            _ if self.prefixes.len() > MOST_KEPT || self.pairs > MOST_PAIRS => Err("there are too many prefixes"),
            _ => Ok(()),
        }
    }

    /// A unary operator gets its operand twice.
    fn build(&mut self, operator: Operator, operands: [usize; 2]) {
        let [a, b] = operands.map(|at| &self.prefixes[at]);
        let terms = &mut self.language.terms;
        let (left, right) = (terms.free(a.term), terms.free(b.term));
        let bound = if let Operator::Reduce(_, axis) | Operator::Dot(axis) = operator { Some(axis) } else { None };
        let free = left.iter().chain(right.iter().filter(|axis| !left.contains(axis))).copied();
        let is_well_shaped = bound.is_none_or(|axis| left.contains(&axis) && right.contains(&axis))
            && elements(free.filter(|&axis| Some(axis) != bound)) <= self.largest;
        if !is_well_shaped || terms.as_constant(a.term).and(terms.as_constant(b.term)).is_some() {
            return;
        }
        self.report.prefixes += 1;
        let mut expression = None;
        if let (Some(a), Some(b)) = (a.expression, b.expression) {
            let abstraction = &mut self.abstraction;
            expression = *self.applied.entry((operator, [a, b])).or_insert_with(|| {
                let result = match operator {
                    Operator::Map(func) => abstraction.map(func, &[a, b][..func.arity()]),
                    Operator::Reduce(monoid, axis) => abstraction.reduce(monoid, axis.extent, a),
                    Operator::Dot(axis) => {
                        let summand = abstraction.map(Func::Mul, &[a, b]);
                        abstraction.reduce(Monoid::Sum, axis.extent, summand)
                    }
                };
                abstraction.is_subterm(result).then_some(result)
            });
            if expression.is_none() {
                self.report.pruned += 1;
                return;
            }
        }
        let term = match operator {
            Operator::Map(func) => terms.map(func, &[a.term, b.term][..func.arity()]),
            Operator::Reduce(monoid, axis) => terms.reduce(monoid, axis, a.term),
            Operator::Dot(axis) => {
                let summand = terms.map(Func::Mul, &[a.term, b.term]);
                terms.reduce(Monoid::Sum, axis, summand)
            }
        };
        if self.seen.insert(self.language.class(term)) {
            let operators: Vec<u32> = union(&a.operators, &b.operators).chain([self.prefixes.len() as u32]).collect();
            if expression == self.goal && self.language.terms.free(term) == self.language.terms.free(self.target) {
                self.test(term, operators.len());
            }
            self.prefixes.push(Prefix { term, operators, expression });
        }
    }

    fn test(&mut self, term: TermId, operators: usize) {
        let Some(program) = self.language.program(self.input, term) else { return };
        self.report.tested += 1;
        let recipe = Recipe::plain(&program);
        if superopt_verify::second_opinion(self.input, &recipe, &[]).is_ok() {
            self.found.push((term, operators, superopt_ir::normalise(&recipe.program)));
        }
    }
}
