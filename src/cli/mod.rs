//! The `superopt` command. It is public only for the binary and the Python package to call.

mod check;
mod dims;
mod doctor;
mod equiv;
mod rules;
mod run;
mod search;
mod study;

pub use superopt_runtime::offer_nvrtc_folder;
pub use superopt_runtime::rig::offer_command;

use crate::tiles::Tiles;
use crate::{Error, ErrorKind, Graph, Result, folder};
use clap::error::ContextKind;
use clap::{CommandFactory, Parser, Subcommand};
use dims::DimArguments;
use search::SearchArguments;
use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use superopt_codegen::cuda::symbol_prefix;
use superopt_runtime::rig;

/// The exit statuses.
const DONE: u8 = 0;
const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
const UNDECIDED: u8 = 3;

/// Turns a graph of tensor operators into tuned CUDA kernels.
#[derive(Parser)]
#[command(name = "superopt", version, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// The graph file or ONNX model to optimize
    #[arg(required = true)]
    graph: Option<PathBuf>,
    /// The folder to write [default: out/NAME]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Prints a form of the winner on standard output
    #[arg(long, value_name = "WHAT", conflicts_with = "json")]
    print: Option<Form>,
    #[command(flatten)]
    dims: DimArguments,
    #[command(flatten)]
    search: SearchArguments,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Form {
    /// What it computes, in index notation
    Terms,
    /// Each kernel's tile program
    Tiles,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a graph on tensors in safetensors files
    Run(run::Arguments),
    /// Proves afresh, from its certificate, that an output folder's kernels compute its graph
    Check(check::Arguments),
    /// Proves two graphs equal over the reals, or gives inputs on which they differ
    Equiv(equiv::Arguments),
    /// Lists the rewrite rules and proves each
    Rules(rules::Arguments),
    /// Compares strategies and pruners of the search, with plots
    Study(study::Arguments),
    /// Times a bounded space of candidates, for studies to replay without a GPU
    Record(study::RecordArguments),
    /// Says which GPU, driver, NVRTC and Z3 it finds, and how to get what is missing
    Doctor,
}

/// Runs the command, whose name is the first of `words`, and gives its exit status.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    let words: Vec<OsString> = words.into_iter().collect();
    if words.get(1).is_some_and(|word| word == rig::WORKER_ARGUMENT) {
        rig::serve();
    }
    let arguments = match Arguments::try_parse_from(words) {
        Ok(arguments) => arguments,
        // clap takes any second word for a misplaced command, as in `superopt optimize graph.json`.
        Err(usage) if usage.get(ContextKind::InvalidSubcommand).is_some() => {
            let commands = Vec::from_iter(Arguments::command().get_subcommands().map(|one| one.get_name().to_owned()));
            note(format_args!("error: give one GRAPH to optimize, or start with a command: {}", commands.join(", ")));
            return BAD_INPUT;
        }
        Err(usage) => {
            usage.print().ok();
            return if usage.use_stderr() { BAD_INPUT } else { DONE };
        }
    };
    let status = match arguments.command {
        Some(Command::Run(arguments)) => run::main(&arguments),
        Some(Command::Check(arguments)) => check::main(&arguments),
        Some(Command::Equiv(arguments)) => equiv::main(&arguments),
        Some(Command::Rules(arguments)) => rules::main(&arguments),
        Some(Command::Study(arguments)) => study::main(&arguments),
        Some(Command::Record(arguments)) => study::record_main(&arguments),
        Some(Command::Doctor) => doctor::main(),
        None => (arguments.dims.load(&arguments.graph.unwrap_or_default()))
            .and_then(|graph| main_job(&graph, arguments.output, arguments.print, &arguments.search)),
    };
    status.unwrap_or_else(|error| {
        note(format_args!("error: {error}"));
        match error.kind() {
            ErrorKind::Invalid | ErrorKind::Unsupported | ErrorKind::Io => BAD_INPUT,
            ErrorKind::Unavailable | ErrorKind::OutOfMemory | ErrorKind::Failed | ErrorKind::Refuted => FAILED,
            ErrorKind::Undecided => UNDECIDED,
        }
    })
}

fn main_job(graph: &Graph, output: Option<PathBuf>, print: Option<Form>, search: &SearchArguments) -> Result<u8> {
    let output = output.unwrap_or_else(|| Path::new("out").join(symbol_prefix(graph.name())));
    folder::check(&output)?;
    let optimized = search.optimize(graph)?;
    optimized.write(&output)?;
    let summary = format!("{optimized}\nwrote {}", output.display());
    if search.json {
        note(summary);
        say(optimized.report_json().trim_end())?;
    } else if let Some(form) = print {
        note(summary);
        let text = match form {
            Form::Terms => optimized.found.parts().iter().map(|part| part.recipe.program.to_string()).collect(),
            Form::Tiles => Tiles::new(&optimized.found).to_string(),
        };
        say(text.trim_end())?;
    } else {
        say(summary)?;
    }
    Ok(DONE)
}

/// Prints a result. A reader that has stopped listening is no error.
fn say(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::io("write", Path::new("standard output"), cause))
        }
        _ => Ok(()),
    }
}

/// Prints progress or a complaint.
fn note(text: impl std::fmt::Display) {
    writeln!(std::io::stderr(), "{text}").ok();
}
