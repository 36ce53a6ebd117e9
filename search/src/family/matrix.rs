//! Families that run products on tensor cores. One outer axis is the rows of every dot; the dots' other axes lie
//! within groups of four lanes, as the instructions want them.

use super::sizes::{Sizes, up_to};
use super::split::{fit_parts, main_stores};
use super::{Sketch, Structure, feed};
use crate::Settings;
use rustc_hash::FxHashSet;
use superopt_ir::Numerics;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::family::{Digit, Dot, Merge, Schedule, Split, Tiling};
use superopt_ir::formula::Formula;
use superopt_ir::fusion::{Access, Fusion, Piece, Product, Store};
use superopt_ir::index::Axis;
use superopt_ir::instruction::MOST_COARSE_TERMS;
use superopt_ir::scalar::{Func, Monoid};
use superopt_ir::term::{Term, TermId};
use superopt_ir::tile::RingSource;

const WARPS: [u64; 7] = [1, 2, 3, 4, 6, 8, 16];
/// Repeats are counted in groups of eight elements, and an instruction contracts two of them, or four of bytes.
const COLUMN_REPEATS: [u64; 14] = [1, 2, 3, 4, 5, 6, 8, 9, 10, 12, 16, 20, 24, 32];
const CONTRACTED_REPEATS: [u64; 10] = [2, 4, 6, 8, 10, 12, 16, 20, 24, MOST_COARSE_TERMS / 8];
/// In bytes, the fastest first. Along a longer run than this, what a last tile wastes costs less than narrow rows.
const SWIZZLES: [u64; 3] = [128, 64, 32];
const SHORT_RUN: u64 = 256;

pub fn sketch(
    fusion: &Fusion,
    piece: &Piece,
    structure: Structure,
    split: Option<Split<Formula>>,
    sizes: &mut Sizes,
    Settings { target, numerics, .. }: &Settings,
) -> Option<Sketch> {
    let stores = main_stores(fusion, piece, split.as_ref());
    let axes = fusion.axes(&piece.stores);
    let splits_f32 = !structure.engine.is_asynchronous() && target.is_checked;
    let runs = |term: TermId, dtype: DType| {
        structure.engine.instruction(dtype).is_some_and(|row| row.since <= target.arch)
            && (dtype != DType::F32 || splits_f32)
            && (!dtype.is_f8() || (*numerics == Numerics::Stable && is_next_rounded(fusion, piece, term)))
    };
    let candidates = axes.outer.iter().map(|&rows| {
        // One kernel's tiles suit one depth of instruction, and its steps one way of summing.
        let narrowest = dots(fusion, &stores, rows, runs);
        let class = |dot: &Dot| (dot.dtype.bytes() == 1).then(|| dot.dtype.is_f8());
        let is_mixed = narrowest.iter().any(|dot| class(dot) != class(&narrowest[0]));
        if is_mixed {
            dots(fusion, &stores, rows, |term, dtype| dtype.bytes() > 1 && runs(term, dtype))
        } else {
            narrowest
        }
    });
    let (with_columns, with_vectors): (Vec<Vec<Dot>>, Vec<Vec<Dot>>) =
        candidates.map(|dots| dots.into_iter().partition(|dot| dot.column_axis().is_some())).unzip();
    let has_only_vectors = with_columns.iter().all(Vec::is_empty) && !structure.engine.is_asynchronous();
    let candidates = if has_only_vectors { with_vectors } else { with_columns }.into_iter();
    let dots =
        candidates.filter(|dots| !dots.is_empty() && layouts_agree(fusion, &stores, dots)).nth(structure.lead)?;
    let rows = dots[0].rows;
    let over_warps = if structure.pairs_rows { Some(second_of_rows(fusion, &axes.outer, &dots)?) } else { None };
    let mut paired: Vec<Axis> = axes.all().filter(|&axis| is_paired(&dots, axis)).collect();
    paired.sort_by_key(|&axis| (split.as_ref().is_none_or(|split| split.axis != axis), std::cmp::Reverse(axis.extent)));
    let (columns, depths): (Vec<Axis>, Vec<Axis>) = paired.iter().partition(|axis| axes.outer.contains(axis));
    if split.as_ref().is_some_and(|split| split.axis != depths[0]) {
        return None;
    }

    let instruction = structure.engine.instruction(dots[0].dtype)?;
    let (is_asynchronous, per_word) = (instruction.is_asynchronous, 4 / instruction.operand_bytes());
    // `wgmma` may need its tiles padded to whole swizzled rows.
    let cover =
        |axis: Axis| axis.extent.next_multiple_of(if is_asynchronous { 32 * per_word } else { 4 * per_word }) / 8;
    let mut warps = |name, allowed: bool, enough| sizes.symbol(name, up_to(&WARPS, if allowed { enough } else { 1 }));
    let depth_warps = warps("depth_warps", !is_asynchronous && split.is_some(), depths[0].extent / instruction.depth);
    let column_warps =
        warps("column_warps", !is_asynchronous, columns.first().map_or(1, |axis| axis.extent / instruction.columns));
    let enough_warps = over_warps.map_or(rows.extent.div_ceil(instruction.rows), |axis| axis.extent);
    let row_warps = match is_asynchronous {
        true => sizes.symbol("row_warps", up_to(&[1, 2, 3].map(|groups| groups * instruction.warps), enough_warps)),
        false => warps("row_warps", true, enough_warps),
    };
    if let Some(split) = split.as_ref().filter(|split| split.merge == Merge::Slices) {
        sizes.require("nothing to merge", 2, split.parts.clone() * depth_warps.clone());
    }
    let column_stride = depth_warps.clone() * 32;
    let row_stride = column_stride.clone() * column_warps.clone();
    let threads = row_stride.clone() * row_warps.clone();

    let accesses = fusion.accesses(&stores);
    let in_operands = fusion.terms.reachable(dots.iter().flat_map(|dot| [dot.left, dot.right]));
    let is_operand = |access: &Access| access.read.is_some_and(|read| in_operands.contains(&read));
    let mut tilings: Vec<Tiling<Formula>> = axes.all().map(Tiling::single).collect();
    for tiling in &mut tilings {
        let axis = tiling.axis;
        if axis == rows {
            let repeats: &[u64] = if is_asynchronous {
                &[2]
            } else if rows.extent <= 8 {
                &[1]
            } else {
                &[2, 4, 8]
            };
            tiling.repeats = sizes.symbol("row_repeats", up_to(repeats, rows.extent.div_ceil(8)));
            tiling.lanes = Digit::new(4, 8);
        }
        if axis == over_warps.unwrap_or(rows) {
            tiling.warps = Digit::new(row_stride.clone(), row_warps.clone());
        } else if let Some(number) = columns.iter().position(|&other| other == axis) {
            let name = numbered("column", number);
            tiling.repeats = sizes.symbol(&format!("{name}_repeats"), up_to(&COLUMN_REPEATS, cover(axis)));
            (tiling.vector, tiling.lanes) = (2.into(), Digit::new(1, 4));
            tiling.warps = Digit::new(column_stride.clone(), column_warps.clone());
        } else if let Some(number) = depths.iter().position(|&other| other == axis) {
            let name = numbered("depth", number);
            // Along an axis that is only contracted, any order of the elements will do, so loads may be wider.
            let mut along = accesses.iter().filter(|access| is_operand(access) && access.axes.contains(&axis));
            let is_free = !is_asynchronous
                && dots.iter().all(|dot| dot.columns != axis)
                && along.all(|access| access.offset.stride(axis).is_none_or(|stride| stride == 1));
            let vectors = [2, 4, 8, 16].into_iter().filter(|&own| is_asynchronous || own >= per_word);
            let vectors = Vec::from_iter(vectors.take(if is_free { usize::MAX } else { 1 }));
            tiling.vector = sizes.symbol(&format!("{name}_vector"), &vectors);
            let repeats: &[u64] = if is_free || vectors[0] > 2 { &COLUMN_REPEATS } else { &CONTRACTED_REPEATS };
            tiling.repeats = sizes.symbol(&format!("{name}_repeats"), up_to(repeats, cover(axis)));
            tiling.lanes = Digit::new(1, 4);
            tiling.warps = if number == 0 { Digit::new(32, depth_warps.clone()) } else { Digit::none() };
            sizes.require_multiple("instruction shape", tiling.registers(), instruction.depth / 4);
        }
    }
    for tiling in tilings.iter().filter(|tiling| dots.iter().any(|dot| dot.columns == tiling.axis)) {
        sizes.require("instruction shape", tiling.vector.clone(), 2);
        // Wide tiles of 8-bit floats are summed in halves, and integers have no instruction for the other widths.
        if is_asynchronous && per_word == 4 {
            sizes.require_multiple("instruction shape", tiling.repeats.clone(), 2);
        }
    }
    let mut schedule = Schedule { engine: structure.engine, dots, split, ..Schedule::scalar(tilings) };
    fit_parts(piece, &mut schedule, sizes);
    if structure.rings {
        let is_streamed = |access: &Access| access.axes.iter().any(|axis| depths.contains(axis));
        schedule.rings = feed::rings(
            (fusion, piece, &stores),
            &schedule,
            (structure.picks_rows, target.arch.abilities().tma),
            sizes,
            |a| is_operand(a) && is_streamed(a),
        )?;
    }
    if is_asynchronous {
        constrain_descriptors(fusion, &schedule, sizes)?;
    }
    if structure.staged_stores {
        schedule.staged_stores =
            Some(feed::staged_stores(fusion, piece, &schedule, sizes)).filter(|all| !all.is_empty())?;
    }
    let lead = format!("rows along {rows}") + &over_warps.map_or(String::new(), |axis| format!(" and {axis}"));
    Some(Sketch { schedule, threads, lead })
}

/// Whether a product is only scaled and added to, until it is rounded to 16 bits or fewer.
fn is_next_rounded(fusion: &Fusion, piece: &Piece, product: TermId) -> bool {
    let is_narrow = |dtype: DType| dtype.kind() == Kind::Real && dtype.bytes() <= 2;
    let root = |store: &Store| (store.value, is_narrow(fusion.tensor(store.tensor).dtype));
    let (mut open, mut seen) = (Vec::from_iter(piece.stores.iter().map(root)), FxHashSet::default());
    while let Some((term, is_rounded)) = open.pop() {
        let below = match fusion.terms[term] {
            Term::Map(Func::Cast(dtype), _) if is_narrow(dtype) => true,
            Term::Map(Func::Cast(DType::F32) | Func::Mul | Func::Add | Func::Neg, _) => is_rounded,
            Term::Reduce(Monoid::Sum, ..) => is_rounded,
            _ => false,
        };
        open.extend(fusion.terms[term].operands().into_iter().map(|own| (own, below)).filter(|&own| seen.insert(own)));
        if term == product && !is_rounded {
            return false;
        }
    }
    true
}

/// Another axis that only left operands have, for the warps to take. It serves windows, whose axes cannot be merged.
fn second_of_rows(fusion: &Fusion, outer: &[Axis], dots: &[Dot]) -> Option<Axis> {
    let is_window =
        |dot: &Dot| RingSource::of(fusion, dot.left).is_some_and(|own| !own.offset.is_affine() && !own.is_picked());
    let is_of_rows = |axis: &Axis| dots.iter().all(|dot| dot.groups(&fusion.terms).rows[1..].contains(axis));
    let waste = |axis: &Axis| (axis.extent.next_multiple_of(8) * 16 / axis.extent, std::cmp::Reverse(axis.extent));
    outer.iter().rev().copied().filter(|axis| is_of_rows(axis) && dots.iter().all(is_window)).min_by_key(waste)
}

fn numbered(name: &str, number: usize) -> String {
    if number == 0 { name.to_owned() } else { format!("{name}{}", number + 1) }
}

fn is_paired(dots: &[Dot], axis: Axis) -> bool {
    dots.iter().any(|dot| dot.columns == axis || dot.contracted == axis)
}

/// The products in which just one operand depends on `rows`.
fn dots(fusion: &Fusion, stores: &[Store], rows: Axis, runs: impl Fn(TermId, DType) -> bool) -> Vec<Dot> {
    let free = |term| fusion.terms.free(term);
    let forms = |term| (term, Product::forms(&fusion.terms, &fusion.tensors, term));
    let products = Vec::from_iter(fusion.needed(stores).into_iter().map(forms).filter(|(_, forms)| !forms.is_empty()));
    let contracted = Vec::from_iter(products.iter().map(|(_, forms)| forms[0].axis));
    let dot = |(term, forms): (TermId, Vec<Product>)| {
        let product = forms.into_iter().find(|form| runs(term, form.dtype))?;
        let [a, b] = product.operands;
        let (left, right) = if free(a).contains(&rows) { (a, b) } else { (b, a) };
        // What a later dot contracts has to lie as columns do.
        let own = free(right).iter().copied().filter(|axis| !free(left).contains(axis));
        // A matrix that is only read gains nothing from tensor cores. One that is computed in pairs need not be widened.
        let is_computed = product.dtype.is_half() && fusion.loaded(left).is_none();
        let columns = own.max_by_key(|axis| (contracted.contains(axis), axis.extent));
        let columns = columns.or(is_computed.then_some(Dot::NO_COLUMNS))?;
        let fits = free(left).contains(&rows)
            && !free(right).contains(&rows)
            && [left, right].iter().all(|&operand| free(operand).contains(&product.axis));
        fits.then_some(Dot { term, dtype: product.dtype, left, right, rows, columns, contracted: product.axis })
    };
    products.into_iter().filter_map(dot).collect()
}

/// Whether every value has at most one axis across groups of lanes and one within them.
fn layouts_agree(fusion: &Fusion, stores: &[Store], dots: &[Dot]) -> bool {
    let terms = &fusion.terms;
    let fits = |axes: &[Axis], view: Option<Axis>| {
        axes.iter().filter(|&&axis| is_paired(dots, axis) && Some(axis) != view).count() <= 1
    };
    let is_max_over = |term, axis| matches!(terms[term], Term::Reduce(Monoid::Max, binder, _) if binder == axis);
    let mut open: Vec<(TermId, Option<Axis>)> = stores.iter().map(|store| (store.value, None)).collect();
    let mut seen = FxHashSet::default();
    while let Some((term, view)) = open.pop() {
        let view = view.filter(|axis| terms.free(term).contains(axis));
        if !seen.insert((term, view)) {
            continue;
        }
        let mut axes = terms.free(term).to_vec();
        match dots.iter().find(|dot| dot.term == term) {
            Some(_) if view.is_some() => return false,
            // A sum is rescaled in its own layout, so the max that it streams with cannot be a right operand's.
            Some(dot) if terms.reachable([dot.right]).into_iter().any(|part| is_max_over(part, dot.contracted)) => {
                return false;
            }
            Some(dot) => open.extend([(dot.left, None), (dot.right, Some(dot.columns))]),
            None => {
                axes.extend(if let Term::Reduce(_, binder, _) = terms[term] { Some(binder) } else { None });
                open.extend(terms[term].operands().into_iter().map(|operand| (operand, view)));
            }
        }
        if !fits(&axes, view) {
            return false;
        }
    }
    stores.iter().all(|store| fits(&terms.free_in(std::slice::from_ref(&store.offset)), None))
}

/// `wgmma` takes right operands, and plain left ones, from shared memory in rows of 128 bytes, or of 64 or 32 where
/// a short run is no multiple of that. Bytes must all come from there, and run along the contracted axis.
fn constrain_descriptors(fusion: &Fusion, schedule: &Schedule<Formula>, sizes: &mut Sizes) -> Option<()> {
    for dot in &schedule.dots {
        let staged = |operand: TermId| {
            let in_ring = schedule.rings.iter().any(|ring| ring.reads.contains(&operand));
            RingSource::of(fusion, operand).filter(|own| in_ring && fusion.tensor(own.tensor).dtype == dot.dtype)
        };
        let left = if dot.dtype.is_half() { staged(dot.left) } else { Some(staged(dot.left)?) };
        let sources = [Some(staged(dot.right)?), left].into_iter().flatten();
        let runs = sources.map(|source| source.run().filter(|(run, _)| dot.dtype.is_half() || *run == dot.contracted));
        let runs: Vec<(Axis, u64)> = runs.collect::<Option<_>>()?;
        for &(run, _) in &runs {
            let length = runs.iter().filter(|own| own.0 == run).map(|own| own.1).min()?;
            let divides = |width: &u64| length <= SHORT_RUN && (length * dot.dtype.bytes()).is_multiple_of(*width);
            let width = SWIZZLES.into_iter().find(divides).unwrap_or(SWIZZLES[0]);
            sizes.require_multiple("swizzle width", schedule.tiling(run).tile(), width / dot.dtype.bytes());
        }
    }
    Some(())
}
