//! The rules for each statement.

use super::{Checked, Checker, Role, require};
use crate::dtype::{DType, Kind};
use crate::family::Engine;
use crate::target::Arch;
use crate::thread::{Address, Expr, Note, Registers, SharedMatrix, Space, Stmt, Ty, VarId, WgmmaLeft};

/// The greatest count of arrivals or bytes that an mbarrier holds.
const MBARRIER_COUNT: u32 = (1 << 20) - 1;

fn needs_hopper(stmt: &Stmt) -> bool {
    match stmt {
        Stmt::Load { from: address, .. } | Stmt::Store { to: address, .. } => matches!(address.space, Space::Peer(_)),
        Stmt::MbarrierArrive { expect_bytes, .. } => *expect_bytes > 0,
        Stmt::Wgmma { .. } | Stmt::WgmmaFence | Stmt::WgmmaCommit | Stmt::WgmmaWait(_) => true,
        Stmt::TmaLoad { .. } | Stmt::TmaPrefetch { .. } | Stmt::TmaStore { .. } | Stmt::TmaStoreWait(_) => true,
        Stmt::StoreMatrix { .. } | Stmt::SetRegisters { .. } | Stmt::AsyncFence => true,
        Stmt::ClusterArrive { .. } | Stmt::ClusterWait | Stmt::LaunchDependents | Stmt::WaitForPrevious => true,
        _ => false,
    }
}

fn mentions(expr: &Expr, var: VarId) -> bool {
    *expr == Expr::Var(var) || expr.operands().any(|operand| mentions(operand, var))
}

fn tensor_core_type(engine: Engine, dtype: DType) -> Checked {
    require(dtype != DType::F32 && engine.instruction(dtype).is_some(), || {
        format!("matrix instructions do not take {dtype}")
    })
}

impl<'a> Checker<'a> {
    pub(super) fn stmt(&mut self, stmt: &'a Stmt) -> Checked {
        require(self.arch == Arch::Sm90a || !needs_hopper(stmt), || format!("{} lacks this instruction", self.arch))?;
        match stmt {
            Stmt::Let(var, value) => {
                self.expect(value, &[self.lookup(*var, false)?.ty])?;
                let constant = self.is_constant(value) && !self.assigned[var.0 as usize];
                self.declare(*var, if constant { Role::Constant } else { Role::Other });
            }
            Stmt::Declare(array, value) => {
                let ty = self.lookup(*array, true)?.ty;
                value.iter().try_for_each(|value| self.expect(value, &[ty]))?;
                self.declare(*array, Role::Other);
            }
            Stmt::ShuffleXor { into, value, mask } => {
                let ty = self.lookup(*into, false)?.ty;
                require(ty != Ty::Bool && *mask < 32, || format!("cannot shuffle {ty:?} with mask {mask}"))?;
                self.expect(value, &[ty])?;
                self.declare(*into, Role::Other);
            }
            Stmt::For { var, from, to, step, unroll, body } => {
                let ty = self.lookup(*var, false)?.ty;
                require(matches!(ty, Ty::I32 | Ty::I64), || format!("a loop cannot count in {ty:?}"))?;
                require((1..=i32::MAX as u32).contains(step), || format!("a loop cannot step by {step}"))?;
                self.expect(from, &[ty])?;
                self.expect(to, &[ty])?;
                require(!mentions(to, *var), || "a loop's end mentions its own variable".into())?;
                let constant = self.is_constant(from) && self.is_constant(to);
                require(constant || !unroll, || "an unrolled loop needs constant bounds".into())?;
                self.scoped(|checker| {
                    checker.declare(*var, if *unroll { Role::Constant } else { Role::Counter });
                    checker.body(body)
                })?;
            }
            Stmt::If { condition, then, otherwise } => {
                self.expect(condition, &[Ty::Bool])?;
                self.body(then)?;
                self.body(otherwise)?;
            }
            _ => self.instruction(stmt)?,
        }
        Ok(())
    }

    /// Statements that declare nothing.
    fn instruction(&self, stmt: &Stmt) -> Checked {
        match stmt {
            Stmt::Assign(id, value) => {
                let var = self.in_scope(*id, false)?;
                require(self.role(*id) == Some(Role::Other), || format!("`{}` belongs to a loop", var.name))?;
                self.expect(value, &[var.ty])
            }
            Stmt::Note(Note::View(..)) => Ok(()),
            Stmt::Note(Note::Total(array, _)) => self.in_scope(*array, true).map(drop),
            Stmt::Note(Note::Element(element)) => self.note(element),
            Stmt::Set(register, value) => self.expect(value, &[self.element(register.array, &register.index)?]),
            Stmt::Load { into, from, bytes } => self.transfer(into, *bytes).and(self.address(from, false)),
            Stmt::Store { to, from, bytes } => self.transfer(from, *bytes).and(self.address(to, true)),
            Stmt::LoadMatrix { into: registers, row, count, .. }
            | Stmt::StoreMatrix { row, from: registers, count } => {
                require(matches!(count, 1 | 2 | 4), || format!("cannot move {count} matrices at once"))?;
                self.registers(registers, Ty::Word).and(self.integers([row]))
            }
            Stmt::Prefetch(address) => self.global(address),
            Stmt::Mma { dtype, sum, left, right } => {
                tensor_core_type(Engine::Mma, *dtype)?;
                sum.iter().try_for_each(|register| self.registers(register, Ty::of_sums(*dtype)))?;
                left.iter().chain(right).try_for_each(|word| self.expect(word, &[Ty::Word]))
            }
            Stmt::Wgmma { dtype, n, sum, left, right, accumulate } => {
                tensor_core_type(Engine::Wgmma, *dtype)?;
                let unit = if dtype.kind() == Kind::Int && *n > 24 { 16 } else { 8 };
                require((8..=256).contains(n) && n % unit == 0, || format!("wgmma cannot be {n} wide"))?;
                let is_transposed = right.transposed || matches!(left, WgmmaLeft::Shared(own) if own.transposed);
                require(dtype.is_half() || !is_transposed, || format!("wgmma cannot transpose {dtype}"))?;
                match left {
                    WgmmaLeft::Shared(matrix) => self.matrix(matrix)?,
                    WgmmaLeft::Registers(registers) => self.registers(registers, Ty::Word)?,
                }
                self.registers(sum, Ty::of_sums(*dtype))
                    .and(self.matrix(right))
                    .and(self.expect(accumulate, &[Ty::Bool]))
            }
            Stmt::Pin(array) => {
                let ty = self.in_scope(*array, true)?.ty;
                require(matches!(ty, Ty::F32 | Ty::I32 | Ty::Word), || format!("cannot pin {ty:?} registers"))
            }
            Stmt::SetRegisters { count, .. } => {
                require((24..=256).contains(count) && count % 8 == 0, || format!("cannot have {count} registers"))
            }
            Stmt::Barrier { id, threads } => {
                let whole_warps = (32..=self.kernel.threads).contains(threads) && threads % 32 == 0;
                require(*id < 16 && whole_warps, || format!("there is no barrier {id} of {threads} threads"))
            }
            Stmt::MbarrierInit { barrier, arrivals } => {
                require((1..=MBARRIER_COUNT).contains(arrivals), || format!("cannot expect {arrivals} arrivals"))?;
                self.integers([barrier])
            }
            Stmt::MbarrierArrive { barrier, expect_bytes } => {
                require(*expect_bytes <= MBARRIER_COUNT, || format!("cannot expect {expect_bytes} bytes"))?;
                self.integers([barrier])
            }
            Stmt::MbarrierWait { barrier, parity } => self.integers([barrier, parity]),
            Stmt::TmaLoad { map, coordinates, to, barrier, .. } => {
                self.tile(*map, coordinates, false).and(self.integers([to, barrier]))
            }
            Stmt::TmaPrefetch { map, coordinates } => self.tile(*map, coordinates, false),
            Stmt::TmaStore { map, coordinates, from } => self.tile(*map, coordinates, true).and(self.integers([from])),
            Stmt::CopyAsync { to, from, valid } => {
                self.integers([to]).and(self.global(from)).and(self.expect(valid, &[Ty::Bool]))
            }
            Stmt::CopyAsyncArrive { barrier } => self.integers([barrier]),
            _ => Ok(()),
        }
    }

    fn integers<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>) -> Checked {
        exprs.into_iter().try_for_each(|expr| self.expect(expr, &[Ty::I32]))
    }

    fn registers(&self, registers: &Registers, expected: Ty) -> Checked {
        let ty = self.element(registers.array, &registers.index)?;
        require(ty == expected, || format!("expected {expected:?} registers, not {ty:?}"))
    }

    fn transfer(&self, registers: &Registers, bytes: u32) -> Checked {
        let ty = self.element(registers.array, &registers.index)?;
        let fits =
            matches!((ty, bytes), (Ty::Word, 1 | 2) | (Ty::Word | Ty::F32 | Ty::I32, 4 | 8 | 16) | (Ty::I64, 8 | 16));
        require(fits, || format!("cannot move {bytes} bytes as {ty:?}"))
    }

    fn buffer(&self, index: u32, writes: bool) -> Checked {
        let buffer = self.kernel.buffers.get(index as usize).ok_or_else(|| format!("there is no buffer {index}"))?;
        require(buffer.written || !writes, || format!("`{}` is not marked as written", buffer.name))
    }

    fn address(&self, address: &Address, writes: bool) -> Checked {
        match &address.space {
            Space::Global(index) => self.buffer(*index, writes).and(self.expect(&address.offset, &[Ty::I32, Ty::I64])),
            Space::Shared => self.integers([&address.offset]),
            Space::Peer(rank) => self.integers([rank, &address.offset]),
        }
    }

    fn global(&self, address: &Address) -> Checked {
        require(matches!(address.space, Space::Global(_)), || "the address must be global".into())?;
        self.address(address, false)
    }

    fn matrix(&self, matrix: &SharedMatrix) -> Checked {
        for bytes in [matrix.leading, matrix.stride] {
            require(bytes % 16 == 0 && bytes < 1 << 18, || format!("a descriptor cannot hold an offset of {bytes}"))?;
        }
        self.integers([&matrix.address])
    }

    fn tile(&self, index: u32, coordinates: &[Expr], writes: bool) -> Checked {
        let map = self.kernel.maps.get(index as usize).ok_or_else(|| format!("there is no tensor map {index}"))?;
        require(coordinates.len() == map.extents.len(), || format!("the map takes {} coordinates", map.extents.len()))?;
        self.buffer(map.buffer, writes).and(self.integers(coordinates))
    }
}
