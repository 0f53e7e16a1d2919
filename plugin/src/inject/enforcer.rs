//! Carries a slice's quota to the library that enforces it. We ship none of those.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::config::{Config, Mode, Scheduling};
use shardgate_core::text::short_hash;
use shardgate_core::vendor::templates;

use crate::host::Host;
use crate::model::{
    Device, Edits, Enforcement, HAMI_LIBRARY, Mount, Quota, ShardKind, VCANN_LIBRARY,
};

/// Host paths that vCANN-RT uses if they exist, each with its path in the container.
const VCANN_COMPANIONS: [(&str, &str); 3] = [
    ("/var/lib/xpu", "/var/lib/xpu"),
    ("/opt/xpu", "/opt/xpu"),
    ("/opt/xpu/bin/systemd-detect-virt", "/usr/bin/systemd-detect-virt"),
];

/// What a slice adds to its device's edits.
#[derive(Debug, Default)]
pub(crate) struct Provision {
    pub(crate) edits: Edits,
    /// Our own files that it mounts, by relative path. A new content gets a new name.
    pub(crate) files: Files,
}

/// By relative path. A path without content is a directory that containers write to.
pub(crate) type Files = BTreeMap<String, Option<String>>;

/// Which of the enforcers' files the host has: the usual ones, and those that `configs` name.
pub(crate) fn installed(host: &Host, configs: &[&Config]) -> BTreeSet<String> {
    let named =
        configs.iter().flat_map(|config| &config.devices).filter_map(|rule| match &rule.mode {
            Mode::Sliced { enforcer, .. } | Mode::Scheduled { enforcer, .. } => {
                enforcer.library.as_deref()
            }
            _ => None,
        });
    let libraries =
        named.chain([HAMI_LIBRARY, VCANN_LIBRARY]).filter(|it| host.locate(it).is_file());
    let companions = VCANN_COMPANIONS.map(|(source, _)| source).into_iter();
    libraries.chain(companions.filter(|it| host.locate(it).exists())).map(str::to_owned).collect()
}

/// What a shard adds to its device's edits. `directory` is the host path for its files.
pub(crate) fn provision(
    kind: &ShardKind,
    device: &Device,
    installed: &BTreeSet<String>,
    directory: &str,
) -> Provision {
    let mut builder = Builder { directory, installed, provision: Provision::default() };
    match kind {
        ShardKind::Slice(quota) => builder.slice(quota, device),
        ShardKind::Template(name) if name != templates::FULL => {
            builder.set("ASCEND_VNPU_SPECS", name)
        }
        _ => {}
    }
    builder.provision
}

fn vcann_file(quota: &Quota, device: &Device, virtual_id: u16, policy: Scheduling) -> String {
    let policy = match policy {
        Scheduling::FixedShare => 1,
        Scheduling::Elastic => 2,
        Scheduling::BestEffort => 3,
    };
    let (Quota { memory_mib, cores, .. }, physical_id, die) =
        (quota, device.index, device.compact_uuid());
    format!(
        "physical-npu-id={physical_id}\nvirtual-npu-id={virtual_id}\naicore-quota={cores}\n\
             memory-quota={memory_mib}\nshm-id={die}\nscheduling-policy={policy}\n"
    )
}

struct Builder<'a> {
    directory: &'a str,
    installed: &'a BTreeSet<String>,
    provision: Provision,
}

impl Builder<'_> {
    fn slice(&mut self, quota: &Quota, device: &Device) {
        match &quota.enforcement {
            Enforcement::None => {}
            Enforcement::Hami { library } => self.hami(quota, library.as_deref()),
            Enforcement::CuMask { first, last } => self.cu_mask(device, *first, *last),
            Enforcement::WholeNpu => self.mount("/dev/shm", "/dev/shm", false),
            Enforcement::Vcann { library, virtual_id, policy } => {
                self.vcann(library, vcann_file(quota, device, *virtual_id, *policy));
            }
        }
    }

    /// Sets every variable that could lift the quota, so that CDI overrides them all.
    fn hami(&mut self, quota: &Quota, library: Option<&str>) {
        for device in ["", "_0"] {
            self.set(
                &format!("CUDA_DEVICE_MEMORY_LIMIT{device}"),
                format!("{}m", quota.memory_mib),
            );
            self.set(&format!("CUDA_DEVICE_SM_LIMIT{device}"), quota.cores);
        }
        self.set("GPU_CORE_UTILIZATION_POLICY", "force");
        // The limits in this file override the variables. A file on the host would therefore pass
        // one pod's limits on to the next.
        self.set("CUDA_DEVICE_MEMORY_SHARED_CACHE", "/tmp/cudevshr.cache");
        if let Some(library) = library {
            self.preload(library, HAMI_LIBRARY);
            self.provision.files.insert("vgpulock".to_owned(), None);
            self.mount(&format!("{}/vgpulock", self.directory), "/tmp/vgpulock", false);
        }
    }

    fn cu_mask(&mut self, device: &Device, first: u32, last: u32) {
        // The `0:` of the mask means the first device in this variable, so it may list only ours.
        // Without an id of its own, it goes by its place: the container sees no other device.
        let visible = device.kfd_id.map_or("0".to_owned(), |id| format!("GPU-{id:016x}"));
        self.set("ROCR_VISIBLE_DEVICES", visible);
        self.set("HSA_CU_MASK", format!("0:{first}-{last}"));
        self.set("HSA_CU_MASK_SKIP_INIT", 0);
    }

    fn vcann(&mut self, library: &str, quota: String) {
        let name = format!("quota-{}", short_hash(&quota, 16));
        self.mount(&format!("{}/{name}", self.directory), "/etc/enpu/vcann-rt", true);
        self.provision.files.insert(format!("{name}/npu_info.config"), Some(quota));
        self.preload(library, library);
        self.mount("/dev/shm", "/dev/shm", false);
        for (source, target) in
            VCANN_COMPANIONS.into_iter().filter(|it| self.installed.contains(it.0))
        {
            self.mount(source, target, true);
        }
    }

    fn preload(&mut self, library: &str, container_path: &str) {
        let name = format!("preload-{}", short_hash(container_path, 16));
        self.mount(library, container_path, true);
        self.mount(&format!("{}/{name}", self.directory), "/etc/ld.so.preload", true);
        self.provision.files.insert(name, Some(format!("{container_path}\n")));
    }

    fn set(&mut self, name: &str, value: impl ToString) {
        self.provision.edits.env.insert(name.to_owned(), value.to_string());
    }

    fn mount(&mut self, host_path: &str, container_path: &str, read_only: bool) {
        let mount = Mount { host_path: host_path.to_owned(), read_only };
        self.provision.edits.mounts.insert(container_path.to_owned(), mount);
    }
}
