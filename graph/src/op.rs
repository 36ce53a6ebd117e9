//! The operators of a graph. Attributes are resolved: no negative axes, no defaults, no `-1` in a shape.

use crate::window::{Border, Windowed};
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::scalar::{Monoid, Scalar};

/// Declares an enum together with each variant's name in a graph file.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $text:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),* }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|variant| variant.name() == name)
            }
        }
    };
}
pub(crate) use named;

named! {
    /// A function of one element. `GeluTanh` is `gelu` with `"approximate": "tanh"`.
    Unary {
        Neg = "neg", Abs = "abs", Exp = "exp", Log = "log", Sqrt = "sqrt", Rsqrt = "rsqrt", Tanh = "tanh",
        Sigmoid = "sigmoid", Erf = "erf", Sin = "sin", Cos = "cos", Floor = "floor", Round = "round", Relu = "relu",
        Silu = "silu", Softplus = "softplus", Not = "not", Gelu = "gelu", GeluTanh = "gelu", Log1p = "log1p",
        Expm1 = "expm1",
    }
}

named! {
    /// A function of two elements, after broadcasting and type promotion.
    Binary {
        Add = "add", Sub = "sub", Mul = "mul", Div = "div", Pow = "pow", FloorDiv = "floor_div", Mod = "mod",
        Maximum = "maximum", Minimum = "minimum", Eq = "eq", Ne = "ne", Lt = "lt", Le = "le", Gt = "gt", Ge = "ge",
        And = "and", Or = "or", Shl = "shl", Shr = "shr",
    }
}

named! {
    /// A function of all the elements along some axes; `ArgMax` and `ArgMin` take exactly one.
    Reduction {
        Sum = "sum", Mean = "mean", Max = "max", Min = "min", Prod = "prod", LogSumExp = "logsumexp",
        ArgMax = "argmax", ArgMin = "argmin",
    }
}

named! {
    /// A function of the elements along an axis up to each. `Recurrence` is h = a * h + b.
    Running {
        Sum = "cumsum", Prod = "cumprod", Max = "cummax", Min = "cummin", LogSumExp = "logcumsumexp",
        Recurrence = "recurrence",
    }
}

/// In the order of `Monoid`.
pub const ACCUMULATIONS: [(&str, Monoid); 4] = [
    ("scatter_add", Monoid::Sum),
    ("scatter_mul", Monoid::Prod),
    ("scatter_max", Monoid::Max),
    ("scatter_min", Monoid::Min),
];

/// An einsum equation with one letter for each axis and an explicit result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Equation {
    pub operands: Vec<Vec<char>>,
    pub result: Vec<char>,
}

/// What a node computes; `docs/graph-format.md` defines each. As in PyTorch, a tensor of rank 0 may be
/// reduced, scanned or normalised along axis 0.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Unary(Unary),
    Cast(DType),
    /// A cast from f32 to 16 bits that may stay wide, as the result of any arithmetic may.
    Narrow(DType),
    /// The same bytes as elements of another type.
    Bitcast(DType),
    Binary(Binary),
    Where,
    Reduce {
        reduction: Reduction,
        axes: Vec<usize>,
        keepdims: bool,
    },
    Scan {
        running: Running,
        axis: usize,
        reverse: bool,
    },
    Matmul,
    /// A `Matmul` of floats whose sums stay in f32.
    WideMatmul,
    Linear,
    Einsum(Equation),
    Reshape(Vec<u64>),
    Broadcast(Vec<u64>),
    Transpose(Vec<usize>),
    Slice {
        axis: usize,
        start: u64,
        stop: u64,
        step: u64,
    },
    Concat {
        axis: usize,
    },
    /// A negative amount crops.
    Pad {
        pads: Vec<[i64; 2]>,
        value: Scalar,
    },
    /// A `pad` whose border is made of the tensor's own elements.
    Extend {
        pads: Vec<[i64; 2]>,
        border: Border,
    },
    Iota {
        size: u64,
        dtype: DType,
    },
    Literal(Array),
    Gather {
        axis: usize,
    },
    TakeAlong {
        axis: usize,
    },
    Scatter {
        axis: usize,
    },
    /// A `Scatter` that combines the rows with each other and with what is there.
    Accumulate {
        axis: usize,
        monoid: Monoid,
    },
    Bincount {
        size: u64,
    },
    /// The elements in order, or their positions; with a `count`, only the first so many. Equal ones keep their order.
    Sort {
        axis: usize,
        descending: bool,
        count: Option<u64>,
        gives_positions: bool,
    },
    SearchSorted {
        right: bool,
    },
    Softmax {
        axis: usize,
    },
    LogSoftmax {
        axis: usize,
    },
    RmsNorm {
        eps: f64,
    },
    LayerNorm {
        eps: f64,
    },
    Attention {
        scale: f64,
        causal: bool,
    },
    Windowed(Windowed),
    /// Normalises each of so many groups of channels in each image.
    GroupNorm {
        groups: u64,
        eps: f64,
    },
    /// Normalises each channel, by the mean and variance that are given or else by the batch's.
    BatchNorm {
        eps: f64,
    },
}

impl Binary {
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le | Self::Gt | Self::Ge)
    }
}

impl Reduction {
    /// Whether the result is a position.
    pub fn is_arg(self) -> bool {
        matches!(self, Self::ArgMax | Self::ArgMin)
    }
}

impl Op {
    /// Whether it only rearranges the elements of its operands, or pads them.
    pub fn is_layout(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Reshape(_) | Broadcast(_) | Transpose(_) | Slice { .. } | Concat { .. } | Pad { .. } | Extend { .. }
        )
    }

    /// The `op` of a graph file.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Unary(unary) => unary.name(),
            Self::Cast(_) | Self::Narrow(_) => "cast",
            Self::Bitcast(_) => "bitcast",
            Self::Binary(binary) => binary.name(),
            Self::Where => "where",
            Self::Reduce { reduction, .. } => reduction.name(),
            Self::Scan { running, .. } => running.name(),
            Self::Matmul | Self::WideMatmul => "matmul",
            Self::Linear => "linear",
            Self::Einsum(_) => "einsum",
            Self::Reshape(_) => "reshape",
            Self::Broadcast(_) => "broadcast",
            Self::Transpose(_) => "transpose",
            Self::Slice { .. } => "slice",
            Self::Concat { .. } => "concat",
            Self::Pad { .. } | Self::Extend { .. } => "pad",
            Self::Iota { .. } => "iota",
            Self::Literal(_) => "literal",
            Self::Gather { .. } => "gather",
            Self::TakeAlong { .. } => "take_along",
            Self::Scatter { .. } => "scatter",
            Self::Accumulate { monoid, .. } => ACCUMULATIONS[*monoid as usize].0,
            Self::Bincount { .. } => "bincount",
            Self::Sort { count: None, gives_positions, .. } => ["sort", "argsort"][usize::from(*gives_positions)],
            Self::Sort { gives_positions, .. } => ["topk", "argtopk"][usize::from(*gives_positions)],
            Self::SearchSorted { .. } => "searchsorted",
            Self::Softmax { .. } => "softmax",
            Self::LogSoftmax { .. } => "log_softmax",
            Self::RmsNorm { .. } => "rms_norm",
            Self::LayerNorm { .. } => "layer_norm",
            Self::Attention { .. } => "attention",
            Self::Windowed(op) => op.name(),
            Self::GroupNorm { .. } => "group_norm",
            Self::BatchNorm { .. } => "batch_norm",
        }
    }
}
