//! Whether a container could still start with a spec. A driver upgrade renames every library.

use super::format::{ContainerEdits, DeviceNode};
use crate::observe::host::Host;

/// The first thing in `edits` that the host no longer has.
pub(super) fn outdated(host: &Host, edits: &ContainerEdits) -> Option<String> {
    let sources = edits.mounts.iter().map(|mount| mount.host_path.as_str());
    let programs = edits.hooks.iter().map(|hook| hook.path.as_str());
    let nodes = edits.device_nodes.iter().map(DeviceNode::source);
    // The source of a mount such as a tmpfs is no path.
    let mut paths = sources.chain(programs).chain(nodes).filter(|path| path.starts_with('/'));
    if let Some(path) = paths.find(|path| !host.locate(path).exists()) {
        return Some(format!("the host has no {path}"));
    }
    edits.device_nodes.iter().find_map(|node| renumbered(host, node))
}

fn renumbered(host: &Host, node: &DeviceNode) -> Option<String> {
    // Without a major, the runtime looks both numbers up. A minor of 0 is left out.
    let recorded = (node.major.filter(|major| *major != 0)?, node.minor.unwrap_or(0));
    let (major, minor) = host.device_numbers(node.source()).filter(|now| *now != recorded)?;
    Some(format!("{} is now {major}:{minor}, not {}:{}", node.source(), recorded.0, recorded.1))
}
