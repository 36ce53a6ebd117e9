//! Turns a sequence of kernels on tensors into a launch plan, giving intermediate tensors workspace by liveness.
//!
//! Every kernel waits for its predecessor before any write, so bytes may be reused right after their last reader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use superopt_ir::launch::{Buffer, Launch, Plan, WORKSPACE_ALIGNMENT};
use superopt_ir::program::Tensor;
use superopt_ir::target::Arch;
use superopt_ir::term::TensorId;
use superopt_ir::thread::Kernel;

/// One launch, with a tensor for each of the kernel's `buffers`.
#[derive(Clone, Debug)]
pub struct Step {
    pub kernel: Arc<Kernel>,
    pub tensors: Vec<TensorId>,
}

/// The plan that runs `steps` in order. A tensor that is neither an input nor an output has workspace from the first
/// step that names it to the last. `tensors` is the table that the ids index.
pub fn assemble(arch: Arch, tensors: &[Tensor], inputs: &[TensorId], outputs: &[TensorId], steps: Vec<Step>) -> Plan {
    let tensor = |id: &TensorId| &tensors[id.0 as usize];
    let mut homes: FxHashMap<TensorId, Buffer> = FxHashMap::default();
    homes.extend(inputs.iter().copied().zip((0..).map(Buffer::Input)));
    homes.extend(outputs.iter().copied().zip((0..).map(Buffer::Output)));
    let mut last_use = FxHashMap::default();
    for (position, step) in steps.iter().enumerate() {
        last_use.extend(step.tensors.iter().map(|&id| (id, position)));
    }

    let mut workspace = Workspace::default();
    let mut launches = Vec::with_capacity(steps.len());
    for (position, step) in steps.into_iter().enumerate() {
        let place = |id: &TensorId| {
            let bytes = tensor(id).bytes();
            *homes.entry(*id).or_insert_with(|| Buffer::Workspace { offset: workspace.take(bytes), bytes })
        };
        launches.push(Launch { buffers: step.tensors.iter().map(place).collect(), kernel: step.kernel });
        for id in step.tensors.iter().filter(|id| last_use[id] == position) {
            if let Some(Buffer::Workspace { offset, bytes }) = homes.remove(id) {
                workspace.release(offset, bytes);
            }
        }
    }
    let listed = |ids: &[TensorId]| ids.iter().map(|id| tensor(id).clone()).collect();
    Plan {
        arch,
        inputs: listed(inputs),
        outputs: listed(outputs),
        workspace_bytes: workspace.peak,
        launches,
        calling: Default::default(),
    }
}

/// A best-fit allocator. The gaps lie below `end`, and no gap touches `end` or another gap.
#[derive(Default)]
struct Workspace {
    size_at: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
    end: u64,
    peak: u64,
}

impl Workspace {
    fn take(&mut self, bytes: u64) -> u64 {
        let size = bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
        if size == 0 {
            return 0;
        }
        if let Some(&(gap, offset)) = self.by_size.range((size, 0)..).next() {
            self.close_gap(offset);
            self.open_gap(offset + size, gap - size);
            return offset;
        }
        self.end += size;
        self.peak = self.peak.max(self.end);
        self.end - size
    }

    fn release(&mut self, mut offset: u64, bytes: u64) {
        if bytes == 0 {
            return;
        }
        let mut end = offset + bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
        end += self.close_gap(end);
        if let Some((&before, &size)) = self.size_at.range(..offset).next_back()
            && before + size == offset
        {
            offset -= self.close_gap(before);
        }
        if end == self.end {
            self.end = offset;
        } else {
            self.open_gap(offset, end - offset);
        }
    }

    fn open_gap(&mut self, offset: u64, size: u64) {
        if size > 0 {
            self.size_at.insert(offset, size);
            self.by_size.insert((size, offset));
        }
    }

    /// Removes the gap that starts at `offset`, if there is one, and gives its size.
    fn close_gap(&mut self, offset: u64) -> u64 {
        let size = self.size_at.remove(&offset).unwrap_or(0);
        self.by_size.remove(&(size, offset));
        size
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use superopt_ir::dtype::DType;

    /// Tensor 0 is the input and the last tensor the output.
    fn plan(sizes: &[u64], uses: &[Vec<u32>]) -> Plan {
        let tensor = |&size| Tensor::new(String::new(), vec![size], DType::U8);
        let kernel = Arc::new(Kernel {
            description: String::new(),
            buffers: Vec::new(),
            maps: Vec::new(),
            blocks: 1,
            threads: 32,
            cluster: 1,
            shared_bytes: 0,
            resident_blocks: 1,
            dependent: false,
            vars: Vec::new(),
            body: Vec::new(),
        });
        let step =
            |ids: &Vec<u32>| Step { kernel: kernel.clone(), tensors: ids.iter().map(|&id| TensorId(id)).collect() };
        let tensors: Vec<Tensor> = sizes.iter().map(tensor).collect();
        let output = TensorId(sizes.len() as u32 - 1);
        assemble(Arch::Sm80, &tensors, &[TensorId(0)], &[output], uses.iter().map(step).collect())
    }

    #[test]
    fn a_chain_needs_room_for_two_links() {
        let uses: Vec<_> = (0..99).map(|link| vec![link, link + 1]).collect();
        let plan = plan(&[1000; 100], &uses);
        assert_eq!(plan.workspace_bytes, 2048);
        assert_eq!((plan.launches[0].buffers[0], plan.launches[98].buffers[1]), (Buffer::Input(0), Buffer::Output(0)));
    }

    #[test]
    fn tensors_that_are_live_together_share_no_byte() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..200 {
            let sizes: Vec<u64> = (0..30).map(|_| rng.u64(..5) * 200).collect();
            let uses: Vec<_> = (1..30).map(|id| vec![rng.u32(..id), rng.u32(..id), id]).collect();
            let plan = plan(&sizes, &uses);
            let mut holder = vec![0; plan.workspace_bytes as usize];
            for (launch, ids) in plan.launches.iter().zip(&uses) {
                let part = |position: usize| match launch.buffers[position] {
                    Buffer::Workspace { offset, bytes } => {
                        assert_eq!((offset % 256, bytes), (0, sizes[ids[position] as usize]));
                        offset as usize..(offset + bytes) as usize
                    }
                    _ => 0..0,
                };
                holder[part(2)].fill(ids[2]);
                assert!((0..2).all(|read| holder[part(read)].iter().all(|&id| id == ids[read])));
            }
        }
    }
}
