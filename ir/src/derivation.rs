//! How a variant follows from a program: for each definition that changed, a chain of steps on its body.
//!
//! A step names a place and a reason and holds no term. Following it recomputes the match, the side conditions and
//! the result, so no chain, wherever it came from, can lead to an unequal term.

use crate::index::{Axis, Index};
use crate::law::Law;
use crate::layout::Layout;
use crate::program::{Definition, Program};
use crate::rule::{Analysis, Rule, Tier};
use crate::term::{TensorId, Term, TermId, Terms};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Derivation {
    pub chains: Vec<Chain>,
    /// What the variant does last, after the chains have given its definitions.
    #[serde(default)]
    pub layouts: Vec<Layout>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Chain {
    pub tensor: TensorId,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    /// Which operand to enter at each level, from the root down.
    pub path: Vec<usize>,
    pub by: Reason,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Rule(String),
    /// A rule from right to left.
    Reversed(String),
    /// A read becomes its tensor's definition.
    Unfold,
    /// What an earlier step of the chain unfolded becomes the read again.
    Fold,
    Law(Law),
}

/// A program's definitions and facts, with an arena that extends its own.
pub struct Context<'a> {
    pub program: &'a Program,
    pub terms: Terms,
    pub analysis: Analysis,
    definitions: FxHashMap<TensorId, &'a Definition>,
}

impl Step {
    pub fn at_root(law: Law) -> Step {
        Step { path: Vec::new(), by: Reason::Law(law) }
    }

    pub fn is_law(&self) -> bool {
        matches!(self.by, Reason::Law(_))
    }
}

impl Derivation {
    pub fn laws(&self) -> impl Iterator<Item = &Law> {
        let steps = self.chains.iter().flat_map(|chain| &chain.steps);
        steps.filter_map(|step| if let Reason::Law(law) = &step.by { Some(law) } else { None })
    }

    pub fn uses_laws(&self) -> bool {
        self.laws().next().is_some()
    }

    /// Those of `rules` that a step names.
    pub fn uses<'a>(&self, rules: &'a [Rule]) -> impl Iterator<Item = &'a Rule> {
        let steps = || self.chains.iter().flat_map(|chain| &chain.steps);
        rules.iter().filter(move |rule| {
            steps().any(|step| matches!(&step.by, Reason::Rule(name) | Reason::Reversed(name) if *name == rule.name))
        })
    }
}

impl<'a> Context<'a> {
    pub fn new(program: &'a Program) -> Self {
        let mut terms = program.terms.clone();
        let analysis = Analysis::new(program, &mut terms);
        let definitions = program.definitions.iter().map(|definition| (definition.tensor, definition)).collect();
        Context { program, terms, analysis, definitions }
    }

    pub fn definition(&self, tensor: TensorId) -> Option<&'a Definition> {
        self.definitions.get(&tensor).copied()
    }

    /// The body that a read of a defined tensor stands for. Its binder is named after the read's last axis,
    /// so that sums side by side share a name and nested ones do not.
    pub fn unfold(&mut self, read: TermId) -> Option<TermId> {
        let Term::Read(tensor, indices, _) = self.terms[read].clone() else { return None };
        let definition = self.definition(tensor)?;
        let mut values: Vec<(Axis, Index)> = definition.axes.iter().copied().zip(indices).collect();
        let Term::Reduce(monoid, binder, body) = self.terms[definition.body] else {
            return Some(self.terms.substitute(definition.body, &values));
        };
        let name = self.terms.free(read).iter().map(|axis| axis.name + 1).max().unwrap_or(0);
        values.insert(0, (binder, Axis { name, ..binder }.into()));
        let body = self.terms.substitute(body, &values);
        Some(self.terms.intern(Term::Reduce(monoid, Axis { name, ..binder }, body)))
    }

    /// `body` and the term after each step, or the position of the first wrong step and what is wrong with it.
    pub fn follow(&mut self, body: TermId, steps: &[Step], rules: &[Rule]) -> Result<Vec<TermId>, (usize, String)> {
        let (mut chain, mut unfolded) = (vec![body], FxHashMap::default());
        for (position, step) in steps.iter().enumerate() {
            let result = self.step(chain[position], step, rules, &mut unfolded);
            let explain = |(fault, at)| (position, format!("{fault} {}", self.terms.show(at, &self.program.tensors)));
            chain.push(result.map_err(explain)?);
        }
        Ok(chain)
    }

    /// The term after one step, if that is right.
    pub fn try_step(&mut self, body: TermId, step: &Step, rules: &[Rule]) -> Option<TermId> {
        self.step(body, step, rules, &mut FxHashMap::default()).ok()
    }

    /// The term after one step, or what is wrong and with which part of the term.
    fn step(
        &mut self,
        mut term: TermId,
        step: &Step,
        rules: &[Rule],
        unfolded: &mut FxHashMap<TermId, TermId>,
    ) -> Result<TermId, (&'static str, TermId)> {
        let mut above = Vec::new();
        for &operand in &step.path {
            above.push((term, operand));
            term = *self.terms[term].arguments().get(operand).ok_or(("its path leaves the term", term))?;
        }
        let result = match &step.by {
            Reason::Rule(name) => self.apply(name, false, term, rules),
            Reason::Reversed(name) => self.apply(name, true, term, rules),
            Reason::Unfold => self.unfold(term).ok_or("there is no read of a defined tensor at"),
            Reason::Fold => unfolded.get(&term).copied().ok_or("no earlier step unfolded"),
            Reason::Law(law) => law.apply(self, term),
        };
        let mut result = result.map_err(|fault| (fault, term))?;
        if step.by == Reason::Unfold {
            unfolded.insert(result, term);
        }
        for (parent, operand) in above.into_iter().rev() {
            let mut parent = self.terms[parent].clone();
            match &mut parent {
                Term::Map(_, args) => args[operand] = result,
                Term::Reduce(_, _, body) => *body = result,
                Term::Scan(scan) => scan.elements[operand] = result,
                _ => unreachable!("the path went through it"),
            }
            result = self.terms.intern(parent);
        }
        Ok(result)
    }

    fn apply(&mut self, name: &str, reversed: bool, term: TermId, rules: &[Rule]) -> Result<TermId, &'static str> {
        let rule = rules.iter().find(|rule| rule.name == name && rule.tier != Tier::ProofOnly);
        let rule = rule.ok_or("there is no such rule that may rewrite")?;
        if reversed && !rule.is_reversible() {
            return Err("the rule cannot be reversed at");
        }
        let (from, to) = if reversed { (&rule.to, &rule.from) } else { (&rule.from, &rule.to) };
        let mut bindings = rule.unbound();
        if !from.matches(&self.terms, term, &mut bindings) {
            return Err("the rule does not match");
        }
        if !rule.admits(&mut self.terms, &mut self.analysis, &bindings) {
            return Err("a side condition fails for");
        }
        to.instantiate(&mut self.terms, &bindings).ok_or("the rule leaves a variable open at")
    }
}

impl Terms {
    /// Copies a term from another arena, with constants folded.
    pub fn import(&mut self, from: &Terms, term: TermId) -> TermId {
        let mut copies = FxHashMap::default();
        for part in from.reachable([term]) {
            let copy = from[part].rebuilt(|operand| copies[&operand], |_| None);
            copies.insert(part, self.add(copy));
        }
        copies[&term]
    }

    /// The term with constants folded and each binder named by how many lie below it,
    /// so that terms which differ only in their binders' names become one.
    pub fn with_standard_binders(&mut self, term: TermId) -> TermId {
        let mut done: FxHashMap<TermId, (TermId, u32)> = FxHashMap::default();
        for part in self.reachable([term]) {
            let mut height = self[part].operands().iter().map(|operand| done[operand].1).max().unwrap_or(0);
            let mut copy = self[part].rebuilt(|operand| done[&operand].0, |_| None);
            if let Term::Reduce(_, binder, body) = &mut copy {
                let standard = Axis { name: u32::MAX - height, ..*binder };
                if !self.free(*body).contains(&standard) {
                    *body = self.substitute(*body, &[(*binder, standard.into())]);
                    *binder = standard;
                }
                height += 1;
            }
            if let Term::Scan(scan) = &mut copy {
                let standard = Axis { name: u32::MAX - height, ..scan.binder };
                if scan.elements.iter().all(|&element| !self.free(element).contains(&standard)) {
                    **scan = scan.rebound(self, standard);
                }
                height += 1;
            }
            done.insert(part, (self.add(copy), height));
        }
        done[&term].0
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Rule(name) => write!(f, "{}", name.escape_debug()),
            Self::Reversed(name) => write!(f, "{}, reversed", name.escape_debug()),
            Self::Unfold => f.write_str("unfold"),
            Self::Fold => f.write_str("fold"),
            Self::Law(law) => law.fmt(f),
        }
    }
}
