//! Groups a fusion's stores into pieces: those whose blocks would read or compute the same values.

use super::Sharing;
use super::axes::{identify, reindexed};
use itertools::Itertools;
use std::cmp::Reverse;
use std::slice::from_ref;
use superopt_ir::fusion::{Access, Fusion, Product, Store};
use superopt_ir::index::{Axis, Index};
use superopt_ir::term::TermId;

/// Ways to match a store's axes with a piece's.
const MOST_MATCHINGS: usize = 6;

pub fn partition(fusion: &mut Fusion, mut stores: Vec<Store>, sharing: Sharing) -> Vec<Vec<Store>> {
    stores.sort_by_key(|store| Reverse(axes_of(fusion, store).len()));
    let mut pieces: Vec<Vec<Store>> = Vec::new();
    for store in stores {
        let as_named = pieces.iter().position(|piece| shares_values(fusion, piece, &store));
        let mut matched = || {
            pieces
                .iter()
                .enumerate()
                .filter(|_| sharing == Sharing::Most)
                .find_map(|(at, piece)| Some((at, matched(fusion, piece, &store)?)))
        };
        match as_named.map(|at| (at, store.clone())).or_else(&mut matched) {
            Some((at, store)) => pieces[at].push(store),
            None => pieces.push(vec![store]),
        }
    }
    let bytes = |piece: &Vec<Store>| fusion.accesses(piece).iter().map(|a| fusion.bytes(a)).max();
    pieces.sort_by_key(|piece| Reverse(bytes(piece)));
    pieces
}

fn axes_of(fusion: &Fusion, store: &Store) -> Vec<Axis> {
    fusion.terms.free_in(from_ref(&store.offset))
}

fn reads_of(fusion: &Fusion, stores: &[Store]) -> Vec<Access> {
    fusion.accesses(stores).into_iter().filter(|access| access.read.is_some()).collect()
}

/// The store along axes of the piece, if it then shares work with it. A transposed store has them in another order, and
/// a sum of columns lacks the first.
fn matched(fusion: &mut Fusion, piece: &[Store], store: &Store) -> Option<Store> {
    let (own, theirs, reads) = (axes_of(fusion, store), axes_of(fusion, &piece[0]), reads_of(fusion, piece));
    reads_of(fusion, from_ref(store)).iter().find(|a| reads.iter().any(|b| a.tensor == b.tensor))?;
    let like = |axis: &Axis| theirs.iter().copied().filter(|other| other.extent == axis.extent).collect_vec();
    let matchings = own.iter().map(like).multi_cartesian_product().filter(|axes| axes.iter().all_unique());
    matchings.take(MOST_MATCHINGS).find_map(|axes| {
        let values = own.iter().copied().zip(axes.into_iter().map(Index::from)).collect_vec();
        let store = reindexed(fusion, from_ref(store), &values).pop()?;
        (shares_values(fusion, piece, &store) || shares_product(fusion, piece, &store)).then_some(store)
    })
}

/// Whether a read or a total of the piece has a value for each of the store's, and serves it too.
fn shares_values(fusion: &Fusion, piece: &[Store], store: &Store) -> bool {
    let (own, terms) = (axes_of(fusion, store), &fusion.terms);
    let shares_read = || {
        let theirs = reads_of(fusion, piece);
        reads_of(fusion, from_ref(store)).iter().any(|a| {
            let agrees = |b: &Access, &axis| a.axes.contains(&axis) && a.offset.stride(axis) == b.offset.stride(axis);
            theirs.iter().any(|b| a.tensor == b.tensor && own.iter().all(|axis| agrees(b, axis)))
        })
    };
    let is_shared_total = |term: TermId| {
        terms[term].binder().is_some()
            && terms.free(term) == own
            && piece.iter().any(|other| terms.contains(other.value, term))
    };
    own.iter().all(|axis| axes_of(fusion, &piece[0]).contains(axis))
        && (shares_read() || fusion.needed(from_ref(store)).into_iter().any(is_shared_total))
}

/// Whether the two would each compute one product, which they can compute once and still be shared out among blocks.
fn shares_product(fusion: &mut Fusion, piece: &[Store], store: &Store) -> bool {
    if products(fusion, piece) < 2 || products(fusion, from_ref(store)) < 2 {
        return false;
    }
    let [(alone, outer), (own, _), (together, left)] =
        [piece.to_vec(), vec![store.clone()], [piece, from_ref(store)].concat()].map(|mut stores| {
            identify(fusion, &mut stores, Sharing::Free);
            (products(fusion, &stores), fusion.axes(&stores).outer.len())
        });
    together < alone + own && left == outer
}

pub fn products(fusion: &Fusion, stores: &[Store]) -> usize {
    fusion.needed(stores).into_iter().filter(|&term| Product::of(&fusion.terms, term).is_some()).count()
}
