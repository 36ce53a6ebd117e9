//! Reads an output folder back, and notices what was changed in it.

use crate::certificate::{self, Certificate};
use crate::error::{Error, ErrorKind, Result};
use crate::graph::Graph;
use crate::optimized::{Found, GRAPH_FILE, Optimized, PLAN_FILE, WEIGHTS_FILE};
use crate::rebuild::rebuild;
use crate::report::{self, Manifest};
use crate::sealed::{digest_file, unseal};
use serde_json::Value;
use std::fs::{self, File};
use std::path::Path;

pub(crate) fn read(folder: &Path) -> Result<Optimized> {
    let lock = crate::folder::lock(folder, File::lock_shared);
    let (options, manifest) = (report::options(folder)?, Manifest::read(folder)?);
    let refuse = |name, cause| Err(Error::new(ErrorKind::Invalid, cause).in_file(&folder.join(name)));
    if let Some(name) = first_changed(folder, &manifest)? {
        return refuse(name, "it is not as superopt wrote it: report.json has another checksum for it");
    }
    let mut graph = Graph::load(folder.join(GRAPH_FILE))?;
    if manifest.files.contains_key(WEIGHTS_FILE) {
        graph = graph.with_weights_from(&folder.join(WEIGHTS_FILE))?;
    }
    let report = fs::read(folder.join(report::FILE)).unwrap_or_default();
    let report: Value = serde_json::from_slice(&report).unwrap_or_default();
    match plan(folder) {
        Some((text, _)) if text != graph.to_json() => refuse(GRAPH_FILE, "it is not the graph that plan.bin computes"),
        Some((_, found)) => {
            let rebuilt = serde_json::from_value(report["rebuilt"].clone()).ok();
            Ok(Optimized::new(&graph, found, false).with_origin(rebuilt))
        }
        None => {
            let certificate = Certificate::read(folder)?;
            drop(lock);
            if certificate.graph().map_err(|error| error.in_file(folder))?.to_json() != graph.to_json() {
                return refuse(GRAPH_FILE, "it is not the certificate's graph");
            }
            rebuild(&graph, &certificate, &report, options).map_err(|error| error.in_file(folder))
        }
    }
}

/// What `plan.bin` holds, if this build wrote it: the text of a graph, and its search.
pub(crate) fn plan(folder: &Path) -> Option<(String, Found)> {
    unseal(&fs::read(folder.join(PLAN_FILE)).ok()?)
}

/// The first of the files that decide what `read` gives which is there, but not as it was written.
pub(crate) fn first_changed(folder: &Path, manifest: &Manifest) -> Result<Option<&'static str>> {
    // Weights that are not listed are the user's own, and are not read.
    let weights = manifest.files.contains_key(WEIGHTS_FILE).then_some(WEIGHTS_FILE);
    for name in [GRAPH_FILE, PLAN_FILE, certificate::FILE].into_iter().chain(weights) {
        let path = folder.join(name);
        let sum = || digest_file(&path).map_err(|cause| Error::io("read", &path, cause));
        if path.exists() && manifest.files.get(name) != Some(&sum()?) {
            return Ok(Some(name));
        }
    }
    Ok(None)
}
