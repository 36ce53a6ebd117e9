//! The ends of loops: minima and maxima of indices, less whatever their ranges show to have no say.

use super::builder::{Builder, apply};
use superopt_ir::index::Index;
use superopt_ir::scalar::Func;
use superopt_ir::thread::Expr;

#[derive(Clone, Debug, PartialEq)]
pub enum Bound {
    At(Index),
    Least(Box<[Bound; 2]>),
    Greatest(Box<[Bound; 2]>),
}

impl Bound {
    pub fn step(number: u64) -> Bound {
        Bound::At((number as i64).into())
    }

    pub fn min(self, other: Bound) -> Bound {
        match () {
            _ if self.is_at_most(&other) => self,
            _ if other.is_at_most(&self) => other,
            _ => Bound::Least([self, other].into()),
        }
    }

    pub fn max(self, other: Bound) -> Bound {
        match () {
            _ if other.is_at_most(&self) => self,
            _ if self.is_at_most(&other) => other,
            _ => Bound::Greatest([self, other].into()),
        }
    }

    pub fn below(self, others: &[Index]) -> Bound {
        others.iter().cloned().map(Bound::At).fold(self, Bound::min)
    }

    pub fn above(self, others: &[Index]) -> Bound {
        others.iter().cloned().map(Bound::At).fold(self, Bound::max)
    }

    /// False where that cannot be told.
    fn is_at_most(&self, other: &Bound) -> bool {
        match (self, other) {
            (Bound::At(a), Bound::At(b)) => (b.clone() - a.clone()).range().0 >= 0,
            (Bound::Greatest(pair), _) => pair.iter().all(|own| own.is_at_most(other)),
            (_, Bound::Least(pair)) => pair.iter().all(|own| self.is_at_most(own)),
            (Bound::Least(pair), _) => pair.iter().any(|own| own.is_at_most(other)),
            (_, Bound::Greatest(pair)) => pair.iter().any(|own| self.is_at_most(own)),
        }
    }

    pub fn expr(&self, builder: &Builder) -> Expr {
        match self {
            Bound::At(index) => builder.narrow(index),
            Bound::Least(pair) => apply(Func::Min, pair.each_ref().map(|own| own.expr(builder))),
            Bound::Greatest(pair) => apply(Func::Max, pair.each_ref().map(|own| own.expr(builder))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use superopt_ir::index::Axis;

    #[test]
    fn only_what_can_decide_is_kept() {
        let left = |from: i64| Index::from(from) - Axis { name: 0, extent: 32 };
        assert_eq!(Bound::step(32).below(&[left(32), left(31)]).max(Bound::step(0)), Bound::At(left(31)));
        let clamped = Bound::Least([Bound::step(20), Bound::At(left(30))].into());
        let wanted = Bound::Greatest([clamped, Bound::step(0)].into());
        assert_eq!(Bound::step(20).below(&[left(30)]).max(Bound::step(0)), wanted);
    }
}
