//! Statements.

use super::expr::{Binding, type_name};
use super::helpers::Memory;
use super::outliving::outliving;
use super::{Builtin, Printer, names};
use superopt_ir::scalar::Func;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Address, Expr, Registers, SharedMatrix, Space, Stmt, Ty, VarId, WgmmaLeft};

/// Whether a body waits for other threads. Unrolling such a loop costs registers and gains nothing.
fn waits(body: &[Stmt]) -> bool {
    body.iter().any(|stmt| match stmt {
        Stmt::For { body, .. } => waits(body),
        Stmt::If { then, otherwise, .. } => waits(then) || waits(otherwise),
        _ => matches!(stmt, Stmt::MbarrierWait { .. } | Stmt::Barrier { .. } | Stmt::ClusterWait),
    })
}

/// `bytes / 16`, for a sum in which every term has a constant factor that 16 divides.
fn exact_chunks(bytes: &Expr) -> Option<Expr> {
    let Expr::Apply(func, operands) = bytes else {
        return if let Expr::I32(bytes) = bytes { (bytes % 16 == 0).then(|| Expr::I32(bytes / 16)) } else { None };
    };
    let operands = match (func, operands.as_slice()) {
        (Func::Add | Func::Sub, [a, b]) => vec![exact_chunks(a)?, exact_chunks(b)?],
        (Func::Mul, [a, b]) => match exact_chunks(b) {
            Some(b) => vec![a.clone(), b],
            None => vec![exact_chunks(a)?, b.clone()],
        },
        _ => return None,
    };
    Some(Expr::Apply(*func, operands))
}

/// `bytes / 16` for a multiple of 16, dividing term by term where that is exact. Consecutive `wgmma`
/// descriptors then differ by a constant, which the compiler does not find behind a shift.
fn chunks(bytes: &Expr) -> Expr {
    let (mut pending, mut exact, mut rest) = (vec![bytes], Vec::new(), Vec::new());
    while let Some(term) = pending.pop() {
        match (term, exact_chunks(term)) {
            (_, Some(chunks)) => exact.push(chunks),
            (Expr::Apply(Func::Add, terms), _) => pending.extend(terms.iter().rev()),
            _ => rest.push(term.clone()),
        }
    }
    let add = |a, b| Expr::Apply(Func::Add, vec![a, b]);
    let rest = rest.into_iter().reduce(add).map(|sum| Expr::Apply(Func::Shr, vec![sum, Expr::I32(4)]));
    rest.into_iter().chain(exact).reduce(add).unwrap_or(Expr::I32(0))
}

impl<'a> Printer<'a> {
    fn line(&mut self, line: &str) {
        self.text.extend(std::iter::repeat_n("  ", self.depth));
        self.text += line;
        self.text.push('\n');
    }

    pub(super) fn body(&mut self, body: &'a [Stmt]) {
        let (scope, views) = (self.names.open_scope(), self.views.len());
        self.depth += 1;
        for stmt in body {
            self.starts.push((stmt, self.text.len()));
            self.stmt(stmt);
            for array in outliving(stmt) {
                let function = self.helpers.fixed("keep_alive");
                self.line(&format!("{function}({});", self.names.get(array)));
            }
        }
        self.depth -= 1;
        self.views.truncate(views);
        self.names.close_scope(scope);
    }

    /// The type and new name of a variable.
    fn declare(&mut self, id: VarId) -> String {
        let var = self.kernel.var(id);
        format!("{} {}", type_name(var.ty), self.names.declare(id, &var.name))
    }

    fn stmt(&mut self, stmt: &'a Stmt) {
        let line = match stmt {
            Stmt::Note(_) => return self.open_view(stmt).iter().for_each(|line| self.line(line)),
            Stmt::Comment(text) => return text.lines().for_each(|line| self.line(&names::comment(line))),
            Stmt::Let(var, value) => {
                let value = self.text_of(value);
                format!("{} = {value};", self.declare(*var))
            }
            Stmt::Declare(array, value) => return self.array(*array, value.as_ref()),
            Stmt::Assign(var, value) => self.assignment(&Expr::Var(*var), value),
            Stmt::Set(Registers { array, index }, value) => {
                self.assignment(&Expr::Element(*array, index.clone().into()), value)
            }
            Stmt::For { var, from, to, step, unroll, body } => {
                if *unroll || waits(body) {
                    self.line(if *unroll { "#pragma unroll" } else { "#pragma unroll 1" });
                }
                return self.for_loop(*var, from, to, *step, body);
            }
            Stmt::If { condition, then, otherwise } => {
                let condition = self.text_of(condition);
                self.line(&format!("if ({condition}) {{"));
                self.body(then);
                if !otherwise.is_empty() {
                    self.line("} else {");
                    self.body(otherwise);
                }
                "}".to_owned()
            }
            Stmt::ShuffleXor { into, value, mask } => {
                let value = self.text_of(value);
                format!("{} = __shfl_xor_sync(~0u, {value}, {mask});", self.declare(*into))
            }
            _ => {
                let (function, arguments) = self.instruction(stmt);
                format!("{function}({});", arguments.join(", "))
            }
        };
        self.line(&line);
    }

    fn assignment(&mut self, place: &Expr, value: &Expr) -> String {
        let (operator, value) = match value {
            Expr::Apply(func @ (Func::Add | Func::Mul), pair)
                if pair[0] == *place && self.kernel.type_of(place) != Ty::Bool =>
            {
                (if *func == Func::Add { "+=" } else { "*=" }, &pair[1])
            }
            _ => ("=", value),
        };
        format!("{} {operator} {};", self.text_of(place), self.text_of(value))
    }

    fn array(&mut self, array: VarId, value: Option<&Expr>) {
        let len = self.kernel.var(array).len.unwrap_or(1);
        let is_zero = matches!(value, Some(Expr::F32(0) | Expr::Word(0) | Expr::I32(0) | Expr::I64(0)));
        let value = value.map(|value| self.text_of(value));
        let declaration = format!("{}[{len}]", self.declare(array));
        match value {
            None => self.line(&format!("{declaration};")),
            Some(_) if is_zero => self.line(&format!("{declaration} = {{}};")),
            Some(value) if len == 1 => self.line(&format!("{declaration} = {{{value}}};")),
            Some(value) => {
                let fill = self.helpers.fixed("fill");
                self.line(&format!("{declaration};"));
                self.line(&format!("{fill}({}, {value});", self.names.get(array)));
            }
        }
    }

    fn for_loop(&mut self, var: VarId, from: &Expr, to: &Expr, step: u32, body: &'a [Stmt]) {
        let scope = self.names.open_scope();
        let from = self.text_of(from);
        let declaration = self.declare(var);
        let condition = self.compare(&Expr::Var(var), "<", to).text;
        let name = self.names.get(var);
        let advance = if step == 1 { format!("++{name}") } else { format!("{name} += {step}") };
        self.line(&format!("for ({declaration} = {from}; {condition}; {advance}) {{"));
        self.body(body);
        self.line("}");
        self.names.close_scope(scope);
    }

    fn register(&mut self, register: &Registers) -> String {
        let index = self.text_of(&register.index);
        format!("{}[{index}]", self.names.get(register.array))
    }

    fn registers(&mut self, first: &Registers) -> String {
        match first.index {
            Expr::I32(0) => self.names.get(first.array).to_owned(),
            _ => format!("&{}", self.register(first)),
        }
    }

    pub(super) fn offset(&mut self, base: &str, offset: &Expr, binding: Binding) -> String {
        match offset {
            Expr::I32(0) | Expr::I64(0) => base.to_owned(),
            _ => format!("{base} + {}", self.expr(offset).within(binding)),
        }
    }

    fn address(&mut self, address: &Address) -> (Memory, String) {
        match &address.space {
            Space::Shared => (Memory::Shared, self.shared(&address.offset)),
            Space::Peer(rank) => {
                let (peer, base) = (self.helpers.fixed("peer"), self.builtin(Builtin::Shared));
                let base = format!("{peer}({base}, {})", self.text_of(rank));
                (Memory::Peer, self.offset(&base, &address.offset, Binding::Sum))
            }
            Space::Global(index) => {
                // A read-only load may move anywhere, even above the wait for the previous kernel.
                let buffer = &self.kernel.buffers[*index as usize];
                let settled = !buffer.written && (buffer.constant || !self.kernel.dependent);
                let base = self.names.buffers[*index as usize].clone();
                let memory = if settled { Memory::ReadOnly } else { Memory::Global };
                self.in_global_address = true;
                let pointer = self.offset(&base, &address.offset, Binding::Product);
                self.in_global_address = false;
                (memory, pointer)
            }
        }
    }

    fn matrix(&mut self, matrix: &SharedMatrix) -> String {
        let name = if matrix.swizzle_bytes() < 128 { "narrow_matrix" } else { "matrix" };
        let (function, base) = (self.helpers.fixed(name), self.builtin(Builtin::Shared));
        format!("{function}({base}, {}, {}, {})", self.text_of(&chunks(&matrix.address)), matrix.leading, matrix.stride)
    }

    /// A tensor map and the coordinates of a box, as arguments.
    fn tile(&mut self, map: u32, coordinates: &[Expr]) -> String {
        let coordinates: Vec<String> = coordinates.iter().map(|coordinate| self.text_of(coordinate)).collect();
        format!("{}, {}", self.names.maps[map as usize], coordinates.join(", "))
    }

    /// The function and arguments of a statement that is one call.
    fn instruction(&mut self, stmt: &Stmt) -> (String, Vec<String>) {
        match stmt {
            Stmt::Load { into, from, bytes } => {
                let (memory, from) = self.address(from);
                (self.helpers.load(memory, self.kernel.var(into.array).ty, *bytes), vec![self.registers(into), from])
            }
            Stmt::Store { to, from, bytes } => {
                let (memory, to) = self.address(to);
                (self.helpers.store(memory, self.kernel.var(from.array).ty, *bytes), vec![to, self.registers(from)])
            }
            Stmt::LoadMatrix { into, row, count, transposed } => {
                (self.helpers.load_matrix(*count, *transposed), vec![self.registers(into), self.shared(row)])
            }
            Stmt::StoreMatrix { row, from, count } => {
                (self.helpers.store_matrix(*count), vec![self.shared(row), self.registers(from)])
            }
            Stmt::Mma { dtype, sum, left, right } => {
                let mut arguments: Vec<String> = sum.iter().map(|register| self.register(register)).collect();
                arguments.extend(left.iter().chain(right).map(|word| self.text_of(word)));
                (self.helpers.mma(*dtype), arguments)
            }
            Stmt::Wgmma { dtype, n, sum, left, right, accumulate } => {
                let (left, left_transposed) = match left {
                    WgmmaLeft::Shared(matrix) => (self.matrix(matrix), Some(matrix.transposed)),
                    WgmmaLeft::Registers(registers) => (self.registers(registers), None),
                };
                let function = self.helpers.wgmma(*dtype, *n, left_transposed, right.transposed);
                (function, vec![self.registers(sum), left, self.matrix(right), self.text_of(accumulate)])
            }
            Stmt::TmaLoad { map, coordinates, to, barrier, evict_first } => {
                let mut arguments = vec![self.shared(to), self.tile(*map, coordinates), self.shared(barrier)];
                arguments.extend(evict_first.then(|| self.helpers.fixed("evict_first") + "()"));
                (self.helpers.tma_load(coordinates.len() as u32, *evict_first), arguments)
            }
            Stmt::TmaPrefetch { map, coordinates } => {
                (self.helpers.tma_prefetch(coordinates.len() as u32), vec![self.tile(*map, coordinates)])
            }
            Stmt::TmaStore { map, coordinates, from } => (
                self.helpers.tma_store(coordinates.len() as u32),
                vec![self.tile(*map, coordinates), self.shared(from)],
            ),
            Stmt::SyncWarp => ("__syncwarp".to_owned(), vec![]),
            Stmt::Barrier { id: 0, threads } if *threads == self.kernel.threads => ("__syncthreads".to_owned(), vec![]),
            Stmt::Barrier { id, threads } => (format!("{}<{id}, {threads}>", self.helpers.fixed("barrier")), vec![]),
            Stmt::WgmmaWait(groups) => (format!("{}<{groups}>", self.helpers.fixed("wgmma_wait")), vec![]),
            Stmt::TmaStoreWait(groups) => (format!("{}<{groups}>", self.helpers.fixed("tma_store_wait")), vec![]),
            Stmt::SetRegisters { count, increase } => {
                let function = self.helpers.fixed(if *increase { "raise_registers" } else { "lower_registers" });
                (format!("{function}<{count}>"), vec![])
            }
            _ => {
                let (name, arguments) = self.fixed_instruction(stmt);
                (self.helpers.fixed(name), arguments)
            }
        }
    }

    /// Likewise, for plain calls into `helpers.cuh`.
    fn fixed_instruction(&mut self, stmt: &Stmt) -> (&'static str, Vec<String>) {
        let hopper = self.arch == Arch::Sm90a;
        match stmt {
            Stmt::Prefetch(address) => ("prefetch", vec![self.address(address).1]),
            Stmt::WgmmaFence => ("wgmma_fence", vec![]),
            Stmt::WgmmaCommit => ("wgmma_commit", vec![]),
            Stmt::Pin(array) => ("pin", vec![self.names.get(*array).to_owned()]),
            Stmt::ClusterArrive { release: true } => ("cluster_arrive", vec![]),
            Stmt::ClusterArrive { release: false } => ("cluster_arrive_relaxed", vec![]),
            Stmt::ClusterWait => ("cluster_wait", vec![]),
            Stmt::MbarrierInit { barrier, arrivals } => {
                let name = if hopper { "mbarrier_init_fenced" } else { "mbarrier_init" };
                (name, vec![self.shared(barrier), arrivals.to_string()])
            }
            Stmt::MbarrierArrive { barrier, expect_bytes: 0 } => ("mbarrier_arrive", vec![self.shared(barrier)]),
            Stmt::MbarrierArrive { barrier, expect_bytes } => {
                ("mbarrier_arrive_expect", vec![self.shared(barrier), expect_bytes.to_string()])
            }
            Stmt::MbarrierWait { barrier, parity } => (
                if hopper { "mbarrier_wait" } else { "mbarrier_poll" },
                vec![self.shared(barrier), self.text_of(parity)],
            ),
            Stmt::AsyncFence => ("async_fence", vec![]),
            Stmt::CopyAsync { to, from, valid } => {
                ("copy_async", vec![self.shared(to), self.address(from).1, self.text_of(valid)])
            }
            Stmt::CopyAsyncArrive { barrier } => ("copy_async_arrive", vec![self.shared(barrier)]),
            Stmt::LaunchDependents => ("launch_dependents", vec![]),
            Stmt::WaitForPrevious => ("wait_for_previous", vec![]),
            _ => unreachable!("{stmt:?} is not a plain call"),
        }
    }
}
