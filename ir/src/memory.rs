//! Asks whether the host has room before taking much. Linux grants almost any request, and kills the process later.

use crate::error::{Result, fail};

/// Smaller requests are not worth the question.
const SMALL: u64 = 1 << 20;
/// In both versions of control groups, which containers use: the folder, its limit, and its use apart from caches.
const GROUPS: [[&str; 3]; 2] =
    [["/sys/fs/cgroup", "memory.max", "anon"], ["/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"]];

/// Fails if the process cannot have this many more bytes.
pub fn require(bytes: u64) -> Result<()> {
    match (bytes >= SMALL).then(available).flatten() {
        Some(free) if free < bytes => {
            fail!(Limit, "it needs {} MiB of the host's memory, and {} MiB are free", bytes >> 20, free >> 20)
        }
        _ => Ok(()),
    }
}

/// `count` zeros, or an error if the host has no room for them.
pub fn allocate<T: Clone + Default>(count: u64) -> Result<Vec<T>> {
    let (bytes, mut zeros) = (count.saturating_mul(size_of::<T>() as u64), Vec::new());
    require(bytes)?;
    if zeros.try_reserve_exact(count as usize).is_err() {
        fail!(Limit, "it needs {} MiB, which the host's memory cannot give", bytes >> 20);
    }
    zeros.resize(count as usize, T::default());
    Ok(zeros)
}

fn available() -> Option<u64> {
    let host = number_after("MemAvailable:", "/proc/meminfo")? + number_after("SwapFree:", "/proc/meminfo")?;
    let groups = GROUPS.iter().filter_map(|[folder, limit, used]| {
        let limit: u64 = std::fs::read_to_string(format!("{folder}/{limit}")).ok()?.trim().parse().ok()?;
        Some(limit.saturating_sub(number_after(used, &format!("{folder}/memory.stat"))?))
    });
    groups.chain([host << 10]).min()
}

fn number_after(key: &str, path: &str) -> Option<u64> {
    std::fs::read_to_string(path).ok()?.split_whitespace().skip_while(|word| *word != key).nth(1)?.parse().ok()
}
