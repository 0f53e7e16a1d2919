//! What NVIDIA's container runtime expects on this host, by its configuration.

use std::path::Path;

use serde::Deserialize;
use shardgate_core::node::NvidiaNames;
use shardgate_core::problem::{Code, Problem};

use super::containerd::ContainerdConfig;
use super::{Host, toml_file};

const PROGRAM: &str = "nvidia-container-runtime";
const FILE: &str = "nvidia-container-runtime/config.toml";
/// Where the GPU Operator installs the toolkit: by default, and on GKE.
const OPERATOR_DIRS: [&str; 2] =
    ["/usr/local/nvidia/toolkit", "/home/kubernetes/bin/nvidia/toolkit"];
/// The second is Talos's.
const CONFIG_DIRS: [&str; 2] = ["/etc", "/usr/local/etc"];
const PROGRAM_DIRS: [&str; 2] = ["/usr/bin", "/usr/local/bin"];

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Toolkit {
    #[default]
    Absent,
    /// It is installed, and will give a container nothing.
    Unusable(Problem),
    Usable(RuntimeSyntax, String),
}

/// How to ask a vendor's runtime for devices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RuntimeSyntax {
    pub(crate) names: NvidiaNames,
    /// Whether it reads the devices from a container's mounts, and ignores the variable.
    pub(crate) by_mounts: bool,
    /// Whether it may load NVIDIA's UVM module itself. Only its legacy hook does.
    pub(crate) may_load_uvm: bool,
}

impl RuntimeSyntax {
    /// What every other vendor's runtime takes.
    pub(crate) const PLAIN: Self =
        Self { names: NvidiaNames::Plain, by_mounts: false, may_load_uvm: true };

    pub(crate) fn reads_variable(self) -> bool {
        !self.by_mounts
    }
}

impl Toolkit {
    pub(super) fn find(host: &Host, containerd: &ContainerdConfig) -> Self {
        let program = containerd.nvidia_program();
        // The Operator's wrapper scripts point the runtime at a file beside them.
        let installs = match program.and_then(|path| Path::new(path).parent()?.to_str()) {
            Some(directory) => vec![directory],
            None => OPERATOR_DIRS.to_vec(),
        };
        let beside = installs.iter().map(|directory| format!("{directory}/.config/{FILE}"));
        let mut files = beside.chain(CONFIG_DIRS.map(|directory| format!("{directory}/{FILE}")));
        let configured = files.find_map(|path| Some((toml_file::read(host, &path)?, path)));
        let unconfigured = || {
            let usual = PROGRAM_DIRS.map(|directory| format!("{directory}/{PROGRAM}"));
            let mut programs = program.map(str::to_owned).into_iter().chain(usual);
            Some((Ok(ToolkitFile::default()), programs.find(|path| host.locate(path).is_file())?))
        };
        match configured.or_else(unconfigured) {
            None => Self::Absent,
            Some(_) if containerd.lacks_nvidia_handler() => Self::Unusable(no_handler(containerd)),
            Some((Err(error), _)) => Self::Unusable(Problem::new(
                Code::InjectionUnavailable,
                format!("NVIDIA's runtime has a broken configuration ({error})"),
                "correct that file",
            )),
            Some((Ok(file), source)) => Self::configured(&file, program, &source),
        }
    }

    fn configured(file: &ToolkitFile, program: Option<&str>, source: &str) -> Self {
        // Programs such as `nvidia-container-runtime.cdi` override the file's mode.
        let forced = program.and_then(|path| Path::new(path).extension()?.to_str());
        let forced = forced.filter(|mode| ["cdi", "legacy"].contains(mode));
        let (names, mode) = match forced.or(file.runtime.mode.as_deref()) {
            Some("cdi") => (NvidiaNames::Qualified, "cdi"),
            Some("legacy") => (NvidiaNames::Plain, "legacy"),
            Some("csv") => (NvidiaNames::Plain, "csv"),
            Some("jit-cdi") => (NvidiaNames::Either, "jit-cdi"),
            _ => (NvidiaNames::Either, "auto"),
        };
        let by_mounts = file.accepts_variable == Some(false);
        if by_mounts && !file.accepts_mounts {
            return Self::Unusable(Problem::new(
                Code::InjectionUnavailable,
                "NVIDIA's runtime serves only privileged containers",
                format!("set `accept-nvidia-visible-devices-as-volume-mounts = true` in {source}"),
            ));
        }
        let reads = if by_mounts { "mounts" } else { "the variable" };
        let why = format!("NVIDIA's runtime reads {reads}, in mode {mode} ({source})");
        Self::Usable(RuntimeSyntax { names, by_mounts, may_load_uvm: !mode.ends_with("cdi") }, why)
    }
}

pub(super) fn no_handler(containerd: &ContainerdConfig) -> Problem {
    let file = containerd.file.unwrap_or_default();
    Problem::new(
        Code::InjectionUnavailable,
        format!("{file} has no handler for NVIDIA's runtime"),
        "add one with `nvidia-ctk runtime configure --runtime=containerd`",
    )
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ToolkitFile {
    #[serde(rename = "accept-nvidia-visible-devices-envvar-when-unprivileged")]
    accepts_variable: Option<bool>,
    #[serde(rename = "accept-nvidia-visible-devices-as-volume-mounts")]
    accepts_mounts: bool,
    #[serde(rename = "nvidia-container-runtime")]
    runtime: Runtime,
}

#[derive(Default, Deserialize)]
struct Runtime {
    mode: Option<String>,
}
