//! Chooses a piece's axes: one for each loop that the kernel should have.

use super::Sharing;
use rustc_hash::FxHashMap;
use superopt_ir::fusion::{Fusion, Product, Store};
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::passes;
use superopt_ir::scan::Course;
use superopt_ir::term::Term;

/// Names of the axes made here start above those of stored axes and binders.
const FIRST_NAME: u32 = 256;
const MOST_OUTER_AXES: usize = 12;

/// The stores with axes replaced. A binder may only be replaced by another axis.
pub fn reindexed(fusion: &mut Fusion, stores: &[Store], values: &[(Axis, Index)]) -> Vec<Store> {
    let value_of = |axis: Axis| values.iter().find(|(own, _)| *own == axis).map(|(_, value)| value.clone());
    let mut moved = FxHashMap::default();
    for term in fusion.needed(stores) {
        let rebuilt = fusion.terms[term].rebuilt(|operand| moved[&operand], value_of);
        let renamed = rebuilt.map_binder(|binder| value_of(binder).and_then(|value| value.as_axis()).unwrap_or(binder));
        moved.insert(term, fusion.terms.add(renamed));
    }
    let store = |store: &Store| Store {
        tensor: store.tensor,
        offset: store.offset.substitute(&mut |atom| if let Atom::Axis(axis) = atom { value_of(*axis) } else { None }),
        value: moved[&store.value],
    };
    stores.iter().map(store).collect()
}

/// Chooses the axes of one piece. Says whether a kernel can run it.
pub fn choose(fusion: &mut Fusion, stores: &mut Vec<Store>, sharing: Sharing) -> bool {
    if fusion.needed(stores).into_iter().all(|term| fusion.terms.as_scan(term).is_none()) {
        identify(fusion, stores, sharing);
        regroup(fusion, stores);
        // Rows that were several axes, as a batch and its tokens are, only now match the axis of a sum of columns.
        if sharing == Sharing::Most {
            identify(fusion, stores, sharing);
        }
        return true;
    }
    // A scan within chunks is read along an axis only once that is split.
    regroup(fusion, stores);
    align_scans(fusion, stores);
    Course::of(fusion, stores).is_ok() && {
        identify(fusion, stores, Sharing::Free);
        Course::of(fusion, stores).is_ok()
    }
}

/// Has each scan run along the axis that it is read along, the outer ones first.
fn align_scans(fusion: &mut Fusion, stores: &mut [Store]) {
    let unaligned = |fusion: &Fusion, stores: &[Store]| {
        fusion.needed(stores).into_iter().rev().find_map(|term| {
            let scan = fusion.terms.as_scan(term)?;
            Some((term, scan.clone(), scan.along(&fusion.terms).filter(|&axis| axis != scan.binder)?))
        })
    };
    while let Some((term, scan, axis)) = unaligned(fusion, stores) {
        let aligned = scan.rebound(&mut fusion.terms, axis);
        let replacements = FxHashMap::from_iter([(term, fusion.terms.scan(aligned))]);
        stores.iter_mut().for_each(|store| store.value = fusion.terms.replace(store.value, &replacements));
    }
}

/// Makes one axis of two that walk the same tensor in the same way and never meet. Reductions then share their
/// terms and passes, and a row that is reduced and then stored stays on chip.
pub fn identify(fusion: &mut Fusion, stores: &mut Vec<Store>, sharing: Sharing) {
    while let Some(identified) = identify_one(fusion, stores, sharing) {
        *stores = identified;
    }
}

fn identify_one(fusion: &mut Fusion, stores: &[Store], sharing: Sharing) -> Option<Vec<Store>> {
    let (axes, accesses) = (fusion.axes(stores), fusion.accesses(stores));
    let walks = |axis: Axis| {
        let along = accesses.iter().filter(move |access| access.offset.mentions(axis));
        along.map(move |access| (access.tensor, access.offset.stride(axis)))
    };
    let reductions = |fusion: &Fusion, stores: &[Store], without: Option<Axis>| {
        let counts = |&term: &_| {
            matches!(fusion.terms[term], Term::Reduce(..))
                && without.is_none_or(|a| !fusion.terms.free(term).contains(&a))
        };
        fusion.needed(stores).into_iter().filter(counts).count()
    };
    for &from in axes.inner.iter().rev().chain(&axes.outer) {
        for &to in axes.inner.iter().filter(|&&to| to != from && to.extent == from.extent && !axes.meet(from, to)) {
            let are_alike = walks(from).any(|walk| walks(to).any(|other| walk == other));
            if are_alike || (sharing == Sharing::Most && contract_alike(fusion, stores, [from, to])) {
                let identified = reindexed(fusion, stores, &[(from, to.into())]);
                // A stored axis with reductions of its own is better shared out among blocks.
                if axes.inner.contains(&from)
                    || (sharing == Sharing::Most && streams(fusion, &identified) >= streams(fusion, stores))
                    || reductions(fusion, &identified, None) <= reductions(fusion, stores, Some(from))
                {
                    return Some(identified);
                }
            }
        }
    }
    None
}

/// How many sums run beside their max.
fn streams(fusion: &Fusion, stores: &[Store]) -> usize {
    passes::reductions(fusion, stores, |_, _| true).iter().filter(|own| own.stream.is_some()).count()
}

/// Whether products of one shape contract the two axes. In one loop, their operands can share rings.
fn contract_alike(fusion: &Fusion, stores: &[Store], axes: [Axis; 2]) -> bool {
    let [first, second] = axes.map(|axis| {
        let contracts = |&term: &_| Product::of(&fusion.terms, term).is_some_and(|product| product.axis == axis);
        fusion.needed(stores).into_iter().find(contracts).map(|term| fusion.terms.free(term))
    });
    first.is_some() && first == second
}

/// Splits outer axes where they are divided, and merges those that are adjacent wherever they occur.
fn regroup(fusion: &mut Fusion, stores: &mut Vec<Store>) {
    let mut names = FIRST_NAME..;
    let mut fresh = |extent: u64| Axis { name: names.next().unwrap_or_default(), extent };
    while let Some((axis, by)) = divided(fusion, stores) {
        let digits = Index::from(fresh(axis.extent / by)) * by as i64 + fresh(by);
        *stores = reindexed(fusion, stores, &[(axis, digits)]);
    }
    while let Some((slow, fast)) = adjacent(fusion, stores) {
        *stores = reindexed(fusion, stores, &[(slow, 0.into()), (fast, fresh(slow.extent * fast.extent).into())]);
    }
}

fn indices<'a>(fusion: &'a Fusion, stores: &'a [Store]) -> Vec<&'a Index> {
    let read = fusion.needed(stores).into_iter().flat_map(|term| fusion.terms[term].indices());
    read.chain(stores.iter().map(|store| &store.offset)).collect()
}

fn divided(fusion: &Fusion, stores: &[Store]) -> Option<(Axis, u64)> {
    let outer = Some(fusion.axes(stores).outer).filter(|outer| outer.len() < MOST_OUTER_AXES)?;
    let mut found = None;
    for index in indices(fusion, stores) {
        index.walk(&mut |atom| {
            if let Atom::Div(inner, by) | Atom::Mod(inner, by) = atom
                && let shift = if matches!(atom, Atom::Div(..)) { inner.constant() } else { 0 }
                && let Some(axis) = ((**inner).clone() - shift).as_axis()
                && outer.contains(&axis)
                && axis.extent > *by as u64
                && axis.extent.is_multiple_of(*by as u64)
            {
                found = Some((axis, *by as u64));
            }
        });
    }
    found
}

fn adjacent(fusion: &Fusion, stores: &[Store]) -> Option<(Axis, Axis)> {
    let (outer, indices) = (fusion.axes(stores).outer, indices(fusion, stores));
    let follows = |slow: Axis, fast: Axis| {
        let in_step = |index: &&Index| {
            index
                .stride(slow)
                .zip(index.stride(fast))
                .is_some_and(|(a, b)| Some(a) == b.checked_mul(fast.extent as i64))
        };
        slow != fast && indices.iter().all(in_step)
    };
    outer.iter().find_map(|&slow| outer.iter().find(|&&fast| follows(slow, fast)).map(|&fast| (slow, fast)))
}
