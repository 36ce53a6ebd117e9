//! Reductions of forms. A sum goes to each term, loses its free factors, and joins the sums inside it.

use super::forms::{Factor, FactorId, Form, Forms, Monomial, Number, ONE, Seam, ZERO, whole};
use super::products::Factored;
use num_traits::{One, ToPrimitive};
use superopt_ir::dtype::Kind;
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::{Func, Monoid};

/// With more orders of its binders than this, a reduction keeps the one that it came in.
const MOST_ORDERS: usize = 720;

/// Axes of these extents, with the lowest names that `taken` lacks.
pub fn unused(taken: &[Axis], extents: impl IntoIterator<Item = u64>) -> Vec<Axis> {
    let names = (0..).filter(|&name| taken.iter().all(|axis| axis.name != name));
    names.zip(extents).map(|(name, extent)| Axis { name, extent }).collect()
}

pub fn renaming(from: &[Axis], to: &[Axis]) -> Vec<(Axis, Index)> {
    from.iter().zip(to).map(|(&from, &to)| (from, to.into())).collect()
}

/// Indices that together run once through an axis, each with its new axes.
pub fn segments(axis: Axis, seam: Seam, taken: &[Axis]) -> Vec<(Index, Vec<Axis>)> {
    match seam {
        Seam::At(at) => [(0, at), (at, axis.extent - at)]
            .map(|(start, extent)| {
                let new = unused(taken, [extent]);
                (Index::from(new[0]) + start as i64, new)
            })
            .into(),
        Seam::Every(by) => {
            let new = unused(taken, [axis.extent / by, by]);
            vec![(Index::from(new[0]) * by as i64 + new[1], new)]
        }
    }
}

/// Every order of the axes in which their extents do not fall.
fn orders(axes: &[Axis]) -> Vec<Vec<Axis>> {
    let mut sorted = axes.to_vec();
    sorted.sort_by_key(|axis| axis.extent);
    let mut orders = vec![Vec::new()];
    for (count, &axis) in sorted.iter().enumerate() {
        let first = sorted.partition_point(|other| other.extent < axis.extent);
        let places = if orders.len() * (count - first + 1) > MOST_ORDERS { count..=count } else { first..=count };
        let inserted = |order: &Vec<Axis>, at: usize| [&order[..at], &[axis], &order[at..]].concat();
        orders = orders.iter().flat_map(|order| places.clone().map(|at| inserted(order, at))).collect();
    }
    orders
}

impl Forms {
    /// No binder is empty.
    pub fn reduce(&mut self, monoid: Monoid, kind: Kind, binders: &[Axis], body: Form) -> Form {
        let binders: Vec<Axis> = binders.iter().copied().filter(|axis| axis.extent > 1).collect();
        match (monoid, kind) {
            _ if binders.is_empty() || !self.afford(1) => body,
            (Monoid::Sum, _) => {
                let sums =
                    self.terms(body).iter().map(|term| self.sum_of_term(kind, &binders, term)).collect::<Vec<_>>();
                self.total(sums)
            }
            (Monoid::Max, Kind::Real) => self.peak(&binders, body),
            (Monoid::Min, Kind::Real) => {
                let negated = self.negate(body);
                let peak = self.peak(&binders, negated);
                self.negate(peak)
            }
            _ => self.close(monoid, kind, &binders, body),
        }
    }

    fn depends(&self, factor: FactorId, axes: &[Axis]) -> bool {
        self.about(factor).free.iter().any(|axis| axes.contains(axis))
    }

    fn sum_of_term(&mut self, kind: Kind, binders: &[Axis], (monomial, weight): &(Monomial, Number)) -> Form {
        if let Some((axis, value)) = binders.iter().find_map(|&axis| Some((axis, self.picked(axis, monomial)?))) {
            let sum = self.reduce(
                Monoid::Sum,
                kind,
                &Vec::from_iter(binders.iter().copied().filter(|&own| own != axis)),
                value,
            );
            return self.scale(sum, weight);
        }
        if let Some((binders, body)) = self.open_inner_sum(binders, monomial) {
            let sum = self.reduce(Monoid::Sum, kind, &binders, body);
            return self.scale(sum, weight);
        }
        // Factors that share no binder are summed apart.
        let (mut left, mut result) = (monomial.clone(), self.constant(weight.clone()));
        let mut waiting = binders.to_vec();
        while let Some(first) = waiting.pop() {
            let (mut own, mut part) = (vec![first], Vec::new());
            while let Some(at) = left.iter().position(|power| self.depends(power.0, &own)) {
                own.extend(waiting.extract_if(.., |axis| self.depends(left[at].0, &[*axis])));
                part.push(left.remove(at));
            }
            part.sort_unstable();
            let sum = match self.monomial(part) {
                ONE => self.constant(whole(first.extent as i64)),
                body => self.close(Monoid::Sum, kind, &own, body),
            };
            result = self.distribute(result, sum);
        }
        let free = self.monomial(left);
        self.distribute(result, free)
    }

    /// The binders and body after one sum in the monomial has joined the one around it.
    fn open_inner_sum(&mut self, binders: &[Axis], monomial: &Monomial) -> Option<(Vec<Axis>, Form)> {
        let (at, inner, body) = monomial.iter().enumerate().find_map(|(at, (factor, power))| {
            let Factor::Reduce(Monoid::Sum, _, inner, body) = self.factor(*factor) else { return None };
            let fits = binders.len() + inner.len() <= self.effort.joined_sums;
            let is_product = power.is_integer() && power.to_u8().is_some();
            (fits && is_product && self.depends(*factor, binders)).then(|| (at, inner.clone(), *body))
        })?;
        let mut others = monomial.clone();
        others[at].1 -= Number::one();
        others.retain(|(_, power)| *power != whole(0));
        let free = monomial.iter().flat_map(|power| self.about(power.0).free.clone());
        let taken: Vec<Axis> = free.chain(binders.iter().copied()).collect();
        let fresh = unused(&taken, inner.iter().map(|axis| axis.extent));
        let (body, others) = (self.substitute(body, &renaming(&inner, &fresh)), self.monomial(others));
        Some(([binders, &fresh].concat(), self.distribute(others, body)))
    }

    /// A maximum, without the shift and the factors that may leave it.
    fn peak(&mut self, binders: &[Axis], body: Form) -> Form {
        if !self.summary(body).free.iter().any(|axis| binders.contains(axis)) {
            return body;
        }
        // An infinite shift could cancel against the maximum that it left.
        let stays = |factor| self.depends(factor, binders) || *self.factor(factor) == Factor::Infinity;
        let is_bound = |term: &(Monomial, Number)| term.0.iter().any(|power| stays(power.0));
        let (bound, shift): (Vec<_>, Vec<_>) = self.terms(body).iter().cloned().partition(is_bound);
        let (bound, shift) = (self.sum(bound), self.sum(shift));
        let may_leave = |forms: &Self, power: &_| forms.is_non_negative(power) && !forms.depends(power.0, binders);
        let Factored { weight, common, rest } = self.factor_out(bound, may_leave);
        let free = self.summary(rest).free.clone();
        let mut binders: Vec<Axis> = binders.iter().copied().filter(|axis| free.contains(axis)).collect();
        let mut body = rest;
        if let Some(Factor::Reduce(Monoid::Max, Kind::Real, inner, inside)) =
            self.as_factor(rest).map(|f| self.factor(f).clone())
        {
            let fresh = unused(&free, inner.iter().map(|axis| axis.extent));
            body = self.substitute(inside, &renaming(&inner, &fresh));
            binders.extend(fresh);
        }
        // A function that never falls may as well be applied to the maximum.
        let peak = match self.as_factor(body).map(|factor| self.factor(factor).clone()) {
            Some(Factor::Exp(operand)) => {
                let peak = self.peak(&binders, operand);
                self.exponentials(peak)
            }
            Some(Factor::Ramp(operand)) => {
                let peak = self.peak(&binders, operand);
                self.apply(Func::Max, Kind::Real, &[peak, ZERO])
            }
            _ => self.close(Monoid::Max, Kind::Real, &binders, body),
        };
        let scale = self.sum([(common, weight)]);
        let scaled = self.distribute(scale, peak);
        self.total([scaled, shift])
    }

    /// The reduction as a factor, once its binders are taken apart at seams, joined where they run together, and named.
    fn close(&mut self, monoid: Monoid, kind: Kind, binders: &[Axis], body: Form) -> Form {
        let taken = [&self.summary(body).free, binders].concat();
        let seam = self.summary(body).seams.iter().find(|(_, axis)| binders.contains(axis));
        let short = binders.iter().find(|axis| axis.extent <= self.effort.unrolled_extent);
        let apart = match (short, seam) {
            (Some(&axis), _) => Some((axis, (0..axis.extent as i64).map(|at| (at.into(), Vec::new())).collect())),
            (_, Some(&(seam, axis))) => Some((axis, segments(axis, seam, &taken))),
            _ => None,
        };
        if let Some((axis, segments)) = apart {
            let reduce_segment = |(index, new): (Index, Vec<Axis>)| {
                let binders: Vec<Axis> = binders.iter().copied().filter(|&other| other != axis).chain(new).collect();
                let body = self.substitute(body, &[(axis, index)]);
                self.reduce(monoid, kind, &binders, body)
            };
            let parts: Vec<Form> = segments.into_iter().map(reduce_segment).collect();
            return match monoid {
                Monoid::Sum => self.total(parts),
                _ => parts.into_iter().reduce(|a, b| self.apply(monoid.func(), kind, &[a, b])).unwrap_or(body),
            };
        }
        if let Some((binders, body)) = self.join_binders(binders, body, &taken) {
            return self.reduce(monoid, kind, &binders, body);
        }
        let free: Vec<Axis> = taken.into_iter().filter(|axis| !binders.contains(axis)).collect();
        let orders = orders(binders);
        let named = unused(&free, orders[0].iter().map(|axis| axis.extent));
        let least = orders.iter().map(|order| self.substitute(body, &renaming(order, &named))).min();
        self.of(Factor::Reduce(monoid, kind, named, least.unwrap_or(body)))
    }

    /// Makes one binder of two that only occur as its digits.
    fn join_binders(&mut self, binders: &[Axis], body: Form, taken: &[Axis]) -> Option<(Vec<Axis>, Form)> {
        for (&slow, &fast) in binders.iter().flat_map(|slow| binders.iter().map(move |fast| (slow, fast))) {
            let agree = |power: &(FactorId, Number)| self.depends(power.0, &[slow]) == self.depends(power.0, &[fast]);
            let extent = slow.extent.saturating_mul(fast.extent);
            if slow == fast || extent > u32::MAX.into() || !self.terms(body).iter().flat_map(|term| &term.0).all(agree)
            {
                continue;
            }
            let joined = unused(taken, [extent])[0];
            let guess = self.substitute(body, &[(slow, 0.into()), (fast, joined.into())]);
            let digits = Index::from(slow) * fast.extent as i64 + fast;
            let is_whole = self.summary(guess).seams.iter().all(|(_, axis)| *axis != joined);
            if is_whole && self.substitute(guess, &[(joined, digits)]) == body {
                let others = binders.iter().copied().filter(|axis| ![slow, fast].contains(axis));
                return Some((others.chain([joined]).collect(), guess));
            }
        }
        None
    }
}
