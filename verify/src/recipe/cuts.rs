//! Each fusion stores exactly what the variant defines, and reads only what was stored before it.
//!
//! A store's value is compared with its tensor's definition, into which the cut's other definitions are inlined, the
//! recomputed ones too. The two must be the same term but for the names of binders. Indices that are written
//! differently go to Z3.

use super::form::{check_form, check_index};
use crate::deadline::Deadline;
use crate::error::ensure;
use crate::obligation::Obligation;
use crate::script::Script;
use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::fusion::{Fusion, Piece, Store};
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::normalise::inline;
use superopt_ir::program::{Definition, Program};
use superopt_ir::recipe::{Cut, Recipe};
use superopt_ir::scalar::Func;
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// Far more than any kernel has.
const MOST_TERMS: usize = 1 << 21;
const MOST_ATOMS: usize = 1 << 16;

/// The axes of an offset with their strides, fastest first, if it runs through `0..elements` exactly once.
pub(crate) fn digits(offset: &Index, elements: u64) -> Option<Vec<(Axis, i64)>> {
    let digit = |(atom, stride): &(Atom, i64)| if let Atom::Axis(axis) = atom { Some((*axis, *stride)) } else { None };
    let mut digits = offset.parts().iter().map(digit).collect::<Option<Vec<_>>>()?;
    digits.sort_by_key(|&(_, stride)| stride);
    let covered = digits
        .iter()
        .try_fold(1, |next: u64, (axis, stride)| (next as i64 == *stride).then(|| next.checked_mul(axis.extent))?);
    (offset.constant() == 0 && covered == Some(elements)).then_some(digits)
}

/// Gives the equalities of indices that are left to prove, or nothing if the deadline came first.
pub(crate) fn check_cuts(recipe: &Recipe, deadline: Deadline) -> Result<Option<Vec<Obligation>>, String> {
    let (program, mut obligations) = (&recipe.program, Vec::new());
    let Some(cuts) = &recipe.cuts else {
        return ensure(recipe.instances.is_empty(), || "there are instances, but no cuts".into())
            .map(|()| Some(obligations));
    };
    let mut is_used = vec![false; recipe.instances.len()];
    let inputs: FxHashSet<TensorId> = program.inputs.iter().copied().collect();
    let mut stored = inputs.clone();
    let mut done = 0;
    for (number, cut) in cuts.iter().enumerate() {
        if deadline.has_passed() {
            return Ok(None);
        }
        let mut check = || {
            let run = &cut.definitions;
            let is_next = done <= run.start && run.start < run.end && run.end <= program.definitions.len();
            ensure(is_next, || format!("the definitions {run:?} do not follow those of the cut before"))?;
            let are_earlier = cut.computed().is_sorted_by(|a, b| a < b);
            ensure(are_earlier, || "what it recomputes is out of order, or is not defined before it".into())?;
            let fusion = &recipe.instances.get(cut.instance).ok_or("it names no instance")?.fusion;
            if !std::mem::replace(&mut is_used[cut.instance], true) {
                check_fusion(fusion)?;
            }
            Comparison { program, cut, fusion, terms: Terms::default() }.check(&inputs, &mut stored)
        };
        let open = check().map_err(|fault| format!("cut {number}: {fault}"))?;
        obligations
            .extend(open.into_iter().map(|own| Obligation { name: format!("cut {number}: {}", own.name), ..own }));
        done = cut.definitions.end;
    }
    ensure(!is_used.contains(&false), || "an instance belongs to no cut".into())?;
    match program.outputs.iter().find(|&&output| program.tensor(output).elements() > 0 && !stored.contains(&output)) {
        Some(&output) => Err(format!("no cut stores the output {:?}", program.tensor(output).name)),
        None => Ok(Some(obligations)),
    }
}

fn check_fusion(fusion: &Fusion) -> Result<(), String> {
    check_form(&fusion.terms, &fusion.tensors)?;
    let is_whole = !fusion.pieces.is_empty() && fusion.pieces.iter().all(|piece| !piece.stores.is_empty());
    ensure(is_whole, || "its fusion has a piece with no store, or no piece".into())?;
    for store in fusion.pieces.iter().flat_map(|piece| piece.prologue.iter().chain(&piece.stores)) {
        let exists = (store.tensor.0 as usize) < fusion.tensors.len() && (store.value.0 as usize) < fusion.terms.len();
        ensure(exists, || "a store names a tensor or a term that its fusion lacks".into())?;
        check_index(&store.offset)?;
        let (tensor, axes) = (fusion.tensor(store.tensor), fusion.terms.free(store.value));
        let covers =
            digits(&store.offset, tensor.elements()).is_some() && axes.iter().all(|&a| store.offset.mentions(a));
        ensure(covers, || {
            format!("the offset {} does not give each element of {:?} one value", store.offset, tensor.name)
        })?;
    }
    Ok(())
}

/// One cut, with an arena for both sides in which every read has a row-major offset into a tensor of the program.
struct Comparison<'a> {
    program: &'a Program,
    cut: &'a Cut,
    fusion: &'a Fusion,
    terms: Terms,
}

impl Comparison<'_> {
    fn check(
        &mut self,
        inputs: &FxHashSet<TensorId>,
        stored: &mut FxHashSet<TensorId>,
    ) -> Result<Vec<Obligation>, String> {
        let (program, fusion) = (self.program, self.fusion);
        self.check_tensors(inputs)?;
        let import = |own: &Definition| Definition { body: self.terms.import(&program.terms, own.body), ..own.clone() };
        let run: Vec<Definition> = self.cut.computed().map(|at| &program.definitions[at]).map(import).collect();
        let (mut written, mut obligations) = (FxHashSet::default(), Vec::new());
        for (piece, store) in fusion.pieces.iter().flat_map(|piece| piece.stores.iter().map(move |s| (piece, s))) {
            let tensor = self.cut.tensors.get(store.tensor.0 as usize).filter(|&&tensor| written.insert(tensor));
            let position = run.iter().position(|own| Some(&own.tensor) == tensor);
            let position = position.filter(|&position| position >= self.cut.recomputed.len());
            let position = position.ok_or("it stores a tensor twice, or one that it does not define")?;
            let definition = &self.inlined(&run[position], &run[..position])?;
            let name = &program.tensor(definition.tensor).name;
            let sides = [self.defined(definition, &store.offset), self.computed(piece, store, stored)?];
            let [defined, computed] = sides.map(|term| self.terms.with_standard_binders(term));
            let differences = self.differences(defined, computed).map_err(|parts| {
                let [defined, computed] = parts.map(|term| self.terms.show(term, &program.tensors));
                format!("for {name:?} the fusion has {computed} where the variant has {defined}")
            })?;
            obligations.extend(differences.iter().map(|pair| same_index(name, pair)));
        }
        stored.extend(written);
        Ok(obligations)
    }

    /// Goes from last to first, so that indices are only formed for the elements that are read.
    fn inlined(&mut self, definition: &Definition, earlier: &[Definition]) -> Result<Definition, String> {
        let mut body = definition.body;
        for own in earlier.iter().rev() {
            body = inline(&mut self.terms, body, own);
            let atoms: usize = self.terms.reachable([body]).into_iter().map(|part| self.terms[part].atoms()).sum();
            ensure(self.terms.len() <= MOST_TERMS && atoms <= MOST_ATOMS, || "it is too large for one kernel".into())?;
        }
        Ok(Definition { body, ..definition.clone() })
    }

    fn check_tensors(&self, inputs: &FxHashSet<TensorId>) -> Result<(), String> {
        let tensors = &self.cut.tensors;
        let is_distinct = tensors.iter().collect::<FxHashSet<_>>().len() == tensors.len();
        ensure(is_distinct && tensors.len() <= self.fusion.tensors.len(), || {
            "its tensors are not its fusion's".into()
        })?;
        tensors.iter().zip(&self.fusion.tensors).try_for_each(|(id, own)| {
            let tensor = self.program.tensors.get(id.0 as usize).ok_or("it names a tensor that the variant lacks")?;
            let may_be_early = !own.constant || (tensor.constant && inputs.contains(id));
            ensure((own.elements(), own.dtype) == (tensor.elements(), tensor.dtype) && may_be_early, || {
                format!("its fusion takes {:?} to be of another size or type, or to be constant", tensor.name)
            })
        })
    }

    /// The element of a definition at an offset.
    fn defined(&mut self, definition: &Definition, offset: &Index) -> TermId {
        let mut flat = FxHashMap::default();
        for part in self.terms.reachable([definition.body]) {
            let mut copy = self.terms[part].rebuilt(|operand| flat[&operand], |_| None);
            if let Term::Read(tensor, indices, _) = &mut copy {
                *indices = vec![Index::flatten(indices, &self.program.tensor(*tensor).shape)];
            }
            flat.insert(part, self.terms.add(copy));
        }
        let indices = offset.unflatten(&self.program.tensor(definition.tensor).shape);
        self.terms.substitute(flat[&definition.body], &definition.axes.iter().copied().zip(indices).collect::<Vec<_>>())
    }

    /// The value of a store, with what the prologue computes in place of its reads.
    fn computed(&mut self, piece: &Piece, store: &Store, stored: &FxHashSet<TensorId>) -> Result<TermId, String> {
        let fusion = self.fusion;
        let mut copies: FxHashMap<TermId, TermId> = FxHashMap::default();
        let mut rounded: FxHashMap<TermId, DType> = FxHashMap::default();
        let early = fusion.needed(&piece.prologue).into_iter().map(|term| (term, &[][..]));
        let late = fusion.terms.reachable([store.value]).into_iter().map(|term| (term, &piece.prologue[..]));
        for (term, prologue) in early.chain(late) {
            // What shared memory holds in 16 bits may only be a product's operand of that type.
            for dtype in fusion.terms[term].operands().iter().filter_map(|operand| rounded.get(operand)) {
                let may_round = matches!(fusion.terms[term], Term::Map(Func::Fit(own), _) if own == *dtype);
                ensure(may_round, || format!("its prologue rounds a value to {dtype} that no product takes so"))?;
            }
            let copy = match fusion.terms[term].rebuilt(|operand| copies[&operand], |_| None) {
                Term::Read(own, at, kind) if let Some(&tensor) = self.cut.tensors.get(own.0 as usize) => {
                    let name = &self.program.tensor(tensor).name;
                    ensure(stored.contains(&tensor) && at.len() == 1, || {
                        format!("it reads {name:?}, which no cut before it stores")
                    })?;
                    self.terms.add(Term::Read(tensor, at, kind))
                }
                Term::Read(own, at, _) => {
                    let mut sources = prologue.iter().filter(|early| early.tensor == own);
                    let source =
                        sources.next().filter(|early| sources.next().is_none() && at == [early.offset.clone()]);
                    let source = source.ok_or("it reads on chip what its prologue did not put there")?;
                    let dtype = fusion.tensor(own).dtype;
                    let is_wide = dtype == if dtype.kind() == Kind::Real { DType::F32 } else { DType::I64 };
                    rounded.extend((!is_wide).then_some((term, dtype)));
                    copies[&source.value]
                }
                other => self.terms.add(other),
            };
            copies.insert(term, copy);
        }
        let is_on_chip = piece.prologue.iter().all(|early| early.tensor.0 as usize >= self.cut.tensors.len());
        ensure(is_on_chip && !rounded.contains_key(&store.value), || "its prologue stands in for a store".into())?;
        Ok(copies[&store.value])
    }

    /// The pairs of indices in which two terms differ, or the first parts that differ in more.
    fn differences(&self, a: TermId, b: TermId) -> Result<Vec<[Index; 2]>, [TermId; 2]> {
        let (mut open, mut seen, mut indices) = (vec![[a, b]], FxHashSet::default(), Vec::new());
        while let Some(pair) = open.pop() {
            if pair[0] == pair[1] || !seen.insert(pair) {
                continue;
            }
            let [a, b] = pair.map(|term| &self.terms[term]);
            let same_head = match (a, b) {
                (Term::Index(_), Term::Index(_)) | (Term::Test(_), Term::Test(_)) => true,
                (Term::Read(x, ..), Term::Read(y, ..)) => x == y,
                (Term::Map(f, _), Term::Map(g, _)) => f == g,
                (Term::Reduce(f, i, _), Term::Reduce(g, j, _)) => (f, i) == (g, j),
                (Term::Scan(x), Term::Scan(y)) => {
                    (x.combine, x.reversed, x.exclusive, x.binder) == (y.combine, y.reversed, y.exclusive, y.binder)
                }
                _ => false,
            };
            let operands = [a.operands(), b.operands()];
            if !same_head || operands[0].len() != operands[1].len() {
                return Err(pair);
            }
            // Data inside the indices is compared as operands are, and is then one and the same.
            let partners: FxHashMap<TermId, TermId> =
                operands[1].iter().copied().zip(operands[0].iter().copied()).collect();
            let b = b.rebuilt(|operand| partners[&operand], |_| None);
            indices.extend(
                a.indices().iter().zip(b.indices()).filter(|(x, y)| x != y).map(|(x, y)| [x.clone(), y.clone()]),
            );
            open.extend(operands[0].iter().zip(&operands[1]).map(|(&x, &y)| [x, y]));
        }
        Ok(indices)
    }
}

fn same_index(tensor: &str, [a, b]: &[Index; 2]) -> Obligation {
    let mut script = Script::default();
    let goal = format!("(= {} {})", script.index(a), script.index(b));
    script.claim(format!("in {tensor:?}, the variant's index {a} is the fusion's {b}"), &goal)
}
