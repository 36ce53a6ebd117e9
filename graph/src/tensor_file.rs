//! Tensors in safetensors files, keyed by name.

use crate::array::Array;
use crate::error::Result;
use crate::graph::Value;
use std::path::Path;

/// The arrays for `wanted`, such as `graph.input_values()`, in that order.
pub fn read<'a>(_path: &Path, _wanted: impl IntoIterator<Item = &'a Value>) -> Result<Vec<Array>> {
    todo!()
}

/// Writes the file whole or not at all. A name that repeats is written once.
pub fn write<'a>(_path: &Path, _values: impl IntoIterator<Item = &'a Value>, _arrays: &[Array]) -> Result<()> {
    todo!()
}
