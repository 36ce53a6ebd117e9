//! Lets kernels made for a padded tensor use the caller's dense one: padding reads as zeros, and is never written.

use super::kernels::{apply, only_if, value_of};
use std::sync::Arc;
use superopt_ir::launch::{Buffer, Launch};
use superopt_ir::program::Tensor;
use superopt_ir::scalar::Func::{Add, And, Lt, Mul, Sub};
use superopt_ir::size::{Bounds, Size};
use superopt_ir::thread::{Address, Expr, Kernel, Registers, Shortening, Space, Stmt, TensorMap, Ty};

/// An axis of a padded tensor whose true extent is `size`.
struct Varying<'a> {
    size: &'a Size,
    capacity: u64,
    /// The bytes of one step along it.
    row: u64,
    tensor_bytes: u64,
    may_be_empty: bool,
}

/// The launches with `buffers` taken as dense tensors of this shape. `None` if some access could straddle its edge.
pub(super) fn on_dense(
    launches: &[Launch],
    buffers: &[Buffer],
    padded: &Tensor,
    (shape, bounds): (&[Size], &Bounds),
) -> Option<Vec<Launch>> {
    let mut launches = launches.to_vec();
    // Outermost first, so that rows still have their padded length.
    for (axis, size) in shape.iter().enumerate().filter(|(_, size)| size.varies()) {
        let row = padded.shape[axis + 1..].iter().product::<u64>() * padded.dtype.bytes();
        let (capacity, may_be_empty) = (padded.shape[axis], size.range(bounds).0 <= 0);
        let varying = (padded.bytes() > 0).then(|| Varying {
            size,
            capacity,
            row,
            tensor_bytes: padded.bytes(),
            may_be_empty,
        })?;
        for launch in &mut launches {
            for (parameter, _) in (0..).zip(&launch.buffers).filter(|(_, own)| buffers.contains(own)) {
                varying.shorten(Arc::make_mut(&mut launch.kernel), parameter)?;
            }
        }
    }
    Some(launches)
}

/// Replaces each load of `buffer`, which holds one i64, by the size's value.
pub(super) fn give_size(launches: &mut [Launch], buffer: Buffer, size: &Size) {
    for launch in launches {
        let Some(parameter) = launch.buffers.iter().position(|&own| own == buffer) else { continue };
        Arc::make_mut(&mut launch.kernel).replace_statements(|stmt| match stmt {
            Stmt::Load { into, from, .. } if from.space == Space::Global(parameter as u32) => {
                vec![Stmt::Set(into, value_of(size))]
            }
            _ => vec![stmt],
        });
    }
}

impl Varying<'_> {
    fn shorten(&self, kernel: &mut Kernel, parameter: u32) -> Option<()> {
        kernel.maps.iter_mut().filter(|map| map.buffer == parameter).try_for_each(|map| self.shorten_map(map))?;
        let (old, mut is_in_rows) = (kernel.clone(), true);
        kernel.replace_statements(|mut stmt| {
            let (address, bytes) = match &mut stmt {
                Stmt::Load { from: address, bytes, .. } | Stmt::Store { to: address, bytes, .. } => (address, *bytes),
                Stmt::CopyAsync { from, .. } => (from, 16),
                Stmt::Prefetch(address) => (address, 1),
                _ => return vec![stmt],
            };
            if address.space != Space::Global(parameter) {
                return vec![stmt];
            }
            is_in_rows &= self.row.is_multiple_of(bytes.into());
            let is_inside = self.locate(&old, address);
            match stmt {
                Stmt::CopyAsync { to, from, valid } => {
                    vec![Stmt::CopyAsync { to, from, valid: apply(And, valid, is_inside) }]
                }
                Stmt::Load { ref into, .. } => {
                    [zeros(&old, into, bytes), vec![only_if(is_inside, vec![stmt])]].concat()
                }
                _ => vec![only_if(is_inside, vec![stmt])],
            }
        });
        is_in_rows.then_some(())
    }

    /// Moves an address into the dense tensor, and gives the condition on which it exists there.
    fn locate(&self, kernel: &Kernel, address: &mut Address) -> Expr {
        let (offset, size) = (address.offset.clone(), value_of(self.size));
        let is_narrow = kernel.type_of(&offset) == Ty::I32 && self.tensor_bytes <= i32::MAX as u64;
        let (offset, size) = match kernel.type_of(&offset) {
            _ if is_narrow => (offset, Expr::Resize(Ty::I32, size.into())),
            Ty::I32 => (Expr::Resize(Ty::I64, offset.into()), size),
            _ => (offset, size),
        };
        let number = |value: u64| if is_narrow { Expr::I32(value as i32) } else { Expr::I64(value as i64) };
        let (used, period) = (apply(Mul, size, number(self.row)), self.capacity * self.row);
        if period == self.tensor_bytes {
            return apply(Lt, offset, used);
        }
        let [before, within] = [Expr::Quotient, Expr::Remainder].map(|by| by(offset.clone().into(), period as i64));
        address.offset = apply(Sub, offset, apply(Mul, before, apply(Sub, number(period), used.clone())));
        apply(Lt, within, used)
    }

    /// One of the map's axes must span this one whole, with the others inside one of its steps or around it.
    fn shorten_map(&self, map: &mut TensorMap) -> Option<()> {
        let period = self.capacity * self.row;
        let axes = || map.extents.iter().copied().zip(map.stride_bytes.iter().copied());
        let axis = axes().position(|(extent, stride)| extent * stride == period && self.row.is_multiple_of(stride))?;
        let step = map.stride_bytes[axis];
        let others = || axes().enumerate().filter(|&(other, _)| other != axis).map(|(_, other)| other);
        let inner = others().filter(|&(_, stride)| stride <= step).map(|(extent, stride)| (extent - 1) * stride);
        let is_inside = map.offset_bytes + inner.sum::<u64>() + u64::from(map.element_bytes) <= step;
        let is_around = |stride: u64| stride.is_multiple_of(period) && (stride / self.capacity).is_multiple_of(16);
        let fits = is_inside && others().all(|(_, stride)| stride <= step || is_around(stride)) && !self.may_be_empty;
        fits.then(|| map.shortenings.push(Shortening { axis, size: self.size.clone(), capacity: self.capacity }))
    }
}

fn zeros(kernel: &Kernel, first: &Registers, bytes: u32) -> Vec<Stmt> {
    let (zero, register_bytes) = match kernel.var(first.array).ty {
        Ty::F32 => (Expr::float(0.0), 4),
        Ty::I64 => (Expr::I64(0), 8),
        _ => (Expr::Word(0), 4),
    };
    let register =
        |at: u32| Registers { index: apply(Add, first.index.clone(), Expr::I32(at as i32)), ..first.clone() };
    (0..bytes.div_ceil(register_bytes)).map(|at| Stmt::Set(register(at), zero.clone())).collect()
}
