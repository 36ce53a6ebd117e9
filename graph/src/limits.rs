//! The largest graphs accepted. Sizes stay far enough below 2^63 that index arithmetic cannot overflow.

pub const FILE_BYTES: usize = 64 << 20;
/// Numbers, strings, lists and objects in a file.
pub const FILE_VALUES: usize = 4_000_000;
/// Depth of lists and objects in a file.
pub const NESTING: usize = 32;
/// Inputs and nodes together, and outputs.
pub const TENSORS: usize = 200_000;
pub const RANK: usize = 8;
/// Of one tensor, counting an empty axis as one element.
pub const ELEMENTS: u64 = 1 << 40;
/// Steps of one operator: the elements of its result times the terms in each.
pub const STEPS: u64 = 1 << 56;
/// A literal becomes code; a larger table belongs in an input.
pub const LITERAL_ELEMENTS: u64 = 1 << 16;
pub const EINSUM_OPERANDS: usize = 16;
/// A window's kernel, stride, padding and dilation along one axis.
pub const WINDOW: u64 = 1 << 20;
/// An ONNX file without its external data, which is also all that protocol buffers allow.
pub const MODEL_BYTES: u64 = 2 << 30;
/// The elements, of operands and result together, of a node that import evaluates, and of all such nodes.
pub const FOLDED_ELEMENTS: u64 = 1 << 16;
pub const FOLDED_IN_ALL: u64 = 1 << 26;
/// Combinations of the dims' `tune` and `max` sizes. Each costs up to two searches.
pub const TUNED_SIZES: usize = 64;
