//! Checks that a variant equals the program that it was derived from, given that the rules are true.
//!
//! By induction over the variant's definitions, each tensor that both programs define has the same value in both:
//! its old body leads by the chain's steps to a term, and its new body is that term once the new tensors are unfolded.
//! The variant may have its definitions in any order in which each reads only earlier ones.

use crate::error::{Error, Layer};
use rustc_hash::FxHashMap;
use superopt_ir::derivation::{Context, Derivation};
use superopt_ir::dtype::DType;
use superopt_ir::layout::Layout;
use superopt_ir::normalise::inline_all;
use superopt_ir::program::{Definition, Program};
use superopt_ir::rule::Rule;
use superopt_ir::term::{TensorId, Term};

pub fn replay(input: &Program, variant: &Program, derivation: &Derivation, rules: &[Rule]) -> Result<(), Error> {
    check(input, variant, derivation, rules).map_err(|cause| Error { layer: Layer::Derivation, cause })
}

fn check(input: &Program, variant: &Program, derivation: &Derivation, rules: &[Rule]) -> Result<(), String> {
    variant.validate().map_err(|fault| format!("the variant is malformed: {fault}"))?;
    let undone = Vec::from_iter(derivation.layouts.iter().map(Layout::inverse));
    let is_order = |layout: &Layout| layout.inverse().inverse() == *layout;
    let variant = variant.with_layouts(&undone).filter(|_| derivation.layouts.iter().all(is_order));
    let variant = &variant.ok_or("a layout is no order of the axes of a tensor that only the variant sees")?;
    if (&variant.inputs, &variant.outputs) != (&input.inputs, &input.outputs)
        || !variant.tensors.starts_with(&input.tensors)
    {
        return Err("the variant has other inputs, outputs or tensors than the program".into());
    }
    let mut chains: FxHashMap<TensorId, _> = derivation.chains.iter().map(|c| (c.tensor, &c.steps[..])).collect();
    if chains.len() < derivation.chains.len() {
        return Err("a tensor has two chains".into());
    }
    let mut context = Context::new(input);
    let mut new: FxHashMap<TensorId, Definition> = FxHashMap::default();
    for definition in &variant.definitions {
        let name = &variant.tensor(definition.tensor).name;
        let body = context.terms.import(&variant.terms, definition.body);
        for part in context.terms.reachable([body]) {
            if let Term::Read(tensor, indices, _) = &context.terms[part]
                && new.contains_key(tensor)
                && indices
                    .iter()
                    .zip(&variant.tensor(*tensor).shape)
                    .any(|(i, &n)| i.range().0 < 0 || i.range().1 as u64 >= n)
            {
                return Err(format!("{name:?} may read a new tensor out of range"));
            }
        }
        let body = inline_all(&mut context.terms, body, |tensor| new.get(&tensor));
        let Some(old) = context.definition(definition.tensor) else {
            let dtype = variant.tensor(definition.tensor).dtype;
            if dtype.int_range().is_some() && dtype != DType::I64 {
                return Err(format!("the new tensor {name:?} would wrap its values to {dtype}"));
            }
            new.insert(definition.tensor, Definition { body, ..definition.clone() });
            continue;
        };
        let steps = chains.remove(&definition.tensor).unwrap_or_default();
        let chain = (context.follow(old.body, steps, rules))
            .map_err(|(at, fault)| format!("step {} ({}) for {name:?}: {fault}", at + 1, steps[at].by))?;
        let [derived, claimed] = [chain[steps.len()], body].map(|term| context.terms.with_standard_binders(term));
        if old.axes != definition.axes || derived != claimed {
            let [derived, claimed] = [chain[steps.len()], body].map(|term| context.terms.show(term, &variant.tensors));
            return Err(format!("the steps for {name:?} lead to {derived}, but the variant has {claimed}"));
        }
    }
    match chains.keys().min() {
        Some(tensor) => Err(format!("there is a chain for tensor {}, which is not defined in both programs", tensor.0)),
        None => Ok(()),
    }
}
