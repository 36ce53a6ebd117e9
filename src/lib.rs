//! A tensor-program superoptimizer: from the mathematics to tuned CUDA kernels.
//!
//! [`optimize`] turns a [`Graph`] into an [`Optimized`] program. That can be inspected, written as a folder of CUDA
//! source, emulated on the CPU, or loaded on a GPU as an [`Executable`].
//!
//! ```
//! use superopt::{DType, Graph, Options, Tensor};
//!
//! let graph: Graph = r#"{
//!     "inputs": [{"name": "x", "shape": [2, 3], "dtype": "f32"}],
//!     "nodes": [{"name": "total", "op": "sum", "inputs": ["x"], "axes": [1]}],
//!     "outputs": ["total"]
//! }"#.parse()?;
//! let optimized = superopt::optimize(&graph, &Options::new().tune(false).cache(false))?;
//! let x = Tensor::from_values(&[2, 3], DType::F32, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! assert_eq!(optimized.emulate(&[x])?[0].values(), [6.0, 15.0]);
//! # Ok::<(), superopt::Error>(())
//! ```
#![warn(missing_docs)]

mod cache;
mod certificate;
mod check;
#[doc(hidden)]
pub mod cli;
mod error;
mod executable;
mod figures;
mod folder;
mod graph;
mod html;
mod method;
mod optimize;
mod optimized;
mod options;
mod page;
mod parts;
mod programs;
mod rebuild;
mod report;
mod rival;
mod rules;
mod sealed;
mod stored;
mod study;
mod summary;
mod switch;
mod table;
mod tensor;
mod tiles;

pub use error::{Error, ErrorKind, Result};
pub use executable::Executable;
pub use graph::{Dim, Graph};
pub use method::{Candidate, CostModel, Pruner};
pub use optimize::optimize;
pub use optimized::{Kernel, Optimized};
pub use options::{Event, Numerics, Options, Target};
pub use study::Study;
pub use tensor::{DType, Tensor, TensorSpec};
