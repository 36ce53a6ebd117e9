//! What no kernel can avoid: moving each tensor once, and doing the products.

use crate::fuse::Liveness;
use std::collections::BTreeMap;
use std::ops::Range;
use superopt_ir::dtype::DType;
use superopt_ir::fusion::{Fusion, Product, Store};
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::masks;
use superopt_ir::passes::reductions;
use superopt_ir::program::Tensor;
use superopt_ir::target::Target;
use superopt_ir::term::{TensorId, Term, TermId, Terms};

/// A product of f32 takes this many of bf16.
pub const LIMB_PRODUCTS: f64 = 6.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Floor {
    pub bytes: f64,
    /// Those of them that are of `constant` tensors.
    pub constant_bytes: f64,
    /// Of products of 16-bit floats, with half of those of bytes; and of f32.
    pub matrix_flops: f64,
    pub scalar_flops: f64,
    /// Of a fusion, the least share of a loop's steps that its masks leave.
    pub unmasked: f64,
    /// Whether data may cut its work short, or make it read the same elements again.
    pub is_up_to_data: bool,
}

pub(crate) fn volume(terms: &Terms, term: TermId) -> f64 {
    terms.free(term).iter().map(|axis| axis.extent as f64).product()
}

fn is_up_to_data(terms: &Terms, parts: &[TermId]) -> bool {
    let is_gather = |part: TermId| matches!(terms[part], Term::Read(..)) && !terms[part].operands().is_empty();
    parts.iter().any(|&part| is_gather(part) || masks::Limit::of(terms, part).is_some())
}

/// The share of all points at which every mask holds, from a fixed sample.
pub fn unmasked_share(masks: &[Index]) -> f64 {
    const SAMPLES: usize = 2048;
    let mut rng = fastrand::Rng::with_seed(0);
    let holds = |_: &usize| {
        let mut point: BTreeMap<Axis, i64> = BTreeMap::new();
        let mut leaf = |atom: &Atom| match atom {
            Atom::Axis(axis) => *point.entry(*axis).or_insert_with(|| rng.u64(..axis.extent.max(1)) as i64),
            _ => 0,
        };
        masks.iter().all(|mask| mask.evaluate(&mut leaf) >= 0)
    };
    if masks.is_empty() { 1.0 } else { (0..SAMPLES).filter(holds).count().max(1) as f64 / SAMPLES as f64 }
}

impl Floor {
    /// Masks are not followed from one definition to the next, so the products of a run that has any are left out.
    pub fn of_run(liveness: &Liveness, run: &Range<usize>) -> Floor {
        let program = liveness.program;
        let mut touched: BTreeMap<TensorId, f64> = BTreeMap::new();
        for position in run.clone() {
            for &(tensor, elements) in &liveness.reads[position] {
                if liveness.within(run, tensor).is_none() {
                    let most = touched.entry(tensor).or_default();
                    *most = most.max(elements.min(program.tensor(tensor).elements() as f64));
                }
            }
        }
        let stored =
            liveness.stored(run).map(|position| program.tensor(program.definitions[position].tensor).bytes() as f64);
        let bytes = |(&tensor, elements): (&TensorId, &f64)| elements * program.tensor(tensor).dtype.bytes() as f64;
        let members = liveness.members(run);
        let mut floor = Floor {
            bytes: touched.iter().map(bytes).chain(stored).sum(),
            constant_bytes: touched.iter().filter(|(tensor, _)| program.tensor(**tensor).constant).map(bytes).sum(),
            is_up_to_data: members.iter().any(|&position| is_up_to_data(&program.terms, &liveness.parts[position])),
            ..Floor::default()
        };
        if !members.iter().any(|&position| liveness.masked[position]) {
            let least_share = members.iter().filter_map(|&position| liveness.range_share(position)).fold(1.0, f64::min);
            for &position in &members {
                let share = if liveness.is_recomputed[position] { least_share } else { 1.0 };
                floor.matrix_flops += share * liveness.products[position].matrix_flops;
                floor.scalar_flops += share * liveness.products[position].scalar_flops;
            }
        }
        floor
    }

    /// The products within a term.
    pub fn of_products(terms: &Terms, tensors: &[Tensor], roots: impl IntoIterator<Item = TermId>) -> Floor {
        let mut floor = Floor::default();
        for term in terms.reachable(roots) {
            if let Some(product) = Product::forms(terms, tensors, term).first() {
                let flops = if product.dtype == DType::F32 { &mut floor.scalar_flops } else { &mut floor.matrix_flops };
                *flops += product.dtype.bytes().min(2) as f64 * volume(terms, term) * product.axis.extent as f64;
            }
        }
        floor
    }

    pub fn of_fusion(fusion: &Fusion) -> Floor {
        let mut floor = Floor { unmasked: 1.0, ..Floor::default() };
        let mut touched: BTreeMap<TensorId, u64> = BTreeMap::new();
        for piece in &fusion.pieces {
            let stores: Vec<Store> = [&piece.prologue[..], &piece.stores].concat();
            for access in
                fusion.accesses(&stores).iter().filter(|a| piece.prologue.iter().all(|s| s.tensor != a.tensor))
            {
                let most = touched.entry(access.tensor).or_default();
                *most = fusion.bytes(access).max(*most);
            }
            let all = reductions(fusion, &stores, |_, _| true);
            let pass_of = |axis| all.iter().copied().filter(|r| r.axis == axis).collect::<Vec<_>>();
            let share = all
                .iter()
                .map(|r| unmasked_share(&masks::required(&fusion.terms, &pass_of(r.axis))))
                .fold(1.0, f64::min);
            let products = Floor::of_products(&fusion.terms, &fusion.tensors, stores.iter().map(|store| store.value));
            floor.matrix_flops += products.matrix_flops * share;
            floor.scalar_flops += products.scalar_flops * share;
            floor.unmasked = floor.unmasked.min(share);
            floor.is_up_to_data |= is_up_to_data(&fusion.terms, &fusion.needed(&stores));
        }
        let constant = touched.iter().filter(|(tensor, _)| fusion.tensor(**tensor).constant);
        let constant_bytes = constant.map(|(_, &bytes)| bytes as f64).sum();
        Floor { bytes: touched.values().map(|&bytes| bytes as f64).sum(), constant_bytes, ..floor }
    }

    pub fn us(&self, target: &Target) -> f64 {
        self.memory_us(target).max(self.products_us(target))
    }

    pub fn memory_us(&self, target: &Target) -> f64 {
        self.bytes / target.memory_bytes_per_us
    }

    pub fn products_us(&self, target: &Target) -> f64 {
        (self.matrix_flops + LIMB_PRODUCTS * self.scalar_flops) / target.matrix_flops_per_us
    }
}

/// The tensors that a term reads, each with how many of its elements one read can reach.
pub fn reads(terms: &Terms, term: TermId) -> Vec<(TensorId, f64)> {
    let read = |part| if let Term::Read(tensor, ..) = terms[part] { Some((tensor, volume(terms, part))) } else { None };
    terms.reachable([term]).into_iter().filter_map(read).collect()
}
