//! The operators of random formulas. Every value is a matrix of `SIDE` by `SIDE`.

pub const SIDE: u64 = 4;

/// A definition and a hazard are formulas of a graph's own operators, each followed by its `:attribute=value`s.
/// `$0` is the first operand, and `full` broadcasts to a matrix.
#[derive(Clone, Copy)]
pub struct Operator {
    pub name: &'static str,
    /// The kind of the result and then of each operand: `R`eal, `B`ool or `I`nteger.
    pub kinds: &'static str,
    /// How often it is drawn.
    pub weight: usize,
    /// Empty for the graph's operator or input of the same name.
    pub definition: &'static str,
    pub hazard: Hazard,
}

/// Where evaluation in f64 says nothing about the reals.
#[derive(Clone, Copy)]
pub enum Hazard {
    None,
    /// The result is undefined or inexact where this holds.
    Where(&'static str),
    /// The result jumps where these two are equal, and does not pass their NaN on.
    Jump(&'static str, &'static str),
}

const fn plain(weight: usize, kinds: &'static str, name: &'static str) -> Operator {
    defined(weight, kinds, name, "")
}

const fn defined(weight: usize, kinds: &'static str, name: &'static str, definition: &'static str) -> Operator {
    Operator { name, kinds, weight, definition, hazard: Hazard::None }
}

impl Operator {
    const fn with(self, hazard: Hazard) -> Operator {
        Operator { hazard, ..self }
    }

    pub fn named(name: &str) -> &'static Operator {
        OPERATORS.iter().find(|operator| operator.name == name).unwrap_or_else(|| panic!("no operator is {name:?}"))
    }
}

const POLE: Hazard = Hazard::Where("(not (gt (abs $0) 0))");
const SATURATES: Hazard = Hazard::Where("(and (gt (abs $0) 8) (lt (abs $0) inf))");
const COMPARES: Hazard = Hazard::Jump("$0", "$1");
const ROUNDS: Hazard = Hazard::Jump("$0", "(round $0)");

pub const OPERATORS: &[Operator] = &[
    plain(10, "R", "x"),
    plain(4, "R", "y"),
    defined(3, "R", "row", "(full g)"),
    defined(2, "R", "0", "(full (cast:dtype=f32 0))"),
    defined(2, "R", "1", "(full (cast:dtype=f32 1))"),
    defined(1, "R", "-1", "(full (cast:dtype=f32 -1))"),
    defined(1, "R", "2", "(full (cast:dtype=f32 2))"),
    defined(1, "R", "0.5", "(full (cast:dtype=f32 0.5))"),
    defined(2, "R", "-inf", "(full (cast:dtype=f32 -inf))"),
    defined(1, "R", "inf", "(full (cast:dtype=f32 inf))"),
    defined(0, "R", "nan", "(full (cast:dtype=f32 nan))"),
    plain(4, "B", "m"),
    plain(1, "B", "n"),
    defined(1, "B", "causal", "(full (le (iota:size=4) (reshape:shape=[4,1] (iota:size=4))))"),
    defined(1, "B", "early", "(full (lt (iota:size=4) 2))"),
    plain(4, "I", "k"),
    defined(1, "I", "column", "(full (iota:size=4))"),
    defined(1, "I", "two", "(full (cast:dtype=i32 2))"),
    defined(1, "I", "large", "(full (cast:dtype=i32 65536))"),
    plain(4, "RR", "neg"),
    plain(3, "RR", "abs"),
    plain(4, "RR", "relu"),
    plain(4, "RR", "sqrt"),
    plain(1, "RR", "sin"),
    plain(1, "RR", "cos"),
    plain(8, "RR", "exp").with(SATURATES),
    plain(1, "RR", "tanh").with(SATURATES),
    plain(1, "RR", "sigmoid").with(SATURATES),
    plain(1, "RR", "softplus").with(SATURATES),
    plain(4, "RR", "log").with(POLE),
    plain(1, "RR", "rsqrt").with(POLE),
    plain(1, "RR", "floor").with(ROUNDS),
    defined(2, "RR", "square", "(mul $0 $0)"),
    defined(1, "RR", "power", "(pow $0 1.5)").with(Hazard::Where("(lt $0 0)")),
    defined(2, "RR", "recip", "(div 1 $0)").with(POLE),
    plain(6, "RRR", "add"),
    plain(4, "RRR", "sub"),
    plain(6, "RRR", "mul"),
    plain(3, "RRR", "div").with(Hazard::Where("(eq $1 0)")),
    plain(4, "RRR", "maximum"),
    plain(3, "RRR", "minimum"),
    plain(1, "RRR", "matmul"),
    plain(6, "RBRR", "where"),
    defined(6, "RBR", "mask", "(where $0 $1 -inf)"),
    defined(2, "RBR", "keep", "(where $0 $1 0.0)"),
    defined(2, "RB", "indicator", "(cast:dtype=f32 $0)"),
    defined(1, "RI", "real", "(cast:dtype=f32 $0)"),
    defined(2, "RR", "sum", "(full (sum:axes=-1:keepdims=true $0))"),
    defined(3, "RR", "max", "(full (max:axes=-1:keepdims=true $0))"),
    defined(1, "RR", "min", "(full (min:axes=-1:keepdims=true $0))"),
    defined(1, "RR", "prod", "(full (prod:axes=-1:keepdims=true $0))"),
    defined(1, "RR", "logsumexp", "(full (logsumexp:axes=-1:keepdims=true $0))").with(SATURATES),
    defined(1, "RR", "sum-of-none", "(full (sum:axes=-1:keepdims=true (slice:axis=-1:stop=0 $0)))"),
    plain(2, "RR", "softmax").with(SATURATES),
    plain(1, "RR", "cumsum"),
    plain(1, "RR", "cummax"),
    plain(1, "RRR", "recurrence"),
    plain(1, "RR", "transpose"),
    defined(1, "RR", "roll", "(concat:axis=-1 (slice:axis=-1:start=1 $0) (slice:axis=-1:stop=1 $0))"),
    defined(1, "RR", "first", "(full (slice:axis=-1:stop=1 $0))"),
    defined(1, "RRI", "take", "(take_along $0 $1)"),
    plain(3, "BRR", "lt").with(COMPARES),
    plain(2, "BRR", "le").with(COMPARES),
    plain(2, "BRR", "eq").with(COMPARES),
    defined(3, "BR", "positive", "(gt $0 0)").with(Hazard::Jump("$0", "0")),
    plain(2, "BB", "not"),
    plain(1, "BBB", "and"),
    plain(1, "BBB", "or"),
    defined(1, "BB", "any", "(full (max:axes=-1:keepdims=true $0))"),
    defined(1, "BII", "below", "(lt $0 $1)"),
    defined(2, "III", "plus", "(add $0 $1)"),
    defined(2, "III", "times", "(mul $0 $1)"),
    defined(1, "III", "quotient", "(floor_div $0 $1)"),
    defined(1, "III", "remainder", "(mod $0 $1)"),
    defined(1, "III", "larger", "(maximum $0 $1)"),
    defined(1, "II", "narrow", "(cast:dtype=i32 (cast:dtype=i8 $0))"),
    defined(1, "IB", "count", "(cast:dtype=i32 (full (sum:axes=-1:keepdims=true $0)))"),
    defined(1, "IR", "truncate", "(cast:dtype=i32 $0)").with(ROUNDS),
    defined(1, "IR", "argmax", "(cast:dtype=i32 (full (argmax:keepdims=true $0)))")
        .with(Hazard::Jump("$0", "(max:axes=-1:keepdims=true $0)")),
];
