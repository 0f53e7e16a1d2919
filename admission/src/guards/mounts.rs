//! Refuses a volume that asks a runtime for devices, or that hides a part of an injection.
//!
//! The runtime mounts the shallowest path first. So a volume above an injected path does not hide
//! it, but it does let the pod put a link there, and swap the file once the container runs.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use shardgate_core::text::quoted;
use shardgate_core::vendor::{DeviceAccess, VCANN_LIBRARY, Vendor};

use crate::context::Context;
use crate::denial::{Denial, Flaw};
use crate::pod::PodContainer;

struct MountPoint<'a> {
    /// Absent for the termination message, for which the kubelet mounts an empty file.
    volume: Option<&'a str>,
    written: &'a str,
    host_path: Option<String>,
}

pub(super) fn check(
    context: &Context<'_>,
    container: PodContainer<'_>,
    access: &BTreeSet<DeviceAccess>,
) -> Result<(), Denial> {
    let volumes = container.volume_mounts.iter().map(|mount| MountPoint {
        volume: Some(&mount.name),
        written: &mount.mount_path,
        host_path: mount.host_path(&context.host_volumes),
    });
    let devices = container.volume_devices.iter().map(|device| MountPoint {
        volume: Some(&device.name),
        written: &device.device_path,
        host_path: None,
    });
    let message = container.termination_message_path.as_deref();
    let message = message.map(|written| MountPoint { volume: None, written, host_path: None });
    for mount in volumes.chain(devices).chain(message) {
        let path = normal(mount.written);
        if let Some(flaw) = access.iter().find_map(|row| flaw(context, *row, &mount, &path)) {
            let what = match mount.volume {
                Some(name) => format!("the volume {}", quoted(name)),
                None => "its termination message".to_owned(),
            };
            let mounts = format!("mounts {what} at {},", quoted(mount.written));
            return Err(flaw.after(&mounts).of_container(&container.name));
        }
    }
    Ok(())
}

fn flaw(
    context: &Context<'_>,
    row: DeviceAccess,
    mount: &MountPoint<'_>,
    path: &Path,
) -> Option<Flaw> {
    // The host's own file at its own path is what the injection would mount too.
    let mirrors_host = || mount.host_path.as_ref().is_some_and(|source| normal(source) == path);
    let hidden = |needed| {
        Flaw::new(
            format!("which hides the {needed} that comes with its device"),
            "remove or move it",
        )
    };
    match row {
        // The runtime compares text, and not whole segments.
        DeviceAccess::RequestMount(prefix) if path.to_string_lossy().starts_with(prefix) => Some(
            Flaw::new("where the vendor's runtime reads it as a request for devices", "remove it"),
        ),
        // Hosts keep a vendor's tools in different places, and manifests mount them from there.
        DeviceAccess::DevicePath(needed) if hides(path, needed) && mount.host_path.is_none() => {
            Some(hidden(needed))
        }
        DeviceAccess::SlicePath(needed) if hides(path, needed) && !mirrors_host() => {
            Some(hidden(needed))
        }
        DeviceAccess::EnforcerPath(usual) => {
            let reaches = |needed: &&str| {
                path.starts_with(needed) || Path::new(needed).starts_with(path) && !mirrors_host()
            };
            let needed = enforcer_paths(context, usual).into_iter().find(reaches)?;
            let cause = format!("which could replace {needed}, and so lift the slice's limits");
            Some(Flaw::new(cause, "move it"))
        }
        _ => None,
    }
}

/// A volume at `/dev` keeps the container runtime from making any device node.
fn hides(path: &Path, needed: &str) -> bool {
    path.starts_with(needed) || path == "/dev" && needed.starts_with("/dev/")
}

/// A container finds vCANN-RT where the host has it, which a rule can choose.
fn enforcer_paths<'a>(context: &Context<'a>, usual: &'a str) -> Vec<&'a str> {
    let mut paths = vec![usual];
    if usual == VCANN_LIBRARY {
        let rules = context.rules_of(Vendor::Ascend);
        paths.extend(rules.filter_map(|rule| rule.mode.enforcer()?.library.as_deref()));
    }
    paths
}

/// The path as the runtime reads it: from the root, and without `.`, `..` or doubled slashes.
fn normal(written: &str) -> PathBuf {
    let mut path = PathBuf::from("/");
    for component in Path::new(written).components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::ParentDir => _ = path.pop(),
            _ => {}
        }
    }
    path
}
