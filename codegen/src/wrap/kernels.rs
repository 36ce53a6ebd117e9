//! Kernels that only move bytes, in units of up to 16. Jobs that do not touch each other's results share a launch.

use std::sync::Arc;
use superopt_ir::dtype::DType;
use superopt_ir::launch::{Buffer, Launch};
use superopt_ir::program::Tensor;
use superopt_ir::scalar::Func::{self, *};
use superopt_ir::size::Size;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Address, Expr, Kernel, Parameter, Registers, Space, Stmt, Ty, Var, VarId};

const WARP: u64 = 32;
const THREADS: u64 = 256;
const MOST_BLOCKS: u64 = 1 << 14;
/// This keeps a kernel's arguments within their limit.
const MOST_JOBS: usize = 64;
/// The units of one row that a warp of a scatter moves.
const SHARE: u64 = 4 * WARP;

type Body = Box<dyn FnOnce(&mut Builder, Expr) -> Vec<Stmt>>;

pub(super) struct Job {
    reads: Vec<(String, Buffer)>,
    writes: (String, Buffer),
    /// `body` runs once for each number below this.
    count: u64,
    body: Body,
}

#[derive(Default)]
pub(super) struct Builder {
    pub buffers: Vec<Buffer>,
    pub vars: Vec<Var>,
}

pub(super) fn int(value: u64) -> Expr {
    Expr::I64(value as i64)
}

pub(super) fn apply(func: Func, a: Expr, b: Expr) -> Expr {
    match (func, a, b) {
        (Add, Expr::I64(0), kept) | (Mul, Expr::I64(1), kept) | (And, Expr::Bool(true), kept) => kept,
        (Add, kept, Expr::I64(0) | Expr::I32(0)) | (Mul, kept @ Expr::I64(0), _) | (Mul, kept, Expr::I64(1)) => kept,
        (_, a, b) => Expr::Apply(func, vec![a, b]),
    }
}

pub(super) fn only_if(condition: Expr, then: Vec<Stmt>) -> Stmt {
    Stmt::If { condition, then, otherwise: Vec::new() }
}

pub(super) fn is_inside(place: &Expr, extent: u64) -> Expr {
    apply(And, apply(Le, int(0), place.clone()), apply(Lt, place.clone(), int(extent)))
}

pub(super) fn value_of(size: &Size) -> Expr {
    let term = |(first, dims): (i64, Vec<usize>)| {
        dims.into_iter().fold(Expr::I64(first), |product, dim| apply(Mul, product, Expr::Dim(dim as u32)))
    };
    size.terms().map(term).fold(int(0), |sum, term| apply(Add, sum, term))
}

/// The digits of `number` in a row-major box that is not empty.
fn digits(number: &Expr, extents: &[u64]) -> Vec<Expr> {
    let digit = |axis: usize| match (extents[axis + 1..].iter().product::<u64>(), extents[axis]) {
        (_, 1) => int(0),
        (1, extent) => Expr::Remainder(number.clone().into(), extent as i64),
        (stride, extent) => Expr::Remainder(Expr::Quotient(number.clone().into(), stride as i64).into(), extent as i64),
    };
    (0..extents.len()).map(digit).collect()
}

fn offset(digits: impl IntoIterator<Item = (Expr, Expr)>) -> Expr {
    digits.into_iter().fold(int(0), |offset, (digit, extent)| apply(Add, apply(Mul, offset, extent), digit))
}

/// The bytes of a unit, and the units in what follows the first `axes` axes of a tensor.
fn units(tensor: &Tensor, axes: usize) -> (u64, u64) {
    let bytes = tensor.shape[axes..].iter().product::<u64>() * tensor.dtype.bytes();
    let unit = 1 << bytes.trailing_zeros().min(4);
    (unit, bytes / unit)
}

fn first(array: VarId) -> Registers {
    Registers { array, index: Expr::I32(0) }
}

impl Builder {
    fn var(&mut self, name: &str, ty: Ty, len: Option<u32>) -> VarId {
        self.vars.push(Var { name: name.into(), ty, len });
        VarId(self.vars.len() as u32 - 1)
    }

    fn address(&self, buffer: Buffer, position: Expr, unit: u64) -> Address {
        let parameter = self.buffers.iter().position(|&known| known == buffer).expect("a job lists its buffers");
        Address { space: Space::Global(parameter as u32), offset: apply(Mul, position, int(unit)) }
    }

    /// The declaration of a zeroed unit, its load and its store.
    fn transfer(&mut self, unit: u64, from: (Buffer, Expr), to: (Buffer, Expr)) -> [Stmt; 3] {
        let (array, bytes) = (self.var("unit", Ty::Word, Some(unit.div_ceil(4) as u32)), unit as u32);
        [
            Stmt::Declare(array, Some(Expr::Word(0))),
            Stmt::Load { into: first(array), from: self.address(from.0, from.1, unit), bytes },
            Stmt::Store { to: self.address(to.0, to.1, unit), from: first(array), bytes },
        ]
    }

    /// Adds a declaration and a load of an element of an integer tensor, and gives it as an `I64`.
    pub fn integer(&mut self, body: &mut Vec<Stmt>, (buffer, dtype): (Buffer, DType), position: Expr) -> Expr {
        let array = self.var("index", if dtype == DType::I64 { Ty::I64 } else { Ty::Word }, Some(1));
        let from = self.address(buffer, position, dtype.bytes());
        body.extend([Stmt::Declare(array, None), Stmt::Load { into: first(array), from, bytes: dtype.bytes() as u32 }]);
        let (word, part) = (Box::new(Expr::Element(array, Expr::I32(0).into())), Expr::I32(0).into());
        if dtype == DType::I64 { *word } else { Expr::Unpack { dtype, ty: Ty::I64, word, part } }
    }
}

impl Job {
    fn moving(tensor: &Tensor, from: Buffer, to: Buffer, count: u64, body: Body) -> Job {
        Job { reads: vec![(format!("{} from", tensor.name), from)], writes: (tensor.name.clone(), to), count, body }
    }

    pub fn copy(tensor: &Tensor, from: Buffer, to: Buffer) -> Job {
        let (unit, count) = units(tensor, 0);
        Job::moving(
            tensor,
            from,
            to,
            count,
            Box::new(move |b, at| b.transfer(unit, (from, at.clone()), (to, at)).into()),
        )
    }

    /// Fills `padded` from a dense tensor of this shape, and with zeros.
    pub fn pad(padded: &Tensor, shape: &[Size], from: Buffer, to: Buffer) -> Job {
        let (unit, count, locate) = Job::in_padding(padded, shape);
        let body = move |b: &mut Builder, at: Expr| {
            let (inside, dense) = locate(&at);
            let [declare, load, store] = b.transfer(unit, (from, dense), (to, at));
            vec![declare, only_if(inside, vec![load]), store]
        };
        Job::moving(padded, from, to, count, Box::new(body))
    }

    pub fn unpad(padded: &Tensor, shape: &[Size], from: Buffer, to: Buffer) -> Job {
        let (unit, count, locate) = Job::in_padding(padded, shape);
        let body = move |b: &mut Builder, at: Expr| {
            let (inside, dense) = locate(&at);
            vec![only_if(inside, b.transfer(unit, (from, at), (to, dense)).into())]
        };
        Job::moving(padded, from, to, count, Box::new(body))
    }

    /// The unit, the units of `padded`, and for each whether it lies inside `shape` and where.
    fn in_padding(padded: &Tensor, shape: &[Size]) -> (u64, u64, impl Fn(&Expr) -> (Expr, Expr) + use<>) {
        let outer = shape.iter().rposition(Size::varies).map_or(0, |last| last + 1);
        let (unit, inner) = units(padded, outer);
        let (capacities, sizes) =
            ([&padded.shape[..outer], &[inner]].concat(), [&shape[..outer], &[inner.into()]].concat());
        let count = capacities.iter().product();
        let locate = move |at: &Expr| {
            let digits = || digits(at, &capacities).into_iter().zip(&sizes);
            let tests =
                digits().filter(|(_, size)| size.varies()).map(|(digit, size)| apply(Lt, digit, value_of(size)));
            let inside = tests.fold(Expr::Bool(true), |all, test| apply(And, all, test));
            (inside, offset(digits().map(|(digit, size)| (digit, value_of(size)))))
        };
        (unit, count, locate)
    }

    /// Writes each of `rows` where its index says, unless that is out of range or a later index says so too.
    pub fn scatter((target, to): (&Tensor, Buffer), axis: usize, [index, rows]: [(&Tensor, Buffer); 2]) -> Job {
        let ((unit, inner), outer) = (units(target, axis + 1), target.shape[..axis].iter().product::<u64>());
        let (extent, count, per_row) = (target.shape[axis], rows.0.shape[axis], outer * inner);
        let (indices, from) = ((index.1, index.0.dtype), rows.1);
        let warps = [count, per_row.div_ceil(SHARE), WARP];
        let body = move |b: &mut Builder, at: Expr| {
            let [row, share, lane] = <[Expr; 3]>::try_from(digits(&at, &warps)).expect("one digit for each extent");
            let mut body = Vec::new();
            let place = b.integer(&mut body, indices, row.clone());
            let mut wanted = is_inside(&place, extent);
            if count > 1 {
                let [last, later, other] = ["last", "later", "other"].map(|name| b.var(name, Ty::I64, None));
                let mut scan = Vec::new();
                let is_same = apply(Eq, b.integer(&mut scan, indices, Expr::Var(later)), place.clone());
                scan.push(only_if(is_same, vec![Stmt::Assign(last, Expr::Var(later))]));
                body.push(Stmt::Let(last, row.clone()));
                body.push(repeat(later, apply(Add, row.clone(), lane.clone()), int(count), WARP, scan));
                for bit in 0..WARP.ilog2() {
                    let exchange = Stmt::ShuffleXor { into: other, value: Expr::Var(last), mask: 1 << bit };
                    body.extend([exchange, Stmt::Assign(last, apply(Max, Expr::Var(last), Expr::Var(other)))]);
                }
                wanted = apply(And, wanted, apply(Eq, Expr::Var(last), row.clone()));
            }
            let (part, start) = (b.var("part", Ty::I64, None), apply(Mul, share, int(SHARE)));
            let within = digits(&Expr::Var(part), &[outer, inner]);
            let at_row = |row, rows| {
                offset([(within[0].clone(), int(outer)), (row, int(rows)), (within[1].clone(), int(inner))])
            };
            let transfer = b.transfer(unit, (from, at_row(row, count)), (to, at_row(place, extent)));
            let end = apply(Min, apply(Add, start.clone(), int(SHARE)), int(per_row));
            body.push(only_if(wanted, vec![repeat(part, apply(Add, start, lane), end, WARP, transfer.into())]));
            body
        };
        Job {
            reads: [index, rows].map(|(tensor, buffer)| (tensor.name.clone(), buffer)).into(),
            writes: (target.name.clone(), to),
            count: warps.iter().product::<u64>() * extent.min(1),
            body: Box::new(body),
        }
    }
}

fn repeat(var: VarId, from: Expr, to: Expr, step: u64, body: Vec<Stmt>) -> Stmt {
    Stmt::For { var, from, to, step: step as u32, unroll: false, body }
}

/// As few launches as do the jobs in order.
pub(super) fn launches(description: &str, jobs: Vec<Job>, arch: Arch) -> Vec<Launch> {
    let mut batches: Vec<Vec<Job>> = Vec::new();
    for job in jobs.into_iter().filter(|job| job.count > 0) {
        let is_free = |earlier: &Job| job.reads.iter().all(|read| read.1 != earlier.writes.1);
        match batches.last_mut().filter(|batch| batch.len() < MOST_JOBS && batch.iter().all(is_free)) {
            Some(batch) => batch.push(job),
            None => batches.push(vec![job]),
        }
    }
    batches.into_iter().map(|batch| launch(description, batch, arch)).collect()
}

/// Each job has its own blocks.
fn launch(description: &str, jobs: Vec<Job>, arch: Arch) -> Launch {
    let (mut builder, mut parameters, mut blocks) = (Builder::default(), Vec::new(), 0);
    let dependent = arch == Arch::Sm90a;
    let mut body = if dependent { vec![Stmt::LaunchDependents, Stmt::WaitForPrevious] } else { Vec::new() };
    let [block, thread] = [Expr::Block, Expr::Thread].map(|number| Expr::Resize(Ty::I64, number.into()));
    for job in jobs {
        for ((name, buffer), written) in job.reads.into_iter().map(|read| (read, false)).chain([(job.writes, true)]) {
            if !builder.buffers.contains(&buffer) {
                builder.buffers.push(buffer);
                parameters.push(Parameter { name, written, constant: false });
            }
        }
        let (own, at) = (job.count.div_ceil(THREADS).min(MOST_BLOCKS), builder.var("at", Ty::I64, None));
        let start = offset([(apply(Sub, block.clone(), int(blocks)), int(own)), (thread.clone(), int(THREADS))]);
        let work = repeat(at, start, int(job.count), own * THREADS, (job.body)(&mut builder, Expr::Var(at)));
        let is_own = apply(And, apply(Le, int(blocks), block.clone()), apply(Lt, block.clone(), int(blocks + own)));
        body.push(only_if(is_own, vec![work]));
        blocks += own;
    }
    let kernel = Kernel {
        description: description.into(),
        buffers: parameters,
        maps: Vec::new(),
        blocks: blocks as u32,
        threads: THREADS as u32,
        cluster: 1,
        shared_bytes: 0,
        resident_blocks: 1,
        dependent,
        vars: builder.vars,
        body,
    };
    Launch { kernel: Arc::new(kernel), buffers: builder.buffers }
}
