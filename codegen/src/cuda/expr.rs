//! Expressions, with no more parentheses than a reader needs.

use super::{Builtin, Printer};
use superopt_ir::dtype::{DType, Kind};
use superopt_ir::scalar::Func;
use superopt_ir::thread::{Approx, Expr, Field, Ty};

/// How tightly an operator binds, loosest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Binding {
    Conditional,
    Logical,
    Comparison,
    Bitwise,
    Sum,
    Product,
    Prefix,
    Atom,
}

/// An expression's text and its outermost operator.
pub(super) struct Code {
    pub text: String,
    binding: Binding,
    operator: &'static str,
}

impl Code {
    fn atom(text: impl Into<String>) -> Self {
        Code { text: text.into(), binding: Binding::Atom, operator: "" }
    }

    fn literal(text: String) -> Self {
        Code { binding: if text.starts_with('-') { Binding::Prefix } else { Binding::Atom }, text, operator: "" }
    }

    /// The text, in parentheses unless it binds at least this tightly.
    pub fn within(self, binding: Binding) -> String {
        if self.binding >= binding { self.text } else { format!("({})", self.text) }
    }

    fn prefixed(self, operator: &'static str) -> Self {
        let least = if operator == "-" { Binding::Atom } else { Binding::Prefix };
        Code { text: format!("{operator}{}", self.within(least)), binding: Binding::Prefix, operator }
    }

    /// Operators whose C precedence surprises get parentheses around their operands.
    fn infix(self, operator: &'static str, right: Code) -> Self {
        let (binding, tighter) = match operator {
            "*" | "/" | "%" => (Binding::Product, Binding::Prefix),
            "+" | "-" => (Binding::Sum, Binding::Product),
            "&" | "|" | "^" | ">>" => (Binding::Bitwise, Binding::Prefix),
            "&&" | "||" => (Binding::Logical, Binding::Comparison),
            _ => (Binding::Comparison, Binding::Sum),
        };
        let chains = binding >= Binding::Sum || (self.operator == operator && binding != Binding::Comparison);
        let left = self.within(if chains { binding } else { tighter });
        Code { text: format!("{left} {operator} {}", right.within(tighter)), binding, operator }
    }

    fn call(function: &str, arguments: impl IntoIterator<Item = Code>) -> Self {
        let arguments: Vec<String> = arguments.into_iter().map(|argument| argument.text).collect();
        Code::atom(format!("{function}({})", arguments.join(", ")))
    }
}

pub(super) fn type_name(ty: Ty) -> &'static str {
    match ty {
        Ty::Bool => "bool",
        Ty::I32 => "int",
        Ty::I64 => "u64",
        Ty::F32 => "float",
        Ty::Word => "unsigned",
    }
}

fn has_approx(expr: &Expr) -> bool {
    match expr {
        Expr::Approx(..) => true,
        Expr::Apply(_, operands) => operands.iter().any(has_approx),
        _ => false,
    }
}

impl Printer<'_> {
    pub(super) fn text_of(&mut self, expr: &Expr) -> String {
        self.expr(expr).text
    }

    pub(super) fn expr(&mut self, expr: &Expr) -> Code {
        match expr {
            Expr::Bool(value) => Code::atom(value.to_string()),
            Expr::I32(i32::MIN) => Code::atom("(-2147483647 - 1)"),
            Expr::I32(value) => Code::literal(value.to_string()),
            Expr::I64(value) => Code::literal(format!("{value}ull")),
            Expr::F32(bits) => self.float(*bits),
            Expr::Word(bits) => Code::atom(format!("{bits:#x}u")),
            Expr::Thread => Code::atom(self.builtin(Builtin::Thread)),
            Expr::Block => Code::atom(self.builtin(Builtin::Block)),
            Expr::Warp => Code::atom(self.builtin(Builtin::Warp)),
            Expr::Dim(dim) => Code::atom(format!("DIM{dim}_")),
            Expr::Var(var) => Code::atom(self.names.get(*var)),
            Expr::Element(array, index) => {
                let index = self.text_of(index);
                Code::atom(format!("{}[{index}]", self.names.get(*array)))
            }
            Expr::Noted(value, _) => self.expr(value),
            Expr::Apply(func, operands) => self.apply(*func, operands),
            Expr::Approx(Approx::Exp2, operand) => self.helper("approx_exp2", [&**operand]),
            Expr::Approx(Approx::Recip, operand) => self.helper("approx_recip", [&**operand]),
            Expr::Approx(Approx::Rsqrt, operand) => self.helper("approx_rsqrt", [&**operand]),
            Expr::Approx(Approx::Log2, operand) => self.helper("approx_log2", [&**operand]),
            Expr::Field { field, word, part } => self.fields("field_as_float", *field, [&**word, part]),
            Expr::FusedPairs(dtype, words) => self.helper(&format!("fused_{dtype}"), words),
            Expr::Pack(dtype, values)
                if dtype.is_half()
                    && let [Expr::Field { field, word: low, part: at }, Expr::Field { field: other, word, part }] =
                        &values[..]
                    && field == other =>
            {
                self.fields(&format!("fields_as_{dtype}"), *field, [&**low, at, word, part])
            }
            Expr::Quotient(value, divisor) => self.divide(value, *divisor, "/", "div"),
            Expr::Remainder(value, divisor) => self.divide(value, *divisor, "%", "rem"),
            Expr::Xor(a, b) => self.infix(a, if self.kernel.type_of(a) == Ty::Bool { "!=" } else { "^" }, b),
            Expr::Resize(ty, value) if *ty == self.kernel.type_of(value) => self.expr(value),
            Expr::Resize(ty, value) => self.expr(value).prefixed(if *ty == Ty::I32 { "(int)" } else { "(u64)" }),
            Expr::Unpack { dtype: DType::I32, word, .. } => self.expr(word).prefixed("(int)").prefixed("(u64)"),
            Expr::Unpack { dtype, ty, word, part } => {
                let name = format!("{dtype}_{}", if *ty == Ty::F32 { "as_float" } else { "at" });
                self.helper(&name, [&**word, part])
            }
            Expr::Pack(DType::I32, values) => self.expr(&values[0]).prefixed("(unsigned)"),
            Expr::Pack(dtype, values) if dtype.is_half() => self.helper(&format!("pack_{dtype}"), values),
            Expr::Pack(dtype, values) if dtype.is_f8() => {
                Code::call(&self.helpers.fixed("pack_bytes"), values.iter().map(|value| self.bits(*dtype, value)))
            }
            Expr::Pack(_, values) => self.helper("pack_bytes", values),
        }
    }

    fn float(&mut self, bits: u32) -> Code {
        match f32::from_bits(bits) {
            f32::INFINITY => self.helper("infinity", []),
            f32::NEG_INFINITY => self.helper("infinity", []).prefixed("-"),
            value if value.is_normal() || value == 0.0 => Code::literal(format!("{value:?}f")),
            _ => Code::atom(format!("__uint_as_float({bits:#x}u)")),
        }
    }

    fn helper<'e>(&mut self, name: &str, operands: impl IntoIterator<Item = &'e Expr>) -> Code {
        let function = self.helpers.fixed(name);
        Code::call(&function, operands.into_iter().map(|operand| self.expr(operand)))
    }

    fn fields<const N: usize>(&mut self, name: &str, Field { shift, bits, zero }: Field, operands: [&Expr; N]) -> Code {
        let function = format!("{}<{shift}, {bits}, {zero}>", self.helpers.fixed(name));
        Code::call(&function, operands.map(|operand| self.expr(operand)))
    }

    fn infix(&mut self, a: &Expr, operator: &'static str, b: &Expr) -> Code {
        self.expr(a).infix(operator, self.expr(b))
    }

    fn divide(&mut self, value: &Expr, divisor: i64, operator: &'static str, helper: &str) -> Code {
        match self.kernel.type_of(value) {
            // CUDA 13.0 gets some addresses wrong when it sees such divisions in them and reduces their strength.
            Ty::I32 if self.in_global_address && divisor.count_ones() > 1 => {
                self.helper(&format!("opaque_{helper}"), [value, &Expr::I32(divisor as i32)])
            }
            Ty::I32 => self.helper(helper, [value, &Expr::I32(divisor as i32)]),
            _ => self.expr(value).infix(operator, Code::atom(divisor.to_string())),
        }
    }

    /// The value with its sign, which an `I64` is held without.
    fn signed(&mut self, expr: &Expr) -> Code {
        match expr {
            Expr::Noted(value, _) => self.signed(value),
            Expr::I64(value) if *value != i64::MIN => Code::literal(format!("{value}ll")),
            _ if self.kernel.type_of(expr) == Ty::I64 => self.expr(expr).prefixed("(i64)"),
            _ => self.expr(expr),
        }
    }

    pub(super) fn compare(&mut self, a: &Expr, operator: &'static str, b: &Expr) -> Code {
        self.signed(a).infix(operator, self.signed(b))
    }

    fn apply(&mut self, func: Func, operands: &[Expr]) -> Code {
        let (a, b) = (&operands[0], &operands[operands.len() - 1]);
        match (func, self.kernel.type_of(b)) {
            // With `?:` the compiler would branch for each element, and no two elements could overlap.
            (Func::Select, Ty::F32) if operands[1..].iter().any(has_approx) => self.helper("choose", operands),
            (Func::Select, _) => {
                let condition = self.expr(a).within(Binding::Logical);
                let then = self.expr(&operands[1]).within(Binding::Logical);
                let text = format!("{condition} ? {then} : {}", self.text_of(b));
                Code { text, binding: Binding::Conditional, operator: "?" }
            }
            (Func::Fit(_), _) => self.expr(a),
            (Func::Cast(dtype), from) => self.cast(a, from, dtype),
            (Func::Bits(dtype), _) => self.bits(dtype, a).prefixed("(u64)"),
            (Func::FromBits(dtype), _) => {
                let word = self.expr(a).prefixed("(unsigned)");
                match dtype {
                    DType::F32 => Code::call("__uint_as_float", [word]),
                    _ => Code::call(&self.helpers.fixed(&format!("{dtype}_as_float")), [word, Code::atom("0")]),
                }
            }
            (Func::Eq, _) => self.infix(a, "==", b),
            (Func::Lt, _) => self.compare(a, "<", b),
            (Func::Le, _) => self.compare(a, "<=", b),
            (Func::Not, Ty::Bool) => self.expr(a).prefixed("!"),
            (Func::And | Func::Mul | Func::Min, Ty::Bool) => self.infix(a, "&&", b),
            (Func::Or | Func::Max, Ty::Bool) => self.infix(a, "||", b),
            (Func::Add | Func::Sub, Ty::Bool) => self.infix(a, "!=", b),
            (Func::Neg, _) => self.expr(a).prefixed("-"),
            (Func::Add, _) => self.infix(a, "+", b),
            (Func::Mul, _) => self.infix(a, "*", b),
            (_, Ty::F32) => self.real_function(func, operands),
            (_, ty) => self.integer_function(func, ty, operands),
        }
    }

    fn real_function(&mut self, func: Func, operands: &[Expr]) -> Code {
        let function = match func {
            Func::Recip => return self.infix(&Expr::float(1.0), "/", &operands[0]),
            Func::Div => return self.infix(&operands[0], "/", &operands[1]),
            Func::Max | Func::Min => self.helpers.fixed(&func.to_string()),
            Func::FloorDiv | Func::Mod => self.helpers.fixed(&format!("real_{func}")),
            Func::Sub => "__fsub_rn".to_owned(),
            Func::Abs => "fabsf".to_owned(),
            _ => format!("{func}f"),
        };
        Code::call(&function, operands.iter().map(|operand| self.expr(operand)))
    }

    fn integer_function(&mut self, func: Func, ty: Ty, operands: &[Expr]) -> Code {
        let (a, b) = (&operands[0], &operands[operands.len() - 1]);
        match (func, b) {
            (Func::Not, _) => self.expr(a).prefixed("~"),
            (Func::Sub, _) => self.infix(a, "-", b),
            (Func::And, _) => self.infix(a, "&", b),
            (Func::Or, _) => self.infix(a, "|", b),
            (Func::Abs, _) if ty == Ty::I32 => Code::call("abs", [self.expr(a)]),
            (Func::Abs, _) => self.helper("abs", operands),
            (Func::Max | Func::Min, _) => {
                let extreme = Code::call(&func.to_string(), [self.signed(a), self.signed(b)]);
                if ty == Ty::I64 { extreme.prefixed("(u64)") } else { extreme }
            }
            // Shifting a negative number left is undefined in C++.
            (Func::Shl, Expr::I32(count @ 0..31)) => self.infix(a, "*", &Expr::I32(1 << count)),
            (Func::Shr, Expr::I32(0..32)) => self.infix(a, ">>", b),
            _ => {
                let wide = Code::call(&self.helpers.fixed(&func.to_string()), [self.signed(a), self.signed(b)]);
                if ty == Ty::I32 { wide.prefixed("(int)") } else { wide }
            }
        }
    }

    /// A real as an element of a float type, in the low end of an `unsigned`.
    fn bits(&mut self, dtype: DType, value: &Expr) -> Code {
        match dtype {
            DType::F32 => Code::call("__float_as_uint", [self.expr(value)]),
            _ if dtype.is_f8() => self.helper(&format!("{dtype}_bits"), [value]),
            _ => self.helper(&format!("pack_{dtype}"), [value]),
        }
    }

    fn cast(&mut self, value: &Expr, from: Ty, dtype: DType) -> Code {
        match dtype.kind() {
            Kind::Bool if from == Ty::Bool => self.expr(value),
            Kind::Bool => self.expr(value).infix("!=", Code::atom("0")),
            Kind::Real => {
                let real = if from == Ty::F32 { self.expr(value) } else { self.signed(value).prefixed("(float)") };
                if dtype == DType::F32 {
                    real
                } else {
                    Code::call(&self.helpers.fixed(&format!("round_{dtype}")), [real])
                }
            }
            Kind::Int => {
                let whole = if from == Ty::F32 { self.helper("truncate", [value]) } else { self.expr(value) };
                match dtype {
                    DType::I32 => whole.prefixed("(int)").prefixed("(u64)"),
                    DType::I8 => whole.prefixed("(signed char)").prefixed("(u64)"),
                    DType::U8 => whole.prefixed("(unsigned char)").prefixed("(u64)"),
                    _ if matches!(from, Ty::F32 | Ty::I64) => whole,
                    _ => whole.prefixed("(u64)"),
                }
            }
        }
    }
}
