//! Where a vendor's libraries are on the host.

use std::env;
use std::env::consts::ARCH;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read as _;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use shardgate_core::vendor::Vendor;
use shardgate_core::{text, yaml};
use shardgate_daemon::file;

use super::loader_cache;
use crate::observe::host::Host;

const SYSTEM_DIRS: [&str; 6] =
    ["/usr/lib/<triplet>", "/lib/<triplet>", "/usr/lib64", "/lib64", "/usr/lib", "/usr/local/lib"];
const CDI_DIRS: [&str; 3] = ["/var/run/cdi", "/run/cdi", "/etc/cdi"];

/// Tries the usual directories, then the host loader's cache, and last what a CDI spec mounts.
///
/// A containerised driver comes first, since that is the one that the kernel is running.
pub(crate) fn find_library(host: &Host, vendor: Vendor, name: &str) -> Option<PathBuf> {
    let installed = |root: &Host| {
        let directories = vendor.profile().library_dirs.iter().chain(&SYSTEM_DIRS);
        let usual = directories.flat_map(|it| expand(root, it)).map(|it| format!("{it}/{name}"));
        let cached = || {
            let cache = fs::read(root.locate("/etc/ld.so.cache")).ok()?;
            first_loadable(root, loader_cache::paths(&cache, name))
        };
        first_loadable(root, usual).or_else(cached)
    };
    let found = host.driver_container().iter().chain([host]).find_map(installed);
    found.or_else(|| first_loadable(host, mounted_by_cdi(host, name)))
}

/// An `LD_LIBRARY_PATH` by which a vendor's libraries find each other. It leaves out directories
/// that are shared or hold a C library, as Talos's does, since that would not fit our loader.
pub(crate) fn loader_path(host: &Host, vendor: Vendor) -> OsString {
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let own = vendor.profile().library_dirs.iter().filter(|it| !it.contains('*'));
    let own = own.flat_map(|it| expand(host, it));
    let own = own.filter(|directory| host.glob(&format!("{directory}/libc.so*")).is_empty());
    let all = env::split_paths(&inherited).chain(own.map(|directory| host.locate(directory)));
    env::join_paths(all.filter(|it| it.is_dir())).unwrap_or(inherited)
}

fn expand(host: &Host, directory: &str) -> Vec<String> {
    if let Some((variable, rest)) = directory.strip_prefix('$').and_then(|it| it.split_once('/')) {
        return Vec::from_iter(env::var(variable).map(|home| format!("{home}/{rest}")));
    }
    match directory.split_once("/*/") {
        Some((parent, rest)) => {
            host.list(parent).iter().map(|it| format!("{parent}/{it}/{rest}")).collect()
        }
        None => vec![directory.replace("<triplet>", &format!("{ARCH}-linux-gnu"))],
    }
}

/// Drivers also install 32-bit copies of their libraries, under the same names.
fn first_loadable(host: &Host, paths: impl IntoIterator<Item = String>) -> Option<PathBuf> {
    let is_32_bit = |path: &Path| {
        let mut start = [0; 5];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == *b"\x7fELF\x01"
    };
    paths.into_iter().map(|path| host.locate(path)).find(|path| path.is_file() && !is_32_bit(path))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MountingSpec {
    container_edits: SpecMounts,
}

#[derive(Deserialize)]
struct SpecMounts {
    mounts: Vec<SpecMount>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SpecMount {
    host_path: String,
}

/// A spec mounts a library by its full version, such as `libnvidia-ml.so.580.65.06`.
fn mounted_by_cdi(host: &Host, name: &str) -> Vec<String> {
    let stem = format!("/{}.so", name.split(".so").next().unwrap_or(name));
    let mounts = |path: String| {
        let bytes = file::read(&host.locate(path)).ok()?;
        let text = text::unicode(&bytes).ok().filter(|text| text.contains(&stem))?;
        Some(yaml::parse_foreign::<MountingSpec>(text.as_bytes()).ok()??.container_edits.mounts)
    };
    let files = CDI_DIRS.iter().flat_map(|directory| {
        ["json", "yaml"].map(|ending| host.glob(&format!("{directory}/*.{ending}"))).concat()
    });
    let sources = files.filter_map(mounts).flatten().map(|mount| mount.host_path);
    sources.filter(|path| path.contains(&stem)).collect()
}
