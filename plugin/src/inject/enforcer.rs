//! Carries a slice's quota to the library that enforces it. We ship none of those.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_core::config::{Config, Mode, Scheduling};
use shardgate_core::text::short_hash;
use shardgate_core::vendor::{
    HAMI_CACHE, HAMI_LIBRARY, HAMI_LOCKS, PRELOAD, SHARED_MEMORY, VCANN_COMPANIONS, VCANN_LIBRARY,
    VCANN_QUOTA, templates,
};

use crate::host::Host;
use crate::model::{Device, Edits, Enforcement, Mount, Quota, ShardKind};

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

/// What a shard adds to its device's edits. `name` tells it from its pod's other shards, and
/// `directory` is the host path for its files.
pub(crate) fn provision(
    kind: &ShardKind,
    device: &Device,
    name: &str,
    installed: &BTreeSet<String>,
    directory: &str,
) -> Provision {
    let mut builder = Builder { name, directory, installed, provision: Provision::default() };
    match kind {
        ShardKind::Slice(quota) => {
            builder.slice(quota, device);
            builder.driver_limit(&[(quota, device)]);
        }
        ShardKind::Template(name) if name != templates::FULL => {
            builder.set("ASCEND_VNPU_SPECS", name)
        }
        _ => {}
    }
    builder.provision
}

/// What a claim's quotas add to its devices' edits. They come in the container's order of devices.
pub(crate) fn provision_claim(
    quotas: &[(&Quota, &Device)],
    name: &str,
    installed: &BTreeSet<String>,
    directory: &str,
) -> Provision {
    let mut builder = Builder { name, directory, installed, provision: Provision::default() };
    quotas.iter().for_each(|(quota, device)| builder.slice(quota, device));
    builder.driver_limit(quotas);
    if quotas.len() > 1 {
        builder.number_devices(quotas);
    }
    builder.provision
}

/// Without an id of its own, a device goes by its place among those that the container sees.
fn rocm_name(device: &Device, place: usize) -> String {
    device.kfd_id.map_or(place.to_string(), |id| format!("GPU-{id:016x}"))
}

fn vcann_file(quota: &Quota, device: &Device, virtual_id: u16, policy: Scheduling) -> String {
    let policy = match policy {
        Scheduling::FixedShare => 1,
        Scheduling::Elastic => 2,
        Scheduling::BestEffort => 3,
    };
    let (Quota { memory_mib, cores, .. }, physical_id, die) =
        (quota, device.index, device.compact_uuid());
    // vCANN-RT has no unthrottled slice, so a claim without cores gets its share of the memory.
    let share = || (memory_mib * 100 / device.memory_mib.unwrap_or(0).max(1)).clamp(1, 100);
    let cores = if *cores == 0 { share() } else { u64::from(*cores) };
    format!(
        "physical-npu-id={physical_id}\nvirtual-npu-id={virtual_id}\naicore-quota={cores}\n\
             memory-quota={memory_mib}\nshm-id={die}\nscheduling-policy={policy}\n"
    )
}

struct Builder<'a> {
    name: &'a str,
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
            Enforcement::WholeNpu => self.mount(SHARED_MEMORY, SHARED_MEMORY, false),
            Enforcement::Vcann { library, virtual_id, policy } => {
                self.vcann(library, vcann_file(quota, device, *virtual_id, *policy));
            }
        }
    }

    /// NVIDIA's hook needs both variables, and gives every device the same limit. Limits that differ
    /// are therefore left to the probe.
    fn driver_limit(&mut self, quotas: &[(&Quota, &Device)]) {
        let Some(mib) = quotas.first().map(|(quota, _)| quota.memory_mib) else { return };
        let suits = |(quota, device): &(&Quota, &Device)| {
            quota.memory_mib == mib && device.limits_memory && device.memory_mib != Some(mib)
        };
        if quotas.iter().all(suits) {
            self.set("NVIDIA_GPU_MEMORY_LIMIT", mib);
            self.set("NVIDIA_GPU_MEMORY_REQUEST", 0);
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
        self.set("CUDA_DISABLE_CONTROL", false);
        self.set("CUDA_OVERSUBSCRIBE", false);
        self.set("CUDA_REDIRECT", HAMI_LIBRARY);
        // The limits in this file override the variables, so no two slices may share one. /dev/shm
        // is new for each pod, and any user can write there even under a read-only root.
        self.set(
            "CUDA_DEVICE_MEMORY_SHARED_CACHE",
            format!("{HAMI_CACHE}-{}", short_hash(self.name, 12)),
        );
        if let Some(library) = library {
            self.preload(library, HAMI_LIBRARY);
            self.provision.files.insert("vgpulock".to_owned(), None);
            self.mount(&format!("{}/vgpulock", self.directory), HAMI_LOCKS, false);
        }
    }

    fn cu_mask(&mut self, device: &Device, first: u32, last: u32) {
        // The `0:` of the mask means the first device in this variable, so it may list only ours.
        self.set("ROCR_VISIBLE_DEVICES", rocm_name(device, 0));
        self.set("HSA_CU_MASK", format!("0:{first}-{last}"));
        self.set("HSA_CU_MASK_SKIP_INIT", 0);
    }

    /// Gives each of several devices its own limits, by its place in the container.
    fn number_devices(&mut self, quotas: &[(&Quota, &Device)]) {
        if quotas.iter().any(|(quota, _)| matches!(quota.enforcement, Enforcement::Hami { .. })) {
            for (place, (quota, _)) in quotas.iter().enumerate() {
                self.set(
                    &format!("CUDA_DEVICE_MEMORY_LIMIT_{place}"),
                    format!("{}m", quota.memory_mib),
                );
                self.set(&format!("CUDA_DEVICE_SM_LIMIT_{place}"), quota.cores);
            }
            // CUDA would put the fastest device first.
            self.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
        }
        let places = quotas.iter().enumerate();
        let masks = places.clone().filter_map(|(place, (quota, _))| match quota.enforcement {
            Enforcement::CuMask { first, last } => Some(format!("{place}:{first}-{last}")),
            _ => None,
        });
        let masks = Vec::from_iter(masks);
        if !masks.is_empty() {
            let names = places.map(|(place, (_, device))| rocm_name(device, place));
            self.set("ROCR_VISIBLE_DEVICES", Vec::from_iter(names).join(","));
            self.set("HSA_CU_MASK", masks.join(";"));
        }
    }

    fn vcann(&mut self, library: &str, quota: String) {
        let name = format!("quota-{}", short_hash(&quota, 16));
        self.mount(&format!("{}/{name}", self.directory), VCANN_QUOTA, true);
        self.provision.files.insert(format!("{name}/npu_info.config"), Some(quota));
        self.preload(library, library);
        self.mount(SHARED_MEMORY, SHARED_MEMORY, false);
        for (source, target) in
            VCANN_COMPANIONS.into_iter().filter(|it| self.installed.contains(it.0))
        {
            self.mount(source, target, true);
        }
    }

    fn preload(&mut self, library: &str, container_path: &str) {
        let name = format!("preload-{}", short_hash(container_path, 16));
        self.mount(library, container_path, true);
        self.mount(&format!("{}/{name}", self.directory), PRELOAD, true);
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
