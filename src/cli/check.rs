//! `superopt check`: proves an output folder afresh.

use super::{DONE, UNDECIDED, say};
use crate::summary::printable;
use crate::{Error, Result};
use std::path::{Path, PathBuf};
use superopt_verify::{Obligation, Proof};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// An output folder
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Also writes what Z3 was asked to this folder, for another solver: each file must be unsatisfiable
    #[arg(long, value_name = "DIR")]
    smtlib: Option<PathBuf>,
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    let proof = quietly(&arguments.folder)?;
    for (word, claims) in
        [("proved    ", &proof.proved), ("passed    ", &proof.passed), ("not proved", &proof.not_proved)]
    {
        claims.iter().try_for_each(|claim| say(format_args!("{word}  {}", printable(claim))))?;
    }
    if let Some(folder) = &arguments.smtlib {
        let count = write_obligations(folder, &proof.obligations).map_err(|cause| Error::io("write", folder, cause))?;
        say(format_args!("wrote {count} obligations to {}", folder.display()))?;
    }
    if proof.not_proved.is_empty() {
        say("the kernels are proved to compute the certificate's graph").map(|()| DONE)
    } else {
        say("nothing was found wrong, but the kernels are not wholly proved").map(|()| UNDECIDED)
    }
}

/// A panic on a forged certificate comes back as an error, so it need not be printed too.
fn quietly(folder: &Path) -> Result<Proof> {
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let checked = std::panic::catch_unwind(|| crate::check::check(folder));
    std::panic::set_hook(hook);
    checked.unwrap_or_else(|_| Err(crate::certificate::broken("the certificate's kernels cannot be printed")))
}

/// A file is named by its claim and its hash, so none with other contents is replaced.
fn write_obligations(folder: &Path, obligations: &[Obligation]) -> std::io::Result<usize> {
    std::fs::create_dir_all(folder)?;
    let mut written = std::collections::BTreeSet::new();
    for obligation in obligations {
        let words = obligation.name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let (stem, text) = (words.collect::<Vec<_>>().join("-"), obligation.to_string());
        let name = format!("{stem:.60}-{:.12}.smt2", crate::sealed::digest(text.as_bytes()));
        std::fs::write(folder.join(&name), text)?;
        written.insert(name);
    }
    Ok(written.len())
}
