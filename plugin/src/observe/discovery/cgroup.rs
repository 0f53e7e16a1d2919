//! From a process to its container, and from a container to its cgroup.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::observe::host::Host;

const ROOT: &str = "/sys/fs/cgroup";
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
    let mut found = BTreeMap::new();
    let mut level = vec![ROOT.to_owned()];
    for _ in 0..MAX_DEPTH {
        let below = |parent: &String| {
            Vec::from_iter(host.list(parent).iter().map(|it| format!("{parent}/{it}")))
        };
        level = level.iter().flat_map(below).collect();
        level.retain(|path| match container_in(path) {
            Some(id) => {
                // The host's mount is read-only to us, but a privileged container has its own.
                let own = Some(PathBuf::from(path)).filter(|own| own.is_dir());
                found.insert(id.to_owned(), own.unwrap_or_else(|| host.locate(path)));
                false
            }
            None => {
                let name = Path::new(path).file_name().unwrap_or_default().to_string_lossy();
                ["kube", "pod", "burstable", "besteffort"].iter().any(|word| name.contains(word))
            }
        });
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
