//! `superopt study` and `superopt record`.

use super::dims::DimArguments;
use super::search::CommonArguments;
use super::{DONE, note, say};
use crate::study::record;
use crate::summary::printable;
use crate::{Error, ErrorKind, Graph, Options, Result, Study};
use std::path::PathBuf;
use superopt_search::Builtin;

#[derive(clap::Args)]
#[command(after_help = pruners())]
pub(super) struct Arguments {
    /// Graph files or ONNX models
    #[arg(required = true)]
    graphs: Vec<PathBuf>,
    /// The folder to write. The searches that it has already are not repeated
    #[arg(short, long, value_name = "DIR", default_value = "out/study")]
    output: PathBuf,
    /// Any of symbolic, concrete and enumerate
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "symbolic")]
    strategies: Vec<String>,
    /// Any of all, none, sound, only:NAME, without:NAME, and each for leaving out each in turn
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "all")]
    pruners: Vec<String>,
    /// The seeds to search with
    #[arg(long, alias = "seed", value_name = "LIST", value_delimiter = ',', default_value = "0")]
    seeds: Vec<u64>,
    /// Searches only the candidates of this recording, and takes their times from it
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// Times nothing, but tells the pruners each graph's best time in this recording
    #[arg(long, value_name = "FILE", conflicts_with = "replay")]
    best_from: Option<PathBuf>,
    /// Lets the cost model choose, and times nothing
    #[arg(long, conflicts_with = "replay")]
    no_tune: bool,
    #[command(flatten)]
    dims: DimArguments,
    #[command(flatten)]
    common: CommonArguments,
    /// Only lists the runs that the folder lacks
    #[arg(long)]
    pending: bool,
    /// Only does this one of those runs, and writes its file in DIR/runs
    #[arg(long, value_name = "RUN", conflicts_with = "pending")]
    only: Option<String>,
}

#[derive(clap::Args)]
pub(super) struct RecordArguments {
    /// Graph files or ONNX models, which share the budget
    #[arg(required = true)]
    graphs: Vec<PathBuf>,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The most instances to draw from each family
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    draws: u16,
    /// The most rounds that then add the neighbours of the fastest
    #[arg(long, value_name = "N", default_value_t = 16)]
    rounds: u16,
    /// Seeds the draws and the test data
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Needs no GPU, and makes the times up
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    dims: DimArguments,
    #[command(flatten)]
    common: CommonArguments,
}

fn pruners() -> String {
    let line = |own: Builtin| {
        format!(
            "\n  {:15} {:10} {} {}",
            own.name,
            if own.is_sound { "sound" } else { "heuristic" },
            own.unit,
            own.removes
        )
    };
    format!(
        "The budget is for each search, and is 60 seconds unless given.\n\nPruners:{}",
        Builtin::ALL.map(line).concat()
    )
}

fn load(paths: &[PathBuf], dims: &DimArguments, common: &CommonArguments) -> Result<(Vec<Graph>, Options)> {
    let graphs = paths.iter().map(|path| dims.load(path)).collect::<Result<_>>()?;
    Ok((graphs, common.options()?.on_event(|event| note(printable(&event.to_string())))))
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    let Arguments { output, strategies, pruners, seeds, .. } = arguments;
    let (graphs, options) = load(&arguments.graphs, &arguments.dims, &arguments.common)?;
    let study = Study::new(&graphs, &options.tune(!arguments.no_tune)).strategies(strategies)?.pruners(pruners)?;
    let study = arguments.replay.iter().try_fold(study.seeds(seeds), Study::replay)?;
    let study = arguments.best_from.iter().try_fold(study, Study::best_from)?;
    match &arguments.only {
        None if arguments.pending => study.pending(output)?.iter().try_for_each(say)?,
        None => say(format_args!("{}\nwrote {}", study.run(output)?, output.display()))?,
        Some(run) if study.complete(output, |name| name == run)?.is_empty() => {
            let cause = format!("this study, in this build of superopt, has no run called {run:?}");
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        Some(_) => {}
    }
    Ok(DONE)
}

pub(super) fn record_main(arguments: &RecordArguments) -> Result<u8> {
    let RecordArguments { output, draws, rounds, seed, dry_run, .. } = arguments;
    let (graphs, options) = load(&arguments.graphs, &arguments.dims, &arguments.common)?;
    let recording = record(&graphs, &options.seed(*seed).tune(!dry_run), [*draws, *rounds].map(usize::from), output)?;
    for (graph, section) in graphs.iter().zip(&recording.sections) {
        let (name, count, plans) = (printable(graph.name()), section.candidates(), section.plans.len());
        say(format_args!(
            "{name}: {count} candidates of {plans} plans, {} draws, {} rounds, {:.1} s",
            section.draws, section.rounds, section.seconds
        ))?;
    }
    say(format_args!("wrote {}", output.display())).map(|()| DONE)
}
