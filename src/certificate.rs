//! `certificate.json`, and its check: nothing in it is believed, and no search is run.

use crate::error::{Error, ErrorKind, Result};
use crate::optimized::{Found, GRAPH_FILE, Optimized, PLAN_FILE};
use crate::sealed::{digest, unseal};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use std::path::Path;
use superopt_codegen::{cuda, generate::generate, wrap::Parts};
use superopt_graph::launch::Plan;
use superopt_graph::recipe::Recipe;
use superopt_graph::rule::{Rule, parse_rules};
use superopt_graph::target::Target;
use superopt_graph::{Graph, Numerics, lower, normalise};
use superopt_verify::{Proof, Subject};

pub(crate) const FILE: &str = "certificate.json";
const VERSION: u64 = 1;
const GENERATOR: &str = concat!("superopt ", env!("CARGO_PKG_VERSION"), " ", env!("SUPEROPT_FINGERPRINT"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Certificate {
    #[serde(rename = "version")]
    _version: u64,
    generator: String,
    kernel_sha256: String,
    graph: Box<RawValue>,
    numerics: Numerics,
    target: Target,
    /// Those that the derivations use, as lines of a rule file.
    rules: Vec<String>,
    /// One for each plain graph that the graph comes down to.
    recipes: Vec<Recipe>,
}

pub(crate) fn json(optimized: &Optimized, kernel: &str) -> String {
    let found = &*optimized.found;
    let recipes: Vec<&Recipe> = found.parts().iter().map(|part| &part.recipe).collect();
    let mut rules: Vec<&String> = found.parts().iter().flat_map(|part| &part.proof.rules).collect();
    rules.sort_unstable();
    rules.dedup();
    let members = [
        ("version", VERSION.to_string()),
        ("generator", json!(GENERATOR).to_string()),
        ("kernel_sha256", json!(digest(kernel.as_bytes())).to_string()),
        ("graph", optimized.graph().to_json().trim_end().to_owned()),
        ("numerics", json!(found.numerics).to_string()),
        ("target", json!(found.target).to_string()),
        ("rules", format!("{:#}", json!(rules))),
        ("recipes", serde_json::to_string(&recipes).expect("a recipe prints as JSON")),
    ];
    let members = members.map(|(key, value)| format!("  \"{key}\": {}", value.replace('\n', "\n  ")));
    format!("{{\n{}\n}}\n", members.join(",\n"))
}

fn broken(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Refuted, cause)
}

/// Proves afresh that the folder's kernels compute the certificate's graph.
pub(crate) fn check(folder: &Path) -> Result<Proof> {
    crate::optimize::require_z3()?;
    let certificate = Certificate::read(&folder.join(FILE))?;
    let graph = superopt_graph::parse(certificate.graph.get().as_bytes(), "graph");
    let graph = graph.map_err(|cause| broken(format!("graph: the certificate's graph is not valid: {cause}")))?;
    let rules = parse_rules(&certificate.rules.join("\n"), &[]).map_err(|cause| broken(format!("rules: {cause}")))?;
    let parts = crate::parts::of(&graph).map_err(|cause| broken(format!("graph: {cause}")))?;
    let plain = parts.as_ref().map_or(vec![&graph], |parts| parts.opened.iter().map(|part| &part.graph).collect());
    if plain.len() != certificate.recipes.len() {
        return Err(broken(format!(
            "graph: it needs {} recipe(s), and has {}",
            plain.len(),
            certificate.recipes.len()
        )));
    }
    let proved = plain.iter().zip(&certificate.recipes).map(|(graph, recipe)| certificate.prove(graph, recipe, &rules));
    let (proofs, plans): (Vec<Proof>, Vec<Plan>) = proved.collect::<Result<_>>()?;
    certificate.compare_files(folder, &graph, &joined(&graph, parts.as_ref(), &plans)?)?;

    let mut whole = Proof::default();
    for (proof, plan) in proofs.into_iter().zip(&plans) {
        whole.absorb(proof.with_data_flow(plan).map_err(broken)?);
    }
    whole.not_proved.extend(parts.iter().flat_map(|parts| parts.not_proved(&graph)));
    whole.proved.push("files: kernel.cu and kernel.h are what the certificate generates".into());
    Ok(whole)
}

fn joined(graph: &Graph, parts: Option<&Parts>, plans: &[Plan]) -> Result<Plan> {
    let Some(parts) = parts else { return Ok(plans[0].clone()) };
    parts.join(graph, &Vec::from_iter(plans)).map_err(|cause| broken(format!("cuts: {cause}")))
}

impl Certificate {
    fn read(path: &Path) -> Result<Certificate> {
        #[derive(Deserialize)]
        struct Header {
            version: u64,
        }
        let bytes = std::fs::read(path).map_err(|cause| Error::io("read", path, cause))?;
        let header = serde_json::from_slice::<Header>(&bytes);
        match header.map_err(|cause| Error::new(ErrorKind::Invalid, format!("not a certificate: {cause}"))) {
            Ok(Header { version: VERSION }) => serde_json::from_slice(&bytes).map_err(broken),
            Ok(Header { version }) => {
                let cause =
                    format!("the certificate is of version {version}, and this superopt reads version {VERSION}");
                Err(Error::new(ErrorKind::Unsupported, cause))
            }
            Err(error) => Err(error),
        }
        .map_err(|error| error.in_file(path))
    }

    /// All layers but the data flow, and the plan that the recipe generates.
    fn prove(&self, graph: &Graph, recipe: &Recipe, rules: &[Rule]) -> Result<(Proof, Plan)> {
        let (input, target) = (&normalise(&lower(graph, self.numerics)), &self.target);
        let proof =
            Proof::of_recipe(Subject { input, numerics: self.numerics, rules, recipe, target }).map_err(broken)?;
        Ok((proof, generate(recipe, target).map_err(|cause| broken(format!("schedule: {cause}")))?))
    }

    fn compare_files(&self, folder: &Path, graph: &Graph, plan: &Plan) -> Result<()> {
        let source = cuda::source(plan, &graph.name);
        let is_as_certified = digest(source.as_bytes()) == self.kernel_sha256;
        let hint = match (is_as_certified, self.generator == GENERATOR) {
            (true, _) => "the file was changed".into(),
            (false, true) => "the certificate was changed".into(),
            (false, false) => format!("it was written by {:?}, and this is {GENERATOR:?}", self.generator),
        };
        for (name, generated) in [("kernel.cu", source), ("kernel.h", cuda::header(plan, &graph.name))] {
            let path = folder.join(name);
            let found = std::fs::read(&path).map_err(|cause| Error::io("read", &path, cause))?;
            if found != generated.as_bytes() {
                let same = generated.bytes().zip(found).take_while(|(a, b)| a == b);
                let line = 1 + same.filter(|(byte, _)| *byte == b'\n').count();
                return Err(broken(format!(
                    "files: from line {line}, {name} is not what the certificate generates; {hint}"
                )));
            }
        }
        if !is_as_certified {
            return Err(broken("files: kernel.cu does not have the certificate's hash"));
        }
        // These two are what loading the folder runs. A folder that is only to be compiled need not keep them.
        let (text, copy) = (graph.to_json(), folder.join(GRAPH_FILE));
        if copy.exists() && !superopt_graph::load(&copy).is_ok_and(|own| own.to_json() == text) {
            return Err(broken(format!("files: {GRAPH_FILE} is not the certificate's graph")));
        }
        let sealed = unseal::<(String, Found)>(&std::fs::read(folder.join(PLAN_FILE)).unwrap_or_default());
        match sealed.is_some_and(|(own, found)| own == text && found.outcome.plan != *plan) {
            true => Err(broken(format!("files: {PLAN_FILE} holds other kernels than the certificate generates"))),
            false => Ok(()),
        }
    }
}
