//! Scans. A line is walked by at most one warp, so a few long lines are cut into chunks that run side by side.

use super::builder::{Builder, with_index};
use crate::infer::with_extent;
use crate::op::Running;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::Monoid;
use superopt_ir::scan::{Combine, Scan};
use superopt_ir::term::{TensorId, TermId};

/// A GPU is kept busy by so many threads.
const THREADS: u64 = 1 << 15;
/// The lanes that share a line and the least length of a chunk: where a line's elements lie together, and elsewhere.
const CONTIGUOUS: (u64, u64) = (32, 1024);
const STRIDED: (u64, u64) = (4, 256);
/// With fewer, the further kernels cost more than they save.
const FEWEST_CHUNKS: u64 = 8;

/// A scan along one axis of tensors, whatever their elements.
#[derive(Clone, Copy)]
struct Walk {
    combine: Combine,
    kind: Kind,
    axis: usize,
    reversed: bool,
    exclusive: bool,
}

/// Nothing if the lines are better left whole. A length that divides them saves a copy.
fn chunk_length(shape: &[u64], axis: usize) -> Option<u64> {
    let (extent, is_contiguous) = (shape[axis], shape[axis + 1..].iter().all(|&extent| extent == 1));
    let (lanes, least) = if is_contiguous { CONTIGUOUS } else { STRIDED };
    let (lines, length) = (with_extent(shape, axis, 1).iter().product::<u64>(), least.max(extent.isqrt()));
    let dividing = || (length / 2..=4 * length).filter(|&own| extent.is_multiple_of(own));
    let best = || dividing().max_by_key(|own| (own.trailing_zeros().min(3), std::cmp::Reverse(own.abs_diff(length))));
    (lines * lanes < THREADS && extent >= FEWEST_CHUNKS * length).then(|| best().unwrap_or(length.next_power_of_two()))
}

impl Builder {
    pub fn running(
        &mut self,
        running: Running,
        operands: &[TensorId],
        line: (&[u64], usize),
        reversed: bool,
    ) -> TensorId {
        let (shape, axis) = line;
        let number = |&x: &TensorId| match running {
            Running::Recurrence if !self.is_real(x) => self.cast(x, DType::F32),
            _ => self.arithmetic(x),
        };
        let mut elements: Vec<TensorId> = operands.iter().map(number).collect();
        if shape.is_empty() || shape.contains(&0) {
            return self.view(elements[elements.len() - 1], shape, <[_]>::to_vec);
        }
        let combine = match running {
            Running::Sum => Combine::Monoid(Monoid::Sum),
            Running::Prod => Combine::Monoid(Monoid::Prod),
            Running::Max => Combine::Monoid(Monoid::Max),
            Running::Min => Combine::Monoid(Monoid::Min),
            Running::LogSumExp => Combine::LogSumExp,
            Running::Recurrence => Combine::Linear,
        };
        let kind = self.kind(elements[0]);
        if combine == Combine::Linear {
            // The first factor has nothing to multiply, and may be anything.
            elements[0] = self.define("factor", shape, kind, |b, at| {
                let steps =
                    if reversed { Index::from(shape[axis] as i64 - 1) - at[axis].clone() } else { at[axis].clone() };
                let (is_later, factor, zero) = (b.test(steps - 1), b.read(elements[0], at), b.zero(kind));
                b.choose(is_later, factor, zero)
            });
        }
        let walk = Walk { combine, kind, axis, reversed, exclusive: false };
        match chunk_length(shape, axis) {
            Some(length) => self.scan_in_chunks(walk, &elements, shape, length),
            None => self.scan(walk, &elements, shape),
        }
    }

    fn scan(&mut self, walk: Walk, elements: &[TensorId], shape: &[u64]) -> TensorId {
        let Walk { combine, kind, axis, reversed, exclusive } = walk;
        let binder = Axis { name: shape.len() as u32, extent: shape[axis] };
        self.define(&combine.to_string(), shape, kind, |b, at| {
            let elements = elements.iter().map(|&own| b.read(own, &with_index(at, axis, binder.into()))).collect();
            b.program.terms.scan(Scan { combine, reversed, exclusive, binder, elements, at: at[axis].clone() })
        })
    }

    /// Each chunk is scanned by itself, and combined with the scan of the chunks before it.
    fn scan_in_chunks(&mut self, walk: Walk, elements: &[TensorId], shape: &[u64], length: u64) -> TensorId {
        let (Walk { combine, kind, axis, .. }, extent) = (walk, shape[walk.axis] as i64);
        let of_chunks = with_extent(shape, axis, shape[axis].div_ceil(length));
        let inserted = |at: &[Index], within: Index| [&at[..=axis], &[within], &at[axis + 1..]].concat();
        let chunked = [&of_chunks[..=axis], &[length], &shape[axis + 1..]].concat();
        let cut = |(&element, identity)| {
            self.define("chunks", &chunked, kind, |b, at| {
                let position = at[axis].clone() * length as i64 + at[axis + 1].clone();
                let (is_inside, identity) = (b.test(Index::from(extent - 1) - position.clone()), b.constant(identity));
                let value = b.read(element, &[&at[..axis], &[position.modulo(extent)], &at[axis + 2..]].concat());
                b.choose(is_inside, value, identity)
            })
        };
        let elements: Vec<TensorId> = elements.iter().zip(combine.identity(kind)).map(cut).collect();
        let (mut within, mut totals) = (Vec::new(), Vec::new());
        for width in 1..=combine.width() {
            // The first half of a linear map is the product of the factors.
            let combine = if width < combine.width() { Combine::Monoid(Monoid::Prod) } else { combine };
            let own = self.scan(Walk { combine, axis: axis + 1, ..walk }, &elements[..width], &chunked);
            let end = if walk.reversed { 0 } else { length as i64 - 1 };
            totals.push(match combine {
                Combine::Monoid(monoid) => self.fold("totals", &of_chunks, (monoid, kind), &[length], |b, at, step| {
                    b.read(elements[0], &inserted(at, step[0].clone()))
                }),
                _ => self.view(own, &of_chunks, |at| inserted(at, end.into())),
            });
            within.push(own);
        }
        let before = self.scan(Walk { exclusive: true, ..walk }, &totals, &of_chunks);
        self.define("joined", shape, kind, |b, at| {
            let chunk = with_index(at, axis, at[axis].floor_div(length as i64));
            let place = inserted(&chunk, at[axis].modulo(length as i64));
            // The result's last component needs no other of the earlier state.
            let earlier = vec![b.read(before, &chunk); within.len()];
            let later: Vec<TermId> = within.iter().map(|&own| b.read(own, &place)).collect();
            combine.apply(&earlier, &later, |func, args| b.map(func, args))[within.len() - 1]
        })
    }
}
