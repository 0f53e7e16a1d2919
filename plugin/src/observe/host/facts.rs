//! What injection must know of the host, read once for each pass.

use std::path::{Path, PathBuf};

use shardgate_core::config::Config;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text::printable;
use shardgate_core::vendor::Vendor;

use super::Host;
use super::cdi::{SpecSurvey, Specs};
use super::containerd::{ContainerdConfig, Version};
use super::enforcers::Enforcers;
use super::toolkit::{self, Toolkit};
use crate::model::Platform;
use crate::observe::discovery::find_library;
use crate::store::limits_dir;

/// The first containerd that takes CDI names from the kubelet.
const FIRST_WITH_CDI: Version = Version(1, 7, 2);

#[derive(Clone, Debug, Default)]
pub(crate) struct HostFacts {
    /// The CDI specs that other tools wrote.
    pub(crate) specs: Specs,
    pub(crate) enforcers: Enforcers,
    /// The host path of the directory for the files that slices mount.
    pub(crate) slices_dir: String,
    /// Our own path of the directory for their limits and accounting.
    pub(crate) limits_dir: PathBuf,
    /// Why the container runtime would drop a CDI request.
    pub(crate) cdi_off: Option<String>,
    /// Why the container runtime would not find the specs that we write.
    pub(crate) own_specs_unread: Option<Problem>,
    /// Whether the container runtime is known. If not, `cdi_off` rests on its files alone.
    pub(crate) knows_runtime: bool,
    pub(crate) toolkit: Toolkit,
    pub(crate) platform: Platform,
    /// Whether NVIDIA's driver is installed. Without it, an inventory may describe any host.
    pub(crate) has_nvidia_driver: bool,
    /// A file that could not be read, so that a choice may rest on defaults.
    pub(crate) unread: Option<String>,
    /// Why containerd may never run NVIDIA's runtime, though we cannot be sure.
    pub(crate) handler_doubt: Option<Problem>,
}

impl HostFacts {
    /// How NVIDIA's container toolkit is set up; absent if the host has none.
    pub(crate) fn toolkit(&self) -> Option<String> {
        match &self.toolkit {
            Toolkit::Absent => None,
            Toolkit::Unusable(problem) => Some(problem.to_string()),
            Toolkit::Usable(_, text) => Some(text.clone()),
        }
    }
}

pub(crate) struct HostReader {
    host: Host,
    survey: SpecSurvey,
    slices_dir: String,
    limits_dir: PathBuf,
    enforcers: Enforcers,
}

impl HostReader {
    pub(crate) fn new(host: Host, cdi_dir: PathBuf, slices_dir: &Path) -> Self {
        Self {
            slices_dir: host.host_path(slices_dir),
            limits_dir: limits_dir(slices_dir),
            enforcers: Enforcers::default(),
            survey: SpecSurvey::new(host.clone(), cdi_dir),
            host,
        }
    }

    pub(crate) fn host(&self) -> &Host {
        &self.host
    }

    /// `runtime` is the Node's `containerRuntimeVersion`, where that is known.
    pub(crate) fn read(&mut self, runtime: Option<&str>, configs: &[&Config]) -> HostFacts {
        let host = &self.host;
        let containerd = ContainerdConfig::read(host, runtime);
        let unread = containerd.as_ref().err().cloned();
        let containerd = containerd.unwrap_or_default();
        let is_installed = |name: &&str| find_library(host, Vendor::Nvidia, name).is_some();
        self.enforcers = Enforcers::find(host, configs, &self.enforcers);
        let spec_dirs = containerd.cdi_spec_dirs.as_ref().map(|(directories, _)| &directories[..]);
        HostFacts {
            specs: self.survey.current(spec_dirs),
            own_specs_unread: own_specs_unread(&self.survey, &containerd),
            enforcers: self.enforcers.clone(),
            limits_dir: self.limits_dir.clone(),
            slices_dir: self.slices_dir.clone(),
            cdi_off: cdi_off(runtime, &containerd),
            knows_runtime: runtime.is_some(),
            toolkit: Toolkit::find(host, &containerd),
            platform: host.platform(),
            has_nvidia_driver: Vendor::Nvidia.profile().libraries.iter().any(is_installed),
            unread,
            handler_doubt: containerd.lists_no_handler().then(|| toolkit::no_handler(&containerd)),
        }
    }
}

fn own_specs_unread(survey: &SpecSurvey, config: &ContainerdConfig) -> Option<Problem> {
    let (directories, file) = config.cdi_spec_dirs.as_ref()?;
    if directories.iter().any(|directory| survey.is_our_directory(directory)) {
        return None;
    }
    let ours = survey.our_directory();
    let cause =
        format!("it needs a CDI spec of ours, but `cdi_spec_dirs` in {file} leaves out {ours}");
    Some(Problem::new(Code::SpecUnusable, cause, "add it, and restart containerd"))
}

/// An unknown runtime counts as one with CDI, since every current one has it.
fn cdi_off(runtime: Option<&str>, config: &ContainerdConfig) -> Option<String> {
    let name = printable(runtime.unwrap_or_default());
    match (Version::of(&name), &config.enable_cdi) {
        (None, _) if name.starts_with("docker://") => Some(format!("{name} drops CDI requests")),
        (Some(version), _) if version < FIRST_WITH_CDI => Some(format!("{name} has no CDI")),
        (_, Some((false, file))) => Some(format!("{file} turns CDI off")),
        (Some(Version(1, ..)), None) => Some(format!("{name} has CDI off without `enable_cdi`")),
        _ => None,
    }
}
