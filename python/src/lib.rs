//! `superopt._native`: the Rust API as the Python package needs it. Tensors cross as bytes or as device addresses.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use superopt::{ErrorKind, Graph, Options, Tensor, TensorSpec};

// The search makes many small allocations on all cores.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How often a search looks for Ctrl-C.
const POLL: Duration = Duration::from_millis(50);

pyo3::import_exception!(superopt._error, Error);

fn raised(error: superopt::Error) -> PyErr {
    let kind = match error.kind() {
        ErrorKind::Invalid => "invalid",
        ErrorKind::Unsupported => "unsupported",
        ErrorKind::Io => "io",
        ErrorKind::Unavailable => "unavailable",
        ErrorKind::OutOfMemory => "out_of_memory",
        _ => "failed",
    };
    Error::new_err((error.to_string(), kind))
}

#[derive(FromPyObject)]
struct Settings {
    target: Option<String>,
    ordinal: u32,
    budget: Option<f64>,
    tune: bool,
    seed: u64,
    numerics: String,
    cache: bool,
    max_workspace: Option<u64>,
    freeze: bool,
    any_samples: bool,
    wait_first: bool,
    rival_us: Option<f64>,
}

impl Settings {
    fn options(&self) -> superopt::Result<Options> {
        let mut options = Options::new().device(self.ordinal).tune(self.tune).seed(self.seed).cache(self.cache);
        options = options.numerics(self.numerics.parse()?).cache_any_samples(self.any_samples);
        options = self.max_workspace.into_iter().fold(options.wait_first(self.wait_first), Options::max_workspace);
        options = self.rival_us.into_iter().fold(options, Options::rival_us);
        if let Some(target) = &self.target {
            options = options.target(target.parse()?);
        }
        Ok(self
            .budget
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .into_iter()
            .fold(options, Options::budget))
    }
}

#[pyclass(frozen)]
struct Optimized(superopt::Optimized);

#[pyclass(frozen)]
struct Executable(superopt::Executable);

/// The shape and type of each tensor.
type Described = Vec<(Vec<u64>, String)>;

fn described(specs: Vec<TensorSpec>) -> Described {
    specs.into_iter().map(|spec| (spec.shape, spec.dtype.to_string())).collect()
}

#[pymethods]
impl Optimized {
    fn graph_json(&self) -> String {
        self.0.graph().to_json()
    }

    fn specs(&self, dims: Vec<u64>) -> PyResult<[Described; 2]> {
        let graph = self.0.graph().at(&dims).map_err(raised)?;
        Ok([graph.inputs(), graph.outputs()].map(described))
    }

    fn dims_for(&self, shapes: Vec<Vec<u64>>) -> PyResult<Vec<u64>> {
        self.0.graph().dims_for(shapes.iter().map(Vec::as_slice)).map_err(raised)
    }

    fn has_weight(&self, name: &str) -> bool {
        self.0.graph().weight(name).is_some()
    }

    fn weight(&self, name: &str) -> &[u8] {
        self.0.graph().weight(name).map_or(&[], Tensor::bytes)
    }

    fn kernels(&self) -> usize {
        self.0.kernels().len()
    }

    fn time_us(&self) -> Option<f64> {
        self.0.time_us()
    }

    fn untimed(&self) -> Option<&str> {
        self.0.untimed()
    }

    fn predicted_us(&self) -> f64 {
        self.0.predicted_us()
    }

    fn floor_us(&self) -> f64 {
        self.0.floor_us()
    }

    fn workspace_bytes(&self) -> u64 {
        self.0.workspace_bytes()
    }

    fn prepared_bytes(&self) -> Option<u64> {
        self.0.prepared_bytes()
    }

    fn faults(&self) -> usize {
        self.0.faults()
    }

    fn kernel_lines(&self) -> Vec<String> {
        self.0.kernel_lines()
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings()
    }

    fn summary(&self) -> String {
        self.0.to_string()
    }

    fn report_json(&self) -> String {
        self.0.report_json()
    }

    fn cuda_source(&self) -> String {
        self.0.cuda_source()
    }

    fn write(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.write(folder)).map_err(raised)
    }

    fn emulate<'py>(
        &self,
        py: Python<'py>,
        dims: Vec<u64>,
        inputs: Vec<Bound<'py, PyBytes>>,
    ) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let inputs = self.0.graph().at(&dims).map_err(raised)?.inputs().into_iter().zip(inputs);
        let inputs = inputs.map(|(spec, bytes)| Tensor::from_bytes(&spec.shape, spec.dtype, bytes.as_bytes().into()));
        let inputs = inputs.collect::<Result<Vec<_>, _>>().map_err(raised)?;
        let outputs = py.detach(|| self.0.emulate_at(&dims, &inputs)).map_err(raised)?;
        Ok(outputs.iter().map(|tensor| PyBytes::new(py, tensor.bytes())).collect())
    }

    fn load(&self, py: Python, device: u32) -> PyResult<Executable> {
        py.detach(|| self.0.load(device)).map(Executable).map_err(raised)
    }
}

#[pymethods]
impl Executable {
    fn workspace_bytes(&self) -> u64 {
        self.0.workspace_bytes()
    }

    #[allow(unsafe_code)]
    fn prepare(&self, py: Python, inputs: Vec<u64>, prepared: u64, stream: usize) -> PyResult<()> {
        // SAFETY: as in `launch`.
        py.detach(|| unsafe { self.0.prepare(&inputs, prepared, stream as _) }).map_err(raised)
    }

    #[allow(unsafe_code)]
    fn launch(
        &self,
        py: Python,
        dims: Vec<u64>,
        inputs: Vec<u64>,
        outputs: Vec<u64>,
        workspace: u64,
        stream: usize,
    ) -> PyResult<()> {
        // SAFETY: the one caller, in `_launch.py`, passes tensors that it has checked and PyTorch's current stream.
        py.detach(|| unsafe { self.0.launch(&dims, &inputs, &outputs, workspace, stream as _) }).map_err(raised)
    }
}

/// Searches on a thread of its own, so that Python's signal handlers still run.
fn search(py: Python, graph: superopt::Result<Graph>, settings: &Settings) -> PyResult<Optimized> {
    let (graph, interrupted) = (graph.map_err(raised)?, Arc::new(AtomicBool::new(false)));
    let graph = if settings.freeze { graph.freeze() } else { graph };
    let options = settings.options().map_err(raised)?.interrupt_on(interrupted.clone());
    let (running, mut ended) = mpsc::channel::<()>();
    let thread = std::thread::Builder::new().stack_size(8 << 20).spawn(move || {
        let _running = running;
        superopt::optimize(&graph, &options)
    })?;
    loop {
        let ended = &mut ended;
        if py.detach(move || ended.recv_timeout(POLL)) == Err(mpsc::RecvTimeoutError::Disconnected) {
            let result =
                thread.join().map_err(|_| Error::new_err(("the search stopped on a bug of superopt", "failed")))?;
            return result.map(Optimized).map_err(raised);
        }
        py.check_signals().inspect_err(|_| interrupted.store(true, Ordering::Relaxed))?;
    }
}

#[pyfunction]
fn optimize_text(py: Python, text: &str, settings: Settings) -> PyResult<Optimized> {
    search(py, text.parse(), &settings)
}

#[pyfunction]
fn optimize_file(py: Python, path: PathBuf, dims: Vec<(String, u64)>, settings: Settings) -> PyResult<Optimized> {
    let dims: Vec<_> = dims.iter().map(|(name, size)| (name.as_str(), *size)).collect();
    search(py, Graph::load_with_dims(path, &dims), &settings)
}

#[pyfunction]
fn read(py: Python, folder: PathBuf) -> PyResult<Optimized> {
    py.detach(|| superopt::Optimized::read(folder)).map(Optimized).map_err(raised)
}

#[pyfunction]
fn check_graph(text: &str) -> PyResult<()> {
    text.parse::<Graph>().map(drop).map_err(raised)
}

/// Says how the command is started, and where pip put NVRTC.
#[pyfunction]
fn offer(command: Vec<OsString>, nvrtc: Option<PathBuf>) {
    superopt::cli::offer_command(command);
    nvrtc.into_iter().for_each(superopt::cli::offer_nvrtc_folder);
}

#[pyfunction(name = "main")]
fn command(py: Python, words: Vec<OsString>) -> u8 {
    py.detach(|| superopt::cli::main(words))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Executable, Optimized, check_graph, command, offer, optimize_file, optimize_text, read};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
