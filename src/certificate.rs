//! `certificate.json`, and the kernels that follow from it.

use crate::error::{Error, ErrorKind, Result};
use crate::optimized::Optimized;
use crate::sealed::digest;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use superopt_codegen::generate::{generate, witnesses};
use superopt_codegen::wrap::Parts;
use superopt_graph::{Graph, Lowering, lower_by};
use superopt_ir::launch::Plan;
use superopt_ir::recipe::{Recipe, Witness};
use superopt_ir::rule::parse_rules;
use superopt_ir::target::Target;
use superopt_ir::{Numerics, normalise};
use superopt_verify::{Kernels, Layer, Proof, Subject};

pub(crate) const FILE: &str = "certificate.json";
const VERSION: u64 = 1;
pub(crate) const GENERATOR: &str = concat!("superopt ", env!("CARGO_PKG_VERSION"), " ", env!("SUPEROPT_FINGERPRINT"));

/// What depends on the generator is parsed late, so that failing to can be put down to the certificate's age.
#[derive(Deserialize)]
pub(crate) struct Certificate {
    pub generator: String,
    kernel_sha256: String,
    graph: Box<RawValue>,
    pub numerics: Numerics,
    target: Value,
    /// Those that the derivations use, as lines of a rule file.
    rules: Vec<String>,
    /// One for each plain graph that the graph comes down to.
    recipes: Box<RawValue>,
}

/// What this build makes of a certificate.
pub(crate) struct Generated {
    pub target: Target,
    /// Nothing for a plain graph.
    pub parts: Option<Parts>,
    pub each: Vec<Part>,
    /// That of the whole graph.
    pub plan: Plan,
}

/// The kernels of one plain graph.
pub(crate) struct Part {
    pub recipe: Recipe,
    pub plan: Plan,
    witnesses: Vec<Witness>,
    pub proof: Proof,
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

pub(crate) fn broken(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Refuted, cause)
}

/// The emitter asserts what the search guarantees, and a forged certificate may break more of that than is checked.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let cause = cause.unwrap_or_default();
        Err(broken(format!("the certificate describes kernels that cannot be generated: {cause}")))
    })
}

impl Certificate {
    pub fn read(folder: &Path) -> Result<Certificate> {
        #[derive(Deserialize)]
        struct Header {
            version: u64,
        }
        let path = &folder.join(FILE);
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

    pub fn is_of_this_build(&self) -> bool {
        self.generator == GENERATOR
    }

    /// Whether this is the text of `kernel.cu` that it was written with.
    pub fn certifies(&self, source: impl AsRef<[u8]>) -> bool {
        digest(source.as_ref()) == self.kernel_sha256
    }

    pub fn waits_first(&self) -> bool {
        self.target["wait_first"] == true
    }

    pub fn graph(&self) -> Result<Graph> {
        superopt_graph::parse(self.graph.get().as_bytes(), "graph")
            .map_err(|cause| broken(format!("graph: the certificate's graph is not valid: {cause}")))
    }

    /// Proves all layers but those of the kernels, and generates the kernels. No search is run.
    pub fn generate(&self, graph: &Graph) -> Result<Generated> {
        crate::optimize::require_z3()?;
        let unread = |layer: &str, cause| broken(format!("{layer}: {FILE} cannot be read: {cause}"));
        let target = Target::deserialize(&self.target).map_err(|cause| unread("target", cause))?;
        let recipes: Vec<Recipe> =
            serde_json::from_str(self.recipes.get()).map_err(|cause| unread("recipes", cause))?;
        let rules = parse_rules(&self.rules.join("\n"), &[]).map_err(|cause| broken(format!("rules: {cause}")))?;
        guarded(|| {
            let parts = crate::parts::of(graph).map_err(|cause| broken(format!("graph: {cause}")))?;
            let plain =
                parts.as_ref().map_or(vec![graph], |parts| parts.opened.iter().map(|part| &part.graph).collect());
            if plain.len() != recipes.len() {
                return Err(broken(format!("graph: it needs {} recipe(s), and has {}", plain.len(), recipes.len())));
            }
            let part = |(graph, recipe): (&Graph, Recipe)| {
                let prove = |lowering| {
                    let (input, numerics) = (&normalise(&lower_by(lowering, graph, self.numerics)), self.numerics);
                    Proof::of_recipe(Subject { input, numerics, rules: &rules, recipe: &recipe, target: &target })
                };
                let proof = prove(Lowering::Current).or_else(|fault| match fault.layer {
                    Layer::Derivation => prove(Lowering::Released).map_err(|_| fault),
                    _ => Err(fault),
                });
                let proof = proof.map_err(broken)?;
                let plan = generate(&recipe, &target).map_err(|cause| broken(format!("schedule: {cause}")))?;
                let witnesses = witnesses(&recipe, &target).map_err(broken)?;
                Ok(Part { recipe, plan, witnesses, proof })
            };
            let each = plain.into_iter().zip(recipes).map(part).collect::<Result<Vec<_>>>()?;
            let plans = Vec::from_iter(each.iter().map(|part| &part.plan));
            let plan = match &parts {
                Some(parts) => parts.join(graph, &plans).map_err(|cause| broken(format!("cuts: {cause}")))?,
                None => plans[0].clone(),
            };
            Ok(Generated { target, parts, each, plan })
        })
    }
}

impl Generated {
    /// Completes each part's proof.
    pub fn with_kernels(self) -> Result<Generated> {
        let prove = |part: Part| {
            let kernels = Kernels { plan: &part.plan, witnesses: &part.witnesses };
            Ok(Part { proof: part.proof.with_kernels(&part.recipe, kernels).map_err(broken)?, ..part })
        };
        Ok(Generated { each: guarded(|| self.each.into_iter().map(prove).collect())?, ..self })
    }
}
