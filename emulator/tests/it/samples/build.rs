//! A short way to write thread programs by hand.

use std::ops::{Add, BitAnd, BitXor, Div, Mul, Rem};
use std::sync::Arc;
use superopt_ir::dtype::DType;
use superopt_ir::launch::{Buffer, Launch, Plan};
use superopt_ir::program::Tensor;
use superopt_ir::scalar::Func;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Address, Expr, Kernel, Parameter, Registers, Space, Stmt, Ty, Var, VarId};

/// An expression with operators. It is leaked, to be `Copy`.
#[derive(Clone, Copy)]
pub struct E(&'static Expr);

pub const THREAD: E = E(&Expr::Thread);
pub const BLOCK: E = E(&Expr::Block);
pub const WARP: E = E(&Expr::Warp);

impl From<Expr> for E {
    fn from(expr: Expr) -> E {
        E(Box::leak(Box::new(expr)))
    }
}

impl From<i32> for E {
    fn from(value: i32) -> E {
        Expr::I32(value).into()
    }
}

impl From<f32> for E {
    fn from(value: f32) -> E {
        Expr::float(value).into()
    }
}

impl From<VarId> for E {
    fn from(var: VarId) -> E {
        Expr::Var(var).into()
    }
}

pub fn expr(value: impl Into<E>) -> Expr {
    value.into().0.clone()
}

pub fn apply(func: Func, a: impl Into<E>, b: impl Into<E>) -> E {
    Expr::Apply(func, vec![expr(a), expr(b)]).into()
}

macro_rules! operator {
    ($trait:ident, $method:ident, $right:ty, $build:expr) => {
        impl $trait<$right> for E {
            type Output = E;
            fn $method(self, right: $right) -> E {
                $build(self, right).into()
            }
        }
    };
}
operator!(Add, add, E, |a, b| apply(Func::Add, a, b));
operator!(Add, add, i32, |a, b| apply(Func::Add, a, b));
operator!(Mul, mul, i32, |a, b| apply(Func::Mul, a, b));
operator!(BitAnd, bitand, E, |a, b| apply(Func::And, a, b));
operator!(BitXor, bitxor, E, |a, b| Expr::Xor(expr(a).into(), expr(b).into()));
operator!(Div, div, i32, |a, b| Expr::Quotient(expr(a).into(), i64::from(b)));
operator!(Rem, rem, i32, |a, b| Expr::Remainder(expr(a).into(), i64::from(b)));

impl E {
    pub fn below(self, limit: impl Into<E>) -> E {
        apply(Func::Lt, self, limit)
    }

    pub fn is(self, other: i32) -> E {
        apply(Func::Eq, self, other)
    }
}

pub fn at(array: VarId, index: impl Into<E>) -> Registers {
    Registers { array, index: expr(index) }
}

pub fn element(array: VarId, index: impl Into<E>) -> Expr {
    Expr::Element(array, expr(index).into())
}

pub fn global(buffer: u32, offset: impl Into<E>) -> Address {
    Address { space: Space::Global(buffer), offset: expr(offset) }
}

pub fn shared(offset: impl Into<E>) -> Address {
    Address { space: Space::Shared, offset: expr(offset) }
}

pub fn tensor(name: &str, shape: &[i32], dtype: DType) -> Tensor {
    Tensor {
        name: name.into(),
        shape: shape.iter().map(|extent| *extent as u64).collect(),
        dtype,
        constant: false,
        frozen: false,
        stays: false,
    }
}

/// One kernel, whose buffers are the inputs and then the one output.
pub struct Builder {
    pub kernel: Kernel,
    inputs: Vec<Tensor>,
    output: Tensor,
}

impl Builder {
    pub fn new(inputs: Vec<Tensor>, output: Tensor, blocks: i32, threads: u32, shared_bytes: i32) -> Self {
        let parameter = |t: &Tensor, written| Parameter { name: t.name.clone(), written, constant: t.constant };
        let kernel = Kernel {
            description: "A sample.".into(),
            buffers: inputs.iter().map(|input| parameter(input, false)).chain([parameter(&output, true)]).collect(),
            maps: Vec::new(),
            blocks: blocks as u32,
            threads,
            cluster: 1,
            shared_bytes: shared_bytes as u32,
            resident_blocks: 1,
            dependent: false,
            vars: Vec::new(),
            body: Vec::new(),
        };
        Builder { kernel, inputs, output }
    }

    pub fn finish(self, arch: Arch) -> Plan {
        let buffers = (0..self.inputs.len() as u32).map(Buffer::Input).chain([Buffer::Output(0)]).collect();
        let launches = vec![Launch { kernel: Arc::new(self.kernel), buffers }];
        Plan {
            arch,
            inputs: self.inputs,
            outputs: vec![self.output],
            workspace_bytes: 0,
            launches,
            calling: Default::default(),
        }
    }

    pub fn push(&mut self, stmt: Stmt) {
        self.kernel.body.push(stmt);
    }

    pub fn var(&mut self, name: &str, ty: Ty, len: Option<u32>) -> VarId {
        self.kernel.vars.push(Var { name: name.into(), ty, len });
        VarId(self.kernel.vars.len() as u32 - 1)
    }

    pub fn bind(&mut self, name: &str, value: impl Into<E>) -> VarId {
        let value = expr(value);
        let var = self.var(name, self.kernel.type_of(&value), None);
        self.push(Stmt::Let(var, value));
        var
    }

    pub fn array(&mut self, name: &str, ty: Ty, len: i32, value: Option<Expr>) -> VarId {
        let array = self.var(name, ty, Some(len as u32));
        self.push(Stmt::Declare(array, value));
        array
    }

    pub fn load(&mut self, ty: Ty, from: Address, bytes: u32) -> E {
        let array = self.array("loaded", ty, 1, None);
        self.push(Stmt::Load { into: at(array, 0), from, bytes });
        element(array, 0).into()
    }

    pub fn store(&mut self, to: Address, value: impl Into<E>) {
        let value = expr(value);
        let ty = self.kernel.type_of(&value);
        let array = self.array("stored", ty, 1, Some(value));
        self.push(Stmt::Store { to, from: at(array, 0), bytes: if ty == Ty::I64 { 8 } else { 4 } });
    }

    fn nested(&mut self, build: impl FnOnce(&mut Self)) -> Vec<Stmt> {
        let outer = std::mem::take(&mut self.kernel.body);
        build(self);
        std::mem::replace(&mut self.kernel.body, outer)
    }

    pub fn repeat(&mut self, name: &str, from: impl Into<E>, to: i32, step: i32, build: impl FnOnce(&mut Self, E)) {
        let var = self.var(name, Ty::I32, None);
        let body = self.nested(|builder| build(builder, var.into()));
        self.push(Stmt::For { var, from: expr(from), to: expr(to), step: step as u32, unroll: false, body });
    }

    pub fn unrolled(&mut self, count: i32, build: impl FnOnce(&mut Self, E)) {
        let var = self.var("i", Ty::I32, None);
        let body = self.nested(|builder| build(builder, var.into()));
        self.push(Stmt::For { var, from: expr(0), to: expr(count), step: 1, unroll: true, body });
    }

    pub fn branch(&mut self, condition: E, then: impl FnOnce(&mut Self), otherwise: impl FnOnce(&mut Self)) {
        let (then, otherwise) = (self.nested(then), self.nested(otherwise));
        self.push(Stmt::If { condition: expr(condition), then, otherwise });
    }

    pub fn when(&mut self, condition: E, then: impl FnOnce(&mut Self)) {
        self.branch(condition, then, |_| {});
    }

    pub fn barrier(&mut self) {
        self.push(Stmt::Barrier { id: 0, threads: self.kernel.threads });
    }

    pub fn wait(&mut self, barrier: E, parity: E) {
        self.push(Stmt::MbarrierWait { barrier: expr(barrier), parity: expr(parity) });
    }

    pub fn arrive(&mut self, barrier: E, expect_bytes: i32) {
        self.push(Stmt::MbarrierArrive { barrier: expr(barrier), expect_bytes: expect_bytes as u32 });
    }
}
