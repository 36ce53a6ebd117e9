//! Right kernels give right results.

use crate::samples::{Left, Product, cluster_sums, mma_product, reversal, wgmma_product};
use superopt_emulator::run;
use superopt_ir::array::Array;
use superopt_ir::dtype::DType;
use superopt_ir::launch::Plan;
use superopt_ir::program::Tensor;
use superopt_ir::scalar::Scalar;

/// Small whole numbers, whose sums are exact in any order.
pub fn inputs(plan: &Plan) -> Vec<Array> {
    let mut rng = fastrand::Rng::with_seed(1);
    let array = |tensor: &Tensor| {
        let values = (0..tensor.elements()).map(|_| Scalar::Int(rng.i64(-3..=3)));
        Array::from_values(tensor.shape.clone(), tensor.dtype, values)
    };
    plan.inputs.iter().map(array).collect()
}

fn reals(array: &Array) -> Vec<f64> {
    array.values().map(Scalar::to_f64).collect()
}

fn check_product(product: Product, plan: &Plan) {
    let inputs = inputs(plan);
    let ([m, n, k], x, w) =
        ([product.m, product.n, product.k].map(|e| e as usize), reals(&inputs[0]), reals(&inputs[1]));
    let x = |i, l| if product.left == Left::Transposed { x[l * m + i] } else { x[i * k + l] };
    let w = |j, l| if product.right_transposed { w[l * n + j] } else { w[j * k + l] };
    let exact = (0..m * n).map(|e| Scalar::real((0..k).map(|l: usize| -> f64 { x(e / n, l) * w(e % n, l) }).sum()));
    let expected = Array::from_values(plan.outputs[0].shape.clone(), product.dtype, exact);
    assert!(reals(&run(plan, &inputs).unwrap()[0]) == reals(&expected), "{product:?}");
}

#[test]
fn wgmma_multiplies_operands_stored_either_way() {
    for (left, dtype) in [(Left::Shared, DType::Bf16), (Left::Transposed, DType::F16), (Left::Registers, DType::Bf16)] {
        for right_transposed in [false, true] {
            let product = Product { left, right_transposed, dtype, ..Product::RAGGED };
            check_product(product, &wgmma_product(product, 4));
        }
    }
}

#[test]
fn mma_multiplies_operands_stored_either_way() {
    for (right_transposed, dtype) in [(false, DType::Bf16), (true, DType::F16)] {
        let product = Product { m: 24, right_transposed, dtype, ..Product::RAGGED };
        check_product(product, &mma_product(product));
    }
}

#[test]
fn a_cluster_sums_through_peer_memory() {
    let plan = cluster_sums(3, 300);
    let inputs = inputs(&plan);
    let expected: Vec<f64> = reals(&inputs[0]).chunks(300).map(|row| row.iter().sum()).collect();
    assert_eq!(reals(&run(&plan, &inputs).unwrap()[0]), expected);
}

#[test]
fn a_block_exchanges_through_shared_memory() {
    let plan = reversal(2);
    let inputs = inputs(&plan);
    let expected: Vec<f64> = reals(&inputs[0]).chunks(64).flat_map(|row| row.iter().rev().copied()).collect();
    assert_eq!(reals(&run(&plan, &inputs).unwrap()[0]), expected);
}
