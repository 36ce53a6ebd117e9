//! Each supported operator, in terms of the graph's own.

mod attention;
mod index;
mod layout;
mod pointwise;
mod product;
mod quantize;
mod reduce;
mod window;

use super::call::Call;
use crate::graph::ValueId;
use superopt_ir::error::{Result, fail};

/// An operator's name and its translation.
type Entry<Outputs = ValueId> = (&'static str, fn(&Call) -> Result<Outputs>);

const WITH_ONE_OUTPUT: [&[Entry]; 8] = [
    attention::OPERATORS,
    index::OPERATORS,
    layout::OPERATORS,
    pointwise::OPERATORS,
    product::OPERATORS,
    quantize::OPERATORS,
    reduce::OPERATORS,
    window::OPERATORS,
];

const WITH_SEVERAL: &[Entry<Vec<ValueId>>] = &[
    ("Attention", attention::attention),
    ("Dropout", pointwise::dropout),
    ("DynamicQuantizeLinear", quantize::dynamic),
    ("LayerNormalization", reduce::layer_norm),
    ("Split", layout::split),
    ("TopK", index::top),
];

/// The names of the supported operators.
pub fn operators() -> impl Iterator<Item = &'static str> {
    let single = WITH_ONE_OUTPUT.into_iter().flatten().map(|entry| entry.0);
    single.chain(WITH_SEVERAL.iter().map(|entry| entry.0)).chain(["If"])
}

pub(super) fn translate(call: &Call) -> Result<Vec<ValueId>> {
    if let Some((_, translate)) = WITH_SEVERAL.iter().find(|entry| entry.0 == call.node.op) {
        return translate(call);
    }
    match WITH_ONE_OUTPUT.into_iter().flatten().find(|entry| entry.0 == call.node.op) {
        Some((_, translate)) => Ok(vec![translate(call)?]),
        None => fail!(Unsupported, "the operator is not supported"),
    }
}

/// The product of some extents, or one too large for any shape.
fn product(extents: &[u64]) -> u64 {
    extents.iter().fold(1, |product, &extent| product.saturating_mul(extent))
}
