//! What ptxas makes of the kernels, which neither the proof nor the emulator sees.

use std::collections::BTreeSet;
use std::process::Command;
use superopt::{Candidate, CostModel, Graph, Options, Target};

const SIZES: [(&str, u64); 5] =
    [("depth_repeats", 8), ("depth2_repeats", 8), ("column_repeats", 8), ("overlap", 1), ("row_warps", 12)];

/// Prefers `wgmma` with `SIZES`, which give both products the same instruction.
struct EqualProducts;

impl CostModel for EqualProducts {
    fn name(&self) -> &str {
        "equal products"
    }

    fn predict_us(&self, candidate: &Candidate) -> f64 {
        let misses = SIZES.iter().filter(|&&wanted| candidate.sizes().all(|size| size != wanted)).count();
        if candidate.family().starts_with("wgmma") { 1.0 + misses as f64 } else { 1e6 }
    }
}

/// Of a norm and two products with an activation between them.
fn source(activation: &str) -> String {
    let graph = format!(
        r#"{{"inputs": [{{"name": "x", "shape": [65536, 64], "dtype": "bf16"}}, {{"name": "g", "shape": [64], "dtype": "bf16"}},
            {{"name": "up", "shape": [256, 64], "dtype": "bf16"}}, {{"name": "down", "shape": [64, 256], "dtype": "bf16"}}],
        "nodes": [{{"name": "n", "op": "layer_norm", "inputs": ["x", "g", "g"], "eps": 1e-6}},
            {{"name": "h", "op": "linear", "inputs": ["n", "up"]}}, {{"name": "a", "op": "{activation}", "inputs": ["h"]}},
            {{"name": "y", "op": "linear", "inputs": ["a", "down"]}}], "outputs": ["y"]}}"#
    );
    let options = Options::new().target(Target::Sm90a).tune(false).cache(false).cost_model(EqualProducts);
    superopt::optimize(&graph.parse::<Graph>().unwrap(), &options).unwrap().cuda_source()
}

fn disassembled(source: &str) -> String {
    let (folder, tools) = (tempfile::tempdir().unwrap(), crate::toolkit().join("bin"));
    std::fs::write(folder.path().join("kernel.cu"), source.replace("#include \"kernel.h\"", "")).unwrap();
    let run = |tool: &str, arguments: &str| {
        let output = Command::new(tools.join(tool)).args(arguments.split(' ')).current_dir(&folder).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    run("nvcc", "-cubin -gencode=arch=compute_90a,code=sm_90a kernel.cu");
    run("nvdisasm", "kernel.cubin")
}

#[test]
fn an_operand_that_is_filled_before_a_loop_keeps_its_registers() {
    let lefts = |source: &str| {
        let code = disassembled(source);
        let products = code.lines().filter(|line| line.contains("HGMMA"));
        BTreeSet::from_iter(products.map(|line| line.split(", ").nth(1).unwrap().to_owned())).len()
    };
    let source = source("relu");
    // Each product is four instructions.
    assert_eq!(lefts(&source), 8);
    assert!(lefts(&source.replace("op::keep_alive(", "(void)(")) < 8, "this ptxas has no such fault");
}

#[test]
fn no_element_of_an_activation_takes_a_branch() {
    let branches = |activation| disassembled(&source(activation)).matches("BSSY").count();
    let least = branches("relu");
    for activation in ["gelu", "erf", "softplus"] {
        assert!(branches(activation) <= least + 4, "{activation}");
    }
}
