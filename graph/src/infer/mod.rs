//! The shape and type of each operator's result, by PyTorch's rules.

mod indexed;

use crate::graph::{Graph, Operand};
use crate::limits;
use crate::op::{Binary, Equation, Op, Reduction, Running, Unary};
use crate::promotion::{accumulated, common_type, floating, promote};
use crate::window::Windowed;
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::error::{Result, fail};

type Inferred = Result<(Vec<u64>, DType)>;

/// The product of some extents with 0 counted as 1, or `u64::MAX` if that is less.
fn volume<'a>(extents: impl IntoIterator<Item = &'a u64>) -> u64 {
    extents.into_iter().fold(1, |product, &extent| product.saturating_mul(extent.max(1)))
}

pub(crate) fn check_shape(shape: &[u64]) -> Result<()> {
    if shape.len() > limits::RANK {
        fail!(Limit, "a tensor may have at most {} axes, and this needs {}", limits::RANK, shape.len());
    }
    if volume(shape) > limits::ELEMENTS {
        fail!(Limit, "shape {shape:?} is too large: the limit is 2^{} elements", limits::ELEMENTS.ilog2());
    }
    Ok(())
}

/// Checks the size of a reduction over `terms` for each element of `shape`.
pub(crate) fn check_steps(shape: &[u64], terms: &[u64]) -> Result<()> {
    if volume(terms) > limits::ELEMENTS || volume(shape.iter().chain(terms)) > limits::STEPS {
        let (each, all) = (limits::ELEMENTS.ilog2(), limits::STEPS.ilog2());
        fail!(Limit, "{terms:?} terms for each of {shape:?} elements: the limits are 2^{each} each and 2^{all} in all");
    }
    Ok(())
}

/// The shape that all of `shapes` broadcast to.
pub(crate) fn broadcast(shapes: &[&[u64]]) -> Result<Vec<u64>> {
    let mut result = vec![1; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in shapes {
        for (common, &extent) in result.iter_mut().rev().zip(shape.iter().rev()) {
            if *common == 1 {
                *common = extent;
            } else if extent != 1 && extent != *common {
                fail!(Shape, "shapes {shapes:?} do not broadcast: {common} meets {extent}");
            }
        }
    }
    Ok(result)
}

/// The operands of one node.
struct Call<'a> {
    name: &'static str,
    shapes: Vec<&'a [u64]>,
    dtypes: Vec<DType>,
}

pub(crate) fn check_arity(name: &str, given: usize) -> Result<()> {
    let (least, most) = match name {
        "iota" | "literal" => (0, 0),
        "matmul" | "recurrence" | "gather" | "take_along" | "searchsorted" => (2, 2),
        _ if name == "where" || name.starts_with("scatter") => (3, 3),
        "attention" => (3, 4),
        "linear" => (2, 3),
        _ if name.starts_with("conv") => (2, 3),
        "rms_norm" | "bincount" => (1, 2),
        "layer_norm" | "group_norm" | "instance_norm" => (1, 3),
        "batch_norm" => (1, 5),
        "einsum" => (1, limits::EINSUM_OPERANDS),
        "concat" => (1, limits::TENSORS),
        _ if Binary::from_name(name).is_some() => (2, 2),
        _ => (1, 1),
    };
    if !(least..=most).contains(&given) {
        let wanted = if least == most { least.to_string() } else { format!("{least} to {most}") };
        fail!(Syntax, "{name} takes {wanted} input{}, and has {given}", if most == 1 { "" } else { "s" });
    }
    Ok(())
}

pub(crate) fn infer(graph: &Graph, op: &Op, operands: &[Operand]) -> Inferred {
    check_arity(op.name(), operands.len())?;
    let call = Call {
        name: op.name(),
        shapes: operands.iter().map(|&operand| graph.shape(operand)).collect(),
        dtypes: operands.iter().map(|&operand| graph.dtype(operand)).collect(),
    };
    let shape = call.shapes.first().map_or(Vec::new(), |shape| shape.to_vec());
    call.check_bytes(op)?;
    match op {
        Op::Unary(unary) => Ok((shape, call.unary(*unary)?)),
        Op::Narrow(dtype) if !dtype.is_half() || call.dtypes[0] != DType::F32 => {
            fail!(Type, "only a cast from f32 to f16 or bf16 can have \"rounds\": false")
        }
        Op::Cast(dtype) | Op::Narrow(dtype) => Ok((shape, *dtype)),
        Op::Bitcast(dtype) => call.bitcast(*dtype),
        Op::Binary(binary) => {
            Ok((broadcast(&call.shapes)?, call.binary(*binary, graph.operand_type(*binary, operands)?)?))
        }
        Op::Where if !matches!(call.dtypes[0], DType::Bool | DType::U8) => {
            fail!(Type, "the condition must be bool, and is {}", call.dtypes[0])
        }
        Op::Where => Ok((broadcast(&call.shapes)?, common_type(graph, &operands[1..])?)),
        Op::Reduce { reduction, axes, keepdims } => call.reduce(*reduction, axes, *keepdims),
        Op::Scan { running, axis, .. } => {
            let (shape, dtype) = (broadcast(&call.shapes)?, common_type(graph, operands)?);
            Call { shapes: vec![&shape], dtypes: vec![dtype], ..call }.scan(*running, *axis)
        }
        Op::Matmul => call.matmul(),
        Op::WideMatmul => call.float(0).and_then(|_| Ok((call.matmul()?.0, DType::F32))),
        Op::Linear => call.linear(),
        Op::Einsum(equation) => call.einsum(equation),
        Op::Reshape(target) => {
            check_shape(target)?;
            let (has, needs) = (shape.iter().product::<u64>(), target.iter().product::<u64>());
            if has != needs {
                fail!(Shape, "cannot reshape {shape:?} ({has} elements) to {target:?} ({needs})");
            }
            Ok((target.clone(), call.dtypes[0]))
        }
        Op::Broadcast(target) if broadcast(&[&shape, target]).as_ref() != Ok(target) => {
            fail!(Shape, "cannot broadcast {shape:?} to {target:?}")
        }
        Op::Broadcast(target) => Ok((target.clone(), call.dtypes[0])),
        Op::Transpose(perm) if perm.len() != shape.len() || !(0..shape.len()).all(|axis| perm.contains(&axis)) => {
            fail!(Shape, "\"perm\" must list each axis of {shape:?} once")
        }
        Op::Transpose(perm) => Ok((perm.iter().map(|&axis| shape[axis]).collect(), call.dtypes[0])),
        &Op::Slice { axis, start, stop, step } => {
            if step == 0 || step > limits::ELEMENTS || start > stop || stop > call.extent(axis)? {
                fail!(Shape, "cannot slice {start}:{stop}:{step} from axis {axis} of {shape:?}");
            }
            Ok((with_extent(&shape, axis, (stop - start).div_ceil(step)), call.dtypes[0]))
        }
        Op::Concat { axis } => call.concat(*axis),
        Op::Pad { pads, .. } => call.pad(pads),
        Op::Extend { pads, border } => border.check(&shape, pads).and_then(|()| call.pad(pads)),
        Op::Iota { size, dtype } => Ok((vec![*size], *dtype)),
        Op::Literal(array) if volume(&array.shape) > limits::LITERAL_ELEMENTS => {
            fail!(Limit, "a literal may have at most {} elements; make this one an input", limits::LITERAL_ELEMENTS)
        }
        Op::Literal(array) if array.shape.iter().product::<u64>() * array.dtype.bytes() != array.bytes.len() as u64 => {
            fail!(Shape, "the literal's data does not fill its shape {:?}", array.shape)
        }
        Op::Literal(array) => Ok((array.shape.clone(), array.dtype)),
        Op::Gather { axis } => {
            call.indexed(*axis)?;
            Ok(([&shape[..*axis], call.shapes[1], &shape[axis + 1..]].concat(), call.dtypes[0]))
        }
        Op::TakeAlong { axis } => call.take_along(*axis),
        Op::Scatter { axis } | Op::Accumulate { axis, .. } => call.scatter(*axis),
        Op::Bincount { size } => call.bincount(*size),
        &Op::Sort { axis, count, gives_positions, .. } => {
            Ok((call.sorted(axis, count)?, if gives_positions { DType::I64 } else { call.dtypes[0] }))
        }
        Op::SearchSorted { .. } => common_type(graph, operands).and_then(|_| call.search_sorted()),
        Op::Softmax { axis } | Op::LogSoftmax { axis } => call.line(*axis).and_then(|_| Ok((shape, call.float(0)?))),
        Op::RmsNorm { .. } | Op::LayerNorm { .. } => call.norm(),
        Op::Attention { .. } => call.attention(),
        Op::Windowed(op) => call.windowed(op),
        Op::GroupNorm { groups, .. } => call.channel_norm(*groups),
        Op::BatchNorm { .. } if operands.len() == 4 => fail!(Syntax, "batch_norm needs a variance with its mean"),
        Op::BatchNorm { .. } => call.channel_norm(1),
    }
}

pub(crate) fn with_extent(shape: &[u64], axis: usize, extent: u64) -> Vec<u64> {
    [&shape[..axis], &[extent], &shape[axis + 1..]].concat()
}

/// The shape that is left after reducing `axes`.
pub(crate) fn reduced(shape: &[u64], axes: &[usize], keepdims: bool) -> Vec<u64> {
    let extent = |axis| if axes.contains(&axis) { keepdims.then_some(1) } else { Some(shape[axis]) };
    (0..shape.len()).filter_map(extent).collect()
}

impl Call<'_> {
    fn float(&self, operand: usize) -> Result<DType> {
        match self.dtypes[operand] {
            dtype if dtype.kind() == Kind::Real => Ok(dtype),
            dtype => fail!(Type, "{} needs a float type, and has {dtype}; cast it first", self.name),
        }
    }

    /// As in PyTorch, 8-bit floats are stored, moved and multiplied, and take part in no other arithmetic.
    fn check_bytes(&self, op: &Op) -> Result<()> {
        use Op::*;
        let is_allowed =
            matches!(op, Cast(_) | Bitcast(_) | Where | WideMatmul | Gather { .. } | TakeAlong { .. } | Scatter { .. });
        match self.dtypes.iter().find(|dtype| dtype.is_f8()) {
            Some(_) if *op == Matmul => fail!(Type, "a matmul of 8-bit floats needs \"dtype\": \"f32\""),
            Some(dtype) if !is_allowed && !op.is_layout() => {
                fail!(Type, "{} is not defined on {dtype}; cast it first", self.name)
            }
            _ => Ok(()),
        }
    }

    fn bitcast(&self, to: DType) -> Inferred {
        let (mut shape, from) = (self.shapes[0].to_vec(), self.dtypes[0]);
        if to == DType::Bool {
            fail!(Unsupported, "a bitcast to bool is not supported, since a byte may be neither 0 nor 1");
        }
        match shape.last_mut() {
            _ if from.bytes() == to.bytes() => {}
            Some(last) if (*last * from.bytes()).is_multiple_of(to.bytes()) => {
                *last = *last * from.bytes() / to.bytes()
            }
            _ => fail!(Shape, "the last axis of {from}{shape:?} holds no whole number of elements of {to}"),
        }
        Ok((shape, to))
    }

    fn not_bool(&self, dtype: DType) -> Result<DType> {
        if dtype == DType::Bool {
            fail!(Type, "{} is not defined on bool; cast it first", self.name);
        }
        Ok(dtype)
    }

    fn not_float(&self, dtype: DType) -> Result<DType> {
        if dtype.kind() == Kind::Real {
            fail!(Type, "{} is not defined on {dtype}; cast it first", self.name);
        }
        Ok(dtype)
    }

    fn extent(&self, axis: usize) -> Result<u64> {
        match self.shapes[0].get(axis) {
            Some(extent) => Ok(*extent),
            None => fail!(Shape, "shape {:?} has no axis {axis}", self.shapes[0]),
        }
    }

    /// As `extent`, but a tensor of rank 0 counts as a line of one element.
    fn line(&self, axis: usize) -> Result<u64> {
        if axis == 0 && self.shapes[0].is_empty() { Ok(1) } else { self.extent(axis) }
    }

    fn scan(&self, running: Running, axis: usize) -> Inferred {
        self.line(axis)?;
        let dtype = match running {
            Running::Sum | Running::Prod => accumulated(self.dtypes[0]),
            Running::Max | Running::Min => self.dtypes[0],
            Running::LogSumExp | Running::Recurrence => self.float(0)?,
        };
        Ok((self.shapes[0].to_vec(), dtype))
    }

    fn unary(&self, unary: Unary) -> Result<DType> {
        use Unary::*;
        match unary {
            Neg | Abs | Floor | Round | Relu => self.not_bool(self.dtypes[0]),
            Not => self.not_float(self.dtypes[0]),
            Silu | Softplus | Gelu | GeluTanh => self.float(0),
            Exp | Expm1 | Log | Log1p | Sqrt | Rsqrt | Tanh | Sigmoid | Erf | Sin | Cos => Ok(floating(self.dtypes[0])),
        }
    }

    fn binary(&self, binary: Binary, common: DType) -> Result<DType> {
        use Binary::*;
        match binary {
            Eq | Ne | Lt | Le | Gt | Ge => Ok(DType::Bool),
            Add | Mul | Div | Maximum | Minimum => Ok(common),
            Sub | Pow | FloorDiv | Mod => self.not_bool(common),
            And | Or => self.not_float(common),
            Shl | Shr => self.not_float(self.not_bool(common)?),
        }
    }

    fn reduce(&self, reduction: Reduction, axes: &[usize], keepdims: bool) -> Inferred {
        use Reduction::*;
        if reduction.is_arg() && axes.len() != 1 {
            fail!(Shape, "{} takes exactly one axis", self.name);
        }
        for (position, axis) in axes.iter().enumerate() {
            if self.line(*axis)? == 0 && matches!(reduction, Max | Min | ArgMax | ArgMin) {
                fail!(Shape, "{} is not defined over axis {axis} of {:?}, which is empty", self.name, self.shapes[0]);
            }
            if axes[..position].contains(axis) {
                fail!(Shape, "axis {axis} is listed twice");
            }
        }
        let dtype = match reduction {
            _ if axes.is_empty() => self.dtypes[0],
            Sum | Prod => accumulated(self.dtypes[0]),
            Mean => self.float(0)?,
            Max | Min => self.dtypes[0],
            LogSumExp => floating(self.dtypes[0]),
            ArgMax | ArgMin => DType::I64,
        };
        Ok((reduced(self.shapes[0], axes, keepdims), dtype))
    }

    /// The type of a product of the first `factors` operands. Any other operand is a bias.
    fn product_type(&self, factors: usize) -> Result<DType> {
        let dtype = self.not_bool(self.dtypes[0])?;
        let result = if dtype.kind() == Kind::Int { DType::I32 } else { dtype };
        let fits = |(at, other): &(usize, &DType)| **other == dtype || (*at >= factors && **other == result);
        if let Some((_, other)) = self.dtypes.iter().enumerate().find(|operand| !fits(operand)) {
            fail!(Type, "the operands of {} must have one type, and have {dtype} and {other}; cast one", self.name);
        }
        Ok(result)
    }

    fn matmul(&self) -> Inferred {
        let (a, b) = (self.shapes[0], self.shapes[1]);
        let Some((&depth, front)) = a.split_last().filter(|_| !b.is_empty()) else {
            fail!(Shape, "matmul needs at least one axis in each of {a:?} and {b:?}");
        };
        let (left_batch, rows) = front.split_at(front.len().saturating_sub(1));
        let (right_batch, matrix) = b.split_at(b.len().saturating_sub(2));
        if depth != matrix[0] {
            fail!(Shape, "cannot multiply {a:?} by {b:?}: the inner extents {depth} and {} differ", matrix[0]);
        }
        let shape = [&broadcast(&[left_batch, right_batch])?, rows, &matrix[1..]].concat();
        check_steps(&shape, &[depth])?;
        Ok((shape, self.product_type(2)?))
    }

    fn linear(&self) -> Inferred {
        let (x, w) = (self.shapes[0], self.shapes[1]);
        if x.is_empty() || w.len() > 2 || x.last() != w.last() {
            fail!(Shape, "linear needs x[.., in] and w[out, in], and has {x:?} and {w:?}");
        }
        let shape = [&x[..x.len() - 1], &w[..w.len() - 1]].concat();
        if let Some(bias) = self.shapes.get(2).filter(|bias| broadcast(&[&shape, bias]).as_ref() != Ok(&shape)) {
            fail!(Shape, "a bias of {bias:?} does not fit the result {shape:?}");
        }
        check_steps(&shape, &x[x.len() - 1..])?;
        Ok((shape, self.product_type(2)?))
    }

    fn einsum(&self, equation: &Equation) -> Inferred {
        let mut result = (Vec::new(), self.product_type(self.shapes.len())?);
        for step in equation.steps(&self.shapes)? {
            check_shape(&step.shape)?;
            check_steps(&step.shape, &step.over)?;
            result.0 = step.shape;
            if step.next.is_none() {
                result.1 = if step.summed.is_empty() { self.dtypes[0] } else { accumulated(self.dtypes[0]) };
            }
        }
        Ok(result)
    }

    fn concat(&self, axis: usize) -> Inferred {
        self.extent(axis)?;
        let first = self.shapes[0];
        let fits = |shape: &[u64]| shape.len() == first.len() && with_extent(shape, axis, first[axis]) == first;
        if let Some(other) = self.shapes.iter().find(|shape| !fits(shape)) {
            fail!(Shape, "cannot join {first:?} and {other:?} along axis {axis}: the other axes must agree");
        }
        let dtype = self.dtypes.iter().try_fold(DType::Bool, |common, &dtype| promote(common, dtype))?;
        Ok((with_extent(first, axis, self.shapes.iter().map(|shape| shape[axis]).sum()), dtype))
    }

    fn pad(&self, pads: &[[i64; 2]]) -> Inferred {
        let shape = self.shapes[0];
        if pads.len() != shape.len() {
            fail!(Shape, "\"pads\" needs a [before, after] for each axis of {shape:?}, and has {}", pads.len());
        }
        let padded = shape.iter().zip(pads).map(|(&extent, &[before, after])| {
            if (extent as i64).saturating_add(before.min(0)).saturating_add(after.min(0)) < 0 {
                fail!(Shape, "cannot crop [{before}, {after}] from an extent of {extent}");
            }
            Ok(extent.saturating_add_signed(before).saturating_add_signed(after))
        });
        Ok((padded.collect::<Result<_>>()?, self.dtypes[0]))
    }

    fn norm(&self) -> Inferred {
        let x = self.shapes[0];
        let Some(&width) = x.last() else { fail!(Shape, "{} needs at least one axis", self.name) };
        for operand in 1..self.shapes.len() {
            self.float(operand)?;
            if self.shapes[operand] != [width] && !self.shapes[operand].is_empty() {
                fail!(Shape, "for {x:?} the gain and bias must have shape [{width}], not {:?}", self.shapes[operand]);
            }
        }
        Ok((x.to_vec(), self.float(0)?))
    }

    fn attention(&self) -> Inferred {
        let (q, k, v) = (self.shapes[0], self.shapes[1], self.shapes[2]);
        let misshapen = || {
            fail!(
                Shape,
                "attention needs q[.., H, S, D], k[.., Hk, T, D], v[.., Hk, T, E], and has {q:?}, {k:?}, {v:?}"
            )
        };
        let ([qb @ .., heads, rows, depth], [kb @ .., key_heads, keys, kd], [vb @ .., value_heads, values, width]) =
            (q, k, v)
        else {
            return misshapen();
        };
        if depth != kd || keys != values || key_heads != value_heads {
            return misshapen();
        }
        if !heads.is_multiple_of(*key_heads) {
            fail!(Shape, "the {key_heads} key heads do not divide the {heads} query heads");
        }
        let front = [&broadcast(&[qb, kb, vb])?[..], &[*heads, *rows]].concat();
        let scores = [&front[..], &[*keys]].concat();
        check_steps(&scores, &[*depth.max(width)])?;
        check_shape(&scores)?;
        if let Some(mask) = self.shapes.get(3) {
            if broadcast(&[&scores, mask]).as_ref() != Ok(&scores) {
                fail!(Shape, "a mask of {mask:?} does not fit the scores {scores:?}");
            }
            if self.dtypes[3].kind() == Kind::Int {
                fail!(Type, "the mask must be bool or of a float type, and is {}", self.dtypes[3]);
            }
        }
        let factors = Call { name: self.name, shapes: Vec::new(), dtypes: self.dtypes[..3].to_vec() };
        self.float(0)?;
        Ok(([&front[..], &[*width]].concat(), factors.product_type(3)?))
    }

    fn windowed(&self, op: &Windowed) -> Inferred {
        let shape = op.shape(&self.shapes)?;
        let dtype = match op {
            _ if op.is_product() => self.product_type(2)?,
            _ if op.selects() => self.not_bool(self.dtypes[0])?,
            _ => self.float(0)?,
        };
        Ok((shape, dtype))
    }

    fn channel_norm(&self, groups: u64) -> Inferred {
        let x = self.shapes[0];
        let Some(&channels) = x.get(1) else {
            fail!(Shape, "{} needs an input of [N, C, ..], and has {x:?}", self.name)
        };
        if groups == 0 || !channels.is_multiple_of(groups) {
            fail!(Shape, "{groups} group(s) do not divide {channels} channels");
        }
        for (operand, shape) in self.shapes.iter().enumerate().skip(1) {
            self.float(operand)?;
            if **shape != [channels] && !shape.is_empty() {
                fail!(Shape, "for {x:?} the other inputs of {} must have shape [{channels}], not {shape:?}", self.name);
            }
        }
        Ok((x.to_vec(), self.float(0)?))
    }
}
