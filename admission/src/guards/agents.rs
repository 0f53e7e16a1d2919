//! Recognises node agents, such as dcgm-exporter, which must see every device and request none.
//!
//! A tenant can copy any name, label or image. So we go by what only an administrator can grant,
//! and what gives a container the node's devices in any case.

use std::collections::BTreeSet;
use std::path::Path;

use shardgate_core::node::{KUBELET_ROOTS, KUBELET_SOCKET_DIRECTORIES};

use crate::context::Context;
use crate::pod::PodContainer;

/// NVIDIA's NRI plugin gives the devices of such an annotation to the container that it names.
const ANNOTATION_OF_CONTAINER: &str = "nvidia.cdi.k8s.io/container.";

/// Each container counts by itself, so that a privileged sidecar does not unguard its neighbours.
pub(super) fn is_agent(context: &Context<'_>, container: PodContainer<'_>) -> bool {
    let volumes = container.volume_mounts.iter().map(|mount| mount.name.as_str());
    let mut host_paths = volumes.filter_map(|name| context.host_volumes.get(name));
    container.is_privileged() || host_paths.any(|path| has_kubelets_socket(Path::new(path)))
}

/// Drops from `keys` the annotations that can give devices only to agents.
pub(super) fn drop_their_annotations(context: &Context<'_>, keys: &mut Vec<&str>) {
    let mut agents = BTreeSet::new();
    let mut others = BTreeSet::new();
    for container in context.pod.containers() {
        let kind = if is_agent(context, container) { &mut agents } else { &mut others };
        kind.insert(container.spec.name.as_str());
    }
    keys.retain(|key| match key.strip_prefix(ANNOTATION_OF_CONTAINER) {
        Some(name) if agents.contains(name) => false,
        _ => !others.is_empty(),
    });
}

fn has_kubelets_socket(path: &Path) -> bool {
    KUBELET_ROOTS.iter().filter_map(|root| path.strip_prefix(root).ok()).any(|below| {
        below.as_os_str().is_empty()
            || KUBELET_SOCKET_DIRECTORIES.iter().any(|name| below.starts_with(name))
    })
}
