//! Carries a slice's quota to the library that enforces it. We ship none of those.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use shardgate_core::config::Scheduling;
use shardgate_core::text::short_hash;
use shardgate_core::vendor::{
    HAMI_CACHE, HAMI_LIBRARY, HAMI_LOCKS, LIMITS_DIRECTORY, PRELOAD, SHARED_MEMORY,
    VCANN_COMPANIONS, VCANN_QUOTA, templates,
};
use shardgate_limits::{LIBRARY, LIMITS_FILE, limits_file};

use super::choice::Method;
use crate::model::{Device, Edits, Enforcement, Mount, Quota, ShardKind};
use crate::observe::host::{Enforcers, content_hash};
use crate::store::LIMITS_SUFFIX;

/// How the names of the files start that many slices share, and that an upgrade may rename.
pub(crate) const SHARED_PREFIXES: [&str; 2] = ["preload-", "libshardgate_limits-"];

/// Our library's name on the host. Running processes have it mapped, so a new one gets a new name.
pub(crate) static LIBRARY_NAME: LazyLock<String> =
    LazyLock::new(|| format!("libshardgate_limits-{}.so", content_hash(LIBRARY)));

/// What a slice adds to its device's edits.
#[derive(Debug, Default)]
pub(crate) struct Provision {
    pub(crate) edits: Edits,
    /// Our own files that it mounts. A new content gets a new name.
    pub(crate) files: Files,
    /// Those that our library needs. A limits file keeps its name when its content changes, so
    /// that a restarted container gets the new one.
    pub(crate) limits: Files,
    /// The directory among `limits` that must be new for each holder.
    pub(crate) accounting: Option<String>,
}

/// By relative path. A path without content is a directory that containers write to.
pub(crate) type Files = BTreeMap<String, Option<String>>;

/// Where a slice is provisioned.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    /// Tells it from the node's other slices.
    pub(crate) name: &'a str,
    /// The host path for its files.
    pub(crate) directory: &'a str,
    pub(crate) enforcers: &'a Enforcers,
    /// How its device is injected.
    pub(crate) method: Method,
}

/// What one container has of one device.
pub(crate) struct DeviceQuota<'a> {
    pub(crate) device: &'a Device,
    pub(crate) quota: &'a Quota,
}

/// What a shard adds to its device's edits.
pub(crate) fn provision_shard(device: &Device, kind: &ShardKind, site: Site<'_>) -> Provision {
    let mut provision = Provision::default();
    match kind {
        ShardKind::Slice(quota) => return provision_slices(&[DeviceQuota { device, quota }], site),
        ShardKind::Template(name) if name != templates::FULL => {
            provision.edits.env.insert("ASCEND_VNPU_SPECS".to_owned(), name.clone());
        }
        _ => {}
    }
    provision
}

/// What a container's slices add to their devices' edits. They come in its order of devices.
pub(crate) fn provision_slices(slices: &[DeviceQuota<'_>], site: Site<'_>) -> Provision {
    let mut provisioner = Provisioner { site, provision: Provision::default() };
    for DeviceQuota { device, quota } in slices {
        provisioner.slice(quota, device);
    }
    if slices.len() > 1 {
        provisioner.number_devices(slices);
    }
    provisioner.fix_variables(slices);
    provisioner.driver_limit(slices);
    provisioner.provision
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
    let Quota { memory_mib, cores, .. } = quota;
    let physical_id = device.index;
    let die = device.compact_uuid();
    // vCANN-RT has no unthrottled slice, so a claim without cores gets its share of the memory.
    let share = || (memory_mib * 100 / device.memory_mib.unwrap_or(0).max(1)).clamp(1, 100);
    let cores = if *cores == 0 { share() } else { u64::from(*cores) };
    format!(
        "physical-npu-id={physical_id}\nvirtual-npu-id={virtual_id}\naicore-quota={cores}\n\
             memory-quota={memory_mib}\nshm-id={die}\nscheduling-policy={policy}\n"
    )
}

struct Provisioner<'a> {
    site: Site<'a>,
    provision: Provision,
}

impl Provisioner<'_> {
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
    fn driver_limit(&mut self, slices: &[DeviceQuota<'_>]) {
        let Some(mib) = slices.first().map(|slice| slice.quota.memory_mib) else { return };
        let suits = |DeviceQuota { quota, device }: &DeviceQuota<'_>| {
            quota.memory_mib == mib && device.limits_memory && Some(mib) < device.usable_mib()
        };
        if slices.iter().all(suits) {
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
        // The limits in the accounting file override the variables, so no two slices may share one.
        let key = self.key();
        let Some(library) = library else {
            // Any user can write to the pod's /dev/shm, even under a read-only root.
            return self.set("CUDA_DEVICE_MEMORY_SHARED_CACHE", format!("{HAMI_CACHE}-{key}"));
        };
        let accounting = format!("{LIMITS_DIRECTORY}/accounting");
        let file = self.site.enforcers.accounting_name(library);
        self.set("CUDA_DEVICE_MEMORY_SHARED_CACHE", format!("{accounting}/{file}"));
        self.mount_own(&format!("accounting-{key}"), None, &accounting);
        self.provision.accounting = Some(format!("accounting-{key}"));

        self.mount(library, HAMI_LIBRARY, true);
        self.provision.files.insert("vgpulock".to_owned(), None);
        self.mount(&format!("{}/vgpulock", self.site.directory), HAMI_LOCKS, false);
        // The kubelet replays the answers of 0.2.0, which mount this file.
        self.preload_file(HAMI_LIBRARY);

        let mut libraries = vec![HAMI_LIBRARY];
        // No loader cache lists GKE's driver. It comes last, so that HAMi-core's functions win.
        if matches!(self.site.method, Method::Opaque | Method::OpaqueAndSpec | Method::OwnSpec) {
            libraries.extend(self.site.enforcers.gke_libraries.iter().map(String::as_str));
        }
        self.preload_ours(&libraries);
    }

    fn cu_mask(&mut self, device: &Device, first: u32, last: u32) {
        // The `0:` of the mask means the first device in this variable, so it may list only ours.
        self.set("ROCR_VISIBLE_DEVICES", rocm_name(device, 0));
        self.set("HSA_CU_MASK", format!("0:{first}-{last}"));
        self.set("HSA_CU_MASK_SKIP_INIT", 0);
        self.preload_ours(&[]);
    }

    /// Puts the variables that are set so far into the file from which our library answers.
    fn fix_variables(&mut self, slices: &[DeviceQuota<'_>]) {
        let variables = &self.provision.edits.env;
        if let Some(DeviceQuota { device, .. }) = slices.first()
            && !variables.is_empty()
        {
            let text = limits_file(variables, device.vendor.profile().quota_variables);
            self.mount_own(&format!("limits-{}", self.key()), Some(text), LIMITS_FILE);
        }
    }

    /// Gives each of several devices its own limits, by its place in the container.
    fn number_devices(&mut self, slices: &[DeviceQuota<'_>]) {
        if slices.iter().any(|slice| matches!(slice.quota.enforcement, Enforcement::Hami { .. })) {
            for (place, DeviceQuota { quota, .. }) in slices.iter().enumerate() {
                self.set(
                    &format!("CUDA_DEVICE_MEMORY_LIMIT_{place}"),
                    format!("{}m", quota.memory_mib),
                );
                self.set(&format!("CUDA_DEVICE_SM_LIMIT_{place}"), quota.cores);
            }
            // CUDA would put the fastest device first.
            self.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
        }
        let places = slices.iter().enumerate();
        let masks = places.clone().filter_map(|(place, slice)| match slice.quota.enforcement {
            Enforcement::CuMask { first, last } => Some(format!("{place}:{first}-{last}")),
            _ => None,
        });
        let masks = Vec::from_iter(masks);
        if !masks.is_empty() {
            let names = places.map(|(place, slice)| rocm_name(slice.device, place));
            self.set("ROCR_VISIBLE_DEVICES", Vec::from_iter(names).join(","));
            self.set("HSA_CU_MASK", masks.join(";"));
        }
    }

    fn vcann(&mut self, library: &str, quota: String) {
        let name = format!("quota-{}", short_hash(&quota, 16));
        self.mount(&format!("{}/{name}", self.site.directory), VCANN_QUOTA, true);
        self.provision.files.insert(format!("{name}/npu_info.config"), Some(quota));
        self.mount(library, library, true);
        let preload = self.preload_file(library);
        self.mount(&preload, PRELOAD, true);
        self.mount(SHARED_MEMORY, SHARED_MEMORY, false);
        for (source, target) in
            VCANN_COMPANIONS.into_iter().filter(|it| self.site.enforcers.files.contains(it.0))
        {
            self.mount(source, target, true);
        }
    }

    /// Returns the host path of a preload file that lists only this library.
    fn preload_file(&mut self, library: &str) -> String {
        let name = format!("preload-{}", short_hash(library, 16));
        let path = format!("{}/{name}", self.site.directory);
        self.provision.files.insert(name, Some(format!("{library}\n")));
        path
    }

    /// Preloads our library, and then the `others`.
    fn preload_ours(&mut self, others: &[&str]) {
        let ours = format!("{LIMITS_DIRECTORY}/libshardgate_limits.so");
        self.mount(&self.limits_path(&LIBRARY_NAME), &ours, true);
        let list = [&[ours.as_str()], others].concat().join("\n") + "\n";
        self.mount_own(&format!("preload-{}", short_hash(&list, 16)), Some(list), PRELOAD);
    }

    /// Adds a read-only file or a writable directory to `limits`, and mounts it.
    fn mount_own(&mut self, name: &str, content: Option<String>, container_path: &str) {
        self.mount(&self.limits_path(name), container_path, content.is_some());
        self.provision.limits.insert(name.to_owned(), content);
    }

    fn limits_path(&self, name: &str) -> String {
        format!("{}{LIMITS_SUFFIX}/{name}", self.site.directory)
    }

    fn key(&self) -> String {
        short_hash(self.site.name, 16)
    }

    fn set(&mut self, name: &str, value: impl ToString) {
        self.provision.edits.env.insert(name.to_owned(), value.to_string());
    }

    fn mount(&mut self, host_path: &str, container_path: &str, read_only: bool) {
        let mount = Mount { host_path: host_path.to_owned(), read_only };
        self.provision.edits.mounts.insert(container_path.to_owned(), mount);
    }
}
