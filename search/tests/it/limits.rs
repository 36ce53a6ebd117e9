//! Masks that data decides narrow loops at run time.

use rayon::prelude::*;
use superopt_codegen::generate::generate;
use superopt_graph::testing::Case;
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::launch::Plan;
use superopt_ir::scalar::Scalar;
use superopt_ir::target::{Arch, Target};
use superopt_search::{Settings, optimize};

const SLOTS: u64 = 2048;
const DEPTH: u64 = 32;

/// Two attentions share a mask, as a model's layers do. Each of two sequences has its own length.
fn layers() -> Case {
    let text = format!(
        r#"{{"inputs": [{{"name": "last", "shape": [2, 1, 1], "dtype": "i64"}}, {{"name": "q", "shape": [2, 4, {DEPTH}], "dtype": "bf16"}},
        {{"name": "k", "shape": [2, {SLOTS}, {DEPTH}], "dtype": "bf16"}}, {{"name": "v", "shape": [2, {SLOTS}, {DEPTH}], "dtype": "bf16"}}],
        "nodes": [{{"name": "slot", "op": "iota", "size": {SLOTS}, "dtype": "i64"}}, {{"name": "seen", "op": "le", "inputs": ["slot", "last"]}},
        {{"name": "a", "op": "attention", "inputs": ["q", "k", "v", "seen"]}}, {{"name": "b", "op": "attention", "inputs": ["a", "k", "v", "seen"]}}],
        "outputs": ["b"]}}"#
    );
    Case::sampled(superopt_graph::parse(text.as_bytes(), "layers").unwrap(), 0)
}

fn proved_plan(arch: Arch) -> Plan {
    let settings = Settings::new(Target::typical(arch));
    let outcome = optimize(&layers().graph, &settings, None).unwrap();
    assert_eq!((outcome.search.faults, outcome.proof.not_proved), (vec![], vec![]));
    generate(&outcome.recipe, &settings.target).unwrap()
}

fn with_lengths(last: [i64; 2]) -> Case {
    let mut case = layers();
    case.inputs[0] = Array::from_values(vec![2, 1, 1], DType::I64, last.map(Scalar::Int));
    case
}

#[test]
fn any_length_is_right_and_the_far_end_of_a_cache_is_not_read() {
    [Arch::Sm90a, Arch::Sm80].into_par_iter().for_each(|arch| {
        let plan = proved_plan(arch);
        for last in [[0, 2047], [1023, 1024], [-1, 255], [i64::MIN, i64::MAX]] {
            let case = with_lengths(last);
            case.check(&superopt_emulator::run(&plan, &case.inputs).unwrap()).unwrap();
        }
        // A masked weight of 0 would not hide a NaN.
        let case = with_lengths([5, 40]);
        let mut inputs = case.inputs.clone();
        let spoil = |(at, value)| if at / DEPTH % SLOTS < SLOTS / 2 { value } else { Scalar::real(f64::NAN) };
        inputs[3] =
            Array::from_values(vec![2, SLOTS, DEPTH], DType::Bf16, (0..).zip(case.inputs[3].values()).map(spoil));
        case.check(&superopt_emulator::run(&plan, &inputs).unwrap()).unwrap();
    });
}
