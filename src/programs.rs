//! The programs that a certificate holds, so that checking it takes no generator.

use crate::table;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::Arc;
use superopt_codegen::generate::{generate, witnesses};
use superopt_codegen::wrap::Parts;
use superopt_graph::Graph;
use superopt_ir::launch::{Buffer, Launch, Plan};
use superopt_ir::recipe::{Recipe, Witness};
use superopt_ir::target::Target;
use superopt_ir::thread::Kernel;
use superopt_verify::on_deep_stack;

/// None of them is trusted.
pub(crate) struct Programs {
    /// For each recipe, its plan and what the tile programs of each of its instances store.
    pub parts: Vec<(Plan, Vec<Witness>)>,
    /// With `in_place` or `dims`, the plan of each box's padded graph.
    pub closed: Vec<Plan>,
    /// That of the whole graph.
    pub plan: Plan,
}

/// A plan without its launches, and those with a position in `Stored::kernels` for each kernel.
type StoredPlan = (Plan, Vec<(usize, Vec<Buffer>)>);

#[derive(Serialize, Deserialize)]
struct Stored {
    kernels: Vec<Arc<Kernel>>,
    parts: Vec<(StoredPlan, Vec<Witness>)>,
    closed: Vec<StoredPlan>,
    plan: StoredPlan,
}

impl Programs {
    /// What this build makes of recipes that have passed their proofs.
    pub fn generate(
        graph: &Graph,
        parts: Option<&Parts>,
        recipes: &[&Recipe],
        target: &Target,
    ) -> Result<Programs, String> {
        let part = |recipe: &&Recipe| Ok((generate(recipe, target)?, witnesses(recipe, target)?));
        let each: Result<Vec<_>, superopt_codegen::emit::TooLarge> = recipes.iter().map(part).collect();
        let each = each.map_err(|cause| format!("schedule: {cause}"))?;
        let plans = Vec::from_iter(each.iter().map(|(plan, _)| plan));
        let joined = parts.map(|parts| Ok((parts.closed(&plans)?, parts.join(graph, &plans)?))).transpose();
        let (closed, plan) =
            joined.map_err(|cause: String| format!("cuts: {cause}"))?.unwrap_or((Vec::new(), plans[0].clone()));
        Ok(Programs { parts: each, closed, plan })
    }

    pub fn to_json(&self) -> String {
        let (mut kernels, mut numbers) = (Vec::new(), HashMap::new());
        let mut store = |plan: &Plan| {
            let launches = plan.launches.iter().map(|Launch { kernel, buffers }| {
                let number = *numbers.entry(kernel.clone()).or_insert(kernels.len());
                kernels.extend((number == kernels.len()).then(|| kernel.clone()));
                (number, buffers.clone())
            });
            (Plan { launches: Vec::new(), ..plan.clone() }, launches.collect())
        };
        let parts = self.parts.iter().map(|(plan, witnesses)| (store(plan), witnesses.clone())).collect();
        let (closed, plan) = (self.closed.iter().map(&mut store).collect(), store(&self.plan));
        let stored = Stored { kernels, parts, closed, plan };
        on_deep_stack(|| table::flattened(serde_json::to_value(stored).expect("programs print as JSON")))
    }

    pub fn from_json(text: &str) -> Result<Programs, String> {
        let read = || serde_json::from_value(table::expanded(text)?).map_err(|cause| cause.to_string());
        let Stored { kernels, parts, closed, plan } = on_deep_stack(read)?;
        let restore = |(plan, launches): StoredPlan| {
            let launch = |(number, buffers): (usize, _)| Some(Launch { kernel: kernels.get(number)?.clone(), buffers });
            let launches = launches.into_iter().map(launch).collect::<Option<_>>().ok_or("a launch names no kernel")?;
            Ok::<Plan, String>(Plan { launches, ..plan })
        };
        Ok(Programs {
            parts: parts
                .into_iter()
                .map(|(plan, witnesses)| Ok((restore(plan)?, witnesses)))
                .collect::<Result<_, String>>()?,
            closed: closed.into_iter().map(restore).collect::<Result<_, _>>()?,
            plan: restore(plan)?,
        })
    }
}
