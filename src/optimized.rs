//! The result of a search.

use crate::error::{Error, ErrorKind, Result};
use crate::executable::Executable;
use crate::graph::{Graph, tensors};
use crate::options::Target;
use crate::parts::Searched;
use crate::rebuild::Rebuilt;
use crate::summary::printable;
use crate::tensor::Tensor;
use crate::{certificate, folder, report, sealed};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use superopt_codegen::cuda;
use superopt_runtime::{Accuracy, Compiled};
use superopt_search::Outcome;

pub(crate) const GRAPH_FILE: &str = "input.graph.json";
pub(crate) const WEIGHTS_FILE: &str = "weights.safetensors";
pub(crate) const PLAN_FILE: &str = "plan.bin";

/// What the cache and an output folder keep of a search.
#[derive(Serialize, Deserialize)]
pub(crate) struct Found {
    pub outcome: Outcome,
    pub numerics: superopt_ir::Numerics,
    pub target: superopt_ir::target::Target,
    /// The GPU that timed it, or why none did.
    pub gpu: std::result::Result<String, String>,
    /// Empty unless a GPU ran it.
    pub accuracy: Vec<Accuracy>,
    /// Machine code, and the chip that it is for.
    pub compiled: Option<(String, Compiled)>,
    pub searched: Searched,
}

impl Found {
    /// The search of each plain graph that the graph comes down to.
    pub fn parts(&self) -> &[Outcome] {
        if self.searched.outcomes.is_empty() { std::slice::from_ref(&self.outcome) } else { &self.searched.outcomes }
    }
}

/// Kernels that compute a graph. It displays as a short summary, and is cheap to clone.
#[derive(Clone)]
pub struct Optimized {
    graph: Graph,
    pub(crate) found: Arc<Found>,
    pub(crate) cached: bool,
    rebuilt: Option<Rebuilt>,
}

/// One launch of an optimized program.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Kernel {
    /// The names of the graph's tensors that it computes.
    pub fuses: Vec<String>,
    /// How it works, in words.
    pub family: String,
}

impl Optimized {
    pub(crate) fn new(graph: &Graph, found: Found, cached: bool) -> Self {
        Optimized { graph: graph.clone(), found: Arc::new(found), cached, rebuilt: None }
    }

    pub(crate) fn with_origin(self, rebuilt: Option<Rebuilt>) -> Self {
        Optimized { rebuilt, ..self }
    }

    /// The graph that it computes.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The architecture that its kernels are for.
    pub fn target(&self) -> Target {
        Target::of(self.found.outcome.plan.arch)
    }

    /// Its launches, in order. With run-time sizes, a call makes only those of one box of sizes.
    pub fn kernels(&self) -> Vec<Kernel> {
        let kernels = report::kernels(&self.found.outcome);
        kernels.map(|(_, summary)| Kernel { fuses: summary.fuses, family: summary.family }).collect()
    }

    /// The measured time of one call among back-to-back calls, in microseconds: at the largest tuned sizes, and
    /// without the kernels that update tensors in place.
    pub fn time_us(&self) -> Option<f64> {
        self.found.outcome.time_us
    }

    /// Why the kernels were not timed, if they were not.
    pub fn untimed(&self) -> Option<&str> {
        self.found.gpu.as_ref().err().map(String::as_str)
    }

    /// What moving the inputs and outputs once, or doing the products, takes at the card's rates, in microseconds.
    pub fn floor_us(&self) -> f64 {
        self.found.outcome.floor_us
    }

    /// The text of `kernel.cu`: the kernels and their launcher.
    pub fn cuda_source(&self) -> String {
        cuda::source(&self.found.outcome.plan, self.graph.name())
    }

    /// The text of `report.json`.
    pub fn report_json(&self) -> String {
        self.report(&self.files().unwrap_or_default())
    }

    fn report(&self, files: &[(&str, Vec<u8>)]) -> String {
        let text = report::json(self, files);
        let Some(rebuilt) = &self.rebuilt else { return text };
        let mut report: serde_json::Value = serde_json::from_str(&text).expect("a report is JSON");
        report["rebuilt"] = serde_json::json!(rebuilt);
        format!("{report:#}\n")
    }

    /// Writes the output folder, whole or not at all, and never over a file that superopt did not write.
    pub fn write(&self, folder: impl AsRef<Path>) -> Result<()> {
        let files = self.files()?;
        folder::write(folder.as_ref(), &files, &self.report(&files))
    }

    /// The files of the output folder, apart from the report.
    fn files(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let (graph, source) = (self.graph.to_json(), self.cuda_source());
        let mut files = vec![
            (certificate::FILE, certificate::json(self, &source).into()),
            ("kernel.cu", source.into()),
            (crate::page::FILE, crate::page::html(self).into()),
            ("kernel.h", cuda::header(&self.found.outcome.plan, self.graph.name()).into()),
            (PLAN_FILE, sealed::seal(&(&graph, &*self.found)).unwrap_or_default()),
            (GRAPH_FILE, graph.into()),
        ];
        files.extend(self.graph.weights_file()?.map(|bytes| (WEIGHTS_FILE, bytes)));
        Ok(files)
    }

    /// Reads an output folder back. Fails if its graph, weights, plan or certificate were changed.
    ///
    /// One that another build of superopt wrote keeps its tuned choices: its kernels are generated and proved again
    /// from its certificate. The summary and the report's `rebuilt` say so, and what was lost, if anything.
    pub fn read(folder: impl AsRef<Path>) -> Result<Optimized> {
        crate::stored::read(folder.as_ref())
    }

    /// Runs the kernels on the CPU, with a GPU's semantics. This is slow, and meant for small tensors.
    pub fn emulate(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.emulate_at(&self.graph.dims_for(inputs.iter().map(Tensor::shape))?, inputs)
    }

    /// As [`emulate`](Self::emulate), with a value for each of the graph's [`dims`](Graph::dims).
    pub fn emulate_at(&self, dims: &[u64], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let outputs = superopt_emulator::run_at(&self.found.outcome.plan, dims, &self.graph.at(dims)?.arrays(inputs)?);
        outputs.map(tensors).map_err(|fault| Error::new(ErrorKind::Failed, fault))
    }

    /// Puts the kernels on the GPU with this CUDA device number.
    pub fn load(&self, device: u32) -> Result<Executable> {
        Executable::new(self, device).map_err(Error::from_runtime)
    }
}

impl fmt::Display for Optimized {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        crate::summary::write(self, f)?;
        let Some(Rebuilt { from, lost, .. }) = &self.rebuilt else { return Ok(()) };
        write!(f, "\nfolder: rebuilt from that of {}", printable(from))?;
        lost.iter().try_for_each(|lost| write!(f, "\nlost:   {}", printable(lost)))
    }
}

impl fmt::Debug for Optimized {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Optimized").field("graph", &self.graph.name()).finish_non_exhaustive()
    }
}
