//! The device functions that kernels call, in the namespace `op`. Only those that are used are printed.
//!
//! Fixed ones are the paragraphs of `helpers.cuh`; those that come in many widths are written here.

use super::expr::type_name;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use superopt_ir::dtype::DType;
use superopt_ir::thread::Ty;

const PRELUDE: &str = "\
// Generated code may leave a value unused or unset, or fold constants to an infinity.
#pragma nv_diag_suppress 39, 177, 222, 549, 550

// 64-bit integers are held unsigned, so that they wrap.
using u64 = unsigned long long;
using i64 = long long;

extern __shared__ __align__(1024) char shared_memory[];

namespace op {

struct alignas(64) TensorMap {
  u64 opaque[16];
};
";

/// Operands on one line of a long `asm` statement.
const OPERANDS_PER_LINE: usize = 8;

/// Where a load or store goes.
#[derive(Clone, Copy)]
pub(super) enum Memory {
    Global,
    /// Global memory that nothing writes while the kernel runs.
    ReadOnly,
    Shared,
    Peer,
}

impl Memory {
    /// The end of a helper's name, the PTX state space, and the address's type and constraint.
    fn spelling(self) -> (&'static str, &'static str, &'static str, char) {
        match self {
            Self::Global => ("", "global", "const char*", 'l'),
            Self::ReadOnly => ("_readonly", "global.nc", "const char*", 'l'),
            Self::Shared => ("_shared", "shared", "int", 'r'),
            Self::Peer => ("_peer", "shared::cluster", "int", 'r'),
        }
    }
}

#[derive(Default)]
pub(super) struct Helpers {
    fixed: BTreeSet<String>,
    /// Definitions by name and the type that they are overloaded on.
    generated: BTreeMap<(String, &'static str), String>,
}

fn list(range: Range<u32>, item: impl Fn(u32) -> String, line_break: &str) -> String {
    let items: Vec<String> = range.map(item).collect();
    items.chunks(OPERANDS_PER_LINE).map(|line| line.join(", ")).collect::<Vec<_>>().join(line_break)
}

/// `{%first, ...}`, within a string literal.
fn vector(first: u32, count: u32) -> String {
    format!("{{{}}}", list(first..first + count, |i| format!("%{i}"), ", \"\n      \""))
}

/// `"constraint"(array[0]), ...`
fn operands(constraint: &str, array: &str, count: u32) -> String {
    list(0..count, |i| format!("\"{constraint}\"({array}[{i}])"), ",\n        ")
}

/// A function of one `asm` statement.
fn wrapper(name: &str, parameters: &str, instruction: &str, outputs: &str, inputs: &str) -> String {
    let outputs = if outputs.is_empty() { ":".to_owned() } else { format!(": {outputs}\n      ") };
    format!(
        "void {name}({parameters}) {{\n  asm volatile(\"{instruction}\"\n      {outputs}: {inputs} : \"memory\");\n}}"
    )
}

/// How `bytes` move to or from registers of a type: the PTX type, the constraint and the number of registers.
fn transfer(ty: Ty, bytes: u32) -> (String, char, u32) {
    let (element, constraint, count) = match (ty, bytes) {
        (_, 1) => ("u8", 'r', 1),
        (_, 2) => ("u16", 'r', 1),
        (Ty::I64, _) => ("b64", 'l', bytes / 8),
        (Ty::F32, _) => ("f32", 'f', bytes / 4),
        _ => ("b32", 'r', bytes / 4),
    };
    (if count == 1 { element.to_owned() } else { format!("v{count}.{element}") }, constraint, count)
}

/// A matrix instruction's depth and types in PTX, and its sums' type and constraint in C++.
fn matrix_types(dtype: DType, layouts: &str) -> (String, &'static str, &'static str) {
    let (sum, operand) = match dtype {
        DType::I8 => ("s32", "s8"),
        DType::U8 => ("s32", "u8"),
        _ => ("f32", dtype.name().trim_start_matches("f8")),
    };
    let (ty, constraint) = if sum == "f32" { ("float", "+f") } else { ("int", "+r") };
    let last = if layouts.is_empty() { String::new() } else { format!(".{sum}") };
    (format!("k{}{layouts}.{sum}.{operand}.{operand}{last}", 32 / dtype.bytes()), ty, constraint)
}

/// The parameters and the inputs for a box's coordinates.
fn coordinates(rank: u32) -> (String, String) {
    (list(0..rank, |i| format!("int c{i}"), ""), list(0..rank, |i| format!("\"r\"(c{i})"), ""))
}

impl Helpers {
    /// The qualified name of a function of `helpers.cuh`.
    pub fn fixed(&mut self, name: &str) -> String {
        self.fixed.insert(name.to_owned());
        format!("op::{name}")
    }

    fn generate(&mut self, name: String, overload: &'static str, define: impl FnOnce(&str) -> String) -> String {
        self.generated.entry((name.clone(), overload)).or_insert_with(|| define(&name));
        format!("op::{name}")
    }

    /// Takes (registers, address).
    pub fn load(&mut self, memory: Memory, ty: Ty, bytes: u32) -> String {
        let (suffix, space, address, at) = memory.spelling();
        self.generate(format!("load{bytes}{suffix}"), type_name(ty), |name| {
            let (shape, constraint, count) = transfer(ty, bytes);
            wrapper(
                name,
                &format!("{}* into, {address} from", type_name(ty)),
                &format!("ld.{space}.{shape} {}, [%{count}];", vector(0, count)),
                &operands(&format!("={constraint}"), "into", count),
                &format!("\"{at}\"(from)"),
            )
        })
    }

    /// Takes (address, registers).
    pub fn store(&mut self, memory: Memory, ty: Ty, bytes: u32) -> String {
        let (suffix, space, address, at) = memory.spelling();
        self.generate(format!("store{bytes}{suffix}"), type_name(ty), |name| {
            let (shape, constraint, count) = transfer(ty, bytes);
            wrapper(
                name,
                &format!("{} to, const {}* from", address.trim_start_matches("const "), type_name(ty)),
                &format!("st.{space}.{shape} [%0], {};", vector(1, count)),
                "",
                &format!("\"{at}\"(to), {}", operands(&constraint.to_string(), "from", count)),
            )
        })
    }

    pub fn load_matrix(&mut self, count: u32, transposed: bool) -> String {
        let (suffix, modifier) = if transposed { ("_transposed", ".trans") } else { ("", "") };
        self.generate(format!("ldmatrix_x{count}{suffix}"), "", |name| {
            let registers = vector(0, count);
            let code = format!("ldmatrix.sync.aligned.m8n8.x{count}{modifier}.shared.b16 {registers}, [%{count}];");
            wrapper(name, "unsigned* into, int row", &code, &operands("=r", "into", count), "\"r\"(row)")
        })
    }

    pub fn store_matrix(&mut self, count: u32) -> String {
        self.generate(format!("stmatrix_x{count}"), "", |name| {
            let code = format!("stmatrix.sync.aligned.m8n8.x{count}.shared.b16 [%0], {};", vector(1, count));
            let inputs = format!("\"r\"(row), {}", operands("r", "from", count));
            wrapper(name, "int row, const unsigned* from", &code, "", &inputs)
        })
    }

    /// Takes four sums, four left words and two right words.
    pub fn mma(&mut self, dtype: DType) -> String {
        self.generate(format!("mma_{dtype}"), "", |name| {
            let (sum, left, right) = (vector(0, 4), vector(4, 4), vector(8, 2));
            let (types, ty, constraint) = matrix_types(dtype, ".row.col");
            wrapper(
                name,
                &format!(
                    "{},\n    unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1",
                    list(0..4, |i| format!("{ty}& d{i}"), "")
                ),
                &format!("mma.sync.aligned.m16n8{types} \"\n      \"{sum}, {left}, {right}, {sum};"),
                &list(0..4, |i| format!("\"{constraint}\"(d{i})"), ""),
                r#""r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1)"#,
            )
        })
    }

    /// Takes (sum, left, right, accumulate). `left_transposed` is `None` for an operand in registers.
    pub fn wgmma(&mut self, dtype: DType, n: u32, left_transposed: Option<bool>, right_transposed: bool) -> String {
        let letter = |transposed| if transposed { 't' } else { 'n' };
        let name = format!("wgmma_{dtype}_n{n}_{}{}", left_transposed.map_or('r', letter), letter(right_transposed));
        self.generate(name, "", |name| {
            let sums = n / 2;
            let (left_type, left, left_inputs, right, left_flag) = match left_transposed {
                Some(flag) => {
                    ("u64", format!("%{sums}"), "\"l\"(left)".to_owned(), sums + 1, format!("{}, ", u8::from(flag)))
                }
                None => ("const unsigned*", vector(sums, 4), operands("r", "left", 4), sums + 4, String::new()),
            };
            let (types, ty, constraint) = matrix_types(dtype, "");
            // Only floats have signs to flip, and only those of 16 bits can be transposed.
            let flags = match dtype {
                _ if dtype.is_half() => format!(", 1, 1, {left_flag}{}", u8::from(right_transposed)),
                _ if dtype.is_f8() => ", 1, 1".to_owned(),
                _ => String::new(),
            };
            let code = format!(
                "{{ .reg .pred keep; setp.ne.b32 keep, %{}, 0; \"\n      \
                 \"wgmma.mma_async.sync.aligned.m64n{n}{types} \"\n      \
                 \"{}, \"\n      \"{left}, %{right}, keep{flags}; }}",
                right + 1,
                vector(0, sums),
            );
            wrapper(
                name,
                &format!("{ty}* sum, {left_type} left, u64 right, int accumulate"),
                &code,
                &operands(constraint, "sum", sums),
                &format!("{left_inputs}, \"l\"(right), \"r\"(accumulate)"),
            )
        })
    }

    /// Takes (to, map, coordinates..., barrier), and then a cache policy if it is `hinted`.
    pub fn tma_load(&mut self, rank: u32, hinted: bool) -> String {
        self.generate(format!("tma_load_{rank}d"), if hinted { "u64" } else { "" }, |name| {
            let (parameters, inputs) = coordinates(rank);
            let if_hinted = |text: &str| if hinted { text.to_owned() } else { String::new() };
            let code = format!(
                "cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes{} \"\n      \
                 \"[%0], [%1, {}], [%2]{};",
                if_hinted(".L2::cache_hint"),
                vector(3, rank),
                if_hinted(&format!(", %{}", 3 + rank))
            );
            wrapper(
                name,
                &format!("int to, const TensorMap& map, {parameters}, int barrier{}", if_hinted(", u64 policy")),
                &code,
                "",
                &format!("\"r\"(to), \"l\"(&map), \"r\"(barrier), {inputs}{}", if_hinted(", \"l\"(policy)")),
            )
        })
    }

    /// Takes (map, coordinates...).
    pub fn tma_prefetch(&mut self, rank: u32) -> String {
        self.generate(format!("tma_prefetch_{rank}d"), "", |name| {
            let (parameters, inputs) = coordinates(rank);
            let code = format!("cp.async.bulk.prefetch.tensor.{rank}d.L2.global [%0, {}];", vector(1, rank));
            wrapper(name, &format!("const TensorMap& map, {parameters}"), &code, "", &format!("\"l\"(&map), {inputs}"))
        })
    }

    /// Takes (map, coordinates..., from).
    pub fn tma_store(&mut self, rank: u32) -> String {
        self.generate(format!("tma_store_{rank}d"), "", |name| {
            let (parameters, inputs) = coordinates(rank);
            let code = format!(
                "cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%0, {}], [%1]; \"\n      \
                 \"cp.async.bulk.commit_group;",
                vector(2, rank)
            );
            let inputs = format!("\"l\"(&map), \"r\"(from), {inputs}");
            wrapper(name, &format!("const TensorMap& map, {parameters}, int from"), &code, "", &inputs)
        })
    }

    /// Everything that must come before the kernels.
    pub fn text(&self) -> String {
        let fixed = include_str!("helpers.cuh")
            .split("\n\n")
            .map(split_preamble)
            .filter(|(_, function)| function.split(['(', ' ']).nth(1).is_some_and(|name| self.fixed.contains(name)));
        let mut text = PRELUDE.to_owned();
        for (preamble, function) in fixed.chain(self.generated.values().map(|function| ("", function.as_str()))) {
            text += &format!("\n{preamble}__device__ __forceinline__ {}\n", function.trim_end());
        }
        text + "\n}  // namespace op\n"
    }
}

/// A paragraph's comment and template lines, and the function that follows them.
fn split_preamble(paragraph: &str) -> (&str, &str) {
    let lines = paragraph.split_inclusive('\n');
    paragraph
        .split_at(lines.take_while(|line| line.starts_with("//") || line.starts_with("template")).map(str::len).sum())
}
