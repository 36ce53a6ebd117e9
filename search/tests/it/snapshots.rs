//! What the search makes of small graphs, as text: terms, plans and tile programs. `make snapshots` refreshes them.

use std::fmt::Write;
use std::path::Path;
use superopt_codegen::emit::emit;
use superopt_ir::target::{Arch, Target};
use superopt_search::{Settings, optimize};

fn shown(path: &str, arch: Arch) -> String {
    let graph = superopt_graph::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap();
    let target = Target::typical(arch);
    let outcome = optimize(&graph, &Settings::new(target.clone()), None).unwrap();
    let mut text = format!("# terms\n{}\n# plan\n", outcome.recipe.program);
    for kernel in &outcome.kernels {
        writeln!(text, "{}: {}", kernel.fuses.join(", "), kernel.family).unwrap();
    }
    for instance in &outcome.recipe.instances {
        let emitted = emit(instance, &target).unwrap();
        text.extend((0..emitted.kernels.len()).map(|at| format!("\n# tiles\n{}", emitted.show_tiles(at))));
    }
    text
}

#[test]
fn plans_are_as_recorded() {
    let cases = [
        ("gated_pair", Arch::Sm90a),
        ("causal_ragged", Arch::Sm90a),
        ("causal_ragged", Arch::Sm80),
        ("column_means", Arch::Sm90a),
        ("filled_window", Arch::Sm90a),
        ("odd_rows", Arch::Sm90a),
        ("one_query", Arch::Sm90a),
        ("projected_loss", Arch::Sm90a),
    ];
    for (name, arch) in cases {
        insta::assert_snapshot!(format!("{name}_{arch}"), shown(&format!("tests/graphs/{name}.json"), arch));
    }
}

#[test]
fn the_architecture_shows_its_example_as_it_is() {
    let page = include_str!("../../../docs/architecture.md");
    let text = shown("../examples/rmsnorm_linear.json", Arch::Sm90a);
    for section in text.split("\n# ").filter(|section| !section.starts_with("plan")) {
        let mut lines = section.lines().skip(1).map(str::trim);
        assert_eq!(lines.find(|line| !page.contains(line)), None, "docs/architecture.md lacks a line of:\n{section}");
    }
}
