//! Refuses a volume that asks a runtime for devices, or that hides a part of an injection.
//!
//! The runtime mounts the shallowest path first. So a volume above an injected path does not hide
//! it, but it does let the pod put a link there, and swap the file once the container runs.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use shardgate_core::text::quoted;
use shardgate_core::vendor::{DeviceAccess, VCANN_LIBRARY, Vendor};

use crate::admission::{ContainerDraft, Context, Denial};

pub(super) fn check(
    context: &Context<'_>,
    container: &ContainerDraft<'_>,
    ways: &BTreeSet<DeviceAccess>,
) -> Result<(), Denial> {
    let original = container.original;
    let volumes = original.volume_mounts.iter().map(|mount| {
        (
            format!("the volume {}", quoted(&mount.name)),
            &mount.mount_path,
            mount.host_path(&context.host_volumes),
        )
    });
    let devices = original
        .volume_devices
        .iter()
        .map(|it| (format!("the volume {}", quoted(&it.name)), &it.device_path, None));
    // The kubelet mounts an empty file there.
    let message = original
        .termination_message_path
        .iter()
        .map(|path| ("its termination message".to_owned(), path, None));
    for (what, written, host_path) in volumes.chain(devices).chain(message) {
        let mount = Mount { path: normal(written), host_path };
        if let Some(problem) = ways.iter().find_map(|way| problem(context, *way, &mount)) {
            let problem = format!("mounts {what} at {}, {problem}", quoted(written));
            return Err(Denial::request(&original.name, problem));
        }
    }
    Ok(())
}

struct Mount {
    path: PathBuf,
    host_path: Option<String>,
}

impl Mount {
    /// The host's own file at its own path is what the injection would mount too.
    fn mirrors_host(&self) -> bool {
        self.host_path.as_ref().is_some_and(|source| normal(source) == self.path)
    }
}

fn problem(context: &Context<'_>, way: DeviceAccess, mount: &Mount) -> Option<String> {
    let path = &*mount.path;
    let hidden =
        |needed| format!("which hides the {needed} that comes with its device; remove or move it");
    match way {
        // The runtime compares text, and not whole segments.
        DeviceAccess::RequestMount(prefix) if path.to_string_lossy().starts_with(prefix) => {
            Some("where the vendor's runtime reads it as a request for devices; remove it".into())
        }
        // Hosts keep a vendor's tools in different places, and manifests mount them from there.
        DeviceAccess::DevicePath(needed) if hides(path, needed) && mount.host_path.is_none() => {
            Some(hidden(needed))
        }
        DeviceAccess::SlicePath(needed) if hides(path, needed) && !mount.mirrors_host() => {
            Some(hidden(needed))
        }
        DeviceAccess::EnforcerPath(usual) => {
            let reaches = |needed: &&str| {
                path.starts_with(needed)
                    || Path::new(needed).starts_with(path) && !mount.mirrors_host()
            };
            let needed =
                [usual].into_iter().chain(other_libraries(context, usual)).find(reaches)?;
            Some(format!("which could replace {needed}, and so lift the slice's limits; move it"))
        }
        _ => None,
    }
}

/// A volume at `/dev` keeps the container runtime from making any device node.
fn hides(path: &Path, needed: &str) -> bool {
    path.starts_with(needed) || path == "/dev" && needed.starts_with("/dev/")
}

/// A container finds vCANN-RT where the host has it, which a rule can choose.
fn other_libraries<'a>(context: &Context<'a>, usual: &str) -> impl Iterator<Item = &'a str> {
    let rules = context.rules_of(Vendor::Ascend).filter(move |_| usual == VCANN_LIBRARY);
    rules.filter_map(|rule| rule.mode.enforcer()?.library.as_deref())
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
