//! Builds a variant: follows each chain, and cuts the term that it ends in back into definitions of the front end's form.

use crate::tensors_read;
use rustc_hash::FxHashMap;
use superopt_ir::derivation::{Context, Derivation};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::normalise::inline_all;
use superopt_ir::program::{Definition, Program, Tensor};
use superopt_ir::rule::Rule;
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// The variant that a derivation leads to. It is the checker's job to confirm that.
pub fn apply(program: &Program, derivation: &Derivation, rules: &[Rule]) -> Result<Program, String> {
    if derivation.chains.is_empty() {
        Ok(program.clone())
    } else {
        build(&mut Context::new(program), derivation, rules)
    }
}

/// The program whose only output is `term`, over the axes of `output`. `terms` extends the program's own.
pub fn cut(program: &Program, terms: &mut Terms, output: &Definition, term: TermId) -> Program {
    let mut cutter = Cutter::new(program);
    cutter.define(terms, output, term);
    cutter.finish(terms)
}

pub(crate) fn build(context: &mut Context, derivation: &Derivation, rules: &[Rule]) -> Result<Program, String> {
    let program = context.program;
    let chains: FxHashMap<TensorId, _> = derivation.chains.iter().map(|chain| (chain.tensor, &chain.steps)).collect();
    let mut cutter = Cutter::new(program);
    for definition in &program.definitions {
        let Some(steps) = chains.get(&definition.tensor) else {
            cutter.definitions.push(definition.clone());
            continue;
        };
        let chain = context.follow(definition.body, steps, rules).map_err(|(at, fault)| {
            format!("step {} ({}) for {:?}: {fault}", at + 1, steps[at].by, program.tensor(definition.tensor).name)
        })?;
        cutter.define(&mut context.terms, definition, chain[steps.len()]);
    }
    Ok(cutter.finish(&context.terms))
}

/// Whether `term` cuts into well-formed definitions that unfold to it again, and none of them is larger than
/// the definition's own tensor or than `largest`.
pub(crate) fn can_cut(context: &mut Context, definition: &Definition, term: TermId, largest: u64) -> bool {
    let (program, terms) = (context.program, &mut context.terms);
    let mut cutter = Cutter::new(program);
    cutter.define(terms, definition, term);
    let largest = largest.max(program.tensor(definition.tensor).elements());
    let fits = |tensor: &Tensor| tensor.shape.iter().fold(1, |n: u64, &extent| n.saturating_mul(extent)) <= largest;
    let Some((own, new)) = cutter.definitions.split_last() else { return false };
    let unfolded = new.iter().rev().fold(own.body, |body, d| inline_all(terms, body, |t| (t == d.tensor).then_some(d)));
    cutter.tensors.iter().all(fits)
        && cutter.definitions.iter().all(|definition| has_whole_products(terms, definition.body))
        && terms.with_standard_binders(unfolded) == terms.with_standard_binders(term)
}

fn is_fit(terms: &Terms, term: TermId) -> bool {
    matches!(terms[term], Term::Map(Func::Fit(_), _))
}

/// Whether `Fit` occurs only as in `Sum(Fit(a) * Fit(b))`.
fn has_whole_products(terms: &Terms, body: TermId) -> bool {
    let mut below = vec![body];
    if let Term::Reduce(Monoid::Sum, _, summand) = terms[body]
        && let Term::Map(Func::Mul, factors) = &terms[summand]
        && factors.iter().all(|&factor| is_fit(terms, factor))
    {
        below = factors.iter().flat_map(|&factor| terms[factor].operands()).collect();
    }
    !terms.reachable(below).into_iter().any(|part| is_fit(terms, part))
}

struct Cutter<'a> {
    program: &'a Program,
    /// The new ones, which are numbered after the program's.
    tensors: Vec<Tensor>,
    definitions: Vec<Definition>,
    /// So that products which shared an operand still do.
    known: FxHashMap<(Vec<Axis>, TermId, DType), TensorId>,
}

impl<'a> Cutter<'a> {
    fn new(program: &'a Program) -> Self {
        Cutter { program, tensors: Vec::new(), definitions: Vec::new(), known: FxHashMap::default() }
    }

    fn define(&mut self, terms: &mut Terms, owner: &Definition, term: TermId) {
        let body = self.cut_below(terms, owner, term);
        let body = rename(terms, body, &owner.axes, &owner.axes);
        self.definitions.push(Definition { body, ..owner.clone() });
    }

    /// `term` with every reduction below it, and every computed operand of a product, replaced by a read.
    fn cut_below(&mut self, terms: &mut Terms, owner: &Definition, term: TermId) -> TermId {
        let own_reads = tensors_read(terms, owner.body);
        let mut done: FxHashMap<TermId, TermId> = FxHashMap::default();
        let mut operand_types = FxHashMap::default();
        let parts = terms.reachable([term]);
        for &part in &parts {
            if let Term::Map(Func::Fit(dtype), args) = &terms[part] {
                operand_types.insert(args[0], *dtype);
            }
        }
        for part in parts {
            let mut result = terms.add(terms[part].rebuilt(|operand| done[&operand], |_| None));
            let operand_type = operand_types.get(&part).copied();
            // What the front end left inside a product, such as dequantising, stays there.
            let was_inside = || tensors_read(terms, result).iter().all(|tensor| own_reads.contains(tensor));
            match (&terms[result], operand_type) {
                _ if part == term => {}
                (Term::Reduce(..), _) => result = self.name(terms, owner, result, ("inner", operand_type)),
                (Term::Map(..), Some(_)) if !was_inside() && !is_widened_read(terms, result) => {
                    result = self.name(terms, owner, result, ("operand", operand_type));
                }
                _ => {}
            }
            done.insert(part, result);
        }
        done[&term]
    }

    /// Defines a tensor for `term`, and reads it.
    fn name(&mut self, terms: &mut Terms, owner: &Definition, term: TermId, role: (&str, Option<DType>)) -> TermId {
        let free = terms.free(term).to_vec();
        let fills_owner = owner.axes.iter().filter(|axis| axis.extent != 1).eq(&free);
        let over = if fills_owner { owner.axes.clone() } else { free };
        let mut axes: Vec<Axis> = (0..).zip(&over).map(|(name, axis)| Axis { name, ..*axis }).collect();
        let (mut body, mut indices) = (rename(terms, term, &over, &axes), over.iter().map(|&a| a.into()).collect());
        if let Some(by_index) = over_indices(terms, term)
            && elements(&by_index.0) <= elements(&axes)
        {
            (axes, body, indices) = by_index;
        }
        let kind = terms.kind(term);
        let dtype = role.1.unwrap_or(if kind == Kind::Real { DType::F32 } else { DType::I64 });
        let next = TensorId((self.program.tensors.len() + self.tensors.len()) as u32);
        let tensor = *self.known.entry((axes.clone(), body, dtype)).or_insert(next);
        if tensor == next {
            let name = format!("{}.{}", self.program.tensor(owner.tensor).name, role.0);
            self.tensors.push(Tensor { name, shape: axes.iter().map(|a| a.extent).collect(), dtype, constant: false });
            self.definitions.push(Definition { tensor, axes, body });
        }
        terms.add(Term::Read(tensor, indices, kind))
    }

    /// The program of the live definitions, in an arena of its own.
    fn finish(self, terms: &Terms) -> Program {
        let Program { inputs, outputs, tensors, .. } = self.program;
        let tensors = [&tensors[..], &self.tensors].concat();
        let mut live = vec![false; tensors.len()];
        outputs.iter().for_each(|output| live[output.0 as usize] = true);
        for definition in self.definitions.iter().rev() {
            if live[definition.tensor.0 as usize] {
                tensors_read(terms, definition.body).into_iter().for_each(|tensor| live[tensor.0 as usize] = true);
            }
        }
        let mut program = Program { tensors, inputs: inputs.clone(), outputs: outputs.clone(), ..Program::default() };
        for definition in self.definitions.into_iter().filter(|definition| live[definition.tensor.0 as usize]) {
            let body = program.terms.import(terms, definition.body);
            program.definitions.push(Definition { body, ..definition });
        }
        program
    }
}

fn elements(axes: &[Axis]) -> u64 {
    axes.iter().fold(1, |elements, axis| elements.saturating_mul(axis.extent))
}

fn is_widened_read(terms: &Terms, term: TermId) -> bool {
    matches!(&terms[term], Term::Map(Func::Cast(_), args) if matches!(terms[args[0]], Term::Read(..)))
}

/// `term` over the axes `to` instead of `from`, with a binder at its root named by their number.
fn rename(terms: &mut Terms, term: TermId, from: &[Axis], to: &[Axis]) -> TermId {
    let mut values: Vec<(Axis, Index)> = from.iter().zip(to).map(|(&from, &to)| (from, to.into())).collect();
    let Term::Reduce(monoid, binder, body) = terms[term] else { return terms.substitute(term, &values) };
    let renamed = Axis { name: to.iter().map(|axis| axis.name + 1).max().unwrap_or(0), ..binder };
    values.insert(0, (binder, renamed.into()));
    let body = terms.substitute(body, &values);
    terms.reduce(monoid, renamed, body)
}

/// A pointwise term as a definition with one axis for each distinct index that it reads at, and those indices.
/// That keeps the layout of what it reads, and computes once what `k[h / 4]` or `x[i + j]` would repeat.
fn over_indices(terms: &mut Terms, term: TermId) -> Option<(Vec<Axis>, TermId, Vec<Index>)> {
    let mut reads = Vec::new();
    for part in terms.reachable([term]) {
        match &terms[part] {
            Term::Const(_) | Term::Map(..) => {}
            read @ Term::Read(..) if read.operands().is_empty() => reads.push(part),
            _ => return None,
        }
    }
    reads.sort_by_key(|&read| std::cmp::Reverse(crate::volume(terms, read)));
    let mut indices: Vec<Index> = Vec::new();
    for index in reads.iter().flat_map(|&read| terms[read].indices()) {
        if index.as_constant().is_none() && !indices.contains(index) {
            indices.push(index.clone());
        }
    }
    // Only of an index that reaches both ends of its range is it certain that the whole range may be read.
    let reaches_ends = |index: &Index| match index.parts() {
        [(Atom::Div(inner, _), 1)] => inner.is_affine(),
        _ => index.is_affine(),
    };
    if !indices.iter().all(|index| index.range().0 == 0 && reaches_ends(index)) {
        return None;
    }
    let axes: Vec<Axis> = (0..).zip(&indices).map(|(name, i)| Axis { name, extent: i.range().1 as u64 + 1 }).collect();
    let general = |index: &Index| indices.iter().position(|i| i == index).map_or(index.clone(), |at| axes[at].into());
    let mut replacements = FxHashMap::default();
    for read in reads {
        let Term::Read(tensor, at, kind) = terms[read].clone() else { continue };
        replacements.insert(read, terms.add(Term::Read(tensor, at.iter().map(general).collect(), kind)));
    }
    let body = terms.replace(term, &replacements);
    Some((axes, body, indices))
}
