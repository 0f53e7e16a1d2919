//! What containerd's configuration says about CDI and about NVIDIA's runtime.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use serde::Deserialize;

use super::{Host, toml_file};

const USUAL_FILE: &str = "/etc/containerd/config.toml";
/// Where RKE2 and k3s write theirs. Both run a containerd whose version ends in `-k3s<N>`.
const K3S_FILES: [&str; 2] = [
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
];
/// Those of k0s, MicroK8s and Talos. The usual file may exist too, for another containerd.
const OTHER_FILES: [&str; 3] = [
    "/etc/k0s/containerd.toml",
    "/var/snap/microk8s/current/args/containerd.toml",
    "/etc/cri/containerd.toml",
];
/// Also ends a circle of imports whose paths keep growing.
const MAX_FILES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub(super) u32, pub(super) u32, pub(super) u32);

/// The settings of all files together.
#[derive(Debug, Default)]
pub(super) struct ContainerdConfig {
    /// The main file, if there is one.
    pub(super) file: Option<&'static str>,
    /// The value of `enable_cdi`, and the file that sets it.
    pub(super) enable_cdi: Option<(bool, String)>,
    /// The value of `cdi_spec_dirs`, and the file that sets it.
    pub(super) cdi_spec_dirs: Option<(Vec<String>, String)>,
    /// Each runtime handler, with its program where that is not the default.
    handlers: BTreeMap<String, Option<String>>,
}

impl Version {
    /// Reads a Node's `containerRuntimeVersion`, such as `containerd://1.7.24-k3s1`.
    pub(super) fn of(runtime: &str) -> Option<Self> {
        let text = runtime.strip_prefix("containerd://")?.trim_start_matches('v');
        let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().ok());
        let mut next = || numbers.next().flatten();
        Some(Self(next()?, next().unwrap_or(0), next().unwrap_or(0)))
    }
}

impl ContainerdConfig {
    /// Reads the main file and its imports. `runtime` is absent while the Node is unknown.
    pub(super) fn read(host: &Host, runtime: Option<&str>) -> Result<Self, String> {
        let mut config = Self::default();
        if runtime.is_some_and(|name| !name.starts_with("containerd://")) {
            return Ok(config);
        }
        let is_v1 = runtime.and_then(Version::of).is_some_and(|version| version.0 < 2);
        let may_be_k3s = runtime.is_none_or(|name| name.contains("-k3s"));
        let candidates = K3S_FILES.into_iter().filter(|_| may_be_k3s).chain(OTHER_FILES);
        let main = candidates.chain([USUAL_FILE]).find(|path| host.locate(path).is_file());

        let mut pending = VecDeque::from_iter(main.map(str::to_owned));
        let mut seen = BTreeSet::new();
        while let Some(path) = pending.pop_front().filter(|_| seen.len() < MAX_FILES) {
            if !seen.insert(path.clone()) {
                continue;
            }
            let Some(file) = toml_file::read::<ContainerdFile>(host, &path).transpose()? else {
                continue;
            };
            // The pattern for `conf.d` is only in the default that containerd prints.
            for pattern in file.imports {
                pending
                    .extend(host.glob(&Path::new(&path).with_file_name(pattern).to_string_lossy()));
            }
            let Plugins { v1, v2, v3 } = file.plugins;
            for section in [v1, v2, v3].into_iter().flatten() {
                // In containerd 1, an import replaces the whole section. Later ones merge it.
                if is_v1 {
                    config = Self::default();
                }
                config.merge(section, &path);
            }
        }
        Ok(Self { file: main, ..config })
    }

    /// The program that the RuntimeClass `nvidia` runs, if it is named.
    pub(super) fn nvidia_program(&self) -> Option<&str> {
        let by_program = || self.handlers.values().flatten().find(|path| path.contains("nvidia"));
        self.handlers.get("nvidia").and_then(Option::as_ref).or_else(by_program).map(String::as_str)
    }

    /// Whether it lists handlers, none of which could be NVIDIA's runtime or a wrapper of it.
    pub(super) fn lacks_nvidia_handler(&self) -> bool {
        let is_stock = |program: &String| program.ends_with("runc") || program.ends_with("crun");
        !self.handlers.is_empty()
            && self.handlers.iter().all(|(name, program)| {
                !name.contains("nvidia") && program.as_ref().is_none_or(is_stock)
            })
    }

    /// Whether there is a file, and it lists no handler. It may not be the file that is in use.
    pub(super) fn lists_no_handler(&self) -> bool {
        self.file.is_some() && self.handlers.is_empty()
    }

    fn merge(&mut self, section: Cri, path: &str) {
        if let Some(enabled) = section.enable_cdi {
            self.enable_cdi = Some((enabled, path.to_owned()));
        }
        if let Some(directories) = section.cdi_spec_dirs {
            self.cdi_spec_dirs = Some((directories, path.to_owned()));
        }
        for (name, handler) in section.containerd.runtimes {
            let program = self.handlers.entry(name).or_default();
            *program = handler.options.program.filter(|path| !path.is_empty()).or(program.take());
        }
    }
}

#[derive(Deserialize)]
struct ContainerdFile {
    #[serde(default)]
    imports: Vec<String>,
    #[serde(default)]
    plugins: Plugins,
}

/// The CRI section has another name in each version of the file.
#[derive(Default, Deserialize)]
struct Plugins {
    #[serde(rename = "cri")]
    v1: Option<Cri>,
    #[serde(rename = "io.containerd.grpc.v1.cri")]
    v2: Option<Cri>,
    #[serde(rename = "io.containerd.cri.v1.runtime")]
    v3: Option<Cri>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Cri {
    enable_cdi: Option<bool>,
    cdi_spec_dirs: Option<Vec<String>>,
    containerd: Runtimes,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Runtimes {
    runtimes: BTreeMap<String, Handler>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Handler {
    options: Options,
}

#[derive(Default, Deserialize)]
struct Options {
    #[serde(rename = "BinaryName")]
    program: Option<String>,
}
