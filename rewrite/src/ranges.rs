//! Works through a value that exceeds the workspace a range at a time, if only products read it.
//!
//! Each range is stored, and used by all those products before the next is made. Recomputing the value in each product
//! instead would repeat it for every tile of their results.

use crate::Variant;
use rustc_hash::FxHashMap;
use superopt_ir::derivation::{Chain, Step};
use superopt_ir::dtype::DType;
use superopt_ir::fusion::Product;
use superopt_ir::index::{Axis, Index};
use superopt_ir::law::{Law, ranges};
use superopt_ir::program::{Definition, Program, Tensor};
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{TensorId, Term, TermId};

const MOST_RANGES: u64 = 16;
/// A range is whole tiles.
const GRAIN: u64 = 256;

/// A product, its read of the value, and the axis of that read along which the ranges lie.
struct Reader {
    position: usize,
    read: TermId,
    axis: Axis,
}

/// The variant with the largest such value in ranges, if they fit in `limit` bytes beside the products' partial results.
pub fn in_ranges(base: &Variant, limit: u64) -> Option<Variant> {
    let program = &base.program;
    let too_large = program.definitions.iter().map(|own| own.tensor).filter(|&own| program.tensor(own).bytes() > limit);
    let ways = too_large.filter(|own| !program.outputs.contains(own)).flat_map(|tensor| {
        (0..program.tensor(tensor).shape.len()).filter_map(move |dimension| {
            let readers = readers(base, tensor, dimension)?;
            let (whole, extent) = (program.tensor(tensor).bytes(), program.tensor(tensor).shape[dimension]);
            // The allocator leaves gaps.
            let room = (limit / 8 * 7).checked_sub(readers.iter().map(|own| own.partial_bytes(program)).sum())?;
            let longest = room / (whole / extent) / GRAIN * GRAIN;
            let count = extent.div_ceil(longest.max(1));
            // What is left over may have an odd pitch, so it is kept short.
            let length = (extent / count / GRAIN).max(1) * GRAIN;
            (longest > 0 && extent.div_ceil(length) <= MOST_RANGES).then_some((tensor, dimension, length, readers))
        })
    });
    let (tensor, dimension, length, readers) = ways.max_by_key(|&(tensor, dimension, length, _)| {
        let whole = program.tensor(tensor);
        let suits_rings =
            whole.shape[dimension + 1..].last().is_none_or(|row| (row * whole.dtype.bytes()).is_multiple_of(16));
        (whole.bytes(), suits_rings, length)
    })?;
    let mut variant = Variant { label: format!("{}, in ranges", base.label), ..base.clone() };
    let (program, mut added) = (&mut variant.program, Vec::new());
    let mut pieces = Vec::new();
    for (start, extent) in ranges(program.tensor(tensor).shape[dimension], length) {
        let mut shape = program.tensor(tensor).shape.clone();
        shape[dimension] = extent;
        let axes = Axis::of_shape(&shape);
        let mut at = Vec::from_iter(axes.iter().map(|&axis| Index::from(axis)));
        at[dimension] = at[dimension].clone() + start;
        let (body, dtype) = (read(program, tensor, at), program.tensor(tensor).dtype);
        pieces.push((start, extent, define(program, &mut added, (tensor, dtype), axes, body)));
    }
    let mut before = FxHashMap::from_iter([(readers[0].position, added)]);
    for reader in &readers {
        let body = reader.over(program, before.entry(reader.position).or_default(), dimension, &pieces);
        let definition = &mut program.definitions[reader.position];
        definition.body = body;
        let steps = vec![Step::at_root(Law::Ranges(reader.axis, length))];
        variant.derivation.chains.push(Chain { tensor: definition.tensor, steps });
    }
    let definitions = std::mem::take(&mut program.definitions).into_iter().enumerate();
    program.definitions =
        definitions.flat_map(|(at, own)| before.remove(&at).unwrap_or_default().into_iter().chain([own])).collect();
    Some(variant)
}

/// All readers of a tensor, if each is a product as it was written, with one read that has an axis in that dimension.
fn readers(Variant { program, derivation, .. }: &Variant, tensor: TensorId, dimension: usize) -> Option<Vec<Reader>> {
    let (terms, mut readers) = (&program.terms, Vec::new());
    for (position, definition) in program.definitions.iter().enumerate() {
        let mut reads = terms.reachable([definition.body]);
        reads.retain(|&part| matches!(terms[part], Term::Read(own, ..) if own == tensor));
        let [read, others @ ..] = &reads[..] else { continue };
        let is_as_written = derivation.chains.iter().all(|chain| chain.tensor != definition.tensor);
        let is_operand = Product::of(terms, definition.body)?.operands.contains(read);
        let axis = terms[*read].indices()[dimension].as_axis()?;
        let is_whole = axis.extent == program.tensor(tensor).shape[dimension] && terms[*read].operands().is_empty();
        (is_as_written && is_operand && is_whole && others.is_empty()).then_some(())?;
        readers.push(Reader { position, read: *read, axis });
    }
    (!readers.is_empty()).then_some(readers)
}

impl Reader {
    fn sums_ranges(&self, program: &Program) -> bool {
        program.terms[program.definitions[self.position].body].binder() == Some(self.axis)
    }

    /// A sum so far and the next, or all the parts of the result.
    fn partial_bytes(&self, program: &Program) -> u64 {
        let result = program.tensor(program.definitions[self.position].tensor);
        if self.sums_ranges(program) {
            result.elements().saturating_mul(2 * DType::F32.bytes())
        } else {
            result.bytes()
        }
    }

    /// Defines the product over each of the `pieces`, and gives the body that puts them together.
    fn over(
        &self,
        program: &mut Program,
        added: &mut Vec<Definition>,
        dimension: usize,
        pieces: &[(i64, u64, TensorId)],
    ) -> TermId {
        let (Definition { tensor, axes, body }, sums) =
            (program.definitions[self.position].clone(), self.sums_ranges(program));
        let (dtype, summand) = (program.tensor(tensor).dtype, program.terms[body].operands()[0]);
        let places = |value: &dyn Fn(Axis) -> Index| Vec::from_iter(axes.iter().map(|&own| value(own)));
        let mut parts = Vec::new();
        for &(start, extent, piece) in pieces {
            let short = Axis { extent, ..self.axis };
            let moved = [(self.axis, Index::from(short) + start)];
            let [value, old] =
                [if sums { summand } else { body }, self.read].map(|own| program.terms.substitute(own, &moved));
            let mut at = program.terms[old].indices().to_vec();
            at[dimension] = short.into();
            let new = read(program, piece, at);
            let value = program.terms.replace(value, &FxHashMap::from_iter([(old, new)]));
            let value = if sums { program.terms.reduce(Monoid::Sum, short, value) } else { value };
            let own_axes = axes.iter().map(|&own| if own == self.axis { short } else { own }).collect();
            let part = define(program, added, (tensor, if sums { DType::F32 } else { dtype }), own_axes, value);
            let within = |own: Axis| {
                if own == self.axis { (Index::from(own) - start).modulo(extent as i64) } else { own.into() }
            };
            parts.push((start, read(program, part, places(&within))));
        }
        let join = |(_, done): (i64, TermId), (start, next): (i64, TermId)| {
            if !sums {
                let is_within = program.terms.add(Term::Test(Index::from(self.axis) - start));
                return (start, program.terms.map(Func::Select, &[is_within, next, done]));
            }
            let total = program.terms.map(Func::Add, &[done, next]);
            if start == 0 {
                return (start, total);
            }
            let so_far = define(program, added, (tensor, DType::F32), axes.clone(), total);
            (start, read(program, so_far, places(&Index::from)))
        };
        if !sums {
            parts.reverse();
        }
        parts.into_iter().reduce(join).map_or(body, |(_, body)| body)
    }
}

fn read(program: &mut Program, tensor: TensorId, at: Vec<Index>) -> TermId {
    program.terms.add(Term::Read(tensor, at, program.tensor(tensor).dtype.kind()))
}

fn define(
    program: &mut Program,
    added: &mut Vec<Definition>,
    (like, dtype): (TensorId, DType),
    axes: Vec<Axis>,
    body: TermId,
) -> TensorId {
    let (tensor, name) = (TensorId(program.tensors.len() as u32), format!("{}.range", program.tensor(like).name));
    program.tensors.push(Tensor::new(name, axes.iter().map(|axis| axis.extent).collect(), dtype));
    added.push(Definition { tensor, axes, body });
    tensor
}
