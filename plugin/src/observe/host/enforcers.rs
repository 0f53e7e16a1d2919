//! What the host has of the enforcers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::Hasher as _;
use std::os::unix::fs::MetadataExt as _;

use shardgate_core::config::Config;
use shardgate_core::text::short_hash;
use shardgate_core::vendor::{HAMI_LIBRARY, VCANN_COMPANIONS, VCANN_LIBRARY};

use super::{GKE_DRIVER, Host};

/// The driver's libraries that HAMi-core is linked to.
const HAMI_NEEDS: [&str; 2] = ["libcuda.so.1", "libnvidia-ml.so.1"];

#[derive(Clone, Debug, Default)]
pub(crate) struct Enforcers {
    /// Which of their files the host has: the usual ones, and those that a configuration names.
    pub(crate) files: BTreeSet<String>,
    /// The libraries among those, by path.
    versions: BTreeMap<String, LibraryVersion>,
    boot_id: String,
    /// Where a container on GKE has the libraries that HAMi-core needs.
    pub(crate) gke_libraries: Vec<String>,
}

#[derive(Clone, Debug)]
struct LibraryVersion {
    /// The inode, size and time of change, which spare us reading the file in each pass.
    stamp: (u64, u64, i64, i64),
    hash: String,
}

impl Enforcers {
    /// `earlier` is the result of the last call.
    pub(crate) fn find(host: &Host, configs: &[&Config], earlier: &Self) -> Self {
        let rules = configs.iter().flat_map(|config| &config.devices);
        let named = rules.filter_map(|rule| rule.mode.enforcer()?.library.as_deref());
        let mut versions = BTreeMap::new();
        for path in BTreeSet::from_iter(named.chain([HAMI_LIBRARY, VCANN_LIBRARY])) {
            let version = LibraryVersion::of(host, path, earlier.versions.get(path));
            versions.extend(version.map(|version| (path.to_owned(), version)));
        }
        let is_on_gke = |name: &&str| host.locate(format!("{GKE_DRIVER}/lib64/{name}")).exists();
        let gke_libraries = HAMI_NEEDS.into_iter().filter(is_on_gke);
        Self {
            files: versions.keys().cloned().chain(vcann_companions(host)).collect(),
            versions,
            boot_id: host.boot_id().unwrap_or_default(),
            gke_libraries: Vec::from_iter(
                gke_libraries.map(|name| format!("/usr/local/nvidia/lib64/{name}")),
            ),
        }
    }

    /// All that a vNPU's slice needs to know. Unlike [`find`](Self::find), it reads no library.
    pub(crate) fn for_vnpus(host: &Host) -> Self {
        Self { files: vcann_companions(host).collect(), ..Self::default() }
    }

    /// The name of HAMi-core's accounting file. Another version of the library would misread the
    /// file, and after a reboot it may hold a lock that nobody will release.
    pub(crate) fn accounting_name(&self, library: &str) -> String {
        let hash = self.versions.get(library).map_or("", |version| &version.hash);
        format!("vgpu-{}", short_hash(&format!("{hash} {}", self.boot_id), 12))
    }
}

fn vcann_companions(host: &Host) -> impl Iterator<Item = String> {
    let sources = VCANN_COMPANIONS.map(|(source, _)| source).into_iter();
    sources.filter(|path| host.locate(path).exists()).map(str::to_owned)
}

pub(crate) fn content_hash(content: &[u8]) -> String {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(content);
    format!("{:016x}", hasher.finish())
}

impl LibraryVersion {
    fn of(host: &Host, library: &str, earlier: Option<&Self>) -> Option<Self> {
        let path = host.locate(library);
        let file = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        let stamp = (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
        let hash = match earlier {
            Some(earlier) if earlier.stamp == stamp => earlier.hash.clone(),
            _ => content_hash(&fs::read(&path).unwrap_or_default()),
        };
        Some(Self { stamp, hash })
    }
}
