//! What the binding of each vendor's interface must provide.

use anyhow::ensure;
use shardgate_core::reason::{Code, Reason};

use crate::model::Device;

pub(super) const MIB: u64 = 1 << 20;
const MAX_DEVICES: u32 = 256;

/// A slot is one entry of the driver's list. It holds a device, or something else such as a
/// controller.
pub(crate) trait Driver: Send + Sync {
    fn slots(&self) -> anyhow::Result<Vec<u32>>;

    /// Must not touch other slots, so that one lost device does not make the rest unreadable.
    fn read(&self, slot: u32) -> anyhow::Result<Vec<Device>>;

    /// Pairs of indexes with a fast link from the first to the second.
    fn links(&self) -> Vec<(u32, u32)> {
        Vec::new()
    }

    /// Faults that were announced since the last call, each with its device's UUID.
    fn events(&self) -> anyhow::Result<Vec<(String, Reason)>> {
        Ok(Vec::new())
    }

    /// What this driver cannot report, if it is a fallback for the vendor's library.
    fn shortcoming(&self) -> Option<String> {
        None
    }
}

/// A single uncorrectable memory error makes a device unhealthy.
pub(super) fn memory_fault(errors: u64) -> Option<Reason> {
    (errors > 0).then(|| Code::MemoryErrors.with("uncorrectable memory errors"))
}

/// The slots `0..count`. A huge count means that the library is broken, so it is an error.
pub(super) fn numbered(count: u32) -> anyhow::Result<Vec<u32>> {
    ensure!(count <= MAX_DEVICES, "the library claims {count} devices; reinstall the driver");
    Ok((0..count).collect())
}
