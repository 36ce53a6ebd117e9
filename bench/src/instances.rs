//! The instances that the commands try.

use fastrand::Rng;
use std::any::Any;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use superopt_codegen::generate::witnesses;
use superopt_graph::Graph;
use superopt_ir::launch::Plan;
use superopt_ir::recipe::Recipe;
use superopt_ir::target::{Arch, Target};
use superopt_ir::thread::{Expr, Kernel, Stmt};
use superopt_search::{Outcome, Search, Settings};
use superopt_verify::{Error, Kernels, Proof};

pub const ARCHES: [Arch; 2] = [Arch::Sm90a, Arch::Sm80];
/// Draws for each sample, in the hope of a family that has not come up yet.
const DRAWS: usize = 4;

/// A GPU with so few multiprocessors that small graphs get persistent blocks too.
pub fn small_target(arch: Arch) -> Target {
    Target { multiprocessors: 4, ..Target::typical(arch) }
}

/// The cost model's winner, and up to `count` random instances that `suit`, of different families as far as there are any.
pub fn instances(
    graph: &Graph,
    settings: &Settings,
    count: usize,
    suit: impl Fn(&Recipe) -> bool,
) -> (Outcome, Vec<Recipe>) {
    let (mut search, mut rng) = (Search::new(graph, settings, count == 0), Rng::with_seed(settings.seed));
    let mut seen = BTreeSet::new();
    let draws = (0..count * DRAWS).map(|_| search.sample(&mut rng));
    let (new, repeated): (Vec<Recipe>, Vec<Recipe>) = draws.partition(|recipe| seen.insert(families(recipe)));
    (search.finish(None), new.into_iter().chain(repeated).filter(suit).take(count).collect())
}

/// Adds the layers of the kernels to a recipe's proof. `plan` need not be the recipe's own.
pub fn prove_kernels(proof: Proof, recipe: &Recipe, target: &Target, plan: &Plan) -> Result<Proof, Error> {
    proof.with_kernels(recipe, Kernels { plan, witnesses: &witnesses(recipe, target).unwrap_or_default() })
}

/// About how many statements the plan's warps run.
pub fn effort(plan: &Plan) -> u64 {
    fn of_body(body: &[Stmt]) -> u64 {
        let of_stmt = |stmt: &Stmt| match stmt {
            Stmt::For { to, step, body, .. } => {
                let mut end = 1;
                to.clone().change(&mut |part| end = if let Expr::I32(most) = part { end.max(*most) } else { end });
                u64::from((end as u32).div_ceil(*step)).saturating_mul(of_body(body))
            }
            _ => stmt.bodies().into_iter().map(of_body).max().unwrap_or(1),
        };
        body.iter().map(of_stmt).fold(0, u64::saturating_add)
    }
    let of_kernel =
        |kernel: &Kernel| u64::from(kernel.blocks * kernel.threads / 32).saturating_mul(of_body(&kernel.body));
    plan.launches.iter().map(|launch| of_kernel(&launch.kernel)).fold(0, u64::saturating_add)
}

/// The family and the sizes of each kernel.
pub fn describe(recipe: &Recipe) -> Vec<&str> {
    recipe.instances.iter().filter_map(|instance| instance.description.lines().last()).collect()
}

pub fn families(recipe: &Recipe) -> Vec<String> {
    describe(recipe)
        .into_iter()
        .map(|kernel| kernel.rsplit_once(':').map_or(kernel, |(family, _)| family).into())
        .collect()
}

/// What `work` gives, or the message of its panic.
pub fn survive<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    let text = |payload: Box<dyn Any + Send>| match payload.downcast::<String>() {
        Ok(text) => *text,
        Err(payload) => payload.downcast_ref::<&str>().copied().unwrap_or("a panic").into(),
    };
    catch_unwind(AssertUnwindSafe(work)).map_err(text)
}
