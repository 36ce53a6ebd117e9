//! How to optimize.

use crate::error::{Error, ErrorKind, Result};
use crate::method::{self, CostModel, Pruner};
use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use superopt_ir::rule::Rule;
use superopt_ir::target::Arch;
use superopt_search::Method;

/// The GPU architecture that kernels are made for. It parses from, and displays as, `sm_80`, `sm_86` or `sm_90a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// The A100, and newer cards with as much shared memory.
    Sm80,
    /// Hopper only.
    Sm90a,
    /// Ampere and everything newer: `sm_80` kernels within the 99 KB of shared memory of sm_86, sm_89 and sm_120.
    /// The result's target is `Sm80`.
    Sm86,
}

/// Which roundings of op-by-op evaluation are kept. It parses from `stable` or `strict`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Numerics {
    /// Values may stay wider than declared, and factors may move across products.
    #[default]
    Stable,
    /// Every node's result is rounded to its type. Sums may still be reordered.
    Strict,
}

/// Something that the search did. It displays as one line, whose wording may change.
#[derive(Debug)]
pub struct Event<'a>(pub(crate) &'a superopt_search::Event);

/// The settings of [`optimize`](crate::optimize). The default tunes on GPU 0, if there is one, until it converges.
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) target: Option<Target>,
    pub(crate) device: u32,
    pub(crate) budget: Option<Duration>,
    pub(crate) tune: bool,
    pub(crate) seed: u64,
    pub(crate) numerics: Numerics,
    pub(crate) max_workspace: Option<u64>,
    pub(crate) wait_first: bool,
    pub(crate) rival_us: Option<f64>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) method: Method,
    pub(crate) cache: bool,
    pub(crate) cache_any_samples: bool,
    pub(crate) interrupted: Arc<AtomicBool>,
    pub(crate) observer: Arc<dyn Fn(&Event) + Send + Sync>,
}

impl Options {
    /// The default settings.
    pub fn new() -> Self {
        Options {
            target: None,
            device: 0,
            budget: None,
            tune: true,
            seed: 0,
            numerics: Numerics::Stable,
            max_workspace: None,
            wait_first: false,
            rival_us: None,
            rules: Vec::new(),
            method: Method::default(),
            cache: true,
            cache_any_samples: false,
            interrupted: Arc::default(),
            observer: Arc::new(|_| {}),
        }
    }

    /// Makes kernels for this architecture, rather than for that of the GPU present, or else `sm_90a`.
    pub fn target(self, target: Target) -> Self {
        Options { target: Some(target), ..self }
    }

    /// Tunes for the GPU with this CUDA device number.
    pub fn device(self, device: u32) -> Self {
        Options { device, ..self }
    }

    /// Ends the search after this long, with the best program so far.
    pub fn budget(self, budget: Duration) -> Self {
        Options { budget: Some(budget), ..self }
    }

    /// Whether to time candidates on the GPU. If not, the cost model chooses.
    pub fn tune(self, tune: bool) -> Self {
        Options { tune, ..self }
    }

    /// Seeds the search and its test data.
    pub fn seed(self, seed: u64) -> Self {
        Options { seed, ..self }
    }

    /// Which roundings to keep.
    pub fn numerics(self, numerics: Numerics) -> Self {
        Options { numerics, ..self }
    }

    /// Considers only plans whose workspace has at most this many bytes. The search fails if there is none.
    pub fn max_workspace(self, bytes: u64) -> Self {
        Options { max_workspace: Some(bytes), ..self }
    }

    /// Whether a call waits for all earlier work before it reads even a `constant` input. It is public only for the
    /// Python package, which cannot tell who last wrote a parameter.
    #[doc(hidden)]
    pub fn wait_first(self, wait_first: bool) -> Self {
        Options { wait_first, ..self }
    }

    /// The time of the code that the caller would otherwise run, at the largest tuned sizes. If the best plan is
    /// predicted to take over ten times as long, it is returned at once: untimed, unproved, and not meant to be run.
    /// It is public only for the Python package.
    #[doc(hidden)]
    pub fn rival_us(self, us: f64) -> Self {
        Options { rival_us: Some(us), ..self }
    }

    /// Rewrites with the rules of this file as well as the built-in ones. Fails unless every one is proved.
    pub fn rules(self, path: impl AsRef<Path>) -> Result<Self> {
        Ok(Options { rules: crate::rules::load_proved(path.as_ref())?, ..self })
    }

    /// Adds a pruner to the built-in ones.
    pub fn pruner(mut self, pruner: impl Pruner + 'static) -> Self {
        self.method.pruners.push(method::pruner(pruner));
        self
    }

    /// Switches off the built-in pruner of this name. `superopt study --help` lists them.
    pub fn without_pruner(mut self, name: &str) -> Result<Self> {
        self.method.disabled.push(method::builtin(name)?);
        Ok(self)
    }

    /// Replaces the built-in cost model.
    pub fn cost_model(mut self, model: impl CostModel + 'static) -> Self {
        self.method.cost_model = Some(method::cost_model(model));
        self
    }

    /// Whether to use and fill the cache on disk. A search with other pruners or another cost model never does.
    pub fn cache(self, cache: bool) -> Self {
        Options { cache, ..self }
    }

    /// Whether a cached search serves whatever the `sample` entries say. It is public only for the Python package,
    /// which takes them from live data.
    #[doc(hidden)]
    pub fn cache_any_samples(self, cache_any_samples: bool) -> Self {
        Options { cache_any_samples, ..self }
    }

    /// Ends the search, with the best program so far, once this flag is set.
    pub fn interrupt_on(self, interrupted: Arc<AtomicBool>) -> Self {
        Options { interrupted, ..self }
    }

    /// Calls `observer`, from any thread, as the search goes on.
    pub fn on_event(self, observer: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Options { observer: Arc::new(observer), ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        (f.debug_struct("Options").field("target", &self.target).field("device", &self.device))
            .field("budget", &self.budget)
            .field("tune", &self.tune)
            .field("seed", &self.seed)
            .field("numerics", &self.numerics)
            .field("cache", &self.cache)
            .finish_non_exhaustive()
    }
}

impl Target {
    pub(crate) fn arch(self) -> Arch {
        match self {
            Self::Sm80 | Self::Sm86 => Arch::Sm80,
            Self::Sm90a => Arch::Sm90a,
        }
    }

    pub(crate) fn of(arch: Arch) -> Self {
        match arch {
            Arch::Sm80 => Self::Sm80,
            Arch::Sm90a => Self::Sm90a,
        }
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().replace('_', "").as_str() {
            "sm80" => Ok(Self::Sm80),
            "sm86" => Ok(Self::Sm86),
            "sm90a" | "sm90" => Ok(Self::Sm90a),
            _ => Err(Error::new(ErrorKind::Invalid, format!("the target is sm_86, sm_80 or sm_90a, not {text:?}"))),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if *self == Self::Sm86 { f.write_str("sm_86") } else { self.arch().fmt(f) }
    }
}

impl Numerics {
    pub(crate) fn inner(self) -> superopt_ir::Numerics {
        match self {
            Self::Stable => superopt_ir::Numerics::Stable,
            Self::Strict => superopt_ir::Numerics::Strict,
        }
    }
}

impl FromStr for Numerics {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "stable" => Ok(Self::Stable),
            "strict" => Ok(Self::Strict),
            _ => Err(Error::new(ErrorKind::Invalid, format!("numerics are stable or strict, not {text:?}"))),
        }
    }
}

impl fmt::Display for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}
