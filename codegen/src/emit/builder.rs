//! The kernel under construction: its variables, parameters and shared memory, and indices as expressions.

use rustc_hash::FxHashMap;
use superopt_ir::family::Digit;
use superopt_ir::index::{Atom, Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::term::TensorId;
use superopt_ir::thread::{Expr, Note, Registers, Stmt, TensorMap, Ty, Var, VarId};

/// Names of emission's own axes start here, clear of those of terms.
const FIRST_NAME: u32 = 1 << 30;

/// The thread's number, in notes alone. It has no variable.
const THREAD: Axis = Axis { name: FIRST_NAME - 1, extent: 1024 };

/// What an axis of emission's own stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The variable of an unrolled loop.
    Register,
    /// It differs between threads.
    Thread,
    /// It is the same throughout a block.
    Uniform,
}

#[derive(Default)]
pub struct Builder {
    pub vars: Vec<Var>,
    /// The tensor behind each parameter, and whether it is written.
    pub buffers: Vec<(TensorId, bool)>,
    pub maps: Vec<TensorMap>,
    /// Statements that open the kernel.
    pub preamble: Vec<Stmt>,
    /// The end of the shared memory in use.
    pub shared_top: u64,
    /// The names of what was allocated there, until they are emitted.
    pub views: Vec<Stmt>,
    /// A note is being written, which must add nothing to the printed code.
    pub is_noting: bool,
    axes: Vec<(VarId, Role)>,
    digits: FxHashMap<Digit<u64>, Axis>,
}

pub fn apply<const N: usize>(func: Func, args: [Expr; N]) -> Expr {
    Expr::Apply(func, args.into())
}

pub fn int(value: u64) -> Expr {
    Expr::I32(value as i32)
}

pub fn only_if(condition: Expr, then: Vec<Stmt>) -> Vec<Stmt> {
    match condition {
        Expr::Bool(true) => then,
        condition => vec![Stmt::If { condition, then, otherwise: Vec::new() }],
    }
}

/// The row-major position of a point among all values of `axes`.
pub fn position(axes: &[Axis]) -> Index {
    axes.iter().fold(Index::from(0), |position, &axis| position * axis.extent as i64 + axis)
}

pub fn volume(axes: &[Axis]) -> u64 {
    axes.iter().map(|axis| axis.extent).product()
}

/// Whether the index and every partial sum in it fit in 32 bits.
fn is_narrow(index: &Index) -> bool {
    let magnitude = |(atom, coefficient): &(Atom, i64)| {
        let (low, high) = Index::from(atom.clone()).range();
        low.abs().max(high).max(1).saturating_mul(coefficient.abs())
    };
    index.parts().iter().map(magnitude).fold(index.constant().abs(), i64::saturating_add) < i64::from(i32::MAX)
}

impl Builder {
    pub fn var(&mut self, name: &str, ty: Ty, len: Option<u64>) -> VarId {
        self.vars.push(Var { name: name.to_owned(), ty, len: len.map(|len| len as u32) });
        VarId(self.vars.len() as u32 - 1)
    }

    /// A new axis, with an `I32` variable to hold it.
    pub fn axis(&mut self, name: &str, extent: u64, role: Role) -> Axis {
        self.typed_axis(name, extent, role, Ty::I32)
    }

    /// A new axis for a position that data decides, which may lie beyond 32 bits.
    pub fn data_axis(&mut self, extent: u64) -> Axis {
        self.typed_axis("at", extent, Role::Thread, if extent > i32::MAX as u64 { Ty::I64 } else { Ty::I32 })
    }

    /// Gives a data axis its value, which is `I64`.
    pub fn bind(&self, axis: Axis, value: Expr) -> Stmt {
        let var = self.var_of(axis);
        Stmt::Let(var, resize(value, Ty::I64, self.vars[var.0 as usize].ty))
    }

    fn typed_axis(&mut self, name: &str, extent: u64, role: Role, ty: Ty) -> Axis {
        let var = self.var(name, ty, None);
        self.axes.push((var, role));
        Axis { name: FIRST_NAME + self.axes.len() as u32 - 1, extent }
    }

    pub fn var_of(&self, axis: Axis) -> VarId {
        self.axes[(axis.name - FIRST_NAME) as usize].0
    }

    pub fn role(&self, axis: Axis) -> Role {
        if axis == THREAD { Role::Thread } else { self.axes[(axis.name - FIRST_NAME) as usize].1 }
    }

    /// The axis that holds a digit of the thread's number.
    pub fn digit(&mut self, digit: Digit<u64>) -> Axis {
        if let Some(&known) = self.digits.get(&digit) {
            return known;
        }
        let by_warp = digit.stride.is_multiple_of(32);
        let (whole, stride) = if by_warp { (Expr::Warp, digit.stride / 32) } else { (Expr::Thread, digit.stride) };
        let name = if by_warp { "warp" } else { "lane" };
        let axis = self.axis(&format!("{name}_{stride}x{}", digit.size), digit.size, Role::Thread);
        if digit.size > 1 {
            let quotient = if stride > 1 { Expr::Quotient(whole.into(), stride as i64) } else { whole };
            self.preamble.push(Stmt::Let(self.var_of(axis), Expr::Remainder(quotient.into(), digit.size as i64)));
        }
        self.digits.insert(digit, axis);
        axis
    }

    pub fn value_of(&mut self, digit: Digit<u64>) -> Index {
        if self.is_noting && !self.digits.contains_key(&digit) {
            return Index::from(THREAD).floor_div(digit.stride as i64).modulo(digit.size as i64);
        }
        self.digit(digit).into()
    }

    /// The digits of the thread's number that an index mentions.
    pub fn digits_in(&self, index: &Index) -> Vec<Digit<u64>> {
        let mut digits: Vec<_> =
            self.digits.iter().filter(|(_, axis)| index.mentions(**axis)).map(|(d, _)| *d).collect();
        digits.sort_by_key(|digit| (digit.stride, digit.size));
        digits
    }

    /// An index that is at least 0 in just one of each set of threads that agree in `digits`.
    pub fn leader(&mut self, digits: &[Digit<u64>], threads: u64) -> Index {
        if digits.iter().map(|digit| digit.size).product::<u64>() == threads {
            return Index::from(0);
        }
        let thread = self.digit(Digit { stride: 1, size: threads });
        digits.iter().fold(-Index::from(thread), |sum, &d| sum + Index::from(self.digit(d)) * d.stride as i64)
    }

    pub fn buffer(&mut self, tensor: TensorId, written: bool) -> u32 {
        position_or_push(&mut self.buffers, (tensor, written))
    }

    pub fn map(&mut self, map: TensorMap) -> u32 {
        position_or_push(&mut self.maps, map)
    }

    pub fn allocate_shared(&mut self, name: &str, bytes: u64, alignment: u64) -> u64 {
        let start = self.shared_top.next_multiple_of(alignment);
        self.shared_top = start + bytes;
        self.views.push(Stmt::Note(Note::View(name.to_owned(), start as u32..self.shared_top as u32)));
        start
    }

    /// The register axes that some indices mention, sorted.
    pub fn register_axes<'a>(&self, indices: impl IntoIterator<Item = &'a Index>) -> Vec<Axis> {
        let mut axes = Vec::new();
        for index in indices {
            index.walk(&mut |atom| match atom {
                Atom::Axis(axis) if self.role(*axis) == Role::Register => axes.push(*axis),
                _ => {}
            });
        }
        axes.sort_unstable();
        axes.dedup();
        axes
    }

    /// `body` inside an unrolled loop for each axis, the first outermost.
    pub fn unrolled(&self, axes: &[Axis], body: Vec<Stmt>) -> Vec<Stmt> {
        axes.iter().rev().filter(|axis| axis.extent > 1).fold(body, |body, &axis| {
            vec![Stmt::For { var: self.var_of(axis), from: int(0), to: int(axis.extent), step: 1, unroll: true, body }]
        })
    }

    pub fn registers(&self, array: VarId, slot: &Index) -> Registers {
        Registers { array, index: self.narrow(slot) }
    }

    /// An index whose value fits in `I32`.
    pub fn narrow(&self, index: &Index) -> Expr {
        self.typed(index, Ty::I32)
    }

    /// An index as `I32` where that is safe, else as `I64`.
    pub fn offset(&self, index: &Index) -> Expr {
        self.typed(index, if is_narrow(index) { Ty::I32 } else { Ty::I64 })
    }

    pub fn typed(&self, index: &Index, ty: Ty) -> Expr {
        let natural = if is_narrow(index) { Ty::I32 } else { Ty::I64 };
        let constant = |value: i64| if natural == Ty::I32 { Expr::I32(value as i32) } else { Expr::I64(value) };
        let mut summands: Vec<(i64, Expr)> = (index.parts().iter())
            .map(|(atom, coefficient)| {
                let atom = self.atom(atom, natural);
                let scaled = match coefficient.abs() {
                    1 => atom,
                    factor => apply(Func::Mul, [atom, constant(factor)]),
                };
                (*coefficient, scaled)
            })
            .collect();
        summands.sort_by_key(|(coefficient, _)| std::cmp::Reverse(*coefficient));
        if index.constant() != 0 {
            summands.push((index.constant(), constant(index.constant().abs())));
        }
        summands.sort_by_key(|(sign, _)| *sign < 0);
        let sum = summands.into_iter().fold(None, |sum, (sign, summand)| match sum {
            None if sign > 0 => Some(summand),
            None => Some(apply(Func::Neg, [summand])),
            Some(sum) => Some(apply(if sign > 0 { Func::Add } else { Func::Sub }, [sum, summand])),
        });
        resize(sum.unwrap_or(constant(0)), natural, ty)
    }

    fn atom(&self, atom: &Atom, ty: Ty) -> Expr {
        match atom {
            Atom::Axis(THREAD) => resize(Expr::Thread, Ty::I32, ty),
            Atom::Axis(axis) => {
                let var = self.var_of(*axis);
                resize(Expr::Var(var), self.vars[var.0 as usize].ty, ty)
            }
            Atom::Div(inner, by) | Atom::Mod(inner, by) => {
                // The hardware's division is of non-negative numbers, so lift the dividend by whole periods.
                let periods = -inner.range().0.min(0).div_euclid(*by);
                let lifted = (**inner).clone() + periods * by;
                let natural = if is_narrow(&lifted) && *by < i32::MAX.into() { Ty::I32 } else { Ty::I64 };
                let dividend = Box::new(self.typed(&lifted, natural));
                let result = match atom {
                    Atom::Mod(..) => Expr::Remainder(dividend, *by),
                    _ if periods == 0 => Expr::Quotient(dividend, *by),
                    _ => apply(Func::Sub, [Expr::Quotient(dividend, *by), self.typed(&periods.into(), natural)]),
                };
                resize(result, natural, ty)
            }
            Atom::Data(..) => unreachable!("data atoms are bound to axes before they are printed"),
        }
    }

    /// Whether every one of the indices is at least 0.
    pub fn all_hold(&self, conditions: &[Index]) -> Expr {
        let open = conditions.iter().filter(|condition| condition.range().0 < 0);
        let tests = open.map(|condition| {
            let ty = if is_narrow(condition) { Ty::I32 } else { Ty::I64 };
            let limit = Index::from(condition.constant());
            apply(Func::Le, [self.typed(&(limit.clone() - condition.clone()), ty), self.typed(&limit, ty)])
        });
        tests.reduce(|all, test| apply(Func::And, [all, test])).unwrap_or(Expr::Bool(true))
    }
}

fn resize(value: Expr, from: Ty, to: Ty) -> Expr {
    match (value, to) {
        (value, _) if from == to => value,
        (Expr::I32(value), Ty::I64) => Expr::I64(value.into()),
        (value, _) => Expr::Resize(to, value.into()),
    }
}

fn position_or_push<T: PartialEq>(list: &mut Vec<T>, item: T) -> u32 {
    let known = list.iter().position(|other| *other == item);
    known.unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    }) as u32
}
