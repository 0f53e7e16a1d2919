//! What the binding of each vendor's interface must provide.

use anyhow::ensure;
use shardgate_core::reason::{Code, Reason};

use crate::model::Device;

pub(super) const MIB: u64 = 1 << 20;
const MAX_DEVICES: u32 = 256;

/// A slot is what the driver enumerates. It holds a device, or something else that it lists.
pub(crate) trait Driver: Send + Sync {
    fn slots(&self) -> anyhow::Result<Vec<u32>>;

    /// Touches no other slot, so that a lost card cannot take others with it.
    fn read(&self, slot: u32) -> anyhow::Result<Vec<Device>>;

    /// Pairs of indexes with a fast link from the first to the second.
    fn links(&self) -> Vec<(u32, u32)> {
        Vec::new()
    }

    /// Faults that were announced since the last call, each with its device's UUID.
    fn events(&self) -> anyhow::Result<Vec<(String, Reason)>> {
        Ok(Vec::new())
    }

    /// What is missing, if this is a fallback.
    fn shortcoming(&self) -> Option<String> {
        None
    }
}

/// The fault that a count of uncorrectable memory errors amounts to.
pub(super) fn memory_fault(errors: u64) -> Option<Reason> {
    (errors > 0).then(|| Code::MemoryErrors.with("uncorrectable memory errors"))
}

/// Slots from 0. An absurd count is a broken library, and not a reason to ask that often.
pub(super) fn numbered(count: u32) -> anyhow::Result<Vec<u32>> {
    ensure!(count <= MAX_DEVICES, "the library claims {count} devices; reinstall the driver");
    Ok((0..count).collect())
}
