//! The plans that general rules find for programs that are in no benchmark.

use crate::bounded;
use superopt_ir::family::{Engine, Merge, Schedule};
use superopt_ir::recipe::Recipe;
use superopt_ir::target::{Arch, Target};
use superopt_search::{Settings, optimize};

/// The cost model's choice for bf16 inputs, given as `NAME SHAPE`, and nodes, given as `NAME OP INPUTS [ATTRIBUTES]`.
fn plan(arch: Arch, inputs: &[&str], nodes: &[&str]) -> Recipe {
    let input = |text: &&str| {
        let (name, shape) = text.split_once(' ').unwrap();
        format!(r#"{{"name": "{name}", "shape": [{shape}], "dtype": "bf16"}}"#)
    };
    let node = |text: &&str| {
        let words: Vec<&str> = text.splitn(4, ' ').collect();
        let (inputs, attributes) = (Vec::from_iter(words[2].split(',')), words.get(3).unwrap_or(&""));
        format!(r#"{{"name": "{}", "op": "{}", "inputs": {inputs:?}, {attributes}}}"#, words[0], words[1])
    };
    let [inputs, nodes] = [Vec::from_iter(inputs.iter().map(input)), Vec::from_iter(nodes.iter().map(node))];
    let text = format!(r#"{{"inputs": [{}], "nodes": [{}], "outputs": ["y"]}}"#, inputs.join(","), nodes.join(","));
    let graph = superopt_graph::parse(text.as_bytes(), "test").unwrap();
    let outcome = optimize(&graph, &Settings::new(Target::typical(arch)), None).unwrap();
    assert_eq!((outcome.search.faults, outcome.proof.not_proved), (vec![], vec![]));
    outcome.recipe
}

fn schedules(recipe: &Recipe) -> Vec<&Schedule<u64>> {
    recipe.instances.iter().flat_map(|instance| instance.mapping.schedules.iter().flatten()).collect()
}

/// Both targets get one fusion with this many dots on their best tensor-core instruction.
fn assert_fused(dots: usize, inputs: &[&str], nodes: &[&str]) {
    for (arch, engine) in [(Arch::Sm90a, Engine::Wgmma), (Arch::Sm80, Engine::Mma)] {
        let recipe = plan(arch, inputs, nodes);
        let found: Vec<_> = schedules(&recipe).iter().map(|own| (own.engine, own.dots.len())).collect();
        assert_eq!((recipe.instances.len(), found), (1, vec![(engine, dots)]), "on {arch}");
    }
}

#[test]
fn an_epilogue_stays_with_its_product() {
    let inputs = ["x 3000,1000", "w 2568,1000", "b 2568", "r 3000,2568"];
    assert_fused(1, &inputs, &["p linear x,w,b", "a softplus p", "y mul a,r"]);
}

#[test]
fn any_function_may_lie_between_two_products() {
    let inputs = ["q 32,1500,32", "k 32,32,1400", "v 32,1400,96"];
    assert_fused(2, &inputs, &["s matmul q,k", "r relu s", "p mul r,r", "y matmul p,v"]);
}

#[test]
fn softmax_in_primitives_streams_between_two_products() {
    let inputs = ["q 32,1000,128", "k 32,128,1000", "v 32,1000,128"];
    let (max, sum) = (r#"m max s "axes": [2], "keepdims": true"#, r#"t sum e "axes": [2], "keepdims": true"#);
    assert_fused(2, &inputs, &["s matmul q,k", max, "d sub s,m", "e exp d", sum, "p div e,t", "y matmul p,v"]);
}

#[test]
fn a_product_is_reduced_along_either_axis_without_reaching_memory() {
    for reduction in [r#"y logsumexp p "axes": [0]"#, r#"y max p "axes": [1]"#] {
        assert_fused(1, &["a 9000,256", "b 7000,256"], &["p linear a,b", reduction]);
    }
}

#[test]
fn a_norm_between_two_products_has_no_pass_of_its_own() {
    let inputs = ["x 16384,1536", "u 1536,1536", "r 16384,1536", "g 1536", "w 2048,1536"];
    let recipe = plan(Arch::Sm90a, &inputs, &["p linear x,u", "h add p,r", "n rms_norm h,g", "y linear n,w"]);
    let merge = |own: &Schedule<u64>| own.split.as_ref().map(|split| split.merge);
    let found: Vec<_> = schedules(&recipe).into_iter().map(|own| (own.engine, merge(own))).collect();
    assert_eq!(found, [(Engine::Wgmma, Some(Merge::NextKernel)), (Engine::Wgmma, None)]);
}

#[test]
fn operands_of_odd_pitch_are_copied_for_rings() {
    let product = |[m, k, n]: [u64; 3]| {
        let inputs = [("a", [m, k]), ("b", [k, n])].map(|(name, shape)| bounded::input(name, &shape, "bf16"));
        let nodes = [serde_json::json!({"name": "y", "op": "matmul", "inputs": ["a", "b"]})];
        bounded::case(serde_json::json!({"inputs": inputs, "nodes": nodes, "outputs": ["y"]}))
    };
    let outcome = superopt_search::optimize(&product([2051, 1001, 1503]).graph, &bounded::settings(), None).unwrap();
    assert!(outcome.predicted_us < 3.0 * outcome.floor_us, "{:?}", outcome.kernels);
    let has_rings =
        |recipe: &superopt_ir::recipe::Recipe| recipe.instances.iter().any(|own| own.description.contains("ring"));
    bounded::check_samples(&product([130, 251, 131]), &bounded::with_slow_plans(), 4, has_rings);
}
