//! Integer expressions as indices over symbols: the block, the thread, loop counters, and what is defined from those.

use super::affine::{LARGEST, affine};
use super::obligation::{Condition, Obligation, Symbol};
use rustc_hash::FxHashMap;
use superopt_ir::index::{Axis, Index};
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Expr, Kernel, Stmt, Ty, VarId};

#[derive(Clone)]
pub(super) enum Value {
    Exact(Index),
    /// An integer of which only these inclusive bounds are known.
    Within(i64, i64),
    Truth(Condition),
}

pub(super) const ANYTHING: Value = Value::Within(i64::MIN, i64::MAX);

impl Value {
    pub fn range(&self) -> (i64, i64) {
        match self {
            Self::Exact(index) => index.range(),
            Self::Within(low, high) => (*low, *high),
            Self::Truth(_) => (i64::MIN, i64::MAX),
        }
    }

    pub fn exact(&self) -> Option<Index> {
        if let Self::Exact(index) = self { Some(index.clone()) } else { None }
    }

    pub fn truth(&self) -> Condition {
        if let Self::Truth(condition) = self { condition.clone() } else { Condition::Open }
    }
}

/// The one statement that fills an array of integers.
#[derive(Clone)]
pub(super) struct Filling<'k> {
    pub slot: &'k Expr,
    pub value: &'k Expr,
    /// Those of the variables there.
    pub values: Vec<Value>,
    /// The variables declared after the array, of which only the bounds hold for all its registers.
    pub later: Vec<VarId>,
}

/// What is known at a point of the kernel, and what has to be shown so far.
pub(super) struct Symbolic<'k> {
    pub kernel: &'k Kernel,
    pub symbols: Vec<Symbol>,
    pub block_and_thread: [Axis; 2],
    /// For each scalar its value, and for each array what holds of all its registers.
    pub values: Vec<Value>,
    pub fillings: FxHashMap<VarId, Filling<'k>>,
    pub facts: Vec<Condition>,
    /// Those that intervals do not settle.
    pub obligations: Vec<Obligation<'k>>,
}

impl<'k> Symbolic<'k> {
    pub fn new(kernel: &'k Kernel) -> Self {
        let symbol = |label: &str| Symbol { label: Some((label.into(), 0)), definition: Condition::TRUE };
        Symbolic {
            kernel,
            symbols: vec![symbol("block"), symbol("thread")],
            block_and_thread: [(0, kernel.blocks), (1, kernel.threads)]
                .map(|(name, n)| Axis { name, extent: n.into() }),
            values: vec![ANYTHING; kernel.vars.len()],
            fillings: FxHashMap::default(),
            facts: Vec::new(),
            obligations: Vec::new(),
        }
    }

    /// A new symbol within these bounds, unless they are too wide.
    pub fn symbol(
        &mut self,
        (low, high): (i64, i64),
        label: Option<&str>,
        define: impl Fn(&Index) -> Condition,
    ) -> Value {
        if low <= -LARGEST || high >= LARGEST {
            return Value::Within(low, high);
        }
        let index = Index::from(Axis { name: self.symbols.len() as u32, extent: (high - low + 1) as u64 }) + low;
        self.symbols.push(Symbol { label: label.map(|label| (format!("{label} ="), low)), definition: define(&index) });
        Value::Exact(index)
    }

    pub fn require(
        &mut self,
        stmt: &'k Stmt,
        goal: Condition,
        subject: (&'static str, &Index),
        complaint: &dyn Fn() -> String,
    ) {
        let is_listed = |other: &Obligation| other.goal == goal && other.facts == self.facts;
        if !goal.follows_by_intervals(&self.facts) && !self.obligations.iter().any(is_listed) {
            let (facts, subject) = (self.facts.clone(), (subject.0, subject.1.clone()));
            self.obligations.push(Obligation { stmt, facts, goal, subject, complaint: complaint() });
        }
    }

    pub fn require_narrow(&mut self, stmt: &'k Stmt, index: &Index) {
        let (low, high) = index.range();
        if low < i32::MIN.into() || high > i32::MAX.into() {
            let fits = Condition::between(index, i32::MIN.into(), i32::MAX.into());
            self.require(stmt, fits, ("a value", index), &|| "overflows 32 bits".into());
        }
    }

    pub fn value(&mut self, stmt: &'k Stmt, expr: &Expr) -> Value {
        let [block, thread] = self.block_and_thread.map(Index::from);
        let operands: Vec<Value> = match expr {
            Expr::Block => return Value::Exact(block),
            Expr::Thread => return Value::Exact(thread),
            Expr::Warp => return Value::Exact(thread.floor_div(32)),
            Expr::Bool(holds) => return Value::Truth(if *holds { Condition::TRUE } else { Condition::TRUE.not() }),
            Expr::Var(var) => return self.values[var.0 as usize].clone(),
            Expr::Noted(value, _) => return self.value(stmt, value),
            Expr::Element(array, slot) => return self.element(stmt, *array, slot),
            _ if matches!(self.kernel.type_of(expr), Ty::F32 | Ty::Word) => return ANYTHING,
            _ => expr.operands().map(|operand| self.value(stmt, operand)).collect(),
        };
        let indices: Option<Vec<Index>> = operands.iter().map(Value::exact).collect();
        if let Some(indices) = &indices
            && let Some(index) = affine(expr, indices)
        {
            if let Expr::Quotient(..) | Expr::Remainder(..) = expr {
                let goal = Condition::AtLeastZero(indices[0].clone());
                self.require(stmt, goal, ("a dividend", &indices[0]), &|| "is negative".into());
            }
            if self.kernel.type_of(expr) == Ty::I32 {
                self.require_narrow(stmt, &index);
            }
            return Value::Exact(index);
        }
        let Expr::Apply(func, _) = expr else { return ANYTHING };
        let is_truth = self.kernel.type_of(expr) == Ty::Bool;
        match (func, indices.as_deref(), operands.as_slice()) {
            (Func::Le, Some([a, b]), _) => Value::Truth(Condition::at_most(a, b)),
            (Func::Lt, Some([a, b]), _) => Value::Truth(Condition::at_most(b, a).not()),
            (Func::Eq, Some([a, b]), _) => Value::Truth(Condition::equal(a, b)),
            (Func::And, _, [a, b]) if is_truth => Value::Truth(Condition::All(vec![a.truth(), b.truth()])),
            (Func::Or, _, [a, b]) if is_truth => Value::Truth(a.truth().or(b.truth())),
            (Func::Not, _, [a]) if is_truth => Value::Truth(a.truth().not()),
            (Func::And, _, [_, bits]) if let (0.., most) = bits.range() => {
                self.symbol((0, most), None, |_| Condition::Open)
            }
            (Func::Min | Func::Max, _, [a, b]) if !is_truth => {
                let range = (func.on_ints(a.range().0, b.range().0), func.on_ints(a.range().1, b.range().1));
                let [small, large] = if *func == Func::Min { [a, b] } else { [b, a] }.map(Value::exact);
                let takes_a =
                    small.zip(large).map_or(Condition::Open, |(small, large)| Condition::at_most(&small, &large));
                self.choice(range, takes_a, [a, b])
            }
            (Func::Select, _, [condition, a, b]) if !is_truth => {
                self.choice((a.range().0.min(b.range().0), a.range().1.max(b.range().1)), condition.truth(), [a, b])
            }
            _ => ANYTHING,
        }
    }

    /// A register has the value that its array was filled with, in some iteration that came to its slot.
    fn element(&mut self, stmt: &'k Stmt, array: VarId, slot: &Expr) -> Value {
        let (range, slot) = (self.values[array.0 as usize].range(), self.value(stmt, slot).exact());
        let (Some(Filling { slot: filled, value, values, later }), Some(slot)) =
            (self.fillings.get(&array).cloned(), slot)
        else {
            return self.symbol(range, None, |_| Condition::Open);
        };
        // What the filling had to meet was required where it stands.
        let (outer, required) = (std::mem::replace(&mut self.values, values), self.obligations.len());
        for var in later {
            self.values[var.0 as usize] = self.symbol(self.values[var.0 as usize].range(), None, |_| Condition::TRUE);
        }
        let both = self.value(stmt, filled).exact().zip(self.value(stmt, value).exact());
        self.values = outer;
        self.obligations.truncate(required);
        self.symbol(range, None, |own| match &both {
            Some((filled, value)) => {
                Condition::All(vec![Condition::equal(filled, &slot), Condition::equal(own, value)])
            }
            None => Condition::Open,
        })
    }

    /// The first value if `condition` holds, else the second.
    fn choice(&mut self, range: (i64, i64), condition: Condition, values: [&Value; 2]) -> Value {
        self.symbol(range, None, |chosen| {
            let [first, second] =
                values.map(|value| value.exact().map_or(Condition::Open, |v| Condition::equal(chosen, &v)));
            Condition::All(vec![condition.clone(), first]).or(Condition::All(vec![condition.clone().not(), second]))
        })
    }
}
