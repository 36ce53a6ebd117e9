//! Flattens a checked kernel into operations on numbered registers. Loops marked `unroll` are unrolled and
//! constants folded, as the GPU's compiler does, so every register is known before anything runs.

mod expr;

use super::arithmetic::{Guard, Operation};
use super::warp::Register;
use rustc_hash::FxHashMap;
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Address, Expr, Kernel, Registers, Space, Stmt, Ty, VarId, WgmmaLeft};

/// Far more than fits a GPU's instruction cache.
const MOST_STATEMENTS: usize = 1 << 21;

/// A register of a warp, or with `CONSTANT` set, a position in `Code::constants`.
pub(super) type Slot = usize;

pub(super) const CONSTANT: Slot = 1 << 31;
pub(super) const THREAD: Slot = 0;
pub(super) const BLOCK: Slot = 1;
pub(super) const WARP: Slot = 2;

pub(super) struct Compute {
    pub operation: Operation,
    pub guard: Guard,
    pub operands: [Slot; 2],
    pub into: Slot,
    /// Inactive lanes keep their value.
    pub merges: bool,
}

/// Each runs with at least one active lane. Jumps are positions in `Code::ops`.
pub(super) enum Op<'k> {
    Compute(Compute),
    /// Marks registers as unwritten.
    Forget(std::ops::Range<Slot>),
    /// Saves the active lanes, for `Else` and `Restore`.
    Save,
    /// Keeps active the lanes where the condition holds, and jumps if there are none.
    Narrow(Slot, usize),
    /// Activates the saved lanes that are not active, and jumps if there are none.
    Else(usize),
    Restore,
    Jump(usize),
    /// A statement with its operands, as `Resolver::operands` lists them.
    Run(&'k Stmt, Box<[Slot]>),
    /// An access outside a register array.
    OutOfRange(String),
}

/// Where an operation comes from.
#[derive(Clone, Copy)]
pub(super) struct Site<'k> {
    pub stmt: &'k Stmt,
    /// The innermost loop, as a position in `Code::loops`.
    pub within: Option<usize>,
}

pub(super) struct Loop {
    pub var: VarId,
    pub value: Value,
    pub within: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Value {
    Known(u64),
    In(Slot),
}

pub(super) struct Code<'k> {
    pub kernel: &'k Kernel,
    pub ops: Vec<Op<'k>>,
    /// One for each of `ops`.
    pub sites: Vec<Site<'k>>,
    pub loops: Vec<Loop>,
    pub constants: Vec<Register>,
    pub registers: usize,
}

struct Resolver<'k> {
    dims: &'k [u64],
    code: Code<'k>,
    site: Site<'k>,
    statements: usize,
    assigned: Vec<bool>,
    /// For each variable, its declarations in scope. An array's is its first register.
    bindings: Vec<Vec<Value>>,
    declared: Vec<VarId>,
    constants: FxHashMap<u64, Slot>,
    /// The registers of scalars and intermediate values, used as a stack of height `live`.
    scalars: Vec<Slot>,
    live: usize,
}

pub(super) fn resolve<'k>(kernel: &'k Kernel, dims: &'k [u64]) -> Result<Code<'k>, String> {
    let mut resolver = Resolver {
        dims,
        code: Code { kernel, ops: vec![], sites: vec![], loops: vec![], constants: vec![], registers: WARP + 1 },
        site: Site { stmt: &Stmt::SyncWarp, within: None },
        statements: 0,
        assigned: kernel.assigned(),
        bindings: vec![Vec::new(); kernel.vars.len()],
        declared: Vec::new(),
        constants: FxHashMap::default(),
        scalars: Vec::new(),
        live: 0,
    };
    resolver.body(&kernel.body);
    if resolver.statements > MOST_STATEMENTS {
        return Err(format!("the kernel unrolls to more than {MOST_STATEMENTS} statements"));
    }
    Ok(resolver.code)
}

impl<'k> Resolver<'k> {
    fn emit(&mut self, op: Op<'k>) -> usize {
        self.code.ops.push(op);
        self.code.sites.push(self.site);
        self.code.ops.len() - 1
    }

    /// Makes an earlier operation jump to the next one emitted.
    fn land(&mut self, jump: usize) {
        let here = self.code.ops.len();
        if let Op::Narrow(_, target) | Op::Else(target) = &mut self.code.ops[jump] {
            *target = here;
        }
    }

    fn allocate(&mut self, len: usize) -> Slot {
        self.code.registers += len;
        self.code.registers - len
    }

    fn scalar(&mut self) -> Slot {
        if self.live == self.scalars.len() {
            let slot = self.allocate(1);
            self.scalars.push(slot);
        }
        self.live += 1;
        self.scalars[self.live - 1]
    }

    fn slot(&mut self, value: Value) -> Slot {
        match value {
            Value::In(slot) => slot,
            Value::Known(bits) => *self.constants.entry(bits).or_insert_with(|| {
                self.code.constants.push(Register::constant(bits));
                CONSTANT | (self.code.constants.len() - 1)
            }),
        }
    }

    fn bind(&mut self, var: VarId, value: Value) {
        self.bindings[var.0 as usize].push(value);
        self.declared.push(var);
    }

    fn binding(&self, var: VarId) -> Value {
        *self.bindings[var.0 as usize].last().expect("a checked kernel declares what it uses")
    }

    fn scoped(&mut self, resolve: impl FnOnce(&mut Self)) {
        let (declared, live, site) = (self.declared.len(), self.live, self.site);
        resolve(self);
        for var in self.declared.drain(declared..) {
            self.bindings[var.0 as usize].pop();
        }
        (self.live, self.site) = (live, site);
    }

    fn body(&mut self, body: &'k [Stmt]) {
        self.scoped(|resolver| {
            for stmt in body {
                resolver.site.stmt = stmt;
                resolver.statements += 1;
                resolver.stmt(stmt);
            }
        });
    }

    /// Runs `arm(true)` in the lanes where the condition holds, and `arm(false)` in the others.
    fn branch(&mut self, condition: Slot, mut arm: impl FnMut(&mut Self, bool)) {
        self.emit(Op::Save);
        let mut skip = self.emit(Op::Narrow(condition, 0));
        for taken in [true, false] {
            self.scoped(|resolver| arm(resolver, taken));
            self.land(skip);
            skip = self.emit(if taken { Op::Else(0) } else { Op::Restore });
        }
    }

    fn stmt(&mut self, stmt: &'k Stmt) {
        match stmt {
            Stmt::Comment(_) | Stmt::Note(_) | Stmt::Pin(_) | Stmt::LaunchDependents => {}
            Stmt::Let(var, value) => {
                let slot = self.scalar();
                let may_fold = !self.assigned[var.0 as usize];
                let value = self.initialise(slot, value, may_fold);
                self.bind(*var, value);
            }
            Stmt::Declare(array, value) => {
                // Arrays share no registers, or a running `wgmma` would seem to hold those of a later one.
                let len = self.code.kernel.var(*array).len.unwrap_or(1) as usize;
                self.statements += len;
                let first = self.allocate(len);
                match value {
                    Some(value) if self.statements <= MOST_STATEMENTS => self.scoped(|resolver| {
                        let value = resolver.value(value);
                        (first..first + len).for_each(|slot| resolver.copy(slot, value, false));
                    }),
                    _ => _ = self.emit(Op::Forget(first..first + len)),
                }
                self.bind(*array, Value::In(first));
            }
            Stmt::Assign(var, value) => {
                let slot = self.slot(self.binding(*var));
                self.assign(slot, value);
            }
            Stmt::Set(register, value) => {
                let slot = self.registers(register, 1);
                self.assign(slot, value);
            }
            Stmt::For { var, from, to, step, unroll: true, body } => self.unroll(*var, from, to, *step, body),
            Stmt::For { var, from, to, step, body, .. } => self.scoped(|r| r.repeat(*var, from, to, *step, body)),
            Stmt::If { condition, then, otherwise } => self.scoped(|resolver| match resolver.value(condition) {
                Value::Known(holds) => resolver.body(if holds != 0 { then } else { otherwise }),
                Value::In(slot) => resolver.branch(slot, |r, taken| r.body(if taken { then } else { otherwise })),
            }),
            Stmt::ShuffleXor { into, value, .. } => {
                let slot = self.scalar();
                self.scoped(|resolver| {
                    let operands = [slot, resolver.operand(value)];
                    resolver.emit(Op::Run(stmt, operands.into()));
                });
                self.bind(*into, Value::In(slot));
            }
            _ => self.scoped(|resolver| {
                let operands = resolver.operands(stmt);
                resolver.emit(Op::Run(stmt, operands.into()));
            }),
        }
    }

    fn iteration(&mut self, var: VarId, value: Value, body: &'k [Stmt]) {
        self.scoped(|resolver| {
            resolver.code.loops.push(Loop { var, value, within: resolver.site.within });
            resolver.site.within = Some(resolver.code.loops.len() - 1);
            resolver.bind(var, value);
            resolver.body(body);
        });
    }

    fn unroll(&mut self, var: VarId, from: &Expr, to: &Expr, step: u32, body: &'k [Stmt]) {
        // A constant that did not fold faults when it is computed, before the loop.
        let (Value::Known(from), Value::Known(to)) = (self.value(from), self.value(to)) else { return };
        for value in (from as i64..to as i64).step_by(step as usize) {
            self.statements += 1;
            if self.statements > MOST_STATEMENTS {
                return;
            }
            self.iteration(var, Value::Known(value as u64), body);
        }
    }

    fn repeat(&mut self, var: VarId, from: &Expr, to: &Expr, step: u32, body: &'k [Stmt]) {
        let counter = self.scalar();
        self.initialise(counter, from, false);
        let top = self.emit(Op::Save) + 1;
        let to = self.value(to);
        let more = self.compute(Operation::Int(Func::Lt), Guard::None, Value::In(counter), to);
        let more = self.slot(more);
        let exit = self.emit(Op::Narrow(more, 0));
        self.iteration(var, Value::In(counter), body);
        let guard = expr::range_guard(self.code.kernel.var(var).ty);
        let operands = [counter, self.slot(Value::Known(step.into()))];
        let operation = Operation::Int(Func::Add);
        self.emit(Op::Compute(Compute { operation, guard, operands, into: counter, merges: false }));
        self.emit(Op::Jump(top));
        self.land(exit);
        self.emit(Op::Restore);
    }

    fn registers(&mut self, registers: &Registers, count: u32) -> Slot {
        self.elements(registers.array, &registers.index, count)
    }

    /// The first of `count` consecutive registers.
    fn elements(&mut self, array: VarId, index: &Expr, count: u32) -> Slot {
        let (var, first) = (self.code.kernel.var(array), self.slot(self.binding(array)));
        let Value::Known(index) = self.value(index) else { return first };
        let (range, len) = (index as i64..index as i64 + i64::from(count), var.len.unwrap_or(0));
        if range.start >= 0 && range.end <= len.into() {
            return first + index as usize;
        }
        self.emit(Op::OutOfRange(format!("registers {range:?} are outside the {len} of `{}`", var.name)));
        first
    }

    /// The offset, and the rank of the block if it is a peer's.
    fn address(&mut self, address: &Address) -> [Slot; 2] {
        let offset = self.operand(&address.offset);
        [offset, if let Space::Peer(rank) = &address.space { self.operand(rank) } else { offset }]
    }

    fn list<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Expr>) -> Vec<Slot> {
        exprs.into_iter().map(|expr| self.operand(expr)).collect()
    }

    fn operands(&mut self, stmt: &Stmt) -> Vec<Slot> {
        match stmt {
            Stmt::Load { into: registers, from: address, bytes }
            | Stmt::Store { to: address, from: registers, bytes } => {
                let width = if self.code.kernel.var(registers.array).ty == Ty::I64 { 8 } else { 4 };
                let [offset, rank] = self.address(address);
                vec![self.registers(registers, bytes.div_ceil(width)), offset, rank]
            }
            Stmt::LoadMatrix { into: registers, row, count, .. }
            | Stmt::StoreMatrix { row, from: registers, count } => {
                vec![self.registers(registers, *count), self.operand(row)]
            }
            Stmt::Prefetch(address) => self.list([&address.offset]),
            Stmt::Mma { sum, left, right, .. } => {
                let sum = sum.each_ref().map(|register| self.registers(register, 1));
                sum.into_iter().chain(self.list(left.iter().chain(right))).collect()
            }
            Stmt::Wgmma { n, sum, left, right, accumulate, .. } => {
                let left = match left {
                    WgmmaLeft::Shared(matrix) => self.operand(&matrix.address),
                    WgmmaLeft::Registers(registers) => self.registers(registers, 4),
                };
                vec![self.registers(sum, n / 2), left, self.operand(&right.address), self.operand(accumulate)]
            }
            Stmt::MbarrierInit { barrier, .. } | Stmt::MbarrierArrive { barrier, .. } => self.list([barrier]),
            Stmt::CopyAsyncArrive { barrier } => self.list([barrier]),
            Stmt::MbarrierWait { barrier, parity } => self.list([barrier, parity]),
            Stmt::TmaLoad { coordinates, to, barrier, .. } => self.list([to, barrier].into_iter().chain(coordinates)),
            Stmt::TmaPrefetch { coordinates, .. } => self.list(coordinates),
            Stmt::TmaStore { coordinates, from, .. } => self.list([from].into_iter().chain(coordinates)),
            Stmt::CopyAsync { to, from, valid } => self.list([to, &from.offset, valid]),
            _ => Vec::new(),
        }
    }
}
