//! Sums of products on tensor cores.
//!
//! Rows lie across groups of four lanes, and columns and the contracted axis within a group. That is the layout of
//! both an accumulator and a left operand, so one dot feeds the next from registers.

use super::builder::{Role, apply, int};
use super::scope::{Lowering, View};
use super::value::{Array, Value};
use superopt_graph::family::{Digit, Dot, Engine};
use superopt_graph::index::{Axis, Index};
use superopt_graph::scalar::{Func, Scalar};
use superopt_graph::term::{Term, TermId};
use superopt_graph::thread::{Expr, SharedMatrix, Stmt, Ty, VarId, WgmmaLeft};

/// An operand as words of two elements each: `word` numbers them along the contracted axis.
#[derive(Clone)]
struct Operand {
    array: Array,
    word: Axis,
}

impl Operand {
    fn at(&self, this: &Lowering, group: Axis, number: &Index, word: Index) -> Expr {
        Value::from(&self.array).with(group, number).with(self.word, &word).expr(this.builder)
    }
}

impl Lowering<'_, '_> {
    pub fn declare_accumulator(&mut self, dot: &Dot, is_looped: bool) -> Array {
        let ([row, _], [column, place]) = (self.registers_of(dot.rows), self.registers_of(dot.columns));
        let var = self.builder.var("product", Ty::F32, Some(row.extent * column.extent * 2));
        let is_overwritten = self.shared.engine == Engine::Wgmma && !is_looped;
        self.emit([Stmt::Declare(var, (!is_overwritten).then(|| Expr::float(0.0)))]);
        let (row, stacked) = (Index::from(row), row.extent.min(2) as i64);
        let slot = ((row.floor_div(2) * column.extent as i64 + column) * stacked + row.modulo(2)) * 2 + place;
        Array { var, slot }
    }

    /// The read that an operand is, if it is nothing more.
    fn plain(&self, dot: &Dot, operand: TermId) -> Option<TermId> {
        let Term::Read(tensor, ..) = self.term(operand) else { return None };
        (self.fusion().tensor(*tensor).dtype == dot.dtype).then_some(operand)
    }

    /// Whether `wgmma` takes both operands from shared memory.
    pub fn runs_from_shared(&self, dot: &Dot) -> bool {
        self.shared.engine == Engine::Wgmma && self.plain(dot, dot.left).is_some_and(|read| self.is_staged(read))
    }

    /// Rounds an operand into words. Past the end of the contracted axis it is 0, as a read already is.
    fn operand(&mut self, dot: &Dot, term: TermId, view: View) -> Operand {
        let mut value = self.evaluate(term, view);
        if self.plain(dot, term).is_none() {
            value = value.masked(&self.inside(&[dot.contracted], view), Scalar::real(0.0));
        }
        let [repeat, place] = self.registers_of(dot.contracted);
        let [group, _] = self.registers_of(view.unwrap_or(dot.rows));
        let per_vector = place.extent as i64 / 2;
        let word = self.builder.axis("word", repeat.extent * place.extent / 2, Role::Register);
        let value = value.with(repeat, &Index::from(word).floor_div(per_vector));
        let packed = value.pack(self.builder, dot.dtype, place, &(Index::from(word).modulo(per_vector) * 2), 2);
        let axes = if view.is_some() { [group, word] } else { [word, group] };
        let array = self.declare(if view.is_some() { "right" } else { "left" }, Ty::Word, &axes, None);
        self.emit_unrolled(&axes, vec![Stmt::Set(self.builder.registers(array.var, &array.slot), packed)]);
        Operand { array, word }
    }

    /// The left operands of some dots, each computed once.
    fn left_operands(&mut self, dots: &[(Dot, Array)]) -> Vec<Option<Operand>> {
        let mut operands: Vec<Option<Operand>> = Vec::new();
        for (dot, _) in dots {
            let earlier = dots[..operands.len()].iter().position(|(d, _)| (d.left, d.dtype) == (dot.left, dot.dtype));
            operands.push(match earlier {
                Some(at) => operands[at].clone(),
                None if self.runs_from_shared(dot) => None,
                None => {
                    let level = self.level(self.free(dot.left));
                    Some(self.hoisted(level, |this| this.operand(dot, dot.left, None)))
                }
            });
        }
        operands
    }

    pub fn mma(&mut self, dots: &[(Dot, Array)]) {
        for ((dot, total), left) in dots.iter().zip(self.left_operands(dots).into_iter().flatten()) {
            let right = self.operand(dot, dot.right, Some(dot.columns));
            let ([row, _], [column, place]) = (self.registers_of(dot.rows), self.registers_of(dot.columns));
            let step = self.builder.axis("k16", left.word.extent / 2, Role::Register);
            let tile = self.builder.axis("m16", row.extent.div_ceil(2), Role::Register);
            // A tile of eight rows leaves the instruction's other eight at zero.
            let unused = (row.extent == 1).then(|| self.builder.var("unused_rows", Ty::F32, Some(2)));
            self.emit(unused.map(|var| Stmt::Declare(var, Some(Expr::float(0.0)))));
            let word = |half: usize| Index::from(step) * 2 + half as i64;
            let row_of = |half: usize| Index::from(tile) * 2 + half as i64;
            let sum = [0, 1, 2, 3].map(|at: usize| match unused {
                Some(var) if at >= 2 => self.builder.registers(var, &(at as i64 % 2).into()),
                _ => {
                    let slot = total.slot.with(row, &row_of(at / 2)).with(place, &(at as i64 % 2).into());
                    self.builder.registers(total.var, &slot)
                }
            });
            let left = [0, 1, 2, 3].map(|at| match unused {
                Some(_) if at % 2 == 1 => Expr::Word(0),
                _ => left.at(self, row, &row_of(at % 2), word(at / 2)),
            });
            let right = [0, 1].map(|at| right.at(self, column, &column.into(), word(at)));
            self.emit_unrolled(&[step, tile, column], vec![Stmt::Mma { dtype: dot.dtype, sum, left, right }]);
        }
    }

    /// The descriptor of 16 steps of a staged operand along the contracted axis, from `start` on along its other axis.
    fn describe(&mut self, read: TermId, contracted: Axis, step: Axis, start: Index) -> SharedMatrix {
        let (window, base) = self.acquire(read).expect("a wgmma family stages its operands");
        let (along, transposed) = (Index::from(step) * 16, window.axes[0] != contracted);
        let (row, column) = if transposed { (along, start) } else { (start, along) };
        let address = self.builder.narrow(&(base + window.panels.linear(&row, &(column * 2))));
        let leading = if transposed { window.panels.panel_bytes() as u32 } else { 16 };
        SharedMatrix { address, leading, stride: 1024, transposed }
    }

    /// Starts the products as one group, which the caller waits for.
    pub fn wgmma(&mut self, dots: &[(Dot, Array)], is_looped: bool) {
        let contracted = dots[0].0.contracted;
        let step = self.builder.axis("k16", self.layout(contracted).tiling.tile() / 16, Role::Register);
        let warpgroup = self.builder.digit(Digit { stride: 128, size: self.shared.threads / 128 });
        let mut pinned: Vec<VarId> = Vec::new();
        let mut products = Vec::new();
        for ((dot, total), left) in dots.iter().zip(self.left_operands(dots)) {
            pinned.extend(left.iter().map(|left| left.array.var).chain([total.var]));
            let left = match left {
                Some(left) => WgmmaLeft::Registers(self.builder.registers(left.array.var, &(Index::from(step) * 4))),
                None => WgmmaLeft::Shared(self.describe(dot.left, contracted, step, Index::from(warpgroup) * 64)),
            };
            let later_step = apply(Func::Lt, [int(0), self.builder.narrow(&step.into())]);
            products.push(Stmt::Wgmma {
                dtype: dot.dtype,
                n: self.layout(dot.columns).tiling.tile() as u32,
                sum: self.builder.registers(total.var, &0.into()),
                left,
                right: self.describe(dot.right, contracted, step, 0.into()),
                accumulate: if is_looped { Expr::Bool(true) } else { later_step },
            });
        }
        if !dots.iter().all(|(dot, _)| self.runs_from_shared(dot)) {
            self.emit(pinned.into_iter().map(Stmt::Pin));
        }
        self.emit([Stmt::WgmmaFence]);
        self.emit_unrolled(&[step], products);
        self.emit([Stmt::WgmmaCommit]);
    }
}
