//! A study's folder: a file for each run, and the results of them all.

use super::{Record, VERSION, results};
use crate::{Error, Result, write};
use std::fs;
use std::path::{Path, PathBuf};

/// Marks a folder as a study's, whose files may be replaced.
const MARKER: &str = "study.json";
const RUNS: &str = "runs";
const OUTPUTS: [&str; 3] = ["results.csv", "trace.jsonl", "study.html"];

fn path_of(folder: &Path, run: &str) -> PathBuf {
    folder.join(RUNS).join(run).with_extension("json")
}

/// A damaged record is as good as none.
pub fn read(folder: &Path, run: &str) -> Option<Record> {
    let record: Record = serde_json::from_slice(&fs::read(path_of(folder, run)).ok()?).ok()?;
    (record.version == VERSION && record.run == run).then_some(record)
}

/// Makes the folder a study's, unless that would put other files at risk.
pub fn claim(folder: &Path) -> Result<()> {
    let marker = format!("{{\"superopt study\": {VERSION}}}\n");
    if fs::read(folder.join(MARKER)).ok().as_deref() != Some(marker.as_bytes()) {
        if let Some(name) =
            [MARKER, RUNS].iter().chain(&OUTPUTS).find(|name| folder.join(name).symlink_metadata().is_ok())
        {
            return Err(Error::write(
                folder,
                format!("its {name} is not a study's; move it, or choose another folder"),
            ));
        }
        write(&folder.join(MARKER), marker.as_bytes())?;
    }
    fs::create_dir_all(folder.join(RUNS)).map_err(|cause| Error::write(folder, cause))
}

pub fn save(folder: &Path, record: &Record) -> Result<()> {
    write(&path_of(folder, &record.run), &serde_json::to_vec(record).expect("a record is plain data"))
}

pub fn save_results(folder: &Path, records: &[Record], page: String) -> Result<()> {
    let texts = [results::csv(records), results::trace(records), page];
    OUTPUTS.iter().zip(texts).try_for_each(|(name, text)| write(&folder.join(name), text.as_bytes()))
}
