//! What the binding of each vendor's interface must provide.

use std::path::Path;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use shardgate_core::problem::{Code, Problem};

use crate::model::{Device, UsageSample};

pub(super) const MIB: u64 = 1 << 20;
const MAX_DEVICES: u32 = 256;

/// A slot is one entry of the driver's list. It holds a device, or something else such as a
/// controller.
pub(crate) trait Driver: Send + Sync {
    fn slots(&self) -> anyhow::Result<Vec<u32>>;

    /// Must not touch other slots, so that one lost device does not make the rest unreadable.
    ///
    /// A query that fails must fail the read. Only what a device does not support may be left out.
    fn read(&self, slot: u32) -> anyhow::Result<Vec<Device>>;

    /// Pairs of these indexes with a fast link from the first to the second.
    fn links(&self, _among: &[u32]) -> anyhow::Result<Vec<(u32, u32)>> {
        Ok(Vec::new())
    }

    /// The errors that were announced since the last call.
    fn events(&self) -> anyhow::Result<Vec<Xid>> {
        Ok(Vec::new())
    }

    /// One sample for each device that `read` gives, or none if the library has no such figures.
    fn usage(&self, _slot: u32) -> anyhow::Result<Vec<UsageSample>> {
        Ok(Vec::new())
    }

    /// Makes sure that the driver holds a cgroup to this much of the slot's memory.
    fn hold(&self, _slot: u32, _cgroup: &Path, _bytes: u64) -> anyhow::Result<()> {
        anyhow::bail!("the driver has no memory limits")
    }

    /// The driver's version, where its library tells it.
    fn version(&self) -> Option<String> {
        None
    }

    /// What this driver cannot report on this host, and why.
    fn shortcoming(&self) -> Option<Problem> {
        None
    }

    /// Whether it stands in for the vendor's library, and so sees no faults, MIG or memory.
    fn is_fallback(&self) -> bool {
        false
    }
}

/// An error that NVIDIA's driver announced. It does so only once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Xid {
    pub(crate) uuid: String,
    pub(crate) number: u32,
    /// The GPU instance and the compute instance, if it concerns just one MIG instance.
    pub(crate) instance: Option<(u32, u32)>,
}

/// A single uncorrectable memory error makes a device unhealthy.
pub(super) fn memory_fault(errors: u64) -> Option<Problem> {
    (errors > 0).then(|| Problem::usual(Code::MemoryErrors, "uncorrectable memory errors"))
}

/// The slots `0..count`. A huge count means that the library is broken, so it is an error.
pub(super) fn numbered(count: u32) -> anyhow::Result<Vec<u32>> {
    ensure!(count <= MAX_DEVICES, "the library claims {count} devices; reinstall the driver");
    Ok((0..count).collect())
}
