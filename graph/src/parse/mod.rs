//! Reads graph files.

use crate::error::Result;
use crate::graph::Graph;

/// The graph in a file's bytes. It is called `default_name` unless it names itself.
pub fn parse(_bytes: &[u8], _default_name: &str) -> Result<Graph> {
    todo!()
}

/// Reads a graph file; its name defaults to the file's stem.
pub fn load(_path: &std::path::Path) -> Result<Graph> {
    todo!()
}

impl Graph {
    /// The graph as a version 1 file.
    pub fn to_json(&self) -> String {
        todo!()
    }
}
