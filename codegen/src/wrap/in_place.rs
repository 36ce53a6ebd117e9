//! Closes the plan of an opened graph: makes each update, and copies any other `in_place` output home at the end.

use super::kernels::{Job, launches};
use super::redirect::{can_redirect, redirect};
use super::{Homes, around, reserve};
use rustc_hash::FxHashMap;
use superopt_graph::Graph;
use superopt_graph::in_place::{Opened, Port, Update};
use superopt_ir::launch::{Buffer, Plan};

pub(super) const KEEPS_OLD: &str = "Keeps old values that are read after an update.";
pub(super) const COPIES_HOME: &str = "Copies results into their inputs' buffers.";

fn buffer(port: Port) -> Buffer {
    match port {
        Port::Input(input) => Buffer::Input(input as u32),
        Port::Output(output) => Buffer::Output(output as u32),
    }
}

/// The launches of the inner plan that use each buffer.
#[derive(Default)]
struct Uses {
    first_read: FxHashMap<Buffer, usize>,
    /// One more than the position of the last.
    read_until: FxHashMap<Buffer, usize>,
    written_until: FxHashMap<Buffer, usize>,
}

impl Uses {
    fn of(plan: &Plan) -> Uses {
        let mut uses = Uses::default();
        for (position, launch) in plan.launches.iter().enumerate() {
            for (&buffer, parameter) in launch.buffers.iter().zip(&launch.kernel.buffers) {
                if parameter.written {
                    uses.written_until.insert(buffer, position + 1);
                } else {
                    uses.first_read.entry(buffer).or_insert(position);
                    uses.read_until.insert(buffer, position + 1);
                }
            }
        }
        uses
    }
}

/// For each update, the inner launch that it goes before. An update waits until something needs it, unless it can
/// share a kernel with an earlier one at no cost.
fn schedule(opened: &Opened, inner: &Plan, uses: &Uses) -> Result<Vec<usize>, String> {
    let first = inner.inputs.len() - opened.updates.len();
    let result = |number: usize| Buffer::Input((first + number) as u32);
    let due =
        (0..opened.updates.len()).map(|n| uses.first_read.get(&result(n)).copied().unwrap_or(inner.launches.len()));
    let mut places: Vec<usize> = due.collect();
    let source = |port: Port| if let Port::Input(input) = port { input.checked_sub(first) } else { None };
    for (number, update) in opened.updates.iter().enumerate().rev() {
        for earlier in [update.index, update.rows].into_iter().filter_map(source) {
            places[earlier] = places[earlier].min(places[number]);
        }
    }
    for (number, update) in opened.updates.iter().enumerate() {
        let ready = [update.index, update.rows].map(|port| match source(port) {
            Some(earlier) => places[earlier],
            None => uses.written_until.get(&buffer(port)).copied().unwrap_or(0),
        });
        let ready = ready[0].max(ready[1]);
        if ready > places[number] {
            return Err(format!("{:?} is read before its rows are computed", inner.inputs[first + number].name));
        }
        let free = ready.max(uses.read_until.get(&Buffer::Input(update.pair.input as u32)).copied().unwrap_or(0));
        places[number] = places.iter().copied().filter(|&place| place >= free).fold(places[number], usize::min);
    }
    Ok(places)
}

/// The launch that computes an update's only row, and its parameter, if it can store that row in place itself.
fn own_writer(opened: &Opened, inner: &Plan, uses: &Uses, update: &Update) -> Option<(usize, usize)> {
    let Port::Output(output) = update.rows else { return None };
    let (rows, old) = (buffer(update.rows), Port::Input(update.pair.input));
    let position = uses.written_until.get(&rows)? - 1;
    let launch = &inner.launches[position];
    let parameter = launch.buffers.iter().position(|&own| own == rows)?;
    let operands =
        |port: Port| opened.updates.iter().flat_map(|u| [u.index, u.rows]).filter(|&own| own == port).count();
    let is_private =
        output >= opened.outputs.len() && operands(update.rows) == 1 && !uses.first_read.contains_key(&rows);
    let is_free = operands(old) == 0 && uses.read_until.get(&buffer(old)).is_none_or(|&until| until <= position);
    let is_index_ready = match update.index {
        Port::Input(input) => {
            input < inner.inputs.len() - opened.updates.len() && opened.updates.iter().all(|u| u.pair.input != input)
        }
        Port::Output(_) => uses.written_until.get(&buffer(update.index)).is_some_and(|&until| until <= position),
    };
    let fits = inner.outputs[output].shape[update.axis] == 1
        && can_redirect(&launch.kernel, parameter, &inner.inputs[update.result], update.axis);
    (is_private && is_free && is_index_ready && fits).then_some((position, parameter))
}

/// The plan of `graph`, from that of `opened.graph`. Fails if that does not heed `opened.waits()`.
pub(super) fn close(graph: &Graph, opened: &Opened, inner: &Plan) -> Result<Plan, String> {
    let (mut plan, uses) = (around(graph, inner), Uses::of(inner));
    let places = schedule(opened, inner, &uses)?;
    let writers: Vec<_> = opened.updates.iter().map(|update| own_writer(opened, inner, &uses, update)).collect();
    let redirected = || opened.updates.iter().zip(&writers).filter_map(|(update, &writer)| Some((update, writer?)));
    let results = opened.updates.iter().map(|update| Buffer::Output(update.pair.output as u32));
    let mut homes =
        Homes { inputs: (0..plan.inputs.len() as u32).map(Buffer::Input).chain(results).collect(), outputs: vec![] };
    let mut last_copies = Vec::new();
    for (position, tensor) in inner.outputs.iter().enumerate() {
        let own = opened.outputs.get(position).copied();
        let is_in_place = graph.in_place().iter().any(|pair| Some(pair.output) == own);
        let home = match own {
            Some(output) if !is_in_place => Buffer::Output(output as u32),
            _ if let Some((update, _)) = redirected().find(|(update, _)| update.rows == Port::Output(position)) => {
                Buffer::Output(update.pair.output as u32)
            }
            _ => reserve(&mut plan, tensor.bytes()),
        };
        last_copies
            .extend(own.filter(|_| is_in_place).map(|output| Job::copy(tensor, home, Buffer::Output(output as u32))));
        homes.outputs.push(home);
    }
    for position in 0..=inner.launches.len() {
        let placed =
            || opened.updates.iter().zip(&places).zip(&writers).filter_map(|(own, w)| w.is_none().then_some(own));
        let due: Vec<&Update> = placed().filter(|(_, place)| **place == position).map(|(update, _)| update).collect();
        let mut snapshots = Vec::new();
        for input in due.iter().map(|update| update.pair.input) {
            let (old, tensor) = (Buffer::Input(input as u32), &inner.inputs[input]);
            if uses.read_until.get(&old).is_some_and(|&until| until > position)
                || placed()
                    .any(|(later, &place)| place >= position && [later.index, later.rows].contains(&Port::Input(input)))
            {
                homes.inputs[input] = reserve(&mut plan, tensor.bytes());
                snapshots.push(Job::copy(tensor, old, homes.inputs[input]));
            }
        }
        plan.launches.extend(launches(KEEPS_OLD, snapshots, inner.arch));
        let operand = |port| match port {
            Port::Input(input) => (&inner.inputs[input], homes.inputs[input]),
            Port::Output(output) => (&inner.outputs[output], homes.outputs[output]),
        };
        let updates = due.iter().map(|&&Update { pair, result, axis, index, rows }| {
            let target = (&inner.inputs[result], Buffer::Output(pair.output as u32));
            Job::scatter(target, axis, [index, rows].map(operand))
        });
        plan.launches.extend(launches("Writes new rows in place.", updates.collect(), inner.arch));
        let Some(mut launch) = inner.launches.get(position).map(|launch| homes.launch(launch)) else { break };
        for (update, (_, parameter)) in redirected().filter(|(_, writer)| writer.0 == position) {
            redirect(&mut launch, parameter, (&inner.inputs[update.result], update.axis), operand(update.index));
        }
        plan.launches.push(launch);
    }
    plan.launches.extend(launches(COPIES_HOME, last_copies, inner.arch));
    Ok(plan)
}
