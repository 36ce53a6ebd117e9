//! Turns any text into identifiers and comments that are safe in CUDA C++.

use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::thread::{Kernel, VarId};

const LONGEST_IDENTIFIER: usize = 40;

/// Lower-case words that a variable cannot be: keywords, object-like macros of the system's headers, and
/// whatever a kernel names without `op::`. Identifiers are lower-cased, which avoids all other macros.
const RESERVED: &str = "\
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class \
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype \
    default delete do double dynamic_cast else enum explicit export extern false float for friend goto if import \
    inline int long module mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected \
    public register reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast \
    struct switch template this thread_local throw true try typedef typeid typename typeof union unsigned using \
    virtual void volatile wchar_t while xor xor_eq \
    errno i386 linux math_errhandling sched_priority stderr stdin stdout unix \
    abs cosf erff expf fabsf floorf log1pf logf max min powf rintf rsqrtf sinf sqrtf tanhf \
    block_id i64 op shared_memory smem thread_id u64 warp_id";

/// NAME in `NAME_launch`, for a graph's name.
pub fn symbol_prefix(name: &str) -> String {
    let clean: String = name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
    if clean.starts_with(|c: char| c.is_ascii_digit()) { format!("g_{clean}") } else { clean }
}

/// One `//` comment that ends with its line, whatever the text.
pub(super) fn comment(text: &str) -> String {
    let mut line = String::from("// ");
    for c in text.chars() {
        if c.is_ascii_graphic() { line.push(c) } else { line.extend(c.escape_debug()) }
    }
    line.truncate(line.trim_end().len());
    // A backslash, or its trigraph, would join the next line to the comment.
    if line.ends_with('\\') || line.ends_with("??/") {
        line.push('.');
    }
    line
}

fn identifier(hint: &str) -> String {
    let words: Vec<&str> = hint.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let mut name = words.join("_").to_ascii_lowercase();
    if !name.starts_with(|c: char| c.is_ascii_alphabetic()) {
        name.insert(0, 'v');
    }
    name.truncate(LONGEST_IDENTIFIER);
    name.trim_end_matches('_').to_owned()
}

struct Declaration {
    var: VarId,
    stem: String,
    earlier_suffix: u32,
}

/// The identifiers in scope. Each declaration gets one that hides no other.
#[derive(Default)]
pub(super) struct Names {
    pub buffers: Vec<String>,
    pub maps: Vec<String>,
    taken: FxHashSet<String>,
    last_suffix: FxHashMap<String, u32>,
    vars: FxHashMap<VarId, Vec<String>>,
    declarations: Vec<Declaration>,
}

impl Names {
    pub fn new(kernel: &Kernel) -> Self {
        let mut names = Names { taken: RESERVED.split(' ').map(str::to_owned).collect(), ..Names::default() };
        let stem = |buffer: usize| identifier(&kernel.buffers[buffer].name);
        names.buffers = (0..kernel.buffers.len()).map(|buffer| names.fresh(&(stem(buffer) + "_ptr"))).collect();
        names.maps = kernel.maps.iter().map(|map| names.fresh(&(stem(map.buffer as usize) + "_map"))).collect();
        names
    }

    fn fresh(&mut self, stem: &str) -> String {
        let suffix = self.last_suffix.entry(stem.to_owned()).or_default();
        loop {
            *suffix += 1;
            let name = if *suffix == 1 { stem.to_owned() } else { format!("{stem}_{suffix}") };
            if self.taken.insert(name.clone()) {
                return name;
            }
        }
    }

    /// A name that nothing else in the kernel gets from now on.
    pub fn lasting(&mut self, hint: &str) -> String {
        self.fresh(&identifier(hint))
    }

    pub fn declare(&mut self, var: VarId, hint: &str) -> String {
        let stem = identifier(hint);
        let earlier_suffix = self.last_suffix.get(&stem).copied().unwrap_or(0);
        let name = self.fresh(&stem);
        self.vars.entry(var).or_default().push(name.clone());
        self.declarations.push(Declaration { var, stem, earlier_suffix });
        name
    }

    pub fn get(&self, var: VarId) -> &str {
        self.vars.get(&var).and_then(|names| names.last()).expect("a checked kernel declares what it uses")
    }

    /// A mark for `close_scope`.
    pub fn open_scope(&self) -> usize {
        self.declarations.len()
    }

    pub fn close_scope(&mut self, mark: usize) {
        for declaration in self.declarations.drain(mark..).rev() {
            if let Some(name) = self.vars.get_mut(&declaration.var).and_then(Vec::pop) {
                self.taken.remove(&name);
            }
            self.last_suffix.insert(declaration.stem, declaration.earlier_suffix);
        }
    }
}
