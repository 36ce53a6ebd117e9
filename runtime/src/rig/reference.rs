//! The plain kernels that candidates are checked against, and the time that they may take.

use std::time::Duration;
use superopt_codegen::naive::{naive, predicted_us};
use superopt_graph::Graph;
use superopt_ir::Numerics;
use superopt_ir::launch::Plan;
use superopt_ir::target::Target;

/// What the answers for all kinds of inputs may take together: the budget, within these bounds.
const ALLOWANCE: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(10));
/// Under a budget, a reference is not run if one answer is predicted to take longer than both it and this.
const LONGEST_ANSWER: Duration = Duration::from_secs(6);

/// The plans that give the right answer, and how far from it a candidate may be.
pub struct Reference {
    /// With every float in f32.
    pub exact: Plan,
    /// Rounding may decide an order, and `exact` marks the results that hang on it.
    pub has_ties: bool,
    pub op_by_op: Plan,
    /// The predicted time of both plans, for one kind of inputs.
    pub seconds: f64,
    /// A kind of harsh inputs is left out if the answers would take longer than this with it.
    pub allowance: Duration,
}

impl Reference {
    pub fn of(graph: &Graph, target: &Target) -> Reference {
        let lowered = |graph: &Graph| {
            let mut program = superopt_graph::lower(graph, Numerics::Strict);
            program.tensors.iter_mut().for_each(|tensor| tensor.frozen = false);
            program
        };
        let (plain, marked) = (lowered(graph), graph.marking_ties().as_ref().map(lowered));
        let wide = marked.as_ref().unwrap_or(&plain);
        Reference {
            exact: naive(wide, target.arch, true),
            has_ties: marked.is_some(),
            op_by_op: naive(&plain, target.arch, false),
            seconds: 1e-6 * (predicted_us(wide, target) + predicted_us(&plain, target)),
            allowance: ALLOWANCE.1,
        }
    }

    /// The reference for a search with this budget, or why that is too short for one.
    pub fn within(self, budget: Option<Duration>) -> Result<Reference, String> {
        let Some(budget) = budget else { return Ok(self) };
        if self.seconds > budget.max(LONGEST_ANSWER).as_secs_f64() {
            return Err(format!(
                "the plain kernels that check candidates would take about {:.0} s, which is more than the budget",
                self.seconds
            ));
        }
        Ok(Reference { allowance: budget.clamp(ALLOWANCE.0, ALLOWANCE.1), ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use superopt_ir::target::Arch;

    fn of(shape: &str, node: &str) -> Reference {
        let text = format!(
            r#"{{"inputs": [{{"name": "x", "shape": {shape}, "dtype": "bf16"}}],
                "nodes": [{{"name": "y", {node}}}], "outputs": ["y"]}}"#
        );
        Reference::of(&superopt_graph::parse(text.as_bytes(), "test").unwrap(), &Target::typical(Arch::Sm90a))
    }

    #[test]
    fn only_a_reference_that_takes_many_seconds_is_refused_and_only_under_a_budget() {
        let (product, sum) =
            (r#""op": "matmul", "inputs": ["x", "x"]"#, r#""op": "sum", "inputs": ["x"], "axes": [1]"#);
        let runs =
            |reference: Reference, seconds: Option<u64>| reference.within(seconds.map(Duration::from_secs)).is_ok();
        assert!(runs(of("[4096, 4096]", product), Some(0)));
        assert!(!runs(of("[32768, 32768]", product), Some(1)));
        assert!(runs(of("[32768, 32768]", product), Some(3600)) && runs(of("[32768, 32768]", product), None));
        // The same bytes, summed by many warps and by one.
        assert!(runs(of("[65536, 65536]", sum), Some(1)) && !runs(of("[1, 4294967296]", sum), Some(1)));
    }
}
