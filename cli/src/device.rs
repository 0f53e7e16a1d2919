//! The device that an administrator names on the command line.

use anyhow::{anyhow, ensure};
use shardgate_core::resource::is_dns_subdomain;
use shardgate_core::status::DeviceStatus;
use shardgate_core::text::quoted;

#[derive(Debug, clap::Args)]
pub(crate) struct DeviceArgs {
    /// The node that has the device
    pub(crate) node: String,
    /// A UUID, an index, or <vendor>/<index>
    pub(crate) device: String,
}

/// A node's name goes into selectors and paths.
pub(crate) fn check_node_name(node: &str) -> anyhow::Result<()> {
    ensure!(is_dns_subdomain(node), "{} is not a valid node name", quoted(node));
    Ok(())
}

/// The one device that `typed` means. The error lists the choices.
pub(crate) fn find<'a>(all: &'a [DeviceStatus], typed: &str) -> anyhow::Result<&'a DeviceStatus> {
    let is_meant =
        |device: &&DeviceStatus| is_called(device, typed) || qualified_name(device) == typed;
    match Vec::from_iter(all.iter().filter(is_meant))[..] {
        [device] => Ok(device),
        [] => {
            let known = all.iter().map(|it| format!("{} ({})", qualified_name(it), it.uuid));
            let known = Vec::from_iter(known).join(", ");
            let known = if known.is_empty() { "none that is known" } else { &known };
            Err(anyhow!("{} is not a device of this node, which has {known}", quoted(typed)))
        }
        [first, ..] => Err(anyhow!(
            "several vendors have a device {typed}; write {}/{typed}, or a UUID",
            first.vendor
        )),
    }
}

pub(crate) fn qualified_name(device: &DeviceStatus) -> String {
    format!("{}/{}", device.vendor, device.index)
}

pub(crate) fn is_called(device: &DeviceStatus, name: &str) -> bool {
    shardgate_core::node::names_device(name, device.index, &device.uuid)
}
