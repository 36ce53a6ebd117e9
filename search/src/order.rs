//! Puts a program's definitions in an order that follows from their DAG alone, and in which what could share a kernel
//! is adjacent.
//!
//! Ties go to the earlier output and the earlier operand, never to a name or to a place in the file.

use petgraph::Direction::{Incoming, Outgoing};
use petgraph::algo::toposort;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::hash::Hash;
use superopt_ir::dtype::Kind;
use superopt_ir::fusion::Product;
use superopt_ir::program::{Definition, Program};
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// The ratio of sizes at which it matters more that the larger tensor stays on chip.
pub const MUCH_LARGER: u64 = 4;

#[derive(Clone, Copy, Default, PartialEq)]
enum Role {
    #[default]
    Given,
    /// An input in another layout, which is there to be stored.
    Copy,
    Pointwise,
    Reduction,
    Product,
}

/// A tensor.
#[derive(Default)]
struct Node {
    role: Role,
    elements: u64,
    /// The longest ways to it from an input, and from it to an output.
    depth: usize,
    height: usize,
    /// It is made of integers and truth values alone, as a mask is.
    is_discrete: bool,
}

/// An edge leads from a tensor to one that must come before it.
struct Dag(DiGraph<Node, ()>);

/// An order under construction.
struct Placement<'a> {
    dag: &'a Dag,
    order: Vec<NodeIndex>,
    is_placed: Vec<bool>,
    /// For each tensor, how many of its operands are not placed.
    missing: Vec<usize>,
    /// For each tensor, the reductions and products of it that could be placed now.
    ready: Vec<Vec<NodeIndex>>,
}

/// The same program, with its definitions and its terms in order. `waits` are those of `Settings`.
pub fn ordered(program: &Program, waits: &[(usize, usize)]) -> Program {
    let definitions: FxHashMap<_, _> = program.definitions.iter().map(|own| (node(own.tensor), own)).collect();
    let (mut terms, mut copies) = (Terms::default(), FxHashMap::default());
    let mut copy = |definition: &Definition| {
        for part in parts(&program.terms, definition.body) {
            let term = &program.terms[part];
            let copy =
                if term.operands().is_empty() { term.clone() } else { term.rebuilt(|own| copies[&own], |_| None) };
            copies.insert(part, terms.intern(copy));
        }
        Definition { body: copies[&definition.body], ..definition.clone() }
    };
    let order = Dag::new(program, waits).order(&program.outputs);
    let definitions = order.iter().filter_map(|tensor| Some(copy(definitions.get(tensor)?))).collect();
    let Program { tensors, inputs, outputs, .. } = program;
    Program { tensors: tensors.clone(), terms, inputs: inputs.clone(), definitions, outputs: outputs.clone() }
}

/// A term and all below it, operands first and from left to right, whatever their handles.
pub fn parts(terms: &Terms, term: TermId) -> Vec<TermId> {
    depth_first(vec![term], |part| terms[part].operands())
}

/// Each item comes after those below it.
fn depth_first<T: Copy + Eq + Hash>(roots: Vec<T>, below: impl Fn(T) -> Vec<T>) -> Vec<T> {
    let (mut order, mut seen) = (Vec::new(), FxHashSet::default());
    let mut stack = Vec::from_iter(roots.into_iter().rev().map(|root| (root, false)));
    while let Some((item, is_finished)) = stack.pop() {
        if is_finished {
            order.push(item);
        } else if seen.insert(item) {
            stack.push((item, true));
            stack.extend(below(item).into_iter().rev().map(|own| (own, false)));
        }
    }
    order
}

fn node(tensor: TensorId) -> NodeIndex {
    NodeIndex::new(tensor.0 as usize)
}

impl Dag {
    fn new(program: &Program, waits: &[(usize, usize)]) -> Dag {
        let mut graph = DiGraph::new();
        for tensor in &program.tensors {
            let is_discrete = tensor.dtype.kind() != Kind::Real;
            graph.add_node(Node { elements: tensor.elements(), is_discrete, ..Node::default() });
        }
        for &Definition { tensor, body, .. } in &program.definitions {
            graph[node(tensor)].role = match program.terms[body] {
                _ if Product::of(&program.terms, body).is_some() => Role::Product,
                Term::Reduce(..) | Term::Scan(_) => Role::Reduction,
                Term::Read(read, ..)
                    if program.inputs.contains(&read)
                        && !program.outputs.contains(&tensor)
                        && program.terms[body].operands().is_empty() =>
                {
                    Role::Copy
                }
                _ => Role::Pointwise,
            };
            let read = |part| if let Term::Read(own, ..) = program.terms[part] { Some(node(own)) } else { None };
            let mut seen = FxHashSet::default();
            for operand in parts(&program.terms, body).into_iter().filter_map(read).filter(|&own| seen.insert(own)) {
                graph.add_edge(node(tensor), operand, ());
            }
        }
        for &(input, output) in waits {
            graph.update_edge(node(program.inputs[input]), node(program.outputs[output]), ());
        }
        let readers_first = toposort(&graph, None).expect("an update's rows do not depend on its result");
        for &own in &readers_first {
            let readers = graph.neighbors_directed(own, Incoming);
            graph[own].height = readers.map(|reader| graph[reader].height + 1).max().unwrap_or(0);
        }
        for &own in readers_first.iter().rev() {
            graph[own].depth = graph.neighbors(own).map(|operand| graph[operand].depth + 1).max().unwrap_or(0);
            graph[own].is_discrete &= graph.neighbors(own).all(|operand| graph[operand].is_discrete);
        }
        Dag(graph)
    }

    /// Depth first. An early output goes first, so that it stays with its layer. Of the operands, copies, reductions
    /// of masks and then the deepest go first, so that the others are computed just before they are read.
    fn walk(&self, outputs: &[TensorId]) -> Vec<NodeIndex> {
        let mut outputs = Vec::from_iter(outputs.iter().copied().map(node));
        outputs.sort_by_key(|&output| self.0[output].depth);
        depth_first(outputs, |own| {
            // Neighbours come latest first.
            let mut operands = Vec::from_iter(self.0.neighbors(own));
            operands.reverse();
            operands.sort_by_key(|&operand| {
                let Node { role, depth, elements, is_discrete, .. } = self.0[operand];
                (role != Role::Copy, !(is_discrete && role == Role::Reduction), Reverse(depth), elements)
            });
            operands
        })
    }

    /// The walk, in which each definition brings its companions and its epilogue along.
    fn order(&self, outputs: &[TensorId]) -> Vec<NodeIndex> {
        let walk = self.walk(outputs);
        let rank: FxHashMap<NodeIndex, usize> = walk.iter().copied().zip(0..).collect();
        let mut placement = Placement::new(self);
        for &next in &walk {
            if placement.is_placed[next.index()] {
                continue;
            }
            let mut together = placement.companions(next);
            together.sort_by_key(|&own| {
                let is_small = own != next && self.0[own].role == Role::Reduction;
                (!is_small, Reverse(self.0[own].height), rank.get(&own))
            });
            together.dedup();
            for first in together {
                let mut waiting = vec![first];
                while let Some(tensor) = waiting.pop() {
                    placement.place(tensor);
                    let mut epilogue = placement.epilogue(tensor);
                    epilogue.sort_by_key(|own| Reverse(rank.get(own)));
                    waiting.extend(epilogue);
                }
            }
        }
        placement.order
    }

    /// Whether it is a product whose result can wait in memory while others are computed.
    fn is_modest_product(&self, own: NodeIndex) -> bool {
        let operands = self.0.neighbors(own).map(|operand| self.0[operand].elements).fold(0, u64::saturating_add);
        self.0[own].role == Role::Product && self.0[own].elements / MUCH_LARGER < operands
    }
}

impl<'a> Placement<'a> {
    fn new(dag: &'a Dag) -> Self {
        let (graph, count) = (&dag.0, dag.0.node_count());
        let missing = graph.node_indices().map(|own| graph.neighbors(own).count()).collect();
        let mut placement =
            Placement { dag, order: Vec::new(), is_placed: vec![false; count], missing, ready: vec![vec![]; count] };
        graph.externals(Outgoing).filter(|&own| graph[own].role == Role::Given).for_each(|own| placement.place(own));
        placement
    }

    fn place(&mut self, own: NodeIndex) {
        let graph = &self.dag.0;
        self.order.push(own);
        self.is_placed[own.index()] = true;
        for reader in graph.neighbors_directed(own, Incoming) {
            self.missing[reader.index()] -= 1;
            if self.missing[reader.index()] == 0 && matches!(graph[reader].role, Role::Reduction | Role::Product) {
                graph.neighbors(reader).for_each(|operand| self.ready[operand.index()].push(reader));
            }
        }
    }

    /// `next`, and what shares an operand with it: products beside a product, which could share a launch, and much
    /// smaller reductions, which would otherwise come between it and its readers.
    fn companions(&mut self, next: NodeIndex) -> Vec<NodeIndex> {
        let (dag, mut together) = (self.dag, vec![next]);
        let is_product = dag.is_modest_product(next);
        for operand in dag.0.neighbors(next) {
            let ready = &mut self.ready[operand.index()];
            ready.retain(|own| !self.is_placed[own.index()]);
            together.extend(ready.iter().filter(|&&own| match dag.0[own].role {
                Role::Reduction => dag.0[own].elements < dag.0[next].elements / MUCH_LARGER,
                _ => is_product && dag.is_modest_product(own),
            }));
        }
        together
    }

    /// A tensor's readers, if all are pointwise, no larger, and could be placed now. Only a product may have several.
    fn epilogue(&self, own: NodeIndex) -> Vec<NodeIndex> {
        let graph = &self.dag.0;
        let readers = Vec::from_iter(graph.neighbors_directed(own, Incoming));
        let follows = |&reader: &NodeIndex| {
            let is_light = graph[reader].role == Role::Pointwise && graph[reader].elements <= graph[own].elements;
            is_light && self.missing[reader.index()] == 0
        };
        let are_few = readers.len() == 1 || graph[own].role == Role::Product;
        if are_few && readers.iter().all(follows) { readers } else { Vec::new() }
    }
}
