//! The hardware's limits on a launch and on tensor maps.

use super::{Checked, require};
use crate::target::{Arch, Target};
use crate::thread::{Kernel, TensorMap};

/// The room for a kernel's arguments, from CUDA 12.1 on.
const ARGUMENT_BYTES: usize = 32764;

pub(super) fn check(kernel: &Kernel, arch: Arch) -> Checked {
    let Kernel { blocks, threads, cluster, shared_bytes, .. } = *kernel;
    let target = Target::typical(arch);
    require((1..=i32::MAX as u32).contains(&blocks), || format!("a grid cannot have {blocks} blocks"))?;
    require((32..=1024).contains(&threads) && threads % 32 == 0, || format!("a block cannot have {threads} threads"))?;
    require((1..=target.max_cluster).contains(&cluster.into()) && blocks % cluster == 0, || {
        format!("{blocks} blocks cannot form clusters of {cluster} on {arch}")
    })?;
    require(u64::from(shared_bytes) <= target.shared_bytes, || {
        format!("{shared_bytes} bytes of shared memory exceed the {} of {arch}", target.shared_bytes)
    })?;
    require(u64::from(kernel.resident_blocks) * u64::from(threads) <= 2048 && kernel.resident_blocks <= 32, || {
        format!("{} blocks of {threads} threads cannot be resident together", kernel.resident_blocks)
    })?;
    require(arch == Arch::Sm90a || !kernel.dependent, || format!("{arch} lacks dependent launch"))?;
    require(arch == Arch::Sm90a || kernel.maps.is_empty(), || format!("{arch} lacks tensor maps"))?;
    let argument_bytes = (8 * kernel.buffers.len()).next_multiple_of(64) + 128 * kernel.maps.len();
    require(argument_bytes <= ARGUMENT_BYTES, || format!("the arguments take {argument_bytes} bytes"))?;
    for buffer in &kernel.buffers {
        require(!(buffer.written && buffer.constant), || format!("`{}` is both written and constant", buffer.name))?;
    }
    kernel.maps.iter().enumerate().try_for_each(|(index, map)| {
        tensor_map(kernel, map).map_err(|cause| format!("tensor map {index} {cause}: {map:?}"))
    })
}

/// The rules of `cuTensorMapEncodeTiled`.
fn tensor_map(kernel: &Kernel, map: &TensorMap) -> Result<(), &'static str> {
    let rule = |holds: bool, cause| if holds { Ok(()) } else { Err(cause) };
    let rank = map.extents.len();
    rule((map.buffer as usize) < kernel.buffers.len(), "names no buffer")?;
    rule(
        (1..=5).contains(&rank) && map.stride_bytes.len() == rank && map.box_extents.len() == rank,
        "needs lists of one length from 1 to 5",
    )?;
    rule(matches!(map.element_bytes, 1 | 2 | 4 | 8), "needs elements of 1, 2, 4 or 8 bytes")?;
    rule(map.offset_bytes.is_multiple_of(16), "must start at a multiple of 16 bytes")?;
    rule(map.extents.iter().all(|extent| (1..=1 << 32).contains(extent)), "needs extents from 1 to 2^32")?;
    rule(map.stride_bytes[0] == u64::from(map.element_bytes), "must be dense along its first axis")?;
    rule(
        map.stride_bytes[1..].iter().all(|stride| stride % 16 == 0 && *stride < 1 << 40),
        "needs strides that are multiples of 16 below 2^40",
    )?;
    rule(map.box_extents.iter().all(|extent| (1..=256).contains(extent)), "needs box extents from 1 to 256")?;
    let row_bytes = map.box_extents[0] * map.element_bytes;
    rule(row_bytes.is_multiple_of(16), "needs a box row that is a multiple of 16 bytes")?;
    rule(
        map.swizzle_bytes == 0 || (matches!(row_bytes, 32 | 64 | 128) && map.swizzle_bytes == row_bytes),
        "needs a swizzle of 32, 64 or 128 bytes, equal to a box row",
    )?;
    let box_bytes = map.box_extents[1..].iter().fold(u64::from(row_bytes), |bytes, extent| bytes * u64::from(*extent));
    rule(box_bytes <= kernel.shared_bytes.into(), "has a box larger than the block's shared memory")
}
