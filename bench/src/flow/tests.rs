//! What the data-flow proof proves, refutes and leaves open, on kernels that the generator made.

use crate::instances::{ARCHES, describe, instances, prove_kernels, small_target};
use rayon::prelude::*;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use superopt_codegen::generate::generate;
use superopt_codegen::naive::naive;
use superopt_graph::Graph;
use superopt_graph::testing::Case;
use superopt_ir::Numerics;
use superopt_ir::launch::{Buffer, Plan};
use superopt_ir::recipe::Recipe;
use superopt_ir::scalar::Func;
use superopt_ir::target::{Arch, Target};
use superopt_ir::thread::{Address, Expr, Note, Space, Stmt, Ty, WgmmaLeft};
use superopt_search::Settings;
use superopt_verify::{Claim, Finding, Proof, Verdict, data_flow};

fn graphs_in(folder: &str) -> Vec<Graph> {
    let entries = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder).read_dir().unwrap();
    entries.map(|entry| superopt_graph::load(&entry.unwrap().path()).unwrap()).collect()
}

fn gaps(recipe: &Recipe, target: &Target, plan: &Plan) -> Vec<String> {
    prove_kernels(Proof::default(), recipe, target, plan).unwrap().not_proved
}

fn assert_proved(graph: &Graph, target: Target, samples: usize) {
    let settings = Settings::new(target);
    let (winner, samples) = instances(graph, &settings, samples, |_| true);
    for recipe in samples.iter().chain([&winner.recipe]) {
        let Ok(plan) = generate(recipe, &settings.target) else { continue };
        assert_eq!(gaps(recipe, &settings.target, &plan), [""; 0], "{}: {:?}", graph.name, describe(recipe));
    }
}

fn plain(graph: &Graph) -> Plan {
    naive(&superopt_graph::lower(graph, Numerics::Stable), Arch::Sm90a, false)
}

#[test]
fn plain_kernels_are_proved() {
    for case in Case::all().into_iter().chain((0..50).map(Case::random)) {
        let recipe = Recipe::plain(&superopt_ir::normalise(&superopt_graph::lower(&case.graph, Numerics::Stable)));
        let target = &Target::typical(Arch::Sm90a);
        assert_eq!(gaps(&recipe, target, &generate(&recipe, target).unwrap()), [""; 0], "{}", case.graph.name);
    }
}

#[test]
fn sampled_instances_are_proved() {
    let graphs = graphs_in("../search/tests/graphs");
    graphs.par_iter().for_each(|graph| ARCHES.into_iter().for_each(|arch| assert_proved(graph, small_target(arch), 5)));
}

#[test]
fn the_workloads_are_proved_at_full_size() {
    let graphs = ["paper", "decode", "rows", "prefill"].map(|group| graphs_in(&format!("workloads/{group}"))).concat();
    graphs.par_iter().for_each(|graph| assert_proved(graph, Target::typical(Arch::Sm90a), 0));
}

#[test]
fn an_operand_left_to_the_next_iteration_is_followed() {
    let graph = superopt_graph::load(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("workloads/prefill/softcap_window_attention.json"),
    );
    let settings = Settings::new(Target::typical(Arch::Sm90a));
    let mut recipe = instances(&graph.unwrap(), &settings, 0, |_| true).0.recipe;
    recipe.instances[0].mapping.overlap = 2;
    let plan = generate(&recipe, &settings.target).unwrap();
    assert_eq!(data_flow(&plan), Verdict::Proved);
    let plan = everywhere(&plan, |stmt| {
        if let Stmt::Wgmma { left: WgmmaLeft::Registers(left), .. } = stmt {
            left.index = Expr::I32(0);
        }
    });
    refutation(&plan, Claim::Tags, &["previous_loop"]);
}

/// The winners for a product with ragged rows that is far too large to emulate, on sm_90a and on sm_80.
static PRODUCTS: LazyLock<[Plan; 2]> = LazyLock::new(|| {
    let text = br#"{"version": 1, "outputs": ["y"], "nodes": [{"name": "y", "op": "linear", "inputs": ["x", "w"]}], "inputs": [
        {"name": "x", "shape": [3001, 4096], "dtype": "bf16"}, {"name": "w", "shape": [2048, 4096], "dtype": "bf16"}]}"#;
    let graph = superopt_graph::parse(text, "product").unwrap();
    ARCHES.map(|arch| instances(&graph, &Settings::new(Target::typical(arch)), 0, |_| true).0.plan)
});

/// The plan with the first statement changed that `change` takes, and that statement's position.
fn changed(plan: &Plan, mut change: impl FnMut(&mut Stmt) -> bool) -> (Plan, usize) {
    let (mut plan, mut positions, mut found) = (plan.clone(), 0.., None);
    Arc::make_mut(&mut plan.launches[0].kernel).change_statements(|stmt| {
        let position = positions.next();
        if found.is_none() && change(stmt) {
            found = position;
        }
    });
    (plan, found.expect("the kernel has such a statement"))
}

fn everywhere(plan: &Plan, change: impl FnMut(&mut Stmt)) -> Plan {
    let mut plan = plan.clone();
    Arc::make_mut(&mut plan.launches[0].kernel).change_statements(change);
    plan
}

#[track_caller]
fn refutation(plan: &Plan, claim: Claim, words: &[&str]) -> Finding {
    let verdict = data_flow(plan);
    let Verdict::Refuted(finding) = verdict else { panic!("{verdict}") };
    assert!(finding.claim == claim && words.iter().all(|word| finding.to_string().contains(word)), "{finding}");
    finding
}

#[track_caller]
fn assert_unknown(plan: &Plan, words: &str) {
    let verdict = data_flow(plan);
    assert!(matches!(&verdict, Verdict::Unknown(finding) if finding.cause.contains(words)), "{verdict}");
}

fn add(expr: &mut Expr, amount: Expr) -> bool {
    *expr = Expr::Apply(Func::Add, vec![expr.clone(), amount]);
    true
}

#[test]
fn a_read_past_a_ragged_edge_is_refuted_with_its_place() {
    let (plan, position) = changed(&PRODUCTS[1], |stmt| match stmt {
        Stmt::CopyAsync { valid, .. } => std::mem::replace(valid, Expr::Bool(true)) != Expr::Bool(true),
        _ => false,
    });
    let finding = refutation(&plan, Claim::Bounds, &["outside the 24584192 of `x`", "block", "thread"]);
    assert_eq!(finding.statement.unwrap().0, position);
}

#[test]
fn a_note_is_not_believed() {
    for plan in &*PRODUCTS {
        let shifted = |stmt: &mut Stmt| {
            let Stmt::Note(Note::Element(note)) = stmt else { return false };
            add(&mut note.at[0].1, Expr::I32(8))
        };
        let verdict = data_flow(&changed(plan, shifted).0);
        assert!(matches!(verdict, Verdict::Refuted(Finding { claim: Claim::Bounds | Claim::Tags, .. })), "{verdict}");
    }
}

#[test]
fn blocks_that_share_a_tile_or_leave_one_out_are_refuted() {
    for plan in &*PRODUCTS {
        let halve = &mut |expr: &mut Expr| {
            if *expr == Expr::Block {
                *expr = Expr::Quotient(Expr::Block.into(), 2);
            }
        };
        let shared = everywhere(plan, |stmt| stmt.operands_mut().into_iter().for_each(|expr| expr.change(halve)));
        refutation(&shared, Claim::Writers, &["(element", "of `y` is written a second time", "thread"]);
        let mut short = plan.clone();
        let kernel = Arc::make_mut(&mut short.launches[0].kernel);
        kernel.blocks -= kernel.cluster;
        refutation(&short, Claim::Writers, &["no thread writes"]);
    }
}

#[test]
fn a_stage_read_early_or_released_early_is_refuted() {
    let (early, _) = changed(&PRODUCTS[1], |stmt| {
        matches!(stmt, Stmt::MbarrierWait { .. }).then(|| *stmt = Stmt::SyncWarp).is_some()
    });
    refutation(&early, Claim::Order, &["thread"]);
    let still_running = everywhere(&PRODUCTS[0], |stmt| {
        if let Stmt::WgmmaWait(running) = stmt {
            *running += 1;
        }
    });
    refutation(&still_running, Claim::Order, &["is written in block", "(Wgmma) by thread", "(TmaLoad of"]);
}

#[test]
fn operands_that_disagree_on_the_contraction_are_refuted() {
    let (plan, position) = changed(&PRODUCTS[1], |stmt| {
        let Stmt::Mma { right, .. } = stmt else { return false };
        right.swap(0, 1);
        true
    });
    assert_eq!(refutation(&plan, Claim::Tags, &["meet in thread"]).statement.unwrap().0, position);
    let (plan, _) = changed(&PRODUCTS[0], |stmt| {
        let Stmt::Wgmma { left: WgmmaLeft::Shared(left), .. } = stmt else { return false };
        left.address = Expr::Xor(left.address.clone().into(), Expr::I32(32).into());
        true
    });
    refutation(&plan, Claim::Tags, &["meet in thread", "(Wgmma)"]);
    let mut unswizzled = PRODUCTS[0].clone();
    Arc::make_mut(&mut unswizzled.launches[0].kernel).maps.iter_mut().for_each(|map| map.swizzle_bytes = 0);
    refutation(&unswizzled, Claim::Tags, &["meet in thread"]);
}

#[test]
fn a_product_without_notes_is_not_proved() {
    for plan in &*PRODUCTS {
        let without = |drops: fn(&Note) -> bool| {
            everywhere(plan, |stmt| {
                if matches!(stmt, Stmt::Note(note) if drops(note)) {
                    *stmt = Stmt::Comment(String::new());
                }
            })
        };
        assert_unknown(&without(|note| matches!(note, Note::Element(_))), "has no coordinate");
        assert_unknown(&without(|_| true), "which axis the product contracts");
    }
}

fn is_of_halo(expr: &Expr) -> bool {
    matches!(expr, Expr::Noted(value, _) if matches!(**value, Expr::Element(..) | Expr::Unpack { .. }))
}

/// Some proved instances of one kernel, with halos or without, that keep several registers under this name.
fn with_array(inputs: &str, nodes: &str, has_halos: bool, name: &str) -> Vec<Plan> {
    let text = format!("{{'outputs': ['y'], 'inputs': [{inputs}], 'nodes': [{nodes}]}}");
    let graph = superopt_graph::parse(text.as_bytes(), "graph").unwrap();
    let settings = Settings::new(small_target(Arch::Sm80));
    let recipes = instances(&graph, &settings, 48, |recipe| recipe.instances.len() == 1).1;
    let suits = |plan: &Plan| {
        let mut is_noted = false;
        in_expressions(plan, |expr| is_noted |= is_of_halo(expr));
        is_noted == has_halos
    };
    let has_several =
        |plan: &Plan| plan.launches[0].kernel.vars.iter().any(|own| own.name == name && own.len > Some(1));
    let plans = recipes.iter().filter_map(|recipe| generate(recipe, &settings.target).ok());
    let plans = Vec::from_iter(plans.filter(suits).filter(has_several).take(2));
    assert!(!plans.is_empty() && plans.iter().all(|plan| data_flow(plan) == Verdict::Proved), "{nodes}");
    plans
}

fn in_expressions(plan: &Plan, mut change: impl FnMut(&mut Expr)) -> Plan {
    everywhere(plan, |stmt| stmt.operands_mut().into_iter().for_each(|expr| expr.change(&mut change)))
}

/// Whatever reads an array of this name takes its registers from the other end.
fn reversed(plan: &Plan, name: &str) -> Plan {
    in_expressions(plan, |expr| {
        if let Expr::Element(array, index) = expr
            && let var = plan.launches[0].kernel.var(*array)
            && var.name == name
        {
            **index = Expr::Apply(Func::Sub, vec![Expr::I32(var.len.unwrap() as i32 - 1), (**index).clone()]);
        }
    })
}

#[test]
fn a_window_that_takes_the_wrong_taps_is_refuted() {
    let inputs =
        "{'name': 'x', 'shape': [2, 3, 24, 64], 'dtype': 'f16'}, {'name': 'w', 'shape': [3, 1, 3, 3], 'dtype': 'f16'}";
    let convolution = "{'name': 'y', 'op': 'conv2d', 'inputs': ['x', 'w'], 'padding': 1, 'groups': 3}";
    let pool = "{'name': 'y', 'op': 'max_pool2d', 'inputs': ['x'], 'kernel': 3, 'stride': 1}";
    for plan in [convolution, pool].into_iter().flat_map(|node| with_array(inputs, node, true, "x_tile")) {
        refutation(&reversed(&plan, "x_tile"), Claim::Tags, &["is taken for"]);
        let shifted = in_expressions(&plan, |expr| {
            if let Expr::Noted(_, notes) = expr {
                notes[0].element.at.iter_mut().for_each(|(_, at)| _ = add(at, Expr::I32(1)));
            }
        });
        refutation(&shifted, Claim::Bounds, &["not that of the element meant"]);
        let bare = in_expressions(&plan, |expr| {
            if let Expr::Noted(value, _) = expr {
                *expr = (**value).clone();
            }
        });
        assert_unknown(&bare, "which element of a halo");
    }
}

#[test]
fn a_wrong_factor_scale_or_index_is_refuted() {
    let inputs =
        "{'name': 'x', 'shape': [8, 512], 'dtype': 'f32'}, {'name': 's', 'shape': [64, 32, 1], 'dtype': 'f32'},
        {'name': 'v', 'shape': [512], 'dtype': 'f32'}, {'name': 'at', 'shape': [4096], 'dtype': 'i64'}";
    let summed = "{'name': 'y', 'op': 'matmul', 'inputs': ['x', 'v']}";
    let scaled = "{'name': 'wide', 'op': 'broadcast', 'inputs': ['s'], 'shape': [64, 32, 16]},
        {'name': 'flat', 'op': 'reshape', 'inputs': ['wide'], 'shape': [64, 512]},
        {'name': 'y', 'op': 'linear', 'inputs': ['x', 'flat']}";
    let gathered = "{'name': 'y', 'op': 'gather', 'inputs': ['v', 'at']}";
    for (nodes, name) in [(summed, "v_tile"), (scaled, "s_tile"), (gathered, "at_tile")] {
        for plan in with_array(inputs, nodes, false, name) {
            refutation(&reversed(&plan, name), Claim::Tags, &["meet in thread"]);
        }
    }
}

#[test]
fn indices_and_masks_have_coordinates() {
    let inputs = "{'name': 'x', 'shape': [40, 100], 'dtype': 'bf16'}, {'name': 'v', 'shape': [4000], 'dtype': 'f32'}";
    let padded = "{'name': 'y', 'op': 'pad', 'inputs': ['v'], 'pads': [[9, 0]], 'mode': 'replicate'}";
    let one_hot = "{'name': 'k', 'op': 'iota', 'size': 100}, {'name': 'j', 'op': 'iota', 'size': 24},
        {'name': 'end', 'op': 'reshape', 'inputs': ['j'], 'shape': [24, 1]}, {'name': 'm', 'op': 'eq', 'inputs': ['k', 'end']},
        {'name': 'w', 'op': 'cast', 'inputs': ['m'], 'dtype': 'bf16'}, {'name': 'y', 'op': 'linear', 'inputs': ['x', 'w']}";
    for (nodes, name) in [(padded, "v_tile"), (one_hot, "right")] {
        for plan in with_array(inputs, nodes, false, name) {
            refutation(&reversed(&plan, name), Claim::Tags, &["meet in thread"]);
            let shifted = in_expressions(&plan, |expr| {
                if let Expr::Noted(value, _) = expr {
                    **value = match plan.launches[0].kernel.type_of(value) {
                        Ty::Bool => Expr::Apply(Func::Not, vec![(**value).clone()]),
                        _ => Expr::Apply(Func::Add, vec![(**value).clone(), Expr::I64(1)]),
                    };
                }
            });
            refutation(&shifted, Claim::Bounds, &["is not what the code takes"]);
        }
    }
}

#[test]
fn an_element_serves_no_coordinates_beyond_its_own() {
    let inputs = "{'name': 's', 'shape': [64, 32, 1], 'dtype': 'f32'}";
    let nodes = "{'name': 'wide', 'op': 'broadcast', 'inputs': ['s'], 'shape': [64, 32, 4]},
        {'name': 'flat', 'op': 'reshape', 'inputs': ['wide'], 'shape': [64, 128]},
        {'name': 'y', 'op': 'cumsum', 'inputs': ['flat']}";
    let widened = |stmt: &mut Stmt| {
        let Stmt::Note(Note::Element(note)) = stmt else { return false };
        note.serves.first_mut().map(|(_, count, _)| *count += 1).is_some()
    };
    let plan = &with_array(inputs, nodes, false, "s_tile")[0];
    refutation(&changed(plan, widened).0, Claim::Bounds, &["not that of the element meant"]);
}

const LOOKUP: &[u8] = br#"{"version": 1, "outputs": ["z"], "inputs": [{"name": "x", "shape": [9, 8], "dtype": "f32"},
    {"name": "at", "shape": [9, 1], "dtype": "i64", "sample": {"low": 0, "high": 8}}], "nodes": [
    {"name": "y", "op": "take_along", "inputs": ["x", "at"]}, {"name": "z", "op": "exp", "inputs": ["y"]}]}"#;

#[test]
fn an_address_from_unclamped_data_is_not_proved() {
    let plan = plain(&superopt_graph::parse(LOOKUP, "lookup").unwrap());
    assert_eq!(data_flow(&plan), Verdict::Proved);
    let with_limit = |limit| {
        everywhere(&plan, |stmt| {
            if let Stmt::Let(_, Expr::Apply(Func::Min, operands)) = stmt {
                operands[1] = Expr::I64(limit);
            }
        })
    };
    assert_unknown(&with_limit(i64::MAX), "depends on data");
    assert_unknown(&with_limit(8), "data may lead to");
}

#[test]
fn an_overflow_of_32_bits_is_refuted() {
    let plan = plain(&superopt_graph::parse(LOOKUP, "lookup").unwrap());
    let (plan, _) = changed(&plan, |stmt| {
        let Stmt::Load { from: Address { space: Space::Global(_), offset }, .. } = stmt else { return false };
        let large = Expr::Apply(Func::Mul, vec![Expr::Thread, Expr::I32(1 << 30)]);
        add(offset, Expr::Resize(Ty::I64, Expr::Apply(Func::Sub, vec![large.clone(), large]).into()))
    });
    refutation(&plan, Claim::Bounds, &["overflows 32 bits"]);
}

#[test]
fn launches_must_read_what_was_written() {
    let plan = plain(&superopt_graph::parse(LOOKUP, "lookup").unwrap());
    assert!(plan.launches[0].buffers.iter().any(|buffer| matches!(buffer, Buffer::Workspace { .. })));
    let with = |order: &[usize]| Plan {
        launches: order.iter().map(|&at| plan.launches[at].clone()).collect(),
        ..plan.clone()
    };
    refutation(&with(&[1, 0]), Claim::Plan, &["holds no result"]);
    refutation(&with(&[0]), Claim::Plan, &["no launch writes `z`"]);
    refutation(&with(&[0, 1, 1]), Claim::Plan, &["an earlier launch wrote it"]);
}
