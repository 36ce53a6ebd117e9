//! Takes the launches that depend only on frozen inputs out of a call, to be made once before all calls.

use crate::wait_first;
use rustc_hash::FxHashMap;
use std::borrow::Cow;
use std::ops::Range;
use superopt_ir::launch::{Buffer, Launch, Plan, Preparation, WORKSPACE_ALIGNMENT};
use superopt_ir::size::Size;

/// The plan as it is run. Its launches keep their places, and those that prepare write to `Buffer::Prepared`.
pub fn with_preparation(plan: &Plan) -> Cow<'_, Plan> {
    if plan.calling.preparation.is_some() || !plan.inputs.iter().any(|input| input.frozen) {
        return Cow::Borrowed(plan);
    }
    let mut hoister = Hoister { plan, preparation: Preparation::default(), results: FxHashMap::default() };
    let mut calls = Vec::from_iter(plan.calling.boxes.iter().map(|own| own.launches.clone()));
    calls.extend(calls.is_empty().then_some(0..plan.launches.len()));
    let mut split = plan.clone();
    for call in calls {
        hoister.hoist(call.clone(), &mut split.launches);
        let first = call.clone().find(|at| !hoister.preparation.launches.contains(at));
        if let Some(first) = first.filter(|&first| first != call.start && wait_first::holds(&plan.launches[call.start]))
        {
            wait_first::apply_to(&mut split.launches[first]);
        }
    }
    split.calling.preparation = Some(hoister.preparation);
    Cow::Owned(split)
}

struct Hoister<'a> {
    plan: &'a Plan,
    preparation: Preparation,
    /// What each launch has become, by its kernel and what it reads. Boxes of sizes thus share what they prepare.
    results: FxHashMap<Launch, Launch>,
}

impl Hoister<'_> {
    fn hoist(&mut self, call: Range<usize>, launches: &mut [Launch]) {
        // The parts of the workspace whose last writer now prepares.
        let mut moved: FxHashMap<Buffer, Buffer> = FxHashMap::default();
        for at in call {
            let Launch { kernel, buffers } = &self.plan.launches[at];
            let bound = || kernel.buffers.iter().map(|parameter| parameter.written).zip(buffers.iter().copied());
            bound().filter(|&(is_written, _)| is_written).for_each(|(_, buffer)| _ = moved.remove(&buffer));
            let launch = &mut launches[at];
            launch.buffers.iter_mut().for_each(|buffer| *buffer = moved.get(buffer).copied().unwrap_or(*buffer));
            let is_fit = |((is_written, _), &buffer): ((bool, _), &Buffer)| match buffer {
                Buffer::Workspace { .. } => is_written,
                Buffer::Prepared { .. } => true,
                Buffer::Input(input) => self.is_frozen(input as usize),
                Buffer::Output(_) => false,
            };
            if kernel.dims() == 0 && bound().zip(&launch.buffers).all(is_fit) {
                *launch = self.prepared(launch);
                moved.extend(bound().zip(&launch.buffers).filter(|(own, _)| own.0).map(|(own, &new)| (own.1, new)));
                self.preparation.launches.insert(at);
            }
        }
    }

    fn is_frozen(&self, input: usize) -> bool {
        let varies = self.plan.calling.input_shapes.get(input).is_some_and(|shape| shape.iter().any(Size::varies));
        self.plan.inputs[input].frozen && !varies
    }

    /// The launch, with a new part of the prepared buffer for each of the workspace.
    fn prepared(&mut self, launch: &Launch) -> Launch {
        let with_parts = |part: &mut dyn FnMut(u64) -> Buffer| {
            let buffer = |&own: &Buffer| if let Buffer::Workspace { bytes, .. } = own { part(bytes) } else { own };
            Launch { kernel: launch.kernel.clone(), buffers: launch.buffers.iter().map(buffer).collect() }
        };
        let mut take = |bytes: u64| {
            let offset = self.preparation.bytes;
            self.preparation.bytes += bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
            Buffer::Prepared { offset, bytes }
        };
        let key = with_parts(&mut |bytes| Buffer::Workspace { offset: 0, bytes });
        self.results.entry(key).or_insert_with(|| with_parts(&mut take)).clone()
    }
}
