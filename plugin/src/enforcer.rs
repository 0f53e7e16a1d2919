//! Carries a slice's quota to the library that enforces it. We ship none of those.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardgate_core::config::Scheduling;
use shardgate_core::text::short_hash;
use shardgate_core::vendor::templates;

use crate::device::{ADDRESS_UUID, Device};
use crate::edits::{Edits, Mount};
use crate::host::Host;
use crate::layout::Cut;

pub(crate) const HAMI_LIBRARY: &str = "/usr/local/vgpu/libvgpu.so";
pub(crate) const VCANN_LIBRARY: &str = "/opt/xpu/lib/libvruntime.so";

/// It is stored in the ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Quota {
    pub(crate) memory_mib: u64,
    /// Percent.
    pub(crate) cores: u8,
    pub(crate) enforcement: Enforcement,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(crate) enum Enforcement {
    None,
    /// Without a library the variables are still set, for an image that brings its own.
    Hami {
        library: Option<String>,
    },
    CuMask {
        first: u32,
        last: u32,
    },
    Vcann {
        library: String,
        virtual_id: u16,
        policy: Scheduling,
    },
    WholeNpu,
}

/// What a slice adds to its device's edits.
#[derive(Debug, Default)]
pub(crate) struct Provision {
    pub(crate) edits: Edits,
    /// Our own files that it mounts, by relative path. Each name follows from its content.
    pub(crate) files: Files,
}

/// No content stands for a directory that containers write to.
pub(crate) type Files = BTreeMap<String, Option<String>>;

/// What a cut adds to its device's edits. `directory` is the host path for its files.
pub(crate) fn provision(cut: &Cut, host: &Host, device: &Device, directory: &str) -> Provision {
    let mut builder = Builder { directory, provision: Provision::default() };
    match cut {
        Cut::Slice(quota) => quota.provide(host, device, &mut builder),
        Cut::Template(name) if name != templates::FULL => builder.set("ASCEND_VNPU_SPECS", name),
        _ => {}
    }
    builder.provision
}

impl Quota {
    /// What the ID's hash is taken of. Rewording it would retire every slice at an upgrade.
    pub(crate) fn description(&self) -> String {
        let enforcement = match &self.enforcement {
            Enforcement::None | Enforcement::WholeNpu => String::new(),
            Enforcement::Hami { library } => library.clone().unwrap_or_default(),
            Enforcement::CuMask { first, last } => format!("{first}-{last}"),
            Enforcement::Vcann { library, policy, .. } => format!("{library} {policy}"),
        };
        format!("{} {} {enforcement}", self.memory_mib, self.cores)
    }

    /// What an administrator should know that this quota does not do.
    pub(crate) fn caveat(&self) -> Option<&'static str> {
        match self.enforcement {
            Enforcement::None | Enforcement::Hami { library: None } => {
                Some("slices are accounting only; nothing enforces them")
            }
            Enforcement::CuMask { .. } => {
                Some("a slice's compute is enforced, and its memory is not")
            }
            _ => None,
        }
    }

    fn provide(&self, host: &Host, device: &Device, builder: &mut Builder<'_>) {
        match &self.enforcement {
            Enforcement::None => {}
            Enforcement::Hami { library } => builder.hami(self, library.as_deref()),
            Enforcement::CuMask { first, last } => builder.cu_mask(device, *first, *last),
            Enforcement::WholeNpu => builder.mount("/dev/shm", "/dev/shm", false),
            Enforcement::Vcann { library, virtual_id, policy } => {
                builder.vcann(host, library, self.vcann_file(device, *virtual_id, *policy));
            }
        }
    }

    fn vcann_file(&self, device: &Device, virtual_id: u16, policy: Scheduling) -> String {
        let policy = match policy {
            Scheduling::FixedShare => 1,
            Scheduling::Elastic => 2,
            Scheduling::BestEffort => 3,
        };
        let (Self { memory_mib, cores, .. }, physical_id, die) =
            (self, device.index, device.compact_uuid());
        format!(
            "physical-npu-id={physical_id}\nvirtual-npu-id={virtual_id}\naicore-quota={cores}\n\
             memory-quota={memory_mib}\nshm-id={die}\nscheduling-policy={policy}\n"
        )
    }
}

struct Builder<'a> {
    directory: &'a str,
    provision: Provision,
}

impl Builder<'_> {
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
        // Limits in this file beat the variables, so one on the host would pass between tenants.
        self.set("CUDA_DEVICE_MEMORY_SHARED_CACHE", "/tmp/cudevshr.cache");
        if let Some(library) = library {
            self.preload(library, HAMI_LIBRARY);
            self.provision.files.insert("vgpulock".to_owned(), None);
            self.mount(&format!("{}/vgpulock", self.directory), "/tmp/vgpulock", false);
        }
    }

    fn cu_mask(&mut self, device: &Device, first: u32, last: u32) {
        // The mask's 0 is a position in this list.
        let visible = if device.uuid.starts_with(ADDRESS_UUID) { "0" } else { &device.uuid };
        self.set("ROCR_VISIBLE_DEVICES", visible);
        self.set("HSA_CU_MASK", format!("0:{first}-{last}"));
        self.set("HSA_CU_MASK_SKIP_INIT", 0);
    }

    fn vcann(&mut self, host: &Host, library: &str, quota: String) {
        let name = format!("quota-{}", short_hash(&quota, 16));
        self.mount(&format!("{}/{name}", self.directory), "/etc/enpu/vcann-rt", true);
        self.provision.files.insert(format!("{name}/npu_info.config"), Some(quota));
        self.preload(library, library);
        self.mount("/dev/shm", "/dev/shm", false);
        let companions = [
            ("/var/lib/xpu", "/var/lib/xpu"),
            ("/opt/xpu", "/opt/xpu"),
            ("/opt/xpu/bin/systemd-detect-virt", "/usr/bin/systemd-detect-virt"),
        ];
        for (source, target) in companions.into_iter().filter(|it| host.locate(it.0).exists()) {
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
