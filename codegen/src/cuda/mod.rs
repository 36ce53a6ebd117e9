//! Prints thread programs as CUDA C++. They must have passed `Kernel::check`.
//!
//! Every memory access is volatile inline PTX: the C++ compiler keeps its order and width, and ptxas,
//! which sees ordinary instructions, still batches and predicates them.

mod expr;
mod helpers;
mod launcher;
mod names;
mod outliving;
mod stmt;
mod views;

pub use launcher::{ABI_VERSION, SMALLEST_SHARED_BYTES, header, source};
pub use names::symbol_prefix;

use helpers::Helpers;
use names::Names;
use std::collections::BTreeSet;
use superopt_ir::target::Arch;
use superopt_ir::thread::{Kernel, Stmt};

/// The name of the one kernel in `kernel_source`.
pub const ENTRY: &str = "superopt_kernel";

/// Header-free source for NVRTC. The kernel's text is the same as in `source`.
pub fn kernel_source(kernel: &Kernel, arch: Arch) -> String {
    let mut helpers = Helpers::default();
    let definition = Printer::new(kernel, arch, &mut helpers).definition("extern \"C\"", ENTRY);
    format!("{}\n{definition}", helpers.text())
}

/// The line that `kernel_source` prints for `statement`, which is a reference into `kernel`.
pub fn statement_source(kernel: &Kernel, arch: Arch, statement: &Stmt) -> String {
    let mut helpers = Helpers::default();
    let mut printer = Printer::new(kernel, arch, &mut helpers);
    printer.body(&kernel.body);
    let start = printer.starts.iter().find(|(printed, _)| std::ptr::eq(*printed, statement));
    let line = start.and_then(|(_, start)| printer.text[*start..].lines().find(|line| !line.contains("#pragma")));
    line.unwrap_or_default().trim().trim_end_matches(" {").to_owned()
}

/// A value that is computed once, at the top of a kernel that uses it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Builtin {
    Thread,
    Block,
    Warp,
    Shared,
}

impl Builtin {
    fn name_and_value(self) -> (&'static str, &'static str) {
        match self {
            Self::Thread => ("thread_id", "threadIdx.x"),
            Self::Block => ("block_id", "blockIdx.x"),
            Self::Warp => ("warp_id", "__shfl_sync(~0u, threadIdx.x / 32, 0)"),
            Self::Shared => ("smem", "__cvta_generic_to_shared(shared_memory)"),
        }
    }
}

struct Printer<'a> {
    kernel: &'a Kernel,
    arch: Arch,
    helpers: &'a mut Helpers,
    names: Names,
    builtins: BTreeSet<Builtin>,
    /// Those in scope, the latest last.
    views: Vec<views::View>,
    text: String,
    depth: usize,
    in_global_address: bool,
    /// Where in `text` each statement starts.
    starts: Vec<(&'a Stmt, usize)>,
}

impl<'a> Printer<'a> {
    fn new(kernel: &'a Kernel, arch: Arch, helpers: &'a mut Helpers) -> Self {
        let (names, builtins) = (Names::new(kernel), BTreeSet::new());
        Printer {
            kernel,
            arch,
            helpers,
            names,
            builtins,
            views: Vec::new(),
            text: String::new(),
            depth: 0,
            starts: Vec::new(),
            in_global_address: false,
        }
    }

    fn builtin(&mut self, builtin: Builtin) -> &'static str {
        self.builtins.insert(builtin);
        builtin.name_and_value().0
    }

    fn definition(mut self, linkage: &str, name: &str) -> String {
        let kernel = self.kernel;
        self.body(&kernel.body);
        let pointers = kernel.buffers.iter().zip(&self.names.buffers);
        let parameters: Vec<String> = pointers
            .map(|(buffer, name)| format!("\n    {}char* {name}", if buffer.written { "" } else { "const " }))
            .chain(self.names.maps.iter().map(|name| format!("\n    const __grid_constant__ op::TensorMap {name}")))
            .chain((0..kernel.dims()).map(|dim| format!("\n    const unsigned long long DIM{dim}_")))
            .collect();
        let mut text: String = kernel.description.lines().map(|line| names::comment(line) + "\n").collect();
        text += &format!(
            "{linkage} __global__ void __launch_bounds__({}, {}) {name}({}) {{\n",
            kernel.threads,
            kernel.resident_blocks.max(1),
            parameters.join(",")
        );
        for (name, value) in self.builtins.iter().map(|builtin| builtin.name_and_value()) {
            text += &format!("  const int {name} = {value};\n");
        }
        text + &self.text + "}\n"
    }
}
