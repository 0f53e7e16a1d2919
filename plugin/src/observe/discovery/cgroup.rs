//! From a process to its container, and from a container to its cgroup.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::observe::host::Host;

const ROOT: &str = "/sys/fs/cgroup";
const PIDS_V1: &str = "/sys/fs/cgroup/pids";
/// A cgroup above a container has one of these in its name.
const PARENTS: [&str; 4] = ["kube", "pod", "burstable", "besteffort"];
/// Enough for a container under a kubelet's own `cgroupRoot`.
const MAX_DEPTH: usize = 6;

/// Whether the drivers show us the host's processes, as they do only in its PID namespace.
pub(crate) fn sees_host_processes(host: &Host) -> bool {
    let status = host.read("/proc/self/status").unwrap_or_default();
    let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    pids.is_some_and(|pids| pids.split_whitespace().count() == 1)
}

pub(super) fn container_of(host: &Host, pid: u32) -> Option<String> {
    host.read(&format!("/proc/{pid}/cgroup"))?.lines().find_map(container_in).map(str::to_owned)
}

/// The directory of each container in the cgroup v2 tree, by its ID.
pub(super) fn directories(host: &Host) -> BTreeMap<String, PathBuf> {
    let entry = |scope: &String| {
        // crun puts the processes into a child, and that is where NVIDIA's hook sets the limit.
        let child = format!("{scope}/container");
        let path = if host.locate(&child).is_dir() { &child } else { scope };
        // The host's mount is read-only to us, but a privileged container has its own.
        let own = Some(PathBuf::from(path)).filter(|own| own.is_dir());
        Some((container_in(path)?.to_owned(), own.unwrap_or_else(|| host.locate(path))))
    };
    containers(host, ROOT).iter().filter_map(entry).collect()
}

/// Whether a container of the pod with this UID is seen to have a process.
pub(crate) fn is_pod_running(host: &Host, uid: &str) -> bool {
    let spellings = [format!("pod{uid}"), format!("pod{}", uid.replace('-', "_"))];
    let all = [ROOT, PIDS_V1].into_iter().flat_map(|root| containers(host, root));
    all.filter(|path| spellings.iter().any(|pod| path.contains(pod)))
        .filter_map(|path| host.read(&format!("{path}/pids.current")))
        .any(|count| count.trim() != "0")
}

/// The host's path of each container's cgroup in one tree.
fn containers(host: &Host, root: &str) -> Vec<String> {
    let mut found = Vec::new();
    let mut level = vec![root.to_owned()];
    for _ in 0..MAX_DEPTH {
        for parent in std::mem::take(&mut level) {
            for name in host.list(&parent) {
                let path = format!("{parent}/{name}");
                if container_in(&path).is_some() {
                    found.push(path);
                } else if PARENTS.iter().any(|word| name.contains(word)) {
                    level.push(path);
                }
            }
        }
    }
    found
}

/// The segment after the outermost pod's. A path may start anywhere, since it is relative to the
/// reader's cgroup namespace, and a container may have cgroups of its own.
fn container_in(path: &str) -> Option<&str> {
    let is_pod = |segment: &str| {
        let uid = segment.trim_end_matches(".slice").rsplit_once("pod").map_or("", |it| it.1);
        uid.len() >= 32 && uid.chars().all(|c| c.is_ascii_hexdigit() || "-_".contains(c))
    };
    let mut below = path.split(['/', ':']).skip_while(|segment| !is_pod(segment)).skip(1);
    // Given systemd's names without systemd, containerd writes `<pod>.slice:cri-containerd:<ID>`.
    let segment = below.find(|segment| *segment != "cri-containerd")?;
    let id = segment.trim_end_matches(".scope").rsplit('-').next()?;
    let is_id = id.len() == 64 && id.chars().all(|c| c.is_ascii_hexdigit());
    (is_id && !segment.contains("conmon")).then_some(id)
}

#[cfg(test)]
mod tests {
    use super::container_in;

    #[test]
    fn finds_the_container_under_each_driver_version_and_runtime() {
        let cases = [
            (
                "0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_D.slice/cri-containerd-ID.scope",
                true,
            ),
            ("0::/kubepods.slice/kubepods-podU_D.slice/crio-ID.scope/container", true),
            ("0::/kubepods/besteffort/podUID/crio-ID", true),
            ("4:memory:/kubepods/burstable/podUID/ID", true),
            ("0::/../../kubepods-burstable-podU_D.slice/cri-containerd-ID.scope", true),
            (
                "1:cpu:/system.slice/containerd.service/kubepods-podU_D.slice:cri-containerd:ID",
                true,
            ),
            ("0::/kubepods/podSTATIC/ID/kubepods/podUID/OTHER", true),
            ("0::/kubepods.slice/kubepods-podU_D.slice/crio-conmon-ID.scope", false),
            ("0::/system.slice/docker-ID.scope", false),
            ("0::/kubepods/podUID", false),
        ];
        let id = "c0".repeat(32);
        let uid = "5c88f1e2-0000-4000-8000-00000000cafe";
        for (line, is_container) in cases {
            let path = line.replace("U_D", &uid.replace('-', "_")).replace("UID", uid);
            let path = path
                .replace("ID", &id)
                .replace("STATIC", &id[..32])
                .replace("OTHER", &"d".repeat(64));
            assert_eq!(container_in(&path), is_container.then_some(&*id), "{line}");
        }
    }
}
