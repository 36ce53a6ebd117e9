//! Inlines the definitions at which no plan would cut.

use crate::dtype::Kind;
use crate::fusion::Product;
use crate::index::Axis;
use crate::masks::Limit;
use crate::program::{Definition, Program};
use crate::scalar::Func;
use crate::term::{TensorId, Term, TermId, Terms};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// The most terms and index atoms in a body that is copied into all its readers.
const TRIVIAL_SIZE: usize = 48;
/// It leaves room for the reader's own divisions and remainders.
const TRIVIAL_NESTING: usize = 18;
/// The largest and deepest body that merging makes; a longer chain is left in parts.
const MERGED_SIZE: usize = 400;
const MERGED_DEPTH: usize = 64;
/// At how many different indices a merged body may be recomputed.
const MERGED_COPIES: usize = 3;
/// The most operations that decoding a product's operand may take.
const DECODING_STEPS: usize = 8;

const MUCH_LARGER: u64 = 4;
const MOST_PASSED: usize = 8;

/// `term` with every read of the definition's tensor replaced by its body.
pub fn inline(terms: &mut Terms, term: TermId, definition: &Definition) -> TermId {
    inline_all(terms, term, |tensor| (tensor == definition.tensor).then_some(definition))
}

/// [`inline`] for each tensor of which `definition_of` gives the definition. Reads that this brings in stay.
pub fn inline_all<'a>(
    terms: &mut Terms,
    term: TermId,
    definition_of: impl Fn(TensorId) -> Option<&'a Definition>,
) -> TermId {
    let mut changed: FxHashMap<TermId, TermId> = FxHashMap::default();
    for part in terms.reachable([term]) {
        let mut result = part;
        if terms[part].operands().iter().any(|operand| changed.contains_key(operand)) {
            result = terms.add(terms[part].rebuilt(|operand| *changed.get(&operand).unwrap_or(&operand), |_| None));
        }
        if let (Term::Read(..), Term::Read(tensor, indices, _)) = (&terms[part], &terms[result])
            && let Some(definition) = definition_of(*tensor)
        {
            let values: Vec<(Axis, _)> = definition.axes.iter().copied().zip(indices.iter().cloned()).collect();
            result = terms.substitute(definition.body, &values);
        }
        if result != part {
            changed.insert(part, result);
        }
    }
    *changed.get(&term).unwrap_or(&term)
}

/// An equal program in which the definitions left are reductions, shared values, operands of products
/// and outputs. It takes time linear in the program's size.
pub fn normalise(program: &Program) -> Program {
    let mut program = program.clone();
    inline_trivial(&mut program);
    // A decoding shows as one only once its own steps are merged, and goes into its product in the second round.
    for _ in 0..2 {
        program = program.without_unused();
        merge_into_sole_readers(&mut program);
    }
    program = program.without_unused();
    hoist_small(&mut program);
    program
}

/// Moves each definition before much larger ones that it does not read. Kernels are made of consecutive definitions,
/// and a large tensor can only stay on chip if it is next to its readers.
fn hoist_small(program: &mut Program) {
    for position in 1..program.definitions.len() {
        let Definition { tensor, body, .. } = program.definitions[position];
        let reads = Survey::new(&program.terms, body).reads;
        let is_passed = |earlier: &&Definition| {
            let is_larger = program.tensor(earlier.tensor).elements() / MUCH_LARGER > program.tensor(tensor).elements();
            is_larger && !reads.contains(&earlier.tensor) && !program.outputs.contains(&earlier.tensor)
        };
        let passed = program.definitions[..position].iter().rev().take(MOST_PASSED).take_while(is_passed).count();
        let place = (position - passed..position).find(|&place| !parts_siblings(program, place..position));
        program.definitions[place.unwrap_or(position)..=position].rotate_right(1);
    }
}

/// Whether one of these definitions and one just before them are products of one tensor, which could share a launch.
fn parts_siblings(program: &Program, later: Range<usize>) -> bool {
    let factors = |definitions: &[Definition]| -> Vec<TensorId> {
        let parts = program.terms.reachable(definitions.iter().map(|definition| definition.body));
        let operands = parts.into_iter().filter_map(|part| Product::of(&program.terms, part)).flat_map(|p| p.operands);
        operands.flat_map(|operand| Survey::new(&program.terms, operand).reads).collect()
    };
    // A product may be followed by the addition of its bias.
    let before = factors(&program.definitions[later.start.saturating_sub(2)..later.start]);
    !before.is_empty() && factors(&program.definitions[later]).iter().any(|tensor| before.contains(tensor))
}

/// A body, and what inlining asks about it.
struct Survey {
    parts: Vec<TermId>,
    size: usize,
    depth: usize,
    reads: Vec<TensorId>,
    is_pointwise: bool,
}

impl Survey {
    fn new(terms: &Terms, body: TermId) -> Self {
        let parts = terms.reachable([body]);
        let (mut size, mut reads, mut depths) = (parts.len(), Vec::new(), FxHashMap::default());
        for &part in &parts {
            terms[part].indices().iter().for_each(|index| index.walk(&mut |_| size += 1));
            depths.insert(part, 1 + terms[part].operands().iter().map(|operand| depths[operand]).max().unwrap_or(0));
            reads.extend(if let Term::Read(tensor, ..) = terms[part] { Some(tensor) } else { None });
        }
        let is_pointwise = parts.iter().all(|&part| terms[part].binder().is_none());
        Survey { parts, size, depth: depths[&body], reads, is_pointwise }
    }
}

/// Whether a body only rearranges one tensor, and at most widens it.
fn is_layout(program: &Program, body: TermId) -> bool {
    let source = |term: TermId| match &program.terms[term] {
        read @ Term::Read(tensor, ..) if read.operands().is_empty() => Some(program.tensor(*tensor).dtype),
        _ => None,
    };
    match &program.terms[body] {
        Term::Map(Func::Cast(dtype), args) => source(args[0]).is_some_and(|from| from != *dtype && dtype.holds(from)),
        _ => source(body).is_some(),
    }
}

/// Whether a definition compares positions with a few integers. A loop can only end early if it sees that itself.
fn is_limit(program: &Program, definition: &Definition, survey: &Survey) -> bool {
    use Func::*;
    let is_cheap = |&part: &TermId| match &program.terms[part] {
        Term::Map(func, _) => matches!(func, Le | Lt | Add | Sub | Cast(_) | And | Or | Not | Select),
        Term::Read(tensor, _, kind) => {
            *kind == Kind::Int && program.tensor(*tensor).elements() < program.tensor(definition.tensor).elements()
        }
        _ => true,
    };
    survey.parts.iter().all(is_cheap) && survey.parts.iter().any(|&part| Limit::of(&program.terms, part).is_some())
}

/// Copies layouts, constants and masks into all their readers.
fn inline_trivial(program: &mut Program) {
    let mut trivial: FxHashMap<TensorId, Definition> = FxHashMap::default();
    for position in 0..program.definitions.len() {
        let body = inline_all(&mut program.terms, program.definitions[position].body, |tensor| trivial.get(&tensor));
        program.definitions[position].body = body;
        let survey = Survey::new(&program.terms, body);
        let definition = &program.definitions[position];
        if survey.size <= TRIVIAL_SIZE
            && survey.is_pointwise
            && !program.tensor(definition.tensor).stays
            && (survey.reads.is_empty() || is_layout(program, body) || is_limit(program, definition, &survey))
            && survey
                .parts
                .iter()
                .flat_map(|&part| program.terms[part].indices())
                .all(|i| i.nesting() <= TRIVIAL_NESTING)
            && !program.terms.is_bulky(&survey.parts)
        {
            trivial.insert(definition.tensor, definition.clone());
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Readers {
    None,
    /// The position of a definition that stays.
    One(usize),
    /// Several definitions, or the caller.
    Many,
}

/// Goes from last to first, so that a value whose readers have all merged into one has a sole reader too.
fn merge_into_sole_readers(program: &mut Program) {
    let mut readers = vec![Readers::None; program.tensors.len()];
    program.outputs.iter().for_each(|output| readers[output.0 as usize] = Readers::Many);
    let mut is_input = vec![false; program.tensors.len()];
    program.inputs.iter().for_each(|input| is_input[input.0 as usize] = true);
    let mut stayed: FxHashMap<usize, Survey> = FxHashMap::default();
    for position in (0..program.definitions.len()).rev() {
        let definition = program.definitions[position].clone();
        let survey = Survey::new(&program.terms, definition.body);
        let mut home = position;
        if let Readers::One(reader) = readers[definition.tensor.0 as usize]
            && may_merge(program, (&definition, &survey), &stayed[&reader], &is_input)
        {
            let body = inline(&mut program.terms, program.definitions[reader].body, &definition);
            let merged = Survey::new(&program.terms, body);
            if merged.size <= MERGED_SIZE && merged.depth <= MERGED_DEPTH && !program.terms.is_bulky(&merged.parts) {
                program.definitions[reader].body = body;
                stayed.insert(reader, merged);
                home = reader;
            }
        }
        for tensor in &survey.reads {
            let known = &mut readers[tensor.0 as usize];
            *known =
                if [Readers::None, Readers::One(home)].contains(known) { Readers::One(home) } else { Readers::Many };
        }
        if home == position {
            stayed.insert(position, survey);
        }
    }
}

fn may_merge(
    program: &Program,
    (definition, survey): (&Definition, &Survey),
    reader: &Survey,
    is_input: &[bool],
) -> bool {
    let terms = &program.terms;
    let is_product_operand = || {
        let operands = reader.parts.iter().copied().filter(|&part| matches!(terms[part], Term::Map(Func::Fit(_), _)));
        let below = terms.reachable(operands);
        below.iter().any(|&part| matches!(terms[part], Term::Read(tensor, ..) if tensor == definition.tensor))
    };
    survey.is_pointwise
        && !program.tensor(definition.tensor).stays
        && survey.size.max(reader.size) <= MERGED_SIZE
        && reader.reads.iter().filter(|&&tensor| tensor == definition.tensor).count() <= MERGED_COPIES
        && (!is_product_operand() || is_decoding(program, definition, survey, is_input))
}

/// Whether a definition unpacks, shifts and scales one input by smaller ones, as dequantising does.
fn is_decoding(program: &Program, definition: &Definition, survey: &Survey, is_input: &[bool]) -> bool {
    use Func::*;
    let func = |part: &TermId| if let Term::Map(func, _) = program.terms[*part] { Some(func) } else { None };
    let funcs: Vec<Func> = survey.parts.iter().filter_map(func).collect();
    let elements = |tensor| program.tensor(tensor).elements();
    funcs.len() <= DECODING_STEPS
        && funcs.iter().all(|func| matches!(func, Cast(_) | Neg | Add | Sub | Mul | And | Shl | Shr))
        && survey.reads.iter().all(|tensor| is_input[tensor.0 as usize])
        && survey.reads.iter().filter(|&&tensor| elements(tensor) >= elements(definition.tensor)).count() <= 1
}
