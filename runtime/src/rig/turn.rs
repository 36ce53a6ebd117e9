//! Timing processes on one card take turns, so that searches side by side do not spoil each other's times.

use crate::driver::{call, device};
use cudarc::driver::sys;
use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

/// A process that holds the card for longer has probably been stopped.
const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_micros(500);

/// The file that the processes on one card lock.
pub(super) struct Turns(File);

/// The card is this process's while this lives.
pub(super) struct Turn<'a>(&'a File);

impl Turns {
    /// Nothing where no file can be shared, which costs only the protection.
    pub fn of(ordinal: u32) -> Option<Turns> {
        let (device, mut uuid) = (device(ordinal).ok()?, sys::CUuuid { bytes: [0; 16] });
        // SAFETY: the result goes to a live value.
        unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, device)) }.ok()?;
        let number = u128::from_be_bytes(uuid.bytes.map(|byte| byte as u8));
        Turns::at(&std::env::temp_dir().join(format!("superopt-{number:032x}.lock")))
    }

    fn at(path: &Path) -> Option<Turns> {
        // Another user's file can be locked though it cannot be written.
        File::create_new(path).or_else(|_| File::open(path)).ok().map(Turns)
    }

    pub fn take(&self) -> Turn<'_> {
        let start = Instant::now();
        while matches!(self.0.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < PATIENCE {
            std::thread::sleep(PAUSE);
        }
        Turn(&self.0)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.unlock().ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_starts_when_the_one_before_has_ended() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| Turns::at(&folder.path().join("card")).unwrap());
        let turn = first.take();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| (second.take(), Instant::now()).1);
            std::thread::sleep(50 * PAUSE);
            let ended = Instant::now();
            drop(turn);
            assert!((ended..ended + PATIENCE / 2).contains(&waiter.join().unwrap()));
        });
    }
}
