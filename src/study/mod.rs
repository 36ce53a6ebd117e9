//! Experiments on the search: a matrix of graphs, strategies, pruners and seeds.
//!
//! Each run leaves one file, named after all that it depends on. A study skips the runs whose files it finds, so it
//! can be resumed, or be put together from the work of several machines.

mod page;
mod pruners;
mod table;

use crate::error::{Error, ErrorKind, Result};
use crate::optimize::{hardware, settings};
use crate::sealed::{digest, seal};
use crate::summary::printable;
use crate::{Graph, Options};
use pruners::Selection;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, fs};
use superopt_lab::study::folder::{claim, read, save, save_results};
use superopt_lab::study::{Record, Recorded, Run};
use superopt_lab::{STRATEGIES, recording};
use superopt_search::recording::Recording;
use superopt_search::{Event, Strategy};

const USUAL_BUDGET: Duration = Duration::from_secs(60);

/// Searches graphs with every combination of some strategies, sets of pruners and seeds, and compares the searches.
///
/// `docs/studies.md` describes the choices and the results.
#[derive(Clone)]
#[must_use]
pub struct Study {
    graphs: Vec<Graph>,
    options: Options,
    strategies: Vec<Strategy>,
    selections: Vec<Selection>,
    seeds: Vec<u64>,
    /// With the digest of its file.
    recording: Option<(Arc<Recording>, String)>,
    takes_only_best: bool,
}

impl Study {
    /// One search of each graph, with these options. Their budget, or else a minute, is for each search.
    pub fn new(graphs: &[Graph], options: &Options) -> Study {
        Study {
            graphs: graphs.to_vec(),
            options: options.clone().budget(options.budget.unwrap_or(USUAL_BUDGET)),
            strategies: vec![Strategy::Symbolic],
            selections: vec![Selection::all()],
            seeds: vec![options.seed],
            recording: None,
            takes_only_best: false,
        }
    }

    /// Tries each of these: `symbolic`, `concrete` or `enumerate`.
    pub fn strategies(self, names: &[impl AsRef<str>]) -> Result<Study> {
        let find = |name: &str| {
            let found = STRATEGIES.into_iter().find(|strategy| strategy.name().eq_ignore_ascii_case(name.trim()));
            found.ok_or_else(|| invalid(format!("a strategy is symbolic, concrete or enumerate, not {name:?}")))
        };
        Ok(Study { strategies: names.iter().map(|name| find(name.as_ref())).collect::<Result<_>>()?, ..self })
    }

    /// Tries each of these sets of pruners: `all`, `none`, `sound`, `only:NAME`, `without:NAME`, or `each`, which
    /// stands for leaving out each in turn.
    pub fn pruners(self, sets: &[impl AsRef<str>]) -> Result<Study> {
        let selections = sets.iter().map(|set| Selection::parse(set.as_ref(), &self.options.method));
        Ok(Study { selections: selections.collect::<Result<Vec<_>>>()?.concat(), ..self })
    }

    /// Tries each of these seeds.
    pub fn seeds(self, seeds: &[u64]) -> Study {
        Study { seeds: seeds.to_vec(), ..self }
    }

    /// Holds each search to the candidates in a file that `superopt record` wrote, and takes their times from there.
    pub fn replay(self, recording: impl AsRef<Path>) -> Result<Study> {
        let path = recording.as_ref();
        let bytes = fs::read(path).map_err(|cause| Error::io("read", path, cause))?;
        let recording = recording::parse(&bytes).map_err(|error| Error::from_lab(error).in_file(path))?;
        Ok(Study { recording: Some((Arc::new(recording), digest(&bytes))), takes_only_best: false, ..self })
    }

    /// Searches the whole space and times nothing, but tells the pruners each graph's best time in a recording.
    pub fn best_from(self, recording: impl AsRef<Path>) -> Result<Study> {
        Ok(Study { takes_only_best: true, ..self.replay(recording)? })
    }

    /// Does the searches that the folder does not have yet, writes its results, and gives a table of them.
    pub fn run(&self, folder: impl AsRef<Path>) -> Result<String> {
        let folder = folder.as_ref();
        let records = self.complete(folder, |_| true)?;
        save_results(folder, &records, page::html(&records)).map_err(Error::from_lab)?;
        Ok(table::summary(&records))
    }

    /// The names of the runs that the folder lacks.
    pub(crate) fn pending(&self, folder: &Path) -> Result<Vec<String>> {
        let runs = self.runs()?;
        claim(folder).map_err(Error::from_lab)?;
        Ok(runs.into_iter().map(|(run, _)| run.name).filter(|name| read(folder, name).is_none()).collect())
    }

    /// The records of the runs with the wanted names, which are done unless the folder has them.
    pub(crate) fn complete(&self, folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Record>> {
        crate::optimize::require_z3()?;
        let runs = self.runs()?;
        claim(folder).map_err(Error::from_lab)?;
        let complete = |(at, (run, options)): (usize, &(Run, Options))| {
            let known = read(folder, &run.name);
            let (graph, strategy) = (printable(&run.graph.name), options.method.strategy.name());
            let label = format!("{graph}, {strategy}, {}, seed {}", run.pruners, options.seed);
            let note = if known.is_some() { " (done before)" } else { "" };
            (self.options.observer)(&crate::Event(&Event::Activity(format!(
                "{} of {}: {label}{note}",
                at + 1,
                runs.len()
            ))));
            known.map_or_else(|| execute(run, options, folder), Ok)
        };
        runs.iter().enumerate().filter(|(_, (run, _))| is_wanted(&run.name)).map(complete).collect()
    }

    fn runs(&self) -> Result<Vec<(Run<'_>, Options)>> {
        let mut runs: Vec<(Run, Options)> = Vec::new();
        for graph in &self.graphs {
            require_plain(graph)?;
            let recorded = self
                .recording
                .as_ref()
                .map(|(recording, _)| Recorded::new(recording, &graph.inner, self.takes_only_best));
            let (recorded, text) = (recorded.transpose().map_err(Error::from_lab)?, graph.to_json());
            for &strategy in &self.strategies {
                for (selection, &seed) in
                    self.selections.iter().flat_map(|own| self.seeds.iter().map(move |seed| (own, seed)))
                {
                    let mut options = self.options.clone().seed(seed);
                    options.method.strategy = strategy;
                    selection.apply(&mut options.method);
                    let name = self.name(&text, &selection.label, &options);
                    if runs.iter().all(|(run, _)| run.name != name) {
                        let (pruners, recorded) = (&selection.label, recorded.clone());
                        runs.push((Run { name, graph: &graph.inner, pruners, recorded }, options));
                    }
                }
            }
        }
        Ok(runs)
    }

    /// Sealing adds the generator's version. Parts from outside are known by the program that they are in.
    fn name(&self, graph: &str, pruners: &str, options: &Options) -> String {
        let Options { target, budget, tune, seed, numerics, rules, method, .. } = options;
        let custom = Vec::from_iter(
            method.pruners.iter().map(|own| &own.name).chain(method.cost_model.iter().map(|own| &own.name)),
        );
        let built =
            std::env::current_exe().and_then(|path| path.metadata()?.modified()).ok().filter(|_| !custom.is_empty());
        let disabled = Vec::from_iter(method.disabled.iter().map(|pruner| pruner.name));
        let rules = Vec::from_iter(rules.iter().map(|rule| &rule.text));
        let timing = (
            target.map(|target| target.arch()),
            tune,
            self.recording.as_ref().map(|(_, digest)| (digest, self.takes_only_best)),
        );
        let key = (
            graph,
            method.strategy.name(),
            pruners,
            disabled,
            custom,
            built,
            rules,
            timing,
            budget,
            seed,
            numerics.inner(),
        );
        digest(&seal(&key).unwrap_or_default())[..16].to_owned()
    }
}

impl fmt::Debug for Study {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Study").field("graphs", &self.graphs).finish_non_exhaustive()
    }
}

/// Does a run for the recording's card or else for the one that is present, and saves its record.
fn execute(run: &Run, options: &Options, folder: &Path) -> Result<Record> {
    let (target, device) = match &run.recorded {
        Some(Recorded { recording, .. }) => {
            let is_other = options.target.is_some_and(|target| target.arch() != recording.card.arch);
            let target =
                recording.card.target().filter(|_| !is_other && recording.numerics == options.numerics.inner());
            (target.ok_or_else(|| invalid("the recording is of another target, or of other numerics"))?, None)
        }
        None => {
            let (target, device) = hardware(options);
            (target, device.ok())
        }
    };
    let record = run.execute(device, |start| settings(options, target.clone(), start));
    record.and_then(|record| save(folder, &record).map(|()| record)).map_err(Error::from_lab)
}

/// Writes a recording of the graphs. Unless `options` tunes, times are made up.
pub(crate) fn record(graphs: &[Graph], options: &Options, extent: [usize; 2], path: &Path) -> Result<Recording> {
    graphs.iter().try_for_each(require_plain)?;
    if path.symlink_metadata().is_ok() {
        return Err(Error::io("write", path, "it exists; move it, or choose another name"));
    }
    let (target, device) = hardware(options);
    let device = options.tune.then_some(device).transpose().map_err(|why| Error::new(ErrorKind::Unavailable, why))?;
    let graphs = Vec::from_iter(graphs.iter().map(|graph| &*graph.inner));
    recording::make(&graphs, device.as_ref(), &settings(options, target, Instant::now()), extent, path)
        .map_err(Error::from_lab)
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

fn require_plain(graph: &Graph) -> Result<()> {
    let is_plain = graph.inner.dims().is_empty() && graph.inner.in_place().is_empty();
    let cause = || format!("{:?} has dims or in_place, and only graphs without them can be studied", graph.name());
    is_plain.then_some(()).ok_or_else(|| Error::new(ErrorKind::Unsupported, cause()))
}
