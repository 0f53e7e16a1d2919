//! Reads NVIDIA's devices from procfs, as a fallback for a host where NVML cannot be used.

use anyhow::Context as _;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text::printable;
use shardgate_core::vendor::Vendor;

use super::binding::{Driver, numbered};
use crate::model::Device;
use crate::observe::host::Host;

const GPUS: &str = "/proc/driver/nvidia/gpus";

struct Procfs {
    host: Host,
    why: String,
    unusable: bool,
}

/// The PCI addresses, in the order of NVML's indexes.
pub(super) fn addresses(host: &Host) -> Vec<String> {
    host.list(GPUS)
}

/// `cause` is why NVML failed. If procfs lists no device either, that is the error.
pub(super) fn open(host: &Host, cause: anyhow::Error) -> anyhow::Result<Box<dyn Driver>> {
    if addresses(host).is_empty() {
        return Err(cause);
    }
    let unusable = super::nvml::is_mismatch(&cause);
    Ok(Box::new(Procfs { host: host.clone(), why: format!("{cause:#}"), unusable }))
}

impl Driver for Procfs {
    fn slots(&self) -> anyhow::Result<Vec<u32>> {
        numbered(addresses(&self.host).len().try_into()?)
    }

    fn read(&self, index: u32) -> anyhow::Result<Vec<Device>> {
        let address =
            addresses(&self.host).into_iter().nth(index as usize).context("it has gone")?;
        let path = format!("{GPUS}/{address}/information");
        let text = self.host.read(&path).with_context(|| format!("cannot read {path}"))?;
        let field = |name: &str| {
            let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
            value.map(|value| printable(value.trim()))
        };
        let uuid = field("GPU UUID").with_context(|| format!("{path} has no UUID"))?;
        Ok(vec![Device {
            model: field("Model").unwrap_or_default(),
            minor: field("Device Minor").and_then(|it| it.parse().ok()),
            pci_address: Some(address),
            fault: self.unusable.then(|| Problem::usual(Code::Unreadable, &self.why)),
            ..Device::new(Vendor::Nvidia, index, uuid)
        }])
    }

    fn shortcoming(&self) -> Option<Problem> {
        let cause =
            format!("read from procfs, without memory, MIG or Xid events, because {}", self.why);
        Some(Problem::new(Code::Unreadable, cause, "repair the driver's library"))
    }

    fn is_fallback(&self) -> bool {
        true
    }
}
