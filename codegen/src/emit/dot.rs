//! Sums of products on tensor cores.
//!
//! Rows lie across groups of four lanes, and columns and the contracted axis within a group. That is the layout of
//! both an accumulator and a left operand, so one dot feeds the next from registers.

use super::builder::{Role, apply, int};
use super::note::Meaning;
use super::scope::Emitter;
use super::value::{Array, Value};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::family::{Digit, Dot};
use superopt_ir::index::{Axis, Index};
use superopt_ir::instruction::{MOST_COARSE_COLUMNS, Matrix};
use superopt_ir::scalar::{Func, Scalar};
use superopt_ir::term::{Term, TermId};
use superopt_ir::thread::{Expr, Note, SharedMatrix, Stmt, Ty, WgmmaLeft};
use superopt_ir::tile::{Side, View};

/// The pairs of 16-bit limbs whose products make up an f32 product, smallest first. The rest are below f32's rounding.
const LIMB_PAIRS: [(usize, usize); 6] = [(2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)];
const LARGEST_BF16: f64 = 3.3895313892515355e38;

/// An operand as words, which `word` numbers along the contracted axis.
#[derive(Clone)]
pub struct Operand {
    pub array: Array,
    word: Axis,
    tile: (TermId, View),
}

fn zero_sum(dtype: DType) -> Expr {
    if dtype.kind() == Kind::Int { Expr::I32(0) } else { Expr::float(0.0) }
}

impl Operand {
    fn at(&self, this: &Emitter, group: Axis, number: &Index, word: Index) -> Expr {
        Value::from(&self.array).with(group, number).with(self.word, &word).expr(this.builder)
    }
}

impl Emitter<'_, '_> {
    pub fn declare_accumulator(&mut self, dot: &Dot, is_looped: bool) -> Array {
        let ([row, _], [column, place]) = (self.registers_of(dot.rows), self.registers_of(dot.columns));
        let var = self.builder.var("product", Ty::of_sums(dot.dtype), Some(row.extent * column.extent * 2));
        let is_overwritten = self.shared.engine.is_asynchronous() && !is_looped;
        self.emit([Stmt::Declare(var, (!is_overwritten).then(|| zero_sum(dot.dtype)))]);
        let (row, stacked) = (Index::from(row), row.extent.min(2) as i64);
        let slot = ((row.floor_div(2) * column.extent as i64 + column) * stacked + row.modulo(2)) * 2 + place;
        Array::new(var, slot)
    }

    fn instruction(&self, dot: &Dot) -> &'static Matrix {
        self.shared.engine.instruction(dot.dtype).expect("a family has only dots that its engine can run")
    }

    /// The read that an operand is, if it is nothing more.
    fn plain(&self, dot: &Dot, operand: TermId) -> Option<TermId> {
        let is_loaded = matches!(self.term(operand), Term::Read(..)) || self.ring_of(operand).is_some();
        let tensor = self.fusion().loaded(operand).filter(|_| is_loaded)?.tensor;
        (self.fusion().tensor(tensor).dtype == dot.dtype).then_some(operand)
    }

    fn per_word(&self, dot: &Dot) -> u64 {
        4 / self.instruction(dot).operand_bytes()
    }

    /// Whether `wgmma` takes both operands from shared memory, and no thread needs the sums before the loop ends.
    pub fn runs_from_shared(&self, dot: &Dot) -> bool {
        self.shared.engine.is_asynchronous()
            && !dot.dtype.is_f8()
            && self.plain(dot, dot.left).is_some_and(|read| self.ring_of(read).is_some())
    }

    /// Past the end of the contracted axis an operand is 0, as a read already is.
    fn operand_value(&mut self, dot: &Dot, term: TermId, view: View) -> Value {
        let value = self.value(term, view);
        match self.plain(dot, term) {
            Some(_) => value,
            None => value.masked(&self.inside(&[dot.contracted], view), Scalar::Int(0).cast(dot.dtype)),
        }
    }

    /// The left operand or, in the view of the columns, the right one.
    pub fn declare_operand(&mut self, dot: &Dot, view: View) -> Operand {
        let [repeat, place] = self.registers_of(dot.contracted);
        let [group, _] = self.registers_of(view.unwrap_or(dot.rows));
        let word = self.builder.axis("word", repeat.extent * place.extent / self.per_word(dot), Role::Register);
        let axes = if view.is_some() { [group, word] } else { [word, group] };
        let zero = self.shared.overlap.then_some(Expr::Word(0));
        let (name, term) = if view.is_some() { ("right", dot.right) } else { ("left", dot.left) };
        Operand { array: self.declare(name, Ty::Word, &axes, zero), word, tile: (term, view) }
    }

    pub fn fill_operand(&mut self, dot: &Dot, operand: &Operand, value: &Value, dtype: DType) {
        let [repeat, place] = self.registers_of(dot.contracted);
        let (word, per_word) = (Index::from(operand.word), self.per_word(dot) as i64);
        let per_vector = place.extent as i64 / per_word;
        let value = value.with(repeat, &word.floor_div(per_vector));
        let first = word.modulo(per_vector) * per_word;
        let packed = value.pack(self.builder, dtype, place, &first, per_word);
        let registers = self.builder.register_axes([&operand.array.slot]);
        let label = self.summands(operand.tile, dot.contracted, &[&registers[..], &[repeat]].concat(), place);
        let label = label.with(repeat, &word.floor_div(per_vector)).with(place, &first);
        let set = Stmt::Set(self.builder.registers(operand.array.var, &operand.array.slot), packed);
        self.emit_unrolled(&registers, vec![label.note(self.builder, dtype.bytes()), set]);
    }

    /// An operand rounded into words. One of f32 is cut into three of bf16, each holding what those before it left.
    fn limbs(&mut self, dot: &Dot, term: TermId, view: View) -> Vec<Operand> {
        let mut rest = self.operand_value(dot, term, view);
        let operand = self.declare_operand(dot, view);
        if dot.dtype != DType::F32 {
            self.fill_operand(dot, &operand, &rest, dot.dtype);
            return vec![operand];
        }
        let below = Value::Apply(Func::Min, vec![rest.clone(), Value::real(LARGEST_BF16)]);
        self.fill_operand(
            dot,
            &operand,
            &Value::Apply(Func::Max, vec![below, Value::real(-LARGEST_BF16)]),
            DType::Bf16,
        );
        let mut limbs = vec![operand];
        let [repeat, place] = self.registers_of(dot.contracted);
        for taken in 0..2 {
            let Operand { array, word, .. } = &limbs[taken];
            let own = Index::from(repeat) * (place.extent as i64 / 2) + Index::from(place).floor_div(2);
            let array = array.at(array.slot.with(*word, &own) * 2 + Index::from(place).modulo(2));
            let rounded = Value::Packed { array, dtype: DType::Bf16, per_word: 2, ty: Ty::F32 };
            rest = Value::Array(self.keep("rest", Kind::Real, &Value::Apply(Func::Sub, vec![rest, rounded])));
            limbs.push(self.declare_operand(dot, view));
            self.fill_operand(dot, &limbs[taken + 1], &rest, DType::Bf16);
        }
        limbs
    }

    pub fn pack(&mut self, pass: usize, dot: &Dot, side: Side) {
        let (term, view) = if side == Side::Left { (dot.left, None) } else { (dot.right, Some(dot.columns)) };
        // An operand that needs none of the loops around its pass is packed before that starts.
        if self.context.active.get(&pass).is_none_or(|active| active.next_lefts.is_none()) {
            let limbs = self.limbs(dot, term, view);
            self.scope().packed.insert((pass, side, term, dot.dtype), limbs);
            return;
        }
        // The fragments still belong to the previous step's products.
        let value = self.operand_value(dot, term, view);
        let kept = self.keep("next_left", Kind::Real, &value);
        self.emit([Stmt::Pin(kept.var)]);
        self.active(pass).next_lefts.get_or_insert_default().insert(term, Value::Array(kept));
    }

    /// An operand's limbs. One that stays in shared memory has none.
    fn packed(&self, pass: usize, dot: &Dot, side: Side) -> Vec<Operand> {
        let key = (pass, side, if side == Side::Left { dot.left } else { dot.right }, dot.dtype);
        self.context.scopes.iter().rev().find_map(|scope| scope.packed.get(&key)).cloned().unwrap_or_default()
    }

    pub fn multiply(&mut self, pass: usize, totals: &[usize]) {
        let active = self.active(pass);
        let dot = |&at: &usize| Some((active.totals[at].dot?, active.totals[at].total.clone()));
        let dots: Vec<(Dot, Array)> = totals.iter().filter_map(dot).collect();
        match active.next_lefts.is_some() {
            true => {}
            false if dots.iter().any(|(dot, _)| dot.dtype.is_f8() && self.is_looped(dot.contracted)) => {
                dots.iter().for_each(|(dot, total)| self.wgmma_in_steps(dot, total))
            }
            false if self.shared.engine.is_asynchronous() => self.wgmma(pass, &dots),
            false => dots.iter().for_each(|(dot, total)| self.mma(pass, dot, total)),
        }
    }

    fn mma(&mut self, pass: usize, dot: &Dot, total: &Array) {
        let [left, right] = [Side::Left, Side::Right].map(|side| self.packed(pass, dot, side));
        if dot.dtype != DType::F32 {
            return self.add_products(dot, dot.dtype, total, &[(&left[0], &right[0])]);
        }
        // Tensor cores truncate as they add, so they only add within a tile.
        let tile_sum = self.declare_accumulator(dot, true);
        self.emit([Stmt::Note(Note::Total(tile_sum.var, dot.contracted))]);
        self.add_products(dot, DType::Bf16, &tile_sum, &LIMB_PAIRS.map(|(a, b)| (&left[a], &right[b])));
        let update = total.update(self.builder, Func::Add, Value::Array(tile_sum).expr(self.builder));
        self.emit_unrolled(&self.builder.register_axes([&total.slot]), vec![update]);
    }

    /// Adds the products of pairs of operands to `total`, by `mma.sync`.
    fn add_products(&mut self, dot: &Dot, dtype: DType, total: &Array, pairs: &[(&Operand, &Operand)]) {
        let ([row, _], [column, place]) = (self.registers_of(dot.rows), self.registers_of(dot.columns));
        let &Matrix { rows, columns, depth, .. } = self.instruction(dot);
        assert_eq!([rows, columns, depth * dtype.bytes()], [16, 8, 32], "these are the fragments of m16n8");
        let step = self.builder.axis("k16", pairs[0].0.word.extent / 2, Role::Register);
        let tile = self.builder.axis("m16", row.extent.div_ceil(2), Role::Register);
        // A tile of eight rows leaves the instruction's other eight at zero.
        let unused = (row.extent == 1).then(|| self.builder.var("unused_rows", Ty::of_sums(dtype), Some(2)));
        self.emit(unused.map(|var| Stmt::Declare(var, Some(zero_sum(dtype)))));
        let word = |half: usize| Index::from(step) * 2 + half as i64;
        let row_of = |half: usize| Index::from(tile) * 2 + half as i64;
        for (left, right) in pairs {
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
            self.emit_unrolled(&[step, tile, column], vec![Stmt::Mma { dtype, sum, left, right }]);
        }
    }

    /// The descriptor of one instruction's share of a staged operand, from `start` on along its other axis.
    fn describe(&self, dot: &Dot, read: TermId, step: Axis, start: Index, previous: bool) -> SharedMatrix {
        let (window, base) = self.in_ring(read, previous).expect("a wgmma family stages its operands");
        let (along, transposed) =
            (Index::from(step) * self.instruction(dot).depth as i64, window.axes[0] != dot.contracted);
        let (row, column) = if transposed { (along, start) } else { (start, along) };
        let address =
            self.builder.narrow(&(base + window.panels.linear(&row, &(column * window.source.element_bytes as i64))));
        let leading = if transposed { window.panels.panel_bytes() as u32 } else { 16 };
        SharedMatrix { address, leading, stride: 8 * window.panels.width as u32, transposed }
    }

    /// A fence and the `wgmma` instructions of some dots, on the current stages or on those of the `previous` step.
    pub fn products(
        &mut self,
        dots: &[(Dot, Array)],
        lefts: &[Option<Operand>],
        adds: bool,
        previous: bool,
    ) -> Vec<Stmt> {
        self.products_of_part(dots, lefts, (adds, previous), (0, 1))
    }

    /// As `products`, for one of so many equal parts of the columns.
    fn products_of_part(
        &mut self,
        dots: &[(Dot, Array)],
        lefts: &[Option<Operand>],
        (adds, previous): (bool, bool),
        (part, parts): (u64, u64),
    ) -> Vec<Stmt> {
        let (contracted, &Matrix { warps, rows, depth, .. }) = (dots[0].0.contracted, self.instruction(&dots[0].0));
        let step = self.builder.axis("k16", self.layout(contracted).tiling.tile() / depth, Role::Register);
        let warpgroup = self.builder.digit(Digit { stride: 32 * warps, size: self.shared.threads / (32 * warps) });
        let mut products = Vec::new();
        for ((dot, total), left) in dots.iter().zip(lefts) {
            let slab = Meaning::of_slab(contracted, self.tile_start(contracted) + Index::from(step) * depth as i64);
            products.extend(left.is_none().then(|| slab.note(self.builder, dot.dtype.bytes())));
            let left = match left {
                Some(left) => WgmmaLeft::Registers(self.builder.registers(left.array.var, &(Index::from(step) * 4))),
                None => WgmmaLeft::Shared(self.describe(
                    dot,
                    dot.left,
                    step,
                    Index::from(warpgroup) * (warps * rows) as i64,
                    previous,
                )),
            };
            let columns = self.layout(dot.columns).tiling.tile() / parts;
            let later_step = apply(Func::Lt, [int(0), self.builder.narrow(&step.into())]);
            products.push(Stmt::Wgmma {
                dtype: dot.dtype,
                n: columns as u32,
                sum: self.builder.registers(total.var, &0.into()),
                left,
                right: self.describe(dot, dot.right, step, ((part * columns) as i64).into(), previous),
                accumulate: if adds { Expr::Bool(true) } else { later_step },
            });
        }
        [vec![Stmt::WgmmaFence], self.builder.unrolled(&[step], products)].concat()
    }

    /// Sums this step's products apart, and adds them to the total in f32. Wide tiles take turns, to spare registers.
    fn wgmma_in_steps(&mut self, dot: &Dot, total: &Array) {
        let columns = self.layout(dot.columns).tiling.tile();
        let parts = columns.div_ceil(MOST_COARSE_COLUMNS);
        let register = self.builder.axis("register", columns / parts / 2, Role::Register);
        for part in 0..parts {
            let step_sum = self.declare("step_sum", Ty::F32, &[register], None);
            self.emit([Stmt::Note(Note::Total(step_sum.var, dot.contracted))]);
            let products = self.products_of_part(&[(*dot, step_sum.clone())], &[None], (false, false), (part, parts));
            self.emit(products.into_iter().chain([Stmt::WgmmaCommit, Stmt::WgmmaWait(0), Stmt::Pin(step_sum.var)]));
            let own = total.at(Index::from(register) + (part * register.extent) as i64);
            let update = own.update(self.builder, Func::Add, Value::Array(step_sum).expr(self.builder));
            self.emit_unrolled(&[register], vec![update]);
        }
    }

    /// Starts the products as one group, which the caller waits for.
    fn wgmma(&mut self, pass: usize, dots: &[(Dot, Array)]) {
        let lefts: Vec<Option<Operand>> =
            dots.iter().map(|(dot, _)| self.packed(pass, dot, Side::Left).pop()).collect();
        let products = self.products(dots, &lefts, self.is_looped(dots[0].0.contracted), false);
        if lefts.iter().any(Option::is_some) {
            let operands = lefts.iter().flatten().map(|left| left.array.var);
            self.emit(operands.chain(dots.iter().map(|(_, total)| total.var)).map(Stmt::Pin));
        }
        self.emit(products);
        self.emit([Stmt::WgmmaCommit]);
    }
}
