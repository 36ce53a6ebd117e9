//! Cuts a kernel down to some statements of interest and the integer arithmetic that leads to them.

use super::affine::affine_by;
use super::given::Given;
use super::verdict::{Checked, unknown};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::mem::discriminant;
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Element, Expr, Kernel, Stmt, Ty, VarId};
use superopt_ir::thread_walk::noted;

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Apply(Func),
    Quotient,
    Remainder,
    Xor,
}

/// An expression with its types looked up. Truth values are 0 and 1.
pub(super) enum Code {
    Constant(i64),
    /// A variable, or after those the thread, the block and the warp.
    Slot(usize),
    Binary {
        operation: Operation,
        is_narrow: bool,
        operands: Box<[Code; 2]>,
    },
    Select(Box<[Code; 3]>),
}

impl Code {
    /// Marks the slots that it reads. Gives `None` for an expression that depends on data.
    fn new(kernel: &Kernel, expr: &Expr, read: &mut Vec<usize>) -> Option<Code> {
        let ty = kernel.type_of(expr);
        let mut slot = |slot| {
            read.push(slot);
            Some(Code::Slot(slot))
        };
        let (operation, second) = match expr {
            Expr::Bool(value) => return Some(Code::Constant((*value).into())),
            Expr::I32(value) => return Some(Code::Constant((*value).into())),
            Expr::I64(value) => return Some(Code::Constant(*value)),
            _ if matches!(ty, Ty::F32 | Ty::Word) => return None,
            Expr::Var(var) => return slot(var.0 as usize),
            Expr::Thread => return slot(kernel.vars.len()),
            Expr::Block => return slot(kernel.vars.len() + 1),
            Expr::Warp => return slot(kernel.vars.len() + 2),
            Expr::Resize(Ty::I64, value) | Expr::Noted(value, _) => return Code::new(kernel, value, read),
            Expr::Resize(..) => (Operation::Apply(Func::Add), 0),
            Expr::Quotient(_, by) => (Operation::Quotient, *by),
            Expr::Remainder(_, by) => (Operation::Remainder, *by),
            Expr::Xor(..) => (Operation::Xor, 0),
            Expr::Apply(Func::Not, _) if ty == Ty::Bool => (Operation::Xor, 1),
            Expr::Apply(func, _) if !matches!(func, Func::Cast(_) | Func::Fit(_)) => (Operation::Apply(*func), 0),
            _ => return None,
        };
        let mut operands =
            expr.operands().map(|operand| Code::new(kernel, operand, read)).collect::<Option<Vec<_>>>()?;
        operands.extend((operands.len() == 1).then_some(Code::Constant(second)));
        match operation {
            Operation::Apply(Func::Select) => Some(Code::Select(operands.try_into().ok()?)),
            _ => Some(Code::Binary { operation, is_narrow: ty == Ty::I32, operands: operands.try_into().ok()? }),
        }
    }
}

/// A statement of a slice.
pub(super) struct Node<'k> {
    pub stmt: &'k Stmt,
    pub note: Option<&'k Element>,
    pub is_wanted: bool,
    pub operands: Vec<Code>,
    /// The slots that each operand reads.
    reads: Vec<Vec<usize>>,
    pub bodies: Vec<Vec<Node<'k>>>,
    /// An unrolled loop that this node stands for. Its operands are then all the values that the loop depends on.
    pub folded: Option<Box<Node<'k>>>,
}

/// The operands of a statement of interest, which must be a loop's bounds or a branch's condition if it is one.
pub(super) type Wanted<'k, 'w> = &'w dyn Fn(&'k Stmt) -> Option<Vec<&'k Expr>>;

/// The wanted statements of a kernel, with the loops and branches around them and the variables that they need.
/// Whoever runs it sets the `given` variables.
pub(super) fn slice<'k>(kernel: &'k Kernel, wanted: Wanted<'k, '_>, given: &[Given]) -> Checked<'k, Vec<Node<'k>>> {
    let mut needed = vec![false; kernel.vars.len() + 3];
    loop {
        let before = needed.clone();
        let nodes = prune(kernel, &kernel.body, (wanted, given), &mut needed)?;
        if needed == before {
            return Ok(nodes);
        }
    }
}

pub(super) fn control_operands(stmt: &Stmt) -> Option<Vec<&Expr>> {
    match stmt {
        Stmt::For { from, to, .. } => Some(vec![from, to]),
        Stmt::If { condition, .. } => Some(vec![condition]),
        _ => None,
    }
}

fn prune<'k>(
    kernel: &Kernel,
    body: &'k [Stmt],
    (wanted, given): (Wanted<'k, '_>, &[Given]),
    needed: &mut [bool],
) -> Checked<'k, Vec<Node<'k>>> {
    const DATA: &str = "an address, a loop or a branch depends on data";
    let mut nodes = Vec::new();
    for (stmt, note) in noted(body).rev() {
        let bodies = stmt
            .bodies()
            .into_iter()
            .map(|body| prune(kernel, body, (wanted, given), needed))
            .collect::<Checked<Vec<_>>>()?;
        let own = wanted(stmt);
        let is_wanted = own.is_some();
        let exprs = own.or_else(|| match stmt {
            Stmt::Let(var, _) if given.iter().any(|(own, _)| own == var) => None,
            Stmt::Let(var, value) | Stmt::Assign(var, value) if needed[var.0 as usize] => Some(vec![value]),
            _ => control_operands(stmt).filter(|_| bodies.iter().any(|body| !body.is_empty())),
        });
        if matches!(stmt, Stmt::ShuffleXor { into, .. } if needed[into.0 as usize]) {
            return unknown(stmt, DATA);
        }
        let Some(exprs) = exprs else { continue };
        let mut reads = vec![Vec::new(); exprs.len()];
        let operands = exprs.iter().zip(&mut reads).map(|(expr, read)| Code::new(kernel, expr, read)).collect();
        let Some(operands) = operands else { return unknown(stmt, DATA) };
        reads.iter().flatten().for_each(|&slot| needed[slot] = true);
        nodes.push(Node { stmt, note, is_wanted, operands, reads, bodies, folded: None });
    }
    nodes.reverse();
    Ok(nodes)
}

/// The node and all below it, each before its own.
fn descendants<'a, 'k>(roots: &'a [Node<'k>]) -> Vec<&'a Node<'k>> {
    let mut nodes: Vec<&Node> = roots.iter().collect();
    let mut next = 0;
    while let Some(node) = nodes.get(next) {
        nodes.extend(node.bodies.iter().flatten().chain(node.folded.as_deref()));
        next += 1;
    }
    nodes
}

pub(super) fn reads(slice: &[Node], var: VarId) -> bool {
    descendants(slice).iter().any(|node| node.reads.iter().flatten().any(|&slot| slot == var.0 as usize))
}

/// Makes one wanted node of each unrolled loop that changes nothing outside itself and holds wanted statements of just
/// one kind, which `may_fold` accepts. The node has the first of them as its statement.
pub(super) fn fold_loops(nodes: &mut [Node], may_fold: fn(&Stmt) -> bool) {
    for node in nodes {
        let inside = descendants(std::slice::from_ref(node));
        let (wanted, others): (Vec<&Node>, Vec<&Node>) = inside.iter().partition(|node| node.is_wanted);
        let is_pure =
            |node: &&Node| matches!(node.stmt, Stmt::Let(..) | Stmt::If { .. } | Stmt::For { unroll: true, .. });
        let first = wanted.first().map(|node| node.stmt).filter(|&first| {
            let is_alike = |node: &&Node| discriminant(node.stmt) == discriminant(first);
            matches!(node.stmt, Stmt::For { .. })
                && may_fold(first)
                && wanted.iter().all(is_alike)
                && others.iter().all(is_pure)
        });
        let Some(stmt) = first else {
            node.bodies.iter_mut().for_each(|body| fold_loops(body, may_fold));
            continue;
        };
        let declares = |node: &&Node, slot| matches!(node.stmt, Stmt::Let(var, _) | Stmt::For { var, .. } if var.0 as usize == slot);
        let read: BTreeSet<usize> = inside.iter().flat_map(|node| node.reads.iter().flatten().copied()).collect();
        let free = read.into_iter().filter(|&slot| !others.iter().any(|node| declares(node, slot)));
        let (operands, reads, bodies) = (free.map(Code::Slot).collect(), Vec::new(), Vec::new());
        let whole = Node { stmt, note: None, is_wanted: true, operands, reads, bodies, folded: None };
        let folded = std::mem::replace(node, whole);
        node.folded = Some(folded.into());
    }
}

/// The indices through which alone the block's number enters a slice, if its first statements declare them all.
pub(super) fn block_digits(kernel: &Kernel, slice: &[Node]) -> Option<Vec<Index>> {
    fn index(expr: &Expr, block: Axis, known: &FxHashMap<VarId, Index>) -> Option<Index> {
        match expr {
            Expr::Block => Some(block.into()),
            Expr::Var(var) => known.get(var).cloned(),
            _ => affine_by(expr, |operand| index(operand, block, known)),
        }
    }
    let (block, number) = (Axis { name: 0, extent: kernel.blocks.into() }, VarId(kernel.vars.len() as u32 + 1));
    let (mut known, mut rest) = (FxHashMap::default(), slice);
    while let [node @ Node { stmt: Stmt::Let(var, value), .. }, later @ ..] = rest {
        if known.keys().chain([&number]).any(|&own| reads(std::slice::from_ref(node), own)) {
            known.insert(*var, index(value, block, &known)?);
        } else {
            known.remove(var);
        }
        rest = later;
    }
    let used = known.into_iter().filter(|(var, _)| reads(rest, *var));
    (!reads(rest, number)).then(|| used.map(|(_, digit)| digit).collect())
}

/// The statements of a slice, other than declarations, that have an operand computed from the block's number.
pub(super) fn depending_on_block<'k>(kernel: &Kernel, slice: &[Node<'k>]) -> Vec<&'k Stmt> {
    let mut nodes = descendants(slice);
    let mut depends: Vec<bool> = (0..kernel.vars.len() + 3).map(|slot| slot == kernel.vars.len() + 1).collect();
    while let Some(var) = nodes.iter().find_map(|node| match node.stmt {
        Stmt::Let(var, _) | Stmt::Assign(var, _) | Stmt::For { var, .. } if !depends[var.0 as usize] => {
            node.reads[0].iter().any(|&slot| depends[slot]).then_some(var)
        }
        _ => None,
    }) {
        depends[var.0 as usize] = true;
    }
    nodes.retain(|node| !matches!(node.stmt, Stmt::Let(..) | Stmt::Assign(..)));
    nodes.iter().filter(|node| node.reads.iter().flatten().any(|&slot| depends[slot])).map(|node| node.stmt).collect()
}
