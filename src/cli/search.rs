//! A search from the command line: its options, its progress, and Ctrl-C.

use super::note;
use crate::summary::printable;
use crate::{Event, Graph, Numerics, Optimized, Options, Result, Target};
use indicatif::{ProgressBar, ProgressStyle};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// What a shell reports for a program that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

/// What every command that searches takes.
#[derive(clap::Args)]
pub(super) struct CommonArguments {
    /// sm_80, sm_86 (sm_80 within 99 KB of shared memory) or sm_90a [default: that of the GPU present, else sm_90a]
    #[arg(long)]
    target: Option<Target>,
    /// Ends the search after this long, with the best program so far
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    budget: Option<Duration>,
    /// stable, or strict to round every node's result to its type
    #[arg(long, default_value = "stable")]
    numerics: Numerics,
    /// Adds the rewrite rules of this file, after proving each
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(super) struct SearchArguments {
    #[command(flatten)]
    common: CommonArguments,
    /// Lets the cost model choose, and times nothing
    #[arg(long)]
    no_tune: bool,
    /// Seeds the search and its test data
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Considers only plans whose workspace is at most this large
    #[arg(long, value_name = "BYTES")]
    max_workspace: Option<u64>,
    /// Treats a model's weights, or a graph's constant inputs, as frozen, so that work on them is done once
    #[arg(long)]
    freeze: bool,
    /// Switches a built-in pruner off
    #[arg(long, value_name = "NAME")]
    without_pruner: Vec<String>,
    /// Neither reads nor writes the cache
    #[arg(long)]
    no_cache: bool,
    /// Prints the report on standard output
    #[arg(long)]
    pub json: bool,
    /// Prints each step of the search on standard error
    #[arg(short, long)]
    verbose: bool,
}

fn seconds(text: &str) -> std::result::Result<Duration, &'static str> {
    let number = text.trim_end_matches('s').parse().ok();
    number
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a number of seconds, 0 or more")
}

impl CommonArguments {
    pub fn options(&self) -> Result<Options> {
        let mut options = Options::new().numerics(self.numerics);
        options = self.target.into_iter().fold(options, Options::target);
        options = self.budget.into_iter().fold(options, Options::budget);
        self.rules.iter().try_fold(options, Options::rules)
    }
}

impl SearchArguments {
    pub fn optimize(&self, graph: &Graph) -> Result<Optimized> {
        let graph = &if self.freeze { graph.freeze() } else { graph.clone() };
        let options = self.common.options()?.tune(!self.no_tune).seed(self.seed).cache(!self.no_cache);
        let options = self.max_workspace.into_iter().fold(options, Options::max_workspace);
        let options = self.without_pruner.iter().try_fold(options, |options, name| options.without_pruner(name))?;

        let interrupted = catch_interrupt();
        let bar = if self.verbose { ProgressBar::hidden() } else { spinner() };
        let (shown, verbose, start) = (bar.clone(), self.verbose, Instant::now());
        let observer = move |event: &Event| match event.0 {
            _ if verbose => {
                note(format_args!("{:7.3} s  {}", start.elapsed().as_secs_f64(), printable(&event.to_string())))
            }
            superopt_search::Event::Best { us } => shown.set_prefix(format!("best {us:.2} us, ")),
            _ => shown.set_message(printable(&event.to_string())),
        };
        let optimized = crate::optimize(graph, &options.interrupt_on(interrupted.clone()).on_event(observer));
        bar.finish_and_clear();
        interrupted.store(true, Ordering::Relaxed);
        optimized
    }
}

/// One line on standard error, if that is a terminal.
fn spinner() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {elapsed} {prefix}{wide_msg}");
    let bar = ProgressBar::new_spinner().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

/// A flag that Ctrl-C sets. Once it is set, Ctrl-C ends the process.
fn catch_interrupt() -> Arc<AtomicBool> {
    let flag = Arc::new(AtomicBool::new(false));
    let interrupted = flag.clone();
    let handler = move || {
        if interrupted.swap(true, Ordering::Relaxed) {
            std::process::exit(INTERRUPTED);
        }
        note("\nfinishing with the best program so far; press Ctrl-C again to give up");
    };
    // Where a handler cannot be set, Ctrl-C keeps its usual meaning.
    ctrlc::set_handler(handler).ok();
    flag
}
