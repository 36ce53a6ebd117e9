//! The tile programs store the terms of their instance, but for reductions that they split and merge again.

use crate::error::ensure;
use crate::recipe::{check_form, digits, passes};
use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::family::Dot;
use superopt_ir::fusion::{Fusion, Store};
use superopt_ir::index::{Axis, Index};
use superopt_ir::masks::{self, Limit};
use superopt_ir::passes::{Reduction, Stream};
use superopt_ir::recipe::{Instance, Witness};
use superopt_ir::scalar::{Func, Monoid, Scalar};
use superopt_ir::term::{TensorId, Term, TermId};

/// A tensor that holds a reduction over one part of its axis for each value of `part`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Partial {
    pub term: TermId,
    pub part: Axis,
    /// For a streamed sum, the tensor of the parts' maxima.
    pub max: Option<TensorId>,
    /// If the parts are merged into one of several blocks' parts: the tensor of those, and their axis.
    pub outer: Option<(TensorId, Axis)>,
}

/// What the kernels of an instance must compute.
pub(super) struct Spec<'a> {
    fusion: &'a Fusion,
    original: &'a Fusion,
    pub stores: FxHashMap<TensorId, &'a Store>,
    pub partials: FxHashMap<TensorId, Partial>,
    pub reductions: FxHashMap<TermId, Reduction>,
    /// Where one of these fails, a summand of the reduction is its identity.
    pub masks: FxHashMap<TermId, (Vec<Index>, Vec<Limit>)>,
    pub dots: Vec<Dot>,
    pub in_rings: FxHashSet<TermId>,
}

impl<'a> Spec<'a> {
    pub fn of(instance: &'a Instance, Witness { fusion, kernels }: &'a Witness) -> Result<Spec<'a>, String> {
        let original = &instance.fusion;
        let is_kept =
            |at: usize| at < fusion.terms.len() && fusion.terms[TermId(at as u32)] == original.terms[TermId(at as u32)];
        let extends = fusion.tensors.starts_with(&original.tensors) && (0..original.terms.len()).all(is_kept);
        let stores = || fusion.pieces.iter().flat_map(|piece| &piece.stores);
        let exist = stores()
            .map(|store| &store.tensor)
            .chain(kernels.iter().flatten())
            .all(|own| (own.0 as usize) < fusion.tensors.len())
            && stores().all(|store| (store.value.0 as usize) < fusion.terms.len());
        ensure(extends && exist, || "the tile programs are not of the instance's terms and tensors".into())?;
        check_form(&fusion.terms, &fusion.tensors)?;

        let schedules = || instance.mapping.schedules.iter().flatten();
        let dots = schedules().flat_map(|own| own.dots.iter().copied()).collect();
        let in_rings = schedules().flat_map(|own| &own.rings).flat_map(|ring| ring.reads.iter().copied()).collect();
        let (partials, reductions, masks) = Default::default();
        let by_tensor = stores().map(|store| (store.tensor, store)).collect();
        let mut spec = Spec { fusion, original, stores: by_tensor, partials, reductions, masks, dots, in_rings };
        fusion.pieces.iter().for_each(|phase| spec.add_passes(&phase.stores));

        let wanted = FxHashMap::from_iter(
            original.pieces.iter().flat_map(|own| own.prologue.iter().chain(&own.stores)).map(|own| (own.tensor, own)),
        );
        let mut terms = fusion.terms.clone();
        for store in stores().filter(|store| (store.tensor.0 as usize) < original.tensors.len()) {
            let below = fusion.terms.reachable([store.value]).into_iter();
            let merges = below.filter_map(|term| Some((term, spec.merged(term, None)?.0))).collect();
            let is_wanted = |own: &&Store| {
                own.offset == store.offset
                    && (own.value == store.value || terms.replace(store.value, &merges) == own.value)
            };
            let name = &fusion.tensor(store.tensor).name;
            ensure(wanted.get(&store.tensor).is_some_and(is_wanted), || {
                format!("a tile program stores another term in {name:?}")
            })?;
        }
        Ok(spec)
    }

    /// `pass_obligations` has the premises for these streams and masks.
    fn add_passes(&mut self, stores: &[Store]) {
        let terms = &self.fusion.terms;
        for (pass, together) in passes(self.fusion, stores) {
            for own in &pass {
                let known = self.reductions.entry(own.term).or_insert(*own);
                known.stream = known.stream.or(own.stream);
                let (masks, limits) = self.masks.entry(own.term).or_default();
                masks.extend(together.iter().cloned().chain(masks::required(terms, &[*own])));
                limits.extend([&pass[..], &[*own]].into_iter().flat_map(|part| masks::limits(terms, part)));
            }
        }
    }

    /// The store behind a read of partial results, one for each value of `part`.
    fn parts(&self, read: TermId, part: Axis) -> Option<&'a Store> {
        let terms = &self.fusion.terms;
        let Term::Read(tensor, offset, kind) = &terms[read] else { return None };
        let (store, stored) = (*self.stores.get(tensor)?, self.fusion.tensor(*tensor));
        let mut axes = [terms.free(store.value), &[part]].concat();
        axes.sort_unstable();
        let is_whole = stored.dtype == if *kind == Kind::Real { DType::F32 } else { DType::I64 };
        let is_laid_out =
            store.offset == offset[0] && terms.free(read) == axes && digits(&store.offset, stored.elements()).is_some();
        (tensor.0 as usize >= self.original.tensors.len() && is_whole && is_laid_out).then_some(store)
    }

    /// The reduction whose parts a term merges, and the merge of their maxima if it rescales them.
    fn merged(&mut self, term: TermId, outer: Option<(TensorId, Axis)>) -> Option<(TermId, Option<TermId>)> {
        let terms = &self.fusion.terms;
        let call = |term: TermId, func| {
            if let Term::Map(own, args) = &terms[term]
                && *own == func
            {
                Some(&args[..])
            } else {
                None
            }
        };
        let Term::Reduce(monoid, part, mut body) = terms[term] else { return None };
        let mut factors = Vec::new();
        while let Some(&[rest, factor]) = call(body, Func::Mul) {
            factors.push(factor);
            body = rest;
        }
        let (store, mut maxima) = (self.parts(body, part)?, None);
        if let Some(&factor) = factors.first() {
            let &[own, shift] = call(call(factor, Func::Exp)?[0], Func::Sub)? else { return None };
            let is_number = |term, number| terms.as_constant(term) == Some(Scalar::real(number));
            // Only the last merge may shift by -inf, since the graph is not defined then.
            let max = match call(shift, Func::Select) {
                Some(&[is_empty, zero, max]) if is_number(zero, 0.0) => call(is_empty, Func::Eq)
                    .filter(|both| both[0] == max && is_number(both[1], f64::NEG_INFINITY))
                    .map(|_| max),
                _ => outer.is_none().then_some(shift),
            }?;
            let is_rescale =
                terms[max] == Term::Reduce(Monoid::Max, part, own) && factors.iter().all(|&own| own == factor);
            maxima = Some((self.parts(own, part).filter(|_| is_rescale)?, max));
        }
        let (whole, max) = match (store.value.0 as usize) < self.original.terms.len() {
            true => {
                let partial = Partial { term: store.value, part, max: maxima.map(|(own, _)| own.tensor), outer };
                (*self.partials.entry(store.tensor).or_insert(partial) == partial).then_some(())?;
                let stream = maxima.map(|(own, _)| own.value);
                stream
                    .is_none_or(|max| {
                        self.reductions.get(&store.value).and_then(|own| own.stream).is_some_and(|own| own.max == max)
                    })
                    .then_some(())?;
                (store.value, stream)
            }
            false => outer.map_or_else(|| self.merged(store.value, Some((store.tensor, part))), |_| None)?,
        };
        let Reduction { monoid: own, stream, .. } = *self.reductions.get(&whole)?;
        let has_power =
            factors.is_empty() || stream.is_some_and(|Stream { power, .. }| power as usize == factors.len());
        (own == monoid && has_power && max == maxima.map(|(own, _)| own.value))
            .then_some((whole, maxima.map(|(_, max)| max)))
    }
}
