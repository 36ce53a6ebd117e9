//! The part of a program that one e-graph sees: a body, and the definitions that it may unfold.

use crate::cost::Goal;
use crate::tensors_read;
use rustc_hash::FxHashMap;
use superopt_ir::derivation::Context;
use superopt_ir::dtype::Kind;
use superopt_ir::index::Axis;
use superopt_ir::rule::{Facts, Pattern, Rule};
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::{Term, TermId, Terms};

/// The most nodes in a neighbourhood, written out as a tree.
const LARGEST: usize = 96;
const MOST_UNFOLDED: usize = 6;

/// An operator, without its type or axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Head {
    Map(Func),
    Fit,
    Reduce(Monoid),
}

pub struct Neighbourhood {
    pub root: TermId,
    /// The operators that rules mention. A term with any other is a leaf.
    heads: Vec<Head>,
    /// Reads, each with the body that it stands for.
    pub unfolded: Vec<(TermId, TermId)>,
    /// The tree in preorder, where an unfolded read has its body as its one child.
    nodes: Vec<TermId>,
}

/// All that saturation can tell about a neighbourhood, so equal shapes are rewritten by the same steps.
#[derive(PartialEq, Eq, Hash)]
pub struct Shape(Vec<(usize, Detail)>);

#[derive(PartialEq, Eq, Hash)]
enum Detail {
    Map(Func),
    Reduce(Monoid, Axis),
    Leaf { free: Vec<Axis>, facts: Facts, value: Option<Scalar>, is_unfolded: bool },
}

impl Head {
    pub fn of_pattern(pattern: &Pattern) -> Option<Head> {
        match pattern {
            Pattern::Map(func, _) => Some(Self::Map(*func)),
            Pattern::Fit(..) => Some(Self::Fit),
            Pattern::Reduce(monoid, ..) => Some(Self::Reduce(*monoid)),
            _ => None,
        }
    }

    pub fn of(terms: &Terms, term: TermId) -> Option<Head> {
        match terms[term] {
            _ if terms.kind(term) != Kind::Real => None,
            Term::Map(Func::Fit(_), _) => Some(Self::Fit),
            Term::Map(func, _) => Some(Self::Map(func)),
            Term::Reduce(monoid, ..) => Some(Self::Reduce(monoid)),
            _ => None,
        }
    }
}

fn heads_of(pattern: &Pattern) -> Vec<Head> {
    let mut heads: Vec<Head> = pattern.parts().into_iter().filter_map(Head::of_pattern).collect();
    heads.sort_unstable();
    heads
}

impl Neighbourhood {
    /// Nothing, if the body is too large or no rule could do more there than shuffle operands.
    pub fn new(context: &mut Context, root: TermId, goal: Goal, rules: &[Rule], readers: &[u32]) -> Option<Self> {
        if goal == Goal::Delay && Head::of(&context.terms, root) != Some(Head::Reduce(Monoid::Sum)) {
            return None;
        }
        let heads = rules.iter().flat_map(|rule| [&rule.from, &rule.to]).flat_map(heads_of).collect();
        let mut around = Neighbourhood { root, heads, unfolded: Vec::new(), nodes: Vec::new() };
        around.nodes = around.tree(&context.terms)?;
        let mut position = 0;
        while position < around.nodes.len() && around.unfolded.len() < MOST_UNFOLDED {
            let read = around.nodes[position];
            if around.body_of(read).is_none()
                && is_worth_unfolding(context, read, goal, readers)
                && let Some(body) = context.unfold(read)
                && !context.terms.is_bulky(&context.terms.reachable([body]))
            {
                around.unfolded.push((read, body));
                match around.tree(&context.terms) {
                    Some(nodes) => around.nodes = nodes,
                    None => _ = around.unfolded.pop(),
                }
            }
            position += 1;
        }
        around.is_promising(&context.terms, goal, rules).then_some(around)
    }

    /// The operator of a term that is not a leaf.
    pub fn head(&self, terms: &Terms, term: TermId) -> Option<Head> {
        Head::of(terms, term).filter(|head| self.heads.contains(head))
    }

    pub fn body_of(&self, read: TermId) -> Option<TermId> {
        self.unfolded.iter().find(|(known, _)| *known == read).map(|(_, body)| *body)
    }

    pub fn place(&self, term: TermId) -> Option<usize> {
        self.nodes.iter().position(|&node| node == term)
    }

    fn tree(&self, terms: &Terms) -> Option<Vec<TermId>> {
        let (mut nodes, mut stack) = (Vec::new(), vec![self.root]);
        while let Some(term) = stack.pop() {
            nodes.push(term);
            if nodes.len() > LARGEST {
                return None;
            }
            match self.head(terms, term) {
                Some(_) => stack.extend(terms[term].operands().into_iter().rev()),
                None => stack.extend(self.body_of(term)),
            }
        }
        Some(nodes)
    }

    fn is_promising(&self, terms: &Terms, goal: Goal, rules: &[Rule]) -> bool {
        let present: Vec<Head> = self.nodes.iter().filter_map(|&node| self.head(terms, node)).collect();
        let count = |heads: &[Head], head: &Head| heads.iter().filter(|other| *other == head).count();
        let could_change_work = |rule: &Rule| {
            let needed = heads_of(&rule.from);
            let only_shuffles = rule.axes.is_empty() && needed == heads_of(&rule.to);
            !only_shuffles && needed.iter().all(|head| count(&needed, head) <= count(&present, head))
        };
        let has_free_part = || match terms[self.root] {
            Term::Reduce(_, binder, _) => self.nodes[1..].iter().any(|&node| !terms.free(node).contains(&binder)),
            _ => false,
        };
        rules.iter().any(could_change_work) && (goal != Goal::Delay || has_free_part())
    }

    pub fn shape(&self, context: &mut Context) -> Shape {
        let (terms, mut first_seen) = (&context.terms, FxHashMap::default());
        let describe = |(position, &node): (usize, &TermId)| {
            let detail = match (self.head(terms, node), &terms[node]) {
                (Some(_), Term::Map(func, _)) => Detail::Map(*func),
                (Some(_), Term::Reduce(monoid, axis, _)) => Detail::Reduce(*monoid, *axis),
                _ => Detail::Leaf {
                    free: terms.free(node).to_vec(),
                    facts: context.analysis.facts(terms, node),
                    value: terms.as_constant(node),
                    is_unfolded: self.body_of(node).is_some(),
                },
            };
            (*first_seen.entry(node).or_insert(position), detail)
        };
        Shape(self.nodes.iter().enumerate().map(describe).collect())
    }

    /// The elements of the largest tensor that is read.
    pub fn largest(&self, context: &Context) -> u64 {
        let bodies = self.unfolded.iter().map(|(_, body)| *body).chain([self.root]);
        let tensors = bodies.flat_map(|body| tensors_read(&context.terms, body));
        tensors.map(|tensor| context.program.tensor(tensor).elements()).max().unwrap_or(0)
    }
}

/// Factors hide in products. Any other definition pays to unfold only if that makes it unnecessary.
fn is_worth_unfolding(context: &Context, read: TermId, goal: Goal, readers: &[u32]) -> bool {
    let Term::Read(tensor, ..) = context.terms[read] else { return false };
    let head = context.definition(tensor).and_then(|definition| Head::of(&context.terms, definition.body));
    match (goal, head) {
        (Goal::Delay, head) => head == Some(Head::Map(Func::Mul)),
        (_, Some(Head::Map(Func::Mul | Func::Add) | Head::Reduce(Monoid::Sum))) => readers[tensor.0 as usize] == 1,
        _ => false,
    }
}
