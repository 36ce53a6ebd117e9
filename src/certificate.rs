//! `certificate.json`, and the kernels that follow from it.

use crate::error::{Error, ErrorKind, Result};
use crate::optimized::Optimized;
use crate::programs::Programs;
use crate::sealed::digest;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use superopt_codegen::wrap::Parts;
use superopt_graph::{Graph, Lowering, lower_by};
use superopt_ir::launch::Plan;
use superopt_ir::recipe::{Recipe, Witness};
use superopt_ir::rule::parse_rules;
use superopt_ir::target::Target;
use superopt_ir::{Numerics, normalise};
use superopt_verify::{Kernels, Layer, Proof, Subject};

pub(crate) const FILE: &str = "certificate.json";
/// Version 1 has no programs.
const VERSION: u64 = 2;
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
    programs: Option<Box<RawValue>>,
}

/// What this build makes of a certificate.
pub(crate) struct Generated {
    pub target: Target,
    /// Nothing for a plain graph.
    pub parts: Option<Parts>,
    pub each: Vec<Part>,
    /// With parts, the plan of each box's padded graph.
    pub closed: Vec<Plan>,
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
    let graph = &optimized.graph().inner;
    let parts = crate::parts::of(graph).ok().flatten();
    let programs =
        Programs::generate(graph, parts.as_ref(), &recipes, &found.target).map(|own| ("programs", own.to_json()));
    let members =
        members.into_iter().chain(programs).map(|(key, value)| format!("  \"{key}\": {}", value.replace('\n', "\n  ")));
    format!("{{\n{}\n}}\n", Vec::from_iter(members).join(",\n"))
}

pub(crate) fn broken(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Refuted, cause)
}

/// The emitter asserts what the search guarantees, and a forged certificate may break more of that than is checked.
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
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
            Ok(Header { version: 1..=VERSION }) => serde_json::from_slice(&bytes).map_err(broken),
            Ok(Header { version }) => {
                let cause =
                    format!("the certificate is of version {version}, and this superopt reads versions 1 to {VERSION}");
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

    /// The programs that it holds. Those of another build may be of a form that this one does not read.
    pub fn programs(&self) -> Result<Option<Programs>> {
        match self.programs.as_ref().map(|own| Programs::from_json(own.get())).transpose() {
            Err(cause) if self.is_of_this_build() => Err(broken(format!("programs: {FILE} cannot be read: {cause}"))),
            read => Ok(read.unwrap_or_default()),
        }
    }

    /// Proves all layers but those of the kernels, which it generates unless they are given. No search is run.
    pub fn generate(&self, graph: &Graph, programs: Option<Programs>) -> Result<Generated> {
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
            let prove = |(graph, recipe): (&Graph, &Recipe)| {
                let prove = |lowering| {
                    let (input, numerics) = (&normalise(&lower_by(lowering, graph, self.numerics)), self.numerics);
                    Proof::of_recipe(Subject { input, numerics, rules: &rules, recipe, target: &target })
                };
                let proof = prove(Lowering::Current).or_else(|fault| match fault.layer {
                    Layer::Derivation => prove(Lowering::Released).map_err(|_| fault),
                    _ => Err(fault),
                });
                proof.map_err(broken)
            };
            let proofs = plain.into_iter().zip(&recipes).map(prove).collect::<Result<Vec<_>>>()?;
            let generate = || Programs::generate(graph, parts.as_ref(), &Vec::from_iter(&recipes), &target);
            let Programs { parts: each, closed, plan } = programs.map_or_else(generate, Ok).map_err(broken)?;
            let is_whole = each.len() == recipes.len()
                && parts.as_ref().map_or_else(|| each[0].0 == plan, |parts| parts.boxes.len() == closed.len())
                && each.iter().map(|(own, _)| own).chain([&plan]).all(|own| own.arch == target.arch);
            if !is_whole {
                return Err(broken("programs: they are not one plan for each recipe and box, on its target"));
            }
            let part = |((recipe, proof), (plan, witnesses))| Part { recipe, plan, witnesses, proof };
            let each = recipes.into_iter().zip(proofs).zip(each).map(part).collect();
            Ok(Generated { target, parts, each, closed, plan })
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
