//! The host's file system, as we see it from inside a container.

pub(crate) mod cdi;
mod containerd;
mod device_files;
mod enforcers;
mod facts;
mod toml_file;
mod toolkit;

use std::ffi::OsString;
use std::os::unix::fs::{FileTypeExt as _, MetadataExt as _};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context as _, ensure};
use wildmatch::WildMatch;

pub(crate) use self::device_files::{find_device_files, runtime_off};
pub(crate) use self::enforcers::{Enforcers, content_hash};
pub(crate) use self::facts::{HostFacts, HostReader};
pub(crate) use self::toolkit::{RuntimeSyntax, Toolkit};
use crate::model::Platform;

/// Where GKE installs NVIDIA's driver.
pub(crate) const GKE_DRIVER: &str = "/home/kubernetes/bin/nvidia";
/// Linux follows this many symbolic links in one path.
const MAX_LINKS: usize = 40;

/// The host's file system. Methods take and return paths as the host sees them, unless they say
/// otherwise.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    root: PathBuf,
    /// The root of a containerised driver, without a trailing slash.
    driver_root: String,
}

impl Host {
    pub(crate) fn new(root: &Path, driver_root: &Path) -> anyhow::Result<Self> {
        ensure!(root.is_dir(), "--host-root {} is not a directory", root.display());
        // --driver-root may include --host-root, as in `/host/run/nvidia/driver`.
        let inside = driver_root.strip_prefix(root).unwrap_or(driver_root);
        let inside = inside.to_str().context("--driver-root is not UTF-8")?.trim_matches('/');
        let driver_root = if inside.is_empty() { String::new() } else { format!("/{inside}") };
        Ok(Self { root: root.to_owned(), driver_root })
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.root == Path::new("/")
    }

    /// The flags that give a child process the same view of the host.
    pub(crate) fn flags(&self) -> [OsString; 4] {
        let driver_root = format!("{}/", self.driver_root);
        ["--host-root".into(), self.root.clone().into(), "--driver-root".into(), driver_root.into()]
    }

    /// The driver container's own file system, in which its absolute links resolve.
    pub(crate) fn driver_container(&self) -> Option<Self> {
        let root = self.locate(&self.driver_root);
        (root != self.root && root.is_dir()).then_some(Self { root, driver_root: String::new() })
    }

    /// Where we can open a host path. Absolute links are followed as the host would.
    pub(crate) fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        let reversed = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
        let mut ahead = reversed(path.as_ref());
        let mut walked = PathBuf::new();
        let mut links = 0;
        while let Some(part) = ahead.pop() {
            match part.to_str() {
                Some("/") => walked.clear(),
                Some(".") => {}
                Some("..") => drop(walked.pop()),
                _ => match fs::read_link(self.root.join(&walked).join(&part)) {
                    Ok(target) if links < MAX_LINKS => {
                        links += 1;
                        ahead.extend(reversed(&target));
                    }
                    _ => walked.push(part),
                },
            }
        }
        self.root.join(walked)
    }

    /// The inverse of `locate`. A path outside the root is taken to be the same on the host.
    pub(crate) fn host_path(&self, ours: &Path) -> String {
        let ours = std::path::absolute(ours).unwrap_or(ours.to_owned());
        Path::new("/").join(ours.strip_prefix(&self.root).unwrap_or(&ours)).display().to_string()
    }

    /// The trimmed text of a small file, if it can be read.
    pub(crate) fn read(&self, path: &str) -> Option<String> {
        self.try_read(path).ok().flatten()
    }

    /// Tells a file that does not exist from one that cannot be read at present.
    pub(crate) fn try_read(&self, path: &str) -> anyhow::Result<Option<String>> {
        use io::ErrorKind::{InvalidInput, NotFound, Unsupported};
        match fs::read(self.locate(path)) {
            Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).trim().to_owned())),
            // Some drivers list an attribute that the device lacks, and refuse to read it.
            Err(error) if matches!(error.kind(), NotFound | InvalidInput | Unsupported) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {path}")),
        }
    }

    /// The sorted names in a directory; none if there is no such directory.
    pub(crate) fn list(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.locate(directory)).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.filter_map(|it| it.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// The existing paths that match. Only the last segment may have wildcards.
    pub(crate) fn glob(&self, pattern: &str) -> Vec<String> {
        let mut paths = vec![pattern.to_owned()];
        if let Some((directory, last)) = pattern.rsplit_once('/').filter(|it| it.1.contains('*')) {
            let last = WildMatch::new(last);
            let names = self.list(directory).into_iter();
            paths =
                names.filter(|it| last.matches(it)).map(|it| format!("{directory}/{it}")).collect();
        }
        paths.retain(|path| self.locate(path).exists());
        paths
    }

    /// Where the host has the node that a container knows as `path`.
    ///
    /// Any file counts, so that a tree of plain files can stand in for a machine.
    pub(crate) fn node(&self, path: &str) -> Option<String> {
        let exists = |path: &String| fs::metadata(self.locate(path)).is_ok_and(|it| !it.is_dir());
        [format!("{}{path}", self.driver_root), path.to_owned()].into_iter().find(exists)
    }

    /// The device nodes directly inside a directory.
    pub(crate) fn nodes_in(&self, directory: &str) -> Vec<String> {
        let is_node =
            |it: fs::FileType| it.is_char_device() || it.is_block_device() || it.is_fifo();
        let mut paths = self.glob(&format!("{directory}/*"));
        paths
            .retain(|path| fs::metadata(self.locate(path)).is_ok_and(|it| is_node(it.file_type())));
        paths
    }

    /// The major and minor of a character device.
    pub(crate) fn device_numbers(&self, node: &str) -> Option<(u32, u32)> {
        let node =
            fs::metadata(self.locate(node)).ok().filter(|it| it.file_type().is_char_device())?;
        Some((rustix::fs::major(node.rdev()), rustix::fs::minor(node.rdev())))
    }

    pub(crate) fn platform(&self) -> Platform {
        let marks = [
            ("/dev/dxg", Platform::Wsl),
            ("/etc/nv_tegra_release", Platform::Tegra),
            (GKE_DRIVER, Platform::Gke),
        ];
        let found = marks.into_iter().find(|(path, _)| self.locate(path).exists());
        found.map(|(_, platform)| platform).unwrap_or_default()
    }

    /// A value that changes with each reboot.
    pub(crate) fn boot_id(&self) -> Option<String> {
        self.read("/proc/sys/kernel/random/boot_id")
    }

    /// The host's memory in whole GiB, since the exact figure varies between boots.
    pub(crate) fn memory_mib(&self) -> Option<u64> {
        let table = self.read("/proc/meminfo")?;
        let total = table.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
        let kib: u64 = total.trim_end_matches("kB").trim().parse().ok()?;
        Some((kib >> 20) << 10)
    }

    pub(crate) fn has_selinux(&self) -> bool {
        self.locate("/sys/fs/selinux/enforce").exists()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_stay_below_the_root() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("var")).unwrap();
        symlink("/run", root.path().join("var/run")).unwrap();
        symlink("../../../opt", root.path().join("var/opt")).unwrap();
        symlink("loop", root.path().join("loop")).unwrap();
        let host = Host::new(root.path(), Path::new("/")).unwrap();
        assert_eq!(host.locate("/var/run/cdi"), root.path().join("run/cdi"));
        assert_eq!(host.locate("/var/opt/x"), root.path().join("opt/x"));
        assert_eq!(host.node("/loop"), None);
    }
}
