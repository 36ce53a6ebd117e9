//! Saturates one neighbourhood, extracts its best term, and turns egg's explanation into steps.
//!
//! Every e-node is added from a concrete term, and side conditions are decided on those terms,
//! so a checker that follows the explanation meets exactly the instances that were admitted here.

use crate::cost::{Cost, Goal};
use crate::neighbourhood::{Head, Neighbourhood};
use egg::{CostFunction, EGraph, ENodeOrVar, Extractor, FlatTerm, Id, Language, PatternAst, Searcher, Subst, Var};
use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::derivation::{Context, Reason, Step};
use superopt_ir::dtype::DType;
use superopt_ir::index::Axis;
use superopt_ir::rule::{Bindings, Pattern, Rule};
use superopt_ir::scalar::Func;
use superopt_ir::term::{Term, TermId, Terms};

const MOST_ROUNDS: usize = 12;
const MOST_NODES: usize = 1500;
/// No rule has this name, for it has a space.
const BY_DEFINITION: &str = "by definition";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Operator {
    Leaf(TermId),
    /// The last child of a `Fit`, as `Axis` is of a reduction, so that pattern variables can stand for them.
    Type(DType),
    Axis(Axis),
    Apply(Head),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Node(Operator, Vec<Id>);

impl Language for Node {
    type Discriminant = Operator;

    fn discriminant(&self) -> Operator {
        self.0
    }

    fn matches(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    fn children(&self) -> &[Id] {
        &self.1
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.1
    }
}

struct Graph<'a> {
    egraph: EGraph<Node, ()>,
    around: &'a Neighbourhood,
    ids: FxHashMap<TermId, Id>,
    terms: FxHashMap<Id, TermId>,
}

/// Steps that lead from the neighbourhood's root to a better term, if there is one.
pub fn improve(context: &mut Context, around: &Neighbourhood, goal: Goal, rules: &[Rule]) -> Option<Vec<Step>> {
    let egraph = EGraph::new(()).with_explanations_enabled().without_explanation_length_optimization();
    let mut graph = Graph { egraph, around, ids: FxHashMap::default(), terms: FxHashMap::default() };
    let root = graph.add(&context.terms, around.root);
    for &(read, body) in &around.unfolded {
        graph.equate(&context.terms, read, body, BY_DEFINITION);
    }
    let written = graph.egraph.nodes().to_vec();
    graph.saturate(context, rules);

    let written = written.into_iter().map(|node| node.map_children(|id| graph.egraph.find(id))).collect();
    let pricing = Pricing { graph: &graph, terms: &context.terms, goal, written };
    let (cost, best) = Extractor::new(&graph.egraph, pricing).find_best(root);
    if !goal.is_gain(goal.as_written(&context.terms, around, around.root), cost) {
        return None;
    }
    let best = graph.egraph.add_expr_uncanonical(&best);
    let mut explanation = graph.egraph.explain_id_equivalence(root, best);
    explanation.make_flat_explanation()[1..].iter().map(step_in).collect()
}

impl Graph<'_> {
    fn add(&mut self, terms: &Terms, term: TermId) -> Id {
        if let Some(&known) = self.ids.get(&term) {
            return known;
        }
        let mut node = Node(Operator::Leaf(term), Vec::new());
        if let Some(head) = self.around.head(terms, term) {
            node =
                Node(Operator::Apply(head), terms[term].operands().into_iter().map(|t| self.add(terms, t)).collect());
            let detail = match terms[term] {
                Term::Map(Func::Fit(dtype), _) => Some(Operator::Type(dtype)),
                Term::Reduce(_, axis, _) => Some(Operator::Axis(axis)),
                _ => None,
            };
            node.1.extend(detail.map(|detail| self.egraph.add(Node(detail, Vec::new()))));
        }
        let id = self.egraph.add_uncanonical(node);
        self.ids.insert(term, id);
        self.terms.insert(id, term);
        id
    }

    /// Whether that was news. A class is a function of its free axes, so terms that differ in them stay apart.
    fn equate(&mut self, terms: &Terms, a: TermId, b: TermId, reason: &str) -> bool {
        terms.free(a) == terms.free(b) && {
            let (a, b) = (self.add(terms, a), self.add(terms, b));
            self.egraph.union_trusted(a, b, reason)
        }
    }

    fn saturate(&mut self, context: &mut Context, rules: &[Rule]) {
        let compile = |rule: &Rule| {
            let mut ast = PatternAst::default();
            add_pattern(&mut ast, &mut context.terms, &rule.from);
            egg::Pattern::new(ast)
        };
        let patterns: Vec<egg::Pattern<Node>> = rules.iter().map(compile).collect();
        self.egraph.rebuild();
        for _ in 0..MOST_ROUNDS {
            let mut changed = false;
            for (rule, pattern) in rules.iter().zip(&patterns) {
                let found = pattern.search_with_limit(&self.egraph, MOST_NODES);
                let found: Vec<Bindings> =
                    found.iter().flat_map(|m| &m.substs).map(|s| self.bindings(rule, s)).collect();
                for bindings in found {
                    let Context { terms, analysis, .. } = context;
                    if self.egraph.total_size() < MOST_NODES
                        && rule.admits(terms, analysis, &bindings)
                        && let Some(from) = rule.from.instantiate(terms, &bindings)
                        && let Some(to) = rule.to.instantiate(terms, &bindings)
                    {
                        changed |= self.equate(terms, from, to, &rule.name);
                    }
                }
                self.egraph.rebuild();
            }
            if !changed {
                break;
            }
        }
    }

    fn bindings(&self, rule: &Rule, found: &Subst) -> Bindings {
        let id = |role, slot| found[variable(role, slot)];
        let operator = |role, slot| self.egraph.id_to_node(id(role, slot)).0;
        let dtype = |slot| if let Operator::Type(dtype) = operator(Role::Type, slot) { Some(dtype) } else { None };
        let axis = |slot| if let Operator::Axis(axis) = operator(Role::Axis, slot) { Some(axis) } else { None };
        Bindings {
            values: (0..rule.values.len()).map(|slot| self.terms.get(&id(Role::Value, slot)).copied()).collect(),
            types: (0..rule.types.len()).map(dtype).collect(),
            axes: (0..rule.axes.len()).map(axis).collect(),
        }
    }
}

#[derive(Clone, Copy)]
enum Role {
    Value,
    Type,
    Axis,
}

fn variable(role: Role, slot: usize) -> Var {
    Var::from_u32(slot as u32 * 3 + role as u32)
}

fn add_pattern(ast: &mut PatternAst<Node>, terms: &mut Terms, pattern: &Pattern) -> Id {
    let mut children: Vec<Id> = pattern.operands().iter().map(|part| add_pattern(ast, terms, part)).collect();
    match *pattern {
        Pattern::Value(slot) => return ast.add(ENodeOrVar::Var(variable(Role::Value, slot))),
        Pattern::Const(value) => {
            return ast.add(ENodeOrVar::ENode(Node(Operator::Leaf(terms.constant(value)), children)));
        }
        Pattern::Fit(slot, _) => children.push(ast.add(ENodeOrVar::Var(variable(Role::Type, slot)))),
        Pattern::Reduce(_, slot, _) => children.push(ast.add(ENodeOrVar::Var(variable(Role::Axis, slot)))),
        Pattern::Map(..) => {}
    }
    let head = Head::of_pattern(pattern).expect("leaves have returned");
    ast.add(ENodeOrVar::ENode(Node(Operator::Apply(head), children)))
}

struct Pricing<'a> {
    graph: &'a Graph<'a>,
    terms: &'a Terms,
    goal: Goal,
    written: FxHashSet<Node>,
}

impl CostFunction<Node> for Pricing<'_> {
    type Cost = Cost;

    fn cost<C: FnMut(Id) -> Cost>(&mut self, node: &Node, costs: C) -> Cost {
        let head = match node.0 {
            Operator::Apply(head) => head,
            Operator::Leaf(term) => return self.goal.as_written(self.terms, self.graph.around, term),
            Operator::Type(_) | Operator::Axis(_) => return Cost::default(),
        };
        let Graph { egraph, terms, .. } = self.graph;
        let member = terms[&egraph.lookup(node.clone()).expect("the node is the e-graph's")];
        let extent = match egraph.id_to_node(node.1[node.1.len() - 1]).0 {
            Operator::Axis(axis) => axis.extent,
            _ => 0,
        };
        let operands: Vec<Cost> = node.1.iter().copied().map(costs).collect();
        self.goal.node(head, [crate::volume(self.terms, member), extent], &operands, !self.written.contains(node))
    }
}

/// The one rewrite that a term of a flat explanation is marked with.
fn step_in(term: &FlatTerm<Node>) -> Option<Step> {
    let by = match (term.forward_rule.map(|name| name.as_str()), term.backward_rule.map(|name| name.as_str())) {
        (Some(BY_DEFINITION), _) => Reason::Unfold,
        (_, Some(BY_DEFINITION)) => Reason::Fold,
        (Some(name), _) => Reason::Rule(name.into()),
        (_, Some(name)) => Reason::Reversed(name.into()),
        (None, None) => {
            let (operand, mut step) = term.children.iter().enumerate().find_map(|(at, t)| Some((at, step_in(t)?)))?;
            step.path.insert(0, operand);
            return Some(step);
        }
    };
    Some(Step { path: Vec::new(), by })
}
