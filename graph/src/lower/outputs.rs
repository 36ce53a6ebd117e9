//! An output that only transposes a value takes that value's place, so that no plan stores both.

use rustc_hash::{FxHashMap, FxHashSet};
use superopt_ir::index::{Axis, Index};
use superopt_ir::normalise::inline;
use superopt_ir::program::{Definition, Program};
use superopt_ir::term::{TensorId, Term};

/// The same program, in which a value that is both read and returned in another order is read from that output.
pub fn read_where_returned(mut program: Program) -> Program {
    let mut readers: FxHashMap<TensorId, usize> = FxHashMap::default();
    let mut varying = FxHashSet::from_iter(program.inputs.iter().copied().filter(|&own| !program.tensor(own).frozen));
    for own in &program.definitions {
        for part in program.terms.reachable([own.body]) {
            if let Term::Read(tensor, ..) = program.terms[part] {
                *readers.entry(tensor).or_default() += 1;
                varying.extend(varying.contains(&tensor).then_some(own.tensor));
            }
        }
    }
    // What follows from frozen inputs alone is computed once, unless it is an output.
    for output in program.outputs.clone().into_iter().filter(|own| varying.contains(own)) {
        exchange(&mut program, output, &readers);
    }
    program.without_unused()
}

fn exchange(program: &mut Program, output: TensorId, readers: &FxHashMap<TensorId, usize>) -> Option<()> {
    let position = |program: &Program, tensor| program.definitions.iter().rposition(|own| own.tensor == tensor);
    let end = position(program, output)?;
    let (mut view, mut is_shared) = (program.definitions[end].clone(), false);
    let (start, order) = loop {
        let (source, order) = transposed(program, &view).filter(|(source, _)| !program.outputs.contains(source))?;
        let start =
            position(program, source).filter(|_| program.tensor(source).dtype == program.tensor(output).dtype)?;
        is_shared |= readers.get(&source) != Some(&1);
        if transposed(program, &program.definitions[start]).is_none() {
            break (start, order);
        }
        view.body = inline(&mut program.terms, view.body, &program.definitions[start]);
    };
    let value = program.definitions[start].clone();
    (is_shared && program.terms.as_scan(value.body).is_none()).then_some(())?;

    let body = inline(&mut program.terms, view.body, &value);
    let mut places = vec![Index::from(0); view.axes.len()];
    order
        .iter()
        .zip(&value.axes)
        .filter_map(|(at, &axis)| Some(((*at)?, axis)))
        .for_each(|(at, axis)| places[at] = axis.into());
    let read = program.terms.add(Term::Read(output, places, program.terms.kind(body)));
    program.tensors[value.tensor.0 as usize].stays = false;
    program.definitions.remove(end);
    program.definitions.splice(start..=start, [Definition { body, ..view }, Definition { body: read, ..value }]);
    Some(())
}

/// The tensor that a definition permutes, and for each axis of that, the definition's own. A unit axis has none.
fn transposed(
    program: &Program,
    Definition { tensor, axes, body }: &Definition,
) -> Option<(TensorId, Vec<Option<usize>>)> {
    let Term::Read(source, indices, _) = &program.terms[*body] else { return None };
    let place = |(index, &extent): (&Index, &u64)| {
        let is_it = |axis: &Axis| index.as_axis() == Some(*axis) && axis.extent == extent;
        if extent == 1 { Some(None) } else { axes.iter().position(is_it).map(Some) }
    };
    let order = indices.iter().zip(&program.tensor(*source).shape).map(place).collect::<Option<Vec<_>>>()?;
    let has_all = (0..axes.len()).all(|at| axes[at].extent == 1 || order.contains(&Some(at)));
    let are_alike =
        order.len() == axes.len() && program.tensor(*source).elements() == program.tensor(*tensor).elements();
    (has_all && are_alike).then_some((*source, order))
}
