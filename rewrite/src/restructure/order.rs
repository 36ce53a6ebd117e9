//! The cheapest order in which to multiply out a contraction, by dynamic programming over the subsets of its leaves.

use crate::digits::{Dependence, Digits};
use crate::work::{MOVED, POINTWISE, rate};
use superopt_ir::law::{Contraction, Join};
use superopt_ir::term::{Term, Terms};

/// It takes 3 to this power steps.
const MOST_LEAVES: usize = 9;

/// The best way to the product of a set of leaves.
#[derive(Clone)]
struct Best {
    price: f64,
    digits: Digits,
    /// As a product's operand it would have to be stored first.
    is_pointwise: bool,
    /// The two sets that it joins, and whether as a matrix product.
    last: Option<([usize; 2], bool)>,
}

/// Nothing if there are too many leaves.
pub fn cheapest(terms: &Terms, dependence: &mut Dependence, contraction: &Contraction) -> Option<Vec<Join>> {
    let (leaves, factors) = (contraction.leaves(), contraction.factors.len());
    if leaves.len() > MOST_LEAVES {
        return None;
    }
    let set_of = |members: &mut dyn Iterator<Item = usize>| members.map(|at| 1 << at).sum::<usize>();
    let users = |axis| set_of(&mut (0..leaves.len()).filter(|&at| terms.free(leaves[at]).contains(axis)));
    let users = Vec::from_iter(contraction.binders.iter().map(|axis| (*axis, users(axis))));
    let left_of = |digits: Digits, set: usize| {
        digits.without(|axis| users.iter().any(|&(own, by)| own == axis && by & !set == 0))
    };
    let guards = |set: usize| {
        let mask = set.is_power_of_two().then(|| contraction.masks.get((set.ilog2() as usize).checked_sub(factors)?));
        mask.flatten().map(|mask| set_of(&mut mask.guards.clone()))
    };
    let mut best: Vec<Option<Best>> = vec![None; 1 << leaves.len()];
    for (at, &leaf) in leaves.iter().enumerate() {
        let digits = dependence.of(terms, leaf);
        let left = if at < factors { left_of(digits.clone(), 1 << at) } else { digits.clone() };
        let is_pointwise = matches!(terms[leaf], Term::Map(..)) && left.0 == digits.0;
        best[1 << at] = Some(Best { price: 0.0, digits: left, is_pointwise, last: None });
    }
    for set in (1..best.len()).filter(|set| !set.is_power_of_two()) {
        let subsets = std::iter::successors(Some(set), |&own| Some((own - 1) & set).filter(|&next| next > 0));
        let joined = |first: usize| {
            let (second, is_masking) = (set - first, guards(set - first).is_some());
            let is_allowed =
                guards(second).map_or(first.trailing_zeros() < second.trailing_zeros(), |own| own & !first == 0);
            let sides =
                [best[first].as_ref()?, best[second].as_ref().filter(|_| is_allowed && guards(first).is_none())?];
            let visited = sides[0].digits.with(&sides[1].digits);
            let digits = left_of(visited.clone(), set);
            let (steps, values) = (visited.volume(), digits.volume());
            let is_product = !is_masking && values < steps && sides.iter().all(|side| side.digits.volume() < steps);
            let computed: f64 = sides.iter().filter(|side| side.is_pointwise).map(|side| side.digits.volume()).sum();
            let own = match values < steps {
                true if is_product => rate(contraction.dtype) * steps + 2.0 * MOVED * (values + computed),
                true => 2.0 * POINTWISE * steps + 2.0 * MOVED * values,
                false => POINTWISE * steps,
            };
            let price = sides[0].price + sides[1].price + own;
            Some(Best { price, digits, is_pointwise: values == steps, last: Some(([first, second], is_product)) })
        };
        best[set] = subsets.skip(1).filter_map(joined).min_by(|a, b| a.price.total_cmp(&b.price));
    }
    let mut joins = Vec::new();
    list(&best, best.len() - 1, &mut joins)?;
    Some(joins)
}

/// Appends the joins that make a set, and gives the number of their result.
fn list(best: &[Option<Best>], set: usize, joins: &mut Vec<Join>) -> Option<usize> {
    let Some((sides, is_product)) = best[set].as_ref()?.last else { return Some(set.ilog2() as usize) };
    let operands = [list(best, sides[0], joins)?, list(best, sides[1], joins)?];
    joins.push(Join { operands, is_product });
    Some(best.len().ilog2() as usize + joins.len() - 1)
}
