//! Writes a graph as a file, with one line for each input and node.

use crate::graph::{Graph, Input, Node, Operand, Order, Sample, ValueId};
use crate::op::{Op, Unary};
use crate::window::{Side, Windowed};
use std::fmt::Debug;
use superopt_ir::array::Array;
use superopt_ir::scalar::Scalar;
use superopt_ir::size::{Dim, Size};

type Members = Vec<(&'static str, String)>;

fn text(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Whole numbers, truth values and lists of them, which Rust prints as JSON does.
fn plain(value: impl Debug) -> String {
    format!("{value:?}")
}

fn number(value: Scalar) -> String {
    if value.to_f64().is_finite() { value.to_string() } else { text(&value.to_string().to_lowercase()) }
}

fn real(value: f64) -> String {
    number(Scalar::real(value))
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", items.into_iter().collect::<Vec<_>>().join(", "))
}

fn lines(items: impl IntoIterator<Item = String>) -> String {
    let items: Vec<String> = items.into_iter().collect();
    if items.is_empty() { "[]".into() } else { format!("[\n    {}\n  ]", items.join(",\n    ")) }
}

fn joined(members: &Members, separator: &str) -> String {
    members.iter().map(|(key, value)| format!("\"{key}\": {value}")).collect::<Vec<_>>().join(separator)
}

fn object(members: &Members) -> String {
    format!("{{{}}}", joined(members, ", "))
}

fn nested(array: &Array, shape: &[u64], row: u64) -> String {
    match shape {
        [] => number(array.get(row as usize)),
        [extent, inner @ ..] => list((0..*extent).map(|position| nested(array, inner, row * extent + position))),
    }
}

/// What the first release did not have is left out where it is the default.
fn window_attributes(op: &Windowed) -> Members {
    let moves = |sides: &[Side]| {
        let each = |part: fn(&Side) -> u64| plain(Vec::from_iter(sides.iter().map(part)));
        let dilation =
            (op.is_product() || sides.iter().any(|side| side.dilation != 1)).then(|| each(|side| side.dilation));
        let always = [("stride", each(|side| side.stride)), ("padding", each(|side| side.padding))];
        Members::from_iter(always.into_iter().chain(dilation.map(|own| ("dilation", own))))
    };
    let flag = |key, value: bool, default: bool| Members::from_iter((value != default).then(|| (key, plain(value))));
    match op {
        Windowed::Conv { sides, groups } => [moves(sides), vec![("groups", plain(groups))]].concat(),
        Windowed::ConvTranspose { sides, groups, output_padding } => {
            [moves(sides), vec![("groups", plain(groups)), ("output_padding", plain(output_padding))]].concat()
        }
        Windowed::Pool { kernel, sides, ceil_mode, count_include_pad, .. } => {
            let flags = [flag("ceil_mode", *ceil_mode, false), flag("count_include_pad", *count_include_pad, true)];
            [vec![("kernel", plain(kernel))], moves(sides), flags.concat()].concat()
        }
        Windowed::AdaptivePool { size, .. } => vec![("size", plain(size))],
        Windowed::Resize { interpolation, size, align_corners } => {
            let always = vec![("size", plain(size)), ("mode", text(interpolation.name()))];
            [always, flag("align_corners", *align_corners, false)].concat()
        }
    }
}

fn attributes(op: &Op) -> Members {
    match op {
        Op::Unary(Unary::GeluTanh) => vec![("approximate", text("tanh"))],
        Op::Unary(_) | Op::Binary(_) | Op::Where | Op::Matmul | Op::Linear => vec![],
        Op::WideMatmul => vec![("dtype", text("f32"))],
        Op::Cast(dtype) | Op::Bitcast(dtype) => vec![("dtype", text(dtype.name()))],
        Op::Narrow(dtype) => vec![("dtype", text(dtype.name())), ("rounds", plain(false))],
        Op::Bincount { size } => vec![("size", plain(size))],
        Op::Sort { axis, descending, count: None, .. } => {
            vec![("axis", plain(axis)), ("descending", plain(descending))]
        }
        Op::Sort { axis, descending, count: Some(count), .. } => {
            vec![("k", plain(count)), ("axis", plain(axis)), ("largest", plain(descending))]
        }
        Op::SearchSorted { right } => vec![("right", plain(right))],
        Op::Reduce { reduction, axes, keepdims } => {
            let over = if reduction.is_arg() { ("axis", plain(axes[0])) } else { ("axes", plain(axes)) };
            [over].into_iter().chain(keepdims.then(|| ("keepdims", plain(true)))).collect()
        }
        Op::Scan { axis, reverse, .. } => {
            [("axis", plain(axis))].into_iter().chain(reverse.then(|| ("reverse", plain(true)))).collect()
        }
        Op::Concat { axis }
        | Op::Gather { axis }
        | Op::TakeAlong { axis }
        | Op::Scatter { axis }
        | Op::Accumulate { axis, .. }
        | Op::Softmax { axis }
        | Op::LogSoftmax { axis } => vec![("axis", plain(axis))],
        Op::Einsum(equation) => {
            let operands: Vec<String> = equation.operands.iter().map(String::from_iter).collect();
            vec![("equation", text(&format!("{}->{}", operands.join(","), String::from_iter(&equation.result))))]
        }
        Op::Reshape(shape) | Op::Broadcast(shape) => vec![("shape", plain(shape))],
        Op::Transpose(perm) => vec![("perm", plain(perm))],
        Op::Slice { axis, start, stop, step } => {
            vec![("axis", plain(axis)), ("start", plain(start)), ("stop", plain(stop)), ("step", plain(step))]
        }
        Op::Pad { pads, value } => vec![("pads", plain(pads)), ("value", number(*value))],
        Op::Iota { size, dtype } => vec![("size", plain(size)), ("dtype", text(dtype.name()))],
        Op::Literal(array) => vec![("dtype", text(array.dtype.name())), ("value", nested(array, &array.shape, 0))],
        Op::RmsNorm { eps } | Op::LayerNorm { eps } | Op::BatchNorm { eps } => vec![("eps", real(*eps))],
        Op::Attention { scale, causal } => vec![("scale", real(*scale)), ("causal", plain(causal))],
        Op::Extend { pads, border } => vec![("pads", plain(pads)), ("mode", text(border.name()))],
        Op::Windowed(op) => window_attributes(op),
        Op::GroupNorm { groups, eps } => vec![("groups", plain(groups)), ("eps", real(*eps))],
    }
}

impl Graph {
    /// The graph as a version 1 file.
    pub fn to_json(&self) -> String {
        let mut members = vec![("version", plain(1)), ("name", text(&self.name))];
        if !self.description.is_empty() {
            members.push(("description", text(&self.description)));
        }
        if !self.dims().is_empty() {
            let dim = |Dim { name, min, max, tune }: &Dim| {
                object(&vec![("name", text(name)), ("min", plain(min)), ("max", plain(max)), ("tune", plain(tune))])
            };
            members.push(("dims", lines(self.dims().iter().map(dim))));
        }
        members.push(("inputs", lines(self.inputs().iter().map(|input| self.input_json(input)))));
        members.push(("nodes", lines(self.nodes().iter().map(|node| self.node_json(node)))));
        members.push(("outputs", list(self.output_values().map(|output| text(&output.name)))));
        if !self.in_place().is_empty() {
            let pairs = self.in_place().iter().map(|pair| {
                let [output, input] = [self.outputs()[pair.output], self.inputs()[pair.input].value];
                format!("{}: {}", text(&self.value(output).name), text(&self.value(input).name))
            });
            members.push(("in_place", format!("{{{}}}", pairs.collect::<Vec<_>>().join(", "))));
        }
        format!("{{\n  {}\n}}\n", joined(&members, ",\n  "))
    }

    fn size_json(&self, size: &Size) -> String {
        size.as_constant().map_or_else(|| text(&self.symbolic.show(size)), plain)
    }

    /// A value's shape, with a formula for each run-time size.
    pub fn shape_json(&self, value: ValueId) -> String {
        list(self.sizes(value).iter().map(|size| self.size_json(size)))
    }

    fn input_json(&self, input: &Input) -> String {
        let value = self.value(input.value);
        let mut members = vec![
            ("name", text(&value.name)),
            ("shape", self.shape_json(input.value)),
            ("dtype", text(value.dtype.name())),
        ];
        if input.constant {
            members.push(("constant", plain(true)));
        }
        if input.frozen {
            members.push(("frozen", plain(true)));
        }
        if input.sample != Sample::standard(value.dtype) {
            let sample = match input.sample {
                Sample::Normal { mean, std } => vec![("mean", real(mean)), ("std", real(std))],
                Sample::Integers { low, high, order } => {
                    let order = (order != Order::Random).then(|| ("order", text(&plain(order).to_lowercase())));
                    [("low", plain(low)), ("high", plain(high))].into_iter().chain(order).collect()
                }
            };
            members.push(("sample", object(&sample)));
        }
        object(&members)
    }

    fn node_json(&self, node: &Node) -> String {
        let operand = |operand: &Operand| match *operand {
            Operand::Value(value) => text(&self.value(value).name),
            // In quotes it would be the tensor called "inf" or "nan".
            Operand::Number(value) if self.find(&value.to_string().to_lowercase()).is_some() => {
                value.to_string().replace("inf", "Infinity")
            }
            Operand::Number(value) => number(value),
        };
        let mut members = vec![("name", text(&self.value(node.value).name)), ("op", text(node.op.name()))];
        if !node.operands.is_empty() {
            members.push(("inputs", list(node.operands.iter().map(operand))));
        }
        let ends = self.symbolic.slices.get(&node.value);
        members.extend(attributes(&node.op).into_iter().map(|(key, fixed)| match (key, ends) {
            ("shape", _) => (key, self.shape_json(node.value)),
            ("size", _) if matches!(node.op, Op::Iota { .. }) => (key, self.size_json(&self.sizes(node.value)[0])),
            ("start", Some([end, _])) | ("stop", Some([_, end])) => (key, self.size_json(end)),
            _ => (key, fixed),
        }));
        object(&members)
    }
}
