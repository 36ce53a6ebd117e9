//! Proves an output folder afresh: nothing in it is believed, and no search is run.

use crate::certificate::{Certificate, GENERATOR, Generated, broken, guarded};
use crate::error::{Error, ErrorKind, Result};
use crate::optimized::{GRAPH_FILE, PLAN_FILE, WEIGHTS_FILE};
use crate::report::{self, Manifest};
use crate::stored;
use std::fs::{self, File};
use std::path::Path;
use superopt_codegen::cuda;
use superopt_graph::Graph;
use superopt_ir::launch::Plan;
use superopt_verify::Proof;

/// Where another build's folder is as it was written, but not as this build would write it, that is left open.
pub(crate) fn check(folder: &Path) -> Result<Proof> {
    let _lock = crate::folder::lock(folder, File::lock_shared);
    let certificate = Certificate::read(folder)?;
    let manifest = folder.join(report::FILE).exists().then(|| Manifest::read(folder)).transpose()?;
    let code = [read(folder, "kernel.cu")?, read(folder, "kernel.h")?];
    let mut proof = match prove(folder, &certificate, &code) {
        Err(Doubt::Age(cause)) if certificate.is_of_this_build() => return Err(broken(cause)),
        Err(Doubt::Age(cause)) => Proof { not_proved: vec![age(&certificate, &cause)], ..Proof::default() },
        Err(Doubt::Wrong(error)) => return Err(error),
        Ok(proof) => proof,
    };
    if !certificate.certifies(&code[0]) {
        return Err(broken("files: kernel.cu does not have the certificate's hash"));
    }
    match manifest {
        Some(manifest) => {
            let header =
                (manifest.files.get("kernel.h") != Some(&crate::sealed::digest(&code[1]))).then_some("kernel.h");
            if let Some(name) = stored::first_changed(folder, &manifest)?.or(header) {
                return Err(broken(format!("files: {name} is not as superopt wrote it")));
            }
            proof.passed.push("checksums: the graph, plan and weights that are here are as report.json lists".into());
        }
        None => {
            let unread = [WEIGHTS_FILE].into_iter().chain(stored::plan(folder).is_none().then_some(PLAN_FILE));
            let unknown = unread.filter(|name| folder.join(name).exists());
            proof.not_proved.extend(unknown.map(|name| format!("checksums: without report.json, {name} has none")));
        }
    }
    Ok(proof)
}

enum Doubt {
    /// An honest folder of another build may give this.
    Age(String),
    Wrong(Error),
}

impl From<Error> for Doubt {
    fn from(error: Error) -> Doubt {
        if error.kind() == ErrorKind::Refuted { Doubt::Age(error.to_string()) } else { Doubt::Wrong(error) }
    }
}

fn age(certificate: &Certificate, cause: &str) -> String {
    format!("{cause} (the folder was written by {:?}, and this is {GENERATOR:?})", certificate.generator)
}

fn read(folder: &Path, name: &str) -> Result<Vec<u8>> {
    fs::read(folder.join(name)).map_err(|cause| Error::io("read", &folder.join(name), cause))
}

fn prove(folder: &Path, certificate: &Certificate, code: &[Vec<u8>; 2]) -> std::result::Result<Proof, Doubt> {
    let wrong = |cause: &str| Doubt::Wrong(broken(format!("files: {cause}")));
    let graph = certificate.graph()?;
    let programs = certificate.programs()?;
    let subject =
        if programs.is_some() { "the certificate's programs" } else { "the code that loading the folder builds" };
    let generated = certificate.generate(&graph, programs)?;
    let difference = guarded(|| Ok(difference(&graph, &generated.plan, code)))?;
    if let Some(cause) = difference.as_ref().filter(|_| certificate.is_of_this_build()) {
        let changed =
            if certificate.certifies(cuda::source(&generated.plan, &graph.name)) { "file" } else { "certificate" };
        return Err(wrong(&format!("{cause}; the {changed} was changed")));
    }
    // These two are what loading the folder runs. A folder that is only to be compiled need not keep them.
    let (text, copy) = (graph.to_json(), folder.join(GRAPH_FILE));
    if copy.exists() && !superopt_graph::load(&copy).is_ok_and(|own| own.to_json() == text) {
        return Err(wrong(&format!("{GRAPH_FILE} is not the certificate's graph")));
    }
    let is_due = certificate.is_of_this_build() && folder.join(PLAN_FILE).exists();
    if stored::plan(folder).map_or(is_due, |(own, found)| own != text || found.outcome.plan != generated.plan) {
        return Err(wrong(&format!("{PLAN_FILE} does not hold the kernels that the certificate generates")));
    }

    let Generated { parts, each, closed, plan, .. } = match generated.with_kernels() {
        // The fault is in the folder's very text.
        Err(error) if difference.is_none() => return Err(Doubt::Wrong(error)),
        proved => proved?,
    };
    let mut whole = Proof::default();
    each.iter().for_each(|part| whole.absorb(part.proof.clone()));
    let each = Vec::from_iter(each.iter().map(|part| (&part.recipe, &part.plan)));
    if let Some(parts) = &parts {
        whole = guarded(|| Ok(crate::parts::with_wrapping(whole, (&graph, parts), &each, (&closed, &plan))))?;
    }
    match difference {
        None => whole.proved.push("files: kernel.cu and kernel.h are what the certificate generates".into()),
        Some(cause) => {
            let cause = format!("files: {cause}; what is proved is {subject}");
            whole.not_proved.push(age(certificate, &cause));
        }
    }
    Ok(whole)
}

/// Where `kernel.cu` or `kernel.h` first differs from the plan's.
fn difference(graph: &Graph, plan: &Plan, code: &[Vec<u8>; 2]) -> Option<String> {
    let generated = [("kernel.cu", cuda::source(plan, &graph.name)), ("kernel.h", cuda::header(plan, &graph.name))];
    let ((name, generated), found) = generated.iter().zip(code).find(|((_, own), found)| own.as_bytes() != *found)?;
    let same = generated.bytes().zip(found).take_while(|(a, b)| a == *b);
    let line = 1 + same.filter(|(byte, _)| *byte == b'\n').count();
    Some(format!("from line {line}, {name} is not what the certificate generates"))
}
